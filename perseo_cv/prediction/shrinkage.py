"""The table behind the plot of a prior: the features' maximum-likelihood and posterior estimates, and its interval."""

import numpy as np
import pandas as pd
from scipy import special

from perseo_cv.design.basis import has_constant
from perseo_cv.errors import InputError, build_choice_error
from perseo_cv.families.record import Parameter
from perseo_cv.fitting.block_priors import BlockPriors
from perseo_cv.fitting.fit import Fit
from perseo_cv.fitting.priors import FLAT_PRIORS, T_DF, PredictorPrior
from perseo_cv.fitting.training import TrainingSet
from perseo_cv.learning.subsampling import FeatureBudget, shuffle_features
from perseo_cv.numerics.arrays import Floats
from perseo_cv.prediction.summaries import Shrinkage
from perseo_cv.selection.analysis import Analysis
from perseo_cv.selection.summary import tabulate_winners

_PLOT_BUDGET = FeatureBudget(min_features=100, max_features=3000, max_entries=500_000)
# The prior probability of the interval from the column "low" to the column "high".
_INTERVAL_PROBABILITY = 0.95


def choose_default_family(analysis: Analysis) -> str | None:
    """Return the candidate with the most wins among those with a converged fit and a prior to plot, or None."""
    if analysis.plan.full_state.priors.is_flat:
        return None
    eligible_names = [
        name
        for index, name in enumerate(analysis.candidates)
        if analysis.score_arrays.fits[index].converged.any() and _get_parameters_with_priors(analysis, index)
    ]
    return next((name for name in tabulate_winners(analysis).index if name in eligible_names), None)


def tabulate_shrinkage(analysis: Analysis, family: str | None = None, parameter: str | None = None) -> Shrinkage:
    """Tabulate the prior and estimates of `parameter` in the candidate `family`, for a seeded subsample of features."""
    full_state, study = analysis.plan.full_state, analysis.study
    if full_state.priors.is_flat or (family := family or choose_default_family(analysis)) is None:
        raise InputError("This run has no prior of a scale or a shape to show.")
    if family not in analysis.candidates:
        raise build_choice_error("candidate", family, analysis.candidates)
    candidate_index = analysis.candidates.index(family)
    parameters = _get_parameters_with_priors(analysis, candidate_index)
    fit = analysis.score_arrays.fits[candidate_index]
    if not parameters:
        raise InputError(f"{family} has no scale or shape with a prior to show. Choose another candidate.")
    if (parameter := parameter or next(iter(parameters))) not in parameters:
        raise build_choice_error(f"parameter of {family} with a prior:", parameter, parameters)
    feature_order = shuffle_features(study)
    # The prior of a shape or an inflation is learned from the features that its candidate explains, so show only those.
    is_winner = fit.converged & (analysis.choice.winner == candidate_index)
    is_shown = is_winner if is_winner.any() and parameters[parameter].role != "scale" else fit.converged
    feature_indices = _PLOT_BUDGET.draw_subsample(feature_order[is_shown[feature_order]], len(full_state.train))
    if not len(feature_indices):
        raise InputError(f"{family} could not be fitted to any feature. Choose another candidate.")

    data, record, candidate = analysis.build_observations(feature_indices), parameters[parameter], fit.candidate
    training, learned = TrainingSet(data, full_state.train), full_state.priors.learned.get(family, {})
    regression = training.build_regressions(candidate, by_term=True)[0]
    mean_abundance = training.get_mean_abundance(study.kind.support)
    penalty = BlockPriors.from_regression(regression, learned, mean_abundance).normal_penalty
    centre = penalty.centre[:, regression.blocks[parameter].start]
    trend = learned.get(parameter, PredictorPrior()).trend
    assert record.prior is not None
    half_width = (
        special.stdtrit(T_DF, 0.5 + _INTERVAL_PROBABILITY / 2)
        * (trend.scale if trend else record.prior.sd)
        / np.sqrt(full_state.priors.shrinkage)
    )

    def compute_mean_predictor(estimate: Fit) -> Floats:
        return np.where(estimate.converged, estimate.compute_predictors(data)[parameter].mean(axis=1), np.nan)

    etas = {
        "own": compute_mean_predictor(training.fit(candidate, FLAT_PRIORS)[0]),
        "posterior": compute_mean_predictor(fit.select_features(feature_indices)),
        "centre": centre,
        "low": centre - half_width,
        "high": centre + half_width,
    }
    is_standardised = candidate.transform.name == "zscore" and record.widening
    log_unit = np.log(regression.response.unit[:, 0]) / record.widening if is_standardised else 0.0
    columns = {name: record.link.inverse(eta + log_unit) for name, eta in etas.items()}
    table = pd.DataFrame(
        {"level": study.kind.support.link.inverse(mean_abundance), **columns}, analysis.features[feature_indices]
    )
    return Shrinkage(family, record, study.kind, bool(trend), table.sort_values("level"))


def _get_parameters_with_priors(analysis: Analysis, candidate_index: int) -> dict[str, Parameter]:
    """Return, by name, the candidate's non-location parameters that have a prior and a design with an intercept."""
    parameters, designs = analysis.plan.candidates[candidate_index].family.parameters, analysis.study.designs
    return {
        parameter.name: parameter
        for parameter in parameters
        if parameter.prior and parameter.role != "location" and has_constant(designs[parameter.name].matrix)
    }
