"""Predicted medians, quantiles and means on the original scale.

For many count samples that differ only in size factor, the quantiles are interpolated from those at a few offsets. The
ratio of a fractional quantile to the size factor is a smooth, slowly varying function of the offset, so a Chebyshev
series approximates it. An entry whose error bound spans several counts is computed directly, so the interpolation
changes no result.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.polynomial import chebyshev

from perseo_cv.distributions.count_sums import compute_fractional_quantiles
from perseo_cv.distributions.distribution import Distribution
from perseo_cv.distributions.parametric import is_scale_family_in_mu
from perseo_cv.errors import InputError
from perseo_cv.families.links import LOG, LOGIT
from perseo_cv.fitting.candidate import Candidate
from perseo_cv.fitting.observations import Observations
from perseo_cv.numerics.arrays import Floats, Ints
from perseo_cv.prediction.frozen import (
    FrozenModel,
    compute_mean_offset,
    map_frozen_models,
    resolve_cohort,
    resolve_feature_indices,
)
from perseo_cv.selection.analysis import Analysis
from perseo_cv.selection.rules import NO_CANDIDATE

DistributionPair = tuple[Distribution, Distribution]

_NODES = chebyshev.chebpts2(7)
_VALUES_TO_SERIES = np.linalg.inv(chebyshev.chebvander(_NODES, len(_NODES) - 1))
# Interpolation amplifies the errors at the nodes by less than this factor.
_LEBESGUE_CONSTANT = 2.1
# For fewer samples, direct computation is faster than interpolation.
_MIN_SAMPLES_TO_INTERPOLATE = 2 * len(_NODES)


def predict_samples(
    analysis: Analysis,
    samples: pd.DataFrame | None,
    matrix: Any,
    quantiles: float | Sequence[float],
    mixture: bool,
    features: str | Sequence[str] | None,
    **options: Any,
) -> pd.DataFrame:
    """Return the table of `Result.predict`."""
    probabilities = validate_quantiles(quantiles)
    cohort = resolve_cohort(analysis.study, matrix, samples, **options)
    feature_indices = resolve_feature_indices(analysis, features)
    output_indices = np.empty(len(analysis.features), np.intp)
    output_indices[feature_indices] = np.arange(len(feature_indices))

    columns = ["median", *(f"q{probability}" for probability in probabilities), "mean"]
    sample_ids = (cohort or analysis.study).dataset.sample_ids
    values = np.full((len(feature_indices), len(sample_ids), len(columns)), np.nan)
    task = partial(_predict_chunk, probabilities=[0.5, *probabilities], mixture=mixture)
    indices_with_winner = feature_indices[analysis.choice.winner[feature_indices] != NO_CANDIDATE]
    for chunk_indices, predictions in map_frozen_models(task, analysis, cohort, indices_with_winner, "Predicting"):
        values[output_indices[chunk_indices]] = predictions
    index = pd.MultiIndex.from_product([analysis.features[feature_indices], sample_ids], names=["feature", "sample"])
    return pd.DataFrame(values.reshape(-1, len(columns)), index, columns, copy=False)


def validate_quantiles(quantiles: float | Sequence[float]) -> list[float]:
    """Check that `quantiles` holds probabilities in (0, 1), and return them without duplicates."""
    probabilities = np.atleast_1d(quantiles)
    if (
        probabilities.ndim > 1
        or probabilities.dtype.kind != "f"
        or not ((probabilities > 0) & (probabilities < 1)).all()
    ):
        raise InputError(
            f"quantiles must be probabilities strictly between 0 and 1, such as (0.05, 0.95), got {quantiles!r}."
        )
    return list(dict.fromkeys(probabilities.tolist()))


def _predict_chunk(model: FrozenModel, probabilities: list[float], mixture: bool) -> Floats:
    """Return the quantiles followed by the mean, with shape (n_features, n_samples, n_probabilities + 1).

    Samples with identical covariates are predicted once.
    """
    data, size_factors = model.get_new_observations(), np.ones(1)
    if data.offset is not None and all(_is_proportional_to_size_factor(fit.candidate) for fit in model.fits):
        mean_offset = compute_mean_offset(model.get_training_observations())
        mean_offset = np.zeros((1, 1)) if mean_offset is None else mean_offset
        size_factors = np.exp(data.offset - mean_offset)
        data = replace(data, offset=mean_offset + np.zeros(data.y.shape))
    unique_indices, inverse = _find_unique_samples(data)
    data = data.select_samples(unique_indices)
    values = np.full((len(probabilities) + 1, *data.y.shape), np.nan)
    all_indices = np.arange(len(data.y))
    feature_groups = (
        [(None, all_indices)]
        if mixture
        else [(winner, all_indices[model.winner == winner]) for winner in np.unique(model.winner).tolist()]
    )
    for candidate_index, feature_indices in feature_groups:
        values[:, feature_indices] = _compute_quantiles_and_mean(
            partial(_build_distributions, model, candidate_index, feature_indices),
            data.select_features(feature_indices),
            probabilities,
        )
    return np.moveaxis(np.where(model.is_estimable(), values[..., inverse] * size_factors, np.nan), 0, -1)


def _is_proportional_to_size_factor(candidate: Candidate) -> bool:
    """Return whether a size factor only multiplies the values. For counts, it also changes the sampling noise."""
    transform = candidate.transform
    if transform.data_support.discrete or transform.link == LOGIT:
        return False
    return transform.divides_by_size_factor or transform.link == LOG or is_scale_family_in_mu(candidate.family)


def _find_unique_samples(data: Observations) -> tuple[Ints, Ints]:
    """Return one sample index per unique combination of design rows, offsets and trials, and the inverse indices."""
    entry_columns = (values.T for values in (data.offset, data.trials) if values is not None)
    fixed_columns = [matrix for design in data.designs.values() for matrix in design.values_by_half]
    random_columns = [
        np.column_stack([term.level_indices, term.columns])
        for design in data.designs.values()
        for term in design.random_terms
    ]
    rows = np.ascontiguousarray(np.hstack([*fixed_columns, *random_columns, *entry_columns]))
    keys = rows.view(f"V{rows[0].nbytes}")[:, 0]
    _, unique_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return unique_indices, inverse


def _build_distributions(
    model: FrozenModel, candidate_index: int | None, feature_indices: Ints, data: Observations
) -> DistributionPair:
    """Return the predictive distribution and its moment match. A `candidate_index` of None means the mixture."""
    if candidate_index is None:
        return model.build_mixtures(True, data)
    predictive = model.build_predictive(candidate_index, feature_indices, data)
    return predictive.build_distribution(), predictive.build_moment_matched_distribution()


def _compute_quantiles_and_mean(
    build_distributions: Callable[[Observations], DistributionPair], data: Observations, probabilities: list[float]
) -> Floats:
    distribution, moment_matched = build_distributions(data)
    if not distribution.discrete:
        return np.concatenate([distribution.compute_quantiles(probabilities), moment_matched.mean()[None]])
    quantiles = _interpolate_count_quantiles(lambda node_data: build_distributions(node_data)[0], data, probabilities)
    is_unresolved = np.isnan(quantiles.sum(axis=0))
    quantiles[:, is_unresolved] = distribution.select_by_mask(is_unresolved).compute_quantiles(probabilities)
    return np.concatenate([quantiles, moment_matched.mean()[None]])


def _interpolate_count_quantiles(
    build_distribution: Callable[[Observations], Distribution], data: Observations, probabilities: Sequence[float]
) -> Floats:
    """Return the quantiles that interpolation over the offset determines exactly, and NaN elsewhere.

    The result has shape (n_probabilities, n_features, n_samples).
    """
    quantiles = np.full((len(probabilities), *data.y.shape), np.nan)
    if data.offset is None or len(data.offset) > 1:
        return quantiles
    offset = data.offset[0]
    group_codes = _find_unique_samples(replace(data, offset=None))[1]
    large_group_codes = np.flatnonzero(np.bincount(group_codes) >= _MIN_SAMPLES_TO_INTERPOLATE)
    groups = [np.flatnonzero(group_codes == code) for code in large_group_codes]
    if not (groups := [group for group in groups if np.ptp(offset[group]) > 0]):
        return quantiles
    node_offsets = np.array(
        [np.interp(_NODES, (-1, 1), (offset[group].min(), offset[group].max())) for group in groups]
    )
    node_data = data.select_samples(np.repeat([group[0] for group in groups], len(_NODES)))
    distribution = build_distribution(replace(node_data, offset=node_offsets.reshape(1, -1)))
    is_defined = np.broadcast_to(distribution.is_defined(), node_data.y.shape)
    node_results = np.full((2, len(probabilities), *node_data.y.shape), np.nan)
    with np.errstate(all="ignore"):
        if is_defined.any() and (terms := distribution.select_by_mask(is_defined).build_count_terms()):
            p = np.outer(probabilities, np.ones(is_defined.sum()))
            node_results[..., is_defined] = compute_fractional_quantiles(terms, p)
        for group, group_node_offsets, (node_quantiles, node_errors) in zip(
            groups, node_offsets, np.split(node_results, len(groups), axis=-1), strict=True
        ):
            quantiles[..., group] = _interpolate_group(node_quantiles, node_errors, group_node_offsets, offset[group])
    return quantiles


def _interpolate_group(node_quantiles: Floats, node_errors: Floats, node_offsets: Floats, offset: Floats) -> Floats:
    """Interpolate fractional quantiles from `node_offsets` to `offset`. Return the count, or NaN if it is ambiguous."""
    series = (np.log(node_quantiles + 0.5) - node_offsets) @ _VALUES_TO_SERIES.T
    x = np.interp(offset, node_offsets[[0, -1]], (-1, 1))
    estimate = np.exp(series @ chebyshev.chebvander(x, len(_NODES) - 1).T + offset) - 0.5
    error = np.abs(series[..., -2:]).sum(axis=-1, keepdims=True) * (estimate + 0.5)
    error += _LEBESGUE_CONSTANT * node_errors.max(axis=-1, keepdims=True)
    is_smooth = (node_errors > 0).all(axis=-1, keepdims=True)
    counts = np.where(is_smooth & (np.ceil(estimate - error) == np.ceil(estimate + error)), np.ceil(estimate), np.nan)
    # A quantile is non-decreasing in the offset, so if it is equal at both endpoints, it is constant between them.
    low, high = np.ceil(node_quantiles - node_errors)[..., :1], np.ceil(node_quantiles + node_errors)[..., -1:]
    return np.where(low == high, np.abs(low), counts)
