"""Plots of the samples in a variance-stabilised matrix: principal components and a heat map."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes

from perseo_cv.design.design import MAX_DISCRETE_VALUES
from perseo_cv.design.expressions import as_labels, is_numeric
from perseo_cv.errors import format_count
from perseo_cv.numerics.arrays import Floats, Ints
from perseo_cv.prediction.components import PrincipalComponents
from perseo_cv.report.colours import FOREGROUND, GREY
from perseo_cv.report.plots import canvas

# After Okabe and Ito (2008): distinguishable with colour blindness.
_PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#332288", "#bba800")
_MARKERS = "os^Dv"
# More labels than these are not legible.
_MAX_TICK_LABELS = 50
_MAX_LEGEND_ENTRIES = 16
_MAX_CLUSTERED_ROWS = 3000  # Hierarchical clustering of more rows is too slow.


def assign_group_colours(groups: Sequence[str]) -> dict[str, str]:
    return {group: _PALETTE[index % len(_PALETTE)] for index, group in enumerate(groups)}


def draw_pca(
    components: PrincipalComponents, component_names: Sequence[str], by: pd.Series | None, *, ax: Axes | None = None
) -> Axes:
    """Draw the samples' scores on two components, with equal axis scales, coloured by their values of `by`."""
    axis_labels = [f"{name} ({components.variance_fractions[name]:.0%} of the variance)" for name in component_names]
    title = f"Principal components of {format_count(len(components.loadings), 'feature')}"
    ax = canvas.prepare_axes(ax, title, *axis_labels)
    x, y = components.scores[list(component_names)].to_numpy().T
    style = canvas.get_scatter_style(len(components.scores))
    ax.set_aspect("equal", adjustable="datalim")
    if by is None:
        ax.scatter(x, y, color=FOREGROUND, **style)
    elif _is_continuous(by):
        ax.scatter(x[by.isna()], y[by.isna()], color=GREY, **style)
        points = ax.scatter(x, y, c=by.astype(float), **style)
        ax.figure.colorbar(points, ax=ax, label=canvas.format_label(by.name or ""))
    else:
        codes, colours = _encode_groups(by)
        for code, (group, group_colour) in enumerate(colours.items()):
            marker, label = _MARKERS[code // len(_PALETTE) % len(_MARKERS)], canvas.format_label(group)
            ax.scatter(x[codes == code], y[codes == code], color=group_colour, marker=marker, label=label, **style)
        if len(colours) <= _MAX_LEGEND_ENTRIES:
            canvas.add_legend(ax, title=canvas.format_label(by.name or ""))
    return ax


def draw_heatmap(values: pd.DataFrame, by: pd.Series | None, *, ax: Axes | None = None) -> Axes:
    """Draw `values` centred by feature. Features are clustered, and so are the samples within each value of `by`."""
    n_features, n_samples = values.shape
    title = f"{format_count(n_features, 'feature')} in {format_count(n_samples, 'sample')}"
    ax = canvas.prepare_axes(ax, title, "Sample", "Feature")
    centred = values.sub(values.mean(axis=1), axis=0).to_numpy(float)
    if not np.isfinite(centred).any():
        return canvas.draw_placeholder(ax, "These features have no values.")
    zero_filled = np.nan_to_num(centred)
    norms = np.maximum(np.linalg.norm(zero_filled, axis=1, keepdims=True), np.finfo(float).tiny)
    feature_order = _order_by_similarity(zero_filled / norms)
    sample_order = _order_by_similarity(zero_filled.T)
    if by is not None:
        sort_keys = by.to_numpy(float) if _is_continuous(by) else _encode_groups(by)[0]
        sample_order = sample_order[np.argsort(sort_keys[sample_order], kind="stable")]
    colour_limit = np.nanquantile(np.abs(centred), 0.98) or 1.0
    image = ax.imshow(
        centred[feature_order][:, sample_order],
        colormaps["RdBu_r"].with_extremes(bad=GREY),
        aspect="auto",
        interpolation="nearest",
        vmin=-colour_limit,
        vmax=colour_limit,
    )
    label = f"{values.attrs.get('scale', 'value')}, less the feature's mean"
    ax.figure.colorbar(image, ax=ax, label=label, extend="both", shrink=0.8)
    ax.set(xticks=[], yticks=[])
    ax.spines[:].set_visible(False)
    ax.tick_params(length=0)
    if n_features <= _MAX_TICK_LABELS:
        feature_labels = map(canvas.format_label, values.index[feature_order])
        ax.set_yticks(range(n_features), feature_labels, fontsize=canvas.compute_font_size(n_features))
    if by is not None:
        _label_sample_axis(ax, by.iloc[sample_order])
    elif n_samples <= _MAX_TICK_LABELS:
        sample_labels = [canvas.format_label(name, 14) for name in values.columns[sample_order]]
        ax.set_xticks(range(n_samples), sample_labels, rotation=90, fontsize=canvas.compute_font_size(n_samples))
    return ax


def _label_sample_axis(ax: Axes, sorted_values: pd.Series) -> None:
    """Label the x axis of a heat map with `sorted_values`, the variable by which its samples are sorted."""
    ax.set_xlabel(canvas.format_label(sorted_values.name or "Sample"))
    if _is_continuous(sorted_values):
        ticks = np.linspace(0, sorted_values.count() - 1, 5).round().astype(int)
        ax.set_xticks(ticks, [canvas.format_number(value) for value in sorted_values.iloc[ticks]])
        return
    codes, colours = _encode_groups(sorted_values)
    edges = np.searchsorted(codes, np.arange(len(colours) + 1)) - 0.5
    for edge in edges[1:-1]:
        ax.axvline(edge, color=FOREGROUND, linewidth=0.8)
    labels = [canvas.format_label(group, 16) for group in colours]
    ax.set_xticks((edges[:-1] + edges[1:]) / 2, labels, rotation=90 if sum(map(len, labels)) > 30 else 0)


def _is_continuous(variable: pd.Series) -> bool:
    return is_numeric(variable) and variable.nunique() > MAX_DISCRETE_VALUES


def _encode_groups(variable: pd.Series) -> tuple[Ints, dict[str, str]]:
    """Return each sample's group code, and the colours by group. Missing values form the last group."""
    has_value, labels = variable.notna().to_numpy(), as_labels(variable.dropna())
    levels = [level for level in labels.levels if level in labels.values]
    codes = np.full(len(variable), len(levels))
    codes[has_value] = pd.Index(levels).get_indexer(labels.values)
    return codes, assign_group_colours(levels) | ({} if has_value.all() else {"(missing)": GREY})


def _order_by_similarity(matrix: Floats) -> Ints:
    """Order the rows of `matrix` by Ward clustering or, if there are too many, by the first left singular vector."""
    from scipy.cluster import hierarchy

    if len(matrix) > _MAX_CLUSTERED_ROWS:
        return np.argsort(np.linalg.svd(matrix, full_matrices=False)[0][:, 0])
    return hierarchy.leaves_list(hierarchy.linkage(matrix, "ward")) if len(matrix) > 2 else np.arange(len(matrix))
