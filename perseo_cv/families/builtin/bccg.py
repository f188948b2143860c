"""BCCG, the Box-Cox normal of Cole and Green 1992.

z = ((y / mu)^nu - 1) / (sigma nu) is standard normal, truncated to y > 0. mu approximates the median, and sigma the
coefficient of variation. It is the log-normal at nu = 0. For nu < 0 the upper tail decays only as y^nu, so the mean is
infinite for -1 <= nu < 0.
"""

import math

import numpy as np
from scipy import special

from perseo_cv.families.builtin import logno
from perseo_cv.families.kernel import MU, NU, OUT, SIGMA, WIDTH, Block, Kernel, Y, store
from perseo_cv.families.links import IDENTITY
from perseo_cv.families.pilot import Pilot
from perseo_cv.families.record import Family, Nested, Parameter, Predictors
from perseo_cv.families.shared.intervals import (
    WorkingInterval,
    combine_roughness,
    compute_exp_length_scale,
    integrate_intervals,
)
from perseo_cv.families.shared.panels import DensityConstants
from perseo_cv.families.shared.positive import (
    CV_SIGMA,
    POWER_NU,
    apply_skew_chain_rule,
    centre_log_interval,
    estimate_start_power,
)
from perseo_cv.families.shared.shape_terms import Terms
from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.compile import jit_inline
from perseo_cv.numerics.elementary import clip, exp, log, log1p
from perseo_cv.numerics.special import HALF_LOG_2PI, compute_exprel, compute_mills_ratio

# Truncation this many standard deviations from the mean removes a mass that underflows.
_MAX_TRUNCATION_POINT = 40.0
# Where the distance to the truncation point times (1 + that point) is below this, a series is more accurate than a
# difference of normal cdfs.
_SERIES_DISTANCE = 1e-4
# The trapezoidal rule for the mean, in s, with log y linear in sinh(s). The truncated side needs the longer range.
_MEAN_STEP = 1 / 12
_MEAN_NODES = np.arange(-24, 5, _MEAN_STEP)


@jit_inline
def compute_truncation_terms(skew: float) -> Terms:
    """Return -log of the normal mass left by truncation at 1 / |skew|, and two derivatives in skew = sigma nu."""
    truncation = clip(1.0 / abs(skew), 0.0, _MAX_TRUNCATION_POINT)
    density = exp(-0.5 * truncation * truncation - HALF_LOG_2PI)
    truncated_mass = density * compute_mills_ratio(truncation)
    hazard = density / (1.0 - truncated_mass)
    slope = hazard * truncation * truncation
    return (
        -log1p(-truncated_mass),
        math.copysign(slope, skew),
        slope * truncation * ((truncation + hazard) * truncation - 2.0),
    )


@jit_inline
def compute_constants(block: Block, i: int) -> DensityConstants:
    sigma, nu = exp(block[SIGMA + i]), block[NU + i]
    terms = apply_skew_chain_rule(compute_truncation_terms(sigma * nu), sigma, sigma * nu)
    return (1.0 / block[MU + i], 1.0 / sigma, nu, terms[0] - block[SIGMA + i] - HALF_LOG_2PI, *terms[1:])


@jit_inline
def compute_derivatives(w: float, constants: DensityConstants) -> tuple[float, ...]:
    """Return the log density of w = log(y / mu) and its derivatives."""
    inv_mu, inv_sigma, nu, log_normaliser, d_sigma, d_nu, d_sigma_sigma, d_sigma_nu, d_nu_nu = constants
    x, t = w * inv_sigma, nu * w
    exprel, slope, curvature = compute_exprel(t)
    z, dz_dw, dz_dnu = x * exprel, exp(t) * inv_sigma, x * w * slope
    d_log_mu = z * dz_dw - nu
    return (
        log_normaliser + t - 0.5 * z * z,
        d_log_mu * inv_mu, d_sigma - 1.0 + z * z, d_nu + w - z * dz_dnu,
        -(dz_dw * (dz_dw + nu * z) + d_log_mu) * inv_mu * inv_mu, -2.0 * z * dz_dw * inv_mu,
        d_sigma_sigma - 2.0 * z * z,
        (dz_dw * (dz_dnu + w * z) - 1.0) * inv_mu, d_sigma_nu + 2.0 * z * dz_dnu,
        d_nu_nu - dz_dnu * dz_dnu - z * x * w * w * curvature,
    )  # fmt: skip


@jit_inline
def transform_interval(block: Block, i: int) -> WorkingInterval:
    return (*centre_log_interval(block[Y + i], block[WIDTH + i], log(block[MU + i])), compute_constants(block, i))


@jit_inline
def compute_roughness(w: float, constants: DensityConstants) -> float:
    inv_sigma, nu = constants[1:3]
    z, dz_dw = w * inv_sigma * compute_exprel(nu * w)[0], exp(nu * w) * inv_sigma
    sqrt_curvature = math.sqrt(dz_dw * (dz_dw + abs(nu * z)))
    return combine_roughness(
        abs(nu) + abs(z) * dz_dw, sqrt_curvature, 0.5 * compute_exp_length_scale(2.0 * nu * w) / abs(nu)
    )


@jit_inline
def reject_nonpositive_mu(block: Block, n: int) -> None:
    """Set the log density to -inf where mu <= 0, which the identity link does not prevent."""
    for i in range(n):
        block[OUT + i] = -math.inf if block[MU + i] <= 0.0 else block[OUT + i]


