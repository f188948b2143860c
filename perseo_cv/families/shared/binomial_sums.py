"""Tails and CRPS of the beta-binomial (the binomial at sigma = 0), by sums that run outward from y.

The CRPS is the expected distance from y to the nearer of two independent draws, counted only if both are on the same
side of y. All its terms are positive, so nothing cancels. Where the probabilities change quickly, they are added term
by term. Elsewhere an Euler-Maclaurin panel of 24 nodes replaces any number of terms. A bell-shaped distribution needs a
few panels for any number of trials, and one concentrated at 0 or n needs one more per factor of eight.
"""

import math

import numpy as np

from perseo_cv.families.shared.count_densities import compute_nb_derivatives, compute_saturated_poisson
from perseo_cv.numerics.arrays import Floats, apply_elementwise
from perseo_cv.numerics.compile import jit_cached, jit_inline, jit_reduction
from perseo_cv.numerics.elementary import exp, log
from perseo_cv.numerics.quadrature import compute_euler_maclaurin_rule

_N_NODES = 24
_NODES, _WEIGHTS, _CUMULATIVE_WEIGHTS = compute_euler_maclaurin_rule(_N_NODES)
# This many individual terms cost about as much as one panel.
_MIN_PANEL_LENGTH = 192.0
# The log probability changes by at most about this much across a panel.
_MAX_LOG_CHANGE = 36.0
# Before the mode, terms with a log probability below this are skipped.
_MIN_LOG_PROBABILITY = -80.0
# A sum stops when the remaining mass is below this fraction of the accumulated mass.
_TOLERANCE = 1e-10
# A smaller sigma changes no probability.
_MIN_SIGMA = 1e-32

# The number of trials, the probabilities of success and of failure, and 1 / sigma.
BetaBinomial = tuple[float, float, float, float]
# Running sums over counts: of p, of p times the distance from y, and over pairs of p p' times the smaller distance.
Sums = tuple[float, float, float]


def tails(y: Floats, mu: Floats, sigma: Floats | float, trials: Floats) -> tuple[Floats, Floats]:
    signed_tail = apply_elementwise(_compute_signed_tails, y, mu, sigma, trials)
    is_lower, tail = np.signbit(signed_tail), np.abs(signed_tail)
    return np.where(is_lower, tail, 1 - tail), np.where(is_lower, 1 - tail, tail)


def crps(y: Floats, mu: Floats, sigma: Floats | float, trials: Floats) -> Floats:
    return apply_elementwise(_compute_crps, y, mu, sigma, trials)


@jit_inline
def _compute_nb_log_pmf(y: float, mean: float, size: float) -> float:
    return compute_nb_derivatives(y, mean, size)[0] + compute_saturated_poisson(y)


@jit_inline
def _compute_unnormalised_log_pmf(k: float, distribution: BetaBinomial) -> float:
    """Return log P(k) plus a constant, as the sum of two negative binomial terms. See `bb.compute_derivatives`."""
    n, p, q, size = distribution
    return _compute_nb_log_pmf(k, n * p, size * p) + _compute_nb_log_pmf(n - k, n * q, size * q)


@jit_inline
def _compute_pmf_ratio(k: float, distribution: BetaBinomial) -> float:
    """Return P(k + 1) / P(k)."""
    n, p, q, size = distribution
    return (n - k) * (k + size * p) / ((k + 1.0) * (n - k - 1.0 + size * q))


@jit_inline
def _choose_panel_length(k: float, slope: float, distribution: BetaBinomial) -> float:
    """Return the length of the panel from `k`, which avoids the gamma functions' poles at the ends of the support."""
    n, p, q, size = distribution
    alpha, beta = size * p, size * q
    curvature = abs(alpha - 1.0) / ((k + alpha) * (k + 1.0)) + abs(beta - 1.0) / ((n - k + beta) * (n - k + 1.0))
    smooth_length = 2.0 * _MAX_LOG_CHANGE / (abs(slope) + math.sqrt(slope * slope + 2.0 * _MAX_LOG_CHANGE * curvature))
    return np.floor(min(smooth_length, 7.0 * k, 0.875 * (n - k)))


@jit_inline
def _add_terms(sums: Sums, k: float, length: float, p: float, origin: float, distribution: BetaBinomial) -> Sums:
    """Add `length` consecutive terms to `sums`. The first is at count `k` and has probability `p`."""
    mass, moment, pair_sum = sums
    for _ in range(int(length)):
        weighted = p * (k - origin)
        mass, moment, pair_sum = mass + p, moment + weighted, pair_sum + p * (2.0 * moment + weighted)
        p *= _compute_pmf_ratio(k, distribution)
        k += 1.0
    return mass, moment, pair_sum


