"""Plots of one feature: its histogram and fits, its worm plot, and its candidates' scores."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import special

from perseo_cv.numerics.arrays import Floats
from perseo_cv.report.colours import FOREGROUND, GREY, colour
from perseo_cv.report.input_checks import require_result
from perseo_cv.report.measures import CRITERION_LABELS
from perseo_cv.report.plots import canvas
from perseo_cv.report.plots.bins import HistogramBins
from perseo_cv.selection.analysis import Analysis
from perseo_cv.selection.rules import get_criterion_values
from perseo_cv.status import Status

_LINE_STYLES = ("-", "--", ":", "-.")


def feature(result: Analysis, feature: str, *, top: int = 3, ax: Axes | None = None) -> Axes:
    """Plot the histogram of `feature`, and the expected count in each bin under its `top` best candidates.

    The candidates are fitted to all samples, and the expected counts use each sample's covariates and size factor.
    """
    require_result(result)
    feature_index, kind = result.get_feature_index(feature), result.study.kind
    title = f"{canvas.truncate_text(feature)}: data and fits"
    ax = canvas.prepare_axes(ax, title, kind.value_label, "Samples (square-root scale)")
    data = result.build_observations(np.array([feature_index]))
    data = data.select_samples(np.flatnonzero(~np.isnan(data.y[0])))
    if not data.y.size:
        return canvas.draw_placeholder(ax, Status.ALL_MISSING.text)
    trials = np.ones_like(data.y) if data.trials is None else data.trials
    bins = HistogramBins.from_values((data.y / trials)[0], kind)
    edges = bins.edges
    # Each bin is the interval (lower, upper]. The first also includes its lower edge.
    cut_points = np.append(np.nextafter(edges[0], -np.inf), edges[1:])[:, None] * trials
    cut_points = np.floor(cut_points) if kind.discrete else cut_points
    observed = np.diff((data.y <= cut_points).sum(axis=1))
    ax.bar(edges[:-1], observed, np.diff(edges), align="edge", color="#d9d9d9", edgecolor="white", label="observed")
    for rank, candidate_index in enumerate(result.rank_candidates(feature_index)[:top]):
        distribution = result.build_predictive(candidate_index, np.array([feature_index]), data).build_distribution()
        expected = np.diff(distribution.cdf(cut_points).sum(axis=1))
        ax.plot(bins.midpoints, expected, marker=".", **_get_line_style(result.candidates[candidate_index], rank))
    bins.configure_axis(ax)
    # A linear scale would hide the tails, where families differ most, so use a square-root scale (Tukey's rootogram).
    max_count = max(observed.max(), ax.dataLim.y1)
    ax.set_yscale("function", functions=(lambda count: np.sqrt(np.maximum(count, 0)), np.square))
    ticks = {float(f"{round(count):.1g}") for count in max_count * np.linspace(0, 1, 6) ** 2}
    ax.set(yticks=sorted(ticks), ylim=(0, 1.1 * max_count))
    canvas.add_legend(ax)
    return ax


def draw_worm(residuals: pd.DataFrame, feature: str, *, ax: Axes | None = None) -> Axes:
    """Draw the worm plot (detrended normal Q-Q plot) of `feature` from held-out `residuals`, candidates x samples."""
    title = f"{canvas.truncate_text(feature)}: worm plot"
    ax = canvas.prepare_axes(ax, title, "Normal quantile", "Held-out residual less normal quantile")
    if not (n := residuals.count(axis=1).to_numpy().max(initial=0)):
        return canvas.draw_placeholder(ax, "No value has a held-out prediction.")
    for rank, (name, values) in enumerate(residuals.iterrows()):
        sorted_values = np.sort(values.dropna())
        expected = special.ndtri(_compute_plotting_positions(len(sorted_values)))
        ax.plot(expected, sorted_values - expected, marker=".", markersize=4, **_get_line_style(str(name), rank))
    # Pointwise band: the k-th order statistic of n uniform values is Beta(k, n + 1 - k).
    k, normal_quantiles = np.arange(1, n + 1), special.ndtri(_compute_plotting_positions(n))
    low, high = (special.ndtri(special.betaincinv(k, n + 1 - k, p)) - normal_quantiles for p in (0.025, 0.975))
    ax.fill_between(normal_quantiles, low, high, color=GREY, alpha=0.3, linewidth=0, label="95% band")
    ax.axhline(0, color=FOREGROUND, linewidth=0.6)
    canvas.add_legend(ax)
    return ax


def feature_scores(result: Analysis, feature: str, *, ax: Axes | None = None) -> Axes:
    """Plot each candidate's score for `feature` minus the winner's, with ± 1 standard error of that difference."""
    require_result(result)
    feature_index, scores = result.get_feature_index(feature), result.score_arrays
    criterion, winner_index = result.get_deciding_criterion(feature_index), result.choice.winner[feature_index]
    direction = "higher" if criterion == "log_score" else "lower"
    x_label = f"Gap to the winner in {CRITERION_LABELS[criterion]}, ± 1 SE ({direction} is better)"
    ax = canvas.prepare_axes(ax, f"{canvas.truncate_text(feature)}: scores", x_label, "Candidate")
    if not (ranked_indices := result.rank_candidates(feature_index)):
        return canvas.draw_placeholder(ax, result.best["status"].iloc[feature_index])
    values = get_criterion_values(scores, criterion, result.rule.gaic_k)[feature_index]
    # The stored standard errors are those of sums over samples. Convert them to the criterion's units.
    error_key = criterion if criterion in scores.paired_se else "loglik"
    error_scale = {"log_score": 1.0, "crps": 1 / max(scores.n_scored[feature_index], 1), "loglik": 2.0}[error_key]
    differences = values - values[winner_index]
    standard_errors = scores.paired_se[error_key][feature_index, winner_index] * error_scale
    canvas.apply_asinh_scale(ax, "x", differences[ranked_indices], linear_threshold=None if criterion == "crps" else 10)
    for y, index in enumerate(ranked_indices):
        ax.errorbar(differences[index], y, xerr=standard_errors[index], fmt="o", color=colour(result.candidates[index]))
    unranked_indices = [index for index in range(len(values)) if index not in ranked_indices]
    for y, index in enumerate(unranked_indices, len(ranked_indices)):
        status = Status(scores.status[feature_index, index])
        reason = "no finite score" if status == Status.OK else status.text
        font_size, background = min(8.0, canvas.compute_font_size(len(values))), {"color": ax.get_facecolor(), "pad": 0}
        ax.text(0.02, y, reason, transform=ax.get_yaxis_transform(), va="center", fontsize=font_size, bbox=background)
    ax.axvline(0, color=FOREGROUND, linestyle="--", linewidth=0.8, zorder=0)
    canvas.label_rows(ax, [result.candidates[index] for index in ranked_indices + unranked_indices])
    return ax


def _get_line_style(name: str, rank: int) -> dict[str, Any]:
    """Return options for `Axes.plot` for the candidate `name`. The winner has `rank` 0, and is drawn on top."""
    return {
        "color": colour(name),
        "label": f"{name} (winner)" if rank == 0 else name,
        "linestyle": _LINE_STYLES[rank % len(_LINE_STYLES)],
        "zorder": 3 if rank == 0 else 2,
    }


def _compute_plotting_positions(n: int) -> Floats:
    """Return Blom's plotting positions for `n` order statistics."""
    return (np.arange(1, n + 1) - 0.375) / (n + 0.25)
