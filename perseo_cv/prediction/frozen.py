"""The fits to all training samples, applied unchanged to other samples, one chunk of features at a time.

This module also resolves the `features`, `matrix` and `samples` arguments that the prediction functions share.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from perseo_cv.data.chunks import Chunk
from perseo_cv.distributions.distribution import Distribution
from perseo_cv.distributions.mixture import Mixture
from perseo_cv.errors import InputError, build_choice_error, format_option
from perseo_cv.fitting.fit import Fit
from perseo_cv.fitting.observations import Observations
from perseo_cv.fitting.predictive import Predictive
from perseo_cv.fitting.priors import PredictorPrior
from perseo_cv.fitting.training import TrainingSet
from perseo_cv.learning.state import FoldState
from perseo_cv.numerics.arrays import Bools, Floats, Ints
from perseo_cv.selection.analysis import Analysis
from perseo_cv.selection.rules import NO_CANDIDATE
from perseo_cv.study.cohorts import Cohort, build_cohort
from perseo_cv.study.study import Study


@dataclass(frozen=True, eq=False)
class FrozenModel:
    """The fits and the selection for one chunk of features, with its training samples and the samples to predict."""

    fits: tuple[Fit, ...]
    winner: Ints
    weight: Floats  # (n_features, n_candidates), as in `Choice`.
    training_chunk: Chunk
    training_state: FoldState
    new_chunk: Chunk
    new_state: FoldState

    @property
    def has_winner(self) -> Bools:
        return self.winner != NO_CANDIDATE

    def get_training_observations(self) -> Observations:
        """Return the observations of the training samples, sorted by sample id."""
        return self.training_state.build_observations(self.training_chunk).select_samples(self.training_state.train)

    def get_new_observations(self) -> Observations:
        return self.new_state.build_observations(self.new_chunk)

    def iter_winning_fits(self, feature_mask: Bools | bool = True) -> Iterator[tuple[Ints, Fit]]:
        """Yield, for each candidate, the indices of the features in `feature_mask` that it won, and its fit to them."""
        for candidate_index, fit in enumerate(self.fits):
            if len(feature_indices := np.flatnonzero((self.winner == candidate_index) & feature_mask)):
                yield feature_indices, fit.select_features(feature_indices)

    def refit_without_shrinkage(self, fit: Fit, feature_indices: Ints) -> Fit:
        """Refit these features with the fixed prior on the terms of `mu` instead of the learned prior.

        A learned prior shrinks effects, so part of a batch effect would remain, or be attributed to a retained term.
        The fixed prior is wide, and only keeps the effect of a factor level with all-zero counts finite.
        """
        state, name = self.training_state, fit.candidate.name
        if fit.is_point_estimate:
            return fit
        candidate_priors = {**state.priors.learned.get(name, {}), "mu": PredictorPrior()}
        priors = replace(state.priors, learned={**state.priors.learned, name: candidate_priors})
        refit = self._build_training_set(feature_indices).fit(fit.candidate, priors)[0]
        refit.assign_features(fit.select_features(~refit.converged), ~refit.converged)
        return refit

    @staticmethod
    def build_plug_in_distribution(fit: Fit, data: Observations) -> Distribution:
        """Return the candidate's distribution at the point estimates, without parameter uncertainty."""
        return Predictive(fit, data).build_distribution()

    def is_estimable(self) -> Bools:
        """Return whether each prediction is estimable from the training values, with shape (n_features, n_samples)."""
        training = TrainingSet(self.training_state.build_observations(self.training_chunk), self.training_state.train)
        return training.is_estimable(self.get_new_observations())

    def get_candidate_weights(self, mixture: bool) -> Floats:
        """Return (n_features, n_candidates): `weight` if `mixture`, and otherwise 1 for the winner."""
        return (self.weight if mixture else np.eye(len(self.fits))[self.winner]) * self.has_winner[:, None]

    def build_predictive(
        self, candidate_index: int, feature_indices: Ints, data: Observations | None = None
    ) -> Predictive:
        """Return one candidate's posterior predictive for these features, in `data` or by default the new samples."""
        training = self._build_training_set(feature_indices)
        if data is None:
            data = self.new_state.build_observations(self.new_chunk.select_features(feature_indices))
        return training.build_predictive(self.fits[candidate_index].select_features(feature_indices), data)

    def iter_predictives(self, mixture: bool) -> Iterator[tuple[int, Ints, Predictive]]:
        """Yield each candidate's index, the features in which it has positive weight, and its predictive for them."""
        for candidate_index, weights in enumerate(self.get_candidate_weights(mixture).T):
            if len(feature_indices := np.flatnonzero(weights > 0)):
                yield candidate_index, feature_indices, self.build_predictive(candidate_index, feature_indices)

    def build_mixtures(self, mixture: bool, data: Observations | None = None) -> tuple[Mixture, Mixture]:
        """Return the mixture over candidates of the predictive distributions, and that of their moment matches."""
        weight_matrix = self.get_candidate_weights(mixture)
        candidate_indices = np.flatnonzero(weight_matrix.any(axis=0)).tolist()
        predictives = [self.build_predictive(index, np.arange(len(weight_matrix)), data) for index in candidate_indices]
        weights = tuple(weight_matrix[:, index, None] for index in candidate_indices)
        distributions = tuple(predictive.build_distribution() for predictive in predictives)
        moment_matches = tuple(predictive.build_moment_matched_distribution() for predictive in predictives)
        return Mixture(distributions, weights), Mixture(moment_matches, weights)

    def _build_training_set(self, feature_indices: Ints) -> TrainingSet:
        state = self.training_state
        return TrainingSet(state.build_observations(self.training_chunk.select_features(feature_indices)), state.train)


