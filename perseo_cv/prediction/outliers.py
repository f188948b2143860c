"""Detection of outlying values of one feature in one sample.

Each feature's suspected outliers among the training values are excluded, and every candidate is refitted. A value's
p-value then comes from the mixture of the candidates. The mixture weights come from the marginal likelihood, in which
the likelihood of a suspected outlier is bounded below by a contamination term. An outlier therefore neither inflates
the fitted scale nor favours a heavy-tailed candidate, while a heavy tail that other values support is retained.
"""

from functools import partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from perseo_cv.errors import InputError
from perseo_cv.fitting.observations import Observations
from perseo_cv.fitting.predictive import Predictive
from perseo_cv.fitting.priors import FIXED_PRIORS
from perseo_cv.fitting.training import TrainingSet
from perseo_cv.numerics.arrays import Bools, Floats, Ints
from perseo_cv.prediction.frozen import FrozenModel, map_frozen_models, resolve_measured_cohort
from perseo_cv.selection.analysis import Analysis
from perseo_cv.selection.rules import NO_CANDIDATE, fit_candidate_weights

# The suspected outliers of a feature are its most extreme value, and all with |z| above _SUSPECT_Z, up to the fraction
# _MAX_SUSPECT_FRACTION of its values.
_SUSPECT_Z = 3.0
_MAX_SUSPECT_FRACTION = 0.2
# The log density of the contamination term is this far below the mean log density, like a normal value at |z| = 4.
_CONTAMINATION_LOG_PENALTY = 7.5
# A sample's z-scores are rescaled only if it has at least this many.
_MIN_FEATURES_TO_RESCALE = 50
# The median absolute deviation of the standard normal distribution.
_NORMAL_MAD = 0.6745


class OutlierScores(NamedTuple):
    """The results for one chunk. The tested entries are the suspected outliers, or the values of new samples."""

    screening: Floats
    """(2, n_features, n_samples): the winner's z and location, which are used for the untested entries."""
    tested_indices: tuple[Ints, ...]
    """The feature indices and the sample indices of the tested entries."""
    log_marginal: Floats  # (n_features, n_candidates)
    entry_log_marginal: Floats
    """(n_candidates, n_tested): each tested entry's contribution to `log_marginal`. Zero for new samples."""
    tails: Floats  # (n_candidates, 2, n_tested): P(Y <= y) and P(Y >= y).
    expected: Floats  # (n_candidates, n_tested)


def find_outliers(
    analysis: Analysis, matrix: Any, samples: pd.DataFrame | None, padj: float, **options: Any
) -> pd.DataFrame:
    """Return the table of `Result.outliers`."""
    if not (isinstance(padj, Real) and 0 < float(padj) <= 1):
        raise InputError(f"padj, the largest adjusted p-value to list, must be a number in (0, 1], got {padj!r}.")
    cohort, winner = resolve_measured_cohort(analysis.study, matrix, samples, **options), analysis.choice.winner
    assay, task = cohort or analysis.study, partial(_score_chunk, has_new_samples=cohort is not None)
    indices_with_winner = np.flatnonzero(winner != NO_CANDIDATE)
    results = list(map_frozen_models(task, analysis, cohort, indices_with_winner, "Finding outliers"))
    z, expected = np.full((2, len(winner), len(assay.dataset.sample_ids)), np.nan)
    log_marginal = np.vstack([np.empty((0, len(analysis.candidates))), *(scores.log_marginal for _, scores in results)])
    log_prior = np.log(fit_candidate_weights(log_marginal, analysis.plan.candidates, None))
    for chunk_indices, scores in results:
        z[chunk_indices], expected[chunk_indices] = scores.screening
        tested_features, tested_samples = scores.tested_indices
        log_weights = (scores.log_marginal[tested_features] + log_prior).T - scores.entry_log_marginal
        weights = special.softmax(np.nan_to_num(log_weights, nan=-np.inf), axis=0)
        mixture_tails = np.where(weights[:, None] > 0, weights[:, None] * scores.tails, 0.0).sum(axis=0)
        entries = chunk_indices[tested_features], tested_samples
        z[entries] = _to_z_scores(*mixture_tails)
        expected[entries] = np.take_along_axis(scores.expected, weights.argmax(axis=0)[None], 0)[0]
    z /= _estimate_sample_scales(z)
    pvalues = 2 * special.ndtr(-np.abs(z))
    adjusted_pvalues = np.apply_along_axis(_adjust_pvalues, 0, pvalues)
    feature_indices, sample_indices = np.nonzero(adjusted_pvalues <= padj)
    unique_features, inverse = np.unique(feature_indices, return_inverse=True)
    statistics = {"expected": expected, "z": z, "pvalue": pvalues, "padj": adjusted_pvalues}
    table = pd.DataFrame(
        {
            "feature": analysis.features[feature_indices],
            "sample": assay.dataset.sample_ids[sample_indices],
            "value": assay.get_chunk(unique_features).y[inverse, sample_indices],
            **{name: values[feature_indices, sample_indices] for name, values in statistics.items()},
        }
    )
    return table.sort_values(["pvalue", "feature", "sample"], ignore_index=True)


