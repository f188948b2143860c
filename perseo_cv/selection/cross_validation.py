"""Score every candidate on many features, one chunk at a time: first the fits to all samples, and then the folds."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from perseo_cv.data.chunks import Chunk, SparseChunk
from perseo_cv.fitting.observations import Observations
from perseo_cv.fitting.predictive import Predictive
from perseo_cv.fitting.priors import FLAT_PRIORS
from perseo_cv.fitting.training import TrainingSet
from perseo_cv.learning.compression import estimate_compressed_rows
from perseo_cv.learning.subsampling import classify_features
from perseo_cv.numerics.arrays import Bools, Floats, Ints
from perseo_cv.selection.paired_errors import sum_by_cluster, summarise_paired_differences
from perseo_cv.selection.plan import EvaluationPlan
from perseo_cv.selection.scores import Scores
from perseo_cv.selection.workers import Workers
from perseo_cv.status import Status, select_first_status
from perseo_cv.study.study import Study


@dataclass(frozen=True, eq=False)
class HeldOutScores:
    """Pointwise held-out scores. A sample that is held out several times gets its mean.

    The samples are in order of id, so that not even rounding depends on their order in the input.
    """

    is_scored: Bools  # (n_features, n_samples). The scores are zero elsewhere.
    log_score: Floats  # (n_candidates, n_features, n_samples), as is the next.
    crps: Floats | None
    has_failed: Bools  # (n_candidates, n_features): whether any fold failed.
    sample_indices: Ints
    weight: Floats | None = None
    """For compressed samples, the frequency weight of each entry. `sample_indices` then holds representatives."""

    def sum_over_samples(self, values: np.ndarray) -> Floats:
        """Return the sum of `values` over the last axis, with any frequency weights."""
        return (values if self.weight is None else np.where(self.weight > 0, values, 0.0) * self.weight).sum(axis=-1)


def score_features(study: Study, plan: EvaluationPlan, workers: Workers, feature_indices: Ints | None = None) -> Scores:
    """Score the features `feature_indices` in that order, or all of them. Checkpointed chunks are not refitted."""
    features = np.arange(len(study.dataset.features)) if feature_indices is None else feature_indices
    scores = Scores.allocate(plan, len(features))
    checkpoints = workers.checkpoints and workers.checkpoints.extend_key(plan)
    output_indices, is_compressed = np.arange(len(features)), plan.can_compress(study)
    # Random terms and wide designs cost more per entry, so fewer entries amortise the overhead of a chunk.
    design = plan.full_state.designs["mu"]
    cost = len(plan.candidates) * (4 if design.random_terms else min(1 + design.n_columns // 8, 4))
    if is_compressed:
        chunks = workers.split_by_row_count(output_indices, estimate_compressed_rows(study, features), cost)
    else:
        chunks = workers.split_features(output_indices, len(plan.clusters), cost)
    pending_chunks = []
    for indices in chunks:
        saved_scores = checkpoints and checkpoints.load_chunk(features[indices], Scores.allocate(plan, len(indices)))
        if saved_scores:
            scores.assign_features(saved_scores, indices)
        else:
            pending_chunks.append(indices)
    plan = plan.strip_for_workers()
    label = "Fitting" if len(pending_chunks) == len(chunks) else "Resuming"
    results = workers.map_chunks(
        score_chunk,
        lambda indices: (study.get_chunk_for_fitting(features[indices], is_compressed), plan),
        pending_chunks,
        label,
    )
    with closing(results):
        for indices, chunk_scores in results:
            scores.assign_features(chunk_scores, indices)
            if checkpoints:
                checkpoints.save_chunk(features[indices], chunk_scores)
    return scores


def score_chunk(chunk: Chunk | SparseChunk, plan: EvaluationPlan) -> Scores:
    """Fit every candidate to all samples of `chunk`, and cross-validate the features for which a fit succeeded."""
    scores, data = Scores.allocate(plan, len(chunk.feature_indices)), plan.full_state.select_samples(chunk, "train")
    clusters = plan.get_clusters(data.compressed.sample_indices if data.compressed else plan.full_state.train)
    is_usable, feature_status = classify_features(data)
    scores.status[:] = feature_status[:, None]
    is_fitted = np.zeros(scores.status.shape, bool)
    if len(indices := np.flatnonzero(is_usable)):
        full_scores, is_fitted[indices] = _fit_all_samples(data.select_features(indices), clusters, plan)
        scores.assign_features(full_scores, indices)
    scores.n_observed[:] = scores.n_clusters[:] = data.count_samples(data.observed_or_censored)
    if clusters is not None:
        scores.n_clusters[:] = np.count_nonzero(sum_by_cluster(data.observed_or_censored, clusters), axis=1)

    needs_folds = is_fitted.any(axis=1) & bool(plan.fold_states)
    if plan.only_bic_ambiguous:
        needs_folds &= scores.is_bic_ambiguous
    if len(indices := np.flatnonzero(needs_folds)):
        _add_held_out_scores(scores, indices, is_fitted[indices], chunk.select_features(indices), plan)
    return scores


def _fit_all_samples(data: Observations, clusters: Ints | None, plan: EvaluationPlan) -> tuple[Scores, Bools]:
    """Fit every candidate to all samples, both under its priors and by maximum likelihood.

    Return the scores, and a mask (n_features, n_candidates) of the usable fits under the priors. A failed
    maximum-likelihood fit excludes a candidate from the information criteria only.
    """
    scores, training, is_observed = Scores.allocate(plan, len(data.y)), TrainingSet(data), data.observed_or_censored
    has_too_few_values = data.count_samples(is_observed) <= training.get_basis("mu").rank
    pointwise_loglik = np.empty((len(plan.candidates), *data.y.shape))
    is_fitted = np.zeros(scores.status.shape, bool)
    for index, candidate in enumerate(plan.candidates):
        posterior_fit, log_marginal = training.fit(candidate, plan.full_state.priors)
        ml_fit = training.fit(candidate, FLAT_PRIORS)[0]
        pointwise_loglik[index] = np.where(is_observed, Predictive(ml_fit, data).compute_log_probability(), 0.0)
        loglik = data.apply_weights(pointwise_loglik[index]).sum(axis=1)
        atoms_without_mass = [atom for atom in candidate.transform.atoms if atom not in candidate.mass_points]
        failures = {
            Status.TOO_FEW_VALUES: has_too_few_values,
            Status.NO_POINT_MASS: np.isin(data.y, atoms_without_mass).any(axis=1),
            Status.OUTSIDE_SUPPORT: training.has_values_outside_support(candidate),
            Status.FIT_FAILED: ~posterior_fit.converged,
        }
        has_fit = is_fitted[:, index] = ~np.any(list(failures.values()), axis=0)
        has_ml_fit = has_fit & ml_fit.converged & np.isfinite(loglik)
        scores.status[:, index] = select_first_status(failures | {Status.UNPENALISED_FIT_FAILED: ~has_ml_fit})
        scores.df[:, index] = training.compute_fixed_df(candidate)
        scores.random_df[:, index] = np.where(has_ml_fit, training.compute_random_df(candidate), 0.0)
        scores.loglik[:, index] = np.where(has_ml_fit, loglik, np.nan)
        scores.log_marginal[has_fit, index] = log_marginal[has_fit]
        scores.fits[index].assign_features(posterior_fit.select_features(has_fit), has_fit)
    weight = data.compressed.weight if data.compressed else None
    scores.paired_se["loglik"][:], scores.max_paired_difference["loglik"][:] = summarise_paired_differences(
        pointwise_loglik, is_observed, clusters, weight
    )
    return scores, is_fitted


def _add_held_out_scores(
    scores: Scores, feature_indices: Ints, is_fitted: Bools, chunk: Chunk | SparseChunk, plan: EvaluationPlan
) -> None:
    """Cross-validate `chunk`, and write its scores and statuses into `scores` at `feature_indices`."""
    held_out = cross_validate(chunk, plan)
    n_scored = scores.n_scored[feature_indices] = np.rint(held_out.sum_over_samples(held_out.is_scored))
    is_unscored = np.broadcast_to((n_scored == 0)[:, None], is_fitted.shape)
    is_valid = is_fitted & ~held_out.has_failed.T & ~is_unscored

    def aggregate_score(name: str, pointwise_scores: Floats) -> Floats:
        """Store the paired statistics of the score `name`, and return its sums, (n_features, n_candidates)."""
        clusters = plan.get_clusters(held_out.sample_indices)
        statistics = summarise_paired_differences(pointwise_scores, held_out.is_scored, clusters, held_out.weight)
        with np.errstate(over="ignore"):
            scores.paired_se[name][feature_indices], scores.max_paired_difference[name][feature_indices] = statistics
        return np.where(is_valid, held_out.sum_over_samples(pointwise_scores).T, np.nan)

    scores.log_score[feature_indices] = aggregate_score("log_score", held_out.log_score)
    if held_out.crps is not None:
        # An undetected entry has no CRPS, so the detected values are reweighted to represent all scored entries.
        has_value = ~np.isnan(chunk.y[:, held_out.sample_indices]) if isinstance(chunk, Chunk) else True
        value_weight = n_scored / np.maximum(held_out.sum_over_samples(held_out.is_scored & has_value), 1)
        total_crps = -aggregate_score("crps", -held_out.crps * value_weight[:, None])
        scores.crps[feature_indices] = total_crps / np.maximum(n_scored, 1)[:, None]
    failures = {
        Status.HELD_OUT_NOT_ESTIMABLE: is_fitted & is_unscored,
        Status.FOLD_FAILED: is_fitted & held_out.has_failed.T,
        Status.HELD_OUT_OUTSIDE_SUPPORT: np.isneginf(scores.log_score[feature_indices]),
    }
    scores.status[feature_indices] = select_first_status(failures, scores.status[feature_indices])


def cross_validate(chunk: Chunk | SparseChunk, plan: EvaluationPlan) -> HeldOutScores:
    """Fit every candidate to each training set, and score the samples that it holds out."""
    has_failed = np.zeros((len(plan.candidates), len(chunk.feature_indices)), bool)
    fold_results = (
        (sample_indices, test_data, _score_fold(test_data, predictions, plan.crps, has_failed))
        for sample_indices, test_data, predictions in iter_fold_predictions(chunk, plan)
    )
    if isinstance(chunk, SparseChunk):
        indices_by_fold, test_sets, scores_by_fold = zip(*fold_results, strict=True)
        scores = np.concatenate(scores_by_fold, axis=3)
        weight = np.hstack([test_data.compressed.weight for test_data in test_sets])
        is_scored = np.hstack([test_data.observed_or_censored for test_data in test_sets])
        crps = scores[1] if plan.crps else None
        return HeldOutScores(is_scored, scores[0], crps, has_failed, np.concatenate(indices_by_fold), weight)
    # Samples are the first axis while accumulating, so that each sample's scores are contiguous.
    n_repeats, id_rank = np.zeros(chunk.y.shape[::-1]), np.argsort(plan.full_state.train)
    totals = np.zeros((len(n_repeats), 1 + plan.crps, *has_failed.shape))
    for sample_indices, test_data, fold_scores in fold_results:
        n_repeats[id_rank[sample_indices]] += test_data.observed_or_censored.T
        totals[id_rank[sample_indices]] += np.moveaxis(fold_scores, 3, 0)
    scores = np.ascontiguousarray(np.moveaxis(totals / np.maximum(n_repeats, 1)[:, None, None], 0, 3))
    is_scored = np.ascontiguousarray(n_repeats.T > 0)
    return HeldOutScores(is_scored, scores[0], scores[1] if plan.crps else None, has_failed, plan.full_state.train)


def iter_fold_predictions(
    chunk: Chunk | SparseChunk, plan: EvaluationPlan
) -> Iterator[tuple[Ints, Observations, list[Predictive]]]:
    """Yield, for each fold, the held-out sample indices, their values, and each candidate's predictive distribution.

    A value whose predictor is not estimable from the training samples is set to missing, for all candidates.
    """
    is_observed = plan.full_state.build_observations(chunk).observed_or_censored if isinstance(chunk, Chunk) else None
    for fold in plan.fold_states:
        training, test_data = TrainingSet(fold.select_samples(chunk, "train")), fold.select_samples(chunk, "test")
        is_scorable = training.is_estimable(test_data) & (True if is_observed is None else is_observed[:, fold.test])
        test_data = test_data.select_entries(is_scorable)
        sample_indices = test_data.compressed.sample_indices if test_data.compressed else fold.test
        predictions = [training.fit_predict(candidate, fold.priors, test_data) for candidate in plan.candidates]
        yield sample_indices, test_data, predictions


def _score_fold(test_data: Observations, predictions: list[Predictive], with_crps: bool, has_failed: Bools) -> Floats:
    """Return one fold's log-scores and any CRPS, and set `has_failed` for the candidates and features that fail in it.

    The result is (1 + with_crps, n_candidates, n_features, n_test_samples).
    """
    is_observed = test_data.observed_or_censored
    scores = np.zeros((1 + with_crps, len(predictions), *test_data.y.shape))
    for index, predictive in enumerate(predictions):
        converged, log_score = predictive.fit.converged, predictive.compute_log_probability()
        has_failed[index] |= is_observed.any(axis=1) & ~converged | (is_observed & np.isnan(log_score)).any(axis=1)
        np.copyto(scores[0, index], log_score, where=is_observed)
        if with_crps:
            y = np.where(converged[:, None], test_data.y, np.nan)
            crps = predictive.build_moment_matched_distribution().crps(y)
            np.copyto(scores[1, index], crps, where=~np.isnan(test_data.y))
    return scores
