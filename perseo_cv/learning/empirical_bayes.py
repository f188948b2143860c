"""Empirical Bayes priors, by EM over the features of one training set, modelled as a mixture of the candidates.

The E step fits every feature under the current priors, and the M step updates the priors from those posteriors. The
default priors that a family declares are the hyperprior. They count as a few features, so a small matrix keeps them.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from perseo_cv.families.record import Likelihood
from perseo_cv.fitting.block_priors import BlockPriors
from perseo_cv.fitting.candidate import Candidate
from perseo_cv.fitting.normal_mixtures import BlockPosterior
from perseo_cv.fitting.posterior import (
    LaplaceApproximation,
    compute_laplace_approximation,
    find_initial_mode,
    find_next_mode,
)
from perseo_cv.fitting.priors import (
    DEFAULT_EFFECT_WEIGHTS,
    EFFECT_SDS,
    T_DF,
    LearnedPriors,
    PredictorPrior,
    Trend,
    build_default_penalties,
)
from perseo_cv.fitting.regression import Regression
from perseo_cv.fitting.training import TrainingSet
from perseo_cv.learning.mixture_weights import fit_mixture_weights
from perseo_cv.numerics.arrays import Floats

_N_ITERATIONS = 7
# The first iterations use equal mixture weights, so that no candidate loses its features before its priors fit them.
_N_EQUAL_WEIGHT_ITERATIONS = 2
# The Cox-Reid gradient changes slowly and costs a pass over the data, so it is recomputed only at this interval.
_COX_REID_INTERVAL = 3
# The weight of the hyperprior, as a number of features.
_HYPERPRIOR_WEIGHT = 5.0
_FEATURES_PER_KNOT = 50
_MAX_KNOTS = 5
# The largest steps in a prior's centre and log scale. The features' Laplace approximations are not valid beyond them.
_MAX_CENTRE_STEP = 1.5
_MAX_LOG_SCALE_STEP = 0.7
# The number of inner EM steps for the mixture weights of a term's prior, in each M step.
_N_EFFECT_WEIGHT_STEPS = 8


@np.errstate(all="ignore")
def learn_priors(training: TrainingSet, candidates: Sequence[Candidate]) -> dict[str, LearnedPriors]:
    """Return the learned priors of each regression of each candidate, keyed by `Candidate.prior_keys`.

    The prior of a shape or an inflation is learned from the features that its candidate explains. Learned from all
    features equally, it would collapse onto the nested family. The priors of the scale and the effects are learned from
    the features of all candidates in which those have the same meaning. Otherwise similar families would partition the
    features by dispersion, as the components of any mixture do, and each prior would be too narrow.
    """
    mean_abundance = training.get_mean_abundance(candidates[0].transform.data_support)
    regressions = {
        name: regression
        for candidate in candidates
        for name, regression in zip(
            candidate.prior_keys, training.build_regressions(candidate, by_term=True), strict=True
        )
    }
    learners = {name: _PriorLearner(regression, mean_abundance) for name, regression in regressions.items()}
    log_constants = [
        np.where(training.has_values_outside_support(candidate), -np.inf, training.compute_log_constant(candidate))
        for candidate in candidates
    ]
    # By regression: masks of the candidates that contain it, and of those whose scale and effects are comparable.
    is_owner = {name: np.array([name in candidate.prior_keys for candidate in candidates]) for name in regressions}
    is_comparable = {
        name: is_owner[name] | [_have_same_roles(candidate.family, regression.likelihood) for candidate in candidates]
        for name, regression in regressions.items()
    }
    for iteration in range(_N_ITERATIONS):
        update_cox_reid = iteration % _COX_REID_INTERVAL == 0
        log_marginals = {name: learner.run_e_step(update_cox_reid) for name, learner in learners.items()}
        log_joint = np.column_stack(
            [
                sum((log_marginals[name] for name in candidate.prior_keys), log_constant)
                for candidate, log_constant in zip(candidates, log_constants, strict=True)
            ]
        )
        log_joint[~np.isfinite(log_joint)] = -np.inf
        if iteration >= _N_EQUAL_WEIGHT_ITERATIONS:
            log_joint += np.log(fit_mixture_weights(log_joint))
        responsibilities = np.nan_to_num(special.softmax(log_joint, axis=1))
        for name, learner in learners.items():
            learner.run_m_step(responsibilities @ is_owner[name], responsibilities @ is_comparable[name])
    return {name: learner.learned for name, learner in learners.items()}


def _have_same_roles(first: Likelihood, second: Likelihood) -> bool:
    """Return whether two families differ at most in shape parameters, so that their scale and effects are comparable.

    Zero inflation, or the absence of a scale, changes the meaning of the other parameters.
    """
    first_roles, second_roles = (
        {parameter.role for parameter in likelihood.parameters} - {"shape"} for likelihood in (first, second)
    )
    return first_roles == second_roles


class _PriorLearner:
    """The EM state of one regression: its current priors, and the features' Laplace approximations under them."""

    def __init__(self, regression: Regression, mean_abundance: Floats) -> None:
        self.regression, self.mean_abundance = regression, mean_abundance
        self.default_penalty = regression.expand_penalties(build_default_penalties(regression))
        self.priors = BlockPriors.from_regression(regression, {}, mean_abundance, default_penalty=self.default_penalty)
        self.approximation: LaplaceApproximation | None = None
        self.learned: LearnedPriors = {}
        for name in dict.fromkeys(block.parameter for block in self.priors.blocks):
            terms = [block.term for block in self.priors.blocks if block.parameter == name]
            effect_weights = {term: np.full(len(EFFECT_SDS), 1 / len(EFFECT_SDS)) for term in terms if term}
            trend = _initialise_trend(regression, name, mean_abundance) if None in terms else None
            self.learned[name] = PredictorPrior(trend, effect_weights)

    def run_e_step(self, update_cox_reid: bool) -> Floats:
        """Fit every feature under the current priors, and return its log marginal likelihood."""
        regression, previous = self.regression, self.approximation
        self.priors = BlockPriors.from_regression(
            regression, self.learned, self.mean_abundance, default_penalty=self.default_penalty
        )
        mode = (
            find_next_mode(regression, self.priors, previous)
            if previous
            else find_initial_mode(regression, self.priors)
        )
        slopes = previous.slopes if previous and not update_cox_reid else None
        self.approximation = compute_laplace_approximation(regression, self.priors, mode, slopes)
        return self.approximation.log_marginal

    def run_m_step(self, owner_probability: Floats, comparable_probability: Floats) -> None:
        """Update the priors, given each feature's posterior probability of this regression, and of a comparable one."""
        assert self.approximation is not None
        fitted_indices = np.flatnonzero(np.isfinite(self.approximation.log_marginal))
        for block, posterior in zip(self.priors.blocks, self.approximation.block_posteriors, strict=True):
            prior, parameter = self.learned[block.parameter], self.regression.get_parameter(block.parameter)
            is_shared = parameter.role in ("location", "scale", "variance")
            feature_weight = (comparable_probability if is_shared else owner_probability)[fitted_indices]
            if block.term:
                effect_weights = _update_effect_weights(posterior.select_features(fitted_indices), feature_weight)
                prior = replace(prior, effect_weights=prior.effect_weights | {block.term: effect_weights})
            elif prior.trend and parameter.prior:
                mean_abundance = self.mean_abundance[fitted_indices]
                fitted_posterior = posterior.select_features(fitted_indices)
                trend = _update_trend(prior.trend, parameter.prior.sd, fitted_posterior, mean_abundance, feature_weight)
                prior = replace(prior, trend=trend)
            self.learned[block.parameter] = prior


