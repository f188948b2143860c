"""Heuristics that classify non-negative values: log-transformed or raw, zero as missing, percentages or proportions.

Most use the moments of each feature's non-zero values. Percentages and proportions must be recognised because size
factors must not rescale them.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse, special

from perseo_cv.data.values import ValueSummary, compute_sample_totals, count_above, iter_zero_filled_blocks
from perseo_cv.numerics.arrays import Bools, Floats

ALPHA = 0.001  # The significance level of every test in this module.
MIN_RAW_EXPONENT = 0.5  # The SD of raw values grows at least as mean**0.5, as for Poisson counts.
MAX_LOG_VALUE = 45  # 2**45 exceeds any intensity.
MAX_LOG10_VALUE = 12  # Larger logarithms are not to base 10.
MAX_CPM_TOTAL = 1.01e6  # One million, plus a tolerance for rounding.
MAX_LOG_CV = 0.15  # The coefficient of variation across samples is below this for logs, and above it for raw values.
MAX_LOG_RANGE_RATIO = 5  # Maximum / median is below this for most log-transformed data.
MIN_ZERO_GAP_SD = 5  # Zeros this many SDs, and 1/8 of the range, below all other values are on another scale.
_LOG_BASES = np.log([2, np.e, 10])
_ROUNDING_TOLERANCE = 0.02  # Files store few decimals.


@dataclass(frozen=True, eq=False)
class FeatureMoments:
    """The number, mean, standard deviation and skewness of the non-zero values, for each feature where they vary."""

    n_values: Floats
    mean: Floats
    sd: Floats
    skewness: Floats

    @classmethod
    def from_values(cls, values: Any) -> Self:
        power_sums = np.empty((4, values.shape[0]))
        for feature_slice, block in iter_zero_filled_blocks(values):
            squares = block * block
            powers = (block > 0, block, squares, squares * block)
            power_sums[:, feature_slice] = [power.sum(axis=1) for power in powers]
        n = power_sums[0]
        with np.errstate(all="ignore"):
            mean, second_moment, third_moment = power_sums[1:] / n
            variance = second_moment - mean**2
            skewness = (third_moment - 3 * mean * variance - mean**3) / variance**1.5 * np.sqrt(n * (n - 1)) / (n - 2)
            has_variance = variance > 1e-10 * second_moment
            statistics = (n, mean, np.sqrt(variance * n / (n - 1)), np.where(n > 2, skewness, 0.0))
        return cls(*(statistic[has_variance] for statistic in statistics))

    def __len__(self) -> int:
        return len(self.n_values)

    def select_features(self, mask: Bools) -> Self:
        return type(self)(self.n_values[mask], self.mean[mask], self.sd[mask], self.skewness[mask])

    def select_high_abundance(self) -> Self:
        """Select the features with at least half the tenth highest mean, which is robust to outliers."""
        return self.select_features(self.mean >= np.sort(self.mean)[-min(10, len(self) // 3 + 1)] / 2)

    @property
    def median_cv(self) -> float:
        """The median coefficient of variation."""
        return float(np.median(self.sd / self.mean))

    def estimate_exponent_interval(self) -> tuple[float, float]:
        """Return a confidence interval for b in Taylor's power law, sd = a * mean**b."""
        return _estimate_slope_interval(np.log(self.mean), np.log(self.sd))

    def pool_skewness(self) -> tuple[float, float]:
        """Return the weighted mean skewness, and its standard error under normality."""
        weights = self.n_values - 2
        total_weight = max(weights.sum(), 1)
        return float(weights @ self.skewness / total_weight), float(np.sqrt(6 / total_weight))

    def has_unequal_means(self) -> bool:
        """Return whether an F-test finds that the features' means differ by more than their standard errors explain."""
        f_ratio = self.mean.var(ddof=1) / np.mean(self.sd**2 / self.n_values) if len(self) > 1 else 0.0
        return bool(special.fdtrc(max(len(self) - 1, 1), (self.n_values - 1).sum(), f_ratio) < ALPHA)


def is_log_transformed(values: Any, summary: ValueSummary) -> bool | None:
    """Return whether the non-negative `values` are logarithms, or None if the evidence is ambiguous."""
    if summary.maximum >= MAX_LOG_VALUE or not summary.n_non_integers:
        return False
    if summary.n_zeros and _is_log_of_counts(values):
        return True
    moments = FeatureMoments.from_values(values)
    # Counting the values above a fraction of the maximum compares it with the median, without a sorted copy.
    has_narrow_range = 2 * count_above(values, summary.maximum / MAX_LOG_RANGE_RATIO) > summary.n_non_zeros
    if not len(moments):
        return has_narrow_range and not summary.is_count_like
    # log(x + 1) is nearly x below 1, so only the more abundant features show the transform.
    abundant = moments.select_features(moments.mean > 1)
    lower, upper = abundant.estimate_exponent_interval()
    if min(upper, moments.select_high_abundance().estimate_exponent_interval()[1]) < MIN_RAW_EXPONENT:
        return True
    if summary.is_count_like:
        return False
    if has_narrow_range and moments.median_cv < MAX_LOG_CV:
        return True
    is_sd_sublinear = upper < 1
    if not has_narrow_range and not (is_sd_sublinear and (lower + upper) / 2 < MIN_RAW_EXPONENT):
        return False
    if not len(abundant) or _are_sparse_counts(moments, summary):  # Small counts are skewed on either scale.
        return None
    return _infer_log_from_skewness(abundant, is_sd_sublinear, has_zeros=summary.n_zeros > 0)


