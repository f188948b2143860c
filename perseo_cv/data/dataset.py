"""The `Dataset` record: a matrix with its ids, sample table, annotation and kind."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from perseo_cv.errors import format_list


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """One assay. `values` is (n_features, n_samples), a NumPy array or a SciPy CSR array, with NaN for missing."""

    values: Any
    features: pd.Index
    sample_ids: pd.Index
    samples: pd.DataFrame
    kind: str
    annotation: pd.DataFrame
    notes: tuple[str, ...] = ()
    transposed: bool = False  # The input had samples in rows, as have unlabelled arrays of trials or offsets.
    reordered: bool = False  # The last sample table that was joined listed the same samples in another order.
    zero_is_missing: bool = False  # The zeros in `values` encode missing values, and are excluded from every fit.
    source: str = ""  # The names of the input files, without their directories.

    @property
    def matrix(self) -> pd.DataFrame:
        """`values` as a DataFrame of features by samples, with a sparse dtype if `values` is sparse."""
        if sparse.issparse(self.values):
            return pd.DataFrame.sparse.from_spmatrix(self.values, self.features, self.sample_ids)
        return pd.DataFrame(self.values, index=self.features, columns=self.sample_ids, copy=False)

    def as_intensities(self, reason: str) -> Dataset:
        """Return the dataset with kind "count" changed to "positive", and a note that starts with `reason`."""
        if self.kind != "count":
            return self
        note = f"{reason}, so the whole numbers were taken as intensities, not counts."
        return replace(self, kind="positive", notes=(*self.notes, note))

    def select_samples(self, sample_mask: np.ndarray, note: str) -> Dataset:
        """Return the dataset restricted to the samples in the boolean `sample_mask`, with `note` appended."""
        return replace(
            self,
            values=self.values[:, np.flatnonzero(sample_mask)],
            sample_ids=self.sample_ids[sample_mask],
            samples=self.samples.loc[sample_mask],
            notes=(*self.notes, note),
        )

    def __repr__(self) -> str:
        covariates = f", covariates: {format_list(self.samples.columns)}" if len(self.samples.columns) else ""
        return f"<Dataset: {len(self.features)} features x {len(self.sample_ids)} samples, {self.kind}{covariates}>"
