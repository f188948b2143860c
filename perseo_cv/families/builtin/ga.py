"""GA, the gamma with mean mu and coefficient of variation sigma.

Its shape is 1 / sigma^2. SciPy's `gamma(1 / sigma**2, scale=mu * sigma**2)`.
"""

import math

import numpy as np
from scipy import special

from perseo_cv.families.kernel import MU, OUT, SIGMA, WIDTH, Block, Kernel, Y, store
from perseo_cv.families.location_scale import Derivatives
from perseo_cv.families.pilot import Pilot
from perseo_cv.families.record import Family, Predictors
from perseo_cv.families.shared import log_gamma
from perseo_cv.families.shared.intervals import (
    WorkingInterval,
    combine_roughness,
    compute_exp_length_scale,
    integrate_intervals,
)
from perseo_cv.families.shared.panels import DensityConstants
from perseo_cv.families.shared.positive import CV_SIGMA, POSITIVE_MU, centre_log_interval
from perseo_cv.families.shared.shape_terms import Terms, compute_gamma_terms, is_constant, load_three_terms, store_terms
from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.compile import jit_inline
from perseo_cv.numerics.elementary import exp, expm1, log
from perseo_cv.numerics.special import HALF_LOG_2PI


@jit_inline
def compute_derivatives(t: float, constants: DensityConstants) -> Derivatives:
    """Return the log density of t = log(y / mu) and its derivatives. The textbook formula cancels for a huge shape."""
    eta_sigma, shape, terms = constants[0], constants[1], constants[2:5]
    expm1_t = expm1(t)
    half_deviance = shape * (expm1_t - t)
    d_log_shape = terms[1] - half_deviance
    return (
        terms[0] - half_deviance - eta_sigma - HALF_LOG_2PI,
        shape * expm1_t,
        -2.0 * d_log_shape,
        -shape * (1.0 + expm1_t),
        -2.0 * shape * expm1_t,
        4.0 * (d_log_shape - terms[2]),
    )


@jit_inline
def _compute_shape_terms(block: Block, i: int) -> Terms:
    return compute_gamma_terms(exp(-2.0 * block[SIGMA + i]))


@jit_inline
def store_shape_terms(block: Block, n: int) -> None:
    store_terms(block, n, is_constant(block, SIGMA, n), _compute_shape_terms)


@jit_inline
def compute_constants(block: Block, i: int) -> DensityConstants:
    return (block[SIGMA + i], exp(-2.0 * block[SIGMA + i]), *load_three_terms(block, i))


@jit_inline
def transform_interval(block: Block, i: int) -> WorkingInterval:
    return (*centre_log_interval(block[Y + i], block[WIDTH + i], block[MU + i]), compute_constants(block, i))


@jit_inline
def compute_roughness(t: float, constants: DensityConstants) -> float:
    shape, expm1_t = constants[1], expm1(t)
    return combine_roughness(shape * expm1_t, math.sqrt(shape * (1.0 + expm1_t)), compute_exp_length_scale(t))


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
    integrate_intervals(block, n, 2, transform_interval, compute_derivatives, compute_roughness)


def fit_residuals(pilot: Pilot, residual: Floats) -> tuple[Floats, Floats]:
    """Return log mu and log sigma of a gamma fit to exp(residual).

    The shape is within 1.5% of the maximum-likelihood estimate (Minka 2002, Estimating a gamma distribution).
    """
    log_mu = np.log1p(pilot.average(np.expm1(np.minimum(residual, 500.0))))
    log_mean_ratio = np.maximum(log_mu - pilot.average(residual), 0.5 * pilot.min_spread**2)
    shape = (3 - log_mean_ratio + np.sqrt(np.square(log_mean_ratio - 3) + 24 * log_mean_ratio)) / (12 * log_mean_ratio)
    return log_mu, -0.5 * np.log(shape)


def start(pilot: Pilot) -> Predictors:
    shift, log_sigma = fit_residuals(pilot, pilot.working - pilot.fitted)
    return pilot.fitted + shift, log_sigma


def tails(y: Floats, mu: Floats, sigma: Floats) -> tuple[Floats, Floats]:
    return log_gamma.tails(np.log(y / mu) / sigma, sigma)


def crps(y: Floats, mu: Floats, sigma: Floats) -> Floats:
    """Return the CRPS (Scheuerer and Moeller 2015, Ann Appl Stat 9:1328), with a density for the difference of cdfs."""
    cdf, sf = tails(y, mu, sigma)
    moment = np.exp(kernel(y / mu, 0.0, (0.0, np.log(sigma)))[0]) * (y / mu)
    mean_difference_term = special.poch(sigma**-2.0, 0.5) / math.sqrt(math.pi)
    return (y - mu) * (cdf - sf) + mu * sigma * sigma * (2 * moment - mean_difference_term)


FAMILY = Family(
    code="GA",
    title="gamma",
    support="positive",
    parameters=(POSITIVE_MU, CV_SIGMA),
    kernel=kernel,
    interval=interval,
    start=start,
    tails=tails,
    quantile=lambda p, mu, sigma: mu * np.exp(sigma * log_gamma.quantile(p, sigma)),
    mean=lambda mu, sigma: mu,
    crps=crps,
    examples=((10.0, 0.4), (0.5, 1.5), (1e10, 1e-4)),
)
