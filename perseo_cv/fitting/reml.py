"""The REML term: what integrating out mu's coefficients adds to the log-likelihood if the scale varies by sample.

Where mu interpolates the values of a few samples, as it can in a small batch or at the end of a spline, the likelihood
is unbounded as their scale shrinks. The Cox-Reid adjustment (Cox and Reid 1987, J R Stat Soc B 49:1) cancels that gain:

    R = -log det(X'WX) / 2, with W = diag(exp(-2 d)).

X holds mu's columns, and d is each sample's log standard deviation minus its mean over the samples. That mean is
adjusted separately, by the Cox-Reid gradient in `posterior.py`. With H the hat matrix and h its diagonal (the
leverages), R has the gradient h in d, and the Hessian -2 (diag(h) - H * H).

The indicators of an absorbed factor's levels are columns of X too. They are disjoint, so one vector holds them all.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from perseo_cv.numerics.arrays import Floats, Ints
from perseo_cv.numerics.compile import jit_inline, jit_subroutine
from perseo_cv.numerics.elementary import clip, exp, log
from perseo_cv.numerics.sparse_cholesky import add_multiple, compute_dot_product, fill_zeros

# The square root of a ridge on X'WX, with which columns that are not estimable contribute a constant.
_SQRT_RIDGE = 1e-4
# The limit on |d|, beyond which the ridge would be lost in rounding error.
_MAX_LOG_SD_DEVIATION = 12.0


class RemlTerm(NamedTuple):
    """The inputs and the scratch arrays of the REML term."""

    scale_index: int
    """The index of the scale's predictor. Its coefficients, except that of its mean, run from `start` to `stop`."""
    start: int
    stop: int
    log_sd_slope: Floats  # By feature, the slope of d in the scale's predictor. Empty if there is no REML term.
    sqrt_weight: Floats  # By feature and sample.
    level_indices: Ints  # (n_samples,): the level of the absorbed factor. Empty if there is none.
    orthonormal_columns: Floats
    """(n_mu_columns, n_samples + n_mu_columns): the weighted columns, augmented by the ridge and orthonormalised."""
    sample_scratch: Floats
    """(3, n_samples). Row 0 holds the random effects' part of the scale on entry, and the leverages on return."""
    level_scratch: Floats  # (1 + stop, n_levels)
    coefficient_scratch: Floats  # (stop,)
    value: Floats  # (1,): R at the last evaluation.

    @classmethod
    def allocate(
        cls,
        scale_index: int,
        effect_columns: range,
        log_sd_slope: Floats,
        weight: Floats,
        n_mu_columns: int,
        level_indices: Ints,
    ) -> Self:
        n_samples, stop = weight.shape[1], effect_columns.stop
        return cls(
            scale_index=scale_index,
            start=effect_columns.start,
            stop=stop,
            log_sd_slope=log_sd_slope,
            sqrt_weight=np.sqrt(weight, order="C"),
            level_indices=level_indices.astype(np.int64),
            orthonormal_columns=np.zeros((n_mu_columns, n_samples + n_mu_columns)),
            sample_scratch=np.zeros((3, n_samples)),
            level_scratch=np.zeros((1 + stop, level_indices.max(initial=-1) + 1)),
            coefficient_scratch=np.zeros(stop),
            value=np.zeros(1),
        )


NO_REML_TERM = RemlTerm.allocate(0, range(0), np.zeros(0), np.zeros((1, 0)), 0, np.zeros(0, int))


