"""LO, the logistic: cdf 1 / (1 + exp(-(y - mu) / sigma)), mean mu and variance (pi sigma)^2 / 3.

SciPy's `logistic(mu, sigma)`.
"""

import numpy as np
from scipy import special

from perseo_cv.families.kernel import MU, OUT, SIGMA, WIDTH, Block, Kernel, Y, store
from perseo_cv.families.location_scale import LOCATION, Derivatives, of_density, of_interval, scale
from perseo_cv.families.record import Family
from perseo_cv.families.shared.shape_terms import store_inverse_sigma
from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.compile import jit_inline
from perseo_cv.numerics.elementary import clip, exp, expm1, log, logistic

# Beyond this width in units of sigma, the far end of an interval does not affect its probability.
_MAX_WIDTH = 50.0


@jit_inline
def compute_derivatives(y: float, eta_mu: float, eta_sigma: float) -> Derivatives:
    inv_sigma = exp(-eta_sigma)
    x = (y - eta_mu) * inv_sigma
    cdf, sf, log_cdf, log_sf = logistic(x)
    return of_density(x, eta_sigma, inv_sigma, log_cdf + log_sf, sf - cdf, -2.0 * cdf * sf)


@jit_inline
def compute_interval_derivatives(upper: float, width: float, eta_mu: float, inv_sigma: float) -> Derivatives:
    """Return the interval kernel outputs from F(b) - F(a) = F(b) (1 - F(a)) (1 - exp(a - b)), which cannot cancel."""
    x_upper = (upper - eta_mu) * inv_sigma
    w = clip(width * inv_sigma, 0.0, _MAX_WIDTH + abs(x_upper))
    x_lower = x_upper - w
    upper_odds, lower_odds, width_factor = exp(-abs(x_upper)), exp(-abs(x_lower)), -expm1(-w)
    inv_product = 1.0 / ((1.0 + upper_odds) * (1.0 + lower_odds) * width_factor)
    inv_upper = inv_product * width_factor * (1.0 + lower_odds)
    inv_lower = inv_product * width_factor * (1.0 + upper_odds)
    inv_width_factor = inv_product * (1.0 + upper_odds) * (1.0 + lower_odds)
    value = (
        (x_upper if x_upper < 0.0 else 0.0)
        - (x_lower if x_lower > 0.0 else 0.0)
        + log(inv_upper * inv_lower * width_factor)
    )

    upper_sf = inv_upper * (upper_odds if x_upper > 0.0 else 1.0)
    lower_cdf = inv_lower * (1.0 if x_lower > 0.0 else lower_odds)
    upper_density, lower_density = upper_odds * inv_upper * inv_upper, lower_odds * inv_lower * inv_lower
    ratio = w * (1.0 - width_factor) * inv_width_factor
    d_width = w * lower_cdf + ratio
    d_width_width = d_width - w * w * lower_density - w * ratio * inv_width_factor
    return of_interval(
        x_upper,
        inv_sigma,
        (value, upper_sf - lower_cdf, d_width, -upper_density - lower_density, w * lower_density, d_width_width),
    )


@Kernel
def kernel(block: Block, n: int) -> None:
    for i in range(n):
        store(block, i, compute_derivatives(block[Y + i], block[MU + i], block[SIGMA + i]))


@Kernel
def interval(block: Block, n: int) -> None:
    store_inverse_sigma(block, n)
    for i in range(n):
        store(block, i, compute_interval_derivatives(block[Y + i], block[WIDTH + i], block[MU + i], block[OUT + i]))


def tails(y: Floats, mu: Floats, sigma: Floats) -> tuple[Floats, Floats]:
    return special.expit((y - mu) / sigma), special.expit((mu - y) / sigma)


def crps(y: Floats, mu: Floats, sigma: Floats) -> Floats:
    x = np.abs(y - mu) / sigma
    return sigma * (x + 2 * np.log1p(np.exp(-x)) - 1)


FAMILY = Family(
    code="LO",
    title="logistic",
    support="real",
    parameters=(LOCATION, scale(-1.3)),
    kernel=kernel,
    interval=interval,
    start=lambda pilot: (pilot.fitted, np.log(0.55 * pilot.spread)),
    tails=tails,
    quantile=lambda p, mu, sigma: mu + sigma * special.logit(p),
    mean=lambda mu, sigma: mu,
    crps=crps,
    exponential_rate=lambda mu, sigma: 1 / sigma,
    examples=((1.5, 0.4), (-3.0, 2.5), (12.5, 1e-4)),
)
