"""The report's static figures: which ones apply to a run, their captions, and their rendering as PNG images."""

import base64
import io
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from perseo_cv.report.contents import ReportContents
from perseo_cv.report.plots import contrasts, diagnostics, feature, winners
from perseo_cv.report.plots.canvas import FIGURE_SIZE
from perseo_cv.report.plots.estimates import detection, draw_priors, draw_variance
from perseo_cv.selection.summary import choose_example_feature

_DOTS_PER_INCH = 150
_BOX_PLOT_CAPTION = " A dot marks the median, a box half of the features and a line 90%."


class RenderedFigure(NamedTuple):
    data_url: str
    title: str
    caption: str


def render_figures(contents: ReportContents) -> dict[str, dict[str, list[RenderedFigure]]]:
    """Return the figures by section and heading. Headings without a figure are omitted."""
    sections = {
        "differences": {"Checks of the tests": _render_contrast_figures},
        "samples": {"": _render_sample_figures},  # Shown among the interactive plots, without a heading.
        "families": {
            "Which families won": _render_winner_figures,
            "Whether to believe it": _render_diagnostic_figures,
            "What the features taught each other": _render_prior_figures,
            "What the criterion changes": _render_criterion_figures,
            "One feature up close": _render_example_figures,
        },
    }
    return {
        section: {
            heading: figures
            for heading, render in renderers.items()
            if contents.n_winners and (figures := list(render(contents)))
        }
        for section, renderers in sections.items()
    }


def _render_contrast_figures(contents: ReportContents) -> Iterator[RenderedFigure]:
    for contrast in contents.displayed_contrasts:
        if contrast.has_effect:
            caption = "If most features do not differ, the cloud centres on zero."
            yield _render_figure(contrasts.ma, contrast.table, caption=caption)
        caption = "Expect it flat, but for a peak near zero where features differ."
        yield _render_figure(contrasts.pvalues, contrast.table, caption=caption)


def _render_sample_figures(contents: ReportContents) -> Iterator[RenderedFigure]:
    if contents.held_out and contents.include_values:
        caption = "A sample far to the right is unlike the others in many features: check its quality and its labels."
        yield _render_figure(diagnostics.draw_outliers, contents.held_out.residuals, caption=caption)
    if contents.variance_fractions is not None:
        caption = "What each term explains of a feature, on the scale of its location."
        yield _render_figure(draw_variance, contents.variance_fractions, caption=caption + _BOX_PLOT_CAPTION)


def _render_winner_figures(contents: ReportContents) -> Iterator[RenderedFigure]:
    if len(contents.analysis.candidates) > 1:
        caption = "The number of features that each candidate won."
        yield _render_figure(winners.winners, contents.analysis, caption=caption)
        caption = "Features with low and high values often call for different families."
        yield _render_figure(winners.winners_by_level, contents.analysis, caption=caption)


def _render_diagnostic_figures(contents: ReportContents) -> Iterator[RenderedFigure]:
    analysis = contents.analysis
    if contents.held_out and analysis.candidates != [analysis.study.conventional_candidate]:
        caption = "The same samples chose the winners and scored them, so expect less on new samples."
        yield _render_figure(
            diagnostics.draw_gain, analysis, contents.held_out.gains, caption=caption + _BOX_PLOT_CAPTION
        )
    if len(analysis.candidates) > 1:
        caption = "To be decisive, a margin must be large in itself and beside its error, and not rest on one sample."
        if analysis.rule.is_pooled:
            caption += " Pooling can make one negative."
        yield _render_figure(diagnostics.margins, analysis, caption=caption)
    if contents.held_out:
        caption = "Flat is right. High ends mean predictions that are too narrow, and a hump ones that are too wide."
        yield _render_figure(diagnostics.draw_calibration, contents.held_out.residuals, caption=caption)
    if contents.validation is not None:
        caption = "These samples played no part in fitting or choosing. Left of zero is worse."
        yield _render_figure(diagnostics.validation, contents.validation, caption=caption + _BOX_PLOT_CAPTION)


def _render_prior_figures(contents: ReportContents) -> Iterator[RenderedFigure]:
    if contents.shrinkage:
        caption = "A feature's estimate moves towards those of its like, and the more so the less its own values say."
        yield _render_figure(draw_priors, contents.shrinkage, caption=caption)
    if contents.analysis.study.learns_detection and contents.analysis.study.detection_limits is None:
        caption = "Where the curve rises, a missing cell counts as evidence of a low value."
        yield _render_figure(detection, contents.analysis, caption=caption)


def _render_criterion_figures(contents: ReportContents) -> Iterator[RenderedFigure]:
    if len(contents.analysis.candidates) > 1:
        caption = "The top bar is this run's choice. AIC and BIC hold no samples out."
        yield _render_figure(winners.winners_by_criterion, contents.analysis, caption=caption)
        caption = "Criteria can give like shares and still disagree feature by feature."
        yield _render_figure(winners.agreement, contents.analysis, caption=caption)


def _render_example_figures(contents: ReportContents) -> Iterator[RenderedFigure]:
    if not contents.include_values:
        return
    analysis = contents.analysis
    name = choose_example_feature(analysis)
    caption = f"{name} is an example, and need not be typical. Lines are the samples that each fit expects in a bin."
    yield _render_figure(feature.feature, analysis, name, caption=caption)
    if len(analysis.candidates) > 1:
        caption = "A candidate whose bar reaches the dashed line does about as well as the winner."
        yield _render_figure(feature.feature_scores, analysis, name, caption=caption)
    if contents.held_out:
        caption = "Under a right family, about 95% of the points lie within the band."
        yield _render_figure(feature.draw_worm, contents.held_out.example_residuals, name, caption=caption)


def _render_figure(plot_function: Callable[..., Any], *arguments: Any, caption: str) -> RenderedFigure:
    """Call `plot_function` on a new figure, without pyplot's global state, and encode the figure as a PNG data URL."""
    figure, buffer = Figure(FIGURE_SIZE, layout="constrained"), io.BytesIO()
    ax = plot_function(*arguments, ax=figure.add_subplot())
    figure.savefig(buffer, format="png", dpi=_DOTS_PER_INCH, metadata={"Software": None})
    title = ax.get_title("left").replace(r"\$", "$")
    return RenderedFigure("data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode(), title, caption)
