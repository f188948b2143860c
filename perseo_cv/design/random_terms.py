"""Building the random intercepts and smoothers of a formula, and checking that their variances are identifiable."""

import ast
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from perseo_cv.data.sample_table import flag_missing_entries
from perseo_cv.design.expressions import Labels, TransformState, as_labels, reject_misspelt_levels
from perseo_cv.design.formulas import Factor, Formula
from perseo_cv.design.psplines import evaluate_penalised_basis
from perseo_cv.design.terms import RandomTerm
from perseo_cv.errors import InputError
from perseo_cv.numerics.arrays import Floats


def build_random_intercepts(
    formula: Formula, training_table: pd.DataFrame, table: pd.DataFrame
) -> Iterator[RandomTerm]:
    """Yield the random intercepts of the samples in `table`.

    A sample whose group is missing, or is not in `training_table`, gets the last level, which denotes a new group.
    """
    for names in formula.groupings:
        training_groups = _build_group_index(training_table, names).unique().sort_values()
        groups = table.reindex(columns=list(names))
        level_indices, has_group = np.full(len(table), -1), ~flag_missing_entries(groups).any(axis=1)
        level_indices[has_group] = training_groups.get_indexer(_build_group_index(groups[has_group], names))
        n_levels, ones = len(training_groups) + 1, np.ones((len(table), 1))
        yield RandomTerm(":".join(names), frozenset(names), "intercept", level_indices % n_levels, n_levels, ones)


def _build_group_index(table: pd.DataFrame, names: Sequence[str]) -> pd.MultiIndex:
    return pd.MultiIndex.from_arrays([as_labels(table[name]).values for name in names])


def evaluate_smoother_basis(factor: Factor, linear_column: Floats, state: TransformState) -> Floats:
    """Return the penalised basis of the smoother `factor`, whose value is `linear_column`, (n_samples, 1)."""
    return evaluate_penalised_basis(state[ast.dump(factor.tree)], linear_column[:, 0])


def build_smoother_terms(
    formula: Formula, values: Sequence[Labels | Floats], state: TransformState
) -> Iterator[RandomTerm]:
    """Yield the penalised basis of each term with a smoother. An interaction has separate effects for each level."""
    for term in formula.terms:
        smoothed_variables = frozenset(
            name for i in term if formula.factors[i].is_smoother for name in formula.factors[i].variables
        )
        if not smoothed_variables:
            continue
        level_indices, n_levels, columns = np.zeros(1, np.intp), 1, np.ones((1, 1))
        for index in term:
            factor, value = formula.factors[index], values[index]
            if isinstance(value, Labels):
                level_indices = level_indices * len(value.levels) + pd.Index(value.levels).get_indexer(value.values)
                n_levels *= len(value.levels)
            elif factor.is_smoother:
                columns = columns * evaluate_smoother_basis(factor, value, state)
            else:
                raise InputError(f"A smoother can interact with factors only, and {factor.label} is numeric.")
        variables = frozenset(name for index in term for name in formula.factors[index].variables)
        level_indices = np.broadcast_to(level_indices, len(columns)).copy()
        yield RandomTerm(
            formula.format_term_name(term), variables, "smoother", level_indices, n_levels, columns, smoothed_variables
        )


def validate_random_intercepts(formula: Formula, table: pd.DataFrame, matrix: Floats) -> None:
    """Reject a random intercept that is confounded with the residuals, the fixed terms in `matrix`, or another one."""
    terms = list(build_random_intercepts(formula, table, table))
    for term in terms:
        for name in sorted(term.variables):
            reject_misspelt_levels(table[name], "Use one spelling per group, and distinct names for distinct groups.")
        if (n_groups := term.n_levels - 1) == len(table):
            raise InputError(
                f"Every sample has a different {term.name}, so (1 | {term.name}) is confounded with the residual "
                "variance. Remove it."
            )
        if n_groups <= matrix.shape[1]:
            indicators = np.eye(n_groups)[term.level_indices]
            scaled = matrix / np.abs(matrix).max(axis=0)
            if np.abs(indicators - scaled @ np.linalg.lstsq(scaled, indicators)[0]).max() < 1e-6:
                raise InputError(
                    f"The fixed terms of {formula.text!r} already fit a separate mean for every {term.name}, so the "
                    f"variance of (1 | {term.name}) cannot be estimated. It needs several groups with the same values "
                    "of those terms."
                )
    for first, second in itertools.combinations(terms, 2):
        if is_nested(first, second) and is_nested(second, first):
            raise InputError(f"(1 | {first.name}) and (1 | {second.name}) have the same groups. Remove one of them.")


def is_nested(inner: RandomTerm, outer: RandomTerm) -> bool:
    """Return whether each group of `inner` lies within one group of `outer`."""
    pair_codes = inner.level_indices * outer.n_levels + outer.level_indices
    return len(np.unique(pair_codes)) == len(np.unique(inner.level_indices))


def find_outermost_intercept(terms: Sequence[RandomTerm]) -> RandomTerm | None:
    """Return the random intercept that is nested in no other. Among crossed ones, return that with the most groups."""
    intercepts = [term for term in terms if term.role == "intercept"]
    outer = [
        term for term in intercepts if not any(is_nested(term, other) for other in intercepts if other is not term)
    ]
    return max(outer, key=lambda term: (term.n_levels, term.name), default=None)
