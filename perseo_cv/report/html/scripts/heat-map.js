// Heat map of the z-scores of a contrast's top features.
import { getDivergingColour, getGroupColour } from "colours.js";
import { data, decodeNumber } from "data.js";
import { getElement } from "dom.js";
import { openFeatureDialog } from "feature-dialog.js";
import { formatCount, formatInteger } from "format.js";
import { Drawing, measureTextWidth } from "plot.js";
import { getTestResults } from "significance.js";

// In pixels.
const ROW_HEIGHT = 15;
const GROUP_BAR_HEIGHT = 14;
const MAX_COLUMN_WIDTH = 48;

const Z_LIMIT = 2; // The colour scale saturates at this many standard deviations.
const MISSING_COLOUR = "#999999";

function buildCaption({ rows: featureIndices, samples: sampleIndices }, contrastIndex) {
  const { padj } = getTestResults(contrastIndex);
  const significantCount = featureIndices.filter((featureIndex) => padj[featureIndex] < data.significant).length;
  const sampleCount = data.samples.ids.length;
  return [
    "Stabilised values, as standard deviations from each feature's mean. Grey is missing. Click a row to open its feature.",
    `${significantCount} of ${formatCount(featureIndices.length, "feature")} here ${significantCount === 1 ? "has" : "have"}`,
    `an ${data.contrasts[contrastIndex].pName} below ${data.significant}.`,
    "They were picked for differing, so even chance would make a pattern.",
    sampleIndices.length < sampleCount
      ? `${formatInteger(sampleIndices.length)} of the ${formatInteger(sampleCount)} samples are drawn, evenly from each group.`
      : "",
  ].join(" ");
}

export function drawHeatMap(container, contrastIndex) {
  const { name, heatMap } = data.contrasts[contrastIndex];
  getElement("heat-map-figure").hidden = !heatMap;
  if (!heatMap) return;
  const { rows: featureIndices, samples: sampleIndices, z: zScores } = heatMap;
  const { labels, codes } = data.groupings[heatMap.grouping];
  const zLegend = [-Z_LIMIT, 0, Z_LIMIT].map((z) => [`${z > 0 ? "+" : ""}${z} SD`, getDivergingColour(z, Z_LIMIT)]);
  const drawing = new Drawing(container, `Heat map of ${name}`, [
    ...labels.map((text, code) => [text, getGroupColour(code)]),
    ...zLegend,
  ]);
  const left = 6 + Math.max(...featureIndices.map((featureIndex) => measureTextWidth(data.labels[featureIndex])));
  const top = drawing.top + GROUP_BAR_HEIGHT;
  const width = Math.min((drawing.width - left) / sampleIndices.length, MAX_COLUMN_WIDTH);
  const buildTilePath = (column, y, height) => `M${left + column * width} ${y}h${width}v${height}h${-width}z`;
  const getColour = (z) => (z === null ? MISSING_COLOUR : getDivergingColour(z, Z_LIMIT));
  const tiles = [
    ...sampleIndices.map((sampleIndex, column) => [
      getGroupColour(codes[sampleIndex]),
      buildTilePath(column, drawing.top, GROUP_BAR_HEIGHT - 4),
    ]),
    ...zScores.flatMap((values, row) =>
      values.map((z, column) => [getColour(z), buildTilePath(column, top + row * ROW_HEIGHT, ROW_HEIGHT)]),
    ),
  ];
  drawing.addPaths(tiles, (fill) => ({ fill, "shape-rendering": "crispEdges" }));
  featureIndices.forEach((featureIndex, row) =>
    drawing.addText(left - 5, top + (row + 0.5) * ROW_HEIGHT, data.labels[featureIndex], "end", { class: "name" }),
  );
  drawing.svg.setAttribute("height", top + featureIndices.length * ROW_HEIGHT + 4);
  drawing.findTarget = (x, y) => {
    const [row, column] = [Math.floor((y - top) / ROW_HEIGHT), Math.floor((x - left) / width)];
    if (!(row in featureIndices)) return null;
    const [featureIndex, z] = [featureIndices[row], decodeNumber(zScores[row][column])];
    const sampleLine =
      column in sampleIndices
        ? `\n${data.samples.ids[sampleIndices[column]]}: ${Number.isNaN(z) ? "missing" : `${z} SD`}`
        : "";
    return { tooltip: data.labels[featureIndex] + sampleLine, onClick: () => openFeatureDialog(featureIndex) };
  };
  getElement("heat-map-caption").textContent = buildCaption(heatMap, contrastIndex);
}
