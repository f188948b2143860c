"""Branch-free exp, log and related functions without library calls, so that loops over them can be vectorised.

Each is accurate to a few ULPs, and treats NaN, infinity and subnormal numbers as NumPy does. A conditional expression
between two computed values is not a branch: it compiles to a vector blend.
"""

import math
from typing import Any

from numba import types

from perseo_cv.numerics.compile import intrinsic, jit_inline

_LOG2_E = 1 / math.log(2)
# log 2 split in two (Cody-Waite). The high part has 32 significant bits, so its product with an exponent is exact.
_LOG_2_HIGH = 0.6931471803691238
_LOG_2_LOW = 1.9082149292705877e-10
# Adding this rounds to an integer, and leaves that integer in the low bits of the sum.
_ROUNDING_SHIFT = 1.5 * 2.0**52
_ROUNDING_SHIFT_BITS = 0x4338000000000000
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_SMALLEST_NORMAL = 2.0**-1022
_EXPM1_SERIES = tuple(1 / math.factorial(k) for k in range(2, 14))
_ATANH_SERIES = tuple(2 / k for k in range(3, 21, 2))


@intrinsic
def polynomial(typing_context: Any, x: Any, coefficients: Any) -> Any:
    """Evaluate a polynomial at `x` by Estrin's scheme. `coefficients` is a tuple, lowest power first."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        power, packed = arguments
        terms = [builder.extract_value(packed, k) for k in range(len(coefficients))]
        while len(terms) > 1:
            pairs = zip(terms[::2], terms[1::2], strict=False)
            unpaired = terms[len(terms) // 2 * 2 :]
            terms = [builder.fadd(low, builder.fmul(high, power)) for low, high in pairs] + unpaired
            power = builder.fmul(power, power)
        return terms[0]

    return types.float64(types.float64, coefficients), generate


def _generate_bitcast(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))


@intrinsic
def _to_bits(typing_context: Any, x: Any) -> Any:
    return types.int64(types.float64), _generate_bitcast


@intrinsic
def _from_bits(typing_context: Any, bits: Any) -> Any:
    return types.float64(types.int64), _generate_bitcast


@jit_inline
def clip(x: float, low: float, high: float) -> float:
    """Limit `x` to [low, high]. NaN stays NaN."""
    x = low if x < low else x
    return high if x > high else x


@jit_inline
def _reduce_exp_argument(x: float) -> tuple[float, float, float]:
    """Return (e, a, b) such that exp(x) = (1 + e) a b.

    a b is a power of two. It is split into two factors, so that only the final product overflows or underflows.
    """
    x = clip(x, -750.0, 710.0)
    shifted = x * _LOG2_E + _ROUNDING_SHIFT
    float_exponent = shifted - _ROUNDING_SHIFT
    remainder = x - float_exponent * _LOG_2_HIGH - float_exponent * _LOG_2_LOW
    exponent = _to_bits(shifted) - _ROUNDING_SHIFT_BITS
    half_exponent = exponent >> 1
    reduced_expm1 = remainder + remainder * remainder * polynomial(remainder, _EXPM1_SERIES)
    return reduced_expm1, _from_bits((half_exponent + 1023) << 52), _from_bits((exponent - half_exponent + 1023) << 52)


@jit_inline
def exp(x: float) -> float:
    reduced_expm1, scale_a, scale_b = _reduce_exp_argument(x)
    return (scale_a + reduced_expm1 * scale_a) * scale_b


@jit_inline
def expm1(x: float) -> float:
    reduced_expm1, scale_a, scale_b = _reduce_exp_argument(x)
    return reduced_expm1 if scale_a * scale_b == 1.0 else (scale_a + reduced_expm1 * scale_a) * scale_b - 1.0


@jit_inline
def log_near_one(x: float, excess: float) -> float:
    """Return log(x), accurate near both 0 and 1. `excess` is x - 1, computed without cancellation."""
    is_subnormal = x < _SMALLEST_NORMAL
    bits = _to_bits(x * 2.0**54 if is_subnormal else x)
    exponent = (bits - _SQRT_HALF_BITS) >> 52
    fraction = excess if exponent == 0 else _from_bits(bits - (exponent << 52)) - 1.0
    float_exponent = _from_bits(exponent + _ROUNDING_SHIFT_BITS) - (
        _ROUNDING_SHIFT + 54.0 if is_subnormal else _ROUNDING_SHIFT
    )
    s = fraction / (2.0 + fraction)
    value = float_exponent * math.log(2) + (2.0 * s + s * s * s * polynomial(s * s, _ATANH_SERIES))
    value = value if x < math.inf else x
    return value if x > 0.0 else (-math.inf if x == 0.0 else math.nan)


@jit_inline
def log(x: float) -> float:
    return log_near_one(x, x - 1.0)


@jit_inline
def log1p(x: float) -> float:
    return log_near_one(1.0 + x, x)


@jit_inline
def logistic(x: float) -> tuple[float, float, float, float]:
    """Return (p, 1 - p, log p, log(1 - p)) for p = 1 / (1 + exp(-x)), each accurate in both tails."""
    smaller_odds = exp(-abs(x))
    larger = 1.0 / (1.0 + smaller_odds)
    log_larger = -log1p(smaller_odds)
    if x > 0.0:
        return larger, smaller_odds * larger, log_larger, log_larger - x
    return smaller_odds * larger, larger, log_larger + x, log_larger
