"""The design of one distribution parameter: its matrix, and the learned state that encodes new samples identically."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from perseo_cv.data.ids import argsort_ids
from perseo_cv.data.sample_table import describe_missing_entries, flag_missing_entries, select_variables
from perseo_cv.design.comparisons import compare_operands
from perseo_cv.design.dates import is_date_column, match_datetime_dtype, suggest_date_trend
from perseo_cv.design.expressions import (
    MAX_DISCRETE_VALUES,
    Comparator,
    InterceptSpanningBasis,
    Labels,
    TransformState,
    as_labels,
    evaluate_factor,
    is_numeric,
    reject_misspelt_levels,
)
from perseo_cv.design.formulas import Factor, Formula, quote_name
from perseo_cv.design.missing_codes import reject_missing_codes
from perseo_cv.design.random_terms import (
    build_random_intercepts,
    build_smoother_terms,
    evaluate_smoother_basis,
    validate_random_intercepts,
)
from perseo_cv.design.terms import INTERCEPT, ModelMatrix, RandomTerm, Term
from perseo_cv.errors import InputError, build_choice_error, format_count, format_list

MAX_COLUMNS = 2_000
MAX_ENTRIES = 200_000_000
# A column is redundant if its residual on the earlier columns is at most this fraction of its norm, as in R's lm.
RANK_TOLERANCE = 1e-7
# A factor with at least this many levels is fitted faster as level indices than as indicator columns.
MIN_LEVELS_TO_ABSORB = 20

# A factor within a column name from formulaic, such as f0, f1[T.2] or C(f1, contr.sum)[S.0].
_ENCODED_FACTOR_PATTERN = re.compile(r"(?:C\()?f(\d+)(?:, contr\.\w+\))?(?:\[(\w\.)?(\d+)\])?")


@dataclass(frozen=True, eq=False, repr=False)
class Design:
    """A design matrix, with the variables and the formula from which it was built."""

    matrix: np.ndarray  # (n_samples, n_columns)
    columns: tuple[str, ...]
    terms: tuple[Term, ...]
    table: pd.DataFrame
    """The variables, with one row per sample."""
    levels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """The levels, as text, of each variable used as a factor, with the reference first. Other variables are numeric."""
    parsed_formula: Formula | None = None
    """None for a user-supplied matrix."""
    factor_labels: dict[int, Labels] = field(default_factory=dict)
    """The formula's categorical factors, by their index in `Formula.factors`."""
    transform_state: TransformState = field(default_factory=dict)
    absorbed_term: str | None = None
    """The name of the term that fits store as level indices instead of columns."""
    comparison_function: Callable[..., Any] = compare_operands
    """Evaluates the formula's comparisons, given `table`. Only a result that an earlier version saved has another."""

    @property
    def comparator(self) -> Comparator:
        return partial(self.comparison_function, self.table)

    @property
    def formula(self) -> str | None:
        return None if self.parsed_formula is None else self.parsed_formula.text

    @property
    def variables(self) -> tuple[str, ...]:
        return tuple(self.table.columns)

    @property
    def fixed_variables(self) -> tuple[str, ...]:
        """The variables, except those that only define the groups of a random intercept."""
        return self.variables if self.parsed_formula is None else self.parsed_formula.fixed_variables

    @property
    def date_factors(self) -> list[str]:
        """The date columns that are factors, with a level for each date."""
        labels = [factor.label for factor in self.parsed_formula.factors] if self.parsed_formula else []
        return [name for name in self.levels if name in labels and is_date_column(self.table[name])]

    @property
    def term_columns(self) -> dict[str, tuple[int, ...]]:
        """The column indices of each term, by name."""
        return {term.name: term.columns for term in self.terms}

    @cached_property
    def model_matrix(self) -> ModelMatrix:
        """The model matrix of the samples in `table`."""
        has_random_terms = self.parsed_formula and (
            self.parsed_formula.groupings or any(factor.is_smoother for factor in self.parsed_formula.factors)
        )
        if has_random_terms or self.absorbed_term:
            return self.build_model_matrix(self.table)
        return ModelMatrix(self.matrix, self.terms)

    def encode_samples(self, table: pd.DataFrame) -> np.ndarray:
        """Return the design matrix of the samples in `table`, using this design's levels, knots and centres."""
        if self.parsed_formula is None:
            return _as_numeric_matrix(self._select_complete_covariates(table))
        return _materialise_formula(self.parsed_formula, self._evaluate_factors(table), len(table))[0]

    def build_model_matrix(self, table: pd.DataFrame) -> ModelMatrix:
        """Return the model matrix of the samples in `table`: their encoded columns, and the random terms."""
        if (formula := self.parsed_formula) is None:
            return ModelMatrix(self.encode_samples(table), self.terms)
        values = self._evaluate_factors(table)
        random_terms = [
            *build_random_intercepts(formula, self.table, table),
            *build_smoother_terms(formula, values, self.transform_state),
        ]
        for term in formula.terms:
            if formula.format_term_name(term) == self.absorbed_term and isinstance(labels := values[term[0]], Labels):
                level_indices, ones = pd.Index(labels.levels).get_indexer(labels.values), np.ones((len(table), 1))
                variables = frozenset(formula.factors[term[0]].variables)
                random_terms.append(
                    RandomTerm(self.absorbed_term, variables, "fixed", level_indices, len(labels.levels), ones)
                )
                formula = replace(formula, terms=tuple(other for other in formula.terms if other != term))
        matrix, _, terms = _materialise_formula(formula, values, len(table))
        return ModelMatrix(matrix, terms, tuple(sorted(random_terms, key=lambda term: (-term.n_levels, term.name))))

    def build_fold_model_matrix(self, train_indices: np.ndarray) -> ModelMatrix:
        """Return the model matrix of all samples, with knots and centres learned only from `train_indices`."""
        if not self.transform_state or self.parsed_formula is None:
            return self.model_matrix
        try:
            state = _learn_transform_state(self.parsed_formula, self.table.iloc[train_indices], self.comparator)
            return replace(self, transform_state=state).build_model_matrix(self.table)
        except InputError:
            # The training samples have too few distinct values for the basis. Their matrix is then rank-deficient for
            # any knots, and held-out samples outside its row space are unscored, like those with an unseen level.
            return self.model_matrix

    def expand_smoothers(self, factor_indices: set[int], max_columns: int) -> Design:
        """Return a design in which each smoother in `factor_indices` has up to `max_columns` more fixed columns.

        These are the first columns of its penalised basis.
        """
        assert self.parsed_formula is not None
        values = self._evaluate_factors(self.table)
        for index, (factor, value) in enumerate(zip(self.parsed_formula.factors, values, strict=True)):
            if index in factor_indices and not isinstance(value, Labels):
                n_columns = min(max_columns, len(np.unique(value)) - 2)
                penalised_basis = evaluate_smoother_basis(factor, value, self.transform_state)
                values[index] = np.hstack([value, penalised_basis[:, :n_columns]])
        matrix, columns, terms = _materialise_formula(self.parsed_formula, values, len(self.table))
        return replace(self, matrix=matrix, columns=columns, terms=terms)

    def compute_strata(self) -> list[np.ndarray]:
        """Return the integer codes that stratify folds: one array per factor, and per covariate with few values."""
        max_distinct = 2 if self.parsed_formula is None else MAX_DISCRETE_VALUES
        numeric = [column for name, column in self.table[list(self.fixed_variables)].items() if name not in self.levels]
        columns = [labels.values for labels in self.factor_labels.values()]
        columns += [column.to_numpy() for column in numeric if 1 < column.nunique() <= max_distinct]
        return [np.unique(column, return_inverse=True)[1] for column in columns]

    def _select_complete_covariates(self, table: pd.DataFrame) -> pd.DataFrame:
        table = select_variables(table, self.fixed_variables)
        if (is_missing := flag_missing_entries(table)).any():
            raise InputError(f"Covariates are missing: {describe_missing_entries(table, is_missing)}. Fill them in.")
        return table

    def _evaluate_factors(self, table: pd.DataFrame) -> list[Labels | np.ndarray]:
        """Evaluate each factor of the formula at the samples in `table`."""
        assert self.parsed_formula is not None
        numeric = [name for name in self.fixed_variables if is_numeric(self.table[name]) and name not in self.levels]
        table = _convert_numeric_columns(self._select_complete_covariates(table), numeric)
        for name in self.fixed_variables:
            table[name] = match_datetime_dtype(table[name], self.table[name])
        return [
            self._match_training_encoding(
                index, factor, evaluate_factor(factor, table, self.transform_state, self.comparator)
            )
            for index, factor in enumerate(self.parsed_formula.factors)
        ]

    def _match_training_encoding(self, index: int, factor: Factor, value: Labels | np.ndarray) -> Labels | np.ndarray:
        """Convert `value` to the type and levels that the factor at `index` had in the training samples."""
        if index not in self.factor_labels:
            if isinstance(value, Labels):
                return _as_numeric_matrix(pd.DataFrame({factor.label: value.values}))
            return value
        training_labels = self.factor_labels[index]
        values = (value if isinstance(value, Labels) else as_labels(value[:, 0])).values
        if new_levels := sorted(set(values) - set(training_labels.levels)):
            raise InputError(
                f"{factor.label} has levels that are not in the training samples: {format_list(new_levels)}. They "
                "cannot be predicted: drop those samples, or use the training levels "
                f"{format_list(training_labels.levels, 20)}."
            )
        return replace(training_labels, values=values)

    def __repr__(self) -> str:
        return f"<Design {self.formula or '(given matrix)'}: {format_list(self.columns)}>"


