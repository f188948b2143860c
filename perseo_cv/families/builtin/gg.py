"""GG, the generalised gamma: (y / mu)^nu is gamma with mean 1 and shape theta = 1 / (sigma nu)^2.

It is the log-normal at nu = 0, the gamma at nu = 1 and the Weibull at sigma nu = 1. The mean is
mu Gamma(theta + 1 / nu) / (theta^(1 / nu) Gamma(theta)) if sigma^2 nu > -1, and otherwise infinite.
SciPy's `gengamma(theta, nu, scale=mu * theta**(-1 / nu))`.
"""

import math

import numpy as np
from scipy import special

from perseo_cv.families.builtin import ga, logno, wei
from perseo_cv.families.kernel import MU, NU, OUT, SIGMA, WIDTH, Block, Kernel, Y, store
from perseo_cv.families.pilot import Pilot
from perseo_cv.families.record import Family, Nested, Predictors
from perseo_cv.families.shared import log_gamma
from perseo_cv.families.shared.intervals import (
    WorkingInterval,
    combine_roughness,
    compute_exp_length_scale,
    integrate_intervals,
)
from perseo_cv.families.shared.panels import DensityConstants
from perseo_cv.families.shared.positive import (
    CV_SIGMA,
    POSITIVE_MU,
    POWER_NU,
    apply_skew_chain_rule,
    centre_log_interval,
    estimate_start_power,
)
from perseo_cv.families.shared.shape_terms import Terms, is_constant, load_three_terms, store_terms
from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.compile import jit_inline
from perseo_cv.numerics.elementary import clip, exp, log
from perseo_cv.numerics.special import HALF_LOG_2PI, compute_exprel, compute_exprel2, compute_stirling_remainder

# Below this skew, the beta function in the CRPS is a normal cdf to eight digits, and SciPy's is slow.
_NEAR_LOG_NORMAL_SKEW = 1e-4
# Below this tail index, the mean is infinite or so large that the closed form of the CRPS cancels.
_MIN_CLOSED_FORM_TAIL_INDEX = 1.00001


@jit_inline
def compute_skew_terms(skew: float) -> Terms:
    """Return minus Stirling's remainder at theta = 1 / skew^2, and two derivatives in `skew`. All are smooth at 0."""
    shape = 1.0 / clip(skew * skew, 1e-60, math.inf)
    remainder, slope, curvature = compute_stirling_remainder(shape)
    square = shape * shape
    return -remainder, 2.0 * skew * square * slope, -square * (6.0 * slope + 4.0 * shape * curvature)


@jit_inline
def compute_derivatives(w: float, constants: DensityConstants) -> tuple[float, ...]:
    """Return the log density of w = log(y / mu) and its derivatives. Its exponent is -(w / sigma)^2 exprel2(nu w)."""
    inv_sigma, nu, log_normaliser, d_sigma, d_nu, d_sigma_sigma, d_sigma_nu, d_nu_nu = constants[:8]
    x, t = w * inv_sigma, nu * w
    exprel, exprel2 = compute_exprel(t), compute_exprel2(t)
    half_deviance, half_deviance_d_nu, d_mu = x * x * exprel2[0], x * x * w * exprel2[1], x * inv_sigma * exprel[0]
    return (
        log_normaliser - half_deviance,
        d_mu, d_sigma - 1.0 + 2.0 * half_deviance, d_nu - half_deviance_d_nu,
        -exp(t) * inv_sigma * inv_sigma, -2.0 * d_mu, d_sigma_sigma - 4.0 * half_deviance,
        x * x * exprel[1], d_sigma_nu + 2.0 * half_deviance_d_nu, d_nu_nu - x * x * w * w * exprel2[2],
    )  # fmt: skip


@jit_inline
def _compute_shape_terms(block: Block, i: int) -> Terms:
    return compute_skew_terms(exp(block[SIGMA + i]) * block[NU + i])


@jit_inline
def store_shape_terms(block: Block, n: int) -> None:
    store_terms(block, n, is_constant(block, SIGMA, n) and is_constant(block, NU, n), _compute_shape_terms)


@jit_inline
def compute_constants(block: Block, i: int) -> DensityConstants:
    sigma, nu = exp(block[SIGMA + i]), block[NU + i]
    terms = apply_skew_chain_rule(load_three_terms(block, i), sigma, sigma * nu)
    return (1.0 / sigma, nu, terms[0] - block[SIGMA + i] - HALF_LOG_2PI, *terms[1:])


@jit_inline
def transform_interval(block: Block, i: int) -> WorkingInterval:
    return (*centre_log_interval(block[Y + i], block[WIDTH + i], block[MU + i]), compute_constants(block, i))


@jit_inline
def compute_roughness(w: float, constants: DensityConstants) -> float:
    inv_sigma, nu = constants[:2]
    slope = w * inv_sigma * inv_sigma * compute_exprel(nu * w)[0]
    return combine_roughness(slope, inv_sigma * math.sqrt(exp(nu * w)), compute_exp_length_scale(nu * w) / abs(nu))


@Kernel
def kernel(block: Block, n: int) -> None:
    store_shape_terms(block, n)
    for i in range(n):
        log_y = log(block[Y + i])
        store(block, i, compute_derivatives(log_y - block[MU + i], compute_constants(block, i)))
        block[OUT + i] -= log_y


