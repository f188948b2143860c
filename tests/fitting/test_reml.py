"""The REML term: a sample-dependent scale tracks true heteroscedasticity, and does not collapse on a few samples."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from perseo_cv.data.kinds import POSITIVE
from perseo_cv.design.terms import ModelMatrix
from perseo_cv.fitting.candidate import parse_candidate
from perseo_cv.fitting.observations import Observations
from perseo_cv.fitting.regression import Penalty
from perseo_cv.fitting.training import TrainingSet

SELECTION_DEFAULTS = {"kind": "real", "families": "NO"}


def build_sample_table(age):
    """Return `age`, an alternating `arm`, `rare` (true for two samples only) and `batch` (groups of three)."""
    indices = np.arange(len(age))
    samples = pd.DataFrame(
        {"age": age, "arm": np.resize(["a", "b"], len(indices)), "rare": indices < 2, "batch": indices // 3}
    )
    return samples.astype({"batch": str})


@pytest.mark.parametrize("theta_sd", [0.3, 2.0])
def test_objective_information_and_mode_match_reml(rng, theta_sd):
    y = rng.lognormal(size=11)
    mu_matrix, sigma_matrix = np.concatenate([np.ones((2, 11, 1)), rng.normal(size=(2, 11, 2))], axis=2)
    data = Observations(y[None], None, None, {"mu": ModelMatrix(mu_matrix), "sigma": ModelMatrix(sigma_matrix)})
    (regression,) = TrainingSet(data).build_regressions(parse_candidate("LOGNO", POSITIVE), by_term=True)
    mu_columns, sigma_columns = (basis.columns[0, :, :11] for basis in regression.bases.values())

    def compute_reml(theta):
        log_sd = theta[3:] @ sigma_columns
        weights = np.exp(-2 * (log_sd - log_sd.mean()))
        log_density = stats.norm.logpdf(regression.response.z[0, :11], theta[:3] @ mu_columns, np.exp(log_sd))
        return log_density.sum() - 0.5 * np.linalg.slogdet(mu_matrix.T * weights @ mu_matrix)[1]

    theta, steps = theta_sd * rng.normal(size=6), 1e-3 * np.eye(6)
    at_theta, at_zero = (regression.evaluate_objective(point[None], np.zeros((1, 6))) for point in (theta, 0 * theta))
    assert at_theta.objective - at_zero.objective == pytest.approx(compute_reml(theta) - compute_reml(0 * theta))
    second_differences = [
        [
            compute_reml(theta + a + b)
            + compute_reml(theta - a - b)
            - compute_reml(theta + a - b)
            - compute_reml(theta - a + b)
            for a in steps
        ]
        for b in steps
    ]
    np.testing.assert_allclose(at_theta.information[0], -np.array(second_differences) / 4e-6, rtol=1e-4, atol=1e-3)
    penalty = regression.expand_penalties(dict.fromkeys(regression.bases, Penalty(1.0)))
    mode = regression.solve(0 * theta[None], penalty).theta[0]
    gradient = [(compute_reml(mode + step) - compute_reml(mode - step)) / 2e-3 for step in steps]
    np.testing.assert_allclose(gradient, penalty.precision[0] * mode, atol=1e-3)


@pytest.mark.parametrize(
    ("n", "design", "sigma_design"),
    [
        (24, "batch", "batch"),
        (24, "age", "rare"),
        (60, "rare", "rare"),
        (24, "age", "bs(age, df=5)"),
        (60, "age", "bs(age, df=5)"),
    ],
)
def test_small_batches_and_spline_boundaries_preserve_log_scores_and_calibration(
    select_families, rng, n, design, sigma_design
):
    age, values = np.r_[20, 31, rng.uniform(45, 80, n - 4), 93, 105], rng.normal(size=(150, n))
    constant_scale, varying_scale = (
        select_families(values, build_sample_table(age), f"~ arm + {design}", sigma_design=f"~ {formula}")
        for formula in (1, sigma_design)
    )
    loss = (constant_scale.scores["log_score"] - varying_scale.scores["log_score"]).to_numpy()
    assert loss.mean() < 1.5 and loss.max() < 12
    pvalues = varying_scale.test("arm")["pvalue"].to_numpy()
    assert pvalues.min() > 1e-6 and (pvalues < 0.05).mean() < 0.1 and stats.kstest(pvalues, "uniform").pvalue > 0.001


def test_type_one_error_is_nominal_with_small_high_variance_group(select_families):
    values = np.random.default_rng(0).normal(size=(1000, 24)) * np.where(np.arange(24) < 6, 3.0, 1.0)
    samples = build_sample_table((np.arange(24) < 6).astype(float))
    result = select_families(values, samples, "~ age", sigma_design="~ age")
    assert 0.03 < (result.test("age")["pvalue"] < 0.05).mean() < 0.07


def test_standard_error_approaches_welch_when_few_features_are_heteroscedastic(select_families):
    values = np.random.default_rng(0).normal(size=(600, 30))
    values[:30, :6] *= 8
    samples = build_sample_table((np.arange(30) < 6).astype(float))
    table = select_families(values, samples, "~ age", sigma_design="~ age").test("age")
    welch_se = np.hypot(stats.sem(values[:30, :6], axis=1), stats.sem(values[:30, 6:], axis=1))
    assert np.median(table["lfcSE"][:30] / welch_se) > 0.75


@pytest.mark.parametrize("n_pairs", [19, 20])
def test_paired_design_with_scale_per_arm_matches_paired_t_test(select_families, n_pairs):
    rng = np.random.default_rng(1)
    values = rng.normal(size=(100, 2 * n_pairs)) * rng.lognormal(0, 1, (100, 1))
    pairs = (np.arange(2 * n_pairs) // 2).astype(str)
    result = select_families(values, build_sample_table(pairs), "~ arm + age", sigma_design="~ arm")
    pvalues = result.test("arm")["pvalue"].to_numpy()
    np.testing.assert_allclose(
        np.log(pvalues), np.log(stats.ttest_rel(values[:, ::2].T, values[:, 1::2].T).pvalue), atol=0.6
    )


def test_absorbed_factor_gives_same_tests_as_dense_columns(select_families, monkeypatch):
    values, blocks = np.random.default_rng(0).normal(size=(8, 63)), (np.arange(63) % 21).astype(str)
    samples = build_sample_table(blocks)
    absorbed = select_families(values, samples, "~ arm + age", sigma_design="~ arm + rare").test("arm")
    monkeypatch.setattr("perseo_cv.design.design.MIN_LEVELS_TO_ABSORB", 100)
    dense = select_families(values, samples, "~ arm + age", sigma_design="~ arm + rare").test("arm")
    np.testing.assert_allclose(absorbed[["pvalue", "lfcSE"]], dense[["pvalue", "lfcSE"]], rtol=0.1)


def test_dispersion_per_small_group_loses_little_log_score_on_sparse_counts(select_families):
    counts = np.random.default_rng(0).poisson(0.2, (200, 300))
    samples = pd.DataFrame({"kind": np.repeat(list("abcd"), [15, 15, 15, 255])})
    constant_scale, varying_scale = (
        select_families(counts, samples, "~ kind", sigma_design=formula, kind="auto", families="NBI", offset=None)
        for formula in ("~ 1", "~ kind")
    )
    assert (constant_scale.scores["log_score"] - varying_scale.scores["log_score"]).mean() < 0.05


@pytest.mark.parametrize("design", ["~ age", "~ pb(age)"])
def test_smooth_scale_is_robust_to_isolated_samples_and_rounding_error(select_families, rng, design):
    age, values = np.r_[20, 31, rng.uniform(45, 80, 20), 93, 105], rng.standard_t(4, (100, 24))
    samples = build_sample_table(age)
    constant_scores = select_families(values, samples, design, sigma_design="~ 1").scores["log_score"]
    smooth_scores = select_families(values, samples, design, sigma_design="~ pb(age)").scores["log_score"]
    assert (smooth_scores - constant_scores).quantile(0.05) > -8
    perturbed_samples = build_sample_table(age * (1 + 1e-13 * np.cos(np.arange(24))))
    perturbed_scores = select_families(values, perturbed_samples, design, sigma_design="~ pb(age)").scores["log_score"]
    np.testing.assert_allclose(perturbed_scores, smooth_scores, atol=0.05)


def test_smooth_scale_recovers_sinusoidal_log_sd(select_families, rng):
    age = rng.uniform(0, 1, 200)
    log_sd = 0.7 * np.sin(2 * np.pi * age)
    result = select_families(
        rng.normal(size=(60, 200)) * np.exp(log_sd), build_sample_table(age), "~ age", sigma_design="~ pb(age)"
    )
    fitted_log_sd = np.log(result.parameters()["sigma"].to_numpy()).reshape(60, 200).mean(axis=0)
    assert np.polyfit(log_sd, fitted_log_sd, 1)[0] == pytest.approx(1, abs=0.1)
    assert np.abs(fitted_log_sd - log_sd).mean() < 0.08
