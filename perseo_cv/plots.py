"""Plots of a result, and of its tables. Each draws on `ax`, or else on a new figure, and returns the axes."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from perseo_cv.errors import InputError, build_choice_error, format_count, format_list
from perseo_cv.prediction.centiles import compute_centiles
from perseo_cv.prediction.components import (
    compute_principal_components,
    require_numeric_matrix,
    select_most_variable_features,
)
from perseo_cv.prediction.diagnostics import (
    compute_log_score_gains,
    compute_top_candidate_residuals,
    subsample_residuals,
)
from perseo_cv.prediction.shrinkage import tabulate_shrinkage
from perseo_cv.report.colours import colour
from perseo_cv.report.input_checks import require_result
from perseo_cv.report.plots.centiles import draw_by_group, draw_centiles
from perseo_cv.report.plots.contrasts import ma, pvalues, volcano
from perseo_cv.report.plots.diagnostics import draw_calibration, draw_gain, draw_outliers, margins, validation
from perseo_cv.report.plots.estimates import detection, draw_priors, draw_variance
from perseo_cv.report.plots.feature import draw_worm, feature, feature_scores
from perseo_cv.report.plots.samples import draw_heatmap, draw_pca
from perseo_cv.report.plots.winners import agreement, winners, winners_by_criterion, winners_by_level
from perseo_cv.result import Result

__all__ = [
    "agreement",
    "by_group",
    "calibration",
    "centiles",
    "colour",
    "detection",
    "feature",
    "feature_scores",
    "gain",
    "heatmap",
    "ma",
    "margins",
    "outliers",
    "pca",
    "priors",
    "pvalues",
    "validation",
    "variance",
    "volcano",
    "winners",
    "winners_by_criterion",
    "winners_by_level",
    "worm",
]


def gain(result: Result, *, ax: Axes | None = None) -> Axes:
    """Plot the gain in held-out score over the conventional family, for each other winning family.

    The dot is the median, the box spans the central 50% of the features, and the line the central 90%. The gain is
    optimistic, because the winners were selected on the same samples.
    """
    require_result(result)
    return draw_gain(result, compute_log_score_gains(result), ax=ax)


def priors(result: Result, family: str | None = None, parameter: str | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot a candidate's prior with the feature-wise and posterior estimates, as in DESeq2's dispersion plot.

    By default, `family` is the candidate with the most wins and `parameter` is its scale. Feature-wise estimates at a
    bound are drawn at the edge of the plot.
    """
    require_result(result)
    return draw_priors(tabulate_shrinkage(result, family, parameter), ax=ax)


def variance(result: Result, *, ax: Axes | None = None) -> Axes:
    """Plot each term's proportion of the variance, over all features.

    The dot is the median, the box spans the central 50% of the features, and the line the central 90%.
    """
    require_result(result)
    return draw_variance(result.variance(), ax=ax)


def worm(result: Result, feature: str, *, top: int = 3, ax: Axes | None = None) -> Axes:
    """Draw a worm plot (van Buuren and Fredriks 2001) of `feature`, for its `top` best candidates.

    This is a detrended Q-Q plot: sorted held-out residuals minus their expected normal quantiles. The curve of a
    well-fitting family is flat and within the band. A positive slope means that the predictive distribution is too
    narrow, and a U shape that its skewness is wrong.
    """
    require_result(result)
    return draw_worm(compute_top_candidate_residuals(result, feature, top), feature, ax=ax)