def build_design(formula: Formula | None, table: pd.DataFrame) -> Design:
    """Build and validate a design from `table`, which has no missing values. Without `formula` it is the matrix."""
    if formula is None:
        terms = tuple(Term(name, (index,)) for index, name in enumerate(table.columns))
        _validate_column_count(dict.fromkeys(table.columns, 1), len(table))
        design = Design(_as_numeric_matrix(table), tuple(table.columns), terms, table)
    else:
        design = _build_formula_design(formula, table)
    _require_full_rank(design)
    if formula is not None:
        validate_random_intercepts(formula, table, design.matrix)
    return design


def choose_absorbed_factor(design: Design) -> str | None:
    """Return the name of the factor with the most levels, among those that can be absorbed, or None.

    Such a factor has at least `MIN_LEVELS_TO_ABSORB` levels and is in no other term, and the design has an intercept.
    """
    if (formula := design.parsed_formula) is None or () not in formula.terms:
        return None
    occurrences = [name for term in formula.terms for index in term for name in formula.factors[index].variables]
    level_counts = {
        formula.factors[index].label: len(labels.levels)
        for index, labels in design.factor_labels.items()
        if (index,) in formula.terms and all(occurrences.count(name) == 1 for name in formula.factors[index].variables)
    }
    eligible = (name for name in sorted(level_counts) if level_counts[name] >= MIN_LEVELS_TO_ABSORB)
    return max(eligible, key=level_counts.__getitem__, default=None)