def compute_mean_offset(training: Observations) -> Floats | None:
    """Return the training samples' mean offset, with shape (n_features, 1). It is zero for estimated size factors."""
    if (offset := training.offset) is None:
        return None
    # A user-supplied offset may be missing where the value is missing, and is then stored as zero.
    has_offset = ~np.isnan(training.y) | (offset != 0)
    total = np.where(has_offset, offset, 0.0).sum(axis=1, keepdims=True)
    return total / np.maximum(has_offset.sum(axis=1, keepdims=True), 1)


def make_model_factory(analysis: Analysis, cohort: Cohort | None) -> Callable[[Ints], FrozenModel]:
    """Return a function from feature indices to their `FrozenModel`. A `cohort` of None means the training samples."""
    study, full_state, choice = analysis.study, analysis.plan.full_state, analysis.choice
    new_samples = study if cohort is None else cohort
    new_state = full_state if cohort is None else full_state.apply_to_cohort(cohort, study)

    def build_model(feature_indices: Ints) -> FrozenModel:
        return FrozenModel(
            tuple(fit.select_features(feature_indices) for fit in analysis.score_arrays.fits),
            choice.winner[feature_indices],
            choice.weight[feature_indices],
            study.get_chunk(feature_indices),
            full_state,
            new_samples.get_chunk(feature_indices),
            new_state,
        )

    return build_model


def map_frozen_models[T](
    task: Callable[[FrozenModel], T], analysis: Analysis, cohort: Cohort | None, feature_indices: Ints, label: str
) -> Iterator[tuple[Ints, T]]:
    """Run `task` on chunks of `feature_indices`, and yield each chunk's indices and result.

    A `cohort` of None means the training samples. `label` is the title of the progress bar.
    """
    build_model, study = make_model_factory(analysis, cohort), analysis.study
    n_samples = max(len(study.dataset.sample_ids), len((cohort or study).dataset.sample_ids))
    index_chunks = analysis.workers.split_features(feature_indices, n_samples)
    return analysis.workers.map_chunks(task, lambda chunk_indices: (build_model(chunk_indices),), index_chunks, label)


def resolve_feature_indices(analysis: Analysis, features: str | Sequence[str] | None) -> Ints:
    """Return the indices of `features` in their order and without duplicates, or all indices for None."""
    if features is None:
        return np.arange(len(analysis.features))
    names = [str(name) for name in np.atleast_1d(features)]
    if not names:
        raise InputError(
            "The list of features is empty. "
            f"Pass at least one feature id, or omit {format_option('features')} to use all."
        )
    feature_indices = analysis.features.get_indexer(names)
    if (feature_indices < 0).any():
        raise build_choice_error("feature", names[np.argmax(feature_indices < 0)], analysis.features)
    return pd.unique(feature_indices)


def resolve_cohort(study: Study, matrix: Any, samples: pd.DataFrame | None, **options: Any) -> Cohort | None:
    """Return the cohort of new samples, or None for the training samples. `options` are trials, offset and layer."""
    if samples is not None or matrix is not None:
        return build_cohort(study, matrix.to_frame() if isinstance(matrix, pd.Series) else matrix, samples, **options)
    for name, value in options.items():
        if value is not None and not (name == "offset" and isinstance(value, str) and value == "auto"):
            raise InputError(f"{name} applies only to new samples, but none were passed. Pass their table as samples.")
    return None


def resolve_measured_cohort(study: Study, matrix: Any, samples: pd.DataFrame | None, **options: Any) -> Cohort | None:
    """Return `resolve_cohort`, and require that new samples come with their values in `matrix`."""
    if matrix is None and samples is not None:
        raise InputError(
            f"A table of new samples was passed, but not their values. Pass {format_option('matrix')} too."
        )
    return resolve_cohort(study, matrix, samples, **options)


def get_sample_ids(study: Study, cohort: Cohort | None) -> pd.Index:
    """Return the sample ids of `cohort`, or for None those of the training samples."""
    return (cohort or study).dataset.sample_ids.rename("sample")


def build_matrix_frame(values: Floats, features: pd.Index, samples: pd.Index, discrete: bool) -> pd.DataFrame:
    """Return `values` as a features x samples table: of integers if `discrete`, unless a value is NaN or >= 2^53."""
    use_integers = discrete and bool((values < 2.0**53).all())
    return pd.DataFrame(values.astype(np.int64) if use_integers else values, features, samples, copy=False)
