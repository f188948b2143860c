"""Parsing the `contrast` or `term` argument of a test into hypotheses, each with a full and a null design."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import linalg

from perseo_cv.design.basis import has_constant
from perseo_cv.design.design import Design
from perseo_cv.design.expressions import as_labels
from perseo_cv.design.terms import INTERCEPT, ModelMatrix
from perseo_cv.errors import InputError, build_choice_error, format_count, format_list
from perseo_cv.numerics.arrays import Bools, Floats

_CONTRAST_FORMS = "[column, tested, reference], the name of a column or coefficient, or a weight for each coefficient"
# A smoother is tested as a linear term, and again with each of these numbers of columns of its penalised basis added.
_SMOOTHER_BASIS_SIZES = (2, 6)


@dataclass(frozen=True, eq=False)
class Hypothesis:
    """A null hypothesis, as a pair of nested designs."""

    label: str
    full_design: ModelMatrix
    null_design: ModelMatrix
    tested_columns: Floats
    """(n_samples, n_columns): the columns of the tested terms, without the interactions that contain those terms."""
    contrast_rows: Floats | None = None
    """(2, n_columns): the two rows of the full design that are compared, tested then reference. None if joint."""
    effect_multiplier: float = 1.0
    """The requested effect over that between `contrast_rows`, which for a slope are two standard deviations apart."""
    nonlinear_variants: tuple[Hypothesis, ...] = ()
    """For a smoother, which this hypothesis treats as linear: the same hypothesis with more basis columns."""

    @property
    def is_joint(self) -> bool:
        """Whether whole terms are tested jointly, so that there is no single effect."""
        return self.contrast_rows is None


def parse_hypotheses(design: Design, contrast: Any, term: str | None) -> list[Hypothesis]:
    """Return the hypotheses that `contrast` or `term` specifies. A factor's name gives one for each pair of levels."""
    if term is not None:
        if contrast is not None:
            raise InputError(f"Pass either contrast or term, not both: got contrast={contrast!r} and term={term!r}.")
        return [_build_term_hypothesis(design, term)]
    if contrast is None:
        if len(design.fixed_variables) != 1:
            choices = (
                format_list(design.fixed_variables, 20) or "no variables, so run select_families again with a design"
            )
            raise InputError(f"Specify the contrast to test: {_CONTRAST_FORMS}. The design has {choices}.")
        contrast = design.fixed_variables[0]
    if isinstance(contrast, str):
        return _build_named_hypotheses(design, contrast)
    if isinstance(contrast, Mapping | pd.Series):
        return [_build_weighted_hypothesis(design, _order_weights(design, dict(contrast.items())))]
    items = list(contrast) if np.iterable(contrast) else []
    if items and all(isinstance(item, Real) for item in items):
        return [_build_weighted_hypothesis(design, items)]
    if len(items) == 1 and isinstance(items[0], str):
        return _build_named_hypotheses(design, items[0])
    if len(items) == 3 and isinstance(items[0], str):
        return [_build_level_hypothesis(design, *items)]
    raise InputError(f"contrast must be {_CONTRAST_FORMS}, got {contrast!r}.")


def _build_named_hypotheses(design: Design, name: str) -> list[Hypothesis]:
    """Return the hypotheses for the `name` of a factor, a coefficient or a term, in that order of precedence."""
    if _distinguishes_levels(design, name):
        pairs = itertools.combinations(design.levels[name], 2)
        return [_build_level_hypothesis(design, name, tested, reference) for reference, tested in pairs]
    if name in design.columns and not _find_smoother_indices(design, [name]):
        return [_build_coefficient_hypothesis(design, design.columns.index(name))]
    if name in design.term_columns or name in design.fixed_variables:
        return [_build_term_hypothesis(design, name)]
    _reject_random_intercept(design, name)
    raise build_choice_error("column or coefficient", name, dict.fromkeys([*design.fixed_variables, *design.columns]))


