"""The size factors of format version 1, which the coefficients of those results require.

This module only applies saved references. Nothing is estimated from training samples.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from perseo_cv.data.alignment import copy_dense_rows, iter_row_blocks
from perseo_cv.data.dataset import Dataset
from perseo_cv.data.values import compute_sample_totals
from perseo_cv.learning.size_factors import SizeFactors
from perseo_cv.numerics.arrays import Floats, Ints

MIN_RATIOS = 10  # A sample with fewer non-missing reference features gets its size factor from its total count.
MAX_ZERO_FRACTION = 1 / 3  # So does a sample in which a larger fraction of the reference features is zero.


@dataclass(frozen=True, eq=False)
class TotalCountOffsets:
    """Size factors from each sample's total count, excluding the modelled feature.

    If values are missing, a total is scaled up by the fraction of the training `profile` that its sample lacks.
    """

    depends_on_feature: ClassVar[bool] = True

    totals: Floats
    centre: float
    profile: Floats | None = None  # (n_features,): each feature's proportion of the counts.
    observed_fraction: Floats | None = None  # (n_samples,): the sum of `profile` over the non-missing features.

    @property
    def log_size_factors(self) -> Floats:
        return _compute_log_depths(self.totals, self.observed_fraction) - self.centre

    def compute_offset(self, y: Floats, feature_indices: Ints) -> Floats:
        other_totals = np.fmax(y, 0)  # Zero where `y` is missing. The steps below reuse this array in place.
        np.subtract(self.totals, other_totals, out=other_totals)
        np.maximum(other_totals, 1, out=other_totals)  # One feature may have all the counts of a sample.
        if self.profile is not None and self.observed_fraction is not None:
            proportion = self.profile[feature_indices, None]
            other_fraction = self.observed_fraction - proportion * ~np.isnan(y)
            needs_scaling = (other_fraction > 1e-9) & (self.observed_fraction < 1)
            other_totals *= np.divide(
                1 - proportion, other_fraction, out=np.ones_like(other_totals), where=needs_scaling
            )
        return np.subtract(np.log(other_totals, out=other_totals), self.centre, out=other_totals)


@dataclass(frozen=True, eq=False)
class ReferenceV1:
    """A reference for median-of-ratios size factors over `feature_indices`, or for total counts if that is None."""

    profile: Floats
    total_centre: float
    feature_indices: Ints | None
    log_means: Floats | None
    ratio_centre: float

    @property
    def method(self) -> str:
        return "sample totals without the modelled feature" if self.feature_indices is None else "the median of ratios"

    def estimate_size_factors(self, dataset: Dataset) -> SizeFactors | TotalCountOffsets:
        values = dataset.values
        totals, observed_fraction = compute_sample_totals(values, np.rint), np.ones(values.shape[1])
        for block in iter_row_blocks(*values.shape):
            observed_fraction -= self.profile[block] @ np.isnan(copy_dense_rows(values, block))
        if self.feature_indices is None or self.log_means is None:
            return TotalCountOffsets(totals, self.total_centre, self.profile, observed_fraction)
        with np.errstate(divide="ignore"):
            log_counts = np.log(np.rint(copy_dense_rows(values, self.feature_indices).T))
            medians = _compute_median_log_ratios(log_counts - self.log_means)
        centred_log_depths = _compute_log_depths(totals, observed_fraction) - self.total_centre
        return SizeFactors(np.where(np.isnan(medians), centred_log_depths, medians - self.ratio_centre))


def _compute_log_depths(totals: Floats, observed_fraction: Floats | None) -> Floats:
    divisor = 1 if observed_fraction is None else np.where(observed_fraction > 1e-9, observed_fraction, 1)
    return np.log(np.maximum(totals, 1) / divisor)


def _compute_median_log_ratios(log_ratios: Floats) -> Floats:
    """Return the row medians of `log_ratios` (n_samples, n_features), or NaN for a sample with too few counts.

    A zero count has the log ratio -inf, and is included.
    """
    sorted_ratios = np.sort(log_ratios, axis=1)  # NaN sorts last.
    sample_indices, n_observed = np.arange(len(sorted_ratios)), (~np.isnan(sorted_ratios)).sum(axis=1)
    lower_medians = sorted_ratios[sample_indices, (n_observed - 1) // 2]
    upper_medians = sorted_ratios[sample_indices, n_observed // 2]
    medians = (lower_medians + upper_medians) / 2
    has_few_zeros = np.isfinite(sorted_ratios[sample_indices, (n_observed * MAX_ZERO_FRACTION).astype(np.intp)])
    return np.where(has_few_zeros & (n_observed >= MIN_RATIOS), medians, np.nan)
