"""Framed blocks: measurements with metadata columns to their left, and margin rows that describe their columns.

        Class   a    b       <- A margin row: a label in the corner, and a cell for each column of the block.
id  mz  name    s1   s2      <- The header. Margin rows may also be directly below it.
1   80  urea    5.2  6.1
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import accumulate, takewhile
from statistics import median

import numpy as np
import pyarrow as pa

from perseo_cv.data.names import is_feature_id_name, is_id_name, is_label_row_name, is_sample_id_name, is_statistic_name
from perseo_cv.data.numerals import MISSING_NUMBER_SPELLINGS, is_missing, is_number
from perseo_cv.data.undetected import is_undetected
from perseo_cv.io.readers.formats import MEASURE_NAMES
from perseo_cv.io.readers.table import Table

MAX_MARGIN_ROWS = 100  # Below the header.

Cells = list[str]


def find_framed_header(rows: list[Cells], first_table_row: int) -> tuple[int, int] | None:
    """Return the index of a header that is below margin rows, and the first column of the block; or None."""
    for index, cells in enumerate(rows):
        start = 0 if cells[0].startswith(("#", "!")) else _find_block_start(cells, rows[index + 1 :])
        if start and any(rows[index + 1][:start]):  # Otherwise the presumed label is a remark in the corner.
            header_index = next((i for i in range(index, len(rows)) if 2 * _count_filled(rows[i][:start]) > start), 0)
            if header_index <= index or not _is_header(header := rows[header_index], start, header_index - index):
                return None
            # A cell in the first column, unlike a label further right, does not show where the samples start.
            has_sample_names = any(header[start:]) and not _has_duplicates(header[start:])
            if has_sample_names and not (is_id_name(cells[0]) or any(map(is_sample_id_name, header[:start]))):
                start = _extend_block(cells, rows[header_index + 1 :], start)
            return header_index, start
        if index >= first_table_row and all(cells[:2]):
            break
    return None


def parse_margin_rows(rows: Sequence[Cells], start: int, n_columns: int) -> dict[str, Cells]:
    """Return those of `rows` that reach into the block, padded to `n_columns`, by their last cell before `start`."""
    margins: dict[str, Cells] = {}
    for cells in rows:
        if any(cells[start:]):
            label = next(filter(None, reversed(cells[:start])), "row")
            label = f"{label}#{len(margins) + 1}" if label in margins else label
            margins[label] = (cells + [""] * n_columns)[:n_columns]
    return margins


def resolve_frame(table: Table, select_names: Callable[[list[Cells]], Cells]) -> Table:
    """Move the margin rows below the header to `table.margins`, and name the columns after the row with their ids.

    `select_names` chooses among lists of column names, which are in order of preference.
    """
    table = table if table.margins else _extract_lower_margins(_prefix_spanning_titles(table))
    if not table.margins:
        return table
    header, margins, start = list(table.header), table.margins, min(table.block_columns or [0])
    block_columns = []
    for column in table.block_columns or ():
        # A summary column, such as a group's mean, is named in one margin row and has no value in the others.
        cells = [row[column] for row in margins.values() if row[column].lower() not in MISSING_NUMBER_SPELLINGS]
        if len(cells) == 1 < len(margins) and is_statistic_name(cells[0]):
            header[column] = f"{cells[0]} {header[column]}"
        else:
            block_columns.append(column)
    names_by_label = {label: [row[i] for i in block_columns] for label, row in ({"": header} | margins).items()}

    def rank_row(label: str) -> tuple[bool, bool, int]:
        names = names_by_label[label]
        is_unique = not _has_duplicates(names) and 2 * _count_filled(names) > len(names)
        is_entity_name = is_sample_id_name(label) or is_feature_id_name(label)
        return is_unique, is_unique and not label, is_id_name(label) + is_entity_name

    labels = sorted(names_by_label, key=rank_row, reverse=True)
    names = select_names([names_by_label[label] for label in labels])
    id_label = next(label for label in labels if names_by_label[label] == names)
    if id_label:  # The header is then one more margin row.
        margins = parse_margin_rows([table.header], start, len(header)) | margins
        header[0] = header[0] if start > 1 else ""
    for column, name in zip(block_columns, names, strict=True):
        header[column] = name or " ".join(row[column] for row in margins.values() if row[column])
    id_label = "" if _has_duplicates(names) else id_label
    return replace(table, header=header, margins=margins, block_columns=block_columns, column_id_label=id_label)


def prefix_titles(names: Cells, title_cells: Cells) -> Cells:
    """Prefix each of `names` with the title above it, which spans the empty `title_cells` to its right."""
    titles: Iterable[str] = accumulate(title_cells + [""] * len(names), lambda title, cell: cell or title)
    return [name and f"{title} {name}".strip() for name, title in zip(names, titles, strict=False)]


def _prefix_spanning_titles(table: Table) -> Table:
    """Distinguish repeated column names by the titles, such as "Raw abundance", that span groups of columns."""
    rows = [row for row in table.comment_rows if not row[0] and any(cell.lower() in MEASURE_NAMES for cell in row)]
    if not rows or len(set(table.header)) == len(table.header):
        return table
    return replace(table, header=prefix_titles(table.header, rows[0]))


def _extract_lower_margins(table: Table) -> Table:
    """Extract the leading rows that have no row id or, below a header of repeated labels, no measurement."""
    n_columns, names = len(table.header), list(filter(None, table.header))
    has_repeated_names = _has_duplicates(names) and bool(table.header[0] or names[0] in names[1:])
    if table.frame is not None or len(table) < 2:
        return table
    first_row = table.get_row_cells(0, range(n_columns)).to_pylist()
    if not _is_text(first_row[1:]) or (first_row[0] and not has_repeated_names):
        return table
    cells = pa.concat_arrays(list(table.iter_cells(range(n_columns), np.arange(len(table)) < MAX_MARGIN_ROWS)))
    rows = cells.to_numpy(zero_copy_only=False).reshape(-1, n_columns).tolist()
    if not first_row[0] and (start := _find_block_start(first_row, rows[1:])):
        typical_count = median(_count_filled(row[: start - 1]) for row in rows)
        margin_rows = list(takewhile(lambda row: 2 * _count_filled(row[: start - 1]) < typical_count, rows))
    else:
        start = next(i for i, cell in enumerate(first_row) if cell) or 1
        margin_rows = list(takewhile(lambda row: has_repeated_names and _is_text(row[start:]), rows))
    if not 0 < (n_rows := len(margin_rows)) < len(rows):
        return table
    if start == 1:  # The last row of a header of several rows names the columns, or all do if none is unique.
        margin_rows = [table.header, *margin_rows]
        name_rows = margin_rows if all(map(_has_duplicates, margin_rows)) else margin_rows[-1:]
        names = [" ".join(cells).strip() for cells in zip(*name_rows, strict=True)]
        table = replace(table, header=[margin_rows[-1][0], *names[1:]])
    margins = parse_margin_rows(margin_rows, start, n_columns)
    return replace(table.drop_leading_rows(n_rows), margins=margins, block_columns=range(start, n_columns))


def _find_block_start(cells: Cells, rows_below: list[Cells]) -> int:
    """Return the first column of the block if `cells` is a label in an empty corner, followed by values; else 0."""
    filled = [column for column, cell in enumerate(cells) if cell]
    if len(filled) < 3 or filled[1] < 2 or not rows_below or 2 * len(filled[1:]) <= len(rows_below[-1]) - filled[1]:
        return 0
    label_column = filled[0]
    start = _extend_block(cells, rows_below, filled[1]) if label_column else filled[1]
    # Above a column of measurements, the presumed label is more likely the first value of a row without a label.
    label = cells[label_column]
    is_level = cells.count(label) > 1 or not cells[label_column + 1]  # As "Treatment" is, repeated or in merged cells.
    is_label = not label_column or (not is_level and (is_label_row_name(label) or is_sample_id_name(label)))
    return start if is_label or not _has_measurements(rows_below, label_column) else 0


def _extend_block(cells: Cells, rows_below: list[Cells], start: int) -> int:
    """Move `start` left over the columns of measurements whose values are missing from the margin row `cells`."""
    while start > 1 and not cells[start - 1] and _has_measurements(rows_below, start - 1):
        start -= 1
    return start


def _has_measurements(rows: list[Cells], column: int) -> bool:
    return bool(_find_numbers([row[column] for row in rows if len(row) > column]).mean() > 0.5)


def _is_header(cells: Cells, start: int, n_margin_rows: int) -> bool:
    """Return whether `cells` has column names, and is not a row of data below a header that has an unnamed column."""
    corner, block = cells[:start], cells[start:]
    if _find_numbers(corner).any():
        return False
    has_id_name = any(is_id_name(cell) or is_feature_id_name(cell) for cell in corner)
    return _is_text(block) or (has_id_name and (n_margin_rows > 1 or not _find_numbers(block).any()))


def _is_text(cells: Cells) -> bool:
    """Return whether `cells` has a value that is not missing, and no measurement."""
    return not (_find_numbers(cells).any() or is_missing(pa.array(cells, pa.string()), MISSING_NUMBER_SPELLINGS).all())


def _find_numbers(cells: Cells) -> np.ndarray:
    array = pa.array(cells or [""], pa.string())
    return is_number(array) | is_undetected(array)


def _has_duplicates(cells: Cells) -> bool:
    return len(set(cells) - {""}) < _count_filled(cells)


def _count_filled(cells: Cells) -> int:
    return sum(map(bool, cells))
