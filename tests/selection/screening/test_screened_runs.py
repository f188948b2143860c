"""Screened runs, compared with the full run on the same matrix."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import perseo_cv as pc
from perseo_cv.selection import cross_validation
from perseo_cv.selection.screening import allocation
from perseo_cv.selection.screening.acquisition import ACQUISITION_FUNCTIONS

pytestmark = pytest.mark.slow

FAMILIES = ["NBI", "PO", "PIG", "ZINBI", "LOGNO", "logLO"]
N_FEATURES, N_SAMPLES, N_INFLATED = 1000, 40, 40
SAMPLE_IDS = [f"s{i}" for i in range(N_SAMPLES)]
SAMPLE_TABLE = pd.DataFrame({"group": np.resize(["a", "b"], N_SAMPLES)}, SAMPLE_IDS)
SELECTION_DEFAULTS = {"samples": SAMPLE_TABLE, "design": "~ group"}


def label_matrix(values):
    return pd.DataFrame(values, [f"g{i}" for i in range(len(values))], SAMPLE_IDS)


def simulate_mixed_counts(seed=0, n_features=N_FEATURES):
    """Return negative binomial counts. The first `N_INFLATED` are zero-inflated; the last quarter is log-logistic."""
    rng, shape = np.random.default_rng(seed), (n_features, N_SAMPLES)
    mean = np.exp(rng.uniform(3, 6, (n_features, 1)) + rng.normal(0, 0.5, (n_features, 1)) * (np.arange(N_SAMPLES) % 2))
    values = rng.poisson(rng.gamma(4, mean / 4))
    values[:N_INFLATED] *= rng.random((N_INFLATED, N_SAMPLES)) > 0.3
    values[-n_features // 4 :] = np.rint(mean * np.exp(rng.logistic(0, 0.4, shape)))[-n_features // 4 :]
    return label_matrix(values)


def run_screening(matrix, **options):
    return pc.screen_features(matrix, SAMPLE_TABLE, "~ group", **{"families": FAMILIES, "progress": False} | options)


def pivot_scores(result, column):
    return result.scores.pivot(index="feature", columns="family", values=column).loc[result.best.index]


def flag_fitted_candidates(result):
    return pivot_scores(result, "status") != "screened out"


def compute_regret(full_result, screened_result):
    """Return the mean loss of the screened winners in the full run's log-score, per observation."""
    scores, has_winner = (
        full_result.scores.set_index(["feature", "family"])["log_score"],
        full_result.best["status"] == "ok",
    )
    full_scores, screened_scores = (
        scores[list(result.best["family"][has_winner].items())].to_numpy() for result in (full_result, screened_result)
    )
    return np.mean((full_scores - screened_scores) / full_result.best["n"][has_winner])


@pytest.fixture(scope="module")
def full_result(select_families):
    return select_families(simulate_mixed_counts(), families=FAMILIES)


@pytest.fixture(scope="module")
def screened_result(select_families):
    return select_families(simulate_mixed_counts(), families=FAMILIES, screen=0.1)


def test_screening_with_half_of_the_fits_has_negligible_regret(full_result, screened_result):
    assert flag_fitted_candidates(full_result).all(axis=None)
    assert flag_fitted_candidates(screened_result).mean(axis=None) <= 0.5
    assert flag_fitted_candidates(screened_result).all(axis=1).sum() >= 100
    assert abs(compute_regret(full_result, screened_result)) < 0.003
    assert "Screening made" in screened_result.summary()


def test_scores_of_fitted_candidates_equal_those_of_full_run(full_result, screened_result):
    is_fitted = screened_result.scores["status"] != "screened out"
    columns = ["status", "df", "loglik", "bic", "log_score"]
    pd.testing.assert_frame_equal(
        screened_result.scores.loc[is_fitted, columns], full_result.scores.loc[is_fitted, columns]
    )
    assert screened_result.scores.loc[~is_fitted, ["loglik", "log_score"]].isna().all(axis=None)
    assert (screened_result.scores.loc[~is_fitted, "weight"] == 0).all()


