"""Pipeline step 4: validate a numeric matrix, its ids and its sample table, and build the `Dataset`."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from perseo_cv.data.annotation import SplitFrame
from perseo_cv.data.arrays import validate_array, validate_matrix_size
from perseo_cv.data.dataset import Dataset
from perseo_cv.data.ids import as_ids, find_duplicates, locate_ids, make_unique
from perseo_cv.data.names import SUMMARY_ROW_PATTERN
from perseo_cv.data.orientation import OrientedFrame
from perseo_cv.data.outlier_columns import reject_outlier_columns
from perseo_cv.data.sample_table import index_by_sample_id, merge_duplicate_rows
from perseo_cv.data.undetected import UndetectedCells, add_detection_limits
from perseo_cv.data.values import ValueSummary, summarise_values
from perseo_cv.errors import InputError, format_count, format_list, format_option, inflect


def validate_frame(oriented: OrientedFrame, split: SplitFrame, values: Any, undetected: UndetectedCells) -> Dataset:
    """Build the Dataset of a DataFrame, without summary rows. If no table lists the samples, reject outlier columns."""
    dataset = assemble_dataset(
        values,
        split.annotation.index,
        split.covariates,
        split.annotation,
        [*oriented.notes, *split.notes],
        transposed=oriented.transposed,
        undetected=undetected,
    )
    dataset = _drop_summary_rows(dataset)
    if oriented.sample_table is None:
        reject_outlier_columns(dataset.values, dataset.sample_ids)
    return dataset


def convert_array(matrix: Any, sample_table: pd.DataFrame | None) -> Dataset:
    """Build the Dataset of a matrix without ids, whose columns are in the order of the rows of `sample_table`."""
    if len(getattr(matrix, "shape", ())) == 2:
        validate_matrix_size(matrix.shape)  # Before the conversion to CSR, which allocates memory for every feature.
        values = validate_array(matrix)
    else:  # Nested lists have a shape only after conversion.
        values = validate_array(matrix)
        validate_matrix_size(values.shape)
    n_features, n_samples = values.shape
    if sample_table is None:
        sample_table = pd.DataFrame(index=pd.RangeIndex(n_samples))
    if len(sample_table) != n_samples:
        advice = "Transpose it" if len(sample_table) == n_features else "Pass a DataFrame to join them by id"
        raise InputError(
            f"The matrix has {format_count(n_samples, 'column')} but the sample table has "
            f"{format_count(len(sample_table), 'sample')}. A matrix without ids must be features by samples, in the "
            f"order of the table. {advice}."
        )
    features = pd.RangeIndex(n_features)
    return label_array(values, features, sample_table, pd.DataFrame(index=features), [])


def assemble_dataset(
    values: Any,
    features: pd.Index,
    samples: pd.DataFrame,
    annotation: pd.DataFrame,
    notes: list[str],
    *,
    transposed: bool = False,
    undetected: UndetectedCells | None = None,
) -> Dataset:
    """Apply `label_array` and `validate_array` to `values`. The file readers pass the result to `as_dataset`."""
    dataset = label_array(values, features, samples, annotation, notes, transposed=transposed, undetected=undetected)
    return replace(dataset, values=validate_array(values))


def label_array(
    values: Any,
    features: pd.Index,
    samples: pd.DataFrame,
    annotation: pd.DataFrame,
    notes: list[str],
    *,
    transposed: bool = False,
    undetected: UndetectedCells | None = None,
) -> Dataset:
    """Return a Dataset of kind "auto" with unique string ids, and the limits of `undetected` in its annotation.

    `values` and `undetected` are both features by samples. `values` is stored without any check.
    """
    features, sample_ids = as_ids(features), as_ids(samples.index)
    if duplicates := find_duplicates(sample_ids):
        raise InputError(f"Sample ids occur more than once: {format_list(duplicates)}. Give each sample a unique id.")
    if duplicates := find_duplicates(features):
        features = make_unique(features)
        note = f"Repeated feature ids were kept, with #2, #3, ... added to the later ones: {format_list(duplicates)}."
        notes = [*notes, note]
    samples = samples.set_axis(sample_ids).set_axis(as_ids(samples.columns), axis=1)
    annotation, limit_notes = add_detection_limits(annotation.set_axis(features), undetected or UndetectedCells())
    return Dataset(values, features, sample_ids, samples, "auto", annotation, (*notes, *limit_notes), transposed)


def join_sample_table(dataset: Dataset, sample_table: pd.DataFrame) -> Dataset:
    """Add the columns of `sample_table`, which must list every sample, to `dataset.samples`.

    They replace existing covariates of the same name.
    """
    # `orient_frame` matched the table against both axes, where row numbers can match feature ids by coincidence.
    sample_table, merge_notes = merge_duplicate_rows(index_by_sample_id(sample_table, dataset.sample_ids))
    listed_ids = as_ids(sample_table.index)
    advice = ""
    if not dataset.transposed:
        advice = (
            f" To exclude columns of a file, such as numeric annotation, name them in {format_option('annotation')}."
        )
    row_indices = locate_ids(dataset.sample_ids, listed_ids, "the sample table", advice=advice)
    joined = sample_table.iloc[row_indices].set_axis(dataset.sample_ids)
    matrix_covariates = dataset.samples.loc[:, ~dataset.samples.columns.isin(joined.columns)]
    if len(matrix_covariates.columns):
        joined = pd.concat([matrix_covariates, joined], axis=1)
    notes = [*dataset.notes, *merge_notes]
    unused_ids = listed_ids[~listed_ids.isin(dataset.sample_ids)]
    if n_unused := len(unused_ids):
        notes.append(
            f"{format_count(n_unused, 'sample')} of the sample table {inflect(n_unused, 'is', 'are')} not in the "
            f"matrix: {format_list(unused_ids)}."
        )
    reordered = len(listed_ids) == len(row_indices) and bool((np.diff(row_indices) < 0).any())
    return replace(dataset, samples=joined, notes=tuple(notes), reordered=reordered)


def validate_values(dataset: Dataset) -> ValueSummary:
    """Return the summary of `dataset.values`, or raise InputError if all are missing or any is infinite."""
    summary = summarise_values(dataset.values)
    if not summary.n_observed:
        raise InputError("Every value of the matrix is missing. Check that it was read correctly.")
    if np.isinf(summary.minimum) or np.isinf(summary.maximum):
        infinity = summary.maximum if np.isinf(summary.maximum) else summary.minimum
        feature_indices, sample_indices = (dataset.values == infinity).nonzero()
        examples = (
            f"{dataset.features[i]} in {dataset.sample_ids[j]}"
            for i, j in zip(feature_indices[:3], sample_indices[:3], strict=True)
        )
        raise InputError(
            f"The matrix has infinite values, such as {format_list(examples)}. If they are logs of zero, pass the "
            "untransformed values; if they are missing, set them to NaN."
        )
    return summary


def describe_dropped_rows(row_ids: list[str]) -> str:
    """Return the note on rows that were dropped because they are not features."""
    n_rows = len(row_ids)
    return (
        f"{format_count(n_rows, 'row')} set aside, which {inflect(n_rows, 'is not a feature', 'are not features')}: "
        f"{format_list((row_id[:40] for row_id in row_ids), 10)}."
    )


def _drop_summary_rows(dataset: Dataset) -> Dataset:
    """Drop rows such as __no_feature: unassigned reads must not enter the size factors, however the table was read."""
    is_feature = ~np.asarray(dataset.features.str.match(SUMMARY_ROW_PATTERN))
    if is_feature.all() or not is_feature.any():
        return dataset
    return replace(
        dataset,
        values=dataset.values[np.flatnonzero(is_feature)],
        features=dataset.features[is_feature],
        annotation=dataset.annotation.loc[is_feature],
        notes=(*dataset.notes, describe_dropped_rows(list(dataset.features[~is_feature]))),
    )
