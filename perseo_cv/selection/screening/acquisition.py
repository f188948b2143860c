"""Acquisition functions, which score the value of fitting every candidate to a feature. Higher is better.

Each takes `member_probabilities`, (n_members, n_features, n_candidates), the `labels` that the ensemble was trained
on, and `top_k`. After Basher and Hallam (2020), Multi-label pathway prediction based on active dataset subsampling.
"""

from collections.abc import Callable

import numpy as np
from scipy import special

from perseo_cv.numerics.arrays import Bools, Floats

# A and B of the propensity model of Jain, Prabhu and Varma (2016), Extreme multi-label loss functions, KDD.
_PROPENSITY_A = 0.55
_PROPENSITY_B = 1.5


def compute_entropy(member_probabilities: Floats, labels: Bools, top_k: int) -> Floats:
    """Return the predictive entropy of the ensemble's mean probabilities."""
    return _sum_label_entropies(member_probabilities.mean(axis=0))


def compute_mutual_information(member_probabilities: Floats, labels: Bools, top_k: int) -> Floats:
    """Return the part of the predictive entropy that is due to disagreement between the members."""
    mean_member_entropy = _sum_label_entropies(member_probabilities).mean(axis=0)
    return _sum_label_entropies(member_probabilities.mean(axis=0)) - mean_member_entropy


def compute_variation_ratio(member_probabilities: Floats, labels: Bools, top_k: int) -> Floats:
    """Return the fraction of the members' top-k votes that are not for the `top_k` candidates with most votes."""
    votes = (rank_probabilities(member_probabilities) < top_k).mean(axis=0)
    return 1 - np.sort(votes, axis=1)[:, -top_k:].mean(axis=1)


def compute_propensity_precision(member_probabilities: Floats, labels: Bools, top_k: int) -> Floats:
    """Return the expected propensity-scored precision (PSP) at `top_k`, which favours rare labels, over its maximum."""
    label_factor = ((_PROPENSITY_B + 1) / (labels.sum(axis=0) + _PROPENSITY_B)) ** _PROPENSITY_A
    inverse_propensity = 1 + (np.log(max(len(labels), 3)) - 1) * label_factor
    probabilities = member_probabilities.mean(axis=0)
    precision = (probabilities * inverse_propensity * (rank_probabilities(probabilities) < top_k)).sum(axis=1)
    return precision / np.sort(inverse_propensity)[-top_k:].sum()


def compute_constant_score(member_probabilities: Floats, labels: Bools, top_k: int) -> Floats:
    """Return zero for every feature, so that the random tie-break determines the order."""
    return np.zeros(member_probabilities.shape[1])


ACQUISITION_FUNCTIONS: dict[str, Callable[[Floats, Bools, int], Floats]] = {
    "entropy": compute_entropy,
    "mutual_information": compute_mutual_information,
    "variation_ratio": compute_variation_ratio,
    "psp": compute_propensity_precision,
    "random": compute_constant_score,
}


def rank_probabilities(probabilities: Floats) -> np.ndarray:
    """Return the ranks of `probabilities` along the last axis, with 0 for the largest."""
    return np.argsort(np.argsort(-probabilities, axis=-1, kind="stable"), axis=-1)


def _sum_label_entropies(probabilities: Floats) -> Floats:
    return (special.entr(probabilities) + special.entr(1 - probabilities)).sum(axis=-1)
