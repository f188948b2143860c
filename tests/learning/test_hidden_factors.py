"""Hidden factors, residual structure and outliers, on simulated matrices with known parameters."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse, special

import perseo_cv as pc


def simulate_cohort(seed, n_features=300, n_samples=40, n_factors=2, loading_sd=0.4):
    """Return log means with hidden factors (the first is a batch), the sample table, the factors and the generator."""
    rng = np.random.default_rng(seed)
    factors = rng.normal(size=(n_samples, n_factors))
    sample_table = pd.DataFrame({"side": np.resize(["a", "b"], n_samples), "age": rng.uniform(20, 80, n_samples)})
    sample_table["batch"] = np.where(rng.random(n_samples) < 0.5, "x", "y")
    factors[:, :1] = np.where(sample_table[["batch"]] == "x", 1.3, -1.3)[:, :n_factors]
    log_means = rng.normal(4, 1, (n_features, 1)) + rng.normal(0, loading_sd, (n_features, n_factors)) @ factors.T
    return log_means, sample_table.rename("s{:03}".format), factors, rng


def draw_counts(log_means, sample_table, rng, size=25):
    return pd.DataFrame(rng.poisson(rng.gamma(size, np.exp(log_means) / size)), columns=sample_table.index).rename(
        "g{}".format
    )


def compute_r_squared(true_factors, estimated_factors):
    design = np.column_stack([np.ones(len(estimated_factors)), estimated_factors])
    return 1 - (true_factors - design @ np.linalg.lstsq(design, true_factors)[0]).var(axis=0) / true_factors.var(axis=0)


def draw_values_of_kind(kind, log_means, sample_table, rng):
    noisy_log_means = log_means + rng.normal(0, 0.2, log_means.shape)
    if kind == "binomial":
        return rng.binomial(40, special.expit(noisy_log_means - 4)), {"trials": 40, "families": ["BB"]}
    if kind == "sparse":
        return sparse.csr_array(rng.poisson(np.exp(noisy_log_means - 3.5))), {"families": ["NBI", "logLO"]}
    values = {
        "positive": np.exp(noisy_log_means),
        "real": noisy_log_means - 4,
        "unit": special.expit(noisy_log_means - 4),
    }[kind]
    return np.where(rng.random(values.shape) < 0.1, np.nan, values), {"kind": kind}


@pytest.mark.parametrize("kind", ["binomial", "sparse", "positive", "real", "unit"])
def test_hidden_factors_are_recovered_for_every_kind_and_improve_log_score(select_families, kind):
    log_means, sample_table, factors, rng = simulate_cohort(0, 150)
    values, options = draw_values_of_kind(kind, log_means, sample_table, rng)
    result, baseline = (select_families(values, sample_table, hidden=hidden, **options) for hidden in ("auto", 0))
    assert result.hidden.shape in [(40, 2), (40, 3)] and baseline.hidden.shape == (40, 0)
    assert (compute_r_squared(factors, result.hidden) > 0.85).all()
    assert (result.scores["log_score"] - baseline.scores["log_score"]).mean() > 2


@pytest.mark.parametrize("log_abundance", [-1.5, 4.0])
def test_hidden_auto_finds_no_factor_in_independent_features_with_variable_depth(select_families, log_abundance):
    log_means, sample_table, _, rng = simulate_cohort(1, 400, 150, 0)
    matrix = draw_counts(log_means - 4 + log_abundance + rng.normal(0, 0.6, 150), sample_table, rng, 3)
    result, baseline = (
        select_families(matrix, sample_table, hidden=hidden, families=["NBI"]) for hidden in ("auto", 0)
    )
    assert result.hidden.empty and "none stands out" in result.summary() and "structure" not in baseline.summary()
    pd.testing.assert_frame_equal(result.scores, baseline.scores)


def test_held_out_value_does_not_leak_into_factors_of_its_feature_or_scores_of_its_fold(select_families):
    log_means, sample_table, _, rng = simulate_cohort(2, 80)
    matrix, options = draw_counts(log_means, sample_table, rng), {"hidden": 2, "offset": None, "families": ["NBI"]}
    before = select_families(matrix, sample_table, "~ side", **options)
    changed_index = before.plan.fold_states[0].test[0]
    matrix.iloc[5, changed_index] = 20 * matrix.iloc[5, changed_index] + 100
    after = select_families(matrix, sample_table, "~ side", chunk_size=17, **options)
    old_factors, new_factors = (result.plan.fold_states[0].designs["mu"].hidden_factors for result in (before, after))
    feature_half, other_indices = old_factors.half_indices[5], np.delete(np.arange(40), changed_index)
    np.testing.assert_array_equal(new_factors.values[feature_half], old_factors.values[feature_half])
    np.testing.assert_array_equal(new_factors.values[:, other_indices], old_factors.values[:, other_indices])
    assert not np.array_equal(
        new_factors.values[1 - feature_half, changed_index], old_factors.values[1 - feature_half, changed_index]
    )
    other_test_ids = sample_table.index[before.plan.fold_states[0].test[1:]]
    pd.testing.assert_frame_equal(
        after.pointwise("g5").loc[other_test_ids], before.pointwise("g5").loc[other_test_ids], check_exact=True
    )


def test_new_samples_are_projected_independently_and_identically_after_loading(select_families, tmp_path):
    log_means, sample_table, _, rng = simulate_cohort(3, 200, 50)
    matrix, new_ids = draw_counts(log_means, sample_table, rng), sample_table.index[40:]
    result = select_families(matrix.drop(columns=new_ids), sample_table, "~ side", hidden="auto", families=["NBI"])
    validation_table, z_scores = (
        result.validate(matrix[new_ids], sample_table, crps=False),
        result.residuals(matrix[new_ids], sample_table),
    )
    assert (validation_table["log_score"] / 10).mean() == pytest.approx(
        (validation_table["cv_log_score"] / 40).mean(), abs=0.1
    )
    assert z_scores.stack().std() == pytest.approx(1, abs=0.08)
    result.save(tmp_path / "run")
    loaded = pc.load(tmp_path / "run", progress=False)
    pd.testing.assert_frame_equal(
        loaded.residuals(matrix[new_ids[:1]], sample_table), z_scores[new_ids[:1]], check_names=False
    )
    pd.testing.assert_frame_equal(loaded.hidden, result.hidden)
    pd.testing.assert_frame_equal(loaded.pointwise("g0"), result.pointwise("g0"))
    # Without a matrix for the new samples, their hidden factors are integrated out.
    interval = result.predict(sample_table.loc[new_ids], quantiles=(0.05, 0.95))
    values = matrix[new_ids].stack().to_numpy()
    assert np.mean((interval["q0.05"] <= values) & (values <= interval["q0.95"])) == pytest.approx(0.9, abs=0.04)


def test_hidden_factor_correlated_with_tested_term_controls_type_one_error(select_families):
    log_means, sample_table, _, rng = simulate_cohort(4, 600, 30)
    sample_table["side"] = np.where((sample_table["batch"] == "x") ^ (np.arange(30) % 4 == 0), "a", "b")
    is_differential = np.arange(600) < 60
    log_means += np.outer(is_differential * rng.choice([-0.5, 0.5], 600), sample_table["side"] == "b")
    matrix = draw_counts(log_means, sample_table, rng)
    with_factors, without_factors = (
        select_families(matrix, sample_table, "~ side", hidden=hidden, families=["NBI"]).test()
        for hidden in ("auto", 0)
    )
    assert (
        (with_factors["pvalue"][~is_differential] < 0.05).mean()
        < 0.075
        < 0.2
        < (without_factors["pvalue"][~is_differential] < 0.05).mean()
    )
    assert (with_factors["padj"][is_differential] < 0.05).mean() > 0.9


def test_summary_names_unused_column_associated_with_residual_structure(select_families):
    log_means, sample_table, _, rng = simulate_cohort(5, 100)
    matrix = draw_counts(log_means, sample_table, rng)

    def get_summary(design):
        return " ".join(select_families(matrix, sample_table, design, families=["NBI"]).summary().split())

    assert "strong structure: 2 hidden factors" in get_summary("~ side") and "follow it: batch (" in get_summary(
        "~ side"
    )
    assert "1 hidden factor," in get_summary("~ side + batch") and "follow it" not in get_summary("~ side + batch")


def test_unmodelled_pseudoreplication_raises_input_error(select_families):
    log_means, sample_table, _, rng = simulate_cohort(6, 100, 24, 0)
    sample_table = sample_table.assign(donor=np.arange(24) // 3, lane=np.arange(24) % 2 + 2 * (np.arange(24) // 6))
    sample_table = sample_table.assign(side=np.repeat(["a", "b"], 12), time=np.arange(24) % 3)
    matrix = draw_counts(log_means + rng.normal(0, 0.2, (100, 8)).repeat(3, axis=1), sample_table, rng)

    options = {"samples": sample_table, "families": ["NBI"]}

    with pytest.raises(pc.InputError, match=r"'donor' has 8 groups.*\(1 \| donor\).*independent=True"):
        select_families(matrix, design="~ side + time", **options).test("side")
    tables = [
        select_families(matrix, design="~ side + time", **options).test("time"),
        select_families(matrix, design="~ side", **options).test(independent=True),
        select_families(matrix, design="~ side + (1 | donor)", **options).test(),
        select_families(matrix, design="~ side", groups="donor", **options).test(),
        select_families(draw_counts(log_means, sample_table, rng), design="~ side", **options).test(),
    ]
    assert all(table["pvalue"].notna().all() for table in tables)


@pytest.mark.parametrize(
    ("hidden", "message"),
    [
        (-1, "number of factors >= 0"),
        ("many", "number of factors >= 0"),
        (True, "number of factors >= 0"),
        (9, "residual degrees of freedom for"),
        (11, "enough for"),
    ],
)
def test_invalid_hidden_option_raises_input_error(select_families, hidden, message):
    log_means, sample_table, _, rng = simulate_cohort(7, 100, 12)
    with pytest.raises(pc.InputError, match=message):
        select_families(draw_counts(log_means, sample_table, rng), sample_table, hidden=hidden)


@pytest.fixture(scope="module")
def outlier_study(select_families):
    """A result and its cohort, in which eight means are multiplied by 0.1 or 5. Two training outliers are in g0."""
    log_means, sample_table, _, rng = simulate_cohort(8, 300, 62)
    entries = [(0, 3), (0, 9), (1, 3), (2, 20), (3, 30), (4, 40), (5, 60), (0, 61)]
    log_means[:6] += 6 - log_means[:6].mean(axis=1, keepdims=True)
    expected_means = [np.exp(log_means[entry]) for entry in entries]
    for entry_index, entry in enumerate(entries):
        log_means[entry] += np.log(0.1 if entry_index % 2 else 5)
    matrix = draw_counts(log_means, sample_table, rng, 50)
    result = select_families(matrix.iloc[:, :60], sample_table, hidden="auto")
    return result, matrix, sample_table, [(f"g{i}", f"s{j:03}") for i, j in entries], expected_means


def test_outliers_are_detected_without_masking(outlier_study):
    result, matrix, _, outlier_entries, expected_means = outlier_study
    table = result.outliers()
    assert list(table) == ["feature", "sample", "value", "expected", "z", "pvalue", "padj"]
    table = table.set_index(["feature", "sample"])
    assert set(outlier_entries[:6]) <= set(table.index) and len(table) <= 8
    outlier_rows = table.loc[outlier_entries[:6]]
    np.testing.assert_allclose(outlier_rows["expected"], expected_means[:6], rtol=0.15)
    assert (
        list(outlier_rows["value"]) == [matrix.loc[entry] for entry in outlier_entries[:6]]
        and list(np.sign(outlier_rows["z"])) == [1, -1] * 3
    )


def test_outlier_pvalues_are_uniform_and_adjusted_within_each_sample(outlier_study):
    from statsmodels.stats.multitest import multipletests

    table = outlier_study[0].outliers(padj=1)
    assert len(table) == 300 * 60
    for alpha in (0.1, 0.01):
        assert 0.6 * alpha < (table["pvalue"] < alpha).mean() < 1.2 * alpha
    sample_rows = table[table["sample"] == "s003"]
    np.testing.assert_allclose(sample_rows["padj"], multipletests(sample_rows["pvalue"], method="fdr_by")[1])


def test_outliers_of_new_sample_are_independent_of_other_new_samples(outlier_study):
    result, matrix, sample_table, outlier_entries, _ = outlier_study
    joint_table, single_table = (result.outliers(matrix[ids], sample_table) for ids in (["s060", "s061"], ["s061"]))
    assert set(zip(joint_table["feature"], joint_table["sample"], strict=True)) == set(outlier_entries[6:])
    pd.testing.assert_frame_equal(single_table, joint_table[joint_table["sample"] == "s061"].reset_index(drop=True))


def test_heavy_tailed_data_give_few_outliers(select_families):
    values = np.random.default_rng(9).standard_t(3, (200, 80))
    assert select_families(values).outliers()["sample"].nunique() <= 4


@pytest.mark.parametrize("is_new", [False, True])
def test_silenced_gene_is_an_outlier_and_not_an_excess_zero(select_families, is_new):
    rng = np.random.default_rng(0)
    counts = pd.DataFrame(rng.negative_binomial(40, 40 / (40 + rng.lognormal(6, 0.5, (200, 1))), (200, 60)))
    counts.iloc[:10, 0], counts.iloc[10:20, 0] = 0, 20
    result = select_families(counts.iloc[:, int(is_new) :])
    outlier_table = result.outliers(counts.iloc[:, :1]) if is_new else result.outliers()
    assert set(outlier_table.query("sample == '0'")["feature"]) >= set(map(str, range(20)))
