"""`Result.test` under separation, outliers and pseudoreplication, and its type I error rate."""

import numpy as np
import pandas as pd
import pytest

SELECTION_DEFAULTS = {"design": "~ group + age"}
COUNT_FAMILIES = [None, "PO", "NBI", "PIG", "ZINBI", "LOGNO", "logLO"]

# For each index i, feature g{i} gets a count of 10**6 in sample s{i}.
EXTREME_COUNT_INDICES = [0, 4, 8, 12, 16, 20]
# By families and design: the indices whose sample must be excluded. The outlier rule excludes a sample if it has over
# 75% of the squared scores and the test that includes it has p < 0.05. The other cases must exclude none: logLO (also
# the winner by default) and PIG give the sample under 40%, and LOGNO and PO inflate the variance, so that p > 0.1.
EXPECTED_OUTLIER_INDICES = {
    ("NBI", "~ group"): EXTREME_COUNT_INDICES,
    ("ZINBI", "~ group"): EXTREME_COUNT_INDICES,
    # s16 is the youngest of its group, so the slope of age can fit its count. With s16 included, g16 then has p = 0.14
    # in NBI and ZINBI, and p = 1e-40 in PO, which estimates its dispersion from the residuals of the full fit.
    ("NBI", "~ group + age"): [0, 4, 8, 12, 20],
    ("ZINBI", "~ group + age"): [0, 4, 8, 12, 20],
    ("PO", "~ group + age"): [16],
}


def test_depth_difference_between_groups_gives_no_effect(select_families, count_matrix, sample_table, rng):
    count_matrix.iloc[:, 12:] = rng.negative_binomial(5, 5 / 185, (60, 12))
    test_table = select_families(count_matrix, sample_table).test("group")
    assert abs(test_table["log2FoldChange"].median()) < 0.1
    assert test_table["padj"].min() > 0.05


@pytest.mark.parametrize("families", COUNT_FAMILIES)
@pytest.mark.parametrize("multiplier", [1, 1000])
def test_all_zero_group_is_significant_and_flagged_as_separation(
    select_families, count_matrix, sample_table, families, multiplier
):
    count_matrix.iloc[0] *= np.repeat([0, multiplier], 12)
    test_table = select_families(count_matrix, sample_table, families=families).test("group")
    feature_row = test_table.iloc[0]
    assert feature_row["padj"] < 1e-4
    assert 3 < feature_row["log2FoldChange"] < 30
    assert np.isfinite(feature_row["lfcSE"])
    assert test_table.index[test_table["status"].str.contains("all at a limit")].tolist() == ["g0"]


@pytest.mark.parametrize("size", [0.3, 1.0, 5.0])
def test_six_zeros_among_sparse_cells_give_a_moderate_pvalue(select_families, label_matrix, rng, size):
    y = rng.negative_binomial(size, 0.46 ** (1 / size), (12, 4102))
    y[0, :6] = 0
    matrix = label_matrix(y)
    cell_table = pd.DataFrame({"group": ["a"] * 6 + ["b"] * 4096}, index=matrix.columns)
    assert 0.001 < select_families(matrix, cell_table, "~ group", offset=None).test()["pvalue"].iloc[0] < 0.03


@pytest.mark.parametrize("families", COUNT_FAMILIES)
@pytest.mark.parametrize("design", ["~ group", "~ group + age"])
def test_single_extreme_count_is_not_significant_and_is_excluded_where_it_decides_the_test(
    select_families, count_matrix, sample_table, families, design
):
    for index in EXTREME_COUNT_INDICES:
        count_matrix.iloc[index, index] = 10**6
    test_table = select_families(count_matrix, sample_table, design, families=families).test("group")
    assert test_table["pvalue"].notna().all()
    assert test_table["padj"].min() > 0.05
    expected_outliers = {f"g{index}": f"s{index}" for index in EXPECTED_OUTLIER_INDICES.get((families, design), [])}
    assert test_table["outlier"].dropna().to_dict() == expected_outliers
    assert test_table["status"].str.contains("outlier").equals(test_table["outlier"].notna())


