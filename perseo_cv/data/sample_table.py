"""The sample table: its index, duplicate rows, column selection and missing values."""

from typing import Any

import numpy as np
import pandas as pd

from perseo_cv.data.column_types import has_numeric_dtype
from perseo_cv.data.ids import as_ids, find_duplicates
from perseo_cv.data.names import is_sample_id_name, normalise_name
from perseo_cv.errors import InputError, format_list

_CONFLICT_PREFIX = "differs between rows: "  # Starts a merged entry whose duplicate rows had different values.


def as_sample_table(samples: Any) -> pd.DataFrame | None:
    """Return the argument `samples`, a DataFrame or a Series, as a DataFrame with string column names, or None."""
    if samples is None:
        return None
    if isinstance(samples, pd.Series):
        samples = samples.to_frame()
    if not isinstance(samples, pd.DataFrame):
        raise InputError(
            f"samples must be a DataFrame indexed by sample id, not {type(samples).__name__}. "
            "For a file, use perseo_cv.read(matrix, samples=path); for a formula, use design=."
        )
    return samples.set_axis(as_ids(samples.columns), axis=1)


def index_by_sample_id(table: pd.DataFrame, sample_ids: pd.Index) -> pd.DataFrame:
    """Index `table`, if its index is row numbers, by the column that matches the most `sample_ids`, if any matches.

    Row numbers match ids such as 1, 2, 3 by coincidence, so a column with as many matches takes precedence. Any numeric
    column can match by coincidence too, so it is considered only if its name is that of an id column.
    """
    if table.index.dtype.kind != "i" or table.index.name is not None:
        return table
    has_id_name = np.array(
        [is_sample_id_name(name) or normalise_name(name) == "id" for name in as_ids(table.columns)], dtype=bool
    )
    id_columns = [pd.Index(table.iloc[:, index]) for index in np.flatnonzero(has_id_name | ~has_numeric_dtype(table))]
    best_labels = max([*id_columns, table.index], key=lambda labels: sample_ids.isin(as_ids(labels)).sum())
    return table.set_axis(best_labels) if sample_ids.isin(as_ids(best_labels)).any() else table


def merge_duplicate_rows(table: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Merge the rows of `table` that share an id, such as one row per sequencing lane. Return the table and notes.

    Where a sample's rows conflict, the merged entry records that, and `select_variables` rejects the column. Rows that
    conflict in every column are not one sample, and `table` is then returned unchanged.
    """
    sample_ids = as_ids(table.index)
    if sample_ids.is_unique:
        return table, []
    by_sample = table.set_axis(range(table.shape[1]), axis=1).groupby(sample_ids.to_numpy(), sort=False)
    has_conflict = by_sample.nunique() > 1
    if table.shape[1] and has_conflict.all(axis=1).any():
        return table, []
    merged = by_sample.first().reindex(sample_ids.unique())
    for column_index in has_conflict.columns[has_conflict.any()]:
        conflicts = by_sample[column_index].apply(lambda entries: _CONFLICT_PREFIX + format_list(entries.unique(), 3))
        merged[column_index] = merged[column_index].astype(object).mask(has_conflict[column_index], conflicts)
    note = f"Repeated rows of the sample table were taken as one sample: {format_list(find_duplicates(sample_ids))}."
    if has_conflict.any(axis=None):
        note += f" They differ in {format_list(table.columns[has_conflict.any().to_numpy()])}, which cannot be used."
    return merged.set_axis(table.columns, axis=1), [note]


def select_variables(samples: pd.DataFrame, variables: tuple[str, ...]) -> pd.DataFrame:
    """Return the columns `variables` of `samples`. Raise InputError if one is absent, duplicated or has conflicts."""
    if absent_names := [name for name in variables if name not in samples.columns]:
        raise InputError(f"The sample table lacks required columns: {format_list(absent_names)}. Add them.")
    table = samples[list(variables)]
    if duplicates := find_duplicates(table.columns):
        raise InputError(
            f"The sample table has more than one column named {format_list(duplicates)}. Keep one, or rename them."
        )
    for name, column in table.select_dtypes(exclude=["number", "bool"]).items():
        if len(conflicts := column[column.astype(str).str.startswith(_CONFLICT_PREFIX, na=False)]):
            examples = (f"{sample} ({entry.removeprefix(_CONFLICT_PREFIX)})" for sample, entry in conflicts.items())
            raise InputError(
                f"Some samples occur more than once in the sample table, and their rows disagree on {name}: "
                f"{format_list(examples, 3)}. Correct that column, or give each sample a unique id."
            )
    return table


def flag_missing_entries(table: pd.DataFrame) -> np.ndarray:
    """Return an (n_samples, n_columns) mask of the entries of `table` that are missing or blank."""
    missing_mask = table.isna().to_numpy(dtype=bool, copy=True)
    for column_index in np.flatnonzero(~has_numeric_dtype(table)):
        is_blank = table.iloc[:, column_index].astype(str).str.strip() == ""
        missing_mask[:, column_index] |= is_blank.to_numpy(dtype=bool)
    return missing_mask


def describe_missing_entries(table: pd.DataFrame, missing_mask: np.ndarray) -> str:
    """List the columns and samples of the entries in `missing_mask`, as in "age for s1, s2; sex for s3"."""
    return "; ".join(
        f"{name} for {format_list(table.index[column_mask])}"
        for name, column_mask in zip(table, missing_mask.T, strict=True)
        if column_mask.any()
    )
