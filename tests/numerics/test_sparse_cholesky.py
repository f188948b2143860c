"""The sparse L D L' factorisation and its selected inverse, against NumPy's dense algebra."""

import numba
import numpy as np
import pytest

from perseo_cv.numerics.sparse_cholesky import CholeskyPattern, compute_selected_inverse, factorise_ldl, solve_ldl


@numba.njit
def solve_and_invert(pattern, factor, vector, inverse):
    factorise_ldl(pattern, factor, np.ones(len(vector)), 0.0)
    solve_ldl(pattern, factor, vector)
    compute_selected_inverse(pattern, factor, inverse)


@pytest.mark.parametrize("structure", ["crossed", "nested", "chain"])
def test_solution_and_selected_inverse_equal_dense_algebra(rng, structure):
    n_donors, n_batches = 120, 30
    donors = np.arange(2 * n_donors) // 2
    batches = {
        "crossed": rng.permutation(len(donors)) % n_batches,
        "nested": donors % n_batches,
        "chain": (np.arange(len(donors)) + 1) // 8 % n_batches,
    }[structure]
    indicators = np.hstack([np.eye(n_donors)[donors], np.eye(n_batches)[batches]])
    matrix = indicators.T * rng.uniform(0.5, 2, len(donors)) @ indicators + np.eye(n_donors + n_batches)
    pattern = CholeskyPattern.from_entries(len(matrix), n_donors + batches, donors)
    right_side, entries = rng.normal(size=len(matrix)), (pattern.rows, pattern.columns)
    solution, inverse = right_side.copy(), np.empty(len(pattern.rows))

    solve_and_invert(pattern, matrix[entries], solution, inverse)

    np.testing.assert_allclose(solution, np.linalg.solve(matrix, right_side), atol=1e-12)
    np.testing.assert_allclose(inverse, np.linalg.inv(matrix)[entries], atol=1e-12)
    assert len(pattern.rows) <= 3 * n_donors + n_batches * (n_batches + 1) // 2
