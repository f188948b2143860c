"""PIG, the Poisson whose rate is inverse Gaussian, with mean mu and variance mu + sigma mu^2.

With s = sqrt(1 + 2 sigma mu), P(y) = exp((1 - s) / sigma) (mu / s)^y B(y, sigma / s) / y!, where B is the scaled
Bessel K of `numerics.special.evaluate_bessel_polynomial`. SciPy has no equivalent.
"""

import math

import numpy as np

from perseo_cv.families.builtin import nbi, po
from perseo_cv.families.kernel import MU, OUT, ROW, SIGMA, Block, Kernel, Y, store
from perseo_cv.families.record import Family, Nested
from perseo_cv.families.shared import expected_minimum
from perseo_cv.families.shared.mixed_poisson import MixedPoisson
from perseo_cv.families.shared.shape_terms import (
    count_less_equal,
    is_constant,
    load_six_terms,
    load_three_terms,
    store_terms,
)
from perseo_cv.numerics.compile import jit_inline
from perseo_cv.numerics.elementary import clip, exp, log, log_near_one
from perseo_cv.numerics.special import MAX_BESSEL_POLYNOMIAL_COUNT, evaluate_bessel_polynomial, evaluate_debye_series

# Above this log sigma, which is far outside the parameter's bounds, the Bessel polynomial would overflow.
_MAX_ETA_SIGMA = 45.0
# The offsets of the scratch rows for mu, sigma and s, after the nine rows that `_apply_chain_rule` fills.
_MU_ROW, _SIGMA_ROW, _S_ROW = range(OUT + 9 * ROW, OUT + 12 * ROW, ROW)

# (ratio, ratio - 1, factor, remainder), where the log probability is y log(ratio) + log(factor) + remainder.
ValueTerms = tuple[float, float, float, float]
# The derivatives of its leading terms, in the order of kernel outputs.
LeadingDerivatives = tuple[float, float, float, float, float]
# Its other terms are -j log s and a function of log(sigma / s). Holds j and that function's first two derivatives.
CorrectionTerms = tuple[float, float, float]


@jit_inline
def _compute_small_count_terms(
    y: float, mu: float, sigma: float, s: float
) -> tuple[ValueTerms, LeadingDerivatives, CorrectionTerms]:
    """Return the terms from the exact Bessel polynomial, for y <= MAX_BESSEL_POLYNOMIAL_COUNT."""
    inv_s, inv_one_plus_s = 1.0 / s, 1.0 / (1.0 + s)
    rate = mu * inv_s
    ratio, d_mu_sigma = rate * (1.0 / y), sigma * rate * rate * inv_s
    d_sigma = 2.0 * rate * sigma * mu * inv_one_plus_s * inv_one_plus_s
    factor, slope, curvature = evaluate_bessel_polynomial(y, sigma * inv_s)
    return (
        (ratio, ratio - 1.0, factor, y - 2.0 * mu * inv_one_plus_s),
        (y - rate, d_sigma, d_mu_sigma - rate, d_mu_sigma, d_mu_sigma - d_sigma),
        (y, slope, curvature),
    )


@jit_inline
def _compute_large_count_terms(
    y: float, mu: float, sigma: float, s: float
) -> tuple[ValueTerms, LeadingDerivatives, CorrectionTerms]:
    """Return the terms from Debye's uniform expansion, with those of size y and 1 / sigma cancelled analytically.

    The leading terms are the Poisson and inverse Gaussian exponents at the modal rate, mu times `rate_ratio`.
    """
    order = y - 0.5
    scaled_order = sigma * order
    root = math.sqrt(s * s + scaled_order * scaled_order)
    inv_root, inv_y, rate_ratio = 1.0 / root, 1.0 / y, (root + scaled_order) * (1.0 / s) * (1.0 / s)
    residual = 2.0 * (order - mu) / (1.0 + scaled_order + root)
    rate_residual = 0.5 * residual * (1.0 + rate_ratio)  # The order minus the modal rate.
    d_sigma = 0.5 * sigma * residual * residual * rate_ratio
    d_mu_mu = -0.5 * mu * (1.0 + rate_ratio * rate_ratio) * inv_root
    q = (scaled_order * inv_root) * (scaled_order * inv_root)
    series, slope, curvature = evaluate_debye_series(sigma * inv_root, q)
    return (
        (
            mu * rate_ratio * inv_y,
            -(rate_residual + 0.5) * inv_y,
            math.sqrt(inv_root / rate_ratio),
            residual + 0.5 + series,
        ),
        (
            rate_residual + 0.5,
            d_sigma,
            d_mu_mu,
            -sigma * mu * rate_ratio * rate_residual * inv_root,
            sigma * rate_residual * rate_residual * inv_root - d_sigma,
        ),
        (0.5, slope - 0.5 * q, curvature - q * (1.0 - q)),
    )


