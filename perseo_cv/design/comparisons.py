"""Evaluating a comparison in a formula: of numbers, of dates, of text for equality, or of ordered categories."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from perseo_cv.design.dates import convert_to_days, is_date_column
from perseo_cv.design.expressions import Labels, as_floats, as_labels, format_level
from perseo_cv.design.formulas import quote_name
from perseo_cv.errors import InputError, build_choice_error, format_list


def compare_operands(training_table: pd.DataFrame, relation: Callable[[Any, Any], Any], *operands: Any) -> Any:
    """Apply `relation` to the two `operands`.

    The order of a column's categories comes from `training_table`, so new samples need not declare it again.
    """
    has_text = any(isinstance(operand, str) for operand in operands)
    if has_text and relation in (operator.eq, operator.ne):
        return relation(*(as_labels(operand).values for operand in operands))
    if any(isinstance(operand, Labels) for operand in operands):
        raise ValueError("a comparison takes a column, not C() of a column")
    columns = [training_table[operand.name] for operand in operands if isinstance(operand, pd.Series)]
    if levels := _find_level_order(columns):
        return relation(*(_rank_levels(operand, levels) for operand in operands))
    if columns and all(map(is_date_column, columns)):
        return relation(*map(convert_to_days, operands))
    if has_text and (text_columns := [column for column in columns if not _has_only_numbers(column)]):
        name, level = str(text_columns[0].name), next(operand for operand in operands if isinstance(operand, str))
        raise InputError(
            f"The levels of {name!r} have no order, so they cannot be compared with <, <=, > or >=. Name the levels "
            f"with == or !=, as in I({quote_name(name)} != {level!r}), and join several with | or &; or make the "
            "column an ordered pandas Categorical."
        )
    return relation(*map(as_floats, operands))


def _find_level_order(columns: list[pd.Series]) -> list[str]:
    """Return the levels of the ordered categories among `columns`, or an empty list if they need none."""
    orders = {
        tuple(map(format_level, column.cat.categories))
        for column in columns
        if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered
    }
    if not orders:
        return []
    if all(_has_only_numbers(column) or is_date_column(column) for column in columns):
        # Numbers and dates have an order of their own, which also covers values between the categories.
        categories = pd.Series(next(iter(orders)))
        numbers = convert_to_days(categories) if is_date_column(categories) else pd.to_numeric(categories, "coerce")
        if (np.diff(numbers) > 0).all():
            return []
    if len(orders) > 1:
        raise InputError(
            f"{format_list(repr(column.name) for column in columns)} have different categories or orders, so they "
            "cannot be compared. Give them the same categories."
        )
    return list(orders.pop())


def _rank_levels(operand: Any, levels: list[str]) -> np.ndarray:
    """Return the index in `levels` of each value of `operand`, a column or a constant."""
    labels = as_labels(operand).values
    ranks = pd.Index(levels).get_indexer(labels)
    if (ranks < 0).any():
        category = f"level of {operand.name}" if isinstance(operand, pd.Series) else "level"
        raise build_choice_error(category, labels[ranks < 0][0], levels)
    return ranks


def _has_only_numbers(column: pd.Series) -> bool:
    return column.dtype.kind in "biuf" or bool(pd.to_numeric(column.astype(str), errors="coerce").notna().all())
