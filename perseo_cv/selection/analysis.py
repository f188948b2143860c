"""A finished run: its study, plan, scores and selection rule, and the tables that are derived from them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import cloudpickle
import numpy as np
import pandas as pd

from perseo_cv.errors import InputError, build_choice_error, format_option
from perseo_cv.fitting.observations import Observations
from perseo_cv.fitting.predictive import Predictive
from perseo_cv.fitting.training import TrainingSet
from perseo_cv.learning.residual_structure import ResidualStructure
from perseo_cv.numerics.arrays import Floats, Ints
from perseo_cv.selection.fingerprints import compute_fingerprint
from perseo_cv.selection.plan import EvaluationPlan
from perseo_cv.selection.rules import NO_CANDIDATE, Choice, SelectionRule, choose_winners, get_criterion_values
from perseo_cv.selection.scores import Scores
from perseo_cv.selection.workers import Workers, limit_blas_threads
from perseo_cv.status import Status, format_statuses, select_first_status
from perseo_cv.study.study import Study


@dataclass(frozen=True, eq=False, repr=False)
class Analysis:
    """The data of a finished run. `Result` adds the public methods, which depend on higher layers."""

    study: Study
    plan: EvaluationPlan
    score_arrays: Scores
    rule: SelectionRule
    workers: Workers
    pooling_weight: Floats | None = None
    """In a screened run, each feature's frequency weight in pooling."""
    notes: tuple[str, ...] = ()
    """Notes for the summary, in addition to the study's."""

    def __getstate__(self) -> bytes:
        """Serialise with cloudpickle, because a user's family may hold lambdas, which `pickle` rejects."""
        return cloudpickle.dumps(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(cloudpickle.loads(state))

    @property
    def features(self) -> pd.Index:
        """The feature ids."""
        return self.study.dataset.features.rename("feature")

    @property
    def candidates(self) -> list[str]:
        """The candidates' names."""
        return [candidate.name for candidate in self.plan.candidates]

    @property
    def size_factors(self) -> pd.Series | None:
        """Each sample's size factor, with a geometric mean of one; or None if the run estimated none."""
        if (offset_model := self.plan.full_state.size_factors) is None:
            return None
        sample_ids = self.study.dataset.sample_ids.rename("sample")
        return pd.Series(np.exp(offset_model.log_size_factors), sample_ids, name="size_factor")

    @property
    def hidden(self) -> pd.DataFrame:
        """The hidden factors, as samples x factors, each with a standard deviation of about one. There may be none."""
        sample_ids = self.study.dataset.sample_ids.rename("sample")
        factors = self.plan.full_state.designs["mu"].hidden_factors
        values = np.empty((len(sample_ids), 0)) if factors is None else factors.values.mean(axis=0)
        return pd.DataFrame(values, sample_ids, [f"hidden_{index + 1}" for index in range(values.shape[1])])

    @property
    def run_id(self) -> str:
        """A digest of the scores, which identifies the run that a table was computed from."""
        scores = self.score_arrays
        return compute_fingerprint(np.nan_to_num(scores.loglik), np.nan_to_num(scores.log_score))[:16]

    @cached_property
    def residual_structure(self) -> ResidualStructure | None:
        """Residuals for the checks of unmodelled structure, or None if too few features are informative."""
        with limit_blas_threads():
            return ResidualStructure.from_study(self.study, self.plan.full_state)

    @cached_property
    def choice(self) -> Choice:
        """The outcome of `rule`, as arrays."""
        return choose_winners(self.score_arrays, self.plan.candidates, self.rule, self.pooling_weight)

    def get_feature_index(self, feature: str) -> int:
        """Return the index of the feature with the id `feature`, or raise `InputError`."""
        if str(feature) not in self.features:
            raise build_choice_error("feature", feature, self.features)
        return self.features.get_loc(str(feature))

    def build_refit_plan(self, candidate_indices: Sequence[int] | None = None) -> EvaluationPlan:
        """Return a plan that refits the folds without CRPS, for `candidate_indices` or for all candidates."""
        if not self.plan.fold_states:
            raise InputError(
                f"This run has no held-out samples, as it was made with {format_option('cv', None)}. "
                "Run it again with folds."
            )
        candidates = self.plan.candidates
        if candidate_indices is not None:
            candidates = tuple(candidates[index] for index in candidate_indices)
        return replace(self.plan.strip_for_workers(), candidates=candidates, crps=False)

    def build_observations(self, feature_indices: Ints) -> Observations:
        """Return all samples of `feature_indices`, with the size factors and designs learned from all samples."""
        return self.plan.full_state.build_observations(self.study.get_chunk(feature_indices))

    def build_predictive(self, candidate_index: int, feature_indices: Ints, data: Observations) -> Predictive:
        """Return the predictive distribution of `data`, from a candidate's fit to all samples of `feature_indices`."""
        training = TrainingSet(self.build_observations(feature_indices), self.plan.full_state.train)
        return training.build_predictive(self.score_arrays.fits[candidate_index].select_features(feature_indices), data)

    def get_deciding_criterion(self, feature_index: int) -> str:
        """Return the rule's criterion, with "auto" resolved to the one that decided this feature."""
        if self.rule.criterion != "auto":
            return self.rule.criterion
        return "log_score" if self.choice.is_held_out[feature_index] else "bic"

    def rank_candidates(self, feature_index: int) -> list[int]:
        """Return the indices of a feature's winner, runner-up and other candidates with a finite score, best first."""
        choice, criterion = self.choice, self.get_deciding_criterion(feature_index)
        if choice.winner[feature_index] == NO_CANDIDATE:
            return []
        values = get_criterion_values(self.score_arrays, criterion, self.rule.gaic_k)[feature_index]
        order = np.argsort(-values if criterion == "log_score" else values, kind="stable")
        winner, runner_up = choice.winner[feature_index], choice.runner_up[feature_index]
        top_two = [index for index in (winner, runner_up) if index != NO_CANDIDATE]
        return list(dict.fromkeys([*top_two, *order[np.isfinite(values[order])]]))

    @cached_property
    def status(self) -> Ints:
        """By feature: OK if it has a winner, or else the status of the candidate that failed at the latest stage."""
        status = self.score_arrays.status
        latest_failure = np.where(status == Status.SCREENED_OUT, Status.OK, status).max(axis=1)
        reasons = {
            Status.OK: self.choice.winner != NO_CANDIDATE,
            Status.NO_FINITE_SCORE: (status == Status.OK).any(axis=1),
        }
        return select_first_status(reasons, latest_failure)

    @cached_property
    def best(self) -> pd.DataFrame:
        """By feature: family, runner_up, margin, margin_se, weight, decisive, n and status.

        `margin` is in the criterion's units, and positive where the winner scores better. Pooling can make it negative.
        `n` counts the samples that the criterion scored. With criterion="auto", `criterion` names the one that decided.
        """
        choice, score_arrays = self.choice, self.score_arrays
        names = np.array([*self.candidates, None], object)
        has_winner = choice.winner != NO_CANDIDATE
        table = pd.DataFrame(
            {
                "family": names[choice.winner],
                "runner_up": names[choice.runner_up],
                "margin": choice.margin,
                "margin_se": choice.margin_se,
                "weight": choice.weight[np.arange(len(has_winner)), choice.winner],
                "decisive": choice.decisive,
                "n": np.where(has_winner & choice.is_held_out, score_arrays.n_scored, score_arrays.n_observed),
                "status": format_statuses(self.status, self.rule.criterion),
            },
            index=self.features,
        )
        if self.rule.criterion == "auto":
            criteria = np.array(["bic", "log_score", None], object)
            table["criterion"] = criteria[np.where(has_winner, choice.is_held_out, -1)]
        return table

    @cached_property
    def scores(self) -> pd.DataFrame:
        """By feature and candidate. `log_score` is a sum and higher is better; `crps` is a mean and lower is better."""
        score_arrays = self.score_arrays
        n_features, n_candidates = score_arrays.status.shape
        columns = {
            "feature": self.features.repeat(n_candidates),
            "family": np.tile(np.array(self.candidates, object), n_features),
            "status": format_statuses(score_arrays.status.ravel()),
            "df": score_arrays.effective_df.ravel(),
        }
        for name in ("loglik", "aic", "bic", "gaic", "log_score", "crps"):
            columns[name] = get_criterion_values(score_arrays, name, self.rule.gaic_k).ravel()
        return pd.DataFrame(columns | {"weight": self.choice.weight.ravel()})
