"""Variance-stabilising transforms. One increasing transform applies to a whole matrix, whichever families win."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from perseo_cv.data.kinds import BINOMIAL, COUNT, POSITIVE, REAL, Kind
from perseo_cv.fitting.observations import Observations
from perseo_cv.learning.subsampling import FeatureBudget, shuffle_features
from perseo_cv.numerics.arrays import Floats, Ints
from perseo_cv.prediction.frozen import compute_mean_offset
from perseo_cv.selection.analysis import Analysis
from perseo_cv.selection.rules import NO_CANDIDATE

SCALE_NAMES = {
    "count": "log2 count",
    "binomial": "log2 odds",
    "positive": "log2 value",
    "unit": "log2 odds",
    "real": "value",
}
# The subsample from which the inverse dispersion is estimated.
_DISPERSION_BUDGET = FeatureBudget(min_features=100, max_features=2000, max_entries=100_000)
_INVERSE_DISPERSION_GRID = 2.0 ** np.arange(-1, 10.1, 0.5)
_MAX_BINS = 10
_MIN_FEATURES_PER_BIN = 5
# Used if there are too few features to show a mean-variance trend: a negative binomial with a dispersion of 0.1.
_DEFAULT_INVERSE_DISPERSION = 10.0


@dataclass(frozen=True)
class Stabiliser:
    """The variance-stabilising transform of one matrix."""

    kind: Kind
    inverse_dispersion: float = 0.0
    """For counts, the mean at which the variance changes from linear to quadratic."""
    finite_range: tuple[float, float] = (0.0, 0.0)
    """For continuous data, the minimum and maximum of the training values that are finite on the stabilised scale."""

    @classmethod
    def from_analysis(cls, analysis: Analysis) -> Self:
        """Estimate the transform from the training samples."""
        kind, study = analysis.study.kind, analysis.study
        if kind is COUNT:
            return cls(kind, inverse_dispersion=_estimate_inverse_dispersion(analysis))
        if not kind.atoms:
            return cls(kind)
        chunks = analysis.workers.split_features(np.arange(len(analysis.features)), len(study.sample_indices))
        observations = (analysis.build_observations(indices).select_samples(study.sample_indices) for indices in chunks)
        ranges = np.vstack([np.hstack(_compute_finite_range(data, kind)) for data in observations])
        low, high = ranges[:, 0].min(), ranges[:, 1].max()
        return cls(kind, finite_range=(low, high) if low <= high else (0.0, 0.0))

    def __call__(self, y: Floats, trials: Floats | None, training: Observations) -> Floats:
        """Transform `y`, given the `training` values of the same features. Counts need not be integers."""
        if self.kind is COUNT:
            return _stabilise_counts(y, self.inverse_dispersion)
        if self.kind is BINOMIAL and trials is not None:
            successes = np.clip(y, 0.0, trials)
            return np.log2((successes + 0.5) / (trials - successes + 0.5))
        if self.kind is REAL:
            return y
        # An exact 0 or 1 has an infinite log or logit. It is mapped one unit beyond the finite training values: those
        # of its feature if that had such a value in training, and otherwise those of the whole matrix.
        low, high = _compute_finite_range(training, self.kind)
        low = np.where((training.y == 0).any(axis=1, keepdims=True) & np.isfinite(low), low, self.finite_range[0])
        high = np.where((training.y == 1).any(axis=1, keepdims=True) & np.isfinite(high), high, self.finite_range[1])
        return np.clip(_apply_log2_link(y, self.kind), low - 1, np.inf if self.kind is POSITIVE else high + 1)


def normalise_by_size_factors(data: Observations, target_offset: Floats | None) -> Floats:
    """Return the values divided by their size factors, relative to the log-scale `target_offset`."""
    return data.y if data.offset is None or target_offset is None else data.y * np.exp(target_offset - data.offset)


def _apply_log2_link(y: Floats, kind: Kind) -> Floats:
    with np.errstate(divide="ignore"):
        return kind.support.link.forward(y) / np.log(2)


def _compute_finite_range(training: Observations, kind: Kind) -> tuple[Floats, Floats]:
    """Return each feature's minimum and maximum finite value on the stabilised scale, both (n_features, 1)."""
    values = _apply_log2_link(normalise_by_size_factors(training, compute_mean_offset(training)), kind)
    is_finite = np.isfinite(values)
    low = values.min(axis=1, keepdims=True, where=is_finite, initial=np.inf)
    return low, values.max(axis=1, keepdims=True, where=is_finite, initial=-np.inf)


