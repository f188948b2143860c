"""Building a Table from rows: detection of the header below any titles and comments, then collection of the body."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from statistics import mode

import numpy as np

from perseo_cv.data.arrays import MAX_SAMPLES
from perseo_cv.data.names import is_id_name
from perseo_cv.errors import InputError, format_list, format_option, inflect
from perseo_cv.io.readers.frames import MAX_MARGIN_ROWS, find_framed_header, parse_margin_rows, prefix_titles
from perseo_cv.io.readers.table import BLOCK_CELLS, Block, Row, Table, TableOptions, trim_cells

HEAD_ROWS = 200  # The separator, the number of columns and their types are inferred from this many rows.
MAX_TITLE_LINES = 1000

_TABLE_START_MARKERS = ("!series_matrix_table_begin", "<Code_Summary>", "MS_METABOLITE_DATA_START")  # GEO, RCC, mwTab.
_QIIME_ID_HEADER = re.compile(r"(?i:id|sample[ -]?id)|#Sample ?ID|sample_name")


@dataclass(frozen=True)
class TableHead:
    """The start of a table: its header, the title rows above it, and the first rows below it."""

    column_names: list[str]
    header_line: int
    title_rows: list[list[str]]
    body_rows: list[Row]
    is_qiime_metadata: bool
    margins: dict[str, list[str]]
    block_columns: range | None


class TableBuilder:
    """Accumulates the rows below a header, all of the header's width, and the comment lines among them."""

    def __init__(self, head: TableHead, path: Path) -> None:
        self.head, self.path, self.n_columns = head, path, len(head.column_names)
        self.blocks: list[Block] = []
        self.line_numbers: list[np.ndarray] = []
        self.comment_rows: list[list[str]] = []
        self.last_line_number = head.header_line  # Of the last row of data.
        self.is_closed = False  # An end marker has ended the table.
        self.add_rows(head.body_rows)

    def add_block(self, block: Block, line_numbers: Iterable[int]) -> None:
        self.blocks.append(block)
        self.line_numbers.append(np.fromiter(line_numbers, dtype=int))
        self.last_line_number = self.line_numbers[-1].max(initial=self.last_line_number)

    def add_rows(self, rows: Iterable[Row]) -> None:
        cells: list[str] = []
        line_numbers: list[int] = []
        for row in rows:
            if row.is_blank:
                continue
            if self._is_comment(row):
                self.comment_rows.append(trim_cells(row.cells))
            else:
                self.last_line_number = row.line_number
                cells += row.cells if len(row.cells) == self.n_columns else self._resize_row(row)
                line_numbers.append(row.line_number)
            if len(cells) >= BLOCK_CELLS:
                self.add_block(Block.from_cells(cells, self.n_columns), line_numbers)
                cells, line_numbers = [], []
        self.add_block(Block.from_cells(cells, self.n_columns), line_numbers)

    def _is_comment(self, row: Row) -> bool:
        """Return whether `row` is a single cell that is marked as a comment, or is a sentence after an empty line."""
        text = row.cells[0].strip()
        self.is_closed |= text in ("</Code_Summary>", "MS_METABOLITE_DATA_END")
        is_footnote = " " in text and row.line_number > self.last_line_number + 1 and self.n_columns > 2
        is_comment = (text.startswith(("#", "!")) or is_footnote) and len(trim_cells(row.cells)) == 1 < self.n_columns
        return is_comment or self.is_closed

    def _resize_row(self, row: Row) -> list[str]:
        """Pad or truncate `row` to `n_columns` cells, or raise an InputError if it lacks cells or has extra values."""
        n_fields = len(row.cells)
        is_short, is_long = n_fields < self.n_columns, bool(trim_cells(row.cells[self.n_columns :]))
        if self.head.is_qiime_metadata:  # This format allows short rows, and tabs in comments.
            is_short, is_long = False, is_long and not row.cells[0].startswith("#")
        if is_short or is_long:
            raise InputError(
                f"Line {row.line_number} of {self.path.name}, starting {row.cells[0][:40]!r}, has {n_fields} "
                f"{inflect(n_fields, 'field', 'fields')} where the header has {self.n_columns}. Fix or remove that "
                "line; if it is the last, the file may be truncated. If the wrong line was detected as the header, "
                f"specify {format_option('header_line')}."
            )
        return (row.cells + [""] * self.n_columns)[: self.n_columns]

    def build_table(self, separator: str, decimal: str | None, options: TableOptions) -> Table:
        comment_rows = self.head.title_rows + self.comment_rows
        excerpts = (repr(cells[0][:40] or " ".join(cells)[:40].strip()) for cells in comment_rows)
        table = Table(
            self.path,
            self.head.column_names,
            self.blocks,
            np.concatenate(self.line_numbers),
            separator,
            self.head.header_line,
            comment_rows,
            notes=(f"Title and comment lines set aside: {format_list(excerpts, 3)}.",) if comment_rows else (),
            decimal=decimal,
            is_qiime_metadata=self.head.is_qiime_metadata,
            margins=self.head.margins,
            block_columns=self.head.block_columns,
        )
        return table.demote_header() if options.header_line == 0 else table


