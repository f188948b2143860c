"""Classification of columns as row numbers, ids, text or measurements, and parsing of ids and measurements."""

import re
from collections.abc import Collection, Iterable, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as arrow

from perseo_cv.data.names import is_id_name, is_trait_name, normalise_name
from perseo_cv.data.numerals import (
    MISSING_SPELLINGS,
    detect_unambiguous_decimal_mark,
    infer_decimal_mark,
    is_missing,
    is_number,
    match_regex,
    parse_numbers,
)
from perseo_cv.data.undetected import (
    UndetectedCells,
    is_limit_name,
    parse_detection_limits,
    reclassify_undetected_cells,
)
from perseo_cv.errors import InputError, format_list, format_option
from perseo_cv.io.readers.layout import MatrixOptions
from perseo_cv.io.readers.table import BLOCK_CELLS, Table

PROBE_ROWS = 1000  # The types of columns and the orientation are inferred from at most this many rows.

_ROW_NUMBER_HEADER = re.compile(r"|idx|index|no|nr|n|num|number|row|x|unnamed0")


def is_row_number_column(table: Table, column: int) -> bool:
    """Return whether `column` only numbers the rows, like the default index of R or pandas, with gaps if filtered."""
    if not _ROW_NUMBER_HEADER.fullmatch(normalise_name(table.header[column])):
        return False
    cells = table.get_strings(column)
    if not all(re.fullmatch(r"0|[1-9]\d{0,8}", cell) for cell in cells):
        return False
    numbers = np.array(cells, dtype=int)
    return bool((np.diff(numbers) > 0).all() and numbers[-1] <= 2 * len(numbers))


def is_decimal_column(table: Table, column: int) -> bool:
    """Return whether at least half of `column` is numbers with decimals, which suggests measurements and not ids."""
    return bool(match_regex(table.get_column(column), r"^-?\d*[.,]\d+$").mean() >= 0.5)


def find_column_with_ids(table: Table, columns: Iterable[int], ids: Collection[str]) -> int | None:
    """Return the one of `columns` that contains the largest number of `ids`, or None if none contains any.

    Ties go to the first column, unless it has row numbers, which match ids 1, 2, 3 by accident and in the wrong order.
    """
    id_set = set(ids)
    match_counts = {column: len(id_set.intersection(table.get_strings(column))) for column in columns} if id_set else {}
    best_columns = [column for column, count in match_counts.items() if count and count == max(match_counts.values())]
    if len(best_columns) > 1 and is_row_number_column(table, best_columns[0]):
        return next((column for column in best_columns[1:] if is_id_name(table.header[column])), best_columns[0])
    return best_columns[0] if best_columns else None


def extract_ids(table: Table, columns: Sequence[int], row_mask: np.ndarray) -> pd.Index:
    """Return the first of `columns`, joined by "_" to the non-missing cells of the others. No id may be empty."""
    cells = table.get_column(columns[0], row_mask)
    for column in columns[1:]:
        suffixes = table.get_column(column, row_mask)
        cells = arrow.if_else(
            is_missing(suffixes, MISSING_SPELLINGS), cells, arrow.binary_join_element_wise(cells, suffixes, "_")
        )
    ids = pd.Index(cells.to_pylist(), name=(table.header[columns[0]] or None) if len(columns) == 1 else None)
    if (is_empty := ids == "").any():
        raise InputError(
            f"{table.path.name} has no id on line {format_list(table.line_numbers[row_mask][is_empty])}. Fill in the "
            "ids or remove those lines; if the ids are in another column, specify it with "
            f"{format_option('id_column')}, and if the header spans several lines, specify the one to use with "
            f"{format_option('header_line')}."
        )
    return ids


