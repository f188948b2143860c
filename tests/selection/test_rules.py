from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

import perseo_cv as pc
from perseo_cv.selection.rules import SelectionRule, choose_winners
from perseo_cv.selection.scores import Scores
from perseo_cv.status import Status


@pytest.fixture(scope="module")
def positive_matrix():
    rng = np.random.default_rng(0)
    values = np.vstack([rng.lognormal(2, 1, (20, 60)), rng.gamma(0.6, 9, (20, 60))])
    values[::3, :5] = np.nan
    return pd.DataFrame(values, [f"m{i}" for i in range(40)], [f"s{i}" for i in range(60)])


@pytest.fixture(scope="module")
def result(select_families, positive_matrix):
    return select_families(positive_matrix, families=["LOGNO", "GA", "logTF"], crps=True)


def pivot_scores(result, column):
    return result.scores.pivot(index="feature", columns="family", values=column).loc[result.features, result.candidates]


def get_family_values(table, families):
    return np.array([table.loc[feature, family] for feature, family in families.items()])


@pytest.mark.parametrize("criterion", ["log_score", "crps", "aic", "bic", "gaic"])
def test_without_pooling_the_best_score_wins(result, criterion):
    reselected = result.reselect(criterion, pooling=False)
    utility, best = pivot_scores(reselected, criterion) * (1 if criterion == "log_score" else -1), reselected.best
    sorted_utility = np.sort(utility, axis=1)
    np.testing.assert_allclose(get_family_values(utility, best["family"]), sorted_utility[:, -1])
    np.testing.assert_allclose(best["margin"], sorted_utility[:, -1] - sorted_utility[:, -2])
    np.testing.assert_allclose(pivot_scores(reselected, "weight").sum(axis=1), 1)


def test_pooled_weights_are_posterior_probabilities(select_families, positive_matrix):
    result = select_families(positive_matrix, families=["LOGNO", "GA", "logLO"])
    weight, score = pivot_scores(result, "weight"), pivot_scores(result, "log_score")
    likelihood, mixture_weights = np.exp(score.sub(score.max(axis=1), axis=0)), np.full(3, 1 / 3)
    for _ in range(2000):
        tempered = np.sqrt(likelihood.to_numpy()) * mixture_weights
        mixture_weights = ((tempered / tempered.sum(axis=1, keepdims=True)).sum(axis=0) + np.array([10, 1, 1])) / 52
    joint = likelihood * mixture_weights
    np.testing.assert_allclose(weight, joint.div(joint.sum(axis=1), axis=0), rtol=1e-6)
    best = result.best
    assert best["family"].tolist() == weight.idxmax(axis=1).tolist()
    np.testing.assert_allclose(get_family_values(weight, best["runner_up"]), np.sort(weight, axis=1)[:, -2])
    assert (best["margin"] < 0).any()
    assert not best["decisive"][best["margin"] < 0].any()


