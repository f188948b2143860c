"""Random intercepts, smoothers and absorbed factors, against lmerTest, glmmTMB, mgcv and numerical integration."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

import perseo_cv as pc
from perseo_cv.design import design as design_module
from tests.helpers import run_selection

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "reference"
REFERENCE_DATA = pd.read_csv(REFERENCE_DIRECTORY / "mixed_data.csv").rename("s{:02}".format)
REFERENCE_SAMPLES, REFERENCE_FITS = REFERENCE_DATA.iloc[:, :6], pd.read_csv(REFERENCE_DIRECTORY / "mixed_fits.csv")
CASES = REFERENCE_FITS[["family", "design"]].drop_duplicates().to_numpy().tolist()
SELECTION_DEFAULTS = {"offset": None}


def fit_reference_case(family, design, **options):
    """Fit the reference features of `family` and `design` by maximum likelihood. Return the result and R's values."""
    expected = REFERENCE_FITS[(REFERENCE_FITS["family"] == family) & (REFERENCE_FITS["design"] == design)]
    expected = expected.pivot(index="feature", columns="quantity", values="value")[expected["quantity"].unique()]
    kind_options = {"trials": "trials"} if family == "BB" else {"kind": "real" if family == "NO" else "count"}
    options = {"families": [family], "shrinkage": 0, **kind_options, **options}
    return run_selection(
        REFERENCE_DATA[expected.index].T, REFERENCE_SAMPLES, design, defaults=SELECTION_DEFAULTS, **options
    ), expected


def compute_mu_predictor(result):
    fit = result.score_arrays.fits[0]
    return fit.origin + fit.unit * fit.compute_predictors(result.build_observations(np.arange(len(fit.unit))))["mu"]


@pytest.mark.parametrize(("family", "design"), [case for case in CASES if "|" in case[1]])
def test_variances_and_effects_match_lmer_and_glmmtmb(family, design):
    result, expected = fit_reference_case(family, design)
    fit = result.score_arrays.fits[0]
    # A few beta-binomial values have a convex likelihood, which glmmTMB keeps in its determinant.
    tolerance = {"atol": 1e-2 if family == "BB" else 3e-4}
    np.testing.assert_allclose(
        fit.coefficients["mu"][:, 1:] * fit.unit, expected[["conditionb", "groupy"]], **tolerance
    )
    np.testing.assert_allclose(np.exp(fit.coefficients["sigma"]) * fit.unit, expected[["sigma"]], **tolerance)
    np.testing.assert_allclose(compute_mu_predictor(result)[:, :3], expected.filter(like="fitted"), **tolerance)
    for term in result.plan.full_state.designs["mu"].random_terms:
        variance = np.exp(fit.coefficients[f"variance of {term.name} in mu"]) * fit.unit**2
        np.testing.assert_allclose(variance, expected[[term.name]], **tolerance)


@pytest.mark.parametrize("design", [design for family, design in CASES if family == "NO" and "|" in design])
def test_contrast_tests_and_degrees_of_freedom_match_lmertest(design):
    result, expected = fit_reference_case("NO", design)
    np.testing.assert_allclose(result.scores["df"], expected["df"], atol=2e-3)
    for variable, name in (("condition", "conditionb"), ("group", "groupy")):
        table = result.test(variable)
        np.testing.assert_allclose(table["log2FoldChange"], expected[f"estimate.{name}"], atol=3e-4)
        np.testing.assert_allclose(table["lfcSE"], expected[f"error.{name}"], rtol=2e-3)
        np.testing.assert_allclose(np.log(table["pvalue"]), np.log(expected[f"pvalue.{name}"]), rtol=0.05, atol=0.01)


@pytest.mark.parametrize("family", ["NO", "NBI"])
def test_smoothers_match_mgcv(family):
    result, expected = fit_reference_case(family, "~ pb(age)")
    np.testing.assert_allclose(compute_mu_predictor(result), expected.filter(like="fitted"), atol=0.02)
    np.testing.assert_allclose(result.scores["df"], expected["df"], atol=0.2)


def test_variance_fractions_match_lmer_components():
    design = "~ condition + group + (1 | donor) + (1 | batch)"
    result, expected = fit_reference_case("NO", design)
    fixed_predictor = np.outer(expected["conditionb"], REFERENCE_SAMPLES["condition"] == "b") + np.outer(
        expected["groupy"], REFERENCE_SAMPLES["group"] == "y"
    )
    components = np.column_stack(
        [fixed_predictor.var(axis=1, ddof=1), expected["donor"], expected["batch"], expected["sigma"] ** 2]
    )
    fractions = result.variance()
    actual = np.column_stack([fractions["condition"] + fractions["group"], fractions[["donor", "batch", "residual"]]])
    np.testing.assert_allclose(actual, components / components.sum(axis=1, keepdims=True), atol=1e-3)