def _distinguishes_levels(design: Design, name: str) -> bool:
    """Return whether `name` is a factor whose levels all have their own effect, unlike stage in I(stage > "low")."""
    if name not in design.levels or design.parsed_formula is None:
        return False
    factors, n_levels = design.parsed_formula.factors, len(design.levels[name])
    columns = [labels.values for index, labels in design.factor_labels.items() if name in factors[index].variables]
    return n_levels == 2 or len(set(zip(*columns, strict=True))) >= n_levels


def _reject_random_intercept(design: Design, name: str) -> None:
    intercepts = (term for term in design.model_matrix.random_terms if term.role == "intercept")
    if any(name in (term.name, *term.variables) for term in intercepts):
        raise InputError(
            f"{name!r} is a random intercept, which has a variance but no coefficient to test. See result.variance(), "
            "or make it a fixed term."
        )


def _build_level_hypothesis(design: Design, column: str, tested: object, reference: object) -> Hypothesis:
    """Compare the level `tested` of `column` with `reference`, or with the mean of the other levels if that is None.

    All samples are set to one level and then to the other, so that interactions are averaged over the samples.
    """
    if column not in design.fixed_variables:
        _reject_random_intercept(design, column)
        raise build_choice_error("column of the design", column, design.fixed_variables)
    if column not in design.levels:
        raise InputError(
            f"{column!r} is numeric in the design, so it has no levels to compare. Test its slope with the contrast "
            f"{column!r}, or write C({column}) in the design if its values are groups."
        )
    tested_level = _resolve_level(design, column, tested)
    reference_levels = (
        [_resolve_level(design, column, reference)]
        if reference is not None
        else [level for level in design.levels[column] if level != tested_level]
    )
    if reference_levels == [tested_level]:
        raise InputError(f"The contrast compares {tested_level!r} with itself. Name two levels of {column!r}.")
    covariate_groups = design.table.groupby(list(design.variables), sort=False, dropna=False).ngroup()
    _, first_indices, group_sizes = np.unique(covariate_groups, return_index=True, return_counts=True)
    labels = as_labels(design.table[column].iloc[first_indices]).values

    def compute_mean_row(level: str) -> Floats:
        table = design.table.iloc[first_indices].copy()
        table[column] = table[column].iloc[np.full(len(table), np.argmax(labels == level))].set_axis(table.index)
        return np.average(design.encode_samples(table), axis=0, weights=group_sizes)

    rows = np.array([compute_mean_row(tested_level), np.mean(list(map(compute_mean_row, reference_levels)), axis=0)])
    if np.array_equal(*rows):
        raise InputError(
            f"The design {design.formula!r} gives {tested_level!r} and {format_list(map(repr, reference_levels))} the "
            f"same effect. Compare other levels, or make {column!r} itself a term."
        )
    label = f"{column}: {tested_level} vs {'the rest' if reference is None else reference_levels[0]}"
    interacting = {name for term in design.terms if column in term.variables for name in term.variables} - {column}
    if interacting:
        label += f", averaged over {' and '.join(sorted(interacting))}"
    return _build_contrast_hypothesis(design, label, rows)


def _resolve_level(design: Design, column: str, level: object) -> str:
    for text in (str(level), *as_labels(pd.Series([level]).dropna()).levels):
        if text in design.levels[column]:
            return text
    raise build_choice_error(f"level of {column}", level, design.levels[column])


def _build_coefficient_hypothesis(design: Design, column_index: int) -> Hypothesis:
    values = design.matrix[:, column_index]
    rows = np.tile(design.matrix.mean(axis=0), (2, 1))
    rows[:, column_index] = (1, 0) if np.isin(values, (0, 1)).all() else values.mean() + np.array([0.5, -0.5])
    return _build_contrast_hypothesis(design, design.columns[column_index], rows, is_slope=True)


def _order_weights(design: Design, weights: dict[Any, Any]) -> list[Any]:
    """Return `weights` in the order of the design's columns, with 0 for each coefficient that is not named."""
    for name in weights:
        if name not in design.columns:
            raise build_choice_error("coefficient", name, design.columns)
    return [weights.get(name, 0.0) for name in design.columns]


