"""Left-censored table cells such as <LOD, ND or <0.05, in files and in DataFrames.

A cell is either a keyword (<LOD, ND), whose detection limit is unknown, or a bound (<0.05), which states the limit.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
import pyarrow as pa

from perseo_cv.data.names import DETECTION_LIMIT, contains_trait_name
from perseo_cv.data.numerals import (
    LESS_THAN_PATTERN,
    as_string_array,
    is_number,
    match_regex,
    parse_numbers,
    strip_less_than,
)
from perseo_cv.errors import InputError, format_count, format_list, format_option, inflect

MIN_INTEGER_VALUES = 5  # Fewer measurements than this can all be integers by coincidence.
# Identifies the note on undetected cells, in singular or plural, for the reader that joins per-sample files.
UNDETECTED_NOTE_SUFFIX = f"in the annotation {DETECTION_LIMIT!r}."

_LIMIT_PATTERN = r"(l?lo[dq]|m?dl|(detection|quantification) limit|limit of (detection|quantification))"
_BELOW_LIMIT_PATTERN = rf"({LESS_THAN_PATTERN}|below[ _]?){_LIMIT_PATTERN}|bl?lo[dq]|blq|bql|bdl"
_NOT_DETECTED_PATTERN = r"n\.? ?d\.?|not[ _]detected|undetected"


@dataclass(frozen=True)
class UndetectedCells:
    """The row index, column index and detection limit of each undetected cell. The limit is inf for a keyword."""

    rows: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=int))
    columns: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=int))
    limits: np.ndarray = field(default_factory=lambda: np.empty(0))
    may_be_level: np.ndarray = field(default_factory=lambda: np.empty(0, dtype=bool))
    """Whether the cell could also be the level of a factor, as ND and <18 could."""

    @classmethod
    def from_cells(cls, cells: pa.Array, rows: np.ndarray, columns: np.ndarray, limits: np.ndarray) -> UndetectedCells:
        """Select the `cells` whose entry in `limits` is not NaN."""
        has_limit = ~np.isnan(limits)
        may_be_level = match_regex(cells.filter(has_limit), rf"(?i)^({_NOT_DETECTED_PATTERN}|{LESS_THAN_PATTERN}\d+)$")
        return cls(rows[has_limit], columns[has_limit], limits[has_limit], may_be_level)

    @classmethod
    def concatenate(cls, blocks: Sequence[UndetectedCells]) -> UndetectedCells:
        """Concatenate the undetected cells of several `blocks` of one table."""
        return cls(*map(np.concatenate, zip(*(vars(block).values() for block in (cls(), *blocks)), strict=True)))

    def __len__(self) -> int:
        return len(self.limits)

    def transpose(self) -> UndetectedCells:
        return replace(self, rows=self.columns, columns=self.rows)


def is_undetected(cells: pa.Array) -> np.ndarray:
    """Return a mask of the `cells` that are a keyword such as <LOD, or a bound such as <0.05 or <0,05."""
    return _is_keyword(cells) | _is_bound(cells)


def is_limit_name(cells: pa.Array) -> np.ndarray:
    """Return a mask of the `cells` that name an assay limit, such as <LOD or >ULOQ. Only measurements do."""
    return match_regex(cells, rf"(?i)^({_BELOW_LIMIT_PATTERN}|(>=?|\x{{2265}}|above)\s*u?lo[dq])$")


def parse_detection_limits(cells: pa.Array, decimal: str) -> np.ndarray:
    """Return the detection limit of each cell: the number of a bound, inf for a keyword, and otherwise NaN."""
    limits, is_bound = np.where(_is_keyword(cells), np.inf, np.nan), _is_bound(cells)
    limits[is_bound], _ = parse_numbers(strip_less_than(cells.filter(is_bound)), decimal, ())
    return limits


def find_undetected_cells(frame: pd.DataFrame) -> UndetectedCells:
    """Find the undetected cells of `frame`. A limit may have a decimal comma, unless that could separate thousands."""
    string_columns = np.flatnonzero([dtype.kind in "OU" for dtype in frame.dtypes])
    if not len(string_columns):
        return UndetectedCells()
    cells = as_string_array(frame.iloc[:, string_columns].to_numpy(dtype=object))
    flat_indices = np.flatnonzero(is_undetected(cells))
    cells, (rows, columns) = cells.take(flat_indices), np.divmod(flat_indices, len(string_columns))
    point_limits, comma_limits = parse_detection_limits(cells, "."), parse_detection_limits(cells, ",")
    limits = np.where(match_regex(cells, ","), np.where(np.isnan(point_limits), comma_limits, np.nan), point_limits)
    return UndetectedCells.from_cells(cells, rows, string_columns[columns], limits)


def reclassify_undetected_cells(
    cells: pa.Array, is_numeric: np.ndarray, is_text: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the masks `is_numeric` and `is_text`, each (n_rows, n_columns), with undetected cells reclassified.

    `cells` is in row-major order. A cell that names a limit counts as numeric. One such as ND or <18 counts as numeric
    if its column has a numeric cell, and otherwise as neither.
    """
    undetected_mask, limit_mask = np.zeros_like(is_text), np.zeros_like(is_text)
    text_cells = cells.filter(is_text.ravel())
    undetected_mask[is_text], limit_mask[is_text] = is_undetected(text_cells), is_limit_name(text_cells)
    is_numeric = is_numeric | limit_mask
    return is_numeric | (undetected_mask & is_numeric.any(axis=0)), is_text & ~undetected_mask & ~limit_mask