def test_loglik_is_conditional_on_random_effects():
    result, expected = fit_reference_case("NO", "~ condition + group + (1 | donor)")
    log_densities = stats.norm.logpdf(
        REFERENCE_DATA[expected.index].T, compute_mu_predictor(result), expected[["sigma"]]
    )
    np.testing.assert_allclose(result.scores["loglik"], log_densities.sum(axis=1), atol=1e-2)
    np.testing.assert_allclose(result.scores["aic"], 2 * result.scores["df"] - 2 * result.scores["loglik"])


def simulate_donors(rng, n_donors=12, samples_per_donor=3, n_features=1, donor_sd=1.0):
    samples = pd.DataFrame({"donor": np.repeat([f"d{i}" for i in range(n_donors)], samples_per_donor)}).rename(
        "s{:03}".format
    )
    samples["arm"] = np.resize(["a", "b"], len(samples))
    return samples, rng.normal(0, donor_sd, (n_features, n_donors)).repeat(samples_per_donor, axis=1)


DENSITIES = {
    "PO": lambda y, eta: stats.poisson.pmf(y, np.exp(eta)),
    "NBI": lambda y, eta, sigma: stats.nbinom.pmf(y, 1 / sigma, 1 / (1 + sigma * np.exp(eta))),
    "TF": lambda y, eta, sigma, nu: stats.t.pdf(y, nu, eta, sigma),
}


@pytest.mark.parametrize(("family", "intercept"), [("PO", 0.0), ("PO", 8.0), ("NBI", 0.0), ("NBI", 6.0), ("TF", 3.0)])
def test_validate_marginalises_new_donor_and_conditions_on_known_donor(select_families, family, intercept):
    rng = np.random.default_rng(1)
    samples, effects = simulate_donors(rng, 20, 6)
    eta = intercept + effects + (family != "PO") * 0.15 * rng.standard_t(4, effects.shape)
    matrix = pd.DataFrame(eta if family == "TF" else rng.poisson(np.exp(eta)), columns=samples.index)
    kind = "real" if family == "TF" else "count"
    result = select_families(matrix, samples, "~ (1 | donor)", families=[family], shrinkage=0, kind=kind)
    fit = result.score_arrays.fits[0]
    origin, unit, sd = (
        fit.origin.item(),
        fit.unit.item(),
        np.exp(fit.coefficients["variance of donor in mu"].item() / 2),
    )
    mean, *other_predictors = (fit.coefficients[parameter.name].item() for parameter in fit.candidate.family.parameters)

    def compute_density(y, shift):
        return DENSITIES[family]((y - origin) / unit, mean + shift, *np.exp(other_predictors)) / unit

    def compute_log_score(y, donor):
        new_samples = pd.DataFrame({"donor": [donor]}, ["new"])
        return result.validate(pd.DataFrame({"new": [y]}), new_samples, crps=False)["log_score"].item()

    for y in np.quantile(matrix, [0, 0.4, 1], method="nearest"):
        grid = np.linspace(-8 * sd, 8 * sd, 100_001)
        marginal_density = integrate.trapezoid(compute_density(y, grid) * stats.norm.pdf(grid, 0, sd), grid)
        assert compute_log_score(y, "unseen") == pytest.approx(np.log(marginal_density), abs=2e-3)
    observed_value = matrix.iloc[0, 0]
    assert compute_log_score(observed_value, "d0") == pytest.approx(
        np.log(compute_density(observed_value, fit.random_effects["variance of donor in mu"][0, 0]))
    )


def test_predictions_are_calibrated_and_wider_for_new_donors(select_families):
    rng = np.random.default_rng(2)
    samples, effects = simulate_donors(rng, 10, 2, 200)
    matrix = pd.DataFrame(effects + rng.normal(0, 0.3, effects.shape), columns=samples.index)
    result = select_families(matrix, samples, "~ (1 | donor)", families=["NO"])
    assert result.residuals().stack().std() == pytest.approx(1, abs=0.06)
    new_samples = pd.DataFrame({"donor": ["d0", "unseen", None]}, ["known", "new", "unstated"])
    predicted = result.predict(new_samples)
    width = (predicted["q0.975"] - predicted["q0.025"]).groupby("sample").median()
    assert width["known"] == pytest.approx(2 * 1.96 * 0.3 * np.sqrt(1.5), rel=0.1)
    assert width["new"] == width["unstated"] == pytest.approx(2 * 1.96 * np.sqrt(1.09 * 1.1), rel=0.1)
    pd.testing.assert_frame_equal(
        result.predict(new_samples[:1]), predicted.query("sample == 'known'"), check_index_type=False, rtol=1e-6
    )