@pytest.mark.parametrize("mean_count", [10, 10_000])
def test_zero_group_is_significant_and_extreme_count_is_not_with_four_per_group(
    select_families, label_matrix, sample_table, rng, mean_count
):
    matrix = label_matrix(rng.negative_binomial(8, 8 / (8 + mean_count), (400, 24))).iloc[:, 8:16].copy()
    matrix.iloc[:30, :4], matrix.iloc[30:60, 5] = 0, 10**6
    padj = select_families(matrix, sample_table[8:16], "~ group").test()["padj"]
    assert padj[:30][(matrix.iloc[:30, 4:] > 0).all(axis=1)].max() < 0.05
    assert padj[30:60].min() > 0.05


def test_group_at_point_mass_is_significant_with_point_mass_status(select_families, label_matrix, sample_table, rng):
    y = rng.lognormal(8, 1, (20, 24))
    y[0, :12], y[1, 3] = 0, 0
    test_table = select_families(label_matrix(y), sample_table, kind="positive").test("group")
    assert test_table["padj"].iloc[0] < 0.01
    assert 0 < test_table["log2FoldChange"].iloc[0] < 30
    assert "point mass" in test_table["status"].iloc[0]
    assert test_table["scale"].iloc[:2].tolist() == ["log2 fold change"] * 2
    assert test_table["status"].iloc[1] == "ok"


def test_status_explains_each_untested_feature_and_contrast(select_families, count_matrix, sample_table):
    count_matrix = count_matrix.astype(float)
    count_matrix.iloc[0] = 0
    count_matrix.loc["g1", sample_table["arm"] == "KO_vs_WT"] = np.nan
    result = select_families(count_matrix, sample_table, "~ arm + age")
    pairwise_table = result.test("arm")
    assert pairwise_table.loc["g0", "status"].str.contains("all values are zero").all()
    involves_missing_level = pairwise_table.loc["g1", "contrast"].str.contains("KO_vs_WT")
    assert (
        pairwise_table.loc["g1", "status"].str.contains("cannot estimate").tolist() == involves_missing_level.tolist()
    )
    assert pairwise_table["pvalue"].notna().tolist() == pairwise_table["status"].str.startswith("ok").tolist()
    assert result.test(term="arm").loc["g1", "status"] == "ok"
    assert select_families(count_matrix[:1], sample_table).test("group")["pvalue"].isna().all()


def test_single_donor_in_a_group_gives_too_few_groups_status(select_families, count_matrix, sample_table):
    sample_table["donor"] = ["A"] * 12 + list("BCDE") * 3
    test_table = select_families(count_matrix, sample_table, "~ group", groups="donor", criterion="bic").test()
    assert test_table["status"].str.contains("too few groups").all()


def test_scale_difference_is_detected_in_sigma_and_not_in_mu(select_families, label_matrix, sample_table, rng):
    y = rng.normal(size=(300, 24))
    y[:100, 12:] *= 4
    result = select_families(label_matrix(y), sample_table, "~ group", sigma_design="~ group")
    test_table = result.test("group", parameter="sigma")
    assert test_table.attrs["scale"] == "log2 ratio of sigma"
    assert test_table["log2FoldChange"][:100].median() == pytest.approx(2, abs=0.25)
    assert (test_table["pvalue"][:100] < 0.05).mean() > 0.8
    assert (test_table["pvalue"][100:] < 0.05).mean() < 0.07
    assert (result.test("group")["pvalue"] < 0.05).mean() < 0.07


def test_winner_without_sigma_is_substituted_in_a_test_of_sigma(select_families, label_matrix, sample_table, rng):
    result = select_families(
        label_matrix(rng.poisson(30, (20, 24))), sample_table, families=["PO", "NBI"], sigma_design="~ group"
    )
    assert (result.best["family"] == "PO").any()
    test_table = result.test("group", parameter="sigma")
    assert (test_table["family"] == "NBI").all()
    assert test_table["pvalue"].min() > 0.001


