"""BE, the beta with mean mu and variance sigma^2 mu (1 - mu).

With the precision phi = 1 / sigma^2 - 1, it is SciPy's `beta(mu * phi, (1 - mu) * phi)`.
"""

import numpy as np

from perseo_cv.families.kernel import MU, SIGMA, WIDTH, Block, Kernel, Y, store
from perseo_cv.families.links import LOGIT
from perseo_cv.families.location_scale import Derivatives
from perseo_cv.families.pilot import Pilot
from perseo_cv.families.record import Family, Parameter, Predictors, Prior
from perseo_cv.families.shared import beta
from perseo_cv.families.shared.intervals import WorkingInterval, integrate_intervals
from perseo_cv.families.shared.panels import DensityConstants
from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.compile import jit_inline
from perseo_cv.numerics.elementary import exp, log


@jit_inline
def _compute_constants(block: Block, i: int) -> DensityConstants:
    odds = exp(-block[SIGMA + i])
    precision = odds * (2.0 + odds)
    return beta.compute_constants(block[MU + i], precision, log(precision))


@jit_inline
def _apply_sigma_chain_rule(eta_sigma: float, outputs: Derivatives) -> Derivatives:
    """Convert kernel outputs from derivatives in the log precision to derivatives in logit sigma."""
    value, d_mean, d_precision, d_mean_mean, d_mean_precision, d_precision_precision = outputs
    fraction = 2.0 / (2.0 + exp(-eta_sigma))
    slope, curvature = fraction - 2.0, fraction * (1.0 - fraction)
    d_sigma_sigma = slope * slope * d_precision_precision + curvature * d_precision
    return value, d_mean, slope * d_precision, d_mean_mean, slope * d_mean_precision, d_sigma_sigma


@jit_inline
def _transform_interval(block: Block, i: int) -> WorkingInterval:
    return (*beta.transform_logit_interval(block[Y + i], block[WIDTH + i], block[MU + i]), _compute_constants(block, i))


@Kernel
def kernel(block: Block, n: int) -> None:
    for i in range(n):
        outputs = beta.compute_derivatives(block[Y + i], _compute_constants(block, i))
        store(block, i, _apply_sigma_chain_rule(block[SIGMA + i], outputs))


@Kernel
def interval(block: Block, n: int) -> None:
    integrate_intervals(block, n, 2, _transform_interval, beta.evaluate_node, beta.compute_roughness)
    for i in range(n):
        store(block, i, _apply_sigma_chain_rule(block[SIGMA + i], beta.load_outputs(block, i)))


def start(pilot: Pilot) -> Predictors:
    logit_mean, log_precision = beta.estimate_start(pilot)
    return logit_mean, -np.log(np.expm1(0.5 * np.logaddexp(0, log_precision)))


def compute_shapes(mu: Floats, sigma: Floats) -> tuple[Floats, Floats]:
    return beta.compute_shapes(mu, (1 - sigma) * (1 + sigma) / (sigma * sigma))


FAMILY = Family(
    code="BE",
    title="beta, variance sigma^2 mu (1 - mu)",
    support="unit",
    parameters=(beta.MEAN, Parameter("sigma", LOGIT, bounds=(-25.0, 15.0), prior=Prior(-1.3, 1.3, widening=1.0))),
    kernel=kernel,
    interval=interval,
    start=start,
    tails=lambda y, mu, sigma: beta.tails(y, *compute_shapes(mu, sigma)),
    quantile=lambda p, mu, sigma: beta.quantile(p, *compute_shapes(mu, sigma)),
    mean=lambda mu, sigma: mu,
    crps=lambda y, mu, sigma: beta.crps(y, *compute_shapes(mu, sigma)),
    examples=((0.3, 0.25), (0.6, 0.6), (0.005, 0.002)),
)
