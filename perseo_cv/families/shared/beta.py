"""The beta distribution with mean mu and precision sigma, on which BE, BEo and BEZI are built.

Its shape parameters are mu sigma and (1 - mu) sigma, and its variance is mu (1 - mu) / (1 + sigma).
"""

import math

import numpy as np
from scipy import special

from perseo_cv.families.kernel import MU, OUT, ROW, SIGMA, WIDTH, Block, Kernel, Y, store
from perseo_cv.families.links import LOG, LOGIT
from perseo_cv.families.location_scale import Derivatives
from perseo_cv.families.pilot import Pilot
from perseo_cv.families.record import Family, Parameter, Prior
from perseo_cv.families.shared.intervals import (
    WorkingInterval,
    combine_roughness,
    compute_exp_length_scale,
    integrate_intervals,
)
from perseo_cv.families.shared.panels import DensityConstants
from perseo_cv.families.shared.shape_terms import compute_gamma_terms
from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.compile import jit_inline
from perseo_cv.numerics.elementary import clip, exp, expm1, log, log1p, log_near_one, logistic
from perseo_cv.numerics.special import HALF_LOG_2PI

MEAN = Parameter("mu", LOGIT, bounds=(-100.0, 100.0))
PRECISION = Parameter("sigma", LOG, bounds=(-15.0, 50.0), prior=Prior(3.0, 2.0, widening=-0.5))


@jit_inline
def compute_constants(logit_mean: float, precision: float, log_precision: float) -> DensityConstants:
    """Return the mean, 1 - mean, the precision, and the part of each kernel output that does not depend on y."""
    mean, complement, log_mean, log_complement = logistic(clip(logit_mean, -300.0, 300.0))
    a_terms = compute_gamma_terms(mean * precision)
    b_terms = compute_gamma_terms(complement * precision)
    sum_terms = compute_gamma_terms(precision)
    return (
        mean,
        complement,
        precision,
        0.5 * (log_precision + log_mean + log_complement) + a_terms[0] + b_terms[0] - sum_terms[0] - HALF_LOG_2PI,
        complement * a_terms[1] - mean * b_terms[1],
        a_terms[1] + b_terms[1] - sum_terms[1],
        -precision * mean * complement - complement * complement * a_terms[2] - mean * mean * b_terms[2],
        mean * b_terms[2] - complement * a_terms[2],
        sum_terms[2] - a_terms[2] - b_terms[2],
    )


@jit_inline
def _compute_logit_derivatives(
    log_y_ratio: float, log_complement_ratio: float, constants: DensityConstants
) -> Derivatives:
    """Return the log density of logit y and its derivatives, from log(y / mean) and log((1 - y) / (1 - mean)).

    Derivatives are in the logit of the mean and the log of the precision. The direct formula has three log-gammas,
    which cancel at a high precision.
    """
    mean, complement, precision = constants[:3]
    exponent = precision * (mean * log_y_ratio + complement * log_complement_ratio)
    d_mean = precision * mean * complement * (log_y_ratio - log_complement_ratio) + constants[4]
    d_precision = exponent + constants[5]
    d_mean_mean = (complement - mean) * d_mean + constants[6]
    return exponent + constants[3], d_mean, d_precision, d_mean_mean, d_mean + constants[7], d_precision + constants[8]


@jit_inline
def compute_derivatives(y: float, constants: DensityConstants) -> Derivatives:
    """Return the log density of `y` and its derivatives in the logit of the mean and the log of the precision."""
    mean, complement = constants[:2]
    residual = y - mean if mean < 0.5 else complement - (1.0 - y)
    inv_mean, inv_complement = 1.0 / mean, 1.0 / complement
    log_y_ratio = log_near_one(y * inv_mean, residual * inv_mean)
    log_complement_ratio = log_near_one((1.0 - y) * inv_complement, -residual * inv_complement)
    outputs = _compute_logit_derivatives(log_y_ratio, log_complement_ratio, constants)
    return (outputs[0] - log_y_ratio - log_complement_ratio - log(mean * complement), *outputs[1:])


@jit_inline
def evaluate_node(u: float, constants: DensityConstants) -> Derivatives:
    """Return the log density of u = logit y - logit mean and its derivatives, even where y would round to 0 or 1."""
    mean, complement = constants[:2]
    clipped_u = clip(u, -400.0, 400.0)
    odds, expm1_u = exp(clipped_u), expm1(clipped_u)
    inv_odds = 1.0 / odds
    log_y_ratio = -log_near_one(mean + complement * inv_odds, -complement * expm1_u * inv_odds) + (
        u - clipped_u if u < 0.0 else 0.0
    )
    log_complement_ratio = -log_near_one(complement + mean * odds, mean * expm1_u) - (u - clipped_u if u > 0.0 else 0.0)
    return _compute_logit_derivatives(log_y_ratio, log_complement_ratio, constants)


@jit_inline
def compute_roughness(u: float, constants: DensityConstants) -> float:
    """Return the roughness at `u`. The length scale is shortest between the mode and y = 1/2."""
    mean, complement, precision = constants[:3]
    expm1_u = expm1(clip(u, -400.0, 400.0))
    inv_total, u_at_half = 1.0 / (complement + mean * (1.0 + expm1_u)), log(complement / mean)
    information = precision * mean * complement * inv_total
    distance_outside = max(u - max(u_at_half, 0.0), min(u_at_half, 0.0) - u)
    return combine_roughness(
        information * expm1_u,
        math.sqrt(information * (1.0 + expm1_u) * inv_total),
        compute_exp_length_scale(-distance_outside),
    )