@Kernel
def kernel(block: Block, n: int) -> None:
    for i in range(n):
        store(block, i, compute_derivatives(log(block[Y + i] / block[MU + i]), compute_constants(block, i)))
        block[OUT + i] -= log(block[Y + i])
    reject_nonpositive_mu(block, n)


@Kernel
def interval(block: Block, n: int) -> None:
    integrate_intervals(block, n, 3, transform_interval, compute_derivatives, compute_roughness)
    reject_nonpositive_mu(block, n)


def start(pilot: Pilot) -> Predictors:
    nu = estimate_start_power(pilot) / 3
    residual = pilot.working - pilot.fitted
    box_cox = residual * special.exprel(np.minimum(nu * residual, 50.0))
    centre = pilot.average(box_cox)
    mean_power = np.maximum(1 + nu * centre, 0.1)
    sigma = np.maximum(np.sqrt(pilot.average(np.square(box_cox - centre))) / mean_power, pilot.min_spread)
    return np.exp(pilot.fitted + centre / special.exprel(np.log(mean_power))), np.log(sigma), nu


def _compute_truncation_point(sigma: Floats, nu: Floats) -> Floats:
    return 1 / np.maximum(np.abs(sigma * nu), 1e-100)


def _compute_normal_density(z: Floats) -> Floats:
    return np.exp(-0.5 * z * z - HALF_LOG_2PI)


def tails(y: Floats, mu: Floats, sigma: Floats, nu: Floats) -> tuple[Floats, Floats]:
    """Return (cdf, sf). The sign of z is chosen so that the truncation point is `distance` below it."""
    w, truncation = np.log(y / mu), _compute_truncation_point(sigma, nu)
    t = np.minimum(nu * w, 100.0)
    z, distance = np.where(nu < 0, -w, w) / sigma * special.exprel(t), truncation * np.exp(t)
    is_near_truncation = distance * (1 + truncation) < _SERIES_DISTANCE
    truncated_tail = np.where(
        is_near_truncation,
        distance * _compute_normal_density(0.5 * distance - truncation),
        special.ndtr(z) - special.ndtr(-truncation),
    )
    truncated_tail = np.maximum(truncated_tail, 0) / special.ndtr(truncation)
    open_tail = special.ndtr(-z) / special.ndtr(truncation)
    truncated_tail, open_tail = np.minimum(truncated_tail, 1), np.minimum(open_tail, 1)
    return np.where(nu < 0, open_tail, truncated_tail), np.where(nu < 0, truncated_tail, open_tail)


def quantile(p: Floats, mu: Floats, sigma: Floats, nu: Floats) -> Floats:
    truncation = _compute_truncation_point(sigma, nu)
    retained_mass = special.ndtr(truncation)
    truncated_tail, open_tail = np.where(nu < 0, 1 - p, p) * retained_mass, np.where(nu < 0, p, 1 - p) * retained_mass
    z = np.where(truncated_tail < open_tail, 1, -1) * special.ndtri(
        np.where(truncated_tail < open_tail, truncated_tail + special.ndtr(-truncation), open_tail)
    )
    with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
        distance = np.log1p(truncation * truncated_tail / _compute_normal_density(truncation)) / truncation
        t = np.where(
            distance * (1 + truncation) < _SERIES_DISTANCE, np.log(distance / truncation), np.log1p(z / truncation)
        )
        return mu * np.exp(np.where(nu < 0, -sigma, sigma) * truncation * t)


def mean(mu: Floats, sigma: Floats, nu: Floats) -> Floats:
    """Return the mean, by quadrature around the mode of y times the density of w = log(y / mu).

    `power` is (y / mu)^nu at that mode.
    """
    is_infinite = (nu >= -1) & (nu < 0)
    nu = np.where(is_infinite, 0.0, nu)
    shift = sigma * sigma * (1 + nu) / (0.5 + np.sqrt(0.25 + sigma * sigma * nu * (1 + nu)))
    power = 1 + nu * shift
    mode = shift / special.exprel(np.log1p(nu * shift))
    scale = np.where(nu < 0, -1, 1) / (np.sqrt(power * (2 * power - 1)) / sigma + 2 * np.abs(nu))
    total = np.zeros(np.shape(mode))
    with np.errstate(over="ignore"):
        for s in _MEAN_NODES:
            w = mode + scale * math.sinh(s)
            total += math.cosh(s) * np.exp((1 + nu) * w - 0.5 * np.square(w * special.exprel(nu * w) / sigma))
    retained_mass = special.ndtr(_compute_truncation_point(sigma, nu))
    factor = _MEAN_STEP * np.abs(scale) / (sigma * math.sqrt(2 * math.pi) * retained_mass)
    return np.where(is_infinite, np.inf, mu * total * factor)


FAMILY = Family(
    code="BCCG",
    title="Box-Cox normal",
    support="positive",
    parameters=(Parameter("mu", IDENTITY), CV_SIGMA, POWER_NU),
    kernel=kernel,
    interval=interval,
    start=start,
    tails=tails,
    quantile=quantile,
    mean=mean,
    tail_index=lambda mu, sigma, nu: np.where(nu < 0, -nu, np.inf),
    nests=(Nested(logno.FAMILY, lambda mu, sigma: (np.exp(mu), sigma, 0.0)),),
    examples=((10.0, 0.35, 0.8), (0.5, 0.5, -1.5), (10.0, 0.5, 1e-12)),
)
