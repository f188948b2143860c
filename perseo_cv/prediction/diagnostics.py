"""Diagnostic tables for the plots and the report. A result stores no per-sample scores, so these refit the folds."""

from dataclasses import replace

import numpy as np
import pandas as pd

from perseo_cv.fitting.candidate import parse_candidate
from perseo_cv.learning.state import add_learned_priors
from perseo_cv.learning.subsampling import FeatureBudget
from perseo_cv.prediction.residuals import compute_held_out_residuals
from perseo_cv.prediction.summaries import HeldOutTables
from perseo_cv.selection.analysis import Analysis
from perseo_cv.selection.cross_validation import cross_validate, score_features
from perseo_cv.selection.rules import NO_CANDIDATE
from perseo_cv.selection.summary import choose_example_feature
from perseo_cv.status import FITTED_STATUSES, Status

# `max_entries` residuals estimate a proportion to about 0.1%, and `min_features` estimate one sample's root mean square
# residual to about 5%.
_CALIBRATION_BUDGET = FeatureBudget(min_features=200, max_features=None, max_entries=500_000)


def compute_log_score_gains(analysis: Analysis) -> pd.Series:
    """Return, by feature, the winner's held-out log-score minus the conventional family's, per scored sample.

    It is NaN unless both have a score. A conventional family that the run did not score is scored on the same folds.
    """
    study, scores, winner = analysis.study, analysis.score_arrays, analysis.choice.winner
    baseline_name, plan = study.conventional_candidate, analysis.build_refit_plan()
    winner_score = np.where(winner == NO_CANDIDATE, np.nan, scores.log_score[np.arange(len(winner)), winner])
    baseline_score, needs_baseline = np.full(len(winner_score), np.nan), ~np.isnan(winner_score)
    if baseline_name in analysis.candidates:
        baseline_index = analysis.candidates.index(baseline_name)
        baseline_score[:] = scores.log_score[:, baseline_index]
        needs_baseline &= scores.status[:, baseline_index] == Status.SCREENED_OUT
    if len(feature_indices := np.flatnonzero(needs_baseline)):
        baseline_plan = replace(
            plan, candidates=(parse_candidate(baseline_name, study.kind),), only_bic_ambiguous=False
        )
        if plan.full_state.priors.learned and baseline_name not in plan.full_state.priors.learned:
            all_candidates = (*plan.candidates, *baseline_plan.candidates)
            fold_states = add_learned_priors(
                study, plan.fold_states, all_candidates, analysis.workers.run_learning_tasks
            )
            baseline_plan = replace(baseline_plan, fold_states=tuple(fold_states))
        baseline_arrays = score_features(study, baseline_plan, analysis.workers, feature_indices)
        baseline_score[feature_indices] = baseline_arrays.log_score[:, 0]
    with np.errstate(invalid="ignore"):
        return pd.Series((winner_score - baseline_score) / scores.n_scored, analysis.features)


def subsample_residuals(analysis: Analysis) -> pd.DataFrame:
    """Return the winners' held-out residuals, for all features or, in a large run, for a seeded subsample."""
    analysis.build_refit_plan()  # Raises if the run has no folds.
    sample_ids, winner = analysis.study.dataset.sample_ids, analysis.choice.winner
    feature_indices = np.flatnonzero(winner != NO_CANDIDATE)
    if len(feature_indices) > (n_features := _CALIBRATION_BUDGET.count_features(len(sample_ids))):
        rng = np.random.default_rng(analysis.study.seed % 2**64)
        feature_indices = np.sort(rng.choice(feature_indices, n_features, replace=False))
    residuals = compute_held_out_residuals(analysis, feature_indices, winner[feature_indices])
    return pd.DataFrame(residuals, analysis.features[feature_indices], sample_ids)


def compute_top_candidate_residuals(analysis: Analysis, feature: str, n_candidates: int = 3) -> pd.DataFrame:
    """Return the held-out residuals of `feature` under its best `n_candidates` candidates, as candidates x samples."""
    analysis.build_refit_plan()  # Raises if the run has no folds.
    feature_index = analysis.get_feature_index(feature)
    candidate_indices = np.array(analysis.rank_candidates(feature_index)[:n_candidates], np.intp)
    names = [analysis.candidates[index] for index in candidate_indices]
    residuals = compute_held_out_residuals(analysis, np.full(len(candidate_indices), feature_index), candidate_indices)
    return pd.DataFrame(residuals, names)


def build_held_out_tables(analysis: Analysis) -> HeldOutTables | None:
    """Return the report's tables on held-out samples, or None if the run has no folds or no winner."""
    if not analysis.plan.fold_states or (analysis.choice.winner == NO_CANDIDATE).all():
        return None
    return HeldOutTables(
        compute_log_score_gains(analysis),
        subsample_residuals(analysis),
        compute_top_candidate_residuals(analysis, choose_example_feature(analysis)),
    )


def compute_pointwise_scores(analysis: Analysis, feature: str) -> pd.DataFrame:
    """Return the held-out log-scores of `feature`, as samples x candidates. This implements `Result.pointwise`."""
    feature_index = analysis.get_feature_index(feature)
    held_out = cross_validate(analysis.study.get_chunk(np.array([feature_index])), analysis.build_refit_plan())
    status = analysis.score_arrays.status[feature_index]
    has_score = np.isin(status, (*FITTED_STATUSES, Status.HELD_OUT_OUTSIDE_SUPPORT))
    values = np.where(held_out.is_scored.T & has_score & ~held_out.has_failed.T, held_out.log_score[:, 0].T, np.nan)
    values = values[np.argsort(held_out.sample_indices)]
    return pd.DataFrame(values, analysis.study.dataset.sample_ids, pd.Index(analysis.candidates, name="family"))
