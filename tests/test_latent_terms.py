"""Random intercepts, smoothers, hidden factors and undetected cells, in `Result` methods and in commands."""

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from matplotlib.figure import Figure
from scipy import special

import perseo_cv as pc
from perseo_cv.cli import main

SELECTION_DEFAULTS = {"families": ["NO"]}
RNG = np.random.default_rng(0)
SAMPLE_TABLE = pd.DataFrame({"donor": np.repeat([f"d{i}" for i in range(20)], 4), "arm": np.resize(["a", "b"], 80)})
SAMPLE_TABLE = SAMPLE_TABLE.assign(age=RNG.uniform(0, 1, 80)).rename("s{:02}".format)
TERM_EFFECTS = {
    "donor": RNG.normal(0, 1, (60, 20)).repeat(4, axis=1),
    "age": np.outer(RNG.normal(0, 1, 60), np.sin(7 * SAMPLE_TABLE["age"])),
    "hidden": np.outer(RNG.normal(0, 1, 60), RNG.normal(0, 1, 80)),
}
BASELINE = np.outer(np.ones(60), SAMPLE_TABLE["arm"] == "b") + RNG.normal(0, 0.3, (60, 80))


def centre_within_arms(values):
    return values - np.tile(values.reshape(60, 40, 2).mean(axis=1), 40)


def build_matrix(term):
    """Return the arm effect and noise of `BASELINE`, plus the effect of `term`."""
    return pd.DataFrame(BASELINE + TERM_EFFECTS[term], columns=SAMPLE_TABLE.index)


@pytest.mark.parametrize(
    ("term", "design", "options"),
    [
        ("donor", "~ arm + (1 | donor)", {}),
        ("donor", "~ arm + donor", {}),
        ("donor", "~ arm + donor", {"shrinkage": 0}),
        ("age", "~ arm + pb(age)", {}),
        ("age", "~ arm * pb(age)", {}),
        ("hidden", "~ arm", {"hidden": 1}),
    ],
)
def test_normalise_removes_only_requested_term_and_variance_matches_truth(
    term, design, options, tmp_path, select_families
):
    result = select_families(build_matrix(term), SAMPLE_TABLE, design, **options)
    normalised = result.normalise(remove=term).to_numpy()
    assert (normalised - BASELINE).std(axis=1).mean() < 0.2
    # A hidden factor's chance correlation with the design is not identifiable, so that component is retained.
    retained = BASELINE + TERM_EFFECTS[term] if term == "hidden" else BASELINE
    assert np.diff(normalised)[:, ::2].mean() == pytest.approx(np.diff(retained)[:, ::2].mean(), abs=0.03)
    variance_fractions = result.variance()
    expected_fractions = 1 - (BASELINE + TERM_EFFECTS[term] - centre_within_arms(TERM_EFFECTS[term])).var(axis=1) / (
        BASELINE + TERM_EFFECTS[term]
    ).var(axis=1)
    assert np.abs(variance_fractions.filter(like=term).sum(axis=1) - expected_fractions).mean() < 0.06
    assert pc.plots.variance(result, ax=Figure().add_subplot()).has_data()
    assert pc.plots.by_group(result, "0", "arm", ax=Figure().add_subplot()).has_data()


def test_normalise_removing_factor_retains_average_of_its_smoothers(select_families):
    result = select_families(build_matrix("age"), SAMPLE_TABLE, "~ arm * pb(age)")
    normalised = result.normalise(remove="arm").to_numpy()
    assert (normalised - TERM_EFFECTS["age"]).std(axis=1).mean() < 0.33


def test_simulate_draws_effects_of_new_donors_and_reuses_known_effects(select_families):
    result = select_families(build_matrix("donor"), SAMPLE_TABLE, "~ arm + (1 | donor)")
    new_sample_table = SAMPLE_TABLE.assign(donor=SAMPLE_TABLE["donor"] + "new")
    new_donor_values, known_donor_values = (
        result.simulate(table).to_numpy().reshape(60, 20, 4) for table in (new_sample_table, SAMPLE_TABLE)
    )
    assert new_donor_values.mean(axis=2).var(axis=1).mean() == pytest.approx(1, abs=0.15)
    assert (new_donor_values[..., 0] - new_donor_values[..., 2]).std() == pytest.approx(0.3 * np.sqrt(2), abs=0.03)
    correlations = [
        np.corrcoef(values.mean(axis=2).ravel(), TERM_EFFECTS["donor"][:, ::4].ravel())[0, 1]
        for values in (new_donor_values, known_donor_values)
    ]
    assert abs(correlations[0]) < 0.15 and correlations[1] > 0.9


