"""Special functions for kernels, in forms without branches or catastrophic cancellation.

In order: ratios and differences of elementary functions, log-gamma and its derivatives, Mills' ratio, and the Bessel
function K of half-integer order.
"""

import math

from perseo_cv.numerics.compile import jit_inline
from perseo_cv.numerics.elementary import clip, exp, expm1, log, log1p, polynomial

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)

# Below this |t| the Taylor series are accurate to the last digit or two, and above it the direct formulas are.
_SERIES_LIMIT = 0.5
# Taylor coefficients of `compute_exprel` and `compute_exprel2`. Row d is for the derivative of order d.
_EXPREL_SERIES = tuple(tuple(math.perm(k + d, d) / math.factorial(k + d + 1) for k in range(14)) for d in range(3))
_EXPREL2_SERIES = tuple(tuple(math.perm(k + d, d) / math.factorial(k + d + 2) for k in range(14)) for d in range(3))

# For x >= GAMMA_SHIFT, six terms of Stirling's series (DLMF 5.11.1) have an error near 1e-14.
GAMMA_SHIFT = 8.0
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)
_STIRLING_SLOPE = tuple(-(2 * k + 1) * c for k, c in enumerate(_STIRLING))
_STIRLING_CURVATURE = tuple((2 * k + 1) * (2 * k + 2) * c for k, c in enumerate(_STIRLING))

# (x + 5) times Mills' ratio, as a polynomial in (x - 5) / (x + 5): the interpolant at 24 Chebyshev points.
_MILLS_CENTRE = 5.0
_MILLS_COEFFICIENTS = (
    1.9280810471531575, -1.66786659518896, 1.2415470615738775, -0.7859110755465564,
    0.4136447157321585, -0.17325473408686237, 0.05212550242204108, -0.007503282824110726,
    -0.001999962068763271, 0.0013658591836822514, -0.00014883252059344195, -0.00012473575030704642,
    4.1812674011026156e-05, 9.975019887056722e-06, -6.940506858753588e-06, -8.364769829555506e-07,
    1.0865133209531299e-06, 9.714014063729512e-08, -1.6895078588786814e-07, -1.7716963082651302e-08,
    2.3233082810126316e-08, 3.314020668482012e-09, -1.9658975117262993e-09, -3.5573872689803867e-10,
)  # fmt: skip

# Above this count y, five terms of Debye's uniform expansion have an error near 1e-9.
MAX_BESSEL_POLYNOMIAL_COUNT = 16

# The logarithm of Debye's series (DLMF 10.41.4). Row k holds the coefficients of w^(k + 1) q^j.
_DEBYE = (
    (-1 / 8, 5 / 24),
    (1 / 16, -3 / 8, 5 / 16),
    (-25 / 384, 531 / 640, -221 / 128, 1105 / 1152),
    (13 / 128, -71 / 32, 531 / 64, -339 / 32, 565 / 128),
    (-1073 / 5120, 50049 / 7168, -186821 / 4608, 44899 / 512, -82825 / 1024, 82825 / 3072),
)
_DEBYE_VALUE, _DEBYE_SLOPE, _DEBYE_CURVATURE = (
    tuple(tuple(c * (k + 1 + 2 * j) ** order for j, c in enumerate(row)) for k, row in enumerate(_DEBYE))
    for order in range(3)
)


@jit_inline
def compute_exprel(t: float) -> tuple[float, float, float]:
    """Return the relative exponential (exp(t) - 1) / t and its first two derivatives."""
    exp_t, inv_t = exp(t), 1.0 / t
    value = (exp_t - 1.0) * inv_t
    slope = (exp_t - value) * inv_t
    series = polynomial(t, _EXPREL_SERIES[0]), polynomial(t, _EXPREL_SERIES[1]), polynomial(t, _EXPREL_SERIES[2])
    return series if abs(t) < _SERIES_LIMIT else (value, slope, (exp_t - 2.0 * slope) * inv_t)


