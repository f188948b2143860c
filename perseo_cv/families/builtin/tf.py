"""TF, Student's t with location mu, scale sigma and nu degrees of freedom. SciPy's `t(nu, mu, sigma)`.

The mean is mu if nu > 1, and the variance sigma^2 nu / (nu - 2) if nu > 2.
"""

import math

import numpy as np
from scipy import special

from perseo_cv.families.builtin import no
from perseo_cv.families.kernel import MU, NU, OUT, SIGMA, WIDTH, Block, Kernel, Y, store
from perseo_cv.families.links import LOG
from perseo_cv.families.location_scale import LOCATION, of_density, scale
from perseo_cv.families.pilot import Pilot
from perseo_cv.families.record import Family, Nested, Parameter, Predictors, Prior
from perseo_cv.families.shared.intervals import (
    WorkingInterval,
    allocate_workspace,
    combine_roughness,
    integrate_narrow,
    integrate_wide,
)
from perseo_cv.families.shared.panels import DensityConstants
from perseo_cv.families.shared.shape_terms import Terms, is_constant, load_three_terms, store_terms
from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.compile import jit_inline
from perseo_cv.numerics.elementary import clip, exp, expm1, log, log1p
from perseo_cv.numerics.special import HALF_LOG_2PI, compute_stirling_remainder

# At the upper bound, the log-likelihood of 1e5 samples is the normal's to seven decimals.
DEGREES_OF_FREEDOM = Parameter("nu", LOG, bounds=(-2.3, 28.0), prior=Prior(2.3, 1.0))
# Beyond this log(1 + x^2 / nu), a larger x changes no derivative, and would soon overflow.
_MAX_LOG_TERM = 300.0
# The CRPS formula is 0 / 0 at nu = 1 (Cauchy), but smooth. Moving nu by this much gives an error below 1e-7.
_CAUCHY_OFFSET = 2e-8


@jit_inline
def compute_log_normaliser(eta_nu: float) -> Terms:
    """Return the standard log density at 0 and two derivatives in log nu. Log-gammas would cancel for a large nu."""
    nu = exp(eta_nu)
    half_nu = 0.5 * nu
    low, high = compute_stirling_remainder(half_nu), compute_stirling_remainder(half_nu + 0.5)
    log_term, fraction = half_nu * log1p(1.0 / nu), half_nu / (nu + 1.0)
    slope = log_term - fraction + half_nu * (high[1] - low[1])
    curvature = slope - fraction / (nu + 1.0) + half_nu * half_nu * (high[2] - low[2])
    return log_term - 0.5 + high[0] - low[0] - HALF_LOG_2PI, slope, curvature


@jit_inline
def _compute_derivatives_from_log(x: float, half_log: float, constants: DensityConstants) -> tuple[float, ...]:
    """Return `compute_derivatives(x, constants)`, where `half_log` is log(1 + x^2 / nu) / 2."""
    inv_sigma, nu, inv_nu, log_normaliser, normaliser_slope, normaliser_curvature = constants[:6]
    ratio = x * x * inv_nu
    nu_fraction = 1.0 / (1.0 + ratio)
    x_fraction, weight = ratio * nu_fraction, (1.0 + inv_nu) * nu_fraction
    d_nu = 0.5 * weight * x * x - nu * half_log
    d_x_nu = x * nu_fraction * (inv_nu * nu_fraction - x_fraction)
    outputs = of_density(
        x, 0.0, inv_sigma, log_normaliser - (nu + 1.0) * half_log, -weight * x, weight * (x_fraction - nu_fraction)
    )
    return (
        outputs[0],
        outputs[1], outputs[2], normaliser_slope + d_nu,
        outputs[3], outputs[4], outputs[5],
        -d_x_nu * inv_sigma, -d_x_nu * x, normaliser_curvature + d_nu - 0.5 * (x_fraction + x * d_x_nu),
    )  # fmt: skip


@jit_inline
def compute_derivatives(x: float, constants: DensityConstants) -> tuple[float, ...]:
    """Return the log density of x = (y - mu) / sigma, and its derivatives at a fixed y."""
    return _compute_derivatives_from_log(x, 0.5 * log1p(x * x * constants[2]), constants)


@jit_inline
def _compute_shape_terms(block: Block, i: int) -> Terms:
    return compute_log_normaliser(block[NU + i])


@jit_inline
def store_shape_terms(block: Block, n: int) -> None:
    store_terms(block, n, is_constant(block, NU, n), _compute_shape_terms)


@jit_inline
def transform_interval(block: Block, i: int) -> WorkingInterval:
    inv_sigma, nu = exp(-block[SIGMA + i]), exp(block[NU + i])
    upper, width = (block[Y + i] - block[MU + i]) * inv_sigma, block[WIDTH + i] * inv_sigma
    return upper - width, upper, width, (inv_sigma, nu, 1.0 / nu, *load_three_terms(block, i))


@jit_inline
def compute_roughness(x: float, constants: DensityConstants) -> float:
    nu = constants[1]
    inv_radius = 1.0 / math.sqrt(nu + x * x)
    return inv_radius * combine_roughness((nu + 1.0) * x * inv_radius, math.sqrt(nu + 1.0), 1.5)


@jit_inline
def _compute_normal_score(x: float, nu: float) -> float:
    """Return z with z^2 = nu log(1 + x^2 / nu) and the sign of `x`.

    Wide intervals are integrated in z. It is nearly normal, so a tail needs only two panels.
    """
    return math.copysign(math.sqrt(nu * log1p(x * x / nu)), x)


