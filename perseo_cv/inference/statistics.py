"""The test statistic and effect estimate of one hypothesis, from one regression per feature.

For independent samples the statistic is a likelihood ratio, converted to a moderated F. For clustered samples it is a
cluster-robust score test.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from scipy import special

from perseo_cv.data.kinds import Kind
from perseo_cv.design.basis import Basis
from perseo_cv.design.contrasts import Hypothesis
from perseo_cv.fitting.candidate import Candidate
from perseo_cv.fitting.observations import Observations
from perseo_cv.fitting.priors import LearnedPriors
from perseo_cv.fitting.training import TrainingSet
from perseo_cv.inference.cluster_score_test import run_cluster_score_test
from perseo_cv.inference.effects import EffectMap
from perseo_cv.inference.nested import WEAK_PRECISION, NestedFits, estimate_scale_precisions, isolate_tested_columns
from perseo_cv.numerics.arrays import Bools, Floats, Ints
from perseo_cv.numerics.cholesky import invert_with_min_pivot
from perseo_cv.status import Status, select_first_status

STATISTIC_COLUMNS = {
    "effect": "the estimate, on the effect scale",
    "standard_error": "the Wald standard error of the effect",
    "sign": "the sign of the effect, defined even where its magnitude is not",
    "tested": "the fitted parameter at the tested row of the contrast, on the original scale",
    "reference": "the fitted parameter at the reference row of the contrast, on the original scale",
    "f": "the F statistic, or t squared",
    "rank": "the numerator degrees of freedom of F",
    "df": "the denominator degrees of freedom of F",
    "min_pvalue": "the smallest p-value attainable with the feature's total count",
}
# Flag separation if the unpenalised variance exceeds this multiple of the penalised variance.
_SEPARATION_VARIANCE_RATIO = 200.0
# With this multiple of the Firth penalty, small Poisson counts get the mid-p of the exact binomial test: 0.06 for four
# reads against none, and 0.03 for five.
_FIRTH_MULTIPLIER_FOR_COUNTS = 1.5


@dataclass(frozen=True, eq=False)
class Comparison:
    """The inputs of a test that all chunks share. A worker also needs a candidate and a chunk of values."""

    hypothesis: Hypothesis
    parameter: str
    design_name: str
    """The name of the design that `hypothesis` refers to."""
    kind: Kind
    sample_indices: Ints
    """All samples, sorted by id."""
    clusters: Ints | None
    """None if all samples are independent."""
    log_size_factors: Floats
    """Each sample's offset, averaged over the features."""
    priors: dict[str, LearnedPriors] | None
    """By candidate name. None if there are too few features to learn priors from."""
    strata: Ints | None = None
    """Each sample's stratum, if the data can be compressed."""
    is_depth_confounded: bool = False
    """Whether the hurdle test needs the log size factors as a covariate."""

    def to_compressed(self, sample_indices: Ints) -> Self:
        """Return this comparison for compressed data, given a representative sample for each compressed row."""
        full_design, null_design = (
            design.select_samples(sample_indices)
            for design in (self.hypothesis.full_design, self.hypothesis.null_design)
        )
        return replace(
            self,
            hypothesis=replace(self.hypothesis, full_design=full_design, null_design=null_design),
            sample_indices=np.arange(len(sample_indices)),
            clusters=None if self.clusters is None else self.clusters[sample_indices],
        )


