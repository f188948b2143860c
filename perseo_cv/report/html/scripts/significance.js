// The significant features of each contrast, under the thresholds that the user sets.
import { allFeatureIndices, data, findColumn } from "data.js";

// `alpha` applies to all contrasts. Effects are on different scales, so `minEffects` has an entry per contrast.
export const thresholds = { alpha: data.significant, minEffects: data.contrasts.map(() => 0) };

// Returns a contrast's arrays, indexed by feature. `effects` is undefined for a joint test.
export function getTestResults(contrastIndex) {
  const [effects, pvalues, padj] = ["log2FoldChange", "pvalue", "padj"].map(
    (role) => findColumn(role, contrastIndex)?.values,
  );
  return { effects, pvalues, padj };
}

const rankedFeatures = data.contrasts.map((_, contrastIndex) => {
  const { effects, pvalues } = getTestResults(contrastIndex);
  const getMagnitude = (featureIndex) => Math.abs(effects?.[featureIndex] || 0);
  return allFeatureIndices
    .filter((featureIndex) => pvalues[featureIndex] >= 0)
    .sort((a, b) => pvalues[a] - pvalues[b] || getMagnitude(b) - getMagnitude(a));
});

// Returns the indices of the tested features, by ascending p-value.
export const getTestedFeatures = (contrastIndex) => rankedFeatures[contrastIndex];

// Returns the indices of the features that pass both thresholds, by ascending p-value.
export function getSignificantFeatures(contrastIndex) {
  const { effects, padj } = getTestResults(contrastIndex);
  const minEffect = thresholds.minEffects[contrastIndex];
  return rankedFeatures[contrastIndex].filter(
    (index) => padj[index] < thresholds.alpha && (!minEffect || Math.abs(effects[index]) >= minEffect),
  );
}