def _convert_numeric_columns(table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Return a copy of `table` in which the columns `names` have numeric dtypes."""
    table = table.copy()
    for name in (name for name in names if table[name].dtype.kind not in "biuf"):
        parsed = pd.to_numeric(table[name].astype(object), errors="coerce")
        if parsed.isna().any():
            raise InputError(
                f"The column {name!r} must be numeric, but contains "
                f"{format_list(table[name][parsed.isna()].unique(), 3)}. Correct it, or use it as a factor in a "
                "formula."
            )
        table[name] = parsed
    return table


def _as_numeric_matrix(table: pd.DataFrame) -> np.ndarray:
    matrix = np.ascontiguousarray(_convert_numeric_columns(table, list(table.columns)).to_numpy(dtype=np.float64))
    if not (is_finite := np.isfinite(matrix).all(axis=0)).all():
        raise InputError(f"The design has infinite values in {format_list(table.columns[~is_finite])}. Correct them.")
    return matrix


def _learn_transform_state(formula: Formula, table: pd.DataFrame, compare: Comparator) -> TransformState:
    state: TransformState = {}
    for factor in formula.factors:
        evaluate_factor(factor, table, state, compare)
    return state


def _build_formula_design(formula: Formula, table: pd.DataFrame) -> Design:
    if not formula.factors:
        return Design(*_materialise_formula(formula, [], len(table)), table, parsed_formula=formula)
    _validate_level_spellings(formula, table)
    reject_missing_codes(formula, table)
    compare = partial(compare_operands, table)
    state = _learn_transform_state(formula, table.iloc[argsort_ids(table.index)], compare)
    values = [evaluate_factor(factor, table, state, compare) for factor in formula.factors]
    labels_by_index = {index: value for index, value in enumerate(values) if isinstance(value, Labels)}
    levels = {name: as_labels(table[name]).levels for name in formula.fixed_variables if not is_numeric(table[name])}
    for index, labels in labels_by_index.items():
        factor = formula.factors[index]
        _validate_levels(factor, labels)
        if factor.label in table:
            _reject_numbers_as_text(table[factor.label], labels.levels)
        if np.array_equal(labels.values, as_labels(table[factor.variables[0]]).values):
            levels[factor.variables[0]] = labels.levels
    widths = [len(value.levels) if isinstance(value, Labels) else value.shape[1] for value in values]
    column_counts = {formula.format_term_name(term): math.prod(widths[i] for i in term) for term in formula.terms}
    _validate_column_count(column_counts, len(table))
    matrix, columns, terms = _materialise_formula(formula, values, len(table))
    return Design(matrix, columns, terms, table, levels, formula, labels_by_index, state)


def _materialise_formula(
    formula: Formula, values: list[Labels | np.ndarray], n_samples: int
) -> tuple[np.ndarray, tuple[str, ...], tuple[Term, ...]]:
    """Return the design matrix, its column names and its terms, given the `values` of the formula's factors.

    formulaic does the encoding. It receives only generated names (f0, f1, ...) and integer levels, never user text.
    """
    if not values:
        return np.ones((n_samples, 1)), (INTERCEPT,), formula.build_terms([(0,)])
    from formulaic import FactorValues
    from formulaic import Formula as FormulaicFormula

    data, bases, sources = {}, {}, []
    for index, value in enumerate(values):
        name = f"f{index}"
        if isinstance(value, Labels):
            codes = pd.Index(value.levels).get_indexer(value.values)
            data[name] = pd.Categorical.from_codes(codes, categories=range(len(value.levels)))
            name = name if value.coding == "treatment" else f"C({name}, contr.{value.coding})"
        elif value.shape[1] == 1:
            data[name] = np.asarray(value)[:, 0]
        else:
            columns = dict(enumerate(np.asarray(value).T, start=1))
            spans_intercept = isinstance(value, InterceptSpanningBasis)
            bases[name] = FactorValues(columns, kind="numerical", spans_intercept=spans_intercept, drop_field=1)
        sources.append(name)

    def restore_label(match: re.Match[str]) -> str:
        label, value = formula.factors[int(match[1])].label, values[int(match[1])]
        if match[3] is None:
            return label
        return f"{label}[{match[2] or ''}{value.levels[int(match[3])] if isinstance(value, Labels) else match[3]}]"

    encoder: Any = FormulaicFormula([":".join(sources[i] for i in term) or "1" for term in formula.terms])
    table = pd.DataFrame(data, index=range(n_samples))
    encoded = encoder.get_model_matrix(table, context=bases, output="numpy", na_action="ignore")
    spec = encoded.model_spec
    return (
        np.array(encoded, dtype=np.float64, order="C"),
        tuple(_ENCODED_FACTOR_PATTERN.sub(restore_label, name) for name in spec.column_names),
        formula.build_terms(spec.term_indices.values()),
    )


def _validate_level_spellings(formula: Formula, table: pd.DataFrame) -> None:
    """Reject levels that differ only in case or spaces, except in a bare C(x), which declares them distinct."""
    for factor in formula.factors:
        if factor.is_bare_categorical:
            continue
        for name in factor.variables:
            advice = f"Use one spelling per level, or write C({quote_name(name)}) if they do differ."
            reject_misspelt_levels(table[name], advice)


def _validate_levels(factor: Factor, labels: Labels) -> None:
    """Require that the reference level occurs, and at least one other level."""
    observed_levels = sorted(set(labels.values))
    if labels.levels[0] not in observed_levels:
        raise build_choice_error(f"level in {factor.label}:", labels.levels[0], observed_levels)
    if len(observed_levels) == 1:
        raise InputError(
            f"{factor.label} is {observed_levels[0]!r} in every sample, so it has no effect to fit. Remove it."
        )


def _reject_numbers_as_text(column: pd.Series, levels: tuple[str, ...]) -> None:
    """Reject a mostly numeric text column: one non-numeric entry would silently turn every number into a level."""
    if isinstance(column.dtype, pd.CategoricalDtype) or len(levels) <= MAX_DISCRETE_VALUES:
        return
    parsed = pd.to_numeric(pd.Series(levels).str.replace(",", "."), errors="coerce")
    if parsed.count() > MAX_DISCRETE_VALUES and 2 * parsed.count() > len(levels) and not (parsed % 1 == 0).all():
        non_numeric = [level for level, number in zip(levels, parsed, strict=True) if pd.isna(number)]
        raise InputError(
            f"The column {column.name!r} is mostly numbers, but contains text: "
            f"{format_list(map(repr, non_numeric or levels), 3)}. "
            f"Make it numeric, with missing values empty; or write C(`{column.name}`) if its values are groups."
        )


def _validate_column_count(column_counts: dict[str, int], n_samples: int) -> None:
    """Reject an empty or oversized design, given an upper bound on the number of columns of each term."""
    limit = min(MAX_COLUMNS, MAX_ENTRIES // n_samples)
    if not column_counts:
        raise InputError("The design matrix has no columns. Use '~ 1' for an intercept alone.")
    if sum(column_counts.values()) > limit:
        widest = max(column_counts, key=column_counts.__getitem__)
        raise InputError(
            f"The design would have about {sum(column_counts.values())} columns, most from {widest}; "
            f"the limit for {format_count(n_samples, 'sample')} is {limit}. Use fewer terms or levels."
        )


def _require_full_rank(design: Design) -> None:
    """Reject a design that has no residual degrees of freedom or is rank-deficient, naming the terms involved."""
    n_samples, n_columns = design.matrix.shape
    subject = f"The design {design.formula!r}" if design.formula else "The design matrix"
    date_advice = "".join(
        f" {name} has dates, which are a factor with a level for each date: {suggest_date_trend(name)}."
        for name in design.date_factors
    )
    if n_columns >= n_samples:
        widest = max(design.terms, key=lambda term: len(term.columns))
        raise InputError(
            f"{subject} has {format_count(n_columns, 'column')} ({len(widest.columns)} from {widest.name}) for only "
            f"{format_count(n_samples, 'sample')}, which leaves no residual degrees of freedom. Use more samples or "
            "fewer terms, and check that no term is confounded with another, is an id, or is a number stored as text."
            f"{date_advice}"
        )
    scales = np.abs(design.matrix).max(axis=0)
    r_factor = np.asarray(np.linalg.qr(design.matrix / np.where(scales > 0, scales, 1), mode="r"))
    norms = np.linalg.norm(r_factor, axis=0)
    redundant_indices = np.flatnonzero(np.abs(np.diag(r_factor)) <= RANK_TOLERANCE * norms)
    if not len(redundant_indices):
        return
    index = int(redundant_indices[0])
    if not scales[index]:
        raise InputError(
            f"{subject} cannot be fitted: its column {design.columns[index]} is zero in every sample, as when a "
            "combination of levels never occurs. Remove the term, or merge its factors into one column."
            f"{date_advice}"
        )
    weights = np.linalg.solve(r_factor[:index, :index], r_factor[:index, index]) * norms[:index] / norms[index]
    collinear_indices = {index, *np.flatnonzero(np.abs(weights) > math.sqrt(RANK_TOLERANCE))}
    terms = [term.name for term in design.terms if collinear_indices.intersection(term.columns)]
    if len(terms) > 2:
        terms = [term for term in terms if term != INTERCEPT]
    raise InputError(
        f"{subject} has confounded terms: {format_list(terms, 10)}. The column {design.columns[index]} is a linear "
        "combination of the others, so their effects are not identifiable. Remove one term; if one is nested in "
        f"another, as donors in conditions, make the nested one a random intercept, as in (1 | donor).{date_advice}"
    )
