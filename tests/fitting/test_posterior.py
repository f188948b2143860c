"""The Laplace approximation and the posterior predictive distribution, against numerical integration on a grid."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from perseo_cv.numerics.cholesky import invert_with_min_pivot

SELECTION_DEFAULTS = {"offset": None}

MU_GRID, LOG_SIGMA_GRID = np.meshgrid(np.linspace(-3, 9, 601), np.linspace(-8, 4, 301))
GRID_CELL_AREA = 0.02 * 0.04

REFERENCE_MODELS = {
    "LOGNO": ("positive", stats.t(5, -0.75, 1.0), lambda mu, sigma: stats.lognorm(sigma, scale=np.exp(mu))),
    "NBI": ("count", stats.t(5, -1.5, 1.5), lambda mu, sigma: stats.nbinom(1 / sigma, 1 / (1 + sigma * np.exp(mu)))),
}


def compute_log_density(distribution, y):
    return distribution.logpmf(y) if hasattr(distribution, "logpmf") else distribution.logpdf(y)


@pytest.mark.parametrize("n", [6, 12, 40])
@pytest.mark.parametrize("family", REFERENCE_MODELS)
def test_marginal_likelihood_and_prediction_match_integration(select_families, family, n):
    kind, prior, build_distribution = REFERENCE_MODELS[family]
    rng = np.random.default_rng(n)
    values = pd.DataFrame(build_distribution(3.0, 0.4).rvs((6, n + 8), random_state=rng)).rename(columns=str)
    train_matrix, new_matrix = values.iloc[:, :n], values.iloc[:, n:]
    result = select_families(train_matrix, kind=kind, families=family, priors="fixed")
    grid_distribution, log_marginals, expected_scores = build_distribution(MU_GRID, np.exp(LOG_SIGMA_GRID)), [], []
    for feature in values.index:
        log_joint = prior.logpdf(LOG_SIGMA_GRID) + sum(
            compute_log_density(grid_distribution, y) for y in train_matrix.loc[feature]
        )
        log_marginals.append(special.logsumexp(log_joint))
        expected_scores.append(
            sum(
                special.logsumexp(log_joint + compute_log_density(grid_distribution, y)) - log_marginals[-1]
                for y in new_matrix.loc[feature]
            )
        )
    np.testing.assert_allclose(
        result.score_arrays.log_marginal[:, 0], np.add(log_marginals, np.log(GRID_CELL_AREA)), atol=0.3
    )
    assert np.abs(result.validate(new_matrix, crps=False)["log_score"] - expected_scores).mean() / 8 < 0.12 / n


def test_prediction_intervals_of_paired_design_have_nominal_coverage(select_families):
    rng, ids = np.random.default_rng(0), [f"s{i}" for i in range(48)]
    samples = pd.DataFrame({"donor": [f"d{i % 12}" for i in range(48)]}, ids)
    values = pd.DataFrame(np.tile(rng.lognormal(5, 1, (300, 12)), 4) * rng.lognormal(0, 0.5, (300, 48)), columns=ids)
    table = select_families(values[ids[:24]], samples, "~ donor", families="LOGNO").predict(samples[24:])
    new_values = values[ids[24:]].to_numpy().ravel()
    # Maximum-likelihood intervals cover only 72%.
    assert 0.93 < ((table["q0.025"] < new_values) & (new_values < table["q0.975"])).mean() < 0.97


def test_learned_priors_beat_maximum_likelihood_on_sparse_overdispersed_counts(select_families):
    counts = pd.DataFrame(np.random.default_rng(1).negative_binomial(1 / 40, 1 / (1 + 40 * 200), (400, 112)))
    train_matrix, new_matrix = counts.rename(columns=str).iloc[:, :12], counts.rename(columns=str).iloc[:, 12:]
    learned_scores, unpenalised_scores = (
        select_families(train_matrix, families="NBI", shrinkage=shrinkage).validate(new_matrix, crps=False)["log_score"]
        for shrinkage in (1, 0)
    )
    assert (learned_scores - unpenalised_scores).median() > 0


@pytest.mark.parametrize("family", ["LOGNO", "logLO"])
def test_many_covariates_do_not_collapse_scale_of_sparse_rounded_counts(select_families, rng, family):
    samples = pd.DataFrame(rng.normal(size=(100, 24))).add_prefix("x")
    counts = pd.DataFrame(rng.poisson(rng.lognormal(-2, 1.5, (200, 1)), (200, 100)))
    intercept_scores, covariate_scores = (
        select_families(counts, samples, design, kind="count", families=family, n_jobs=-1).scores["log_score"]
        for design in ("~ 1", "~ " + " + ".join(samples))
    )
    # A collapsed scale loses hundreds of nats per value.
    assert (covariate_scores - intercept_scores).min() / 100 > -1


@pytest.mark.parametrize(("n", "size"), [(1, 1), (7, 3), (19, 30)])
def test_invert_with_min_pivot_matches_numpy(n, size):
    factors = np.random.default_rng(size).normal(size=(n, size, 2 * size))
    matrices = factors @ factors.transpose(0, 2, 1)
    inverse, log_determinant = invert_with_min_pivot(matrices, np.full((n, size), 1e-9))
    np.testing.assert_allclose(inverse, np.linalg.inv(matrices), atol=1e-12)
    np.testing.assert_allclose(log_determinant, np.linalg.slogdet(matrices)[1])
