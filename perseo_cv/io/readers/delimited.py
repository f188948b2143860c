"""Delimited text. The structure is inferred from the first rows, and pyarrow parses the remainder chunk by chunk."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv as arrow_csv

from perseo_cv.data.names import is_id_name
from perseo_cv.data.numerals import (
    NUMERIC_CODE_PATTERN,
    detect_unambiguous_decimal_mark,
    is_missing,
    is_number,
    match_regex,
)
from perseo_cv.errors import InputError
from perseo_cv.io.readers.files import read_text_chunks, translate_read_errors
from perseo_cv.io.readers.table import Block, Row, Table, TableOptions, normalise_unicode
from perseo_cv.io.readers.table_builder import HEAD_ROWS, TableBuilder, read_head

# MaxQuant lists every spectrum of a protein in one cell, which exceeds the csv module's default limit.
MAX_FIELD_SIZE = 1 << 26
MIN_PARSED_COLUMNS = 32  # With fewer numeric columns, storing the table as text takes little memory.
PROBE_CHARACTERS = 1 << 18  # The separator is detected from this much text, or from 30 lines if they are longer.

_LINE_PATTERN = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")


class _TextStream:
    """The text of a file, consumed line by line at first and then chunk by chunk."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self.chunks, self.current_chunk, self.offset = map(normalise_unicode, chunks), "", 0
        self.n_lines_read = 0

    def iter_lines(self) -> Iterator[str]:
        for chunk in self.chunks:
            for match in _LINE_PATTERN.finditer(chunk):
                self.current_chunk, self.offset, self.n_lines_read = chunk, match.end(), self.n_lines_read + 1
                yield match.group()

    def iter_remaining_chunks(self) -> Iterator[str]:
        """Yield the unread text. No chunk ends inside quotes, where a line break is part of the cell."""
        chunk = self.current_chunk[self.offset :] or next(self.chunks, "")
        while chunk:
            while '"' in chunk and chunk.count('"') % 2 and (next_chunk := next(self.chunks, "")):
                chunk += next_chunk
            yield chunk
            chunk = next(self.chunks, "")


def read_delimited(path: Path, options: TableOptions) -> Table:
    """Read the table in a text file. A chunk that pyarrow cannot parse falls back to the slower csv module."""
    if options.separator is not None and len(options.separator) != 1:
        raise InputError(f"separator must be one character, such as ',' or '\\t', got {options.separator!r}.")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FIELD_SIZE))
    with translate_read_errors(path, csv.Error):
        separator = options.separator or _detect_separator(
            _TextStream(read_text_chunks(path, options.encoding)).iter_lines()
        )
        stream = _TextStream(read_text_chunks(path, options.encoding))
        head = read_head(_iter_rows(stream.iter_lines(), 1, separator, path), path, separator, options)
        builder = TableBuilder(head, path)
        is_numeric = _detect_numeric_columns(builder, options)
        decimal, line_number = options.decimal, stream.n_lines_read + 1
        for chunk in stream.iter_remaining_chunks():
            decimal = decimal or _detect_block_decimal_mark(builder.blocks[-1], is_numeric)
            block = _parse_chunk(chunk, separator, is_numeric, decimal, options)
            if block is None and is_numeric.any():
                block = _parse_chunk(chunk, separator, np.zeros_like(is_numeric), decimal, options)
            if block is None:  # The chunk has comments, empty or ragged rows, or multi-line cells.
                lines = _LINE_PATTERN.findall(chunk)
                builder.add_rows(_iter_rows(lines, line_number, separator, path))
                line_number += len(lines)
            else:
                builder.add_block(block, range(line_number, line_number + len(block)))
                line_number += len(block)
    return builder.build_table(separator, decimal, options)


