"""`Result.normalise`: the removed and retained effects, and the use of frozen estimates for new samples."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from scipy import sparse

import perseo_cv as pc
from perseo_cv.prediction.components import compute_principal_components
from perseo_cv.selection.workers import Workers

RNG = np.random.default_rng(0)
SAMPLE_IDS = [f"s{i:02}" for i in range(60)]
GROUP, BATCH = np.arange(60) % 2, np.where(np.arange(60) < 44, np.arange(60) % 2, 1 - np.arange(60) % 2)
SAMPLE_TABLE = pd.DataFrame({"group": np.where(GROUP, "b", "a"), "batch": np.where(BATCH, "y", "x")}, SAMPLE_IDS)
SAMPLE_TABLE["age"] = RNG.uniform(20, 80, 60)
GROUP_EFFECTS, BATCH_EFFECTS = RNG.normal(0, 1, (2, 80, 1))
LOG2_VALUES = GROUP_EFFECTS * GROUP + BATCH_EFFECTS * BATCH + RNG.normal(size=(80, 60)) * np.where(BATCH, 0.6, 0.2)
COUNT_MATRIX = pd.DataFrame(
    RNG.poisson(2 ** (9 + LOG2_VALUES + RNG.normal(0, 0.5, 60))), [f"g{i}" for i in range(80)], SAMPLE_IDS
)
REAL_MATRIX = pd.DataFrame(LOG2_VALUES, COUNT_MATRIX.index, SAMPLE_IDS)
SELECTION_DEFAULTS = {"samples": SAMPLE_TABLE, "design": "~ group + batch", "cv": 2}
LEAST_SQUARES_OPTIONS = {"families": "NO", "shrinkage": 0}


@pytest.fixture(scope="module")
def count_result(select_families):
    matrix = COUNT_MATRIX.astype(float)
    matrix.loc["zero"], matrix.loc["constant"], matrix.iloc[0, 3] = 0, 7, np.nan
    return select_families(matrix, sigma_design="~ batch")


def measure_remaining_effects(values):
    """Return the slopes of the estimated on the true group and batch effects, and the batches' residual SD ratio."""
    design = np.column_stack([np.ones(60), GROUP, BATCH])
    values = values.loc[COUNT_MATRIX.index[1:]].to_numpy().T
    coefficients = np.linalg.lstsq(design, values)[0]
    residuals, group_only_coefficients = values - design @ coefficients, np.linalg.lstsq(design[:, :2], values)[0]
    sd_ratio = np.median(residuals[BATCH == 1].std(axis=0) / residuals[BATCH == 0].std(axis=0))
    return (
        np.polyfit(GROUP_EFFECTS[1:, 0], group_only_coefficients[1], 1)[0],
        np.polyfit(BATCH_EFFECTS[1:, 0], coefficients[2], 1)[0],
        sd_ratio,
    )


@pytest.mark.parametrize("scale", ["stabilised", "original"])
def test_normalise_removes_unbalanced_batch_in_location_and_scale_and_keeps_group(count_result, scale):
    values = count_result.normalise(remove="batch", scale=scale)
    group_slope, batch_slope, sd_ratio = measure_remaining_effects(
        np.log2(values + 0.5) if scale == "original" else values
    )
    assert (group_slope, batch_slope, sd_ratio) == (
        pytest.approx(1, abs=0.06),
        pytest.approx(0, abs=0.04),
        pytest.approx(1, abs=0.15),
    )
    assert measure_remaining_effects(count_result.normalise())[2] > 2


def test_original_scale_gives_integer_counts_and_includes_degenerate_features(count_result):
    values = count_result.normalise(remove=["batch"], scale="original")
    assert values.isna().sum().sum() == 1 and np.isnan(values.iloc[0, 3])
    assert (values.fillna(0) % 1 == 0).all().all() and (values.loc["zero"] == 0).all()
    assert_allclose(values.loc["constant"], 7 / count_result.size_factors, atol=0.5)
    assert count_result.normalise().loc["zero"].nunique() == 1


def test_normalised_sparse_counts_are_depth_independent_and_variance_stabilised(select_families):
    rng = np.random.default_rng(1)
    means, size_factors = np.geomspace(0.05, 3000, 150)[:, None], np.exp(rng.normal(0, 0.6, 60))
    counts = rng.poisson(rng.gamma(10, means * size_factors / 10))
    values = select_families(sparse.csr_array(counts), None, "~ 1", families="NBI").normalise()
    assert_frame_equal(values, select_families(counts, None, "~ 1", families="NBI").normalise())
    sds = values[means > 3].std(axis=1).to_numpy()
    assert np.median(sds[:20]) / np.median(sds[-20:]) == pytest.approx(1, abs=0.15)
    low_count_means = values[means < 2].mean()
    square_root_means = np.sqrt(counts / size_factors)[means[:, 0] < 2].mean(axis=0)
    assert (
        abs(np.polyfit(np.log(size_factors), low_count_means, 1)[0])
        < 0.4 * np.polyfit(np.log(size_factors), square_root_means, 1)[0]
    )


