import itertools
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_hex, to_rgb
from scipy import stats

import perseo_cv as pc
from perseo_cv.data.kinds import KINDS
from perseo_cv.learning.subsampling import FeatureBudget
from perseo_cv.prediction import diagnostics
from perseo_cv.report.plots.bins import HistogramBins
from tests.report.helpers import MARKUP_FEATURE_IDS, MARKUP_SAMPLE_ID, create_axes

# Linear RGB as dichromats see it (Machado, Oliveira and Fernandes 2009, IEEE TVCG 15:1291, at severity 1).
VISION_MATRICES = {
    "trichromacy": np.eye(3),
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}


def convert_to_cielab(colour, vision_matrix):
    rgb = np.array(to_rgb(colour))
    linear = np.clip(vision_matrix @ np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92), 0, 1)
    to_xyz = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])
    x, y, z = np.cbrt(to_xyz @ linear / to_xyz.sum(axis=1))
    return np.array([116 * y - 16, 500 * (x - y), 200 * (y - z)])


def get_row_labels(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


@pytest.mark.parametrize("kind", KINDS)
def test_default_candidate_colours_are_distinct_under_colour_blindness(kind):
    for vision, pair in itertools.product(VISION_MATRICES, itertools.combinations(KINDS[kind].default_candidates, 2)):
        first, second = (convert_to_cielab(pc.plots.colour(name), np.array(VISION_MATRICES[vision])) for name in pair)
        assert np.linalg.norm(first - second) > 12, (vision, pair)


def test_colour_depends_only_on_candidate_name():
    assert pc.plots.colour("logTF+0") == pc.plots.colour("logTF")
    assert pc.plots.colour("OWN") == "#991475"


# The centiles need a covariate, and the heat map has no axis to label. tests/test_result_outputs.py draws both.
# The detection curve needs missing values, and is drawn in tests/test_latent_terms.py.
@pytest.mark.parametrize("name", sorted(set(pc.plots.__all__) - {"colour", "centiles", "heatmap", "detection"}))
def test_every_plot_draws_on_the_given_axes_and_labels_them(name, result, contrast_table, validation_table):
    feature_arguments, table_arguments = (result, MARKUP_FEATURE_IDS[1]), (contrast_table,)
    arguments_by_plot = {
        "feature": feature_arguments,
        "worm": feature_arguments,
        "feature_scores": feature_arguments,
        "volcano": table_arguments,
        "ma": table_arguments,
        "pvalues": table_arguments,
    }
    arguments_by_plot |= {"validation": (validation_table,), "by_group": (*feature_arguments, "group")}
    ax = create_axes()
    assert getattr(pc.plots, name)(*arguments_by_plot.get(name, (result,)), ax=ax) is ax
    assert ax.has_data() and ax.get_title("left") and ax.get_xlabel() and ax.get_ylabel()
    ax.figure.draw_without_rendering()  # The ids and levels are invalid mathtext, which raises here unless escaped.


def test_winners_plot_shows_win_fractions_in_family_colours(result):
    ax, win_fractions = pc.plots.winners(result, ax=create_axes()), result.best["family"].value_counts(normalize=True)
    for name, bar in zip(get_row_labels(ax), ax.containers[0], strict=True):
        assert bar.get_width() == pytest.approx(win_fractions.get(name, 0))
        assert to_hex(bar.get_facecolor()) == pc.plots.colour(name)


def test_winners_by_level_orders_bins_by_descending_abundance(result, cohorts):
    ax = pc.plots.winners_by_level(result, ax=create_axes())
    top_bin_features = cohorts[0][0].mean(axis=1).nlargest(11).index  # The last of 7 bins of 79 features.
    win_fractions = result.best["family"][top_bin_features].value_counts(normalize=True)
    assert {bars.get_label(): bars[0].get_width() for bars in ax.containers if bars[0].get_width()} == pytest.approx(
        dict(win_fractions)
    )


def test_priors_plot_shows_centred_prior_and_shrunken_estimates(result):
    ax = pc.plots.priors(result, family="NBI", ax=create_axes())
    unshrunken, posterior = (np.log(points.get_offsets().data[:, 1]) for points in ax.collections)
    prior_centre = np.log(ax.lines[0].get_ydata())
    assert len(unshrunken) == 79
    assert abs(np.median(unshrunken - prior_centre)) < 0.2
    assert np.std(posterior - prior_centre) < np.std(unshrunken - prior_centre)


def test_agreement_plot_matches_reselect(result):
    ax = pc.plots.agreement(result, ax=create_axes())
    cell_texts = {text.get_position(): text.get_text() for text in ax.texts}
    for row, criterion in enumerate(["log_score", "crps", "aic", "bic"]):
        has_same_winner = result.reselect(criterion, pooling=False).best["family"] == result.best["family"]
        assert cell_texts[0, row] == f"{has_same_winner.sum() / 79:.1%}"


def test_gain_equals_mean_difference_of_pointwise_scores(result):
    feature = result.best.index[result.best["family"] == "logLO"][0]
    scores = result.pointwise(feature)
    assert diagnostics.compute_log_score_gains(result)[feature] == pytest.approx(
        (scores["logLO"] - scores["NBI"]).mean()
    )
    assert "optimistic" in pc.plots.gain(result, ax=create_axes()).get_title("left")


@pytest.mark.parametrize(
    "options", [{"families": ["PO", "logLO"]}, {"families": ["NBI", "PO", "logLO"], "screen": 0.4}]
)
def test_gain_scores_conventional_family_if_run_omitted_it(options, result, cohorts, select_families):
    partial_result = select_families(*cohorts[0], "~ group", **options)
    scores = result.scores.pivot(index="feature", columns="family", values="log_score")
    assert partial_result.scores.query("family == 'NBI'")["log_score"].count() < 79
    expected = {
        name: scores.at[name, winner] - scores.at[name, "NBI"]
        for name, winner in partial_result.best.family.dropna().items()
    }
    assert dict(40 * diagnostics.compute_log_score_gains(partial_result).dropna()) == pytest.approx(expected, abs=0.05)


def test_subsample_residuals_is_reproducible_subset_of_residuals(result, monkeypatch):
    budget = FeatureBudget(min_features=20, max_features=None, max_entries=0)
    monkeypatch.setattr(diagnostics, "_CALIBRATION_BUDGET", budget)
    subsample = diagnostics.subsample_residuals(result)
    assert len(subsample) == 20 and subsample.equals(diagnostics.subsample_residuals(result))
    np.testing.assert_allclose(subsample, result.residuals().loc[subsample.index])


def test_calibration_is_uniform_for_normal_and_u_shaped_for_overdispersed_residuals():
    residuals = pd.DataFrame(stats.norm.ppf(np.arange(0.5, 400) / 400).reshape(20, 20))
    normal_heights, overdispersed_heights = (
        [bar.get_height() for bar in pc.plots.calibration(scale * residuals, ax=create_axes()).patches]
        for scale in (1, 2)
    )
    assert normal_heights == pytest.approx([0.05] * 20)
    assert overdispersed_heights[0] == pytest.approx(stats.norm.cdf(stats.norm.ppf(0.05) / 2), abs=0.003)


def test_outliers_plot_ranks_outlier_sample_first(result):
    assert get_row_labels(pc.plots.outliers(result, ax=create_axes()))[0] == MARKUP_SAMPLE_ID.replace("$", r"\$")


def test_feature_plot_shows_observed_and_expected_bin_counts(select_families):
    values = np.random.default_rng(0).poisson(30, (1, 50))
    ax = pc.plots.feature(select_families(values, families="PO", shrinkage=0), "0", ax=create_axes())
    edges = [*(bar.get_x() for bar in ax.patches), ax.get_xlim()[1]]
    assert [bar.get_height() for bar in ax.patches] == list(np.histogram(values, edges)[0])
    np.testing.assert_allclose(ax.lines[0].get_ydata(), 50 * np.diff(stats.poisson.cdf(edges, values.mean())), 1e-4)


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("count", [0, 0, 0, 0, 1]),
        ("count", [0, 1, 2, 2, 3, 4e9]),
        ("count", [7, 7]),
        ("positive", [0, 0, 0, 0, 0, 1e-12]),
        ("positive", [1e6, 2e6, 2e6, 3e6, 1e11]),
        ("unit", [0, 0.98, 0.99, 0.99, 1]),
        ("real", [-1e6, 0, 1, 2, 3]),
        ("real", [0, 0]),
    ],
)
def test_histogram_bins_cover_all_values(kind, values):
    bins = HistogramBins.from_values(np.array(values, float), KINDS[kind])
    assert np.histogram(values, bins.edges)[0].sum() == len(values)
    assert np.all((bins.edges[:-1] < bins.midpoints) & (bins.midpoints < bins.edges[1:]))
    bins.configure_axis(ax := create_axes())
    assert np.isfinite(ax.get_xticks()).all()


