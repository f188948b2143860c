// CSV export of tables.
import { getText } from "data.js";
import { downloadFile } from "dom.js";

// A spreadsheet evaluates text with this prefix as a formula (CSV injection). A leading apostrophe prevents that, as in
// io/store/output.py.
const FORMULA_PREFIX = /^(\s*[=+\-@]|[\t\r])/;

const quoteText = (value) =>
  value ? `"${(FORMULA_PREFIX.test(value) ? "'" : "") + value.replaceAll('"', '""')}"` : "";
const serialiseNumber = (value) => (Number.isNaN(value) ? "" : String(value).replace("Infinity", "inf"));

export function downloadTable(fileName, columns, rowIndices) {
  const header = columns.map((column) => quoteText(column.key ?? column.name)).join(",");
  const formatters = columns.map((column) =>
    column.values ? (index) => serialiseNumber(column.values[index]) : (index) => quoteText(getText(column, index)),
  );
  const lines = rowIndices.map((index) => formatters.map((formatField) => formatField(index)).join(","));
  const csv = [header, ...lines, ""].join("\r\n");
  // Excel needs a byte-order mark to decode non-ASCII text, but with one R misnames the first column.
  downloadFile(fileName, (/[^\0-\x7f]/.test(csv) ? "\ufeff" : "") + csv, "text/csv;charset=utf-8");
}

export const createTextColumn = (name, texts) => ({ name, texts, codes: texts.map((_, index) => index) });
