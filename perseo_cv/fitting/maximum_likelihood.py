"""Unpenalised maximum likelihood, with multiple starts because a likelihood can have several local maxima."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from perseo_cv.design.basis import Basis
from perseo_cv.families.record import Likelihood, Predictors
from perseo_cv.fitting.candidate import INTERCEPT_DESIGN
from perseo_cv.fitting.priors import build_default_penalties
from perseo_cv.fitting.regression import Penalty, Regression, select_best_solution
from perseo_cv.fitting.solver import Solution
from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.cholesky import invert_with_min_pivot

BasisGetter = Callable[[str], Basis]
"""Returns the basis of the design with this name."""
RegressionBuilder = Callable[[Likelihood], Regression]
"""Returns the regression of another family on the same response."""

# The penalised fit only provides starting values, so its tolerance is loose.
_START_TOLERANCE = 0.3


class MaximumLikelihoodSolver:
    """Caches each solution, because a model is fitted both as a candidate and as a submodel of other candidates."""

    def __init__(self) -> None:
        self._solutions: dict[tuple[object, ...], tuple[Regression, Solution]] = {}

    def solve(
        self, regression: Regression, get_basis: BasisGetter, build_regression: RegressionBuilder
    ) -> tuple[Regression, Solution]:
        """Return the `Regression` instance that was solved, which holds the random effects, and its solution."""
        key = (regression.likelihood, regression.response, *regression.bases.values())
        if key not in self._solutions:
            self._solutions[key] = regression, self._solve_multistart(regression, get_basis, build_regression)
        return self._solutions[key]

    def _solve_multistart(
        self, regression: Regression, get_basis: BasisGetter, build_regression: RegressionBuilder
    ) -> Solution:
        """Start from the penalised fit, which is never at a bound; from perturbations of it; and from submodels."""
        no_penalty = regression.expand_penalties(dict.fromkeys(regression.bases, Penalty()))
        default_penalty = regression.expand_penalties(build_default_penalties(regression))
        penalised_theta = regression.solve_from_cold_start(default_penalty, tolerance=_START_TOLERANCE).theta
        solution = regression.solve(penalised_theta, no_penalty)
        perturbed_starts = regression.list_perturbed_starts(penalised_theta)
        for start in perturbed_starts:
            alternative = regression.solve(start, no_penalty)
            objective = np.where(alternative.converged, alternative.objective, -np.inf)
            solution = select_best_solution(solution, alternative._replace(objective=objective))
        submodels = _iter_submodels(regression, get_basis, build_regression, reduce_designs=bool(perturbed_starts))
        for submodel, embed in submodels:
            submodel_solution = self.solve(submodel, get_basis, build_regression)[1]
            submodel_objective = submodel_solution.objective + (
                submodel.compute_log_constant() - regression.compute_log_constant()
            )
            needs_restart = (submodel_objective > solution.objective + 1e-9) | ~solution.converged
            if len(feature_indices := np.flatnonzero(needs_restart)):
                etas = submodel.compute_predictors(submodel_solution.theta, with_random=False).values()
                start = regression.project_predictors(
                    embed(*etas), submodel.compute_predictor_means(submodel_solution.theta)
                )
                solution = select_best_solution(solution, regression.solve(start, no_penalty, feature_indices))
        regression.restore_effect_modes(solution)
        return solution


def _iter_submodels(
    regression: Regression, get_basis: BasisGetter, build_regression: RegressionBuilder, reduce_designs: bool
) -> Iterator[tuple[Regression, Callable[..., Predictors]]]:
    """Yield each submodel with the function that embeds its predictors in those of `regression`.

    The submodels are the nested families and, with `reduce_designs`, the same family with one predictor constant.
    """
    for nested in regression.likelihood.nests:
        submodel = build_regression(nested.family)
        bases = {name: regression.bases.get(name, basis) for name, basis in submodel.bases.items()}
        yield replace(submodel, bases=bases), nested.embed
    for name, basis in regression.bases.items():
        if reduce_designs and basis.has_constant and basis.n_columns > 1:
            yield replace(regression, bases=regression.bases | {name: get_basis(INTERCEPT_DESIGN)}), lambda *etas: etas


@np.errstate(all="ignore")
def compute_effective_df(regression: Regression, theta: Floats) -> Floats:
    """Return the random effects' part of the trace of the hat matrix: the sum of 1 - posterior / prior variance."""
    if not (regression.random_effects and regression.random_effects.is_integrated):
        return np.zeros(len(theta))
    random_effects, n_fixed = regression.random_effects, regression.block_edges[len(regression.likelihood.parameters)]
    information = regression.compute_information(theta, np.zeros(theta.shape))[:, :n_fixed, :n_fixed]
    # For each fixed coefficient, the index of its parameter.
    parameter_indices = np.repeat(np.arange(len(regression.parameters)), np.diff(regression.block_edges))[:n_fixed]
    is_same_predictor = parameter_indices[:, None] == random_effects.predictor_indices
    slopes = regression.effect_modes.slopes[:, :n_fixed] * is_same_predictor
    block_diagonal = information * (parameter_indices[:, None] == parameter_indices)
    covariance = invert_with_min_pivot(block_diagonal, np.full((len(theta), n_fixed), 1e-8))[0]
    variances = regression.effect_modes.covariances[:, random_effects.structure.triangle.column_starts[:-1]]
    variances = variances + np.einsum("fie,fie->fe", slopes, covariance @ slopes)
    prior_precisions = np.exp(-theta[:, n_fixed:]).repeat(np.diff(random_effects.block_edges), axis=1)
    return np.clip(1 - variances * prior_precisions, 0, 1).sum(axis=1)