@pytest.mark.parametrize("criterion", ["log_score", "bic"])
def test_winner_is_decisive_only_if_all_candidates_were_fitted(screened_result, criterion):
    is_decisive = screened_result.reselect(criterion).best["decisive"]
    assert is_decisive.any()
    assert flag_fitted_candidates(screened_result)[is_decisive].all(axis=None)


@pytest.mark.parametrize("acquisition", ACQUISITION_FUNCTIONS)
def test_rare_family_is_recovered_without_inflating_its_mixture_weight(select_families, full_result, acquisition):
    result = select_families(simulate_mixed_counts(), families=FAMILIES, screen=pc.Screen(0.2, acquisition))
    assert (result.best["family"][:N_INFLATED] == "ZINBI").mean() >= 0.9
    assert np.count_nonzero(result.pooling_weight) == 200
    assert result.pooling_weight.sum() == pytest.approx(N_FEATURES)
    weight_errors = np.abs(result.choice.mixture_weights - full_result.choice.mixture_weights)
    assert weight_errors[FAMILIES.index("ZINBI")] < 0.04
    assert weight_errors.max() < 0.2  # 200 features determine the weights of similar families imprecisely.


def test_frequency_weights_correct_oversampling_of_rare_families():
    screening = run_screening(simulate_mixed_counts(), acquisition="psp")
    assert (screening.subset["family"] == "ZINBI").mean() > 0.2
    assert screening.shares["ZINBI"] == pytest.approx(N_INFLATED / N_FEATURES, abs=0.03)


def test_no_candidate_is_fitted_twice_to_a_feature(select_families, monkeypatch):
    fitted_pairs, score_chunk = [], cross_validation.score_chunk

    def record_and_score_chunk(chunk, plan):
        fitted_pairs.extend(
            (feature_index, candidate.name) for feature_index in chunk.feature_indices for candidate in plan.candidates
        )
        return score_chunk(chunk, plan)

    monkeypatch.setattr(cross_validation, "score_chunk", record_and_score_chunk)
    result = select_families(simulate_mixed_counts(), families=FAMILIES, screen=pc.Screen(0.1, "entropy"))
    assert len(fitted_pairs) == len(set(fitted_pairs)) == flag_fitted_candidates(result).sum().sum()


def test_screening_is_invariant_to_order_storage_workers_and_chunks(select_families):
    matrix, options = (
        simulate_mixed_counts(n_features=400),
        {"families": FAMILIES, "screen": pc.Screen(0.15, "entropy")},
    )
    first = select_families(matrix, **options)
    shuffled = matrix.sample(frac=1, random_state=1).sample(frac=1, random_state=2, axis=1)
    second = select_families(shuffled.astype(pd.SparseDtype(float, 0)), n_jobs=2, chunk_size=77, **options)
    assert sparse.issparse(second.study.dataset.values)
    pd.testing.assert_frame_equal(
        flag_fitted_candidates(second).loc[matrix.index], flag_fitted_candidates(first), check_names=False
    )
    pd.testing.assert_frame_equal(second.best.loc[matrix.index], first.best, check_names=False)


def test_rng_determines_the_random_subset():
    first, second = (
        set(run_screening(simulate_mixed_counts(), rng=seed, acquisition="random").subset.index) for seed in (0, 1)
    )
    assert len(first) == len(second) == 100
    assert len(first & second) < 30


@pytest.mark.parametrize(
    "options", [{"criterion": "bic", "cv": None}, {"criterion": "auto"}, {"criterion": "crps"}, {"pooling": False}]
)
def test_screening_follows_the_selection_rule(select_families, options):
    matrix, options = simulate_mixed_counts(n_features=300), options | {"families": ["NBI", "PO", "ZINBI", "LOGNO"]}
    full_result, screened_result = (
        select_families(matrix, **options),
        select_families(matrix, screen=pc.Screen(0.3, effort=0.5), **options),
    )
    assert flag_fitted_candidates(screened_result).mean(axis=None) < 0.7
    assert (screened_result.best["family"] == full_result.best["family"]).mean() > 0.85


