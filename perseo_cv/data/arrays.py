"""Checks on the size, shape and dtype of a dense or sparse matrix."""

from typing import Any

import numpy as np
from scipy import sparse

from perseo_cv.errors import InputError, format_count

MAX_FEATURES = 50_000_000  # The human genome has 28 million CpG sites.
MAX_SAMPLES = 5_000_000
MAX_MATRIX_SIZE = 200_000_000_000  # n_features * n_samples


def validate_matrix_size(shape: tuple[int, ...]) -> None:
    """Raise InputError if `shape`, (n_features, n_samples), is empty or exceeds the limits."""
    n_features, n_samples = shape
    size_text = f"The matrix has {format_count(n_features, 'feature')} and {format_count(n_samples, 'sample')}"
    if not n_features or not n_samples:
        raise InputError(f"{size_text}. It needs numeric values, with features in rows and samples in columns.")
    if n_features > MAX_FEATURES or n_samples > MAX_SAMPLES or n_features * n_samples > MAX_MATRIX_SIZE:
        raise InputError(
            f"{size_text}; the limits are {MAX_FEATURES:,} features, {MAX_SAMPLES:,} samples and "
            f"{MAX_MATRIX_SIZE:,} entries. Check its orientation, or filter it."
        )


def validate_array(matrix: Any, name: str = "The matrix") -> Any:
    """Return `matrix` as a 2-D real array, dense or canonical CSR, without a copy where possible.

    Masked entries become NaN, and booleans uint8. `name` is the subject of the error messages.
    """
    if not sparse.issparse(matrix):
        try:
            if np.ma.isMaskedArray(matrix):
                matrix = np.ma.filled(matrix.astype(np.float64), np.nan)
            matrix = np.asarray(matrix)
            if matrix.dtype.kind in "OUS":
                matrix = matrix.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise InputError(f"{name} must contain only numbers ({error}). Pass a DataFrame to keep ids.") from error
    if matrix.ndim != 2 or matrix.dtype.kind not in "biuf":
        raise InputError(
            f"{name} must be real numbers in two dimensions, features by samples, got shape {matrix.shape} "
            f"and dtype {matrix.dtype}."
        )
    if sparse.issparse(matrix):
        matrix = sparse.csr_array(matrix)
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
    return matrix.astype(np.uint8) if matrix.dtype.kind == "b" else matrix
