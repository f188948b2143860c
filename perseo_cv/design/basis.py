"""The columns of a design, orthonormalised over each feature's observed training samples.

Fits on this basis do not depend on reference levels, term order or the units of covariates.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from perseo_cv.design.terms import ModelMatrix, Term
from perseo_cv.numerics.arrays import Bools, Floats, Ints
from perseo_cv.numerics.compile import jit_no_alloc, jit_reduction

# Singular values of the standardised columns that are below this are rounding error.
_RANK_TOLERANCE = 1e-9
# The largest relative error with which an estimable design row is reconstructed from the basis.
_ESTIMABLE_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False)
class MissingnessPatterns:
    """The distinct patterns of missing values. Features with the same pattern share a basis.

    Each half of the features (see `HiddenFactors`) has separate patterns, because its design differs.
    """

    observed: Bools  # (n_patterns, n_samples)
    half_indices: Ints  # (n_patterns,)
    pattern_indices: Ints  # (n_features,)
    frequency: Floats | float = 1.0
    """The frequency weight of each sample, which differs from 1 only for compressed data."""

    @classmethod
    def from_observed(cls, observed: Bools, half_indices: Ints | None = None, frequency: Floats | float = 1.0) -> Self:
        """Find the distinct rows of `observed`, (n_features, n_samples). Pattern 0 is the union of all rows."""
        half_indices = np.zeros(len(observed), np.int64) if half_indices is None else half_indices
        union, pattern_indices = observed.any(axis=0), np.zeros(len(observed), np.int64)
        differing = np.flatnonzero((observed != union).any(axis=1) | (half_indices > 0))
        keys = np.column_stack([half_indices[differing].astype(np.uint8), np.packbits(observed[differing], axis=1)])
        _, first, inverse = np.unique(keys.view(f"V{keys.shape[1]}")[:, 0], return_index=True, return_inverse=True)
        pattern_indices[differing] = 1 + inverse
        distinct = differing[first]
        patterns = np.vstack([union, observed[distinct]])
        return cls(patterns, np.append(0, half_indices[distinct]), pattern_indices, frequency)

    @classmethod
    def create_complete(cls, n_samples: int, n_features: int = 1) -> Self:
        """Create the single pattern of features that have no missing values."""
        return cls(np.ones((1, n_samples), bool), np.zeros(1, np.int64), np.zeros(n_features, np.int64))

    @property
    def sample_weights(self) -> Floats:
        """The weights of a mean over each pattern's observed samples, (n_patterns, n_samples)."""
        counts = self.observed * self.frequency
        return counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)


