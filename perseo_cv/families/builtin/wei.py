"""WEI, the Weibull with scale mu and shape sigma: survival function exp(-(y / mu)^sigma).

The mean is mu Gamma(1 + 1 / sigma), and log y is GU(log mu, 1 / sigma). SciPy's `weibull_min(sigma, scale=mu)`.
"""

import numpy as np
from scipy import special

from perseo_cv.families.builtin import gu
from perseo_cv.families.kernel import MU, OUT, SIGMA, WIDTH, Block, Kernel, Y, store
from perseo_cv.families.links import LOG
from perseo_cv.families.location_scale import Derivatives
from perseo_cv.families.pilot import Pilot
from perseo_cv.families.record import Family, Parameter, Predictors, Prior
from perseo_cv.families.shared import gumbel
from perseo_cv.families.shared.positive import POSITIVE_MU, transform_log_interval
from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.compile import jit_inline
from perseo_cv.numerics.elementary import log


@jit_inline
def apply_shape_chain_rule(outputs: Derivatives) -> Derivatives:
    """Convert GU's kernel outputs from derivatives in the log scale to derivatives in the log shape, its negative."""
    value, d_mu, d_scale, d_mu_mu, d_mu_scale, d_scale_scale = outputs
    return value, d_mu, -d_scale, d_mu_mu, -d_mu_scale, d_scale_scale


@Kernel
def kernel(block: Block, n: int) -> None:
    for i in range(n):
        log_y = log(block[Y + i])
        store(block, i, apply_shape_chain_rule(gu.compute_derivatives(log_y, block[MU + i], -block[SIGMA + i])))
        block[OUT + i] -= log_y


@Kernel
def interval(block: Block, n: int) -> None:
    for i in range(n):
        log_upper, log_width = transform_log_interval(block[Y + i], block[WIDTH + i])
        outputs = gu.compute_interval_derivatives(log_upper, log_width, block[MU + i], -block[SIGMA + i])
        store(block, i, apply_shape_chain_rule(outputs))


def start(pilot: Pilot) -> Predictors:
    location, log_scale = gumbel.estimate_start(pilot, 1.0)
    return location, -log_scale


def mean(mu: Floats, sigma: Floats) -> Floats:
    return mu * special.gamma(1 + 1 / sigma)


def crps(y: Floats, mu: Floats, sigma: Floats) -> Floats:
    with np.errstate(over="ignore"):
        hazard = (y / mu) ** sigma
    biased_cdf = special.gammainc(1 + 1 / sigma, hazard)
    return y * (1 - 2 * np.exp(-hazard)) + mean(mu, sigma) * (0.5 ** (1 / sigma) - 2 * biased_cdf)


FAMILY = Family(
    code="WEI",
    title="Weibull",
    support="positive",
    parameters=(POSITIVE_MU, Parameter("sigma", LOG, bounds=(-10.0, 25.0), prior=Prior(0.95, 1.0, widening=-1.0))),
    kernel=kernel,
    interval=interval,
    start=start,
    tails=lambda y, mu, sigma: gumbel.tails(sigma * np.log(y / mu)),
    quantile=lambda p, mu, sigma: mu * (-np.log1p(-p)) ** (1 / sigma),
    mean=mean,
    crps=crps,
    twin="logGU",
    examples=((10.0, 2.5), (0.5, 0.7), (1e10, 500.0)),
)
