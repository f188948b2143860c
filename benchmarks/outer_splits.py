"""Outer splits of a real data set into training samples, and test samples that neither fitting nor selection uses."""

import numpy as np
import pandas as pd

from benchmarks.datasets import RealDataset

# Grouped inner cross-validation needs several groups to hold out.
_MIN_TRAINING_GROUPS = 3
_MIN_SAMPLES_PER_LEVEL = 2


def draw_outer_split(data: RealDataset, n_train: int, rng: np.random.Generator) -> tuple[pd.Index, pd.Index]:
    """Return the ids of about `n_train` training samples, and those of the test samples. No group is in both sets.

    If the training groups have over 1.25 times `n_train` samples, they are subsampled to `n_train`. The split is
    redrawn until the training set has at least two samples at every level of the design's factors.
    """
    samples = data.samples.loc[data.matrix.columns]
    groups = samples[data.groups] if data.groups else samples.index.to_series()
    factors = samples.filter([term.strip() for term in data.design.removeprefix("~").split("+")]).select_dtypes(
        exclude="number"
    )
    while True:
        group_sizes = groups.value_counts().sort_index().sample(frac=1, random_state=rng)
        n_groups = max(np.abs(group_sizes.cumsum().to_numpy() - n_train).argmin() + 1, _MIN_TRAINING_GROUPS)
        in_training_group = groups.isin(group_sizes.index[:n_groups])
        train_ids = samples.index[in_training_group]
        if len(train_ids) > 1.25 * n_train:
            train_ids = train_ids[np.sort(rng.choice(len(train_ids), n_train, replace=False))]
        level_counts = [
            factors.loc[train_ids, name].value_counts().reindex(factors[name].unique(), fill_value=0)
            for name in factors
        ]
        if all(counts.min() >= _MIN_SAMPLES_PER_LEVEL for counts in level_counts):
            return train_ids, samples.index[~in_training_group]
