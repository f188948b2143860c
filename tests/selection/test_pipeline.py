"""End-to-end properties of `select_families`: no leakage, invariance to order and workers, and complete statuses."""

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

SELECTION_DEFAULTS = {"design": "~ group + age"}


@pytest.fixture
def study_inputs():
    rng = np.random.default_rng(0)
    sample_ids = [f"s{i}" for i in range(24)]
    count_matrix = pd.DataFrame(
        rng.negative_binomial(5, 0.1, (60, 24)), index=[f"g{i}" for i in range(60)], columns=sample_ids
    )
    return count_matrix, pd.DataFrame(
        {"group": ["a"] * 12 + ["b"] * 12, "age": rng.uniform(20, 80, 24)}, index=sample_ids
    )


def get_feature_scores(result, feature):
    return result.scores.query("feature == @feature").set_index("family")


def assert_tables_equal(actual, expected, **tolerance):
    for table_name in ("best", "scores"):
        pd.testing.assert_frame_equal(
            getattr(actual, table_name), getattr(expected, table_name), check_exact=not tolerance, **tolerance
        )


@pytest.mark.parametrize(
    ("kind", "families"), [("count", None), ("positive", ["TF", "GA", "logLO", "shiftGA", "minmaxBE", "LOGNO+0"])]
)
def test_held_out_sample_does_not_change_other_scores_of_its_fold(select_families, study_inputs, kind, families):
    count_matrix, sample_table = study_inputs
    fold_labels = pd.Series(np.arange(24) % 4, sample_table.index)
    options = {"design": "~ group + bs(age, df=3)", "cv": fold_labels, "kind": kind, "families": families}
    before = select_families(count_matrix, sample_table, **options).pointwise("g3")
    count_matrix["s0"] *= 7
    count_matrix.loc["g3", "s0"] = 100_000
    sample_table.loc["s0", "age"] = 95
    after = select_families(count_matrix, sample_table, **options).pointwise("g3")

    other_test_ids = fold_labels.index[fold_labels == 0].drop("s0")
    assert before.loc[other_test_ids].notna().all(axis=None)
    pd.testing.assert_frame_equal(after.loc[other_test_ids], before.loc[other_test_ids], check_exact=True)
    assert (after[fold_labels != 0] != before[fold_labels != 0]).any().all()


def test_results_are_invariant_to_order_orientation_workers_and_chunks(select_families, study_inputs):
    count_matrix, sample_table = study_inputs
    count_matrix = count_matrix.astype(float)
    count_matrix.iloc[5, 3] = count_matrix.iloc[40, [0, 20]] = np.nan
    expected = select_families(count_matrix, sample_table, n_jobs=1)
    shuffled_table = sample_table.sample(frac=1, random_state=1)
    assert_tables_equal(select_families(count_matrix, shuffled_table, n_jobs=-1), expected)
    assert_tables_equal(select_families(count_matrix[shuffled_table.index], shuffled_table, n_jobs=-1), expected)
    assert_tables_equal(select_families(count_matrix.T, sample_table, n_jobs=-1), expected)
    assert_tables_equal(select_families(count_matrix, sample_table, n_jobs=2, chunk_size=7), expected)
    assert_tables_equal(select_families(count_matrix, sample_table, n_jobs=-1, chunk_size=1), expected)


@pytest.mark.parametrize("storage", ["int32", "float32", "Int64", "sparse"])
def test_results_are_invariant_to_dtype_and_sparse_storage(select_families, study_inputs, storage):
    count_matrix, sample_table = study_inputs
    if storage == "sparse":
        stored_matrix = pd.DataFrame.sparse.from_spmatrix(
            sparse.csc_array(count_matrix), count_matrix.index, count_matrix.columns
        )
    else:
        stored_matrix = count_matrix.astype(storage)
    assert_tables_equal(
        select_families(stored_matrix, sample_table), select_families(count_matrix.astype(float), sample_table)
    )


@pytest.mark.parametrize("design", ["~ age + group", "~ 0 + group + I(age / 365)", "~ relabelled + age"])
def test_results_are_invariant_to_design_coding(select_families, study_inputs, design):
    count_matrix, sample_table = study_inputs
    sample_table["relabelled"] = sample_table["group"].map({"a": "z", "b": "b"})
    fold_labels = pd.Series(np.arange(24) % 4, sample_table.index)
    assert_tables_equal(
        select_families(count_matrix, sample_table, design, cv=fold_labels),
        select_families(count_matrix, sample_table, cv=fold_labels),
        atol=1e-6,
    )


