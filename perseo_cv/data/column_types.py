"""Classification of a DataFrame's columns as numeric or text."""

import numpy as np
import pandas as pd

from perseo_cv.data.names import is_trait_name
from perseo_cv.data.numerals import MISSING_SPELLINGS, as_string_array, is_missing
from perseo_cv.data.undetected import is_undetected, reclassify_undetected_cells


def has_numeric_dtype(frame: pd.DataFrame) -> np.ndarray:
    """Return a mask of the columns whose dtype is real or boolean."""
    return np.array([dtype.kind in "biuf" for dtype in frame.dtypes], dtype=bool)


def is_text_column(frame: pd.DataFrame) -> np.ndarray:
    """Return a mask of the columns that are mostly text, or are boolean while other columns are numeric.

    A numeric column with a few non-numeric entries is not a text column.
    """
    is_text = ~has_numeric_dtype(frame)
    for column_index in np.flatnonzero(is_text):
        is_text[column_index] = _is_mostly_text(frame.iloc[:, column_index])
    is_boolean = np.array([dtype.kind == "b" for dtype in frame.dtypes], dtype=bool)
    return is_text if (is_text | is_boolean).all() else is_text | is_boolean


def parse_column(column: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Return `column` as numbers, with NaN where parsing fails, and the non-null entries that fail to parse."""
    entries = column.astype(object)
    parsed = pd.to_numeric(entries.where(entries.notna(), np.nan), errors="coerce")
    return parsed, entries[parsed.isna().to_numpy() & entries.notna().to_numpy()]


def _is_mostly_text(column: pd.Series) -> bool:
    parsed, unparsed = parse_column(column)
    if unparsed.empty or not is_undetected(as_string_array(unparsed.to_numpy())).any():
        return len(unparsed) > parsed.count()
    cells, is_numeric = as_string_array(column.to_numpy(dtype=object)), parsed.notna().to_numpy()
    is_text = ~is_numeric & ~is_missing(cells, MISSING_SPELLINGS)
    n_numeric, n_text = map(np.sum, reclassify_undetected_cells(cells, is_numeric[:, None], is_text[:, None]))
    return bool(n_text > n_numeric or (not n_numeric and is_trait_name(str(column.name))))
