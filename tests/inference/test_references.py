"""`Result.test` compared with least squares, GLMs and direct implementations of the published formulas."""

import mpmath
import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import linalg, special, stats

from perseo_cv.inference.cluster_score_test import run_cluster_score_test
from perseo_cv.inference.pvalues import combine_lancaster, compute_f_log_pvalue

SELECTION_DEFAULTS = {"design": "~ group + age"}


@pytest.mark.parametrize(("family", "kind"), [("NO", "real"), ("LOGNO", "positive"), ("logitNO", "unit")])
def test_normal_family_matches_least_squares(select_families, label_matrix, sample_table, rng, family, kind):
    """Five features are too few for empirical Bayes moderation, so the test is unmoderated."""
    z = rng.normal(1, 2, (5, 24))
    z[0, [2, 17]] = np.nan
    y = {"real": z, "positive": np.exp(z), "unit": special.expit(z)}[kind]
    effect_unit = 1 if kind == "real" else np.log(2)
    result = select_families(label_matrix(y), sample_table, "~ group + age + arm", families=[family], kind=kind)
    fits = [smf.ols("z ~ group + age + arm", sample_table.assign(z=feature_values)).fit() for feature_values in z]
    for coefficient in ("group[T.b]", "age", "Intercept"):
        actual = result.test({coefficient: 1})[["log2FoldChange", "lfcSE", "lfcLow", "stat", "pvalue"]] * [
            *[effect_unit] * 3,
            1,
            1,
        ]
        expected = [
            [
                fit.params[coefficient],
                fit.bse[coefficient],
                fit.conf_int()[0][coefficient],
                fit.tvalues[coefficient],
                fit.pvalues[coefficient],
            ]
            for fit in fits
        ]
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-5)
    expected = [sm.stats.anova_lm(fit, typ=2).loc["arm", ["F", "PR(>F)"]] for fit in fits]
    np.testing.assert_allclose(result.test(term="arm")[["stat", "pvalue"]], expected, rtol=1e-3)


def test_poisson_family_matches_quasi_poisson_f_test(select_families, count_matrix, sample_table, rng):
    offset = sample_table["age"] * 0 + rng.normal(0, 0.1, 24)
    test_table = select_families(count_matrix[:4], sample_table, "~ group", families=["PO"], offset=offset).test()
    for feature, y in count_matrix[:4].iterrows():
        full_fit, null_fit = (
            smf.glm(formula, sample_table.assign(y=y), family=sm.families.Poisson(), offset=offset).fit()
            for formula in ("y ~ group", "y ~ 1")
        )
        assert test_table.loc[feature, "log2FoldChange"] == pytest.approx(full_fit.params.iloc[1] / np.log(2), abs=1e-5)
        f_statistic = (null_fit.deviance - full_fit.deviance) / (full_fit.pearson_chi2 / 22)
        assert test_table.loc[feature, "stat"] ** 2 == pytest.approx(f_statistic, rel=0.1)


def test_identity_link_effect_is_log_ratio_of_fitted_locations(select_families, label_matrix, sample_table, rng):
    y = (
        rng.normal(1000, 30, (3, 24))
        + 2000 * (sample_table["group"] == "b").to_numpy()
        + 5 * sample_table["age"].to_numpy()
    )
    test_table = select_families(label_matrix(y), sample_table, families=["NO"], kind="positive").test("group")
    for feature_values, effect in zip(y, test_table["log2FoldChange"], strict=True):
        fit = smf.ols("y ~ group + age", sample_table.assign(y=feature_values)).fit()
        mean_b, mean_a = (fit.predict(sample_table.assign(group=level)).mean() for level in "ba")
        assert effect == pytest.approx(np.log2(mean_b / mean_a), rel=1e-5)


def test_binomial_effect_is_log_odds_ratio_with_difference_of_proportions(
    select_families, label_matrix, sample_table, rng
):
    y = label_matrix(rng.binomial(50, np.repeat([0.2, 0.6], 12), (3, 24)))
    test_table = select_families(y, sample_table, "~ group", trials=50, families=["BI"]).test()
    proportion_a, proportion_b = y.iloc[:, :12].mean(axis=1) / 50, y.iloc[:, 12:].mean(axis=1) / 50
    assert test_table.attrs["scale"] == "log2 odds ratio"
    np.testing.assert_allclose(
        test_table["log2FoldChange"],
        np.log2(proportion_b / (1 - proportion_b) * (1 - proportion_a) / proportion_a),
        rtol=1e-4,
    )
    np.testing.assert_allclose(test_table["difference"], proportion_b - proportion_a, rtol=1e-4)
    np.testing.assert_allclose(test_table["baseMean"], (proportion_a + proportion_b) / 2)


def test_equal_sized_clusters_match_t_test_of_cluster_means(select_families, label_matrix, sample_table, rng):
    sample_table["donor"] = np.arange(24) // 3
    y = rng.normal(size=(12, 24)) + rng.normal(size=(12, 8)).repeat(3, axis=1)
    cluster_means = y.reshape(12, 8, 3).mean(axis=2)
    test_table = select_families(label_matrix(y), sample_table, "~ group", groups="donor", families=["NO"]).test()
    expected = stats.ttest_ind(cluster_means[:, 4:], cluster_means[:, :4], axis=1)
    np.testing.assert_allclose(test_table["pvalue"], expected.pvalue, rtol=1e-5)
    np.testing.assert_allclose(test_table["lfcLow"], expected.confidence_interval().low, rtol=1e-4)


