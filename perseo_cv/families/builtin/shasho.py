"""SHASHo, the sinh-arcsinh of Jones and Pewsey 2009: sinh(tau asinh((y - mu) / sigma) - nu) is standard normal.

nu controls the skewness, and tau < 1 gives heavy tails. It is NO at nu = 0 and tau = 1.
"""

import math

import numpy as np
from scipy import special

from perseo_cv.families.builtin import no
from perseo_cv.families.kernel import MU, NU, OUT, SIGMA, TAU, WIDTH, Block, Kernel, Y, store
from perseo_cv.families.links import IDENTITY, LOG
from perseo_cv.families.pilot import Pilot
from perseo_cv.families.record import Family, Nested, Parameter, Predictors, Prior
from perseo_cv.families.shared.intervals import WorkingInterval, combine_roughness, integrate_intervals
from perseo_cv.families.shared.panels import DensityConstants
from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.compile import jit_inline
from perseo_cv.numerics.elementary import clip, exp, log
from perseo_cv.numerics.special import (
    HALF_LOG_2PI,
    asinh,
    compute_sinh_cosh,
    compute_unit_hypot,
    transform_asinh_interval,
)

SKEWNESS = Parameter("nu", IDENTITY, bounds=(-50.0, 50.0), prior=Prior(0.0, 1.0))
TAIL_WEIGHT = Parameter("tau", LOG, bounds=(-4.0, 7.0), prior=Prior(0.0, 0.5))


@jit_inline
def compute_derivatives(s: float, tanh: float, sech: float, constants: DensityConstants) -> tuple[float, ...]:
    """Return the log density of s = tau r - nu, and its derivatives at a fixed y.

    `tanh` and `sech` are evaluated at r = asinh((y - mu) / sigma).
    """
    inv_sigma, nu, tau = constants[:3]
    z, cosh = compute_sinh_cosh(clip(s, -700.0, 700.0))
    tanh_s, tau_r = z / cosh, s + nu
    slope, curvature = -z * z * tanh_s, -tanh_s * tanh_s - 2.0 * z * z
    d_r, d_r_r = tau * slope - tanh, tau * tau * curvature - sech * sech
    d_r_nu, d_s_tau = -tau * curvature, slope + tau_r * curvature
    dr_dmu, mixed = -sech * inv_sigma, tanh * d_r_r + sech * sech * d_r
    return (
        log(cosh) - 0.5 * z * z - HALF_LOG_2PI,
        d_r * dr_dmu, -1.0 - tanh * d_r, -slope, 1.0 + tau_r * slope,
        (d_r_r - tanh * d_r) * dr_dmu * dr_dmu, -mixed * dr_dmu, tanh * mixed,
        d_r_nu * dr_dmu, -tanh * d_r_nu, curvature,
        tau * d_s_tau * dr_dmu, -tanh * tau * d_s_tau, -tau_r * curvature, tau_r * d_s_tau,
    )  # fmt: skip


@jit_inline
def compute_constants(block: Block, i: int) -> DensityConstants:
    tau = exp(block[TAU + i])
    return exp(-block[SIGMA + i]), block[NU + i], tau, 1.0 / tau


@Kernel
def kernel(block: Block, n: int) -> None:
    for i in range(n):
        constants = compute_constants(block, i)
        inv_sigma, nu, tau, _ = constants
        x = (block[Y + i] - block[MU + i]) * inv_sigma
        sech = 1.0 / compute_unit_hypot(x)
        store(block, i, compute_derivatives(tau * asinh(x) - nu, x * sech, sech, constants))
        block[OUT + i] += block[TAU + i] - block[SIGMA + i] + log(sech)


@jit_inline
def transform_interval(block: Block, i: int) -> WorkingInterval:
    constants = compute_constants(block, i)
    inv_sigma, nu, tau, _ = constants
    lower, upper, width = transform_asinh_interval(
        (block[Y + i] - block[MU + i]) * inv_sigma, block[WIDTH + i] * inv_sigma
    )
    return tau * lower - nu, tau * upper - nu, tau * width, constants


@jit_inline
def evaluate_node(s: float, constants: DensityConstants) -> tuple[float, ...]:
    sinh, cosh = compute_sinh_cosh(clip((s + constants[1]) * constants[3], -300.0, 300.0))
    return compute_derivatives(s, sinh / cosh, 1.0 / cosh, constants)


@jit_inline
def compute_roughness(s: float, constants: DensityConstants) -> float:
    """Return the roughness at `s`. The derivatives also change rapidly within tau of the s at which y = mu."""
    nu, tau = constants[1:3]
    z = compute_sinh_cosh(s)[0]
    return combine_roughness(z * z, 1.5 * abs(z), min(1.0, 0.75 * tau + 0.25 * abs(s + nu)))


@Kernel
def interval(block: Block, n: int) -> None:
    integrate_intervals(block, n, 4, transform_interval, evaluate_node, compute_roughness)


def start(pilot: Pilot) -> Predictors:
    """Start near the normal, with tails at least as heavy, so that no outlier has a huge initial gradient."""
    residual = (pilot.working - pilot.fitted) / pilot.spread
    mean_absolute = np.clip(pilot.average(np.abs(residual)), 0.4, 0.8)
    nu = 0.4 * np.tanh(pilot.average(residual * residual * residual))
    log_tau = 2.2 * np.log(mean_absolute / 0.8) - 0.03
    log_sigma = np.log(pilot.spread) + 2.0 * log_tau - 0.5 * nu * nu
    return pilot.fitted - pilot.spread * nu, log_sigma, nu, log_tau


def tails(y: Floats, mu: Floats, sigma: Floats, nu: Floats, tau: Floats) -> tuple[Floats, Floats]:
    z = np.sinh(np.clip(tau * np.arcsinh((y - mu) / sigma) - nu, -10.0, 10.0))
    return special.ndtr(z), special.ndtr(-z)


def quantile(p: Floats, mu: Floats, sigma: Floats, nu: Floats, tau: Floats) -> Floats:
    return mu + sigma * np.sinh((np.arcsinh(special.ndtri(p)) + nu) / tau)


def mean(mu: Floats, sigma: Floats, nu: Floats, tau: Floats) -> Floats:
    bessel = special.kve((1 / tau + 1) / 2, 0.25) + special.kve((1 / tau - 1) / 2, 0.25)
    return mu + sigma * np.sinh(nu / tau) * np.where(nu == 0, 0.0, bessel) / math.sqrt(8 * math.pi)


def exponential_rate(mu: Floats, sigma: Floats, nu: Floats, tau: Floats) -> Floats:
    """Return the exponential decay rate of the upper tail. The log survival function is proportional to -y^(2 tau)."""
    return np.where(tau == 0.5, np.exp(-2 * nu) / (4 * sigma), np.where(tau < 0.5, 0.0, np.inf))


FAMILY = Family(
    code="SHASHo",
    title="sinh-arcsinh",
    support="real",
    parameters=(*no.FAMILY.parameters, SKEWNESS, TAIL_WEIGHT),
    kernel=kernel,
    interval=interval,
    start=start,
    tails=tails,
    quantile=quantile,
    mean=mean,
    exponential_rate=exponential_rate,
    nests=(Nested(no.FAMILY, lambda mu, sigma: (mu, sigma, 0.0, 0.0)),),
    examples=((1.5, 0.5, 0.3, 0.75), (-3.0, 2.5, -0.6, 1.4), (12.5, 1e-4, 0.5, 0.3)),
)
