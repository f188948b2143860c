import datetime
import json
import re
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from scipy import sparse

import perseo_cv as pc
from perseo_cv.report.html import figures
from tests.report.helpers import MARKUP_LEVELS, create_axes, get_feature_columns, get_findings, parse_page

pytestmark = pytest.mark.slow

COUNT_FAMILIES = ["NBI", "PO", "logLO"]


@pytest.fixture
def render_page_with_plots(tmp_path, monkeypatch):
    """Like `render_page`, but runs every plot function. It skips rasterisation, which takes most of a report's time."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    return lambda result, **tables: parse_page(result.report(tmp_path / "report.html", **tables))


def test_report_is_self_contained(report_path):
    page = parse_page(report_path)
    assert len(page.select("img")) == 15
    assert all(tag["src"].startswith("data:image/png;base64,iVBOR") for tag in page.select("[src]"))
    assert all(tag["href"].startswith(("#", "data:")) for tag in page.select("[href]"))
    assert "all values are zero" in page.select_one("#skipped").text


def test_user_text_is_html_escaped(report_path, result):
    for page in (parse_page(report_path), BeautifulSoup(result._repr_html_(), "html.parser")):
        assert not page.select("i, u") and MARKUP_LEVELS[0] in page.text


def test_methods_section_reflects_options(render_page, cohorts, select_families):
    options = {"groups": "donor", "cv": 4, "rng": 7, "shrinkage": 0, "offset": None, "criterion": "gaic", "gaic_k": 4}
    result = select_families(*cohorts[0], "~ group", families=["NBI", "PO"], **options)
    text = render_page(result, tests=result.test()).select_one("#methods p").text
    assert "sandwich variance over donor" in text
    for phrase in (
        "4-fold",
        "never splitting a donor",
        "seed 7",
        "~ group",
        "GAIC with k = 4",
        "All fits were by plain",
    ):
        assert phrase in text
    assert not any(phrase in text for phrase in ("Size factors", "Pooling", "rounds to it"))


@pytest.mark.parametrize(
    ("options", "heading", "phrase", "absent_heading"),
    [
        ({"families": "NBI"}, "Winners", "NBI was the only candidate", "Certainty"),
        ({"families": "logLO"}, "Gain", "over NBI", "Criteria"),
        ({"families": ["PO", "logLO"]}, "Winners", "was not a candidate", "New samples"),
        ({"cv": None, "criterion": "bic"}, "Criteria", "No samples were held out", "Calibration"),
        ({"criterion": "auto"}, "Winners", "by BIC, or by held-out log-score", "How to read this"),
        ({"criterion": "crps"}, "Winners", "by held-out CRPS", "How to read this"),
        ({"screen": 0.4}, "Criteria", "that screening left", "How to read this"),
    ],
)
def test_findings_reflect_selection_options(
    options, heading, phrase, absent_heading, render_page_with_plots, cohorts, select_families
):
    findings = get_findings(
        render_page_with_plots(select_families(*cohorts[0], **{"families": COUNT_FAMILIES} | options))
    )
    assert phrase in findings[heading] and absent_heading not in findings
    assert not {"nan", "nan%", "inf", "None"} & set(" ".join(findings.values()).replace(".", " ").split())


@pytest.mark.parametrize("kind", ["positive", "unit", "real", "binomial"])
def test_report_renders_for_every_non_count_kind(kind, render_page_with_plots, cohorts, select_families):
    matrix, samples = cohorts[0]
    proportions = (matrix / (matrix + 50)).mask(matrix % 17 == 3)
    values = {
        "positive": 7.1 * proportions,
        "unit": proportions,
        "real": proportions - 0.5,
        "binomial": matrix.clip(upper=60),
    }[kind]
    result = select_families(values.head(12), samples, "~ group", kind=kind, trials=60 if kind == "binomial" else None)
    page = render_page_with_plots(result, tests=result.test())
    assert len(page.select("img")) == 14 + (kind in ("positive", "real"))  # These kinds add the detection plot.
    assert f"{result.candidates[0]}, the conventional family" in get_findings(page)["Winners"]


def test_report_without_winners_states_reason_and_has_no_plots(render_page, select_families):
    page = render_page(select_families(np.full((3, 12), 4), families=COUNT_FAMILIES))
    assert "No family could be chosen" in get_findings(page)["Winners"] and not page.select("img")
    assert "3 features (skipped: constant values)" in page.select_one("#skipped").text


def test_infinite_scores_are_counted_and_not_averaged(render_page, select_families):
    values = pd.DataFrame(np.random.default_rng(0).uniform(1, 2, (12, 40)))
    values.iloc[:3, 0] = 50
    result = select_families(values, kind="positive", families=["minmaxBE"], criterion="aic")
    page, n_infinite = render_page(result), np.isneginf(result.scores["log_score"]).sum()
    assert n_infinite >= 3 and get_feature_columns(page)["gain"].count("-Infinity") == n_infinite
    assert f"For {n_infinite} features, the winner gave a held-out value no probability" in get_findings(page)["Gain"]


def test_sparse_and_dense_input_give_identical_pages(render_page, cohorts, select_families):
    values = cohorts[0][0].to_numpy()
    dense_page, sparse_page = (
        render_page(select_families(matrix, families=COUNT_FAMILIES)) for matrix in (values, sparse.csr_array(values))
    )
    assert dense_page.main == sparse_page.main and dense_page.select("#data") == sparse_page.select("#data")


def test_annotation_column_follows_feature_ids(render_page, cohorts, select_families):
    matrix, samples = cohorts[0]
    symbols = ["TP53", None, "<b>A", "g10", "g9"]
    feature_columns = get_feature_columns(
        render_page(select_families(matrix.head(5).assign(chr="X", gene_name=symbols), samples, families="NBI"))
    )
    assert list(feature_columns)[:2] == ["feature", "gene_name"] and feature_columns["gene_name"] == symbols


def test_report_accepts_partial_and_reordered_test_tables(render_page, result, contrast_table):
    joint_table = result.test(term="group").assign(contrast="joint", log2FoldChange=np.nan)
    page = render_page(result, tests=[contrast_table.iloc[40::-1].assign(contrast="part"), joint_table])
    displayed = np.array(get_feature_columns(page)["padj (part)"], float)
    np.testing.assert_allclose(displayed, contrast_table["padj"].where(np.arange(80) <= 40), rtol=1e-5)
    assert "only 41 of the run's 80 features" in get_findings(page)["part"]
    assert " up " not in get_findings(page)["joint"]


def test_sigma_contrast_is_labelled_and_untested_features_are_counted(render_page, cohorts, select_families):
    matrix, samples = cohorts[0]
    matrix = matrix.head(10).astype(float)
    matrix.iloc[0, ::2] = np.nan
    result = select_families(matrix, samples, "~ group", sigma_design="~ group", families="NBI", offset=None)
    page = render_page(result, tests=[result.test("group"), result.test("group", parameter="sigma")])
    assert [topic.endswith(", in sigma") for topic in get_findings(page)][:2] == [False, True]
    assert "for 1 feature: untested" in page.select_one("#skipped").text


def test_features_overruled_by_pooling_are_counted_even_with_positive_margin(render_page, cohorts, select_families):
    result = select_families(*cohorts[0], "~ group", families=["NBI", "PIG", "LOGNO", "logLO"])
    scores, best = result.scores.set_index(["feature", "family"])["log_score"], result.best.dropna(subset="family")
    n_overruled = sum(scores[name, family] < scores[name].max() for name, family in best["family"].items())
    assert n_overruled > (best["margin"] < 0).sum()
    assert f"For {n_overruled} features, pooling" in get_findings(render_page(result))["Certainty"]


def test_report_names_pvalue_adjustment_of_each_table(render_page, result, contrast_table, tmp_path):
    result.test(adjust=None).to_parquet(tmp_path / "plain.parquet")
    unadjusted = pd.read_parquet(tmp_path / "plain.parquet")
    for table in (unadjusted, drop_attrs(unadjusted)):
        page = render_page(result, tests=table)
        assert "an unadjusted p-value below" in page.select_one("#differences dd").text
        assert "were not adjusted" in page.select_one("#methods p").text and "padj" not in get_feature_columns(page)
        assert not re.search(r"\ban adjusted|were adjusted", page.select_one("main").text)
    page = render_page(
        result, tests=[contrast_table, result.test(adjust="holm", threshold=1), drop_attrs(contrast_table)]
    )
    for text in (get_findings(page)["How to read this"], page.select_one("#methods p").text):
        assert re.search("Benjamini-Hochberg method.*Holm method.*does not record", text)
    assert "an effect within ±1" in page.select_one("#methods p").text
    legend_title = pc.plots.volcano(unadjusted, ax=create_axes()).get_legend().get_title().get_text()
    assert legend_title == "p, unadjusted < 0.05"


def drop_attrs(table):
    table = table.copy()
    table.attrs = {}
    return table


def test_contrasts_beyond_six_are_counted_but_not_listed(render_page, result, contrast_table):
    page = render_page(result, tests=[contrast_table] * 7)
    assert len(page.select("#differences dt")) == 8 and "first 6 of these 7" in get_findings(page)["How to read this"]
    assert sum(key.startswith("padj") for key in get_feature_columns(page)) == 6


def test_report_starts_with_contrasts_and_shows_input_fingerprint_and_date(report_path, render_page, result, tmp_path):
    page = parse_page(report_path)
    assert page.select_one("section")["id"] == "differences"
    assert render_page(result).select_one("section")["id"] == "families"
    result.save(tmp_path / "run")
    fingerprint = json.loads((tmp_path / "run" / "manifest.json").read_text())["input"]["fingerprint"]
    assert f"input {fingerprint[:12]}" in page.header.text and "80 features, 40 samples" in page.header.text
    assert 0 <= (datetime.date.today() - datetime.date.fromisoformat(page.time.text)).days <= 1


def test_all_outlier_samples_are_named(render_page, select_families):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(60, 100)) * np.where(np.arange(100) < 15, 4, 1)
    result = select_families(pd.DataFrame(values).add_prefix("s"), families="NO")
    outlier_ids = {f"s{i}" for i in range(15)}
    assert set(re.findall(r"s\d+", get_findings(render_page(result))["Outliers"])) == outlier_ids
    assert {label.get_text() for label in pc.plots.outliers(result, ax=create_axes()).get_yticklabels()} == {
        *outlier_ids,
        "85 more",
    }


def test_report_uses_singular_for_count_of_one(render_page_with_plots, cohorts, select_families):
    matrix, samples = cohorts[0]
    for feature_indices in ([0], [0, 10]):
        result = select_families(matrix.iloc[feature_indices], samples, "~ group", families=["NBI", "PO"])
        text = render_page_with_plots(result, tests=result.test()).select_one("body").text
        assert "1 of 1 tested feature has" in text and not re.search(r"(?<![\d,.])1 (features|samples|values)", text)
    assert "Nothing was chosen for 1 feature (" in text


@pytest.mark.parametrize("name", ["dense", "sparse"])
def test_report_renders_for_format_version_1(name, render_page_with_plots):
    result = pc.load(Path(__file__).parents[1] / "io" / "saved_v1" / name, n_jobs=1, progress=False)
    tests = result.test(result.study.designs["mu"].columns[-1])
    feature_columns = get_feature_columns(render_page_with_plots(result, tests=tests))
    assert feature_columns["family"] == [None if pd.isna(family) else family for family in result.best["family"]]
    np.testing.assert_allclose(np.array(feature_columns["baseMean"], float), tests["baseMean"], rtol=1e-5)


@pytest.mark.parametrize(("name", "message"), [("counts.tsv", r"ends in \.html"), ("no/r.html", "does not exist")])
def test_invalid_report_path_is_rejected(name, message, result, tmp_path):
    with pytest.raises(pc.InputError, match=message):
        result.report(tmp_path / name)


def test_failed_write_preserves_existing_report(render_page, result, tmp_path, monkeypatch):
    def raise_disk_full(path, target):
        assert path.stat().st_size > 0
        raise OSError("No space left")

    (existing_path := tmp_path / "report.html").write_text("old")
    monkeypatch.setattr(Path, "replace", raise_disk_full)
    with pytest.raises(OSError, match="No space left"):
        render_page(result)
    assert list(tmp_path.iterdir()) == [existing_path] and existing_path.read_text() == "old"


def test_render_figure_leaves_matplotlib_state_unchanged(result):
    from matplotlib import pyplot

    state_before = matplotlib.rcParams.copy(), pyplot.get_fignums()
    figures._render_figure(pc.plots.winners, result, caption="")
    assert (matplotlib.rcParams.copy(), pyplot.get_fignums()) == state_before
