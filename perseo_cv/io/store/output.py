"""Export of a results table as TSV, CSV, a workbook or Parquet."""

import contextlib
import io
import math
import os
import tempfile
from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.compute as compute

from perseo_cv.errors import InputError, build_choice_error, format_count, format_list, format_option
from perseo_cv.numerics.atomic_write import write_atomically

TABLE_EXTENSIONS = (".tsv", ".txt", ".csv", ".xlsx", ".parquet")
_FORMULA_PREFIX = r"^([\s\p{Z}]*[=+\-@]|[\t\r])"  # A spreadsheet evaluates text that starts with this (CSV injection).
_MAX_SHEET_SHAPE = (1_048_575, 16_384)  # Excel's limits, less one row for the header.


def write_table(table: pd.DataFrame, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write `table`, with its ids, in the format of the extension of `path`: .tsv, .txt, .csv, .xlsx or .parquet.

    Text that a spreadsheet would evaluate as a formula remains text: TSV and CSV prefix it with an apostrophe, and
    Parquet and xlsx store it verbatim. The file is written atomically.
    """
    path = validate_table_path(path, overwrite)
    extension = path.suffix.lower()
    with write_atomically(path) as file:
        if extension == ".parquet":
            table.to_parquet(file)
        elif extension == ".xlsx":
            _write_workbook(_move_ids_to_columns(table), file)
        else:
            write_delimited(table, file, "," if extension == ".csv" else "\t")


def validate_table_path(path: str | os.PathLike[str], overwrite: bool) -> Path:
    """Return `path` with `~` expanded, or raise an InputError if a table must not or cannot be written to it."""
    path = Path(path).expanduser()
    if path.suffix.lower() not in TABLE_EXTENSIONS:
        raise build_choice_error(f"extension of {path.name}:", path.suffix, TABLE_EXTENSIONS)
    if path.exists() and not overwrite:
        raise InputError(f"{path} exists. Choose another name, or replace it with {format_option('overwrite', True)}.")
    if not path.parent.is_dir():
        raise InputError(f"The directory {path.parent} does not exist. Create it, or choose another.")
    return path


def write_delimited(table: pd.DataFrame, file: BinaryIO, separator: str = "\t") -> None:
    """Write `table` with pyarrow, since pandas takes about as long to format the scores as it takes to compute them."""
    from pyarrow import csv

    table = _move_ids_to_columns(table)
    header = [_escape_column(pd.Series([name], dtype=object)) for name in table.columns]
    for columns in (header, [_escape_column(column) for _, column in table.items()]):
        text_columns = (column for column in columns if pa.types.is_string(column.type))
        needs_quotes = any(
            compute.any(compute.match_substring_regex(column, f'["\r\n{separator}]')).as_py() for column in text_columns
        )
        options = csv.WriteOptions(
            include_header=False, delimiter=separator, quoting_style="needed" if needs_quotes else "none"
        )
        csv.write_csv(pa.table(columns, names=[""] * len(columns)), file, options)


def _move_ids_to_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Reset the index of `table`, unless it is an unnamed integer index."""
    has_row_numbers = table.index.names == [None] and table.index.dtype.kind == "i"
    return table if has_row_numbers else table.reset_index(allow_duplicates=True)


def _escape_column(column: pd.Series) -> pa.Array:
    """Return `column` as an Arrow array, with an apostrophe before each string that matches `_FORMULA_PREFIX`."""
    if column.dtype.kind in "biuf":
        return pa.array(column, from_pandas=True)
    codes, unique_values = pd.factorize(column)
    strings = pa.array([str(value) for value in unique_values], pa.string())
    return compute.replace_substring_regex(strings, _FORMULA_PREFIX, r"'\1").take(pa.array(codes, mask=codes < 0))


def _write_workbook(table: pd.DataFrame, file: BinaryIO) -> None:
    try:
        from openpyxl import Workbook
        from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell
    except ImportError as error:
        raise InputError("Writing a workbook needs openpyxl. Run: pip install 'perseo-cv[excel]'") from error
    if any(size > max_size for size, max_size in zip(table.shape, _MAX_SHEET_SHAPE, strict=True)):
        raise InputError(
            f"{format_count(len(table), 'row')} by {format_count(table.shape[1], 'column')} do not fit a sheet. "
            "Write TSV or Parquet."
        )
    text_values = pd.unique(table.select_dtypes(exclude=["number", "bool"]).to_numpy().ravel())
    if illegal_values := [
        text for text in map(str, [*table.columns, *text_values]) if ILLEGAL_CHARACTERS_RE.search(text)
    ]:
        raise InputError(
            f"A workbook cannot store control characters: {format_list(map(repr, illegal_values))}. Write TSV instead."
        )
    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet()

    def create_cell(value: Any) -> Any:
        if pd.isna(value):
            return None
        if isinstance(value, int | float) and math.isfinite(value):
            return value
        text_cell = WriteOnlyCell(sheet, str(value))
        text_cell.data_type, text_cell.quotePrefix = "s", True
        return text_cell

    # After a failed write, openpyxl leaves its archive and its sheet open, and each prints a traceback when it is
    # garbage-collected. So the archive is built in memory, and the sheet is closed explicitly.
    archive = io.BytesIO()
    try:
        sheet.append([create_cell(name) for name in table.columns])
        for row in table.astype(object).itertuples(index=False, name=None):
            sheet.append([create_cell(value) for value in row])
        sheet.close()
    except Exception as error:  # openpyxl uses lxml if it is installed, and that raises no OSError on a full disk.
        with contextlib.suppress(Exception):
            sheet.close()
        raise OSError(f"The temporary sheet could not be written in {tempfile.gettempdir()}: {error}") from error
    workbook.save(archive)
    file.write(archive.getvalue())
