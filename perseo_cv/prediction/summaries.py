"""Containers for the tables that require additional fits, and summaries of those tables. This module fits nothing."""

import textwrap
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from perseo_cv.data.kinds import Kind
from perseo_cv.errors import format_count, inflect
from perseo_cv.families.record import Parameter
from perseo_cv.status import Status

LINE_WIDTH = 110
# A standard normal residual exceeds this in absolute value with probability 1/370.
_EXTREME_RESIDUAL = 3.0
# The conventional threshold for a robust z-score (Iglewicz and Hoaglin 1993, How to Detect and Handle Outliers).
_OUTLIER_Z = 3.5
# The lower limit of the standard deviation of log rms across samples. With many features any difference is significant,
# so an outlier must also have at least 1.4 times the median rms.
_MIN_LOG_RMS_SD = 0.1


class HeldOutTables(NamedTuple):
    """The report's tables of held-out samples, other than the scores."""

    gains: pd.Series
    residuals: pd.DataFrame
    example_residuals: pd.DataFrame


class Shrinkage(NamedTuple):
    """The prior of one parameter, with each feature's estimates of that parameter."""

    family: str
    parameter: Parameter
    kind: Kind
    is_learned: bool
    table: pd.DataFrame
    """By feature: the mean abundance (`level`), the maximum-likelihood (`own`) and `posterior` estimates, and the
    prior's `centre` and interval (`low`, `high`)."""


class Centiles(NamedTuple):
    """One feature's values and the centiles of its winner, along a numeric variable and by group."""

    feature: str
    family: str | None
    kind: Kind
    along: str | None
    by: str | None
    probabilities: list[float]
    points: pd.DataFrame
    """By sample: `x`, `group` and the normalised `value`."""
    curves: pd.DataFrame
    """By grid point: `x`, `group` and a column for each of `probabilities`. Empty if the feature has no winner."""


def residuals_by_feature(table: pd.DataFrame) -> pd.DataFrame:
    """Summarise the normality of each feature's residuals in `table`, the output of `Result.residuals`.

    Calibrated predictions give mean 0, sd 1, skewness 0, excess kurtosis 0, and a correlation near 1 between the sorted
    residuals and normal quantiles.
    """
    n_residuals = table.count(axis=1)
    sorted_residuals = pd.DataFrame(np.sort(table.to_numpy(), axis=1), table.index)
    ranks = np.where(sorted_residuals.isna(), np.nan, np.arange(1, table.shape[1] + 1))
    # Blom's plotting positions, whose normal quantiles have mean 0.
    expected = special.ndtri((ranks - 0.375) / (n_residuals.to_numpy()[:, None] + 0.25))
    sd = table.std(axis=1)
    denominator = sd * np.sqrt((n_residuals - 1).clip(lower=0) * np.nansum(np.square(expected), axis=1))
    return pd.DataFrame(
        {
            "n": n_residuals,
            "mean": table.mean(axis=1),
            "sd": sd,
            "skewness": table.skew(axis=1),
            "kurtosis": table.kurt(axis=1),
            "normal_correlation": ((sorted_residuals * expected).sum(axis=1) / denominator).where(n_residuals > 2),
        }
    )


def residuals_by_sample(table: pd.DataFrame) -> pd.DataFrame:
    """Summarise each sample's residuals in `table`, the output of `Result.residuals`, sorted by decreasing `z`.

    `rms` is the root mean square residual, about 1 for a typical sample. `extreme` is the fraction of residuals above 3
    in absolute value. `z` is a robust z-score of log rms across samples, and `outlier` is true where `z` > 3.5.
    """
    n_residuals, rms = table.count(), np.sqrt(np.square(table).mean())
    deviation = np.log(rms) - np.log(rms).median()
    sd = np.maximum(1 / np.sqrt(2 * n_residuals), max(deviation.abs().median() / special.ndtri(0.75), _MIN_LOG_RMS_SD))
    z = deviation / sd
    columns = {
        "n": n_residuals,
        "mean": table.mean(),
        "rms": rms,
        "extreme": (table.abs() > _EXTREME_RESIDUAL).sum() / n_residuals,
        "z": z,
    }
    return pd.DataFrame(columns | {"outlier": z > _OUTLIER_Z}).sort_values("z", ascending=False, kind="stable")


def compare_with_cv(table: pd.DataFrame) -> pd.DataFrame:
    """Return the mean and the median over features of the log-score per observation in a `Result.validate` table.

    Every row uses the same features: those whose scores are all finite. `infinite` counts the infinite scores.
    """
    scores = pd.DataFrame(
        {
            "cross-validated, winner": table["cv_log_score"] / table["cv_n"],
            "new samples, winner": table["log_score"] / table["n"],
            "new samples, mixture": table["log_score_mixture"] / table["n"],
        }
    )[table["n"] > 0].dropna(axis=1, how="all")
    finite = scores[np.isfinite(scores).all(axis=1)]
    return pd.DataFrame(
        {"mean": finite.mean(), "median": finite.median(), "features": len(finite), "infinite": np.isinf(scores).sum()}
    )


def validation_summary(table: pd.DataFrame) -> str:
    """Summarise `table`, the output of `Result.validate` or a subset of its rows, in a few lines of text."""
    comparison, lines = compare_with_cv(table), []
    if len(comparison):
        lines += [
            "Log-score per observation, higher is better:",
            comparison.to_string(float_format="{:.4f}".format),
            "",
        ]
    change = table["log_score"] / table["n"] - table["cv_log_score"] / table["cv_n"]
    if len(change := change[np.isfinite(change)]):
        lines.append(
            f"New samples less cross-validation: {change.mean():+.4f} on average and {change.median():+.4f} in the "
            f"median; {(change < 0).mean():.0%} of features score lower. A clear drop means overfitting, or a "
            "cohort unlike the training samples."
        )
    scored = table[table["n"] > 0]
    if n_without_cv := scored["cv_log_score"].isna().sum():
        lines.append(
            f"{format_count(n_without_cv, 'feature')} {inflect(n_without_cv, 'has', 'have')} no cross-validated score "
            "to compare with."
        )
    if len(crps := scored["crps"].dropna()):
        lines.append(f"The winners' CRPS has median {crps.median():.4g}, and is infinite for {np.isinf(crps).sum():,}.")
    if n_unscored := table["n_unscored"].sum():
        lines.append(
            f"{format_count(n_unscored, 'value')} of {format_count((table['n_unscored'] > 0).sum(), 'feature')} "
            f"{inflect(n_unscored, 'is', 'are')} unscored: the feature's training values cannot estimate "
            f"{inflect(n_unscored, 'its', 'their')} level of the design."
        )
    status_counts = table["status"][table["status"] != Status.OK.text].value_counts()
    lines += [f"{status.capitalize()} ({count:,} of the features)." for status, count in status_counts.items()]
    return "\n".join(
        line if "\n" in line else textwrap.fill(line, LINE_WIDTH, subsequent_indent="  ") for line in lines
    )
