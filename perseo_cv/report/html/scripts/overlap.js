// The overlap of several contrasts' significant features: a row per exclusive intersection, as in an UpSet plot.
import { data } from "data.js";
import { createCell, createElement, createHeaderCell, createLinkButton, createRow, getElement } from "dom.js";
import { showFeatureSubset } from "feature-table.js";
import { formatInteger } from "format.js";
import { getSignificantFeatures } from "significance.js";

// Returns [bitmask, feature indices] pairs, the largest first. Bit i is set if the features pass in contrast i.
function computeIntersections() {
  const bitmasks = new Uint8Array(data.labels.length);
  data.contrasts.forEach((_, contrastIndex) =>
    getSignificantFeatures(contrastIndex).forEach((featureIndex) => (bitmasks[featureIndex] |= 1 << contrastIndex)),
  );
  const featuresByBitmask = new Map([...new Set(bitmasks)].filter(Boolean).map((bitmask) => [bitmask, []]));
  bitmasks.forEach((bitmask, featureIndex) => featuresByBitmask.get(bitmask)?.push(featureIndex));
  return [...featuresByBitmask].sort(([, a], [, b]) => b.length - a.length);
}

export function showOverlap() {
  const [intersections, names] = [computeIntersections(), data.contrasts.map(({ name }) => name)];
  const rows = intersections.map(([bitmask, featureIndices]) => {
    const hasContrast = (contrastIndex) => bitmask & (1 << contrastIndex);
    const includedNames = names.filter((_, contrastIndex) => hasContrast(contrastIndex));
    const description = `those that pass in “${includedNames.join("” and “")}”, and in no other contrast`;
    const barWidth = (12 * featureIndices.length) / intersections[0][1].length;
    const bar = createElement("div", { className: "bar", style: `width: ${barWidth}vw` });
    const membershipCells = names.map((_, contrastIndex) => createCell(hasContrast(contrastIndex) ? "●" : "·"));
    const countButton = createLinkButton(formatInteger(featureIndices.length), () =>
      showFeatureSubset(featureIndices, description),
    );
    return createRow(...membershipCells, createCell(countButton), createCell(bar));
  });
  const headerRow = createRow(...[...names, "Features", ""].map((name) => createHeaderCell(name)));
  const placeholder = createElement("caption", {}, "No feature passes in any contrast.");
  getElement("overlap").replaceChildren(...(rows.length ? [headerRow, ...rows] : [placeholder]));
}
