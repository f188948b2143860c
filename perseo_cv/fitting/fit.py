"""The estimates of one candidate for many features."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from perseo_cv.design.absorbed import WithinBasis
from perseo_cv.design.basis import combine_columns
from perseo_cv.design.terms import ModelMatrix, RandomTerm
from perseo_cv.fitting.candidate import Candidate
from perseo_cv.fitting.mixed.random_effects import format_variance_name
from perseo_cv.fitting.observations import Observations
from perseo_cv.fitting.posterior import Posterior
from perseo_cv.fitting.regression import Regression
from perseo_cv.fitting.solver import Solution
from perseo_cv.numerics.arrays import Bools, Floats, Ints


@dataclass(frozen=True, eq=False)
class Fit:
    """A candidate fitted to many features. The first axis of every array is the feature."""

    candidate: Candidate
    converged: Bools
    origin: Floats  # (n_features, 1), of the transform.
    unit: Floats  # (n_features, 1), of the transform.
    coefficients: dict[str, Floats]
    """By parameter, the coefficients of its design's columns, for the transformed values; then each log variance."""
    random_effects: dict[str, Floats]
    """The effects of each random term, by the name of its variance."""
    prior_precisions: dict[str, Floats]
    """For mu, the scale and their variances: the normal prior's precision for the mean, and then for each term.

    Added to the observed information, they give the inverse of the posterior covariance. The size of that matrix is
    quadratic in the number of coefficients, so it is not stored. They are infinite for a point estimate.
    """
    expansion_point: dict[str, Floats]
    """For the family's parameters and variances: the coefficients at which the observed information is evaluated."""
    log_se_slope: Floats
    """The derivative of the log standard error of mu's predictor with respect to the scale's predictor."""

    @classmethod
    def create_empty(cls, candidate: Candidate, designs: Mapping[str, ModelMatrix], n_features: int) -> Self:
        """Return an unconverged fit whose estimates are all NaN."""
        coefficients = {
            name: np.full((n_features, designs[design_name].n_columns), np.nan)
            for name, design_name in candidate.design_names.items()
        }
        terms = _collect_random_terms(designs, candidate.design_names.values())
        coefficients |= {name: np.full((n_features, 1), np.nan) for name in terms}
        effects = {name: np.full((n_features, term.n_effects), np.nan) for name, term in terms.items()}
        precisions = _create_constant_precisions(candidate, designs, n_features, np.nan)
        expansion_point = {name: coefficients[name].copy() for name in _list_family_parameters(candidate, designs)}
        origin, unit = np.full((2, n_features, 1), np.nan)
        log_se_slope = np.full(n_features, np.nan)
        converged = np.zeros(n_features, bool)
        return cls(candidate, converged, origin, unit, coefficients, effects, precisions, expansion_point, log_se_slope)

    @classmethod
    def from_solutions(
        cls, candidate: Candidate, regressions: Sequence[Regression], solutions: Sequence[Solution | Posterior]
    ) -> Self:
        """Collect the coefficients of the family's regression and of the point masses', with one solution for each."""
        response, parameter_names = regressions[0].response, iter(candidate.design_names)
        coefficients: dict[str, Floats] = {}
        log_variances: dict[str, Floats] = {}
        effects: dict[str, Floats] = {}
        for regression, solution in zip(regressions, solutions, strict=True):
            estimates = regression.to_design_coefficients(solution.theta)
            coefficients |= {
                next(parameter_names): estimates.pop(parameter.name) for parameter in regression.likelihood.parameters
            }
            log_variances |= estimates
            effects |= _estimate_random_effects(regression, solution)
        converged = np.all([solution.converged for solution in solutions], axis=0) & response.weight.any(axis=1)
        origin, unit, log_se_slope = response.origin, response.unit, np.zeros(len(converged))
        return cls(candidate, converged, origin, unit, coefficients | log_variances, effects, {}, {}, log_se_slope)

    def attach_posterior(self, regression: Regression, posterior: Posterior) -> Self:
        """Return a copy with the fields from which the covariance of `posterior` can be recomputed."""
        precisions = {}
        for parameter in regression.parameters:
            if parameter.role in ("location", "scale", "variance"):
                name = parameter.name
                block_starts = [0, *(block.start for block in regression.bases[name].term_slices.values())]
                precisions[name] = posterior.precision[:, regression.blocks[name]][:, block_starts]
        expansion_point = regression.to_design_coefficients(posterior.expansion_point)
        return replace(
            self, prior_precisions=precisions, expansion_point=expansion_point, log_se_slope=posterior.log_se_slope
        )

    def as_point_estimate(self, designs: Mapping[str, ModelMatrix]) -> Self:
        """Return a copy without posterior uncertainty, which infinite precisions mark."""
        n_features = len(self.origin)
        precisions = _create_constant_precisions(self.candidate, designs, n_features, np.inf)
        expansion_point = {name: self.coefficients[name] for name in _list_family_parameters(self.candidate, designs)}
        return replace(
            self, prior_precisions=precisions, expansion_point=expansion_point, log_se_slope=np.zeros(n_features)
        )

    def list_arrays(self) -> list[np.ndarray]:
        """Return all the arrays of the fit, without copying, in a fixed order."""
        blocks = [
            *self.coefficients.values(),
            *self.random_effects.values(),
            *self.prior_precisions.values(),
            *self.expansion_point.values(),
        ]
        return [self.converged, self.origin, self.unit, self.log_se_slope, *blocks]

    def select_features(self, feature_indices: Ints | Bools) -> Self:
        return replace(
            self,
            converged=self.converged[feature_indices],
            origin=self.origin[feature_indices],
            unit=self.unit[feature_indices],
            coefficients={name: block[feature_indices] for name, block in self.coefficients.items()},
            random_effects={name: block[feature_indices] for name, block in self.random_effects.items()},
            prior_precisions={name: block[feature_indices] for name, block in self.prior_precisions.items()},
            expansion_point={name: block[feature_indices] for name, block in self.expansion_point.items()},
            log_se_slope=self.log_se_slope[feature_indices],
        )

    @property
    def is_point_estimate(self) -> bool:
        return bool(np.isinf(self.prior_precisions["mu"]).any())

    def assign_features(self, source: Fit, feature_indices: Ints | Bools) -> None:
        """Overwrite the features at `feature_indices`, in place, with those of `source`."""
        for target, values in zip(self.list_arrays(), source.list_arrays(), strict=True):
            target[feature_indices] = values

    def compute_predictors(self, data: Observations) -> dict[str, Floats]:
        """Return each parameter's linear predictor in the samples of `data`, (n_features, n_samples)."""
        candidate, first_half, etas = self.candidate, np.zeros(len(self.origin), np.int64), {}
        for parameter in candidate.parameters:
            design_name = candidate.design_names[parameter.name]
            design = data.designs[design_name]
            half = design.hidden_factors.half_indices if design.hidden_factors else first_half
            eta = combine_columns(self.coefficients[parameter.name], design.values_by_half.swapaxes(1, 2), half)
            for name, term in _collect_random_terms(data.designs, [design_name]).items():
                eta += term.compute_predictor(self.random_effects[name])
            if parameter.role == "location":
                eta += data.get_mu_offset(candidate.transform)
            etas[parameter.name] = np.clip(eta, *parameter.bounds, out=eta)
        return etas


