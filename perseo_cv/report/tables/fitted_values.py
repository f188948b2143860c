"""The report's values that are derived from the fitted models.

These are the fitted quantiles of each feature's winner and runner-up by group of samples, and the variance-stabilised
values for the principal components and the heat maps.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from perseo_cv.distributions.distribution import Distribution
from perseo_cv.distributions.mixture import Mixture
from perseo_cv.fitting.fit import Fit
from perseo_cv.fitting.observations import Observations
from perseo_cv.fitting.predictive import Predictive
from perseo_cv.numerics.arrays import Floats, Ints
from perseo_cv.prediction.components import (
    PrincipalComponents,
    compute_principal_components,
    select_most_variable_features,
)
from perseo_cv.prediction.normalise import normalise_matrix
from perseo_cv.report.contents import ReportContents
from perseo_cv.report.groupings import MAX_GROUP_SUMMARIES, Grouping
from perseo_cv.report.measures import QUANTILE_PROBABILITIES, compute_row_quantiles
from perseo_cv.selection.analysis import Analysis

# If the samples of a group differ in other covariates, the group's distribution is a mixture over its samples. Using
# every sample would take longer than the selection, so a large run subsamples about this many components in total.
_MAX_MIXTURE_COMPONENTS = 50_000
_MIN_COMPONENTS_PER_GROUP = 5
_PREDICTOR_TOLERANCE = 1e-12  # Linear predictors within this distance count as equal.

_N_PRINCIPAL_COMPONENTS = 5
_N_PCA_FEATURES = 500
# Stabilising a count needs a numerical search, so a matrix with more entries is reduced to its most variable features.
_MAX_STABILISED_ENTRIES = 200_000
_MIN_STABILISED_FEATURES = 200


def compute_fitted_quantiles(analysis: Analysis, groupings: Sequence[Grouping]) -> Floats:
    """Return the fitted quantiles, (n_features, n_groups, n_fits, n_probabilities).

    The fits are the winner and, unless n_features * n_groups exceeds `MAX_GROUP_SUMMARIES`, the runner-up. The groups
    of all `groupings` are concatenated. The quantiles are on the scale of `compute_normalised_values`, and are NaN
    where a feature has no such fit or no value in the group.
    """
    groups = [sample_indices for grouping in groupings for sample_indices in grouping.group_indices]
    top_candidates = np.column_stack([analysis.choice.winner, analysis.choice.runner_up])
    n_features = len(top_candidates)
    if n_features * len(groups) > MAX_GROUP_SUMMARIES:
        top_candidates = top_candidates[:, :1]
    max_components = max(_MAX_MIXTURE_COMPONENTS // (n_features * len(groups)), _MIN_COMPONENTS_PER_GROUP)
    quantiles = np.full((n_features, len(groups), top_candidates.shape[1], len(QUANTILE_PROBABILITIES)), np.nan)
    for candidate_index, fit in enumerate(analysis.score_arrays.fits):
        is_candidate = top_candidates == candidate_index

        def build_arguments(feature_indices: Ints, fit: Fit = fit) -> tuple[Fit, Observations, list[Ints], int]:
            data = analysis.build_observations(feature_indices)
            return fit.select_features(feature_indices), data, groups, max_components

        chunks = analysis.workers.split_features(np.flatnonzero(is_candidate.any(axis=1)), len(analysis.study.clusters))
        results = analysis.workers.map_chunks(_compute_chunk_quantiles, build_arguments, chunks, "Fitted distributions")
        for feature_indices, chunk_quantiles in results:
            quantiles[feature_indices, :, is_candidate[feature_indices].argmax(axis=1)] = chunk_quantiles
    return quantiles


def _compute_chunk_quantiles(fit: Fit, data: Observations, groups: list[Ints], max_components: int) -> Floats:
    """Return (n_features, n_groups, n_probabilities), with each sample's offset set to the feature's mean offset."""
    if data.offset is not None:
        data = replace(data, offset=data.offset.mean(axis=1, keepdims=True) + np.zeros((1, data.y.shape[1])))
    quantiles = [_compute_group_quantiles(fit, data.select_samples(indices), max_components) for indices in groups]
    return np.stack(quantiles, axis=1)


def _compute_group_quantiles(fit: Fit, data: Observations, max_components: int) -> Floats:
    """Return (n_features, n_probabilities): the quantiles of the mixture over the samples with a non-missing value.

    For binomial data, each sample's number of trials is set to the group's median.
    """
    has_value, trials = ~np.isnan(data.y), np.ones((len(data.y), 1))
    if data.trials is not None:
        median_trials = compute_row_quantiles(np.where(has_value, data.trials, np.nan), [0.5])
        trials = np.ceil(np.nan_to_num(median_trials, nan=1.0))
        data = replace(data, trials=trials + np.zeros_like(data.y))
    predictors = fit.compute_predictors(data)
    is_homogeneous = not any((np.ptp(eta, axis=1) > _PREDICTOR_TOLERANCE).any() for eta in predictors.values())
    n_components = 1 if is_homogeneous else min(max_components, data.y.shape[1])

    # Stratify the samples by fitted location into equal strata, and use the median sample of each as a component.
    location_order = np.where(has_value, predictors["mu"], np.inf).argsort(axis=1, kind="stable")
    n_values = has_value.sum(axis=1, keepdims=True)
    median_ranks = ((np.arange(n_components) + 0.5) / n_components * n_values).astype(np.intp)
    sample_distributions = Predictive(fit, data).build_distribution()

    def select_component(sample_indices: Ints) -> Distribution:
        """Select one sample's distribution for each feature."""
        return sample_distributions.map_parameters(
            lambda array: np.broadcast_to(array, has_value.shape)[np.arange(len(sample_indices)), sample_indices]
        )

    components = tuple(map(select_component, np.take_along_axis(location_order, median_ranks, axis=1).T))
    weights = (np.full(len(has_value), 1 / n_components),) * n_components
    distribution = components[0] if n_components == 1 else Mixture(components, weights)
    quantiles = distribution.ppf(np.array(QUANTILE_PROBABILITIES)[:, None]).T / trials
    return np.where(has_value.any(axis=1, keepdims=True), quantiles, np.nan)


def compute_stabilised_tables(contents: ReportContents) -> tuple[PrincipalComponents | None, pd.DataFrame | None]:
    """Return the principal components, and the variance-stabilised values of the contrasts' top features.

    Both are None if no feature has a winner. The components are also None with fewer than three samples.
    """
    analysis = contents.analysis
    if not contents.n_winners:
        return None, None
    n_samples = len(analysis.study.clusters)
    link_variance = contents.feature_statistics["link_variance"].fillna(0).to_numpy()
    n_preselected = max(_MAX_STABILISED_ENTRIES // n_samples, _MIN_STABILISED_FEATURES)
    preselected = analysis.features[np.sort(np.argsort(-link_variance)[:n_preselected])]
    top_features = list(
        dict.fromkeys(name for contrast in contents.displayed_contrasts for name in contrast.top_features)
    )
    matrix = normalise_matrix(analysis, features=[*preselected, *top_features])
    pca_input = select_most_variable_features(matrix.loc[preselected], _N_PCA_FEATURES)
    has_components = n_samples > 2 and not pca_input.empty
    components = compute_principal_components(pca_input, _N_PRINCIPAL_COMPONENTS, top=None) if has_components else None
    return components, matrix.loc[top_features]