@jit_inline
def transform_wide_interval(block: Block, i: int) -> WorkingInterval:
    lower, upper, _, constants = transform_interval(block, i)
    lower, upper = _compute_normal_score(lower, constants[1]), _compute_normal_score(upper, constants[1])
    return lower, upper, upper - lower, constants


@jit_inline
def evaluate_wide_node(z: float, constants: DensityConstants) -> tuple[float, ...]:
    nu, inv_nu = constants[1:3]
    log_term = z * z * inv_nu
    clipped = clip(log_term, 1e-30, _MAX_LOG_TERM)
    ratio = expm1(clipped)
    outputs = _compute_derivatives_from_log(math.copysign(math.sqrt(nu * ratio), z), 0.5 * log_term, constants)
    jacobian_squared = max(log_term, clipped) * (1.0 + ratio) / ratio
    return (constants[3] + 0.5 * (log(jacobian_squared) - z * z), *outputs[1:])


@jit_inline
def compute_wide_roughness(z: float, constants: DensityConstants) -> float:
    return max(math.sqrt(0.1 + 0.0125 * z * z), 1.0 / (1.5 * math.sqrt(constants[1]) + 0.7 * abs(z)))


@Kernel
def kernel(block: Block, n: int) -> None:
    store_shape_terms(block, n)
    for i in range(n):
        _, x, _, constants = transform_interval(block, i)
        store(block, i, compute_derivatives(x, constants))
        block[OUT + i] -= block[SIGMA + i]


@Kernel
def interval(block: Block, n: int) -> None:
    store_shape_terms(block, n)
    workspace = allocate_workspace()
    integrate_narrow(block, workspace, n, 3, transform_interval, compute_derivatives, compute_roughness)
    integrate_wide(block, workspace, n, 3, transform_wide_interval, evaluate_wide_node, compute_wide_roughness)


def start(pilot: Pilot) -> Predictors:
    """Use the mean absolute residual, which is more robust than the standard deviation, and the ratio of the two."""
    mean_absolute = np.maximum(pilot.average(np.abs(pilot.working - pilot.fitted)), 0.1 * pilot.spread)
    inv_nu = np.clip(0.1 + 1.6 * (0.8 - mean_absolute / pilot.spread), 0.05, 0.5)
    return pilot.fitted, np.log(mean_absolute * (1.25 - inv_nu)), -np.log(inv_nu)


def tails(y: Floats, mu: Floats, sigma: Floats, nu: Floats) -> tuple[Floats, Floats]:
    x = (y - mu) / sigma
    smaller_tail = special.stdtr(nu, -np.abs(x))
    return np.where(x < 0, smaller_tail, 1 - smaller_tail), np.where(x < 0, 1 - smaller_tail, smaller_tail)


def quantile(p: Floats, mu: Floats, sigma: Floats, nu: Floats) -> Floats:
    """Compute the slow standard quantile once per run of equal (p, nu), which a feature's samples usually share."""
    p, nu = np.broadcast_arrays(p, nu)
    is_run_start = (np.diff(p.ravel(), prepend=np.nan) != 0) | (np.diff(nu.ravel(), prepend=np.nan) != 0)
    standard = special.stdtrit(nu.ravel()[is_run_start], p.ravel()[is_run_start])
    return mu + sigma * standard[np.cumsum(is_run_start) - 1].reshape(p.shape)


def _compute_standard_crps(x: Floats, nu: Floats) -> Floats:
    """Return the CRPS (Jordan, Krueger and Lerch 2019, J Stat Softw 90(12), A.1), for nu > 1/2 and nu != 1."""
    gamma_ratio = special.poch(0.5 * nu, 0.5) / math.sqrt(math.pi)
    moment = np.exp(0.5 * (1 - nu) * np.log1p(x * x / nu))
    mean_difference_term = gamma_ratio * math.sqrt(math.pi) / special.poch(nu - 0.5, 0.5)
    moment_term = 2 * np.sqrt(nu) * gamma_ratio * (moment - mean_difference_term) / (nu - 1)
    return x * (1 - 2 * special.stdtr(nu, -x)) + moment_term


def crps(y: Floats, mu: Floats, sigma: Floats, nu: Floats) -> Floats:
    safe_nu = np.where(np.abs(nu - 1) < _CAUCHY_OFFSET, 1 + _CAUCHY_OFFSET, np.where(nu <= 0.5, 2.0, nu))
    return np.where(nu <= 0.5, np.inf, sigma * _compute_standard_crps(np.abs(y - mu) / sigma, safe_nu))


FAMILY = Family(
    code="TF",
    title="Student's t",
    support="real",
    parameters=(LOCATION, scale(-0.85), DEGREES_OF_FREEDOM),
    kernel=kernel,
    interval=interval,
    start=start,
    tails=tails,
    quantile=quantile,
    mean=lambda mu, sigma, nu: np.where(nu > 1, mu, np.nan),
    crps=crps,
    tail_index=lambda mu, sigma, nu: nu,
    exponential_rate=lambda mu, sigma, nu: np.zeros_like(nu),
    nests=(Nested(no.FAMILY, lambda mu, sigma: (mu, sigma, math.inf)),),
    examples=((1.5, 0.5, 4.0), (-3.0, 2.5, 1.5), (12.5, 1e-4, 1e7)),
)
