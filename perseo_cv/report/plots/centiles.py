"""Plots of one feature's values with its fitted centiles, along a covariate or by group."""

import numpy as np
from matplotlib.axes import Axes

from perseo_cv.prediction.summaries import Centiles
from perseo_cv.report.colours import FOREGROUND, colour
from perseo_cv.report.plots import canvas
from perseo_cv.report.plots.samples import assign_group_colours

_NO_VALUES_MESSAGE = "The feature has no value to show."
# Positive values with a larger ratio of maximum to minimum get a logarithmic axis.
_MAX_LINEAR_RATIO = 30
# Its multiples modulo 1 form a low-discrepancy sequence, which gives even and reproducible jitter.
_INVERSE_GOLDEN_RATIO = (5**0.5 - 1) / 2


def draw_centiles(centiles: Centiles, *, ax: Axes | None = None) -> Axes:
    """Draw a curve for each centile and group. The median is thick, and the outer centiles are dashed."""
    ax = _prepare_centile_axes(ax, centiles, "centiles", canvas.truncate_text(centiles.along))
    if centiles.points.empty:
        return canvas.draw_placeholder(ax, _NO_VALUES_MESSAGE)
    groups = list(centiles.points["group"].cat.categories)
    colours = assign_group_colours(groups) if centiles.by else {"": colour(centiles.family or "")}
    for group, group_colour in colours.items():
        points, curves = (table[table["group"] == group] for table in (centiles.points, centiles.curves))
        style = canvas.get_scatter_style(len(centiles.points))
        style.update(alpha=0.45, color=group_colour if centiles.by else FOREGROUND)
        ax.scatter(points["x"], points["value"], label=canvas.format_label(group), **style)
        for probability in centiles.probabilities if len(curves) else ():
            distance = abs(probability - 0.5)
            line_style, line_width = "--" if distance > 0.3 else "-", 1.0 if distance else 2.2
            ax.plot(curves["x"], curves[probability], line_style, color=group_colour, linewidth=line_width)
            if group == groups[-1]:
                endpoint = curves["x"].iloc[-1], curves[probability].iloc[-1]
                ax.annotate(f" {100 * probability:g}%", endpoint, va="center", fontsize="small", color=FOREGROUND)
    ax.margins(x=0.09)
    if centiles.by:
        canvas.add_legend(ax, title=canvas.format_label(centiles.by))
    return _set_value_scale(ax, centiles)


def draw_by_group(centiles: Centiles, *, ax: Axes | None = None) -> Axes:
    """Draw each group's values beside its fit. `centiles` must have five probabilities: two intervals and 0.5."""
    ax = _prepare_centile_axes(ax, centiles, "values and fit", canvas.truncate_text(centiles.by))
    points, curves, probabilities = centiles.points, centiles.curves, centiles.probabilities
    if points.empty:
        return canvas.draw_placeholder(ax, _NO_VALUES_MESSAGE)
    groups, family_colour = list(points["group"].cat.categories), colour(centiles.family or "")
    jitter = 0.3 * (np.arange(len(points)) * _INVERSE_GOLDEN_RATIO % 1) - 0.28
    style = canvas.get_scatter_style(len(points))
    ax.scatter(points["group"].cat.codes + jitter, points["value"], color=FOREGROUND, **style)
    if len(curves):
        x = np.array([groups.index(group) for group in curves["group"]]) + 0.18
        intervals = (probabilities[0], probabilities[4], 1.5), (probabilities[1], probabilities[3], 7.0)
        for low, high, line_width in intervals:
            label = f"central {high - low:.0%}"
            ax.vlines(x, curves[low], curves[high], color=family_colour, linewidth=line_width, label=label)
        ax.scatter(x, curves[probabilities[2]], s=28, color="white", edgecolor=FOREGROUND, zorder=3, label="median")
        canvas.add_legend(ax, title="Fit")
    labels = [canvas.format_label(group, 16) for group in groups]
    ax.set_xticks(range(len(groups)), labels, rotation=90 if sum(map(len, labels)) > 40 else 0)
    ax.set_xlim(-0.6, len(groups) - 0.4)
    return _set_value_scale(ax, centiles)


def _prepare_centile_axes(ax: Axes | None, centiles: Centiles, description: str, x_label: str) -> Axes:
    title = f"{canvas.truncate_text(centiles.feature)}: {description} ({centiles.family or 'no winner'})"
    return canvas.prepare_axes(ax, title, x_label, f"{centiles.kind.value_label}, normalised")


def _set_value_scale(ax: Axes, centiles: Centiles) -> Axes:
    """Give counts and positive values with a wide range a logarithmic or asinh y axis."""
    values = centiles.points["value"].to_numpy()
    if centiles.kind.has_size_factors and values.min() > 0 and values.max() > _MAX_LINEAR_RATIO * values.min():
        ax.set_yscale("log")
        canvas.set_number_formatter(ax.yaxis)
    elif centiles.kind.has_size_factors:
        canvas.apply_asinh_scale(ax, "y", values)
    return ax