def _build_weighted_hypothesis(design: Design, weights: list[Any]) -> Hypothesis:
    is_finite = all(isinstance(weight, Real) and np.isfinite(float(weight)) for weight in weights)
    if len(weights) != len(design.columns) or not is_finite or not any(weights):
        raise InputError(
            "A numeric contrast must have one finite weight per coefficient, not all zero. The design has "
            f"{format_count(len(design.columns), 'coefficient')}: {format_list(design.columns, 20)}. Got "
            f"{format_list(weights, 20)}."
        )
    label = " ".join(f"{weight:+g} {name}" for name, weight in zip(design.columns, weights, strict=True) if weight)
    rows = design.matrix.mean(axis=0) + np.outer([0.5, -0.5], np.array(weights, float))
    return _build_contrast_hypothesis(design, label.removeprefix("+"), rows, is_slope=True)


def _build_contrast_hypothesis(design: Design, label: str, rows: Floats, is_slope: bool = False) -> Hypothesis:
    """Return the hypothesis that the predictor is equal at the two design `rows`, (2, n_columns).

    If `is_slope`, the rows are rescaled so that their largest difference in a covariate is two standard deviations.
    """
    sd = design.matrix.std(axis=0)
    is_covariate = np.array([not np.isin(column, (-1, 0, 1)).all() for column in design.matrix.T]) & (sd > 0)
    multiplier = float(np.max(np.abs(rows[0] - rows[1])[is_covariate] / (2 * sd[is_covariate]), initial=0.0))
    multiplier = multiplier if is_slope and multiplier else 1.0
    rows = rows.mean(axis=0) + (rows - rows.mean(axis=0)) / multiplier
    scales = np.abs(design.matrix).max(axis=0)  # Unscaled, a covariate with large values would dominate the others.
    weights = (rows[0] - rows[1]) / scales
    is_tested = np.abs(weights) > 1e-12 * np.abs(weights).max()
    full_design, is_included = _build_full_design(design, is_tested)
    null_columns = full_design.values / scales[is_included] @ linalg.null_space(weights[None, is_included])
    # In a feature that is missing wherever a column is non-zero, its rounding error would be rescaled into a column.
    null_columns[np.abs(null_columns) < 1e-13] = 0.0
    return Hypothesis(
        label,
        full_design,
        _build_null_design(null_columns, full_design),
        _select_lowest_order_columns(design, is_tested),
        rows[:, is_included],
        multiplier,
    )


def _build_full_design(design: Design, is_tested: Bools) -> tuple[ModelMatrix, Bools]:
    """Return the full design for a test of the columns `is_tested`, and the mask of the columns that it includes.

    An absorbed factor stays absorbed unless it or the intercept is tested.
    """
    model_matrix, is_included = design.model_matrix, np.ones(len(is_tested), bool)
    if design.absorbed_term:
        absorbed_columns = list(design.term_columns[design.absorbed_term])
        if not is_tested[[*absorbed_columns, *design.term_columns[INTERCEPT]]].any():
            is_included[absorbed_columns] = False
            return model_matrix, is_included
    random_terms = () if design.absorbed_term else model_matrix.random_terms
    return ModelMatrix(design.matrix, design.terms, random_terms), is_included


