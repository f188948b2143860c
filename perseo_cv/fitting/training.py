"""One set of training samples, which caches the bases and responses that its candidates share."""

from dataclasses import replace
from functools import partial

import numpy as np

from perseo_cv.design.absorbed import build_basis
from perseo_cv.design.basis import Basis, MissingnessPatterns
from perseo_cv.design.terms import ModelMatrix, Term
from perseo_cv.distributions.scaling import Scaling
from perseo_cv.families.record import Family, Likelihood
from perseo_cv.families.supports import Support
from perseo_cv.fitting.block_priors import BlockPriors
from perseo_cv.fitting.candidate import INTERCEPT_DESIGN, Candidate, Transform
from perseo_cv.fitting.fit import Fit
from perseo_cv.fitting.maximum_likelihood import MaximumLikelihoodSolver, compute_effective_df
from perseo_cv.fitting.mixed.random_effects import RandomEffects
from perseo_cv.fitting.observations import Observations
from perseo_cv.fitting.posterior import Posterior, approximate_posterior
from perseo_cv.fitting.predictive import Predictive
from perseo_cv.fitting.priors import Priors
from perseo_cv.fitting.regression import Regression
from perseo_cv.fitting.response import Response, censor_response, prepare_mass_response, prepare_response
from perseo_cv.fitting.solver import Solution
from perseo_cv.fitting.uncertainty import (
    PredictorUncertainty,
    add_unknown_factor_variance,
    compute_fixed_model_uncertainty,
    compute_mixed_model_uncertainty,
    compute_point_estimate_uncertainty,
)
from perseo_cv.numerics.arrays import Bools, Floats, Ints
from perseo_cv.numerics.simd import LANES


