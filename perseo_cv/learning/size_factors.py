"""Size factors, estimated by robust quasi-likelihood against a reference that is learned from training samples only.

The reference holds each feature's mean abundance and dispersion. `size_factor_solver` has the estimating equation.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Protocol, Self

import numpy as np
import pandas as pd
from scipy import sparse

from perseo_cv.data.alignment import iter_row_blocks
from perseo_cv.data.dataset import Dataset
from perseo_cv.data.ids import argsort_ids
from perseo_cv.data.kinds import KINDS
from perseo_cv.data.sparse_transpose import iter_transposed_blocks
from perseo_cv.learning.size_factor_solver import (
    ZeroTermQuadrature,
    solve_dense_size_factors,
    solve_sparse_size_factors,
)
from perseo_cv.learning.task_runner import TaskRunner, run_sequentially
from perseo_cv.numerics.arrays import Floats, Ints
from perseo_cv.numerics.compile import jit_cached

# Below this dispersion, Huber's bound would reduce each term of the estimating equation to its sign.
_MIN_DISPERSION = 0.01
# More features or samples would hardly improve the reference.
MAX_REFERENCE_FEATURES = 10_000
_MAX_REFERENCE_SAMPLES = 2_000
# For continuous data. A feature that is often undetected is observed only when high, which would inflate the size
# factors of small samples.
_MIN_DETECTION_RATE = 0.9
# If fewer features reach that rate, this many of the most often detected ones are used.
_MIN_DETECTED_FEATURES = 50
# The largest fraction of a size factor that may depend on the very counts from which the weights were learned.
_MAX_LEVERAGE = 0.02
# This many of the most overdispersed features keep their low weights in any matrix, so that none can dominate.
_N_ALWAYS_DOWNWEIGHTED = 10
# If the median of the features' mean counts is below this, size factors are solved from the non-zero counts alone.
_SPARSE_ABUNDANCE = 0.1
# Each iteration estimates the size factors from the reference, and then the reference from the size factors.
_N_ITERATIONS = 3


class OffsetModel(Protocol):
    """Size factors, as the offsets that a fit needs. The store implements this for results in older formats."""

    depends_on_feature: ClassVar[bool]
    """Whether the offset differs between features, which rules out compressing the samples."""

    @property
    def log_size_factors(self) -> Floats: ...

    def compute_offset(self, y: Floats, feature_indices: Ints, /) -> Floats: ...


class OffsetReference(Protocol):
    """Frozen training statistics, against which the size factors of new samples are estimated."""

    @property
    def method(self) -> str: ...

    def estimate_size_factors(self, dataset: Dataset) -> OffsetModel: ...


@dataclass(frozen=True, eq=False)
class SizeFactors:
    """Each sample's log size factor, centred so that the mean over the training samples is zero."""

    depends_on_feature: ClassVar[bool] = False

    log_size_factors: Floats

    def compute_offset(self, y: Floats, feature_indices: Ints) -> Floats:
        """Return the offset of all features, as (1, n_samples)."""
        return self.log_size_factors[None]


@dataclass(frozen=True, eq=False)
class SizeFactorReference:
    """The reference features, with their mean abundances and dispersions in the training samples."""

    method: ClassVar[str] = "robust quasi-likelihood"

    feature_indices: Ints
    mean_abundances: Floats
    dispersions: Floats
    centre: float = 0.0
    """The mean uncentred log size factor of the training samples."""

    def estimate_size_factors(self, dataset: Dataset) -> SizeFactors:
        """Estimate each sample's size factor from its values alone. `dataset` has the training features, in order."""
        log_size_factors = _estimate_uncentred([self], _SampleMatrix.iter_partitions(dataset))[0]
        return SizeFactors(np.nan_to_num(log_size_factors - self.centre))


def learn_size_factors(
    dataset: Dataset, training_sets: Sequence[Ints], run_tasks: TaskRunner = run_sequentially
) -> Iterator[tuple[SizeFactorReference, SizeFactors]]:
    """Yield, for each of `training_sets`, its reference and the size factors of all samples against that reference."""
    training_matrices = (
        _SampleMatrix.from_dataset(dataset, train[:: math.ceil(len(train) / _MAX_REFERENCE_SAMPLES)])
        for train in training_sets
    )
    tasks = (partial(_learn_reference, matrix, dataset.features) for matrix in training_matrices)
    references: list[SizeFactorReference] = list(run_tasks(tasks, len(training_sets)))
    uncentred = _estimate_uncentred(references, _SampleMatrix.iter_partitions(dataset), run_tasks)
    for train, reference, log_size_factors in zip(training_sets, references, uncentred, strict=True):
        centre = float(np.nanmean(log_size_factors[train])) if len(reference.feature_indices) else 0.0
        yield replace(reference, centre=centre), SizeFactors(np.nan_to_num(log_size_factors - centre))