def _initialise_trend(regression: Regression, parameter_name: str, mean_abundance: Floats) -> Trend:
    """Return a parameter's default prior as a flat trend. A scale, a variance or a mass gets knots at quantiles."""
    parameter, transform = regression.get_parameter(parameter_name), regression.transform
    n_features = len(mean_abundance)
    assert parameter.prior is not None
    has_trend = parameter.role in ("scale", "variance", "mass")
    n_knots = min(1 + n_features // _FEATURES_PER_KNOT, _MAX_KNOTS) if has_trend else 1
    knots = np.unique(np.quantile(mean_abundance, np.linspace(0, 1, n_knots)))
    trend = Trend(knots, np.zeros(len(knots)), parameter.prior.sd)
    if transform and transform.name == "zscore" and parameter.widening:
        log_unit = float(np.log(regression.response.unit).mean())
        unit_weight = n_features / (n_features + _HYPERPRIOR_WEIGHT) / parameter.widening
        return replace(trend, mean_log_unit=log_unit, log_unit_coefficient=unit_weight)
    return trend


def _update_effect_weights(posterior: BlockPosterior, feature_weight: Floats) -> Floats:
    """Return the mixture weights of the normal components of a term's prior, after some steps of EM."""
    weights = posterior.mixture_weights
    # The marginal likelihood under each component, up to a factor for each feature.
    marginals = posterior.probabilities / np.where(weights > 0, weights, 1.0)[:, None]
    for _ in range(_N_EFFECT_WEIGHT_STEPS):
        expected_counts = weights * (marginals @ (feature_weight / (weights @ marginals)))
        counts = expected_counts + _HYPERPRIOR_WEIGHT * DEFAULT_EFFECT_WEIGHTS
        weights = counts / counts.sum()
    return weights


def _update_trend(
    trend: Trend, default_sd: float, posterior: BlockPosterior, mean_abundance: Floats, feature_weight: Floats
) -> Trend:
    """Take one Fisher scoring step on the marginal likelihood, first in the trend and then in the log of its scale.

    An EM step would converge slowly where each feature is weakly informative, as for an inflation or the t's degrees
    of freedom.
    """
    likelihood, n_knots = posterior.likelihood, len(trend.knots)
    hat_basis = np.array([np.interp(mean_abundance, trend.knots, unit_vector) for unit_vector in np.eye(n_knots)])
    # The hyperprior shrinks the mean shift to zero, and gives differences between adjacent knots the sd `default_sd`.
    differences = np.diff(np.eye(n_knots), axis=0)
    hyperprior = (_HYPERPRIOR_WEIGHT / n_knots**2 + differences.T @ differences) / default_sd**2
    shrinkage_weight = feature_weight * posterior.average_over_components(posterior.precisions * posterior.variances)
    gradient = hat_basis @ (shrinkage_weight * likelihood.score) - hyperprior @ trend.shifts
    information = (hat_basis * (shrinkage_weight * likelihood.information)) @ hat_basis.T + hyperprior
    step = np.clip(np.linalg.solve(information, gradient), -_MAX_CENTRE_STEP, _MAX_CENTRE_STEP)

    likelihood = likelihood._replace(score=likelihood.score - likelihood.information * (step @ hat_basis))
    posterior = BlockPosterior.from_likelihood(likelihood, posterior.precisions, posterior.mixture_weights)
    second_moments = posterior.variances * (1 + np.square(likelihood.score) * posterior.variances)
    scale_gradient = feature_weight @ (posterior.average_over_components(posterior.precisions * second_moments) - 1)
    reliability = posterior.average_over_components(likelihood.information * posterior.variances)
    scale_information = 2 * T_DF / (T_DF + 3) * (feature_weight @ np.square(reliability))
    scale_precision = 2 * _HYPERPRIOR_WEIGHT
    penalised_gradient = scale_gradient - scale_precision * np.log(trend.scale / default_sd)
    log_step = penalised_gradient / (scale_information + scale_precision)
    scale = trend.scale * np.exp(np.clip(log_step, -_MAX_LOG_SCALE_STEP, _MAX_LOG_SCALE_STEP))
    return replace(trend, shifts=trend.shifts + step, scale=float(scale))
