"""GU, the Gumbel with a long left tail: survival function exp(-exp((y - mu) / sigma)).

The mean is mu - 0.5772 sigma and the variance (pi sigma)^2 / 6. SciPy's `gumbel_l(mu, sigma)`.
"""

import numpy as np

from perseo_cv.families.kernel import MU, SIGMA, WIDTH, Block, Kernel, Y, store
from perseo_cv.families.location_scale import LOCATION, Derivatives, of_density, of_interval, scale
from perseo_cv.families.record import Family
from perseo_cv.families.shared import gumbel
from perseo_cv.numerics.compile import jit_inline
from perseo_cv.numerics.elementary import clip, exp


@jit_inline
def compute_derivatives(y: float, eta_mu: float, eta_sigma: float) -> Derivatives:
    inv_sigma = exp(-eta_sigma)
    x = (y - eta_mu) * inv_sigma
    hazard = exp(x)
    return of_density(x, eta_sigma, inv_sigma, x - hazard, 1.0 - hazard, -hazard)


@jit_inline
def compute_interval_derivatives(upper: float, width: float, eta_mu: float, eta_sigma: float) -> Derivatives:
    """Return the interval kernel outputs.

    The probability is the survival function at the lower end, times the conditional probability of failure under the
    interval's cumulative hazard, exp(x_upper) (1 - exp(-w)).
    """
    inv_sigma = exp(-eta_sigma)
    x_upper = (upper - eta_mu) * inv_sigma
    w = clip(width * inv_sigma, 0.0, gumbel.MAX_WIDTH + 2.0 * abs(x_upper))
    lower_hazard = exp(x_upper - w)
    log_fraction, fraction_slope, fraction_curvature = gumbel.compute_log1mexp(w)
    value, slope, curvature = gumbel.compute_log1mexp_from_log(x_upper + log_fraction)
    d_width = slope * fraction_slope + w * lower_hazard
    d_x_width = curvature * fraction_slope + w * lower_hazard
    d_width_width = (
        curvature * fraction_slope * fraction_slope + slope * fraction_curvature + (1.0 - w) * (w * lower_hazard)
    )
    return of_interval(
        x_upper,
        inv_sigma,
        (value - lower_hazard, slope - lower_hazard, d_width, curvature - lower_hazard, d_x_width, d_width_width),
    )


@Kernel
def kernel(block: Block, n: int) -> None:
    for i in range(n):
        store(block, i, compute_derivatives(block[Y + i], block[MU + i], block[SIGMA + i]))


@Kernel
def interval(block: Block, n: int) -> None:
    for i in range(n):
        store(block, i, compute_interval_derivatives(block[Y + i], block[WIDTH + i], block[MU + i], block[SIGMA + i]))


FAMILY = Family(
    code="GU",
    title="Gumbel, long left tail",
    support="real",
    parameters=(LOCATION, scale(-0.95)),
    kernel=kernel,
    interval=interval,
    start=lambda pilot: gumbel.estimate_start(pilot, 1.0),
    tails=lambda y, mu, sigma: gumbel.tails((y - mu) / sigma),
    quantile=lambda p, mu, sigma: mu + sigma * np.log(-np.log1p(-p)),
    mean=lambda mu, sigma: mu - np.euler_gamma * sigma,
    crps=lambda y, mu, sigma: sigma * gumbel.crps((y - mu) / sigma),
    examples=((1.5, 0.5), (-3.0, 2.5), (12.5, 1e-4)),
)
