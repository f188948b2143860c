"""Standard errors of the difference between two candidates' scores, from the paired differences by sample."""

import math

import numpy as np

from perseo_cv.numerics.arrays import Floats, Ints
from perseo_cv.numerics.compile import jit_no_alloc, jit_reduction


def summarise_paired_differences(
    pointwise_scores: Floats, is_scored: np.ndarray, clusters: Ints | None, weight: Floats | None = None
) -> tuple[Floats, Floats]:
    """Return the standard error and the largest term of the sum over samples of candidate i's score minus j's.

    `pointwise_scores` is (n_candidates, n_features, n_samples), and zero where not `is_scored`. The samples of one
    cluster form one term. `weight` holds the frequency weights of compressed samples. Both results are (n_features,
    n_candidates, n_candidates), and NaN where a score is not finite.
    """
    terms, term_sizes = pointwise_scores, is_scored.astype(float)
    if clusters is not None:
        with np.errstate(invalid="ignore"):
            terms, term_sizes = (
                sum_by_cluster(array if weight is None else array * weight, clusters) for array in (terms, term_sizes)
            )
    frequencies = (term_sizes > 0) * (1.0 if weight is None or clusters is not None else weight)
    standard_error, max_difference = np.full((2, len(term_sizes), len(terms), len(terms)), np.nan)
    if len(terms) > 1:
        _compare_pairs(terms, term_sizes, frequencies, standard_error, max_difference)
    return standard_error, max_difference


def sum_by_cluster(values: np.ndarray, clusters: Ints) -> np.ndarray:
    """Sum `values` within `clusters` along the last axis. If every cluster has one sample, return them unchanged."""
    order = np.argsort(clusters, kind="stable")
    starts = np.flatnonzero(np.diff(clusters[order], prepend=-1))
    if len(starts) == len(clusters):
        return values
    with np.errstate(invalid="ignore"):
        return np.add.reduceat(values.take(order, axis=-1), starts, axis=-1)


@jit_no_alloc
def _compare_pairs(
    terms: Floats, term_sizes: Floats, frequencies: Floats, standard_error: Floats, max_difference: Floats
) -> None:
    """Fill `standard_error` and `max_difference`. A term sums `term_sizes` samples, and occurs `frequencies` times."""
    for feature in range(len(term_sizes)):
        size, frequency = term_sizes[feature], frequencies[feature]
        n_samples, n_terms = _count_samples_and_terms(size, frequency)
        for i in range(len(terms)):
            for j in range(i):
                first, second = terms[i, feature], terms[j, feature]
                mean = _sum_differences(first, second, frequency) / n_samples
                if math.isfinite(mean):
                    variance = _sum_squared_deviations(first, second, size, frequency, mean) * n_terms / (n_terms - 1.0)
                    standard_error[feature, i, j] = standard_error[feature, j, i] = math.sqrt(variance)
                    max_difference[feature, i, j], max_difference[feature, j, i] = _find_max_differences(first, second)


@jit_reduction
def _count_samples_and_terms(size: Floats, frequency: Floats) -> tuple[float, float]:
    n_samples = n_terms = 0.0
    for k in range(len(size)):
        n_samples += frequency[k] * size[k]
        n_terms += frequency[k]
    return n_samples, n_terms


@jit_reduction
def _sum_differences(first: Floats, second: Floats, frequency: Floats) -> float:
    total = 0.0
    for k in range(len(first)):
        total += frequency[k] * (first[k] - second[k])
    return total


@jit_reduction
def _sum_squared_deviations(first: Floats, second: Floats, size: Floats, frequency: Floats, mean: float) -> float:
    total = 0.0
    for k in range(len(first)):
        deviation = first[k] - second[k] - size[k] * mean
        total += frequency[k] * deviation * deviation
    return total


@jit_reduction
def _find_max_differences(first: Floats, second: Floats) -> tuple[float, float]:
    """Return the maxima of `first - second` and of `second - first`, each at least zero."""
    maximum = minimum = 0.0
    for k in range(len(first)):
        difference = first[k] - second[k]
        maximum = difference if difference > maximum else maximum
        minimum = difference if difference < minimum else minimum
    return maximum, -minimum