def _create_csv_reader(lines: Iterable[str], separator: str) -> Any:
    if separator == " ":  # Any run of spaces and tabs is one separator, as in the Unix tools that write such files.
        lines = (line.strip().replace("\t", " ") for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _detect_separator(all_lines: Iterator[str]) -> str:
    """Return the separator that gives the most lines an equal width. Ties go to the one that yields more numbers."""
    lines, n_characters = [], 0
    for line in islice((line for line in all_lines if line.strip() and line.lstrip('"')[:1] not in "#!"), HEAD_ROWS):
        lines.append(line)
        if (n_characters := n_characters + len(line)) > PROBE_CHARACTERS and len(lines) >= 30:
            break

    def score_separator(separator: str) -> tuple[int, int]:
        """Count the rows of the modal width, and the numeric cells in the last row."""
        rows = list(_create_csv_reader(lines, separator))
        widths = [len(row) for row in rows if len(row) > 1]
        if not widths or (separator != "\t" and 2 * len(widths) < len(lines)):
            return 0, 0
        modal_width = mode(reversed(widths))
        n_consistent_rows = widths.count(modal_width) + (widths[0] == modal_width - 1)
        return n_consistent_rows, int(is_number(pa.array([cell.strip() for cell in rows[-1]], pa.string())).sum())

    scores = {separator: score_separator(separator) for separator in "\t;,|"}
    if 2 * scores["\t"][0] > len(lines):
        return "\t"
    best = max(scores, key=scores.__getitem__)
    return " " if 2 * scores[best][0] <= len(lines) and score_separator(" ")[0] > scores[best][0] else best


def _iter_rows(lines: Iterable[str], first_line_number: int, separator: str, path: Path) -> Iterator[Row]:
    reader = _create_csv_reader(lines, separator)
    line_number = first_line_number
    for cells in reader:
        # A cell may contain line breaks, but if it also has as many separators as a row, its quote is unterminated.
        if first_line_number + reader.line_num > line_number + 1 and any(
            cell.count(separator) >= len(cells) - 1 and re.search("[\r\n]", cell) for cell in cells
        ):
            raise InputError(
                f"Line {line_number} of {path.name} opens a quote that it does not close. Remove the quote."
            )
        yield Row(line_number, cells)
        line_number = first_line_number + reader.line_num


def _detect_numeric_columns(builder: TableBuilder, options: TableOptions) -> np.ndarray:
    """Return the mask of the columns to parse directly as numbers: numeric in the head, and neither ids nor codes."""
    n_columns = builder.n_columns
    if options.is_sample_table or n_columns < MIN_PARSED_COLUMNS:
        return np.zeros(n_columns, dtype=bool)
    block = max(builder.blocks, key=len)
    cells = block.get_cells(np.arange(n_columns), np.arange(len(block) * 3 // 4, len(block)))
    is_number_cell = is_number(cells) & ~match_regex(cells, NUMERIC_CODE_PATTERN)
    is_parsable = is_number_cell | is_missing(cells, options.missing_tokens)
    is_numeric = is_number_cell.reshape(-1, n_columns).any(axis=0) & is_parsable.reshape(-1, n_columns).all(axis=0)
    is_numeric &= [not (is_id_name(name) or name in options.text_columns) for name in builder.head.column_names]
    is_numeric[:2] = False  # The ids are in the first column, or in the second after row numbers.
    return is_numeric & (is_numeric.sum() >= MIN_PARSED_COLUMNS)


def _detect_block_decimal_mark(block: Block, is_numeric: np.ndarray) -> str | None:
    """Return the decimal mark, if it is unambiguous, of the numeric columns that `block` stores as text."""
    cells = block.get_cells(np.flatnonzero(is_numeric & ~block.is_parsed), np.arange(len(block)))
    return detect_unambiguous_decimal_mark(cells)


def _parse_chunk(
    chunk: str, separator: str, is_numeric: np.ndarray, decimal: str | None, options: TableOptions
) -> Block | None:
    """Parse `chunk` with pyarrow. Return None unless each line is one data row with numbers where `is_numeric`.

    While `decimal` is None, only integers are accepted, since 1.200 may mean 1200.
    """
    if separator == " " and ("  " in chunk or "\t" in chunk):
        return None
    content, names = chunk.encode(), np.arange(len(is_numeric)).astype(str).tolist()
    # pyarrow's integer parser accepts 0x1F. Its slower float parser does not, nor 1.200 under another decimal mark.
    number_type = pa.float64() if decimal or "0x" in chunk or "0X" in chunk else pa.int64()
    column_types = {name: number_type if flag else pa.string() for name, flag in zip(names, is_numeric, strict=True)}
    null_values = {set_case(token) for token in options.missing_tokens for set_case in (str, str.upper, str.title)}
    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(content),
            arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=min(len(content) + 1, 1 << 30)),
            arrow_csv.ParseOptions(delimiter=separator, newlines_in_values=True, ignore_empty_lines=False),
            arrow_csv.ConvertOptions(
                column_types=column_types, null_values=[*null_values, "NaN"], decimal_point=decimal or "\x01"
            ),
        ).combine_chunks()
    except pa.ArrowInvalid:
        return None
    numbers = np.empty((len(table), 0))
    if is_numeric.any():
        numeric_table = table.select(np.flatnonzero(is_numeric).tolist())
        numbers = numeric_table.to_batches()[0].to_tensor(null_to_nan=True).to_numpy()
    text_columns = [column.chunk(0) for column in table.select(np.flatnonzero(~is_numeric).tolist()).columns]
    # A multi-line cell would invalidate the line numbers, and pyarrow does not open a quote that follows a space.
    if '"' in chunk and match_regex(pa.concat_arrays(text_columns), r'^ +"|[\r\n]').any():
        return None
    block = Block.from_columns(text_columns, numbers, is_numeric)
    is_non_empty = ~is_missing(block.text, [""]).reshape(len(block), -1)
    return block if is_non_empty.any(axis=1).all() and not match_regex(text_columns[0], "^[#!]").any() else None
