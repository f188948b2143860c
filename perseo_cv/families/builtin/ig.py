"""IG, the inverse Gaussian with mean mu and variance sigma^2 mu^3.

SciPy's `invgauss(mu * sigma**2, scale=1 / sigma**2)`.
"""

import math

import numpy as np
from scipy import special

from perseo_cv.families.kernel import MU, SIGMA, WIDTH, Block, Kernel, Y, store
from perseo_cv.families.location_scale import Derivatives
from perseo_cv.families.pilot import Pilot
from perseo_cv.families.record import Family, Predictors
from perseo_cv.families.shared.intervals import (
    WorkingInterval,
    combine_roughness,
    compute_exp_length_scale,
    integrate_intervals,
)
from perseo_cv.families.shared.panels import DensityConstants
from perseo_cv.families.shared.positive import CV_SIGMA, POSITIVE_MU, centre_log_interval
from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.compile import jit_inline
from perseo_cv.numerics.elementary import exp, expm1, log
from perseo_cv.numerics.special import HALF_LOG_2PI, asinh, compute_sinh_cosh

_MAX_NEWTON_STEPS = 40


@jit_inline
def _compute_derivatives(ratio: float, ratio_minus_one: float, weight: float, log_prefactor: float) -> Derivatives:
    """Return the kernel outputs from `ratio` = y / mu and `weight` = 1 / (sigma^2 y).

    `log_prefactor` holds the terms of the log density that are outside the exponent.
    """
    deviance, d_mu = weight * ratio_minus_one * ratio_minus_one, weight * ratio_minus_one * ratio
    return (
        log_prefactor - 0.5 * deviance,
        d_mu,
        deviance - 1.0,
        -d_mu - weight * ratio * ratio,
        -2.0 * d_mu,
        -2.0 * deviance,
    )


@Kernel
def kernel(block: Block, n: int) -> None:
    for i in range(n):
        y, eta_sigma = block[Y + i], block[SIGMA + i]
        ratio, log_prefactor = y * exp(-block[MU + i]), -eta_sigma - 1.5 * log(y) - HALF_LOG_2PI
        store(block, i, _compute_derivatives(ratio, ratio - 1.0, exp(-2.0 * eta_sigma) / y, log_prefactor))


@jit_inline
def transform_interval(block: Block, i: int) -> WorkingInterval:
    """Transform interval `i` to u = w - mode, where w = log(y / mu).

    With shape = 1 / (sigma^2 mu), the log density of w is -w / 2 - shape cosh(w) plus a constant.
    """
    log_shape = -2.0 * block[SIGMA + i] - block[MU + i]
    shape = exp(log_shape)
    mode = -asinh(0.5 / shape)
    lower, upper, width = centre_log_interval(block[Y + i], block[WIDTH + i], block[MU + i] + mode)
    return lower, upper, width, (shape, log_shape, mode)


@jit_inline
def evaluate_node(u: float, constants: DensityConstants) -> Derivatives:
    shape, log_shape, mode = constants[:3]
    ratio = exp(u + mode)
    return _compute_derivatives(ratio, expm1(u + mode), shape / ratio, 0.5 * (log_shape - u - mode) - HALF_LOG_2PI)


@jit_inline
def compute_roughness(u: float, constants: DensityConstants) -> float:
    shape, (sinh, cosh) = constants[0], compute_sinh_cosh(u + constants[2])
    return combine_roughness(0.5 + shape * sinh, math.sqrt(shape * cosh), compute_exp_length_scale(0.0))


@Kernel
def interval(block: Block, n: int) -> None:
    integrate_intervals(block, n, 2, transform_interval, evaluate_node, compute_roughness)


def start(pilot: Pilot) -> Predictors:
    """Return the maximum-likelihood intercept for the pilot's effects, and sigma for the resulting means."""
    ratio, inv_mean = np.exp(pilot.working - pilot.fitted), np.exp(-pilot.fitted)
    mean_factor = pilot.average(ratio * inv_mean) / pilot.average(inv_mean)
    variance = pilot.average(np.square(ratio / mean_factor - 1) * inv_mean / ratio)
    return pilot.fitted + np.log(mean_factor), 0.5 * np.log(np.maximum(variance, pilot.min_spread**2))


def _compute_tail_ratio(w: Floats, sqrt_shape: Floats, side: Floats) -> tuple[Floats, Floats]:
    """Return the normal score a at w = log(y / mu), and a tail probability divided by the normal density at a.

    `side` is 1 for the upper tail and -1 for the lower. The textbook cdf multiplies exp(2 shape), which overflows, by a
    normal tail probability that underflows.
    """
    a, b = 2 * sqrt_shape * np.sinh(0.5 * w), 2 * sqrt_shape * np.cosh(0.5 * w)
    ratio = math.sqrt(math.pi / 2) * (special.erfcx(side * a / math.sqrt(2)) - side * special.erfcx(b / math.sqrt(2)))
    return a, np.maximum(ratio, 0)


def tails(y: Floats, mu: Floats, sigma: Floats) -> tuple[Floats, Floats]:
    is_upper = y > mu
    w, sqrt_shape = np.log(y / mu), 1 / (sigma * np.sqrt(mu))
    a, ratio = _compute_tail_ratio(w, sqrt_shape, np.where(is_upper, 1.0, -1.0))
    with np.errstate(over="ignore"):
        tail = ratio * np.exp(-0.5 * a * a - HALF_LOG_2PI)
    return np.where(is_upper, 1 - tail, tail), np.where(is_upper, tail, 1 - tail)


def quantile(p: Floats, mu: Floats, sigma: Floats) -> Floats:
    """Return the quantile, by Newton's method on the log of the smaller tail probability.

    That is concave in w = log(y / mu), so steps that start beyond the quantile never overshoot.
    """
    p, mu, sigma = np.broadcast_arrays(p, mu, sigma)
    side, sqrt_shape = np.where(p > 0.5, 1.0, -1.0), 1 / (sigma * np.sqrt(mu))
    log_target = np.log(np.minimum(p, 1 - p))
    # The cdf is between one and two times the normal cdf at the normal score.
    w = 2 * np.arcsinh(special.ndtri(np.where(p > 0.5, p, 0.5 * p)) / (2 * sqrt_shape))
    for _ in range(_MAX_NEWTON_STEPS):
        a, ratio = _compute_tail_ratio(w, sqrt_shape, side)
        log_error = np.log(ratio) - 0.5 * a * a - HALF_LOG_2PI - log_target
        w = w + side * log_error * ratio * np.exp(0.5 * w) / sqrt_shape
        if not np.any(np.abs(log_error) > 1e-7):
            break
    return mu * np.exp(w)


FAMILY = Family(
    code="IG",
    title="inverse Gaussian",
    support="positive",
    parameters=(POSITIVE_MU, CV_SIGMA),
    kernel=kernel,
    interval=interval,
    start=start,
    tails=tails,
    quantile=quantile,
    mean=lambda mu, sigma: mu,
    examples=((10.0, 0.15), (0.5, 2.0), (1e10, 2e-7)),
)
