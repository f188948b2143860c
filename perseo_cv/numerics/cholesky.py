"""Newton steps and inverses for small symmetric matrices that may be singular or indefinite."""

import numpy as np

from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.compile import jit_inline, jit_no_alloc
from perseo_cv.numerics.elementary import log
from perseo_cv.numerics.simd import (
    LANES,
    allocate_aligned_zeros,
    broadcast_scalar,
    gather_vector,
    load_vector,
    scatter_vector,
    store_vector,
)

# A pivot within these tolerances of zero is rounding error: the objective is flat in that direction. The first is
# relative to the diagonal entry.
_RELATIVE_PIVOT_TOLERANCE = 1e-13
_ABSOLUTE_PIVOT_TOLERANCE = 1e-12
# A pivot below this indicates a saddle point, and not rounding error in a flat direction.
_SADDLE_PIVOT = -1e-6


@jit_inline
def solve_newton_step(information: Floats, gradient: Floats, step: Floats) -> tuple[float, bool]:
    """Solve `information @ step = gradient` by L D L' factorisation, with |D| for D to ensure an ascent direction.

    Reads and overwrites the lower triangle of `information`, and writes `step`. Returns the squared Newton decrement
    `gradient @ step`, and whether the objective is concave (no pivot is clearly negative).
    """
    size = len(gradient)
    is_concave = True
    for row in range(size):
        for column in range(row):
            for k in range(column):
                information[row, column] -= information[row, k] * information[column, k]
        pivot = information[row, row]
        min_pivot = _RELATIVE_PIVOT_TOLERANCE * abs(pivot) + _ABSOLUTE_PIVOT_TOLERANCE
        forward_solution = gradient[row]
        for k in range(row):
            factor = information[row, k] * information[k, k]
            pivot -= factor * information[row, k]
            information[row, k] = factor
            forward_solution -= factor * step[k]
        is_concave = is_concave and pivot > _SADDLE_PIVOT - min_pivot
        information[row, row] = 1.0 / (pivot if abs(pivot) > min_pivot else min_pivot)
        step[row] = forward_solution
    decrement = 0.0
    for row in range(size - 1, -1, -1):
        solution = step[row] * abs(information[row, row])
        decrement += solution * step[row]
        for k in range(row + 1, size):
            solution -= information[k, row] * step[k]
        step[row] = solution
    return decrement, is_concave


def invert_with_min_pivot(information: Floats, min_pivot: Floats) -> tuple[Floats, Floats]:
    """Return the inverse and log determinant of each matrix, modified to be positive definite if necessary.

    `information` is (n_matrices, size, size), and only its lower triangles are read. The sweep operator (Goodnight
    1979, Am Stat 33:149) has the same pivots as the L D L' factorisation. Each pivot is replaced by its absolute value,
    or by its entry in `min_pivot`, (n_matrices, size), if that is larger.
    """
    size, inverse, log_determinant = information.shape[1], np.empty(information.shape), np.zeros(len(information))
    scratch = allocate_aligned_zeros((size * (size + 1) // 2 + size + 1) * LANES)
    _invert_matrices(
        np.ascontiguousarray(information), np.ascontiguousarray(min_pivot), inverse, log_determinant, scratch
    )
    return inverse, log_determinant


@jit_inline
def _get_packed_offset(row: int, column: int) -> int:
    """Return the offset of an entry in a packed lower triangle that holds one matrix per SIMD lane."""
    return ((max(row, column) * (max(row, column) + 1) >> 1) + min(row, column)) * LANES


@jit_no_alloc
def _invert_matrices(
    matrices: Floats, min_pivot: Floats, inverses: Floats, log_determinant: Floats, scratch: Floats
) -> None:
    """Invert LANES matrices at a time, one per SIMD lane."""
    size = matrices.shape[1]
    inv_pivot = scratch[:LANES]
    pivot_column = scratch[LANES : (size + 1) * LANES]
    triangle = scratch[(size + 1) * LANES :]
    for start in range(0, len(matrices), LANES):
        n_lanes, batch, batch_inverses = min(LANES, len(matrices) - start), matrices[start:], inverses[start:]
        for row in range(size):
            for column in range(row + 1):
                store_vector(
                    triangle,
                    _get_packed_offset(row, column),
                    gather_vector(batch, row * size + column, size * size, n_lanes),
                )
        batch_log_determinants, batch_min_pivots = log_determinant[start:], min_pivot[start:]
        for k in range(size):
            pivots = triangle[_get_packed_offset(k, k) :]
            for lane in range(n_lanes):
                inv_pivot[lane] = max(abs(pivots[lane]), batch_min_pivots[lane, k])
            for lane in range(n_lanes):
                batch_log_determinants[lane] += log(inv_pivot[lane])
                inv_pivot[lane] = 1.0 / inv_pivot[lane]
            _sweep_pivot(triangle, k, pivot_column, inv_pivot)
        for row in range(size):
            for column in range(size):
                entries = broadcast_scalar(-1.0) * load_vector(triangle, _get_packed_offset(row, column))
                scatter_vector(batch_inverses, row * size + column, size * size, n_lanes, entries)


@jit_inline
def _sweep_pivot(triangle: Floats, k: int, pivot_column: Floats, inv_pivot: Floats) -> None:
    """Apply the sweep operator to pivot `k`. After all pivots are swept, `triangle` holds minus the inverse."""
    size, factor = len(pivot_column) // LANES, broadcast_scalar(-1.0) * load_vector(inv_pivot, 0)
    for row in range(size):
        store_vector(pivot_column, row * LANES, load_vector(triangle, _get_packed_offset(row, k)))
    for row in range(size):
        start, multiple = _get_packed_offset(row, 0), factor * load_vector(pivot_column, row * LANES)
        for i in range(0, (row + 1) * LANES, LANES):
            store_vector(
                triangle, start + i, load_vector(triangle, start + i) + multiple * load_vector(pivot_column, i)
            )
    for row in range(size):
        store_vector(
            triangle, _get_packed_offset(row, k), load_vector(inv_pivot, 0) * load_vector(pivot_column, row * LANES)
        )
    store_vector(triangle, _get_packed_offset(k, k), factor)