@dataclass(frozen=True, eq=False)
class RegressionTest:
    """The test of a hypothesis about one parameter of one candidate, for a chunk of features. Fits are made lazily."""

    data: Observations
    candidate: Candidate
    comparison: Comparison
    parameter_name: str
    is_tested_column: Bools  # (n_patterns, n_columns), in the basis of this parameter.
    fits: NestedFits
    base_effect_map: EffectMap
    """The effect map before `substitute_unit_mean`, which needs the fit."""

    @classmethod
    def from_data(cls, data: Observations, candidate: Candidate, comparison: Comparison, parameter_name: str) -> Self:
        """Set up the test of the parameter `parameter_name` of `candidate`."""
        hidden_factors = data.designs[parameter_name].hidden_factors
        null_design = replace(comparison.hypothesis.null_design, hidden_factors=hidden_factors)
        training = TrainingSet(replace(data, designs={**data.designs, "null": null_design}), comparison.sample_indices)
        regression = training.build_regression(candidate.family, candidate.transform)
        basis, is_tested = isolate_tested_columns(regression.bases[parameter_name], training.get_basis("null"))
        scale_bases = {
            name: training.get_basis(name, by_term=True) for name in candidate.family.get_parameter_names("scale")
        }
        bases = regression.bases | scale_bases | {parameter_name: basis}
        regression = replace(regression, bases=bases, uses_reml=True)
        effect_map = EffectMap.from_candidate(candidate, comparison.kind, regression.response, parameter_name)
        learned = None if comparison.priors is None else comparison.priors.get(candidate.name, {})
        mean_abundance = training.get_mean_abundance(candidate.transform.data_support)
        scale_precisions = {}
        if any(regression.bases[name].term_slices for name in scale_bases):
            regression_by_term = training.build_regression(candidate.family, candidate.transform, by_term=True)
            scale_precisions = estimate_scale_precisions(regression_by_term, learned or {}, mean_abundance)
        fits = NestedFits.from_regression(
            regression,
            parameter_name,
            is_tested,
            effect_map.predictor_origin,
            learned,
            mean_abundance,
            scale_precisions,
        )
        return cls(data, candidate, comparison, parameter_name, is_tested, fits, effect_map)

    def build_table(self, is_binary: bool = False) -> pd.DataFrame:
        """Return `STATISTIC_COLUMNS`, `status`, `is_tested` and `scale`, with one row per feature.

        `is_binary` denotes a presence response, which has no dispersion to estimate.
        """
        columns = dict.fromkeys(STATISTIC_COLUMNS, np.full(len(self._rank), np.nan)) | self._estimate_effect()
        columns |= {"rank": self._rank, "min_pvalue": self._compute_min_pvalue()}
        if self.comparison.clusters is not None:
            columns["f"], columns["df"] = self._compute_cluster_robust_f()
            # With this standard error, the sandwich and the model differ only in the variance of the estimate.
            implied_se = np.abs(columns["effect"]) / np.sqrt(columns["f"])
            columns["standard_error"] = np.where(columns["f"] > 1e-8, implied_se, columns["standard_error"])
        else:
            dispersion, columns["df"] = self._estimate_dispersion(is_binary)
            columns["standard_error"] = columns["standard_error"] * np.sqrt(dispersion)
            columns["f"] = self._compute_moderated_f(dispersion, columns["df"], is_binary)
        status, is_tested = self._classify_outcomes(columns)
        return pd.DataFrame(columns).assign(status=status, is_tested=is_tested, scale=self._effect_map.scale.name)

    def find_dominant_samples(self) -> tuple[Ints, Floats]:
        """Return each feature's sample with the largest squared score under the null, and its fraction of their sum."""
        squares = np.square(self._null_derivatives[0]) * (self._residual_df >= 4)[:, None]
        fractions = squares.max(axis=1) / self._sum_over_samples(squares)
        return self.comparison.sample_indices[squares.argmax(axis=1)], fractions

    def compute_excess_zero_posterior(self) -> Floats:
        """Return each value's posterior probability of being an excess zero, in the fit that the test of mu uses."""
        family, sample_indices = self.candidate.family, self.comparison.sample_indices
        theta = (self.fits.full_mode if self.comparison.clusters is None else self.fits.null_mode).solution.theta
        inflation = family.get_parameter(family.get_parameter_names("inflation")[0])
        prior = inflation.link.inverse(self.fits.regression.compute_predictors(theta)[inflation.name])
        # The score with respect to the inflation probability is (posterior - prior) / (prior (1 - prior)).
        scores = self.fits.compute_derivatives(theta, inflation.name)[0] * np.exp(inflation.link.log_slope(prior))
        posterior = np.zeros_like(self.data.y)
        posterior[:, sample_indices] = np.clip(prior + scores * prior * (1 - prior), 0.0, 1.0)[:, : len(sample_indices)]
        return np.where(self.data.y == 0, posterior, 0.0 * self.data.y)

    @property
    def _basis(self) -> Basis:
        return self.fits.regression.bases[self.parameter_name]

    @cached_property
    def _rank(self) -> Ints:
        """The number of tested directions, by feature."""
        return self.is_tested_column.sum(axis=1)[self._basis.pattern_indices]

    @cached_property
    def _n_observed(self) -> Floats:
        return self.data.count_samples(self.data.observed_or_censored).astype(float)

    @cached_property
    def _residual_df(self) -> Floats:
        df = self._n_observed - self.fits.regression.bases["mu"].rank
        return df if self.parameter_name == "mu" else df - (self._basis.rank - 1)

    @property
    def _has_free_scale(self) -> bool:
        """Whether the model has a parameter for the variance of the tested predictor's scores."""
        return self.parameter_name == "mu" and bool(self.fits.regression.variance_components)

    @cached_property
    def _null_derivatives(self) -> tuple[Floats, Floats]:
        return self.fits.compute_derivatives(self.fits.null_mode.solution.theta, self.parameter_name)

    @cached_property
    def _effect_map(self) -> EffectMap:
        mean_predictors = self.fits.regression.compute_predictor_means(self.fits.full_mode.solution.theta)
        if self.parameter_name != "mu":
            return self.base_effect_map
        return self.base_effect_map.substitute_unit_mean(self.candidate.family, mean_predictors)

    def _sum_over_samples(self, values: Floats) -> Floats:
        """Return each feature's sum of `values`, with the sample weights of the fit."""
        return np.einsum("fs,fs->f", values, self.fits.regression.response.weight)

    def _classify_outcomes(self, columns: dict[str, Floats]) -> tuple[Ints, Bools]:
        """Return each feature's status code, and whether it was tested, given its statistics in `columns`."""
        is_moderated = self.comparison.priors is not None and self._has_free_scale
        failures = {
            Status.NOT_ESTIMABLE: self._rank < 1,
            Status.NO_RESIDUAL_DF: self._residual_df < (0 if is_moderated else 1),
            Status.TEST_FAILED: ~self.fits.converged,
            Status.TOO_FEW_CLUSTERS: np.isnan(columns["df"]) & (self.comparison.clusters is not None),
        }
        caveats = {
            Status.UNDEFINED_EFFECT: ~np.isfinite(columns["effect"]) & (not self.comparison.hypothesis.is_joint),
            Status.SEPARATION: self._is_separated,
        }
        has_statistic = ~np.isnan(columns["f"])
        status = select_first_status(failures | caveats, np.where(has_statistic, Status.OK, Status.TEST_FAILED))
        has_failure, has_caveat = np.any(list(failures.values()), axis=0), np.any(list(caveats.values()), axis=0)
        return status, ~has_failure & (has_statistic | has_caveat)

    def _compute_moderated_f(self, dispersion: Floats, df: Floats, is_binary: bool) -> Floats:
        """Convert the likelihood ratio R, divided by `dispersion`, to an F statistic on q and `df` degrees of freedom.

        With a free scale this is the moderated F, (df / q) (exp(R / df) - 1). Otherwise it is R / q.
        """
        firth_multiplier = _FIRTH_MULTIPLIER_FOR_COUNTS if self.comparison.kind.discrete else 0.0
        ratio = self.fits.compute_likelihood_ratio(1.0 if is_binary else firth_multiplier) / dispersion
        return (df * np.expm1(np.minimum(ratio / df, 600)) if self._has_free_scale else ratio) / self._rank

    def _estimate_dispersion(self, is_binary: bool) -> tuple[Floats, Floats]:
        """Return the divisor of the likelihood ratio, and the denominator degrees of freedom of F."""
        if is_binary and not self._has_free_scale:
            # The correction of the Mantel-Haenszel test. Without it, a parameter per pair would double the ratio.
            return self._n_observed / (self._residual_df + self._rank), np.full(len(self._n_observed), 1e6)
        theta = self.fits.full_mode.solution.theta
        scores, information = self.fits.compute_derivatives(theta, self.parameter_name)
        if self._has_free_scale:
            return np.fmax(self._compute_information_ratio(theta, information), 1.0), self.fits.compute_moderated_df()
        mean_square = self._sum_over_samples(np.square(scores)) / self._sum_over_samples(information)
        pearson_dispersion = mean_square * self._n_observed / self._residual_df
        return np.fmax(pearson_dispersion, 1.0), self._residual_df

    def _compute_information_ratio(self, theta: Floats, information: Floats) -> Floats:
        """Return the fitted `information` about mu, divided by the maximum under Poisson or binomial sampling."""
        if self.parameter_name != "mu" or not self.comparison.kind.discrete:
            return np.zeros(len(theta))
        y, trials, effect_map = self.data.y, self.data.trials, self._effect_map
        total = np.nansum(self.data.apply_weights(y), axis=1)
        max_information = (
            total
            if trials is None
            else total * (1 - total / self.data.apply_weights(trials * ~np.isnan(y)).sum(axis=1))
        )
        weights = np.maximum(information, 0.0)
        eta = self._basis.compute_predictor(theta[:, self.fits.regression.blocks["mu"]])
        mean_eta = self._sum_over_samples(eta * weights) / self._sum_over_samples(weights)
        slope = effect_map.compute_derivative(mean_eta[:, None])
        fitted_information = self._sum_over_samples(information) / np.square(slope[:, 0] * effect_map.scale.unit)
        return np.nan_to_num(fitted_information / max_information)

    def _compute_cluster_robust_f(self) -> tuple[Floats, Floats]:
        """Return F and df of the score test: under the null, each cluster's expected tested score is zero."""
        assert self.comparison.clusters is not None
        basis, clusters = self._basis, self.comparison.clusters[self.comparison.sample_indices]
        (scores, information), n_samples = self._null_derivatives, len(clusters)
        # A compressed row has the mean score of its samples, and is weighted by the square root of their number.
        padding = (0, 0), (0, scores.shape[1] - n_samples)
        scores = np.pad(self.data.weight_for_projection(scores[:, :n_samples]), padding)
        root_frequencies = np.sqrt(self.data.compressed.frequency) if self.data.compressed else 1.0
        design = (basis.build_full_columns() * np.sqrt(basis.sample_weights)[:, None])[..., :n_samples]
        is_tested = np.pad(self.is_tested_column, ((0, 0), (design.shape[1] - basis.n_columns, 0)))
        f, df = run_cluster_score_test(
            scores[:, :n_samples] * root_frequencies, design, is_tested, basis.pattern_indices, clusters
        )
        # Cap F at its value under Poisson or binomial sampling. One read in each of a few clusters and none in the
        # others has a tiny sandwich variance, but is weak evidence.
        information_ratio = self._compute_information_ratio(self.fits.null_mode.solution.theta, information)
        tested_scores = basis.project_predictor(scores) * self.is_tested_column[basis.pattern_indices]
        squared_score = np.square(tested_scores).sum(axis=1)
        sampling_variance = np.abs(information_ratio * self._sum_over_samples(information) * self._rank)
        return np.fmin(f, squared_score * np.square(self._n_observed) / sampling_variance), df

    def _compute_min_pvalue(self) -> Floats:
        """Return the Poisson p-value if all reads were in the samples at the maximum or minimum of a tested column."""
        data, basis, sample_indices = self.data, self._basis, self.comparison.sample_indices
        if self.parameter_name != "mu" or not self.comparison.kind.discrete or data.trials is not None:
            return np.zeros(len(data.y))
        size_factors = np.where(np.isnan(data.y), np.nan, 1.0 if data.offset is None else np.exp(data.offset))
        size_factors = size_factors[:, sample_indices]
        column = basis.columns[basis.pattern_indices, -1, : len(sample_indices)] + 0 * size_factors
        extreme_masks = (
            np.abs(column - reduce(column, axis=1, keepdims=True)) < 1e-6 for reduce in (np.fmin.reduce, np.fmax.reduce)
        )
        min_group_exposure = np.minimum(
            *(np.nansum(data.apply_weights(size_factors * is_extreme), axis=1) for is_extreme in extreme_masks)
        )
        min_size_factor = (
            np.exp(self.comparison.log_size_factors.min()) if data.compressed else np.fmin.reduce(size_factors, axis=1)
        )
        min_exposure = np.where(self._rank == 1, min_group_exposure, min_size_factor)
        fraction = min_exposure / np.nansum(data.apply_weights(size_factors), axis=1)
        return special.chdtrc(self._rank, -2 * np.nansum(data.apply_weights(data.y), axis=1) * np.log(fraction))

    @cached_property
    def _estimates(self) -> list[tuple[Floats, Floats]]:
        """The predictor's (coefficients, covariance) under the weak ridge, and then unpenalised.

        They differ only for the mu of discrete or left-censored data.
        """
        fits, block = self.fits, self.fits.regression.blocks[self.parameter_name]
        penalised = fits.full_mode.solution.theta[:, block], fits.covariance[:, block, block]
        if self.parameter_name != "mu" or not (self.comparison.kind.discrete or self.data.undetected):
            return [penalised, penalised]
        solution = fits.unpenalised_solution
        theta = solution.theta[:, block]
        variance = invert_with_min_pivot(solution.information[:, block, block], np.full(theta.shape, WEAK_PRECISION))[0]
        return [penalised, (theta, variance)]

    @cached_property
    def _is_separated(self) -> Bools:
        """Whether the unpenalised effect is infinite, because a group is entirely at a limit such as zero."""
        penalised_variance, unpenalised_variance = (variance[:, -1, -1] for _, variance in self._estimates)
        is_separated = unpenalised_variance > _SEPARATION_VARIANCE_RATIO * penalised_variance
        # With undetected values the ridge is so wide that little information exceeds it, so compare with it directly.
        if self.data.undetected and self.parameter_name == "mu":
            ridge = self.fits.priors.normal_penalty.precision[:, self.fits.regression.blocks["mu"]][:, -1]
            is_separated |= unpenalised_variance * ridge > 4
        return is_separated & (not self.comparison.hypothesis.is_joint)

    def _estimate_effect(self) -> dict[str, Floats]:
        """Return the columns that describe the effect, with a delta-method standard error. A joint test has none."""
        effect_map, basis, contrast_rows = self._effect_map, self._basis, self.comparison.hypothesis.contrast_rows
        if contrast_rows is None:
            return {}
        (penalised, penalised_covariance), (unpenalised, unpenalised_covariance) = self._estimates
        origin = effect_map.predictor_origin
        theta = np.where(self._is_separated[:, None], penalised, unpenalised) - basis.project_predictor(origin)
        basis_rows = (basis.to_design[:, :, : contrast_rows.shape[1]] @ contrast_rows.T)[basis.pattern_indices]
        eta = np.einsum("fc,fce->fe", theta, basis_rows) + origin
        gradient = np.einsum("fce,fe->fc", basis_rows, effect_map.compute_derivative(eta) * [1, -1])
        variances = (
            np.einsum("fi,fij,fj->f", gradient, matrix, gradient)
            for matrix in (penalised_covariance, unpenalised_covariance)
        )
        tested, reference = effect_map.to_original_scale(eta).T
        return {
            "effect": effect_map.to_effect_scale(eta) @ [1, -1],
            "standard_error": np.sqrt(np.where(self._is_separated, *variances)),
            "sign": np.copysign(1.0, eta @ [1, -1]),
            "tested": tested,
            "reference": reference,
        }
