"""A mixture of a continuous distribution and point masses."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from perseo_cv.distributions.distribution import ArrayMap, Distribution, Tails, has_no_nan
from perseo_cv.numerics.arrays import Bools, Floats


@dataclass(frozen=True, eq=False)
class PointMassMixture(Distribution):
    """A value equals each key of `masses` with the corresponding probability, and otherwise follows `base`."""

    base: Distribution
    masses: dict[float, Floats]
    base_weight: Floats
    """The mixture weight of `base`. It is stored because 1 - sum(masses) can lose all its digits to cancellation."""

    @classmethod
    def from_log_odds(cls, base: Distribution, points: Sequence[float], log_odds: Sequence[Floats]) -> Self:
        """Add a mass at each of `points`, from its `log_odds` against `base`."""
        base_weight, *masses = special.softmax(np.broadcast_arrays(0.0, *log_odds), axis=0)
        return cls(base, dict(zip(points, masses, strict=True)), base_weight)

    def map_parameters(self, function: ArrayMap) -> Self:
        masses = {point: function(mass) for point, mass in self.masses.items()}
        return replace(
            self, base=self.base.map_parameters(function), masses=masses, base_weight=function(self.base_weight)
        )

    def is_defined(self) -> Bools:
        return self.base.is_defined() & has_no_nan(self.base_weight, *self.masses.values())

    @property
    def support_bounds(self) -> tuple[Floats, Floats]:
        lower, upper = self.base.support_bounds
        return np.minimum(lower, min(self.masses)), np.maximum(upper, max(self.masses))

    @property
    def tail_index(self) -> Floats:
        return self.base.tail_index

    def compute_log_density(self, y: Floats) -> Floats:
        point_masks = [y == point for point in self.masses]
        continuous_log_density = np.log(self.base_weight) + self.base.compute_log_density(y)
        return np.select(point_masks, [np.log(mass) for mass in self.masses.values()], continuous_log_density)

    def compute_tails(self, y: Floats) -> Tails:
        return self._sum_tails(y, np.less_equal)

    def compute_left_limit_tails(self, y: Floats) -> Tails:
        return self._sum_tails(y, np.less)

    def _sum_tails(self, y: Floats, is_below: np.ufunc) -> Tails:
        """Return both tails, with a point mass in the lower tail where `is_below(point, y)` is true."""
        lower, upper = (self.base_weight * tail for tail in self.base.compute_tails(y))
        for point, mass in self.masses.items():
            lower, upper = lower + mass * is_below(point, y), upper + mass * ~is_below(point, y)
        return np.where(upper == 0, 1.0, np.minimum(lower, 1.0)), np.where(lower == 0, 1.0, np.minimum(upper, 1.0))

    def find_quantile(self, p: Floats, tolerance: float = 0.0) -> Floats:
        return self.invert_cdf(p)

    def invert_cdf(self, p: Floats) -> Floats:
        base_p, point_masks = p, []
        for point, mass in self.masses.items():
            y = np.full(p.shape, point)
            left_limit, cdf = self.compute_left_limit_tails(y)[0], self.compute_tails(y)[0]
            is_lowest, is_highest = y <= self.base.support_bounds[0], y >= self.base.support_bounds[1]
            is_at_point = ((p > left_limit) | is_lowest) & (p <= cdf) & ((p < 1) | is_highest)
            point_masks.append((is_at_point | ((p == 1) & is_highest)) & (mass > 0) & (p >= 0))
            base_p = base_p - mass * (p > cdf)
        base_p = np.where((p > 0) & (p < 1), np.clip(base_p / self.base_weight, 0.0, 1.0), p)
        return np.select(point_masks, list(self.masses), self.base.invert_cdf(base_p))

    def compute_mean(self) -> Floats:
        base_term = self._apply_base_weight(self.base.compute_mean())
        return base_term + sum(point * mass for point, mass in self.masses.items())

    def compute_crps(self, y: Floats) -> Floats:
        """Return the weighted mean of the components' CRPS, minus the weighted Cramér distance of each pair of them.

        The Cramér distance is the integral of the squared difference of two cdfs. Between `base` and a point mass, it
        is the CRPS of `base` at that point.
        """
        base_crps, *distances = self.base.compute_crps(np.stack(np.broadcast_arrays(y, *self.masses)))
        pairs = zip(self.masses.values(), distances, strict=True)
        base_terms = self.base_weight * base_crps + sum(mass * (base_crps - distance) for mass, distance in pairs)
        crps = self._apply_base_weight(np.where(base_crps == np.inf, np.inf, base_terms))
        crps += sum(mass * np.abs(y - point) for point, mass in self.masses.items())
        for (first_point, first_mass), (second_point, second_mass) in itertools.combinations(self.masses.items(), 2):
            crps -= first_mass * second_mass * abs(first_point - second_point)
        return np.where(np.isinf(y), np.inf, crps)

    def _apply_base_weight(self, values: Floats) -> Floats:
        """Multiply `values` by `base_weight`. A zero weight gives zero even for an infinite value."""
        return np.where(self.base_weight > 0, self.base_weight * values, 0.0)