def _build_term_hypothesis(design: Design, name: str) -> Hypothesis:
    """Return the hypothesis that the term `name` has no effect.

    The interactions that contain it are tested with it. Otherwise the test would depend on reference levels.
    """
    term_names = _find_containing_terms(design, name)
    linear, smoother_indices = _build_joint_hypothesis(design, term_names), _find_smoother_indices(design, term_names)
    if smoother_indices:
        expansions = (design.expand_smoothers(smoother_indices, size) for size in _SMOOTHER_BASIS_SIZES)
        designs_by_width = {expanded.matrix.shape[1]: expanded for expanded in expansions}
        variants = (
            _build_joint_hypothesis(expanded, term_names)
            for n_columns, expanded in designs_by_width.items()
            if 2 * n_columns <= len(design.matrix)
        )
        return replace(linear, nonlinear_variants=tuple(variants))
    if linear.full_design.n_columns - linear.null_design.n_columns == 1 or linear.full_design.n_columns == 1:
        column_indices = [index for term_name in term_names for index in design.term_columns[term_name]]
        if len(design.levels.get(name, ())) == 2:
            return _build_named_hypotheses(design, name)[0]
        if len(column_indices) == 1:
            return _build_coefficient_hypothesis(design, column_indices[0])
    return linear


def _build_joint_hypothesis(design: Design, term_names: list[str]) -> Hypothesis:
    """Return the joint hypothesis that `term_names` have no effect. Both designs omit their penalised bases."""
    is_tested = np.zeros(design.matrix.shape[1], bool)
    is_tested[[index for term_name in term_names for index in design.term_columns[term_name]]] = True
    full_design, is_included = _build_full_design(design, is_tested)
    random_terms = tuple(
        term for term in full_design.random_terms if term.role != "smoother" or term.name not in term_names
    )
    full_design = replace(full_design, random_terms=random_terms)
    null_columns = full_design.values[:, ~is_tested[is_included]]
    if (
        design.parsed_formula
        and INTERCEPT not in term_names
        and has_constant(design.matrix)
        and not has_constant(null_columns)
    ):
        null_columns = np.column_stack([np.ones(len(null_columns)), null_columns])
    null_design = _build_null_design(null_columns, full_design)
    return Hypothesis(" + ".join(term_names), full_design, null_design, _select_lowest_order_columns(design, is_tested))


def _select_lowest_order_columns(design: Design, is_tested: Bools) -> Floats:
    """Return all columns of each term that has a tested column and contains no other such term."""
    terms = [term for term in design.terms if is_tested[list(term.columns)].any()]
    lowest = [term for term in terms if not any(frozenset() < other.variables < term.variables for other in terms)]
    return design.matrix[:, [column for term in lowest for column in term.columns]]


def _find_smoother_indices(design: Design, term_names: list[str]) -> set[int]:
    """Return the indices, among the formula's factors, of the smoothers in the terms `term_names`."""
    if (formula := design.parsed_formula) is None:
        return set()
    terms = (term for term in formula.terms if formula.format_term_name(term) in term_names)
    return {index for term in terms for index in term if formula.factors[index].is_smoother}


def _find_containing_terms(design: Design, name: str) -> list[str]:
    """Return the names of the terms that contain the term or variable `name`, including that term itself."""
    formula = design.parsed_formula
    if formula is not None and name != INTERCEPT:
        factors_by_term = {formula.format_term_name(term): set(term) for term in formula.terms}
        for term in formula.terms:
            if name in map(formula.format_term_name, itertools.permutations(term)):
                return [term_name for term_name, factors in factors_by_term.items() if factors >= set(term)]
        if factor_indices := {i for i, factor in enumerate(formula.factors) if name in factor.variables}:
            return [term_name for term_name, factors in factors_by_term.items() if factors & factor_indices]
        # An interaction may be named by its variables: arm:day matches arm:pb(day).
        variables = {variable.strip().strip("`") for variable in name.split(":")}
        if any(term.variables == variables for term in design.terms):
            return [term.name for term in design.terms if term.variables >= variables]
    if name not in design.term_columns:
        _reject_random_intercept(design, name)
        raise build_choice_error("term", name, design.term_columns)
    return [name]


def _build_null_design(columns: Floats, full_design: ModelMatrix) -> ModelMatrix:
    """Return `columns` with the random terms of `full_design`.

    The solver needs at least one coefficient per parameter, so an empty design gets a column of zeros.
    """
    values = columns if columns.shape[1] else np.zeros((len(columns), 1))
    return ModelMatrix(values, random_terms=full_design.random_terms)
