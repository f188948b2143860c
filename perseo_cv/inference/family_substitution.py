"""Choosing the family that tests each feature: its winner or, if that is unsuitable, the best suitable candidate."""

import numpy as np

from perseo_cv.fitting.candidate import Candidate, parse_candidate
from perseo_cv.numerics.arrays import Bools, Ints
from perseo_cv.selection.analysis import Analysis
from perseo_cv.selection.rules import NO_CANDIDATE
from perseo_cv.status import FITTED_STATUSES, Status

SMALL_COUNT_LIMIT = 10
"""A rounded continuous family has no Poisson noise, so on counts below this limit it can fit a design perfectly."""


def has_hurdle_component(candidate: Candidate) -> bool:
    """Return whether `candidate` has a point mass or zero inflation, so that presence can be tested."""
    return bool(candidate.mass_points or candidate.family.get_parameter_names("inflation"))


def _is_normal_on_effect_scale(candidate: Candidate) -> bool:
    """Return whether `candidate` is the normal family on the effect scale, whose test depends least on the shape."""
    return candidate.family.code == "NO" and candidate.transform.link == candidate.transform.data_support.link


def choose_test_candidates(analysis: Analysis, parameter: str, has_small_counts: Bools) -> tuple[list[Candidate], Ints]:
    """Return the candidates for a test of `parameter`, and each feature's index into them, or `NO_CANDIDATE`.

    Each preference in turn narrows a feature's usable candidates to those that satisfy it, unless none does. The
    remaining candidate with the highest weight is chosen. `has_small_counts` marks the features with many counts below
    `SMALL_COUNT_LIMIT`.
    """
    choice, candidates, kind = analysis.choice, list(analysis.plan.candidates), analysis.study.kind
    weights = np.nan_to_num(choice.weight)
    is_usable = np.isin(analysis.score_arrays.status, (*FITTED_STATUSES, Status.SCREENED_OUT))
    is_usable &= (choice.winner != NO_CANDIDATE)[:, None]
    if parameter == "mu" and all(candidate.transform.rounded for candidate in candidates):
        candidates.append(parse_candidate(analysis.study.conventional_candidate, kind))
        weights = np.column_stack([weights, 0 * weights[:, 0]])
        is_usable = np.column_stack([is_usable, is_usable.any(axis=1)])
    preferences = [np.arange(len(candidates)) == choice.winner[:, None]]
    if parameter == "mu":
        is_usable &= ~np.outer(has_small_counts, [candidate.transform.rounded for candidate in candidates])
        n_effects = analysis.plan.full_state.designs["mu"].n_effects
        has_few_replicates = (analysis.score_arrays.n_observed < 3 * n_effects) & (n_effects > 2)
        suits_few_replicates = [
            candidate.family.domain.discrete if kind.discrete else _is_normal_on_effect_scale(candidate)
            for candidate in candidates
        ]
        preferences = [
            # A Poisson winner does not prove that the overdispersion is zero.
            np.array([bool(candidate.family.scale) for candidate in candidates]),
            # With one effect per two or three values, as in a paired design, a heavy tail fits most values exactly.
            np.outer(has_few_replicates, suits_few_replicates),
            *preferences,
            # Zero inflation would absorb the effect of a group that is all zero.
            np.array([not candidate.family.get_parameter_names("inflation") for candidate in candidates]),
        ]
    else:
        is_presence_test = parameter == "nu" and any(map(has_hurdle_component, candidates))
        is_usable &= [
            has_hurdle_component(candidate) if is_presence_test else parameter in candidate.design_names
            for candidate in candidates
        ]
    for is_preferred in preferences:
        is_usable &= is_preferred | ~(is_usable & is_preferred).any(axis=1, keepdims=True)
    return candidates, np.where(is_usable.any(axis=1), np.where(is_usable, weights, -1.0).argmax(axis=1), NO_CANDIDATE)
