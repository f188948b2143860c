"""Reproducible subsamples of the features, for estimates that do not need the whole matrix."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from perseo_cv.fitting.observations import Observations
from perseo_cv.numerics.arrays import Bools, Ints
from perseo_cv.status import Status, select_first_status
from perseo_cv.study.study import Study


@dataclass(frozen=True, kw_only=True)
class FeatureBudget:
    """The size of a subsample: as many features as fit in `max_entries` matrix entries, within the two limits.

    `min_features` takes precedence over `max_entries`. A `max_features` of None sets no upper limit.
    """

    min_features: int
    max_features: int | None
    max_entries: int

    def count_features(self, n_samples: int) -> int:
        """Return the size of the subsample for features with `n_samples` values each."""
        n_features = max(self.max_entries // n_samples, self.min_features)
        return n_features if self.max_features is None else min(n_features, self.max_features)

    def draw_subsample(self, feature_order: Ints, n_samples: int) -> Ints:
        """Return as many leading indices of `feature_order`, from `shuffle_features`, as the budget allows."""
        return feature_order[: self.count_features(n_samples)]


# More features hardly change the priors. With many samples the priors matter less, so fewer features suffice.
_PRIOR_BUDGET = FeatureBudget(min_features=16, max_features=400, max_entries=400_000)


def shuffle_features(study: Study) -> Ints:
    """Return a permutation of the feature indices that depends only on the seed and the feature ids."""
    id_hashes = pd.util.hash_array(study.dataset.features.to_numpy(object), categorize=False)
    return np.argsort(pd.util.hash_array(id_hashes + np.uint64(study.seed % 2**64)), kind="stable")


def select_prior_features(study: Study, feature_order: Ints, train: Ints, size_multiplier: int = 1) -> Ints:
    """Return the features to learn priors from: the first in `feature_order` that are usable in the samples `train`."""
    n_samples = len(study.dataset.sample_ids)
    n_features = size_multiplier * _PRIOR_BUDGET.count_features(n_samples)
    chunk_size = int(np.clip(_PRIOR_BUDGET.max_entries // n_samples, 1, n_features))
    selected_indices = feature_order[:0]
    for start in range(0, len(feature_order), chunk_size):
        chunk = study.get_chunk(feature_order[start : start + chunk_size])
        is_usable, _ = classify_features(Observations(chunk.y, chunk.trials, None, {}).select_samples(train))
        selected_indices = np.append(selected_indices, chunk.feature_indices[is_usable])
        if len(selected_indices) >= n_features:
            break
    return selected_indices[:n_features]


def classify_features(data: Observations) -> tuple[Bools, Ints]:
    """Return, by feature, whether its values can discriminate between families, and the `Status` to report."""
    values = data.y if data.trials is None else data.y / data.trials
    has_value = ~np.isnan(data.y)
    minimum, maximum = np.fmin.reduce(values, axis=1), np.fmax.reduce(values, axis=1)
    n_values, n_non_zero = data.count_samples(has_value), data.count_samples(has_value & (values != 0))
    skip_reasons = {
        Status.ALL_MISSING: n_values == 0,
        Status.ALL_ZERO: n_non_zero == 0,
        Status.TOO_FEW_VALUES: (n_values < 2) | (data.count_samples(data.observed_or_censored) < 3),
        Status.CONSTANT: minimum == maximum,
        Status.SINGLE_NON_ZERO: n_non_zero == 1,
    }
    return ~np.any(list(skip_reasons.values()), axis=0), select_first_status(skip_reasons)
