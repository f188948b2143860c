import numpy as np
import pytest
from scipy import special

from perseo_cv.learning.mixture_weights import fit_mixture_weights


def fit_reference_em(log_score):
    mixture_weights = np.full(log_score.shape[1], 1 / log_score.shape[1])
    for _ in range(5000):
        posterior = special.softmax(log_score + np.log(mixture_weights), axis=1)
        mixture_weights = (posterior.sum(axis=0) + 1) / sum(log_score.shape)
    return mixture_weights


@pytest.mark.parametrize("score_scale", [0.05, 1.0, 300.0])
def test_mixture_weights_match_fixed_point_of_em(score_scale):
    rng = np.random.default_rng(0)
    log_score = rng.normal([0, -0.2, -1, -3], 1, (100, 4)) * score_scale - 1e4 * rng.random((100, 1))
    log_score[:30, 1] = -np.inf
    np.testing.assert_allclose(fit_mixture_weights(log_score), fit_reference_em(log_score), rtol=1e-6)


def test_unambiguous_features_give_win_fractions_with_one_pseudo_count():
    log_score = np.where(np.eye(3, dtype=bool)[[0] * 6 + [1]], -5.0, -np.inf)
    unscored_features = np.full((4, 3), -np.inf)
    np.testing.assert_allclose(fit_mixture_weights(np.vstack([log_score, unscored_features])), [0.7, 0.2, 0.1])
    np.testing.assert_allclose(fit_mixture_weights(unscored_features), 1 / 3)


def test_frequency_weights_equal_repeated_features():
    rng = np.random.default_rng(1)
    log_score, repeat_counts = rng.normal(0, 2, (30, 3)), rng.integers(1, 9, 30)
    np.testing.assert_allclose(
        fit_mixture_weights(log_score, repeat_counts * 1.0),
        fit_mixture_weights(log_score.repeat(repeat_counts, axis=0)),
        1e-6,
    )


def test_mixture_weights_converge_with_many_features_and_near_identical_candidates():
    rng = np.random.default_rng(2)
    log_score = rng.normal(0, 2, (50_000, 3))[:, [0, 0, 1, 2]] + rng.normal([0, -1e-4, 0, -9], 1e-3, (50_000, 4))
    mixture_weights = fit_mixture_weights(log_score)
    expected = special.softmax(log_score + np.log(mixture_weights), axis=1).sum(axis=0) + 1
    np.testing.assert_allclose(mixture_weights * 50_004, expected, rtol=1e-6)
