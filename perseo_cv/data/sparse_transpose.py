"""Blockwise transposition of sparse matrices for which a second full copy would not fit in memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from perseo_cv.numerics.arrays import Ints
from perseo_cv.numerics.compile import jit_no_alloc

_BLOCK_ENTRIES = 1 << 22  # Stored entries per block.


def read_transposed(backed_matrix: Any) -> sparse.csr_array:
    """Return the transpose of an on-disk CSR matrix, such as a backed AnnData's, in two passes: count, then fill."""
    n_rows, n_columns = backed_matrix.shape
    step = max(20 * _BLOCK_ENTRIES // n_columns, 1)  # About 1 in 20 entries of single-cell data is non-zero.
    row_slices = [slice(start, start + step) for start in range(0, n_rows, step)]
    column_counts = np.zeros(n_columns, np.int64)
    for row_slice in row_slices:
        column_counts += np.bincount(validate_sparse_format(backed_matrix[row_slice]).indices, minlength=n_columns)
    indptr = np.append(0, column_counts.cumsum()).astype(np.int32 if column_counts.sum() < 2**31 else np.int64)
    data, indices = np.empty(indptr[-1], backed_matrix.dtype), np.empty(indptr[-1], indptr.dtype)
    write_offsets = indptr[:-1].copy()
    for row_slice in row_slices:
        block = sparse.csc_array(backed_matrix[row_slice])
        block_counts = np.diff(block.indptr)
        target_indices = np.arange(block.nnz) + (write_offsets - block.indptr[:-1]).repeat(block_counts)
        data[target_indices], indices[target_indices] = block.data, block.indices + row_slice.start
        write_offsets = write_offsets + block_counts
    return sparse.csr_array((data, indices, indptr), shape=(n_columns, n_rows))


def validate_sparse_format(block: Any) -> Any:
    """Validate the indices of `block`, a sparse matrix from a file, and return it. SciPy does no bounds checking."""
    block.check_format()
    return block


def iter_transposed_blocks(values: sparse.csr_array) -> Iterator[sparse.csr_array]:
    """Yield the transpose of the canonical CSR matrix `values`, in blocks of consecutive columns of `values`."""
    n_rows, n_columns = values.shape
    step = max(_BLOCK_ENTRIES * n_columns // max(values.nnz, 1), 1)
    starts = values.indptr[:-1].astype(np.int64)
    for first_column in range(0, n_columns, step):
        ends = values.indptr[1:].astype(np.int64)
        _truncate_rows(first_column + step, values.indices, starts, ends)
        indptr = np.append(0, (ends - starts).cumsum())
        source_indices = np.arange(indptr[-1]) + (starts - indptr[:-1]).repeat(ends - starts)
        data, indices = values.data[source_indices], values.indices[source_indices] - first_column
        shape = (min(step, n_columns - first_column), n_rows)
        yield sparse.csc_array((data, indices, indptr.astype(values.indptr.dtype)), shape=shape).tocsr()
        starts = ends


@jit_no_alloc
def _truncate_rows(stop_column: int, indices: Ints, starts: Ints, ends: Ints) -> None:
    """Lower each row's entry in `ends` to its first stored entry with a column index >= `stop_column`."""
    for row in range(len(starts)):
        entry = starts[row]
        while entry < ends[row] and indices[entry] < stop_column:
            entry += 1
        ends[row] = entry
