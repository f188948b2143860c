"""Randomised quantile residuals of held-out or new samples (Dunn and Smyth 1996, J Comput Graph Stat 5:236)."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from perseo_cv.data.chunks import Chunk
from perseo_cv.errors import InputWarning, format_count, format_list, inflect
from perseo_cv.numerics.arrays import Floats, Ints
from perseo_cv.prediction.frozen import FrozenModel, get_sample_ids, make_model_factory, resolve_measured_cohort
from perseo_cv.prediction.random_draws import draw_uniform_by_id
from perseo_cv.selection.analysis import Analysis
from perseo_cv.selection.cross_validation import iter_fold_predictions
from perseo_cv.selection.plan import EvaluationPlan
from perseo_cv.selection.rules import NO_CANDIDATE
from perseo_cv.study.cohorts import Cohort


def compute_residuals(
    analysis: Analysis, matrix: Any = None, samples: pd.DataFrame | None = None, **options: Any
) -> pd.DataFrame:
    """Return the table of `Result.residuals`."""
    cohort, winner = resolve_measured_cohort(analysis.study, matrix, samples, **options), analysis.choice.winner
    if cohort is None:
        analysis.build_refit_plan()  # Raises InputError if the run has no folds.
        values = compute_held_out_residuals(analysis, np.arange(len(winner)), winner)
    else:
        values = _compute_cohort_residuals(analysis, cohort)
    return pd.DataFrame(values, analysis.features, get_sample_ids(analysis.study, cohort), copy=False)


def _compute_cohort_residuals(analysis: Analysis, cohort: Cohort) -> Floats:
    study, sample_ids, build_model = analysis.study, cohort.dataset.sample_ids, make_model_factory(analysis, cohort)
    if n_shared := len(shared_ids := sample_ids[sample_ids.isin(study.dataset.sample_ids)]):
        warnings.warn(
            f"{format_count(n_shared, 'new sample')} "
            f"{inflect(n_shared, 'has the id of a training sample', 'have the ids of training samples')}: "
            f"{format_list(shared_ids)}. The z-scores of samples that were used in the fits are too small. "
            "Pass no new samples to get held-out residuals.",
            InputWarning,
            stacklevel=4,
        )

    def build_arguments(chunk_indices: Ints) -> tuple[FrozenModel, Floats]:
        return build_model(chunk_indices), draw_uniform_by_id(analysis.features[chunk_indices], sample_ids, study.seed)

    n_samples = max(len(sample_ids), len(study.sample_indices))
    index_chunks = analysis.workers.split_features(np.arange(len(analysis.features)), n_samples)
    results = analysis.workers.map_chunks(_compute_cohort_chunk, build_arguments, index_chunks, "Residuals")
    return np.vstack([chunk_residuals for _, chunk_residuals in results])


def _compute_cohort_chunk(model: FrozenModel, uniform: Floats) -> Floats:
    tails = np.full((2, *uniform.shape), np.nan)
    for _, feature_indices, predictive in model.iter_predictives(mixture=False):
        tails[:, feature_indices] = predictive.compute_randomised_tails(uniform[feature_indices])
    return np.where(model.is_estimable(), _to_normal_scores(*tails), np.nan)


def compute_held_out_residuals(analysis: Analysis, feature_indices: Ints, candidate_indices: Ints) -> Floats:
    """Return held-out quantile residuals, with shape (len(`feature_indices`), n_samples).

    The residuals of feature `feature_indices[i]` are computed under candidate `candidate_indices[i]`.
    """
    study, workers, sample_ids = analysis.study, analysis.workers, analysis.study.dataset.sample_ids
    index_chunks = []
    for candidate_index in np.unique(candidate_indices[candidate_indices != NO_CANDIDATE]):
        index_chunks += workers.split_features(np.flatnonzero(candidate_indices == candidate_index), len(sample_ids))

    def build_arguments(chunk_indices: Ints) -> tuple[Chunk, EvaluationPlan, Floats]:
        plan = analysis.build_refit_plan([candidate_indices[chunk_indices[0]]])
        uniform = draw_uniform_by_id(analysis.features[feature_indices[chunk_indices]], sample_ids, study.seed)
        return study.get_chunk(feature_indices[chunk_indices]), plan, uniform

    values = np.full((len(feature_indices), len(sample_ids)), np.nan)
    results = workers.map_chunks(_compute_held_out_chunk, build_arguments, index_chunks, "Residuals")
    for chunk_indices, chunk_values in results:
        values[chunk_indices] = chunk_values
    return values


def _compute_held_out_chunk(chunk: Chunk, plan: EvaluationPlan, uniform: Floats) -> Floats:
    """Return the residuals under the only candidate of `plan`.

    A sample that is held out in several folds uses the average of their predictive distributions.
    """
    lower_sum, upper_sum, fold_counts = np.zeros((3, *chunk.y.shape))
    for sample_indices, test_data, [predictive] in iter_fold_predictions(chunk, plan):
        is_observed = test_data.observed_or_censored
        converged_predictive = replace(predictive, data=test_data.select_entries(predictive.fit.converged[:, None]))
        # 1 - lower rounds to zero for a residual above 8, so the two tails are summed separately.
        tails = converged_predictive.compute_randomised_tails(uniform[:, sample_indices])
        lower, upper = np.where(is_observed, tails, 0.0)
        lower_sum[:, sample_indices] += lower
        upper_sum[:, sample_indices] += upper
        fold_counts[:, sample_indices] += is_observed
    fold_counts[fold_counts == 0] = np.nan
    return _to_normal_scores(lower_sum / fold_counts, upper_sum / fold_counts)


def _to_normal_scores(lower: Floats, upper: Floats) -> Floats:
    """Return the standard normal quantile of `lower`, computed from the smaller tail probability for precision."""
    return np.copysign(special.ndtri(np.maximum(np.minimum(lower, upper), np.finfo(float).tiny)), lower - upper)
