// The dialog for one feature: its values and fits, its tests, and the scores of all its candidates.
import { createTextColumn, downloadTable } from "csv.js";
import {
  data,
  decodeNumber,
  findColumn,
  getFamilyColour,
  getFeatureId,
  getText,
  loadSummary,
  loadValues,
} from "data.js";
import {
  addScrollHint,
  createCell,
  createElement,
  createHeaderCell,
  createOptions,
  createRow,
  getElement,
} from "dom.js";
import { describeFeaturePlot, drawFeature } from "feature-plot.js";
import { formatColumnValue, formatFixed, formatNumber } from "format.js";
import { redrawOnResize } from "plot.js";

const dialog = getElement("feature");
dialog.onclick = ({ target }) => {
  if (target === dialog) dialog.close(); // The click was on the backdrop.
};

let groupingIndex = 0; // Persists when another feature is opened.

export function createFamilyLabel(name) {
  const swatch = name
    ? createElement("span", { className: "swatch", style: `background: ${getFamilyColour(name)}` })
    : null;
  return createElement("span", {}, swatch, name);
}

// Returns the `figure`, the plot's `container`, and `drawPlot`, which must be called once the container has a width.
function createValuesFigure(featureIndex, summary, values) {
  const container = createElement("div", { className: "plot", id: "feature-plot" });
  const drawPlot = () => drawFeature(container, featureIndex, summary, values, groupingIndex);
  const groupingSelect = createElement(
    "select",
    { id: "group-by" },
    ...createOptions(data.groupings.map(({ name }) => name)),
  );
  groupingSelect.value = groupingIndex;
  groupingSelect.oninput = () => {
    groupingIndex = Number(groupingSelect.value);
    drawPlot();
  };
  const downloadValues = () => {
    const groupColumns = data.groupings
      .filter(({ name }) => name)
      .map(({ name, labels, codes }) => ({ name, texts: labels, codes }));
    const columns = [
      createTextColumn("sample", data.samples.ids),
      ...groupColumns,
      { name: data.valueAxis.name, values },
    ];
    downloadTable("values.csv", columns, [...values.keys()]);
  };
  const controls = createElement(
    "div",
    { className: "controls" },
    createElement("label", { hidden: data.groupings.length < 2 }, "Group by", groupingSelect),
    createElement(
      "button",
      { type: "button", id: "download-values", hidden: !values, onclick: downloadValues },
      "Download the values (CSV)",
    ),
  );
  const caption = createElement("figcaption", {}, describeFeaturePlot(summary, values));
  const figure = createElement("figure", {}, createElement("h3", {}, "Values and fits"), container, caption, controls);
  return { figure, container, drawPlot };
}

function createTestTable(featureIndex, contrastIndex) {
  const rows = data.columns
    .filter((column) => column.contrast === contrastIndex && column.role !== "scale")
    .map((column) => [column, column.values ? formatColumnValue(column, featureIndex) : getText(column, featureIndex)])
    .filter(([, text]) => text)
    .map(([{ name, role }, text]) =>
      createRow(createHeaderCell(name, "text"), createCell(text, role === "status" && text !== "ok" ? "flagged" : "")),
    );
  const table = createElement("table", { className: "test" }, ...rows);
  const placeholder = createElement("p", { className: "note" }, "The table of this test does not hold this feature.");
  const heading = createElement("h3", {}, data.contrasts[contrastIndex].name);
  return createElement("div", {}, heading, rows.length ? table : placeholder);
}

function createScoreTable(scores) {
  // A formatter maps a candidate index to text. It is falsy if the run lacks that score.
  const createFormatter = (values, formatValue) => values && ((index) => formatValue(decodeNumber(values[index])));
  const createGaicFormatter = (k) =>
    k !== null && ((index) => formatFixed(k * scores.df[index] - 2 * decodeNumber(scores.loglik[index]), 1));
  const formatters = Object.entries({
    "Log-score": createFormatter(scores.logScore, (value) => formatFixed(value, 2)),
    Weight: createFormatter(scores.weight, (value) => formatFixed(value, 3)),
    CRPS: createFormatter(scores.crps, (value) => formatNumber(value, 4)),
    "Log-likelihood": createFormatter(scores.loglik, (value) => formatFixed(value, 2)),
    df: (index) => (scores.df[index] ? formatNumber(scores.df[index]) : ""),
    AIC: createGaicFormatter(2),
    BIC: createGaicFormatter(Math.log(scores.n)),
    GAIC: createGaicFormatter(data.gaicK),
  }).filter(([, formatScore]) => formatScore);
  const rows = scores.order.map((candidateIndex) => {
    const scoreCells = formatters.map(([, formatScore]) => createCell(formatScore(candidateIndex)));
    return createRow(
      createCell(createFamilyLabel(data.candidates[candidateIndex].name), "text"),
      ...scoreCells,
      createCell(data.statuses[scores.status[candidateIndex]], "text"),
    );
  });
  const headers = [
    createHeaderCell("Candidate", "text"),
    ...formatters.map(([name]) => createHeaderCell(name)),
    createHeaderCell("Status", "text"),
  ];
  return createElement(
    "div",
    { className: "scrolls" },
    createElement("table", { className: "scores" }, createRow(...headers), ...rows),
  );
}

function describeSelection(featureIndex, scores) {
  const [winner, decisive, status] = ["family", "decisive", "status"].map((role) =>
    getText(findColumn(role), featureIndex),
  );
  if (!winner) return `No family was chosen (${status}).`;
  const topScorer = data.candidates[scores.order[0]].name;
  const qualifier = decisive === "yes" ? ", decisively" : scores.order.length > 1 ? ", but not decisively" : "";
  return [
    `${winner} was chosen${qualifier}.`,
    topScorer === winner
      ? ""
      : `${topScorer} scores as well or better on this feature alone, and the run's rule overruled it.`,
    "The best score comes first. Higher is better for log-scores and likelihoods, and lower for CRPS, AIC and BIC.",
  ].join(" ");
}

export async function openFeatureDialog(featureIndex) {
  const [summary, values] = await Promise.all([loadSummary(featureIndex), loadValues(featureIndex)]);
  const annotations = data.columns
    .filter(({ role }) => role === "annotation")
    .map((column) => getText(column, featureIndex));
  const { figure, container, drawPlot } = createValuesFigure(featureIndex, summary, values);
  const testTables = data.contrasts.map((_, contrastIndex) => createTestTable(featureIndex, contrastIndex));
  const scoreTable = createScoreTable(summary);
  getElement("feature-title").textContent = [getFeatureId(featureIndex), ...annotations].filter(Boolean).join(" · ");
  getElement("feature-body").replaceChildren(
    createElement(
      "div",
      { className: testTables.length === 1 ? "pair" : "" },
      figure,
      createElement("div", { className: "tests" }, ...testTables),
    ),
    createElement("h3", {}, "Families"),
    createElement("p", { className: "note" }, describeSelection(featureIndex, summary)),
    scoreTable,
  );
  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
  drawPlot();
  redrawOnResize(container, drawPlot);
  addScrollHint(scoreTable);
}
