"""The log-gamma distribution behind GA and GG: x such that exp(skew x) is gamma with mean 1 and shape 1 / skew^2.

It is the standard normal at skew = 0 (Prentice 1974, Biometrika 61:539). SciPy's incomplete gamma function is
inaccurate in the lower tail for a huge shape, and its argument underflows for a tiny one, so both extremes have
separate formulas.
"""

import math

import numpy as np
from numpy.polynomial.polynomial import polyval
from scipy import special

from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.special import HALF_LOG_2PI

# Below this skew, two terms of Temme's uniform expansion give ten digits.
_NEAR_NORMAL_SKEW = 0.01
# Below this log argument, the incomplete gamma function is the first term of its series.
_POWER_LAW_LOG_ARGUMENT = -40.0

# Taylor series in Temme's eta: c0 and c1 of DLMF 8.12.8; the two corrections to eta and the log of lambda, which
# invert the expansion, from Temme 1992, Math Comp 58:755.
_C0 = (-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835, -139 / 777600, 1 / 25515)
_C1 = (-1 / 540, -1 / 288, 1 / 378)
_EPSILON_1 = (-1 / 3, 1 / 36, 1 / 1620, -7 / 6480, 5 / 18144)
_EPSILON_2 = (-7 / 405, -7 / 2592)
_LOG_LAMBDA = (1, -1 / 6, 1 / 36, -1 / 270, 1 / 4320, 1 / 17010, -139 / 5443200)
# Taylor series of 2 (exp(t) - 1 - t) / t^2.
_EXPREL2_SERIES = tuple(2 / math.factorial(k + 2) for k in range(13))


def tails(x: Floats, skew: Floats) -> tuple[Floats, Floats]:
    x, skew = np.broadcast_arrays(x, skew)
    cdf, sf = np.empty(x.shape), np.empty(x.shape)
    is_near_normal = np.abs(skew) < _NEAR_NORMAL_SKEW
    cdf[is_near_normal], sf[is_near_normal] = _compute_near_normal_tails(x[is_near_normal], skew[is_near_normal])
    cdf[~is_near_normal], sf[~is_near_normal] = _compute_skewed_tails(x[~is_near_normal], skew[~is_near_normal])
    return cdf, sf


def quantile(p: Floats, skew: Floats) -> Floats:
    p, skew = np.broadcast_arrays(p, skew)
    x = np.empty(p.shape)
    is_near_normal = np.abs(skew) < _NEAR_NORMAL_SKEW
    x[is_near_normal] = _compute_near_normal_quantile(p[is_near_normal], skew[is_near_normal])
    x[~is_near_normal] = _compute_skewed_quantile(p[~is_near_normal], skew[~is_near_normal])
    return x


def _compute_near_normal_tails(x: Floats, skew: Floats) -> tuple[Floats, Floats]:
    x = np.clip(x, -50.0, 50.0)
    z_score = x * np.sqrt(polyval(skew * x, _EXPREL2_SERIES))
    eta = skew * z_score
    series = skew * (polyval(eta, _C0) + skew * skew * polyval(eta, _C1))
    correction = np.exp(-0.5 * z_score * z_score - HALF_LOG_2PI) * series
    return np.maximum(special.ndtr(z_score) - correction, 0), np.maximum(special.ndtr(-z_score) + correction, 0)


def _compute_near_normal_quantile(p: Floats, skew: Floats) -> Floats:
    z_score = special.ndtri(p)
    z_score = z_score + skew * (polyval(skew * z_score, _EPSILON_1) + skew * skew * polyval(skew * z_score, _EPSILON_2))
    return z_score * polyval(skew * z_score, _LOG_LAMBDA)


def _compute_skewed_tails(x: Floats, skew: Floats) -> tuple[Floats, Floats]:
    shape = 1 / (skew * skew)
    log_argument = np.log(shape) + skew * x
    argument = shape * np.exp(np.minimum(skew * x, 500.0))
    log_first_term = np.minimum(shape * log_argument - special.gammaln(1 + shape), 0)
    is_power_law = log_argument < _POWER_LAW_LOG_ARGUMENT
    lower = np.where(is_power_law, np.exp(log_first_term), special.gammainc(shape, argument))
    upper = np.where(is_power_law, -np.expm1(log_first_term), 1 - lower)
    is_upper_tail = ~is_power_law & (upper < 0.01)
    upper[is_upper_tail] = special.gammaincc(shape[is_upper_tail], argument[is_upper_tail])
    return np.where(skew > 0, lower, upper), np.where(skew > 0, upper, lower)


def _compute_skewed_quantile(p: Floats, skew: Floats) -> Floats:
    shape, is_positive_skew = 1 / (skew * skew), skew > 0
    log_argument = (np.where(is_positive_skew, np.log(p), np.log1p(-p)) + special.gammaln(1 + shape)) / shape
    for inverse, has_sign in (special.gammaincinv, is_positive_skew), (special.gammainccinv, ~is_positive_skew):
        selected = has_sign & (log_argument >= _POWER_LAW_LOG_ARGUMENT)
        log_argument[selected] = np.log(inverse(shape[selected], p[selected]))
    return (log_argument - np.log(shape)) / skew
