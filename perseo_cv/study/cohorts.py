"""Alignment of a new cohort to the features, scale and designs of the training study."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from perseo_cv.data.chunks import Assay
from perseo_cv.data.cycle_thresholds import match_cycle_threshold_sign
from perseo_cv.data.dataset import Dataset
from perseo_cv.data.kind_inference import infer_kind
from perseo_cv.data.pipeline import as_dataset
from perseo_cv.data.sample_table import select_variables
from perseo_cv.data.values import summarise_values
from perseo_cv.design.expressions import as_labels
from perseo_cv.design.missing_codes import reject_missing_codes
from perseo_cv.design.terms import ModelMatrix
from perseo_cv.errors import InputError, format_count, format_list, inflect
from perseo_cv.numerics.arrays import Floats
from perseo_cv.study.detection_limits import resolve_detection_limits
from perseo_cv.study.notes import describe_new_groups
from perseo_cv.study.samples import align_option, select_usable_samples
from perseo_cv.study.study import Study


@dataclass(frozen=True, eq=False, repr=False)
class Cohort(Assay):
    """New samples, with the features of `study` and its encoding of the designs."""

    designs: dict[str, ModelMatrix]
    has_values: bool
    """Whether the samples have a matrix of values, and not only covariates."""
    absent_feature_indices: np.ndarray
    """The indices of the study's features that are absent from the new matrix."""
    study: Study


def build_cohort(
    study: Study,
    matrix: Any,
    samples: pd.DataFrame | None = None,
    *,
    trials: Any = None,
    offset: Any = None,
    layer: str | None = None,
) -> Cohort:
    """Encode new samples like those of `study`. If `matrix` is None, all values are missing and size factors are 1."""
    offset = None if isinstance(offset, str) and offset == "auto" else offset
    has_values = matrix is not None
    if has_values:
        dataset = as_dataset(matrix, samples, kind=study.kind.name, layer=layer)
        dataset = _check_scale(study.dataset, match_cycle_threshold_sign(study.dataset, dataset))
    else:
        dataset = _create_all_missing_dataset(study.dataset, samples)
    assay = Assay(
        dataset,
        _align_cohort_option(trials, "trials", study, dataset, matrix),
        _align_cohort_option(offset, "offset", study, dataset, matrix),
    )
    absent_indices = np.flatnonzero(~study.dataset.features.isin(dataset.features))
    assay = _reindex_features(assay, study.dataset.features)
    tables = [select_variables(dataset.samples, design.fixed_variables) for design in study.designs.values()]
    assay, _ = select_usable_samples(assay, tables, has_size_factors=has_values and study.has_size_factors)
    dataset = assay.dataset
    for design in study.designs.values():
        if design.parsed_formula is not None:
            reject_missing_codes(design.parsed_formula, dataset.samples, design.table)
    model_matrices = {design: design.build_model_matrix(dataset.samples) for design in set(study.designs.values())}
    designs = {parameter: model_matrices[design] for parameter, design in study.designs.items()}
    limits, limit_notes = _resolve_cohort_limits(study, dataset) if has_values else (study.detection_limits, [])
    dataset = replace(dataset, notes=(*dataset.notes, *limit_notes, *describe_new_groups(designs["mu"])))
    return Cohort(
        dataset, assay.trials, assay.user_offset, designs, has_values, absent_indices, study, detection_limits=limits
    )


def reject_leakage(study: Study, cohort: Cohort) -> None:
    """Reject `cohort` for validation if it shares a sample or a group with the training `study`."""
    sample_ids, sample_table = cohort.dataset.sample_ids, cohort.dataset.samples
    shared_ids = sample_ids[sample_ids.isin(study.dataset.sample_ids)]
    if n_shared := len(shared_ids):
        raise InputError(
            f"{format_count(n_shared, 'sample')} of the new cohort {inflect(n_shared, 'was', 'were')} in training: "
            f"{format_list(shared_ids)}. Scoring training samples would be leakage: drop them, or give them distinct "
            "ids if they are different samples."
        )
    if study.groups is None or study.group_labels is None or not study.has_unmodelled_groups:
        return
    if study.groups not in sample_table.columns:
        raise InputError(
            f"Training grouped its samples by {study.groups}, but the new samples have no column {study.groups!r}, "
            "so leakage cannot be ruled out. Add it to their sample table."
        )
    labels = as_labels(select_variables(sample_table, (study.groups,))[study.groups].dropna())
    if shared_groups := sorted(set(labels.levels) & set(study.group_labels)):
        raise InputError(
            f"The new cohort shares groups of {study.groups!r} with training: {format_list(shared_groups)}. Scoring "
            "their samples would be leakage: drop them."
        )


