"""The winners' fitted parameters, and the lookup of a distribution by candidate name."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from perseo_cv.data.kinds import UNIT
from perseo_cv.distributions import named_family
from perseo_cv.distributions.named_family import NamedFamily
from perseo_cv.distributions.parametric import rescale_parameters
from perseo_cv.families import PARAMETER_NAMES
from perseo_cv.families.registry import get_families
from perseo_cv.fitting.candidate import parse_candidate
from perseo_cv.fitting.fit import Fit
from perseo_cv.fitting.observations import Observations
from perseo_cv.numerics.arrays import Floats
from perseo_cv.prediction.frozen import (
    FrozenModel,
    get_sample_ids,
    map_frozen_models,
    resolve_cohort,
    resolve_feature_indices,
)
from perseo_cv.selection.analysis import Analysis


def family(name: str, *, rounded: bool = False) -> NamedFamily:
    """Return the distribution whose GAMLSS code or candidate name is `name`, such as "NBI", "logLO" or "logitNO+01".

    With `rounded`, a continuous distribution is discretised as it is for count data: the count k has the probability
    of the interval from k - 1/2 to k + 1/2.
    """
    if isinstance(name, str) and name in get_families():
        return named_family.get_named_family(name, rounded)
    parsed = parse_candidate(name, UNIT)  # This kind of data allows every transform and point mass.
    return NamedFamily(parsed.family, parsed.transform.name, parsed.mass_points, rounded)


def build_parameter_table(
    analysis: Analysis, samples: pd.DataFrame | None, matrix: Any, features: str | Sequence[str] | None, **options: Any
) -> pd.DataFrame:
    """Return the table of `Result.parameters`."""
    cohort = resolve_cohort(analysis.study, matrix, samples, **options)
    feature_indices = resolve_feature_indices(analysis, features)
    sample_ids, winner = get_sample_ids(analysis.study, cohort), analysis.choice.winner[feature_indices]
    keywords = (name for candidate_name in analysis.candidates for name in family(candidate_name).parameters)
    names = dict.fromkeys([*PARAMETER_NAMES, *keywords])
    values, start = np.full((len(names), len(feature_indices), len(sample_ids)), np.nan), 0
    results = map_frozen_models(_compute_chunk_parameters, analysis, cohort, feature_indices, "Parameters")
    for chunk_indices, chunk_parameters in results:
        for column, name in enumerate(names):
            values[column, start : start + len(chunk_indices)] = chunk_parameters.get(name, np.nan)
        start += len(chunk_indices)
    index = pd.MultiIndex.from_product([analysis.features[feature_indices], sample_ids], names=["feature", "sample"])
    table = pd.DataFrame(values.reshape(len(names), -1).T, index, list(names), copy=False)
    winner_names = np.array([*analysis.candidates, None], object)[winner]
    table.insert(0, "family", winner_names.repeat(len(sample_ids)))
    return table


def _compute_chunk_parameters(model: FrozenModel) -> dict[str, Floats]:
    """Return the winners' parameters by keyword, each with shape (n_features, n_samples)."""
    data, is_estimable = model.get_new_observations(), model.is_estimable()
    arrays: dict[str, Floats] = {}
    for feature_indices, fit in model.iter_winning_fits():
        for name, values in _compute_family_keywords(fit, data.select_features(feature_indices)).items():
            array = arrays.setdefault(name, np.full(data.y.shape, np.nan))
            array[feature_indices] = np.where(is_estimable[feature_indices], values, np.nan)
    return arrays


@np.errstate(over="ignore")
def _compute_family_keywords(fit: Fit, data: Observations) -> dict[str, Floats]:
    """Return the keyword arguments with which `family` reproduces `fit`, converted from the solver's internal unit."""
    candidate, distribution, etas = fit.candidate, family(fit.candidate.name), fit.compute_predictors(data)
    values = {
        parameter.name: parameter.link.inverse(etas[parameter.name]) for parameter in distribution.record.parameters
    }
    if distribution.points:
        log_odds = (etas[name] for name in candidate.mass_design_names)
        probabilities = special.softmax(np.broadcast_arrays(0.0, *log_odds), axis=0)
        values |= dict(zip(distribution.masses, probabilities[1:], strict=True))
    if candidate.family.support == "binomial" and data.trials is not None:
        values["trials"] = data.trials
    scaling = data.build_scaling(candidate.transform, fit.origin, fit.unit)
    origin, unit = np.asarray(scaling.origin), np.asarray(scaling.unit)
    if candidate.transform.name == "minmax":
        return values | {"lower": origin, "upper": origin + unit}
    if candidate.transform.name == "shift":
        values["lower"], origin = origin, np.zeros(())
    names = [parameter.name for parameter in candidate.family.parameters]
    rescaled = rescale_parameters(candidate.family, [values[name] for name in names], origin, unit)
    return values | dict(zip(names, rescaled, strict=True))
