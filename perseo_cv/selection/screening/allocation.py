"""A screened run: fit every candidate to the subset, and only the predicted candidates to the remaining features.

The remaining features share a budget of fits, and get few distinct sets of candidates.
"""

from dataclasses import replace

import numpy as np

from perseo_cv.errors import format_count
from perseo_cv.numerics.arrays import Bools, Floats, Ints
from perseo_cv.selection.cross_validation import score_features
from perseo_cv.selection.plan import EvaluationPlan
from perseo_cv.selection.rules import NO_CANDIDATE, SelectionRule, choose_winners
from perseo_cv.selection.scores import Scores
from perseo_cv.selection.screening.acquisition import rank_probabilities
from perseo_cv.selection.screening.active_learning import EvaluatedSubset, run_active_learning
from perseo_cv.selection.screening.settings import Screen
from perseo_cv.selection.workers import Workers, limit_blas_threads
from perseo_cv.study.study import Study

# A well-specified model's held-out log-score is below its log-likelihood by about its degrees of freedom. This many
# nats more mean that it mispredicted some sample, where a family with heavier tails can be better by thousands.
_MAX_EXCESS_OPTIMISM = 10.0
# A candidate with a lower probability is not fitted even if the budget allows it, unless it ranks second.
_MIN_PROBABILITY = 0.02
# Each distinct set of candidates costs one call of `score_features`, which has a fixed overhead. So one set is allowed
# per `_FEATURES_PER_SET` features, within the two limits.
_FEATURES_PER_SET = 2_000
_MIN_SETS = 6
_MAX_SETS = 64
# A linear model can be confidently wrong on outlying summaries, so this fraction of the features gets every candidate.
_OUTLIER_FRACTION = 0.02


def score_with_screening(
    study: Study, plan: EvaluationPlan, workers: Workers, screen: float | Screen, rule: SelectionRule
) -> tuple[Scores, Floats, tuple[str, ...]]:
    """Return the scores of all features, each feature's pooling weight, and notes for the summary."""
    screen, n_features = Screen.from_option(screen), len(study.dataset.features)
    scores, pooling_weight = Scores.allocate(plan, n_features), np.zeros(n_features)
    is_evaluated = np.zeros((n_features, len(plan.candidates)), bool)
    with limit_blas_threads():
        subset = run_active_learning(study, plan, workers, screen, rule)
        scores.assign_features(subset.scores, subset.feature_indices)
        pooling_weight[subset.feature_indices] = subset.pooling_weight
        is_evaluated[subset.feature_indices] = True
        is_allocated = ~is_evaluated  # A feature without summaries gets every candidate.
        if subset.model and len(subset.remaining_indices):
            probabilities = subset.model.predict_probabilities(subset.remaining_summaries)
            probabilities[flag_outlying_features(subset.remaining_summaries)] = 1.0
            is_allocated[subset.remaining_indices] = allocate_candidates(probabilities, screen.effort)
    _score_allocation(scores, is_allocated, study, plan, workers)
    is_evaluated |= is_allocated
    is_fallback = ~is_evaluated & _flag_poor_fits(scores, plan, rule)[:, None]
    _score_allocation(scores, is_fallback, study, plan, workers)
    is_evaluated |= is_fallback
    return scores, pooling_weight, _describe_screening(is_evaluated, subset, screen, int(is_fallback.any(axis=1).sum()))


def _score_allocation(
    scores: Scores, is_allocated: Bools, study: Study, plan: EvaluationPlan, workers: Workers
) -> None:
    """Write into `scores` the entries of `is_allocated`, (n_features, n_candidates), one candidate set at a time."""
    candidate_sets, set_indices = find_distinct_sets(is_allocated)
    for set_index in np.flatnonzero(candidate_sets.any(axis=1)):
        feature_indices = np.flatnonzero(set_indices == set_index)
        candidate_indices = np.flatnonzero(candidate_sets[set_index]).tolist()
        set_plan = replace(plan, candidates=tuple(plan.candidates[index] for index in candidate_indices))
        set_scores = score_features(study, set_plan, workers, feature_indices)
        # A call whose candidates are all ineligible scores no sample, and must not overwrite an earlier call's count.
        n_scored = np.maximum(set_scores.n_scored, scores.n_scored[feature_indices])
        scores.assign_features(replace(set_scores, n_scored=n_scored), feature_indices, candidate_indices)


