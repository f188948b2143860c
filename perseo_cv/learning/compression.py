"""Whether many sparse samples can be compressed into a few weighted rows, and how many rows each feature then has."""

from collections.abc import Sequence

import numpy as np

from perseo_cv.fitting.candidate import Candidate
from perseo_cv.numerics.arrays import Ints
from perseo_cv.study.study import Study

# The typical number of compressed rows for the zeros of one stratum, and for each of its distinct non-zero counts.
_ROWS_FOR_ZEROS = 24
_ROWS_PER_DISTINCT_COUNT = 6
# Reading this many counts takes about as long as fitting one row.
_COUNTS_PER_ROW = 20


def is_compressible(study: Study, candidates: Sequence[Candidate]) -> bool:
    """Return whether samples of equal stratum and count differ only in their offset, under all `candidates`."""
    return study.strata is not None and not any(candidate.transform.needs_bounds for candidate in candidates)


def estimate_compressed_rows(study: Study, feature_indices: Ints) -> Ints:
    """Estimate the cost of fitting each feature in `feature_indices`, as a number of compressed rows."""
    assert study.strata is not None
    n_non_zero, max_count = (statistic[feature_indices] for statistic in study.count_summary)
    rows_per_stratum = _ROWS_FOR_ZEROS + _ROWS_PER_DISTINCT_COUNT * np.minimum(max_count, n_non_zero)
    n_strata = study.strata.max() + 1
    n_rows = np.minimum(n_strata * rows_per_stratum, n_strata * _ROWS_FOR_ZEROS + n_non_zero)
    return np.maximum(n_rows, n_non_zero // _COUNTS_PER_ROW).astype(int)