def _create_constant_precisions(
    candidate: Candidate, designs: Mapping[str, ModelMatrix], n_features: int, fill_value: float
) -> dict[str, Floats]:
    """Return arrays with the shapes of `Fit.prior_precisions`, filled with `fill_value`."""
    family = candidate.family
    widths = {
        name: 1 + len(designs[name].build_prior_blocks()) for name in family.get_parameter_names("location", "scale")
    }
    widths |= dict.fromkeys(_collect_random_terms(designs, (parameter.name for parameter in family.parameters)), 1)
    return {name: np.full((n_features, width), fill_value) for name, width in widths.items()}


def _collect_random_terms(designs: Mapping[str, ModelMatrix], design_names: Iterable[str]) -> dict[str, RandomTerm]:
    """Return the random terms of the named designs, by the name of their variance."""
    return {format_variance_name(term, name): term for name in design_names for term in designs[name].random_terms}


def _list_family_parameters(candidate: Candidate, designs: Mapping[str, ModelMatrix]) -> list[str]:
    """Return the names of the family's parameters, and of the variances of their random terms."""
    names = [parameter.name for parameter in candidate.family.parameters]
    return [*names, *_collect_random_terms(designs, names)]


def _estimate_random_effects(regression: Regression, solution: Solution | Posterior) -> dict[str, Floats]:
    """Return the posterior means of the random effects, or their conditional modes for a maximum-likelihood fit."""
    if not regression.random_effects:
        return {}
    modes = regression.find_effect_modes(solution.theta)
    effects = modes.effects + (np.clip(modes.skew_correction, -1.0, 1.0) if isinstance(solution, Posterior) else 0.0)
    if isinstance(basis := regression.bases.get("mu"), WithinBasis):
        effects -= basis.compute_level_centres(solution.theta[:, regression.blocks["mu"]])
    return {name: effects[:, block] for name, block in regression.random_effects.blocks.items()}
