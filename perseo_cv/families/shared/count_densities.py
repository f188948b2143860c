"""Poisson and negative binomial log probabilities, from which the kernels of most count families are built."""

import math

from perseo_cv.families.location_scale import Derivatives
from perseo_cv.numerics.compile import jit_inline
from perseo_cv.numerics.elementary import clip, exp, log, log_near_one
from perseo_cv.numerics.special import GAMMA_SHIFT, HALF_LOG_2PI, compute_shifted_gamma, compute_stirling_remainder


@jit_inline
def compute_saturated_poisson(y: float) -> float:
    """Return the Poisson log P(y) at mu = y: the log-likelihood of the saturated model."""
    value = -0.5 * log(y) - HALF_LOG_2PI - compute_stirling_remainder(y)[0]
    return value if y > 0.0 else 0.0


@jit_inline
def compute_nb_size(eta_sigma: float) -> float:
    """Return the negative binomial size r = 1 / sigma, where `eta_sigma` is log sigma."""
    return exp(-clip(eta_sigma, -70.0, 300.0))


@jit_inline
def compute_nb_derivatives(y: float, mu: float, size: float) -> Derivatives:
    """Return NBI's kernel outputs. The log probability omits the term `compute_saturated_poisson(y)`."""
    return compute_nb_derivatives_from_terms(y, mu, size, compute_shifted_gamma(size))


@jit_inline
def compute_nb_derivatives_from_terms(
    y: float, mu: float, size: float, size_terms: tuple[float, float, float, float]
) -> Derivatives:
    """Return `compute_nb_derivatives(y, mu, size)`, where `size_terms` is `compute_shifted_gamma(size)`.

    Uses Stirling's formula with its large terms cancelled analytically. A difference of log-gammas loses five digits at
    y = 3e9, and all digits as sigma tends to 0.
    """
    low, high = size + GAMMA_SHIFT, size + GAMMA_SHIFT + y
    low_product, low_remainder, low_slope, low_curvature = size_terms
    high_product, high_remainder, high_slope, high_curvature = compute_shifted_gamma(size + y)

    inv_total, inv_low = 1.0 / (size + mu), 1.0 / low
    inv_y = 1.0 / (y if y > 0.0 else 1.0)
    residual = (y - mu) * inv_total
    shifted_residual = size * residual - GAMMA_SHIFT * mu * inv_total
    high_over_low = high * inv_low
    log_count_term = log_near_one(high * mu * inv_total * inv_y, -shifted_residual * inv_y)
    log_size_term = log_near_one(high_over_low * size * inv_total, shifted_residual * inv_low)
    cube = high_over_low * high_over_low * high_over_low
    log_shift_term = log(cube * cube * high_over_low * math.sqrt(high_over_low) * (low_product / high_product))
    value = (
        (y * log_count_term if y > 0.0 else 0.0)
        + size * log_size_term
        + log_shift_term
        + high_remainder
        - low_remainder
    )

    d_size = size * (log_size_term - residual + high_slope - low_slope)
    size_curvature = (mu - y - GAMMA_SHIFT) * inv_total / high + residual * inv_total + high_curvature - low_curvature
    mu_information = size * mu * inv_total
    return (
        value,
        size * residual,
        -d_size,
        -mu_information * (y + size) * inv_total,
        -mu_information * residual,
        d_size + size * (size * size_curvature + GAMMA_SHIFT * inv_low),
    )
