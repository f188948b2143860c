// Plots of the samples' principal components and size factors, coloured by any column of the sample table.
import { createColourScale } from "colours.js";
import { createTextColumn, downloadTable } from "csv.js";
import { data, getText } from "data.js";
import { createOptions, getElement } from "dom.js";
import { formatNumber } from "format.js";
import { Plot, redrawOnResize } from "plot.js";
import { createAsinhScale, createBandScale, createLinearScale, getExtent, getJitter } from "scales.js";

const { ids, labels, columns } = data.samples ?? { ids: [], columns: [] };
const findSampleColumns = (role) => columns.filter((column) => column.role === role);
const [components, [sizeFactors], [outlierFlags]] = ["component", "size", "outlier"].map(findSampleColumns);
const colourColumns = columns.filter((column) => !components.includes(column));

// Draws a scatter plot and labels the outliers. `getCoordinates(sampleIndex)` returns { x, y }.
function drawSamples(container, plotOptions, getCoordinates) {
  const colourColumn = colourColumns[getElement("colour-by").value];
  const { getColour, legend } = createColourScale(colourColumn);
  const plot = new Plot(container, { legend, ...plotOptions });
  const points = ids.map((_, sampleIndex) => ({
    sampleIndex,
    colour: getColour(sampleIndex),
    ...getCoordinates(sampleIndex),
  }));
  const tooltipColumns = [...new Set([colourColumn, sizeFactors])].filter(Boolean);
  const createTarget = ({ sampleIndex }) => {
    const formatLine = (column) =>
      `${column.name}: ${column.values ? formatNumber(column.values[sampleIndex]) : getText(column, sampleIndex)}`;
    return { tooltip: [ids[sampleIndex], ...tooltipColumns.map(formatLine)].join("\n") };
  };
  plot.addPoints(points, createTarget);
  const outliers = points.filter(({ sampleIndex }) => outlierFlags && getText(outlierFlags, sampleIndex) === "yes");
  for (const point of outliers) plot.reservePoint(point);
  for (const point of outliers) plot.addLabel(point, labels[point.sampleIndex], createTarget(point));
}

function drawComponents() {
  const selected = ["across", "up"].map((id) => components[getElement(id).value]);
  const [xScale, yScale] = selected.map(({ values }) => createLinearScale(getExtent(values)));
  const [xLabel, yLabel] = selected.map(
    ({ name, share }) => `${name} (${formatNumber(100 * share, 2)}% of the variance)`,
  );
  const getCoordinates = (sampleIndex) => ({ x: selected[0].values[sampleIndex], y: selected[1].values[sampleIndex] });
  drawSamples(getElement("pca"), { title: "Principal components", xScale, yScale, xLabel, yLabel }, getCoordinates);
}

function drawSizeFactors() {
  const [grouping, range] = [data.groupings[0], getExtent(sizeFactors.values)];
  const plotOptions = {
    title: "Size factors",
    xScale: createBandScale(grouping.labels),
    yScale: createAsinhScale(range, range[0] / 10),
    xLabel: grouping.name,
    yLabel: "Size factor",
  };
  const getCoordinates = (sampleIndex) => ({
    x: grouping.codes[sampleIndex] + 0.5 + 0.6 * getJitter(sampleIndex),
    y: sizeFactors.values[sampleIndex],
  });
  drawSamples(getElement("sizes"), plotOptions, getCoordinates);
}

function drawPlots() {
  if (components.length) drawComponents();
  if (sizeFactors) drawSizeFactors();
}

function populateSelect(id, optionColumns, initialIndex, isUsed) {
  const select = getElement(id);
  select.append(...createOptions(optionColumns.map(({ name }) => name)));
  select.selectedIndex = Math.min(Math.max(initialIndex, 0), optionColumns.length - 1);
  select.parentNode.hidden = !isUsed || !optionColumns.length;
}

export function initSamples() {
  const groupingColumnIndex = colourColumns.findIndex(({ name }) => name === data.groupings[0].name);
  populateSelect("colour-by", colourColumns, groupingColumnIndex, components.length || sizeFactors);
  populateSelect("across", components, 0, true);
  populateSelect("up", components, 1, true);
  getElement("sample-controls").oninput = drawPlots;
  getElement("download-samples").onclick = () =>
    downloadTable("samples.csv", [createTextColumn("sample", ids), ...columns], [...ids.keys()]);
  drawPlots();
  redrawOnResize(getElement("samples"), drawPlots);
}
