"""The data for the feature dialog, in blocks of features that the page decompresses on demand."""

from typing import Any

import numpy as np

from perseo_cv.numerics.arrays import Floats, Ints
from perseo_cv.report.contents import ReportContents
from perseo_cv.report.groupings import MIN_DISCLOSURE_COUNT
from perseo_cv.report.html.embedded.encoding import compress_json, round_significant, to_json_list
from perseo_cv.report.measures import QUANTILE_PROBABILITIES, compute_normalised_values, compute_row_quantiles
from perseo_cv.selection.analysis import Analysis
from perseo_cv.selection.rules import get_criterion_values

# A block of about this many values decompresses in a few milliseconds, and compresses as well as a larger one.
_VALUES_PER_BLOCK = 25_000
_MAX_FEATURES_PER_SUMMARY_BLOCK = 250
_VALUE_DIGITS = 4
_QUANTILE_DIGITS = 3


def describe_value_axis(analysis: Analysis) -> dict[str, Any]:
    """Return the label and the scale options of the y axis in a feature's plot."""
    kind, study = analysis.study.kind, analysis.study
    has_offset = analysis.plan.full_state.size_factors is not None or study.user_offset is not None
    return {
        "name": f"{kind.value_label} ÷ size factor" if has_offset else kind.value_label,
        "mayBeLogarithmic": kind.has_size_factors,
        "isCount": kind.discrete and study.trials is None,
    }


def build_summary_blocks(contents: ReportContents) -> dict[str, Any]:
    """Return every feature's scores and its observed and fitted quantiles by group, in the order of the features."""
    analysis, n_features = contents.analysis, len(contents.analysis.features)
    n_samples = len(analysis.study.clusters)
    block_size = int(np.clip(40 * _VALUES_PER_BLOCK // n_samples, 1, _MAX_FEATURES_PER_SUMMARY_BLOCK))
    scores = _collect_scores(analysis)
    blocks = [
        {name: to_json_list(array[feature_indices]) for name, array in scores.items()}
        | _summarise_groups(contents, feature_indices)
        for feature_indices in np.split(np.arange(n_features), range(block_size, n_features, block_size))
    ]
    return {"size": block_size, "blocks": list(map(compress_json, blocks))}


def build_value_blocks(contents: ReportContents, byte_budget: int) -> dict[str, Any]:
    """Return the per-sample values of as many top-ranked features as fit in `byte_budget`, and at least one block.

    The key `rows` lists the indices of those features, in the order in which they are stored.
    """
    analysis, feature_order = contents.analysis, _rank_features(contents)
    block_size, blocks = max(_VALUES_PER_BLOCK // len(analysis.study.clusters), 1), list[str]()
    for start in range(0, len(feature_order), block_size):
        values = compute_normalised_values(analysis, feature_order[start : start + block_size])
        block = compress_json(to_json_list(_round_by_feature(values, values, _VALUE_DIGITS)))
        byte_budget -= len(block)
        if byte_budget < 0 and blocks:
            break
        blocks.append(block)
    return {"size": block_size, "blocks": blocks, "rows": feature_order[: block_size * len(blocks)].tolist()}


def _rank_features(contents: ReportContents) -> Ints:
    """Order the features by their best p-value rank in any contrast, then by decisiveness and the winner's margin."""
    features, best = contents.analysis.features, contents.analysis.best
    ranks = [contrast.table["pvalue"].reindex(features).rank(method="min") for contrast in contents.displayed_contrasts]
    best_rank = np.fmin.reduce([np.full(len(features), np.inf), *ranks])
    return np.lexsort([-best["margin"].fillna(-np.inf), best["family"].isna(), ~best["decisive"], best_rank])


def _collect_scores(analysis: Analysis) -> dict[str, Floats]:
    """Return arrays of shape (n_features, n_candidates), except for `n`, which is (n_features,)."""
    scores, plan = analysis.score_arrays, analysis.plan
    arrays = {
        "n": scores.n_observed,
        "order": _rank_candidates(analysis),
        "status": scores.status,
        "df": analysis.scores["df"].to_numpy().reshape(scores.status.shape).round(3),
        "loglik": scores.loglik.round(2),
        "weight": analysis.choice.weight.round(3),
    }
    if plan.fold_states:
        arrays["logScore"] = scores.log_score.round(2)
    if plan.crps:
        arrays["crps"] = round_significant(scores.crps, _VALUE_DIGITS)
    return {name: array.astype(float) for name, array in arrays.items()}


def _rank_candidates(analysis: Analysis) -> Ints:
    """Return each feature's candidate indices from best to worst by its deciding criterion, the unscored last."""
    criteria = np.array([analysis.get_deciding_criterion(index) for index in range(len(analysis.features))])
    loss = np.empty(analysis.score_arrays.status.shape)
    for criterion in set(criteria):
        values = get_criterion_values(analysis.score_arrays, criterion, analysis.rule.gaic_k)[criteria == criterion]
        loss[criteria == criterion] = -values if criterion == "log_score" else values
    return loss.argsort(axis=1, kind="stable")


def _summarise_groups(contents: ReportContents, feature_indices: Ints) -> dict[str, Any]:
    """Return, by feature and group, the number of values, the fitted quantiles and the observed quantiles."""
    assert contents.fitted_quantiles is not None
    values = compute_normalised_values(contents.analysis, feature_indices)
    fitted = contents.fitted_quantiles[feature_indices]
    groups = [values[:, sample_indices] for grouping in contents.groupings for sample_indices in grouping.group_indices]
    counts = np.column_stack([(~np.isnan(group)).sum(axis=1) for group in groups])
    if not contents.include_values:
        fitted[counts < MIN_DISCLOSURE_COUNT] = np.nan
    summary = {"counts": counts.tolist(), "fitted": to_json_list(_round_by_feature(fitted, values, _QUANTILE_DIGITS))}
    if contents.include_values:  # An observed quantile often equals the value of one sample.
        observed = np.stack([compute_row_quantiles(group, QUANTILE_PROBABILITIES) for group in groups], axis=1)
        summary["observed"] = to_json_list(_round_by_feature(observed, values, _QUANTILE_DIGITS))
    return summary


@np.errstate(all="ignore")
def _round_by_feature(array: Floats, feature_values: Floats, digits: int) -> Floats:
    """Round `array`, (n_features, ...), to `digits` significant digits.

    A feature gets extra digits if the range of its `feature_values` is small relative to their magnitude.
    """
    low, high = np.fmin.reduce(feature_values, axis=1), np.fmax.reduce(feature_values, axis=1)
    magnitude_to_range = np.fmax(np.abs(low), np.abs(high)) / (high - low)
    extra_digits = np.nan_to_num(np.round(np.log10(magnitude_to_range)), posinf=0).clip(0, 10)
    return round_significant(array.T, digits + extra_digits).T