def _flag_poor_fits(scores: Scores, plan: EvaluationPlan, rule: SelectionRule) -> Bools:
    """Flag the features without a winner, or whose winner's held-out log-score is far below its log-likelihood."""
    choice = choose_winners(scores, plan.candidates, replace(rule, pooling=False))
    winner_entries = np.arange(len(scores.n_observed)), choice.winner
    scored_loglik = scores.loglik[winner_entries] * scores.n_scored / np.maximum(scores.n_observed, 1)
    excess_optimism = scored_loglik - scores.df[winner_entries] - scores.log_score[winner_entries]
    is_mispredicted = (excess_optimism > _MAX_EXCESS_OPTIMISM) & (rule.criterion in ("log_score", "crps"))
    return (choice.winner == NO_CANDIDATE) | is_mispredicted


def _describe_screening(
    is_evaluated: Bools, subset: EvaluatedSubset, screen: Screen, n_poor_fits: int
) -> tuple[str, ...]:
    is_evaluated = is_evaluated[np.concatenate([subset.feature_indices, subset.remaining_indices])]
    if is_evaluated.all():
        return ("Screening left out nothing: every candidate was fitted to every feature.",)
    method = f"at random and by {screen.acquisition}" if screen.is_active else "at random"
    model_text = "the given model" if screen.model else "a model"
    fallback_text = f", and {n_poor_fits:,} that those served badly then got the rest" if n_poor_fits else ""
    return (
        f"Screening made {is_evaluated.mean():.0%} of the fits of a full run. "
        f"{format_count(len(subset.feature_indices), 'feature')}, chosen {method}, got every candidate. "
        f"Another {len(subset.remaining_indices):,} got those that {model_text} predicted{fallback_text}. "
        "Where a candidate was screened out, margins and weights compare only the others, and no win counts as "
        "decisive.",
    )


def flag_outlying_features(summaries: Floats) -> Bools:
    """Flag the `_OUTLIER_FRACTION` of the features whose `summaries` have the largest Mahalanobis distance."""
    centred = summaries - summaries.mean(axis=0)
    distance = (centred @ np.linalg.pinv(centred.T @ centred, rcond=1e-10, hermitian=True) * centred).sum(axis=1)
    return distance > np.quantile(distance, 1 - _OUTLIER_FRACTION, method="higher")


def allocate_candidates(probabilities: Floats, effort: float) -> Bools:
    """Flag each feature's most probable candidate, and the next most probable up to the fraction `effort` of all fits.

    `probabilities` and the result are (n_features, n_candidates).
    """
    ranks = rank_probabilities(probabilities)
    budget = max(int(effort * ranks.size), len(ranks))
    optional_fits = np.flatnonzero((ranks == 1) | ((ranks > 1) & (probabilities >= _MIN_PROBABILITY)))
    optional_fits = optional_fits[np.argsort(-probabilities.ravel()[optional_fits], kind="stable")]
    n_optional = min(budget - len(ranks), len(optional_fits))
    while True:  # Merging adds fits, so reduce `n_optional` until the merged allocation is within the budget.
        is_allocated = ranks == 0
        is_allocated.flat[optional_fits[:n_optional]] = True
        if not n_optional:
            return is_allocated
        merged = _merge_candidate_sets(is_allocated)
        if (excess := int(merged.sum()) - budget) <= 0:
            return merged
        n_optional = max(n_optional - max(excess // 2, n_optional // 20, 1), 0)


def find_distinct_sets(is_allocated: Bools) -> tuple[Bools, Ints]:
    """Return the distinct candidate sets in `is_allocated`, as (n_sets, n_candidates), and each feature's set index."""
    packed = np.ascontiguousarray(np.packbits(is_allocated, axis=1))
    keys = packed.view(f"V{packed.shape[1]}")[:, 0]
    _, first_indices, set_indices = np.unique(keys, return_index=True, return_inverse=True)
    return is_allocated[first_indices], set_indices


def _merge_candidate_sets(is_allocated: Bools) -> Bools:
    """Merge the rarest candidate set with the one that adds the fewest fits, until few remain. No fit is removed."""
    candidate_sets, set_indices = find_distinct_sets(is_allocated)
    counts, merged_into = np.bincount(set_indices), np.arange(len(candidate_sets))
    for _ in range(len(candidate_sets) - np.clip(len(is_allocated) // _FEATURES_PER_SET, _MIN_SETS, _MAX_SETS)):
        active = np.flatnonzero(counts)
        rarest = active[counts[active].argmin()]
        active = active[active != rarest]
        added_to_rarest = (candidate_sets[active] & ~candidate_sets[rarest]).sum(axis=1)
        added_to_target = (candidate_sets[rarest] & ~candidate_sets[active]).sum(axis=1)
        target = active[(counts[rarest] * added_to_rarest + counts[active] * added_to_target).argmin()]
        candidate_sets[target] |= candidate_sets[rarest]
        counts[target], counts[rarest] = counts[target] + counts[rarest], 0
        merged_into[merged_into == rarest] = target
    return candidate_sets[merged_into[set_indices]]