@jit_subroutine
def evaluate_reml_term(
    reml: RemlTerm, feature_index: int, columns: Floats, theta: Floats, gradient: Floats, information: Floats
) -> float:
    """Return R, and add its derivatives in the scale's coefficients to `gradient` and `information`."""
    q, start, stop, log_sd_slope = reml.orthonormal_columns, reml.start, reml.stop, reml.log_sd_slope[feature_index]
    sqrt_w, product, traces = reml.sample_scratch[0], reml.sample_scratch[1], reml.coefficient_scratch
    # `sqrt_w` first accumulates the scale's centred predictor, and then becomes the diagonal of sqrt(W).
    for j in range(start, stop):
        add_multiple(sqrt_w, theta[j], columns[j])
    sqrt_weight = reml.sqrt_weight[min(feature_index, len(reml.sqrt_weight) - 1)]
    for i in range(len(sqrt_w)):
        sqrt_w[i] = sqrt_weight[i] * exp(clip(-log_sd_slope * sqrt_w[i], -_MAX_LOG_SD_DEVIATION, _MAX_LOG_SD_DEVIATION))
    reml.value[0] = -_normalise_level_columns(reml, sqrt_w) - _orthonormalise_columns(reml, columns, sqrt_w)
    leverage = sqrt_w
    fill_zeros(leverage)
    if len(reml.level_indices):
        _add_level_terms(reml, log_sd_slope, columns, information)
    for a in range(len(q)):
        for b in range(a + 1):
            _multiply_elementwise(q[a], q[b], product)
            if a == b:
                add_multiple(leverage, 1.0, product)
            for j in range(start, stop):
                traces[j] = log_sd_slope * compute_dot_product(product, columns[j])
                for other_j in range(start, j + 1):
                    information[j, other_j] -= (2.0 if a == b else 4.0) * traces[j] * traces[other_j]
    for j in range(start, stop):
        _multiply_elementwise(leverage, columns[j], product)
        gradient[j] += log_sd_slope * compute_dot_product(leverage, columns[j])
        for other_j in range(start, j + 1):
            information[j, other_j] += 2.0 * log_sd_slope**2 * compute_dot_product(product, columns[other_j])
    return reml.value[0]


@jit_inline
def _normalise_level_columns(reml: RemlTerm, sqrt_w: Floats) -> float:
    """Write the levels' weighted columns, at unit norm, to `sample_scratch[2]`. Return the sum of their log norms."""
    level_indices, squared_norms, level_columns = reml.level_indices, reml.level_scratch[0], reml.sample_scratch[2]
    log_norm_sum = 0.0
    _sum_products_by_level(level_indices, sqrt_w, sqrt_w, squared_norms)
    for squared_norm in squared_norms:
        log_norm_sum += 0.5 * log(squared_norm + _SQRT_RIDGE**2)
    for i in range(len(level_indices)):
        level_columns[i] = sqrt_w[i] / math.sqrt(squared_norms[level_indices[i]] + _SQRT_RIDGE**2)
    return log_norm_sum


@jit_inline
def _add_level_terms(reml: RemlTerm, log_sd_slope: float, columns: Floats, information: Floats) -> None:
    """Add the absorbed levels' part of the leverages, and of H * H: with themselves, and with every other column."""
    leverage, product, level_columns = reml.sample_scratch[0], reml.sample_scratch[1], reml.sample_scratch[2]
    traces = reml.level_scratch[1:]
    _multiply_elementwise(level_columns, level_columns, leverage)
    for a in range(-1, len(reml.orthonormal_columns)):
        _multiply_elementwise(level_columns, level_columns if a < 0 else reml.orthonormal_columns[a], product)
        for j in range(reml.start, reml.stop):
            _sum_products_by_level(reml.level_indices, product, columns[j], traces[j])
            for other_j in range(reml.start, j + 1):
                information[j, other_j] -= (
                    (2.0 if a < 0 else 4.0) * log_sd_slope**2 * compute_dot_product(traces[j], traces[other_j])
                )


@jit_inline
def _orthonormalise_columns(reml: RemlTerm, columns: Floats, sqrt_w: Floats) -> float:
    """Fill `orthonormal_columns` by modified Gram-Schmidt, after the levels. Return the sum of their log norms."""
    q, level_indices = reml.orthonormal_columns, reml.level_indices
    level_columns, level_projections = reml.sample_scratch[2], reml.level_scratch[0]
    log_norm_sum, n_samples = 0.0, len(sqrt_w)
    for a in range(len(q)):
        column = q[a]
        _multiply_elementwise(sqrt_w, columns[a], column[:n_samples])
        _sum_products_by_level(level_indices, level_columns, column, level_projections)
        for i in range(len(level_indices)):
            column[i] -= level_projections[level_indices[i]] * level_columns[i]
        for b in range(len(q)):
            column[n_samples + b] = _SQRT_RIDGE * (a == b)
        for b in range(a):
            add_multiple(column, -compute_dot_product(column, q[b]), q[b])
        norm = math.sqrt(compute_dot_product(column, column))
        for i in range(len(column)):
            column[i] *= 1.0 / norm
        log_norm_sum += log(norm)
    return log_norm_sum


@jit_inline
def _sum_products_by_level(level_indices: Ints, left: Floats, right: Floats, sums: Floats) -> None:
    fill_zeros(sums)
    for i in range(len(level_indices)):
        sums[level_indices[i]] += left[i] * right[i]


@jit_inline
def _multiply_elementwise(left: Floats, right: Floats, result: Floats) -> None:
    for i in range(len(result)):
        result[i] = left[i] * right[i]
