"""Compiled reductions that avoid NumPy's temporary matrices: weighted log-sum-exp, and means and SDs by feature."""

import math
from collections.abc import Sequence

import numpy as np

from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.compile import jit_no_alloc, jit_reduction
from perseo_cv.numerics.elementary import exp, log


def compute_weighted_logsumexp(log_terms: Sequence[Floats], weights: Sequence[Floats]) -> Floats:
    """Return log sum_k(weights[k] exp(log_terms[k])), accumulated one term at a time.

    All `log_terms` have the same shape, to which each weight broadcasts.
    """
    log_scale = np.full(log_terms[0].shape, np.finfo(float).min)
    total, broadcast_weight = np.zeros((2, *log_terms[0].shape))
    for log_term, weight in zip(log_terms, weights, strict=True):
        broadcast_weight[...] = weight
        _accumulate_exp_term(log_term.ravel(), broadcast_weight.ravel(), log_scale.ravel(), total.ravel())
    _add_log_total(total.ravel(), log_scale.ravel())
    return log_scale


@jit_no_alloc
def _accumulate_exp_term(log_term: Floats, weights: Floats, log_scale: Floats, total: Floats) -> None:
    """Add one term to `total`, which is stored in units of exp(log_scale). `log_scale` is the running maximum."""
    for i in range(len(log_term)):
        ratio, is_new_maximum = exp(-abs(log_term[i] - log_scale[i])), log_term[i] > log_scale[i]
        total[i] = total[i] * ratio + weights[i] if is_new_maximum else total[i] + weights[i] * ratio
        log_scale[i] = log_term[i] if is_new_maximum else log_scale[i]


@jit_no_alloc
def _add_log_total(total: Floats, log_scale: Floats) -> None:
    for i in range(len(log_scale)):
        log_scale[i] += log(total[i])


def compute_mean_and_sd(values: Floats, weight: np.ndarray) -> tuple[Floats, Floats]:
    """Return the weighted mean and standard deviation of each feature's `values`, both (n_features, 1).

    `weight` is a boolean mask or a frequency weight. Values of weight 0 are ignored, even if NaN. The results are NaN
    for a feature whose weights are all 0.
    """
    mean, sd = np.empty((2, len(values), 1))
    broadcast_weight = np.array(np.broadcast_to(weight, values.shape), order="C")
    _fill_mean_and_sd(np.ascontiguousarray(values), broadcast_weight, mean, sd)
    return mean, sd


@jit_no_alloc
def _fill_mean_and_sd(values: Floats, weight: np.ndarray, mean: Floats, sd: Floats) -> None:
    for feature in range(len(values)):
        mean[feature, 0] = _compute_moments_about(0.0, values[feature], weight[feature])[0]
        sd[feature, 0] = math.sqrt(_compute_moments_about(mean[feature, 0], values[feature], weight[feature])[1])


@jit_reduction
def _compute_moments_about(centre: float, values: Floats, weight: np.ndarray) -> tuple[float, float]:
    """Return the first and second weighted moments of `values` about `centre`."""
    total_weight = total = sum_of_squares = 0.0
    for i in range(len(values)):
        deviation = values[i] - centre
        total_weight += weight[i]
        total += weight[i] * deviation if weight[i] else 0.0
        sum_of_squares += weight[i] * deviation * deviation if weight[i] else 0.0
    return total / total_weight, sum_of_squares / total_weight
