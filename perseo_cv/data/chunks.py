"""Access to a matrix, with its trials and offsets, in chunks of features."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from perseo_cv.data.alignment import BLOCK_ENTRIES, copy_broadcastable_rows, copy_dense_rows, iter_row_blocks
from perseo_cv.data.dataset import Dataset
from perseo_cv.data.kinds import COUNT, KINDS, Kind


@dataclass(frozen=True, eq=False)
class Chunk:
    """A subset of features. `y` and `trials` are float64 (n_features, n_samples), and `y` is NaN where missing."""

    y: np.ndarray
    trials: np.ndarray | None
    feature_indices: np.ndarray  # The features' indices in the dataset.
    user_offset: np.ndarray | None = None

    def select_features(self, indices: np.ndarray) -> Chunk:
        """Select the features at `indices`, which are relative to this chunk."""
        trials = None if self.trials is None else self.trials[indices]
        offset = None if self.user_offset is None else copy_broadcastable_rows(self.user_offset, indices)
        return Chunk(self.y[indices], trials, self.feature_indices[indices], offset)


@dataclass(frozen=True, eq=False)
class SparseChunk:
    """A subset of features of a count matrix without missing values, in CSR format."""

    counts: sparse.csr_array
    feature_indices: np.ndarray  # The features' indices in the dataset.
    strata: np.ndarray  # Each sample's stratum. Samples in one stratum have the same covariates and group.
    user_offset: np.ndarray | None  # (1, n_samples)

    def select_features(self, indices: np.ndarray) -> SparseChunk:
        """Select the features at `indices`, which are relative to this chunk."""
        if len(indices) == len(self.feature_indices):
            return self
        return replace(self, counts=self.counts[indices], feature_indices=self.feature_indices[indices])


@dataclass(frozen=True, eq=False)
class Assay:
    """A dataset with the user's trials and offsets, each None, (1, n_samples) or (n_features, n_samples)."""

    dataset: Dataset
    trials: Any
    user_offset: Any
    detection_limits: np.ndarray | None = field(default=None, kw_only=True)
    """Each feature's detection limit: NaN if it has none, and inf if the limit is unknown."""

    @property
    def kind(self) -> Kind:
        return KINDS[self.dataset.kind]

    def iter_chunks(self) -> Iterator[Chunk]:
        """Yield all features in order, in chunks of about `BLOCK_ENTRIES` entries."""
        n_features, n_samples = self.dataset.values.shape
        feature_indices, step = np.arange(n_features), max(BLOCK_ENTRIES // n_samples, 1)
        return (self.get_chunk(feature_indices[start : start + step]) for start in range(0, n_features, step))

    def get_chunk(self, feature_indices: np.ndarray) -> Chunk:
        """Return the features at `feature_indices` as a dense chunk, with counts rounded and undetected values NaN."""
        feature_indices = np.asarray(feature_indices, dtype=np.intp)
        y, trials = copy_dense_rows(self.dataset.values, feature_indices), None
        if self.kind is COUNT and self.dataset.values.dtype.kind == "f":
            np.rint(y, out=y)
        if self.dataset.zero_is_missing:
            y[y == 0] = np.nan
        if self.detection_limits is not None:
            limits = self.detection_limits[feature_indices, None]
            y[(y <= limits) & np.isfinite(limits)] = np.nan
        if self.trials is not None:
            trials = np.broadcast_to(copy_broadcastable_rows(self.trials, feature_indices), y.shape).copy()
            trials = np.nan_to_num(trials, copy=False)
            y[trials == 0] = np.nan
        return Chunk(y, trials, feature_indices, self.get_user_offset(feature_indices))

    def get_user_offset(self, feature_indices: np.ndarray) -> np.ndarray | None:
        """Return the user's offsets for `feature_indices`, with 0 in place of non-finite values."""
        if self.user_offset is None:
            return None
        offset = copy_broadcastable_rows(self.user_offset, feature_indices)
        return np.nan_to_num(offset, copy=False, posinf=0, neginf=0)

    def get_sparse_counts(self, feature_indices: np.ndarray | slice) -> sparse.csr_array:
        """Return the rounded counts of `feature_indices` as a CSR array without stored zeros."""
        counts = sparse.csr_array(self.dataset.values[feature_indices]).astype(np.float64)
        np.rint(counts.data, out=counts.data)
        counts.eliminate_zeros()
        return counts

    @cached_property
    def count_summary(self) -> tuple[np.ndarray, np.ndarray]:
        """Each feature's number of non-zero counts, and its maximum count, which is NaN if any count is missing."""
        values = self.dataset.values
        n_features, n_samples = values.shape
        n_non_zero, max_counts = np.zeros(n_features, int), np.zeros(n_features)
        entries_per_feature = values.nnz // n_features + 1 if sparse.issparse(values) else n_samples
        for feature_slice in iter_row_blocks(n_features, entries_per_feature):
            counts = self.get_sparse_counts(feature_slice)
            n_non_zero[feature_slice] = np.diff(counts.indptr)
            has_counts = n_non_zero[feature_slice] > 0
            max_counts[feature_slice][has_counts] = np.maximum.reduceat(counts.data, counts.indptr[:-1][has_counts])
        return n_non_zero, max_counts
