"""Recognising and parsing dates among the covariates. The year must come first, because 03/04/2021 is ambiguous."""

from typing import Any

import numpy as np
import pandas as pd

from perseo_cv.design.formulas import quote_name
from perseo_cv.errors import InputError, format_list

_YEAR_FIRST_PATTERN = r"\d{4}[-/]\d\d"
_ANY_DATE_PATTERN = r"\d{4}-(?:0\d|1[012])$|\d{1,4}[-/. ](?:\d\d?|[^\W\d]{3,9})[-/. ]\d{2,4}(?:$|[ T])"
_UTC_OFFSET_PATTERN = r"(:\d\d(?:\.\d+)?) ?(?:Z|[+-][\d:]+)$"


def is_date_column(column: pd.Series) -> bool:
    """Return whether every entry of `column` is a date, or text in any common date format."""
    return column.dtype.kind not in "biuf" and bool(
        column.drop_duplicates().astype(str).str.match(_ANY_DATE_PATTERN).all()
    )


def convert_to_days(dates: Any) -> np.ndarray:
    """Return the days since 1970-01-01 of `dates`, a column or a single date. A time of day is a fraction.

    The offset from UTC is ignored, so that a local midnight equals the same date without a time zone.
    """
    column = pd.Series(dates)
    texts = column.astype(str).str.replace(_UTC_OFFSET_PATTERN, r"\1", regex=True)
    parsed = pd.to_datetime(
        texts.where(texts.str.match(_YEAR_FIRST_PATTERN)), format="ISO8601", errors="coerce", utc=True
    )
    if parsed.isna().any():
        source = "the formula" if column.name is None else f"the column {column.name!r}"
        raise InputError(
            f"Dates must be written as YYYY-MM-DD, but {source} has {format_list(texts[parsed.isna()].unique(), 3)}."
        )
    return ((parsed - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)).to_numpy(dtype=np.float64)


def match_datetime_dtype(column: pd.Series, training_column: pd.Series) -> pd.Series:
    """Return `column` in the resolution and time zone of `training_column`, if both have datetimes."""
    if not all(isinstance(series.array, pd.arrays.DatetimeArray) for series in (column, training_column)):
        return column
    if column.dt.tz and training_column.dt.tz:
        column = column.dt.tz_convert(training_column.dt.tz)
    return column.dt.as_unit(training_column.dt.unit)  # As numbers, datetimes count units of their resolution.


def suggest_date_trend(name: str) -> str:
    """Return the advice on how to fit the date column `name` as a number."""
    return f"for a trend over time, write days({quote_name(name)})"
