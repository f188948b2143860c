"""One feature's predicted centiles along a variable and its values, with all other terms held at their average."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from perseo_cv.design.expressions import as_labels, is_numeric
from perseo_cv.design.terms import HIDDEN
from perseo_cv.errors import InputError, build_choice_error
from perseo_cv.numerics.arrays import Floats
from perseo_cv.prediction.frozen import compute_mean_offset
from perseo_cv.prediction.normalise import normalise_matrix
from perseo_cv.prediction.predict import validate_quantiles
from perseo_cv.prediction.removal import TermRemoval
from perseo_cv.prediction.summaries import Centiles
from perseo_cv.selection.analysis import Analysis
from perseo_cv.selection.rules import NO_CANDIDATE
from perseo_cv.study.cohorts import build_cohort
from perseo_cv.study.study import Study

_N_GRID_POINTS = 80
_MAX_GROUPS = 40


def compute_centiles(
    analysis: Analysis, feature: str, along: str | None, by: str | None, quantiles: Sequence[float]
) -> Centiles:
    """Return the centiles for each level of `by`: over the numeric variable `along`, or at one point if it is None."""
    study, feature_index = analysis.study, analysis.get_feature_index(feature)
    probabilities = sorted(validate_quantiles(quantiles))
    covariates = pd.concat([study.dataset.samples, *(design.table for design in study.designs.values())], axis=1)
    covariates = covariates.loc[:, ~covariates.columns.duplicated(keep="last")]
    retained = _validate_variables(covariates, study, along, by)
    removed = [name for design in study.designs.values() for name in design.variables if name not in retained]
    if analysis.plan.full_state.designs["mu"].hidden_factors:
        removed.append(HIDDEN)
    values = normalise_matrix(analysis, remove=removed, scale="original", features=[feature]).to_numpy(float)[0]
    training = analysis.build_observations(np.array([feature_index]))
    is_complete = ~np.isnan(values) & covariates[retained].notna().all(axis=1).to_numpy()
    points = _build_coordinates(covariates[is_complete], along, by)
    points["value"] = values[is_complete] / (1.0 if training.trials is None else training.trials[0, is_complete])
    winner, winner_name = analysis.choice.winner[feature_index], analysis.best["family"].iloc[feature_index]
    if winner == NO_CANDIDATE or not is_complete.any():
        return Centiles(feature, None, study.kind, along, by, probabilities, points, points[:0])

    grid = _build_grid(covariates[is_complete], points["group"], along)
    trials = None if training.trials is None else np.ceil(np.median(training.trials[0, is_complete]))
    cohort = build_cohort(study, None, grid, trials=trials, offset=None if study.user_offset is None else 0.0)
    grid_state = analysis.plan.full_state.apply_to_cohort(cohort, study)
    data = grid_state.build_observations(cohort.get_chunk(np.array([feature_index])))
    if (mean_offset := compute_mean_offset(training)) is not None:
        data = replace(data, offset=mean_offset + np.zeros(data.y.shape))
    removal = TermRemoval.from_names(removed, analysis)
    data = removal.adjust_observations(data, removal.build_adjusted_designs(study, cohort))
    distribution = analysis.build_predictive(winner, np.array([feature_index]), data).build_distribution()
    predicted: Floats = distribution.compute_quantiles(probabilities)[:, 0]
    centile_columns = pd.DataFrame(predicted.T / (trials or 1.0), grid.index, probabilities)
    curves = _build_coordinates(grid, along, by).join(centile_columns)
    return Centiles(feature, winner_name, study.kind, along, by, probabilities, points, curves)


def _validate_variables(covariates: pd.DataFrame, study: Study, along: str | None, by: str | None) -> list[str]:
    """Check that `along` is numeric and that `by` has few values, and return those that are not None."""
    names = [name for name in (along, by) if name is not None]
    for name in names:
        if not isinstance(name, str) or name not in covariates.columns:
            raise build_choice_error("column of the sample table:", name, covariates.columns)
    if along is not None:
        is_factor = any(along in design.levels for design in study.designs.values())
        if is_factor or not is_numeric(covariates[along]) or along == by:
            raise InputError(
                f"along must be a numeric variable other than by, got {along!r}. Use plots.by_group for a factor."
            )
    if by is not None and covariates[by].nunique() > _MAX_GROUPS:
        raise InputError(
            f"{by!r} has too many values to plot as groups (more than {_MAX_GROUPS}). "
            "If it is numeric, pass it to plots.centiles as along."
        )
    return names


def _build_coordinates(covariates: pd.DataFrame, along: str | None, by: str | None) -> pd.DataFrame:
    """Return a table with each sample's `x` and `group`."""
    labels = None if by is None or covariates.empty else as_labels(covariates[by])
    group = pd.Categorical([""] * len(covariates)) if labels is None else pd.Categorical(labels.values, labels.levels)
    x = 0.0 if along is None else covariates[along].to_numpy(float)
    return pd.DataFrame({"x": x, "group": group.remove_unused_categories()}, covariates.index)


def _build_grid(covariates: pd.DataFrame, groups: pd.Series, along: str | None) -> pd.DataFrame:
    """Return copies of the first sample of each group, evenly spaced over the group's range of `along`."""
    group_grids = []
    for _, group_covariates in covariates.groupby(groups):
        group_grid = group_covariates.iloc[[0] * (1 if along is None else _N_GRID_POINTS)].copy()
        if along is not None:
            x = group_covariates[along]
            group_grid[along] = np.linspace(x.min(), x.max(), _N_GRID_POINTS)
        group_grids.append(group_grid)
    grid = pd.concat(group_grids)
    return grid.set_axis([f"point {k}" for k in range(len(grid))])