def read_head(rows: Iterator[Row], path: Path, separator: str, options: TableOptions) -> TableHead:
    """Consume as many of `rows` as are needed to locate the header."""
    head_rows = _join_masshunter_header(_take_head_rows(row for row in rows if not row.is_blank))
    if not head_rows:
        raise InputError(f"{path} is empty. Export or copy it again.")
    line_numbers, header_line = [row.line_number for row in head_rows], options.header_line
    if header_line and header_line not in line_numbers:
        raise InputError(
            f"{format_option('header_line', header_line)}, but that line of {path.name} is empty or too far down."
        )
    qiime_index = _find_qiime_header(head_rows) if options.is_sample_table and separator == "\t" else None
    header_index, block_start = _find_header(head_rows) if qiime_index is None else qiime_index, 0
    if not options.is_sample_table and header_line != 0:
        leading_rows = [[cell.strip() for cell in row.cells] for row in head_rows[: header_index + MAX_MARGIN_ROWS]]
        header_index, block_start = find_framed_header(leading_rows, header_index) or (header_index, 0)
    if header_line and header_line != line_numbers[header_index]:
        header_index, block_start = line_numbers.index(header_line), 0
    body_rows = head_rows[header_index + 1 :]
    header = head_rows[header_index]
    if block_start:  # The header may end at the corner.
        header.cells.extend([""] * (max(len(row.cells) for row in body_rows or [header]) - len(header.cells)))
    names = _infer_column_names(header, body_rows)
    if len(names) > MAX_SAMPLES:
        raise InputError(f"{path.name} has {len(names):,} columns; the limit is {MAX_SAMPLES:,}. Check the file.")
    title_rows = [trim_cells(row.cells) for row in head_rows[:header_index]]
    # Margin rows have a label in the corner; the rows of a preamble are filled from the first column on.
    margin_rows = [cells for cells in title_rows if cells[block_start:] and not all(cells[:2])] if block_start else []
    return TableHead(
        names,
        line_numbers[header_index],
        [cells for cells in title_rows if cells not in margin_rows],
        body_rows,
        header_index == qiime_index,
        parse_margin_rows(margin_rows, block_start, len(names)),
        range(block_start, len(names)) if block_start else None,
    )


def _take_head_rows(rows: Iterator[Row]) -> list[Row]:
    """Take the title and comment rows, and enough further rows to infer the shape of the data."""
    head_rows, n_data_rows, n_cells = [], 0, 0
    for row in islice(rows, MAX_TITLE_LINES + HEAD_ROWS):
        head_rows.append(row)
        if not row.cells[0].startswith(("#", "!")):
            n_data_rows, n_cells = n_data_rows + 1, n_cells + len(row.cells)
        if n_data_rows >= HEAD_ROWS or (n_data_rows >= 5 and n_cells > 4 * BLOCK_CELLS):
            break
    return head_rows


def _join_masshunter_header(rows: list[Row]) -> list[Row]:
    """Join a row of titles, "Sample" and "urea Results", to the names below, "Name" and "Area", as one header."""
    for index, (upper, lower) in enumerate(pairwise(rows)):
        if "Sample" in map(str.strip, upper.cells) and any(cell.strip().endswith(" Results") for cell in upper.cells):
            titles, names = trim_cells(upper.cells), [cell.strip() for cell in lower.cells]
            if "Name" in names or "Data File" in names:
                return [*rows[:index], Row(lower.line_number, prefix_titles(names, titles)), *rows[index + 2 :]]
    return rows


def _find_qiime_header(head_rows: list[Row]) -> int | None:
    """Return the index of a QIIME metadata header, which starts with a reserved id name and follows only comments."""
    for index, row in enumerate(head_rows):
        if _QIIME_ID_HEADER.fullmatch(row.cells[0].strip()):
            return index
        if not row.cells[0].startswith("#"):
            break
    return None


def _find_header(head_rows: list[Row]) -> int:
    """Return the index of the header: fixed by a start marker or by GCT, and otherwise the first non-title row."""
    first_cells = [row.cells[0].strip() for row in head_rows]
    if marker := next((marker for marker in _TABLE_START_MARKERS if marker in first_cells[:-1]), None):
        return first_cells.index(marker) + 1
    if first_cells[0] in ("#1.2", "#1.3") and len(head_rows) > 2:
        return 2
    # Rows may end in missing values, so `width` is the upper quartile over the rows with the modal number of fields.
    n_fields = mode(len(row.cells) for row in reversed(head_rows))
    widths = sorted(len(trim_cells(row.cells)) for row in head_rows if len(row.cells) == n_fields)
    width = widths[len(widths) * 3 // 4]
    return next(
        (i for i in range(len(head_rows) - 1) if not _is_title(head_rows[i], head_rows[i + 1], width, n_fields)), 0
    )


def _is_title(row: Row, next_row: Row, width: int, n_fields: int) -> bool:
    """Return whether `row` is a title or comment, in a table whose rows use the first `width` of `n_fields` fields."""
    cells = trim_cells(row.cells)
    n_non_empty = sum(map(bool, cells))
    if cells[0].startswith("#"):  # A comment, unless it names every column, as QIIME's "#OTU ID" line does.
        return not width <= len(cells) <= n_fields
    blank_line_follows = next_row.line_number > row.line_number + 1
    header_follows = is_id_name(next_row.cells[0]) or not next_row.cells[0].strip()
    if blank_line_follows and header_follows and not is_id_name(cells[0]):
        return True
    if len(cells) >= width and (cells[0] or n_non_empty == width - 1):
        return False
    if len(row.cells) == 1 and n_fields == 2:  # R writes such a header for a single column with row names.
        return blank_line_follows or header_follows
    return 2 * n_non_empty <= width or cells[0].endswith(":") or (blank_line_follows and n_non_empty < width - 1)


def _infer_column_names(header: Row, body_rows: list[Row]) -> list[str]:
    names = [cell.strip() for cell in header.cells]
    longer_rows = [row for row in body_rows if len(row.cells) == len(names) + 1]
    if 2 * len(longer_rows) > len(body_rows) and any(
        len(trim_cells(row.cells)) > len(trim_cells(names)) for row in longer_rows
    ):
        names = ["", *names]  # R writes no header cell for the row names.
    min_fields = min((len(row.cells) for row in body_rows), default=0)
    return names[: max(len(trim_cells(names)), min_fields)]
