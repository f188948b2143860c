"""LOGNO, the log-normal: log y is normal with mean mu and standard deviation sigma.

The mean is exp(mu + sigma^2 / 2). SciPy's `lognorm(sigma, scale=exp(mu))`.
"""

import math

import numpy as np
from scipy import special

from perseo_cv.families.builtin import no
from perseo_cv.families.kernel import MU, OUT, SIGMA, WIDTH, Block, Kernel, Y, store
from perseo_cv.families.record import Family
from perseo_cv.families.shared.positive import transform_log_interval
from perseo_cv.families.shared.shape_terms import store_inverse_sigma
from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.elementary import log


@Kernel
def kernel(block: Block, n: int) -> None:
    for i in range(n):
        log_y = log(block[Y + i])
        store(block, i, no.compute_derivatives(log_y, block[MU + i], block[SIGMA + i]))
        block[OUT + i] -= log_y


@Kernel
def interval(block: Block, n: int) -> None:
    store_inverse_sigma(block, n)
    for i in range(n):
        log_upper, log_width = transform_log_interval(block[Y + i], block[WIDTH + i])
        store(block, i, no.compute_interval_derivatives(log_upper, log_width, block[MU + i], block[OUT + i]))


def crps(y: Floats, mu: Floats, sigma: Floats) -> Floats:
    """Return the CRPS (Baran and Lerch 2015, QJRMS 141:2289), using logs because the mean alone can overflow."""
    x = (np.log(y) - mu) / sigma
    log_mean = mu + 0.5 * sigma * sigma
    partial_mean = np.exp(log_mean + special.log_ndtr(x - sigma))
    half_minimum = np.exp(log_mean + special.log_ndtr(-sigma / math.sqrt(2)))
    return y * special.erf(x / math.sqrt(2)) + 2 * (half_minimum - partial_mean)


FAMILY = Family(
    code="LOGNO",
    title="log-normal",
    support="positive",
    parameters=no.FAMILY.parameters,
    kernel=kernel,
    interval=interval,
    start=no.FAMILY.start,
    tails=lambda y, mu, sigma: no.tails(np.log(y), mu, sigma),
    quantile=lambda p, mu, sigma: np.exp(mu + sigma * special.ndtri(p)),
    mean=lambda mu, sigma: np.exp(mu + 0.5 * sigma * sigma),
    crps=crps,
    twin="logNO",
    on_log_scale=no.FAMILY,
    examples=((1.5, 0.6), (-3.0, 1.5), (23.0, 1e-4)),
)