@jit_inline
def compute_exprel2(t: float) -> tuple[float, float, float]:
    """Return (exp(t) - 1 - t) / t^2 and its first two derivatives."""
    exprel, inv_t = compute_exprel(t), 1.0 / t
    value = (exprel[0] - 1.0) * inv_t
    slope = (exprel[1] - value) * inv_t
    series = polynomial(t, _EXPREL2_SERIES[0]), polynomial(t, _EXPREL2_SERIES[1]), polynomial(t, _EXPREL2_SERIES[2])
    return series if abs(t) < _SERIES_LIMIT else (value, slope, (exprel[2] - 2.0 * slope) * inv_t)


@jit_inline
def compute_sinh_cosh(x: float) -> tuple[float, float]:
    expm1_x = expm1(abs(x))
    inverse = 1.0 / (1.0 + expm1_x)
    sinh = 0.5 * (expm1_x + (expm1_x * inverse if expm1_x < 1.0 else 1.0 - inverse))
    return math.copysign(sinh, x), sinh + inverse


@jit_inline
def compute_unit_hypot(x: float) -> float:
    """Return sqrt(1 + x^2), even where x^2 overflows."""
    return math.sqrt(1.0 + x * x) if abs(x) < 1e150 else abs(x)


@jit_inline
def asinh(x: float) -> float:
    return math.copysign(log1p(abs(x) + x * (x / (1.0 + compute_unit_hypot(x)))), x)


@jit_inline
def transform_asinh_interval(upper: float, width: float) -> tuple[float, float, float]:
    """Return the lower end, upper end and width of the interval (upper - width, upper] after an asinh transform."""
    lower = upper - width
    upper_term, lower_term = upper * compute_unit_hypot(lower), lower * compute_unit_hypot(upper)
    asinh_width = asinh(
        width * (upper + lower) / (upper_term + lower_term) if upper * lower > 0.0 else upper_term - lower_term
    )
    asinh_width = asinh_width if width < math.inf else width
    asinh_upper = asinh(upper)
    return asinh_upper - asinh_width, asinh_upper, asinh_width


@jit_inline
def _evaluate_stirling_series(inverse: float) -> tuple[float, float, float]:
    """Return Stirling's series and its first two derivatives in x, where `inverse` is 1 / x."""
    square = inverse * inverse
    return (
        inverse * polynomial(square, _STIRLING),
        square * polynomial(square, _STIRLING_SLOPE),
        inverse * square * polynomial(square, _STIRLING_CURVATURE),
    )


@jit_inline
def compute_shifted_gamma(x: float) -> tuple[float, float, float, float]:
    """Return the terms (product, remainder, slope, curvature) of log-gamma, without computing a logarithm.

    For 0 < x < 1e33, and with X = x + GAMMA_SHIFT:

        log Gamma(x) = (X - 1/2) log X - X + HALF_LOG_2PI - log(product) + remainder
        digamma(x)   = log X + slope
        trigamma(x)  = 1 / X + curvature
    """
    pair = x * (x + 7.0)  # x (x + 1) ... (x + 7) is a quartic in `pair`.
    pair_slope = 2.0 * x + 7.0
    product = pair * polynomial(pair, (720.0, 252.0, 28.0, 1.0))
    product_slope = polynomial(pair, (720.0, 504.0, 84.0, 4.0))
    product_curvature = polynomial(pair, (504.0, 168.0, 12.0))
    joint_inverse = 1.0 / (product * (x + GAMMA_SHIFT))
    inverse, inv_product = joint_inverse * product, joint_inverse * (x + GAMMA_SHIFT)
    harmonic_sum = product_slope * pair_slope * inv_product
    inverse_square_sum = (
        harmonic_sum * harmonic_sum - (product_curvature * pair_slope * pair_slope + 2.0 * product_slope) * inv_product
    )
    remainder, slope, curvature = _evaluate_stirling_series(inverse)
    return (
        product,
        remainder,
        slope - 0.5 * inverse - harmonic_sum,
        curvature + 0.5 * inverse * inverse + inverse_square_sum,
    )


