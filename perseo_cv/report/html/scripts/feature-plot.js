// Plots one feature's values by group of samples, beside the fitted quantiles of its winner and runner-up.
import { FOREGROUND } from "colours.js";
import { data, decodeNumber, findColumn, getFamilyColour, getText } from "data.js";
import { formatInteger, formatNumber } from "format.js";
import { Plot } from "plot.js";
import { createAsinhScale, createBandScale, createLinearScale, getExtent, getJitter } from "scales.js";

// Horizontal layout, in fractions of a group's band.
const OBSERVED_OFFSET = 0.33;
const FIT_OFFSETS = [0.68, 0.84]; // Winner and runner-up.
const JITTER_WIDTH = 0.4;
const OBSERVED_COLOUR = "#8a8a8a";

export function describeFeaturePlot(summary, values) {
  const barNote = "A bar holds the middle half, its line 95%, and the white mark is the median.";
  const fitNote = "The fits are to all samples, and are drawn for a typical size or number of trials.";
  if (values) return `Dots are samples, and bars are fitted distributions. ${barNote} ${fitNote}`;
  if (summary.observed)
    return `The report is too large to hold this feature's single values, so grey bars sum them up. ${barNote} ${fitNote}`;
  return `This report leaves out the values of single samples, and the fits of groups with under three. ${barNote} ${fitNote}`;
}

function createValueScale(values) {
  const [{ mayBeLogarithmic, isCount }, range] = [data.valueAxis, getExtent(values)];
  if (!mayBeLogarithmic) return createLinearScale(range);
  const minPositive = getExtent(values.filter((value) => value > 0))[0];
  return createAsinhScale(range, isCount ? 1 : range[0] > 0 ? minPositive / 10 : minPositive || 1);
}

// Draws one box with whiskers from five `quantiles`. `width` is in pixels.
function drawBox(plot, { x, quantiles, colour, name }, width) {
  const [low, lowerQuartile, median, upperQuartile, high] = quantiles.map((value) =>
    Math.min(Math.max(plot.toPixelY(value), plot.top), plot.bottom),
  );
  const [centre, left] = [plot.toPixelX(x), plot.toPixelX(x) - width / 2];
  plot.addLine(centre, low, centre, high, { stroke: colour, "stroke-width": 2, class: "range", "data-name": name });
  const height = Math.max(lowerQuartile - upperQuartile, 4); // Counts can have equal quartiles.
  const top = (lowerQuartile + upperQuartile - height) / 2;
  plot.addElement("rect", { x: left, y: top, width, height, rx: 1, fill: colour });
  plot.addLine(left, median, left + width, median, { stroke: "white", "stroke-width": 1.5 });
}

// `summary` covers the concatenated groups of all groupings. `values` is null if the report omits them.
export function drawFeature(container, featureIndex, summary, values, groupingIndex) {
  const { name, labels, codes } = data.groupings[groupingIndex];
  const groupOffset = data.groupings.slice(0, groupingIndex).reduce((sum, grouping) => sum + grouping.labels.length, 0);
  const families = ["family", "runner_up"]
    .slice(0, summary.fitted[0].length)
    .map((role) => getText(findColumn(role), featureIndex))
    .filter(Boolean);
  const boxes = labels
    .flatMap((_, groupIndex) => [
      {
        x: groupIndex + OBSERVED_OFFSET,
        name: "observed",
        colour: OBSERVED_COLOUR,
        quantiles: values ? null : summary.observed?.[groupOffset + groupIndex],
      },
      ...families.map((family, rank) => ({
        x: groupIndex + FIT_OFFSETS[rank],
        name: family,
        colour: getFamilyColour(family),
        quantiles: summary.fitted[groupOffset + groupIndex][rank],
      })),
    ])
    .filter(({ quantiles }) => quantiles && !quantiles.includes(null))
    // Without observed values, shift the fits to the centre of the band.
    .map((box) => ({ ...box, x: data.samples ? box.x : box.x - 0.26, quantiles: box.quantiles.map(decodeNumber) }));
  const plot = new Plot(container, {
    title: `Values of ${data.labels[featureIndex]}`,
    legend: [
      ...(data.samples ? [["observed", values ? FOREGROUND : OBSERVED_COLOUR]] : []),
      ...families.map((family, rank) => [`${family} (${rank ? "runner-up" : "winner"})`, getFamilyColour(family)]),
    ],
    xScale: createBandScale(
      labels.map((label, groupIndex) => `${label} (n = ${formatInteger(summary.counts[groupOffset + groupIndex])})`),
    ),
    yScale: createValueScale([...(values ?? []), ...boxes.flatMap(({ quantiles }) => quantiles)]),
    xLabel: name,
    yLabel: data.valueAxis.name,
    height: 270,
  });
  const boxWidth = Math.min(Math.max(0.13 * (plot.toPixelX(1) - plot.toPixelX(0)), 3), 18);
  for (const box of boxes) drawBox(plot, box, boxWidth);
  const points = (values ?? []).map((y, sampleIndex) => ({
    sampleIndex,
    x: codes[sampleIndex] + OBSERVED_OFFSET + JITTER_WIDTH * getJitter(sampleIndex),
    y,
    colour: FOREGROUND,
  }));
  plot.addPoints(points, ({ sampleIndex, y }) => ({
    tooltip: `${data.samples.ids[sampleIndex]}: ${formatNumber(y, 8)}`,
  }));

  const findPointTarget = plot.findTarget.bind(plot);
  plot.findTarget = (x, y) => {
    const box = boxes.find((candidate) => Math.abs(plot.toPixelX(candidate.x) - x) <= boxWidth / 2 + 1);
    const lines = box?.quantiles.map((value, i) => `${100 * data.probabilities[i]}%: ${formatNumber(value, 8)}`);
    return box ? { tooltip: [box.name, ...lines.reverse()].join("\n") } : findPointTarget(x, y);
  };
}
