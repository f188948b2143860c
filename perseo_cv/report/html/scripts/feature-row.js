// A feature's table row, which opens the feature dialog when clicked.
import { data, getText } from "data.js";
import { createCell, createElement, createLinkButton } from "dom.js";
import { createFamilyLabel, openFeatureDialog } from "feature-dialog.js";
import { formatColumnValue } from "format.js";

function createFeatureCell(column, featureIndex) {
  if (column.values) return createCell(formatColumnValue(column, featureIndex));
  const text = getText(column, featureIndex);
  if (column.role === "family" || column.role === "runner_up") return createCell(createFamilyLabel(text), "text");
  const isFlagged = column.role === "status" && text !== "ok";
  // A long id is wrapped and never truncated, as the names of two taxa may differ at any character.
  return createCell(
    createElement("div", {}, column === data.columns[0] ? createLinkButton(text, null) : text),
    isFlagged ? "text flagged" : "text",
  );
}

export function createFeatureRow(columns, featureIndex) {
  const cells = columns.map((column) => createFeatureCell(column, featureIndex));
  return createElement("tr", { className: "feature", onclick: () => openFeatureDialog(featureIndex) }, ...cells);
}
