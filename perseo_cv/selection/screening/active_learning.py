"""Active learning of the subset of features to evaluate in full, and the shortlist and model that result from it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from perseo_cv.data.ids import argsort_ids
from perseo_cv.errors import InputError, format_count
from perseo_cv.numerics.arrays import Bools, Floats, Ints
from perseo_cv.selection.cross_validation import score_features
from perseo_cv.selection.plan import EvaluationPlan
from perseo_cv.selection.rules import NO_CANDIDATE, TIE_TOLERANCE, Choice, SelectionRule, choose_winners
from perseo_cv.selection.scores import Scores
from perseo_cv.selection.screening.acquisition import ACQUISITION_FUNCTIONS
from perseo_cv.selection.screening.ensemble import ScreeningModel, split_into_blocks
from perseo_cv.selection.screening.feature_summaries import summarise_features
from perseo_cv.selection.screening.settings import Screen
from perseo_cv.selection.workers import Workers
from perseo_cv.study.study import Study

# Fewer features are too few to train a model, so the subset of a small matrix exceeds `Screen.share`.
_MIN_SUBSET_SIZE = 30
# More training features do not improve a member of the ensemble, and only cost time.
_MAX_FEATURES_PER_MEMBER = 10_000
# A family is shortlisted if it wins this estimated fraction of all features, or this many of the subset decisively.
_MIN_WIN_FRACTION = 0.005
_MIN_DECISIVE_WINS = 2


@dataclass(frozen=True, eq=False)
class EvaluatedSubset:
    """The features to which every candidate was fitted, and the model for the remaining features."""

    feature_indices: Ints  # Indices into the dataset, in order of acquisition.
    scores: Scores
    pooling_weight: Floats  # Each feature's frequency weight: the number of features that it represents.
    choice: Choice
    model: ScreeningModel | None  # None if no feature had a winner to train on.
    remaining_indices: Ints  # The other features that have summaries, in random order.
    remaining_summaries: Floats


@dataclass(frozen=True, eq=False, repr=False)
class Screening:
    """The result of `screen_features`: estimates for the whole matrix from a subset of its features."""

    subset: pd.DataFrame
    """By evaluated feature: its `family`, whether that is `decisive`, and its frequency weight, `stands_for`."""
    model: ScreeningModel

    @classmethod
    def from_subset(cls, study: Study, subset: EvaluatedSubset) -> Self:
        if subset.model is None or (subset.choice.winner == NO_CANDIDATE).all():
            raise InputError(
                "No candidate could be chosen for any feature of the subset, so there is nothing to learn from. "
                "Run select_families: its result gives the reason for each feature."
            )
        names = np.array([*subset.model.candidates, None], object)
        columns = {
            "family": names[subset.choice.winner],
            "decisive": subset.choice.decisive,
            "stands_for": subset.pooling_weight,
        }
        feature_ids = study.dataset.features[subset.feature_indices].rename("feature")
        return cls(pd.DataFrame(columns, feature_ids), subset.model)

    @property
    def shares(self) -> pd.Series:
        """By family, in descending order: the estimated fraction of the matrix's features that it wins."""
        votes = self.subset.groupby("family")["stands_for"].sum().reindex(self.model.candidates, fill_value=0.0)
        return (votes / votes.sum()).sort_values(ascending=False, kind="stable").rename("share")

    @property
    def shortlist(self) -> list[str]:
        """The families that win at least one feature in 200, or two of the subset decisively. Most wins first."""
        n_decisive = self.subset.groupby("family")["decisive"].sum()
        return [
            str(family)
            for family, win_fraction in self.shares.items()
            if win_fraction >= _MIN_WIN_FRACTION or n_decisive.get(family, 0) >= _MIN_DECISIVE_WINS
        ]

    def __repr__(self) -> str:
        return f"<Screening of {format_count(len(self.subset), 'feature')}. Shortlist: {', '.join(self.shortlist)}>"


def run_active_learning(
    study: Study, plan: EvaluationPlan, workers: Workers, screen: Screen, rule: SelectionRule
) -> EvaluatedSubset:
    """Evaluate a random batch of features and then one acquired batch per round, and train the final model."""
    learner = _ActiveLearner(study, plan, workers, screen, rule)
    initial_size, *round_sizes = _compute_batch_sizes(len(learner.queue), screen)
    learner.evaluate_batch(initial_size)
    previous_size = 0
    for batch_size in round_sizes:
        learner.acquire_batch(batch_size, previous_size)
        learner.evaluate_batch(batch_size)
        previous_size = batch_size
    evaluated, remaining = np.split(learner.queue, [learner.n_evaluated])
    choice = learner.choose_subset_winners()
    model = learner.pretrained_model or learner.train_model(choice, np.ones(len(evaluated), bool))[0]
    weight = learner.compute_pooling_weight()
    return EvaluatedSubset(evaluated, learner.scores, weight, choice, model, remaining, learner.summaries[remaining])


