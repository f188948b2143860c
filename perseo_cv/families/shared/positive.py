"""Parameters and functions shared by the families of positive values, most of which are simplest on the log scale."""

import math

import numpy as np

from perseo_cv.families.links import IDENTITY, LOG
from perseo_cv.families.pilot import Pilot
from perseo_cv.families.record import Parameter, Prior
from perseo_cv.families.shared.shape_terms import Terms
from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.compile import jit_inline
from perseo_cv.numerics.elementary import clip, log, log_near_one

POSITIVE_MU = Parameter("mu", LOG)
# sigma, in the families where it approximates the coefficient of variation (CV).
CV_SIGMA = Parameter("sigma", LOG, bounds=(-25.0, 10.0), prior=Prior(-0.75, 1.0, widening=1.0))
# nu, the power of y that is gamma or normal. At its bounds, the distribution approaches a truncated power law.
POWER_NU = Parameter("nu", IDENTITY, bounds=(-1000.0, 1000.0), prior=Prior(0.5, 2.0))


@jit_inline
def transform_log_interval(upper: float, width: float) -> tuple[float, float]:
    """Return the upper end and width of an interval on the log scale. For a large count, the two logs would cancel."""
    lower = upper - width
    return log(clip(upper, 0.0, math.inf)), log_near_one(upper / lower, width / lower) if lower > 0.0 else math.inf


@jit_inline
def centre_log_interval(upper: float, width: float, centre: float) -> tuple[float, float, float]:
    """Return the lower end, upper end and width of an interval on the scale of log y - `centre`."""
    log_upper, log_width = transform_log_interval(upper, width)
    return log_upper - centre - log_width, log_upper - centre, log_width


@jit_inline
def apply_skew_chain_rule(terms: Terms, sigma: float, skew: float) -> tuple[float, float, float, float, float, float]:
    """Convert `terms`, a function of skew = sigma nu with two derivatives, to derivatives in (log sigma, nu)."""
    value, slope, curvature = terms
    mixed = slope + skew * curvature
    return value, skew * slope, sigma * slope, skew * mixed, sigma * mixed, sigma * sigma * curvature


def estimate_start_power(pilot: Pilot) -> Floats:
    """Return a starting value of nu. In both GG and BCCG, the skewness of log y is proportional to -sigma nu."""
    residual = (pilot.working - pilot.fitted) / pilot.spread
    skewness = pilot.average(residual * residual * residual)
    return np.clip(-np.clip(skewness, -1.0, 1.0) / pilot.spread, *POWER_NU.bounds)
