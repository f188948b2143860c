"""Compression of single-cell counts into a few weighted rows, so that the cost of a fit does not grow with the cells.

Cells with the same design row and cluster form a stratum. Within a stratum and a count, any term of a fit or of a score
is a smooth function of the cell's offset. So those cells are replaced by the Gauss quadrature rule of their offsets.
The zeros are not iterated over: their rule is computed from that of the whole stratum, minus the non-zero cells.

The compiled functions append to `rows`, (3, capacity), which holds the count, offset and weight of each row. They take
`n_rows`, the number already in use.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse

from perseo_cv.design.terms import ModelMatrix
from perseo_cv.fitting.observations import CompressedRows, Observations
from perseo_cv.numerics.arrays import Bools, Floats, Ints
from perseo_cv.numerics.compile import jit_inline, jit_no_alloc, jit_subroutine
from perseo_cv.numerics.gauss_rules import MAX_GAUSS_NODES, SCRATCH_ROWS, compute_gauss_rule

# The error bound of a sum over the cells of one stratum and count: a constant, plus an amount for each cell.
_BASE_TOLERANCE = 1e-7
_TOLERANCE_PER_CELL = 1e-6
# Below this many cells, the amount per cell is proportionally smaller: their likelihood is flatter, so the solver
# amplifies any error.
_FULL_TOLERANCE_CELLS = 20_000
# The `singularity_distance` for `compute_gauss_rule`: a count's log probability is non-linear over this distance in the
# offset, divided by sqrt(count + 1), down to the minimum.
_SMOOTHNESS_RADIUS = 1.2
_MIN_SMOOTHNESS_RADIUS = 0.3
# The radius for zeros. They are most of the cells, and a rounded continuous family starts with a small scale at zero.
_ZERO_SMOOTHNESS_RADIUS = 0.5
# Counts from this value up are not sorted, and so remain single cells.
_MAX_SORTED_COUNT = 2**16


class Strata(NamedTuple):
    """A subset of the samples, grouped by stratum, with their offsets."""

    stratum_indices: Ints  # (n_samples,): -1 for a sample outside the subset.
    offset: Floats  # (n_samples,)
    sample_indices: Ints  # The subset, sorted by stratum.
    edges: Ints  # (n_strata + 1,): where each stratum starts in `sample_indices`.
    gauss_rules: Floats  # (n_strata, 2, MAX_GAUSS_NODES): the nodes and weights that replace a stratum's offsets.

    @classmethod
    def from_labels(cls, labels: Ints, offset: Floats, sample_indices: Ints) -> Self:
        """Group the samples at `sample_indices` by their `labels`."""
        stratum_indices = np.full(len(labels), -1, np.int32)
        stratum_indices[sample_indices] = np.unique(labels[sample_indices], return_inverse=True)[1]
        stratum_sizes = np.bincount(stratum_indices[sample_indices])
        sorted_indices = sample_indices[np.argsort(stratum_indices[sample_indices], kind="stable")]
        gauss_rules = np.zeros((len(stratum_sizes), 2, MAX_GAUSS_NODES))
        offset = np.require(offset, float, ["C", "W"])
        edges = np.append(0, stratum_sizes.cumsum())
        strata = cls(stratum_indices, offset, sorted_indices.astype(np.int32), edges, gauss_rules)
        _fill_gauss_rules(strata, _Scratch.allocate(strata))
        return strata

    def compress_counts(self, counts: sparse.csr_array, designs: Mapping[str, ModelMatrix]) -> Observations:
        """Compress `counts`, (n_features, n_samples). A stratum gets as many rows as any feature needs in it."""
        n_features, stratum_sizes = counts.shape[0], np.diff(self.edges)
        n_strata = len(stratum_sizes)
        max_rows = min(counts.nnz + n_features * n_strata * MAX_GAUSS_NODES, n_features * len(self.sample_indices))
        rows, row_counts = np.empty((3, max_rows + MAX_GAUSS_NODES)), np.zeros((n_features, n_strata), np.int64)
        indptr, cell_indices = counts.indptr.astype(np.int64), counts.indices.astype(np.int32, copy=False)
        scratch = _Scratch.allocate(self, np.diff(indptr).max(initial=0))
        _compress_features(self, indptr, cell_indices, counts.data, scratch, rows, row_counts)
        padded_counts = row_counts.max(axis=0, initial=1)
        y, offset, weight = padded_rows = np.empty((3, n_features, padded_counts.sum()))
        _pad_rows(rows, row_counts, padded_counts, padded_rows)
        sample_index = self.sample_indices[self.edges[:-1]].repeat(padded_counts).astype(np.intp)
        designs = {name: design.select_samples(sample_index) for name, design in designs.items()}
        frequency = (stratum_sizes / padded_counts).repeat(padded_counts)
        return Observations(y, None, offset, designs, compressed=CompressedRows(weight, frequency, sample_index))


class _Scratch(NamedTuple):
    points: Floats  # The input of `compute_gauss_rule`, as is the next.
    weights: Floats
    rule_scratch: Floats
    entries: Floats  # (2, 3, n_entries): the count, offset and stratum of a feature's non-zeros, and a sort buffer.
    key_edges: Ints  # Where each key of the last sort starts.
    is_nonzero: Bools  # (n_samples,)

    @classmethod
    def allocate(cls, strata: Strata, n_entries: int = 0) -> Self:
        buffer = np.empty((2 + SCRATCH_ROWS, np.diff(strata.edges).max() + MAX_GAUSS_NODES))
        key_edges = np.empty(max(_MAX_SORTED_COUNT, len(strata.gauss_rules)) + 3, np.int64)
        is_nonzero = np.zeros(len(strata.offset), bool)
        return cls(buffer[0], buffer[1], buffer[2:], np.empty((2, 3, n_entries)), key_edges, is_nonzero)


@jit_no_alloc
def _fill_gauss_rules(strata: Strata, scratch: _Scratch) -> None:
    for stratum in range(len(strata.gauss_rules)):
        cell_indices = strata.sample_indices[strata.edges[stratum] : strata.edges[stratum + 1]]
        rule, n_cells = strata.gauss_rules[stratum], len(cell_indices)
        for i in range(n_cells):
            scratch.points[i], scratch.weights[i] = strata.offset[cell_indices[i]], 1.0
        points, weights = scratch.points[:n_cells], scratch.weights[:n_cells]
        compute_gauss_rule(points, weights, _MIN_SMOOTHNESS_RADIUS, 1e-20, scratch.rule_scratch, rule[0], rule[1])


@jit_no_alloc
def _compress_features(
    strata: Strata, indptr: Ints, cell_indices: Ints, counts: Floats, scratch: _Scratch, rows: Floats, row_counts: Ints
) -> None:
    """Fill `rows` from a CSR matrix, by feature and then by stratum, and `row_counts`, (n_features, n_strata)."""
    n_rows, key_edges, y, offset = 0, scratch.key_edges, scratch.entries[0, 0], scratch.entries[0, 1]
    for feature_index in range(len(row_counts)):
        nonzero_cells = cell_indices[indptr[feature_index] : indptr[feature_index + 1]]
        _sort_entries(strata, nonzero_cells, counts[indptr[feature_index] : indptr[feature_index + 1]], scratch)
        for cell in nonzero_cells:
            scratch.is_nonzero[cell] = True
        for stratum in range(row_counts.shape[1]):
            in_stratum, first_row = slice(key_edges[stratum], key_edges[stratum + 1]), n_rows
            n_rows = _append_zeros(strata, stratum, offset[in_stratum], scratch, rows, n_rows)
            n_rows = _append_nonzeros(y[in_stratum], offset[in_stratum], scratch, rows, n_rows)
            row_counts[feature_index, stratum] = n_rows - first_row
        for cell in nonzero_cells:
            scratch.is_nonzero[cell] = False


@jit_subroutine
def _sort_entries(strata: Strata, cell_indices: Ints, counts: Floats, scratch: _Scratch) -> None:
    """Write the entries whose cells are in `strata` to `scratch.entries[0]`, sorted by stratum and then by count."""
    entries, n_entries, max_count = scratch.entries[0], 0, 0.0
    for i in range(len(cell_indices)):
        stratum = strata.stratum_indices[cell_indices[i]]
        entries[0, n_entries] = counts[i]
        entries[1, n_entries] = strata.offset[cell_indices[i]]
        entries[2, n_entries] = stratum
        n_entries, max_count = n_entries + (stratum >= 0), max(max_count, counts[i])
    _sort_by_key(0, int(min(max_count, _MAX_SORTED_COUNT)), n_entries, entries, scratch.entries[1], scratch.key_edges)
    _sort_by_key(2, len(strata.gauss_rules), n_entries, scratch.entries[1], entries, scratch.key_edges)


@jit_subroutine
def _sort_by_key(key_row: int, max_key: int, n_entries: int, source: Floats, target: Floats, key_edges: Ints) -> None:
    """Copy `n_entries` columns of `source` to `target`, by a stable counting sort on `key_row`.

    `key_edges` receives the index at which each key starts.
    """
    for key in range(max_key + 3):
        key_edges[key] = 0
    for i in range(n_entries):
        key_edges[int(min(source[key_row, i], max_key)) + 2] += 1
    for key in range(1, max_key + 3):
        key_edges[key] += key_edges[key - 1]
    for i in range(n_entries):
        key = int(min(source[key_row, i], max_key)) + 1
        index = key_edges[key]
        target[0, index], target[1, index], target[2, index] = source[0, i], source[1, i], source[2, i]
        key_edges[key] = index + 1


@jit_subroutine
def _append_zeros(
    strata: Strata, stratum: int, nonzero_offsets: Floats, scratch: _Scratch, rows: Floats, n_rows: int
) -> int:
    """Append the rows of a stratum's zero counts, and return the new `n_rows`."""
    cell_indices = strata.sample_indices[strata.edges[stratum] : strata.edges[stratum + 1]]
    points, weights, n_nonzeros = scratch.points, scratch.weights, len(nonzero_offsets)
    if 2 * n_nonzeros + MAX_GAUSS_NODES < len(cell_indices):
        for k in range(MAX_GAUSS_NODES):
            points[k], weights[k] = strata.gauss_rules[stratum, 0, k], strata.gauss_rules[stratum, 1, k]
        for i in range(n_nonzeros):
            points[MAX_GAUSS_NODES + i], weights[MAX_GAUSS_NODES + i] = nonzero_offsets[i], -1.0
        n_nodes = _write_gauss_rule(
            0.0, len(cell_indices) - n_nonzeros, MAX_GAUSS_NODES + n_nonzeros, scratch, rows, n_rows
        )
        if n_nodes > 0:
            return n_rows + n_nodes
    n_zeros = 0
    for cell in cell_indices:
        points[n_zeros] = strata.offset[cell]
        n_zeros += not scratch.is_nonzero[cell]
    return _append_cells(0.0, n_zeros, scratch, rows, n_rows)


