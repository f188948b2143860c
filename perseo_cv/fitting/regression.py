"""One likelihood with its response and the basis of each parameter, assembled into the solver's input."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from perseo_cv.design.basis import Basis
from perseo_cv.families import links
from perseo_cv.families.kernel import Kernel
from perseo_cv.families.record import Likelihood, Parameter, Predictors
from perseo_cv.fitting.candidate import Transform
from perseo_cv.fitting.mixed.laplace import EffectModes, MixedWorkspace
from perseo_cv.fitting.mixed.random_effects import RandomEffects
from perseo_cv.fitting.objective import PenaltyArrays, Problem, SolverState, evaluate_kernel, get_hessian_index
from perseo_cv.fitting.reml import NO_REML_TERM, RemlTerm
from perseo_cv.fitting.response import Response
from perseo_cv.fitting.solver import Solution, maximise_objective
from perseo_cv.numerics.arrays import Floats, Ints

# The longest Newton step in a predictor on a log scale, as a root mean square over samples.
_MAX_STEP = 3.0
# The perturbation of a dispersion or shape coefficient between the starts of a maximum-likelihood fit, where the
# likelihood can have several local maxima.
_START_SPACING = 2.0
_DIFFERENCE_STEP = 1e-3


@dataclass(frozen=True, eq=False)
class Penalty:
    """The penalty of one predictor eta: (ridge var(eta) + mean_precision (mean(eta) - mean_centre)^2) / 2."""

    ridge: Floats | float = 0.0
    """A scalar, or a precision for each feature and coefficient."""
    mean_precision: Floats | float = 0.0
    """A scalar, or a precision for each feature."""
    mean_centre: Floats | float = 0.0
    """A scalar, or a centre for each feature."""


Penalties = dict[str, Penalty]
"""By parameter name."""


@dataclass(frozen=True, eq=False)
class Regression:
    """One model for many features.

    In all methods, `theta` holds the coefficients of the bases, (n_features, n_coefficients), and `blocks` gives each
    parameter's slice of them.
    """

    likelihood: Likelihood
    transform: Transform | None
    """None for point masses."""
    response: Response
    bases: dict[str, Basis]
    random_effects: RandomEffects | None = None
    uses_reml: bool = False
    """Whether to add the REML term if the scale differs between samples. Only maximum-likelihood fits omit it."""

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        """The likelihood's parameters, followed by the variance of each random term, whose basis is a constant."""
        return (*self.likelihood.parameters, *(self.random_effects.parameters if self.random_effects else ()))

    def get_parameter(self, name: str) -> Parameter:
        return self.parameters[list(self.bases).index(name)]

    @cached_property
    def variance_components(self) -> list[Parameter]:
        """The parameters that set the variance about mu's fixed effects: the scale, and those of mu's random terms."""
        return [
            parameter
            for parameter in self.parameters
            if parameter.role == "scale" or (parameter.role == "variance" and parameter.widening)
        ]

    @cached_property
    def block_edges(self) -> Ints:
        """The index in `theta` at which each parameter's block starts, followed by the number of coefficients."""
        return np.cumsum([0, *(basis.n_columns for basis in self.bases.values())])

    @cached_property
    def blocks(self) -> dict[str, slice]:
        """The columns of `theta`, by parameter name."""
        return {name: slice(*ends) for name, ends in zip(self.bases, pairwise(self.block_edges), strict=True)}

    @cached_property
    def rank(self) -> Ints:
        """By feature, the number of estimable coefficients."""
        return np.sum([basis.rank for basis in self.bases.values()], axis=0)

    @property
    def kernel(self) -> Kernel:
        return self.likelihood.get_kernel(bool(self.transform and self.transform.rounded))

    def compute_log_constant(self) -> Floats:
        """Return the parameter-free part of each feature's log-likelihood, which the kernel omits."""
        rounded = self.transform is not None and self.transform.rounded
        return self.response.sum_constant_term(None if rounded else self.likelihood.constant)

    def project_predictors(self, etas: Predictors, log_variances: dict[str, Floats] | None = None) -> Floats:
        """Return the least-squares coefficients of the predictors `etas`, where the location's includes the offset.

        A random term that is absent from `log_variances` gets its starting value.
        """
        blocks = []
        for parameter, eta in zip(self.likelihood.parameters, etas, strict=True):
            eta = eta if np.ndim(eta) else np.clip(eta, *parameter.bounds)
            has_offset = parameter.role == "location" and self.response.offset.any()
            target = eta - self.response.offset if has_offset else eta
            blocks.append(self.bases[parameter.name].project_predictor(target))
        if self.random_effects:
            starts = dict(zip(self.random_effects.terms, self._random_start[1].T, strict=True))
            blocks += [(log_variances or {}).get(name, start)[:, None] for name, start in starts.items()]
        return np.hstack(blocks)

    def compute_predictors(self, theta: Floats, with_random: bool = True) -> dict[str, Floats]:
        """Return each parameter's linear predictor in the training samples.

        With `with_random`, it includes the random effects at their conditional modes.
        """
        etas, effects = {}, self.find_effect_modes(theta).effects if self.random_effects and with_random else None
        for k, parameter in enumerate(self.likelihood.parameters):
            eta = self.bases[parameter.name].compute_predictor(theta[:, self.blocks[parameter.name]])
            if self.random_effects and effects is not None:
                eta += self.random_effects.compute_contribution(effects, k)
            if parameter.role == "location":
                eta += self.response.offset
            etas[parameter.name] = np.clip(eta, *parameter.bounds)
        return etas

    def compute_derivatives(self, etas: dict[str, Floats], name: str) -> tuple[Floats, Floats]:
        """Return each sample's score and observed information in the predictor `name`.

        Either is zero where it is not finite, or where the sample's weight is zero.
        """
        response, k = self.response, list(etas).index(name)
        hessian_row = 1 + len(etas) + get_hessian_index(k, k)
        outputs = np.empty((hessian_row + 1, *response.z.shape))
        evaluate_kernel(self._problem, np.array(list(etas.values())), outputs, SolverState.allocate(len(etas), 0, 0.0))
        outputs = outputs[[1 + k, hessian_row]]
        scores, second_derivatives = np.where((response.weight > 0) & np.isfinite(outputs), outputs, 0.0)
        return scores, -second_derivatives

    @np.errstate(all="ignore")
    def compute_mu_information(self, etas: dict[str, Floats]) -> tuple[Floats, Floats]:
        """Return the mean information I of a sample about mu's predictor, and the slope of -log(I) / 2 in the scale's.

        Both have the shape (n_features, 1).
        """
        etas = {parameter.name: etas[parameter.name] for parameter in self.likelihood.parameters}
        scale = self.likelihood.scale

        def sum_information(etas: dict[str, Floats]) -> Floats:
            return (self.compute_derivatives(etas, "mu")[1] * self.response.weight).sum(axis=1)

        total, log_se_slope = np.maximum(sum_information(etas), 1e-6), np.zeros(len(self.response.z))
        if scale:
            perturbed_total = sum_information(etas | {scale.name: etas[scale.name] + _DIFFERENCE_STEP})
            log_sd_slope = scale.widening or 1.0
            relative_slope = (1 - perturbed_total / total) / (2 * _DIFFERENCE_STEP * log_sd_slope)
            log_se_slope = log_sd_slope * np.clip(relative_slope, 0.0, 1.0)
        return (total / self.response.weight.sum(axis=1))[:, None], log_se_slope[:, None]

    def compute_predictor_means(self, theta: Floats) -> dict[str, Floats]:
        """Return the mean of each predictor over the samples, without the offset."""
        return {name: basis.first_column_mean * theta[:, self.blocks[name].start] for name, basis in self.bases.items()}

    def to_design_coefficients(self, theta: Floats) -> dict[str, Floats]:
        """Convert `theta` to the coefficients of the columns of each parameter's design."""
        return {name: basis.to_design_coefficients(theta[:, self.blocks[name]]) for name, basis in self.bases.items()}

    def solve(
        self, start: Floats, penalty: PenaltyArrays, feature_indices: Ints | None = None, **options: Any
    ) -> Solution:
        """Maximise the penalised log-likelihood from `start`, for the features at `feature_indices` or for all.

        `options` are passed to `maximise_objective`.
        """
        workspace = (
            MixedWorkspace.allocate(self.random_effects.structure, self.effect_modes, self._problem)
            if self.random_effects
            else None
        )
        problem = self._problem._replace(reml=self._reml_term)
        return maximise_objective(problem, penalty, start, feature_indices, workspace, **options)

    @property
    def has_reml_term(self) -> bool:
        return self._reml_term is not NO_REML_TERM

    @cached_property
    def _reml_term(self) -> RemlTerm:
        if not (self.uses_reml and self.transform and (scale := self.likelihood.scale)):
            return NO_REML_TERM
        k, response = self.parameters.index(scale), self.response
        effect_columns = range(self.block_edges[k] + self.bases[scale.name].has_constant, self.block_edges[k + 1])
        if not effect_columns and not (self.random_effects and k in self.random_effects.predictor_indices):
            return NO_REML_TERM
        # A zero count or an undetected entry only bounds mu from above, so it gets no weight.
        weight, log_sd_slope = response.weight * response.in_support, np.full(len(response.z), float(scale.widening))
        if self.transform.rounded:
            weight = weight * np.isfinite(response.trials_or_width)
        elif self.transform.family_support.discrete:
            weight = weight * (response.z > 0)
            # Sampling noise does not shrink with the dispersion, so the slope is measured.
            initial_etas = self.compute_predictors(self.initial_theta, with_random=False)
            log_sd_slope = np.nan_to_num(self.compute_mu_information(initial_etas)[1][:, 0])
        # Only an absorbed factor's levels count as columns of mu. Integrated effects have their own determinant.
        absorbed_terms = (
            self.random_effects.terms.values() if self.random_effects and not self.random_effects.is_integrated else ()
        )
        level_indices = next(
            (absorbed.term.level_indices for absorbed in absorbed_terms if absorbed.design_name == "mu"),
            np.zeros(0, int),
        )
        return RemlTerm.allocate(k, effect_columns, log_sd_slope, weight, self.bases["mu"].n_columns, level_indices)

    @cached_property
    def effect_modes(self) -> EffectModes:
        """The random effects from each feature's last solve, which are the starting values of its next."""
        assert self.random_effects is not None
        return EffectModes.from_starting_values(
            self.random_effects.structure, self.initial_theta, self._random_start[0]
        )

    def restore_effect_modes(self, solution: Solution) -> None:
        """Set `effect_modes` to those of `solution`, after solves from other starts have overwritten them.

        The effects can have several conditional modes, so a search from another fit's effects may end at the wrong one.
        """
        if self.random_effects:
            modes = self.effect_modes
            modes.theta[:], modes.effects[:] = solution.theta, solution.effects
            self.compute_information(solution.theta, np.zeros(solution.theta.shape))

    def find_effect_modes(self, theta: Floats) -> EffectModes:
        """Return the conditional modes of the random effects at `theta`. The next solve overwrites the arrays."""
        if len(stale_indices := np.flatnonzero((self.effect_modes.theta != theta).any(axis=1))):
            self.compute_information(theta, np.zeros(theta.shape), stale_indices)
        return self.effect_modes

    def solve_from_cold_start(self, penalty: PenaltyArrays, **options: Any) -> Solution:
        """Maximise from the family's starting values. Features that fail restart from constant predictors."""
        solution = self.solve(self.initial_theta, penalty, **options)
        if solution.converged.all():
            return solution
        # A least-squares start can be infeasible, as a negative BCCG median is. A constant predictor cannot.
        means = self.compute_predictor_means(self.initial_theta)
        constant_start = np.hstack([self.bases[name].project_predictor(mean[:, None]) for name, mean in means.items()])
        restarted = self.solve(constant_start, penalty, np.flatnonzero(~solution.converged), **options)
        return select_best_solution(solution, restarted)

    def evaluate_objective(self, theta: Floats, precision: Floats, feature_indices: Ints | None = None) -> Solution:
        """Evaluate the objective and the information at `theta`, under a penalty of `precision` centred there."""
        return self.solve(theta, PenaltyArrays(precision, theta), feature_indices, tolerance=np.inf, curvature=True)

    def compute_information(self, theta: Floats, precision: Floats, feature_indices: Ints | None = None) -> Floats:
        """Return the negative Hessian of the log-likelihood at `theta`, with `precision` added to its diagonal."""
        return self.evaluate_objective(theta, precision, feature_indices).information

    @cached_property
    def initial_theta(self) -> Floats:
        """The family's starting values, computed from the pilot fit."""
        with np.errstate(all="ignore"):
            pilot = self.response.pilot
            if self.random_effects:
                contribution = self.random_effects.compute_contribution(self._random_start[0], 0)
                pilot = replace(pilot, fitted=pilot.fitted + contribution)
            return self.project_predictors(self.likelihood.start(pilot))

    @cached_property
    def _random_start(self) -> tuple[Floats, Floats]:
        """The starting values of the random effects and of their log variances."""
        assert self.random_effects is not None
        return self.random_effects.estimate_starting_values(self.response.pilot, self.response.weight)

    def list_perturbed_starts(self, theta: Floats) -> list[Floats]:
        """Return starts around `theta` if the likelihood may be multimodal, and otherwise none.

        It may be if a parameter other than mu has covariates, or is a signed shape.
        """
        parameters = [parameter for parameter in self.likelihood.parameters if parameter.role != "location"]
        if not any(
            self.bases[parameter.name].n_columns > 1 or parameter.link is links.IDENTITY for parameter in parameters
        ):
            return []
        directions = np.vstack([np.eye(self.block_edges[-1])[self.blocks[parameter.name]] for parameter in parameters])
        return [theta + sign * _START_SPACING * direction for direction in directions for sign in (-1, 1)]

    def expand_penalties(self, penalties: Penalties) -> PenaltyArrays:
        """Expand `penalties` to a precision and a centre for each coefficient, which is equivalent up to a constant.

        Every basis column has a mean square of 1, and only a predictor's first column has a non-zero mean m. So the
        square of that coefficient adds m^2 to the predictor's squared mean, and 1 - m^2 to its variance.
        """
        precision, centre = np.zeros((2, len(self.response.z), self.block_edges[-1]))
        for name, block in self.blocks.items():
            penalty, mean = penalties[name], self.bases[name].first_column_mean
            precision[:, block] = penalty.ridge
            first_precision = precision[:, block.start]
            first_precision[:] = first_precision * (1 - mean**2) + penalty.mean_precision * mean**2
            linear_term = penalty.mean_precision * mean * penalty.mean_centre
            np.divide(linear_term, first_precision, out=centre[:, block.start], where=first_precision > 0)
        return PenaltyArrays(precision, centre)

    @cached_property
    def _problem(self) -> Problem:
        """The solver's input, without the REML term."""
        response, parameters, bases = self.response, self.parameters, list(self.bases.values())
        roles = np.array([parameter.role for parameter in parameters])
        max_step = np.full((len(response.z), len(parameters)), _MAX_STEP)
        for k, parameter in enumerate(parameters):
            if parameter.role == "location" and parameter.link is links.IDENTITY:
                max_step[:, k] *= np.maximum(response.pilot.spread[:, 0], 1.0)
        return Problem(
            kernel_address=self.kernel.address,
            y=np.ascontiguousarray(response.z),
            trials_or_width=np.ascontiguousarray(response.trials_or_width),
            weight=np.ascontiguousarray(response.weight),
            offset=np.ascontiguousarray(response.offset),
            columns=np.ascontiguousarray(np.concatenate([basis.columns for basis in bases], axis=1)),
            pattern=bases[0].pattern_indices,
            block_edges=self.block_edges,
            bounds=np.array([parameter.bounds for parameter in parameters], float),
            has_offset=roles[roles != "variance"] == "location",
            is_box_constrained=(roles != "location") & [basis.has_constant and basis.n_columns == 1 for basis in bases],
            has_limiting_family=(roles != "location") & (roles != "mass"),
            has_relative_step=((roles == "shape") | (roles == "inflation")) & ("scale" in roles),
            max_step=max_step,
            censoring=response.censoring,
            reml=NO_REML_TERM,
        )


def select_best_solution(first: Solution, second: Solution) -> Solution:
    """Select, by feature, the solution with the higher objective. `first` wins a tie if it converged."""
    is_second_better = second.objective > np.where(first.converged, first.objective, first.objective - 1e-6)
    return merge_solutions(is_second_better, second, first)


def merge_solutions(condition: np.ndarray, first: Solution, second: Solution) -> Solution:
    """Take `first` for the features where `condition` is true, and `second` for the others."""
    return Solution._make(
        np.where(condition.reshape(-1, *[1] * (first_array.ndim - 1)), first_array, second_array)
        for first_array, second_array in zip(first, second, strict=True)
    )
