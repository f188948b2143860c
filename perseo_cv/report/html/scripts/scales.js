// Axis scales. Each has `ticks`, and `toFraction(value)`, which maps a value to a fraction of the axis length.
import { formatNumber } from "format.js";

const AXIS_PADDING = 0.05; // Fraction of the axis length at each end.

// Returns [minimum, maximum] of the finite `values`, or [0, 1] if there are none.
export function getExtent(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
  return low <= high ? [low, high] : [0, 1];
}

function createAxisMapping([low, high], transform) {
  const [start, end] = [transform(low), transform(high)];
  return (value) =>
    end > start ? AXIS_PADDING + ((1 - 2 * AXIS_PADDING) * (transform(value) - start)) / (end - start) : 0.5;
}

const createTick = (value) => ({ value, text: formatNumber(value, 12) });

export function createLinearScale(range) {
  const [low, high] = range;
  const minStep = (high - low || Math.abs(high) || 1) / 6;
  const step = [1, 2, 5, 10]
    .map((factor) => factor * 10 ** Math.floor(Math.log10(minStep)))
    .find((candidate) => candidate >= minStep);
  const firstMultiple = Math.ceil((low - AXIS_PADDING * (high - low)) / step);
  const length = Math.floor((high + AXIS_PADDING * (high - low)) / step) - firstMultiple + 1;
  return {
    toFraction: createAxisMapping(range, (value) => value),
    ticks: Array.from({ length }, (_, i) => createTick((firstMultiple + i) * step)),
  };
}

// Logarithmic well above `linearWidth` and linear below it, so that zero can be shown. A `range` that is narrow or
// includes negative values gets a linear scale.
export function createAsinhScale(range, linearWidth) {
  const [low, high] = range;
  const start = Math.max(low, linearWidth);
  if (low < 0 || high < 10 * start) return createLinearScale(range);
  const toFraction = createAxisMapping(range, (value) => Math.asinh(value / linearWidth));
  const [minExponent, maxExponent] = [Math.floor(Math.log10(start)), Math.ceil(Math.log10(high))];
  const decadeCount = maxExponent - minExponent;
  const factors = decadeCount > 4 ? [1] : decadeCount > 3 ? [1, 3] : [1, 2, 5];
  const values = [0];
  for (let exponent = minExponent; exponent <= maxExponent; exponent += Math.ceil(decadeCount / 8)) {
    values.push(...factors.map((factor) => factor * 10 ** exponent).filter((value) => value >= linearWidth));
  }
  return {
    toFraction,
    ticks: values.filter((value) => toFraction(value) >= 0 && toFraction(value) <= 1).map(createTick),
    isLogarithmic: true,
  };
}

// A categorical scale, on which `names[i]` labels the centre of the band from i to i + 1.
export function createBandScale(names) {
  return { toFraction: (value) => value / names.length, ticks: names.map((text, i) => ({ value: i + 0.5, text })) };
}

// Returns a deterministic offset in [-0.5, 0.5) for a strip plot, from the golden-ratio low-discrepancy sequence.
export const getJitter = (index) => ((index * 0.618034 + 0.5) % 1) - 0.5;
