"""Choose each feature's winner and runner-up under a criterion, and decide whether the margin is decisive.

Under the log-score, features are pooled: the candidates' mixture weights in the whole matrix act as prior
probabilities, and the marginal likelihood breaks ties between nested candidates. This module fits no feature.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real

import numpy as np
from scipy import special

from perseo_cv.data.kinds import KINDS
from perseo_cv.errors import InputError, build_choice_error, format_option
from perseo_cv.fitting.candidate import Candidate
from perseo_cv.learning.mixture_weights import fit_mixture_weights
from perseo_cv.numerics.arrays import Bools, Floats, Ints
from perseo_cv.selection import CRITERIA
from perseo_cv.selection.plan import EvaluationPlan
from perseo_cv.selection.scores import Scores
from perseo_cv.status import Status

TIE_TOLERANCE = 1e-6
NO_CANDIDATE = -1

# The power of the composite likelihood. A likelihood predicts each sample from those before it, but cross-validation
# also uses those after it. It thus counts each pair of samples twice, and at full weight would make a matrix of one
# family look like a mixture.
_COMPOSITE_WEIGHT = 0.5
# The pseudo-count of the conventional family, in features. Where few samples or features cannot discriminate between
# similar families, noise in the mixture weights would otherwise select an unusual one for the whole matrix.
_CONVENTIONAL_PSEUDO_COUNT = 10.0
_CONVENTIONAL_BY_SUPPORT = {kind.support: kind.default_candidates[0] for kind in KINDS.values()}

# A decisive margin passes a one-sided t-test at this confidence level.
_DECISIVE_CONFIDENCE_LEVEL = 0.975
# No single sample or cluster may contribute this fraction of a decisive margin.
_MAX_SINGLE_CONTRIBUTION = 0.5
# A standard error reflects only the observed samples, which favours a thin tail. Among thousands of features, many
# would pass the t-test by chance, so the winner must also have this weight. Measured by benchmarks/recovery.py.
_MIN_DECISIVE_WEIGHT = 0.99

# A difference in log-score within this many standard errors is noise.
_NOISE_STANDARD_ERRORS = 2.0
# Candidates with almost equal predictions also have a tiny standard error, so a difference must reach this many nats.
MIN_MARGIN_NATS = 2.0
# The error of the Laplace approximation, in nats per parameter. A smaller difference is a tie, which the smaller family
# wins: pooled over thousands of features, even a slight bias would otherwise decide them all.
_LAPLACE_ERROR = 0.2


@dataclass(frozen=True)
class SelectionRule:
    """The options of `select_families` that choose a winner from the scores."""

    criterion: str = "log_score"
    pooling: bool = True
    gaic_k: float = 3.0

    def __post_init__(self) -> None:
        if self.criterion not in CRITERIA:
            raise build_choice_error("criterion", self.criterion, CRITERIA)
        if not (isinstance(self.gaic_k, Real) and 0 <= self.gaic_k < np.inf):
            raise InputError(f"gaic_k, the penalty per parameter, must be a finite number >= 0, got {self.gaic_k!r}.")

    @property
    def is_pooled(self) -> bool:
        return self.pooling and self.criterion == "log_score"


@dataclass(frozen=True, eq=False)
class Choice:
    """The outcome of a rule, by feature. `winner` and `runner_up` are candidate indices, or `NO_CANDIDATE`."""

    winner: Ints
    runner_up: Ints
    margin: Floats
    margin_se: Floats
    decisive: Bools
    is_held_out: Bools  # Whether a held-out score decided, and not an information criterion.
    weight: Floats  # (n_features, n_candidates), NaN for a feature without a winner.
    mixture_weights: Floats | None  # (n_candidates,), or None without pooling.


def require_computed_scores(rule: SelectionRule, plan: EvaluationPlan) -> None:
    """Raise `InputError` unless `plan` computes the scores that `rule` needs, for every feature."""
    if rule.criterion in ("log_score", "crps", "auto") and not plan.fold_states:
        reason = f"{format_option('cv', None)} makes no folds. Pass a number of folds, or choose by aic, bic or gaic"
    elif rule.criterion == "crps" and not plan.crps:
        reason = f"CRPS was not computed. Run again with {format_option('crps', True)}"
    elif rule.criterion in ("log_score", "crps") and plan.only_bic_ambiguous:
        used_option, required_option = format_option("criterion", "auto"), format_option("criterion", rule.criterion)
        reason = f"{used_option} cross-validated only the close calls under BIC. Run again with {required_option}"
    else:
        return
    raise InputError(f"Cannot choose by {rule.criterion}: {reason}.")


def get_criterion_values(scores: Scores, criterion: str, gaic_k: float) -> Floats:
    """Return the values of `criterion`, (n_features, n_candidates). It may be "loglik", but not "auto"."""
    if criterion in ("aic", "gaic"):
        return scores.compute_information_criterion(2.0 if criterion == "aic" else gaic_k)
    if criterion == "bic":
        return scores.bic
    return {"log_score": scores.log_score, "crps": scores.crps, "loglik": scores.loglik}[criterion]


def choose_winners(
    scores: Scores, candidates: Sequence[Candidate], rule: SelectionRule, pooling_weight: Floats | None = None
) -> Choice:
    """Apply `rule` to `scores`. `pooling_weight` is each feature's frequency weight in fitting the mixture weights."""
    if rule.criterion != "auto":
        return _choose_by_criterion(scores, candidates, rule, pooling_weight)
    bic_choice, cv_choice = (
        _choose_by_criterion(scores, candidates, SelectionRule(criterion, pooling=False), None)
        for criterion in ("bic", "log_score")
    )
    use_cv = scores.is_bic_ambiguous & (cv_choice.winner != NO_CANDIDATE)
    merged_fields = {
        name: np.where(use_cv, getattr(cv_choice, name).T, bic_value.T).T
        for name, bic_value in vars(bic_choice).items()
        if bic_value is not None
    }
    return replace(bic_choice, **merged_fields)