def test_simulate_draws_hidden_factors_for_new_samples(select_families):
    simulated = (
        select_families(build_matrix("hidden"), SAMPLE_TABLE, "~ arm", hidden=1)
        .simulate(SAMPLE_TABLE.rename("new {}".format))
        .to_numpy()
    )
    assert np.corrcoef(simulated.var(axis=1), TERM_EFFECTS["hidden"].var(axis=1))[0, 1] > 0.95


@pytest.fixture(scope="module")
def intensities():
    rng = np.random.default_rng(1)
    log_intensities = rng.normal(15, 1.5, (200, 1)) + rng.normal(0, 0.3, (200, 80))
    return pd.DataFrame(np.exp(log_intensities), columns=SAMPLE_TABLE.index).mask(
        rng.random(log_intensities.shape) > special.ndtr(log_intensities - 14)
    )


def test_simulate_matches_missing_fraction_and_detection_plot_matches_true_curve(intensities, select_families):
    result = select_families(intensities, families=["LOGNO"])
    has_winner = result.best["family"].notna().to_numpy()
    assert (
        np.abs(result.simulate().isna().mean(axis=1).to_numpy() - intensities.isna().mean(axis=1))[has_winner].mean()
        < 0.05
    )
    (line,) = pc.plots.detection(result, ax=Figure().add_subplot()).lines
    np.testing.assert_allclose(line.get_ydata(), special.ndtr(np.log(line.get_xdata()) - 14), atol=0.05)
    with pytest.raises(pc.InputError, match="no detection curve"):
        pc.plots.detection(select_families(build_matrix("age"), SAMPLE_TABLE, "~ 1"))


def test_detection_limits_in_file_match_detection_option(tmp_path, select_families):
    values = pd.DataFrame(np.random.default_rng(2).lognormal(0, 1, (4, 80)).round(3), list("wxyz"), SAMPLE_TABLE.index)
    file_table = values.astype(object).mask(values <= 0.5, "<0.5")
    file_table.loc["z"] = file_table.loc["z"].replace("<0.5", "<LOD")
    file_table.to_csv(tmp_path / "values.csv")
    options = {"families": ["LOGNO"], "priors": "fixed"}
    from_file = select_families(pc.read(tmp_path / "values.csv"), **options)
    from_option = select_families(values, detection=0.5, **options)
    pd.testing.assert_frame_equal(from_file.scores[:3], from_option.scores[:3])
    assert from_file.best["n"]["z"] == 80
    assert from_file.scores["loglik"][3] == pytest.approx(from_option.scores["loglik"][3], abs=2)


@pytest.mark.slow
def test_commands_and_report_support_latent_terms(intensities, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matrix = intensities[:60] * np.exp(0.3 * (TERM_EFFECTS["donor"] + TERM_EFFECTS["hidden"]))
    matrix.rename("p{}".format).to_csv("values.csv")
    SAMPLE_TABLE.to_csv("samples.csv")
    design = "~ arm + pb(age) + (1 | donor)"
    for arguments in (
        [
            "select",
            "values.csv",
            "-s",
            "samples.csv",
            "-d",
            design,
            "--hidden",
            "1",
            "--groups",
            "none",
            "--families",
            "LOGNO",
            "-o",
            "run",
        ],
        ["select", "values.csv", "--detection", "1e6", "--families", "LOGNO", "-o", "limit"],
        ["report", "run", "--contrast", "arm", "b", "a"],
        *([name, "run", "-o", f"{name}.tsv"] for name in ("variance", "hidden", "outliers")),
    ):
        outcome = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert outcome.exit_code == 0, outcome.output
    result, page = pc.load("run", progress=False), (tmp_path / "run" / "report.html").read_text("utf-8")
    assert result.study.groups is None and (pc.load("limit").study.detection_limits == 1e6).all()
    np.testing.assert_allclose(pd.read_csv("variance.tsv", sep="\t", index_col=0), result.variance(), rtol=1e-5)
    np.testing.assert_allclose(pd.read_csv("hidden.tsv", sep="\t", index_col=0), result.hidden, rtol=1e-5)
    for phrase in ("Shares of variance", "probit curve", "1 hidden factor", "P-splines", "Laplace", "values.csv"):
        assert phrase in page
    assert "sandwich" not in page