def test_new_samples_are_normalised_as_training_samples_regardless_of_subset_and_order(count_result, tmp_path):
    expected, matrix = count_result.normalise(remove="batch"), count_result.study.dataset.matrix
    assert_allclose(count_result.normalise(matrix[["s07"]], SAMPLE_TABLE, "batch"), expected[["s07"]], rtol=1e-9)
    reversed_values = count_result.normalise(matrix.iloc[::-1, ::-1], SAMPLE_TABLE, "batch")
    assert_allclose(reversed_values[SAMPLE_IDS], expected, rtol=1e-9)
    assert_frame_equal(count_result.normalise(remove="batch", features=["g9", "g2"]), expected.loc[["g9", "g2"]])
    count_result.save(tmp_path / "run")
    loaded = replace(pc.load(tmp_path / "run"), workers=Workers(2, False, 29))
    assert_frame_equal(loaded.normalise(remove="batch"), expected, check_exact=True)


def test_removing_batch_with_interaction_keeps_group_effect_averaged_over_batches(select_families):
    values = REAL_MATRIX[:4].T
    by_group_and_batch = values.groupby([SAMPLE_TABLE["group"], SAMPLE_TABLE["batch"]])
    batch_fractions = SAMPLE_TABLE["batch"].value_counts(normalize=True)
    group_means = by_group_and_batch.mean().mul(batch_fractions, axis=0, level="batch").groupby("group").sum()
    expected = values - by_group_and_batch.transform("mean") + group_means.loc[SAMPLE_TABLE["group"]].to_numpy()
    for design in ("~ group * batch", "~ 0 + C(batch, Sum) * C(group, Treatment('b'))", "~ group + group:batch"):
        assert_allclose(
            select_families(REAL_MATRIX[:4], design=design, **LEAST_SQUARES_OPTIONS).normalise(remove="batch"),
            expected.T,
            atol=1e-5,
        )


def test_removing_only_an_interaction_keeps_the_additive_fit(select_families):
    def compute_fitted_values(*columns):
        design = np.column_stack([np.ones(60), *columns])
        return (design @ np.linalg.lstsq(design, REAL_MATRIX[:4].T)[0]).T

    expected = (
        REAL_MATRIX[:4] - compute_fitted_values(GROUP, BATCH, GROUP * BATCH) + compute_fitted_values(GROUP, BATCH)
    )
    assert_allclose(
        select_families(REAL_MATRIX[:4], design="~ group * batch", **LEAST_SQUARES_OPTIONS).normalise(
            remove="batch:group"
        ),
        expected,
        atol=1e-5,
    )


def test_removed_column_of_design_matrix_is_fixed_at_its_mean(select_families):
    design = SAMPLE_TABLE[["age"]].assign(one=1.0)
    slope = np.polyfit(SAMPLE_TABLE["age"], REAL_MATRIX[:4].T, 1)[0][:, None]
    expected = REAL_MATRIX[:4] - slope * (SAMPLE_TABLE["age"] - SAMPLE_TABLE["age"].mean()).to_numpy()
    assert_allclose(
        select_families(REAL_MATRIX[:4], design=design, **LEAST_SQUARES_OPTIONS).normalise(remove="age"),
        expected,
        atol=1e-5,
    )


def test_explicit_offset_is_fixed_at_its_mean(select_families):
    offset = pd.Series(np.linspace(15, 16, 60), SAMPLE_IDS)
    values = select_families(2 ** REAL_MATRIX[:4], offset=offset, families="GA").normalise()
    assert_allclose(values, REAL_MATRIX[:4] - (offset - 15.5) / np.log(2))


