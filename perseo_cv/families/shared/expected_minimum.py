"""E min(X, X') for two independent counts: the CRPS at y = 0, and the term of any CRPS that does not depend on y.

It equals mu - G, where G = E |X - X'| / 2 is half of Gini's mean difference. Either can be a tiny fraction of mu, so
both are integrated and the smaller is used. By Parseval's theorem, with phi the characteristic function at the angle
2 atan x, they are the integrals over x > 0 of |1 - phi|^2 and of 1 - |phi|^2, each divided by 2 pi x^2. The trapezoidal
rule is applied in log x.
"""

import math

import numpy as np

from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.compile import jit_cached, jit_inline, jit_reduction
from perseo_cv.numerics.elementary import expm1, log1p, polynomial

# The step in log x. A Gaussian phi, the worst case, has an error of exp(-pi^2 / (2 _STEP)) = 4e-7.
_STEP = 1 / 3
# x, in units of the value at which phi starts to decay. Beyond either end, the terms form a geometric series.
_NODES = np.exp(_STEP * np.arange(-15, 385))
_GEOMETRIC_TAIL_SUM = 1 / math.expm1(_STEP)
_SINE_SERIES = tuple((-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(8))


@jit_inline
def _evaluate_nbi_integrands(x: float, mu: float, sigma: float) -> tuple[float, float]:
    """Return NBI's integrands of E min(X, X') and of G, in real arithmetic.

    They come from Euler's integral for G = variance 2F1(1 / sigma + 1, 1/2; 2; -4 sigma variance). Without the factor
    |phi|^2 that integral equals mu, so the factor 1 - |phi|^2 gives E min(X, X').
    """
    variance, cos_squared = mu * (1.0 + sigma * mu), 1.0 / (1.0 + x * x)
    base_minus_one = 4.0 * sigma * variance * x * x * cos_squared
    phi_complement = -expm1(-log1p(base_minus_one) * (1.0 / sigma))
    weight = (4.0 / math.pi) * variance * x * cos_squared * cos_squared / (1.0 + base_minus_one)
    return weight * phi_complement, weight * (1.0 - phi_complement)


@jit_inline
def _evaluate_pig_integrands(x: float, mu: float, sigma: float) -> tuple[float, float]:
    """Return PIG's integrands of E min(X, X') and of G.

    log phi = -2 mu (1 - z) / (1 + sqrt(1 + 2 sigma mu (1 - z))), where 1 - z = 2 x (x - i) / (1 + x^2).
    """
    joint_inverse = 1.0 / (x * (1.0 + x * x))
    imaginary_term = 4.0 * mu * x * x * joint_inverse
    real, imaginary = 1.0 + sigma * imaginary_term * x, sigma * imaginary_term
    root_real = math.sqrt(0.5 * (real + math.sqrt(real * real + imaginary * imaginary)))
    angle = 0.5 * imaginary_term / root_real
    modulus_minus_one = expm1(-(imaginary_term * x + sigma * angle * angle) / (1.0 + root_real))
    turns = angle * (0.5 / math.pi)
    turns -= np.rint(turns)
    sine = turns * polynomial(turns * turns, _SINE_SERIES)
    weight = joint_inverse * (1.0 + x * x) * (0.5 / math.pi)
    minimum_term = weight * (modulus_minus_one * modulus_minus_one + 4.0 * (1.0 + modulus_minus_one) * sine * sine)
    return minimum_term, -weight * modulus_minus_one * (2.0 + modulus_minus_one)


@jit_inline
def _compute_decay_scale(mu: float, sigma: float) -> float:
    """Return the approximate x at which phi starts to decay."""
    return 1.0 / math.sqrt(1.0 + 4.0 * mu * (1.0 + sigma * mu * (1.0 + 4.0 * sigma)))


@jit_reduction
def _integrate_trapezoidal(terms: Floats, n: int) -> float:
    """Return the trapezoidal sum of the first `n` of `terms`, with a geometric series beyond each end."""
    total = _GEOMETRIC_TAIL_SUM * (terms[0] + terms[n - 1])
    for i in range(n):
        total += terms[i]
    return _STEP * total


@jit_cached
def compute_nbi_minimum(mu: Floats, sigma: Floats) -> Floats:
    """Return E min(X, X') for NBI, or for the Poisson at sigma = 0. `mu` and `sigma` are flat arrays."""
    result, minimum_terms, difference_terms = np.empty(len(mu)), np.empty(64), np.empty(64)
    for entry in range(len(mu)):
        mean, dispersion = mu[entry], max(sigma[entry], 1e-40)
        x_scale = _compute_decay_scale(mean, dispersion)
        for i in range(64):
            minimum_terms[i], difference_terms[i] = _evaluate_nbi_integrands(x_scale * _NODES[i], mean, dispersion)
        minimum = _integrate_trapezoidal(minimum_terms, 64)
        half_difference = _integrate_trapezoidal(difference_terms, 64)
        result[entry] = minimum if minimum < half_difference else mean - half_difference
    return result


@jit_cached
def compute_pig_minimum(mu: Floats, sigma: Floats) -> Floats:
    """Return E min(X, X') for PIG. `mu` and `sigma` are flat arrays."""
    result, minimum_terms, difference_terms = np.empty(len(mu)), np.empty(len(_NODES)), np.empty(len(_NODES))
    for entry in range(len(mu)):
        mean, dispersion = mu[entry], sigma[entry]
        x_scale = _compute_decay_scale(mean, dispersion)
        # phi decays over a range of x as wide as sigma^2. `n_nodes` is a multiple of any SIMD vector length.
        n_nodes = min(40 + 8 * int((2.0 * log1p(dispersion) / _STEP + 7.0) / 8.0), len(_NODES))
        for i in range(n_nodes):
            minimum_terms[i], difference_terms[i] = _evaluate_pig_integrands(x_scale * _NODES[i], mean, dispersion)
        # Where G is the smaller, phi oscillates too fast for the rule, but that never makes `minimum` small.
        minimum = _integrate_trapezoidal(minimum_terms, n_nodes)
        half_difference = _integrate_trapezoidal(difference_terms, n_nodes)
        result[entry] = minimum if minimum < 0.2 * half_difference else mean - half_difference
    return result
