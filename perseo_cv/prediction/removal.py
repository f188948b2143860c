"""Removal of terms from the design of every parameter, by holding them at their average over the training samples."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from perseo_cv.design.design import RANK_TOLERANCE, Design
from perseo_cv.design.terms import HIDDEN, INTERCEPT, ModelMatrix, RandomTerm, Term
from perseo_cv.errors import InputError, build_choice_error, format_list, format_option, inflect
from perseo_cv.fitting.observations import Observations
from perseo_cv.numerics.arrays import Bools, Floats
from perseo_cv.selection.analysis import Analysis
from perseo_cv.study.cohorts import Cohort
from perseo_cv.study.study import Study

# Averaging an interaction encodes every pair of a retained and a removed value. This limits the size of that matrix.
_MAX_CROSS_JOIN_ENTRIES = 100_000_000


@dataclass(frozen=True)
class TermRemoval:
    """The parsed `remove=` option: variables, with all terms that use them, and single terms such as an interaction."""

    variables: frozenset[str]
    terms: frozenset[str]
    hidden_mask: tuple[bool, ...]
    """Whether each hidden factor is removed."""

    @classmethod
    def from_names(cls, names: str | Iterable[str] | None, analysis: Analysis) -> Self:
        """Look up `names` in the designs. Raise `InputError` if one is unknown or confounded with a retained term."""
        study, hidden_names = analysis.study, analysis.hidden.columns
        designs = list(dict.fromkeys(study.designs.values()))
        terms_by_name = {term.name: term for design in designs for term in design.terms if term.name != INTERCEPT}
        design_variables = dict.fromkeys(name for design in designs for name in design.variables)
        intercepts = [
            term for design in designs for term in design.model_matrix.random_terms if term.role == "intercept"
        ]
        terms_by_name |= {term.name: Term(term.name, (), term.variables) for term in intercepts}
        terms_by_factors = {frozenset(name.split(":")): term for name, term in terms_by_name.items()}
        variables, terms, hidden_mask = set(), set(), np.zeros(len(hidden_names), bool)
        for name in _parse_names(names):
            if name in design_variables:
                variables.add(name)
            elif len(hidden_names) and name in (HIDDEN, *hidden_names):
                hidden_mask |= (hidden_names == name) | (name == HIDDEN)
            elif (term := terms_by_factors.get(frozenset(factor.strip() for factor in name.split(":")))) is None:
                choices = [*(design_variables | terms_by_name)]
                if len(hidden_names):
                    choices.append(HIDDEN)
                raise _build_unknown_term_error(name, choices, study)
            elif (
                len(term.variables) == 1
                and sum(term.variables == other.variables for other in terms_by_name.values()) == 1
            ):
                variables |= term.variables
            else:
                factors = set(term.name.split(":"))
                terms |= {other.name for other in terms_by_name.values() if factors <= set(other.name.split(":"))}
        removal = cls(frozenset(variables), frozenset(terms), tuple(hidden_mask))
        removal._reject_confounded_terms(designs, study)
        return removal

    def __bool__(self) -> bool:
        return bool(self.variables or self.terms or any(self.hidden_mask))

    def build_adjusted_designs(self, study: Study, cohort: Cohort | None) -> dict[str, ModelMatrix]:
        """Return each parameter's design with the removed terms averaged, for `cohort` or else the training samples."""
        adjusted: dict[Design, ModelMatrix] = {}
        for name, design in study.designs.items():
            if design not in adjusted:
                table = design.table if cohort is None else cohort.dataset.samples
                model_matrix = design.model_matrix if cohort is None else cohort.designs[name]
                values = design.matrix if cohort is None else design.encode_samples(table)
                values = self._adjust_fixed_terms(design, study, table, values)
                absorbed_columns = design.term_columns[design.absorbed_term] if design.absorbed_term else []
                values = np.delete(values, absorbed_columns, axis=1)
                term_pairs = zip(model_matrix.random_terms, design.model_matrix.random_terms, strict=True)
                random_terms = tuple(self._adjust_random_term(*pair) for pair in term_pairs)
                adjusted[design] = replace(model_matrix, values=values, random_terms=random_terms)
        return {name: adjusted[design] for name, design in study.designs.items()}

    def adjust_observations(self, data: Observations, adjusted_designs: dict[str, ModelMatrix]) -> Observations:
        """Return `data` with the removed hidden factors set to zero, and with `adjusted_designs` as its designs.

        `adjusted_designs` must be the result of `build_adjusted_designs` for the same samples.
        """
        factors = data.designs["mu"].hidden_factors
        factors = factors and replace(
            factors,
            values=np.where(self.hidden_mask, 0.0, factors.values),
            is_estimated=factors.is_estimated or all(self.hidden_mask),
        )
        mu_design = replace(adjusted_designs["mu"], hidden_factors=factors)
        return replace(data, designs={**data.designs, **adjusted_designs, "mu": mu_design})

    def _is_removed(self, term: Term | RandomTerm) -> bool:
        return term.name in self.terms or bool(_get_variables(term) & self.variables)

    def _adjust_random_term(self, term: RandomTerm, training_term: RandomTerm) -> RandomTerm:
        """Return `term` at its average if it is removed, which is zero for a random intercept or a penalised basis.

        For a smoother with one curve per level of a removed factor, the curves are averaged over the training samples.
        """
        if not self._is_removed(term):
            return term
        if term.name in self.terms or not term.smoothed_variables or term.smoothed_variables & self.variables:
            return replace(term, columns=0 * term.columns)
        fractions = np.bincount(training_term.level_indices, minlength=term.n_levels) / len(training_term.level_indices)
        columns = np.hstack([fraction * term.columns for fraction in fractions])
        return replace(term, level_indices=0 * term.level_indices, n_levels=1, columns=columns)

    def _adjust_fixed_terms(self, design: Design, study: Study, table: pd.DataFrame, values: Floats) -> Floats:
        """Return the design matrix `values` of the samples in `table`, with the removed terms held at their average.

        A variable is averaged over its training values, also inside an interaction: batch:group becomes the group
        effect in the average batch. A single term is replaced by its regression on the retained terms nested in it.
        The result does not depend on any reference level.
        """
        training, adjusted = design.matrix[study.sample_indices], values.copy()
        affected_terms = [term for term in design.terms if _get_variables(term) & self.variables]
        affected_columns = _get_columns(affected_terms)
        if any(_get_variables(term) - self.variables for term in affected_terms):
            adjusted[:, affected_columns] = self._average_design_rows(design, study, table)[:, affected_columns]
        else:
            adjusted[:, affected_columns] = training[:, affected_columns].mean(axis=0)
        if removed_terms := [term for term in design.terms if term.name in self.terms]:
            scope = frozenset().union(*map(_get_variables, removed_terms))
            nested_columns = _get_columns(
                term for term in design.terms if term not in removed_terms and term.variables <= scope
            )
            centre, columns = training.mean(axis=0), _get_columns(removed_terms)
            slopes = np.linalg.lstsq((training - centre)[:, nested_columns], (training - centre)[:, columns])[0]
            deviations = np.einsum("sw,wc->sc", (adjusted - centre)[:, nested_columns], slopes)
            adjusted[:, columns] = centre[columns] + deviations
        return adjusted

    def _average_design_rows(self, design: Design, study: Study, table: pd.DataFrame) -> Floats:
        """Return the design row of each sample in `table`, averaged over the removed variables' training values."""
        removed = [name for name in design.fixed_variables if name in self.variables]
        retained = table[[name for name in design.fixed_variables if name not in self.variables]].reset_index(drop=True)
        frequencies = design.table.iloc[study.sample_indices].groupby(removed, sort=False).size()
        unique_retained = retained.drop_duplicates()
        if len(unique_retained) * len(frequencies) * len(design.columns) > _MAX_CROSS_JOIN_ENTRIES:
            raise InputError(
                f"{format_list(removed)} {inflect(len(removed), 'interacts', 'interact')} with a retained variable, "
                "and there are too many combinations of values to average over. Remove both, or round one of them."
            )
        rows = design.encode_samples(unique_retained.merge(frequencies.index.to_frame(index=False), how="cross"))
        average = np.average(
            rows.reshape(len(unique_retained), len(frequencies), -1), axis=1, weights=frequencies.to_numpy()
        )
        return average[retained.groupby(list(retained.columns), sort=False).ngroup()]

    def _reject_confounded_terms(self, designs: list[Design], study: Study) -> None:
        """Raise `InputError` if a retained term is confounded with the removed terms.

        Each design has full rank, but a term of `mu` can still be confounded with a term of `sigma`.
        """
        blocks = [(term, design.matrix[:, term.columns]) for design in designs for term in design.terms]
        removed = {term.name: block for term, block in blocks if self._is_removed(term)}
        intercept = np.ones((len(study.sample_indices), 1))
        if not removed:
            return
        removed_matrix = np.hstack([intercept, *removed.values()])
        for term, block in blocks:
            if self._is_removed(term) or any(
                _get_variables(term) <= _get_variables(other) for other, _ in blocks if self._is_removed(other)
            ):
                continue
            added_rank = _compute_rank(np.hstack([removed_matrix, block])) - _compute_rank(removed_matrix)
            if added_rank < _compute_rank(np.hstack([intercept, block])) - 1:
                raise InputError(
                    f"{format_list(removed)} {inflect(len(removed), 'is', 'are')} confounded with {term.name}, "
                    f"so removing {inflect(len(removed), 'it', 'them')} would also remove differences in {term.name}. "
                    "Remove both or neither."
                )


