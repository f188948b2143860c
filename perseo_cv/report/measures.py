"""Statistics for the plots and the findings that a result does not store as a table."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from perseo_cv.data.kinds import COUNT, POSITIVE, REAL
from perseo_cv.errors import InputError
from perseo_cv.numerics.arrays import Floats, Ints
from perseo_cv.selection.analysis import Analysis
from perseo_cv.selection.rules import SelectionRule, choose_winners, require_computed_scores

# The quantiles that summarise a feature's observed and fitted distributions in a group of samples.
QUANTILE_PROBABILITIES = (0.025, 0.25, 0.5, 0.75, 0.975)
_PSEUDOCOUNT = 5
CRITERION_LABELS = {
    "log_score": "log-score",
    "crps": "CRPS",
    "aic": "AIC",
    "bic": "BIC",
    "gaic": "GAIC",
    "auto": "BIC or log-score",
}


def format_rule(rule: SelectionRule) -> str:
    """Return a short label for a selection rule, such as "pooled log-score"."""
    label = CRITERION_LABELS[rule.criterion]
    return f"pooled {label}" if rule.is_pooled else label


def select_winners_by_criterion(analysis: Analysis) -> pd.DataFrame:
    """Return features x criteria: the family that each available criterion selects. The run's rule comes first."""
    names = np.array([*analysis.candidates, None], object)
    families = {format_rule(analysis.rule): names[analysis.choice.winner]}
    for rule in (SelectionRule(criterion, pooling=False) for criterion in ("log_score", "crps", "aic", "bic")):
        if format_rule(rule) not in families and _is_criterion_available(rule, analysis):
            choice = choose_winners(analysis.score_arrays, analysis.plan.candidates, rule)
            families[format_rule(rule)] = names[choice.winner]
    return pd.DataFrame(families, analysis.features)


def _is_criterion_available(rule: SelectionRule, analysis: Analysis) -> bool:
    try:
        require_computed_scores(rule, analysis.plan)
    except InputError:
        return False
    return True


def compute_agreement(first: pd.Series, second: pd.Series) -> float:
    """Return the fraction of features with the same family in `first` and `second`, among those with one in both."""
    return (first == second)[first.notna() & second.notna()].mean()


def compute_mean_abundance(analysis: Analysis) -> pd.Series:
    """Return each feature's mean value or, for binomial data, its mean proportion of successes."""
    study, means = analysis.study, np.empty(len(analysis.features))
    for feature_indices in analysis.workers.split_features(np.arange(len(means)), len(study.clusters)):
        chunk = study.get_chunk(feature_indices)
        means[feature_indices] = pd.DataFrame(chunk.y if chunk.trials is None else chunk.y / chunk.trials).mean(axis=1)
    return pd.Series(means, analysis.features)


def compute_normalised_values(analysis: Analysis, feature_indices: Ints) -> Floats:
    """Return (n_features, n_samples): the values at the geometric mean size factor, or as proportions of trials."""
    data = analysis.build_observations(feature_indices)
    if data.trials is not None:
        return data.y / np.maximum(data.trials, 1)
    if data.offset is None:
        return data.y
    return data.y / np.exp(data.offset - data.offset.mean(axis=1, keepdims=True))


def compute_feature_statistics(analysis: Analysis) -> pd.DataFrame:
    """Summarise each feature's normalised values.

    The columns are `mean`, which equals a test's baseMean, `mean_absolute`, `link_variance` and `n_non_zero`.
    `link_variance` approximates the variance on the link scale, well enough to preselect the most variable features.
    """
    kind, tables = analysis.study.kind, []
    chunks = analysis.workers.split_features(np.arange(len(analysis.features)), len(analysis.study.clusters))
    for feature_indices in chunks:
        values = pd.DataFrame(compute_normalised_values(analysis, feature_indices))
        if kind is COUNT:
            link_values = np.log(values + _PSEUDOCOUNT)
        elif kind is POSITIVE:
            clipped = values.clip(lower=values.where(values > 0).min(axis=1) / 2, axis=0)
            link_values = np.log(clipped.where(clipped > 0))
        else:
            link_values = values if kind is REAL else np.log((values + 0.01) / (1.01 - values))
        columns = {
            "mean": values.mean(axis=1),
            "mean_absolute": values.abs().mean(axis=1),
            "link_variance": link_values.var(axis=1),
            "n_non_zero": (values.abs() > 0).sum(axis=1),
        }
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables).set_axis(analysis.features)


def compute_row_quantiles(values: Floats, probabilities: Sequence[float]) -> Floats:
    """Return `np.nanquantile` of each row, (n_rows, n_probabilities), without its Python loop over the rows."""
    sorted_values = np.sort(values, axis=1)
    last_index = np.maximum((~np.isnan(values)).sum(axis=1, keepdims=True) - 1, 0)
    fractional_indices = last_index * np.array(probabilities)
    lower, upper = (
        np.take_along_axis(sorted_values, round_index(fractional_indices).astype(np.intp), axis=1)
        for round_index in (np.floor, np.ceil)
    )
    return lower + (upper - lower) * (fractional_indices % 1)
