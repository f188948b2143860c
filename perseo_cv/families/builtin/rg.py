"""RG, the Gumbel with a long right tail: cdf exp(-exp(-(y - mu) / sigma)).

The mean is mu + 0.5772 sigma and the variance (pi sigma)^2 / 6. SciPy's `gumbel_r(mu, sigma)`.
"""

import numpy as np

from perseo_cv.families.builtin import gu
from perseo_cv.families.kernel import MU, SIGMA, WIDTH, Block, Kernel, Y, store
from perseo_cv.families.location_scale import Derivatives, of_density, of_interval
from perseo_cv.families.record import Family
from perseo_cv.families.shared import gumbel
from perseo_cv.numerics.compile import jit_inline
from perseo_cv.numerics.elementary import clip, exp


@jit_inline
def compute_derivatives(y: float, eta_mu: float, eta_sigma: float) -> Derivatives:
    inv_sigma = exp(-eta_sigma)
    x = (y - eta_mu) * inv_sigma
    hazard = exp(-x)
    return of_density(x, eta_sigma, inv_sigma, -x - hazard, hazard - 1.0, -hazard)


@jit_inline
def compute_interval_derivatives(upper: float, width: float, eta_mu: float, eta_sigma: float) -> Derivatives:
    """Return the interval kernel outputs, as for GU reflected: the hazard is exp(w - x_upper) (1 - exp(-w))."""
    inv_sigma = exp(-eta_sigma)
    x_upper = (upper - eta_mu) * inv_sigma
    w = clip(width * inv_sigma, 0.0, gumbel.MAX_WIDTH + 2.0 * abs(x_upper))
    upper_hazard = exp(-x_upper)
    log_fraction, fraction_slope, fraction_curvature = gumbel.compute_log1mexp(w)
    value, slope, curvature = gumbel.compute_log1mexp_from_log(w - x_upper + log_fraction)
    log_hazard_slope = w + fraction_slope
    d_width_width = curvature * log_hazard_slope * log_hazard_slope + slope * (w + fraction_curvature)
    return of_interval(
        x_upper,
        inv_sigma,
        (
            value - upper_hazard,
            upper_hazard - slope,
            slope * log_hazard_slope,
            curvature - upper_hazard,
            -curvature * log_hazard_slope,
            d_width_width,
        ),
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
    code="RG",
    title="Gumbel, long right tail",
    support="real",
    parameters=gu.FAMILY.parameters,
    kernel=kernel,
    interval=interval,
    start=lambda pilot: gumbel.estimate_start(pilot, -1.0),
    tails=lambda y, mu, sigma: gumbel.tails((mu - y) / sigma)[::-1],
    quantile=lambda p, mu, sigma: mu - sigma * np.log(-np.log(p)),
    mean=lambda mu, sigma: mu + np.euler_gamma * sigma,
    crps=lambda y, mu, sigma: sigma * gumbel.crps((mu - y) / sigma),
    exponential_rate=lambda mu, sigma: 1 / sigma,
    examples=((1.5, 0.5), (-3.0, 2.5), (12.5, 1e-4)),
)
