"""Expensive terms that depend only on a scale or shape parameter.

These parameters are constant within most blocks, and the terms are then computed once. They are kept in the block's
first output rows until the kernel outputs overwrite them.
"""

from collections.abc import Callable

from perseo_cv.families.kernel import OUT, ROW, SIGMA, Block, store
from perseo_cv.numerics.compile import jit_inline, jit_inline_ir
from perseo_cv.numerics.elementary import exp
from perseo_cv.numerics.special import compute_stirling_remainder

# A function's value and its first two derivatives.
Terms = tuple[float, float, float]


@jit_inline
def compute_gamma_terms(shape: float) -> Terms:
    """Return the parts of -log Gamma(a) and its derivatives that do not cancel in a density, for a = `shape`.

    These are minus Stirling's remainder, a (log a - digamma(a)) and a^2 trigamma(a) - a. They tend to 0, 1/2 and 1/2.
    """
    remainder, slope, curvature = compute_stirling_remainder(shape)
    return -remainder, 0.5 - shape * slope, 0.5 + shape * shape * curvature


@jit_inline
def is_constant(block: Block, row: int, n: int) -> bool:
    """Return whether the first `n` values of the row at offset `row` are all equal. False if `n` is 0."""
    n_different = 0
    for i in range(n):
        n_different += block[row + i] != block[row]
    return n > 0 and n_different == 0


@jit_inline
def count_less_equal(block: Block, row: int, n: int, limit: float) -> int:
    """Count the values <= `limit` among the first `n` of the row at offset `row`."""
    count = 0
    for i in range(n):
        count += block[row + i] <= limit
    return count


@jit_inline_ir
def store_terms(
    block: Block, n: int, is_shared: bool, compute_terms: Callable[[Block, int], tuple[float, ...]]
) -> None:
    """Store `compute_terms(block, i)` for each observation. With `is_shared`, compute them for the first only."""
    if is_shared:
        shared_terms = compute_terms(block, 0)
        for i in range(n):
            store(block, i, shared_terms)
    else:
        for i in range(n):
            store(block, i, compute_terms(block, i))


@jit_inline
def _compute_inverse_sigma(block: Block, i: int) -> tuple[float]:
    return (exp(-block[SIGMA + i]),)


@jit_inline
def store_inverse_sigma(block: Block, n: int) -> None:
    """Store 1 / sigma in the first output row, for a sigma with the log link."""
    store_terms(block, n, is_constant(block, SIGMA, n), _compute_inverse_sigma)


@jit_inline
def load_three_terms(block: Block, i: int) -> Terms:
    """Return the first three output rows of observation `i`."""
    return block[OUT + i], block[OUT + ROW + i], block[OUT + 2 * ROW + i]


@jit_inline
def load_six_terms(block: Block, i: int) -> tuple[float, float, float, float, float, float]:
    """Return the first six output rows of observation `i`: six terms, or the kernel outputs for two parameters."""
    return (*load_three_terms(block, i), *load_three_terms(block, i + 3 * ROW))
