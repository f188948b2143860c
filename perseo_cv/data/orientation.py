"""Pipeline step 1: determine whether a table has its samples in rows or in columns.

The ids decide the orientation, or else the column names and the values. The shape never does, but it can make
the default doubtful.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from perseo_cv.data.column_types import has_numeric_dtype, is_text_column
from perseo_cv.data.ids import as_ids, is_default_index
from perseo_cv.data.names import is_annotation_name, match_feature_ids, match_sample_ids
from perseo_cv.data.sample_table import index_by_sample_id
from perseo_cv.data.undetected import find_undetected_cells

MIN_F_RATIO = 10  # Required of an axis to identify it as the feature axis.
MAX_SAMPLE_LEVEL_RATIO = 10  # The middle half of a study's samples differ in level by less than this factor.
MAX_PROBE_LENGTH = 1000  # A DataFrame is oriented by at most this many of its rows, and of its columns.

_TRANSPOSED_NOTE = "The matrix has samples in rows, as its ids show."


@dataclass(frozen=True, eq=False)
class OrientedFrame:
    """A DataFrame with ids on both axes and a known orientation, which may still contain annotation.

    A frame with samples in rows is transposed only after coercion, as transposing would lose its column dtypes.
    """

    frame: pd.DataFrame
    sample_table: pd.DataFrame | None  # Indexed by sample id, and not yet joined.
    listed_ids: pd.Index | None  # The index of `sample_table` as strings.
    notes: list[str]
    samples_in_rows: bool = False  # The layout of `frame`.
    transposed: bool = False  # The input had samples in rows.


def orient_frame(matrix: pd.DataFrame, sample_table: pd.DataFrame | None) -> OrientedFrame:
    """Find the axis of `matrix` that has the ids of `sample_table`. Without a table, the form of the ids decides."""
    frame = index_by_first_column(matrix)
    notes = [] if frame is matrix else [f"Ids were taken from the matrix's first column, {matrix.columns[0]}."]
    if sample_table is None:
        if _has_features_in_columns(frame):
            return OrientedFrame(frame, None, None, [*notes, _TRANSPOSED_NOTE], samples_in_rows=True, transposed=True)
        return OrientedFrame(frame, None, None, notes)

    row_ids, column_ids = as_ids(frame.index), as_ids(frame.columns)
    has_row_labels, has_column_labels = (not is_default_index(labels) for labels in frame.axes)
    candidate_ids = column_ids
    if has_row_labels:
        candidate_ids = row_ids.append(column_ids) if has_column_labels else row_ids
    sample_table = index_by_sample_id(sample_table, candidate_ids)
    listed_ids = as_ids(sample_table.index)

    if has_samples_in_rows(row_ids, column_ids, listed_ids) and (row_ids.isin(listed_ids).all() or has_row_labels):
        notes.append(_TRANSPOSED_NOTE)
        if _is_transposed_annotated_matrix(frame, row_ids, listed_ids):
            return OrientedFrame(frame.T, sample_table, listed_ids, notes, transposed=True)
        return OrientedFrame(frame, sample_table, listed_ids, notes, samples_in_rows=True, transposed=True)
    if not column_ids.isin(listed_ids).any() and not has_column_labels and len(column_ids) == len(listed_ids):
        frame = frame.set_axis(listed_ids, axis=1)
    return OrientedFrame(frame, sample_table, listed_ids, notes)


def index_by_first_column(frame: pd.DataFrame) -> pd.DataFrame:
    """Index `frame` by its first column if it has a default index and that column is text; else return it as is."""
    if is_default_index(frame.index) and is_text_column(frame.iloc[:, :1]).any():
        return frame.iloc[:, 1:].set_axis(pd.Index(frame.iloc[:, 0]))
    return frame


def has_samples_in_rows(row_ids: pd.Index, column_ids: pd.Index, sample_ids: pd.Index) -> bool:
    """Return whether at least as many `row_ids` as `column_ids` are in `sample_ids`, and a larger fraction of them.

    Numeric ids can match on both axes. The fraction then selects the axis with fewer unmatched ids.
    """
    n_row_matches, n_column_matches = row_ids.isin(sample_ids).sum(), column_ids.isin(sample_ids).sum()
    return bool(n_row_matches >= n_column_matches and n_row_matches * len(column_ids) > n_column_matches * len(row_ids))


def infer_feature_axis_from_ids(row_ids: Sequence[str], column_ids: Sequence[str]) -> int | None:
    """Return the feature axis that the form of most ids of either axis implies, or None if the forms imply neither."""
    row_score, column_score = (
        int(2 * match_feature_ids(ids).sum() > len(ids)) - int(2 * match_sample_ids(ids).sum() > len(ids))
        for ids in (row_ids, column_ids)
    )
    return None if row_score == column_score else int(column_score > row_score)


def has_doubtful_shape(values: np.ndarray, is_wide: bool) -> bool:
    """Return whether the columns of `values` outnumber its rows (`is_wide`), or vary in level unlike samples."""
    lower_quartile, upper_quartile = pd.DataFrame(np.abs(values)).mean().quantile([0.25, 0.75])
    return bool(is_wide or upper_quartile > MAX_SAMPLE_LEVEL_RATIO * lower_quartile)


def infer_feature_axis(values: np.ndarray) -> int | None:
    """Return the axis along which the means clearly vary more, as those of features do, or None if neither does.

    This compares the mean squares of a two-way ANOVA of arcsinh(`values`).
    """
    transformed = (
        pd.DataFrame(np.arcsinh(np.where(np.isinf(values), np.nan, values))).dropna(how="all").dropna(how="all", axis=1)
    )
    if min(transformed.shape) < 2:
        return None
    means = transformed.mean(axis=1), transformed.mean(axis=0)
    residual_variance = np.nanvar(transformed.sub(means[0], axis=0).sub(means[1], axis=1).to_numpy())
    axis = int(means[1].var() > means[0].var())
    return axis if means[axis].var() * transformed.shape[1 - axis] > MIN_F_RATIO * residual_variance else None


def _has_features_in_columns(frame: pd.DataFrame) -> bool:
    """Return whether the form of the ids implies that, and the values do not contradict it."""
    rows, columns = (slice(None, None, 1 + length // MAX_PROBE_LENGTH) for length in frame.shape)
    if infer_feature_axis_from_ids(as_ids(frame.index[rows]), as_ids(frame.columns[columns])) != 1:
        return False
    return infer_feature_axis(frame.iloc[rows, columns].select_dtypes("number").to_numpy(float, na_value=np.nan)) != 0


def _is_transposed_annotated_matrix(frame: pd.DataFrame, row_ids: pd.Index, listed_ids: pd.Index) -> bool:
    """Return whether `frame`, with samples in rows, is the transpose of a matrix with annotation or label rows.

    Such a transpose has no column with a numeric dtype, but neither has a table with undetected cells in every feature.
    """
    if any(map(is_annotation_name, row_ids.difference(listed_ids))):
        return True
    if has_numeric_dtype(frame).any():
        return False
    has_text_row = bool(is_text_column(frame.loc[~row_ids.isin(listed_ids)].T).any())
    return has_text_row or not len(find_undetected_cells(frame))
