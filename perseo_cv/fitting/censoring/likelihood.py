"""The likelihood of left-censored (undetected) entries, encoded for the solver.

Below a known limit of detection, it is the family's interval kernel. Under a detection curve, a fit approximates the
value as normal on the scale of mu's predictor, with the family's median and central quantile range, which gives the
probability of non-detection in closed form. That is exact for NO and LOGNO. Scores do not use the approximation:
`nondetection.py` integrates over the family itself.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import special

from perseo_cv.distributions.parametric import Parametric
from perseo_cv.distributions.scaling import Scaling
from perseo_cv.families.kernel import MU, NU, SIGMA, TAU, WIDTH, Block, Kernel, Y, store
from perseo_cv.families.record import Family
from perseo_cv.fitting.candidate import Transform
from perseo_cv.fitting.detection import DetectionCurve
from perseo_cv.fitting.objective import Censoring, get_hessian_index
from perseo_cv.fitting.observations import Observations
from perseo_cv.numerics.arrays import Bools, Floats
from perseo_cv.numerics.elementary import exp, log
from perseo_cv.numerics.reductions import compute_mean_and_sd
from perseo_cv.numerics.special import HALF_LOG_2PI, compute_mills_ratio

_DIFFERENCE_STEP = 1e-4


@Kernel
def evaluate_nondetection(block: Block, n_entries: int) -> None:
    """Store log(1 - p + p Phi(t)) and its derivatives, where t = (threshold - mu - shift sd) / sqrt(sd^2 + width^2).

    The rows SIGMA, NU and TAU hold log sd, the maximum detection probability p, and the median's shift. Derivatives are
    in mu and log sd.
    """
    for i in range(n_entries):
        sd, max_probability = exp(block[SIGMA + i]), block[NU + i]
        inverse_total_sd = 1.0 / np.sqrt(sd * sd + block[WIDTH + i] ** 2)
        variance_fraction, shift = (sd * inverse_total_sd) ** 2, block[TAU + i] * sd * inverse_total_sd
        t = (block[Y + i] - block[MU + i]) * inverse_total_sd - shift
        density = exp(-0.5 * min(t * t, 1e3) - HALF_LOG_2PI)
        tail = density * compute_mills_ratio(abs(t))
        probability = 1.0 - max_probability * (tail if t > 0.0 else 1.0 - tail)
        # `slope` and `curvature` are derivatives of the log probability in t, and `dt` and `d2t` those of t in log sd.
        slope = max_probability * density / probability
        curvature, dt = -slope * (t + slope), -shift - t * variance_fraction
        d2t = -(shift + 2.0 * t * variance_fraction) * (1.0 - variance_fraction) - dt * variance_fraction
        cross_derivative = inverse_total_sd * (slope * variance_fraction - curvature * dt)
        store(
            block,
            i,
            (
                log(probability),
                -slope * inverse_total_sd,
                slope * dt,
                curvature * inverse_total_sd**2,
                cross_derivative,
                curvature * dt**2 + slope * d2t,
            ),
        )


class NormalApproximation(NamedTuple):
    """A normal approximation to a family, on the scale of mu's predictor.

    Its median is eta_mu + median_shift sd, where log sd = log_sd_intercept + log_sd_slope eta_scale.
    """

    median_shift: float
    log_sd_intercept: float
    log_sd_slope: float


@cache
def approximate_as_normal(family: Family) -> NormalApproximation:
    """Match the quantiles of `family` at z = -1, 0 and 1, with the parameters other than mu at their prior centres."""
    mu, scale = family.get_parameter("mu"), family.scale
    etas = {parameter.name: parameter.prior.centre if parameter.prior else 0.0 for parameter in family.parameters}
    etas["mu"] = float(mu.link.forward(family.domain.link.inverse(np.array(0.0))))
    distribution = Parametric(
        family, tuple(parameter.link.inverse(np.array(etas[parameter.name])) for parameter in family.parameters)
    )
    low, median, high = mu.link.forward(distribution.ppf(special.ndtr([-1.0, 0.0, 1.0])))
    sd, slope = (high - low) / 2, scale.widening if scale else 0.0
    return NormalApproximation(
        (median - etas["mu"]) / sd, np.log(sd) - slope * etas[scale.name if scale else "mu"], slope
    )


@np.errstate(all="ignore")
def map_curve_to_predictor(
    curve: DetectionCurve, family: Family, transform: Transform, scaling: Scaling, x: Floats
) -> tuple[Floats, Floats]:
    """Return the midpoint and width of `curve` on the scale of mu's predictor, linearising the change of scale at `x`.

    For a candidate that models x itself, as all default candidates do, the map is affine and `x` has no effect.
    """
    step = _DIFFERENCE_STEP * curve.width
    low, high = (
        family.get_parameter("mu").link.forward(scaling.to_z(transform.data_support.link.inverse(point)))
        for point in (x, x + step)
    )
    slope = (high - low) / step
    return low + (curve.midpoint - x) * slope, curve.width * slope


@np.errstate(all="ignore")
def build_censoring(
    data: Observations, is_sample: Bools, family: Family, transform: Transform, scaling: Scaling
) -> tuple[Floats, Floats, Censoring]:
    """Return the threshold and the width that encode each undetected entry, and the `Censoring` that evaluates them."""
    assert data.undetected is not None
    mechanism, n_predictors = data.undetected.mechanism, len(family.parameters)
    output_indices = np.arange((n_predictors + 1) * (n_predictors + 2) // 2)
    if not isinstance(mechanism, DetectionCurve):
        assert family.interval is not None
        interval_censoring = Censoring(
            family.interval.address,
            source_predictors=np.arange(n_predictors),
            slopes=np.ones(n_predictors),
            constants=np.zeros((1, n_predictors)),
            output_rows=output_indices,
            output_factors=np.ones(len(output_indices)),
        )
        return scaling.to_z(mechanism), np.array(np.inf), interval_censoring

    curve = mechanism
    offset = 0.0 if data.offset is None else data.offset
    x = transform.data_support.link.forward(data.y) - offset
    is_detected = np.isfinite(x) & is_sample
    n_detected = is_detected.sum(axis=1, keepdims=True)
    n_undetected = (data.undetected.mask & is_sample).sum(axis=1, keepdims=True)
    mean_abundance, sd = compute_mean_and_sd(x, is_detected)
    mean_abundance, sd = np.where(np.isnan(mean_abundance), curve.midpoint, mean_abundance), np.nan_to_num(sd)
    # Non-detections within a feature are positively correlated. So each feature gets the maximum detection probability
    # at which its undetected entries, taken as independent, have their beta-binomial probability.
    detection_probability = np.maximum(curve.compute_detection_probability(mean_abundance, sd), 1e-9)
    log_joint_probability = curve.compute_log_run_probability(1 - detection_probability, n_undetected, n_detected)
    nondetection_probability = np.exp(log_joint_probability / np.maximum(n_undetected, 1))
    max_probability = curve.max_probability * np.where(
        n_undetected > 0, np.minimum((1 - nondetection_probability) / detection_probability, 1.0), 1.0
    )

    normal = approximate_as_normal(family)
    scale_index = family.parameters.index(family.scale) if family.scale else 0
    constants = np.hstack(np.broadcast_arrays(0.0, normal.log_sd_intercept, max_probability, normal.median_shift))
    # Map the six outputs of `evaluate_nondetection` to the family's. By the chain rule, each derivative in log sd
    # multiplies an output by `log_sd_slope`.
    output_rows, output_factors = np.zeros_like(output_indices), np.zeros(len(output_indices))
    cross_row = 1 + n_predictors + get_hessian_index(scale_index, 0)
    for row, output_index in enumerate([0, 1, 1 + scale_index, 1 + n_predictors, cross_row, cross_row + scale_index]):
        if factor := normal.log_sd_slope ** (0, 0, 1, 0, 1, 2)[row]:
            output_rows[output_index], output_factors[output_index] = row, factor
    censoring = Censoring(
        evaluate_nondetection.address,
        source_predictors=np.array([0, scale_index, 0, 0]),
        slopes=np.array([1.0, normal.log_sd_slope, 0, 0]),
        constants=constants,
        output_rows=output_rows,
        output_factors=output_factors,
    )
    return *map_curve_to_predictor(curve, family, transform, scaling, mean_abundance + offset), censoring
