"""Feature summaries, the logistic ensemble, acquisition functions and allocation, compared with reference values."""

import json

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import special, stats

import perseo_cv as pc
from perseo_cv.selection.screening import acquisition
from perseo_cv.selection.screening.allocation import allocate_candidates, find_distinct_sets, flag_outlying_features
from perseo_cv.selection.screening.ensemble import _build_regressors
from perseo_cv.selection.screening.feature_summaries import SUMMARY_NAMES, summarise_features
from perseo_cv.selection.workers import Workers
from perseo_cv.study.study import prepare_study
from tests.helpers import learn_fixed_prior_states


def compute_summaries(values, design="~ 1", **options):
    study = prepare_study(values, None, design, cv=None, **options)
    summaries = summarise_features(study, learn_fixed_prior_states(study)[0], Workers(1, False))
    return dict(zip(SUMMARY_NAMES, summaries.T, strict=True))


def test_summaries_are_moments_of_least_squares_residuals():
    rng = np.random.default_rng(0)
    design, offset = sm.add_constant(rng.normal(size=50)), rng.normal(size=50)
    values = rng.gamma(2, size=(3, 50)) * np.exp(design @ [1, 2] + offset)
    values[1, :5], values[2, :10] = np.nan, 0
    summaries = compute_summaries(values, design, offset=offset, kind="positive")
    for feature_index, y in enumerate(values):
        residual = sm.OLS(np.log(y[y > 0]) - offset[y > 0], design[y > 0]).fit().resid
        assert np.exp(summaries["spread"][feature_index]) == pytest.approx(residual.std())
        assert np.sinh(summaries["skew"][feature_index]) == pytest.approx(stats.skew(residual))
        assert np.exp(summaries["tails"][feature_index]) == pytest.approx(stats.kurtosis(residual, fisher=False))
    assert summaries["zeros"] == pytest.approx([0, 0, 0.2])


def test_count_summaries_measure_overdispersion_and_excess_zeros():
    rng = np.random.default_rng(0)
    offset = rng.normal(0, 0.3, 5000)
    mean = 20 * np.exp(offset)
    values = np.array(
        [rng.poisson(mean), rng.poisson(rng.exponential(mean)), rng.poisson(mean) * (offset % 0.01 > 1e-3)]
    )
    summaries = compute_summaries(values, offset=offset)
    assert np.exp(summaries["dispersion"][:2]) == pytest.approx([1, 1 + mean.mean()], rel=0.1)
    assert summaries["zeros"][:2] == pytest.approx([0, 0], abs=0.2)
    assert summaries["zeros"][2] > 3


@pytest.mark.parametrize("kind", ["positive", "real"])
def test_summaries_are_invariant_to_unit(kind):
    values = np.random.default_rng(0).gamma(2, size=(5, 30))
    first, second = compute_summaries(values, kind=kind), compute_summaries(values * 1e-9, kind=kind)
    for name in SUMMARY_NAMES:
        assert second[name] == pytest.approx(first[name])


@pytest.fixture(scope="module")
def training_data_and_model():
    rng = np.random.default_rng(0)
    summaries = rng.normal(3, 2, (5000, len(SUMMARY_NAMES)))
    labels = np.column_stack([rng.random(5000) < special.expit(summaries[:, 2] / 2 - 2), np.zeros(5000, bool)])
    return summaries, labels, pc.ScreeningModel.train("real", ("NO", "TF"), summaries, labels, [np.arange(4000)])


def test_ensemble_member_matches_logistic_regression_on_its_training_subset(training_data_and_model):
    summaries, labels, model = training_data_and_model
    regressors = _build_regressors(stats.zscore(summaries))
    expected = sm.Logit(labels[:4000, 0], regressors[:4000]).fit(disp=0).predict(regressors)
    assert model.predict_probabilities(summaries)[:, 0] == pytest.approx(expected, abs=0.002)
    assert model.predict_probabilities(summaries)[:, 1].max() < 0.01


@pytest.mark.parametrize(
    "corrupt_fields",
    [{"format": "other"}, {"centre": [0.0]}, {"candidates": ["NO"]}, {"coefficients": None}, {"scale": "wide"}],
)
def test_loading_corrupt_model_raises_input_error(training_data_and_model, tmp_path, corrupt_fields):
    path = tmp_path / "model.json"
    training_data_and_model[2].save(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | corrupt_fields))
    with pytest.raises(pc.InputError, match="cannot be read as a screening model"):
        pc.ScreeningModel.load(path)


