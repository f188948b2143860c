"""Normalisation by quantile mapping: to the mean training offset, and optionally without some terms of the design."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from perseo_cv.design.terms import ModelMatrix
from perseo_cv.distributions.quantile_mapping import map_quantiles
from perseo_cv.errors import InputWarning, build_choice_error, format_count, format_list, inflect
from perseo_cv.families.supports import Support
from perseo_cv.fitting.observations import Observations
from perseo_cv.numerics.arrays import Bools, Floats
from perseo_cv.prediction import SCALES
from perseo_cv.prediction.frozen import (
    FrozenModel,
    build_matrix_frame,
    compute_mean_offset,
    get_sample_ids,
    map_frozen_models,
    resolve_feature_indices,
    resolve_measured_cohort,
)
from perseo_cv.prediction.removal import TermRemoval, is_confounded_by_missing_values
from perseo_cv.prediction.stabiliser import SCALE_NAMES, Stabiliser, normalise_by_size_factors
from perseo_cv.selection.analysis import Analysis

Designs = dict[str, ModelMatrix]


def normalise_matrix(
    analysis: Analysis,
    matrix: Any = None,
    samples: pd.DataFrame | None = None,
    remove: str | Iterable[str] = (),
    scale: str = "stabilised",
    features: str | Sequence[str] | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Return the table of `Result.normalise`."""
    if scale not in SCALES:
        raise build_choice_error("scale", scale, SCALES)
    study, feature_indices = analysis.study, resolve_feature_indices(analysis, features)
    removal = TermRemoval.from_names(remove, analysis)
    cohort = resolve_measured_cohort(study, matrix, samples, **options)
    adjusted_designs = None
    if removal:
        adjusted_designs = removal.build_adjusted_designs(study, None), removal.build_adjusted_designs(study, cohort)
    task = partial(
        _normalise_chunk,
        support=study.kind.support,
        removal=removal,
        adjusted_designs=adjusted_designs,
        stabiliser=Stabiliser.from_analysis(analysis) if scale == "stabilised" else None,
    )
    results = list(map_frozen_models(task, analysis, cohort, feature_indices, "Normalising"))
    values = np.vstack([chunk_values for _, (chunk_values, _) in results])
    confounded_indices = np.concatenate([chunk_indices[is_confounded] for chunk_indices, (_, is_confounded) in results])
    confounded_ids = analysis.features[confounded_indices]
    if n_confounded := len(confounded_ids):
        warnings.warn(
            f"{format_count(n_confounded, 'feature')} {inflect(n_confounded, 'keeps', 'keep')} the terms to be "
            f"removed, because missing values confound them with the retained terms: {format_list(confounded_ids)}. "
            "See attrs['not_removed'] for the full list.",
            InputWarning,
            stacklevel=3,
        )
    table = build_matrix_frame(
        values,
        analysis.features[feature_indices],
        get_sample_ids(study, cohort),
        discrete=scale == "original" and study.kind.discrete,
    )
    table.attrs = {
        "scale": SCALE_NAMES[study.kind.name] if scale == "stabilised" else scale,
        "not_removed": [*confounded_ids],
    }
    return table


def _normalise_chunk(
    model: FrozenModel,
    support: Support,
    removal: TermRemoval,
    adjusted_designs: tuple[Designs, Designs] | None,
    stabiliser: Stabiliser | None,
) -> tuple[Floats, Bools]:
    """Return the normalised values, and a mask of the features that keep all terms because of confounding.

    `adjusted_designs` holds the designs of the training samples and of the new samples, or None if nothing is removed.
    """
    training, data = model.get_training_observations(), model.get_new_observations()
    mean_offset, training_order = compute_mean_offset(training), model.training_state.train
    reference = replace(data, offset=None if mean_offset is None else mean_offset + np.zeros((1, data.y.shape[1])))
    # Dividing by the size factor is the only option without a winner, and the exact quantile map for continuous values.
    values = normalise_by_size_factors(data, mean_offset).copy()
    is_confounded = (
        np.zeros(len(values), bool)
        if adjusted_designs is None
        else is_confounded_by_missing_values(training, adjusted_designs[0]["mu"].select_samples(training_order))
    )
    is_confounded &= model.has_winner

    def map_features(feature_mask: Bools, target_data: Observations, refit: bool = False) -> None:
        for feature_indices, saved_fit in model.iter_winning_fits(feature_mask):
            fit = model.refit_without_shrinkage(saved_fit, feature_indices) if refit else saved_fit
            source = model.build_plug_in_distribution(fit, data.select_features(feature_indices))
            target = model.build_plug_in_distribution(fit, target_data.select_features(feature_indices))
            values[feature_indices] = map_quantiles(source, target, data.y[feature_indices], support.link)

    if support.discrete and mean_offset is not None:
        map_features(is_confounded | (adjusted_designs is None), reference)
    if adjusted_designs is not None:
        map_features(~is_confounded, removal.adjust_observations(reference, adjusted_designs[1]), refit=True)
        values[(model.has_winner & ~is_confounded)[:, None] & ~model.is_estimable()] = np.nan
    if stabiliser is not None:
        return stabiliser(values, data.trials, training), is_confounded
    return (np.maximum(np.ceil(values - 0.5), 0.0) + 0.0 if support.discrete else values), is_confounded
