import numpy as np
import pandas as pd
import pytest
from scipy import stats

import perseo_cv as pc


def compute_leave_one_out_z_scores(values):
    training_sets = [values.drop(columns=sample) for sample in values]
    return np.column_stack(
        [
            (values[sample] - training.mean(axis=1)) / training.std(axis=1, ddof=0)
            for sample, training in zip(values, training_sets, strict=True)
        ]
    )


def test_normal_residuals_equal_held_out_z_scores_in_both_tails(select_families, positive_matrix):
    values = np.log(positive_matrix)
    values.iloc[0, 0], values.iloc[1, 1], values.iloc[2, 2] = 18, -8, 1e3
    actual = select_families(values, families="NO", cv=pc.LeaveOneOut(), shrinkage=0).residuals().to_numpy()
    expected = compute_leave_one_out_z_scores(values)
    assert expected[0, 0] > 20 and expected[1, 1] < -20
    np.testing.assert_allclose(actual, np.minimum(expected, 37.5194), rtol=1e-4, atol=1e-6)


def test_randomised_quantile_residual_is_uniform_within_probability_mass_of_count(select_families):
    counts = pd.DataFrame(np.random.default_rng(4).poisson(1.5, (200, 20)))
    residuals = select_families(counts, families="PO", cv=pc.LeaveOneOut(), offset=None, shrinkage=0).residuals()
    means = (counts.sum(axis=1).to_numpy()[:, None] - counts) / 19
    uniform_draws = (stats.norm.cdf(residuals) - stats.poisson.cdf(counts - 1, means)) / stats.poisson.pmf(
        counts, means
    )
    assert uniform_draws.min() > -1e-4 and uniform_draws.max() < 1 + 1e-4
    assert stats.kstest(uniform_draws.ravel(), "uniform").pvalue > 0.01
    assert np.abs(np.corrcoef(uniform_draws.T) - np.eye(20)).max() < 0.3


def test_point_masses_give_standard_normal_residuals(select_families):
    rng = np.random.default_rng(5)
    values = np.choose(rng.choice(3, (40, 200), p=[0.3, 0.2, 0.5]), [0.0, 1.0, rng.beta(3, 5, (40, 200))])
    assert stats.kstest(select_families(values, families="BE+01").residuals().to_numpy().ravel(), "norm").pvalue > 0.01


def test_residual_of_repeatedly_held_out_sample_averages_the_cdfs(select_families, positive_matrix):
    values, sample_ids = np.log(positive_matrix), positive_matrix.columns
    splits = [(sample_ids[1:20], sample_ids[:1]), (sample_ids[20:], sample_ids[:1])]
    residuals = select_families(values, families="NO", kind="real", cv=splits, shrinkage=0).residuals()
    cdfs = [
        stats.norm.cdf(values["s00"], values[train_ids].mean(axis=1), values[train_ids].std(axis=1, ddof=0))
        for train_ids, _ in splits
    ]
    np.testing.assert_allclose(residuals["s00"], stats.norm.ppf(np.mean(cdfs, axis=0)), atol=1e-5)
    assert residuals.drop(columns="s00").isna().all(axis=None)


def test_residuals_use_the_winning_family_of_each_feature(select_families, positive_matrix):
    positive_matrix.iloc[:6], positive_matrix.iloc[11], positive_matrix.iloc[0, 3] = (
        np.random.default_rng(6).gamma(0.5, 9, (6, 40)),
        5.0,
        np.nan,
    )
    result = select_families(positive_matrix, families=["LOGNO", "GA"], offset=None)
    residuals = result.residuals()
    for family in ("LOGNO", "GA"):
        is_winner = result.best["family"] == family
        assert is_winner.any()
        pd.testing.assert_frame_equal(
            residuals[is_winner], select_families(positive_matrix, families=family, offset=None).residuals()[is_winner]
        )
    assert residuals.isna().sum(axis=1).tolist() == [1] + [0] * 10 + [40]


def test_residuals_are_invariant_to_order_chunks_and_workers(select_families, count_matrix, sample_table):
    first = select_families(count_matrix, sample_table, "~ group").residuals()
    second = select_families(count_matrix.iloc[::-1, ::-1], sample_table, "~ group", chunk_size=7, n_jobs=2).residuals()
    pd.testing.assert_frame_equal(first, second.iloc[::-1, ::-1], atol=1e-7)


def test_residuals_without_cross_validation_raise_input_error(select_families, positive_matrix):
    with pytest.raises(pc.InputError, match="cv=None"):
        select_families(positive_matrix, cv=None, criterion="bic").residuals()


def test_residuals_by_feature_matches_scipy(positive_matrix):
    positive_matrix.iloc[0, :9], positive_matrix.iloc[1] = np.nan, np.nan
    table = pc.residuals_by_feature(positive_matrix)
    assert table.loc["m1"].drop("n").isna().all()
    for feature in ("m0", "m2"):
        values = positive_matrix.loc[feature].dropna()
        normal_scores = stats.norm.ppf(stats.mstats.plotting_positions(values, 0.375, 0.375))
        expected = [
            stats.skew(values, bias=False),
            stats.kurtosis(values, bias=False),
            np.corrcoef(values, normal_scores)[0, 1],
        ]
        np.testing.assert_allclose(table.loc[feature, ["skewness", "kurtosis", "normal_correlation"]], expected)


def test_residuals_by_sample_flags_only_the_permuted_sample(select_families, count_matrix, sample_table):
    assert not pc.residuals_by_sample(select_families(count_matrix).residuals())["outlier"].any()
    count_matrix["s07"] = np.random.default_rng(7).permutation(count_matrix["s07"])
    table = pc.residuals_by_sample(select_families(count_matrix, sample_table).residuals())
    assert table.index[table["outlier"]].tolist() == [table.index[0]] == ["s07"]
