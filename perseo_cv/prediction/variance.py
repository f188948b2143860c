"""Variance partitioning by design term, on the scale of the linear predictor of `mu` (Hoffman and Schadt 2016)."""

import numpy as np
import pandas as pd

from perseo_cv.design.terms import ModelMatrix, RandomTerm, Term
from perseo_cv.errors import InputError
from perseo_cv.fitting.fit import Fit
from perseo_cv.fitting.mixed.random_effects import format_variance_name
from perseo_cv.fitting.observations import Observations
from perseo_cv.fitting.regression import Regression
from perseo_cv.fitting.training import TrainingSet
from perseo_cv.numerics.arrays import Floats, Ints
from perseo_cv.numerics.reductions import compute_mean_and_sd
from perseo_cv.selection.analysis import Analysis

RESIDUAL_COLUMN = "residual"
# The observed information can be negative away from the maximum of the likelihood.
_MIN_INFORMATION = 1e-8


def partition_variance(analysis: Analysis) -> pd.DataFrame:
    """Return the table of `Result.variance`."""
    full_state, winner, workers = analysis.plan.full_state, analysis.choice.winner, analysis.workers
    names = _build_term_names(full_state.designs["mu"])
    if RESIDUAL_COLUMN in names.values():
        raise InputError(
            f"The design has a variable named {RESIDUAL_COLUMN!r}, which is the column name of the unexplained "
            "variance. Rename the variable."
        )
    n_samples, fits = len(full_state.train), analysis.score_arrays.fits
    index_chunks = [
        feature_indices
        for candidate_index in range(len(fits))
        for feature_indices in workers.split_features(np.flatnonzero(winner == candidate_index), n_samples)
    ]

    def build_arguments(feature_indices: Ints) -> tuple[Fit, Observations, Ints]:
        fit = fits[winner[feature_indices[0]]].select_features(feature_indices)
        return fit, analysis.build_observations(feature_indices), full_state.train

    fractions = np.full((len(winner), len(names) + 1), np.nan)
    results = workers.map_chunks(_compute_term_variances, build_arguments, index_chunks, "Variance")
    for feature_indices, variances in results:
        fractions[feature_indices] = variances / variances.sum(axis=1, keepdims=True)
    return pd.DataFrame(fractions, analysis.features, [*names.values(), RESIDUAL_COLUMN])


def _build_term_names(design: ModelMatrix) -> dict[frozenset[str], str]:
    """Map each set of variables to a name that lists them in formula order. Terms in the same variables are merged."""
    terms: list[Term | RandomTerm] = [*_get_fixed_terms(design), *design.random_terms]
    return {term.variables: ":".join(sorted(term.variables, key=term.name.find)) or term.name for term in terms}


def _get_fixed_terms(design: ModelMatrix) -> list[Term]:
    return design.build_prior_blocks() or [term for term in design.terms if term.variables]


@np.errstate(all="ignore")
def _compute_term_variances(fit: Fit, data: Observations, sample_indices: Ints) -> Floats:
    """Return each term's variance followed by the residual variance, with shape (n_features, n_terms + 1).

    Fixed terms may be correlated, so their variances are rescaled to add up to the variance of their sum.
    """
    training, design = TrainingSet(data, sample_indices), data.designs["mu"]
    regression = training.build_regression(fit.candidate.family, fit.candidate.transform, by_term=True)
    basis, is_observed = regression.bases["mu"], training.data.observed_or_censored & training.is_sample
    theta, n_observed = basis.to_basis_coefficients(fit.coefficients["mu"]), is_observed.sum(axis=1)
    fixed_predictors = {variables: np.zeros(is_observed.shape) for variables in _build_term_names(design)}
    for term in _get_fixed_terms(design):
        term_theta, block = np.zeros_like(theta), basis.term_slices.get(term.name, slice(None))
        term_theta[:, block] = theta[:, block]
        fixed_predictors[term.variables] += basis.compute_predictor(term_theta)
    random_variances = dict.fromkeys(fixed_predictors, np.zeros(len(n_observed)))
    for random_term in training.data.designs["mu"].random_terms:
        name = format_variance_name(random_term, "mu")
        if random_term.role == "intercept":
            random_variances[random_term.variables] = np.exp(fit.coefficients[name][:, 0])
        else:
            fixed_predictors[random_term.variables] += random_term.compute_predictor(fit.random_effects[name])

    def compute_sample_variance(values: Floats) -> Floats:
        return np.square(compute_mean_and_sd(values, is_observed)[1][:, 0]) * n_observed / (n_observed - 1)

    fixed_variances = {variables: compute_sample_variance(values) for variables, values in fixed_predictors.items()}
    total_predictor = sum(fixed_predictors.values(), np.zeros(is_observed.shape))
    scale_factor = np.nan_to_num(compute_sample_variance(total_predictor) / sum(fixed_variances.values()))
    term_variances = [
        fixed_variances[variables] * scale_factor + random_variances[variables] for variables in fixed_predictors
    ]
    return np.column_stack([*term_variances, _compute_residual_variance(regression, fit, training.data)])


def _compute_residual_variance(regression: Regression, fit: Fit, training: Observations) -> Floats:
    """Return the inverse of one observation's information about the predictor of `mu`, averaged over samples' scales.

    Averaging the information itself would give the harmonic mean of unequal variances, which is close to their minimum.
    An undetected entry has less information than an observed one but the same variance, so only its scale is used.
    """
    likelihood, response, etas = regression.likelihood, regression.response, fit.compute_predictors(training)
    likelihood_etas = {parameter.name: etas[parameter.name] for parameter in likelihood.parameters}
    information = regression.compute_derivatives(likelihood_etas, "mu")[1]
    has_weight, relative_variance = response.weight > 0, np.ones(information.shape)
    if scale := likelihood.scale:
        # Because of sampling noise, the variance of a count grows more slowly with the scale parameter.
        is_discrete = fit.candidate.transform.data_support.discrete
        slope = (
            regression.compute_mu_information(fit.compute_predictors(training))[1] if is_discrete else scale.widening
        )
        centred_eta = etas[scale.name] - etas[scale.name].mean(axis=1, keepdims=True)
        relative_variance = relative_variance * np.exp(2 * slope * centred_eta)
    is_detected = has_weight & response.in_support
    baseline_information = compute_mean_and_sd(information * relative_variance, is_detected)[0][:, 0]
    mean_relative_variance = compute_mean_and_sd(relative_variance, has_weight)[0][:, 0]
    return mean_relative_variance / np.maximum(baseline_information, _MIN_INFORMATION)
