"""A cluster-robust score test with a small-sample correction, valid with few clusters.

The scores are regressed on the design by least squares. The variance is the bias-reduced CR2 sandwich of Bell and
McCaffrey (2002), with the degrees of freedom of Pustejovsky and Tipton (2018), J Bus Econ Stat 36, equations 12 and 13.
All steps but the last depend only on the design, and are shared by the features with the same missingness pattern.
"""

import numpy as np

from perseo_cv.numerics.arrays import Bools, Floats, Ints

_RANK_TOLERANCE = 1e-9
# If a single cluster determines more than this fraction of a contrast, the between-cluster variance is not estimable.
_MAX_UNREPLICATED_FRACTION = 1e-3


def run_cluster_score_test(
    scores: Floats, design: Floats, is_tested: Bools, pattern_indices: Ints, clusters: Ints
) -> tuple[Floats, Floats]:
    """Return the F statistic and its denominator degrees of freedom. Both are NaN where there are too few clusters.

    `scores` is (n_features, n_samples). `design` is (n_patterns, n_columns, n_samples), with orthonormal columns.
    `is_tested`, (n_patterns, n_columns), marks the tested columns, which come last.
    """
    rank = is_tested.sum(axis=1)
    contrast = (design * is_tested[:, :, None])[:, design.shape[1] - max(rank.max(), 1) :]
    coefficients = _multiply_by_pattern(design, scores, pattern_indices)
    residuals = scores - _multiply_by_pattern(design.swapaxes(1, 2), coefficients, pattern_indices)
    contrast_grams, design_products, cluster_scores = [], [], []
    for cluster in np.unique(clusters):
        sample_indices = np.flatnonzero(clusters == cluster)
        adjusted = _apply_cr2_adjustment(contrast[..., sample_indices], design[..., sample_indices])
        contrast_grams.append(adjusted @ adjusted.swapaxes(1, 2))
        design_products.append(adjusted @ design[..., sample_indices].swapaxes(1, 2))
        cluster_scores.append(_multiply_by_pattern(adjusted, residuals[:, sample_indices], pattern_indices))
    estimate = _multiply_by_pattern(contrast, scores, pattern_indices)
    _, singular_values, vectors = np.linalg.svd(np.stack(cluster_scores, axis=1), full_matrices=False)
    singular_values = np.maximum(
        singular_values, _RANK_TOLERANCE * np.linalg.norm(estimate, axis=1, keepdims=True) + np.finfo(float).tiny
    )
    wald = np.square(np.einsum("fqr,fr->fq", vectors, estimate) / singular_values).sum(axis=1)
    wishart_df = _compute_wishart_df(np.stack(contrast_grams, axis=1), np.stack(design_products, axis=1), rank)
    wishart_df, rank = wishart_df[pattern_indices], rank[pattern_indices]
    df = np.where(wishart_df > rank - _MAX_UNREPLICATED_FRACTION, wishart_df - rank + 1, np.nan)
    return wald / rank * df / wishart_df, np.maximum(df, 1.0)


def _multiply_by_pattern(matrices: Floats, vectors: Floats, pattern_indices: Ints) -> Floats:
    """Return `matrices[pattern_indices[f]] @ vectors[f]`, without copying the matrix of pattern 0 for each feature."""
    result, other_indices = np.einsum("ij,fj->fi", matrices[0], vectors), np.flatnonzero(pattern_indices)
    result[other_indices] = np.einsum("fij,fj->fi", matrices[pattern_indices[other_indices]], vectors[other_indices])
    return result


def _apply_cr2_adjustment(contrast: Floats, design: Floats) -> Floats:
    """Return `contrast` times (I - H)^(-1/2), where H is one cluster's block of the hat matrix.

    Directions with leverage 1, which this cluster alone determines, are dropped.
    """
    _, singular_values, vectors = np.linalg.svd(design, full_matrices=False)
    residual_variances = 1 - np.square(singular_values)
    inflation = 1 / np.sqrt(np.where(residual_variances > _RANK_TOLERANCE, residual_variances, np.inf)) - 1
    return contrast + (contrast @ vectors.swapaxes(1, 2) * inflation[:, None]) @ vectors


def _compute_wishart_df(contrast_grams: Floats, design_products: Floats, rank: Ints) -> Floats:
    """Return the Wishart degrees of freedom that match the total variance of the sandwich's entries.

    The working model has independent samples. The first two axes of both arrays are pattern and cluster.
    """
    variance, trace = np.zeros((2, len(rank)))
    for cluster in range(design_products.shape[1]):
        gram = -design_products[:, cluster, None] @ design_products.swapaxes(2, 3)
        gram[:, cluster] += contrast_grams[:, cluster]
        traces = np.einsum("pgqq->pg", gram)
        variance += np.einsum("pgqr,pgrq->p", gram, gram) + np.square(traces).sum(axis=1)
        trace += traces[:, cluster]
    return np.where(trace > rank - _MAX_UNREPLICATED_FRACTION, rank * (rank + 1) / variance, np.nan)