def test_shortlist_depends_on_criterion():
    matrix = simulate_mixed_counts(n_features=300)
    assert run_screening(matrix, criterion="gaic", gaic_k=1e6).shortlist == ["PO"]
    assert "PO" not in run_screening(matrix, criterion="bic").shortlist


def test_degenerate_features_get_same_status_as_in_full_run(select_families):
    matrix = simulate_mixed_counts(n_features=200).astype(float)
    matrix.iloc[:5] = [[0.0], [7.0], [np.nan], [0.0], [np.nan]] * np.ones(N_SAMPLES)
    matrix.iloc[3, 0], matrix.iloc[4, :2] = 5, [3, 9]
    full_result, screened_result = (
        select_families(matrix, families=FAMILIES),
        select_families(matrix, families=FAMILIES, screen=0.2),
    )
    assert full_result.best["status"][:5].nunique() == 5
    pd.testing.assert_frame_equal(screened_result.best[:5], full_result.best[:5])
    pd.testing.assert_frame_equal(pivot_scores(screened_result, "status")[:5], pivot_scores(full_result, "status")[:5])


def allocate_single_candidate(monkeypatch, candidate_index):
    monkeypatch.setattr(
        allocation, "allocate_candidates", lambda probabilities, _: np.arange(probabilities.shape[1]) == candidate_index
    )


def test_all_candidates_are_fitted_if_allocated_candidates_are_ineligible(select_families, monkeypatch):
    values = np.random.default_rng(0).gamma(3, size=(200, N_SAMPLES))
    values[::2, 0] = 0
    allocate_single_candidate(monkeypatch, 0)
    result = select_families(label_matrix(values), families=["GA", "ZAGA"], screen=0.1)
    assert (result.best["family"][::2] == "ZAGA").all()
    assert (result.best["n"] == N_SAMPLES).all()
    assert not flag_fitted_candidates(result)["ZAGA"][1::2].all()


def test_all_candidates_are_fitted_if_allocated_candidates_score_poorly(select_families, monkeypatch):
    values = np.random.default_rng(0).normal(size=(200, N_SAMPLES))
    values[::2, 0] = 50
    allocate_single_candidate(monkeypatch, 0)
    result = select_families(label_matrix(values), families=["NO", "TF"], screen=0.1)
    assert (result.best["family"][::2] == "TF").all()
    assert flag_fitted_candidates(result)["TF"][1::2].mean() < 0.3


@pytest.mark.parametrize("kind", ["count", "binomial", "positive", "unit", "real"])
def test_screening_has_low_regret_for_every_kind_with_missing_values(select_families, kind):
    rng, shape = np.random.default_rng(3), (400, N_SAMPLES)
    noise = np.where(np.arange(400)[:, None] % 2, rng.normal(size=shape), rng.standard_t(3, shape)) / 2
    proportions = 1 / (1 + np.exp(-noise))
    values = {
        "count": rng.poisson(np.exp(3 + np.clip(noise, -5, 5))),
        "binomial": rng.binomial(30, proportions),
        "positive": np.exp(noise) * (rng.random(shape) > 0.05),
        "unit": np.where(rng.random(shape) > 0.05, proportions, rng.integers(0, 2, shape)),
        "real": noise,
    }[kind]
    matrix = label_matrix(np.where(rng.random(shape) > 0.1, values, np.nan))
    options = {"kind": kind, "trials": 30 if kind == "binomial" else None}
    full_result, screened_result = select_families(matrix, **options), select_families(matrix, screen=0.2, **options)
    assert flag_fitted_candidates(screened_result).mean(axis=None) < 0.7
    pd.testing.assert_frame_equal(screened_result.best[["n", "status"]], full_result.best[["n", "status"]])
    assert compute_regret(full_result, screened_result) < 0.01


