"""Compiled loops give bitwise identical outputs at any index of a batch, so chunking cannot change a result."""

import numpy as np
import pytest
from scipy import special

from perseo_cv.families.record import Family
from perseo_cv.families.registry import get_families
from perseo_cv.fitting.normal_mixtures import BlockLikelihood, BlockPosterior
from perseo_cv.numerics.cholesky import invert_with_min_pivot
from perseo_cv.numerics.reductions import compute_weighted_logsumexp

BATCH_SIZE = 203


def assert_batch_invariant(function):
    """Assert that `function` gives the same output for the whole batch as for one element at a time.

    `function` takes a slice of the batch, and returns an array whose last axis corresponds to that slice.
    """
    elementwise_results = np.concatenate([function(slice(i, i + 1)) for i in range(BATCH_SIZE)], axis=-1)
    np.testing.assert_array_equal(function(slice(None)), elementwise_results)


@pytest.mark.parametrize("code", ["PO", "NBI", "PIG", "ZIP", "ZINBI", "ZIPIG", "NO", "LO"])
def test_kernel_is_batch_invariant(code):
    rng, family = np.random.default_rng(0), get_families()[code]
    assert isinstance(family, Family)
    y, n_parameters = np.floor(rng.lognormal(2, 2, BATCH_SIZE)), len(family.parameters)
    etas, kernel = rng.normal(0, 2, (n_parameters, BATCH_SIZE)), family.get_kernel(family.support == "real")
    assert_batch_invariant(
        lambda batch_slice: kernel(
            y[batch_slice], 0.7, etas[:, batch_slice], (n_parameters + 1) * (n_parameters + 2) // 2
        )
    )


@pytest.mark.parametrize("code", ["NBI", "PIG", "ZIP", "ZINBI", "NO", "LO"])
@pytest.mark.parametrize("count_range", [(1, 16), (17, 900), (0, 40)], ids=["small", "large", "both"])
def test_kernel_fast_paths_equal_general_path(code, count_range):
    rng, family = np.random.default_rng(0), get_families()[code]
    n_parameters, y = len(family.parameters), np.r_[rng.integers(*count_range, 100), 0, 500]
    etas = np.full((n_parameters, len(y)), -0.7)
    etas[0], etas[1:, -1] = rng.normal(2, 2, len(y)), 0.4
    kernel, n_outputs = family.get_kernel(family.support == "real"), (n_parameters + 1) * (n_parameters + 2) // 2
    general_outputs = kernel(y, 0.7, etas, n_outputs)
    np.testing.assert_array_equal(kernel(y[:100], 0.7, etas[:, :100], n_outputs), general_outputs[:, :100])


def test_block_posterior_is_batch_invariant(rng):
    columns = np.array([rng.normal(0, 9, BATCH_SIZE), rng.lognormal(2, 2, BATCH_SIZE), rng.integers(0, 4, BATCH_SIZE)])

    def compute_summaries(batch_slice):
        posterior = BlockPosterior.from_likelihood(
            BlockLikelihood(*columns[:, batch_slice].copy()), np.c_[[0.3, 4, 90]], np.ones(3) / 3
        )
        return np.vstack(posterior[3:])

    assert_batch_invariant(compute_summaries)


def test_invert_with_min_pivot_is_batch_invariant():
    factors = np.random.default_rng(0).normal(size=(BATCH_SIZE, 4, 6))
    matrices, min_pivots = factors @ factors.swapaxes(1, 2), np.full((BATCH_SIZE, 4), 1e-9)
    assert_batch_invariant(
        lambda batch_slice: invert_with_min_pivot(matrices[batch_slice], min_pivots[batch_slice])[0].T
    )
    assert_batch_invariant(lambda batch_slice: invert_with_min_pivot(matrices[batch_slice], min_pivots[batch_slice])[1])


def test_weighted_logsumexp_is_batch_invariant_and_matches_scipy(rng):
    log_values, weights = rng.normal(-900, 3, (4, BATCH_SIZE)), rng.dirichlet(np.ones(4), BATCH_SIZE).T
    log_values[:2, :5], log_values[:, 5], log_values[1, 6] = -np.inf, -np.inf, np.nan
    assert_batch_invariant(
        lambda batch_slice: compute_weighted_logsumexp(log_values[:, batch_slice], weights[:, batch_slice])
    )
    expected = special.logsumexp(log_values + np.log(weights), axis=0)
    np.testing.assert_allclose(compute_weighted_logsumexp(log_values, weights), expected, rtol=1e-14)
