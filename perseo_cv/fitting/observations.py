"""The values, offsets and designs of a subset of features and samples, and their encoding as kernel input."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from perseo_cv.design.terms import ModelMatrix
from perseo_cv.distributions.scaling import Scaling
from perseo_cv.families.links import IDENTITY
from perseo_cv.families.supports import Support
from perseo_cv.fitting.candidate import Transform
from perseo_cv.fitting.detection import CensoredEntries
from perseo_cv.numerics.arrays import Bools, Floats, Ints
from perseo_cv.numerics.reductions import compute_mean_and_sd


class KernelInput(NamedTuple):
    """Values encoded for a family's kernel, by feature and sample."""

    z: Floats
    trials_or_width: Floats
    """The trials of a binomial family, or the width of the interval that represents a rounded count."""
    in_support: Bools
    """False where the value is missing or has no density. The other fields are arbitrary there."""


class CompressedRows(NamedTuple):
    """The frequency weights of compressed data, in which a few weighted rows replace many single cells."""

    weight: Floats  # (n_features, n_rows): the number of cells that a row represents, not necessarily an integer.
    frequency: Floats  # (n_rows,): the stratum's cells divided equally among its rows, for all features alike.
    sample_indices: Ints  # (n_rows,): the index of one cell of the row's stratum.


@dataclass(frozen=True, eq=False)
class Observations:
    """The data that a fit or a prediction reads. If `compressed` is set, the sample axis holds its rows."""

    y: Floats  # (n_features, n_samples), NaN where missing.
    trials: Floats | None
    offset: Floats | None  # On the log scale. It may have one row for all features.
    designs: Mapping[str, ModelMatrix]
    undetected: CensoredEntries | None = None
    """The missing entries that are treated as left-censored."""
    compressed: CompressedRows | None = None

    def apply_weights(self, values: np.ndarray) -> np.ndarray:
        """Multiply each of `values` by the number of samples that it represents."""
        if self.compressed is None:
            return values
        with np.errstate(invalid="ignore"):
            return np.where(self.compressed.weight > 0, values * self.compressed.weight, 0.0)

    def count_samples(self, mask: Bools) -> Ints:
        """Count, by feature, the samples that the entries in `mask` represent."""
        return np.rint(self.apply_weights(mask).sum(axis=1)).astype(int)

    def weight_for_projection(self, values: Floats) -> Floats:
        """Reweight `values` for `Basis.project`, which weights a compressed row equally for all features."""
        return values if self.compressed is None else self.apply_weights(values) / self.compressed.frequency

    @property
    def observed_or_censored(self) -> Bools:
        """The mask of the entries that have a value or are undetected."""
        return ~np.isnan(self.y) if self.undetected is None else ~np.isnan(self.y) | self.undetected.mask

    def select_entries(self, mask: Bools) -> Self:
        """Return a copy in which every entry outside `mask` is missing, and not undetected."""
        undetected = self.undetected and replace(self.undetected, mask=self.undetected.mask & mask)
        return replace(self, y=np.where(mask, self.y, np.nan), undetected=undetected)

    def select_samples(self, sample_indices: Ints) -> Self:
        trials, offset = (
            None if array is None else array.take(sample_indices, axis=1) for array in (self.trials, self.offset)
        )
        designs = {name: design.select_samples(sample_indices) for name, design in self.designs.items()}
        compressed = self.compressed and CompressedRows._make(
            array.take(sample_indices, axis=-1) for array in self.compressed
        )
        return replace(
            self,
            y=self.y.take(sample_indices, axis=1),
            trials=trials,
            offset=offset,
            designs=designs,
            undetected=self.undetected and self.undetected.select_samples(sample_indices),
            compressed=compressed,
        )

    def select_features(self, feature_indices: Ints) -> Self:
        trials, offset = (
            array if array is None or len(array) == 1 else array[feature_indices]
            for array in (self.trials, self.offset)
        )
        designs = {name: design.select_features(feature_indices) for name, design in self.designs.items()}
        undetected = self.undetected and self.undetected.select_features(feature_indices)
        compressed = self.compressed and self.compressed._replace(weight=self.compressed.weight[feature_indices])
        return replace(
            self,
            y=self.y[feature_indices],
            trials=trials,
            offset=offset,
            designs=designs,
            undetected=undetected,
            compressed=compressed,
        )

    def compute_mean_abundance(self, support: Support, mask: Bools) -> Floats:
        """Return each feature's mean over the samples in `mask`, on the scale of `support.link`, at size factor 1."""
        y, link = self.y, support.link
        with np.errstate(all="ignore"):
            size_factors = np.ones((1, y.shape[1])) if self.offset is None else np.exp(self.offset)
            if not support.discrete:
                on_link_scale = link.forward(y / size_factors)
                return np.nan_to_num(compute_mean_and_sd(on_link_scale, mask & np.isfinite(on_link_scale))[0][:, 0])
            mask = mask & ~np.isnan(y)
            exposure = size_factors if self.trials is None else self.trials
            total, exposure = (self.apply_weights(np.where(mask, values, 0.0)).sum(axis=1) for values in (y, exposure))
            # A pseudocount of 0.5 keeps the link finite for an all-zero feature.
            return np.nan_to_num(link.forward((total + 0.5) / (exposure + (self.trials is not None))), posinf=0.0)

    def encode_point_masses(self, mass_points: tuple[float, ...]) -> Floats:
        """Return k where `y` equals the k-th of `mass_points`, counting from 1, and 0 elsewhere."""
        return sum(((self.y == point) * float(k) for k, point in enumerate(mass_points, 1)), np.zeros_like(self.y))

    def build_scaling(self, transform: Transform, origin: Floats, unit: Floats) -> Scaling:
        """Return the map from y to z in these samples. `origin` and `unit` are those at size factor 1."""
        size_factors = np.exp(self.offset) if transform.divides_by_size_factor and self.offset is not None else 1.0
        return Scaling(transform.link, origin * size_factors, unit * size_factors)

    def get_mu_offset(self, transform: Transform) -> Floats:
        """Return the offset of mu's predictor, which is zero if `transform` divides the values by size factors."""
        return (
            np.zeros((1, self.y.shape[1])) if transform.divides_by_size_factor or self.offset is None else self.offset
        )

    def to_kernel_input(self, transform: Transform, scaling: Scaling) -> KernelInput:
        """Encode `y` for a kernel. A rounded count becomes the upper end and the width of its interval."""
        y = self.y
        unused = np.zeros((1, y.shape[1]))
        if transform.family_support.discrete:
            return KernelInput(y, unused if self.trials is None else self.trials, y >= 0)
        low, high = transform.family_support.link.domain
        with np.errstate(all="ignore"):
            if not transform.rounded:
                z = scaling.to_z(y)
                in_support = (z > low) & (z < high)
                for atom in transform.atoms:
                    in_support &= y != atom
                return KernelInput(z, unused, in_support)
            # The width is computed directly: for a count of 3e9, the difference of the ends has only five digits.
            upper = scaling.to_z(y + 0.5)
            width = (1.0 if transform.link == IDENTITY else np.log1p(1 / (y - 0.5))) / scaling.unit
            if math.isfinite(high):
                upper, width = np.minimum(upper, high), width - np.maximum(upper - high, 0.0)
            is_lowest_interval = (y == 0) | (upper - width <= low) if math.isfinite(low) else y == 0
            width = np.where(is_lowest_interval, np.inf, width)
            return KernelInput(upper, width, (upper > low) & (width > 0))
