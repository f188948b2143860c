"""The numbers and labels that are embedded in the report for its scripts."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from perseo_cv.report.formatting import build_unique_labels
from perseo_cv.report.html.embedded.encoding import round_for_filtering
from perseo_cv.report.measures import QUANTILE_PROBABILITIES
from tests.report.helpers import (
    LONG_TAXON_IDS,
    decode_block,
    get_embedded_data,
    get_feature_columns,
    get_findings,
    get_summaries,
)

pytestmark = pytest.mark.slow

SAMPLE_TABLE = pd.DataFrame({"group": np.repeat(["a", "b"], 20), "batch": np.resize(["x", "y"], 40)})
MAXIMUM_LIKELIHOOD_OPTIONS = {"shrinkage": 0, "cv": None, "criterion": "aic"}


def test_count_quantiles_use_geometric_mean_size_factor(render_page, select_families):
    rng = np.random.default_rng(0)
    size_factors = rng.uniform(1, 9, 40)
    counts = rng.poisson(np.outer([3, 40], size_factors * np.repeat([1, 2], 20)))
    page = render_page(
        select_families(
            counts, SAMPLE_TABLE, "~ group", families="PO", offset=np.log(size_factors), **MAXIMUM_LIKELIHOOD_OPTIONS
        )
    )
    rates = counts.reshape(2, 2, 20).sum(axis=2) / size_factors.reshape(2, 20).sum(axis=1)
    fitted = get_summaries(page, "fitted")
    assert (
        fitted[:, :, 0] == stats.poisson.ppf(QUANTILE_PROBABILITIES, stats.gmean(size_factors) * rates[..., None])
    ).all()
    assert np.isnan(fitted[:, :, 1]).all()
    observed = np.quantile(
        (counts / size_factors * stats.gmean(size_factors)).reshape(2, 2, 20), QUANTILE_PROBABILITIES, axis=2
    )
    np.testing.assert_allclose(get_summaries(page, "observed"), observed.transpose(1, 2, 0), rtol=5e-3)


def test_group_quantiles_come_from_mixture_over_observed_samples(render_page, select_families):
    design = np.column_stack([np.ones(40), SAMPLE_TABLE["group"] == "b", SAMPLE_TABLE["batch"] == "y"])
    values = design @ [5000, 3, 6] + np.random.default_rng(0).normal(size=40)
    values[[0, 2, 4, 6, 8, 10, 12, 14, 16, 18]] = np.nan  # Group a is observed only in batch y.
    page = render_page(
        select_families(
            values[None], SAMPLE_TABLE, "~ group + batch", kind="real", families="NO", **MAXIMUM_LIKELIHOOD_OPTIONS
        )
    )
    is_observed = ~np.isnan(values)
    means = design @ np.linalg.lstsq(design[is_observed], values[is_observed])[0]
    sd = np.sqrt(np.mean((values - means)[is_observed] ** 2))
    group_masks = [
        is_observed & (SAMPLE_TABLE[name] == level) for name in SAMPLE_TABLE for level in SAMPLE_TABLE[name].unique()
    ]
    for quantiles, group_mask in zip(get_summaries(page, "fitted")[0, :, 0], group_masks, strict=True):
        probabilities = stats.norm.cdf(quantiles[:, None], means[group_mask], sd).mean(axis=1)
        np.testing.assert_allclose(probabilities, QUANTILE_PROBABILITIES, atol=0.01)
    assert get_summaries(page, "counts").tolist() == [[10, 20, 10, 20]]


def test_binomial_quantiles_are_proportions_of_median_trials(render_page, select_families):
    trials = np.resize([10, 50, 50, 200], (1, 40))
    successes = np.random.default_rng(0).binomial(trials, 0.3)
    page = render_page(select_families(successes, trials=trials, families="BI", **MAXIMUM_LIKELIHOOD_OPTIONS))
    expected = stats.binom.ppf(QUANTILE_PROBABILITIES, 50, successes.sum() / trials.sum()) / 50
    np.testing.assert_allclose(get_summaries(page, "fitted")[0, 0, 0], expected)
    np.testing.assert_allclose(decode_block(get_embedded_data(page)["values"]["blocks"][0]), successes / trials)


def test_runner_up_quantiles_match_single_family_run(render_page, result, select_families):
    fitted, best = get_summaries(render_page(result), "fitted"), result.best
    widths = np.ptp(fitted[:, 0], axis=2)
    by_family = pd.concat([best["family"], best["runner_up"]]).to_numpy(), widths.T.ravel()
    nbi_result = select_families(result.study.dataset, design="~ group", families="NBI", cv=None, criterion="aic")
    expected = np.tile(np.ptp(get_summaries(render_page(nbi_result), "fitted")[:, 0, 0], axis=1), 2)
    is_nbi = by_family[0] == "NBI"
    assert is_nbi[80:].sum() > 10
    np.testing.assert_allclose(by_family[1][is_nbi], expected[is_nbi], rtol=0.1, atol=1)


def test_heat_map_holds_z_scores_of_top_features(render_page, select_families):
    values = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 40))).rename("g{}".format)
    values.iloc[:5, 1::2] += 3
    result = select_families(values, SAMPLE_TABLE, "~ group + batch", families="NO")
    tests = result.test("batch")
    heat_map = decode_block(get_embedded_data(render_page(result, tests=tests))["main"])["contrasts"][0]["heatMap"]
    assert set(values.index[heat_map["rows"]]) == set(tests.nsmallest(30, "pvalue").index)
    assert heat_map["samples"] == [*range(0, 40, 2), *range(1, 40, 2)]
    expected = stats.zscore(values.to_numpy(), axis=1, ddof=1)[np.ix_(heat_map["rows"], heat_map["samples"])]
    np.testing.assert_allclose(heat_map["z"], expected, atol=0.006)


@pytest.mark.parametrize(
    ("design", "groups", "expected_roles"),
    [
        ("~ group", None, {"batch": "not in the design", "donor": "not in the design, and marks repeated samples"}),
        ("~ group + batch", "donor", {"batch": "in the design", "donor": "covered by the run's groups"}),
    ],
)
def test_covariates_associated_with_component_are_listed_with_design_role(
    design, groups, expected_roles, render_page, select_families
):
    rng = np.random.default_rng(0)
    samples = SAMPLE_TABLE.assign(
        donor=[f"d{i // 4}" for i in range(40)], noise=rng.normal(size=40), name=list(map(str, range(40)))
    )
    values = rng.normal(size=(60, 40)) + np.outer(rng.normal(0, 3, 60), SAMPLE_TABLE["batch"] == "y")
    values += rng.normal(size=(60, 10)).repeat(4, axis=1)
    page = render_page(select_families(values, samples, design, families="NO", groups=groups))
    roles = {element.b.text: element.text.partition("), ")[2] for element in page.select("#structure div")}
    assert {name: role for name, role in roles.items() if name != "group"} == expected_roles
    first_component = np.linalg.svd(values - values.mean(axis=1, keepdims=True))[2][0]
    assert (
        f"batch (R² {np.corrcoef(first_component, SAMPLE_TABLE['batch'] == 'y')[0, 1] ** 2:.2f})"
        in page.select("#structure tr")[1].text
    )
    assert ("leaves out batch, which follows PC1." in get_findings(page)["Structure"]) == (groups is None)


def test_values_false_omits_all_per_sample_data(render_page, select_families):
    rng = np.random.default_rng(0)
    ids = [f"patient{i}" for i in range(21)]
    samples = pd.DataFrame({"group": ["alone", *"ab" * 10], "age": rng.uniform(20, 80, 21).round(2)}, ids)
    matrix = pd.DataFrame(rng.lognormal(8, 1, (20, 21)), columns=ids)
    matrix.iloc[:, 5] **= rng.uniform(0.3, 1.7, 20)
    matrix.iloc[0, 1:] = np.nan
    result = select_families(matrix, samples, "~ group + age", families=["LOGNO", "GA"])
    tests = result.test(["group", "b", "a"])
    tests.loc["3", "outlier"] = "patient7"

    def extract_all_text(page):
        data = get_embedded_data(page)
        blocks = [data["main"], *data["summaries"]["blocks"], *(data["values"] or {"blocks": []})["blocks"]]
        return page.body.text + json.dumps(list(map(decode_block, blocks)))

    with_values, without_values = render_page(result, tests=tests), render_page(result, tests=tests, values=False)
    size_factors = result.size_factors
    for per_sample_text in (
        "patient",
        f"to {samples['age'].max():.4g})",
        f"{size_factors.min():.3g} to {size_factors.max():.3g}",
        '"observed"',
        '"z"',
    ):
        assert per_sample_text in extract_all_text(with_values)
        assert per_sample_text not in extract_all_text(without_values)
    main = decode_block(get_embedded_data(without_values)["main"])
    assert get_embedded_data(without_values)["values"] is None
    assert main["samples"] is None
    assert main["groupings"][0]["codes"] is None
    plot_names = [{image["alt"] for image in page.select("img")} for page in (with_values, without_values)]
    assert plot_names[0] - plot_names[1] == {"feature", "feature_scores", "draw_worm", "draw_outliers"}
    # The mean of a single value, or the fit to a single-sample group, would disclose that value.
    assert get_feature_columns(with_values)["baseMean"][0]
    assert get_feature_columns(without_values)["baseMean"][0] is None
    fitted = get_summaries(without_values, "fitted")[1:, :3, 0]
    singleton_index = main["groupings"][0]["labels"].index("alone")
    assert np.isnan(fitted[:, singleton_index]).all() and not np.isnan(np.delete(fitted, singleton_index, axis=1)).any()


def test_values_false_omits_single_sample_covariate_labels(render_page, select_families):
    samples = pd.DataFrame({"age": [31, 47, 52, 58, 66, 79]})
    result = select_families(
        np.random.default_rng(0).normal(size=(5, 6)), samples, "~ age", families="NO", **MAXIMUM_LIKELIHOOD_OPTIONS
    )
    with_values, without_values = (
        decode_block(get_embedded_data(render_page(result, values=values))["main"]) for values in (True, False)
    )
    assert "effect of age is per unit" in get_findings(render_page(result, tests=result.test()))["How to read this"]
    assert with_values["groupings"][0]["labels"] == list(map(str, samples["age"]))
    assert [grouping["labels"] for grouping in without_values["groupings"]] == [["all samples"]]


def test_round_for_filtering_never_crosses_round_threshold():
    values = np.array([0.05 - 1e-12, 0.05, 1 - 1e-9, 1e-310, 0.123456789, 0, np.inf, np.nan])
    np.testing.assert_array_equal(round_for_filtering(values), [*values[:4], 0.123457, *values[5:]])


def test_build_unique_labels_distinguishes_long_and_duplicate_names():
    names = [*LONG_TAXON_IDS, "k__Bacteria;p__Bacteroidetes;c__Bacteroidia;g__Prevotella", "short", "short"]
    first, second, *others = build_unique_labels(names)
    assert "Ab" in first and "Cd" in second and max(len(first), len(second)) <= 24
    assert others == ["…" + names[2][-23:], "short (1)", "short (2)"]
