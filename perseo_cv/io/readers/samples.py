"""Reading of sample tables. Ids remain strings, and the type of each covariate is inferred from its cells."""

import os
import warnings
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from perseo_cv.data.ids import as_ids, find_duplicates
from perseo_cv.data.names import is_id_name
from perseo_cv.data.numerals import (
    MISSING_NUMBER_SPELLINGS,
    MISSING_SPELLINGS,
    NUMERIC_CODE_PATTERN,
    clear_missing_cells,
    infer_decimal_mark,
    is_missing,
    is_number,
    match_regex,
    parse_numbers,
)
from perseo_cv.data.sample_table import index_by_sample_id, merge_duplicate_rows
from perseo_cv.errors import InputError, InputWarning, format_list, format_option, use_sample_table_flags
from perseo_cv.io.readers.columns import extract_ids, find_column_with_ids, is_decimal_column, is_row_number_column
from perseo_cv.io.readers.files import require_existing_path
from perseo_cv.io.readers.sources import read_table
from perseo_cv.io.readers.table import Table, TableOptions

_INSDC_MISSING_TOKENS = ("not applicable", "missing", "not collected", "not provided", "restricted access")


def read_samples(
    path: str | os.PathLike[str],
    *,
    ids: Collection[str] = (),
    id_column: str | None = None,
    sheet: str | int | None = None,
    encoding: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    header_line: int | None = None,
) -> pd.DataFrame:
    """Read a table with one row per sample, indexed by the sample ids as strings.

    The ids are taken from `id_column`, else from the column that best matches `ids` (the matrix's sample ids), else
    from the first column. The other options are those of `read`.
    """
    options = TableOptions(
        sheet=sheet,
        encoding=encoding,
        separator=separator,
        header_line=header_line,
        decimal=decimal,
        is_sample_table=True,
    )
    table = read_table(require_existing_path(path), options)
    frame, _ = merge_duplicate_rows(_build_sample_frame(table, ids, id_column))
    return frame


class SampleTable:
    """The `samples` argument of `read` (a path, a DataFrame or None), before its id column is chosen.

    The matrix's labels determine which column contains the sample ids, and those ids determine the matrix's layout.
    So each method takes the labels that are currently presumed to be the matrix's sample ids.
    """

    def __init__(self, samples: str | os.PathLike[str] | pd.DataFrame | None, encoding: str | None = None) -> None:
        self.path = require_existing_path(samples) if isinstance(samples, str | os.PathLike) else None
        self.frame = None if self.path else samples
        self.is_provided = samples is not None
        with use_sample_table_flags():
            options = TableOptions(encoding=encoding, is_sample_table=True)
            self.table = read_table(self.path, options) if self.path else None

    def get_sample_ids(self, matrix_ids: Collection[str]) -> set[str]:
        """Return the ids in the column that best matches `matrix_ids`, or an empty set if there is no sample table."""
        if self.table is not None:
            return set(self.table.get_strings(_select_id_column(self.table, matrix_ids)))
        if not isinstance(self.frame, pd.DataFrame | pd.Series):
            return set()
        return set(as_ids(index_by_sample_id(pd.DataFrame(self.frame), pd.Index(list(matrix_ids))).index))

    def select_name_variant(self, variants: Sequence[list[str]]) -> list[str]:
        """Return the list of sample names in `variants` that matches the most sample ids. Ties go to the first."""
        return max(variants, key=lambda names: len(self.get_sample_ids(names).intersection(names)))

    def to_frame(self, matrix_ids: Collection[str]) -> pd.DataFrame | None:
        """Return the DataFrame to join to a matrix whose sample ids are `matrix_ids`."""
        with use_sample_table_flags():
            return self.frame if self.table is None else _build_sample_frame(self.table, matrix_ids)

    def get_covariate_names(self, matrix_ids: Collection[str]) -> set[str]:
        """Return the column names, without that of a file's id column."""
        if self.table is not None:
            return set(self.table.header) - {self.table.header[_select_id_column(self.table, matrix_ids)]}
        return set(as_ids(self.frame.columns)) if isinstance(self.frame, pd.DataFrame) else set()


def parse_covariate(cells: pa.Array, decimal: str = ".") -> np.ndarray:
    """Return `cells` as integers or floats if each is a number or missing, and otherwise as strings."""
    if not _is_numeric_column(cells):
        return _as_labels(cells)
    values, invalid_indices = parse_numbers(cells, decimal, MISSING_NUMBER_SPELLINGS)
    if len(invalid_indices):
        return _as_labels(cells)
    return values.astype(np.int64) if (np.abs(values) < 2**53).all() and (values == values.round()).all() else values


def parse_covariate_columns(
    table: Table, columns: list[int], row_mask: np.ndarray, decimal: str | None, missing_tokens: Sequence[str] = ()
) -> pd.DataFrame:
    """Return `columns` as a DataFrame, with the dtypes that the file stores or else with one inferred per column."""
    if table.frame is not None:
        frame = table.frame.iloc[np.flatnonzero(row_mask), columns].reset_index(drop=True)
    else:
        arrays = [clear_missing_cells(table.get_column(column, row_mask), missing_tokens) for column in columns]
        decimal = (
            decimal
            or table.decimal
            or infer_decimal_mark(filter(_is_numeric_column, arrays), table.separator, table.path.name)
        )
        frame = pd.DataFrame(
            {i: parse_covariate(cells, decimal) for i, cells in enumerate(arrays)}, pd.RangeIndex(row_mask.sum())
        )
    return frame.set_axis([table.header[column] or f"column {column + 1}" for column in columns], axis=1)