def reject_ambiguous_columns(
    values: np.ndarray,
    undetected: UndetectedCells,
    column_names: Collection[str],
    listed_ids: Collection[str],
    *,
    samples_in_rows: bool,
) -> None:
    """Raise InputError for columns in which ND or <18 could be a factor level of a covariate or of annotation.

    `values` has the layout of the table. A column is ambiguous if it precedes or follows all typical measurement
    columns, and none of those has cells of the same form; or, with samples in rows, if its name has a word such as
    "age". A column in `listed_ids`, the ids of the sample table, is never ambiguous.
    """
    if not undetected.may_be_level.any():
        return

    def flag_columns(cell_mask: np.ndarray) -> np.ndarray:
        return np.bincount(undetected.columns[cell_mask], minlength=len(column_names)) > 0

    n_numbers, has_fractions = (~np.isnan(values)).sum(axis=0), (np.floor(values) < values).any(axis=0)
    is_typical = n_numbers > 0
    if samples_in_rows and 2 * has_fractions.sum() > is_typical.sum():
        is_typical &= has_fractions | (n_numbers < MIN_INTEGER_VALUES)
    is_outside = np.logical_xor(np.maximum.accumulate(is_typical), np.maximum.accumulate(is_typical[::-1])[::-1])
    is_ambiguous = np.array([samples_in_rows and contains_trait_name(name) for name in column_names])
    for form_mask in (np.isinf(undetected.limits) & undetected.may_be_level, np.isfinite(undetected.limits)):
        if not (is_typical & flag_columns(form_mask)).any():
            is_ambiguous |= is_outside & flag_columns(form_mask)
    has_only_possible_levels = flag_columns(undetected.may_be_level) & ~flag_columns(~undetected.may_be_level)
    is_ambiguous &= has_only_possible_levels & ~pd.Index(column_names).isin(listed_ids)
    if is_ambiguous.any():
        alternative = f"put them in the table given as {format_option('samples')}" if samples_in_rows else "drop them"
        raise InputError(
            "Some columns have cells such as ND or <18, which may be undetected values or the levels of a factor: "
            f"{format_list(pd.Index(column_names)[is_ambiguous])}. If they are not measurements, name them in "
            f"{format_option('annotation')} when reading the file, or {alternative}. If they are, write those cells as "
            "<LOD, or with decimals, as in <5.0."
        )


def add_detection_limits(annotation: pd.DataFrame, undetected: UndetectedCells) -> tuple[pd.DataFrame, list[str]]:
    """Return `annotation` with a column of each feature's largest limit, if any cell is undetected, and notes.

    `undetected.rows` are feature indices. An input column named `DETECTION_LIMIT` is always renamed, because it would
    be mistaken for these limits.
    """
    notes = []
    if DETECTION_LIMIT in annotation.columns:
        new_name = f"own_{DETECTION_LIMIT}"
        while new_name in annotation.columns:
            new_name = f"own_{new_name}"
        annotation = annotation.rename(columns={DETECTION_LIMIT: new_name})
        notes.append(
            f"The annotation {DETECTION_LIMIT!r} was renamed {new_name!r}, and is not used as a limit of detection."
        )
    if n_cells := len(undetected):
        limits, is_bound = np.full(len(annotation), np.nan), np.isfinite(undetected.limits)
        np.fmax.at(limits, undetected.rows[is_bound], undetected.limits[is_bound])
        limits[undetected.rows[np.isnan(limits[undetected.rows])]] = np.inf
        annotation = annotation.assign(**{DETECTION_LIMIT: limits})
        n_features = np.count_nonzero(~np.isnan(limits))
        notes.append(
            f"{format_count(n_cells, 'cell')} of {format_count(n_features, 'feature')} "
            f"{inflect(n_cells, 'was', 'were')} read as undetected. "
            f"{inflect(n_cells, 'Its limit is', 'Their limits are')} {UNDETECTED_NOTE_SUFFIX}"
        )
    return annotation, notes


def _is_keyword(cells: pa.Array) -> np.ndarray:
    return match_regex(cells, rf"(?i)^({_BELOW_LIMIT_PATTERN}|{_NOT_DETECTED_PATTERN})$")


def _is_bound(cells: pa.Array) -> np.ndarray:
    is_bound = match_regex(cells, rf"^{LESS_THAN_PATTERN}.*\d")
    is_bound[is_bound] = is_number(strip_less_than(cells.filter(is_bound)))
    return is_bound
