"""Principal component analysis (PCA) of the samples in a variance-stabilised matrix."""

from numbers import Integral
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse.linalg import svds

from perseo_cv.errors import InputError
from perseo_cv.numerics.arrays import Floats

# Up to this size of the smaller dimension, a dense SVD is as fast as Lanczos iterations.
_MAX_DENSE_SVD_SIZE = 300
# Imputation stops when the squared change in one iteration is below this fraction of the matrix's sum of squares.
_IMPUTATION_TOLERANCE = 1e-6
_MAX_IMPUTATION_ITERATIONS = 50


class PrincipalComponents(NamedTuple):
    """Components named PC1, PC2 and so on. Each is signed so that its loading of largest magnitude is positive."""

    scores: pd.DataFrame
    """Samples x components, in the unit of the matrix."""
    variance_fractions: pd.Series
    """The fraction of the selected features' variance that each component explains."""
    loadings: pd.DataFrame
    """Selected features x components. Each column has unit norm."""


def compute_principal_components(
    matrix: pd.DataFrame, n_components: int = 2, *, top: int | None = 500
) -> PrincipalComponents:
    """Return the principal components of the samples, from the `top` most variable features, or from all for None.

    `matrix` is features x samples, as returned by `Result.normalise`. Features are centred but not scaled. Features
    that are missing in more than half of the samples are excluded, unless all are. Other missing values are imputed
    from the components. A small matrix may give fewer than `n_components` components.
    """
    require_numeric_matrix(matrix)
    _require_positive_integer("n_components", n_components)
    selected = select_most_variable_features(matrix, top)
    if selected.empty:
        raise InputError("No feature varies between the samples, so there are no principal components.")
    n_components = min(n_components, len(selected), selected.shape[1] - 1)
    centred = _centre_and_impute(selected.to_numpy(float), n_components)
    loadings, singular_values, right_vectors = _compute_truncated_svd(centred, n_components)
    signs = np.sign(loadings[np.abs(loadings).argmax(axis=0), np.arange(n_components)])
    names = pd.Index([f"PC{k + 1}" for k in range(n_components)], name="component")
    return PrincipalComponents(
        pd.DataFrame(right_vectors.T * (signs * singular_values), selected.columns, names),
        pd.Series(np.square(singular_values) / np.square(centred).sum(), names, name="share"),
        pd.DataFrame(loadings * signs, selected.index, names),
    )


def select_most_variable_features(matrix: pd.DataFrame, top: int | None) -> pd.DataFrame:
    """Return the `top` features with the largest variance, among those with values in at least half of the samples.

    If no non-constant feature has that many values, all non-constant features are eligible.
    """
    _require_positive_integer("top", 1 if top is None else top)
    matrix = matrix.where(np.isfinite(matrix))
    is_variable = (matrix.max(axis=1) > matrix.min(axis=1)).to_numpy()
    is_eligible = is_variable & (2 * matrix.count(axis=1).to_numpy() >= matrix.shape[1])
    eligible = matrix[is_eligible if is_eligible.any() else is_variable]
    return eligible.iloc[np.argsort(-eligible.var(axis=1).to_numpy(), kind="stable")[:top]]


def require_numeric_matrix(matrix: object) -> None:
    """Raise `InputError` unless `matrix` is a DataFrame with only numeric columns."""
    if not isinstance(matrix, pd.DataFrame) or any(dtype.kind not in "fiu" for dtype in matrix.dtypes):
        raise InputError("The matrix must be a numeric DataFrame of features x samples, as returned by normalise().")


def _require_positive_integer(name: str, value: int) -> None:
    if not isinstance(value, Integral) or value < 1:
        raise InputError(f"{name} must be an integer >= 1, got {value!r}.")


def _compute_truncated_svd(matrix: Floats, rank: int) -> tuple[Floats, Floats, Floats]:
    """Return the `rank` leading terms of the singular value decomposition, by decreasing singular value."""
    if min(matrix.shape) <= max(_MAX_DENSE_SVD_SIZE, 2 * rank):
        left, singular_values, right = np.linalg.svd(matrix, full_matrices=False)
        return left[:, :rank], singular_values[:rank], right[:rank]
    left, singular_values, right = svds(matrix, rank, v0=np.random.default_rng(0).normal(size=min(matrix.shape)))
    return left[:, ::-1], singular_values[::-1], right[::-1]


def _centre_and_impute(values: Floats, rank: int) -> Floats:
    """Return the centred matrix, with missing values imputed by regularised iterative PCA.

    The singular values are shrunk by the residual variance, so that the imputed values do not reproduce noise.
    """
    is_missing = np.isnan(values)
    centred = np.nan_to_num(values - np.nanmean(values, axis=1, keepdims=True))
    for _ in range(_MAX_IMPUTATION_ITERATIONS if is_missing.any() else 0):
        left, singular_values, right = _compute_truncated_svd(centred, rank)
        sum_of_squares = np.square(centred).sum()
        n_residual_dimensions = max(min(len(values), values.shape[1] - 1) - rank, 1)
        noise = max(sum_of_squares - np.square(singular_values).sum(), 0.0) / n_residual_dimensions
        shrunk_values = np.maximum(singular_values - noise / np.maximum(singular_values, np.finfo(float).tiny), 0.0)
        step = np.where(is_missing, (left * shrunk_values) @ right - centred, 0.0)
        centred += step
        centred -= centred.mean(axis=1, keepdims=True)
        if np.square(step).sum() < _IMPUTATION_TOLERANCE * sum_of_squares:
            break
    return centred