def test_worm_plot_shows_sorted_residuals_minus_normal_quantiles(result):
    x, y = pc.plots.worm(result, "g20", ax=create_axes()).lines[0].get_data()
    np.testing.assert_allclose(x + y, np.sort(result.residuals().loc["g20"]))


@pytest.mark.parametrize("criterion", ["log_score", "crps", "bic"])
def test_runner_up_error_bar_matches_margin_and_standard_error(criterion, result):
    reselected = result.reselect(criterion)
    best, ax = reselected.best.loc["g20"], pc.plots.feature_scores(reselected, "g20", ax=create_axes())
    (lower, _), (upper, _) = ax.containers[1].lines[2][0].get_segments()[0]
    assert get_row_labels(ax)[:2] == [best["family"], best["runner_up"]]
    assert (lower + upper) / 2 == pytest.approx(-best["margin"] if criterion == "log_score" else best["margin"])
    assert (upper - lower) / 2 == pytest.approx(best["margin_se"], rel=1e-5)


def test_plots_of_skipped_feature_show_status_and_no_fit(result):
    assert (
        pc.plots.feature_scores(result, "g10", ax=create_axes()).texts[0].get_text() == "skipped: all values are zero"
    )
    assert not pc.plots.feature(result, "g10", ax=create_axes()).lines
    assert not pc.plots.worm(result, "g10", ax=create_axes()).lines


