"""Pipeline step 2: split feature annotation and sample covariates from the measurements of a DataFrame."""

from dataclasses import dataclass
from itertools import takewhile

import numpy as np
import pandas as pd

from perseo_cv.data.arrays import validate_matrix_size
from perseo_cv.data.column_types import is_text_column
from perseo_cv.data.ids import as_ids
from perseo_cv.data.names import are_covariate_names, is_annotation_name, is_label_row_name
from perseo_cv.data.orientation import OrientedFrame
from perseo_cv.data.summary_columns import PROBE_ROWS, find_summary_columns
from perseo_cv.errors import format_list


@dataclass(frozen=True, eq=False)
class SplitFrame:
    """The three tables in an `OrientedFrame`."""

    measurements: pd.DataFrame  # In the layout of the oriented frame, and not yet coerced to numbers.
    column_ids: pd.Index  # The column labels of `measurements` as strings.
    covariates: pd.DataFrame  # Indexed by sample.
    annotation: pd.DataFrame  # Indexed by feature.
    notes: list[str]


def split_annotation(oriented: OrientedFrame) -> SplitFrame:
    """Separate the rows and columns that are not measurements, and check the size of the remainder."""
    if oriented.samples_in_rows:
        covariate_names = pd.Index([]) if oriented.sample_table is None else oriented.sample_table.columns
        return _split_samples_in_rows(oriented.frame, as_ids(covariate_names))
    return _split_samples_in_columns(oriented.frame, oriented.listed_ids)


def describe_feature_columns(names: pd.Index) -> str:
    """Return a note with the first and last of `names`, where a covariate misread as a feature is most likely."""
    displayed_names = [*names[:4], "...", *names[-3:]] if len(names) > 8 else names
    return f"Columns read as features: {', '.join(map(str, displayed_names))}."


def _split_samples_in_columns(frame: pd.DataFrame, listed_ids: pd.Index | None) -> SplitFrame:
    """Split off annotation columns, which are never in `listed_ids`, and leading label rows such as Label or Batch."""
    notes = []
    column_ids = as_ids(frame.columns)
    is_annotation = np.ones(len(column_ids), dtype=bool) if listed_ids is None else ~column_ids.isin(listed_ids)
    if is_annotation.any():
        has_annotation_name = np.array([is_annotation_name(name) for name in column_ids], dtype=bool)
        is_annotation &= has_annotation_name | is_text_column(frame) | _is_summary_column(frame, column_ids)
    if is_annotation.any():
        notes.append(f"Columns set aside as annotation: {format_list(column_ids[is_annotation], 10)}.")
        annotation, frame = frame.iloc[:, is_annotation], frame.iloc[:, ~is_annotation]
    else:
        annotation = pd.DataFrame(index=frame.index)
    validate_matrix_size(frame.shape)

    if n_label_rows := len(list(takewhile(is_label_row_name, map(str, frame.index[:-1])))):
        covariates = frame.iloc[:n_label_rows].T
        frame, annotation = frame.iloc[n_label_rows:], annotation.iloc[n_label_rows:]
        notes.append(f"Rows set aside as covariates: {format_list(covariates.columns, 10)}.")
    else:
        covariates = pd.DataFrame(index=frame.columns)
    return SplitFrame(frame, column_ids[~is_annotation], covariates, annotation, notes)


def _is_summary_column(frame: pd.DataFrame, column_ids: pd.Index) -> np.ndarray:
    """Return the mask of the columns of numeric dtype that are the mean or the sum of replicates."""
    is_numeric = np.array([pd.api.types.is_any_real_numeric_dtype(dtype) for dtype in frame.dtypes], dtype=bool)
    values = frame.iloc[:: 1 + len(frame) // PROBE_ROWS].iloc[:, is_numeric].to_numpy(float, na_value=np.nan)
    is_summary = np.zeros_like(is_numeric)
    is_summary[is_numeric] = find_summary_columns(values, list(column_ids[is_numeric]), ())
    return is_summary


def _split_samples_in_rows(frame: pd.DataFrame, sample_table_columns: pd.Index) -> SplitFrame:
    """Split off the covariates: text columns, and numeric columns with the name of a covariate."""
    notes = []
    is_covariate = is_text_column(frame)
    numeric_names = list(as_ids(frame.columns)[~is_covariate])
    is_covariate[~is_covariate] = are_covariate_names(numeric_names, sample_table_columns)
    covariates = frame.iloc[:, is_covariate]
    if is_covariate.any():
        notes.append(f"Columns set aside as covariates: {format_list(covariates.columns, 10)}.")
        frame = frame.iloc[:, ~is_covariate]
    validate_matrix_size(frame.shape[::-1])
    notes.append(describe_feature_columns(frame.columns))
    return SplitFrame(frame, as_ids(frame.columns), covariates, pd.DataFrame(index=frame.columns), notes)