def calibration(residuals: Result | pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Plot the histogram of the held-out values' probability integral transform (PIT).

    It is flat if the predictions are calibrated, and U-shaped if they are too narrow. `residuals` is a result, or the
    table from `Result.residuals`. The features of a large result are subsampled with the run's seed.
    """
    return draw_calibration(_resolve_residuals(residuals), ax=ax)


def outliers(residuals: Result | pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Plot the worst-predicted samples by name, and all others in one row. `residuals` is as for `calibration`."""
    return draw_outliers(_resolve_residuals(residuals), ax=ax)


def centiles(
    result: Result,
    feature: str,
    along: str,
    *,
    by: str | None = None,
    quantiles: Sequence[float] = (0.05, 0.25, 0.5, 0.75, 0.95),
    ax: Axes | None = None,
) -> Axes:
    """Plot the winner's centile curves for `feature` against the numeric covariate `along`, for each level of `by`.

    Both the values and the curves are adjusted for size factors and the design's other variables.
    """
    require_result(result)
    return draw_centiles(compute_centiles(result, feature, along, by, quantiles), ax=ax)


def by_group(result: Result, feature: str, by: str, *, ax: Axes | None = None) -> Axes:
    """Plot the values of `feature` in each level of `by`, with the winner's median and central 50% and 90% intervals.

    Both the values and the fit are adjusted for size factors and the design's other variables.
    """
    require_result(result)
    return draw_by_group(compute_centiles(result, feature, None, by, (0.05, 0.25, 0.5, 0.75, 0.95)), ax=ax)


def pca(
    data: Result | pd.DataFrame,
    by: str | pd.Series | None = None,
    *,
    remove: str | Sequence[str] = (),
    components: tuple[int, int] = (1, 2),
    top: int | None = 500,
    ax: Axes | None = None,
) -> Axes:
    """Plot the samples on two principal `components` of the `top` most variable features, coloured by `by`.

    `data` is a result, whose stabilised matrix is used with the terms in `remove` removed, or a table from `normalise`.
    `by` is a column of a result's sample table, or a Series indexed by sample id.
    """
    if np.shape(components) != (2,) or np.asarray(components).dtype.kind != "i" or min(components) < 1:
        raise InputError(f"components must be two integers >= 1, such as (1, 2), got {components!r}.")
    values, variable = _resolve_matrix(data, by, remove)
    decomposition = compute_principal_components(values, max(components), top=top)
    if (n_components := len(decomposition.variance_fractions)) < max(components):
        raise InputError(
            f"This matrix has only {format_count(n_components, 'component')}, so PC{max(components)} cannot be shown."
        )
    return draw_pca(decomposition, [f"PC{k}" for k in components], variable, ax=ax)


def heatmap(
    data: Result | pd.DataFrame,
    by: str | pd.Series | None = None,
    *,
    features: Sequence[str] | None = None,
    remove: str | Sequence[str] = (),
    top: int | None = 30,
    ax: Axes | None = None,
) -> Axes:
    """Draw a heatmap of the mean-centred stabilised values of `features`, or of the `top` most variable features.

    Features and samples are clustered, and `by` sorts the samples. The other arguments are those of `pca`.
    """
    values, variable = _resolve_matrix(data, by, remove, features)
    return draw_heatmap(select_most_variable_features(values, top) if features is None else values, variable, ax=ax)


def _resolve_matrix(
    data: Result | pd.DataFrame,
    by: str | pd.Series | None,
    remove: str | Sequence[str],
    features: Sequence[str] | None = None,
) -> tuple[pd.DataFrame, pd.Series | None]:
    """Return the stabilised matrix of `data`, and the value of `by` for each of its samples."""
    if isinstance(data, Result):
        table = data.study.dataset.samples
        if isinstance(by, str) and by not in table.columns:
            raise build_choice_error("column of the sample table:", by, table.columns)
        values, by = data.normalise(remove=remove, features=features), table[by] if isinstance(by, str) else by
    else:
        require_numeric_matrix(data)
        if len(remove):
            raise InputError("Terms cannot be removed from a table. Pass the result, or pass remove= to normalise().")
        feature_ids = data.index if features is None else pd.Index(np.atleast_1d(features))
        if len(missing_ids := feature_ids.difference(data.index, sort=False)):
            raise build_choice_error("feature", missing_ids[0], data.index)
        values = data if features is None else data.loc[feature_ids]
    if by is None:
        return values, None
    if not isinstance(by, pd.Series) or not by.index.is_unique:
        raise InputError("by must be a Series with one value per sample id or, with a result, the name of a column.")
    variable, ids = by.set_axis(by.index.astype(str)), values.columns.astype(str)
    if len(missing_ids := ids.difference(variable.index, sort=False)):
        raise InputError(
            f"by lacks {len(missing_ids)} of the samples: {format_list(missing_ids)}. Index it by sample id."
        )
    return values, variable.reindex(ids)


def _resolve_residuals(data: Result | pd.DataFrame) -> pd.DataFrame:
    """Return the residuals of a result, subsampled if it is large, or validate and return a table of residuals."""
    if isinstance(data, Result):
        return subsample_residuals(data)
    if not isinstance(data, pd.DataFrame) or any(dtype.kind != "f" for dtype in data.dtypes):
        raise InputError("This plot takes the result of select_families, or the table that its residuals() returns.")
    return data