@jit_inline
def _apply_chain_rule(
    terms: tuple[ValueTerms, LeadingDerivatives, CorrectionTerms], mu: float, sigma: float, s: float
) -> tuple[float, ...]:
    """Return the kernel outputs with `remainder` as the value, followed by ratio, ratio - 1 and factor."""
    (ratio, ratio_minus_one, factor, remainder), leading, (j, slope, curvature) = terms
    inv_s_squared = (1.0 / s) * (1.0 / s)
    k = sigma * mu * inv_s_squared  # The derivative of log s in either predictor.
    d_log_s_term = k * (j + slope)
    return (
        remainder,
        leading[0] - d_log_s_term,
        leading[1] - d_log_s_term + slope,
        leading[2] - d_log_s_term * inv_s_squared + k * k * curvature,
        leading[3] - d_log_s_term * inv_s_squared - k * (1.0 - k) * curvature,
        leading[4] - d_log_s_term * inv_s_squared + (1.0 - k) * (1.0 - k) * curvature,
        ratio,
        ratio_minus_one,
        factor,
    )


@jit_inline
def _compute_sigma(block: Block, i: int) -> tuple[float]:
    return (exp(clip(block[SIGMA + i], -700.0, _MAX_ETA_SIGMA)),)


@jit_inline
def store_outputs(block: Block, n: int) -> None:
    """Store the kernel outputs of a block. If its counts are all small or all large, as is usual, skip one formula."""
    store_terms(block, n, is_constant(block, SIGMA, n), _compute_sigma)
    for i in range(n):
        mu, sigma = exp(block[MU + i]), block[OUT + i]
        block[_MU_ROW + i], block[_SIGMA_ROW + i], block[_S_ROW + i] = mu, sigma, math.sqrt(1.0 + 2.0 * sigma * mu)
    n_small = count_less_equal(block, Y, n, MAX_BESSEL_POLYNOMIAL_COUNT)
    for i in range(n if n_small < n else 0):
        y, mu, sigma, s = block[Y + i], block[_MU_ROW + i], block[_SIGMA_ROW + i], block[_S_ROW + i]
        store(block, i, _apply_chain_rule(_compute_large_count_terms(y, mu, sigma, s), mu, sigma, s))
    for i in range(n if n_small else 0):
        y, mu, sigma, s = block[Y + i], block[_MU_ROW + i], block[_SIGMA_ROW + i], block[_S_ROW + i]
        small_outputs = _apply_chain_rule(_compute_small_count_terms(y, mu, sigma, s), mu, sigma, s)
        large_outputs = (*load_six_terms(block, i), *_load_log_arguments(block, i))
        store(block, i, small_outputs if y <= MAX_BESSEL_POLYNOMIAL_COUNT else large_outputs)
    for i in range(n):
        y, (ratio, ratio_minus_one, factor) = block[Y + i], _load_log_arguments(block, i)
        block[OUT + i] += (y * log_near_one(ratio, ratio_minus_one) if y > 0.0 else 0.0) + log(factor)


@jit_inline
def _load_log_arguments(block: Block, i: int) -> tuple[float, float, float]:
    """Return the stored ratio, ratio - 1 and factor of observation `i`."""
    return load_three_terms(block, i + 6 * ROW)


@Kernel
def kernel(block: Block, n: int) -> None:
    store_outputs(block, n)


MIXED_POISSON = MixedPoisson(kernel, po.saturated_kernel, 2, expected_minimum.compute_pig_minimum)

FAMILY = Family(
    code="PIG",
    title="Poisson-inverse Gaussian",
    support="count",
    parameters=(po.COUNT_MEAN, nbi.DISPERSION),
    kernel=kernel,
    constant=po.saturated_kernel,
    start=lambda pilot: (pilot.log_mean, np.log(pilot.dispersion)),
    tails=MIXED_POISSON.tails,
    mean=lambda mu, sigma: mu,
    crps=MIXED_POISSON.crps,
    nests=(Nested(po.FAMILY, lambda mu: (mu, -math.inf)),),
    examples=((25.0, 0.3), (0.6, 1.5), (400.0, 1e-6)),
)
