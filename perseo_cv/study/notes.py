"""The notes in a run's summary that describe how its input was interpreted."""

from collections.abc import Iterator

import numpy as np
from scipy import special

from perseo_cv.data.kinds import COUNT, Kind
from perseo_cv.data.values import ValueSummary
from perseo_cv.design.dates import suggest_date_trend
from perseo_cv.design.design import Design
from perseo_cv.design.expressions import MAX_DISCRETE_VALUES, is_numeric
from perseo_cv.design.formulas import quote_name
from perseo_cv.design.terms import ModelMatrix
from perseo_cv.errors import format_count, format_list, format_option, inflect
from perseo_cv.numerics.arrays import Floats
from perseo_cv.study.folds import Resampling

MIN_INFORMATIVE_UNITS = 12  # With fewer independent samples or groups, families are seldom distinguishable.
# Size factors are reported as associated with a term if its F-test and its effect on them pass both thresholds.
SIZE_FACTOR_ALPHA = 0.01
MIN_SIZE_FACTOR_FOLD_CHANGE = 1.1


def describe_values(kind: Kind, summary: ValueSummary, n_entries: int, models_detection: bool) -> Iterator[str]:
    """Yield notes on the kind, and on the numbers of rounded and of missing values."""
    yield f"Kind: {kind.name} ({kind.description})."
    if kind is COUNT and (n_rounded := summary.n_non_integers):
        predicate = inflect(n_rounded, "was not a whole number, and was", "were not whole numbers, and were")
        yield f"{format_count(n_rounded, 'value')} {predicate} rounded to the nearest count."
    if n_missing := n_entries - summary.n_observed:
        handling = "" if models_detection else f"; {inflect(n_missing, 'it', 'each')} is left out for its feature only"
        verb = inflect(n_missing, "is", "are")
        yield f"{n_missing:,} of {format_count(n_entries, 'value')} {verb} missing{handling}."


def describe_designs(designs: dict[str, Design]) -> Iterator[str]:
    """Yield a note on the design of mu, and on each other design that is not only an intercept."""
    for parameter, design in designs.items():
        if design.parsed_formula is None:
            yield f"Design of {parameter}: the given matrix, with columns {format_list(design.columns, 10)}."
        elif design.variables or parameter == "mu":
            codings = "; ".join(_describe_codings(design)) or "An intercept alone"
            yield f"Design of {parameter}: {design.formula}. {codings}."


def describe_new_groups(design: ModelMatrix) -> Iterator[str]:
    """Yield, for each random intercept, how many samples of a new cohort are in a group from training."""
    for term in design.random_terms:
        if term.role == "intercept":
            n_new = np.count_nonzero(term.level_indices == term.n_levels - 1)
            n_known = len(term.level_indices) - n_new
            yield (
                f"{format_count(n_known, 'sample')} {inflect(n_known, 'is', 'are')} of a {term.name} that training "
                f"had, and {inflect(n_known, 'uses', 'use')} its effect. "
                f"{n_new:,} {inflect(n_new, 'has', 'have')} another or none, and the effect is integrated out."
            )


def describe_size_factor_confounding(log_size_factors: Floats, design: Design) -> Iterator[str]:
    """Yield a note on the terms associated with the size factors, which a change in most features would also cause."""

    def fit_least_squares(columns: np.ndarray) -> tuple[Floats, int]:
        matrix = np.column_stack([np.ones(len(log_size_factors)), columns])
        coefficients, _, rank, _ = np.linalg.lstsq(matrix, log_size_factors, rcond=None)
        return matrix @ coefficients, int(rank)

    full_fit, full_rank = fit_least_squares(design.matrix)
    residual_df, full_rss = len(log_size_factors) - full_rank, np.sum((log_size_factors - full_fit) ** 2)
    associated_terms = []
    for term in design.terms:
        reduced_fit, reduced_rank = fit_least_squares(np.delete(design.matrix, term.columns, axis=1))
        if residual_df < 1 or (fold_change := np.exp(np.ptp(full_fit - reduced_fit))) < MIN_SIZE_FACTOR_FOLD_CHANGE:
            continue
        # The F-test, using the beta distribution of the ratio of the residual sums of squares.
        rss_ratio = full_rss / np.sum((log_size_factors - reduced_fit) ** 2)
        if special.betainc(residual_df / 2, (full_rank - reduced_rank) / 2, rss_ratio) < SIZE_FACTOR_ALPHA:
            associated_terms.append(f"{term.name} ({fold_change:.1f}-fold)")
    if associated_terms:
        yield (
            f"The size factors follow the design: they differ with {format_list(associated_terms)}. That is taken for "
            "depth or loading, and removed. If most features truly change, pass your own offset, or "
            f"{format_option('offset', None)}."
        )


def describe_resampling(resampling: Resampling, description: str, n_units: int, unit_noun: str) -> Iterator[str]:
    """Yield notes on the scheme, unscored samples and a small study size. `unit_noun` is "sample" or "group"."""
    yield f"Cross-validation: {description}."
    if n_inestimable := len(resampling.inestimable_ids):
        yield (
            f"{format_count(n_inestimable, 'sample')} {inflect(n_inestimable, 'has', 'have')} a level that "
            f"{inflect(n_inestimable, 'its', 'their')} training samples lack, and "
            f"{inflect(n_inestimable, 'is', 'are')} unscored: {format_list(resampling.inestimable_ids)}."
        )
    if n_never_held_out := len(resampling.never_held_out_ids):
        verb = inflect(n_never_held_out, "is", "are")
        yield (
            f"{format_count(n_never_held_out, 'sample')} {verb} never held out, and {verb} unscored: "
            f"{format_list(resampling.never_held_out_ids)}."
        )
    if n_units < MIN_INFORMATIVE_UNITS:
        yield (
            f"With only {format_count(n_units, unit_noun)}, the data can tell little about any one feature's family. "
            "Read the shares over all features, and expect few decisive choices."
        )


def _describe_codings(design: Design) -> Iterator[str]:
    """Yield a clause on the encoding of each factor and random intercept of `design`, and on each numeric range."""
    assert design.parsed_formula is not None
    for factor_index, factor in enumerate(design.parsed_formula.factors):
        if labels := design.factor_labels.get(factor_index):
            coding = f"reference {labels.levels[0]}" if labels.coding == "treatment" else f"{labels.coding} coding"
            level_count = format_count(len(labels.levels), "level")
            hint = f"; {suggest_date_trend(factor.label)}" if factor.label in design.date_factors else ""
            yield f"{factor.label} is a factor with {level_count} ({format_list(labels.levels)}; {coding}{hint})"
        elif factor.is_smoother:
            yield f"{factor.label} is a curve, whose smoothness each feature learns"
        elif factor.label not in design.variables:
            yield f"{factor.label} is numeric"
        else:
            values = sorted(design.table[factor.label].astype(float).unique())
            may_be_categorical = 2 * len(values) <= len(design.table) and all(value.is_integer() for value in values)
            hint = f" (its values are {format_list((f'{value:g}' for value in values), MAX_DISCRETE_VALUES)}; "
            hint += f"if they are groups, write C({quote_name(factor.label)}))"
            yield f"{factor.label} is numeric, with one slope{hint if may_be_categorical else ''}"
    for name in design.fixed_variables:
        if name not in design.levels and is_numeric(column := design.table[name]):
            yield f"{name} ranges from {column.min():g} to {column.max():g}"
    for term in design.model_matrix.random_terms:
        if term.role == "intercept":
            yield f"{term.name} is a random intercept with {format_count(term.n_levels - 1, 'group')}"