@pytest.mark.parametrize("criterion", ["log_score", "bic"])
def test_type_one_error_power_and_coverage_hold_with_four_per_group(
    select_families, label_matrix, sample_table, rng, criterion
):
    mean, dispersion = rng.lognormal(4, 1.5, (3000, 1)), rng.lognormal(-2.3, 0.6, (3000, 1))
    fold_change = np.ones((3000, 24))
    fold_change[:500, 12:] = 4
    matrix = label_matrix(
        rng.poisson(mean * fold_change * rng.gamma(1 / dispersion, dispersion, fold_change.shape))
    ).iloc[:, 8:16]
    test_table = select_families(matrix, sample_table[8:16], "~ group", criterion=criterion, offset=None).test()
    differential_rows, null_pvalues = test_table[:500], test_table["pvalue"][500:]
    assert 0.03 < (null_pvalues < 0.05).mean() < 0.07
    assert (null_pvalues < 0.001).mean() <= 0.0025
    assert (differential_rows["padj"] < 0.05).mean() > 0.8
    assert 0.92 < ((differential_rows["lfcLow"] < 2) & (differential_rows["lfcHigh"] > 2)).mean() < 0.98


def test_groups_option_corrects_type_one_error_of_pseudoreplication(select_families, label_matrix, sample_table, rng):
    donor_indices = pd.factorize(sample_table["donor"])[0]
    matrix = label_matrix(
        rng.poisson(np.exp(4 + rng.normal(0, 0.5, (1500, 8))[:, donor_indices] + rng.normal(0, 0.2, (1500, 24))))
    )
    assert (select_families(matrix, sample_table, "~ group").test(independent=True)["pvalue"] < 0.05).mean() > 0.2
    assert (
        0.02 < (select_families(matrix, sample_table, "~ group", groups="donor").test()["pvalue"] < 0.05).mean() < 0.07
    )


def test_hurdle_family_detects_an_all_zero_group(select_families, count_matrix, sample_table):
    count_matrix.iloc[0, :12] = 0
    feature_row = select_families(count_matrix, sample_table, families=["ZANBI"]).test("group").iloc[0]
    assert feature_row["pvalue"] < 1e-4
    assert feature_row["log2FoldChange"] > 2


@pytest.mark.parametrize("families", [None, "TF"])
def test_group_of_constant_imputed_values_is_significant_with_correct_effect(
    select_families, label_matrix, sample_table, rng, families
):
    y = rng.normal(size=(60, 24))
    y[0, :12] = -4
    feature_row = select_families(label_matrix(y), sample_table, families=families).test("group").iloc[0]
    assert feature_row["padj"] < 1e-6
    assert feature_row["log2FoldChange"] == pytest.approx(y[0, 12:].mean() + 4, abs=0.3)


def test_effect_is_correct_where_mu_is_a_shape_parameter(select_families, label_matrix, sample_table, rng):
    y = label_matrix(rng.beta(np.repeat([0.4, 0.8], 12), 5, (200, 24)))
    test_table = select_families(y, sample_table, "~ group", families=["BEo"]).test()
    assert test_table["log2FoldChange"].mean() == pytest.approx(1, abs=0.1)
    assert test_table["difference"].mean() == pytest.approx(0.8 / 5.8 - 0.4 / 5.4, abs=0.01)


@pytest.mark.parametrize("family", ["LO", "TF", "ZINBI"])
def test_large_effect_between_donors_gives_a_bounded_significant_pvalue(
    select_families, label_matrix, sample_table, rng, family
):
    z = 0.3 * rng.standard_t(3, (20, 24)).clip(-3, 3) + np.repeat([-15, 0], 12)
    y = rng.poisson(200 * np.exp(z)) if family == "ZINBI" else z
    pvalues = select_families(
        label_matrix(y), sample_table, "~ group", groups="donor", families=family, offset=None
    ).test()["pvalue"]
    assert pvalues.between(1e-14, 0.02).all()
