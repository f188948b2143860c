// Categorical, sequential and diverging colour scales.
import { formatNumber } from "format.js";
import { getExtent } from "scales.js";

export const FOREGROUND = "#333333";
export const GREY = "#c4c4c4";
export const UP_COLOUR = "#c0392b";
export const DOWN_COLOUR = "#2166ac";

// After Okabe and Ito (2008) and Paul Tol, and distinguishable with colour blindness. Red and blue come late, as they
// also encode the sign of an effect.
const GROUP_COLOURS = [
  "#009e73",
  "#e69f00",
  "#332288",
  "#cc79a7",
  "#56b4e9",
  "#999933",
  "#d55e00",
  "#0072b2",
  "#882255",
];
const SEQUENTIAL_STOPS = [
  [68, 1, 84],
  [59, 82, 139],
  [33, 145, 140],
  [94, 201, 98],
  [230, 210, 30],
];
const DIVERGING_STOPS = [
  [33, 102, 172],
  [247, 247, 247],
  [178, 24, 43],
];
const COLOUR_STEPS = 24; // Continuous scales are quantised to this many intervals.
const MAX_LEGEND_ENTRIES = 16;

export const getGroupColour = (code) =>
  GROUP_COLOURS[code] ?? `hsl(${(code * 137.5) % 360} 55% ${35 + 12 * (code % 3)}%)`;

// Interpolates linearly between the RGB `stops`. `fraction` is clamped to [0, 1].
function interpolateColour(stops, fraction) {
  const quantised = Math.round(Math.min(Math.max(fraction, 0), 1) * COLOUR_STEPS) / COLOUR_STEPS;
  const stopIndex = quantised * (stops.length - 1);
  const [lower, upper] = [stops[Math.floor(stopIndex)], stops[Math.ceil(stopIndex)]];
  return `rgb(${lower.map((channel, i) => Math.round(channel + (upper[i] - channel) * (stopIndex % 1))).join(" ")})`;
}

export const getDivergingColour = (value, limit) => interpolateColour(DIVERGING_STOPS, 0.5 + value / (2 * limit));

// Returns `getColour(index)` for the entries of `column`, and a `legend` of [text, colour] pairs.
export function createColourScale(column) {
  if (!column) return { getColour: () => GROUP_COLOURS[0], legend: [] };
  const { codes, texts, values } = column;
  const isMissing = (index) => (values ? !Number.isFinite(values[index]) : codes[index] < 0);
  const missingEntries = (values ?? codes).some((_, index) => isMissing(index)) ? [["missing", GREY]] : [];
  if (texts) {
    const legend = texts.slice(0, MAX_LEGEND_ENTRIES).map((text, code) => [text, getGroupColour(code)]);
    if (texts.length > MAX_LEGEND_ENTRIES) legend.push([`and ${texts.length - MAX_LEGEND_ENTRIES} more`, "none"]);
    const getColour = (index) => (isMissing(index) ? GREY : getGroupColour(codes[index]));
    return { getColour, legend: [...legend, ...missingEntries] };
  }
  const [low, high] = getExtent(values);
  const legend = [0, 0.25, 0.5, 0.75, 1].map((fraction) => [
    formatNumber(low + fraction * (high - low)),
    interpolateColour(SEQUENTIAL_STOPS, fraction),
  ]);
  const getColour = (index) =>
    isMissing(index) ? GREY : interpolateColour(SEQUENTIAL_STOPS, (values[index] - low) / (high - low || 1));
  return { getColour, legend: [...legend, ...missingEntries] };
}
