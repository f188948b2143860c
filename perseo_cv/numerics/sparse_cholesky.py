"""Sparse linear algebra for compiled code: matrix-vector products, L D L' factorisation and selected inversion."""

from typing import Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from perseo_cv.numerics.arrays import Floats, Ints
from perseo_cv.numerics.compile import jit_inline, jit_reduction, jit_subroutine

# With an unsigned index, Numba omits the check for a negative (wraparound) index.
INDEX_DTYPE: Any = np.uint32
# A column with this fraction of its rows is stored as dense, since vectorised loops are several times as fast.
_MIN_DENSE_FRACTION = 0.5


class HybridSparseMatrix(NamedTuple):
    """A matrix whose rows are either dense (one contiguous range of columns) or stored in coordinate (COO) format.

    A smoother's row has an entry for every sample. A group's row may have only two, too few to justify a separate loop.
    """

    dense_rows: Ints  # (n_dense_rows, 2): the row index and its first column.
    dense_values: Floats  # (n_dense_rows, row_length)
    # The entries of the other rows, in coordinate format.
    rows: Ints
    columns: Ints
    values: Floats

    @classmethod
    def from_csr(cls, matrix: sparse.csr_array, first_columns: Ints) -> Self:
        """Convert `matrix`, with row i shifted to begin at column `first_columns[i]`."""
        is_dense = np.diff(matrix.indptr) == matrix.shape[1]
        dense_indices, entries = np.flatnonzero(is_dense), matrix.tocoo()
        is_sparse_entry = ~is_dense[entries.row]
        rows = entries.row[is_sparse_entry]
        return cls(
            np.column_stack([dense_indices, first_columns[dense_indices]]).astype(INDEX_DTYPE),
            matrix[dense_indices].toarray(),
            rows.astype(INDEX_DTYPE),
            (first_columns[rows] + entries.col[is_sparse_entry]).astype(INDEX_DTYPE),
            entries.data[is_sparse_entry],
        )


