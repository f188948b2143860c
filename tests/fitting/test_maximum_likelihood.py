"""Maximum-likelihood fits reach the global maximum, even if a parameter bound or a local maximum is near it."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

SELECTION_DEFAULTS = {"cv": None, "criterion": "aic", "offset": None}


def test_pig_fit_finds_small_dispersion_instead_of_poisson_limit(select_families):
    y = np.array([1, 2, 0, 0, 2, 0, 0, 3, 2, 1, 0, 0])
    rate_distribution = stats.invgauss(0.35, scale=y.mean() / 0.35)
    mixture_loglik = sum(
        np.log(rate_distribution.expect(lambda mean, k=k: mean**k * np.exp(-mean) / special.factorial(k))) for k in y
    )
    actual = select_families(y[None], families="PIG").scores["loglik"][0]
    assert actual >= mixture_loglik > stats.poisson.logpmf(y, y.mean()).sum() + 0.05


def test_zinbi_fit_finds_small_dispersion_with_zero_inflation(select_families):
    y = np.repeat([0, 1, 2, 3, 6], [21, 7, 7, 4, 1])

    def compute_negative_loglik(eta):
        mu, sigma, nu = np.exp(eta[0]), np.exp(eta[1]), special.expit(eta[2])
        return -np.log(nu * (y == 0) + (1 - nu) * stats.nbinom.pmf(y, 1 / sigma, 1 / (1 + sigma * mu))).sum()

    expected = -optimize.minimize(compute_negative_loglik, [0.5, -2, -0.5]).fun
    assert select_families(y[None], families="ZINBI").scores["loglik"][0] == pytest.approx(expected, abs=1e-4)


def test_fit_with_group_specific_parameters_matches_separate_fits(select_families):
    rng = np.random.default_rng(1)
    mu, sigma, nu = (rng.uniform(*limits, (200, 2)).repeat(20, axis=1) for limits in ((-1, 5), (-6, 1.5), (-0.5, 0.5)))
    y = rng.poisson(rng.gamma(np.exp(-sigma), np.exp(mu + sigma))) * (rng.random(mu.shape) > nu)
    samples = pd.DataFrame({"group": np.repeat(["a", "b"], 20)})
    joint_scores = select_families(
        y, samples, "~ group", sigma_design="~ group", nu_design="~ group", families="ZINBI"
    ).scores
    separate_loglik = sum(
        select_families(group_counts, families="ZINBI").scores["loglik"] for group_counts in np.hsplit(y, 2)
    )
    assert separate_loglik.count() > 190
    np.testing.assert_allclose(joint_scores["loglik"][separate_loglik.notna()], separate_loglik.dropna(), atol=0.01)


@pytest.mark.parametrize("unit", [1e-12, 1e3, 1e12])
def test_fit_without_intercept_is_invariant_to_unit(select_families, unit):
    rng = np.random.default_rng(2)
    samples = pd.DataFrame({"dose": rng.uniform(1, 2, 24)})
    y = rng.gamma(4, 1, (3, 24)) * samples["dose"].to_numpy()
    options = {"families": ["NO", "LO", "BCCG"], "kind": "positive", "cv": 3}
    original, rescaled = (select_families(values, samples, "~ 0 + dose", **options).scores for values in (y, y * unit))
    for column in ("loglik", "log_score"):
        np.testing.assert_allclose(rescaled[column] + 24 * np.log(unit), original[column], atol=1e-5, rtol=0)