def _stabilise_negative_binomial(y: Floats, inverse_dispersion: float) -> Floats:
    """Stabilise a variance proportional to mu (mu + `inverse_dispersion`). For large `y` this tends to log2 y."""
    return 2 * np.log2((np.sqrt(y) + np.sqrt(y + inverse_dispersion)) / 2)


def _stabilise_counts(y: Floats, inverse_dispersion: float) -> Floats:
    """Stabilise counts, linearly between 0 and 1, as the square root's infinite slope at 0 would scatter the zeros."""
    at_zero, at_one = _stabilise_negative_binomial(np.array([0.0, 1.0]), inverse_dispersion)
    above_one = _stabilise_negative_binomial(np.maximum(y, 1.0), inverse_dispersion)
    return np.where(y < 1, at_zero + (at_one - at_zero) * y, above_one)


def _estimate_inverse_dispersion(analysis: Analysis) -> float:
    """Return the grid value under which the residual variance differs least between rare and abundant features.

    Features are drawn with the run's seed and binned by their mean. The objective is the variance, over the bins, of
    the log of the median residual variance.
    """
    study, budget = analysis.study, _DISPERSION_BUDGET
    # Thin the samples until `min_features` features fit in `max_entries`. The step is a ceiling division.
    sample_indices = study.sample_indices[:: -(-len(study.sample_indices) * budget.min_features // budget.max_entries)]
    if len(y := _subsample_abundant_features(analysis, sample_indices)) < 2 * _MIN_FEATURES_PER_BIN:
        return _DEFAULT_INVERSE_DISPERSION
    is_observed = ~np.isnan(y)
    means = np.nansum(y, axis=1, keepdims=True) / np.maximum(is_observed.sum(axis=1, keepdims=True), 1)
    y = np.where(is_observed, y, means)
    basis = np.linalg.qr(study.designs["mu"].matrix[sample_indices])[0]
    bins = np.array_split(np.argsort(means[:, 0], kind="stable"), min(_MAX_BINS, len(y) // _MIN_FEATURES_PER_BIN))

    def compute_heteroscedasticity(inverse_dispersion: float) -> float:
        values = _stabilise_counts(y, inverse_dispersion)
        values -= values.mean(axis=1, keepdims=True)
        variances = np.square(values - (values @ basis) @ basis.T).sum(axis=1) / np.maximum(is_observed.sum(axis=1), 1)
        return np.log([max(np.median(variances[bin_indices]), 1e-12) for bin_indices in bins]).var()

    return float(min(_INVERSE_DISPERSION_GRID, key=compute_heteroscedasticity))


def _subsample_abundant_features(analysis: Analysis, sample_indices: Ints) -> Floats:
    """Return the normalised counts of a subsample of features with mean >= 1. No transform stabilises rarer ones."""
    feature_order, blocks = shuffle_features(analysis.study), [np.empty((0, len(sample_indices)))]
    n_features = _DISPERSION_BUDGET.count_features(len(sample_indices))
    has_winner = analysis.choice.winner[feature_order] != NO_CANDIDATE
    chunks = analysis.workers.split_features(feature_order[has_winner], len(analysis.study.sample_indices))
    for feature_indices in chunks:
        data = analysis.build_observations(feature_indices).select_samples(sample_indices)
        y = normalise_by_size_factors(data, compute_mean_offset(data))
        blocks.append(y[np.nansum(y, axis=1) >= np.maximum((~np.isnan(y)).sum(axis=1), 1)])
        if sum(map(len, blocks)) >= n_features:
            break
    return np.vstack(blocks)[:n_features]