def select_probe_rows(table: Table, row_mask: np.ndarray) -> np.ndarray:
    """Return the mask of evenly spaced rows of `row_mask`, few enough to examine cell by cell."""
    rows, probe_mask = np.flatnonzero(row_mask), np.zeros(len(table), dtype=bool)
    probe_mask[rows[:: 1 + len(rows) // min(PROBE_ROWS, max(20, BLOCK_CELLS // len(table.header)))]] = True
    return probe_mask


def detect_text_columns(table: Table, row_mask: np.ndarray, missing_tokens: Sequence[str]) -> np.ndarray:
    """Return the mask of the text columns, inferred from evenly spaced rows of `row_mask`.

    A column of numbers and one recurring token, such as "Filtered", is a measurement however frequent the token is.
    So is a column of only undetected values, unless it has a trait's name, in which case they may be factor levels.
    """
    n_columns, probe_mask = len(table.header), select_probe_rows(table, row_mask)
    cells = pa.concat_arrays(list(table.iter_cells(range(n_columns), probe_mask)))
    is_number_cell = is_number(cells).reshape(-1, n_columns)
    is_present = ~is_missing(cells, missing_tokens).reshape(-1, n_columns)
    is_number_cell, is_text_cell = reclassify_undetected_cells(cells, is_number_cell, is_present & ~is_number_cell)
    is_text = is_text_cell.sum(axis=0) > is_number_cell.sum(axis=0)
    for column in np.flatnonzero(is_text & is_number_cell.any(axis=0)):
        is_text[column] = len(cells.take(np.flatnonzero(is_text_cell[:, column]) * n_columns + column).unique()) > 1
    for column in np.flatnonzero(~is_text & is_present.any(axis=0) & ~is_number_cell.any(axis=0)):
        is_text[column] = is_trait_name(table.header[column])
    if table.frame is not None:
        for column in np.flatnonzero([isinstance(dtype, pd.CategoricalDtype) for dtype in table.frame.dtypes]):
            is_text[column] |= not is_limit_name(table.get_column(int(column))).any()
    return is_text


def parse_measurements(
    table: Table, columns: list[int], row_mask: np.ndarray, id_column: int, options: MatrixOptions
) -> tuple[np.ndarray, UndetectedCells, str]:
    """Return the selected cells as floats in the file's orientation, the undetected cells, and the decimal mark."""
    column_indices = np.array(columns)
    unparsed_cells = (
        block.get_cells(column_indices[~block.is_parsed[column_indices]], rows)
        for block, rows in table.iter_blocks(row_mask)
    )
    if not (decimal := options.decimal or table.decimal):
        other_cells = table.iter_cells(sorted(set(table.used_columns) - {*columns}), select_probe_rows(table, row_mask))
        other_mark = detect_unambiguous_decimal_mark(pa.concat_arrays(list(other_cells)))
        decimal = infer_decimal_mark(unparsed_cells, table.separator, table.path.name, other_mark)
    values, start = np.empty((row_mask.sum(), len(columns))), 0
    undetected_by_block = []
    for block, rows in table.iter_blocks(row_mask):
        is_parsed, block_values = block.is_parsed[column_indices], values[start : start + len(rows)]
        storage_indexer = _as_indexer(block.storage_indices[column_indices[is_parsed]])
        block_values[:, _as_indexer(np.flatnonzero(is_parsed))] = block.numbers[_as_indexer(rows)][:, storage_indexer]
        text_columns = column_indices[~is_parsed]
        cells = block.get_cells(text_columns, rows)
        numbers, invalid_indices = parse_numbers(cells, decimal, options.missing_tokens)
        if len(invalid_indices):
            tokens = cells.take(invalid_indices)
            token_rows, token_columns = np.divmod(invalid_indices, len(text_columns))
            limits = parse_detection_limits(tokens, decimal)
            value_columns = np.flatnonzero(~is_parsed)[token_columns]
            undetected_by_block.append(UndetectedCells.from_cells(tokens, start + token_rows, value_columns, limits))
            invalid_indices = invalid_indices[np.isnan(limits)]
        if len(invalid_indices):
            line_numbers, ids = table.line_numbers[row_mask][start:], table.get_strings(id_column, row_mask)[start:]
            examples = [(cells[i].as_py(), *divmod(i, len(text_columns))) for i in invalid_indices[:3]]
            descriptions = (
                f"{token[:40]!r} on line {line_numbers[row]} ({ids[row]}), column {table.header[text_columns[j]]!r}"
                for token, row, j in examples
            )
            raise InputError(
                f"{table.path.name} has cells that are not numbers: {'; '.join(descriptions)}. Correct them, or list "
                f"missing-value tokens in {format_option('missing')}, or columns that are not measurements in "
                f"{format_option('annotation')}. The decimal mark is {decimal!r}, and the header is line "
                f"{table.header_line}; if it is another, specify {format_option('header_line')}."
            )
        block_values[:, _as_indexer(np.flatnonzero(~is_parsed))] = numbers.reshape(len(rows), len(text_columns))
        start += len(rows)
    sentinels, _ = parse_numbers(pa.array(options.missing_tokens, pa.string()), decimal, ())
    for sentinel in sentinels[~np.isnan(sentinels)]:  # A numeric token such as -999 also matches -999.0.
        values[values == sentinel] = np.nan
    return values, UndetectedCells.concatenate(undetected_by_block), decimal


def _as_indexer(indices: np.ndarray) -> np.ndarray | slice:
    """Return consecutive `indices` as a slice, with which NumPy copies several times faster, and others unchanged."""
    return slice(indices[0], indices[-1] + 1) if len(indices) and (np.diff(indices) == 1).all() else indices
