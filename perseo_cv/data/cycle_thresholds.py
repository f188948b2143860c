"""The cycle thresholds (Ct) of qPCR, which fall by one for each doubling of abundance."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from perseo_cv.data.dataset import Dataset
from perseo_cv.data.names import DETECTION_LIMIT
from perseo_cv.data.values import ValueSummary, count_above, summarise_values
from perseo_cv.errors import InputError, format_option

CT_KIND = "ct"  # A value of the option `kind`. The dataset's kind is then "real".
MAX_CYCLES = 50  # No protocol runs more.
MIN_TYPICAL_CYCLES = 10  # Only the most abundant targets, such as 18S rRNA, cross the threshold earlier.
MAX_TARGETS = 2_000  # The largest qPCR panels, of all human microRNAs, have fewer.

# Before a short number, the word labels a control, a circadian time or a cell line: CT_1, CT 12, CT-26.
_CT_WORD_PATTERN = re.compile(
    r"(?<![a-z0-9])(c[tqp]|crt|c\([tq]\))(s|values?|mean)?(?![a-z0-9]|[-_. ]\d\d?(?!\d))", re.IGNORECASE
)
# In a file name with one of these words, as in cp_counts.csv or ko_vs_ct.csv, the same letters label a group.
_OTHER_SUBJECT_PATTERN = re.compile(r"counts|intensit|log2|(?<![a-z])(vs|lfq|rma|vst)(?![a-z])", re.IGNORECASE)
_NEGATION_NOTE = "The values are Ct values, and were negated, so that a difference is a log2 fold change of abundance."


def has_negated_cycle_thresholds(dataset: Dataset) -> bool:
    """Return whether `negate_cycle_thresholds` made `dataset`. Its note records that, and is saved with a result."""
    return _NEGATION_NOTE in dataset.notes


def negate_cycle_thresholds(dataset: Dataset, summary: ValueSummary) -> Dataset:
    """Return `dataset` as log2 abundances of kind "real". One that was already negated is returned unchanged."""
    if has_negated_cycle_thresholds(dataset):
        return dataset
    if summary.maximum < 0:
        raise InputError(
            f"The matrix cannot be of kind {CT_KIND!r}: all its values are negative, as if they were already negated. "
            f"Pass {format_option('kind', 'real')} to fit them as they are."
        )
    if summary.maximum > MAX_CYCLES:
        raise InputError(
            f"The matrix cannot be of kind {CT_KIND!r}: it has values above {MAX_CYCLES} cycles (up to "
            f"{summary.maximum:g}). If they mark failed reactions, read the file with {format_option('missing')}."
        )
    if DETECTION_LIMIT in dataset.annotation and np.isfinite(dataset.annotation[DETECTION_LIMIT]).any():
        raise InputError(
            f"The matrix cannot be of kind {CT_KIND!r}: it has cells such as <5, which bound the abundance from below. "
            f"Replace them, or read the file with {format_option('missing')}."
        )
    values, notes = -_as_dense(dataset.values), [*dataset.notes, _NEGATION_NOTE]
    if summary.minimum == 0 and _has_cycle_range(dataset, summary):  # A difference of Ct values can be a true zero.
        values[values == 0] = np.nan
        notes.append(f"A Ct of 0 marks a failed reaction, so {summary.n_zeros:,} of the values were taken as missing.")
    return replace(dataset, values=values, kind="real", notes=tuple(notes), zero_is_missing=False)


def reject_undeclared_cycle_thresholds(dataset: Dataset, summary: ValueSummary) -> None:
    """Raise InputError if the values are in the range of Ct values, and the input calls them so.

    Their distribution is that of any logged values, so only a name can identify them: that of the file, of the quantity
    that a reader's notes report, or of every sample.
    """
    if len(dataset.features) <= MAX_TARGETS and _is_named_ct(dataset) and _has_cycle_range(dataset, summary):
        raise InputError(
            "The values may be Ct values of qPCR: the input mentions Ct, Cq or Cp, and they range from "
            f"{summary.minimum:g} to {summary.maximum:g}. Ct falls as abundance rises, which reverses each fold "
            f"change. Pass {format_option('kind', CT_KIND)} to negate them, or {format_option('kind', 'real')} to fit "
            "them as they are."
        )


def match_cycle_threshold_sign(training: Dataset, cohort: Dataset) -> Dataset:
    """Return `cohort`, negated exactly once if `training` has negated Ct values.

    A plain table does not record whether it was negated, so its signs are compared with those of `training`.
    """
    is_training_negated = has_negated_cycle_thresholds(training)
    if is_training_negated == has_negated_cycle_thresholds(cohort):
        return cohort
    has_opposite_signs = _has_opposite_signs(training, cohort)
    if not is_training_negated:
        if has_opposite_signs:
            raise InputError(
                f"The new values were negated by kind={CT_KIND!r}, but the training values have the opposite sign. "
                "Use the same kind for both."
            )
        return cohort
    if has_opposite_signs is None:
        raise InputError(
            "Training had Ct values, which were negated, and their signs do not show whether the new values were too. "
            f"Read the new values with perseo_cv.read(..., kind={CT_KIND!r})."
        )
    return negate_cycle_thresholds(cohort, summarise_values(cohort.values)) if has_opposite_signs else cohort


def reject_cycle_limits(dataset: Dataset, limits: np.ndarray | None) -> None:
    """Raise InputError if `dataset` has negated Ct values, unless the signs show that `limits` were negated too."""
    if limits is None or not has_negated_cycle_thresholds(dataset):
        return
    finite_limits = limits[np.isfinite(limits)]
    if len(finite_limits) and not max(finite_limits.max(), np.nanmax(dataset.values)) < 0:
        raise InputError(
            "Ct values are negated, so their limit of detection must be too: for 35 cycles, pass "
            f"{format_option('detection', -35)}. For delta Ct values, omit it, and leave undetected cells empty."
        )


def _has_opposite_signs(training: Dataset, cohort: Dataset) -> bool | None:
    """Return whether most values of `cohort` have the opposite sign to their feature in `training`.

    Return None if most features have no constant sign in `training`, as after centring.
    """
    indices = training.features.get_indexer(cohort.features)
    training_values, new_values = _as_dense(training.values[indices[indices >= 0]]), _as_dense(cohort.values)
    signs = (training_values > 0).any(axis=1).astype(int) - (training_values < 0).any(axis=1)
    if 2 * np.count_nonzero(signs) < len(signs):
        return None
    return bool(np.nansum(signs[:, None] * np.sign(new_values[indices >= 0])) < 0)


def _as_dense(values: Any) -> np.ndarray:
    return np.asarray(values.toarray() if sparse.issparse(values) else values, np.float64)


def _is_named_ct(dataset: Dataset) -> bool:
    # A note can list feature ids, and CP is also the gene of ceruloplasmin.
    note_words = (match[0] for note in dataset.notes for match in _CT_WORD_PATTERN.finditer(note))
    return (
        bool(_CT_WORD_PATTERN.search(dataset.source) and not _OTHER_SUBJECT_PATTERN.search(dataset.source))
        or any(word not in dataset.features for word in note_words)
        or all(map(_CT_WORD_PATTERN.search, dataset.sample_ids))
    )


def _has_cycle_range(dataset: Dataset, summary: ValueSummary) -> bool:
    is_mostly_typical = 2 * count_above(dataset.values, MIN_TYPICAL_CYCLES) > summary.n_non_zeros
    return summary.minimum >= 0 and summary.maximum <= MAX_CYCLES and is_mostly_typical