def simulate_donor_counts(seed, n_donors, samples_per_donor, n_features=20):
    rng = np.random.default_rng(seed)
    samples, effects = simulate_donors(rng, n_donors, samples_per_donor, n_features, 0.6)
    samples["age"] = rng.uniform(20, 80, len(samples))
    means = np.exp(effects + rng.normal(2, 1.5, (n_features, 1)) + 0.3 * (samples["arm"] == "b").to_numpy())
    return pd.DataFrame(rng.poisson(rng.gamma(8, means / 8)), columns=samples.index), samples


def test_absorbed_factor_matches_dense_columns_in_fits_and_tests(select_families, monkeypatch):
    matrix, samples = simulate_donor_counts(3, 22, 4, 8)
    matrix = matrix.mask(np.random.default_rng(0).random(matrix.shape) < 0.2)
    matrix.loc[0, (samples["arm"] == "a") == (samples["donor"] < "d2")] = np.nan  # Confounds arm with donor.
    options = {"families": ["NBI"], "shrinkage": 0}
    absorbed = select_families(matrix, samples, "~ donor + arm + age", **options)
    monkeypatch.setattr(design_module, "MIN_LEVELS_TO_ABSORB", 1000)
    dense = select_families(matrix, samples, "~ donor + arm + age", **options)
    assert absorbed.plan.full_state.designs["mu"].n_columns == 3 < dense.plan.full_state.designs["mu"].n_columns
    pd.testing.assert_frame_equal(absorbed.scores[["df", "loglik"]], dense.scores[["df", "loglik"]], atol=1e-3)
    assert (absorbed.best["n"] == dense.best["n"]).all()
    # A donor with only zeros has an arbitrary effect, so only the features without one are compared.
    has_no_zeros = (matrix.min(axis=1) > 0).to_numpy()
    np.testing.assert_allclose(
        absorbed.scores["log_score"][has_no_zeros], dense.scores["log_score"][has_no_zeros], atol=1e-2
    )
    for contrast in ("arm", "age", ["donor", "d1", "d2"]):
        actual, expected = absorbed.test(contrast), dense.test(contrast)
        assert (actual["status"] == expected["status"]).all()
        np.testing.assert_allclose(actual["stat"], expected["stat"], atol=0.02, rtol=0.01)


@pytest.mark.parametrize("design", ["~ arm + (1 | donor) + (1 | donor:arm)", "~ arm * pb(age)", "~ arm + donor"])
def test_every_candidate_fits_and_result_survives_save_and_load(select_families, design, tmp_path):
    matrix, samples = simulate_donor_counts(4, 20, 4)
    result = select_families(matrix, samples, design, sigma_design="~ pb(age)" if "pb" in design else "~ 1")
    assert result.scores["log_score"].notna().all()
    result.save(tmp_path / "run")
    loaded = pc.load(tmp_path / "run", progress=False)
    pd.testing.assert_frame_equal(loaded.scores, result.scores)
    for build_table in (
        lambda selection: selection.predict(features="0"),
        lambda selection: selection.pointwise("1"),
        lambda selection: selection.variance(),
    ):
        pd.testing.assert_frame_equal(build_table(loaded), build_table(result))
    np.testing.assert_allclose(result.variance().sum(axis=1), 1)


@pytest.mark.parametrize("design", ["~ arm + (1 | donor)", "~ pb(age)"])
def test_held_out_values_do_not_leak_and_chunk_size_does_not_change_scores(select_families, design):
    matrix, samples = simulate_donor_counts(5, 10, 3, 12)
    options = {"families": ["NBI"]}
    result = select_families(matrix, samples, design, **options)
    pd.testing.assert_frame_equal(
        select_families(matrix, samples, design, chunk_size=5, **options).scores, result.scores, check_exact=True
    )
    perturbed_id, *other_ids = samples.index[result.plan.fold_states[0].test]
    matrix[perturbed_id] = 3 * matrix[perturbed_id] + 7
    perturbed_result = select_families(matrix, samples, design, **options)
    pd.testing.assert_frame_equal(
        perturbed_result.pointwise("0").loc[other_ids], result.pointwise("0").loc[other_ids], check_exact=True
    )