def _choose_by_criterion(
    scores: Scores, candidates: Sequence[Candidate], rule: SelectionRule, pooling_weight: Floats | None
) -> Choice:
    is_held_out = rule.criterion in ("log_score", "crps")
    values = get_criterion_values(scores, rule.criterion, rule.gaic_k)
    utility = values if rule.criterion == "log_score" else -values  # Higher is better.
    is_ineligible = ~np.isfinite(utility) | (is_held_out & ~np.isfinite(scores.log_score))
    utility = np.where(is_ineligible, -np.inf, utility)
    mixture_weights, pooled_utility = None, utility
    if rule.is_pooled:
        mixture_weights = fit_candidate_weights(_COMPOSITE_WEIGHT * utility, candidates, pooling_weight)
        pooled_utility = _resolve_nested_ties(utility + np.log(mixture_weights), scores, candidates, pooling_weight)

    # CRPS has the unit of the data, so its tolerance is relative. Otherwise tiny concentrations would all tie.
    tolerance = (
        TIE_TOLERANCE * np.abs(np.nan_to_num(pooled_utility.max(axis=1, keepdims=True)))
        if rule.criterion == "crps"
        else TIE_TOLERANCE
    )
    # Ties go to the candidate with fewer parameters, and then to the first name in sorted order.
    names = [candidate.name for candidate in candidates]
    tie_break_rank = scores.df * len(names) + np.argsort(np.argsort(names))
    winner = _select_best_candidate(pooled_utility, tie_break_rank, tolerance)
    is_winner = np.arange(len(names)) == winner[:, None]
    runner_up = _select_best_candidate(np.where(is_winner, -np.inf, pooled_utility), tie_break_rank, tolerance)

    feature_indices, score_name = np.arange(len(utility)), rule.criterion if is_held_out else "loglik"
    # Converts a sum of pointwise scores to the criterion's units: CRPS is a mean, and AIC and BIC are deviances.
    unit = 1 / np.maximum(scores.n_scored, 1) if score_name == "crps" else np.array(1.0 if is_held_out else 2.0)

    def compute_margin(other_candidate: Ints) -> tuple[Floats, Floats]:
        nan_mask = np.where(other_candidate == NO_CANDIDATE, np.nan, 1.0)
        with np.errstate(invalid="ignore"):
            difference = utility[feature_indices, winner] - utility[feature_indices, other_candidate]
        standard_error = scores.paired_se[score_name][feature_indices, winner, other_candidate] * unit
        return difference * nan_mask, standard_error * nan_mask

    with np.errstate(invalid="ignore"):
        weight = is_winner * 1.0 if score_name == "crps" else special.softmax(pooled_utility / unit, axis=1)
    weight[winner == NO_CANDIDATE] = np.nan
    margin, margin_se = compute_margin(runner_up)

    # Pooling can rank a rare competitor below the runner-up, so a win is tested against the best one by unpooled score.
    competitor = _select_best_candidate(np.where(is_winner, -np.inf, utility), tie_break_rank, tolerance)
    unpooled_margin, unpooled_se = compute_margin(competitor)
    cluster_counts, count_indices = np.unique(scores.n_clusters, return_inverse=True)
    critical_value = special.stdtrit(cluster_counts - 1, _DECISIVE_CONFIDENCE_LEVEL)[count_indices]
    min_margin = 0.0 if score_name == "crps" else MIN_MARGIN_NATS * unit
    max_contribution = scores.max_paired_difference[score_name][feature_indices, winner, competitor] * unit
    is_decisive = unpooled_margin > np.maximum(critical_value * unpooled_se, min_margin)
    is_decisive &= max_contribution < _MAX_SINGLE_CONTRIBUTION * unpooled_margin
    is_decisive &= weight[feature_indices, winner] >= _MIN_DECISIVE_WEIGHT
    is_decisive &= (scores.status != Status.SCREENED_OUT).all(axis=1)  # A candidate that was not fitted might tie.
    held_out = np.full(len(feature_indices), is_held_out)
    return Choice(winner, runner_up, margin, margin_se, is_decisive, held_out, weight, mixture_weights)


