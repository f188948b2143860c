"""Tails and CRPS of a Poisson count whose rate is mu times a random factor: PO, NBI and PIG.

Sums over the counts become integrals over the mean, whose cost does not depend on the size of a count. With p(m) the
probability of y + 1 at mean m, and eta = log m:

    P(X > y)     = (y + 1) * integral of p(m) d eta, for m below mu; P(X <= y) is the same for m above mu
    E (X - y)+   = y (y + 1) * integral of |1 - mu / m| p(m) d eta, for m below mu; E (y - X)+ for m above mu

Both follow from differentiating in mu: X > y when the (y + 1)th event of a Poisson process comes before the rate.
p is log-concave in eta, and a family's kernel gives log p with its first two derivatives.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from perseo_cv.families.kernel import BLOCK, MU, OUT, ROW, SIGMA, Kernel, Y, call_kernel
from perseo_cv.numerics.arrays import Floats, apply_elementwise
from perseo_cv.numerics.compile import jit_cached, jit_inline, jit_reduction
from perseo_cv.numerics.elementary import exp, expm1
from perseo_cv.numerics.quadrature import compute_gauss_lobatto

_N_NODES = 24
_NODES, _WEIGHTS = compute_gauss_lobatto(_N_NODES)
# A panel's initial width changes log p by this much, up to a width of _MAX_PANEL_WIDTH.
_MAX_LOG_CHANGE = 24.0
_MAX_PANEL_WIDTH = 16.0
# Sufficient at every corner of the parameter bounds. An integral that needs more panels is NaN.
_MAX_PANELS = 100
# Rounding of eta perturbs p by about this much divided by the panel width, a lower bound on any error estimate.
_ROUNDING_NOISE = 1e-11
# A quantile search can evaluate the tails beyond this count, where the kernels overflow and no mass remains.
_MAX_COUNT = 1e32
_TAIL_TOLERANCE = 1e-11
_CRPS_TOLERANCE = 1e-6


@dataclass(frozen=True)
class MixedPoisson:
    """The tails and CRPS of one mixed Poisson family, computed from its `kernel` and `constant`.

    `expected_minimum(mu, sigma)` is E min(X, X') for independent X and X'.
    """

    kernel: Kernel
    constant: Kernel
    n_parameters: int
    expected_minimum: Callable[..., Floats]

    def tails(self, y: Floats, mu: Floats, sigma: Floats | float = 0.0) -> tuple[Floats, Floats]:
        """Return (cdf, sf). Integrate the one that is probably smaller, and the other instead if that exceeds 0.9."""
        y, mu, sigma = np.broadcast_arrays(np.minimum(y, _MAX_COUNT), mu, sigma)
        is_upward = mu > y + 1
        tail = np.asarray((y + 1) * self._integrate_pmf(y, mu, sigma, is_upward, weighted=False))
        complement = np.asarray(1 - tail)
        is_near_one = tail > 0.9
        if is_near_one.any():
            y, mu, sigma = y[is_near_one], mu[is_near_one], sigma[is_near_one]
            integral = self._integrate_pmf(y, mu, sigma, ~is_upward[is_near_one], weighted=False)
            complement[is_near_one] = (y + 1) * integral
            tail[is_near_one] = 1 - complement[is_near_one]
        return np.where(is_upward, tail, complement), np.where(is_upward, complement, tail)

    def crps(self, y: Floats, mu: Floats, sigma: Floats | float = 0.0, weight: Floats | float = 1.0) -> Floats:
        """Return the CRPS, by expanding the sum over k of (P(X > k) - [k < y])^2.

        The probabilities of positive counts are multiplied by `weight`, and the remaining mass is at 0.
        """
        y, mu, sigma = np.broadcast_arrays(y, mu, sigma)
        limited_mean = np.zeros(y.shape)  # E min(X, y)
        is_positive = y > 0
        count, mean = y[is_positive], mu[is_positive]
        partial_moment = (
            count * (count + 1) * self._integrate_pmf(count, mean, sigma[is_positive], mean > count, weighted=True)
        )
        limited_mean[is_positive] = np.minimum(count, mean) - partial_moment
        return y + weight * (weight * apply_elementwise(self.expected_minimum, mu, sigma) - 2 * limited_mean)

    def _integrate_pmf(self, y: Floats, mu: Floats, sigma: Floats, is_upward: np.ndarray, *, weighted: bool) -> Floats:
        """Integrate p from log `mu`, upward where `is_upward`. With `weighted`, multiply p by |1 - mu / m|."""
        loop = functools.partial(_integrate_entries, self.kernel.address, OUT + (1 + self.n_parameters) * ROW, weighted)
        with np.errstate(divide="ignore"):
            etas = np.log(mu), np.log(sigma)
        integral = apply_elementwise(loop, y + 1, *etas, np.where(is_upward, 1.0, -1.0))
        return integral * np.exp(self.constant(y + 1, 0.0)[0])


@jit_cached
def _integrate_entries(
    address: int,
    curvature_row: int,
    weighted: bool,
    count: Floats,
    eta_mu: Floats,
    eta_sigma: Floats,
    direction: Floats,
) -> Floats:
    block, totals = np.zeros(BLOCK), np.empty(len(count))
    for entry in range(len(count)):
        for i in range(_N_NODES):
            block[Y + i], block[SIGMA + i] = count[entry], eta_sigma[entry]
        totals[entry] = _integrate_outward(address, block, curvature_row, eta_mu[entry], direction[entry], weighted)
    return totals


@jit_inline
def _integrate_outward(
    address: int, block: Floats, curvature_row: int, eta: float, direction: float, weighted: bool
) -> float:
    """Add panels from `eta` in `direction`, until the remaining integral is negligible or an exponential tail."""
    tolerance = _CRPS_TOLERANCE if weighted else _TAIL_TOLERANCE
    # p is multiplied by weight_intercept + weight_slope (mu / m - 1).
    weight_intercept, weight_slope = (0.0, -direction) if weighted else (1.0, 0.0)
    block[MU] = eta
    call_kernel(address, block, 1)
    if exp(block[OUT]) == 0.0:
        return 0.0
    total, offset, width = 0.0, 0.0, _choose_panel_width(block[OUT + ROW], block[curvature_row])
    last_node = _N_NODES - 1
    for _ in range(_MAX_PANELS):
        step = direction * width
        for i in range(_N_NODES):
            block[MU + i] = eta + (offset + step * _NODES[i])
        call_kernel(address, block, _N_NODES)
        mean, mean_slope = _average_panel(block, offset, step, weight_intercept, weight_slope)
        # A conservative error estimate: the integral of the slope must equal the change between the two ends.
        error = width * abs(step * mean_slope - (block[MU + last_node] - block[MU]))
        if error > (tolerance + _ROUNDING_NOISE / width) * (total + width * mean) + 1e-300:
            width *= 0.5
            continue
        total, offset = total + width * mean, offset + step
        decay_rate, curvature = -direction * block[OUT + ROW + last_node], block[curvature_row + last_node]
        min_decay_rate = decay_rate - 1.0 if weight_slope > 0.0 else decay_rate
        if min_decay_rate > 0.0:
            remainder = (
                block[MU + last_node]
                + abs(weight_slope) * exp(block[OUT + last_node] - offset) / (decay_rate - weight_slope)
            ) / decay_rate
            if remainder * min(1.0, math.sqrt(abs(curvature)) / min_decay_rate) <= tolerance * (total + remainder):
                return total + remainder
        width = _choose_panel_width(decay_rate, curvature)
    return math.nan


@jit_inline
def _choose_panel_width(slope: float, curvature: float) -> float:
    return min(
        2.0 * _MAX_LOG_CHANGE / (abs(slope) + math.sqrt(slope * slope + 2.0 * _MAX_LOG_CHANGE * abs(curvature))),
        _MAX_PANEL_WIDTH,
    )


@jit_reduction
def _average_panel(
    block: Floats, offset: float, step: float, weight_intercept: float, weight_slope: float
) -> tuple[float, float]:
    """Return the means of the integrand and of its slope over a panel. The integrand overwrites the nodes in row MU."""
    mean, mean_slope = 0.0, 0.0
    for i in range(_N_NODES):
        p, weight_change = exp(block[OUT + i]), weight_slope * expm1(-offset - step * _NODES[i])
        value = p * (weight_intercept + weight_change)
        block[MU + i] = value
        mean += _WEIGHTS[i] * value
        mean_slope += _WEIGHTS[i] * (value * block[OUT + ROW + i] - p * (weight_slope + weight_change))
    return mean, mean_slope
