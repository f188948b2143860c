"""Helpers shared by all plots: axes, titles, legends, scales and tick labels."""

import re
import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import NullLocator, SymmetricalLogLocator
from numpy.typing import ArrayLike

from perseo_cv.report.colours import GREY, colour

FIGURE_SIZE = (5.8, 4.0)  # Inches.
OTHER_LABEL = "other"  # Legend entry for the families that get no colour.
_MAX_COLOURS = 8  # More colours than this cannot be matched to a legend by eye.
_LABEL_WIDTH = 58  # Characters per line of an x-axis label. Titles and y-axis labels get fewer.


def prepare_axes(ax: Axes | None, title: str, x_label: str = "", y_label: str = "") -> Axes:
    """Set the title and axis labels of `ax`, or of a new figure's axes if `ax` is None."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=FIGURE_SIZE, layout="constrained")[1]
    ax.set_title(_wrap_text(title, _LABEL_WIDTH - 8), loc="left", fontsize="medium", fontweight="bold")
    ax.set(xlabel=_wrap_text(x_label, _LABEL_WIDTH), ylabel=_wrap_text(y_label, _LABEL_WIDTH - 16))
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def format_label(text: object, width: int = 24) -> str:
    """Truncate user-supplied `text`, and escape the dollar signs that matplotlib would parse as mathtext."""
    return _escape_mathtext(truncate_text(text, width))


def truncate_text(text: object, width: int = 24) -> str:
    """Collapse whitespace, and replace the middle of a text longer than `width` with an ellipsis."""
    collapsed = " ".join(str(text).split())
    return collapsed if len(collapsed) <= width else f"{collapsed[: width // 2]}…{collapsed[1 - width // 2 :]}"


def draw_placeholder(ax: Axes, reason: str) -> Axes:
    """Show `reason` in the centre of a plot that has no data."""
    ax.text(0.5, 0.5, _wrap_text(reason, 40), transform=ax.transAxes, ha="center", va="center")
    ax.set(xticks=[], yticks=[])
    return ax


def add_legend(ax: Axes, **options: Any) -> None:
    """Add a legend to the right of the axes, where it covers no data."""
    placement: dict[str, Any] = {"loc": "upper left", "bbox_to_anchor": (1.02, 1), "borderaxespad": 0}
    ax.legend(frameon=False, fontsize="small", handlelength=1.2, **placement, **options)


def label_rows(ax: Axes, labels: Sequence[str]) -> None:
    """Label the y coordinates 0, 1, ... from top to bottom, in a font small enough for all `labels`."""
    ax.set_yticks(range(len(labels)), labels, fontsize=compute_font_size(len(labels)))
    padding = 0.6 + max(3 - len(labels), 0) / 2
    ax.set_ylim(len(labels) - 1 + padding, -padding)
    ax.tick_params(axis="y", length=0)


def compute_font_size(n_labels: int) -> float:
    """Return the font size, in points, at which `n_labels` tick labels fit along an axis."""
    return min(10.0, 190 / n_labels)


def assign_family_colours(families: pd.Series) -> dict[str, str]:
    """Return the colours of the most frequent families, by descending frequency, and grey for any others."""
    names = list(families.value_counts().index)
    if len(names) <= _MAX_COLOURS:
        return {name: colour(name) for name in names}
    return {name: colour(name) for name in names[: _MAX_COLOURS - 1]} | {OTHER_LABEL: GREY}


def get_scatter_style(n_points: int) -> dict[str, Any]:
    """Return options for `Axes.scatter` that keep `n_points` markers visible and limit overplotting."""
    return {"s": float(np.clip(600 / np.sqrt(n_points + 1), 3, 24)), "linewidths": 0, "alpha": 0.7, "rasterized": True}


def apply_asinh_scale(ax: Axes, axis_name: str, values: ArrayLike, linear_threshold: float | None = None) -> None:
    """Give the "x" or "y" axis an asinh scale if any of `values` exceeds 10 times `linear_threshold` in magnitude.

    The scale is linear near zero and logarithmic beyond the threshold, so that a few extreme values do not dominate
    the range. The default threshold is the power of ten nearest to the median magnitude.
    """
    magnitudes = np.abs(values)
    magnitudes = magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)]
    if not len(magnitudes):
        return
    linear_threshold = linear_threshold or 10 ** np.round(np.log10(np.median(magnitudes)))
    if magnitudes.max() > 10 * linear_threshold:
        # Not symlog, whose discontinuous slope would look like a cluster of points.
        getattr(ax, f"set_{axis_name}scale")("asinh", linear_width=linear_threshold / 2)
        axis = getattr(ax, f"{axis_name}axis")
        axis.set_major_locator(SymmetricalLogLocator(linthresh=linear_threshold, base=10))
        axis.set_minor_locator(NullLocator())
        axis.get_major_locator().set_params(numticks=8)
        axis.set_label_text(axis.get_label_text() + f"\n(logarithmic beyond {format_number(linear_threshold)})")
        set_number_formatter(axis)


def set_number_formatter(axis: Axis) -> None:
    axis.set_major_formatter(lambda value, _: format_number(value))


def set_percent_formatter(axis: Axis) -> None:
    axis.set_major_formatter(lambda value, _: f"{100 * value:g}%")


def format_number(value: float, digits: int = 3) -> str:
    """Format `value` to `digits` significant digits, without an exponent where possible."""
    rounded = float(f"{value:.{digits}g}")
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{rounded:,g}").replace("-", "\N{MINUS SIGN}")


def _escape_mathtext(text: str) -> str:
    return text.replace("$", r"\$")


def _wrap_text(text: str, width: int) -> str:
    return _escape_mathtext("\n".join(textwrap.fill(line, width) for line in text.splitlines()))