def are_zeros_missing(values: Any, summary: ValueSummary) -> bool:
    """Return whether the zeros in the log-transformed `values` encode missing values, and not counts of zero."""
    if not summary.n_zeros or not len(moments := FeatureMoments.from_values(values)):
        return False
    min_gap = max(MIN_ZERO_GAP_SD * float(np.median(moments.sd)), summary.maximum / 8)
    has_gap = count_above(values, min_gap) == summary.n_non_zeros
    return has_gap and not (_can_be_log_cpm(values, summary) or _is_log_of_counts(values))


def is_percentage_or_proportion(values: Any, summary: ValueSummary) -> bool:
    """Return whether the non-negative `values` are percentages or, if none exceeds 1, proportions."""
    if summary.maximum > 100 or (summary.maximum <= 1 and not summary.n_non_integers):
        return False
    upper_bound = 1 if summary.maximum <= 1 else 100
    return _has_sample_total(upper_bound, values) or _is_bounded_by(upper_bound, values, summary)


def is_relative_abundance(values: Any, features: pd.Index) -> bool:
    """Return whether `features` are taxa with a rank prefix, as in s__coli, that sum to at most 100% per sample."""
    return bool(np.mean(features.str.match("[dkpcofgst]__")) > 0.5 and compute_sample_totals(values).max() < 101)


def _estimate_slope_interval(x: Floats, y: Floats) -> tuple[float, float]:
    """Return a confidence interval for the least-squares slope of `y` on `x`, or (-inf, inf) if it is inestimable."""
    df = len(x) - 2
    if df < 1 or np.ptp(x) < 1e-9:
        return -np.inf, np.inf
    x, y = x - x.mean(), y - y.mean()
    slope = x @ y / (x @ x)
    margin = -special.stdtrit(df, ALPHA) * np.sqrt(np.sum((y - slope * x) ** 2) / df / (x @ x))
    return float(slope - margin), float(slope + margin)


def _are_sparse_counts(moments: FeatureMoments, summary: ValueSummary) -> bool:
    """Return whether most values are zero, and zeros become rarer as the mean rises, as for counts on any scale."""
    is_mostly_zero = 2 * summary.n_zeros > summary.n_observed
    return is_mostly_zero and _estimate_slope_interval(np.log(moments.mean), np.log(moments.n_values))[0] > 0


def _infer_log_from_skewness(moments: FeatureMoments, is_sd_sublinear: bool, has_zeros: bool) -> bool | None:
    """Choose between logs, with a skewness of 0, and raw values, whose skewness is at least 2 CV, as for a gamma.

    Return whether the nearer hypothesis is logs, or None unless other evidence agrees. Zeros favour raw values, and
    their absence logs. An SD that grows more slowly than the mean (`is_sd_sublinear`) favours logs.
    """
    skewness, standard_error = moments.pool_skewness()
    cv, margin = moments.median_cv, -special.ndtri(ALPHA) * standard_error
    are_logs_rejected, is_raw_rejected = skewness > margin, skewness + margin < 2 * cv
    if skewness > cv:
        return False if not is_sd_sublinear and (are_logs_rejected or has_zeros) else None
    return True if is_sd_sublinear or (not are_logs_rejected and (is_raw_rejected or not has_zeros)) else None


def _can_be_log_cpm(values: Any, summary: ValueSummary) -> bool:
    """Return whether `values` can be log2(CPM + 1), where a single read in a shallow sample is far above zero.

    Back-transformed intensities sum to much more than a million.
    """
    return summary.maximum > MAX_LOG10_VALUE and bool(_sum_back_transformed(values, np.log(2)).max() < MAX_CPM_TOTAL)


def _sum_back_transformed(values: Any, log_base: float) -> Floats:
    """Return the sample totals after inverting log(x + 1). `log_base` is the natural log of the base."""
    return compute_sample_totals(values, lambda entries: np.expm1(log_base * entries))