@np.errstate(all="ignore")
def _score_chunk(model: FrozenModel, has_new_samples: bool) -> OutlierScores:
    """Refit every candidate without the suspected outliers, and evaluate each refit at the tested entries."""
    state, data = model.training_state, model.training_state.build_observations(model.training_chunk)
    screening = _screen_training_values(model, data)
    is_suspect = _flag_suspects(np.abs(screening[0]))
    for feature_indices, fit in model.iter_winning_fits():
        # Under zero inflation, no low value has an extreme z, so the lowest one is always a suspect.
        if fit.candidate.family.get_parameter_names("inflation"):
            is_suspect[feature_indices, np.nan_to_num(screening[0][feature_indices], nan=np.inf).argmin(axis=1)] = True
    training = TrainingSet(data.select_entries(~is_suspect), state.train)
    priors = FIXED_PRIORS if state.priors.is_flat else state.priors
    # A suspect that is not estimable from the other values, such as the only one in its factor level, is not tested.
    screening[0][is_suspect] = np.nan
    is_suspect &= training.is_estimable(data)
    test_data = model.get_new_observations() if has_new_samples else data
    is_tested = training.is_estimable(test_data) & test_data.observed_or_censored if has_new_samples else is_suspect
    log_marginals, suspect_log_densities, tails, expected = [], [], [], []
    best_mean_log_density = np.full(len(data.y), -np.inf)
    has_uninflated_fit = np.any(
        [
            saved_fit.converged & (not saved_fit.candidate.family.get_parameter_names("inflation"))
            for saved_fit in model.fits
        ],
        axis=0,
    )
    for saved_fit in model.fits:
        fit, log_marginal = training.fit(saved_fit.candidate, priors)
        predictive = training.build_predictive(fit, data)
        log_density = predictive.compute_log_probability()
        mean_log_density = np.nanmean(np.where(is_suspect, np.nan, log_density), axis=1)
        best_mean_log_density = np.fmax(best_mean_log_density, mean_log_density)
        # Without any zero in the data, the prior alone gives zero inflation a probability of about 1 / n_samples. That
        # would be a lower bound on the p-value of a silenced gene, so zero-inflated candidates are excluded there.
        is_inflated = bool(saved_fit.candidate.family.get_parameter_names("inflation"))
        is_excluded = is_inflated & ~(training.data.y == 0).any(axis=1) & has_uninflated_fit
        is_usable = saved_fit.converged & np.isfinite(log_marginal) & ~is_excluded
        log_marginals.append(np.where(is_usable, log_marginal, -np.inf))
        suspect_log_densities.append(log_density[is_suspect])
        predictive = training.build_predictive(fit, test_data) if has_new_samples else predictive
        tails.append(_compute_inclusive_tails(predictive, is_tested)[:, is_tested])
        expected.append(_compute_location(predictive)[is_tested])
    suspect_features = is_suspect.nonzero()[0]
    contamination = best_mean_log_density[suspect_features] - _CONTAMINATION_LOG_PENALTY
    entry_log_marginal = np.logaddexp(np.fmax(suspect_log_densities, -np.inf), contamination)
    total_log_marginal = np.array(log_marginals).T
    np.add.at(total_log_marginal, suspect_features, entry_log_marginal.T)
    return OutlierScores(
        np.full((2, *is_tested.shape), np.nan) if has_new_samples else screening,
        is_tested.nonzero(),
        total_log_marginal,
        np.zeros(1) if has_new_samples else entry_log_marginal,
        np.array(tails),
        np.array(expected),
    )


