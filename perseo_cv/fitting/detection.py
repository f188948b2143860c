"""Undetected (left-censored) entries, and their mechanism: a probit detection curve or a known limit of detection."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy import special

from perseo_cv.numerics.arrays import Bools, Floats, Ints


@dataclass(frozen=True)
class DetectionCurve:
    """A probit curve: P(detected | x) = max_probability Phi((x - midpoint) / width), with x on the kind's link scale.

    The fields are saved in this order.
    """

    midpoint: float
    width: float
    max_probability: float
    correlation: float
    """The beta-binomial correlation of non-detection between two entries of a feature, given its mean abundance."""

    def compute_detection_probability(self, x: Floats, sd: Floats | float = 0.0) -> Floats:
        """Return the probability of detecting a value that is normal with mean `x` and standard deviation `sd`."""
        return self.max_probability * special.ndtr((x - self.midpoint) / np.hypot(self.width, sd))

    def compute_log_run_probability(
        self, probability: Floats, n_entries: Floats | Ints, n_opposite: Floats | Ints | float = 0.0
    ) -> Floats:
        """Return the beta-binomial log probability that `n_entries` in a row have the same outcome.

        `probability` is that outcome's marginal probability. The result is conditional on `n_opposite` earlier entries
        with the opposite outcome.
        """
        concentration = 1 / self.correlation - 1
        shape = np.maximum(probability * concentration, 1e-300)
        return (
            special.gammaln(shape + n_entries)
            - special.gammaln(shape)
            - special.gammaln(concentration + n_opposite + n_entries)
            + special.gammaln(concentration + n_opposite)
        )


@dataclass(frozen=True, eq=False)
class CensoredEntries:
    """The missing entries that are treated as left-censored."""

    mask: Bools  # (n_features, n_samples)
    mechanism: DetectionCurve | Floats
    """A detection curve, or each feature's known limit of detection, (n_features, 1)."""

    def select_samples(self, sample_indices: Ints) -> Self:
        return replace(self, mask=self.mask.take(sample_indices, axis=1))

    def select_features(self, feature_indices: Ints) -> Self:
        mechanism = self.mechanism if isinstance(self.mechanism, DetectionCurve) else self.mechanism[feature_indices]
        return replace(self, mask=self.mask[feature_indices], mechanism=mechanism)
