"""Quantiles and means of counts from their summed probabilities, against SciPy and against the cdf."""

import numpy as np
import pytest
from scipy import stats

import perseo_cv as pc
from perseo_cv.distributions.count_sums import compute_fractional_quantiles
from perseo_cv.distributions.mixture import Mixture
from perseo_cv.distributions.parametric import Parametric
from perseo_cv.distributions.transformed import Rounded, Transformed
from perseo_cv.families.links import LOG
from perseo_cv.families.registry import get_families, get_family

PROBABILITIES = [0.5, 0.001, 0.025, 0.975, 0.9999]
COUNT_CODES = [code for code, record in get_families().items() if record.support == "count"]


def draw_log_uniform(rng, low, high, n):
    return np.exp(rng.uniform(np.log(low), np.log(high), n))


def build_rounded_distribution(code, mu, sigma):
    return Rounded(Transformed(Parametric(get_family(code), (mu, sigma)), LOG, np.zeros(()), np.ones(())))


@np.errstate(over="ignore")
def test_count_mixture_quantiles_match_scipy():
    rng, n = np.random.default_rng(0), 3000
    mu, size, sigma = (
        draw_log_uniform(rng, 0.01, 1e7, n),
        draw_log_uniform(rng, 0.1, 1e4, n),
        draw_log_uniform(rng, 0.01, 1.5, n),
    )
    means, weights = mu * np.exp(rng.normal(0, 0.5, (4, n))), rng.dirichlet([0.3] * 4, n).T
    components = (
        Parametric(get_family("ZINBI"), (means[0], 1 / size, np.full(n, 0.1))),
        Parametric(get_family("PO"), (means[1],)),
        build_rounded_distribution("LO", np.log(means[2]), sigma),
        build_rounded_distribution("NO", np.log(means[3]), sigma),
    )

    def cdf(k):
        component_cdfs = (
            0.1 + 0.9 * stats.nbinom.cdf(k, size, size / (size + means[0])),
            stats.poisson.cdf(k, means[1]),
            stats.fisk.cdf(k + 0.5, 1 / sigma, scale=means[2]),
            stats.lognorm.cdf(k + 0.5, sigma, scale=means[3]),
        )
        return np.where(k < 0, 0.0, (weights * component_cdfs).sum(axis=0))

    for probability, k in zip(
        PROBABILITIES, Mixture(components, tuple(weights)).compute_quantiles(PROBABILITIES), strict=True
    ):
        assert (cdf(k - 1) < probability + 1e-10).all()
        assert (cdf(k) >= probability - 1e-10).all()


@pytest.mark.parametrize("code", COUNT_CODES)
def test_ppf_inverts_cdf_and_summation_resolves_most_quantiles(code):
    rng, n, record = np.random.default_rng(1), 2000, get_family(code)
    other_parameters = [
        rng.uniform(0.001, 0.9, n) if parameter.link.name == "logit" else draw_log_uniform(rng, 1e-4, 5, n)
        for parameter in record.parameters[1:]
    ]
    distribution, p = Parametric(record, (draw_log_uniform(rng, 0.01, 1e5, n), *other_parameters)), rng.uniform(0, 1, n)
    k = distribution.ppf(p)
    assert ((distribution.cdf(k - 1) < p) & (p <= distribution.cdf(k))).all()
    quantiles, error_bound = compute_fractional_quantiles(distribution.build_count_terms(), p[None])
    assert (np.ceil(quantiles - error_bound) == np.ceil(quantiles + error_bound)).mean() > 0.8


def test_beta_binomial_quantiles_match_scipy():
    rng = np.random.default_rng(2)
    trials, mu, p = np.floor(draw_log_uniform(rng, 1, 4000, 60)), rng.uniform(0.01, 0.99, 60), rng.uniform(0, 1, 60)
    actual = pc.family("BB").ppf(p, mu=mu, sigma=0.1, trials=trials)
    pmf = stats.betabinom.pmf(np.arange(4000)[:, None], trials, mu / 0.1, (1 - mu) / 0.1)
    np.testing.assert_array_equal(actual, (pmf.cumsum(axis=0) < p).sum(axis=0))


@pytest.mark.parametrize("median", [0.05, 1.0, 17.0, 40.0, 300.0, 20_000.0])
@pytest.mark.parametrize(("code", "sigma"), [("NO", 0.02), ("NO", 0.3), ("NO", 1.2), ("LO", 0.1), ("LO", 0.7)])
@np.errstate(divide="ignore")
def test_rounded_mean_equals_sum_of_survival_function(code, sigma, median):
    continuous = stats.lognorm(sigma, scale=median) if code == "NO" else stats.fisk(1 / sigma, scale=median)
    # Rounding is negligible above `max_count`, so that part is the continuous mean minus the integral of sf up to it.
    max_count, (nodes, weights) = 3000, np.polynomial.legendre.leggauss(12)
    edges = np.r_[0, np.geomspace(1e-9, 2, 1000), np.arange(3, max_count + 1)]
    truncated_integral = (
        np.diff(edges) / 2 @ (continuous.sf(edges[:-1, None] + np.diff(edges)[:, None] * (nodes + 1) / 2) @ weights)
    )
    expected = continuous.sf(np.arange(max_count) + 0.5).sum() + continuous.mean() - truncated_integral
    assert build_rounded_distribution(code, np.log(median), np.array(sigma)).mean() == pytest.approx(
        expected, rel=2e-6, abs=1e-8
    )