@dataclass(frozen=True, eq=False)
class _SampleMatrix:
    """The samples `sample_indices` of a dense or CSR matrix of shape (n_samples, n_features), read in blocks."""

    values: Any
    sample_indices: Ints
    is_discrete: bool

    @classmethod
    def from_dataset(cls, dataset: Dataset, sample_indices: Ints) -> Self:
        is_discrete = KINDS[dataset.kind].discrete
        if sparse.issparse(dataset.values):
            return cls(dataset.values[:, sample_indices].T.tocsr(), np.arange(len(sample_indices)), is_discrete)
        return cls(dataset.values.T, sample_indices, is_discrete)

    @classmethod
    def iter_partitions(cls, dataset: Dataset) -> Iterator[Self]:
        """Yield matrices that together hold all samples of `dataset`, in order."""
        for values in iter_transposed_blocks(dataset.values) if sparse.issparse(dataset.values) else [dataset.values.T]:
            yield cls(values, np.arange(values.shape[0]), KINDS[dataset.kind].discrete)

    def iter_blocks(self, feature_indices: Ints) -> Iterator[tuple[slice, Floats]]:
        """Yield slices of the samples with their values. Counts are rounded; other zeros are undetected, so NaN."""
        for block in iter_row_blocks(len(self.sample_indices), len(feature_indices)):
            if sparse.issparse(self.values):
                entries = self.values[block][:, feature_indices].toarray()
            elif self.values.strides[0] < self.values.strides[1]:  # Gathering in memory order is several times faster.
                entries = self.values.T[np.ix_(feature_indices, self.sample_indices[block])].T
            else:
                entries = self.values[self.sample_indices[block]].take(feature_indices, axis=1)
            y = np.ascontiguousarray(entries, dtype=np.float64)
            yield block, np.rint(y, out=y) if self.is_discrete else np.where(y > 0, y, np.nan)

    def estimate_log_size_factors(self, reference: SizeFactorReference) -> Floats:
        """Return the uncentred log size factors, NaN for a sample in which no feature of `reference` is observed."""
        abundances, dispersions = np.array(reference.mean_abundances), np.array(reference.dispersions)
        if not (self.is_discrete and len(abundances) and np.median(abundances) < _SPARSE_ABUNDANCE):
            blocks = self.iter_blocks(reference.feature_indices)
            return np.concatenate(
                [solve_dense_size_factors(y, abundances, dispersions, float(self.is_discrete)) for _, y in blocks]
            )
        order = np.argsort(reference.feature_indices)
        feature_indices = reference.feature_indices[order]
        abundances, dispersions = abundances[order], dispersions[order]
        zero_terms = ZeroTermQuadrature.from_reference(abundances, dispersions)
        csr_blocks = (
            [self.values[:, feature_indices]]
            if sparse.issparse(self.values)
            else (sparse.csr_array(y) for _, y in self.iter_blocks(feature_indices))
        )
        estimates = []
        for block in csr_blocks:
            indptr, indices = block.indptr.astype(np.int64), block.indices.astype(np.int32, copy=False)
            counts = np.rint(block.data, dtype=float)
            estimates.append(solve_sparse_size_factors(indptr, indices, counts, abundances, dispersions, zero_terms))
        return np.concatenate(estimates)


def _estimate_uncentred(
    references: Sequence[SizeFactorReference],
    partitions: Iterable[_SampleMatrix],
    run_tasks: TaskRunner = run_sequentially,
) -> Floats:
    """Return the uncentred log size factors against each of `references`, as (n_references, n_samples)."""
    tasks_by_partition = (
        [partial(matrix.estimate_log_size_factors, reference) for reference in references] for matrix in partitions
    )
    return np.hstack([list(run_tasks(tasks, len(tasks))) for tasks in tasks_by_partition])


def _learn_reference(training_matrix: _SampleMatrix, feature_ids: pd.Index) -> SizeFactorReference:
    feature_indices, abundances = _select_reference_features(training_matrix)
    order = argsort_ids(feature_ids[feature_indices])
    reference = SizeFactorReference(feature_indices[order], abundances[order], np.ones(len(feature_indices)))
    for _ in range(_N_ITERATIONS if len(feature_indices) else 0):
        reference = _refine_reference(reference, training_matrix)
    return reference


