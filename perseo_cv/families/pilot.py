"""The least-squares pilot fit to the training data, from which families compute their starting values."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from perseo_cv.numerics.arrays import Floats


@dataclass(frozen=True, eq=False)
class Pilot:
    """A least-squares fit on the working scale: log for counts and positive values, logit for proportions.

    Arrays are (n_features, n_samples) and summaries (n_features, 1). Samples of weight 0 hold finite placeholders.
    """

    y: Floats
    trials: Floats | None
    weight: Floats
    """Sample weights, which sum to 1 for each feature."""
    working: Floats
    """y on the working scale, with zero counts shifted so that they are finite on that scale."""
    fitted: Floats
    """The fit to `working`, offset included."""
    min_spread: Floats | float = 1e-6
    """The lower bound of `spread`."""
    n_samples: Floats | None = None
    """The number of samples, if a column can represent several (compressed data)."""

    def average(self, values: Floats) -> Floats:
        """Return the weighted mean of `values` over samples, (n_features, 1)."""
        return np.einsum("fs,fs->f", values, self.weight)[:, None]

    @cached_property
    def single_sample_weight(self) -> Floats:
        """The weight of a single sample: 1 / n_samples."""
        return self.average(self.weight) if self.n_samples is None else 1 / np.maximum(self.n_samples, 1)

    @cached_property
    def spread(self) -> Floats:
        """The standard deviation of the residuals on the working scale."""
        return np.maximum(np.sqrt(self.average(np.square(self.working - self.fitted))), self.min_spread)

    @cached_property
    def zero_fraction(self) -> Floats:
        """The proportion of exact zeros."""
        return self.average((self.y == 0).astype(float))

    @cached_property
    def mean_y(self) -> Floats:
        """The mean of `y`, with a positive lower bound."""
        return np.maximum(self.average(self.y), 1e-3)

    @cached_property
    def log_mean(self) -> Floats:
        """`fitted` for counts or positive values, shifted so that the fitted means sum to the observed total."""
        return self.fitted + np.log(self.mean_y / self.average(np.exp(self.fitted)))

    @cached_property
    def dispersion(self) -> Floats:
        """The overdispersion of counts (their squared CV beyond the Poisson's), with a positive lower bound."""
        mean = np.exp(self.log_mean)
        moment_estimate = self.average(np.square(self.y - mean) - mean) / self.average(np.square(mean))
        # An outlier inflates the moments but hardly the SD of the logs, which bounds the estimate for large counts.
        max_dispersion = 2.0 * np.square(self.spread) + 10.0 * self.zero_fraction + 0.1
        return np.clip(moment_estimate, 0.1 / (1.0 + self.mean_y), max_dispersion)
