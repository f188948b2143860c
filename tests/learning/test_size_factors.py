import numpy as np
import pandas as pd
import pytest
from scipy import optimize, sparse

from perseo_cv.data import alignment
from perseo_cv.errors import InputWarning
from perseo_cv.learning import size_factors
from perseo_cv.study.cohorts import build_cohort
from perseo_cv.study.study import prepare_study
from tests.helpers import compute_offset, learn_fixed_prior_states

LOG_DEPTH = np.linspace(-1, 1, 24)


def compute_study_offsets(study, state=None):
    return compute_offset(
        study.get_chunk(np.arange(len(study.dataset.features))), state or learn_fixed_prior_states(study)[0]
    )


def simulate_regime_counts(regime, missing_fraction=0.0):
    rng = np.random.default_rng(2)
    means = rng.lognormal(4, 1, 400) if regime == "deep" else rng.lognormal(-1, 1, 400)
    counts = rng.poisson(means[:, None] * np.exp(LOG_DEPTH)).astype(float)
    counts[rng.random(counts.shape) < missing_fraction] = np.nan
    return counts


def test_size_factors_match_median_of_ratios_on_deep_counts():
    counts = np.random.default_rng(0).poisson(
        simulate_regime_counts("deep") * np.random.default_rng(1).gamma(20, 1, (400, 24))
    )
    study, log_counts = prepare_study(counts), np.log(counts + 0.5)
    for state in learn_fixed_prior_states(study):
        expected = np.median(log_counts - log_counts[:, state.train].mean(axis=1, keepdims=True), axis=0)
        np.testing.assert_allclose(
            compute_study_offsets(study, state), [expected - expected[state.train].mean()], atol=0.04
        )


@pytest.mark.parametrize("kind", ["count", "positive"])
def test_size_factors_solve_the_robust_estimating_equation(count_matrix, kind):
    full_state = learn_fixed_prior_states(prepare_study(count_matrix, kind=kind))[0]
    reference = full_state.size_factor_reference

    def evaluate_equation(log_size_factor, y):
        mu = np.exp(log_size_factor) * reference.mean_abundances
        variance = (kind == "count") * mu + reference.dispersions * mu**2
        return np.clip((y - mu) * mu / variance, -4, 4).sum() + 0.5

    roots = [
        optimize.brentq(evaluate_equation, -9, 9, args=(y,))
        for y in count_matrix.to_numpy()[reference.feature_indices].T
    ]
    np.testing.assert_allclose(full_state.size_factors.log_size_factors, roots - np.mean(roots), atol=1e-8)


@pytest.mark.parametrize("regime", ["deep", "sparse"])
@pytest.mark.parametrize("missing_fraction", [0, 0.1])
@pytest.mark.parametrize("replacement", [0, 1e15, np.nan])
def test_held_out_values_do_not_change_offsets_of_other_samples(regime, missing_fraction, replacement, monkeypatch):
    monkeypatch.setattr(size_factors, "MAX_REFERENCE_FEATURES", 100)
    counts = simulate_regime_counts(regime, missing_fraction)
    before = prepare_study(counts)
    sample_index = learn_fixed_prior_states(before)[1].test[0]
    counts = counts.copy()
    counts[::2, sample_index] = replacement
    after = prepare_study(counts)
    np.testing.assert_array_equal(
        *(
            np.delete(compute_study_offsets(study, learn_fixed_prior_states(study)[1]), sample_index, axis=1)
            for study in (before, after)
        )
    )


@pytest.mark.parametrize("regime", ["deep", "sparse"])
def test_size_factors_are_invariant_to_feature_order_block_size_and_storage(regime, monkeypatch):
    monkeypatch.setattr(size_factors, "MAX_REFERENCE_FEATURES", 100)
    counts = simulate_regime_counts(regime, missing_fraction=0.05)
    expected_study = prepare_study(counts, cv="loo")
    monkeypatch.setattr(alignment, "BLOCK_ENTRIES", 500)
    study = prepare_study(sparse.csr_array(counts[::-1]), cv="loo")
    for actual_state, expected_state in zip(
        learn_fixed_prior_states(study), learn_fixed_prior_states(expected_study), strict=True
    ):
        np.testing.assert_allclose(
            compute_study_offsets(study, actual_state), compute_study_offsets(expected_study, expected_state), atol=1e-9
        )


@pytest.mark.parametrize(("regime", "tolerance"), [("deep", 0.04), ("sparse", 0.3)])
def test_depth_is_recovered_despite_zeros_and_missing_values(regime, tolerance):
    counts = simulate_regime_counts(regime)
    counts[np.arange(400), np.arange(400) % 24] = 0
    counts[:280, 20] = np.nan
    study = prepare_study(counts)
    assert np.abs(compute_study_offsets(study) - LOG_DEPTH).max() < tolerance


def test_size_factor_of_downsampled_sample_matches_its_depth():
    counts = simulate_regime_counts("deep")
    original_total = counts[:, 5].sum()
    counts[:, 5] = np.random.default_rng(0).binomial(counts[:, 5].astype(int), 0.01)
    errors = compute_study_offsets(prepare_study(counts))[0] - LOG_DEPTH
    assert errors[5] - np.delete(errors, 5).mean() == pytest.approx(
        np.log(counts[:, 5].sum() / original_total), abs=0.05
    )