@pytest.mark.parametrize("kind", ["positive", "unit"])
def test_exact_zeros_and_ones_are_preserved_and_are_extremes_of_stabilised_scale(select_families, kind):
    matrix = 2 ** REAL_MATRIX[:6] if kind == "positive" else 1 / (1 + 2 ** -REAL_MATRIX[:6])
    matrix.iloc[:3, 5:9], matrix.iloc[:3, 9] = 0.0, 1.0 if kind == "unit" else 1e6
    result = select_families(matrix, kind=kind)
    original, stabilised = (result.normalise(remove="batch", scale=scale) for scale in ("original", "stabilised"))
    assert ((original == 0) == (matrix == 0)).all().all() and ((original == 1) == (matrix == 1)).all().all()
    assert np.isfinite(stabilised).all().all()
    assert (stabilised.iloc[:3, 5] == stabilised[:3].min(axis=1)).all()
    assert (stabilised.iloc[:3, 9] == stabilised[:3].max(axis=1)).all()
    assert_allclose(result.normalise()[3:], REAL_MATRIX[3:6])


def test_normalised_successes_do_not_exceed_trials(select_families):
    rng = np.random.default_rng(2)
    trials = pd.DataFrame(rng.integers(100, 300, REAL_MATRIX.shape), REAL_MATRIX.index, SAMPLE_IDS)
    result = select_families(
        trials * 0 + rng.binomial(trials, 1 / (1 + 2**-REAL_MATRIX)), trials=trials, sigma_design="~ batch"
    )
    assert (result.normalise(remove="batch", scale="original") <= trials).all().all()
    assert measure_remaining_effects(result.normalise(remove="batch"))[:2] == pytest.approx((1, 0), abs=0.07)


def test_feature_confounded_by_missing_values_is_unchanged_with_a_warning(select_families):
    matrix = REAL_MATRIX[:4].copy()
    matrix.iloc[0, GROUP != BATCH], matrix.iloc[1, BATCH == 1] = np.nan, np.nan
    with pytest.warns(pc.InputWarning, match="1 feature keeps.*g0"):
        values = select_families(matrix, families="NO").normalise(remove="batch")
    assert values.attrs["not_removed"] == ["g0"]
    assert_allclose(values.loc["g0"], matrix.loc["g0"])
    assert (values.isna() == matrix.isna()).all().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"remove": "btch"}, "Did you mean 'batch'"),
        ({"remove": "age"}, "'age' is in no design"),
        ({"remove": SAMPLE_TABLE["batch"]}, "Name the variables"),
        ({"scale": "log"}, "Unknown scale"),
        ({"samples": SAMPLE_TABLE}, "not their values"),
        ({"features": ["g1", "nobody"]}, "Unknown feature 'nobody'"),
        (
            {"matrix": COUNT_MATRIX, "samples": SAMPLE_TABLE.assign(batch="z")},
            "levels that are not in the training samples",
        ),
    ],
)
def test_invalid_normalise_arguments_raise_input_error(count_result, options, message):
    with pytest.raises(pc.InputError, match=message):
        count_result.normalise(**options)


def test_removing_sigma_term_confounded_with_mu_term_raises_input_error(select_families):
    result = select_families(
        REAL_MATRIX[:4],
        SAMPLE_TABLE.assign(batch=SAMPLE_TABLE["group"]),
        "~ group",
        sigma_design="~ batch",
        families="NO",
    )
    with pytest.raises(pc.InputError, match="batch is confounded with group"):
        result.normalise(remove="batch")


@pytest.mark.parametrize("name", ["dense", "sparse"])
def test_format_version_1_result_supports_normalise_simulate_and_parameters(name):
    result = pc.load(Path(__file__).parents[1] / "io" / "saved_v1" / name, progress=False)
    is_missing, has_winner = result.study.dataset.matrix.isna().to_numpy(), result.best["family"].notna()
    assert (result.normalise(remove=result.study.designs["mu"].variables[:1]).isna() == is_missing).all().all()
    assert result.simulate().notna().any(axis=1)[has_winner].all()
    assert result.parameters()["mu"].notna().groupby("feature").any()[has_winner].all()


def test_principal_components_match_covariance_eigenvectors_and_tolerate_missing_values():
    variances, vectors = np.linalg.eigh(np.cov(REAL_MATRIX))
    components = compute_principal_components(REAL_MATRIX, top=None)
    assert_allclose(components.variance_fractions, variances[:-3:-1] / variances.sum())
    assert_allclose(
        np.abs(components.scores), np.abs((REAL_MATRIX.T - REAL_MATRIX.T.mean()) @ vectors[:, :-3:-1]), atol=1e-9
    )
    incomplete_components = compute_principal_components(
        REAL_MATRIX.mask(np.random.default_rng(3).random(REAL_MATRIX.shape) < 0.3), top=None
    )
    assert_allclose(
        incomplete_components.scores["PC1"], components.scores["PC1"], atol=0.25 * components.scores["PC1"].std()
    )