class _ActiveLearner:
    """A `queue` of feature indices, whose first `n_evaluated` have been evaluated. `scores` is in queue order."""

    def __init__(
        self, study: Study, plan: EvaluationPlan, workers: Workers, screen: Screen, rule: SelectionRule
    ) -> None:
        self.study, self.plan, self.workers, self.screen, self.rule = study, plan, workers, screen, rule
        self.candidate_names = tuple(candidate.name for candidate in plan.candidates)
        self.pretrained_model = screen.model and screen.model.select_candidates(study.kind.name, self.candidate_names)
        self.rng = np.random.default_rng(study.seed)
        self.summaries = summarise_features(study, plan.full_state, workers)
        # Shuffled from id order, so that the order of the matrix has no effect, and ties are broken at random.
        sorted_indices = argsort_ids(study.dataset.features)
        self.queue = self.rng.permutation(sorted_indices[~np.isnan(self.summaries[sorted_indices, 0])])
        self.n_evaluated = 0
        batch_sizes = _compute_batch_sizes(len(self.queue), screen)
        self.scores = Scores.allocate(plan, sum(batch_sizes))
        # The random features that no round would have acquired. They are a random sample of the unevaluated features.
        self.is_representative = np.arange(sum(batch_sizes)) < batch_sizes[0]

    def evaluate_batch(self, batch_size: int) -> None:
        """Fit every candidate to the next `batch_size` features of the queue."""
        batch = np.arange(self.n_evaluated, self.n_evaluated + batch_size)
        self.scores.assign_features(score_features(self.study, self.plan, self.workers, self.queue[batch]), batch)
        self.n_evaluated += batch_size

    def acquire_batch(self, batch_size: int, previous_size: int) -> None:
        """Move the `batch_size` pending features with the highest acquisition scores to the front of the pending ones.

        The others keep their random order. Dropout applies to the `previous_size` features that were acquired last.
        """
        subset_size = len(self.is_representative)
        is_recent = np.arange(subset_size) >= self.n_evaluated - previous_size
        is_included = ~is_recent | (self.rng.random(subset_size) >= self.screen.dropout)
        model, labels = self.train_model(self.choose_subset_winners(), is_included)
        if model is None:
            return
        compute_acquisition = ACQUISITION_FUNCTIONS[self.screen.acquisition]
        acquisition_scores = np.concatenate(
            [
                compute_acquisition(model.predict_by_member(block), labels, self.screen.top_k)
                for block in split_into_blocks(self.summaries[self.queue])
            ]
        )
        pending, pending_scores = self.queue[self.n_evaluated :], acquisition_scores[self.n_evaluated :]
        acquired = np.argsort(-pending_scores, kind="stable")[:batch_size]
        is_representative = self.is_representative & (acquisition_scores[:subset_size] <= pending_scores[acquired[-1]])
        if is_representative.any():
            self.is_representative = is_representative
        pending[:] = np.concatenate([pending[acquired], np.delete(pending, acquired)])

    def compute_pooling_weight(self) -> Floats:
        """Return 1 for each feature, plus an equal part of the unevaluated features for each representative one."""
        n_pending = len(self.queue) - self.n_evaluated
        return 1 + self.is_representative * n_pending / max(int(self.is_representative.sum()), 1)

    def choose_subset_winners(self) -> Choice:
        return choose_winners(self.scores, self.plan.candidates, self.rule, self.compute_pooling_weight())

    def train_model(self, choice: Choice, is_included: Bools) -> tuple[ScreeningModel | None, Bools]:
        """Train an ensemble on the included features that have a winner, and return it with their labels."""
        labelled = np.flatnonzero(is_included & (choice.winner != NO_CANDIDATE))
        labels = _label_near_best(choice, self.screen.margin)[labelled]
        if not len(labelled):
            return None, labels
        size = min(int(np.ceil(self.screen.portion * len(labelled))), _MAX_FEATURES_PER_MEMBER)
        subsamples = [self.rng.choice(len(labelled), size, replace=False) for _ in range(self.screen.members)]
        summaries = self.summaries[self.queue[labelled]]
        return ScreeningModel.train(self.study.kind.name, self.candidate_names, summaries, labels, subsamples), labels


def _label_near_best(choice: Choice, margin: float) -> Bools:
    """Flag the candidates within `margin` nats of the winner, pooling included, as (n_features, n_candidates).

    CRPS is not measured in nats and gives all weight to the winner, which is then the only label.
    """
    return choice.weight >= choice.weight.max(axis=1, keepdims=True) * np.exp(-margin - TIE_TOLERANCE)


def _compute_batch_sizes(n_features: int, screen: Screen) -> list[int]:
    """Return the size of the random initial batch, followed by that of each acquisition round."""
    subset_size = min(max(round(screen.share * n_features), _MIN_SUBSET_SIZE), n_features)
    if not screen.is_active or subset_size == n_features:
        return [subset_size]
    batch_ends = np.unique(np.linspace(subset_size // 2, subset_size, min(screen.rounds, subset_size) + 1).astype(int))
    return np.diff(batch_ends, prepend=0).tolist()
