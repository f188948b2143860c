"""The report's interactive behaviour, in Chromium and in Firefox."""

import io
import re
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from perseo_cv.prediction.normalise import normalise_matrix
from tests.report.browsers import BROWSERS
from tests.report.helpers import (
    LONG_TAXON_IDS,
    MARKUP_FEATURE_IDS,
    MARKUP_SAMPLE_ID,
    SPREADSHEET_FORMULAS,
    stub_static_plots,
)

pytestmark = pytest.mark.slow

FIRST_CONTRAST = "group: b vs a"


@pytest.fixture(scope="module", params=BROWSERS)
def browser(request, tmp_path_factory):
    if missing := BROWSERS[request.param].missing_dependency:
        pytest.skip(f"these tests require {missing}")
    with BROWSERS[request.param].started(tmp_path_factory.mktemp(request.param)) as page:
        yield page


@pytest.fixture
def open_report(browser):
    """A function that opens a report. The test fails if the page raises an error or makes a network request."""
    yield browser.open
    assert browser.errors() == ""


@pytest.fixture(scope="session")
def pairwise_report_path(three_group_result, pairwise_table, tmp_path_factory):
    with stub_static_plots():
        return three_group_result.report(tmp_path_factory.mktemp("pairwise") / "report.html", tests=pairwise_table)


@pytest.fixture
def page(open_report, pairwise_report_path):
    return open_report(pairwise_report_path)


@pytest.fixture(scope="session")
def first_contrast_table(pairwise_table):
    return pairwise_table[pairwise_table["contrast"] == FIRST_CONTRAST]


def get_listed_ids(page):
    return page.get_texts("#listing .feature > :first-child")


def build_filter_selector(key):
    return f'[aria-label="Filter {key}"]'


def download_table(page, button="#download"):
    return pd.read_csv(io.BytesIO(page.download_file(button)), index_col=0)


def escape_formulas(names):
    return [f"'{name}" if name.startswith(tuple("=+-@")) else name for name in names]


def wait_for_feature_title(page):
    page.wait("() => document.querySelector('#feature[open] svg') !== null")
    return page.get_text("#feature-title")


def open_feature(page, name):
    page.type_text("#search", name)
    page.click("#listing .feature button")
    assert wait_for_feature_title(page).startswith(name)


def get_attributes(page, selector, *names):
    script = (
        "([css, names]) => [...document.querySelectorAll(css)].map((node) => names.map((n) => node.getAttribute(n)))"
    )
    return page.run(script, [selector, names])


def get_point_coordinates(page, plot):
    """Return the pixel coordinates of the points in `plot`, with shape (n_points, 2)."""
    paths = "".join(path_data for [path_data] in get_attributes(page, f"{plot} .dots", "d"))
    return np.array(re.findall(r"M(\S+) (\S+?)h0", paths), float)


def fit_axis_scale(page, plot, direction, transform=np.asarray):
    """Return the function from values to pixels, fitted to the tick labels and positions of one axis."""
    ticks = f"{plot} .tick-{direction}"
    pixels = np.array(get_attributes(page, ticks, "x" if direction == "across" else "y"), float)[:, 0]
    slope, intercept = np.polyfit(transform(np.array(page.get_texts(ticks), float)), pixels, 1)
    return lambda values: intercept + slope * transform(np.asarray(values, float))


def parse_numbers(text):
    return [float(match.replace(",", "")) for match in re.findall(r"(?<![\w.])[-+]?\d+(?:,\d{3})*(?:\.\d+)?", text)]