def _select_reference_features(matrix: _SampleMatrix) -> tuple[Ints, Floats]:
    """Return the indices and means of the most abundant features. All ties are kept, so feature order has no effect."""
    feature_indices = np.arange(matrix.values.shape[1])
    totals, n_observed = np.zeros((2, len(feature_indices)))
    for _, y in matrix.iter_blocks(feature_indices):
        totals += np.fmax(y, 0).sum(axis=0)
        n_observed += (y >= 0).sum(axis=0)
    is_usable = totals > 0
    if not matrix.is_discrete:
        is_usable &= n_observed >= min(
            _MIN_DETECTION_RATE * len(matrix.sample_indices), _find_nth_largest(n_observed, _MIN_DETECTED_FEATURES)
        )
    means = np.where(is_usable, totals / np.maximum(n_observed, 1), 0)
    feature_indices = feature_indices[is_usable & (means >= _find_nth_largest(means, MAX_REFERENCE_FEATURES))]
    return feature_indices, means[feature_indices]


def _find_nth_largest(values: Floats, rank: int) -> float:
    """Return the `rank`-th largest of `values`, or the smallest if there are fewer."""
    index = max(len(values) - rank, 0)
    return np.partition(values, index)[index]


def _refine_reference(reference: SizeFactorReference, matrix: _SampleMatrix) -> SizeFactorReference:
    """Re-estimate abundances and dispersions by the method of moments, given the size factors against `reference`."""
    log_size_factors = matrix.estimate_log_size_factors(reference)
    size_factors = np.exp(np.nan_to_num(log_size_factors - np.nanmean(log_size_factors)))
    # The counts of shallow samples are noisier.
    sample_weights = np.minimum(size_factors, 1) if matrix.is_discrete else np.ones(len(size_factors))
    sums = np.zeros((6, len(reference.feature_indices)))
    for block, y in matrix.iter_blocks(reference.feature_indices):
        _accumulate_moments(y, size_factors[block], sample_weights[block], sums)
    # A ratio of sums. With the mean of y / size factor, the size factors of communities that have no feature in common
    # would drift apart.
    abundances = sums[0] / sums[1]
    mean, mean_square, mean_inverse_size = sums[3:] / sums[2]
    raw_dispersions = mean_square / mean**2 - 1 - (mean_inverse_size / mean if matrix.is_discrete else 0)
    # No feature gets more weight than the median one, or a few that agree by chance would determine the size factors.
    dispersions = np.maximum(raw_dispersions, max(np.median(raw_dispersions), _MIN_DISPERSION))
    if matrix.is_discrete:
        leverages = np.where(raw_dispersions > 1, raw_dispersions / len(size_factors), 0)
        floor = _find_overdispersion_floor(abundances, dispersions * abundances, leverages)
        dispersions = np.maximum(dispersions, floor / abundances)
    return SizeFactorReference(reference.feature_indices, abundances, dispersions)


def _find_overdispersion_floor(abundances: Floats, overdispersions: Floats, leverages: Floats) -> float:
    """Return a floor for `overdispersions` (variance / mean - 1) that keeps the weights from depending on few samples.

    A taxon that occurs in one sample has a weight of one over its count there, so such taxa would measure the sample's
    richness and not its depth. Below the floor all reads have equal weight, as in a total. It is 0 for most matrices.
    """
    floor, max_floor = 0.0, _find_nth_largest(overdispersions, _N_ALWAYS_DOWNWEIGHTED)
    # The part of a weight that is due to Poisson noise is not learned, so it has no leverage.
    leverages = leverages * overdispersions / (1 + overdispersions)
    while floor < max_floor:
        feature_weights = abundances / (1 + np.maximum(overdispersions, floor))
        if np.average(leverages * (overdispersions > floor), weights=feature_weights) < _MAX_LEVERAGE:
            break
        floor = min(max(1.2 * floor, 0.5), max_floor)
    return floor


@jit_cached
def _accumulate_moments(y: Floats, size_factors: Floats, sample_weights: Floats, sums: Floats) -> None:
    """Add to `sums`, (6, n_features): y and the size factor s, then with weights 1, y / s, (y / s)^2 and 1 / s."""
    for sample in range(len(size_factors)):
        size_factor, weight, inverse_size = size_factors[sample], sample_weights[sample], 1 / size_factors[sample]
        for feature in range(y.shape[1]):
            value = y[sample, feature]
            if value >= 0:
                scaled = value * inverse_size
                sums[0, feature] += value
                sums[1, feature] += size_factor
                sums[2, feature] += weight
                sums[3, feature] += weight * scaled
                sums[4, feature] += weight * scaled * scaled
                sums[5, feature] += weight * inverse_size
