"""Diagnostic plots of a selection: gains, margins, calibration, outlier samples and validation on new samples."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import special

from perseo_cv.errors import format_count
from perseo_cv.prediction.summaries import residuals_by_sample
from perseo_cv.report.colours import FOREGROUND, GREY, colour
from perseo_cv.report.formatting import build_unique_labels
from perseo_cv.report.input_checks import require_result, validate_table
from perseo_cv.report.measures import CRITERION_LABELS
from perseo_cv.report.plots import canvas
from perseo_cv.selection.analysis import Analysis

_NO_RESIDUALS_MESSAGE = "No value has a held-out prediction."
_MIN_LABELLED_SAMPLES = 12
_MAX_LABELLED_SAMPLES = 40  # Every outlier is labelled, up to the number of labels that stay legible.


def draw_gain(result: Analysis, gains: pd.Series, *, ax: Axes | None = None) -> Axes:
    """Draw a box plot per winning family of `gains`, the held-out log-score gains over the conventional family."""
    conventional, families = result.study.conventional_candidate, result.best["family"]
    gains = gains[families != conventional].dropna()
    finite_gains = gains[np.isfinite(gains)]
    x_label = f"Held-out log-score per sample, less {conventional}'s"
    if n_infinite := len(gains) - len(finite_gains):
        x_label += f"\n(not drawn: {format_count(n_infinite, 'infinite gain')})"
    ax = canvas.prepare_axes(ax, f"Gain over {conventional} (optimistic)", x_label, "Winner (features)")
    if finite_gains.empty:
        return canvas.draw_placeholder(ax, f"No other winner has a finite held-out gain over {conventional}.")
    groups = sorted(finite_gains.groupby(families), key=lambda group: -len(group[1]))
    return _draw_box_plots(ax, [(f"{name} ({len(values):,})", colour(str(name)), values) for name, values in groups])


def validation(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Plot the new samples' log-scores minus the optimistic, cross-validated ones, from a `table` of `validate`."""
    table = validate_table(table, "validate")
    winner_score, mixture_score = (table[name] / table["n"] for name in ("log_score", "log_score_mixture"))
    cv_score = table["cv_log_score"] / table["cv_n"]
    if cv_score.notna().any():
        title = "New samples against cross-validation"
        baseline = "the winner's cross-validated one, which is optimistic"
        differences = {"winner": winner_score - cv_score, "mixture": mixture_score - cv_score}
    else:
        title = "Mixture against winner, on new samples"
        baseline = "the winner's"
        differences = {"mixture": mixture_score - winner_score}
    x_label = f"New samples' log-score per sample, less {baseline}"
    if n_infinite := np.isneginf(winner_score).sum():
        x_label += f"\n(not drawn: the infinite score of {format_count(n_infinite, 'winner')})"
    ax = canvas.prepare_axes(ax, title, x_label, "Prediction (features)")
    finite_differences = {name: values[np.isfinite(values)] for name, values in differences.items()}
    groups = [(f"{name} ({len(values):,})", GREY, values) for name, values in finite_differences.items() if len(values)]
    if not groups:
        return canvas.draw_placeholder(ax, "No feature has finite scores to compare.")
    return _draw_box_plots(ax, groups)


def margins(result: Analysis, *, ax: Axes | None = None) -> Axes:
    """Plot each winner's margin over its runner-up against the standard error of that margin."""
    require_result(result)
    best, unit = result.best, CRITERION_LABELS[result.rule.criterion]
    ax = canvas.prepare_axes(ax, "Margins over the runner-up", "Standard error of the margin", f"Margin in {unit}")
    best = best[np.isfinite(best["margin"]) & np.isfinite(best["margin_se"])]
    if best.empty:
        return canvas.draw_placeholder(ax, "No winner has a runner-up to be compared with.")
    canvas.apply_asinh_scale(ax, "x", best["margin_se"])
    canvas.apply_asinh_scale(ax, "y", best["margin"])
    is_decisive = best["decisive"]
    for name, point_colour, mask in (("not decisive", GREY, ~is_decisive), ("decisive", FOREGROUND, is_decisive)):
        label, subset = f"{name} ({mask.sum():,})", best[mask]
        style = canvas.get_scatter_style(len(subset))
        ax.scatter(subset["margin_se"], subset["margin"], color=point_colour, label=label, **style)
    ax.axhline(0, color=FOREGROUND, linewidth=0.6)
    ax.set(xlim=(0, None), ylim=ax.get_ylim())
    se_grid = best["margin_se"].max() * np.append(0, np.geomspace(1e-9, 1, 200))
    ax.plot(se_grid, 2 * se_grid, color=FOREGROUND, linestyle="--", linewidth=0.8, label="2 standard errors")
    canvas.add_legend(ax)
    return ax