def test_feature_dialog_shows_values_fitted_intervals_and_test_statistics(
    page, three_group_result, first_contrast_table
):
    page.type_text("#search", "sym14")
    assert get_listed_ids(page) == ["g14"]
    page.click("#listing .feature button")
    assert wait_for_feature_title(page) == "g14 · SYM14"

    values = three_group_result.study.dataset.matrix.loc["g14"] / three_group_result.size_factors
    groups, points = three_group_result.study.dataset.samples["group"], get_point_coordinates(page, "#feature-plot")
    is_logarithmic = "(log axis)" in page.get_text("#feature-plot svg")
    to_y_pixels = fit_axis_scale(page, "#feature-plot", "up", np.arcsinh if is_logarithmic else np.asarray)
    np.testing.assert_allclose(points[:, 1], to_y_pixels(values), atol=0.3)
    assert page.get_texts("#feature-plot .tick-across") == ["a (n = 30)", "b (n = 30)", "c (n = 30)"]
    group_x_pixels = np.array(get_attributes(page, "#feature-plot .tick-across", "x"), float)[:, 0]
    assert list(np.array([*"abc"])[np.abs(points[:, :1] - group_x_pixels).argmin(axis=1)]) == list(groups)

    bars = get_attributes(page, "#feature-plot .range", "data-name", "y1", "y2")
    best = three_group_result.best.loc["g14"]
    assert [name for name, _, _ in bars] == [best["family"], best["runner_up"]] * 3
    # A predictive interval includes parameter uncertainty, so it is slightly wider than the fitted interval.
    predicted = three_group_result.predict(pd.DataFrame({"group": [*"abc"]}), features="g14")[["q0.025", "q0.975"]]
    np.testing.assert_allclose(
        np.array([endpoints for _, *endpoints in bars[::2]], float), to_y_pixels(predicted), atol=5
    )

    displayed, row = dict(page.get_table("#feature .test")), first_contrast_table.loc["g14"]
    assert (displayed.pop("Tested under"), displayed.pop("Test status")) == (row["family"], row["status"])
    expected = row[["log2FoldChange", "lfcSE", "lfcLow", "lfcHigh", "lfcShrunk", "stat", "df", "pvalue", "padj"]]
    np.testing.assert_allclose(
        [float(text.replace("∞", "inf")) for text in displayed.values()], list(expected), rtol=5e-3
    )
    np.testing.assert_allclose(download_table(page, "#download-values").iloc[:, -1], values, rtol=5e-4)


def test_download_applies_family_and_decisive_filters(open_report, write_report, select_families):
    rng = np.random.default_rng(0)
    counts = np.vstack([rng.negative_binomial(1, 0.01, (30, 200)), rng.lognormal(5, 1, (60, 200)).round()])
    result = select_families(counts, pd.DataFrame({"group": [*"ab"] * 100}), "~ group", families=["NBI", "LOGNO"])
    tests, best = result.test(), result.best
    page = open_report(write_report(result, tests=tests))
    page.select_option(build_filter_selector("family"), "not NBI")
    page.select_option(build_filter_selector("decisive"), "yes")
    expected, table = best.query("decisive and family != 'NBI'"), download_table(page).sort_index().rename(str)
    assert 25 < len(expected) < min(best["decisive"].sum(), (best["family"] != "NBI").sum())
    assert page.get_text("#count") == f"1 to 25 of {len(expected)}"
    assert table["family"].to_dict() == expected["family"].to_dict()
    np.testing.assert_allclose(table["margin"], expected["margin"], rtol=1e-5)
    test_columns = ["baseMean", "log2FoldChange", "lfcSE", "stat", "pvalue", "padj"]
    np.testing.assert_allclose(table[test_columns], tests.loc[expected.index, test_columns], rtol=1e-5)


