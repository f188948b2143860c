"""A continuous family back-transformed to the original scale of the data, and its discretisation to counts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from perseo_cv.distributions.count_sums import compute_count_mean
from perseo_cv.distributions.count_terms import CountTerm
from perseo_cv.distributions.crps.location_scale import compute_tabulated_crps
from perseo_cv.distributions.crps.tail_table import find_unique_rows, is_location_scale
from perseo_cv.distributions.distribution import ArrayMap, Distribution, Tails, has_no_nan
from perseo_cv.distributions.parametric import Parametric, evaluate_log_density
from perseo_cv.distributions.scaling import Scaling
from perseo_cv.families.links import IDENTITY, LOG, Link
from perseo_cv.numerics.arrays import Bools, Floats

# The quadrature rule for back-transformed means: the trapezoid rule in t, with x = 2 sinh t. Its range is wide enough
# for a t distribution with 2 degrees of freedom.
_STEP = 0.125
_T_GRID = _STEP * np.arange(-64, 65)
_NODES = 2 * np.sinh(_T_GRID)
_WEIGHTS = 2 * _STEP * np.cosh(_T_GRID)
# The rule's relative error is about the square of that of the rule on every second node, so they may differ this much.
_COARSE_RULE_TOLERANCE = 1e-4
# The largest fraction of the probability mass, or of the mean, that the rule may omit.
_TRUNCATION_TOLERANCE = 1e-7


@dataclass(frozen=True, eq=False)
class Transformed(Distribution):
    """The distribution of y, where link(y) = origin + unit z and z follows `base`."""

    base: Parametric
    link: Link
    origin: Floats
    unit: Floats

    @property
    def scaling(self) -> Scaling:
        return Scaling(self.link, self.origin, self.unit)

    def map_parameters(self, function: ArrayMap) -> Self:
        return replace(
            self, base=self.base.map_parameters(function), origin=function(self.origin), unit=function(self.unit)
        )

    def is_defined(self) -> Bools:
        return self.base.is_defined() & has_no_nan(self.origin, self.unit)

    @property
    def support_bounds(self) -> tuple[Floats, Floats]:
        lower, upper = self.base.support_bounds
        return self.scaling.to_y(lower), self.scaling.to_y(upper)

    @property
    def tail_index(self) -> Floats:
        if self.link == IDENTITY:
            return self.base.tail_index
        return self.base.exponential_rate / self.unit if self.link == LOG else np.full(self.unit.shape, np.inf)

    def to_z(self, y: Floats) -> Floats:
        """Return z, which is infinite for `y` outside the link's domain."""
        return self.scaling.to_z(np.clip(y, *self.link.domain))

    def compute_log_density(self, y: Floats) -> Floats:
        log_density = self.base.compute_log_density(self.to_z(y))
        return np.where(log_density == -np.inf, log_density, log_density + self.scaling.compute_log_jacobian(y))

    def compute_tails(self, y: Floats) -> Tails:
        return self.base.compute_tails(self.to_z(y))

    def find_quantile(self, p: Floats, tolerance: float = 0.0) -> Floats:
        return self.scaling.to_y(self.base.find_quantile(p, tolerance))

    def compute_mean(self) -> Floats:
        if self.link == IDENTITY:
            return self.scaling.to_y(self.base.compute_mean())
        if not is_location_scale(self.base.family):
            return super().compute_mean()
        return _compute_mean_with_fallback(
            self, lambda subset: _compute_back_transformed_mean(subset.base, subset.scaling)
        )

    def compute_fast_crps(self, y: Floats) -> Floats:
        if self.link == IDENTITY and self.base.family.crps is not None:
            return self.unit * self.base.compute_fast_crps(self.to_z(y))
        return compute_tabulated_crps(self.base, self.scaling, y, rounded=False)