def test_random_intercept_controls_type_one_error_of_between_donor_contrast(select_families):
    matrix, samples = simulate_donor_counts(6, 8, 6, 400)
    samples["side"] = np.where(samples["donor"] < "d4", "a", "b")
    mixed_pvalues, fixed_pvalues = (
        select_families(matrix, samples, design, families=["NBI"]).test("side", independent=True)["pvalue"]
        for design in ("~ arm + side + (1 | donor)", "~ arm + side")
    )
    assert 0.02 < (mixed_pvalues < 0.05).mean() < 0.075 < 0.2 < (fixed_pvalues < 0.05).mean()


def test_smoother_is_tested_jointly_and_in_interaction(select_families):
    rng = np.random.default_rng(7)
    samples = pd.DataFrame({"time": np.tile(np.linspace(0, 1, 30), 2), "arm": np.repeat(["a", "b"], 30)})
    wave, values = np.cos(4 * np.pi * samples["time"]).to_numpy(), rng.normal(size=(300, 60))
    values[:20] += 1.5 * wave
    values[20:40] += 3 * wave * (samples["arm"] == "b").to_numpy()
    result = select_families(values, samples, "~ arm * pb(time)", families=["NO"])
    joint_pvalues, interaction_pvalues = (
        result.test(term=term)["pvalue"].to_numpy() for term in ("pb(time)", "arm:pb(time)")
    )
    assert np.median(joint_pvalues[:40]) < 1e-4 and np.median(interaction_pvalues[20:40]) < 1e-4
    assert (
        0.01 < np.mean(joint_pvalues[40:] < 0.05) < 0.08
        and np.mean(np.delete(interaction_pvalues, range(20, 40)) < 0.05) < 0.08
    )
    np.testing.assert_array_equal(result.test("time")["pvalue"], joint_pvalues)


def test_sigma_smoother_recovers_varying_standard_deviation(select_families):
    rng = np.random.default_rng(8)
    samples = pd.DataFrame({"x": np.linspace(0, 1, 400)})
    sd = np.exp(np.sin(2 * np.pi * samples["x"])).to_numpy()
    result = select_families(rng.normal(0, sd, (3, 400)), samples, sigma_design="~ pb(x)", families=["NO"])
    predicted = result.predict(quantiles=stats.norm.cdf(1))
    assert np.abs(np.log((predicted.iloc[:, 1] - predicted["median"]).to_numpy().reshape(3, -1) / sd)).mean() < 0.1
    assert (result.test(term="x", parameter="sigma")["pvalue"] < 1e-10).all()


def test_solver_terminates_when_trial_steps_cross_parameter_bounds():
    """The fit runs in a subprocess with a timeout, because compiled code cannot be interrupted."""
    script = """
import numpy as np, pandas as pd, perseo_cv as pc
rng = np.random.default_rng(0)
samples, values = pd.DataFrame({"age": rng.uniform(20, 70, 36)}), rng.normal(size=(20, 36))
values[:, 1] += 1000
result = pc.select_families(values, samples, sigma_design="~ pb(age)", kind="real", families="NO", progress=False)
print(len(result.best))
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=600, check=True)
    assert process.stdout == "20\n"


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_loglik_with_random_intercept_and_smooth_scale_is_near_that_with_linear_scale(select_families):
    """The starts of a multi-start fit must not leave their random effects behind for the best start to inherit."""
    rng = np.random.default_rng(0)
    samples = pd.DataFrame({"donor": np.repeat(list("ABCDEFGHIJKLMNOP"), 2), "arm": np.repeat(["a", "b"], 16)})
    samples["age"] = rng.uniform(20, 80, 32)
    values = rng.normal(0, 1, (20, 16)).repeat(2, axis=1) + rng.normal(0, 1, (20, 32))
    linear, smooth = (
        select_families(
            values, samples, "~ arm + (1 | donor)", sigma_design=design, kind="real", cv=None, criterion="bic"
        )
        for design in ("~ age", "~ pb(age)")
    )
    assert (smooth.scores["status"] == "ok").all()
    # The scale is truly constant, so the smoother should change the log-likelihood by under one nat per value.
    np.testing.assert_allclose(smooth.scores["loglik"], linear.scores["loglik"], rtol=0, atol=32)
    assert not smooth.best["decisive"].any()