@pytest.mark.parametrize("group_size", [1, 4])
def test_margin_and_standard_error_match_clustered_paired_differences(select_families, positive_matrix, group_size):
    donors = pd.Series(np.arange(60) // group_size, positive_matrix.columns, name="donor")
    result = select_families(positive_matrix, donors.to_frame(), groups="donor" if group_size > 1 else None)
    for feature, row in result.best.iloc[::4].iterrows():
        scores = result.pointwise(feature)
        differences = (scores[row["family"]] - scores[row["runner_up"]]).dropna()
        mean_fit = sm.OLS(differences, np.ones(len(differences))).fit(
            cov_type="cluster", cov_kwds={"groups": donors[differences.index]}
        )
        assert (row["n"], row["margin"]) == (len(differences), pytest.approx(differences.sum()))
        assert row["margin_se"] == pytest.approx(len(differences) * mean_fit.bse.iloc[0], rel=1e-5)


def test_aic_margin_and_standard_error_match_paired_differences(select_families, positive_matrix):
    y = positive_matrix.loc["m1"]
    differences = np.subtract(
        *(distribution.logpdf(y, *distribution.fit(y, floc=0)) for distribution in (stats.lognorm, stats.gamma))
    )
    row = select_families(positive_matrix, families=["LOGNO", "GA"], criterion="aic", cv=None, offset=None).best.loc[
        "m1"
    ]
    assert row["margin"] == pytest.approx(2 * abs(differences.sum()), rel=1e-5)
    assert row["margin_se"] == pytest.approx(2 * len(differences) * stats.sem(differences), rel=1e-4)


def choose_from_synthetic_scores(result, log_score, *, paired_se=1.0, max_difference=1.0, n_clusters=60, df=(2, 2, 3)):
    """Return the unpooled choice for features with these scores for LOGNO, GA and logTF."""
    scores = replace(
        result.score_arrays,
        log_score=np.tile(np.array(log_score, float), (40, 1)),
        df=np.tile(df, (40, 1)),
        n_clusters=np.full(40, n_clusters),
        paired_se={"log_score": np.full((40, 3, 3), paired_se)},
        max_paired_difference={"log_score": np.full((40, 3, 3), max_difference)},
    )
    return choose_winners(scores, result.plan.candidates, SelectionRule(pooling=False))


@pytest.mark.parametrize(
    ("log_score", "df", "expected_indices"),
    [
        ([0, -1, 5e-7], (2, 2, 3), (0, 2)),
        ([0, -1, 5e-6], (2, 2, 3), (2, 0)),
        ([5e-7, 0, 0], (2, 2, 3), (1, 0)),
        ([0, 0, 0], (3, 3, 2), (2, 1)),
        ([np.nan, -np.inf, -900], (2, 2, 3), (2, -1)),
        ([np.nan, -np.inf, np.nan], (2, 2, 3), (-1, -1)),
    ],
)
def test_ties_are_broken_by_fewer_parameters_then_by_name(result, log_score, df, expected_indices):
    choice = choose_from_synthetic_scores(result, log_score, df=df)
    assert (choice.winner[0], choice.runner_up[0]) == expected_indices


@pytest.mark.parametrize(
    ("log_score", "overrides", "expected_decisive"),
    [
        ([0, -9, -20], {"paired_se": 3.0}, True),
        ([0, -9, -20], {"paired_se": 5.0}, False),
        ([0, -9, -20], {"paired_se": 3.0, "n_clusters": 3}, False),
        ([0, -9, -20], {"max_difference": 5.0}, False),
        ([0, -3, -20], {"paired_se": 0.1}, False),
        ([0, np.nan, -np.inf], {}, False),
    ],
)
def test_decisive_requires_large_margin_supported_by_many_samples(result, log_score, overrides, expected_decisive):
    assert choose_from_synthetic_scores(result, log_score, **overrides).decisive[0] == expected_decisive


def test_decisive_requires_margin_over_competitor_with_best_unpooled_score(select_families, positive_matrix):
    result = select_families(positive_matrix, families=["LOGNO", "GA", "logLO"])
    log_score = np.repeat([[0.0, -30, -30], [-30, -30, 0]], 2000, axis=0)
    log_score[0] = 0, -0.01, -5.5
    pairwise_ones = np.ones((4000, 3, 3))
    scores = replace(
        Scores.allocate(result.plan, 4000),
        log_score=log_score,
        status=np.full((4000, 3), Status.OK),
        n_clusters=np.full(4000, 60),
        paired_se={"log_score": pairwise_ones},
        max_paired_difference={"log_score": pairwise_ones},
    )
    choice = choose_winners(scores, result.plan.candidates, SelectionRule())
    assert (choice.winner[0], choice.runner_up[0]) == (0, 2)
    assert choice.weight[0, 0] > 0.99
    assert choice.decisive.tolist() == [False] + [True] * 3999


@pytest.mark.parametrize(("margin", "expected_winner"), [(1.5, "LOGNO"), (9.0, "logTF")])
def test_marginal_likelihood_decides_only_between_nested_candidates_within_noise(result, margin, expected_winner):
    scores = replace(
        result.score_arrays,
        log_score=np.tile([0, -50, margin], (40, 1)),
        log_marginal=np.tile([0.0, 50, -3], (40, 1)),
        paired_se={"log_score": np.ones((40, 3, 3))},
    )
    assert (
        result.candidates[choose_winners(scores, result.plan.candidates, SelectionRule()).winner[0]] == expected_winner
    )


def test_single_extreme_value_does_not_make_a_winner_decisive(select_families):
    values = np.random.default_rng(1).normal(0, 1, (30, 50))
    values[:, 0] = 40
    best = select_families(values, families=["NO", "TF"]).best
    assert (best["family"] == "TF").all() and (best["margin"] > 100).all()
    assert not best["decisive"].any()


def test_auto_criterion_cross_validates_only_features_with_ambiguous_bic(select_families, positive_matrix, result):
    auto_result = select_families(positive_matrix, families=result.candidates, criterion="auto")
    is_ambiguous = np.diff(np.sort(pivot_scores(result, "bic"), axis=1)[:, :2])[:, 0] < 6
    assert 5 < is_ambiguous.sum() < 35
    assert auto_result.best["criterion"].tolist() == np.where(is_ambiguous, "log_score", "bic").tolist()
    assert pivot_scores(auto_result, "log_score").notna().all(axis=1).tolist() == is_ambiguous.tolist()
    for feature_mask, criterion in ((is_ambiguous, "log_score"), (~is_ambiguous, "bic")):
        expected = result.reselect(criterion, pooling=False).best
        pd.testing.assert_frame_equal(auto_result.best[feature_mask].drop(columns="criterion"), expected[feature_mask])
    pd.testing.assert_frame_equal(result.reselect("auto").best, auto_result.best)


@pytest.mark.parametrize(
    ("run_options", "criterion", "message"),
    [
        ({}, "crps", "crps=True"),
        ({"criterion": "auto"}, "log_score", "only the close calls"),
        ({"criterion": "auto", "crps": True}, "crps", "only the close calls"),
        ({"criterion": "bic", "cv": None}, "log_score", "cv=None"),
        ({"criterion": "bic", "cv": None}, "auto", "cv=None"),
        ({}, "BIC", "Did you mean 'bic'"),
    ],
)
def test_reselect_rejects_criterion_that_was_not_computed(
    select_families, positive_matrix, run_options, criterion, message
):
    with pytest.raises(pc.InputError, match=message):
        select_families(positive_matrix[:3], families=["LOGNO", "GA"], **run_options).reselect(criterion)


def test_reselect_does_not_modify_the_original_result(result):
    before = result.best.copy()
    assert not result.reselect("gaic", gaic_k=0).best.equals(before)
    pd.testing.assert_frame_equal(result.best, before)
