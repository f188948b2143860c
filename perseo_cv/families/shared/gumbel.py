"""Functions shared by the Gumbel families GU and RG, and by WEI, whose logarithm is GU."""

import math

import numpy as np
from scipy import special

from perseo_cv.families.pilot import Pilot
from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.compile import jit_inline
from perseo_cv.numerics.elementary import clip, exp, expm1, log_near_one

# Beyond this width in units of sigma, the far end of an interval does not affect its probability.
MAX_WIDTH = 750.0


@jit_inline
def compute_log1mexp(hazard: float) -> tuple[float, float, float]:
    """Return log(1 - exp(-hazard)) and its first two derivatives in log(hazard), for a cumulative `hazard`."""
    hazard = clip(hazard, 0.0, MAX_WIDTH)
    failure, survival = -expm1(-hazard), exp(-hazard)
    slope = hazard * survival / failure
    return log_near_one(failure, -survival), slope, slope * (1.0 - slope - hazard)


@jit_inline
def compute_log1mexp_from_log(log_hazard: float) -> tuple[float, float, float]:
    """Return `compute_log1mexp(exp(log_hazard))`, even where the hazard underflows."""
    clipped = clip(log_hazard, -MAX_WIDTH / 2.0, math.inf)
    value, slope, curvature = compute_log1mexp(exp(clipped))
    return value + (log_hazard - clipped), slope, curvature


def estimate_start(pilot: Pilot, light_tail_sign: float) -> tuple[Floats, Floats]:
    """Return starting values: an approximate maximum-likelihood log sigma, and the maximum-likelihood mu at that sigma.

    `light_tail_sign` is 1 if the upper tail is the light one, and otherwise -1. With moment estimates, an outlier in
    the light tail would have a huge gradient.
    """
    residual = np.where(pilot.weight > 0, light_tail_sign * (pilot.working - pilot.fitted), 0.0)
    max_residual, mean_residual = residual.max(axis=1, keepdims=True), pilot.average(residual)
    shifted_residual = residual - max_residual
    sigma = pilot.spread * math.sqrt(6) / math.pi
    # One Newton step on the score equation: sigma is the shift of the mean under the weights exp(residual / sigma).
    exp_weight = np.exp(shifted_residual / sigma)
    total_weight = pilot.average(exp_weight)
    weighted_mean = pilot.average(exp_weight * shifted_residual) / total_weight
    variance = pilot.average(exp_weight * np.square(shifted_residual - weighted_mean)) / total_weight
    sigma = np.maximum(
        sigma + (max_residual + weighted_mean - mean_residual - sigma) / (1 + variance / sigma**2), 0.3 * sigma
    )
    shift = max_residual + sigma * np.log(pilot.average(np.exp(shifted_residual / sigma)))
    return pilot.fitted + light_tail_sign * shift, np.log(sigma)


def tails(x: Floats) -> tuple[Floats, Floats]:
    """Return (cdf, sf) of the standard GU."""
    with np.errstate(over="ignore"):
        hazard = np.exp(x)
    return -np.expm1(-hazard), np.exp(-hazard)


def crps(x: Floats) -> Floats:
    """Return the CRPS of the standard GU: Friederichs and Thorarinsdottir 2012, Environmetrics 23:579, reflected."""
    clipped = np.clip(x, -40.0, 10.0)  # Below -40, the exponential integral is linear in x.
    integral = special.exp1(np.exp(clipped)) + np.maximum(clipped - x, 0)
    return x + np.euler_gamma - math.log(2) + 2 * integral
