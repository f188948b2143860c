"""Volcano, MA and p-value plots of a table from `test`. If the table has several contrasts, `contrast` selects one."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from perseo_cv.report.colours import FOREGROUND, GREY
from perseo_cv.report.input_checks import DEFAULT_ALPHA, get_effect_label, select_contrast
from perseo_cv.report.plots import canvas


def volcano(
    tests: pd.DataFrame, contrast: str | None = None, *, alpha: float = DEFAULT_ALPHA, ax: Axes | None = None
) -> Axes:
    """Plot -log10 p-value against effect. Features with an adjusted p-value below `alpha` are coloured by family."""
    name, table = select_contrast(tests, contrast)
    title = f"Volcano: {canvas.truncate_text(name, 80)}"
    ax = canvas.prepare_axes(ax, title, get_effect_label(table), "\N{MINUS SIGN}log10 p-value")
    neg_log10_p = -np.log10(table["pvalue"].clip(lower=np.finfo(float).tiny))
    canvas.apply_asinh_scale(ax, "y", neg_log10_p, linear_threshold=10)
    if _draw_features(ax, table, table["log2FoldChange"], neg_log10_p, alpha):
        ax.axvline(0, color=FOREGROUND, linewidth=0.6)
        ax.set_ylim(bottom=0)
    return ax


def ma(
    tests: pd.DataFrame, contrast: str | None = None, *, alpha: float = DEFAULT_ALPHA, ax: Axes | None = None
) -> Axes:
    """Plot effect against mean abundance, coloured as in `volcano`."""
    name, table = select_contrast(tests, contrast)
    title = f"MA: {canvas.truncate_text(name, 80)}"
    ax = canvas.prepare_axes(ax, title, "Mean level (baseMean)", get_effect_label(table))
    means = table["baseMean"][table["log2FoldChange"].notna()]
    if means.min() > 0 and means.max() > max(100 * means.min(), 1):
        ax.set_xscale("log")
        ax.locator_params(axis="x", numticks=6)
        canvas.set_number_formatter(ax.xaxis)
    if _draw_features(ax, table, table["baseMean"], table["log2FoldChange"], alpha):
        ax.axhline(0, color=FOREGROUND, linewidth=0.6)
    return ax


def pvalues(tests: pd.DataFrame, contrast: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot the histogram of p-values. It should be uniform, except for an excess near zero from true differences."""
    name, table = select_contrast(tests, contrast)
    ax = canvas.prepare_axes(ax, f"P-values: {canvas.truncate_text(name, 80)}", "p-value, unadjusted", "Features")
    if (values := table["pvalue"].dropna()).empty:
        return canvas.draw_placeholder(ax, "No feature was tested.")
    counts, _, _ = ax.hist(values, 20, range=(0, 1), color=GREY, edgecolor="white")
    ax.axhline(np.mean(counts), color=FOREGROUND, linestyle="--", linewidth=1, label="if no feature differed")
    ax.set(xlim=(0, 1), ylim=(0, 1.2 * np.max(counts)))
    ax.legend(frameon=False, fontsize="small", loc="upper right")
    return ax


def _draw_features(ax: Axes, table: pd.DataFrame, x: pd.Series, y: pd.Series, alpha: float) -> bool:
    """Draw a point per feature, coloured by family if padj < `alpha`. Return whether any point is finite."""
    is_finite = np.isfinite(x) & np.isfinite(y)
    if not is_finite.any():
        canvas.draw_placeholder(ax, "No feature has a single effect to draw.")
        return False
    is_significant, style = is_finite & (table["padj"] < alpha), canvas.get_scatter_style(is_finite.sum())
    ax.scatter(x[is_finite & ~is_significant], y[is_finite & ~is_significant], color="#cccccc", label="no", **style)
    colours = canvas.assign_family_colours(table["family"][is_significant])
    families = table["family"].where(table["family"].isin(list(colours)), canvas.OTHER_LABEL)
    highlight_style: dict[str, Any] = style | {"s": canvas.get_scatter_style(is_significant.sum())["s"], "alpha": 0.85}
    for name, family_colour in colours.items():
        mask = is_significant & (families == name)
        point_colour = FOREGROUND if family_colour == GREY else family_colour
        ax.scatter(x[mask], y[mask], color=point_colour, label=f"yes, {name}", **highlight_style)
    padj_label = "padj" if table.attrs.get("adjust", True) else "p, unadjusted"
    canvas.add_legend(ax, title=f"{padj_label} < {alpha:g}", title_fontsize="small", alignment="left")
    return True
