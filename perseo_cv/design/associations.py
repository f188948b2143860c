"""Test whether a column of the sample table explains per-sample scores, such as residuals or principal components."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from perseo_cv.design.expressions import is_numeric
from perseo_cv.numerics.arrays import Floats, Ints

_MAX_LEVELS = 200
# A factor with more levels per sample than this is nearly a sample id.
MAX_LEVELS_PER_SAMPLE = 2 / 3


class CovariateAssociation(NamedTuple):
    """A significant association between a column of the sample table and one component of the scores."""

    column: str
    component_index: int
    r_squared: float


class NestedComparison(NamedTuple):
    """The least-squares residuals of a reduced and a full model, and the degrees of freedom of their F-test."""

    reduced_residuals: Floats  # (n_samples, n_responses), as is the next.
    full_residuals: Floats
    added_df: int
    residual_df: int


def encode_column(column: pd.Series, is_factor: bool = False) -> Floats | None:
    """Return the regressors of `column`, NaN where it is missing, or None if it is constant or has too many levels.

    A numeric column is standardised, unless `is_factor`. Any other gets treatment (dummy) coding.
    """
    n_distinct = column.nunique()
    if n_distinct > 1 and is_numeric(column) and not is_factor:
        values = column.to_numpy(float, na_value=np.nan)
        values = np.where(np.isfinite(values), values, np.nan)
        return ((values - np.nanmean(values)) / (np.nanstd(values) or 1))[:, None]
    if not 1 < n_distinct <= min(_MAX_LEVELS, column.count() * MAX_LEVELS_PER_SAMPLE):
        return None
    return encode_levels(pd.factorize(column)[0])[:, 1:]


def encode_levels(codes: Ints) -> Floats:
    """Return one indicator column per level in `codes`. A negative code is a missing value, and gives a row of NaN."""
    return np.where(codes[:, None] < 0, np.nan, codes[:, None] == np.unique(codes[codes >= 0]))


def compare_nested_models(y: Floats, base: Floats, added: Floats, rcond: float | None = None) -> NestedComparison:
    """Regress `y`, (n_samples, n_responses), on the columns `base`, and then on `base` and `added` together.

    `rcond` is the relative cut-off on singular values that determines the rank, as in `np.linalg.lstsq`.
    """

    def fit_least_squares(matrix: Floats) -> tuple[Floats, int]:
        coefficients, _, rank, _ = np.linalg.lstsq(matrix, y, rcond=rcond)
        return y - matrix @ coefficients, int(rank)

    reduced_residuals, reduced_rank = fit_least_squares(base)
    full_residuals, full_rank = fit_least_squares(np.hstack([base, added]))
    return NestedComparison(reduced_residuals, full_residuals, full_rank - reduced_rank, len(y) - full_rank)


def compute_added_r_squared(scores: Floats, base: Floats, added: Floats) -> tuple[Floats, Floats]:
    """Return, by column of `scores`, the R squared that `added` adds to `base`, and the p-value of its F-test.

    Samples with NaN in `added` are dropped.
    """
    is_complete = ~np.isnan(added).any(axis=1)
    y = scores[is_complete]
    comparison = compare_nested_models(y, base[is_complete], added[is_complete])
    if comparison.added_df == 0 or comparison.residual_df == 0:
        return np.zeros(y.shape[1]), np.ones(y.shape[1])
    reduced_rss = np.square(comparison.reduced_residuals).sum(axis=0)
    full_rss = np.square(comparison.full_residuals).sum(axis=0)
    with np.errstate(invalid="ignore", divide="ignore"):
        rss_ratio = np.minimum(full_rss / reduced_rss, 1)
        pvalues = special.betainc(comparison.residual_df / 2, comparison.added_df / 2, rss_ratio)
        return (reduced_rss - full_rss) / (len(y) * y.var(axis=0)), pvalues


def find_associations(
    scores: Floats, regressors: Mapping[str, Floats | None], *, alpha: float, min_r_squared: float
) -> list[CovariateAssociation]:
    """Test every column alone against every component, and return the significant pairs in that order.

    Args:
        scores: (n_samples, n_components).
        regressors: By column name, the result of `encode_column`. A column with None is not tested.
        alpha: The family-wise error rate of all the F-tests, controlled by the Bonferroni correction.
        min_r_squared: The smallest R squared to report.
    """
    testable = {name: matrix for name, matrix in regressors.items() if matrix is not None}
    corrected_alpha = alpha / max(len(testable) * scores.shape[1], 1)
    intercept = np.ones((len(scores), 1))
    associations = []
    for name, matrix in testable.items():
        r_squared, pvalues = compute_added_r_squared(scores, intercept, matrix)
        for index in np.flatnonzero((pvalues < corrected_alpha) & (r_squared >= min_r_squared)):
            associations.append(CovariateAssociation(name, int(index), float(r_squared[index])))
    return associations