@Kernel
def interval(block: Block, n: int) -> None:
    store_shape_terms(block, n)
    integrate_intervals(block, n, 3, transform_interval, compute_derivatives, compute_roughness)


def start(pilot: Pilot) -> Predictors:
    """Match nu to the skewness, and return the maximum-likelihood mu and approximate sigma at that nu."""
    nu = estimate_start_power(pilot)
    nu = np.copysign(np.maximum(np.abs(nu), 1e-3 / pilot.spread), nu)
    log_mu, log_sigma = ga.fit_residuals(pilot, nu * (pilot.working - pilot.fitted))
    return pilot.fitted + log_mu / nu, log_sigma - np.log(np.abs(nu)), nu


def tails(y: Floats, mu: Floats, sigma: Floats, nu: Floats) -> tuple[Floats, Floats]:
    return log_gamma.tails(np.log(y / mu) / sigma, sigma * nu)


def _compute_size_biased(sigma: Floats, nu: Floats) -> tuple[Floats, Floats, Floats]:
    """Return log(mu' / mu), sigma' and log(mean / mu), where GG(mu', sigma', nu) is the size-biased distribution.

    Its density is y times the original density, divided by the mean.
    """
    relative_shift = sigma * sigma * nu
    log1p_shift = np.log1p(relative_shift)
    shift = sigma * sigma / special.exprel(log1p_shift)
    biased_sigma = sigma / np.sqrt(1 + relative_shift)
    # The ratio of the two densities at y = mu. The kernel has already cancelled the huge log-gammas.
    log_mean_ratio = (
        kernel(1.0, 0.0, (0.0, np.log(sigma), nu))[0] - kernel(1.0, 0.0, (shift, np.log(biased_sigma), nu))[0]
    )
    return shift, biased_sigma, log_mean_ratio


def mean(mu: Floats, sigma: Floats, nu: Floats) -> Floats:
    is_infinite = sigma * sigma * nu <= -1
    return np.where(is_infinite, np.inf, mu * np.exp(_compute_size_biased(sigma, np.where(is_infinite, 0.0, nu))[2]))


def _compute_finite_mean_crps(y: Floats, mu: Floats, sigma: Floats, nu: Floats) -> Floats:
    """Return y (2 F(y) - 1) - 2 E[X; X < y] + E min(X, X'). The last term is 2 mean P(size-biased X < X')."""
    shift, biased_sigma, log_mean_ratio = _compute_size_biased(sigma, nu)
    w = np.log(y / mu)
    cdf, sf = log_gamma.tails(w / sigma, sigma * nu)
    biased_cdf = log_gamma.tails((w - shift) / biased_sigma, biased_sigma * nu)[0]
    is_near_log_normal = np.abs(sigma * nu) < _NEAR_LOG_NORMAL_SKEW
    shapes = (
        np.where(is_near_log_normal, 1.0, sigma * nu) ** -2.0,
        np.where(is_near_log_normal, 1.0, biased_sigma * nu) ** -2.0,
    )
    p_biased_smaller = np.where(
        is_near_log_normal,
        special.ndtr(-sigma / np.sqrt(2 + sigma * sigma * nu)),
        special.betainc(np.maximum(*shapes), np.minimum(*shapes), 0.5),
    )
    return y * (cdf - sf) + 2 * mu * np.exp(log_mean_ratio) * (p_biased_smaller - biased_cdf)


def crps(y: Floats, mu: Floats, sigma: Floats, nu: Floats) -> Floats:
    """Return the CRPS. Where it is finite but the mean is (nearly) infinite, return NaN so that quadrature is used."""
    index = tail_index(mu, sigma, nu)
    closed_form = _compute_finite_mean_crps(y, mu, sigma, np.where(index < _MIN_CLOSED_FORM_TAIL_INDEX, 0.0, nu))
    return np.select([index <= 0.5, index < _MIN_CLOSED_FORM_TAIL_INDEX], [np.inf, np.nan], closed_form)


def tail_index(mu: Floats, sigma: Floats, nu: Floats) -> Floats:
    with np.errstate(divide="ignore"):
        return np.where(nu < 0, -1 / (sigma * sigma * nu), np.inf)


FAMILY = Family(
    code="GG",
    title="generalised gamma",
    support="positive",
    parameters=(POSITIVE_MU, CV_SIGMA, POWER_NU),
    kernel=kernel,
    interval=interval,
    start=start,
    tails=tails,
    quantile=lambda p, mu, sigma, nu: mu * np.exp(sigma * log_gamma.quantile(p, sigma * nu)),
    mean=mean,
    crps=crps,
    tail_index=tail_index,
    nests=(
        Nested(logno.FAMILY, lambda mu, sigma: (mu, sigma, 0.0)),
        Nested(ga.FAMILY, lambda mu, sigma: (mu, sigma, 1.0)),
        Nested(wei.FAMILY, lambda mu, sigma: (mu, -sigma, np.exp(sigma))),
    ),
    examples=((10.0, 0.5, 1.5), (0.5, 0.6, -0.8), (10.0, 0.02, 1e-5)),
)
