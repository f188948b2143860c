"""Structure among the samples that the design does not explain, and the unused covariates associated with it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from perseo_cv.design.associations import CovariateAssociation, encode_column, find_associations
from perseo_cv.errors import format_count, format_list, format_option
from perseo_cv.learning.factor_analysis import (
    ResidualModel,
    compute_spectrum,
    count_factors,
    get_conventional_candidate,
    select_informative_features,
)
from perseo_cv.learning.state import FoldState
from perseo_cv.learning.subsampling import FeatureBudget, shuffle_features
from perseo_cv.numerics.arrays import Floats, Ints
from perseo_cv.study.study import Study

_RESIDUAL_BUDGET = FeatureBudget(min_features=20, max_features=500, max_entries=10_000_000)
_MAX_SAMPLES = 1000
# Structure is reported if its factors explain this fraction of the residual variance, in excess of noise.
_MIN_VARIANCE_FRACTION = 0.1
# A column is associated with a factor if it reaches this R squared and this Bonferroni-corrected significance level.
_MIN_R_SQUARED = 0.25
_ALPHA = 0.01


@dataclass(frozen=True, eq=False)
class ResidualStructure:
    """The standardised residuals of a subsample of the matrix, after the design and its random intercepts."""

    sample_indices: Ints
    residuals: Floats  # (n_features, n_samples), zero where missing.
    df: int

    @classmethod
    def from_study(cls, study: Study, full_state: FoldState) -> Self | None:
        """Compute the residuals, or return None if too few features are informative."""
        n_samples, rng = len(full_state.train), np.random.default_rng(study.seed % 2**64)
        n_features = _RESIDUAL_BUDGET.count_features(n_samples)
        (feature_indices,) = select_informative_features(study, shuffle_features(study), [full_state.train], n_features)
        if len(feature_indices) < _RESIDUAL_BUDGET.min_features:
            return None
        sample_indices = full_state.train[np.sort(rng.permutation(n_samples)[:_MAX_SAMPLES])]
        data = full_state.build_observations(study.get_chunk(feature_indices)).select_samples(sample_indices)
        model, residuals = ResidualModel.train(
            get_conventional_candidate(study), data, np.arange(len(sample_indices)), with_random_intercepts=True
        )
        return cls(sample_indices, np.nan_to_num(residuals), model.df)

    def extract_factors(self) -> tuple[Floats, float]:
        """Return the factors above the noise threshold, as columns, and their excess fraction of the variance."""
        eigenvalues, vectors = compute_spectrum(self.residuals)
        n_factors = count_factors(eigenvalues, len(self.residuals), self.df)
        if not n_factors:
            return vectors[:, :0], 0.0
        noise = n_factors * eigenvalues[n_factors:].sum() / (self.df - n_factors)
        return vectors[:, :n_factors], float((eigenvalues[:n_factors].sum() - noise) / eigenvalues.sum())


def iter_unused_columns(study: Study) -> Iterator[tuple[str, pd.Series]]:
    """Yield the name and values of each column of the sample table that mu does not depend on."""
    used_names = {*study.designs["mu"].variables, *study.source_columns.values()}
    return ((str(name), column) for name, column in study.dataset.samples.items() if name not in used_names)


def describe_residual_structure(
    study: Study, full_state: FoldState, hidden: int | str, structure: ResidualStructure | None
) -> list[str]:
    """Return the summary's note on hidden factors: those of the run, or strong ones in the residual `structure`."""
    if factors := full_state.designs["mu"].hidden_factors:
        sample_indices, factor_values = full_state.train, factors.values.mean(axis=0)[full_state.train]
        finding = (
            f"Hidden factors: {factor_values.shape[1]}, learned anew in each training set. Scores are conditional on a "
            "sample's other features."
        )
        advice = ""
    elif hidden:
        return ["Hidden factors: none stands out of the noise."]
    elif structure is None:
        return []
    else:
        sample_indices = structure.sample_indices
        factor_values, variance_fraction = structure.extract_factors()
        if variance_fraction < _MIN_VARIANCE_FRACTION:
            return []
        finding = (
            f"The design leaves strong structure: {format_count(factor_values.shape[1], 'hidden factor')}, with "
            f"{variance_fraction:.0%} of the residual variance."
        )
        advice = f" Add what explains it to the design, or pass {format_option('hidden', 'auto')}."
    labels = [
        f"{association.column} ({association.r_squared:.0%} of factor {association.component_index + 1})"
        for association in _find_associated_columns(study, sample_indices, factor_values)
    ]
    if labels:
        finding += f" Unused columns that follow it: {format_list(labels)}."
    return [finding + advice]


def _find_associated_columns(study: Study, sample_indices: Ints, factor_values: Floats) -> list[CovariateAssociation]:
    """Return each unused column's strongest association with a factor, by factor and then by descending R squared."""
    regressors = {name: encode_column(column.iloc[sample_indices]) for name, column in iter_unused_columns(study)}
    strongest: dict[str, CovariateAssociation] = {}
    for association in find_associations(factor_values, regressors, alpha=_ALPHA, min_r_squared=_MIN_R_SQUARED):
        if association.column not in strongest or association.r_squared > strongest[association.column].r_squared:
            strongest[association.column] = association
    return sorted(strongest.values(), key=lambda item: (item.component_index, -item.r_squared, item.column))