def test_every_number_in_findings_matches_result_tables(
    open_report, report_path, result, contrast_table, validation_table
):
    page = open_report(report_path)
    actual = dict(zip(page.get_texts(".findings dt"), map(parse_numbers, page.get_texts(".findings dd")), strict=True))
    best = result.best.dropna(subset="family")
    size_factors = result.size_factors
    significant = contrast_table.query("padj < 0.05")
    win_counts = best["family"].value_counts()
    scores = result.scores.pivot(index="feature", columns="family")["log_score"]
    winner_scores = pd.Series([scores.loc[name, family] for name, family in best["family"].items()], best.index)
    gain = ((winner_scores - scores["NBI"]) / best["n"])[best.index[best["family"] != "NBI"]]
    rules = [("log_score", False), ("crps", None), ("aic", None), ("bic", None)]
    alternative_winners = [result.reselect(name, pooling=pooling).best["family"][best.index] for name, pooling in rules]
    validation = validation_table.dropna(subset="family")
    validation_scores = [
        validation[name] / validation[count]
        for name, count in [("log_score", "n"), ("log_score_mixture", "n"), ("cv_log_score", "cv_n")]
    ]
    residuals = result.residuals().dropna()
    stabilised = normalise_matrix(result).loc[best.index]
    variances = np.linalg.svd(stabilised.sub(stabilised.mean(axis=1), axis=0), compute_uv=False) ** 2
    log_rms = np.log(np.square(residuals).mean()) / 2
    assert log_rms.idxmax() == MARKUP_SAMPLE_ID
    expected = {
        contrast_table["contrast"].iloc[0]: [
            *(len(significant), contrast_table["pvalue"].count(), 0.05),
            *((significant["log2FoldChange"] > 0).sum(), (significant["log2FoldChange"] < 0).sum()),
        ],
        "How to read this": [],
        "Structure": [round(100 * variances[0] / variances.sum()), len(best)],
        "Hidden factors": parse_numbers(re.search("strong structure: (.*?%)", " ".join(result.summary().split()))[1]),
        "Size factors": [float(f"{size:.3g}") for size in (size_factors.min(), size_factors.max())],
        "Outliers": [
            (log_rms - log_rms.median() > 3.5 * max(stats.median_abs_deviation(log_rms, scale="normal"), 0.1)).sum()
        ],
        "Winners": [len(best), 80, *(100 * win_counts / len(best)).round(), win_counts["NBI"]],
        "Certainty": [
            *(best["decisive"].sum(), round(100 * best["decisive"].mean())),
            (winner_scores < scores.max(axis=1)[best.index] - 1e-6).sum(),
        ],
        "Criteria": [round(100 * (families != best["family"]).mean()) for families in alternative_winners],
        "Gain": [len(gain), round(gain.median(), 3), round(np.exp(gain.median()), 3)],
        "New samples": [len(validation), *(round(mean_scores.mean(), 3) for mean_scores in validation_scores)],
        "Calibration": [95, round(100 * (residuals.abs() < stats.norm.ppf(0.975)).to_numpy().mean(), 1)],
    }
    assert actual == expected
    assert parse_numbers(page.get_text("#called")) == [
        len(significant),
        *expected[contrast_table["contrast"].iloc[0]][3:],
    ]
    for family, _, count, n_decisive, percentage, _ in page.get_table(".winners")[1:]:
        family_rows = best[best["family"] == family]
        assert (int(count), int(n_decisive), percentage) == (
            len(family_rows),
            family_rows["decisive"].sum(),
            f"{len(family_rows) / len(best):.1%}",
        )
    assert page.run("() => [...document.images].filter((image) => image.naturalWidth).length") == 15


def test_column_filters_select_matching_rows(page, three_group_result, first_contrast_table):
    page.type_text("#search", "NBI")
    assert get_listed_ids(page) == [] and "No id or symbol matches: NBI" in page.get_text("#remarks")
    page.click("#clear")
    page.select_option(build_filter_selector("family"), "NBI")
    assert parse_numbers(page.get_text("#remarks")) == [(three_group_result.best["family"] == "NBI").sum(), 120]
    page.click("#clear")
    effects = first_contrast_table["log2FoldChange"]
    for query, expected_mask in {
        "< -0.1": effects < -0.1,
        "abs >= 1": effects.abs() >= 1,
        "-0.2 to 1e-1": effects.between(-0.2, 0.1),
        "large": effects > np.inf,
    }.items():
        page.type_text(build_filter_selector(f"log2FoldChange ({FIRST_CONTRAST})"), query)
        assert parse_numbers(page.get_text("#remarks"))[0] == expected_mask.sum()
    assert "not understood" in page.get_text("#remarks")


def test_search_matches_multiple_ids_and_symbols(page):
    for query, expected in {
        "g11": ["g110", "g111", "g112", "g113", "g114", "g115", "g116", "g117", "g118", "g119"],
        "</SCRIPT>": [MARKUP_FEATURE_IDS[0]],
        "g20, sym21 g22;G23": ["g20", "g21", "g22", "g23"],
        "citric acid\n-2,3\ng11\nno such gene": ["-2,3", "citric acid"],
    }.items():
        page.type_text("#search", query)
        assert sorted(get_listed_ids(page)) == expected
    assert page.get_text("#remarks").endswith("matches: g11, no such gene.")


def test_markup_and_formulas_are_escaped_in_page_and_downloads(page, three_group_result):
    table = download_table(page)
    assert sorted(table.index) == sorted(escape_formulas(three_group_result.features))
    assert len(set(SPREADSHEET_FORMULAS) - set(table.index)) == 4
    assert table.loc["absent", "gene_name"] == "'=cmd|x"
    samples = download_table(page, "#download-samples")
    assert samples.index[0] == MARKUP_SAMPLE_ID and set(samples["<b>batch"]) == {"x", "'=y"}
    open_feature(page, MARKUP_FEATURE_IDS[0])
    assert page.get_texts("main i, #listing b, #feature b, #structure b b") == []


def test_feature_row_and_dialog_show_test_status(page, first_contrast_table):
    status = first_contrast_table.loc["absent", "status"]
    open_feature(page, "absent")
    assert "arbitrary" in status and status in page.get_texts("#listing .feature td")
    assert dict(page.get_table("#feature .test"))["Test status"] == status


