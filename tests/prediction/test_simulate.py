"""Fitted parameters, z-scores of new samples, and simulated matrices."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import special, stats

import perseo_cv as pc
from perseo_cv.selection.workers import Workers


@pytest.mark.parametrize(
    ("kind", "name"),
    [("count", name) for name in ("NBI", "logLO", "LOGNO", "NO")]
    + [("positive", name) for name in ("GA", "IG", "TF", "shiftGA", "minmaxBE", "ZAGA", "LOGNO+0")]
    + [("unit", name) for name in ("logitNO+01", "BEINF")],
)
def test_parameters_reproduce_fitted_log_likelihood_in_named_family(
    select_families, sample_table, count_matrix, positive_matrix, kind, name
):
    matrix = {"count": count_matrix, "positive": positive_matrix, "unit": positive_matrix / (positive_matrix + 100)}[
        kind
    ][:12].copy()
    if "0" in name or name in ("ZAGA", "BEINF"):
        matrix.iloc[:6, :3], matrix.iloc[:6, 3:5] = 0.0, 1.0
    result = select_families(
        matrix, sample_table, "~ group", kind=kind, families=[name], shrinkage=0, cv=None, criterion="aic"
    )
    table, family = result.parameters(), pc.family(name, rounded=kind == "count")
    assert list(table.columns[:5]) == ["family", "mu", "sigma", "nu", "tau"] and (table["family"] == name).all()
    log_densities = family.logpdf(matrix.to_numpy().ravel(), **table[list(family.parameters)])
    assert_allclose(log_densities.reshape(matrix.shape).sum(axis=1), result.scores["loglik"], rtol=1e-7)


def test_family_resolves_candidate_name_to_distribution_and_validates_input():
    y = np.array([0.0, 0.3, 0.9, 1.0])
    assert_allclose(pc.family("logLO").cdf(y, mu=0.2, sigma=0.5), stats.fisk.cdf(y, 2, scale=np.exp(0.2)))
    assert_allclose(pc.family("logLO", rounded=True).cdf(3, mu=0, sigma=0.5), stats.fisk.cdf(3.5, 2))
    expected = 0.1 + 0.7 * stats.norm.cdf(special.logit(y), 1, 2) + 0.2 * (y == 1)
    assert_allclose(pc.family("logitNO+01").cdf(y, mu=1, sigma=2, p0=0.1, p1=0.2), expected)
    with pytest.raises(pc.InputError, match=r"p0 \+ p1 must be a probability"):
        pc.family("logitNO+01").mean(mu=1, sigma=2, p0=0.6, p1=0.6)
    with pytest.raises(pc.InputError, match="Did you mean 'logLO'"):
        pc.family("loglo")


def test_residuals_of_new_sample_match_least_squares_z_scores(select_families, sample_table, positive_matrix):
    values = np.log(positive_matrix) - 5
    result = select_families(values.iloc[:, 1:], sample_table, families="NO", shrinkage=0)
    expected = (values.iloc[:, 0] - values.iloc[:, 1:].mean(axis=1)) / values.iloc[:, 1:].std(axis=1, ddof=0)
    assert_allclose(result.residuals(values.iloc[:, 0]).iloc[:, 0], expected, atol=1e-5)


def test_residuals_of_new_counts_are_normal_and_independent_of_other_samples(
    select_families, sample_table, count_matrix
):
    result, new_matrix = (
        select_families(count_matrix.iloc[:, :24], sample_table, "~ group", cv=2),
        count_matrix.iloc[:, 24:],
    )
    z_scores = result.residuals(new_matrix, sample_table)
    assert stats.kstest(z_scores.to_numpy().ravel(), "norm").statistic < 0.05
    assert_frame_equal(result.residuals(new_matrix[["s30"]], sample_table), z_scores[["s30"]])
    with pytest.warns(pc.InputWarning, match="has the id of a training sample"):
        result.residuals(count_matrix[["s00"]], sample_table)


@pytest.fixture(scope="module")
def correlated_result(select_families):
    """A result on sparse counts, in which the first 20 features have a latent correlation of 0.49."""
    rng, n_samples = np.random.default_rng(0), 500
    loadings = np.repeat([[0.7], [0.0]], 20, axis=0)
    latent = loadings * rng.normal(size=n_samples) + np.sqrt(1 - loadings**2) * rng.normal(size=(40, n_samples))
    cell_table = pd.DataFrame({"group": ["a", "b"] * (n_samples // 2)}, [f"s{i}" for i in range(n_samples)])
    counts = stats.nbinom.ppf(special.ndtr(latent), 2, 2 / (2 + np.resize([0.3, 0.9], n_samples)))
    matrix = pd.DataFrame(np.vstack([counts, np.zeros(n_samples)]), [f"g{i}" for i in range(41)], cell_table.index)
    return select_families(matrix, cell_table, "~ group", families="NBI", offset=None, cv=2)


def test_simulated_counts_match_observed_marginals_and_correlation(correlated_result):
    new_samples = pd.DataFrame({"group": ["b"] * 4000}, [f"n{i}" for i in range(4000)])
    simulated, observed = (
        correlated_result.simulate(new_samples, rng=1),
        correlated_result.study.dataset.matrix.iloc[:, 1::2],
    )
    assert (simulated.dtypes == np.int64).all() and not simulated.loc["g40"].any()
    frequencies = np.bincount(simulated[:40].to_numpy().ravel())[:4] / simulated[:40].size
    assert_allclose(frequencies, stats.nbinom.pmf(range(4), 2, 2 / 2.9), atol=0.015)
    for block in (slice(20), slice(20, 40)):
        simulated_correlation, observed_correlation = (
            np.corrcoef(matrix[block])[np.triu_indices(20, 1)].mean() for matrix in (simulated, observed)
        )
        assert simulated_correlation == pytest.approx(observed_correlation, abs=0.05)


def test_simulated_value_depends_only_on_seed_feature_id_and_sample_id(correlated_result):
    full_matrix, table = correlated_result.simulate(rng=3), correlated_result.study.dataset.samples
    parallel_result = replace(correlated_result, workers=Workers(2, False, 7))
    assert_frame_equal(parallel_result.simulate(table[::-7], 3, features=["g5", "g1"]), full_matrix.iloc[[5, 1], ::-7])
    assert (correlated_result.simulate(rng=4) != full_matrix).to_numpy().mean() > 0.3


def test_simulate_applies_and_validates_size_factors_and_trials(select_families, sample_table, count_matrix):
    result, new_samples = (
        select_families(count_matrix, sample_table, families="NBI", cv=2),
        sample_table[:2].assign(depth=[1.0, 10.0]),
    )
    relative_depths = result.simulate(new_samples, size_factors="depth").div(count_matrix.mean(axis=1), axis=0).mean()
    assert_allclose(relative_depths, [1, 10], rtol=0.25)
    with pytest.raises(pc.InputError, match="size_factors must be finite numbers > 0"):
        result.simulate(new_samples, size_factors=[1, 0])
    binomial_result = select_families(count_matrix[:5].clip(upper=500), sample_table, trials=500, cv=2)
    assert (binomial_result.simulate(new_samples, trials=3) <= 3).all().all()
    with pytest.raises(pc.InputError, match="Pass trials"):
        binomial_result.simulate(new_samples)