def _select_best_candidate(utility: Floats, tie_break_rank: Ints, tolerance: Floats | float) -> Ints:
    """Return, by feature, the lowest `tie_break_rank` candidate within `tolerance` of a finite maximum `utility`."""
    max_utility = utility.max(axis=1, keepdims=True)
    best_indices = np.where(utility >= max_utility - tolerance, tie_break_rank, np.iinfo(np.int64).max).argmin(axis=1)
    return np.where(np.isfinite(max_utility[:, 0]), best_indices, NO_CANDIDATE)


def fit_candidate_weights(log_score: Floats, candidates: Sequence[Candidate], pooling_weight: Floats | None) -> Floats:
    """Fit the candidates' mixture weights. The conventional family's pseudo-count scales with `pooling_weight`."""
    is_conventional = [
        candidate.name.partition("+")[0] == _CONVENTIONAL_BY_SUPPORT[candidate.transform.data_support]
        for candidate in candidates
    ]
    typical_weight = 1.0
    if pooling_weight is not None and pooling_weight.any():
        typical_weight = np.square(pooling_weight).sum() / pooling_weight.sum()
    pseudo_counts = np.where(is_conventional, _CONVENTIONAL_PSEUDO_COUNT * typical_weight, 1.0)
    return fit_mixture_weights(log_score, pooling_weight, pseudo_counts)


def _resolve_nested_ties(
    log_weights: Floats, scores: Scores, candidates: Sequence[Candidate], pooling_weight: Floats | None
) -> Floats:
    """Sum the weights of tied nested candidates, and redistribute each sum in proportion to marginal likelihood.

    A family that has shrunk to one nested in it predicts equally well, so held-out scores cannot separate the two.
    `log_weights` and the result are (n_features, n_candidates). The marginal likelihood is pooled like the log-score.
    """
    is_usable = np.isfinite(log_weights) & np.isfinite(scores.log_marginal)
    log_marginal = np.where(is_usable, scores.log_marginal - _LAPLACE_ERROR * scores.df, -np.inf)
    log_marginal += np.log(fit_candidate_weights(log_marginal, candidates, pooling_weight))
    labels, resolved = _label_tied_candidates(scores, candidates, is_usable), log_weights.copy()
    for label in range(len(candidates)):
        feature_indices = np.flatnonzero((labels == label).sum(axis=1) > 1)
        is_member = labels[feature_indices] == label
        log_total_weight, log_total_marginal = (
            special.logsumexp(np.where(is_member, log_values[feature_indices], -np.inf), axis=1, keepdims=True)
            for log_values in (log_weights, log_marginal)
        )
        redistributed = log_total_weight + log_marginal[feature_indices] - log_total_marginal
        resolved[feature_indices] = np.where(is_member, redistributed, resolved[feature_indices])
    return resolved


def _label_tied_candidates(scores: Scores, candidates: Sequence[Candidate], is_usable: Bools) -> Ints:
    """Label, by feature, the connected components of the nested pairs of candidates whose scores are within noise."""
    labels = np.tile(np.arange(len(candidates)), (len(is_usable), 1))
    for i, j in itertools.permutations(range(len(candidates)), 2):
        if candidates[i].contains_submodel(candidates[j]):
            usable = np.flatnonzero(is_usable[:, i] & is_usable[:, j])
            noise = np.fmax(_NOISE_STANDARD_ERRORS * scores.paired_se["log_score"][usable, i, j], MIN_MARGIN_NATS)
            tied = usable[np.abs(scores.log_score[usable, i] - scores.log_score[usable, j]) <= noise]
            labels[tied] = np.where(labels[tied] == labels[tied, i, None], labels[tied, j, None], labels[tied])
    return labels
