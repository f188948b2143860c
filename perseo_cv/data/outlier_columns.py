"""Detection of numeric columns, such as n_exons or log2Ratio, that differ too much from the others to be samples."""

from typing import Any

import numpy as np
import pandas as pd

from perseo_cv.data.values import MIN_INTEGER_FRACTION
from perseo_cv.errors import InputError, format_list, format_option

SUBSAMPLE_ENTRIES = 1 << 18  # Columns are compared on evenly spaced features, with about this many entries in total.
MIN_NON_ZERO_VALUES = 8  # A column with fewer is too uninformative to test.
MIN_MEDIAN_CORRELATION = 0.7  # Above this rank correlation, the samples share a profile to compare an outlier with.
LOW_CORRELATION = 0.5  # A rank correlation below this is low, whatever those of the other columns are.
MIN_RELATIVE_CORRELATION = 0.8  # One below this fraction of their median is low too.
MAX_GAPPED_DENSITY = 0.8  # With a lower fraction of non-zero values, a column has many missing values or zeros.
MIN_Z_DEFICIT = 4  # Standard errors of Fisher's z by which an outlier's correlation must be below the median.
MAX_SCALE_RATIO = 1000  # No two libraries or injections of one study differ by this factor.
MIN_RELATIVE_DENSITY = 0.75  # A failed library or a blank has fewer values above its minimum, relative to the median.
MIN_NEGATIVE_FRACTION = 0.1  # A logged sample can have a few negative values where the others have none.
MIN_CENTRED_FRACTION = 0.9  # In a centred matrix, at least this fraction of the features has values of both signs.


def reject_outlier_columns(values: Any, column_names: pd.Index) -> None:
    """Raise InputError if a column of `values` is a gross outlier. Call only if no sample table lists the samples."""
    if not isinstance(values, np.ndarray):  # Sparse matrices do not contain annotation.
        return
    step = 1 + len(values) // max(200, SUBSAMPLE_ENTRIES // len(column_names))
    subsample = values[::step].astype(np.float64)
    subsample[np.isinf(subsample)] = np.nan
    is_testable = np.count_nonzero(np.nan_to_num(subsample), axis=0) >= MIN_NON_ZERO_VALUES
    if is_testable.sum() < 3:
        return
    with np.errstate(divide="ignore", invalid="ignore"):
        masks_by_reason = _flag_outliers(subsample[:, is_testable])
    reason_by_column = {
        name: reason
        for reason, is_outlier in reversed(masks_by_reason.items())
        for name in column_names[is_testable][is_outlier]
    }
    if reason_by_column:
        details = "; ".join(f"{name!r} {reason}" for name, reason in list(reason_by_column.items())[:3])
        raise InputError(
            f"Some columns differ too much from the others to be read as samples: {format_list(reason_by_column, 10)}. "
            f"{details}. If they describe features, drop them, or name them in {format_option('annotation')} when "
            "reading the file. If they are samples, list all samples in a table, and pass it as "
            f"{format_option('samples')}. If the samples are the rows, read the file with "
            f"{format_option('samples_in_rows', True)}."
        )


def _flag_outliers(values: np.ndarray) -> dict[str, np.ndarray]:
    """Return a mask of the outlier columns for each criterion, keyed by the reason that the error message gives."""
    is_non_zero = np.nan_to_num(values) != 0
    n_non_zero = is_non_zero.sum(axis=0)
    integer_fraction = (is_non_zero & (values == np.round(values))).sum(axis=0) / n_non_zero
    is_fractional, is_integer = integer_fraction < MIN_INTEGER_FRACTION, integer_fraction == 1
    negative_fraction, has_no_gaps = (values < 0).sum(axis=0) / n_non_zero, n_non_zero == len(values)
    is_signed = _is_typical(negative_fraction > 0)
    log_magnitudes = np.log(np.abs(np.where(is_non_zero, values, np.nan)))
    lower_quartile, log_scale, upper_quartile = np.nanpercentile(log_magnitudes, [25, 50, 75], axis=0)
    scale_tolerance = max(np.log(MAX_SCALE_RATIO), np.median(upper_quartile - lower_quartile))
    has_other_scale = np.abs(log_scale - np.median(log_scale)) > scale_tolerance
    # A failed library has a low correlation and another scale. It is a low-quality sample, but valid.
    n_above_minimum = (values > np.nanmin(values, axis=0)).sum(axis=0)
    is_dense = n_above_minimum >= MIN_RELATIVE_DENSITY * np.median(n_above_minimum)
    # If features are centred, the samples of two groups rank them in opposite orders.
    has_both_signs = (values < 0).any(axis=1) == (values > 0).any(axis=1)
    is_centred = is_signed and has_both_signs.mean() > MIN_CENTRED_FRACTION

    correlation = _compute_rank_correlations(values).clip(-0.999, 0.999)
    median_correlation = np.median(correlation)
    z_deficit = (np.arctanh(median_correlation) - np.arctanh(correlation)) * np.sqrt(n_non_zero - 3)
    has_common_profile = median_correlation > MIN_MEDIAN_CORRELATION and not is_centred
    # A valid sample can differ in number format alone, such as the reference to which the others were scaled.
    has_low_correlation = correlation < max(LOW_CORRELATION, MIN_RELATIVE_CORRELATION * median_correlation)
    lacks_profile = has_common_profile & has_low_correlation & is_dense & (z_deficit > MIN_Z_DEFICIT)
    return {
        "has negative values, and the others have none": (
            has_low_correlation & (negative_fraction > MIN_NEGATIVE_FRACTION) & (not is_signed)
        ),
        "has fractions among columns of whole numbers": is_fractional & _is_typical(is_integer),
        "has whole numbers among columns of fractions": has_low_correlation & is_integer & _is_typical(is_fractional),
        "is on another scale": has_low_correlation & is_dense & has_other_scale,
        "does not rank the features as the others do": lacks_profile & (correlation < median_correlation / 2),
        "has no missing values or zeros where the others have many": (
            lacks_profile & has_no_gaps & _is_typical(n_non_zero < MAX_GAPPED_DENSITY * len(values))
        ),
    }


def _is_typical(column_mask: np.ndarray) -> bool:
    """Return whether `column_mask` is true for at least half of the columns."""
    return 2 * int(np.count_nonzero(column_mask)) >= len(column_mask)


def _compute_rank_correlations(values: np.ndarray) -> np.ndarray:
    """Return each column's Spearman correlation with the mean rank in the other columns, over its observed entries."""
    ranks = pd.DataFrame(values).rank(pct=True).to_numpy()
    observed = ~np.isnan(ranks)
    other_ranks = (np.nansum(ranks, axis=1, keepdims=True) - ranks) / (observed.sum(axis=1, keepdims=True) - observed)
    observed &= np.isfinite(other_ranks)
    x, y = (
        np.where(observed, uncentred - uncentred.sum(axis=0, where=observed) / observed.sum(axis=0), 0)
        for uncentred in (ranks, other_ranks)
    )
    return np.nan_to_num((x * y).sum(axis=0) / np.sqrt((x * x).sum(axis=0) * (y * y).sum(axis=0)))
