"""The P-spline of pb(x) (Eilers and Marx 1996, Stat Sci 11:89) in mixed-model form: linear term and penalised basis.

The linear term is an ordinary column of the design. The penalised basis has independent coefficients with a common
variance, which is equivalent to the penalty on second differences of the cubic B-spline coefficients.
"""

from typing import Any

import numpy as np

from perseo_cv.numerics.arrays import Floats

_DEGREE = 3


def build_penalised_basis(x: Floats, n_intervals: int) -> dict[str, Any]:
    """Return the "knots", and the B-spline "coefficients" of each column of the penalised basis.

    Over `x`, the columns are orthogonal to any linear function and to each other, the smoothest comes first, and their
    mean squares sum to one. The variance of their coefficients is therefore that of the curve's nonlinear part.
    """
    from scipy.interpolate import BSpline

    knots = x.min() + np.ptp(x) / n_intervals * np.arange(-_DEGREE, n_intervals + _DEGREE + 1)
    n_splines = n_intervals + _DEGREE
    splines = BSpline(knots, np.eye(n_splines), _DEGREE)(x)
    penalised, linear = np.linalg.pinv(np.diff(np.eye(n_splines), 2, axis=0)), np.vander(np.arange(n_splines), 2)
    penalised -= linear @ np.linalg.lstsq(splines @ linear, splines @ penalised)[0]
    eigenvalues, eigenvectors = np.linalg.eigh(penalised.T @ (splines.T @ splines / len(x)) @ penalised)
    return {"knots": knots, "coefficients": penalised @ eigenvectors[:, ::-1] / np.sqrt(eigenvalues.sum())}


def evaluate_penalised_basis(basis: dict[str, Any], x: Floats) -> Floats:
    """Return the columns of `basis` at `x`, (n_samples, n_columns), extrapolated linearly beyond the training range."""
    from scipy.interpolate import BSpline

    knots = basis["knots"]
    spline, clipped = BSpline(knots, basis["coefficients"], _DEGREE), np.clip(x, knots[_DEGREE], knots[-_DEGREE - 1])
    return spline(clipped) + spline(clipped, 1) * (x - clipped)[:, None]
