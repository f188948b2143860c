"""Solve for the size factor of one sample, given each feature's mean abundance and dispersion.

In a sample with size factor s, a feature has the mean mu = s * abundance and the variance mu + dispersion * mu^2. The
first (Poisson) term applies to counts only. s solves the quasi-likelihood equation with Huber's bound on each term:

    sum over features of clip((y - mu) * mu / variance, -_HUBER_BOUND, _HUBER_BOUND) + 1/2 = 0.

On small counts this is a ratio of totals, and on large ones close to a median of ratios. A feature that differs between
the training samples has a large dispersion, and so little weight. The 1/2 is Firth's correction for the bias of a log.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from perseo_cv.numerics.arrays import Floats, Ints
from perseo_cv.numerics.compile import jit_cached, jit_inline, jit_no_alloc, jit_reduction, jit_subroutine
from perseo_cv.numerics.gauss_rules import MAX_GAUSS_NODES, SCRATCH_ROWS, compute_gauss_rule

# At any abundance and dispersion this clips about 1% of the mean, so the bias does not change with sequencing depth.
_HUBER_BOUND = 4.0


class ZeroTermQuadrature(NamedTuple):
    """A quadrature rule for the estimating equation of an all-zero sample, which avoids a pass over the features.

    The term of a zero is a logistic function of log(size factor * abundance * dispersion), divided by the dispersion.
    So a Gauss rule in abundance * dispersion replaces the sum over features, with a correction for the clipped terms.
    """

    nodes: Floats
    weights: Floats
    clippable: Floats
    """(3, n_clippable), ascending in row 0: the size factor above which a term is clipped, abundance, dispersion."""
    total_abundance: float

    @classmethod
    def from_reference(cls, abundances: Floats, dispersions: Floats) -> Self:
        nodes, weights = np.zeros((2, MAX_GAUSS_NODES))
        scratch = np.empty((SCRATCH_ROWS, len(abundances) + MAX_GAUSS_NODES))
        n_nodes = _fill_gauss_rule(np.log(abundances * dispersions), 1 / dispersions, scratch, nodes, weights)
        is_clippable = _HUBER_BOUND * dispersions < 1
        thresholds = _HUBER_BOUND / (abundances[is_clippable] * (1 - _HUBER_BOUND * dispersions[is_clippable]))
        clippable = np.array([thresholds, abundances[is_clippable], dispersions[is_clippable]])
        clippable = clippable.take(thresholds.argsort(), axis=1)
        return cls(np.exp(nodes[:n_nodes]), weights[:n_nodes], clippable, abundances.sum())


@jit_no_alloc
def _fill_gauss_rule(points: Floats, masses: Floats, scratch: Floats, nodes: Floats, weights: Floats) -> int:
    """Write the Gauss rule for `masses` at `points` into `nodes` and `weights`, and return the number of nodes."""
    return compute_gauss_rule(points, masses, math.pi, 1e-18, scratch, nodes, weights)


@jit_cached
def solve_dense_size_factors(y: Floats, abundances: Floats, dispersions: Floats, poisson_term: float) -> Floats:
    """Return the log size factors for `y`, (n_samples, n_features). `poisson_term` is 1 for counts and 0 otherwise.

    NaN in `y` is ignored, and a sample with only NaN gets NaN.
    """
    log_size_factors = np.empty(len(y))
    for sample in range(len(y)):
        log_size_factors[sample] = _solve_sample(y[sample], abundances, dispersions, poisson_term, None)
    return log_size_factors


@jit_cached
def solve_sparse_size_factors(
    indptr: Ints, indices: Ints, counts: Floats, abundances: Floats, dispersions: Floats, zero_terms: ZeroTermQuadrature
) -> Floats:
    """Return the log size factors for the CSR matrix `(counts, indices, indptr)`, which has one row per sample."""
    log_size_factors = np.empty(len(indptr) - 1)
    for sample in range(len(log_size_factors)):
        entries = slice(indptr[sample], indptr[sample + 1])
        log_size_factors[sample] = _solve_sample(
            counts[entries], abundances[indices[entries]], dispersions[indices[entries]], 1.0, zero_terms
        )
    return log_size_factors


@jit_subroutine
def _solve_sample(
    y: Floats, abundances: Floats, dispersions: Floats, poisson_term: float, zero_terms: ZeroTermQuadrature | None
) -> float:
    """Solve for one sample's log size factor by Newton's method, with bisection where a step would leave the bracket.

    With `zero_terms`, the reference features that `y` does not list have a count of zero.
    """
    total = expected_total = listed_abundance = 0.0
    for feature in range(len(y)):
        listed_abundance += abundances[feature]
        if y[feature] >= 0:
            total += y[feature]
            expected_total += abundances[feature]
    if zero_terms is not None and zero_terms.total_abundance - listed_abundance > 1e-12 * listed_abundance:
        expected_total += zero_terms.total_abundance - listed_abundance
    if expected_total == 0:
        return math.nan
    log_size, lower, upper = math.log((total + poisson_term / 2) / expected_total), -math.inf, math.inf
    for _ in range(200):
        score, information = _compute_score(y, abundances, dispersions, poisson_term, math.exp(log_size))
        if zero_terms is not None:
            zero_sums = _compute_zero_score(abundances, dispersions, zero_terms, math.exp(log_size))
            score, information = score + zero_sums[0], max(information + zero_sums[1], 0.0)
        step = max(-1.0, min(score / information, 1.0))  # `information` is zero where every term is clipped.
        if abs(step) < 1e-9:
            return log_size + step
        lower, upper = (log_size, upper) if score > 0 else (lower, log_size)
        log_size = log_size + step if lower < log_size + step < upper else (lower + upper) / 2
    return log_size


@jit_reduction
def _compute_score(
    y: Floats, abundances: Floats, dispersions: Floats, poisson_term: float, size_factor: float
) -> tuple[float, float]:
    """Return the left side of the estimating equation, and its negative derivative in the log size factor."""
    score, information = 0.5, 0.0
    for feature in range(len(y)):
        term, curvature = _compute_term(
            y[feature], size_factor * abundances[feature], dispersions[feature], poisson_term
        )
        score += max(-_HUBER_BOUND, min(term, _HUBER_BOUND)) if y[feature] >= 0 else 0.0
        information += curvature if abs(term) < _HUBER_BOUND else 0.0
    return score, information


@jit_reduction
def _compute_zero_score(
    abundances: Floats, dispersions: Floats, zero_terms: ZeroTermQuadrature, size_factor: float
) -> tuple[float, float]:
    """Return the two sums of `_compute_score` for a zero count in every reference feature except those listed."""
    score = information = 0.0
    for k in range(len(zero_terms.nodes)):
        term, curvature = _compute_term(0.0, size_factor * zero_terms.nodes[k], 1.0, 1.0)
        score, information = score + zero_terms.weights[k] * term, information + zero_terms.weights[k] * curvature
    for k in range(zero_terms.clippable.shape[1]):
        if zero_terms.clippable[0, k] > size_factor:
            break
        term, curvature = _compute_term(0.0, size_factor * zero_terms.clippable[1, k], zero_terms.clippable[2, k], 1.0)
        score, information = score - _HUBER_BOUND - term, information - curvature
    for feature in range(len(abundances)):
        term, curvature = _compute_term(0.0, size_factor * abundances[feature], dispersions[feature], 1.0)
        score -= max(-_HUBER_BOUND, term)
        information -= curvature if term > -_HUBER_BOUND else 0.0
    return score, information


@jit_inline
def _compute_term(value: float, mu: float, dispersion: float, poisson_term: float) -> tuple[float, float]:
    """Return one feature's unclipped term, and its negative derivative in log `mu`."""
    precision = 1 / (poisson_term + dispersion * mu)
    return (value - mu) * precision, mu * precision * (poisson_term + dispersion * value) * precision
