"""ZANBI, the hurdle NBI: 0 with probability nu, and otherwise a zero-truncated NBI(mu, sigma).

The mean is (1 - nu) mu / (1 - p0), where p0 = (1 + sigma mu)^(-1 / sigma) is NBI's probability of zero.
"""

from dataclasses import replace

import numpy as np
from scipy import special

from perseo_cv.families.builtin import nbi, po
from perseo_cv.families.kernel import MU, NU, SIGMA, Block, Kernel, Y, store
from perseo_cv.families.location_scale import Derivatives
from perseo_cv.families.pilot import Pilot
from perseo_cv.families.record import Family, Predictors, Prior
from perseo_cv.families.shared import zero_inflation
from perseo_cv.families.shared.count_densities import compute_nb_derivatives, compute_nb_size
from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.compile import jit_inline
from perseo_cv.numerics.elementary import exp, expm1, log1p, logistic


@jit_inline
def _compute_truncated_derivatives(y: float, mu: float, size: float) -> Derivatives:
    """Return the kernel outputs of the zero-truncated NBI: NBI's outputs minus those of log(1 - p0).

    1 - p0 cancels for a tiny `mu`, so the terms are computed from the odds of a zero.
    """
    value, d_mu, d_sigma, d_mu_mu, d_mu_sigma, d_sigma_sigma = compute_nb_derivatives(y, mu, size)
    log_p0 = -size * log1p(mu / size)
    odds = 1.0 / expm1(-log_p0)
    inv_total = 1.0 / (size + mu)
    # The `p0_d_*` are derivatives of log p0.
    p0_d_mu = -mu * size * inv_total
    p0_d_sigma, p0_d_mu_sigma = p0_d_mu - log_p0, -p0_d_mu * mu * inv_total
    return (
        value + log1p(odds),
        d_mu + odds * p0_d_mu,
        d_sigma + odds * p0_d_sigma,
        d_mu_mu + odds * p0_d_mu * (size * inv_total + (1.0 + odds) * p0_d_mu),
        d_mu_sigma + odds * (p0_d_mu_sigma + (1.0 + odds) * p0_d_mu * p0_d_sigma),
        d_sigma_sigma + odds * (p0_d_mu_sigma - p0_d_sigma + (1.0 + odds) * p0_d_sigma * p0_d_sigma),
    )


@jit_inline
def compute_derivatives(y: float, eta_mu: float, eta_sigma: float, eta_nu: float) -> tuple[float, ...]:
    nu, complement, log_nu, log_complement = logistic(eta_nu)
    value, d_mu, d_sigma, d_mu_mu, d_mu_sigma, d_sigma_sigma = _compute_truncated_derivatives(
        y, exp(eta_mu), compute_nb_size(eta_sigma)
    )
    if y == 0.0:
        return log_nu, 0.0, 0.0, complement, 0.0, 0.0, 0.0, 0.0, 0.0, -nu * complement
    return value + log_complement, d_mu, d_sigma, -nu, d_mu_mu, d_mu_sigma, d_sigma_sigma, 0.0, 0.0, -nu * complement


@Kernel
def kernel(block: Block, n: int) -> None:
    for i in range(n):
        store(block, i, compute_derivatives(block[Y + i], block[MU + i], block[SIGMA + i], block[NU + i]))


def start(pilot: Pilot) -> Predictors:
    eta_mu, eta_sigma, _ = zero_inflation.estimate_start(pilot, dispersed=True)
    min_probability = zero_inflation.estimate_min_probability(pilot)
    return eta_mu, eta_sigma, special.logit(np.clip(pilot.zero_fraction, min_probability, 1 - min_probability))


def _compute_positive_weight(mu: Floats, sigma: Floats, nu: Floats) -> Floats:
    """Return (1 - nu) / (1 - p0), the factor on NBI's probabilities of positive counts."""
    return (nu - 1) / np.expm1(-np.log1p(sigma * mu) / sigma)


def tails(y: Floats, mu: Floats, sigma: Floats, nu: Floats) -> tuple[Floats, Floats]:
    cdf, sf = nbi.MIXED_POISSON.tails(y, mu, sigma)
    p0, p_positive = nbi.MIXED_POISSON.tails(np.zeros_like(y), mu, sigma)
    positive_mass = np.where(cdf < p_positive, cdf - p0, p_positive - sf)
    return nu + (1 - nu) * np.clip(positive_mass / p_positive, 0, 1), (1 - nu) * np.minimum(sf / p_positive, 1)


def _compute_crps_at_one(mu: Floats, sigma: Floats, nu: Floats) -> Floats:
    """Return the CRPS at y = 1 term by term, for flat arrays with mu < 1 and sigma mu < 1.

    Each probability is then less than half the previous one.
    """
    k = np.arange(1.0, 31.0)[:, None]
    pmf_ratios = np.cumprod(mu * (1 + sigma * k) / ((1 + sigma * mu) * (k + 1)), axis=0)  # P(k + 1) / P(1)
    tail_sums = np.cumsum(pmf_ratios[::-1], axis=0)
    return nu * nu + np.square((1 - nu) / (1 + tail_sums[-1])) * np.cumsum(tail_sums * tail_sums, axis=0)[-1]


def crps(y: Floats, mu: Floats, sigma: Floats, nu: Floats) -> Floats:
    """Return the CRPS. For a small `mu` nearly all the mass can be at 1, where the general formula cancels."""
    score = np.asarray(nbi.MIXED_POISSON.crps(y, mu, sigma, _compute_positive_weight(mu, sigma, nu)))
    is_concentrated = (y == 1) & (mu < 1) & (sigma * mu < 1)
    score[is_concentrated] = _compute_crps_at_one(mu[is_concentrated], sigma[is_concentrated], nu[is_concentrated])
    return score


# If every positive count is 1, the likelihood increases as mu tends to 0. Without this prior, a held-out 2 would have a
# probability near 0.
_TRUNCATED_MEAN = replace(po.COUNT_MEAN, prior=Prior(0.0, 3.0, per_log_mean=1.0))

FAMILY = Family(
    code="ZANBI",
    title="zero-adjusted (hurdle) negative binomial",
    support="count",
    parameters=(_TRUNCATED_MEAN, nbi.DISPERSION, zero_inflation.create_inflation_parameter("nu")),
    kernel=kernel,
    constant=po.saturated_kernel,
    start=start,
    tails=tails,
    mean=lambda mu, sigma, nu: mu * _compute_positive_weight(mu, sigma, nu),
    crps=crps,
    examples=((25.0, 0.3, 0.25), (0.9, 1.2, 0.1), (1e-6, 0.5, 0.4)),
)
