"""Pipeline step 5: infer the kind of a matrix from its values, or validate a declared kind against them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from perseo_cv.data.cycle_thresholds import CT_KIND
from perseo_cv.data.dataset import Dataset
from perseo_cv.data.kind_evidence import (
    FeatureMoments,
    are_zeros_missing,
    is_log_transformed,
    is_percentage_or_proportion,
)
from perseo_cv.data.kinds import KINDS
from perseo_cv.data.names import DETECTION_LIMIT
from perseo_cv.data.values import ValueSummary, count_above
from perseo_cv.errors import InputError, build_choice_error, format_count, format_option, inflect

SMALL_COUNT = 10  # Counts whose range includes zero also have non-zero values below this.
LARGE_COUNT = 10_000  # The Poisson coefficient of variation is under 1% above this.
MAX_POISSON_FRACTION = 0.02  # Poisson noise is negligible below this fraction of the variance.


@dataclass(frozen=True)
class InferredKind:
    """A kind, with a note for the summary if the values could be mistaken for another kind."""

    kind: str
    note: str | None = None
    zero_is_missing: bool = False


_CONCENTRATIONS = InferredKind(
    "positive", "Some values are undetected, so the whole numbers were taken as concentrations, not counts."
)


def assign_kind(dataset: Dataset, summary: ValueSummary, kind: str) -> Dataset:
    """Return `dataset` with its kind set: to `kind`, else to `dataset.kind`, or inferred if both are "auto"."""
    declared_kind = dataset.kind if kind == "auto" else kind
    if declared_kind == "auto":
        inferred = _resolve_auto_kind(dataset.values, summary, dataset.annotation.get(DETECTION_LIMIT))
    else:
        _validate_declared_kind(declared_kind, dataset.values, summary)
        inferred = InferredKind(declared_kind)
    return replace(
        dataset,
        kind=inferred.kind,
        notes=dataset.notes if inferred.note is None else (*dataset.notes, inferred.note),
        zero_is_missing=inferred.zero_is_missing or (dataset.zero_is_missing and kind == "auto"),
    )


def infer_kind(values: Any, summary: ValueSummary) -> InferredKind | None:
    """Infer the kind of `values`, or return None if they may be either log-transformed or raw."""
    if summary.minimum < 0:
        return InferredKind("real")
    if summary.is_proportion:  # Before counts: beta values with many exact ones must not be rounded.
        return InferredKind("unit")
    if is_percentage_or_proportion(values, summary):
        note = "The values are percentages. Divided by 100, they could be fitted as proportions."
        return InferredKind("positive", note)
    if (is_logged := is_log_transformed(values, summary)) is None:
        return None
    if is_logged:
        return _classify_logged_values(values, summary)
    if not summary.is_count_like:
        return InferredKind("positive")
    if _is_intensity_matrix(values, summary):
        note = "Even the lowest values are too large to show the noise of counting, so they were taken as intensities."
        return InferredKind("positive", f"{note} If they are counts, pass {format_option('kind', 'count')}.")
    return InferredKind("count")


def _resolve_auto_kind(values: Any, summary: ValueSummary, limits: pd.Series | None) -> InferredKind:
    """Infer the kind or raise InputError. `limits` are the features' detection limits, if any value is undetected."""
    if limits is not None and (limits < 0).any():
        return InferredKind("real")
    if inferred := infer_kind(values, summary):
        return _CONCENTRATIONS if inferred.kind == "count" and limits is not None else inferred
    raise InputError(
        f"The values may be logged or raw. Their maximum is only {summary.maximum:.3g}, as for logs, but neither "
        "their skewness nor the relation of their variance to their mean is decisive. "
        f"Pass {format_option('kind', 'real')} if they are logged, or {format_option('kind', 'positive')} if not."
    )


def _validate_declared_kind(kind: str, values: Any, summary: ValueSummary) -> None:
    if kind not in KINDS:
        raise build_choice_error("kind", kind, ("auto", *KINDS, CT_KIND))
    if reason := _find_contradiction(kind, values, summary):
        inferred = infer_kind(values, summary)
        hint = f" Its values look like kind {inferred.kind!r}." if inferred else ""
        raise InputError(
            f"The matrix cannot be of kind {kind!r}: {reason}.{hint} Check that this is the right matrix, or pass "
            "another kind."
        )


def _find_contradiction(kind: str, values: Any, summary: ValueSummary) -> str | None:
    """Return the reason why `values` cannot be of `kind`, or None if they can."""
    if kind != "real" and summary.minimum < 0:
        return f"it has negative values (down to {summary.minimum:g})"
    if kind == "unit" and summary.maximum > 1:
        return f"it has values above 1 (up to {summary.maximum:g}; divide percentages by 100)"
    if kind == "binomial" and summary.n_non_integers:
        return (
            f"{format_count(summary.n_non_integers, 'value')} "
            f"{inflect(summary.n_non_integers, 'is not a whole number', 'are not whole numbers')} "
            "(with trials, pass successes, not proportions)"
        )
    if kind == "count" and summary.is_proportion:
        return "its values are proportions between 0 and 1"
    if kind == "count" and is_log_transformed(values, summary):
        return "its values are fractional and look logged"
    return None


def _classify_logged_values(values: Any, summary: ValueSummary) -> InferredKind:
    if not are_zeros_missing(values, summary):
        return InferredKind("real")
    n_zeros = summary.n_zeros
    note = (
        f"The values are logged, and their {format_count(n_zeros, 'zero')} {inflect(n_zeros, 'lies', 'lie')} far below "
        f"all others, so {inflect(n_zeros, 'it was', 'these were')} taken as missing. "
        f"To fit {inflect(n_zeros, 'it as a value', 'them as values')}, pass {format_option('kind', 'real')}."
    )
    return InferredKind("real", note, zero_is_missing=True)


def _is_intensity_matrix(values: Any, summary: ValueSummary) -> bool:
    """Distinguish integer intensities from counts, whose least abundant features have a variance near their mean."""
    if 2 * count_above(values, LARGE_COUNT) < summary.n_non_zeros:
        return False
    if count_above(values, 10 * LARGE_COUNT) > 0.95 * summary.n_non_zeros:
        return True
    has_small_counts = count_above(values, SMALL_COUNT) < 0.999 * summary.n_non_zeros
    if has_small_counts or not len(moments := FeatureMoments.from_values(values)):
        return False
    # Mean intensities span orders of magnitude. Counts with such a range include small values, unless they were
    # filtered by abundance, and then they have hardly any zeros or missing values.
    lower_quartile, upper_quartile = np.quantile(moments.mean, [0.25, 0.75])
    has_zeros_or_missing = summary.n_non_zeros < 0.98 * values.shape[0] * values.shape[1]
    if upper_quartile < 2 * lower_quartile or not (
        has_zeros_or_missing or count_above(values, LARGE_COUNT) > 0.95 * summary.n_non_zeros
    ):
        return False
    low_abundance = moments.select_features(moments.mean <= lower_quartile)
    return bool(np.median(low_abundance.mean / low_abundance.sd**2) < MAX_POISSON_FRACTION)
