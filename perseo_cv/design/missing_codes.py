"""Detecting codes for a missing value, such as -999, in numeric covariates.

Distance alone cannot identify one, because doses and concentrations span orders of magnitude. A value must also be
written as such codes are.
"""

import ast
import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from perseo_cv.design.expressions import MAX_DISCRETE_VALUES, format_level, is_numeric
from perseo_cv.design.formulas import Formula, is_call_to, quote_name
from perseo_cv.errors import InputError, format_list, inflect
from perseo_cv.numerics.arrays import Bools, Floats, Ints

# Nines (99, -999, 999.9), their neighbours in surveys (98, 997), and other repeated digits (-666, 8888).
_DISTINCTIVE_CODE_PATTERN = re.compile(r"-?(9{2,}(\.9+)?|9+[78]|([678])\3{2,})")
_CODE_PATTERN = re.compile(rf"{_DISTINCTIVE_CODE_PATTERN.pattern}|-?9|-(77|88|10*)")
# A code is further from the other values than this many times their range.
MIN_GAP_TO_RANGE_RATIO = 2
# A positive code exceeds the other values by more than this factor, unlike 99 among percentages from 95.
MIN_CODE_TO_MAXIMUM_RATIO = 1.5
# The group sizes of a designed variable, such as a time point, differ by at most this factor.
MAX_GROUP_SIZE_RATIO = 2


def reject_missing_codes(formula: Formula, table: pd.DataFrame, training_table: pd.DataFrame | None = None) -> None:
    """Raise InputError if a column of `table` that `formula` uses as a number has a code for a missing value.

    New samples are compared with `training_table` too, whose own values are never codes.
    """
    for name in _iter_checked_variables(formula):
        if not is_numeric((table if training_table is None else training_table)[name]):
            continue
        column = pd.to_numeric(table[name], errors="coerce").astype(float)
        training_values = np.empty(0) if training_table is None else training_table[name].to_numpy(float)
        values, counts = np.unique(np.append(column, training_values), return_counts=True)
        if not np.isfinite(values).all():  # Text and infinite values have their own errors.
            continue
        codes = np.setdiff1d(_find_codes(values, counts), training_values)
        if len(entries := column[column.isin(codes)]):
            others, n_entries = np.setdiff1d(values, codes), len(entries)
            examples = format_list(f"{format_level(value)} in {sample}" for sample, value in entries.items())
            raise InputError(
                f"{name!r} has {examples}, far from its other values ({others[0]:g} to {others[-1]:g}), as a code for "
                f"a missing value is. If {inflect(n_entries, 'it is', 'they are')} missing, leave "
                f"{inflect(n_entries, 'that entry', 'those entries')} of the sample table empty (NaN). If "
                f"{inflect(n_entries, 'it is', 'they are')} real, write I({quote_name(name)}) in place of "
                f"{quote_name(name)} in the formula{'' if training_table is None else ' of the training run'}."
            )


def _iter_checked_variables(formula: Formula) -> Iterator[str]:
    """Yield the variables of `formula`, except those that are only categories and those declared real by I(x)."""
    nodes = [node for factor in formula.factors for node in ast.walk(factor.tree)]
    first_arguments = [(node, node.args[0]) for node in nodes if isinstance(node, ast.Call) and node.args]
    declared_real = {name.id for call, name in first_arguments if is_call_to(call, "I") and isinstance(name, ast.Name)}
    categorical = {name for call, name in first_arguments if is_call_to(call, "C", "factor", "relevel")}
    for node in nodes:
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Eq | ast.NotEq):
            categorical |= {node.left, *node.comparators}
    numeric = {node.id for node in nodes if isinstance(node, ast.Name) and node not in categorical}
    yield from (name for name in formula.fixed_variables if name in numeric - declared_real)


def _find_codes(values: Floats, counts: Ints) -> Floats:
    """Return the codes among the sorted, distinct `values`, which occur `counts` times."""
    is_balanced = counts.min() > 1 and counts.max() <= MAX_GROUP_SIZE_RATIO * counts.min()
    is_candidate = _match_values(_DISTINCTIVE_CODE_PATTERN if is_balanced else _CODE_PATTERN, values)
    candidates, others = values[is_candidate], values[~is_candidate]
    if len(others) < 2:
        return candidates[:0]
    gaps = np.maximum(others[0] - candidates, candidates - others[-1])
    positives = others[others > 0]
    # A dilution series, such as 1, 3, 9, has no gap on the log scale.
    max_ratio = np.max(positives[1:] / positives[:-1], initial=MIN_CODE_TO_MAXIMUM_RATIO)
    continues_series = (candidates > 0) & (candidates <= others[-1] * max_ratio)
    is_code = (gaps > MIN_GAP_TO_RANGE_RATIO * np.ptp(others)) & ~continues_series
    if others[0] >= 0:  # The sign is evidence too, but -1 or -10 can be a time before the first of a few visits.
        is_isolated = (gaps > np.median(np.diff(others))) & (len(others) > MAX_DISCRETE_VALUES)
        is_code |= (candidates < 0) & (is_isolated | _match_values(_DISTINCTIVE_CODE_PATTERN, candidates))
    return candidates[is_code]


def _match_values(pattern: re.Pattern[str], values: Floats) -> Bools:
    return np.array([bool(pattern.fullmatch(f"{value:.15g}")) for value in values], dtype=bool)
