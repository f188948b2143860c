"""The layout of a table, which is determined before its values are parsed: id columns, value columns, excluded rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from perseo_cv.data.undetected import UndetectedCells
from perseo_cv.errors import InputError, build_choice_error, format_option
from perseo_cv.io.readers.formats import Format, Quantity
from perseo_cv.io.readers.table import TableOptions

MAX_LOG_INTENSITY = 64  # No intensity reaches 2**64, so a larger value is not on a log scale.
GENERIC_FORMAT = Format(tool="", signature=(), quantities=())


@dataclass(frozen=True, kw_only=True)
class MatrixOptions(TableOptions):
    """The options of `read` that split a file into cells, and those that interpret the cells as a matrix."""

    samples_in_rows: bool
    samples_in_columns: bool
    kind: str
    layer: str | None
    id_column: str | None
    annotation: Sequence[str]
    is_per_sample_file: bool = False  # The table is one of several single-sample files to be joined.


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The roles of a table's rows and columns, by index. A field left at its default is inferred from the cells."""

    tool: str = ""
    format: Format = GENERIC_FORMAT
    quantity: Quantity = Quantity("", "{}")  # noqa: RUF009 (it is a tuple)
    id_columns: tuple[int, ...] = ()
    value_columns: dict[int, str] | None = None  # Sample names by column index.
    sample_id_columns: tuple[int, ...] = ()  # In a long table, the columns that identify each row's sample.
    fraction_columns: tuple[int, ...] = ()  # In a long table, the column of the fractions that are summed.
    excluded_rows: np.ndarray | None = None  # Mask of the rows that are not features.
    covariates: dict[str, np.ndarray] = field(default_factory=dict)
    missing_metadata: tuple[str, ...] = ()  # The format's placeholders for missing feature annotation.

    @property
    def zero_is_missing(self) -> bool:
        return self.format.zero_is_missing and self.quantity.kind != "count"

    @property
    def lists_value_columns(self) -> bool:
        """Whether `value_columns` is final. Columns that match only a catch-all pattern may still be metadata."""
        return self.value_columns is not None and not (self.format.signature and self.quantity.is_catch_all)

    def convert_values(self, values: np.ndarray, undetected: UndetectedCells) -> str:
        """Apply the format's zero convention and divisor to `values` and `undetected` in place, and return the kind."""
        if self.format.writes_integers and (values % 1 > 0).any():
            advice = f"If the point separates thousands, specify {format_option('decimal', ',')}."
            raise InputError(f"{self.tool} writes integers, but the file has {values[values % 1 > 0][0]}. {advice}")
        if self.zero_is_missing:
            values[values == 0] = np.nan
        if self.quantity.divisor != 1:
            values /= self.quantity.divisor
            undetected.limits[:] /= self.quantity.divisor
        # Log intensities are between 1 and `MAX_LOG_INTENSITY`, and some log ratios are negative.
        is_linear_scale = self.format.may_be_linear_scale and not (values < 0).any()
        is_linear_scale = is_linear_scale and bool(((values < 1) | (values > MAX_LOG_INTENSITY)).any())
        return "positive" if is_linear_scale else self.quantity.kind

    @property
    def notes(self) -> list[str]:
        details = f", layer {self.quantity.name!r}" if self.quantity.name else ""
        if self.quantity.divisor != 1:
            details += f", divided by {self.quantity.divisor:g}"
        if self.zero_is_missing:
            details += "; zeros are missing values"
        return [f"Read as {self.tool}{details}."] if self.tool else []


def resolve_layer(layer: str | None, layer_names: Sequence[str]) -> str:
    """Return the element of `layer_names` that matches `layer` case-insensitively, or the first if `layer` is None."""
    if layer is None:
        return layer_names[0]
    if (match := next((name for name in layer_names if name.casefold() == layer.casefold()), None)) is None:
        raise build_choice_error("layer", layer, layer_names)
    return match
