"""The first pass of a run: everything that a training set estimates across features, before any feature is scored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any, Literal, Self

import numpy as np

from perseo_cv.data.chunks import Chunk, SparseChunk
from perseo_cv.data.ids import argsort_ids
from perseo_cv.design.terms import ModelMatrix
from perseo_cv.errors import format_count
from perseo_cv.fitting.candidate import INTERCEPT_DESIGN, Candidate
from perseo_cv.fitting.compression import Strata
from perseo_cv.fitting.observations import Observations
from perseo_cv.fitting.priors import LearnedPriors, Priors
from perseo_cv.fitting.training import TrainingSet
from perseo_cv.learning.compression import is_compressible
from perseo_cv.learning.detection import DetectionModel, learn_detection
from perseo_cv.learning.empirical_bayes import learn_priors
from perseo_cv.learning.factor_analysis import ResidualModel, get_conventional_candidate, select_informative_features
from perseo_cv.learning.hidden_factors import (
    FACTOR_BUDGET,
    Loadings,
    assign_halves,
    attach_hidden_factors,
    learn_hidden_factors,
)
from perseo_cv.learning.size_factors import OffsetModel, OffsetReference, SizeFactorReference, learn_size_factors
from perseo_cv.learning.subsampling import select_prior_features, shuffle_features
from perseo_cv.learning.task_runner import TaskRunner, run_sequentially
from perseo_cv.numerics.arrays import Ints
from perseo_cv.study.cohorts import Cohort
from perseo_cv.study.notes import describe_size_factor_confounding
from perseo_cv.study.study import Study


@dataclass(frozen=True, eq=False)
class FoldState:
    """The estimates from the samples `train`. Designs and size factors cover all samples, but are learned from those.

    `train` and `test` are sample indices, in order of sample id. The full state is the one trained on all samples.
    """

    train: Ints
    test: Ints
    designs: dict[str, ModelMatrix]
    priors: Priors
    size_factors: OffsetModel | None = None
    size_factor_reference: OffsetReference | None = None
    """The reference for the size factors of new samples. Only the full state keeps it."""
    detection: DetectionModel | None = None
    """None if missing values are left out."""
    loadings: Loadings | None = None
    """The loadings that project new samples on the hidden factors. Only the full state keeps them."""

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached properties, which would be sent to a worker with every task."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def build_observations(self, chunk: Chunk) -> Observations:
        """Return all samples of `chunk`, with this state's offsets, designs and undetected entries."""
        offset = (
            chunk.user_offset
            if self.size_factors is None
            else self.size_factors.compute_offset(chunk.y, chunk.feature_indices)
        )
        undetected = self.detection.find_undetected(chunk) if self.detection else None
        return Observations(chunk.y, chunk.trials, offset, self._select_designs(chunk.feature_indices), undetected)

    def select_samples(self, chunk: Chunk | SparseChunk, subset: Literal["train", "test"]) -> Observations:
        """Return the training or the test samples of `chunk`. Those of a `SparseChunk` are compressed."""
        sample_indices = self.train if subset == "train" else self.test
        if isinstance(chunk, Chunk):
            return self.build_observations(chunk).select_samples(sample_indices)
        if subset not in self._strata_cache:
            user_offset = np.zeros(len(chunk.strata)) if chunk.user_offset is None else chunk.user_offset[0]
            offset = user_offset if self.size_factors is None else self.size_factors.log_size_factors
            self._strata_cache[subset] = Strata.from_labels(chunk.strata, offset, sample_indices)
        return self._strata_cache[subset].compress_counts(chunk.counts, self._select_designs(chunk.feature_indices))

    def can_compress(self, study: Study, candidates: Sequence[Candidate]) -> bool:
        """Return whether `candidates` can be fitted to compressed samples under this state."""
        varies_by_feature = self.designs["mu"].hidden_factors is not None or (
            self.size_factors is not None and self.size_factors.depends_on_feature
        )
        return not varies_by_feature and is_compressible(study, candidates)

    def apply_to_cohort(self, cohort: Cohort, study: Study) -> Self:
        """Return the state for the new samples of `cohort`, which are all test samples. No estimate is updated."""
        size_factors = (
            self.size_factor_reference.estimate_size_factors(cohort.dataset)
            if self.size_factor_reference is not None and cohort.has_values
            else None
        )
        test = argsort_ids(cohort.dataset.sample_ids)
        detection = (
            self.detection.apply_to_samples(cohort, cohort.absent_feature_indices)
            if self.detection and cohort.has_values
            else None
        )
        new_state = replace(
            self,
            train=np.empty(0, np.intp),
            test=test,
            designs=cohort.designs,
            size_factors=size_factors,
            detection=detection,
        )
        if (factors := self.designs["mu"].hidden_factors) is None or self.loadings is None:
            return new_state
        feature_indices = self.loadings.feature_indices
        factor_values = np.zeros((2, len(test), factors.values.shape[2]))
        if cohort.has_values:
            training_data = self.build_observations(study.get_chunk(feature_indices))
            model, _ = ResidualModel.train(get_conventional_candidate(study), training_data, self.train)
            residuals = model.compute_residuals(new_state.build_observations(cohort.get_chunk(feature_indices)))
            factor_values = self.loadings.project(residuals, factors.half_indices)
        new_factors = replace(factors, values=factor_values, is_estimated=cohort.has_values)
        return replace(new_state, designs=attach_hidden_factors(new_state.designs, new_factors), loadings=None)

    @cached_property
    def _strata_cache(self) -> dict[str, Strata]:
        return {}

    @cached_property
    def _intercept_design(self) -> ModelMatrix:
        return ModelMatrix.create_intercept_only(len(self.designs["mu"].values))

    def _select_designs(self, feature_indices: Ints) -> dict[str, ModelMatrix]:
        designs = {name: design.select_features(feature_indices) for name, design in self.designs.items()}
        return designs | {INTERCEPT_DESIGN: self._intercept_design}


