"""Plots of model estimates across all features: priors, variance decomposition and the detection curve."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from perseo_cv.errors import InputError, format_count
from perseo_cv.families.links import IDENTITY, LOGIT
from perseo_cv.fitting.detection import DetectionCurve
from perseo_cv.numerics.reductions import compute_mean_and_sd
from perseo_cv.prediction.summaries import Shrinkage
from perseo_cv.report.colours import FOREGROUND, GREY, colour
from perseo_cv.report.input_checks import require_result
from perseo_cv.report.plots import canvas
from perseo_cv.selection.analysis import Analysis

# The y axis extends this far beyond the prior's interval and the posterior estimates, on the link scale.
_PRIOR_AXIS_PADDING = 1.5
_LOGIT_TICKS = (1e-6, 1e-5, 1e-4, 0.001, 0.01, 0.05, 0.2, 0.5, 0.8, 0.95, 0.99, 0.999)


def draw_priors(shrinkage: Shrinkage, *, ax: Axes | None = None) -> Axes:
    """Draw a prior's centre and 95% interval over the features' unshrunken and posterior estimates."""
    family, parameter, kind, is_learned, table = shrinkage
    title = f"{'Learned' if is_learned else 'Fixed'} prior of {family}'s {parameter.name}"
    x_label = f"Typical {kind.value_label.lower()} ({format_count(len(table), 'feature')})"
    ax = canvas.prepare_axes(ax, title, x_label, parameter.name)
    link, abundance, style = parameter.link, table["level"], canvas.get_scatter_style(len(table))
    link_values = link.forward(table[["posterior", "low", "high"]].to_numpy())
    # An estimate at a bound, such as a dispersion of zero, would dominate the axis range, so it is clipped.
    limits = link.inverse(
        np.array([np.nanmin(link_values) - _PRIOR_AXIS_PADDING, np.nanmax(link_values) + _PRIOR_AXIS_PADDING])
    )
    ax.scatter(abundance, table["own"].clip(*limits), color=GREY, label="own estimate", **style)
    ax.scatter(abundance, table["posterior"], color=colour(family), label="posterior", **style)
    ax.plot(abundance, table["centre"], color=FOREGROUND, label="prior's centre")
    interval = table[["low", "high"]].to_numpy()
    ax.plot(abundance, interval, color=FOREGROUND, linestyle="--", linewidth=0.8, label=["its 95% range", "_"])
    for axis, set_scale, axis_link in ((ax.xaxis, ax.set_xscale, kind.support.link), (ax.yaxis, ax.set_yscale, link)):
        set_scale("linear" if axis_link == IDENTITY else axis_link.name)
        if axis_link == LOGIT:
            view_limits = axis.get_view_interval()
            axis.set_ticks([tick for tick in _LOGIT_TICKS if min(view_limits) <= tick <= max(view_limits)])
            axis.set_ticks([], minor=True)
            canvas.set_number_formatter(axis)
    canvas.add_legend(ax)
    return ax


def draw_variance(fractions: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw a box plot per term of the variance `fractions`, features x terms: largest first, and the residual last."""
    fractions = fractions.dropna()
    x_label = f"Share of a feature's variance ({format_count(len(fractions), 'feature')})"
    ax = canvas.prepare_axes(ax, "Shares of variance", x_label, "Term")
    if fractions.empty:
        return canvas.draw_placeholder(ax, "No feature has a winner.")
    terms = [*fractions.iloc[:, :-1].median().sort_values(ascending=False).index, fractions.columns[-1]]
    quantiles = fractions[terms].quantile([0.05, 0.25, 0.5, 0.75, 0.95]).to_numpy()
    low, lower_quartile, median, upper_quartile, high = quantiles
    ax.hlines(range(len(terms)), low, high, color=GREY, linewidth=1)
    ax.barh(range(len(terms)), upper_quartile - lower_quartile, 0.5, lower_quartile, color=GREY)
    ax.scatter(median, range(len(terms)), color=FOREGROUND, s=16, zorder=3)
    ax.set_xlim(-0.01, 1.01)
    canvas.label_rows(ax, [canvas.format_label(term) for term in terms])
    canvas.set_percent_formatter(ax.xaxis)
    return ax


def detection(result: Analysis, *, ax: Axes | None = None) -> Axes:
    """Plot the learned detection probability, and each feature's fraction of detected values against its mean.

    The mean uses only the detected values, so features with few of them lie to the right of the curve.
    """
    require_result(result)
    study, model = result.study, result.plan.full_state.detection
    if model is None and not study.learns_detection:
        raise InputError(
            "This run has no detection curve: its data have no missing positive or real values, or the run omitted "
            "them."
        )
    link, chunk_means, chunk_fractions = study.kind.support.link, [], []
    for chunk in study.iter_chunks():
        with np.errstate(all="ignore"):
            link_values = link.forward(chunk.y)
            is_undetected = model.find_undetected(chunk).mask if model else np.isnan(chunk.y)
            chunk_means.append(link.inverse(compute_mean_and_sd(link_values, np.isfinite(link_values))[0][:, 0]))
            chunk_fractions.append(1 - is_undetected.sum(axis=1) / (is_undetected | ~np.isnan(chunk.y)).sum(axis=1))
    means, detected_fractions = np.concatenate(chunk_means), np.concatenate(chunk_fractions)
    ax = canvas.prepare_axes(ax, "Detection", study.kind.value_label, "Detected")
    ax.scatter(means, detected_fractions, color=GREY, label="features", **canvas.get_scatter_style(len(means)))
    if model is None:
        ax.axhline(np.nanmean(detected_fractions), color=FOREGROUND, label="flat curve")
    elif isinstance(curve := model.mechanism, DetectionCurve):
        limits = link.forward(np.nanquantile(means, [0, 1]))
        grid = np.linspace(min(limits[0], curve.midpoint - 2 * curve.width), limits[1], 200)
        ax.plot(link.inverse(grid), curve.compute_detection_probability(grid), color=FOREGROUND, label="learned curve")
    ax.set_xscale("linear" if link == IDENTITY else link.name)
    canvas.set_percent_formatter(ax.yaxis)
    canvas.add_legend(ax)
    return ax
