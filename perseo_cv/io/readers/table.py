"""A raw table: the header and the cells of a file, before any column is assigned a role."""

import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as arrow

from perseo_cv.errors import build_choice_error

BLOCK_CELLS = 1 << 18  # Limits the number of cells that are Python strings at a time.


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """The options of `read` that control how a file is split into cells. A `header_line` of 0 means no header."""

    sheet: str | int | None = None
    encoding: str | None = None
    separator: str | None = None
    header_line: int | None = None
    decimal: str | None = None
    missing_tokens: Sequence[str] = ()
    text_columns: Sequence[str] = ()  # Specified as ids or annotation, so their cells must stay verbatim.
    is_sample_table: bool = False


class Row(NamedTuple):
    line_number: int
    cells: list[str]

    @property
    def is_blank(self) -> bool:
        return not any(map(str.strip, self.cells))


@dataclass(frozen=True)
class Block:
    """Consecutive rows of a table, with numeric and text columns stored separately."""

    text: pa.Array  # The cells of the unparsed columns, in row-major order.
    numbers: np.ndarray  # (n_rows, n_parsed_columns)
    is_parsed: np.ndarray  # (n_columns,): mask of the columns that are stored in `numbers`.

    @classmethod
    def from_cells(cls, cells: Sequence[str], n_columns: int) -> Block:
        """Build a block without parsed columns from `cells` in row-major order."""
        text = arrow.utf8_trim_whitespace(pa.array(cells, pa.string()))
        return cls(text, np.empty((len(cells) // n_columns, 0)), np.zeros(n_columns, dtype=bool))

    @classmethod
    def from_columns(cls, text_columns: Sequence[pa.Array], numbers: np.ndarray, is_parsed: np.ndarray) -> Block:
        column_major = pa.concat_arrays([pa.array([], pa.string()), *text_columns]).fill_null("")
        row_major = column_major.take(np.arange(len(column_major)).reshape(len(text_columns), len(numbers)).T.ravel())
        return cls(arrow.utf8_trim_whitespace(row_major), numbers, is_parsed)

    def __len__(self) -> int:
        return len(self.numbers)

    @cached_property
    def storage_indices(self) -> np.ndarray:
        """Each column's index among the columns of `numbers` if it is parsed, and otherwise among those of `text`."""
        return np.where(self.is_parsed, np.cumsum(self.is_parsed), np.cumsum(~self.is_parsed)) - 1

    def get_cells(self, columns: np.ndarray, rows: np.ndarray, decimal: str | None = None) -> pa.Array:
        """Return the cells at these indices as text, in row-major order. Parsed numbers get the mark `decimal`."""
        is_parsed, storage_indices = self.is_parsed[columns], self.storage_indices[columns]
        n_text_columns = len(self.is_parsed) - self.numbers.shape[1]
        text = self.text.take((rows[:, None] * n_text_columns + storage_indices[~is_parsed]).ravel())
        if not is_parsed.any():
            return text
        numbers = pa.array(self.numbers[np.ix_(rows, storage_indices[is_parsed])].ravel(), from_pandas=True)
        formatted_numbers = arrow.replace_substring(numbers.cast(pa.string()), ".", decimal or ".").fill_null("")
        is_parsed_cell = np.tile(is_parsed, len(rows))
        order = np.where(is_parsed_cell, len(text) + np.cumsum(is_parsed_cell), np.cumsum(~is_parsed_cell)) - 1
        return pa.concat_arrays([text, formatted_numbers]).take(order)


@dataclass(frozen=True)
class Table:
    """A header and the rows below it. Methods take columns by index, and rows as a boolean mask (None for all)."""

    path: Path
    header: list[str]
    blocks: list[Block]
    line_numbers: np.ndarray  # (n_rows,): each row's line in the file.
    separator: str = "\t"
    header_line: int = 0
    comment_rows: list[list[str]] = field(default_factory=list)  # Titles and comments, without trailing empty cells.
    notes: tuple[str, ...] = ()
    decimal: str | None = None  # The decimal mark, if it was determined during parsing.
    frame: pd.DataFrame | None = None  # The same columns with their stored dtypes, if the file has dtypes.
    is_qiime_metadata: bool = False
    margins: dict[str, list[str]] = field(default_factory=dict)  # By label, the rows that describe the columns.
    block_columns: Sequence[int] | None = None  # The columns that `margins` describes. No other has measurements.
    column_id_label: str = ""  # The label of the margin row that `header` was taken from, if any.

    def __len__(self) -> int:
        return len(self.line_numbers)

    def get_column_index(self, name: str) -> int:
        if name not in self.header:
            raise build_choice_error(f"column of {self.path.name}", name, self.header)
        return self.header.index(name)

    def iter_blocks(self, row_mask: np.ndarray | None) -> Iterator[tuple[Block, np.ndarray]]:
        """Yield each block with the indices, within the block, of the rows that `row_mask` selects."""
        start = 0
        for block in self.blocks:
            stop = start + len(block)
            yield block, np.arange(len(block)) if row_mask is None else np.flatnonzero(row_mask[start:stop])
            start = stop

    def iter_cells(self, columns: Sequence[int], row_mask: np.ndarray | None = None) -> Iterator[pa.Array]:
        """Yield the selected cells of each block as text, in row-major order."""
        column_indices = np.asarray(columns, dtype=int)
        return (block.get_cells(column_indices, rows, self.decimal) for block, rows in self.iter_blocks(row_mask))

    def get_row_cells(self, row: int, columns: Sequence[int]) -> pa.Array:
        return pa.concat_arrays(list(self.iter_cells(columns, np.arange(len(self)) == row)))

    def get_column(self, column: int, row_mask: np.ndarray | None = None) -> pa.Array:
        """Return the cells of `column` as an Arrow array of strings."""
        return pa.chunked_array(self.iter_cells([column], row_mask), pa.string()).combine_chunks()

    def get_strings(self, column: int, row_mask: np.ndarray | None = None) -> list[str]:
        """Return the cells of `column` as Python strings."""
        return self.get_column(column, row_mask).to_pylist()

    @cached_property
    def used_columns(self) -> list[int]:
        """The columns with a name or a value. Spreadsheet programs often export others."""
        return [column for column, name in enumerate(self.header) if name or any(self.get_strings(column))]

    def drop_leading_rows(self, n_rows: int) -> Table:
        blocks = [
            Block(block.get_cells(np.flatnonzero(~block.is_parsed), rows), block.numbers[rows], block.is_parsed)
            if len(rows) < len(block)
            else block
            for block, rows in self.iter_blocks(np.arange(len(self)) >= n_rows)
        ]
        return replace(self, blocks=blocks, line_numbers=self.line_numbers[n_rows:])

    def demote_header(self) -> Table:
        """Return a copy without column names, whose first data row is this table's header."""
        return replace(
            self,
            header=[""] * len(self.header),
            blocks=[Block.from_cells(self.header, len(self.header)), *self.blocks],
            line_numbers=np.r_[self.header_line, self.line_numbers],
            header_line=0,
        )


def trim_cells(cells: list[str]) -> list[str]:
    """Strip the whitespace around each cell, and drop trailing empty cells."""
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def normalise_unicode(text: str) -> str:
    """Convert `text` to NFC and replace no-break spaces, so that ids that look identical compare equal.

    macOS stores accents decomposed, and text copied from web pages has no-break spaces.
    """
    return text if text.isascii() else unicodedata.normalize("NFC", text).replace("\u00a0", " ")
