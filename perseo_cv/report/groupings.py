"""Partitions of the samples into the groups by which a feature's values are plotted."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from perseo_cv.design.design import MAX_DISCRETE_VALUES, Design
from perseo_cv.design.expressions import as_labels, is_numeric
from perseo_cv.numerics.arrays import Ints
from perseo_cv.study.study import Study

# With `values=False`, a summary of fewer values than this is suppressed, as it would disclose individual values.
MIN_DISCLOSURE_COUNT = 3
_MAX_GROUPS = 30  # Per grouping.
# Limit on n_features * n_groups when adding further groupings, as each pair costs page size and computing time.
MAX_GROUP_SUMMARIES = 80_000
_TERTILE_LABELS = ("low", "middle", "high")


@dataclass(frozen=True, eq=False)
class Grouping:
    """A partition of the samples by one design variable."""

    name: str
    labels: list[str]
    codes: Ints
    """Each sample's index into `labels`. No group is empty."""

    @classmethod
    def from_variable(cls, name: str, design: Design, include_values: bool) -> Self:
        """Group by the levels of a factor, by the values of a covariate that has few, or else by tertile."""
        column = design.table[name]
        has_few_values = column.nunique() <= MAX_DISCRETE_VALUES and (
            include_values or column.value_counts().min() >= MIN_DISCLOSURE_COUNT
        )
        if has_few_values or name in design.levels or not is_numeric(column):
            labels = as_labels(column)
            levels = [level for level in design.levels.get(name, labels.levels) if level in labels.levels]
            return cls(name, levels, pd.Index(levels).get_indexer(labels.values))
        values = column.astype(float)
        tertiles, codes = np.unique(((values.rank() - 0.5) * 3 // len(values)).astype(int), return_inverse=True)
        suffixes = [
            f" ({group.min():.4g} to {group.max():.4g})" if include_values else "" for _, group in values.groupby(codes)
        ]
        tertile_labels = [_TERTILE_LABELS[tertile] + suffix for tertile, suffix in zip(tertiles, suffixes, strict=True)]
        return cls(name, tertile_labels, codes)

    @property
    def group_indices(self) -> list[Ints]:
        """The sample indices of each group."""
        return [np.flatnonzero(self.codes == code) for code in range(len(self.labels))]


def build_groupings(study: Study, priority_variables: Sequence[str], include_values: bool) -> list[Grouping]:
    """Return a grouping per design variable, `priority_variables` first, or else a single group of all samples.

    Unless `include_values`, no label may disclose individual samples, as a tertile's range or a pair's id would.
    """
    designs = {name: design for design in study.designs.values() for name in design.variables}
    groupings, group_budget = list[Grouping](), MAX_GROUP_SUMMARIES // len(study.dataset.features)
    for name in dict.fromkeys([*priority_variables, *designs]):
        grouping = Grouping.from_variable(name, designs[name], include_values)
        if not include_values and np.bincount(grouping.codes).max() < MIN_DISCLOSURE_COUNT:
            continue
        if 1 < len(grouping.labels) <= (min(group_budget, _MAX_GROUPS) if groupings else _MAX_GROUPS):
            groupings.append(grouping)
            group_budget -= len(grouping.labels)
    return groupings or [Grouping("", ["all samples"], np.zeros(len(study.clusters), np.intp))]