def _check_scale(training: Dataset, cohort: Dataset) -> Dataset:
    """Return `cohort` with `zero_is_missing` set, and notes on any sign that its scale differs from `training`.

    Raise InputError if `training` has counts and too few values of `cohort` are integers.
    """
    training_summary, cohort_summary = summarise_values(training.values), summarise_values(cohort.values)
    if training.kind == "count" and training_summary.is_count_like and not cohort_summary.is_count_like:
        raise InputError(
            f"Training had counts, but only {cohort_summary.integer_fraction:.0%} of the new cohort's non-zero values "
            "are whole numbers. Pass its raw counts, not normalised ones."
        )
    notes = list(cohort.notes)
    expected, actual = infer_kind(training.values, training_summary), infer_kind(cohort.values, cohort_summary)
    if actual and expected and actual.kind != expected.kind:
        notes.append(
            f"The new values look {actual.kind}, the training values {expected.kind}: check that they share a scale."
        )
    # The training data determine whether a zero encodes a missing value, unless they have no zeros.
    inferred_zero_is_missing = training.kind == "real" and actual is not None and actual.zero_is_missing
    zero_is_missing = training.zero_is_missing if training_summary.n_zeros else inferred_zero_is_missing
    if zero_is_missing and (n_zeros := cohort_summary.n_zeros):
        notes.append(
            f"{format_count(n_zeros, 'zero')} among the new logged values {inflect(n_zeros, 'was', 'were')} taken as "
            "missing."
        )
    if training.kind == "count" and (n_rounded := cohort_summary.n_non_integers):
        predicate = inflect(n_rounded, "was not a whole number, and was", "were not whole numbers, and were")
        notes.append(f"{format_count(n_rounded, 'new value')} {predicate} rounded.")
    return replace(cohort, notes=tuple(notes), zero_is_missing=zero_is_missing)


def _create_all_missing_dataset(training: Dataset, samples: pd.DataFrame | None) -> Dataset:
    """Return a dataset with the features of `training`, the covariates `samples`, and every value missing."""
    if samples is None:
        raise InputError("New samples need a matrix, a sample table, or both.")
    placeholder = as_dataset(np.zeros((1, len(samples))), samples)
    values = np.broadcast_to(np.nan, (len(training.features), len(samples)))
    return replace(training, values=values, sample_ids=placeholder.sample_ids, samples=placeholder.samples, notes=())


def _align_cohort_option(argument: Any, option: str, study: Study, dataset: Dataset, matrix: Any) -> Any:
    """Align the cohort's `option`, "trials" or "offset", which it must have if and only if `study` has it."""
    used_in_training = (study.trials if option == "trials" else study.user_offset) is not None
    if argument is not None and not used_in_training:
        raise InputError(f"Training was given no {option}, so the new samples cannot have any. Omit {option}.")
    if argument is None and used_in_training:
        argument = study.source_columns.get(option)
        if argument not in dataset.samples.columns and argument not in getattr(matrix, "layers", ()):
            raise InputError(f"Training was given {option}, so the new samples need theirs too. Pass {option}.")
    return align_option(argument, option, dataset, matrix)


def _reindex_features(assay: Assay, features: pd.Index) -> Assay:
    """Return `assay` with exactly the training `features`, in order. An absent feature is missing in every sample."""
    cohort = assay.dataset
    feature_indices = cohort.features.get_indexer(features)
    absent_features, extra_features = features[feature_indices < 0], cohort.features[~cohort.features.isin(features)]
    if len(absent_features) == len(features):
        raise InputError(
            f"The new cohort has none of the training features. It has {format_list(cohort.features)}; training had "
            f"{format_list(features)}. Use the same feature ids, with features in rows."
        )
    notes = list(cohort.notes)
    if n_absent := len(absent_features):
        verb = inflect(n_absent, "is", "are")
        notes.append(
            f"{format_count(n_absent, 'training feature')} {verb} not in the new cohort, and {verb} unscored: "
            f"{format_list(absent_features)}."
        )
    if n_extra := len(extra_features):
        notes.append(
            f"{format_count(n_extra, 'feature')} of the new cohort {inflect(n_extra, 'was', 'were')} not in training, "
            f"and {inflect(n_extra, 'is', 'are')} unused: {format_list(extra_features)}."
        )
    dataset = replace(
        cohort,
        values=_reindex_rows(cohort.values, feature_indices),
        features=features,
        annotation=cohort.annotation.reindex(features),
        notes=tuple(notes),
    )
    trials, offset = (
        values if values is None or values.shape[0] == 1 else _reindex_rows(values, feature_indices)
        for values in (assay.trials, assay.user_offset)
    )
    return Assay(dataset, trials, offset)


def _reindex_rows(values: Any, indices: np.ndarray) -> Any:
    """Return the rows of `values` at `indices`, with a row of NaN for each index of -1."""
    if indices.min() >= 0:
        return values if np.array_equal(indices, np.arange(values.shape[0])) else values[indices]
    if sparse.issparse(values):
        return sparse.vstack([values, sparse.csr_array(np.full((1, values.shape[1]), np.nan))], "csr")[indices]
    return np.where(indices[:, None] < 0, np.nan, values[indices])


def _resolve_cohort_limits(study: Study, cohort: Dataset) -> tuple[Floats | None, list[str]]:
    """Return the detection limits for `cohort`, and notes. Limits from cells such as <0.05 override the study's."""
    if (cohort_limits := resolve_detection_limits("auto", cohort)) is None:
        return study.detection_limits, []
    if study.detection_limits is None:
        handling = "count as any missing cell of this run does" if study.learns_detection else "are left out"
        return None, [f"Training had no limits of detection, so the undetected cells of the new samples {handling}."]
    limits = np.where(np.isfinite(cohort_limits), cohort_limits, study.detection_limits)
    features_without_limit = cohort.features[np.isinf(cohort_limits) & np.isnan(limits)]
    if n_features := len(features_without_limit):
        return limits, [
            f"{format_count(n_features, 'feature')} {inflect(n_features, 'has', 'have')} no limit, so "
            f"{inflect(n_features, 'its', 'their')} undetected cells are left out: "
            f"{format_list(features_without_limit)}."
        ]
    return limits, []
