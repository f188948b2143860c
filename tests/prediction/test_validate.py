import numpy as np
import pandas as pd
import properscoring
import pytest
import statsmodels.formula.api as smf
from scipy import stats

import perseo_cv as pc
from perseo_cv.prediction.summaries import compare_with_cv


def split_samples(matrix):
    return matrix.iloc[:, :24].copy(), matrix.iloc[:, 24:].copy()


def test_validation_scores_match_least_squares(select_families, positive_matrix, sample_table):
    train_matrix, new_matrix = split_samples(np.log(positive_matrix))
    table = select_families(
        train_matrix, sample_table, "~ group + age", families="NO", kind="real", shrinkage=0
    ).validate(new_matrix, sample_table)
    for feature, y in new_matrix.iterrows():
        fit = smf.ols(
            "y ~ group + age", sample_table.loc[train_matrix.columns].assign(y=train_matrix.loc[feature])
        ).fit()
        mean, sd = fit.predict(sample_table.loc[new_matrix.columns]), np.sqrt(fit.ssr / 24)
        assert table.loc[feature, "log_score"] == pytest.approx(stats.norm.logpdf(y, mean, sd).sum(), rel=1e-5)
        assert table.loc[feature, "crps"] == pytest.approx(properscoring.crps_gaussian(y, mean, sd).mean(), rel=1e-5)
    assert (table["n"] == 16).all()


def test_mixture_log_score_weights_candidate_densities_per_sample(select_families, positive_matrix):
    train_matrix, new_matrix = split_samples(positive_matrix)
    result = select_families(train_matrix, families=["LOGNO", "GA"], shrinkage=0, offset=None)
    table, weights = result.validate(new_matrix), result.scores.set_index(["feature", "family"])["weight"]
    for feature, y in new_matrix.iterrows():
        densities = {
            "LOGNO": stats.lognorm.pdf(y, *stats.lognorm.fit(train_matrix.loc[feature], floc=0)),
            "GA": stats.gamma.pdf(y, *stats.gamma.fit(train_matrix.loc[feature], floc=0)),
        }
        mixture_density = sum(weights[feature, name] * density for name, density in densities.items())
        row = table.loc[feature]
        assert row["log_score_mixture"] == pytest.approx(np.log(mixture_density).sum(), rel=1e-5)
        assert row["log_score"] == pytest.approx(np.log(densities[row["family"]]).sum(), rel=1e-5)


@pytest.mark.parametrize("divisor", [1, 60])
def test_validation_log_score_equals_that_of_equivalent_fold(select_families, count_matrix, sample_table, divisor):
    """The size factor reference is frozen after training, for both deep and sparse counts."""
    count_matrix //= divisor
    train_matrix, new_matrix = split_samples(count_matrix)
    table = select_families(train_matrix, sample_table, "~ group", families="NBI").validate(new_matrix, sample_table)
    single_fold_result = select_families(
        count_matrix, sample_table, "~ group", families="NBI", cv=[(train_matrix.columns, new_matrix.columns)]
    )
    is_scored = table["status"] == "ok"
    assert is_scored.sum() > 20
    np.testing.assert_allclose(
        table["log_score"][is_scored], single_fold_result.scores["log_score"][is_scored.to_numpy()], rtol=1e-9
    )


def test_validation_score_of_new_sample_is_independent_of_other_new_samples(
    select_families, count_matrix, sample_table
):
    train_matrix, new_matrix = split_samples(count_matrix)
    result = select_families(train_matrix, sample_table, "~ group + age")
    joint_table = result.validate(new_matrix, sample_table)
    separate_tables = (
        result.validate(new_matrix.iloc[:, :1], sample_table),
        result.validate(new_matrix.iloc[::-1, :0:-1], sample_table),
    )
    for column in ("log_score", "log_score_mixture"):
        np.testing.assert_allclose(
            separate_tables[0][column] + separate_tables[1][column], joint_table[column], rtol=1e-12
        )


def test_validation_is_invariant_to_chunks_and_workers(select_families, count_matrix, sample_table):
    train_matrix, new_matrix = split_samples(count_matrix)
    first, second = (
        select_families(train_matrix, sample_table, **options).validate(new_matrix)
        for options in ({}, {"chunk_size": 7, "n_jobs": 2})
    )
    pd.testing.assert_frame_equal(first, second, rtol=1e-9)


def test_validate_rejects_training_samples_and_training_groups(select_families, positive_matrix, sample_table):
    result = select_families(positive_matrix.iloc[:, :23], sample_table, groups="donor")
    with pytest.raises(pc.InputError, match="s22"):
        result.validate(positive_matrix.iloc[:, 22:], sample_table)
    with pytest.raises(pc.InputError, match="d11"):
        result.validate(positive_matrix.iloc[:, 23:], sample_table)


def test_unscored_values_are_counted_and_reported_in_status_and_summary(select_families, positive_matrix, sample_table):
    train_matrix, new_matrix = split_samples(positive_matrix)
    train_matrix.loc["m0", sample_table["group"][:24] == "b"] = np.nan
    train_matrix.loc["m1"], new_matrix.loc["m2", "s30"], new_matrix.loc["m3", "s30"] = 5.0, np.nan, 0.0
    table = select_families(train_matrix, sample_table, "~ group").validate(new_matrix.drop("m4"), sample_table)
    assert table["n"][:6].tolist() == [8, 0, 15, 16, 0, 16]
    assert table["n_unscored"].tolist() == [8] + [0] * 11
    assert table["status"][:5].str.split(":").str[0].tolist() == ["ok", "skipped", "ok", "lost", "unscored"]
    assert table["log_score"][["m1", "m4"]].isna().all()
    assert table.loc["m3", "log_score"] == -np.inf

    comparison, ok_rows = compare_with_cv(table), table[table["status"] == "ok"]
    assert comparison["infinite"].tolist() == [0, 1, 1]
    expected = [(ok_rows["cv_log_score"] / ok_rows["cv_n"]).mean(), (ok_rows["log_score"] / ok_rows["n"]).mean()]
    np.testing.assert_allclose(comparison["mean"][:2], expected)
    for phrase in ("8 values of 1 feature ", "outside the winner's support", "m4", f"{expected[1]:.4f}"):
        assert phrase in table.attrs["summary"]


def test_validation_without_cross_validation_reports_missing_cv_scores(select_families, positive_matrix):
    train_matrix, new_matrix = split_samples(positive_matrix)
    table = select_families(train_matrix, cv=None, criterion="bic").validate(new_matrix, crps=False)
    assert np.isfinite(table["log_score"]).all()
    assert table[["cv_log_score", "crps"]].isna().all(axis=None)
    assert "12 features have no cross-validated score" in pc.validation_summary(table)


def test_binomial_validation_uses_and_requires_new_trials(select_families, count_matrix):
    (train_matrix, new_matrix), (train_trials, new_trials) = (
        split_samples(count_matrix),
        split_samples(count_matrix + 30),
    )
    result = select_families(train_matrix, trials=train_trials, families="BI", shrinkage=0)
    proportion = (train_matrix.sum(axis=1) / train_trials.sum(axis=1)).to_numpy()[:, None]
    expected = stats.binom.logpmf(new_matrix, new_trials, proportion).sum(axis=1)
    np.testing.assert_allclose(result.validate(new_matrix, trials=new_trials)["log_score"], expected, rtol=1e-5)
    with pytest.raises(pc.InputError, match="trials"):
        result.validate(new_matrix)
