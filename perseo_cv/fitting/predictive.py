"""The posterior predictive distribution of a fit, with the uncertainty of mu and of the scale integrated out."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import special

from perseo_cv.distributions.distribution import Distribution
from perseo_cv.distributions.mixture import Mixture
from perseo_cv.distributions.parametric import Parametric
from perseo_cv.distributions.point_masses import PointMassMixture
from perseo_cv.distributions.transformed import Rounded, Transformed
from perseo_cv.fitting.censoring.nondetection import NondetectionModel
from perseo_cv.fitting.detection import DetectionCurve
from perseo_cv.fitting.fit import Fit
from perseo_cv.fitting.observations import Observations
from perseo_cv.fitting.posterior_quadrature import (
    ShiftedKernel,
    build_mu_nodes,
    compute_gauss_hermite,
    find_likelihood_mode,
    integrate_over_mu,
)
from perseo_cv.fitting.uncertainty import PredictorUncertainty
from perseo_cv.numerics.arrays import Bools, Floats
from perseo_cv.numerics.reductions import compute_weighted_logsumexp

PredictorsByName = dict[str, Floats]


@dataclass(frozen=True, eq=False)
class Predictive:
    """The posterior predictive distribution of each feature in each sample of `data`, on the original scale.

    `PredictorUncertainty` defines the quadrature variables a and b.
    """

    fit: Fit
    data: Observations
    uncertainty: PredictorUncertainty | None = None
    """None for a point estimate."""

    def compute_log_probability(self) -> Floats:
        """Return `build_distribution().logpdf(data.y)`, computed directly from the kernels, which is much faster.

        An undetected entry gets the log probability of non-detection. A detected value's probability of detection is
        the same for all candidates, and is omitted.
        """
        data, candidate = self.data, self.fit.candidate
        family, transform = candidate.family, candidate.transform
        scaling = data.build_scaling(transform, self.fit.origin, self.fit.unit)
        z, trials_or_width, in_support = data.to_kernel_input(transform, scaling)
        etas, kernel = self.fit.compute_predictors(data), family.get_kernel(transform.rounded)
        nodes, has_wide_mu = self._build_nodes(etas, None), self._has_wide_mu
        log_terms = [
            kernel(z, trials_or_width, [node_etas[parameter.name] for parameter in family.parameters])[0]
            for _, node_etas in nodes
        ]
        with np.errstate(all="ignore"):
            weights = [weight for weight, _ in nodes]
            result = log_terms[0] if len(nodes) == 1 else compute_weighted_logsumexp(log_terms, weights)
            if has_wide_mu is not None and (mask := has_wide_mu & in_support).any():
                result[mask] = self._integrate_adaptively(etas, z, trials_or_width, mask)
            if family.constant and not transform.rounded:
                result += family.constant(z, trials_or_width)[0]
            if not transform.data_support.discrete:
                result += scaling.compute_log_jacobian(data.y)
        result[~in_support] = -np.inf
        if candidate.mass_likelihood:
            category = data.encode_point_masses(candidate.mass_points)
            result[category > 0] = 0.0
            mass_etas = [etas[name] for name in candidate.mass_design_names]
            result += candidate.mass_likelihood.kernel(category, 0.0, mass_etas)[0]
        result[np.isnan(data.y)] = np.nan
        if data.undetected is not None and data.undetected.mask.any():
            result[data.undetected.mask] = self._score_undetected(etas)
        return result

    def compute_randomised_tails(self, uniform: Floats) -> tuple[Floats, Floats]:
        """Return the lower and upper tail probabilities of each value, for randomised quantile residuals.

        For an undetected entry, `uniform` draws the quantile from its distribution conditional on non-detection.
        """
        distribution, undetected = self.build_distribution(), self.data.undetected
        lower, upper = distribution.compute_randomised_tails(self.data.y, uniform)
        if undetected is not None and (mask := undetected.mask).any():
            if isinstance(undetected.mechanism, DetectionCurve):
                with np.errstate(all="ignore"):
                    model = self._build_nondetection_model(self.fit.compute_predictors(self.data), 0.0)
                    lower_tail = special.ndtr(model.draw_normal_scores(uniform[mask]))
            else:
                lower_tail = (uniform * distribution.cdf(np.where(mask, undetected.mechanism, np.nan)))[mask]
            lower[mask], upper[mask] = lower_tail, 1 - lower_tail
        return lower, upper

    def build_distribution(self) -> Distribution:
        """Return the mixture of the family over the quadrature nodes."""
        etas = self.fit.compute_predictors(self.data)
        weights, etas_by_node = zip(*self._build_nodes(etas, self._has_wide_mu), strict=True)
        components = tuple(map(self._build_component, etas_by_node))
        return self._add_point_masses(Mixture(components, weights) if len(components) > 1 else components[0], etas)

    def build_moment_matched_distribution(self) -> Distribution:
        """Return the single member of the family with about the location and variance of `build_distribution()`.

        It is used for the CRPS and the mean, which the mixture's tail nodes would make infinite after a log transform.

        Mu is averaged over its posterior. On mu's link scale, the scale parameter accounts for a variance of
        log_se_slope / (widening mu_information), and it is increased until that includes mu's posterior variance. A
        family without a scale has no member as wide as a new group needs, so the mixture itself is returned there.
        """
        etas, family = self.fit.compute_predictors(self.data), self.fit.candidate.family
        if self._has_wide_mu is not None and self._has_wide_mu.any() and not family.scale:
            return self.build_distribution()
        if uncertainty := self.uncertainty:
            mu, (points, weights) = family.get_parameter("mu"), compute_gauss_hermite(3)
            with np.errstate(all="ignore"):
                mu_values = mu.link.inverse(etas["mu"] + points[:, None, None] * uncertainty.mu_sd)
                etas["mu"] = np.clip(mu.link.forward((weights[:, None, None] * mu_values).sum(axis=0)), *mu.bounds)
                if (scale := family.scale) and scale.widening:
                    variance_fraction = np.maximum(uncertainty.log_se_slope / scale.widening, 1e-3)
                    log_ratio = np.log1p(np.square(uncertainty.mu_sd) * uncertainty.mu_information / variance_fraction)
                    etas[scale.name] = np.clip(etas[scale.name] + log_ratio / (2 * scale.widening), *scale.bounds)
        return self._add_point_masses(self._build_component(etas), etas)

    @property
    def _has_wide_mu(self) -> Bools | None:
        return self.uncertainty.has_wide_mu if self.uncertainty else None

    def _condition_on_scale(self, etas: PredictorsByName, a: Floats | float) -> tuple[PredictorsByName, Floats]:
        """Return the predictors at the point `a`, and the conditional standard deviation of mu's predictor there."""
        uncertainty, scale = self.uncertainty, self.fit.candidate.family.scale
        assert uncertainty is not None
        conditional_etas = etas | {"mu": etas["mu"] + a * uncertainty.mu_slope}
        if scale:
            conditional_etas[scale.name] = np.clip(etas[scale.name] + a * uncertainty.scale_sd, *scale.bounds)
        return conditional_etas, uncertainty.mu_sd * np.exp(a * uncertainty.log_mu_sd_slope)

    @np.errstate(all="ignore")
    def _build_nodes(self, etas: PredictorsByName, has_wide_mu: Bools | None) -> list[tuple[Floats, PredictorsByName]]:
        """Return the weight and the predictors of each quadrature node in (a, b)."""
        if (uncertainty := self.uncertainty) is None:
            return [(np.ones(1), etas)]
        bounds, nodes = self.fit.candidate.family.get_parameter("mu").bounds, []
        for scale_node in uncertainty.scale_nodes:
            conditional_etas, sd = self._condition_on_scale(etas, scale_node.point)
            for b, weight in zip(*build_mu_nodes(scale_node, len(uncertainty.scale_nodes), has_wide_mu), strict=True):
                node_etas = conditional_etas | {"mu": np.clip(conditional_etas["mu"] + b * sd, *bounds)}
                nodes.append((scale_node.weight * weight, node_etas))
        return nodes

    @np.errstate(all="ignore")
    def _score_undetected(self, etas: PredictorsByName) -> Floats:
        """Return the log probability of non-detection for each undetected entry."""
        data, candidate, undetected = self.data, self.fit.candidate, self.data.undetected
        assert undetected is not None
        mask = undetected.mask
        if isinstance(undetected.mechanism, DetectionCurve):
            # The curve's width makes the probability so insensitive to the scale that the mean of a is sufficient.
            a = sum(node.point * node.weight for node in self.uncertainty.scale_nodes) if self.uncertainty else 0.0
            return self._build_nondetection_model(etas, a).compute_log_probability()
        limit = data.build_scaling(candidate.transform, self.fit.origin, self.fit.unit).to_z(undetected.mechanism)
        weights, etas_by_node = zip(*self._build_nodes(etas, self._has_wide_mu), strict=True)
        kernel, names = candidate.family.get_kernel(True), [parameter.name for parameter in candidate.family.parameters]
        log_terms = [
            kernel(_select_entries(limit, mask), np.inf, [_select_entries(node_etas[name], mask) for name in names])[0]
            for node_etas in etas_by_node
        ]
        return compute_weighted_logsumexp(log_terms, [_select_entries(weight, mask) for weight in weights])

    def _build_nondetection_model(self, etas: PredictorsByName, a: Floats | float) -> NondetectionModel:
        """Return the model of the undetected entries at the point `a`."""
        candidate, undetected = self.fit.candidate, self.data.undetected
        assert undetected is not None and isinstance(undetected.mechanism, DetectionCurve)
        etas, sd = self._condition_on_scale(etas, a) if self.uncertainty else (etas, np.zeros(1))
        select = partial(_select_entries, mask=undetected.mask)
        scaling = self.data.build_scaling(candidate.transform, self.fit.origin, self.fit.unit)
        scaling = replace(scaling, origin=select(scaling.origin), unit=select(scaling.unit))
        selected_etas = {name: select(eta) for name, eta in etas.items()}
        return NondetectionModel(candidate, undetected.mechanism, scaling, selected_etas, select(sd))

    def _integrate_adaptively(self, etas: PredictorsByName, z: Floats, trials_or_width: Floats, mask: Bools) -> Floats:
        """Return the kernel's log probability of the entries in `mask`, with nodes in b that adapt to each value."""
        uncertainty = self.uncertainty
        assert uncertainty is not None
        family, transform = self.fit.candidate.family, self.fit.candidate.transform
        kernel, bounds = family.get_kernel(transform.rounded), family.get_parameter("mu").bounds
        select = partial(_select_entries, mask=mask)
        selected_z, selected_trials_or_width = select(z), select(trials_or_width)

        def bind_kernel(predictors: PredictorsByName) -> ShiftedKernel:
            mu, *other_etas = (select(predictors[parameter.name]) for parameter in family.parameters)
            return lambda shift, n_outputs: kernel(
                selected_z, selected_trials_or_width, [np.clip(mu + shift, *bounds), *other_etas], n_outputs
            )

        hessian_row = 1 + len(family.parameters)
        mode, information = find_likelihood_mode(bind_kernel(etas), select(uncertainty.mu_sd), hessian_row)
        log_terms = []
        for scale_node in uncertainty.scale_nodes:
            conditional_etas, sd = self._condition_on_scale(etas, scale_node.point)
            information_ratio = np.exp(-2 * scale_node.point * select(uncertainty.log_se_slope * uncertainty.scale_sd))
            node_mode = mode - select(conditional_etas["mu"] - etas["mu"])
            log_terms.append(
                integrate_over_mu(bind_kernel(conditional_etas), select(sd), node_mode, information * information_ratio)
            )
        weights = [select(scale_node.weight) for scale_node in uncertainty.scale_nodes]
        return compute_weighted_logsumexp(log_terms, weights)

    @np.errstate(over="ignore")
    def _build_component(self, etas: PredictorsByName) -> Distribution:
        """Return the family at the predictors `etas`, on the original scale and without point masses."""
        family, transform, trials = self.fit.candidate.family, self.fit.candidate.transform, self.data.trials
        parameters = [parameter.link.inverse(etas[parameter.name]) for parameter in family.parameters]
        if family.support == "binomial" and trials is not None:
            parameters.append(trials)
        base = Parametric(family, tuple(parameters))
        if base.discrete:
            return base
        scaling = self.data.build_scaling(transform, self.fit.origin, self.fit.unit)
        continuous = Transformed(base, scaling.link, np.asarray(scaling.origin), np.asarray(scaling.unit))
        return Rounded(continuous) if transform.rounded else continuous

    def _add_point_masses(self, base: Distribution, etas: PredictorsByName) -> Distribution:
        candidate = self.fit.candidate
        log_odds = [etas[name] for name in candidate.mass_design_names]
        return PointMassMixture.from_log_odds(base, candidate.mass_points, log_odds) if log_odds else base


def _select_entries(values: Floats | float, mask: Bools) -> Floats:
    """Broadcast `values` to the shape of `mask`, and return the entries where it is true."""
    return np.broadcast_to(values, mask.shape)[mask]
