"""Plots of the selected families: overall, by mean abundance, and by criterion."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from perseo_cv.report.colours import colour
from perseo_cv.report.input_checks import require_result
from perseo_cv.report.measures import (
    compute_agreement,
    compute_mean_abundance,
    format_rule,
    select_winners_by_criterion,
)
from perseo_cv.report.plots import canvas
from perseo_cv.selection import summary
from perseo_cv.selection.analysis import Analysis

_NO_WINNER_MESSAGE = "No feature has a chosen family."
_MAX_BINS = 8
_MIN_FEATURES_PER_BIN = 10


def winners(result: Analysis, *, ax: Axes | None = None) -> Axes:
    """Plot the fraction of features that each candidate won. The dark stripe is the fraction won decisively."""
    require_result(result)
    title = f"Winners by {format_rule(result.rule)}"
    ax = canvas.prepare_axes(ax, title, "Share of features (dark stripe: decisive)", "Family")
    table = summary.tabulate_winners(result)
    if not (n_winners := table["features"].sum()):
        return canvas.draw_placeholder(ax, _NO_WINNER_MESSAGE)
    y = np.arange(len(table))
    bars = ax.barh(y, table["share"], 0.72, color=[colour(name) for name in table.index])
    decisive_fractions = table["decisive"] / n_winners
    edge_widths = np.where(decisive_fractions > 0, 0.5, 0)
    ax.barh(y, decisive_fractions, 0.22, color="black", edgecolor="white", linewidth=edge_widths)
    count_labels = [f"{count:,}" for count in table["features"]]
    ax.bar_label(bars, count_labels, padding=3, fontsize=canvas.compute_font_size(len(table)))
    canvas.label_rows(ax, list(table.index))
    canvas.set_percent_formatter(ax.xaxis)
    ax.set_xlim(0, 1.14 * table["share"].max())
    return ax


def winners_by_level(result: Analysis, *, ax: Axes | None = None) -> Axes:
    """Plot the fraction of features that each family won, in quantile bins of mean abundance."""
    require_result(result)
    y_label = f"Mean {result.study.kind.value_label.lower()}, binned"
    ax = canvas.prepare_axes(ax, "Winners by mean level", "Share of features", y_label)
    families = result.best["family"].dropna()
    if families.empty:
        return canvas.draw_placeholder(ax, _NO_WINNER_MESSAGE)
    means = compute_mean_abundance(result)[families.index]
    n_bins = np.clip(len(means) // _MIN_FEATURES_PER_BIN, 1, _MAX_BINS)
    bin_indices = (means.rank(method="min") - 1) * n_bins // len(means)
    groups = []
    for _, bin_means in means.groupby(bin_indices):
        label = " to ".join(dict.fromkeys(map(canvas.format_number, (bin_means.min(), bin_means.max()))))
        groups.append((label, families[bin_means.index]))
    return _draw_stacked_bars(ax, groups[::-1], families)


def winners_by_criterion(result: Analysis, *, ax: Axes | None = None) -> Axes:
    """Plot the fraction of features that each family wins under each available criterion, the run's rule first."""
    require_result(result)
    ax = canvas.prepare_axes(ax, "Winners under each criterion", "Share of features", "Criterion")
    groups = [(str(name), families.dropna()) for name, families in select_winners_by_criterion(result).items()]
    all_families = pd.concat([families for _, families in groups])
    if all_families.empty:
        return canvas.draw_placeholder(ax, _NO_WINNER_MESSAGE)
    return _draw_stacked_bars(ax, groups, all_families)


def agreement(result: Analysis, *, ax: Axes | None = None) -> Axes:
    """Plot, for each pair of criteria, the fraction of features for which both select the same family."""
    require_result(result)
    ax = canvas.prepare_axes(ax, "Features on which two criteria agree", "One criterion", "The other")
    families = select_winners_by_criterion(result)
    y_criteria, x_criteria = families.columns[1:], families.columns[:-1]
    fractions = np.array(
        [[compute_agreement(families[y_name], families[x_name]) for x_name in x_criteria] for y_name in y_criteria]
    )
    fractions[np.triu_indices_from(fractions, 1)] = np.nan
    if np.isnan(fractions).all():
        return canvas.draw_placeholder(ax, _NO_WINNER_MESSAGE)
    edges = np.arange(len(y_criteria) + 1) - 0.5
    ax.pcolormesh(edges, edges, fractions, cmap="Greys", vmin=0, vmax=1.2, ec="white", lw=3)
    for y, x in np.argwhere(~np.isnan(fractions)):
        fraction = fractions[y, x]
        ax.text(x, y, f"{fraction:.1%}", ha="center", va="center", color="white" if fraction > 0.7 else "black")
    ax.set_xticks(range(len(x_criteria)), [name.replace(" log", "\nlog") for name in x_criteria])
    ax.set_yticks(range(len(y_criteria)), y_criteria)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    ax.invert_yaxis()
    return ax


def _draw_stacked_bars(ax: Axes, groups: list[tuple[str, pd.Series]], all_families: pd.Series) -> Axes:
    """Draw a stacked bar for each (label, families). The frequencies in `all_families` determine the legend."""
    colours, left = canvas.assign_family_colours(all_families), np.zeros(len(groups))
    collapsed_groups = [families.where(families.isin(list(colours)), canvas.OTHER_LABEL) for _, families in groups]
    for name, bar_colour in colours.items():
        fractions = np.nan_to_num([(families == name).mean() for families in collapsed_groups])
        ax.barh(
            range(len(groups)), fractions, 0.8, left, color=bar_colour, edgecolor="white", linewidth=0.6, label=name
        )
        left = left + fractions
    canvas.label_rows(ax, [label for label, _ in groups])
    ax.set(xlim=(0, 1), xticks=np.linspace(0, 1, 5))
    canvas.set_percent_formatter(ax.xaxis)
    canvas.add_legend(ax)
    return ax
