"""Validation of the arguments of plots and reports: a result, or the tables from its `test` and `validate`."""

from collections.abc import Sequence

import pandas as pd

from perseo_cv.errors import InputError, build_choice_error, format_list
from perseo_cv.selection.analysis import Analysis

DEFAULT_ALPHA = 0.05  # Significance threshold for the column padj.
_REQUIRED_COLUMNS = {
    "test": ("baseMean", "log2FoldChange", "pvalue", "padj", "family", "status", "scale", "contrast"),
    "validate": ("family", "n", "log_score", "log_score_mixture", "cv_n", "cv_log_score", "status"),
}


def require_result(result: object) -> None:
    if not isinstance(result, Analysis):
        raise InputError(f"result must be the Result that select_families returns, got a {type(result).__name__}.")


def validate_table(table: object, method_name: str, features: pd.Index | None = None) -> pd.DataFrame:
    """Return `table` if it has the columns that `Result.<method_name>` returns, and no ids outside `features`."""
    if not isinstance(table, pd.DataFrame):
        raise InputError(f"Expected the table that result.{method_name}() returns, got a {type(table).__name__}.")
    if missing_columns := [name for name in _REQUIRED_COLUMNS[method_name] if name not in table.columns]:
        raise InputError(
            f"The table lacks the columns {format_list(missing_columns, 10)}. "
            f"Pass the table that result.{method_name}() returns."
        )
    if features is not None and len(unknown_features := table.index.difference(features, sort=False)):
        raise InputError(
            f"The table has features that this result lacks: {format_list(unknown_features)}. "
            f"Pass the table that this result's {method_name}() returns, with the feature ids as its index."
        )
    return table


def split_by_contrast(
    tests: pd.DataFrame | Sequence[pd.DataFrame], features: pd.Index | None = None
) -> list[tuple[str, pd.DataFrame]]:
    """Validate `tests`, and return the name and the rows of each contrast."""
    tables = [
        validate_table(table, "test", features) for table in (tests if isinstance(tests, list | tuple) else [tests])
    ]
    subtables = [
        (str(name), table[table["contrast"] == name])
        for table in tables
        for name in table["contrast"].dropna().unique()
    ]
    if invalid_names := [name for name, subtable in subtables if not subtable.index.is_unique]:
        raise InputError(
            f"Feature ids are duplicated within a contrast: {format_list(invalid_names)}. "
            "Pass separate tests as a list of tables."
        )
    return subtables


def select_contrast(tests: pd.DataFrame, contrast: str | None) -> tuple[str, pd.DataFrame]:
    """Return the name and the rows of `contrast`, which may be None if `tests` has exactly one contrast."""
    subtables = dict(split_by_contrast(tests))
    if contrast is None and len(subtables) != 1:
        raise InputError(
            f"The table holds {len(subtables)} contrasts. Select one with contrast=: {format_list(subtables, 20)}."
        )
    name = next(iter(subtables)) if contrast is None else contrast
    if name not in subtables:
        raise build_choice_error("contrast", name, subtables)
    subtables[name].attrs = getattr(tests, "attrs", {})
    return name, subtables[name]


def get_effect_label(table: pd.DataFrame) -> str:
    """Return the description of a contrast's column log2FoldChange, from its column scale."""
    return " or ".join(table["scale"].dropna().unique()) or "effect"