def draw_calibration(residuals: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw the probability integral transform (PIT) histogram of held-out `residuals`, features x samples."""
    x_label = f"Predicted quantile of the held-out value ({format_count(len(residuals), 'feature')})"
    ax = canvas.prepare_axes(ax, "Calibration of held-out predictions", x_label, "Share of values")
    pit_values = special.ndtr(residuals.to_numpy(float))
    if not len(pit_values := pit_values[~np.isnan(pit_values)]):
        return canvas.draw_placeholder(ax, _NO_RESIDUALS_MESSAGE)
    counts, edges = np.histogram(pit_values, 20, (0, 1))
    ax.bar(edges[:-1], counts / len(pit_values), np.diff(edges), align="edge", color=GREY, edgecolor="white")
    ax.axhline(1 / len(counts), color=FOREGROUND, linestyle="--", linewidth=1, label="perfect calibration")
    ax.set(xlim=(0, 1), ylim=(0, 1.2 * counts.max() / len(pit_values)))
    ax.legend(frameon=False, fontsize="small", loc="upper right")
    canvas.set_percent_formatter(ax.yaxis)
    return ax


def draw_outliers(residuals: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw each sample's root mean square of `residuals`: a row for each of the worst, and one for all others."""
    x_label = "Root mean square of held-out residuals (1 is as predicted)"
    ax = canvas.prepare_axes(ax, "Samples that are predicted worst", x_label, "Sample")
    samples = residuals_by_sample(residuals).dropna(subset="rms")
    if samples.empty:
        return canvas.draw_placeholder(ax, _NO_RESIDUALS_MESSAGE)
    is_outlier = samples["outlier"]
    n_labelled = int(np.clip(is_outlier.sum(), _MIN_LABELLED_SAMPLES, _MAX_LABELLED_SAMPLES))
    y = np.minimum(np.arange(len(samples)), n_labelled)
    for name, point_colour, mask in (("outlier", FOREGROUND, is_outlier), ("ordinary", GREY, ~is_outlier)):
        ax.scatter(samples["rms"][mask], y[mask], 30, point_colour, linewidths=0, label=f"{name} ({mask.sum():,})")
    ax.axvline(1, color=FOREGROUND, linestyle="--", linewidth=0.8)
    ax.grid(axis="y", alpha=0.25)
    labels = [canvas.format_label(label, len(label)) for label in build_unique_labels(samples.index[:n_labelled])]
    if (n_unlabelled := len(samples) - n_labelled) > 0:
        labels.append(f"{n_unlabelled:,} more")
    canvas.label_rows(ax, labels)
    ax.set_axisbelow(True)
    canvas.add_legend(ax)
    return ax


def _draw_box_plots(ax: Axes, groups: list[tuple[str, str, pd.Series]]) -> Axes:
    """Draw a horizontal box plot for each (label, colour, values), with whiskers at the 5% and 95% quantiles."""
    quantiles = np.array([values.quantile([0.05, 0.25, 0.5, 0.75, 0.95]) for _, _, values in groups])
    low, lower_quartile, median, upper_quartile, high = quantiles.T
    y, colours = np.arange(len(groups)), [box_colour for _, box_colour, _ in groups]
    ax.use_sticky_edges = False
    ax.locator_params(axis="x", nbins=6)
    canvas.apply_asinh_scale(ax, "x", quantiles, linear_threshold=0.1)
    ax.axvline(0, color=FOREGROUND, linestyle="--", linewidth=0.8)
    ax.hlines(y, low, high, colours, linewidth=1.5)
    ax.barh(y, upper_quartile - lower_quartile, 0.55, lower_quartile, color=colours)
    ax.scatter(median, y, 22, "white", edgecolors=FOREGROUND, zorder=3)
    canvas.label_rows(ax, [label for label, _, _ in groups])
    return ax