@jit_inline
def compute_stirling_remainder(x: float) -> tuple[float, float, float]:
    """Return log Gamma(x) - [(x - 1/2) log x - x + HALF_LOG_2PI] and its first two derivatives, for any x > 0.

    The large terms of a density usually cancel analytically, which leaves only this remainder of its gamma functions.
    """
    inverse = 1.0 / x
    asymptotic = _evaluate_stirling_series(inverse)
    clipped_x = clip(x, 0.0, GAMMA_SHIFT)
    shifted = clipped_x + GAMMA_SHIFT
    product, remainder, slope, curvature = compute_shifted_gamma(clipped_x)
    log_ratio = log(shifted * inverse)
    fourth_power = (shifted * shifted) * (shifted * shifted)
    value = (clipped_x - 0.5) * log_ratio + log(fourth_power * fourth_power / product) - GAMMA_SHIFT + remainder
    if x >= GAMMA_SHIFT:
        return asymptotic
    return value, log_ratio + slope + 0.5 * inverse, 1.0 / shifted + curvature - inverse - 0.5 * inverse * inverse


@jit_inline
def compute_mills_ratio(x: float) -> float:
    """Return the standard normal survival function over its density, for x >= 0. Finite even where both underflow."""
    inverse = 1.0 / (x + _MILLS_CENTRE)
    return inverse * polynomial(1.0 - 2.0 * _MILLS_CENTRE * inverse, _MILLS_COEFFICIENTS)


@jit_inline
def evaluate_bessel_polynomial(y: float, t: float) -> tuple[float, float, float]:
    """Return B(y, t) and the first two derivatives of log B in log t, for integer y <= MAX_BESSEL_POLYNOMIAL_COUNT.

    B is defined by K(y - 1/2, 1 / t) = sqrt(pi t / 2) exp(-1 / t) B(y, t), and is a polynomial in t of degree y - 1
    (DLMF 10.49.12). Terms above that degree evaluate to 0, so the cost does not depend on `y`.
    """
    product = y * (y - 1.0)
    term, total, first_moment, second_moment = 1.0, 1.0, 0.0, 0.0
    for k in range(1, MAX_BESSEL_POLYNOMIAL_COUNT):
        term *= (product - k * (k - 1.0)) * (t * (0.5 / k))
        total += term
        first_moment += k * term
        second_moment += k * k * term
    inv_total = 1.0 / total
    slope = first_moment * inv_total
    return total, slope, second_moment * inv_total - slope * slope


@jit_inline
def _evaluate_bivariate_series(w: float, q: float, coefficients: tuple[tuple[float, ...], ...]) -> float:
    """Return the sum of `coefficients[k][j]` w^(k + 1) q^j."""
    low_order_terms = (polynomial(q, coefficients[0]), polynomial(q, coefficients[1]), polynomial(q, coefficients[2]))
    return w * polynomial(w, (*low_order_terms, polynomial(q, coefficients[3]), polynomial(q, coefficients[4])))


@jit_inline
def evaluate_debye_series(w: float, q: float) -> tuple[float, float, float]:
    """Return the correction to the leading terms of log B(y, t), and its first two derivatives in log t.

    B is defined in `evaluate_bessel_polynomial`. For the Bessel order v, w = 1 / sqrt(v^2 + 1 / t^2) and q = (v w)^2.
    The series is accurate wherever `w` is small.
    """
    slope = (1.0 - q) * _evaluate_bivariate_series(w, q, _DEBYE_SLOPE)
    return (
        _evaluate_bivariate_series(w, q, _DEBYE_VALUE),
        slope,
        (1.0 - q) * (1.0 - q) * _evaluate_bivariate_series(w, q, _DEBYE_CURVATURE) - 2.0 * q * slope,
    )
