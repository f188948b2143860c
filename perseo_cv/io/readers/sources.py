"""Reading a Table from any tabular file type: delimited text, a workbook, Parquet or RDS."""

import datetime
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from perseo_cv.data.arrays import validate_matrix_size
from perseo_cv.data.ids import as_ids
from perseo_cv.data.numerals import detect_unambiguous_decimal_mark, is_number, validate_decimal_mark
from perseo_cv.data.undetected import is_undetected
from perseo_cv.errors import InputError, InputWarning, build_choice_error, format_list, format_option, inflect
from perseo_cv.io.readers.delimited import MIN_PARSED_COLUMNS, read_delimited
from perseo_cv.io.readers.files import (
    detect_file_type,
    import_optional_dependency,
    open_decompressed,
    translate_read_errors,
    unpack_archive,
    validate_unpacked_size,
)
from perseo_cv.io.readers.table import Block, Row, Table, TableOptions, normalise_unicode
from perseo_cv.io.readers.table_builder import TableBuilder, read_head

MIN_MAIN_SHEET_RATIO = 5  # A sheet with this many times the cells of any other is the data; the others are metadata.


def read_table(path: Path, options: TableOptions) -> Table:
    """Read `path` with the reader for its file type, and reject the options that do not apply to that type."""
    validate_decimal_mark(options.decimal)
    file_type = detect_file_type(path)
    if file_type == "zip":
        with unpack_archive(path) as content:
            return read_table(content, options)
    if file_type == "workbook":
        return _read_workbook(path, options)
    if options.sheet is not None:
        raise InputError(
            f"{format_option('sheet', options.sheet)} was given, but {path.name} is not a workbook. Omit it."
        )
    if file_type in ("parquet", "rds"):
        if options.separator is not None or options.header_line is not None:
            raise InputError(f"{path.name} is binary, and has no separator or header_line. Omit these options.")
        return _convert_frame(_read_parquet(path) if file_type == "parquet" else _read_rds(path), path, options)
    if file_type != "text":
        raise InputError(f"{path} is not a table. Pass a CSV, TSV, xlsx or Parquet file.")
    return read_delimited(path, options)


def _read_workbook(path: Path, options: TableOptions) -> Table:
    calamine = import_optional_dependency("python_calamine", "excel", "a workbook")
    with translate_read_errors(path, calamine.CalamineError), path.open("rb") as stream:
        workbook = calamine.CalamineWorkbook.from_filelike(stream)
        sheet_name = _select_sheet(workbook, options.sheet, path)
        sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=False)
        values = sheet.to_python(preserve_errors=True)
    decimal, cell_errors, rows = options.decimal or _detect_sheet_decimal_mark(values), [], []
    for row_number, row in enumerate(values, sheet.start[0] + 1 if sheet.start else 1):
        cell_errors += [f"{cell.value} in row {row_number}" for cell in row if isinstance(cell, calamine.CellError)]
        cells = ["" if isinstance(cell, calamine.CellError) else _format_cell(cell, decimal) for cell in row]
        rows.append(Row(row_number, cells))
    row_iterator = iter(rows)
    builder = TableBuilder(read_head(row_iterator, path, "\t", options), path)
    builder.add_rows(row_iterator)
    table = builder.build_table("\t", decimal, options)
    notes = list(table.notes)
    if other_sheets := [name for name in workbook.sheet_names if name != sheet_name]:
        notes.append(f"Read sheet {sheet_name}, and not {format_list(other_sheets)}.")
    if n_errors := len(cell_errors):
        notes.append(
            f"{n_errors} {inflect(n_errors, 'cell', 'cells')} of {path.name} "
            f"{inflect(n_errors, 'holds an error, and was', 'hold errors, and were')} read as missing: "
            f"{format_list(cell_errors, 3)}."
        )
        warnings.warn(notes[-1], InputWarning, stacklevel=4)
    return replace(table, notes=tuple(notes))


def _select_sheet(workbook: Any, sheet: str | int | None, path: Path) -> str:
    """Return the name of `sheet`, or by default of the sheet that is much larger than all others."""
    names = workbook.sheet_names
    if isinstance(sheet, int) and 0 <= sheet < len(names):
        return names[sheet]
    if sheet is not None:
        if sheet not in names:
            raise build_choice_error("sheet", sheet, names)
        return str(sheet)
    if len(names) == 1:
        return names[0]
    cell_counts = {
        name: (cells := workbook.get_sheet_by_name(name, load_merged_cells=False)).height * cells.width
        for name in names
    }
    max_cell_count = max(cell_counts.values(), default=0)
    large_sheets = [name for name in names if MIN_MAIN_SHEET_RATIO * cell_counts[name] > max_cell_count] or names[:1]
    if len(large_sheets) > 1:
        raise InputError(
            f"{path.name} has several sheets with tables: {format_list(large_sheets, 20)}. Choose one with "
            f"{format_option('sheet')}."
        )
    return large_sheets[0]


