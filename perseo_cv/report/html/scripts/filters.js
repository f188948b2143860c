// The column filters of the feature table. Each has an input `control`, and builds a predicate on feature indices.
import { createElement, createOptions } from "dom.js";

const MAX_SELECT_OPTIONS = 40; // A text column with more distinct values gets a substring filter.
const NUMBER_PATTERN = String.raw`([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)`;
const COMPARISON_PATTERN = new RegExp(`^(<=|>=|<|>|=)?${NUMBER_PATTERN}$`);
const RANGE_PATTERN = new RegExp(`^${NUMBER_PATTERN}to${NUMBER_PATTERN}$`);
const COMPARATORS = {
  "<": (a, b) => a < b,
  "<=": (a, b) => a <= b,
  ">": (a, b) => a > b,
  ">=": (a, b) => a >= b,
  "=": (a, b) => a === b,
};

// Parses an `expression` such as "< 0.05", "1 to 2" or "abs > 1" into a predicate on numbers, or null if it is invalid.
function parseCondition(expression) {
  const text = expression.toLowerCase().replace(/\s/g, "").replaceAll("−", "-").replace("≤", "<=").replace("≥", ">=");
  if (text.startsWith("abs")) {
    const condition = parseCondition(text.slice(3));
    return condition && ((value) => condition(Math.abs(value)));
  }
  const range = RANGE_PATTERN.exec(text)?.slice(1).map(Number);
  if (range) return (value) => value >= Math.min(...range) && value <= Math.max(...range);
  const comparison = COMPARISON_PATTERN.exec(text);
  if (!comparison) return null;
  const [compare, threshold] = [COMPARATORS[comparison[1] ?? "="], Number(comparison[2])];
  return (value) => compare(value, threshold);
}

function createNumberFilter({ values }) {
  const control = createElement("input", { type: "text", size: 4, placeholder: "any" });
  const buildPredicate = () => {
    const condition = parseCondition(control.value);
    control.ariaInvalid = String(!condition);
    return (featureIndex) => condition?.(values[featureIndex]) ?? false;
  };
  return { control, buildPredicate };
}

// A negated option such as "not NBI" matches any other family, and excludes the features that have none.
function createSelectFilter({ texts, codes, role }) {
  const negations = role === "decisive" ? [] : texts.map((text) => `not ${text}`);
  const control = createElement("select", {}, new Option("any", ""), ...createOptions([...texts, ...negations]));
  const buildPredicate = () => {
    const [code, mustEqual] = [control.value % texts.length, control.value < texts.length];
    return (featureIndex) => codes[featureIndex] >= 0 && (codes[featureIndex] === code) === mustEqual;
  };
  return { control, buildPredicate };
}

function createSubstringFilter({ texts, codes }) {
  const control = createElement("input", { type: "text", size: 4, placeholder: "contains" });
  const buildPredicate = () => {
    const query = control.value.trim().toLowerCase();
    const matchesByCode = texts.map((text) => text.toLowerCase().includes(query));
    return (featureIndex) => matchesByCode[codes[featureIndex]];
  };
  return { control, buildPredicate };
}

// Returns { control, buildPredicate }. `buildPredicate()` reads the control's current value, which must not be empty.
export function createFilter(column) {
  const isCategorical = column.role !== "id" && column.texts?.length <= MAX_SELECT_OPTIONS;
  const filter = (column.values ? createNumberFilter : isCategorical ? createSelectFilter : createSubstringFilter)(
    column,
  );
  filter.control.ariaLabel = `Filter ${column.key}`;
  return filter;
}