@jit_subroutine
def _append_nonzeros(y: Floats, offset: Floats, scratch: _Scratch, rows: Floats, n_rows: int) -> int:
    """Append the rows of each run of equal counts in `y`, and return the new `n_rows`."""
    n_cells = 0
    for i in range(len(y)):
        scratch.points[n_cells] = offset[i]
        n_cells += 1
        if i + 1 == len(y) or y[i + 1] != y[i]:
            n_rows, n_cells = _append_cells(y[i], n_cells, scratch, rows, n_rows), 0
    return n_rows


@jit_subroutine
def _append_cells(count: float, n_cells: int, scratch: _Scratch, rows: Floats, n_rows: int) -> int:
    """Append the Gauss rule of the offsets `scratch.points[:n_cells]` or, if it is no shorter, the cells themselves.

    Return the new `n_rows`.
    """
    for i in range(n_cells):
        scratch.weights[i] = 1.0
    n_nodes = _write_gauss_rule(count, n_cells, n_cells, scratch, rows, n_rows) if n_cells > 2 else 0
    if 0 < n_nodes < n_cells:
        return n_rows + n_nodes
    for i in range(n_cells):
        rows[0, n_rows + i], rows[1, n_rows + i], rows[2, n_rows + i] = count, scratch.points[i], 1.0
    return n_rows + n_cells


