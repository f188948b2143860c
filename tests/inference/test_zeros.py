"""Sparse, paired and on/off features, and the consistency of the columns of `Result.test`."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats


def build_paired_samples(n_pairs):
    return pd.DataFrame(
        {"group": np.repeat(["a", "b"], n_pairs), "pair": [f"d{i}" for i in range(n_pairs)] * 2}
    ).add_prefix("s", axis=0)


def simulate_genes(rng, n_genes, n_samples, log_mean=3.0):
    size = rng.lognormal(2.5, 0.6, (n_genes, 1))
    return rng.negative_binomial(size, size / (size + rng.lognormal(log_mean, 2.2, (n_genes, 1))), (n_genes, n_samples))


@pytest.mark.parametrize("n_pairs", [2, 4, 12])
def test_binomially_split_reads_control_type_one_error(select_families, label_matrix, rng, n_pairs):
    reads = simulate_genes(rng, 2000, n_pairs, log_mean=1.0)
    first_group_reads = rng.binomial(reads, 0.5)
    test_table = select_families(
        label_matrix(np.hstack([first_group_reads, reads - first_group_reads])),
        build_paired_samples(n_pairs),
        "~ pair + group",
    ).test("group")
    assert (test_table["padj"] < 0.05).sum() <= 1
    assert 0.01 < (test_table["pvalue"].dropna() < 0.05).mean() < 0.07


@pytest.mark.parametrize("families", [None, "LOGNO", "PO"])
def test_low_counts_are_not_significant_and_on_off_gene_is(select_families, label_matrix, rng, families):
    y = simulate_genes(rng, 400, 8)
    y[0], y[1], y[2] = [0, 0, 0, 0, 1, 0, 1, 0], [0, 0, 0, 0, 81, 87, 129, 213], [1, 1, 1, 1, 2, 2, 2, 2]
    test_table = select_families(label_matrix(y), build_paired_samples(4), "~ pair + group", families=families).test(
        "group"
    )
    assert test_table["pvalue"].iloc[[0, 2]].min() > 0.05
    assert test_table["pvalue"]["g1"] < (1e-3 if families == "PO" else 1e-4)
    assert test_table["df"].min() >= 1


def test_low_counts_give_mid_p_of_exact_test(select_families, label_matrix, rng):
    y = rng.poisson(2, (500, 8))
    y[:3] = [[0, 0, 0, 0, 1, 1, 1, last_count] for last_count in (1, 2, 3)]
    test_table = select_families(label_matrix(y), build_paired_samples(4), "~ group", offset=None).test()
    np.testing.assert_allclose(test_table["pvalue"][:3], 0.5 ** np.array([4, 5, 6]), rtol=0.2)


def test_few_large_counts_among_zeros_control_type_one_error(select_families, label_matrix, rng):
    y = simulate_genes(rng, 1000, 40)
    y[:300] = rng.permuted(rng.integers(20, 200, (300, 40)) * (np.arange(40) < rng.integers(2, 4, (300, 1))), axis=1)
    pvalues = select_families(label_matrix(y), build_paired_samples(20), "~ group").test()["pvalue"][:300]
    assert (pvalues < 0.05).mean() < 0.07
    assert pvalues.min() > 0.001


def test_no_outlier_is_excluded_with_two_per_group(select_families, label_matrix, rng):
    y = simulate_genes(rng, 1000, 4, log_mean=5.0)
    y[0] = 615, 678, 58, 45
    test_table = select_families(label_matrix(y), build_paired_samples(2), "~ group").test()
    assert test_table["pvalue"].iloc[0] < 1e-3
    assert test_table["outlier"].isna().all()


@pytest.mark.parametrize("kind", ["count", "positive", "unit"])
def test_hurdle_component_contributes_to_pvalue_and_effect(select_families, label_matrix, rng, kind):
    y = rng.lognormal(5, 0.5, (200, 40)) * (rng.random((200, 40)) < 0.7)
    y[:30] = rng.lognormal(5, 0.5, (30, 40)) * (np.arange(40) >= 18)
    y = {"count": y.round(), "positive": y, "unit": y / 1e5}[kind]
    result = select_families(label_matrix(y), build_paired_samples(20), "~ group", kind=kind, offset=None)
    test_table, presence_table = result.test(), result.test(parameter="nu")
    assert test_table["padj"][:30].max() < 1e-3
    assert test_table["lfcLow"][:30].min() > 0
    assert test_table["log2FoldChange"][:30].median() == pytest.approx(np.log2(10), abs=0.6)
    assert (test_table["pvalue"][30:] < 0.05).mean() < 0.08
    assert presence_table["padj"][:30].median() < 1e-3
    assert presence_table["log2FoldChange"][:30].max() < 0


def test_nu_test_of_point_mass_family_matches_logistic_regression(select_families, label_matrix, sample_table, rng):
    y = rng.gamma(4, 2, (6, 24)) * (rng.random((6, 24)) < 0.55)
    test_table = select_families(
        label_matrix(y), sample_table, "~ 1", families=["ZAGA"], nu_design="~ group + age"
    ).test("group", parameter="nu")
    x = sm.add_constant(np.column_stack([sample_table["group"] == "b", sample_table["age"]]))
    for feature_values, (_, feature_row) in zip(y, test_table.iterrows(), strict=True):
        full_fit, null_fit = (sm.Logit(feature_values == 0, design).fit(disp=0) for design in (x, x[:, [0, 2]]))
        assert feature_row["log2FoldChange"] == pytest.approx(full_fit.params[1] / np.log(2), abs=1e-3)
        assert feature_row["stat"] ** 2 == pytest.approx(2 * (full_fit.llf - null_fit.llf), rel=0.25, abs=0.05)
    assert test_table.attrs["scale"] == "log2 odds ratio of nu"


@pytest.mark.parametrize("groups", [None, "pair"])
def test_statistic_pvalue_effect_and_limits_are_mutually_consistent(select_families, label_matrix, rng, groups):
    y = simulate_genes(rng, 600, 12) * (rng.random((600, 12)) > np.repeat([0, 0.3], 300)[:, None])
    y[::3, :6] = rng.binomial(y[::3, :6], rng.uniform(0, 1, (200, 1)))
    test_table = (
        select_families(label_matrix(y), build_paired_samples(6), "~ group", groups=groups)
        .test()
        .dropna(subset="pvalue")
    )
    np.testing.assert_allclose(
        2 * stats.t.sf(test_table["stat"].abs(), test_table["df"]), test_table["pvalue"], rtol=1e-6
    )
    assert ((test_table["lfcLow"] > 0) | (test_table["lfcHigh"] < 0)).equals(test_table["pvalue"] < 0.05)
    assert (test_table["stat"] * test_table["log2FoldChange"] > -1e-6).all()
    assert test_table["log2FoldChange"].between(test_table["lfcLow"], test_table["lfcHigh"]).all()


def test_lfc_shrunk_reduces_squared_error_and_preserves_large_effects(select_families, label_matrix, rng):
    true_effects = np.repeat([3.0, 1, 0], [20, 80, 900]) * rng.choice([-1, 1], 1000)
    thinning_probability = 2.0 ** np.minimum(np.outer(true_effects, np.repeat([-1, 1], 3)), 0)
    test_table = select_families(
        label_matrix(rng.binomial(simulate_genes(rng, 1000, 6, log_mean=5.0), thinning_probability)),
        build_paired_samples(3),
        "~ group",
    ).test()
    shrunk_mse, raw_mse = (np.square(test_table[["lfcShrunk", "log2FoldChange"]].sub(true_effects, axis=0))).mean()
    assert shrunk_mse < raw_mse / 2
    assert (test_table["lfcShrunk"] / true_effects)[:20].median() > 0.9


def test_low_count_features_do_not_increase_padj_of_other_features(select_families, label_matrix, rng):
    y = simulate_genes(rng, 300, 8, log_mean=5.0)
    y[:30, 4:] *= 3
    low_counts = rng.permuted(np.tile([1, 1, 0, 0, 0, 0, 0, 0], (3000, 1)), axis=1)
    test_table = select_families(
        label_matrix(np.vstack([y, low_counts])), build_paired_samples(4), "~ group", families="NBI", offset=None
    ).test()
    subset_padj = stats.false_discovery_control(test_table["pvalue"][:300].dropna())
    is_significant = subset_padj < 0.05
    assert is_significant.sum() > 15
    assert (test_table["padj"][:300].dropna()[is_significant] <= subset_padj[is_significant] * (1 + 1e-9)).all()


def test_feature_with_near_zero_variance_remains_significant(select_families, label_matrix, rng):
    y = rng.normal(0, 0.3, (1000, 6))
    y[0] = [1.0, 1.002, 0.998, 3.0, 3.001, 2.999]
    assert (
        select_families(label_matrix(y), build_paired_samples(3), "~ group", kind="real").test()["pvalue"].iloc[0]
        < 1e-5
    )


def test_depth_dependent_zeros_are_not_significant_in_hurdle_family(select_families, label_matrix, rng):
    depth = np.repeat([1, 4], 20) * rng.lognormal(0, 0.2, 40)
    y = rng.poisson(rng.lognormal(0, 1, (300, 1)) * depth * rng.gamma(10, 0.1, (300, 40)))
    assert (
        select_families(label_matrix(y), build_paired_samples(20), "~ group", families="ZANBI").test()["padj"] < 0.05
    ).sum() <= 2


def test_scaled_low_counts_are_not_significant_when_depth_differs_between_groups(select_families, label_matrix, rng):
    y = rng.poisson(rng.lognormal(2, 2.5, (600, 1)) * np.repeat([1, 4], 20) * rng.gamma(5, 0.2, (600, 40)))
    test_table = select_families(
        label_matrix(y * rng.lognormal(0, 0.05, y.shape)), build_paired_samples(20), "~ group"
    ).test()
    assert (test_table["padj"] < 0.05).sum() <= 2


def test_slope_of_feature_with_zeros_scales_with_covariate_unit(select_families, label_matrix, rng):
    dose_mg = rng.uniform(0, 100, 60)
    y = label_matrix(rng.lognormal(3 + 0.02 * dose_mg, 0.5, (30, 60)) * (rng.random((30, 60)) < 0.4 + dose_mg / 200))
    dose_table = pd.DataFrame({"mg": dose_mg, "g": dose_mg / 1000}, y.columns)
    mg_table, gram_table = (
        select_families(y, dose_table, f"~ {unit}", kind="positive", offset=None).test() for unit in dose_table
    )
    np.testing.assert_allclose(
        gram_table[["log2FoldChange", "lfcLow"]], 1000 * mg_table[["log2FoldChange", "lfcLow"]], rtol=1e-3
    )
    assert mg_table["log2FoldChange"].median() == pytest.approx((0.02 + 0.005 / 0.65) / np.log(2), rel=0.15)


def test_paired_design_with_heavy_tails_controls_type_one_error(select_families, label_matrix, rng):
    y = np.tile(rng.normal(0, 1, (600, 20)), 2) + 0.5 * rng.standard_t(2, (600, 40))
    result = select_families(label_matrix(y), build_paired_samples(20), "~ pair + group")
    pvalues = result.test("group")["pvalue"]
    assert (result.best["family"] != "NO").mean() > 0.5
    assert (pvalues < 0.05).mean() < 0.07
    assert pvalues.min() > 1e-5


def test_nu_test_detects_presence_difference_with_explicit_nu_design(select_families, label_matrix, rng):
    y = label_matrix(rng.lognormal(3, 0.5, (40, 60)) * (rng.random((40, 60)) < np.repeat([0.3, 0.9], 30)))
    test_table = select_families(y, build_paired_samples(30), "~ group", kind="positive", nu_design="~ group").test(
        parameter="nu"
    )
    assert (test_table["padj"] < 0.05).mean() > 0.9