def test_volcano_colours_exactly_the_significant_features(contrast_table):
    _, *significant_collections = pc.plots.volcano(contrast_table, alpha=0.01, ax=create_axes()).collections
    plotted_effects = np.concatenate([points.get_offsets()[:, 0] for points in significant_collections])
    assert sorted(plotted_effects) == sorted(contrast_table["log2FoldChange"][contrast_table["padj"] < 0.01])


def test_pvalues_plot_requires_contrast_name_for_stacked_table(contrast_table):
    stacked = pd.concat([contrast_table, contrast_table.assign(contrast="second").head(30)])
    with pytest.raises(pc.InputError, match="holds 2 contrasts"):
        pc.plots.pvalues(stacked, ax=create_axes())
    assert sum(bar.get_height() for bar in pc.plots.pvalues(stacked, "second", ax=create_axes()).patches) == 29


@pytest.mark.parametrize("plot", [pc.plots.winners, pc.plots.margins, pc.plots.gain, pc.plots.calibration])
def test_result_plots_reject_dataframe(plot, result):
    with pytest.raises(pc.InputError, match="select_families"):
        plot(result.best, ax=create_axes())


def test_gain_plot_requires_cross_validation(cohorts, select_families):
    with pytest.raises(pc.InputError, match="cv=None"):
        pc.plots.gain(select_families(*cohorts[0], families="NBI", cv=None, criterion="bic"), ax=create_axes())


def test_selection_interface_does_not_load_matplotlib_or_jinja2():
    code = "import sys, perseo_cv; perseo_cv.select_families; print({'matplotlib', 'jinja2'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"
