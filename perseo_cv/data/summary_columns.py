"""Detection of columns, such as Ctrl beside Ctrl_1 and Ctrl_2, that are the mean or the sum of replicates."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

PROBE_ROWS = 200  # Columns are compared on about this many evenly spaced rows.
MIN_INFORMATIVE_ROWS = 5  # In fewer rows, a sample may equal the mean of others by chance.
MIN_SPREAD = 4  # A row is informative if the replicates' standard deviation is this many times the tolerance.
RELATIVE_TOLERANCE = 1e-3  # Allows for values that were rounded to four significant digits.

_REPLICATE_PATTERN = re.compile(r"(\d+)|(?<![A-Za-z])[A-Za-z](?![A-Za-z])")


@np.errstate(over="ignore", invalid="ignore")  # The squares of very large values overflow.
def find_summary_columns(values: np.ndarray, names: Sequence[str], sample_ids: Collection[str]) -> np.ndarray:
    """Return the mask of the columns, other than `sample_ids`, that equal the mean or the sum of a replicate group."""
    is_summary = np.zeros(len(names), dtype=bool)
    is_candidate = np.array([name not in sample_ids for name in names], dtype=bool)
    if len(values) < MIN_INFORMATIVE_ROWS or not is_candidate.any():
        return is_summary
    probe = values[:: 1 + len(values) // PROBE_ROWS]
    probe = np.where(np.isfinite(probe), probe, np.nan)
    rounding_errors = _estimate_rounding_errors(probe)
    for group in _group_replicates(names):
        candidates = np.flatnonzero(is_candidate & ~np.isin(np.arange(len(names)), group))
        rows = np.flatnonzero((~np.isnan(probe[:, group])).any(axis=1))
        replicates = probe[np.ix_(rows, group)]
        spreads = np.nanstd(replicates, axis=1)
        for summaries, weight in ((np.nanmean(replicates, axis=1), 1), (np.nansum(replicates, axis=1), len(group))):
            # A summary with more decimals than its replicates was computed from them as they are written.
            tolerances = rounding_errors + weight * np.minimum(rounding_errors, rounding_errors[group].min())
            relative_errors, matches = RELATIVE_TOLERANCE * np.abs(summaries), candidates
            for i in np.argsort(-spreads):  # The rows with the largest spread eliminate the most candidates.
                errors = np.abs(probe[rows[i], matches] - summaries[i])
                is_equal = errors <= tolerances[matches] + relative_errors[i]
                # A summary may be missing wherever one of its replicates is.
                if not len(matches := matches[is_equal | (np.isnan(errors) & np.isnan(replicates[i]).any())]):
                    break
            for column in matches:
                is_informative = spreads > MIN_SPREAD * (tolerances[column] + relative_errors)
                is_summary[column] |= (is_informative & ~np.isnan(probe[rows, column])).sum() >= MIN_INFORMATIVE_ROWS
    return is_summary


def _group_replicates(names: Sequence[str]) -> list[list[int]]:
    """Return the indices of each group of `names` that differ only in one number, or in one single letter."""
    groups = defaultdict(list)
    for column, name in enumerate(names):
        for match in _REPLICATE_PATTERN.finditer(name):
            groups[name[: match.start()], bool(match[1]), name[match.end() :]].append(column)
    return [group for group in groups.values() if 1 < len(group) < len(names)]


def _estimate_rounding_errors(values: np.ndarray) -> np.ndarray:
    """Return half the unit of each column's last decimal, or 0 if the column has more than six decimals."""
    errors = np.zeros(values.shape[1])
    for n_decimals in range(6, -1, -1):
        is_rounded = ((values.round(n_decimals) == values) | np.isnan(values)).all(axis=0)
        errors[is_rounded] = 0.5 * 10.0**-n_decimals
    return errors