def test_change_of_unit_shifts_log_scores_by_the_log_jacobian(select_families, study_inputs):
    count_matrix, sample_table = study_inputs
    values = count_matrix.where(count_matrix > 20, 0) / 7.3
    families = ["LOGNO+0", "logTF+0", "ZAGA", "ZAIG", "WEI+0", "NO+0", "BCCG+0"]
    first, second = (
        select_families(values * unit, sample_table, kind="positive", families=families) for unit in (1, 1000)
    )
    shift = np.log(1000) * (values > 0).sum(axis=1).to_numpy().repeat(len(families))
    np.testing.assert_allclose(second.scores["log_score"] + shift, first.scores["log_score"], atol=1e-5, rtol=0)
    assert second.best["family"].equals(first.best["family"])


def test_sigma_design_without_intercept_gets_one_and_winners_are_unit_invariant(select_families, study_inputs):
    count_matrix, sample_table = study_inputs
    values = pd.DataFrame(
        np.random.default_rng(2).normal(5, 1, count_matrix.shape), count_matrix.index, count_matrix.columns
    )
    first, second = (
        select_families(values * unit, sample_table, kind="real", sigma_design="~ 0 + age") for unit in (1, 1000)
    )
    assert first.best["family"].equals(second.best["family"])
    assert (first.best["family"] == "NO").mean() > 0.9
    assert "intercept was added" in first.summary()


def test_missing_values_are_excluded_only_for_their_feature(select_families, study_inputs):
    count_matrix, sample_table = study_inputs
    fold_labels, missing_ids = pd.Series(np.arange(24) % 4, sample_table.index), ["s1", "s14", "s15"]
    incomplete_matrix = count_matrix.astype(float)
    incomplete_matrix.loc["g0", missing_ids] = np.nan
    options = {"offset": None, "priors": "fixed"}
    result = select_families(incomplete_matrix, sample_table, cv=fold_labels, **options)
    subset_result = select_families(
        count_matrix.drop(columns=missing_ids),
        sample_table.drop(missing_ids),
        cv=fold_labels.drop(missing_ids),
        **options,
    )
    assert result.best["n"].tolist() == [21] + [24] * 59
    columns = ["df", "loglik", "bic", "log_score"]
    pd.testing.assert_frame_equal(
        get_feature_scores(result, "g0")[columns], get_feature_scores(subset_result, "g0")[columns], atol=1e-6
    )


def test_feature_missing_in_a_whole_group_has_fewer_degrees_of_freedom(select_families, study_inputs):
    count_matrix, sample_table = study_inputs
    count_matrix = count_matrix.astype(float)
    count_matrix.iloc[0, :12] = count_matrix.iloc[1, 1:12] = np.nan
    result = select_families(count_matrix, sample_table, families="NBI")
    assert result.scores["df"][:3].tolist() == [3, 4, 4]
    assert result.best["n"].iloc[:3].tolist() == [12, 12, 24]


def test_singleton_factor_level_is_unscored_and_reported_in_summary(select_families, study_inputs):
    count_matrix, sample_table = study_inputs
    sample_table.loc["s5", "group"] = "c"
    result = select_families(count_matrix, sample_table)
    pointwise = result.pointwise("g0")
    assert pointwise.loc["s5"].isna().all()
    assert pointwise.drop("s5").notna().all(axis=None)
    assert (result.best["n"] == 23).all()
    assert "60 values of 60 features are unscored" in result.summary()