@jit_inline
def _write_gauss_rule(count: float, n_cells: int, n_points: int, scratch: _Scratch, rows: Floats, n_rows: int) -> int:
    """Write the Gauss rule of the first `n_points` in `scratch`, which represent `n_cells`, and return its size."""
    radius = (
        max(_SMOOTHNESS_RADIUS / math.sqrt(count + 1), _MIN_SMOOTHNESS_RADIUS) if count else _ZERO_SMOOTHNESS_RADIUS
    )
    tolerance = _BASE_TOLERANCE + _TOLERANCE_PER_CELL * n_cells * min(n_cells / _FULL_TOLERANCE_CELLS, 1.0)
    points, weights = scratch.points[:n_points], scratch.weights[:n_points]
    n_nodes = compute_gauss_rule(
        points, weights, radius, tolerance, scratch.rule_scratch, rows[1, n_rows:], rows[2, n_rows:]
    )
    for k in range(n_nodes):
        rows[0, n_rows + k] = count
    return n_nodes


@jit_no_alloc
def _pad_rows(rows: Floats, row_counts: Ints, padded_counts: Ints, padded_rows: Floats) -> None:
    """Copy `rows` to `padded_rows`, (3, n_features, n_rows), so that a stratum has the same indices in all features.

    A feature with fewer than `padded_counts` rows in a stratum repeats its last one, with weight zero.
    """
    source_start = 0
    for feature_index in range(len(row_counts)):
        target_start = 0
        for stratum in range(len(padded_counts)):
            row_count = row_counts[feature_index, stratum]
            for k in range(padded_counts[stratum]):
                source = source_start + min(k, row_count - 1)
                padded_rows[0, feature_index, target_start + k] = rows[0, source]
                padded_rows[1, feature_index, target_start + k] = rows[1, source]
                padded_rows[2, feature_index, target_start + k] = rows[2, source] if k < row_count else 0.0
            source_start, target_start = source_start + row_count, target_start + padded_counts[stratum]
