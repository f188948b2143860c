// Search for features by id or symbol.
import { allFeatureIndices, data, getText } from "data.js";

// A query is split at the first separator, and each token that matches no feature is split again at the next one,
// because names may contain commas and spaces.
const SEPARATORS = [/[\n\t]+/, /[,;]\s+/, /\s+/, /[,;]+/];

const searchColumns = data.columns.filter(({ role }) => role === "id" || role === "annotation");
const namesByFeature = allFeatureIndices.map((featureIndex) =>
  searchColumns.map((column) => getText(column, featureIndex).trim().toLowerCase()),
);
const featuresByName = new Map();

// A protein group also matches each of its members, and an Ensembl id also matches without its version suffix.
function listAliases(name) {
  if (name.includes(";")) return [name, ...name.split(";").map((member) => member.trim())];
  return name.startsWith("ens") && name.includes(".") ? [name, name.replace(/\.\d+$/, "")] : [name];
}

namesByFeature.forEach((names, featureIndex) => {
  for (const name of names.flatMap(listAliases)) {
    if (featuresByName.has(name)) featuresByName.get(name).push(featureIndex);
    else if (name) featuresByName.set(name, [featureIndex]);
  }
});

const findExactMatches = (term) => featuresByName.get(term.toLowerCase()) ?? [];

function splitTerms(text, depth = 0) {
  if (findExactMatches(text).length || depth === SEPARATORS.length) return [text];
  const tokens = text.split(SEPARATORS[depth]).map((token) => token.trim());
  const terms = tokens.filter(Boolean).flatMap((token) => splitTerms(token, depth + 1));
  // A line in which no term matches is reported unsplit.
  return depth === 1 && terms.length && !terms.some((term) => findExactMatches(term).length) ? [text] : terms;
}

// Returns `matches`, a set of feature indices or null for all; the `exactMatches` to list first; and `unmatchedTerms`.
// A single term matches as a substring. In a list, each term must match exactly, so that g1 does not select g10.
export function searchFeatures(query) {
  const text = query.trim();
  if (!text) return { matches: null, exactMatches: new Set(), unmatchedTerms: [] };
  const lowerCaseText = text.toLowerCase();
  const substringMatches = /[\n\t]/.test(text)
    ? []
    : allFeatureIndices.filter((index) => namesByFeature[index].some((name) => name.includes(lowerCaseText)));
  if (substringMatches.length) {
    return { matches: new Set(substringMatches), exactMatches: new Set(findExactMatches(text)), unmatchedTerms: [] };
  }
  const terms = [...new Set(splitTerms(text))];
  return {
    matches: new Set(terms.flatMap(findExactMatches)),
    exactMatches: new Set(),
    unmatchedTerms: terms.filter((term) => !findExactMatches(term).length),
  };
}