@pytest.mark.parametrize(("n_features", "subset_fraction"), [(20, 0.1), (60, 1)])
def test_small_matrix_or_share_of_one_equals_full_run(select_families, n_features, subset_fraction):
    matrix = simulate_mixed_counts()[100 : 100 + n_features]
    result = select_families(matrix, screen=subset_fraction)
    pd.testing.assert_frame_equal(result.best, select_families(matrix).best)
    assert "Screening left out nothing" in result.summary()


def test_constant_matrix_is_skipped_by_selection_and_rejected_by_screen_features(select_families):
    matrix = label_matrix(np.full((50, N_SAMPLES), 4))
    assert set(select_families(matrix, screen=0.1).best["status"]) == {"skipped: constant values"}
    with pytest.raises(pc.InputError, match="nothing to learn from"):
        run_screening(matrix)


def test_screened_result_supports_save_load_reselect_and_test(screened_result, tmp_path):
    screened_result.save(tmp_path / "run")
    loaded = pc.load(tmp_path / "run", progress=False)
    assert loaded.summary() == screened_result.summary()
    pd.testing.assert_frame_equal(loaded.reselect("bic").reselect("log_score").best, screened_result.best)
    assert loaded.test(["group", "b", "a"])["pvalue"].notna().all()


def test_random_acquisition_gives_equal_weights_and_shortlist_by_win_count():
    screening = run_screening(simulate_mixed_counts(), acquisition="random")
    win_counts = screening.subset["family"].value_counts()
    assert set(screening.shortlist) == set(win_counts.index)
    assert win_counts[screening.shortlist].is_monotonic_decreasing
    assert (screening.subset["stands_for"] == 10).all()


def test_rare_family_with_two_decisive_wins_is_shortlisted():
    subset = pd.DataFrame({"family": ["NBI", "ZINBI", "ZINBI", "PIG", "PIG"], "stands_for": [9000, 1, 1, 5, 5]})
    screening = replace(
        run_screening(simulate_mixed_counts()), subset=subset.assign(decisive=[False, True, True, True, False])
    )
    assert screening.shortlist == ["NBI", "ZINBI"]


def test_shortlist_passed_as_families_has_negligible_regret(select_families, full_result):
    shortlist = pc.shortlist_families(
        simulate_mixed_counts(), SAMPLE_TABLE, "~ group", families=FAMILIES, progress=False
    )
    assert shortlist[0] == "NBI" and "ZINBI" in shortlist and "PO" not in shortlist
    assert abs(compute_regret(full_result, select_families(simulate_mixed_counts(), families=shortlist))) < 0.003


def test_saved_model_screens_new_matrix_and_rejects_other_families_and_kinds(select_families, tmp_path):
    trained_model = run_screening(simulate_mixed_counts(), screen=0.3).model
    trained_model.save(tmp_path / "model.json")
    model, matrix = pc.ScreeningModel.load(tmp_path / "model.json"), simulate_mixed_counts(seed=1, n_features=400)
    predicted = model.predict(matrix, SAMPLE_TABLE, "~ group")
    pd.testing.assert_frame_equal(predicted, trained_model.predict(matrix, SAMPLE_TABLE, "~ group"), check_exact=True)
    assert (predicted.idxmax(axis=1)[:N_INFLATED] == "ZINBI").mean() > 0.9

    families = ["logLO", "ZINBI", "PO", "NBI"]
    result = select_families(matrix, families=families, screen=pc.Screen(model=model))
    assert all(
        flag_fitted_candidates(result).at[pair]
        for pair in predicted[families].idxmax(axis=1).sample(100, random_state=0).items()
    )
    assert abs(compute_regret(select_families(matrix, families=families), result)) < 0.003
    with pytest.raises(pc.InputError, match="was not trained on NBII"):
        select_families(matrix, families=["NBI", "NBII"], screen=pc.Screen(model=model))
    with pytest.raises(pc.InputError, match="is for count data"):
        select_families(matrix + 0.5, kind="positive", screen=pc.Screen(model=model))