@dataclass(frozen=True, eq=False)
class Basis:
    """An orthonormal basis for each missingness pattern. A direction that is not estimable is a column of zeros."""

    pattern_indices: Ints  # (n_features,)
    half_indices: Ints  # (n_patterns,)
    has_constant: bool
    """Whether the design spans a constant, which is then the first column. All other columns are always centred."""
    columns: Floats  # (n_patterns, n_columns, n_samples), each with mean square one.
    column_means: Floats  # (n_patterns, n_columns)
    to_design: Floats  # (n_patterns, n_columns, n_columns): columns = to_design @ design.T
    from_design: Floats  # (n_patterns, n_columns, n_columns): design = columns.T @ from_design, where observed.
    sample_weights: Floats  # (n_patterns, n_samples): the weights of a mean over the observed samples.
    projection: Floats  # (n_patterns, n_columns, n_samples): the coefficients of a predictor are projection @ eta.
    term_slices: dict[str, slice] = field(default_factory=dict)
    """The columns of each term, by name. Only `split_by_term` fills it."""

    @classmethod
    def from_model_matrix(
        cls, matrix: ModelMatrix, patterns: MissingnessPatterns, within_means: Floats | float = 0.0
    ) -> Self:
        """Orthonormalise the columns of `matrix` under each of `patterns`.

        `within_means` is subtracted from the design first. It may differ between patterns, and has mean zero in each.
        """
        design, weights = matrix.get_half_values(patterns.half_indices), patterns.sample_weights
        if (constant := _find_constant_combination(matrix.values)) is not None:
            constant = np.pad(constant, (0, matrix.n_columns - len(constant)))
        design_means = weights[:, None, :] @ design
        centred = design - within_means - (0.0 if constant is None else design_means)
        scales = np.sqrt(weights[:, None, :] @ np.square(design))
        scales[scales == 0] = 1.0

        n_varying = matrix.n_columns - (constant is not None)
        to_design = _compute_whitening(centred / scales * np.sqrt(weights)[:, :, None], n_varying) / scales
        if constant is not None:
            to_design -= np.sum(to_design * design_means, axis=2, keepdims=True) * constant
            to_design = np.concatenate([np.broadcast_to(constant, design_means.shape), to_design], axis=1)
        columns = to_design @ (design - within_means).swapaxes(-1, -2)
        means = np.einsum("pcs,ps->pc", columns, weights)
        if constant is not None:  # Set exact values, or rounding could move an intercept at a bound past it.
            columns[:, 0], means[:, 0], means[:, 1:] = 1.0, 1.0, 0.0
        else:
            reflection = _compute_householder_reflection(means)
            to_design, columns = reflection @ to_design, reflection @ columns
            means[:, 0], means[:, 1:] = np.einsum("pc,pc->p", reflection[:, 0], means), 0.0
        projection = columns * weights[:, None, :]
        arrays = columns, means, to_design, projection @ design, weights, projection
        return cls(patterns.pattern_indices, patterns.half_indices, constant is not None, *arrays)

    def split_by_term(self, terms: list[Term]) -> Self:
        """Return a basis of the same space with the same first column, followed by a block for each of `terms`.

        The columns of a block are centred and orthonormal, so the norm of its coefficients is the standard deviation
        of the term's contribution to the predictor. An interaction is orthogonalised against its marginal terms, so no
        block depends on a reference level. Blocks need not be orthogonal to each other.
        """
        edges = np.cumsum([1, *(min(len(term.columns), self.n_columns - 1) for term in terms)])
        blocks = {term.name: slice(start, stop) for term, start, stop in zip(terms, edges, edges[1:], strict=False)}
        if len(terms) <= 1:
            return replace(self, term_slices=blocks)
        transform = np.zeros((len(self.columns), edges[-1], self.n_columns))
        transform[:, 0, 0] = 1.0
        for term in terms:
            coordinates = self.from_design[:, :, term.columns]
            norms = np.linalg.norm(coordinates, axis=1, keepdims=True)
            coordinates = coordinates / np.maximum(norms, np.finfo(float).tiny)
            coordinates[:, 0] = 0.0
            if marginals := [transform[:, blocks[other.name]] for other in terms if other.variables < term.variables]:
                marginal_rows = np.concatenate(marginals, axis=1)
                coordinates -= np.linalg.pinv(marginal_rows, _RANK_TOLERANCE) @ (marginal_rows @ coordinates)
            block = transform[:, blocks[term.name]]
            block[:] = _compute_whitening(coordinates, block.shape[1]) @ coordinates.swapaxes(1, 2)
        inverse = np.linalg.pinv(transform.swapaxes(1, 2), _RANK_TOLERANCE)
        return replace(
            self,
            columns=transform @ self.columns,
            column_means=np.einsum("pdc,pc->pd", transform, self.column_means),
            to_design=transform @ self.to_design,
            from_design=inverse @ self.from_design,
            projection=inverse @ self.projection,
            term_slices=blocks,
        )

    @property
    def n_columns(self) -> int:
        return self.columns.shape[1]

    @cached_property
    def first_column_mean(self) -> Floats:
        """The mean of the first column, (n_features,)."""
        return self.column_means[self.pattern_indices, 0]

    @cached_property
    def is_active_column(self) -> Bools:
        """Whether each column is non-zero, (n_features, n_columns)."""
        return (np.count_nonzero(self.to_design, axis=2) > 0)[self.pattern_indices]

    @cached_property
    def term_ranks(self) -> dict[str, Ints]:
        """For each term, the number of its non-zero columns, (n_features,)."""
        return {name: self.is_active_column[:, block].sum(axis=1) for name, block in self.term_slices.items()}

    @cached_property
    def rank(self) -> Ints:
        """The rank of the design in each feature's observed samples."""
        return self.from_design.any(axis=2).sum(axis=1)[self.pattern_indices]

    def evaluate_columns(self, design: ModelMatrix) -> Floats:
        """Evaluate the basis columns at the samples of `design`, (n_patterns, n_columns, n_samples)."""
        return self.to_design @ design.get_half_values(self.half_indices).swapaxes(1, 2)

    def compute_residuals(self, values: Floats) -> Floats:
        """Return the least-squares residuals of `values`, (n_features, n_samples)."""
        return values - self.compute_predictor(self.project_predictor(values))

    def build_full_columns(self) -> Floats:
        """Return orthonormal columns of the whole design, with any absorbed levels. They end with `columns[:, 1:]`."""
        return self.columns

    def project_predictor(self, eta: Floats | float) -> Floats:
        """Return the least-squares coefficients of the linear predictor `eta`, (n_features, n_columns)."""
        eta = np.atleast_2d(eta)
        if eta.shape[1] == 1:
            return eta * self.column_means[self.pattern_indices]
        theta = np.empty((len(self.pattern_indices), self.n_columns))
        _project_into(np.ascontiguousarray(eta), np.ascontiguousarray(self.projection), self.pattern_indices, theta)
        return theta

    def compute_predictor(self, theta: Floats) -> Floats:
        """Return the linear predictor of the training samples, (n_features, n_samples)."""
        return combine_columns(theta, self.columns, self.pattern_indices)

    def to_design_coefficients(self, theta: Floats) -> Floats:
        """Convert the basis coefficients `theta` to coefficients of the design columns."""
        return combine_columns(theta, self.to_design, self.pattern_indices)

    def to_basis_coefficients(self, coefficients: Floats) -> Floats:
        """Convert `coefficients` of the design columns to basis coefficients."""
        return combine_columns(coefficients, self.from_design.swapaxes(1, 2), self.pattern_indices)

    def is_estimable(self, design: ModelMatrix) -> Bools:
        """Return whether the predictor is estimable at each row of `design`, (n_features, n_samples).

        A level that is absent from the training samples is not estimable, and must not be predicted as another level.
        """
        return self._is_in_row_space(design.get_half_values(self.half_indices))

    def _is_in_row_space(self, design: Floats) -> Bools:
        reconstructed = design @ (self.to_design.transpose(0, 2, 1) @ self.from_design)
        magnitude = np.maximum(np.abs(design), np.abs(self.from_design).max(axis=1, keepdims=True, initial=0.0))
        return (np.abs(reconstructed - design) <= _ESTIMABLE_TOLERANCE * magnitude).all(axis=2)[self.pattern_indices]


