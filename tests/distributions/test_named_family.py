"""Argument validation, error messages and output shapes of `pc.family`."""

import numpy as np
import pytest
from scipy import stats

from perseo_cv.distributions.named_family import get_named_family
from perseo_cv.errors import InputError


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: get_named_family("nbi"), "Did you mean 'NBI'"),
        (lambda: get_named_family("NBI").cdf(1, mu=2), "needs sigma="),
        (lambda: get_named_family("NBI").cdf(1, mu=2, sigm=1), "Did you mean 'sigma'"),
        (lambda: get_named_family("NBI").cdf(1, mu=[2, -3], sigma=1), "mu of NBI must be finite and > 0, got -3"),
        (lambda: get_named_family("BE").mean(mu=0.5, sigma=1), "sigma of BE must be > 0 and < 1, got 1"),
        (lambda: get_named_family("NO").mean(mu=np.inf, sigma=1), "must be finite, got inf"),
        (lambda: get_named_family("BI").mean(mu=0.5), "needs trials="),
        (lambda: get_named_family("BI").mean(mu=0.5, trials=2.5), "trials must be an integer >= 0"),
        (lambda: get_named_family("PO").cdf("many", mu=2), "y must be a number"),
        (lambda: get_named_family("PO").cdf(1, mu=None), "mu is None"),
        (lambda: get_named_family("PO").cdf([1, 2, 3], mu=[1, 2]), r"mu \(2,\), y \(3,\)"),
        (lambda: get_named_family("PO").ppf(95, mu=2), "probability"),
        (lambda: get_named_family("PO").rvs(size=3, mu=[1, 2]), "size must be"),
    ],
)
def test_invalid_argument_raises_input_error_that_names_it(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_output_shapes_follow_arguments_and_size():
    poisson = get_named_family("PO")
    assert poisson.crps([], mu=2).shape == (0,)
    assert isinstance(poisson.rvs(mu=2, rng=0), float)
    assert poisson.rvs(mu=[1, 2], rng=0).shape == (2,)
    assert poisson.rvs(size=(3, 2), mu=[1, 2], rng=0).shape == (3, 2)


def test_logpdf_of_large_transposed_array_preserves_element_order():
    y = np.arange(10_000.0).reshape(100, 100).T
    y[3, 5] = np.nan
    np.testing.assert_allclose(
        get_named_family("PO").logpdf(y, mu=y[0] + 1), stats.poisson.logpmf(y, y[0] + 1), rtol=1e-9
    )


def test_ppf_of_large_counts_matches_scipy():
    p = [1e-6, 0.3, 0.999]
    np.testing.assert_allclose(
        get_named_family("NBI").ppf(p, mu=3e9, sigma=0.25), stats.nbinom.ppf(p, 4, 1 / (1 + 0.75e9))
    )
