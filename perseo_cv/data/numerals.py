"""Exact, vectorised parsing of numbers and missing values from Arrow arrays of table cells."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as arrow

from perseo_cv.errors import InputError, build_choice_error, format_option

# Lower-case spellings of a missing value in any column.
MISSING_SPELLINGS = ("", "na", "n/a", "#n/a", "<na>", "nan", "null")
# The additional spellings can be factor levels of a covariate, so they mean missing only in a numeric column.
MISSING_NUMBER_SPELLINGS = (
    *MISSING_SPELLINGS,
    "-nan",
    "n.a.",
    "#na",
    "none",
    "missing",
    "-",
    "--",
    "\u2013",
    "\u2014",
    ".",
    "?",
)

# Digit strings that would lose their leading zeros or last digits as floats.
NUMERIC_CODE_PATTERN = r"^0\d+$|^\d{16,}$"
LESS_THAN_PATTERN = r"(<=?|\x{2264})\pZ*"  # The prefix of a detection limit.

_DIGIT_GROUP_SEPARATORS = " '\u2019\u00a0\u202f\u2009"
_THOUSANDS_SEPARATOR = {".": ",", ",": "."}  # By decimal mark.


def as_string_array(entries: np.ndarray) -> pa.Array:
    """Return `entries` in row-major order as stripped strings, with "" for each entry that is not a string."""
    return pa.array([entry.strip() if isinstance(entry, str) else "" for entry in entries.ravel()], pa.string())


def match_regex(cells: pa.Array, pattern: str) -> np.ndarray:
    """Return a mask of the `cells` that contain a match of the regular expression `pattern`."""
    return arrow.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False)


def is_number(cells: pa.Array) -> np.ndarray:
    """Return a mask of the `cells` that are numbers under either decimal mark."""
    return match_regex(cells, _build_number_pattern(".")) | match_regex(cells, _build_number_pattern(","))


def is_missing(cells: pa.Array, spellings: Sequence[str]) -> np.ndarray:
    """Return a mask of the `cells` that equal one of the lower-case `spellings`, ignoring case."""
    return arrow.is_in(arrow.utf8_lower(cells), pa.array(spellings, pa.string())).to_numpy(zero_copy_only=False)


def clear_missing_cells(cells: pa.Array, spellings: Sequence[str]) -> pa.Array:
    """Replace the `cells` that equal one of the lower-case `spellings` with an empty string."""
    return arrow.if_else(is_missing(cells, spellings), "", cells) if spellings else cells


def strip_less_than(cells: pa.Array) -> pa.Array:
    """Strip a leading <, <= or ≤ from `cells`, which leaves the number of a bound such as <0.05."""
    return arrow.utf8_ltrim(cells, "<=\u2264 \u00a0\u202f\u2009")


def parse_numbers(cells: pa.Array, decimal: str, missing_spellings: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """Return `cells` as floats with NaN for missing, and the indices of the cells that are neither of the two."""
    missing_mask = is_missing(cells, missing_spellings)
    if missing_mask.any():
        cells = arrow.if_else(missing_mask, None, cells)
    if decimal == ".":
        with suppress(pa.ArrowInvalid):  # Fast path for numbers that need no normalisation.
            return cells.cast(pa.float64()).to_numpy(zero_copy_only=False), np.empty(0, dtype=int)
    is_valid = match_regex(cells.fill_null(""), _build_number_pattern(decimal))
    separator_pattern = f"[{_THOUSANDS_SEPARATOR[decimal]}{_DIGIT_GROUP_SEPARATORS}]"
    normalised = arrow.replace_substring_regex(arrow.if_else(is_valid, cells, None), separator_pattern, "")
    normalised = arrow.replace_substring(arrow.replace_substring(normalised, ",", "."), "\u2212", "-")
    return normalised.cast(pa.float64()).to_numpy(zero_copy_only=False), np.flatnonzero(~is_valid & ~missing_mask)


def validate_decimal_mark(decimal: str | None) -> None:
    """Raise InputError unless `decimal` is None, a point or a comma."""
    if decimal is not None and decimal not in _THOUSANDS_SEPARATOR:
        raise build_choice_error("decimal mark", decimal, map(repr, _THOUSANDS_SEPARATOR))


def detect_unambiguous_decimal_mark(cells: pa.Array) -> str | None:
    """Return the decimal mark if a number, or a bound such as <0,05, is valid under only one mark; else None."""
    candidates = _select_non_digit_cells(cells)
    valid_with_point = match_regex(candidates, _build_number_pattern("."))
    valid_with_comma = match_regex(candidates, _build_number_pattern(","))
    if not (valid_with_point != valid_with_comma).any():
        return None
    return "." if valid_with_point.sum() >= valid_with_comma.sum() else ","


def infer_decimal_mark(blocks: Iterable[pa.Array], separator: str, source: str, other_mark: str | None = None) -> str:
    """Infer the decimal mark from `blocks` of cells and the field `separator`, or raise InputError naming `source`.

    Only numbers such as 1,234 and 1.234 are valid under both marks. They get the usual mark for `separator`, unless
    that differs from `other_mark`, the mark of the file's other columns.
    """
    ambiguous_examples: dict[str, str] = {}  # By the mark that they contain.
    suggests_grouping = False
    for cells in blocks:
        if detected_mark := detect_unambiguous_decimal_mark(cells):
            return detected_mark
        candidates = _select_non_digit_cells(cells)
        is_valid = match_regex(candidates, _build_number_pattern("."))
        for mark in _THOUSANDS_SEPARATOR:
            if len(ambiguous_cells := candidates.filter(is_valid & match_regex(candidates, f"[{mark}]"))):
                ambiguous_examples.setdefault(mark, ambiguous_cells[0].as_py())
                # A program that writes 12.000 as 12 also writes 1.200 as 1.2, unless 1.200 means 1200.
                has_trailing_zero = match_regex(ambiguous_cells, "0$").any()
                suggests_grouping |= bool(has_trailing_zero and match_regex(cells, r"^[1-9]\d{0,2}$").any())
    default_mark = "," if separator == ";" else "."
    suggests_grouping |= other_mark not in (None, default_mark)
    if not ambiguous_examples or (set(ambiguous_examples) == {default_mark} and not suggests_grouping):
        return default_mark if ambiguous_examples else "."
    if set(ambiguous_examples) == {","} and separator == ",":
        return "."
    raise InputError(
        f"In {source}, {next(iter(ambiguous_examples.values()))!r} may have a decimal mark or a thousands separator, "
        f"and no other number resolves the ambiguity. Pass {format_option('decimal', '.')} or "
        f"{format_option('decimal', ',')}."
    )


def _build_number_pattern(decimal: str) -> str:
    integer_part = rf"(\d+|[1-9]\d{{0,2}}([{_THOUSANDS_SEPARATOR[decimal]}{_DIGIT_GROUP_SEPARATORS}]\d{{3}})+)"
    return rf"(?i)^[-+\x{{2212}}]?(({integer_part}([{decimal}]\d*)?|[{decimal}]\d+)(e[-+]?\d+)?|inf|infinity)$"


def _select_non_digit_cells(cells: pa.Array) -> pa.Array:
    """Return the `cells` that are not only digits, and so may contain a decimal mark, without any leading <."""
    return strip_less_than(cells.filter(arrow.invert(arrow.ascii_is_decimal(cells))))
