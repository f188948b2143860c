"""The basis of a design with an absorbed factor: a fixed factor with many levels, stored as level indices.

Each level has an unpenalised intercept. By the Frisch-Waugh-Lovell theorem, the other columns then contribute only
their variation within levels (the within transformation).
"""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np

from perseo_cv.design.basis import Basis, MissingnessPatterns, combine_columns
from perseo_cv.design.terms import ModelMatrix
from perseo_cv.numerics.arrays import Bools, Floats, Ints


@dataclass(frozen=True, eq=False)
class WithinBasis(Basis):
    """A basis whose non-constant columns are centred within each level. `to_design` omits those level means."""

    level_indices: Ints = field(kw_only=True)  # (n_samples,)
    level_weights: Floats = field(kw_only=True)
    """(n_patterns, n_levels): the fraction of the observed samples in each level."""
    level_means: Floats = field(kw_only=True)
    """(n_patterns, n_levels, n_columns): each design column's mean in each level, minus its overall mean."""

    @classmethod
    def from_absorbed_design(cls, design: ModelMatrix, patterns: MissingnessPatterns) -> Self:
        factor, sample_weights = design.absorbed_factor, patterns.sample_weights
        values = design.get_half_values(patterns.half_indices)
        assert factor is not None
        level_weights = np.zeros((factor.n_levels, len(sample_weights)))
        level_sums = np.zeros((factor.n_levels, len(sample_weights), design.n_columns))
        np.add.at(level_weights, factor.level_indices, sample_weights.T)
        np.add.at(level_sums, factor.level_indices, sample_weights.T[:, :, None] * values.swapaxes(0, 1))
        level_weights, level_sums = level_weights.T, level_sums.swapaxes(0, 1)
        overall_means = level_sums.sum(axis=1, keepdims=True)
        level_means = level_sums / np.where(level_weights > 0, level_weights, 1.0)[:, :, None] - overall_means
        basis = Basis.from_model_matrix(design, patterns, level_means[:, factor.level_indices])
        return cls(
            **vars(basis), level_indices=factor.level_indices, level_weights=level_weights, level_means=level_means
        )

    @cached_property
    def rank(self) -> Ints:
        """The rank of the design, including the absorbed levels, in each feature's observed samples."""
        column_ranks, n_observed_levels = self.from_design.any(axis=2).sum(axis=1), (self.level_weights > 0).sum(axis=1)
        return (column_ranks + n_observed_levels - 1)[self.pattern_indices]

    def compute_level_centres(self, theta: Floats) -> Floats:
        """Return the part of each level's effect that is due to the design columns, (n_features, n_levels)."""
        coefficients = self.to_design_coefficients(theta)
        return combine_columns(coefficients, self.level_means.swapaxes(1, 2), self.pattern_indices)

    def compute_residuals(self, values: Floats) -> Floats:
        sums = np.zeros((self.level_weights.shape[1], len(values)))
        np.add.at(sums, self.level_indices, (values * self.sample_weights[self.pattern_indices]).T)
        means = sums.T / np.where(self.level_weights > 0, self.level_weights, 1.0)[self.pattern_indices]
        return super().compute_residuals(values - means[:, self.level_indices])

    def build_full_columns(self) -> Floats:
        indicators = self.level_indices == np.arange(self.level_weights.shape[1])[:, None]
        norms = np.sqrt(np.where(self.level_weights > 0, self.level_weights, np.inf))
        return np.concatenate([indicators / norms[:, :, None], self.columns[:, 1:]], axis=1)

    def is_estimable(self, design: ModelMatrix) -> Bools:
        assert design.absorbed_factor is not None
        level_indices = design.absorbed_factor.level_indices
        within_values = design.get_half_values(self.half_indices) - self.level_means[:, level_indices]
        is_observed_level = self.level_weights[:, level_indices] > 0
        return self._is_in_row_space(within_values) & is_observed_level[self.pattern_indices]


def build_basis(design: ModelMatrix, patterns: MissingnessPatterns) -> Basis:
    """Return the orthonormal basis of the fixed terms of `design`."""
    if design.absorbed_factor:
        return WithinBasis.from_absorbed_design(design, patterns)
    return Basis.from_model_matrix(design, patterns)