class TrainingSet:
    """The training samples of many features.

    Every fit takes its starting values from these samples alone. A warm start from the fit to all samples would save an
    iteration or two, but where a likelihood has two modes it would let held-out values decide between them.
    """

    def __init__(self, data: Observations, sample_indices: Ints | None = None) -> None:
        sample_indices = np.arange(data.y.shape[1]) if sample_indices is None else sample_indices
        # The solver reads whole SIMD vectors, so the last one is padded with zero-weight copies of the first sample.
        padded_indices = np.concatenate([sample_indices, np.repeat(sample_indices[:1], -len(sample_indices) % LANES)])
        self.is_sample = np.arange(len(padded_indices)) < len(sample_indices)  # False for the padding.
        self.data = data.select_samples(padded_indices)
        hidden_factors = data.designs["mu"].hidden_factors
        half_indices = hidden_factors.half_indices if hidden_factors else None
        frequency = self.data.compressed.frequency if self.data.compressed else 1.0
        self.n_samples = round(np.sum(self.is_sample * frequency))
        is_observed = self.data.observed_or_censored & self.is_sample
        self._patterns = MissingnessPatterns.from_observed(is_observed, half_indices, frequency)
        self._bases: dict[tuple[bytes, bool, tuple[Term, ...]], Basis] = {}
        self._random_effects: dict[tuple[object, ...], RandomEffects | None] = {}
        self._mean_abundance: Floats | None = None
        self._min_sample_fractions: dict[str, float] = {}
        self._responses: dict[Transform | tuple[float, ...] | tuple[Family, Transform], Response] = {}
        self._maximum_likelihood_solver = MaximumLikelihoodSolver()
        self._mass_posteriors: dict[tuple[str, Priors, bool], Posterior] = {}

    def get_basis(self, design_name: str, by_term: bool = False) -> Basis:
        """Return the orthonormal basis of a design. With `by_term`, it has a block for each term's prior."""
        matrix = self.data.designs[design_name]
        if by_term:
            return self._get_cached_basis(replace(matrix, random_terms=()), matrix.build_prior_blocks())
        return self._get_cached_basis(matrix, [])

    def _get_cached_basis(self, matrix: ModelMatrix, terms: list[Term]) -> Basis:
        key = matrix.values_by_half.tobytes(), bool(matrix.absorbed_factor), tuple(terms)
        if key not in self._bases:
            self._bases[key] = (
                self._get_cached_basis(matrix, []).split_by_term(terms)
                if terms
                else build_basis(matrix, self._patterns)
            )
        return self._bases[key]

    def get_mean_abundance(self, support: Support) -> Floats:
        """Return each feature's mean on the scale of `support.link`, which is the covariate of the priors' trends."""
        if self._mean_abundance is None:
            self._mean_abundance = self.data.compute_mean_abundance(support, self.is_sample)
        return self._mean_abundance

    def is_estimable(self, data: Observations) -> Bools:
        """Return whether every predictor is estimable at the samples of `data`, (n_features, n_samples)."""
        design_by_basis = {self.get_basis(name): design for name, design in data.designs.items()}
        return np.all([basis.is_estimable(design) for basis, design in design_by_basis.items()], axis=0)

    def build_regression(self, family: Likelihood, transform: Transform, by_term: bool = False) -> Regression:
        """Build the regression of `family`. With `by_term` it is for a fit with priors, and uses the REML term."""
        if transform not in self._responses:
            # Without an intercept, mu can still absorb a change of unit if it is on the scale of the data.
            mu_absorbs_unit = self.get_basis("mu").has_constant or (
                transform.divides_by_size_factor and transform.name != "shift"
            )
            may_rescale = mu_absorbs_unit and self.get_basis("sigma").has_constant
            pilot_basis = self._get_cached_basis(replace(self.data.designs["mu"], random_terms=()), [])
            self._responses[transform] = prepare_response(
                self.data, self.is_sample, transform, pilot_basis, may_rescale
            )
        design_names, response = [parameter.name for parameter in family.parameters], self._responses[transform]
        if self.data.undetected is not None and isinstance(family, Family):
            if (family, transform) not in self._responses:
                self._responses[family, transform] = censor_response(
                    response, self.data, self.is_sample, family, transform
                )
            response = self._responses[family, transform]
        return self._assemble_regression(family, transform, response, design_names, by_term)

    def _assemble_regression(
        self,
        likelihood: Likelihood,
        transform: Transform | None,
        response: Response,
        design_names: list[str],
        by_term: bool,
    ) -> Regression:
        pairs = zip(likelihood.parameters, design_names, strict=True)
        bases = {parameter.name: self.get_basis(design_name, by_term) for parameter, design_name in pairs}
        key = by_term, *((k, name) for k, name in enumerate(design_names) if self.data.designs[name].random_terms)
        if key not in self._random_effects:
            self._random_effects[key] = RandomEffects.from_designs(design_names, self.data.designs, by_term)
        if random_effects := self._random_effects[key]:
            bases |= dict.fromkeys(random_effects.terms, self.get_basis(INTERCEPT_DESIGN))
        return Regression(likelihood, transform, response, bases, random_effects, uses_reml=by_term)

    def build_regressions(self, candidate: Candidate, by_term: bool = False) -> list[Regression]:
        """Build the family's regression, followed by that of the point masses if there are any."""
        regressions = [self.build_regression(candidate.family, candidate.transform, by_term)]
        if mass_likelihood := candidate.mass_likelihood:
            if candidate.mass_points not in self._responses:
                self._responses[candidate.mass_points] = prepare_mass_response(
                    self.data, self.is_sample, candidate.mass_points
                )
            response, design_names = self._responses[candidate.mass_points], list(candidate.mass_design_names.values())
            regressions.append(self._assemble_regression(mass_likelihood, None, response, design_names, by_term))
        return regressions

    def fit(self, candidate: Candidate, priors: Priors) -> tuple[Fit, Floats]:
        """Fit `candidate`, and return the fit with its log marginal likelihood, which is NaN under flat priors."""
        if priors.is_flat:
            return self._fit_maximum_likelihood(candidate), np.full(len(self.data.y), np.nan)
        regressions = self.build_regressions(candidate, by_term=True)
        posteriors = self._approximate_posteriors(candidate, regressions, priors, exact_marginal=True)
        log_marginal = sum((posterior.log_marginal for posterior in posteriors), self.compute_log_constant(candidate))
        fit = Fit.from_solutions(candidate, regressions, posteriors).attach_posterior(regressions[0], posteriors[0])
        return fit, log_marginal

    def fit_predict(self, candidate: Candidate, priors: Priors, data: Observations) -> Predictive:
        """Fit `candidate`, and return its predictive distribution for the samples of `data`."""
        if priors.is_flat:
            return self.build_predictive(self._fit_maximum_likelihood(candidate), data)
        regressions = self.build_regressions(candidate, by_term=True)
        posteriors = self._approximate_posteriors(candidate, regressions, priors, exact_marginal=False)
        fit = Fit.from_solutions(candidate, regressions, posteriors).attach_posterior(regressions[0], posteriors[0])
        return Predictive(fit, data, self._compute_uncertainty(regressions[0], fit, data, posteriors[0].information))

    def build_predictive(self, fit: Fit, data: Observations) -> Predictive:
        """Return the predictive distribution for the samples of `data`, from an earlier `fit` to this training set."""
        design = data.designs["mu"]
        has_random_intercept = any(term.role == "intercept" for term in design.random_terms)
        if (
            fit.is_point_estimate
            and not has_random_intercept
            and (design.hidden_factors is None or design.hidden_factors.is_estimated)
        ):
            return Predictive(fit, data)
        regression = self.build_regression(fit.candidate.family, fit.candidate.transform, by_term=True)
        uncertainty = self._compute_uncertainty(regression, fit, data)
        return Predictive(fit, data, add_unknown_factor_variance(uncertainty, fit, design))

    def _compute_uncertainty(
        self, regression: Regression, fit: Fit, data: Observations, information: Floats | None = None
    ) -> PredictorUncertainty:
        if fit.is_point_estimate:
            return compute_point_estimate_uncertainty(regression, fit, self.data, data)
        design = self.data.designs["mu"]
        group_counts = [len(np.unique(term.level_indices)) for term in design.random_terms if term.role == "intercept"]
        residual_df = min(group_counts) - design.n_columns if group_counts else self.n_samples - design.n_effects
        if scale := regression.likelihood.scale:
            if scale.name not in self._min_sample_fractions:
                self._min_sample_fractions[scale.name] = self._compute_min_sample_fraction(scale.name)
            residual_df = round(residual_df * self._min_sample_fractions[scale.name])
        if regression.random_effects:
            return compute_mixed_model_uncertainty(regression, fit, self.data, data, residual_df, information)
        return compute_fixed_model_uncertainty(regression, fit, data, residual_df, information)

    def _compute_min_sample_fraction(self, design_name: str) -> float:
        """Return the smallest fraction of the samples that determines the predictor at any one sample.

        That is 1 / (n h) at the maximum leverage h, and for a factor it is the fraction in the smallest group. It is 0
        for a design with random terms, because a smoother may depend on almost no samples.
        """
        if (matrix := self.data.designs[design_name]).random_terms or matrix.n_columns == 1:
            return float(not matrix.random_terms)
        patterns = MissingnessPatterns.from_observed(self.is_sample[None], frequency=self._patterns.frequency)
        basis = Basis.from_model_matrix(matrix, patterns)
        return float(1 / np.square(basis.columns[0][:, basis.sample_weights[0] > 0]).sum(axis=0).max())

    @np.errstate(all="ignore")
    def compute_log_constant(self, candidate: Candidate) -> Floats:
        """Return the term that makes the solver's log marginal likelihood comparable between candidates.

        It is the sum of the kernel's constant, the log Jacobian of the transform, and the log density of mu's flat
        prior, whose density is 1 on the scale of the data's link.
        """
        transform, data, mu = candidate.transform, self.data, candidate.family.get_parameter("mu")
        regression = self.build_regression(candidate.family, transform)
        response = regression.response
        total = regression.compute_log_constant()
        if not transform.data_support.discrete:
            log_jacobian = data.build_scaling(transform, response.origin, response.unit).compute_log_jacobian(data.y)
            total = total + np.where((response.weight > 0) & response.in_support, log_jacobian, 0.0).sum(axis=1)
        if transform.family_support.discrete or not transform.divides_by_size_factor:
            return total
        link, scaling = transform.data_support.link, Scaling(transform.link, response.origin[:, 0], response.unit[:, 0])
        y = link.inverse(self.get_mean_abundance(transform.data_support))
        log_prior_density = link.log_slope(y) - scaling.compute_log_jacobian(y) - mu.link.log_slope(scaling.to_z(y))
        return total + np.nan_to_num(log_prior_density, posinf=0.0, neginf=0.0)

    def compute_fixed_df(self, candidate: Candidate) -> Ints:
        """Count, by feature, the estimable fixed coefficients and the estimated bounds of the transform."""
        ranks = (self.get_basis(name).rank for name in candidate.design_names.values())
        return sum(ranks, np.asarray(candidate.transform.learned_df))

    def compute_random_df(self, candidate: Candidate) -> Floats:
        """Return the effective degrees of freedom of the random terms in the maximum-likelihood fit."""
        pairs = self._solve_maximum_likelihood(candidate)
        return sum(
            (compute_effective_df(regression, solution.theta) for regression, solution in pairs),
            np.zeros(len(self.data.y)),
        )

    def has_values_outside_support(self, candidate: Candidate) -> Bools:
        """Return, by feature, whether any value is outside the support of `candidate`, point masses included."""
        y, in_support = self.data.y, self.build_regression(candidate.family, candidate.transform).response.in_support
        return ~np.all(in_support | np.isnan(y) | np.isin(y, candidate.mass_points), axis=1)

    def _fit_maximum_likelihood(self, candidate: Candidate) -> Fit:
        regressions, solutions = zip(*self._solve_maximum_likelihood(candidate), strict=True)
        return Fit.from_solutions(candidate, regressions, solutions).as_point_estimate(self.data.designs)

    def _solve_maximum_likelihood(self, candidate: Candidate) -> list[tuple[Regression, Solution]]:
        build_regression = partial(self.build_regression, transform=candidate.transform)
        return [
            self._maximum_likelihood_solver.solve(regression, self.get_basis, build_regression)
            for regression in self.build_regressions(candidate)
        ]

    def _approximate_posteriors(
        self, candidate: Candidate, regressions: list[Regression], priors: Priors, exact_marginal: bool
    ) -> list[Posterior]:
        """Return the posterior of each regression. That of point masses is cached, because candidates share it."""
        mean_abundance, posteriors = self.get_mean_abundance(candidate.transform.data_support), []
        for prior_key, regression in zip(candidate.prior_keys, regressions, strict=True):
            if (posterior := self._mass_posteriors.get((prior_key, priors, exact_marginal))) is None:
                learned = priors.learned.get(prior_key, {})
                block_priors = BlockPriors.from_regression(regression, learned, mean_abundance, priors.shrinkage)
                posterior = approximate_posterior(regression, block_priors, exact_marginal)
            if regression.transform is None:
                self._mass_posteriors[prior_key, priors, exact_marginal] = posterior
            posteriors.append(posterior)
        return posteriors
