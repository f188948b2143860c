"""BEo, the beta with the two shapes mu and sigma. The mean is mu / (mu + sigma). SciPy's `beta(mu, sigma)`."""

import numpy as np

from perseo_cv.families.kernel import MU, SIGMA, WIDTH, Block, Kernel, Y, store
from perseo_cv.families.links import LOG
from perseo_cv.families.location_scale import Derivatives
from perseo_cv.families.pilot import Pilot
from perseo_cv.families.record import Family, Parameter, Predictors, Prior
from perseo_cv.families.shared import beta
from perseo_cv.families.shared.intervals import WorkingInterval, integrate_intervals
from perseo_cv.families.shared.panels import DensityConstants
from perseo_cv.numerics.compile import jit_inline
from perseo_cv.numerics.elementary import exp, logistic

_BOUNDS = (-30.0, 50.0)


@jit_inline
def _compute_constants(block: Block, i: int) -> DensityConstants:
    logit_mean = block[MU + i] - block[SIGMA + i]
    log_precision = block[MU + i] - logistic(logit_mean)[2]
    return beta.compute_constants(logit_mean, exp(log_precision), log_precision)


@jit_inline
def _apply_shape_chain_rule(logit_mean: float, outputs: Derivatives) -> Derivatives:
    """Convert kernel outputs from derivatives in (logit mean, log precision) to derivatives in the two log shapes."""
    value, d_mean, d_precision, d_mean_mean, d_mean_precision, d_precision_precision = outputs
    mean, complement, _, _ = logistic(logit_mean)
    common_term = d_mean_mean + mean * complement * d_precision
    return (
        value,
        mean * d_precision + d_mean,
        complement * d_precision - d_mean,
        common_term + mean * (mean * d_precision_precision + 2.0 * d_mean_precision),
        mean * complement * d_precision_precision + (complement - mean) * d_mean_precision - common_term,
        common_term + complement * (complement * d_precision_precision - 2.0 * d_mean_precision),
    )


@jit_inline
def _transform_interval(block: Block, i: int) -> WorkingInterval:
    return (
        *beta.transform_logit_interval(block[Y + i], block[WIDTH + i], block[MU + i] - block[SIGMA + i]),
        _compute_constants(block, i),
    )


@Kernel
def kernel(block: Block, n: int) -> None:
    for i in range(n):
        outputs = beta.compute_derivatives(block[Y + i], _compute_constants(block, i))
        store(block, i, _apply_shape_chain_rule(block[MU + i] - block[SIGMA + i], outputs))


@Kernel
def interval(block: Block, n: int) -> None:
    integrate_intervals(block, n, 2, _transform_interval, beta.evaluate_node, beta.compute_roughness)
    for i in range(n):
        store(block, i, _apply_shape_chain_rule(block[MU + i] - block[SIGMA + i], beta.load_outputs(block, i)))


def start(pilot: Pilot) -> Predictors:
    """Put all the pilot's effects in mu, the only predictor that is certain to include the design's terms."""
    logit_mean, log_precision = beta.estimate_start(pilot)
    log_sigma = log_precision + pilot.average(-np.logaddexp(0, logit_mean))
    return logit_mean + log_sigma, log_sigma


FAMILY = Family(
    code="BEo",
    title="beta, shapes mu and sigma",
    support="unit",
    parameters=(Parameter("mu", LOG, bounds=_BOUNDS), Parameter("sigma", LOG, bounds=_BOUNDS, prior=Prior(2.3, 2.5))),
    kernel=kernel,
    interval=interval,
    start=start,
    tails=beta.tails,
    quantile=beta.quantile,
    mean=lambda mu, sigma: mu / (mu + sigma),
    crps=beta.crps,
    examples=((4.0, 9.0), (0.9, 0.7), (2e3, 4e5)),
)