@jit_inline
def transform_logit_interval(upper: float, width: float, logit_mean: float) -> tuple[float, float, float]:
    """Return the lower end, upper end and width of an interval in u. Either end may lie outside (0, 1) in y."""
    lower = upper - width
    clipped_lower, clipped_upper = clip(lower, 0.0, 1.0), clip(upper, 0.0, 1.0)
    u_width = (
        log1p(width / (clipped_lower * (1.0 - clipped_upper))) if (clipped_lower < 1.0) & (clipped_upper > 0.0) else 0.0
    )
    u_lower = log(clipped_lower / (1.0 - clipped_lower)) - logit_mean
    u_upper = log(clipped_upper / (1.0 - clipped_upper)) - logit_mean
    return (u_lower, u_upper, u_width) if u_width != 0.0 else (0.0, 0.0, 0.0)


@jit_inline
def _compute_block_constants(block: Block, i: int) -> DensityConstants:
    return compute_constants(block[MU + i], exp(block[SIGMA + i]), block[SIGMA + i])


@jit_inline
def _transform_interval(block: Block, i: int) -> WorkingInterval:
    return (
        *transform_logit_interval(block[Y + i], block[WIDTH + i], block[MU + i]),
        _compute_block_constants(block, i),
    )


@Kernel
def kernel(block: Block, n: int) -> None:
    for i in range(n):
        store(block, i, compute_derivatives(block[Y + i], _compute_block_constants(block, i)))


@Kernel
def interval(block: Block, n: int) -> None:
    integrate_intervals(block, n, 2, _transform_interval, evaluate_node, compute_roughness)


@jit_inline
def load_outputs(block: Block, i: int) -> Derivatives:
    offset = OUT + i
    return (
        block[offset],
        block[offset + ROW],
        block[offset + 2 * ROW],
        block[offset + 3 * ROW],
        block[offset + 4 * ROW],
        block[offset + 5 * ROW],
    )


def estimate_start(pilot: Pilot) -> tuple[Floats, Floats]:
    """Return starting values of the logit of the mean and the log of the precision, from the moments of logit y."""
    centre = special.expit(pilot.fitted)
    variance = np.square(pilot.spread)
    mean = special.expit(pilot.fitted + (1 - 2 * centre) * 0.5 * np.log1p(variance))
    precision = pilot.average(1 / (mean * (1 - mean) + 1e-12)) / variance + 1 / np.sqrt(1 + variance)
    return special.logit(np.clip(mean, 1e-40, 1 - 1e-15)), np.log(precision)


def tails(y: Floats, a: Floats, b: Floats) -> tuple[Floats, Floats]:
    """Return (cdf, sf). SciPy's `betaincc` is much slower than `betainc`, so use it only where 1 - cdf loses digits."""
    y, a, b = np.broadcast_arrays(y, a, b)
    cdf = np.asarray(special.betainc(a, b, y))
    sf, is_upper_tail = np.asarray(1 - cdf), cdf > 0.999
    sf[is_upper_tail] = special.betaincc(a[is_upper_tail], b[is_upper_tail], y[is_upper_tail])
    return cdf, sf


def quantile(p: Floats, a: Floats, b: Floats) -> Floats:
    """Return the quantile. Near 0 invert the cdf as a power of y, because `betaincinv` can stall at 1.4e-17 there."""
    power_law = np.exp(np.minimum((np.log(p) + np.log(a) + special.betaln(a, b)) / a, 0.0))
    return np.where(power_law * (1 + b) < 1e-13, power_law, special.betaincinv(a, b, p))


def crps(y: Floats, a: Floats, b: Floats) -> Floats:
    """Return the CRPS (Taillardat et al. 2016, Mon Weather Rev 144:2375), with a density for the difference of cdfs."""
    precision = a + b
    density = np.exp(kernel(y, 0.0, (np.log(a / b), np.log(precision)))[0])
    mean_difference_term = (
        special.poch(a, 0.5) * special.poch(b, 0.5) / (math.sqrt(math.pi) * special.poch(precision, 0.5))
    )
    residual = np.where(a < b, y - a / precision, b / precision - (1 - y))
    return (
        residual * (2 * special.betainc(a, b, y) - 1) + (2 * density * y * (1 - y) - mean_difference_term) / precision
    )


def compute_shapes(mu: Floats, sigma: Floats) -> tuple[Floats, Floats]:
    return mu * sigma, (1 - mu) * sigma


# Not named `FAMILY`, so not registered: gamlss has this parameterisation only with a mass at 0, as BEZI.
BY_PRECISION = Family(
    code="BEP",
    title="beta, precision sigma",
    support="unit",
    parameters=(MEAN, PRECISION),
    kernel=kernel,
    interval=interval,
    start=estimate_start,
    tails=lambda y, mu, sigma: tails(y, *compute_shapes(mu, sigma)),
    quantile=lambda p, mu, sigma: quantile(p, *compute_shapes(mu, sigma)),
    mean=lambda mu, sigma: mu,
    crps=lambda y, mu, sigma: crps(y, *compute_shapes(mu, sigma)),
    examples=((0.3, 15.0), (0.6, 1.8), (0.005, 2.5e5)),
)
