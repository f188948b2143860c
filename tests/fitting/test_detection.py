"""Left-censored values, against survreg, numerical integration and simulations with a known detection curve."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, optimize, special, stats

import perseo_cv as pc
from perseo_cv.learning.detection_curve import fit_detection_curve

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference"
REFERENCE_DATA, REFERENCE_FITS = (
    pd.read_csv(REFERENCE_DIRECTORY / "censored_data.csv"),
    pd.read_csv(REFERENCE_DIRECTORY / "censored_fits.csv", index_col=0),
)
SELECTION_DEFAULTS = {"design": "~ side", "families": ["LOGNO"], "offset": None}


@pytest.mark.parametrize("family", REFERENCE_FITS["family"].unique())
@pytest.mark.parametrize("mask_censored", [False, True])
def test_censored_fits_match_survreg(select_families, family, mask_censored):
    expected = REFERENCE_FITS[REFERENCE_FITS["family"] == family]
    matrix = REFERENCE_DATA[expected.index].T
    matrix = matrix.mask(matrix.le(expected["limit"], axis=0) & mask_censored)
    options = {"kind": "real" if family == "NO" else "positive", "detection": expected["limit"][::-1], "shrinkage": 0}
    result = select_families(matrix, REFERENCE_DATA[["group", "age"]], "~ group + age", families=[family], **options)
    fit = result.score_arrays.fits[0]
    unit = fit.unit if family == "NO" else 1.0
    np.testing.assert_allclose(result.scores["loglik"], expected["loglik"], atol=1e-5)
    np.testing.assert_allclose(fit.coefficients["mu"][:, 1:] * unit, expected[["groupb", "age"]], atol=1e-4)
    np.testing.assert_allclose(
        np.exp(fit.coefficients["sigma"] * (-1 if family == "WEI" else 1)) * unit, expected[["scale"]], rtol=1e-4
    )
    assert (result.best["n"] == 30).all()


def simulate_censored(seed, n_features=300, group_size=6, width=0.7):
    """Return intensities that are detected with probability 0.98 Phi((log y - 14) / width), and the true effects."""
    rng = np.random.default_rng(seed)
    samples = pd.DataFrame({"side": np.repeat(["a", "b"], group_size)}).rename("s{:02}".format)
    effects = (np.arange(n_features) % 4 == 0) * rng.normal(0, 1.5, n_features)
    x = rng.normal(15, 1.5, (n_features, 1)) + np.outer(effects * np.log(2), np.repeat([-0.5, 0.5], group_size))
    x += rng.normal(0, 0.4, x.shape)
    is_detected = rng.random(x.shape) < 0.98 * special.ndtr((x - 14) / width)
    return pd.DataFrame(np.where(is_detected, np.exp(x), np.nan), columns=samples.index), samples, effects


@pytest.mark.parametrize("width", [0.15, 0.7])
def test_detection_curve_is_recovered_and_fold_changes_are_unbiased(select_families, width):
    matrix, samples, effects = simulate_censored(0, 1200, width=width)
    result = select_families(matrix, samples)
    curve, table = result.plan.full_state.detection.mechanism, result.test().reset_index(drop=True)
    assert (curve.midpoint, curve.width, curve.max_probability) == pytest.approx((14, width, 0.98), abs=0.12)
    assert curve.correlation < 0.03 and not result.plan.full_state.detection.blocks
    has_effect = (effects != 0) & table["pvalue"].notna()
    assert 0.9 < np.polyfit(effects[has_effect], table["log2FoldChange"][has_effect], 1)[0] < 1.1
    assert (table["pvalue"][effects == 0] < 0.05).mean() < 0.07
    assert table["pvalue"][matrix.count(axis=1) >= 3].notna().all()
    assert "count as undetected, under a curve" in normalise_whitespace(result.summary())


def test_values_missing_at_random_are_excluded(select_families):
    rng = np.random.default_rng(1)
    matrix, samples, _ = simulate_censored(1, width=-1e9)
    matrix = matrix.mask(rng.random(matrix.shape) < 0.05)
    result = select_families(matrix, samples)
    pd.testing.assert_frame_equal(result.scores, select_families(matrix, samples, detection=None).scores)
    assert "does not depend on level" in result.summary()


def test_fit_with_detection_curve_maximises_likelihood(select_families):
    matrix, samples, _ = simulate_censored(2, group_size=15)
    result = select_families(matrix, samples, "~ 1", shrinkage=0, cv=None, criterion="aic")
    curve = result.plan.full_state.detection.mechanism
    # With two undetected values, a feature's maximum detection probability is `curve.max_probability`, up to the
    # small `curve.correlation`.
    for feature_index in np.flatnonzero(matrix.count(axis=1) == 28)[:3]:
        x = np.log(matrix.iloc[feature_index].dropna())

        def compute_loglik(parameters, x=x):
            mu, sigma = parameters[0], np.exp(parameters[1])
            detection_probability = curve.max_probability * special.ndtr(
                (mu - curve.midpoint) / np.hypot(sigma, curve.width)
            )
            return (stats.norm.logpdf(x, mu, sigma) - x).sum() + 2 * np.log1p(-detection_probability)

        optimum = optimize.minimize(lambda parameters: -compute_loglik(parameters), [x.mean(), np.log(x.std())])
        assert result.scores["loglik"][feature_index] == pytest.approx(-optimum.fun, abs=2e-3)


SCIPY_DISTRIBUTIONS = {
    "LOGNO": lambda mu, sigma: stats.lognorm(np.exp(sigma), scale=np.exp(mu)),
    "GA": lambda mu, sigma: stats.gamma(np.exp(-2 * sigma), scale=np.exp(mu + 2 * sigma)),
    "logLO": lambda mu, sigma: stats.fisk(np.exp(-sigma), scale=np.exp(mu)),
    "NO": lambda mu, sigma: stats.norm(mu, np.exp(sigma)),
}


@pytest.mark.parametrize("family", SCIPY_DISTRIBUTIONS)
@pytest.mark.parametrize("width", [0.1, 1.5])
def test_log_score_of_undetected_value_matches_integral_over_family(select_families, family, width):
    matrix, samples, _ = simulate_censored(3, 150, width=width)
    result = select_families(matrix, samples, "~ 1", families=[family], shrinkage=0, cv=None, criterion="aic")
    curve, fit = result.plan.full_state.detection.mechanism, result.score_arrays.fits[0]
    feature_indices = np.flatnonzero((matrix.count(axis=1) > 5) & result.best["family"].notna().to_numpy())[:25]
    new_matrix = pd.DataFrame({"new": matrix.mean(axis=1)})
    new_matrix.iloc[feature_indices] = np.nan
    scores = result.validate(new_matrix, crps=False)["log_score"].to_numpy()
    for feature_index in feature_indices:
        distribution = SCIPY_DISTRIBUTIONS[family](
            fit.coefficients["mu"][feature_index, 0], fit.coefficients["sigma"][feature_index, 0]
        )
        y = fit.origin[feature_index, 0] + fit.unit[feature_index, 0] * distribution.ppf((np.arange(4000) + 0.5) / 4000)
        detection_probability = curve.max_probability * special.ndtr(
            (np.log(np.maximum(y, 1e-300)) - curve.midpoint) / curve.width
        )
        assert scores[feature_index] == pytest.approx(
            np.log1p(-integrate.simpson(detection_probability) / 3999), abs=0.03
        )


def test_feature_undetected_in_one_group_gets_finite_flagged_effect(select_families):
    matrix, samples, _ = simulate_censored(4)
    matrix.iloc[:8] = np.exp(np.random.default_rng(0).normal(18, 0.3, (8, 12)))
    matrix.iloc[:8, 6:] = np.nan
    for values, kind in ((matrix, "positive"), (np.log2(matrix), "real")):
        table = select_families(values, samples, "~ side", kind=kind, families=None).test()[:8]
        assert (table["padj"] < 1e-3).all() and table["log2FoldChange"].between(-14, -5).all()
        assert table["status"].str.contains("undetected").all()


@pytest.mark.parametrize("design", ["~ side", "~ batch + side"])
def test_unmeasured_batch_is_not_treated_as_censored(select_families, design):
    matrix, samples, effects = simulate_censored(5, 400, 12)
    samples["batch"] = np.repeat(["x", "y", "x", "y"], [9, 3, 4, 8])
    is_unmeasured = np.arange(400) % 10 < 3
    matrix.loc[is_unmeasured, samples["batch"] == "y"] = np.nan
    result = select_families(matrix, samples, design)
    table = result.test("side")[is_unmeasured & (effects == 0)]
    assert abs(table["log2FoldChange"].mean()) < 0.15 and (table["pvalue"] < 0.05).mean() < 0.1
    assert (result.best["n"][is_unmeasured] <= 13).all() and "never measured" in normalise_whitespace(result.summary())
    assert result.plan.full_state.detection.mechanism.max_probability > 0.95


def test_validate_scores_undetected_values_and_skips_absent_features(select_families, tmp_path):
    matrix, samples, _ = simulate_censored(6, group_size=8)
    new_ids = samples.index[[0, 15]]
    result = select_families(matrix.drop(columns=new_ids), samples, families=["LOGNO", "logTF"])
    table = result.validate(matrix[new_ids][10:], samples)
    has_winner = result.best["family"].notna()
    assert (table["n"][:10] == 0).all() and (table["n"][10:][has_winner] == 2).all()
    result.save(tmp_path / "run")
    loaded = pc.load(tmp_path / "run", progress=False)
    pd.testing.assert_frame_equal(loaded.validate(matrix[new_ids][10:], samples), table)
    assert loaded.summary() == result.summary()


@pytest.mark.parametrize("detection", ["auto", np.exp(14.5)])
def test_residuals_including_undetected_values_are_standard_normal(select_families, detection):
    matrix, samples, _ = simulate_censored(7, group_size=15, width=0.7 if detection == "auto" else 0.01)
    residuals = (
        select_families(matrix, samples, detection=detection)
        .residuals()[(matrix.count(axis=1) > 8).to_numpy()]
        .dropna(how="all")
    )
    assert residuals.notna().all(axis=None)
    assert (residuals.stack().mean(), residuals.stack().std()) == pytest.approx((0, 1), abs=0.05)


def test_held_out_sample_does_not_leak_into_detection_curve_or_fits(select_families):
    matrix, samples, _ = simulate_censored(8)
    before = select_families(matrix, samples)
    perturbed_id, *other_ids = samples.index[before.plan.fold_states[0].test]
    matrix[perturbed_id] = (5 * matrix[perturbed_id]).mask(np.arange(300) % 7 == 1)
    after = select_families(matrix, samples, chunk_size=70)
    assert after.plan.fold_states[0].detection.mechanism == before.plan.fold_states[0].detection.mechanism
    feature = str(np.flatnonzero(matrix.count(axis=1) == 7)[0])
    pd.testing.assert_frame_equal(
        after.pointwise(feature).loc[other_ids], before.pointwise(feature).loc[other_ids], check_exact=True
    )


def normalise_whitespace(text):
    return " ".join(text.split())


def test_variance_fractions_account_for_undetected_values(select_families, rng):
    samples = pd.DataFrame({"side": np.repeat(["a", "b"], 1000)})
    values = rng.normal(0, 1, (3, 2000)) + np.outer([2, 2, 12], samples["side"] == "b")
    fractions = select_families(values, samples, families=["NO"], kind="real", detection=[-9, 1.5, 6]).variance()[
        "side"
    ]
    np.testing.assert_allclose(fractions[:2], 0.5, atol=0.04)
    assert fractions.iloc[2] > 0.9


def test_fit_detection_curve_recovers_wide_curve_with_midpoint_below_all_values():
    rng = np.random.default_rng(2)
    x = np.maximum(rng.normal(4, 1.3, (150, 1)) - rng.gumbel(0, 0.8, (150, 120)), -2.3)
    is_undetected = rng.random(x.shape) > special.ndtr((x + 6) / 5.5 + rng.normal(0, 0.5, (150, 1)))
    assert fit_detection_curve(np.where(is_undetected, np.nan, x), is_undetected).width > 4


def test_summary_reports_too_few_features_for_detection_curve(select_families):
    matrix, samples, _ = simulate_censored(0, 10)
    assert "a curve needs at least 11 features" in normalise_whitespace(select_families(matrix, samples).summary())


def simulate_analyte_panel():
    """Return a matrix of 40 analytes with object dtype, so that it can hold strings, and its sample table."""
    samples = pd.DataFrame({"side": np.repeat(["a", "b"], 6)}).rename("s{:02}".format)
    values = np.random.default_rng(0).lognormal(3, 0.3, (40, 12)).round(2)
    return pd.DataFrame(values, columns=samples.index).astype(object), samples


def test_values_marked_below_limit_do_not_form_unmeasured_block(select_families):
    matrix, samples = simulate_analyte_panel()
    matrix.iloc[:12, 6:] *= 2
    matrix.iloc[:12, :6] = "<0.5"
    table = select_families(matrix, samples).test()[:12]
    assert (table["padj"] < 0.01).all() and (table["log2FoldChange"] > 5).all()


def test_empty_sample_is_not_censored_at_limits_from_input(select_families):
    matrix, samples = simulate_analyte_panel()
    matrix.iloc[:5, 1], matrix["s00"] = "<9.5", np.nan
    assert (select_families(matrix, samples).best["n"] == 11).all()


def test_summary_reports_values_and_samples_censored_by_limit(select_families):
    matrix, samples = simulate_analyte_panel()
    matrix = matrix.astype(float).assign(s00=np.nan)
    summary = normalise_whitespace(select_families(matrix, samples, detection=12).summary())
    assert f"includes {(matrix <= 12).sum().sum()} cells with a number" in summary
    assert "counts as undetected: s00" in summary


def test_validate_censors_new_samples_at_their_stated_limits(select_families):
    matrix, samples = simulate_analyte_panel()
    new_matrix = matrix[["s00"]].set_axis(["new"], axis=1)
    new_matrix.iloc[:2] = "<25.5"
    table_without_limits = select_families(matrix, samples, "~ 1", shrinkage=0).validate(new_matrix)
    assert (table_without_limits["n"][:2] == 0).all() and "new samples are left out" in normalise_whitespace(
        table_without_limits.attrs["summary"]
    )
    matrix.iloc[0, 0] = "<9.5"
    result = select_families(matrix, samples, "~ 1", shrinkage=0)
    fitted = result.parameters().groupby("feature").first().loc[["0", "1"]]
    expected = stats.norm.logcdf(np.log(25.5), fitted["mu"], fitted["sigma"])
    np.testing.assert_allclose(result.validate(new_matrix)["log_score"][:2], expected, atol=1e-6)


def test_unmeasured_features_of_new_batch_are_not_treated_as_censored(select_families):
    matrix, samples, _ = simulate_censored(6, group_size=9)
    new_matrix = matrix[samples.index[[0, 1, 2, 15, 16, 17]]].copy()
    result = select_families(matrix.drop(columns=new_matrix.columns), samples)
    new_matrix.iloc[:100] = np.nan
    table = result.validate(new_matrix, samples)
    assert (table["n"][:100] == 0).all() and (table["n"][100:] % 6 == 0).all()
    assert result.residuals(new_matrix, samples)[:100].isna().all(axis=None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"detection": "probit"}, "detection must be 'auto', None"),
        ({"detection": True}, "detection must be 'auto', None"),
        ({"detection": [1.0, 2.0]}, "got 2 values"),
        ({"detection": 0}, "above zero"),
        ({"detection": {"0": 1.0}}, "missing from the limits"),
        ({"detection": 3, "kind": "count"}, "positive and real"),
    ],
)
def test_invalid_detection_option_raises_input_error(select_families, options, message):
    matrix, samples, _ = simulate_censored(9, 20)
    with pytest.raises(pc.InputError, match=message):
        select_families(matrix.round(), samples, **{"kind": "positive", **options})


@pytest.mark.parametrize("known_limit", [False, True])
@pytest.mark.parametrize("block_size", [2, 4])
def test_blocks_without_detected_values_do_not_inflate_false_positives(select_families, known_limit, block_size):
    rng, blocks = np.random.default_rng(0), np.arange(20) // block_size
    log_values = rng.normal(2.4, 1, (300, 1)) + rng.normal(0, 0.5, (300, 10))[:, blocks] + rng.normal(0, 0.4, (300, 20))
    is_detected = log_values + (0 if known_limit else rng.normal(0, 0.4, log_values.shape)) > 2.2
    samples = pd.DataFrame({"arm": np.resize(["a", "b"], 20), "block": blocks.astype(str)})
    options = {"families": "LOGNO", "detection": np.exp(2.2) if known_limit else "auto"}
    result = select_families(np.where(is_detected, np.exp(log_values), np.nan), samples, "~ block + arm", **options)
    pvalues = result.test("arm")["pvalue"].dropna()
    # With an intercept for each pair, the test is slightly anti-conservative when half of the values are censored.
    assert len(pvalues) > 200 and (pvalues < 0.05).mean() < 0.12 and pvalues.min() > 1e-5
