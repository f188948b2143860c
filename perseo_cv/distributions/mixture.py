"""A finite mixture of distributions, whose mixture weights may differ between entries."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from perseo_cv.distributions.count_terms import CountTerm
from perseo_cv.distributions.distribution import ArrayMap, Distribution, Tails, refine_quantile, search_quantile
from perseo_cv.numerics.arrays import Bools, Floats, Ints

EntryIndices = Ints | slice
ComponentFunction = Callable[[Distribution, EntryIndices], Floats]

# Relative to min(p, 1 - p). A tolerance relative to y would exceed the whole range of values that lie far from zero.
_QUANTILE_TOLERANCE = 1e-10


@dataclass(frozen=True, eq=False)
class Mixture(Distribution):
    """The cdf is the weighted sum of the components' cdfs. A component may be NaN where its weight is zero."""

    components: tuple[Distribution, ...]
    weights: tuple[Floats, ...]

    def map_parameters(self, function: ArrayMap) -> Self:
        components = tuple(component.map_parameters(function) for component in self.components)
        return replace(self, components=components, weights=tuple(map(function, self.weights)))

    def is_defined(self) -> Bools:
        pairs = zip(self.components, self.weights, strict=True)
        masks = ((weight == 0) | (component.is_defined() & (weight > 0)) for component, weight in pairs)
        return np.all(np.broadcast_arrays(*masks), axis=0)

    @property
    def discrete(self) -> bool:
        return all(component.discrete for component in self.components)

    @property
    def support_bounds(self) -> tuple[Floats, Floats]:
        return (
            self._compute_range(lambda component, _: component.support_bounds[0])[0],
            self._compute_range(lambda component, _: component.support_bounds[1])[1],
        )

    @property
    def tail_index(self) -> Floats:
        return self._compute_range(lambda component, _: component.tail_index)[0]

    def compute_log_density(self, y: Floats) -> Floats:
        total = np.full(y.shape, -np.inf)
        for component, indices, weight in self._iter_active_components():
            log_term = np.log(weight) + component.compute_log_density(y[..., indices])
            total[..., indices] = np.logaddexp(total[..., indices], log_term)
        return total

    def compute_tails(self, y: Floats) -> Tails:
        cdf, sf = self._compute_weighted_mean(
            lambda component, indices: np.array(component.compute_tails(y[..., indices])), (2, *y.shape)
        )
        return cdf, sf

    def compute_left_limit_tails(self, y: Floats) -> Tails:
        lower_tail, upper_tail = self._compute_weighted_mean(
            lambda component, indices: np.array(component.compute_left_limit_tails(y[..., indices])), (2, *y.shape)
        )
        return lower_tail, upper_tail

    def find_quantile(self, p: Floats, tolerance: float = 0.0) -> Floats:
        """Run Newton's method from the weighted mean of the components' quantiles, with a bracketed fallback."""
        if self.discrete:
            return super().find_quantile(p, tolerance)
        quantiles = refine_quantile(self, p, self.approximate_quantile(p))
        if len(indices := np.flatnonzero(np.isnan(quantiles))):
            quantiles[indices] = self.select_entries(indices)._search_bracketed_quantile(p[indices], tolerance)
        return quantiles

    def approximate_quantile(self, p: Floats) -> Floats:
        return self._compute_weighted_mean(
            lambda component, indices: component.approximate_quantile(p[indices]), p.shape
        )

    def _search_bracketed_quantile(self, p: Floats, tolerance: float) -> Floats:
        """Search between the smallest and the largest of the components' quantiles."""
        low, high = self._compute_range(lambda component, indices: component.find_quantile(p[indices], tolerance))
        high = np.where(self.compute_tails(low)[0] >= p, low, high)
        return search_quantile(self, p, low, high, max(tolerance, _QUANTILE_TOLERANCE))

    def build_count_terms(self) -> list[CountTerm]:
        pairs = [
            (component.build_count_terms(), weight)
            for component, weight in zip(self.components, self.weights, strict=True)
            if weight.any()
        ]
        if not all(terms for terms, _ in pairs):
            return []
        return [
            term._replace(weight=np.where(weight > 0, weight * term.weight, 0.0))
            for terms, weight in pairs
            for term in terms
        ]

    def compute_mean(self) -> Floats:
        """Return the mean. It is infinite or NaN if that of any component is, however small its positive weight."""
        return self._compute_weighted_mean(lambda component, _: component.compute_mean(), self.weights[0].shape)

    def _iter_active_components(self) -> Iterator[tuple[Distribution, EntryIndices, Floats]]:
        """Yield each component restricted to the entries where its weight is nonzero, their indices and weights."""
        for component, weight in zip(self.components, self.weights, strict=True):
            if weight.all():
                yield component, slice(None), weight
            elif len(indices := np.flatnonzero(weight)):
                yield component.select_entries(indices), indices, weight[indices]

    def _compute_weighted_mean(self, function: ComponentFunction, shape: tuple[int, ...]) -> Floats:
        total = np.zeros(shape)
        for component, indices, weight in self._iter_active_components():
            total[..., indices] += weight * function(component, indices)
        return total

    def _compute_range(self, function: ComponentFunction) -> tuple[Floats, Floats]:
        """Return the minimum and the maximum of `function` over the components with nonzero weight."""
        low, high = np.full(self.weights[0].shape, np.inf), np.full(self.weights[0].shape, -np.inf)
        for component, indices, _ in self._iter_active_components():
            values = function(component, indices)
            low[indices], high[indices] = np.minimum(low[indices], values), np.maximum(high[indices], values)
        return low, high