def is_confounded_by_missing_values(training: Observations, adjusted_design: ModelMatrix) -> Bools:
    """Return, for each feature, whether its missing values confound a removed term with a retained term.

    That is the case if the differences between rows of `adjusted_design`, the adjusted design of `mu`, are not in the
    row space of the original design. Both are restricted to the feature's observed samples.
    """
    is_observed, design = training.observed_or_censored, training.designs["mu"].values
    is_confounded = np.zeros(len(is_observed), bool)
    if len(feature_indices := np.flatnonzero(~is_observed.all(axis=1) & is_observed.any(axis=1))):
        row_mask, column_norms = is_observed[feature_indices, :, None], np.linalg.norm(design, axis=0)
        observed_rows = row_mask * design / column_norms
        reference_rows = adjusted_design.values[is_observed[feature_indices].argmax(axis=1), None]
        differences = row_mask * (adjusted_design.values - reference_rows) / column_norms
        ranks = [
            np.linalg.matrix_rank(matrix, tol=RANK_TOLERANCE)
            for matrix in (observed_rows, np.hstack([observed_rows, differences]))
        ]
        is_confounded[feature_indices] = ranks[1] > ranks[0]
    return is_confounded


def _compute_rank(matrix: Floats) -> int:
    return int(np.linalg.matrix_rank(matrix / np.linalg.norm(matrix, axis=0), tol=RANK_TOLERANCE))


def _get_variables(term: Term | RandomTerm) -> frozenset[str]:
    """Return the variables of `term`. A column of a user-supplied design matrix is treated as one variable."""
    return term.variables or frozenset([term.name])


def _get_columns(terms: Iterable[Term]) -> list[int]:
    return [column for term in terms for column in term.columns]


def _parse_names(names: str | Iterable[str] | None) -> list[str]:
    items = [] if names is None else [names] if isinstance(names, str) or not isinstance(names, Iterable) else [*names]
    if isinstance(names, pd.Series) or not all(isinstance(name, str) for name in items):
        raise InputError(
            f"Name the variables or terms of the design to remove, as in {format_option('remove', 'batch')}."
        )
    return items


def _build_unknown_term_error(name: str, choices: list[str], study: Study) -> InputError:
    if name in study.dataset.samples.columns:
        return InputError(
            f"{name!r} is in no design, so its effect was not fitted and cannot be removed. Rerun the selection with "
            f"it in {format_option('design')}, and in {format_option('sigma_design')} if it affects the scale."
        )
    return build_choice_error("variable or term to remove:", name, choices)