def test_feature_dialog_orders_candidates_by_log_score(open_report, write_report, select_families):
    counts = np.random.default_rng(0).lognormal(5, 2, (1, 200)).round()
    result = select_families(counts, families=["PO", "GEOM", "NBI", "LOGNO"], crps=True)
    scores = result.scores.set_index("family").sort_values("log_score", ascending=False)
    assert (scores["weight"][1:] < 1e-4).all() and list(scores.index[1:]) != result.candidates[:3]
    page = open_report(write_report(result))
    open_feature(page, "0")
    header, *rows = page.get_table("#feature .scores")
    displayed = pd.DataFrame(rows, columns=header).set_index("Candidate")
    assert list(displayed.index) == list(scores.index) and list(displayed["Status"]) == list(scores["status"])
    for name, tolerance in {"Weight": 0.001, "Log-score": 0.01, "CRPS": 0.5, "AIC": 0.07, "BIC": 0.07}.items():
        np.testing.assert_allclose(
            displayed[name].astype(float), scores[name.lower().replace("-", "_")], atol=tolerance
        )


def test_sorting_uses_natural_order_with_missing_values_last(page, three_group_result):
    margins = three_group_result.best["margin"]
    for ascending in (True, False):
        page.click('#listing th[title^="The winner\'s lead"] button')
        assert list(download_table(page).index) == escape_formulas(margins.sort_values(ascending=ascending).index)
    page.click("#next")
    assert get_listed_ids(page) == list(margins.sort_values(ascending=False).index[25:50])
    page.type_text("#search", "g100 g99 g20")
    page.click("#listing th.first button")
    assert get_listed_ids(page) == ["g20", "g99", "g100"]


def test_volcano_applies_thresholds_and_opens_clicked_feature(page, first_contrast_table):
    page.type_text("#p-limit", "0.001")
    page.type_text("#effect-limit", "1.5")
    significant = first_contrast_table.query("padj < 0.001 and abs(log2FoldChange) >= 1.5").sort_values("pvalue")
    assert parse_numbers(page.get_text("#called")) == [
        len(significant),
        *((sign * significant["log2FoldChange"] > 0).sum() for sign in (1, -1)),
    ]
    top_rows = page.get_table("#top")[1:]
    assert [row[0].removesuffix(" *") for row in top_rows] == list(significant.index[:15])
    assert [row[1] for row in top_rows] == list(significant["gene_name"].fillna("")[:15])
    page.press_right_arrow("#p-slider")
    assert parse_numbers(page.get_text("#called"))[0] == len(
        first_contrast_table.query("padj < 0.005 and abs(log2FoldChange) >= 1.5")
    )
    assert page.run("() => document.querySelector('#p-limit').value") == "0.005"

    min_effect_feature = first_contrast_table["log2FoldChange"].idxmin()
    points = get_point_coordinates(page, "#volcano")
    x, y = points[points[:, 0].argmin()]
    assert x == pytest.approx(
        fit_axis_scale(page, "#volcano", "across")(first_contrast_table.loc[min_effect_feature, "log2FoldChange"]),
        abs=0.2,
    )
    page.click_at("#volcano svg", x, y)
    assert wait_for_feature_title(page).startswith(min_effect_feature)
    page.click("#close")
    saved_svg = ElementTree.fromstring(page.download_file("#volcano .save"))
    assert set(page.get_texts("#volcano .name")) <= set(saved_svg.itertext())
    assert "SYM14" in page.get_texts("#heat-map .name")


def test_long_ids_get_unique_labels_and_do_not_overflow(page):
    labels = page.get_texts("#heat-map .name")
    assert len(set(labels)) == len(labels) and sum("f__Ab" in label or "f__Cd" in label for label in labels) == 2
    page.type_text("#search", "Firmicutes")
    assert sorted(get_listed_ids(page)) == LONG_TAXON_IDS
    assert page.run("() => [...document.querySelectorAll('.feature div')].every((e) => e.scrollWidth <= e.clientWidth)")


def test_overlap_table_counts_and_lists_each_contrast_combination(page, pairwise_table):
    is_significant = pairwise_table.pivot(columns="contrast", values="padj") < 0.05
    header, *rows = page.get_table("#overlap")
    displayed_counts = {tuple(mark == "●" for mark in row[:3]): int(row[3]) for row in rows}
    assert displayed_counts == is_significant.loc[is_significant.any(axis=1), header[:3]].value_counts().to_dict()
    assert len(displayed_counts) > 2
    page.click("#overlap button")
    expected = is_significant.index[(is_significant[header[:3]] == list(next(iter(displayed_counts)))).all(axis=1)]
    assert sorted(download_table(page).index) == sorted(escape_formulas(expected))
    page.select_option("#contrast", header[1])
    page.click("#list-called")
    assert parse_numbers(page.get_text("#remarks"))[0] == is_significant[header[1]].sum()