def test_model_save_replaces_existing_file_only_with_overwrite(training_data_and_model, tmp_path):
    path = tmp_path / "model.json"
    path.write_text("mine")
    with pytest.raises(pc.InputError, match="exists"):
        training_data_and_model[2].save(path)
    assert path.read_text() == "mine"
    training_data_and_model[2].save(path, overwrite=True)
    assert pc.ScreeningModel.load(path).candidates == ("NO", "TF")


def test_acquisition_functions_match_worked_example():
    # Two members and three features: both predict the common label, both predict the rare label, and they disagree.
    member_probabilities = np.array([[[0.9, 0.1], [0.1, 0.9], [0.9, 0.2]], [[0.9, 0.1], [0.1, 0.9], [0.3, 0.6]]])
    labels = np.column_stack([np.arange(100) >= 2, np.arange(100) < 2])
    predictive_entropy = stats.bernoulli(member_probabilities.mean(axis=0)).entropy().sum(axis=1)
    mean_member_entropy = stats.bernoulli(member_probabilities).entropy().sum(axis=2).mean(axis=0)
    assert acquisition.compute_entropy(member_probabilities, labels, 1) == pytest.approx(predictive_entropy)
    assert acquisition.compute_mutual_information(member_probabilities, labels, 1) == pytest.approx(
        predictive_entropy - mean_member_entropy
    )
    assert acquisition.compute_variation_ratio(member_probabilities, labels, 1) == pytest.approx([0, 0, 0.5])
    common_inverse_propensity, rare_inverse_propensity = (
        1 + (np.log(100) - 1) * 2.5**0.55 * np.exp(-0.55 * np.log(label_count + 1.5)) for label_count in (98, 2)
    )
    expected = [
        0.9 * common_inverse_propensity / rare_inverse_propensity,
        0.9,
        0.6 * common_inverse_propensity / rare_inverse_propensity,
    ]
    assert acquisition.compute_propensity_precision(member_probabilities, labels, 1) == pytest.approx(expected)


@pytest.mark.parametrize(("n_candidates", "effort"), [(1, 0.4), (2, 0.4), (6, 0.4), (6, 1.0), (25, 0.4)])
def test_allocate_candidates_includes_most_probable_within_budget_and_set_limit(n_candidates, effort):
    probabilities = np.random.default_rng(0).random((3000, n_candidates)) ** (1 + np.arange(n_candidates))
    is_allocated = allocate_candidates(probabilities, effort)
    assert is_allocated[np.arange(3000), probabilities.argmax(axis=1)].all()
    assert is_allocated.sum() <= max(effort * is_allocated.size, 3000)
    candidate_sets, set_indices = find_distinct_sets(is_allocated)
    assert len(candidate_sets) <= max(6, n_candidates)
    assert (candidate_sets[set_indices] == is_allocated).all()


def test_flag_outlying_features_detects_multivariate_outlier():
    rng = np.random.default_rng(0)
    summaries = np.column_stack([rng.normal(size=(500, 1)) + rng.normal(0, 0.1, (500, 2)), np.zeros(500)])
    summaries[0] = [0.5, -0.5, 0]
    assert flag_outlying_features(summaries)[0]
    assert flag_outlying_features(summaries).sum() <= 10


@pytest.mark.parametrize("screen", [0, -0.1, 10, np.nan, True, "0.1"])
def test_invalid_screen_share_raises_input_error(screen):
    with pytest.raises(pc.InputError, match="share must be a number > 0"):
        pc.select_families(np.ones((5, 5)), screen=screen)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"acquisition": "entropie"}, "Did you mean 'entropy'"),
        ({"rounds": 0}, "rounds"),
        ({"members": 2.5}, "members"),
        ({"dropout": 1}, "dropout"),
        ({"margin": -1}, "margin"),
        ({"model": "model.json"}, "ScreeningModel.load"),
    ],
)
def test_invalid_screen_settings_raise_input_error(settings, message):
    with pytest.raises(pc.InputError, match=message):
        pc.Screen(**settings)
