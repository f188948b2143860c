"""Pipeline step 3: coerce the measurements of a DataFrame to one numeric array."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from perseo_cv.data.annotation import SplitFrame
from perseo_cv.data.column_types import parse_column
from perseo_cv.data.numerals import MISSING_SPELLINGS
from perseo_cv.data.orientation import OrientedFrame
from perseo_cv.data.undetected import UndetectedCells, find_undetected_cells, reject_ambiguous_columns
from perseo_cv.errors import InputError, format_list


def coerce_to_numbers(oriented: OrientedFrame, split: SplitFrame) -> tuple[Any, UndetectedCells]:
    """Return the measurements, with NaN for cells such as <LOD, and those cells. Both are features by samples."""
    frame = split.measurements
    if len(undetected := find_undetected_cells(frame)):
        entries = frame.to_numpy(dtype=object, copy=True)
        entries[undetected.rows, undetected.columns] = np.nan
        frame = pd.DataFrame(entries, frame.index, frame.columns, dtype=object)
    values = extract_values(frame)
    sample_columns = () if oriented.samples_in_rows or oriented.listed_ids is None else oriented.listed_ids
    reject_ambiguous_columns(
        values, undetected, split.column_ids, sample_columns, samples_in_rows=oriented.samples_in_rows
    )
    return (values.T, undetected.transpose()) if oriented.samples_in_rows else (values, undetected)


def extract_values(frame: pd.DataFrame) -> Any:
    """Return the values of `frame` as an array: sparse if its fill value is 0, and a view if it has one NumPy dtype."""
    dtypes = set(frame.dtypes)
    if all(isinstance(dtype, np.dtype) and dtype.kind in "biuf" for dtype in dtypes):
        return frame.to_numpy(dtype=np.result_type(*dtypes))
    if all(isinstance(dtype, pd.SparseDtype) for dtype in dtypes):
        if all(pd.notna(dtype.fill_value) and dtype.fill_value == 0 for dtype in dtypes):
            return sparse.coo_array(frame.sparse.to_coo())
        if all(pd.isna(dtype.fill_value) for dtype in dtypes):
            _reject_ambiguous_fill_value(frame)
    values = np.empty(frame.shape, order="F")
    for column_index, (_, column) in enumerate(frame.items()):
        if column.dtype.kind in "biuf":
            values[:, column_index] = column.to_numpy(dtype=np.float64, na_value=np.nan)
        else:
            values[:, column_index] = _coerce_column(column)
    return values


def _coerce_column(column: pd.Series) -> np.ndarray:
    """Return `column` as float64, or raise InputError if an entry is neither a real number nor missing."""
    parsed, unparsed = parse_column(column)
    if len(unparsed):
        unparsed = unparsed[~unparsed.astype(str).str.strip().str.lower().isin(MISSING_SPELLINGS)]
    if len(unparsed) or parsed.dtype.kind == "c":
        examples = format_list((f"{entry!r} at {label}" for label, entry in unparsed.items()), 3) or "complex values"
        raise InputError(
            f"{column.name!r} in the matrix has entries that are not real numbers: {examples}. "
            "Correct them, or make them empty if they are missing."
        )
    return parsed.to_numpy(dtype=np.float64)


def _reject_ambiguous_fill_value(frame: pd.DataFrame) -> None:
    """Reject a sparse `frame` with fill value NaN and no stored zero: unstored entries may be zeros or missing."""
    columns = [column.array for _, column in frame.items()]
    if any(column.sp_index.ngaps for column in columns) and all(column.sp_values.all() for column in columns):
        raise InputError(
            "The sparse DataFrame has no zeros and its fill value is NaN, so its unstored entries may be zeros or "
            "missing values. Pass matrix.fillna(0) if they are zeros, or matrix.sparse.to_dense() if they are missing."
        )