def test_pca_is_coloured_by_selected_sample_column(page, three_group_result):
    def count_points_per_colour():
        return sorted(path_data.count("M") for [path_data] in get_attributes(page, "#pca .dots", "d"))

    assert count_points_per_colour() == [30, 30, 30] and MARKUP_SAMPLE_ID in page.get_texts("#pca .name")
    page.select_option("#colour-by", "<b>batch")
    assert count_points_per_colour() == [45, 45]
    page.select_option("#colour-by", "age")
    page.select_option("#up", "PC3")
    table = download_table(page, "#download-samples")
    assert len(count_points_per_colour()) > 10
    expected = np.sort(fit_axis_scale(page, "#pca", "up")(table["PC3"]))
    np.testing.assert_allclose(np.sort(get_point_coordinates(page, "#pca")[:, 1]), expected, atol=0.2)
    np.testing.assert_allclose(table["size factor"], three_group_result.size_factors, rtol=1e-5)


def test_narrow_viewport_has_no_overflow_and_shows_scroll_hint(open_report, report_path, pairwise_report_path):
    for path in (report_path, pairwise_report_path):
        page = open_report(path, width=390)  # Firefox's minimum window width is about 500 pixels.
        page.wait("() => !document.querySelector('#features .scroll-hint').hidden")
        assert page.run("() => document.documentElement.scrollWidth <= innerWidth && innerWidth <= 500")
    open_feature(page, LONG_TAXON_IDS[0])
    assert page.run(
        "() => (({ scrollWidth, clientWidth }) => scrollWidth <= clientWidth)(document.querySelector('dialog'))"
    )
    assert page.get_text("#remarks") == "1 feature of 120."


def test_size_budget_embeds_values_only_for_top_ranked_features(
    open_report, write_report, three_group_result, first_contrast_table, monkeypatch
):
    monkeypatch.setattr("perseo_cv.report.html.embedded.TARGET_PAGE_BYTES", 0)
    monkeypatch.setattr("perseo_cv.report.html.embedded.MIN_VALUE_BYTES", 8000)
    monkeypatch.setattr("perseo_cv.report.html.embedded.details._VALUES_PER_BLOCK", 100)
    monkeypatch.setattr("perseo_cv.report.tables.fitted_values.MAX_GROUP_SUMMARIES", 100)
    page = open_report(write_report(three_group_result, tests=first_contrast_table))
    ranked_ids = first_contrast_table.sort_values("pvalue").index
    [n_embedded] = parse_numbers(page.get_text("#partial"))
    assert 10 < n_embedded < 100
    open_feature(page, ranked_ids[int(n_embedded) - 1])
    values = (
        three_group_result.study.dataset.matrix.loc[ranked_ids[int(n_embedded) - 1]] / three_group_result.size_factors
    )
    np.testing.assert_allclose(download_table(page, "#download-values").iloc[:, -1], values, rtol=5e-4)
    page.click("#close")
    open_feature(page, ranked_ids[int(n_embedded)])
    assert not len(get_point_coordinates(page, "#feature-plot")) and "too large" in page.get_text("#feature figcaption")
    winner = three_group_result.best["family"][ranked_ids[int(n_embedded)]]
    assert get_attributes(page, "#feature-plot .range", "data-name") == [["observed"], [winner]] * 3


def test_joint_test_report_without_values_shows_only_fitted_intervals(open_report, write_report, three_group_result):
    joint_table = three_group_result.test(term="group")
    page = open_report(write_report(three_group_result, tests=joint_table, values=False))
    assert parse_numbers(page.get_text("#called")) == [(joint_table["padj"] < 0.05).sum()]
    assert len(get_point_coordinates(page, "#volcano")) == joint_table["pvalue"].count()
    open_feature(page, "g20")
    assert not len(get_point_coordinates(page, "#feature-plot")) and len(page.get_texts("#feature-plot .range")) == 6


def test_report_without_winners_or_sample_table_opens(open_report, write_report, select_families):
    page = open_report(write_report(select_families(np.full((3, 12), 4), families="NBI")))
    open_feature(page, "1")
    assert len(get_point_coordinates(page, "#feature-plot")) == 12
    assert "No family was chosen" in page.get_text("#feature-body")
