"""The full and null fits of a likelihood ratio test: with and without the tested directions of one predictor.

Both maximise log L + log prior(scale, shape) + A, where A = -log det(information about mu) / 2 is the Cox-Reid
adjustment (Cox and Reid 1987, J R Stat Soc B 49:1) for the full design. For normal values under limma's prior, twice
the difference of the two maxima is df log(1 + q F / df), where F is the moderated F on q and df degrees of freedom.

Where the scale differs between samples, the solver's REML term accounts for most of A. The remainder is linearised, and
its slope is called the Cox-Reid gradient here.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from perseo_cv.design.basis import Basis
from perseo_cv.fitting.block_priors import BlockPriors
from perseo_cv.fitting.objective import PenaltyArrays
from perseo_cv.fitting.posterior import compute_laplace_approximation, find_initial_mode, invert_information
from perseo_cv.fitting.priors import DEFAULT_EFFECT_SD, T_DF, T_PRECISIONS, LearnedPriors, is_in_data_units
from perseo_cv.fitting.regression import Regression, merge_solutions, select_best_solution
from perseo_cv.fitting.solver import Solution
from perseo_cv.numerics.arrays import Bools, Floats, Ints
from perseo_cv.numerics.cholesky import invert_with_min_pivot

# A prior precision that fixes a coefficient at the prior's centre.
_CONSTRAINT_PRECISION = 1e12
# A prior precision whose only effect is to stop the mean of an all-zero group near 1e-6.
WEAK_PRECISION = 1e-6
# In each EM iteration, a t prior is replaced by the normal prior with the same gradient at the previous mode.
_EM_ITERATIONS = 4
_SOLVER_TOLERANCE = 1e-4
_DIFFERENCE_STEP = 1e-4
_MAX_DF = 1e6

CoxReidGradient = Callable[[Floats], Floats]
"""Maps coefficients to the gradient of A, minus that of the REML term."""


def isolate_tested_columns(full: Basis, null: Basis) -> tuple[Basis, Bools]:
    """Rotate `full` so that its last columns are orthogonal to `null`. Return it, and a mask of those columns.

    The mask is (n_patterns, n_columns). The constant remains the first column, unless it is tested.
    """
    overlap, identity = full.projection @ null.columns.swapaxes(1, 2), np.eye(full.n_columns)
    unused = identity * (np.count_nonzero(full.to_design, axis=2) == 0)[:, None]
    projector = overlap @ overlap.swapaxes(1, 2)
    # The eigenvalues sort the columns: the constant (0), the remaining null design (1), zeros (2), and tested ones (3).
    order, vectors = np.linalg.eigh(
        projector - projector[:, :, :1] * projector[:, :1] + 2 * unused + 3 * (identity - unused - projector)
    )
    rotation = (vectors * np.where(vectors[:, :1] < 0, -1.0, 1.0) * (np.abs(order - 2) > 0.5)[:, None]).swapaxes(1, 2)
    arrays = {name: rotation @ getattr(full, name) for name in ("columns", "to_design", "from_design", "projection")}
    return replace(full, column_means=np.einsum("pdc,pc->pd", rotation, full.column_means), **arrays), order > 2.5


def _compute_half_range(basis: Basis, is_tested: Bools) -> Floats:
    """Return, by feature, half the range of a tested column: 1 for two equal groups, and more for unequal groups."""
    norms = np.sqrt(np.einsum("pcs,pc->ps", np.square(basis.columns), is_tested) / is_tested.sum(axis=1, keepdims=True))
    norms[basis.sample_weights == 0] = np.nan
    return np.nan_to_num(np.fmax.reduce(norms, axis=1) + np.fmin.reduce(norms, axis=1))[basis.pattern_indices] / 2


def estimate_scale_precisions(
    regression: Regression, learned: LearnedPriors, mean_abundance: Floats
) -> dict[str, Floats]:
    """Return, for each term of the scale, the reciprocal of its prior's expected variance given each feature's values.

    `regression` must have its bases split by term. The components of the learned mixture are weighted as in a fit for
    prediction. A feature whose scale clearly differs between groups therefore gets a wide prior, and a test like
    Welch's. The other features pool their scale across groups.
    """
    priors = BlockPriors.from_regression(regression, learned, mean_abundance)
    posteriors = compute_laplace_approximation(
        regression, priors, find_initial_mode(regression, priors)
    ).block_posteriors
    return {
        block.term: 1
        / np.nan_to_num(posterior.average_over_components(1 / posterior.precisions), nan=DEFAULT_EFFECT_SD**2)
        for block, posterior in zip(priors.blocks, posteriors, strict=True)
        if block.term and regression.get_parameter(block.parameter).role == "scale"
    }


class _MuInformation(NamedTuple):
    """The inverse and log determinant of the information about mu, including absorbed levels, at one point."""

    inverse: Floats
    log_determinant: Floats
    reml_term: Floats


class PosteriorMode(NamedTuple):
    solution: Solution
    precision: Floats
    """The precision of the normal prior under which the mode was found."""
    cox_reid_gradient: Floats
    """The linear term under which the mode was found."""
    log_posterior: Floats
    """Includes the REML term, but not the linear Cox-Reid term."""


@dataclass(frozen=True, eq=False)
class NestedFits:
    """The full and null fits of a chunk. Arrays are (n_features, n_coefficients), over all parameters' coefficients."""

    regression: Regression
    priors: BlockPriors
    is_tested: Bools
    null_values: Floats
    """The values of the tested coefficients under the null hypothesis."""

    @classmethod
    def from_regression(
        cls,
        regression: Regression,
        parameter_name: str,
        is_tested_column: Bools,
        predictor_origin: Floats,
        learned: LearnedPriors | None,
        mean_abundance: Floats,
        scale_precisions: Mapping[str, Floats],
    ) -> Self:
        """Set up the priors for a test of the columns `is_tested_column` of the parameter `parameter_name`.

        Mu's coefficients are unpenalised, except that the tested ones have a weak ridge where a group may be all zero
        or undetected. The scale's terms have normal priors with `scale_precisions`, and its mean has no prior if
        `learned` is None. `predictor_origin` is the predictor that corresponds to zero before standardisation.
        """
        priors, family = BlockPriors.from_regression(regression, learned or {}, mean_abundance), regression.likelihood
        precision, centre = priors.normal_penalty
        is_tested, null_values = np.zeros(precision.shape, bool), np.zeros(precision.shape)
        basis, block, mu = regression.bases[parameter_name], regression.blocks[parameter_name], regression.blocks["mu"]
        is_tested[:, block], null_values[:, block] = (
            is_tested_column[basis.pattern_indices],
            basis.project_predictor(predictor_origin),
        )
        assert regression.transform is not None
        means = regression.bases["mu"].column_means[basis.pattern_indices]
        response, discrete = regression.response, regression.transform.data_support.discrete
        has_ridge = is_tested[:, mu] & (np.abs(means) < 1e-9) & (discrete | response.has_undetected[:, None])
        ridge: Floats | float = (
            WEAK_PRECISION
            if is_in_data_units(family.get_parameter("mu"), regression.transform)
            else DEFAULT_EFFECT_SD**-2
        )
        if not discrete:  # An undetected group may lie anywhere down to the limit, which is within the pilot's range.
            working = np.where(response.weight > 0, response.pilot.working, np.nan)
            ridge = (
                np.fmax((np.fmax.reduce(working, axis=1) - np.fmin.reduce(working, axis=1)) / 2, 1.0)[:, None] ** -2.0
            )
        precision[:, mu], centre[:, mu] = (
            np.where(has_ridge, ridge * _compute_half_range(basis, is_tested_column)[:, None] ** 2, WEAK_PRECISION),
            0.0,
        )
        # A shape keeps a normal prior. Under a wider one, a heavy tail would put an unbounded density on tied values.
        t_prior_blocks = []
        for prior_block in priors.blocks:
            if regression.get_parameter(prior_block.parameter).role == "shape":
                precision[:, prior_block.columns] = prior_block.mixture_weights @ prior_block.precisions
            elif prior_block.term:
                precision[:, prior_block.columns] = scale_precisions[prior_block.term][:, None]
            elif regression.get_parameter(prior_block.parameter) in regression.variance_components and learned is None:
                precision[:, prior_block.columns] = 100 * WEAK_PRECISION
            else:
                t_prior_blocks.append(prior_block)
        return cls(regression, replace(priors, blocks=tuple(t_prior_blocks)), is_tested, null_values)

    @cached_property
    def full_mode(self) -> PosteriorMode:
        regression = self.regression
        penalty = self._build_initial_penalty(self.priors.normal_penalty, regression.initial_theta)
        solution = regression.solve_from_cold_start(penalty, tolerance=_SOLVER_TOLERANCE)
        # Zero inflation can fit an all-zero group at a lower local mode.
        if regression.likelihood.get_parameter_names("inflation"):
            etas = regression.compute_predictors(solution.theta) | {"mu": regression.response.pilot.fitted}
            solution = select_best_solution(
                solution, regression.solve(regression.project_predictors(list(etas.values())), penalty)
            )
        return self._find_best_mode(self.priors.normal_penalty, solution.theta, self._compute_cox_reid_gradient)

    @cached_property
    def null_mode(self) -> PosteriorMode:
        precision, centre = self.priors.normal_penalty
        constrained = PenaltyArrays(
            np.where(self.is_tested, _CONSTRAINT_PRECISION, precision),
            np.where(self.is_tested, self.null_values, centre),
        )
        start = np.where(self.is_tested, self.null_values, self.full_mode.solution.theta)
        penalty = self._build_initial_penalty(constrained, self.full_mode.solution.theta)
        solution = self.regression.solve(start, penalty, tolerance=_SOLVER_TOLERANCE)
        if len(unconverged := np.flatnonzero(~solution.converged)):
            start = np.where(self.is_tested, self.null_values, self.regression.initial_theta)
            solution = select_best_solution(
                solution, self.regression.solve(start, penalty, unconverged, tolerance=_SOLVER_TOLERANCE)
            )
        # A is nearly linear in a single log scale. With several, each one's fraction of the gradient equals its
        # fraction of the variance, so the gradient must be recomputed.
        is_linear = len(self.regression.variance_components) < 2
        return self._find_best_mode(
            constrained,
            solution.theta,
            lambda theta: (
                self.full_mode.cox_reid_gradient
                if is_linear
                else self._compute_cox_reid_gradient(self._substitute_full_mu(theta))
            ),
        )

    @cached_property
    def unpenalised_solution(self) -> Solution:
        """The full fit without the ridge on mu, with the other parameters fixed at `full_mode`."""
        theta, precision = self.full_mode.solution.theta, np.full(self.is_tested.shape, _CONSTRAINT_PRECISION)
        precision[:, self._mu_columns] = WEAK_PRECISION
        centre = np.where(precision == _CONSTRAINT_PRECISION, theta, 0.0)
        return self.regression.solve(theta, PenaltyArrays(precision, centre), curvature=True)

    @property
    def converged(self) -> Bools:
        return self.full_mode.solution.converged & self.null_mode.solution.converged

    def compute_likelihood_ratio(self, firth_multiplier: float) -> Floats:
        """Return the likelihood ratio statistic: twice the difference between the full and null maxima.

        For discrete values, `firth_multiplier` times the Firth penalty (Firth 1993, Biometrika 80:27) replaces the
        ridge that kept the fit finite. The penalty is the log of the fraction of their information that the tested
        directions retain under the full fit. It prevents a few reads from giving too small a p-value.
        """
        full, null, mu = self.full_mode.solution.theta, self.null_mode.solution.theta, self._mu_columns
        ratio = 2 * np.subtract(
            *(mode.log_posterior - mode.solution.reml_term for mode in (self.full_mode, self.null_mode))
        )
        inverse, log_determinant, _ = self._compute_cox_reid_information(self._substitute_full_mu(null))
        ratio += (
            log_determinant - self._full_information.log_determinant if self.regression.variance_components else 0.0
        )
        is_tested, ridge = self.is_tested[:, mu], self.priors.normal_penalty.precision[:, mu]
        if (has_ridge := is_tested & (ridge > WEAK_PRECISION)).any():
            ridge_block, identity = has_ridge[:, :, None] & has_ridge[:, None], np.eye(has_ridge.shape[1])
            variances = np.where(
                ridge_block, [self._compute_mu_information(self.regression, null).inverse, inverse], identity
            )
            firth_penalty = np.fmin(np.subtract(*np.linalg.slogdet(variances)[1]), 0.0)
            ratio += firth_multiplier * firth_penalty + (has_ridge * ridge * np.square(full[:, mu])).sum(axis=1)
        return np.maximum(ratio, 0.0)

    @cached_property
    def covariance(self) -> Floats:
        """The full fit's covariance, with mu orthogonal to the other parameters, as in expectation in most families."""
        information, mu = self.full_mode.solution.information.copy(), self._mu_columns
        information[:, mu, mu.stop :] = information[:, mu.stop :, mu] = 0.0
        information[:, mu, : mu.start] = information[:, : mu.start, mu] = 0.0
        variance = invert_information(information, self.full_mode.precision)[0]
        variance[:, mu, mu] = self._full_information.inverse
        return variance

    def compute_moderated_df(self) -> Floats:
        """Return Satterthwaite's degrees of freedom, 2 / var(log V). V is the variance of mu's tested coefficients."""
        theta, scale, is_tested = (
            self.full_mode.solution.theta,
            self._scale_columns,
            self.is_tested[:, self._mu_columns],
        )
        baseline = np.einsum("fii,fi->f", self._full_information.inverse, is_tested)
        inverses = [
            self._compute_mu_information(self.regression, point).inverse for point in self._perturb_scale(theta)
        ]
        slopes = np.column_stack(
            [np.log(np.einsum("fii,fi->f", inverse, is_tested) / baseline) for inverse in inverses]
        )
        # Cap the slopes: a variance grows no faster than the square of a standard deviation.
        slopes /= np.maximum(_DIFFERENCE_STEP, np.abs(slopes[:, :1]) / (2 * self._log_sd_slopes[0]))
        variance = np.einsum("fi,fij,fj->f", slopes, self.covariance[:, scale[:, None], scale], slopes)
        return np.clip(2 / variance, 1.0, _MAX_DF)

    def compute_derivatives(self, theta: Floats, parameter_name: str) -> tuple[Floats, Floats]:
        """Return each sample's score and observed information for one predictor. Both are zero for unused samples."""
        return self.regression.compute_derivatives(self.regression.compute_predictors(theta), parameter_name)

    @property
    def _mu_columns(self) -> slice:
        return self.regression.blocks["mu"]

    @cached_property
    def _scale_columns(self) -> Ints:
        """The indices of the scale's coefficients, and of the log variances of mu's random terms."""
        return np.r_[
            np.empty(0, int),
            *(self.regression.blocks[parameter.name] for parameter in self.regression.variance_components),
        ]

    @cached_property
    def _log_sd_slopes(self) -> Floats:
        """For each of `_scale_columns`, the absolute slope of the log standard deviation in its predictor."""
        parameters, bases = self.regression.variance_components, self.regression.bases
        return np.repeat(
            [abs(parameter.widening) for parameter in parameters],
            [bases[parameter.name].n_columns for parameter in parameters],
        )

    def _substitute_full_mu(self, theta: Floats) -> Floats:
        """Return a copy of `theta` with mu's coefficients from the full fit."""
        substituted = theta.copy()
        substituted[:, self._mu_columns] = self.full_mode.solution.theta[:, self._mu_columns]
        return substituted

    def _build_initial_penalty(self, normal: PenaltyArrays, theta: Floats) -> PenaltyArrays:
        """Return the first penalty, in which each t prior is a wide normal, so that an outlying scale is not shrunk.

        The REML term prevents the scale from collapsing only together with the Cox-Reid gradient of the scale's mean,
        so that gradient is included from the start.
        """
        wide = [np.minimum(block.precisions[len(block.precisions) // 2], 1.0) for block in self.priors.blocks]
        penalty = PenaltyArrays(replace(self.priors, normal_penalty=normal).expand_precisions(wide), normal.centre)
        return (
            _add_linear_term(penalty, self._compute_cox_reid_gradient(theta))
            if self.regression.has_reml_term
            else penalty
        )

    def _find_best_mode(self, normal: PenaltyArrays, theta: Floats, compute_gradient: CoxReidGradient) -> PosteriorMode:
        """Maximise from `theta` and from the centre of the scale's prior, and return the higher mode.

        Where the two starting points are far apart, the posterior has a mode near each.
        """
        first, means = (
            self._maximise_posterior(normal, theta, compute_gradient),
            self.priors.variance_component_columns.values(),
        )
        if not (columns := [block.columns.start for block in self.priors.blocks if block.columns.start in means]):
            return first
        start = first.solution.theta.copy()
        start[:, columns] = normal.centre[:, columns]
        second = self._maximise_posterior(normal, start, compute_gradient)
        slope = (first.cox_reid_gradient + second.cox_reid_gradient) / 2
        improvement = (
            second.log_posterior
            - first.log_posterior
            + (slope * (second.solution.theta - first.solution.theta)).sum(axis=1)
        )
        is_better = second.solution.converged & (improvement > 0)
        arrays = (np.where(is_better, new.T, old.T).T for new, old in zip(second[1:], first[1:], strict=True))
        return PosteriorMode(merge_solutions(is_better, second.solution, first.solution), *arrays)

    def _maximise_posterior(
        self, normal: PenaltyArrays, theta: Floats, compute_gradient: CoxReidGradient
    ) -> PosteriorMode:
        """Maximise by EM, starting from `theta`. The Cox-Reid gradient is recomputed in each iteration."""
        priors = replace(self.priors, normal_penalty=normal)
        for _ in range(_EM_ITERATIONS if priors.blocks or len(self._scale_columns) else 1):
            slope = compute_gradient(theta)
            precision = priors.expand_precisions(
                [em_precision for em_precision, _ in _evaluate_t_priors(priors, theta)]
            )
            _, centre = penalty = _add_linear_term(PenaltyArrays(precision, normal.centre), slope)
            solution = self.regression.solve(theta, penalty, curvature=True)
            theta = solution.theta
        normal_precision = priors.expand_precisions([np.zeros(len(theta))] * len(priors.blocks))
        squares = precision * np.square(theta - centre) - normal_precision * np.square(theta - normal.centre)
        log_prior = sum(log_density for _, log_density in _evaluate_t_priors(priors, theta))
        return PosteriorMode(solution, precision, slope, solution.objective + 0.5 * squares.sum(axis=1) + log_prior)

    def _compute_cox_reid_information(self, theta: Floats) -> _MuInformation:
        """Return the information about mu at `theta`, with the log determinant of the detected values only."""
        information = self._compute_mu_information(self.regression, theta)
        if not self.regression.response.censoring.kernel_address:
            return information
        return information._replace(
            log_determinant=self._compute_mu_information(self._detected_regression, theta).log_determinant
        )

    def _compute_mu_information(self, regression: Regression, theta: Floats) -> _MuInformation:
        precision, mu = self.priors.normal_penalty.precision, self._mu_columns
        assessed = regression.evaluate_objective(theta, precision)
        inverse, log_determinant = invert_with_min_pivot(assessed.information[:, mu, mu], precision[:, mu])
        if regression.random_effects and not regression.random_effects.is_integrated:
            log_determinant += regression.effect_modes.log_determinant[:, 0]
        return _MuInformation(inverse, log_determinant, assessed.reml_term)

    @cached_property
    def _detected_regression(self) -> Regression:
        """The regression on the detected values, whose information gives A.

        A pair with only undetected values has its mean far below the detection limit. Its information there is nearly
        zero, but changes with the scale by an unbounded factor, so its logarithm would dominate A.
        """
        response = self.regression.response
        return replace(self.regression, response=replace(response, weight=response.weight * response.in_support))

    @cached_property
    def _full_information(self) -> _MuInformation:
        return self._compute_cox_reid_information(self.full_mode.solution.theta)

    def _perturb_scale(self, theta: Floats) -> list[Floats]:
        """Return `theta` with a forward-difference step in each of `_scale_columns` in turn."""
        return [theta + step for step in _DIFFERENCE_STEP * np.eye(theta.shape[1])[self._scale_columns]]

    def _compute_cox_reid_gradient(self, theta: Floats) -> Floats:
        """Return the gradient of A minus the REML term, with respect to the scale's coefficients.

        It is clipped, because each coefficient of mu contributes at most one to the gradient in a log scale.
        """
        gradient = np.zeros_like(theta)
        if self.regression.variance_components:
            points = [self._compute_cox_reid_information(point) for point in (*self._perturb_scale(theta), theta)]
            remainder = np.column_stack([-0.5 * point.log_determinant - point.reml_term for point in points])
            slopes = np.nan_to_num((remainder[:, :-1] - remainder[:, -1:]) / _DIFFERENCE_STEP)
            max_slopes = self._log_sd_slopes * self.regression.bases["mu"].rank[:, None]
            gradient[:, self._scale_columns] = np.clip(slopes, -max_slopes, max_slopes)
        return gradient


def _add_linear_term(penalty: PenaltyArrays, slope: Floats) -> PenaltyArrays:
    """Add a linear term with this `slope` to the log prior, which for a normal prior only shifts the centre."""
    precision, centre = penalty
    return PenaltyArrays(precision, centre + np.divide(slope, precision, out=np.zeros_like(slope), where=precision > 0))


def _evaluate_t_priors(priors: BlockPriors, theta: Floats) -> list[tuple[Floats, Floats]]:
    """Return, for each t prior, its EM precision at `theta` and its log density there, up to a constant.

    This uses the exact t density. The mixture of normals that approximates it elsewhere has too light a tail for a
    p-value.
    """
    results = []
    for block in priors.blocks:
        distance = (theta - priors.normal_penalty.centre)[:, block.columns.start]
        sum_of_squares = T_DF * T_PRECISIONS[0] / block.precisions[0] + np.square(distance)
        results.append(((T_DF + 1) / sum_of_squares, -(T_DF + 1) / 2 * np.log(sum_of_squares)))
    return results
