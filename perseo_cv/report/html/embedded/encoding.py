"""Compact JSON encoding of numbers and text for the page's scripts."""

import base64
import gzip
import json
import re
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from perseo_cv.numerics.arrays import Floats

_MAX_EXACT_EXPONENT = 22  # Powers of ten up to 1e22 are exact in float64.
_COLUMN_DIGITS = 6
_THRESHOLD_DIGITS = 3  # A number with at most this many significant digits is a plausible filter threshold.


def compress_json(data: Any) -> str:
    """Serialise `data` as gzipped JSON in base64, which contains no character that is special in HTML."""
    text = json.dumps(data, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), 5, mtime=0)).decode()


@np.errstate(all="ignore")
def round_significant(values: ArrayLike, digits: ArrayLike) -> Floats:
    """Round `values` to `digits` significant digits. Those too large or small to be scaled exactly are unchanged."""
    values = np.asarray(values, float)
    decimals = np.asarray(digits) - 1 - np.floor(np.log10(np.abs(values)))
    power = 10 ** np.abs(decimals)
    rounded = np.where(decimals >= 0, np.round(values * power) / power, np.round(values / power) * power)
    return np.where(np.abs(decimals) <= _MAX_EXACT_EXPONENT, rounded, values)


def round_for_filtering(values: ArrayLike) -> Floats:
    """Round to six significant digits, unless the result is a plausible threshold: 0.04999999 must stay below 0.05."""
    rounded = round_significant(values, _COLUMN_DIGITS)
    return np.where(rounded == round_significant(values, _THRESHOLD_DIGITS), np.asarray(values, float), rounded)


def to_json_list(values: Floats) -> list[Any]:
    """Convert `values` to nested lists. JSON lacks NaN and infinity, which become null and "Infinity"/"-Infinity"."""
    entries = values.astype(object)
    is_integer = (np.abs(values) < 1e15) & (values == np.round(values))
    entries[is_integer] = values[is_integer].astype(np.int64)
    entries[np.isnan(values)] = None
    entries[np.isposinf(values)] = "Infinity"
    entries[np.isneginf(values)] = "-Infinity"
    return entries.tolist()


def encode_number_column(name: str, values: ArrayLike, **metadata: Any) -> dict[str, Any]:
    return {"name": name, "values": to_json_list(round_for_filtering(values)), **metadata}


def encode_text_column(name: str, values: pd.Series | pd.Index, **metadata: Any) -> dict[str, Any]:
    """Dictionary-encode `values` in natural sort order, so that the page can sort by code. Missing values get -1."""
    codes, unique_values = pd.factorize(values)
    texts = np.array([str(value) for value in unique_values], object)
    order = np.array(sorted(range(len(texts)), key=lambda code: _build_natural_sort_key(texts[code])), np.intp)
    codes = np.append(order.argsort(), -1)[codes]
    return {"name": name, "texts": texts[order].tolist(), "codes": codes.tolist(), **metadata}


def _build_natural_sort_key(text: str) -> str:
    """Return a case-insensitive key that compares runs of digits numerically, so that g9 sorts before G10."""
    return re.sub(r"\d+", lambda match: match[0].zfill(20), text.casefold())