def _is_log_of_counts(values: Any) -> bool:
    """Return whether inverting log(x + 1) in base 2, e or 10 gives counts, either raw or scaled per sample."""
    smallest_values = _find_two_smallest_values(values)
    # Near zero log(x + 1) is linear, so its inverse keeps any spacing that the values already have.
    is_spacing_informative = not _has_count_spacing(*smallest_values)
    for log_base in _LOG_BASES:
        counts = np.expm1(log_base * smallest_values)
        is_integer = (np.abs(counts - np.rint(counts)) < _ROUNDING_TOLERANCE) & (counts > 0.5) & (counts < 1000)
        if _is_true_for_majority(is_integer.all(axis=0)) or (is_spacing_informative and _has_count_spacing(*counts)):
            return True
    return any(_is_total_normalised(values, log_base) for log_base in _LOG_BASES)


def _is_total_normalised(values: Any, log_base: float) -> bool:
    """Return whether the back-transformed `values` have a common sample total, which `values` themselves lack."""
    back_transformed_totals = _sum_back_transformed(values, log_base)
    return _are_totals_equal(back_transformed_totals) and not _are_totals_equal(compute_sample_totals(values))


def _are_totals_equal(totals: Floats) -> bool:
    return _is_true_for_majority(np.abs(totals - np.median(totals)) < _ROUNDING_TOLERANCE / 4 * np.median(totals))


def _has_count_spacing(smallest: Floats, second_smallest: Floats) -> bool:
    """Return whether `second_smallest` is twice `smallest` in most samples, as for counts of 2 and 1 at any scale."""
    return _is_true_for_majority(np.abs(second_smallest / smallest - 2) < _ROUNDING_TOLERANCE)


def _is_true_for_majority(sample_mask: np.ndarray) -> bool:
    """Return whether `sample_mask` is true for more than half of the samples, and for more than two.

    One sample can match by coincidence, and the median sample always matches the median.
    """
    return int(np.count_nonzero(sample_mask)) > max(len(sample_mask) / 2, 2)


def _find_two_smallest_values(values: Any) -> Floats:
    """Return a (2, n) array of the two smallest distinct non-zero values in each of the n samples that have two."""
    smallest_values = np.full((3, values.shape[1]), np.inf)
    smallest_values[0] = 0
    for rank in (1, 2):
        for _, block in iter_zero_filled_blocks(values):
            entries = sparse.coo_array(block)
            exceeds_previous = entries.data > smallest_values[rank - 1, entries.col]
            np.minimum.at(smallest_values[rank], entries.col[exceeds_previous], entries.data[exceeds_previous])
    return smallest_values[1:, np.isfinite(smallest_values[2])]


def _has_sample_total(expected_total: float, values: Any) -> bool:
    """Return whether samples sum to about `expected_total`. Rounding can raise a sum, and feature filters lower it."""
    relative_totals = compute_sample_totals(values) / expected_total
    return bool(relative_totals.max() < 1.01 and np.median(relative_totals) > 0.95)


def _is_bounded_by(upper_bound: float, values: Any, summary: ValueSummary) -> bool:
    """Return whether `values` show a ceiling effect: near `upper_bound` they accumulate, or their SD shrinks."""
    if summary.maximum < 0.8 * upper_bound or not len(moments := FeatureMoments.from_values(values)):
        return False
    cutoff = upper_bound + (0 if summary.n_non_integers else 0.5)  # With a continuity correction for integers.
    expected_above = moments.n_values @ special.ndtr((moments.mean - cutoff) / moments.sd)  # If there were no bound.
    min_expected = -np.log(ALPHA)  # The Poisson mean at which a count of zero is significant.
    accumulates_at_bound = expected_above > min_expected and (
        count_above(values, 0.95 * upper_bound) > max(expected_above / 2, min_expected)
    )
    upper_half = moments.select_features((moments.mean > upper_bound / 2) & (moments.mean < upper_bound))
    has_shrinking_sd = _estimate_slope_interval(np.log(upper_bound - upper_half.mean), np.log(upper_half.sd))[0] > 0
    return bool(accumulates_at_bound or has_shrinking_sd) and not _is_uniform(moments, summary)


def _is_uniform(moments: FeatureMoments, summary: ValueSummary) -> bool:
    """Return whether the values fit one uniform distribution. Such synthetic data are bounded whatever their kind."""
    n_total, value_range = moments.n_values.sum(), summary.maximum - summary.minimum
    mean = moments.n_values @ moments.mean / n_total
    sd = np.sqrt(((moments.n_values - 1) @ moments.sd**2 + moments.n_values @ (moments.mean - mean) ** 2) / n_total)
    tolerance = 0.01 + 1 / np.sqrt(n_total)  # Over three standard errors of either moment.
    deviations = ((mean - summary.minimum) / value_range - 1 / 2, sd / value_range - 1 / np.sqrt(12))
    return max(map(abs, deviations)) < tolerance and not moments.has_unequal_means()