def learn_fold_states(study: Study, priors: Priors, run_tasks: TaskRunner = run_sequentially) -> list[FoldState]:
    """Return the full state, whose test samples are also all samples, followed by the state of each split."""
    designs, sample_indices = study.designs, study.sample_indices
    full_designs = {name: design.model_matrix for name, design in designs.items()}
    states = [FoldState(sample_indices, sample_indices, full_designs, priors)]
    for train, test in study.splits:
        matrices = {design: design.build_fold_model_matrix(train) for design in set(designs.values())}
        states.append(FoldState(train, test, {name: matrices[design] for name, design in designs.items()}, priors))
    if study.has_size_factors:
        estimates = learn_size_factors(study.dataset, [state.train for state in states], run_tasks)
        for index, (reference, size_factors) in enumerate(estimates):
            states[index] = replace(
                states[index], size_factors=size_factors, size_factor_reference=reference if index == 0 else None
            )
    if study.learns_detection or study.detection_limits is not None:
        feature_order = shuffle_features(study)
        tasks = (partial(learn_detection, study, feature_order, state.train, state.designs["mu"]) for state in states)
        detection_models = run_tasks(tasks, len(states))
        states = [replace(state, detection=model) for state, model in zip(states, detection_models, strict=True)]
    return states


def add_hidden_factors(
    study: Study, states: Sequence[FoldState], hidden: int | str, run_tasks: TaskRunner
) -> list[FoldState]:
    """Return copies of `states` with the hidden factors of their training samples. `hidden` is a count or "auto"."""
    feature_order = shuffle_features(study)
    n_features = FACTOR_BUDGET.count_features(len(study.dataset.sample_ids))
    feature_sets = select_informative_features(study, feature_order, [state.train for state in states], n_features)
    tasks = (
        partial(
            learn_hidden_factors,
            get_conventional_candidate(study),
            state.build_observations(study.get_chunk(feature_indices)),
            feature_indices,
            state.train,
            assign_halves(feature_order),
            hidden,
        )
        for state, feature_indices in zip(states, feature_sets, strict=True)
    )
    states = list(states)
    for index, result in enumerate(run_tasks(tasks, len(states))):
        if result:
            factors, loadings = result
            designs = attach_hidden_factors(states[index].designs, factors)
            states[index] = replace(states[index], designs=designs, loadings=loadings if index == 0 else None)
    return states


def add_learned_priors(
    study: Study, states: Sequence[FoldState], candidates: Sequence[Candidate], run_tasks: TaskRunner
) -> list[FoldState]:
    """Return copies of `states` with the empirical Bayes priors of `candidates`, from each one's training samples."""
    feature_order = shuffle_features(study)

    def build_task(state: FoldState) -> Callable[[], dict[str, LearnedPriors]]:
        feature_indices = select_prior_features(study, feature_order, state.train)
        chunk = study.get_chunk_for_fitting(feature_indices, state.can_compress(study, candidates))
        return partial(_learn_fold_priors, replace(state, size_factor_reference=None, loadings=None), chunk, candidates)

    priors_by_state = run_tasks(map(build_task, states), len(states))
    return [
        replace(state, priors=replace(state.priors, learned=learned))
        for state, learned in zip(states, priors_by_state, strict=True)
    ]


def _learn_fold_priors(
    state: FoldState, chunk: Chunk | SparseChunk, candidates: Sequence[Candidate]
) -> dict[str, LearnedPriors]:
    if not len(chunk.feature_indices):
        return {}
    return learn_priors(TrainingSet(state.select_samples(chunk, "train")), candidates)


def describe_priors(full_state: FoldState) -> str:
    """Return the summary's note on priors."""
    priors = full_state.priors
    if priors.is_flat:
        return "Priors: none. All fits are by plain maximum likelihood."
    source = (
        "learned across features, anew in each training set" if priors.learned else "fixed, as each family states them"
    )
    scaling = f", with {priors.shrinkage:g} times their precision" if priors.shrinkage != 1 else ""
    return f"Priors: {source}{scaling}."


def describe_size_factors(study: Study, full_state: FoldState) -> list[str]:
    """Return the summary's notes on size factors. The study's notes describe any other `OffsetReference`."""
    if full_state.size_factors is None or not isinstance(full_state.size_factor_reference, SizeFactorReference):
        return []
    reference, log_size_factors = full_state.size_factor_reference, full_state.size_factors.log_size_factors
    note = (
        f"Offsets: size factors from {np.exp(log_size_factors.min()):.3g} to {np.exp(log_size_factors.max()):.3g}, by "
        f"{reference.method} over {format_count(len(reference.feature_indices), 'feature')}, learned anew in each fold."
    )
    return [note, *describe_size_factor_confounding(log_size_factors, study.designs["mu"])]
