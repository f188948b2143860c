"""External validation: the scores of a new cohort under the frozen fits, compared with the cross-validated scores."""

import textwrap
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from perseo_cv.errors import format_count
from perseo_cv.numerics.arrays import Floats
from perseo_cv.prediction.frozen import FrozenModel, map_frozen_models
from perseo_cv.prediction.summaries import LINE_WIDTH, validation_summary
from perseo_cv.selection.analysis import Analysis
from perseo_cv.selection.rules import NO_CANDIDATE
from perseo_cv.status import Status, format_statuses, select_first_status
from perseo_cv.study.cohorts import build_cohort, reject_leakage

_SCORE_COLUMNS = ("n", "n_unscored", "log_score", "log_score_mixture", "crps")


def validate_on_cohort(
    analysis: Analysis, matrix: Any, samples: pd.DataFrame | None, crps: bool, **options: Any
) -> pd.DataFrame:
    """Return the table of `Result.validate`."""
    cohort = build_cohort(analysis.study, matrix, samples, **options)
    reject_leakage(analysis.study, cohort)
    winner, best = analysis.choice.winner, analysis.best
    scores = np.full((len(winner), len(_SCORE_COLUMNS)), np.nan)
    task = partial(_score_chunk, with_crps=bool(crps))
    indices_with_winner = np.flatnonzero(winner != NO_CANDIDATE)
    for chunk_indices, chunk_scores in map_frozen_models(task, analysis, cohort, indices_with_winner, "Validating"):
        scores[chunk_indices] = chunk_scores

    table = pd.DataFrame(scores, analysis.features, _SCORE_COLUMNS)
    table[["n", "n_unscored"]] = table[["n", "n_unscored"]].fillna(0).astype(np.int64)
    winner_log_score = analysis.score_arrays.log_score[np.arange(len(winner)), winner]
    cv_log_score = np.where(winner == NO_CANDIDATE, np.nan, winner_log_score)
    table["family"], table["cv_log_score"] = best["family"], cv_log_score
    table["cv_n"] = np.where(np.isnan(cv_log_score), 0, analysis.score_arrays.n_scored)
    status_conditions = {
        Status.NEW_LEVELS_NOT_ESTIMABLE: (table["n"] == 0) & (table["n_unscored"] > 0),
        Status.NO_NEW_VALUES: table["n"] == 0,
        Status.NEW_VALUE_OUTSIDE_SUPPORT: np.isneginf(table["log_score"]),
        Status.SCORE_FAILED: table["log_score"].isna(),
    }
    table["status"] = format_statuses(
        np.where(winner == NO_CANDIDATE, analysis.status, select_first_status(status_conditions)),
        analysis.rule.criterion,
    )
    table = table[
        ["family", "n", "log_score", "log_score_mixture", "crps", "n_unscored", "cv_n", "cv_log_score", "status"]
    ]
    heading = f"{format_count(len(table), 'feature')}, {format_count(len(cohort.dataset.sample_ids), 'new sample')}."
    notes = (textwrap.fill(note, LINE_WIDTH, subsequent_indent="  ") for note in cohort.dataset.notes)
    table.attrs["summary"] = "\n".join([heading, "", validation_summary(table), *notes])
    return table


def _score_chunk(model: FrozenModel, with_crps: bool) -> Floats:
    """Return the values of _SCORE_COLUMNS, with one row per feature."""
    is_observed = model.get_new_observations().observed_or_censored
    is_scored = is_observed & model.is_estimable()
    mixture_terms = np.full((len(model.fits), *is_scored.shape), -np.inf)
    log_score, crps = np.empty((2, *is_scored.shape))
    for candidate_index, feature_indices, predictive in model.iter_predictives(mixture=True):
        log_weights = np.log(model.weight[feature_indices, candidate_index, None])
        mixture_terms[candidate_index, feature_indices] = predictive.compute_log_probability() + log_weights
    for _, feature_indices, predictive in model.iter_predictives(mixture=False):
        log_score[feature_indices] = predictive.compute_log_probability()
        y = np.where(is_scored[feature_indices] & with_crps, predictive.data.y, np.nan)
        crps[feature_indices] = predictive.build_moment_matched_distribution().crps(y)
    n_scored, has_value = is_scored.sum(axis=1), is_scored & ~np.isnan(model.new_chunk.y)

    def sum_scored_values(values: Floats) -> Floats:
        totals = np.where(is_scored, values, 0.0).take(model.new_state.test, axis=1).sum(axis=1)
        return np.where(n_scored > 0, totals, np.nan)

    n_values = np.where(has_value.any(axis=1), has_value.sum(axis=1), np.nan)
    mean_crps = sum_scored_values(np.where(has_value, crps, 0.0)) / n_values
    mixture_log_score = special.logsumexp(mixture_terms, axis=0)
    n_unscored = is_observed.sum(axis=1) - n_scored
    return np.column_stack(
        [n_scored, n_unscored, sum_scored_values(log_score), sum_scored_values(mixture_log_score), mean_crps]
    )
