// The table of all features, with sorting, filtering and pagination. Only the current page of rows is in the DOM.
import { downloadTable } from "csv.js";
import { allFeatureIndices, data, findColumn } from "data.js";
import { createElement, createRow, getElement } from "dom.js";
import { createFeatureRow } from "feature-row.js";
import { createFilter } from "filters.js";
import { formatCount, formatInteger } from "format.js";
import { searchFeatures } from "search.js";

const PAGE_SIZE = 25;
const columns = data.columns.filter((column) => !column.hidden);
const filters = columns.map(createFilter);
const headers = columns.map(createSortableHeader);

let sortedIndices = allFeatureIndices;
let filteredIndices = allFeatureIndices;
let pageStart = 0;
let searchResult = searchFeatures("");
let subset = null; // Set by `showFeatureSubset`: { featureIndices, description }.

function createSortableHeader(column, columnIndex) {
  const className = [column.texts ? "text" : "", columnIndex ? "" : "first"].join(" ");
  const button = createElement("button", { type: "button", onclick: () => sortByColumn(columnIndex) }, column.name);
  return createElement("th", { className, title: column.hint ?? "" }, button);
}

// Returns a header row in which each contrast's name spans its columns.
function createContrastHeaderRow() {
  const cells = columns.flatMap(({ contrast }, columnIndex) => {
    if (contrast === undefined) return [createElement("td", {})];
    if (columns[columnIndex - 1].contrast === contrast) return [];
    const colSpan = columns.filter((column) => column.contrast === contrast).length;
    return [createElement("th", { className: "contrast", colSpan }, data.contrasts[contrast].name)];
  });
  return createRow(...cells);
}

function showPage(start) {
  pageStart = start;
  const rows = filteredIndices
    .slice(pageStart, pageStart + PAGE_SIZE)
    .map((featureIndex) => createFeatureRow(columns, featureIndex));
  getElement("listing").tBodies[0].replaceChildren(...rows);
  const [first, last, total] = [pageStart + 1, pageStart + rows.length, filteredIndices.length].map(formatInteger);
  getElement("count").textContent = rows.length ? `${first} to ${last} of ${total}` : "";
  getElement("previous").disabled = pageStart === 0;
  getElement("next").disabled = pageStart + PAGE_SIZE >= filteredIndices.length;
  getElement("download").disabled = !filteredIndices.length;
}

// Messages that do not apply are falsy.
function listStatusMessages() {
  const invalidColumns = columns.filter((_, columnIndex) => filters[columnIndex].control.ariaInvalid === "true");
  return [
    `${formatCount(filteredIndices.length, "feature")} of ${formatInteger(allFeatureIndices.length)}.`,
    subset && `Listing only ${subset.description}.`,
    searchResult.unmatchedTerms.length && `No id or symbol matches: ${searchResult.unmatchedTerms.join(", ")}.`,
    ...invalidColumns.map(
      ({ name }) => `The filter of ${name} is not understood: write it as < 0.05, 1 to 2 or abs > 1.`,
    ),
  ];
}

function applyFilters() {
  for (const { control } of filters) control.ariaInvalid = null;
  const predicates = filters
    .filter(({ control }) => control.value.trim())
    .map(({ buildPredicate }) => buildPredicate());
  const { matches, exactMatches } = searchResult;
  for (const indices of [matches, subset?.featureIndices]) {
    if (indices) predicates.push((featureIndex) => indices.has(featureIndex));
  }
  filteredIndices = sortedIndices.filter((featureIndex) => predicates.every((predicate) => predicate(featureIndex)));
  if (exactMatches.size) filteredIndices.sort((a, b) => exactMatches.has(b) - exactMatches.has(a));
  getElement("remarks").textContent = listStatusMessages().filter(Boolean).join(" ");
  showPage(0);
}

// Returns the feature indices sorted by `column`: ascending if `sign` is 1, descending if -1, and missing values last.
// Ties in padj, which are common, are broken by the unadjusted p-value.
function sortFeatures(column, sign) {
  const keys = column.values ?? column.codes.map((code) => (code < 0 ? NaN : code));
  const tieBreakers = column.role === "padj" ? findColumn("pvalue", column.contrast).values : keys;
  const nonMissing = allFeatureIndices.filter((featureIndex) => !Number.isNaN(keys[featureIndex]));
  nonMissing.sort((a, b) => sign * (keys[a] - keys[b] || tieBreakers[a] - tieBreakers[b]) || a - b);
  return nonMissing.concat(allFeatureIndices.filter((featureIndex) => Number.isNaN(keys[featureIndex])));
}

function sortByColumn(columnIndex) {
  const sign = headers[columnIndex].ariaSort === "ascending" ? -1 : 1;
  for (const header of headers) header.ariaSort = null;
  headers[columnIndex].ariaSort = sign > 0 ? "ascending" : "descending";
  sortedIndices = sortFeatures(columns[columnIndex], sign);
  searchResult.exactMatches.clear();
  applyFilters();
}

function resetFilters(newSubset) {
  for (const control of [getElement("search"), ...filters.map((filter) => filter.control)]) control.value = "";
  [searchResult, subset] = [searchFeatures(""), newSubset];
  applyFilters();
}

// Restricts the table to `featureIndices`, and scrolls to it. `description` completes the sentence "Listing only ...".
export function showFeatureSubset(featureIndices, description) {
  resetFilters({ featureIndices: new Set(featureIndices), description });
  getElement("features").scrollIntoView();
}

export function initFeatureTable() {
  const filterCells = filters.map(({ control }, columnIndex) =>
    createElement("td", { className: headers[columnIndex].className }, control),
  );
  const tableHead = getElement("listing").tHead;
  if (data.contrasts.length > 1) tableHead.append(createContrastHeaderRow());
  tableHead.append(createRow(...headers), createRow(...filterCells));
  tableHead.oninput = applyFilters;
  getElement("search").oninput = ({ target }) => {
    searchResult = searchFeatures(target.value);
    applyFilters();
  };
  getElement("clear").onclick = () => resetFilters(null);
  getElement("download").onclick = () => downloadTable("features.csv", data.columns, filteredIndices);
  getElement("previous").onclick = () => showPage(pageStart - PAGE_SIZE);
  getElement("next").onclick = () => showPage(pageStart + PAGE_SIZE);
  if (data.contrasts.length) sortByColumn(columns.indexOf(findColumn("padj", 0)));
  else applyFilters();
}