def _detect_sheet_decimal_mark(rows: list[list[Any]]) -> str | None:
    """Return "," if most non-integers are text with a decimal comma, or if limits such as <0,05 have one.

    Otherwise return "." if any numeric cell is a non-integer, or else None. Numeric cells are formatted and parsed
    again with this mark, so 1.234 is never read as 1234.
    """
    n_non_integers = sum(isinstance(cell, float) and not cell.is_integer() for row in rows for cell in row)
    comma_cells = pa.array(
        [cell.strip() for row in rows for cell in row if isinstance(cell, str) and "," in cell], pa.string()
    )
    if is_number(comma_cells).sum() > n_non_integers and detect_unambiguous_decimal_mark(comma_cells) == ",":
        return ","
    if detect_unambiguous_decimal_mark(comma_cells.filter(is_undetected(comma_cells))) == ",":
        return ","
    return "." if n_non_integers else None


def _format_cell(value: Any, decimal: str | None) -> str:
    if isinstance(value, float):
        return repr(value).removesuffix(".0").replace(".", decimal or ".")
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return str(value).upper() if isinstance(value, bool) else normalise_unicode(str(value))


def _read_parquet(path: Path) -> pd.DataFrame:
    from pyarrow import parquet

    with translate_read_errors(path, pa.ArrowException, ValueError):
        metadata = parquet.read_metadata(path)
        validate_matrix_size((metadata.num_rows, metadata.num_columns))
        return pd.read_parquet(path)


def _read_rds(path: Path) -> pd.DataFrame:
    """Return the matrix or data frame in an RDS file. rdata parses R's objects as data, and evaluates none."""
    rdata = import_optional_dependency("rdata", "rds", "an RDS file")
    with translate_read_errors(path, Exception), open_decompressed(path) as stream, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Missing constructor")  # A subclass, such as a tibble, is read as its base.
        validate_unpacked_size(path, stream.seek(0, 2))
        stream.seek(0)
        content = rdata.conversion.convert(rdata.parser.parse_data(stream.read(), extension=".rds"))
    if len(getattr(content, "coords", ())) == getattr(content, "ndim", 0) == 2:
        return content.to_pandas().rename_axis(index=None, columns=None)
    if isinstance(content, pd.DataFrame):  # R numbers the rows of a data frame that has its ids in a column.
        has_row_numbers = content.index.dtype.kind == "i" and any(dtype.kind == "O" for dtype in content.dtypes)
        return content.reset_index(drop=True) if has_row_numbers else content
    raise InputError(
        f"{path.name} contains neither a data frame nor a dense matrix with row and column names. In R, extract the "
        "matrix, and save it with saveRDS(as.matrix(counts), path)."
    )


def _convert_frame(frame: pd.DataFrame, path: Path, options: TableOptions) -> Table:
    """Return the columns of `frame`, preceded by its index unless that is an unnamed RangeIndex."""
    frame = frame.set_axis(as_ids(frame.columns).str.strip(), axis=1)
    if frame.index.name is not None or not isinstance(frame.index, pd.RangeIndex):
        index_names = ["" if name is None else str(name) for name in frame.index.names]
        frame = pd.concat([frame.index.to_frame().set_axis(index_names, axis=1), frame], axis=1)
    frame.index = pd.RangeIndex(len(frame))
    header, dtype_kinds = list(frame.columns), np.array([dtype.kind for dtype in frame.dtypes])
    # Integers may be ids, which could lose their last digits as floats.
    is_parsed = (dtype_kinds == "f") | (np.isin(dtype_kinds, ["i", "u"]) & (len(header) >= MIN_PARSED_COLUMNS))
    is_parsed[0] = False
    is_parsed &= ~np.isin(header, options.text_columns)
    numbers = frame.iloc[:, is_parsed].to_numpy(dtype=np.float64, na_value=np.nan)
    block = Block.from_columns(
        [_as_string_array(frame.iloc[:, i]) for i in np.flatnonzero(~is_parsed)], numbers, is_parsed
    )
    return Table(path, header, [block], np.arange(1, len(frame) + 1), frame=frame)


def _as_string_array(column: pd.Series) -> pa.Array:
    return pa.array(as_ids(pd.Index(column)).to_numpy(dtype=object), pa.string(), mask=column.isna().to_numpy())