def test_repeatedly_held_out_sample_contributes_its_mean_score(select_families, study_inputs):
    count_matrix, sample_table = study_inputs
    sample_indices = np.arange(24)
    partitions = (sample_indices % 3, sample_indices // 2 % 4)
    splits = [
        (sample_indices[fold_labels != fold], sample_indices[fold_labels == fold])
        for fold_labels in partitions
        for fold in np.unique(fold_labels)
    ]
    partition_scores = [
        select_families(count_matrix, sample_table, cv=pd.Series(fold_labels, sample_table.index)).scores["log_score"]
        for fold_labels in partitions
    ]
    np.testing.assert_allclose(
        select_families(count_matrix, sample_table, cv=splits).scores["log_score"], np.mean(partition_scores, axis=0)
    )


def test_degenerate_features_have_no_winner_and_a_specific_status(select_families, study_inputs):
    count_matrix, sample_table = study_inputs
    count_matrix = count_matrix.astype(float)
    count_matrix.iloc[:5] = np.array([0, 7, 0, np.nan, np.nan])[:, None]
    count_matrix.iloc[2, 4], count_matrix.iloc[4, [0, 1, 20]] = 9, [3, 5, 8]
    result = select_families(count_matrix, sample_table)
    assert result.best["family"][:5].isna().all()
    for status, reason in zip(
        result.best["status"], ["zero", "constant", "single", "missing", "too few"], strict=False
    ):
        assert reason in status
    assert (result.best["status"][5:] == "ok").all()
    assert result.scores["log_score"].isna().equals(result.scores["status"] != "ok")


@pytest.mark.parametrize("shrinkage", [0, 1])
def test_fits_at_a_parameter_boundary_are_valid(select_families, study_inputs, shrinkage):
    count_matrix, sample_table = study_inputs
    count_matrix.iloc[0] = np.arange(24) % 2
    count_matrix.iloc[1] = 50 + np.arange(24) % 3
    count_matrix.iloc[2, :12] = 0
    result = select_families(count_matrix, sample_table, shrinkage=shrinkage, offset=None)
    assert (result.best["status"] == "ok").all()
    loglik = result.scores.pivot(index="feature", columns="family", values="loglik")
    assert loglik.notna().all(axis=None)
    assert (loglik["ZINBI"] > loglik["NBI"] - 1e-6).all()
    np.testing.assert_allclose(loglik["NBI"][["g0", "g1"]], loglik["PO"][["g0", "g1"]], atol=1e-6)


def test_exact_zeros_and_ones_require_a_family_with_point_masses(select_families, study_inputs):
    count_matrix, sample_table = study_inputs
    proportions = count_matrix / 200
    proportions.iloc[0, :3], proportions.iloc[1, 5] = 0, 1
    assert all(name.endswith("+01") for name in select_families(proportions, sample_table).candidates)
    result = select_families(proportions, sample_table, families=["BE", "NO", "BEINF0", "BEINF1", "logitNO+01"])
    eligible = (
        result.scores.assign(ok=result.scores["status"] == "ok").query("ok").groupby("feature")["family"].agg(set)
    )
    assert eligible["g0"] == {"BEINF0", "logitNO+01"}
    assert eligible["g1"] == {"BEINF1", "logitNO+01"}
    assert len(eligible["g2"]) == 5
    assert "point mass" in get_feature_scores(result, "g0")["status"]["NO"]


def test_value_outside_estimated_bounds_scores_minus_infinity_and_is_reported(select_families, study_inputs):
    count_matrix, sample_table = study_inputs
    values = count_matrix + 0.25
    values.iloc[0, 0] = 5000.5
    result = select_families(values, sample_table, kind="positive", families=["minmaxBE", "LOGNO"])
    scores = get_feature_scores(result, "g0")
    assert scores["log_score"]["minmaxBE"] == -np.inf
    assert scores["df"].to_dict() == {"minmaxBE": 6, "LOGNO": 4}
    assert result.best["family"]["g0"] == "LOGNO"
    assert "outside the support: minmaxBE on" in result.summary()
    fixed_bounds_result = select_families(values, sample_table, kind="positive", families="minmaxBE", bounds=(0, 1e4))
    assert np.isfinite(fixed_bounds_result.scores["log_score"]).all()
    assert (fixed_bounds_result.scores["df"] == 4).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"families": ["NBI", "normall"]}, "normall.*Did you mean 'NO'"),
        ({"families": ["NBI", "NBI"]}, "NBI more than once"),
        ({"families": []}, "empty"),
        ({"families": "logGA"}, "after log the family must be"),
        ({"families": "BB"}, "trials"),
        ({"families": "BE"}, "between 0 and 1"),
        ({"families": "ZAGA"}, "point mass"),
        ({"families": "NBI", "kind": "positive"}, "densities"),
        ({"families": "PO", "sigma_design": "~ group"}, "sigma_design would go unused"),
        ({"bounds": (0, 1)}, "bounds applies to"),
        ({"families": "minmaxBE", "bounds": (5, 1)}, "bounds must be"),
        ({"criterion": "bicc"}, "Did you mean 'bic'"),
        ({"cv": None}, "cv=None"),
        ({"shrinkage": -1}, "shrinkage"),
        ({"priors": "learnt"}, "Did you mean 'learned'"),
        ({"n_jobs": 0}, "n_jobs"),
    ],
)
def test_invalid_options_raise_before_any_fitting(select_families, study_inputs, monkeypatch, options, message):
    monkeypatch.delattr("perseo_cv.fitting.training.TrainingSet.fit")
    with pytest.raises(ValueError, match=message):
        select_families(*study_inputs, **options)


@pytest.mark.parametrize("detection", [None, "auto"])
def test_no_fold_fails_when_paired_design_is_saturated_by_missing_values(select_families, detection):
    rng = np.random.default_rng(0)
    sample_table = pd.DataFrame({"pair": np.repeat(list("abcd"), 2), "arm": ["x", "y"] * 4})
    log_values = (
        rng.normal(9, 1.5, (400, 1)) + rng.normal(0, 0.6, (400, 4)).repeat(2, axis=1) + rng.normal(0, 0.4, (400, 8))
    )
    matrix = np.where(log_values + rng.normal(0, 1, log_values.shape) > 8, np.exp(log_values), np.nan)
    status = select_families(matrix, sample_table, "~ pair + arm", detection=detection).scores["status"]
    assert not status.str.startswith("failed").any()
