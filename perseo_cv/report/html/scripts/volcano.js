// Volcano plot: -log10 p-value against effect or, for a joint test, which has no effect, against the mean.
import { DOWN_COLOUR, FOREGROUND, GREY, UP_COLOUR } from "colours.js";
import { data, findColumn } from "data.js";
import { openFeatureDialog } from "feature-dialog.js";
import { formatColumnValue, formatNumber } from "format.js";
import { Plot } from "plot.js";
import { createAsinhScale, createLinearScale, getExtent } from "scales.js";
import { getTestedFeatures, getTestResults, thresholds } from "significance.js";

const MAX_LABELS = 12;
const THRESHOLD_LINE_STYLE = { "stroke-dasharray": "4 4", "stroke-width": 0.8, class: "limit" };

// A p-value of zero has underflowed, and is clamped to the smallest positive number.
const toNegativeLog10 = (pvalue) => -Math.log10(Math.max(pvalue, Number.MIN_VALUE));

export function drawVolcano(container, contrastIndex, significantIndices) {
  const { name, effectName, pName } = data.contrasts[contrastIndex];
  const { effects, pvalues, padj } = getTestResults(contrastIndex);
  const testedIndices = getTestedFeatures(contrastIndex);
  const [xValues, xLabel] = effects ? [effects, effectName] : [findColumn("baseMean").values, "Mean"];
  const significantSet = new Set(significantIndices);
  const getColour = (index) =>
    !significantSet.has(index) ? GREY : !effects ? FOREGROUND : effects[index] > 0 ? UP_COLOUR : DOWN_COLOUR;
  const createPoint = (featureIndex) => ({
    featureIndex,
    x: xValues[featureIndex],
    y: toNegativeLog10(pvalues[featureIndex]),
    colour: getColour(featureIndex),
  });
  const points = testedIndices.map(createPoint).reverse();
  const [xMin, xMax] = getExtent(points.map(({ x }) => x));
  const xLimit = Math.max(-xMin, xMax);
  const yMax = Math.max(getExtent(points.map(({ y }) => y))[1], 2);
  const plot = new Plot(container, {
    title: `Volcano of ${name}`,
    legend: [
      ...(effects
        ? [
            ["up", UP_COLOUR],
            ["down", DOWN_COLOUR],
          ]
        : [["passes", FOREGROUND]]),
      ["does not pass", GREY],
    ],
    xScale: effects
      ? createLinearScale([-xLimit, xLimit])
      : createAsinhScale([xMin, xMax], xMin > 0 ? xMin : xMax / 1e5),
    yScale: createAsinhScale([0, yMax], Math.max(5, (points.at(-MAX_LABELS)?.y ?? 0) / 2)),
    xLabel,
    yLabel: "−log10 p-value",
    height: 350,
  });
  const createTarget = ({ featureIndex }) => ({
    tooltip: [
      data.labels[featureIndex],
      `${xLabel} ${formatNumber(xValues[featureIndex])}`,
      `${pName} ${formatColumnValue(findColumn("padj", contrastIndex), featureIndex)}`,
    ].join("\n"),
    onClick: () => openFeatureDialog(featureIndex),
  });
  plot.addPoints(points, createTarget);

  // The y axis shows unadjusted p-values, so draw the threshold at the largest one whose padj is below alpha.
  const boundaryIndex = testedIndices.findLast((featureIndex) => padj[featureIndex] < thresholds.alpha);
  if (boundaryIndex !== undefined) {
    const y = plot.toPixelY(createPoint(boundaryIndex).y);
    plot.addLine(plot.left, y, plot.right, y, THRESHOLD_LINE_STYLE);
  }
  const minEffect = thresholds.minEffects[contrastIndex];
  for (const x of minEffect && minEffect <= xLimit ? [-minEffect, minEffect] : [])
    plot.addLine(plot.toPixelX(x), plot.top, plot.toPixelX(x), plot.bottom, THRESHOLD_LINE_STYLE);

  const topPoints = (significantIndices.length ? significantIndices : testedIndices)
    .slice(0, MAX_LABELS)
    .map(createPoint);
  for (const point of topPoints) plot.reservePoint(point);
  for (const point of topPoints) plot.addLabel(point, data.labels[point.featureIndex], createTarget(point));
}