def test_single_extreme_count_does_not_change_size_factor(count_matrix):
    before = compute_study_offsets(prepare_study(count_matrix))
    count_matrix.iloc[0, 0] = 3 * 10**9
    assert (
        np.abs(compute_study_offsets(prepare_study(count_matrix)) - before).max() < 0.1
    )  # The sample's log total increases by 14.


def test_sample_without_counts_is_dropped_with_a_warning(count_matrix):
    count_matrix["s6"] = 0
    with pytest.warns(InputWarning, match="no counts.*s6"):
        study = prepare_study(count_matrix)
    np.testing.assert_array_equal(
        compute_study_offsets(study), compute_study_offsets(prepare_study(count_matrix.drop(columns="s6")))
    )
    assert len(prepare_study(count_matrix, offset=None).dataset.sample_ids) == 24


def test_size_factors_need_ten_features_a_suitable_kind_and_auto_offset(count_matrix):
    small_study = prepare_study(count_matrix.iloc[:9])
    assert compute_study_offsets(small_study) is None and "at least 10 features" in small_study.notes[1]
    assert compute_study_offsets(prepare_study(count_matrix, kind="real")) is None
    assert compute_study_offsets(prepare_study(count_matrix, offset=None)) is None
    assert compute_study_offsets(prepare_study(count_matrix, offset=pd.Series(1.0, count_matrix.columns))).tolist() == [
        [1] * 24
    ]


@pytest.mark.parametrize("regime", ["deep", "sparse"])
def test_size_factor_of_new_sample_depends_only_on_frozen_reference(regime):
    counts = simulate_regime_counts(regime)
    study = prepare_study(counts)
    full_state = learn_fixed_prior_states(study)[0]
    for sample_indices in ([3], [3, 23, 0]):
        actual = full_state.apply_to_cohort(
            build_cohort(study, counts[:, sample_indices]), study
        ).size_factors.log_size_factors
        np.testing.assert_allclose(actual, full_state.size_factors.log_size_factors[sample_indices], atol=1e-12)


def test_differential_features_bias_size_factors_less_than_median_of_ratios():
    rng = np.random.default_rng(0)
    means = rng.lognormal(5, 1, (800, 1)) * np.ones(24)
    means[:200, 12:] *= 4
    counts = rng.poisson(means * rng.gamma(16, 1 / 16, means.shape))
    log_counts, contrast = np.log(counts + 0.5), np.repeat([-1, 1], 12) / 12
    median_of_ratios = np.median(log_counts - log_counts.mean(axis=1, keepdims=True), axis=0)
    assert abs(compute_study_offsets(prepare_study(counts))[0] @ contrast) < 0.6 * median_of_ratios @ contrast


def test_depth_is_recovered_from_low_prevalence_taxa():
    rng = np.random.default_rng(0)
    prevalence = rng.beta(0.12, 3, (3000, 3))[:, np.arange(24) % 3]
    abundance = rng.lognormal(0, 1.2, (3000, 1)) * rng.lognormal(0, 1.2, (3000, 24))
    abundance *= rng.random(abundance.shape) < prevalence
    counts = rng.poisson(abundance / abundance.sum(axis=0) * 20_000 * np.exp(LOG_DEPTH))
    assert np.polyfit(LOG_DEPTH, compute_study_offsets(prepare_study(counts))[0], 1)[0] == pytest.approx(1, abs=0.1)


def test_size_factors_recover_loading_with_undetected_values_in_any_unit():
    rng = np.random.default_rng(0)
    values = rng.lognormal(12, 2, (500, 1)) * rng.lognormal(0, 0.3, (500, 24)) * np.exp(LOG_DEPTH)
    values[values < np.quantile(values, 0.3)] = 0
    offsets = compute_study_offsets(prepare_study(values, kind="positive"))
    np.testing.assert_allclose(offsets, [LOG_DEPTH], atol=0.07)
    for equivalent_values in (values * 1e-9, np.where(values > 0, values, np.nan), sparse.csr_array(values)):
        np.testing.assert_allclose(
            compute_study_offsets(prepare_study(equivalent_values, kind="positive")), offsets, atol=1e-9
        )


def test_size_factors_of_large_study_are_accurate_without_densifying_the_matrix(monkeypatch):
    rng = np.random.default_rng(0)
    log_depth = rng.normal(0, 0.4, 20_000)
    counts = sparse.csr_array(rng.poisson(rng.lognormal(-1, 1, (200, 1)) * np.exp(log_depth)))
    small_study_errors = compute_study_offsets(prepare_study(counts[:, :200], cv=None))[0] - log_depth[:200]
    dense_sizes, toarray = [], sparse.csr_array.toarray
    monkeypatch.setattr(
        sparse.csr_array, "toarray", lambda self: dense_sizes.append(np.prod(self.shape)) or toarray(self)
    )
    (full_state,) = learn_fixed_prior_states(prepare_study(counts, cv=None))
    assert len(full_state.size_factor_reference.feature_indices) == 200 and max(dense_sizes) < 400_000
    assert np.std(full_state.size_factors.log_size_factors[:200] - log_depth[:200]) < 1.05 * np.std(small_study_errors)
