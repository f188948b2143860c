// The section on differences: its threshold controls, its counts and its table of top features.
import { data, findColumn } from "data.js";
import { createElement, createHeaderCell, createOptions, createRow, getElement } from "dom.js";
import { createFeatureRow } from "feature-row.js";
import { showFeatureSubset } from "feature-table.js";
import { formatCount, formatInteger } from "format.js";
import { drawHeatMap } from "heat-map.js";
import { showOverlap } from "overlap.js";
import { redrawOnResize } from "plot.js";
import { getExtent } from "scales.js";
import { getSignificantFeatures, getTestedFeatures, getTestResults, thresholds } from "significance.js";
import { drawVolcano } from "volcano.js";

const TOP_FEATURE_COUNT = 15;
// The values of the p-value slider.
const ALPHA_STOPS = [1e-50, 1e-20, 1e-10, 1e-6, 1e-5, 1e-4, 0.001, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1];

let contrastIndex = 0;

function describeThresholds() {
  const { pName, effectName } = data.contrasts[contrastIndex];
  const minEffect = thresholds.minEffects[contrastIndex];
  return `an ${pName} below ${thresholds.alpha}${minEffect ? ` and a ${effectName} of at least ±${minEffect}` : ""}`;
}

function showTopFeatures(significantIndices) {
  const testColumns = ["log2FoldChange", "padj"].map((role) => findColumn(role, contrastIndex));
  const columns = [data.columns[0], findColumn("annotation"), ...testColumns, findColumn("baseMean")].filter(Boolean);
  const rankedIndices = significantIndices.length ? significantIndices : getTestedFeatures(contrastIndex);
  const topIndices = rankedIndices.slice(0, TOP_FEATURE_COUNT);
  const rows = topIndices.map((featureIndex) => createFeatureRow(columns, featureIndex));
  const { codes, texts } = findColumn("status", contrastIndex);
  const flaggedRows = rows.filter((_, rank) => texts[codes[topIndices[rank]]] !== "ok");
  for (const row of flaggedRows) row.cells[0].firstChild.append(createElement("span", { className: "flagged" }, " *"));
  const caption = significantIndices.length
    ? "The top features that pass, by p-value."
    : "None passes. These have the smallest p-values.";
  getElement("top").replaceChildren(
    createElement("caption", {}, caption, flaggedRows.length ? " * The test has a caveat: open the feature." : null),
    createRow(...columns.map((column) => createHeaderCell(column.name, column.texts ? "text" : ""))),
    ...rows,
  );
}

// Updates everything that depends on the thresholds.
function showSignificantFeatures() {
  const significantIndices = getSignificantFeatures(contrastIndex);
  const [count, { effects }] = [significantIndices.length, getTestResults(contrastIndex)];
  const [upCount, downCount] = [1, -1].map((sign) =>
    formatInteger(significantIndices.filter((featureIndex) => Math.sign(effects?.[featureIndex]) === sign).length),
  );
  const summary = `${formatCount(count, "feature")} ${count === 1 ? "passes" : "pass"} these limits`;
  getElement("called").textContent = summary + (effects && count ? `: ${upCount} up and ${downCount} down.` : ".");
  getElement("list-called").disabled = !count;
  getElement("list-called").onclick = () =>
    showFeatureSubset(
      significantIndices,
      `those with ${describeThresholds()} in “${data.contrasts[contrastIndex].name}”`,
    );
  drawVolcano(getElement("volcano"), contrastIndex, significantIndices);
  showTopFeatures(significantIndices);
  if (data.contrasts.length > 1) showOverlap();
}

const showHeatMap = () => getElement("heat-map") && drawHeatMap(getElement("heat-map"), contrastIndex);

function showContrast() {
  const [{ pName, effectName }, { effects }] = [data.contrasts[contrastIndex], getTestResults(contrastIndex)];
  getElement("p-name").textContent = pName[0].toUpperCase() + pName.slice(1);
  getElement("effect-name").textContent = effectName;
  getElement("effect-control").hidden = !effects;
  const maxEffect = getExtent(effects?.map(Math.abs) ?? [])[1] || 1;
  const step = Number(`1e${Math.floor(Math.log10(maxEffect / 15))}`);
  Object.assign(getElement("effect-slider"), { min: 0, max: Math.ceil(maxEffect / step) * step, step });
  getElement("effect-slider").value = getElement("effect-limit").value = thresholds.minEffects[contrastIndex];
  showSignificantFeatures();
  showHeatMap();
}

// Synchronises a threshold's number input and slider, and passes each valid value to `setThreshold`.
function bindThresholdControls(idPrefix, { setThreshold, fromSlider = Number, toSlider = Number }) {
  const [input, slider] = [getElement(`${idPrefix}-limit`), getElement(`${idPrefix}-slider`)];
  slider.oninput = () => {
    input.value = fromSlider(slider.value);
    input.oninput();
  };
  input.oninput = (event) => {
    input.ariaInvalid = String(!input.value || !input.validity.valid);
    if (input.ariaInvalid === "true") return;
    if (event) slider.value = toSlider(input.valueAsNumber);
    setThreshold(input.valueAsNumber);
    showSignificantFeatures();
  };
}

export function initDifferences() {
  const findStopIndex = (alpha) => ALPHA_STOPS.findIndex((stop) => stop >= alpha);
  Object.assign(getElement("p-slider"), {
    min: 0,
    max: ALPHA_STOPS.length - 1,
    step: 1,
    value: findStopIndex(thresholds.alpha),
  });
  getElement("p-limit").value = thresholds.alpha;
  bindThresholdControls("p", {
    setThreshold: (alpha) => (thresholds.alpha = alpha),
    fromSlider: (stopIndex) => ALPHA_STOPS[stopIndex],
    toSlider: findStopIndex,
  });
  bindThresholdControls("effect", { setThreshold: (minEffect) => (thresholds.minEffects[contrastIndex] = minEffect) });
  getElement("contrast").append(...createOptions(data.contrasts.map(({ name }) => name)));
  getElement("contrast").oninput = ({ target }) => {
    contrastIndex = Number(target.value);
    showContrast();
  };
  showContrast();
  redrawOnResize(getElement("volcano"), showContrast);
}