class CholeskyPattern(NamedTuple):
    """The sparsity pattern of a lower triangular matrix, in compressed sparse column (CSC) format.

    The entries of column j begin at `column_starts[j]`, with the diagonal first. `rows` holds their row indices.
    """

    column_starts: Ints
    rows: Ints

    @classmethod
    def from_entries(cls, size: int, rows: Ints, columns: Ints) -> Self:
        """Return the pattern of the Cholesky factor: the diagonal, the entries (`rows`, `columns`) and fill-in."""
        subdiagonal_rows: list[set[int]] = [set() for _ in range(size)]
        for key in np.unique((columns * size + rows)[rows > columns]).tolist():
            subdiagonal_rows[key // size].add(key % size)
        for column, row_indices in enumerate(subdiagonal_rows):
            if len(row_indices) >= _MIN_DENSE_FRACTION * (size - column - 1):
                row_indices.update(range(column + 1, size))
            if row_indices:
                subdiagonal_rows[min(row_indices)] |= row_indices - {min(row_indices)}
        rows_by_column = [[column, *sorted(row_indices)] for column, row_indices in enumerate(subdiagonal_rows)]
        return cls(
            np.cumsum([0, *map(len, rows_by_column)], dtype=INDEX_DTYPE),
            np.concatenate(rows_by_column).astype(INDEX_DTYPE),
        )

    @property
    def columns(self) -> Ints:
        """The column index of each entry."""
        return np.arange(len(self.column_starts) - 1).repeat(np.diff(self.column_starts))

    def locate_entries(self, rows: Ints, columns: Ints) -> Ints:
        """Return the index of each entry (`rows`, `columns`) in the pattern, or -1 where it is absent."""
        size = len(self.column_starts) - 1
        keys, query_keys = self.columns * size + self.rows, columns * size + rows
        indices = np.searchsorted(keys, query_keys)
        return np.where(keys[indices] == query_keys, indices, -1)


@jit_reduction
def compute_dot_product(left: Floats, right: Floats) -> float:
    total = 0.0
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


@jit_inline
def fill_zeros(values: Floats) -> None:
    for i in range(len(values)):
        values[i] = 0.0


@jit_subroutine
def multiply_vector(matrix: HybridSparseMatrix, vector: Floats, result: Floats) -> None:
    """Overwrite `result` with `matrix @ vector`."""
    fill_zeros(result)
    for dense_index in range(len(matrix.dense_rows)):
        result[matrix.dense_rows[dense_index, 0]] = compute_dot_product(
            matrix.dense_values[dense_index], vector[matrix.dense_rows[dense_index, 1] :]
        )
    for entry in range(len(matrix.values)):
        result[matrix.rows[entry]] += matrix.values[entry] * vector[matrix.columns[entry]]


@jit_subroutine
def multiply_transposed(matrix: HybridSparseMatrix, vector: Floats, result: Floats) -> None:
    """Overwrite `result` with `matrix.T @ vector`."""
    fill_zeros(result)
    for dense_index in range(len(matrix.dense_rows)):
        factor = vector[matrix.dense_rows[dense_index, 0]]
        values = matrix.dense_values[dense_index]
        result_slice = result[matrix.dense_rows[dense_index, 1] :]
        for i in range(len(values)):
            result_slice[i] += factor * values[i]
    for entry in range(len(matrix.values)):
        result[matrix.columns[entry]] += matrix.values[entry] * vector[matrix.rows[entry]]


@jit_inline
def add_multiple(target: Floats, factor: float, source: Floats) -> None:
    """Add `factor` times the start of `source` to `target`."""
    for i in range(len(target)):
        target[i] += factor * source[i]


@jit_inline
def _is_dense_column(pattern: CholeskyPattern, j: int) -> bool:
    """Return whether column `j` has every row from the diagonal down. Fill-in then makes all later columns dense too.

    Crossed random terms end in such a block, which takes most of the time. Its loops need no indices, and vectorise.
    """
    starts = pattern.column_starts
    return starts[j + 1] - starts[j] + j == len(starts) - 1


@jit_inline
def _find_entry(pattern: CholeskyPattern, j: Any, row: Any, first_entry: Any) -> Any:
    """Return the index of the entry (`row`, `j`), which must exist at or after `first_entry`."""
    if _is_dense_column(pattern, j):
        return np.int64(pattern.column_starts[j]) + row - j
    entry = first_entry
    while pattern.rows[entry] != row:
        entry += 1
    return entry


@jit_inline
def factorise_ldl(pattern: CholeskyPattern, values: Floats, pivot_scale: Floats, min_pivot_fraction: float) -> None:
    """Overwrite `values`, the lower triangle of a symmetric matrix, with D and L of its L D L' factorisation.

    Pivot j is replaced by its absolute value, or by `min_pivot_fraction * pivot_scale[j]` if that is larger.
    """
    starts, rows = pattern
    for j in range(len(starts) - 1):
        pivot = values[starts[j]] = max(abs(values[starts[j]]), min_pivot_fraction * pivot_scale[j])
        for entry in range(starts[j] + 1, starts[j + 1]):
            factor, column = values[entry] / pivot, np.int64(rows[entry])
            target = np.int64(starts[column])
            if _is_dense_column(pattern, j):
                add_multiple(values[target : starts[column + 1]], -factor, values[entry:])
            else:
                for other_entry in range(entry, starts[j + 1]):
                    target = _find_entry(pattern, column, np.int64(rows[other_entry]), target)
                    values[target] -= factor * values[other_entry]
            values[entry] = factor


@jit_inline
def solve_ldl(pattern: CholeskyPattern, factor: Floats, vector: Floats) -> None:
    """Overwrite `vector` with the solution x of L D L' x = vector. `factor` comes from `factorise_ldl`."""
    starts, rows = pattern
    if len(rows) == len(vector):  # A single grouping factor gives a diagonal matrix.
        for j in range(len(vector)):
            vector[j] /= factor[j]
        return
    for j in range(len(vector)):
        for entry in range(starts[j] + 1, starts[j + 1]):
            vector[rows[entry]] -= factor[entry] * vector[j]
    for j in range(len(vector) - 1, -1, -1):
        value = vector[j] / factor[starts[j]]
        for entry in range(starts[j] + 1, starts[j + 1]):
            value -= factor[entry] * vector[rows[entry]]
        vector[j] = value


@jit_inline
def compute_selected_inverse(pattern: CholeskyPattern, factor: Floats, inverse: Floats) -> None:
    """Write the entries of the inverse that lie in `pattern`, by the recursion of Takahashi, Fagan and Chin (1973)."""
    starts, rows = pattern
    for j in range(len(starts) - 2, -1, -1):
        start, stop = starts[j] + 1, starts[j + 1]
        for entry in range(start, stop):
            inverse[entry] = 0.0
        diagonal = 1.0 / factor[starts[j]]
        for entry in range(start, stop):
            column = np.int64(rows[entry])
            source = np.int64(starts[column])
            inverse[entry] -= factor[entry] * inverse[source]
            if _is_dense_column(pattern, j):
                inverse[entry] -= compute_dot_product(factor[entry + 1 : stop], inverse[source + 1 :])
                add_multiple(inverse[entry + 1 : stop], -factor[entry], inverse[source + 1 :])
            else:
                for other_entry in range(entry + 1, stop):
                    source = _find_entry(pattern, column, np.int64(rows[other_entry]), source)
                    inverse[entry] -= factor[other_entry] * inverse[source]
                    inverse[other_entry] -= factor[entry] * inverse[source]
            diagonal -= factor[entry] * inverse[entry]
        inverse[starts[j]] = diagonal