def combine_columns(coefficients: Floats, columns: Floats, pattern_indices: Ints) -> Floats:
    """Return `coefficients[f] @ columns[pattern_indices[f]]` for each feature f.

    Unlike with BLAS, the rounding does not depend on the number of features in the batch.
    """
    result = np.empty((len(coefficients), columns.shape[2]))
    _combine_into(np.ascontiguousarray(coefficients), np.ascontiguousarray(columns), pattern_indices, result)
    return result


def has_constant(design: Floats) -> bool:
    """Return whether a linear combination of the columns of `design` is 1 in every sample."""
    return bool(design.size) and _find_constant_combination(design) is not None


def _compute_householder_reflection(vectors: Floats) -> Floats:
    """Return, for each row, the Householder reflection I - 2 v v' / v'v that leaves only its first entry non-zero."""
    normal = vectors.copy()
    normal[:, 0] += np.copysign(np.linalg.norm(vectors, axis=1), vectors[:, 0])
    normal /= np.maximum(np.linalg.norm(normal, axis=1, keepdims=True), np.finfo(float).tiny)
    return np.eye(vectors.shape[1]) - 2 * normal[:, :, None] * normal[:, None, :]


def _find_constant_combination(design: Floats) -> Floats | None:
    """Return coefficients for which `design @ coefficients` is 1 in every sample, or None if there are none."""
    intercept_indices = np.flatnonzero((design == 1).all(axis=0))
    if len(intercept_indices):
        return np.eye(design.shape[1])[intercept_indices[0]]
    scales = np.maximum(np.abs(design).max(axis=0), np.finfo(float).tiny)
    combination = np.linalg.lstsq(design / scales, np.ones(len(design)))[0] * (design.any(axis=0) / scales)
    return combination if np.abs(design @ combination - 1).max() < _RANK_TOLERANCE else None


def _compute_whitening(weighted_design: Floats, n_directions: int) -> Floats:
    """Return orthonormal combinations of the columns, padded with zeros to (n_patterns, n_directions, n_columns)."""
    whitening = np.zeros((len(weighted_design), n_directions, weighted_design.shape[2]))
    if n_directions:
        # A factor's columns have tied singular values, so rounding would determine the singular vectors. Unequal
        # column scales break the ties.
        scales = np.linspace(1.0, 2.0, weighted_design.shape[2])
        _, singular_values, vectors = np.linalg.svd(weighted_design * scales, full_matrices=False)
        singular_values = np.where(singular_values > _RANK_TOLERANCE, singular_values, np.inf)
        whitening[:, : singular_values.shape[1]] = (scales * vectors / singular_values[:, :, None])[:, :n_directions]
    return whitening


@jit_reduction
def _compute_dot_product(a: Floats, b: Floats) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@jit_no_alloc
def _project_into(eta: Floats, projection: Floats, pattern_indices: Ints, theta: Floats) -> None:
    for feature in range(len(theta)):
        for j in range(theta.shape[1]):
            theta[feature, j] = _compute_dot_product(
                eta[feature if len(eta) > 1 else 0], projection[pattern_indices[feature], j]
            )


@jit_no_alloc
def _combine_into(coefficients: Floats, columns: Floats, pattern_indices: Ints, result: Floats) -> None:
    for feature in range(len(result)):
        row = result[feature]
        for i in range(len(row)):
            row[i] = 0.0
        for j in range(coefficients.shape[1]):
            coefficient, column = coefficients[feature, j], columns[pattern_indices[feature], j]
            for i in range(len(row)):
                row[i] += coefficient * column[i]