def _build_sample_frame(table: Table, matrix_ids: Collection[str], id_column: str | None = None) -> pd.DataFrame:
    """Return the rows of `table`, indexed by sample id, with QIIME's directives applied. An id may be repeated."""
    first_cells = table.get_column(0)
    comment_pattern = "^#" if table.is_qiime_metadata else "^#q2:"
    row_mask = ~match_regex(first_cells, comment_pattern) | pd.Index(first_cells.to_pylist()).isin(matrix_ids)
    if not row_mask.any():
        raise InputError(f"{table.path.name} has a header but no samples. Check that it is the right file.")
    id_index = _select_id_column(table, matrix_ids) if id_column is None else table.get_column_index(id_column)
    columns = [column for column in table.used_columns if column != id_index]
    columns = [column for column in columns if table.header[column] or not is_row_number_column(table, column)]
    frame = parse_covariate_columns(table, columns, row_mask, table.decimal)
    frame = frame.set_axis(extract_ids(table, [id_index], row_mask))
    if duplicate_names := find_duplicates(frame.columns):
        raise InputError(
            f"Columns occur more than once in {table.path.name}: {format_list(duplicate_names)}. Give each a unique "
            "name."
        )
    if table.frame is None:
        is_types_row, is_missing_scheme_row = (
            match_regex(first_cells, f"^#q2:{directive}$") for directive in ("types", "missing")
        )
        for name, column in zip(frame.columns, columns, strict=True):
            cells = table.get_column(column, row_mask)
            if "INSDC:missing" in table.get_strings(column, is_missing_scheme_row):
                cells = clear_missing_cells(cells, _INSDC_MISSING_TOKENS)
                frame[name] = parse_covariate(cells)
            if "categorical" in map(str.lower, table.get_strings(column, is_types_row)):
                frame[name] = _as_labels(cells)
            elif frame[name].dtype.kind == "O":
                _warn_if_mostly_numeric(cells, name)
    if duplicate_ids := find_duplicates(merge_duplicate_rows(frame)[0].index):
        raise InputError(
            f"Sample ids occur more than once in {table.path.name}: {format_list(duplicate_ids)}. Keep one row for "
            f"each, or specify the column of ids with {format_option('id_column')}."
        )
    return frame


def _select_id_column(table: Table, matrix_ids: Collection[str]) -> int:
    """Return the column that best matches `matrix_ids`, else the first, unless it has row numbers or measurements."""
    first_column, *other_columns = table.used_columns
    unique_columns = [column for column in other_columns if len(table.get_column(column).unique()) == len(table)]
    non_unique_id_columns = [
        column for column in other_columns if column not in unique_columns and is_id_name(table.header[column])
    ]
    searched_columns = [first_column, *unique_columns, *non_unique_id_columns]
    if (matching_column := find_column_with_ids(table, searched_columns, matrix_ids)) is not None:
        return matching_column
    named_id_columns = [column for column in unique_columns if is_id_name(table.header[column])]
    if named_id_columns and (is_row_number_column(table, first_column) or _is_measurement_column(table, first_column)):
        return named_id_columns[0]
    return first_column


def _is_measurement_column(table: Table, column: int) -> bool:
    return is_decimal_column(table, column) and not is_id_name(table.header[column] or "id")


def _is_numeric_column(cells: pa.Array) -> bool:
    is_numeric = is_number(cells)
    return bool(
        is_numeric.any()
        and (is_numeric | is_missing(cells, MISSING_NUMBER_SPELLINGS)).all()
        and not match_regex(cells, NUMERIC_CODE_PATTERN).any()
    )


def _as_labels(cells: pa.Array) -> np.ndarray:
    """Return `cells` as an object array of strings, with NaN for missing values."""
    labels = np.array(cells.to_pylist(), dtype=object)
    labels[is_missing(cells, MISSING_SPELLINGS)] = np.nan
    return labels


def _warn_if_mostly_numeric(cells: pa.Array, name: str) -> None:
    """Warn about a text covariate that is mostly numbers: one typo turns age into a factor with a level per sample."""
    cells = cells.filter(~is_missing(cells, MISSING_NUMBER_SPELLINGS))
    is_numeric = is_number(cells)
    if len(cells) and is_numeric.mean() > 0.5 and not match_regex(cells, NUMERIC_CODE_PATTERN).any():
        cause = (
            format_list(map(repr, cells.filter(~is_numeric).unique().to_pylist())) or "both decimal points and commas"
        )
        warnings.warn(
            f"The covariate {name!r} is mostly numbers but was read as text, because it contains {cause}. "
            "Correct that if it is meant to be numeric.",
            InputWarning,
            stacklevel=3,
        )
