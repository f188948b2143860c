"""Sequencing depth as a covariate of the hurdle test. A sample with greater depth has fewer zeros."""

from dataclasses import replace

import numpy as np

from perseo_cv.design.absorbed import build_basis
from perseo_cv.design.basis import MissingnessPatterns
from perseo_cv.design.contrasts import Hypothesis
from perseo_cv.fitting.observations import CompressedRows, Observations
from perseo_cv.inference.statistics import Comparison
from perseo_cv.numerics.arrays import Floats, Ints

# Depth becomes a covariate if the log size factors have at least this standard deviation along the tested term. Two
# equal groups then differ in depth by a fifth.
_MIN_DEPTH_SD = 0.1
# The spacing h of the grid of log size factors. Linear binning keeps their mean, and adds h^2 / 6 to their variance.
_GRID_SPACING = 0.01
# The frequency of a grid point without cells. It must be positive, because a projection divides by it.
_EMPTY_FREQUENCY = 1e-9


def is_depth_confounded(hypothesis: Hypothesis, log_size_factors: Floats) -> bool:
    """Return whether `log_size_factors` vary with the term that `hypothesis` tests."""
    log_depth = log_size_factors - log_size_factors.mean()
    patterns = MissingnessPatterns.create_complete(len(log_depth))
    full_residuals, null_residuals = (
        build_basis(replace(design, hidden_factors=None), patterns).compute_residuals(log_depth[None])
        for design in (hypothesis.full_design, hypothesis.null_design)
    )
    return bool(np.std(full_residuals - null_residuals) >= _MIN_DEPTH_SD)


def add_depth_covariate(
    data: Observations, comparison: Comparison, log_size_factors: Floats
) -> tuple[Observations, Comparison]:
    """Add `log_size_factors`, one for each column of `data.y`, to mu's design and to the hypothesis."""
    hypothesis, log_depth = comparison.hypothesis, log_size_factors - comparison.log_size_factors.mean()
    rows = None if hypothesis.contrast_rows is None else np.column_stack([hypothesis.contrast_rows, np.zeros(2)])
    design, null_design = (
        replace(matrix, values=np.column_stack([matrix.values, log_depth]), terms=())
        for matrix in (data.designs["mu"], hypothesis.null_design)
    )
    hypothesis = replace(hypothesis, full_design=design, null_design=null_design, contrast_rows=rows)
    return replace(data, designs={**data.designs, "mu": design}), replace(comparison, hypothesis=hypothesis)


def build_presence_data(
    membership: Floats, data: Observations, comparison: Comparison
) -> tuple[Observations, Comparison]:
    """Return the inputs of a logistic regression of `membership`, with depth as a covariate if it is confounded."""
    designs = {**data.designs, "mu": data.designs[comparison.design_name]}
    binary = Observations(membership, np.ones_like(data.y), None, designs, compressed=data.compressed)
    if not comparison.is_depth_confounded:
        return binary, comparison
    if data.compressed is None:
        return add_depth_covariate(binary, comparison, comparison.log_size_factors)
    assert data.offset is not None
    return add_depth_covariate(*_bin_by_depth(binary, data.offset, comparison))


def count_binned_rows(comparison: Comparison) -> int:
    """Return the number of rows that `build_presence_data` bins compressed data into, or 0 if it does not bin them."""
    if comparison.strata is None or not comparison.is_depth_confounded:
        return 0
    return (int(comparison.strata.max()) + 1) * len(_build_grid(comparison.log_size_factors))


def _build_grid(log_size_factors: Floats) -> Floats:
    return np.arange(log_size_factors.min(), log_size_factors.max() + 2 * _GRID_SPACING, _GRID_SPACING)


def _bin_by_depth(
    binary: Observations, offset: Floats, comparison: Comparison
) -> tuple[Observations, Comparison, Floats]:
    """Move compressed rows to a grid of log size factors. Return the new inputs, and each new row's log size factor.

    Each feature's rows have their own `offset`, but a design is shared by all features. Linear binning keeps the
    sufficient statistics of the logistic regression exactly: each stratum's sums of y and of y times the offset.
    """
    assert binary.compressed is not None and comparison.strata is not None
    compressed, cell_offsets = binary.compressed, comparison.log_size_factors
    grid = _build_grid(cell_offsets)
    row_strata = comparison.strata[compressed.sample_indices]
    frequency = _bin_linearly(np.ones((1, len(cell_offsets))), cell_offsets[None], comparison.strata, grid)[0]
    weight = _bin_linearly(compressed.weight, offset, row_strata, grid)
    total = _bin_linearly(binary.apply_weights(binary.y), offset, row_strata, grid)
    y = np.divide(total, weight, out=np.zeros_like(total), where=weight > 0)

    # A grid point takes its design row from the first compressed row of its stratum.
    source_rows = np.unique(row_strata, return_index=True)[1].repeat(len(grid))
    designs = {name: design.select_samples(source_rows) for name, design in binary.designs.items()}
    rows = CompressedRows(weight, np.maximum(frequency, _EMPTY_FREQUENCY), compressed.sample_indices[source_rows])
    binned = Observations(y, np.ones_like(y), None, designs, compressed=rows)
    return binned, comparison.to_compressed(source_rows), np.resize(grid, len(source_rows))


def _bin_linearly(values: Floats, offset: Floats, strata: Ints, grid: Floats) -> Floats:
    """Split each of `values` between the two points of `grid` around its `offset`, and sum by stratum and point.

    `values` and `offset` are (n_features, n_rows), and the result is (n_features, n_strata * len(grid)).
    """
    n_features, n_bins = len(values), (strata.max() + 1) * len(grid)
    coordinate = np.clip((offset - grid[0]) / _GRID_SPACING, 0, len(grid) - 1)
    lower_point = np.minimum(coordinate.astype(int), len(grid) - 2)
    upper_fraction = coordinate - lower_point
    lower_bin = (np.arange(n_features)[:, None] * n_bins + strata * len(grid) + lower_point).ravel()
    sums = np.bincount(lower_bin, (values * (1 - upper_fraction)).ravel(), n_features * n_bins)
    sums += np.bincount(lower_bin + 1, (values * upper_fraction).ravel(), n_features * n_bins)
    return sums.reshape(n_features, n_bins)
