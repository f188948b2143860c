"""NBII, the negative binomial with mean mu and variance mu (1 + sigma): NBI with dispersion sigma / mu.

SciPy's `nbinom(mu / sigma, 1 / (1 + sigma))`.
"""

import math

import numpy as np

from perseo_cv.families.builtin import nbi, po
from perseo_cv.families.kernel import MU, SIGMA, Block, Kernel, Y, store
from perseo_cv.families.links import LOG
from perseo_cv.families.location_scale import Derivatives
from perseo_cv.families.pilot import Pilot
from perseo_cv.families.record import Family, Nested, Parameter, Predictors, Prior
from perseo_cv.families.shared.count_densities import compute_nb_derivatives, compute_nb_size
from perseo_cv.numerics.compile import jit_inline
from perseo_cv.numerics.elementary import exp


@jit_inline
def compute_derivatives(y: float, mu: float, size: float) -> Derivatives:
    """Return NBII's kernel outputs, by the chain rule from NBI's. `size` is mu / sigma."""
    value, d_mu, d_sigma, d_mu_mu, d_mu_sigma, d_sigma_sigma = compute_nb_derivatives(y, mu, size)
    return (
        value,
        d_mu - d_sigma,
        d_sigma,
        d_mu_mu - 2.0 * d_mu_sigma + d_sigma_sigma,
        d_mu_sigma - d_sigma_sigma,
        d_sigma_sigma,
    )


@Kernel
def kernel(block: Block, n: int) -> None:
    for i in range(n):
        eta_mu = block[MU + i]
        store(block, i, compute_derivatives(block[Y + i], exp(eta_mu), compute_nb_size(block[SIGMA + i] - eta_mu)))


def start(pilot: Pilot) -> Predictors:
    return pilot.log_mean, np.log(pilot.dispersion * pilot.mean_y)


FAMILY = Family(
    code="NBII",
    title="negative binomial, variance mu (1 + sigma)",
    support="count",
    parameters=(
        po.COUNT_MEAN,
        Parameter("sigma", LOG, (-40.0, 40.0), Prior(-1.5, 1.5, per_log_mean=1.0, widening=0.5)),
    ),
    kernel=kernel,
    constant=po.saturated_kernel,
    start=start,
    tails=lambda y, mu, sigma: nbi.MIXED_POISSON.tails(y, mu, sigma / mu),
    mean=lambda mu, sigma: mu,
    crps=lambda y, mu, sigma: nbi.MIXED_POISSON.crps(y, mu, sigma / mu),
    nests=(Nested(po.FAMILY, lambda mu: (mu, -math.inf)),),
    examples=((25.0, 3.0), (0.6, 1.5), (400.0, 1e-4)),
)
