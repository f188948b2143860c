"""Summaries of a dense or CSR matrix, computed in blocks to bound memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from perseo_cv.numerics.arrays import Floats

BLOCK_ENTRIES = 1 << 16  # Temporaries with this many entries fit in the CPU cache.
# Estimated counts (salmon, RSEM) have a larger fraction of integers than this, and continuous data a far smaller one.
MIN_INTEGER_FRACTION = 0.3


@dataclass(frozen=True)
class ValueSummary:
    """Counts and range of the observed (non-NaN) entries of a matrix."""

    n_observed: int
    n_zeros: int
    n_non_integers: int
    minimum: float
    maximum: float

    @property
    def n_non_zeros(self) -> int:
        return self.n_observed - self.n_zeros

    @property
    def integer_fraction(self) -> float:
        """The fraction of the non-zero values that are integers."""
        return 1 - self.n_non_integers / max(self.n_non_zeros, 1)

    @property
    def is_count_like(self) -> bool:
        """Whether enough values are integers for the matrix to be counts, some of which may be estimated."""
        return self.integer_fraction >= MIN_INTEGER_FRACTION

    @property
    def is_proportion(self) -> bool:
        """Whether all values are in [0, 1] and some are in (0, 1), which excludes counts."""
        return self.minimum >= 0 and self.maximum <= 1 and self.n_non_integers > 0


def summarise_values(values: Any) -> ValueSummary:
    """Summarise the dense or CSR matrix `values` without allocating a temporary of its size."""
    n_observed = values.shape[0] * values.shape[1]
    n_zeros = 0 if isinstance(values, np.ndarray) else n_observed - len(values.data)
    minimum, maximum = (0.0, 0.0) if n_zeros else (np.nan, np.nan)
    n_non_integers = 0
    for block in _iter_stored_blocks(values):
        n_zeros += int(np.count_nonzero(block == 0))
        minimum = np.fmin(minimum, float(np.fmin.reduce(block, axis=None)))
        maximum = np.fmax(maximum, float(np.fmax.reduce(block, axis=None)))
        if block.dtype.kind == "f":
            n_observed -= int(np.count_nonzero(np.isnan(block)))
            n_non_integers += int(np.count_nonzero(np.floor(block) < block))
    return ValueSummary(n_observed, n_zeros, n_non_integers, float(minimum), float(maximum))


def count_above(values: Any, threshold: float) -> int:
    """Count the entries of `values` above `threshold`, which must be >= 0 because unstored zeros are skipped."""
    return sum(int(np.count_nonzero(block > np.float64(threshold))) for block in _iter_stored_blocks(values))


def compute_sample_totals(values: Any, transform: Callable[[Floats], Floats] | None = None) -> Floats:
    """Return the sum of each sample's observed values, after applying `transform` if it is not None."""
    totals = np.zeros(values.shape[1])
    for _, block in iter_zero_filled_blocks(values, transform):
        totals += block.sum(axis=0)
    return totals


def iter_zero_filled_blocks(
    values: Any, transform: Callable[[Floats], Floats] | None = None
) -> Iterator[tuple[slice, Any]]:
    """Yield slices of features, each with a float64 copy of its values in which NaN is 0. Sparse input stays sparse.

    `transform` is applied elementwise, and must map 0 to 0.
    """
    step = max(1, BLOCK_ENTRIES * values.shape[0] // max(values.size, 1))
    for start in range(0, values.shape[0], step):
        block = values[start : start + step].astype(np.float64)
        entries = block.data if sparse.issparse(block) else block
        entries[np.isnan(entries)] = 0
        if transform is not None:
            entries[...] = transform(entries)
        yield slice(start, start + step), block


def _iter_stored_blocks(values: Any) -> Iterator[np.ndarray]:
    """Yield the stored entries of a dense or CSR matrix in blocks, in memory order."""
    if not isinstance(values, np.ndarray):
        values = values.data[:, None]
    elif values.strides[0] < values.strides[1]:
        values = values.T
    step = max(1, BLOCK_ENTRIES // values.shape[1])
    for start in range(0, len(values), step):
        yield values[start : start + step]