def test_paired_clusters_match_paired_t_test(select_families, label_matrix, sample_table, rng):
    sample_table["donor"] = np.arange(24) % 12
    y = rng.normal(size=(12, 24)) + np.tile(rng.normal(0, 3, (12, 12)), 2)
    test_table = select_families(label_matrix(y), sample_table, "~ group", groups="donor", families=["NO"]).test()
    np.testing.assert_allclose(test_table["pvalue"], stats.ttest_rel(y[:, 12:], y[:, :12], axis=1).pvalue, rtol=1e-5)


@pytest.mark.parametrize("n_constraints", [1, 2])
def test_cluster_score_test_matches_dense_cr2_sandwich_formula(rng, n_constraints):
    clusters = np.repeat(np.arange(9), rng.integers(1, 6, 9))
    n_samples = len(clusters)
    x, y, contrast = (
        np.column_stack([np.ones(n_samples), rng.normal(size=(n_samples, 3))]),
        rng.normal(size=n_samples),
        rng.normal(size=(4, n_constraints)),
    )
    bread = np.linalg.inv(x.T @ x)
    residual_maker = np.eye(n_samples) - x @ bread @ x.T
    whitened_contrast = contrast @ linalg.inv(linalg.sqrtm(contrast.T @ bread @ contrast))
    cluster_masks = [clusters == cluster for cluster in range(9)]
    influence = np.array(
        [
            residual_maker[:, mask]
            @ linalg.inv(linalg.sqrtm(residual_maker[mask][:, mask]))
            @ x[mask]
            @ bread
            @ whitened_contrast
            for mask in cluster_masks
        ]
    )
    cluster_scores, estimate = np.einsum("gnq,n->gq", influence, y), whitened_contrast.T @ bread @ x.T @ y
    gram = np.einsum("gns,hnt->ghst", influence, influence)
    eta = (
        n_constraints
        * (n_constraints + 1)
        / (np.einsum("ghst,ghts->", gram, gram) + np.einsum("ghss,ghtt->", gram, gram))
    )
    f_statistic = (
        estimate
        @ np.linalg.solve(cluster_scores.T @ cluster_scores, estimate)
        * (eta - n_constraints + 1)
        / (eta * n_constraints)
    )

    null_design = x @ linalg.null_space(contrast.T)
    design, is_tested = (
        np.linalg.qr(np.hstack([null_design, x @ bread @ contrast]))[0].T,
        np.arange(4) >= 4 - n_constraints,
    )
    actual = run_cluster_score_test(y[None], design[None], is_tested[None], np.zeros(1, int), clusters)
    np.testing.assert_allclose(np.ravel(actual), [f_statistic, eta - n_constraints + 1])


def test_statistic_matches_limma_moderated_t_under_limma_model(select_families, label_matrix, sample_table, rng):
    """The reference moderated t uses the true prior, whereas `Result.test` must estimate it."""
    variance = 0.2 * 8 / rng.chisquare(8, (2000, 1))
    y = rng.normal(0, np.sqrt(variance), (2000, 6)) + rng.normal(0, 0.5, (2000, 1)) * np.repeat([0, 1], 3)
    test_table = select_families(
        label_matrix(y), sample_table.iloc[9:15].set_axis(label_matrix(y).columns), "~ group", families="NO"
    ).test()
    pooled_variance = (y[:, :3].var(axis=1, ddof=1) + y[:, 3:].var(axis=1, ddof=1)) / 2
    moderated_t = (y[:, 3:].mean(axis=1) - y[:, :3].mean(axis=1)) / np.sqrt(
        (8 * 0.2 + 4 * pooled_variance) / 12 * 2 / 3
    )
    expected = stats.norm.ppf(stats.t.cdf(moderated_t, 12))
    assert np.polyfit(expected, test_table["stat"], 1)[0] == pytest.approx(1, abs=0.05)
    assert np.std(test_table["stat"] - expected) < 0.15


def test_threshold_matches_treat_test_of_mccarthy_and_smyth(select_families, label_matrix, sample_table, rng):
    y = rng.normal(size=(8, 24)) + np.outer(np.linspace(-3, 3, 8), np.repeat([0, 1], 12))
    test_table = select_families(label_matrix(y), sample_table, "~ group", families="NO").test(threshold=1)
    t_test = stats.ttest_ind(y[:, 12:], y[:, :12], axis=1)
    absolute_effect = np.abs(y[:, 12:].mean(axis=1) - y[:, :12].mean(axis=1))
    standard_error = absolute_effect / np.abs(t_test.statistic)
    expected = stats.t.sf((absolute_effect - 1) / standard_error, 22) + stats.t.sf(
        (absolute_effect + 1) / standard_error, 22
    )
    np.testing.assert_allclose(test_table["pvalue"], expected, rtol=5e-3)
    np.testing.assert_allclose(2 * stats.t.sf(test_table["stat"].abs(), test_table["df"]), test_table["pvalue"])


def test_combine_lancaster_is_uniform_under_null_and_preserves_a_single_component(rng):
    log_pvalues, weights = np.log(rng.random((2, 20_000))), np.tile([[0.9], [0.1]], 20_000)
    assert stats.kstest(np.exp(combine_lancaster(log_pvalues, weights)), "uniform").pvalue > 0.01
    np.testing.assert_allclose(combine_lancaster(log_pvalues, weights * [[1], [0]]), log_pvalues[0])


def test_compute_f_log_pvalue_is_accurate_where_pvalue_underflows():
    f_statistics, ones = np.array([1e3, 1e5, 1e9]), np.ones(3)
    expected = [
        float(mpmath.log(mpmath.betainc(500, 0.5, 0, 1000 / (1000 + f), regularized=True))) for f in f_statistics
    ]
    np.testing.assert_allclose(compute_f_log_pvalue(f_statistics, ones, 1000 * ones), expected, rtol=1e-5)