def _screen_training_values(model: FrozenModel, data: Observations) -> Floats:
    """Return each training value's leverage-adjusted z under its winner, and the winner's location, stacked."""
    screening = np.full((2, *data.y.shape), np.nan)
    for feature_indices, fit in model.iter_winning_fits():
        subset = data.select_features(feature_indices)
        uncertainty = TrainingSet(subset, model.training_state.train).build_predictive(fit, subset).uncertainty
        plug_in = Predictive(fit, subset)
        leverage = np.square(uncertainty.mu_sd) * uncertainty.mu_information if uncertainty else 0.0
        tails = _compute_inclusive_tails(plug_in, subset.observed_or_censored)
        z = _to_z_scores(*tails) / np.sqrt(1 - np.minimum(leverage, 0.75))
        screening[:, feature_indices] = z, _compute_location(plug_in)
    return screening


def _flag_suspects(abs_z: Floats) -> Bools:
    ranks = np.argsort(np.argsort(-abs_z, axis=1, kind="stable"), axis=1)
    max_suspects = _MAX_SUSPECT_FRACTION * np.isfinite(abs_z).sum(axis=1, keepdims=True)
    return np.isfinite(abs_z) & ((ranks == 0) | ((abs_z > _SUSPECT_Z) & (ranks < max_suspects)))


def _compute_inclusive_tails(predictive: Predictive, mask: Bools) -> Floats:
    """Return P(Y <= y) and P(Y >= y) for the entries in `mask`.

    Under a detection curve, an undetected entry is too uninformative to be extreme in either tail.
    """
    masked = Predictive(predictive.fit, predictive.data.select_entries(mask), predictive.uncertainty)
    lower, upper = masked.compute_randomised_tails(np.ones(mask.shape))
    candidate = masked.fit.candidate
    is_atom = candidate.transform.data_support.discrete | np.isin(masked.data.y, candidate.mass_points)
    upper = upper + (np.where(is_atom, np.exp(masked.compute_log_probability()), 0.0) if is_atom.any() else 0.0)
    return np.array([lower, np.where(np.isnan(masked.data.y) & mask, 1.0, upper)])


def _to_z_scores(lower: Floats, upper: Floats) -> Floats:
    """Return the signed normal score of the smaller tail probability, or zero if both exceed 1/2."""
    return np.copysign(special.ndtri(np.clip(np.minimum(lower, upper), np.finfo(float).tiny, 0.5)), lower - upper)


def _compute_location(predictive: Predictive) -> Floats:
    """Return `mu` on the original scale, which for binomial data is a number of successes."""
    fit, data = predictive.fit, predictive.data
    mu = fit.candidate.family.get_parameter("mu").link.inverse(fit.compute_predictors(data)["mu"])
    mu = data.build_scaling(fit.candidate.transform, fit.origin, fit.unit).to_y(mu)
    return mu * data.trials if fit.candidate.family.support == "binomial" and data.trials is not None else mu


def _estimate_sample_scales(z: Floats) -> Floats:
    """Return each sample's robust standard deviation of `z`, at least 1, so that sample-wide noise is not flagged."""
    abs_z = np.ma.masked_invalid(np.abs(z))
    scales = np.ma.median(abs_z, axis=0).filled(0.0) / _NORMAL_MAD
    return np.where(abs_z.count(axis=0) >= _MIN_FEATURES_TO_RESCALE, np.maximum(scales, 1.0), 1.0)


def _adjust_pvalues(pvalues: Floats) -> Floats:
    """Apply the Benjamini-Yekutieli (2001) adjustment, which is valid under any correlation between features."""
    from scipy.stats import false_discovery_control

    has_pvalue, adjusted = ~np.isnan(pvalues), pvalues.copy()
    adjusted[has_pvalue] = false_discovery_control(pvalues[has_pvalue], method="by")
    return adjusted