@dataclass(frozen=True, eq=False)
class Rounded(Distribution):
    """`base` discretised to counts: k > 0 has the mass of (k - 1/2, k + 1/2], and 0 has all the mass up to 1/2."""

    base: Transformed

    @property
    def discrete(self) -> bool:
        return True

    def map_parameters(self, function: ArrayMap) -> Self:
        return replace(self, base=self.base.map_parameters(function))

    def is_defined(self) -> Bools:
        return self.base.is_defined()

    @property
    def support_bounds(self) -> tuple[Floats, Floats]:
        lower, upper = self.base.support_bounds
        return np.maximum(np.floor(lower + 0.5), 0.0), np.maximum(np.ceil(upper - 0.5), 0.0)

    @property
    def tail_index(self) -> Floats:
        return self.base.tail_index

    def compute_log_density(self, y: Floats) -> Floats:
        parametric = self.base.base
        lower, upper = parametric.support_bounds
        z_low, z_high = np.where(y > 0, self.base.to_z(y - 0.5), -np.inf), self.base.to_z(y + 0.5)
        in_support = (y >= 0) & (y == np.floor(y)) & (z_high > lower) & (z_low < upper)
        log_mass = np.full(y.shape, -np.inf)
        uses_kernel = in_support & (z_high < upper) & (parametric.family.interval is not None)
        if parametric.family.interval is not None:
            # z_high - z_low loses most of its digits to cancellation for a large count.
            width = (np.log1p(1 / (y - 0.5)) if self.base.link == LOG else 1.0) / self.base.unit
            width = np.where(z_low > lower, width, np.inf)
            predictors = parametric.select_entries(uses_kernel).predictors
            log_mass[uses_kernel] = parametric.family.interval(z_high[uses_kernel], width[uses_kernel], predictors)[0]
        uses_cdf = in_support & ~uses_kernel
        cdf, sf = parametric.select_entries(uses_cdf).compute_tails(np.stack([z_low[uses_cdf], z_high[uses_cdf]]))
        log_mass[uses_cdf] = np.log(np.where(cdf[0] < 0.5, cdf[1] - cdf[0], sf[0] - sf[1]))
        return log_mass

    def compute_tails(self, y: Floats) -> Tails:
        return self.base.compute_tails(np.where(y < 0, -np.inf, np.floor(y) + 0.5))

    def find_quantile(self, p: Floats, tolerance: float = 0.0) -> Floats:
        count = np.maximum(np.ceil(self.base.find_quantile(p, tolerance) - 0.5), 0.0)
        # Where p is exactly the cdf of a count, rounding error in the continuous quantile can give the next count.
        return count - (self.compute_tails(count - 1)[0] >= p)

    def build_count_terms(self) -> list[CountTerm]:
        transformed, parametric = self.base, self.base.base
        if parametric.family.support != "real" or parametric.family.interval is None:
            return []
        centre = transformed.scaling.to_y(parametric.parameters[0])
        rounding = (transformed.link == LOG, transformed.origin, transformed.unit)
        return [CountTerm(parametric.family.interval, parametric.predictors, centre, rounding=rounding)]

    def compute_mean(self) -> Floats:
        if not self.build_count_terms():
            return super().compute_mean()
        return _compute_mean_with_fallback(self, lambda subset: compute_count_mean(*subset.build_count_terms()))

    def compute_fast_crps(self, y: Floats) -> Floats:
        return compute_tabulated_crps(self.base.base, self.base.scaling, y, rounded=True)


def _compute_mean_with_fallback[D: Distribution](distribution: D, fast_method: Callable[[D], Floats]) -> Floats:
    """Return the means: by `fast_method` where they are finite, and by quadrature of the tails where that gives NaN."""
    mean = np.where(distribution.tail_index > 1, np.nan, np.inf)
    for method in (fast_method, Distribution.compute_mean):
        if len(indices := np.flatnonzero(np.isnan(mean))):
            mean[indices] = method(distribution.select_entries(indices))
    return mean


def _compute_back_transformed_mean(base: Parametric, scaling: Scaling) -> Floats:
    """Return the mean of `scaling.to_y(z)`, where z follows the flattened location-scale distribution `base`.

    All entries use the same fixed quadrature rule. The result is NaN where the rule fails its accuracy checks.
    """
    mu, sigma, *shapes = base.parameters
    unique_indices, inverse = find_unique_rows(shapes, len(mu))
    standard = Parametric(
        base.family,
        (np.zeros(len(unique_indices)), np.ones(len(unique_indices)), *(shape[unique_indices] for shape in shapes)),
    )
    predictors = [eta[:, None] for eta in standard.predictors]
    weights = _WEIGHTS * np.exp(evaluate_log_density(base.family, _NODES, 0.0, predictors))
    location, scale = scaling.origin + scaling.unit * mu, scaling.unit * sigma
    values = scaling.link.inverse(location[:, None] + scale[:, None] * _NODES)
    terms = np.where(weights[inverse] > 0, weights[inverse] * values, 0.0)
    mean, coarse_mean = terms.sum(axis=1), 2 * terms[:, ::2].sum(axis=1)
    is_normalised = (np.abs(weights.sum(axis=1) - 1) < _TRUNCATION_TOLERANCE)[inverse]
    # The term at the last node whose weight has not underflowed must be negligible.
    last_node = len(_NODES) - 1 - (weights[:, ::-1] > 0).argmax(axis=1)
    has_decayed = terms[np.arange(len(mu)), last_node[inverse]] < _TRUNCATION_TOLERANCE * _STEP * mean
    has_converged = np.abs(coarse_mean - mean) < _COARSE_RULE_TOLERANCE * mean
    return np.where(is_normalised & has_decayed & has_converged, mean, np.nan)
