// Number formatting for display.
const numberFormat = new Intl.NumberFormat("en");

export const formatInteger = (value) => numberFormat.format(value);
export const formatCount = (count, noun) => `${formatInteger(count)} ${noun}${count === 1 ? "" : "s"}`;

// Rounds `value` to `digits` significant digits, or to an integer if that keeps more digits.
export function formatNumber(value, digits = 3) {
  if (Number.isNaN(value)) return "";
  if (!Number.isFinite(value)) return value > 0 ? "∞" : "-∞";
  const [magnitude, rounded] = [Math.abs(value), Number(value.toPrecision(digits))];
  if (magnitude && (magnitude < 1e-3 || magnitude >= 1e7)) return rounded.toExponential().replace("+", "");
  return String(magnitude >= 10 ** digits ? Math.round(value) : rounded);
}

export const formatFixed = (value, decimals) =>
  Number.isFinite(value) ? value.toFixed(decimals) : formatNumber(value);

// Formats one entry of a numeric column. A p-value of zero has underflowed, and is shown as a bound.
export function formatColumnValue({ role, values }, index) {
  return values[index] === 0 && (role === "pvalue" || role === "padj") ? "< 1e-300" : formatNumber(values[index]);
}