@jit_reduction
def _add_panel(sums: Sums, p: Floats, distance: float, length: float) -> Sums:
    """Add a panel of `length` counts that starts at `distance` from y.

    The first half of `p` holds the probabilities at the nodes, and the second half is scratch space.
    """
    mass, moment, pair_sum = sums
    inv_length, initial_moment = 1.0 / length, moment
    for i in range(_N_NODES):
        p[_N_NODES + i] = p[i] * (distance + length * _NODES[i])
    for i in range(_N_NODES):
        partial_moment = initial_moment
        for j in range(_N_NODES):
            partial_moment += p[_N_NODES + j] * (
                length * _CUMULATIVE_WEIGHTS[0, j, i] + inv_length * _CUMULATIVE_WEIGHTS[1, j, i]
            )
        weight = length * _WEIGHTS[0, i] + inv_length * (_WEIGHTS[1, i] + inv_length * inv_length * _WEIGHTS[2, i])
        mass += weight * p[i]
        moment += weight * p[_N_NODES + i]
        pair_sum += 2.0 * weight * p[i] * partial_moment
    return mass, moment, pair_sum


@jit_cached
def _sum_upper_tail(y: float, distribution: BetaBinomial, log_normaliser: float, scratch: Floats) -> Sums:
    """Return the sums over the counts above `y`."""
    n, _, q, size = distribution
    sums, k = (0.0, 0.0, 0.0), y + 1.0
    while k <= n:
        log_p = _compute_unnormalised_log_pmf(k, distribution) - log_normaliser
        slope = log(_compute_pmf_ratio(k, distribution))
        p = exp(log_p)
        if math.isnan(p):
            return p, p, p
        # If the second shape parameter is below 1, the probabilities increase again towards n.
        if slope <= 0.0 and size * q >= 1.0 and p * (n - k + 1.0) <= _TOLERANCE * sums[0]:
            break
        if slope > 0.0 and log_p + slope < _MIN_LOG_PROBABILITY and (n - k) * slope > _MIN_LOG_PROBABILITY - log_p:
            k += max(np.floor((_MIN_LOG_PROBABILITY - log_p) / slope), 1.0)
            continue
        length = _choose_panel_length(k, slope, distribution)
        if length >= _MIN_PANEL_LENGTH:
            for i in range(_N_NODES):
                scratch[i] = exp(
                    _compute_unnormalised_log_pmf(k - 0.5 + length * _NODES[i], distribution) - log_normaliser
                )
            sums = _add_panel(sums, scratch, k - 0.5 - y, length)
        else:
            length = min(_MIN_PANEL_LENGTH, n - k + 1.0)
            sums = _add_terms(sums, k, length, p, y, distribution)
        k += length
    return sums


@jit_inline
def _build_reflected_pair(mu: float, sigma: float, n: float) -> tuple[BetaBinomial, BetaBinomial, float]:
    """Return the distributions of the successes and of the failures, and their log normalising constant."""
    p, q, size = max(mu, 1e-100), max(1.0 - mu, 1e-100), 1.0 / max(sigma, _MIN_SIGMA)
    return (n, p, q, size), (n, q, p, size), _compute_nb_log_pmf(n, n, size)


@jit_cached
def _compute_crps(y: Floats, mu: Floats, sigma: Floats, trials: Floats) -> Floats:
    result, scratch = np.empty(len(y)), np.empty(2 * _N_NODES)
    for entry in range(len(y)):
        successes, failures, log_normaliser = _build_reflected_pair(mu[entry], sigma[entry], trials[entry])
        upper_sum = _sum_upper_tail(y[entry], successes, log_normaliser, scratch)[2]
        result[entry] = upper_sum + _sum_upper_tail(trials[entry] - y[entry], failures, log_normaliser, scratch)[2]
    return result


@jit_cached
def _compute_signed_tails(y: Floats, mu: Floats, sigma: Floats, trials: Floats) -> Floats:
    """Return the survival function or minus the cdf, whichever is not near 1."""
    result, scratch = np.empty(len(y)), np.empty(2 * _N_NODES)
    for entry in range(len(y)):
        successes, failures, log_normaliser = _build_reflected_pair(mu[entry], sigma[entry], trials[entry])
        is_lower = y[entry] + 0.5 < mu[entry] * trials[entry]
        for _ in range(2):
            start = trials[entry] - y[entry] - 1.0 if is_lower else y[entry]
            mass = _sum_upper_tail(start, failures if is_lower else successes, log_normaliser, scratch)[0]
            result[entry] = -mass if is_lower else mass
            if mass < 0.9:
                break
            is_lower = not is_lower
    return result
