"""The candidates' mixture weights over all features, which act as prior probabilities in each feature's choice."""

import numpy as np

from perseo_cv.numerics.arrays import Floats

_MAX_ITERATIONS = 200
_TOLERANCE = 1e-14  # On the squared Newton decrement.


def fit_mixture_weights(
    log_score: Floats, feature_weight: Floats | None = None, pseudo_counts: Floats | None = None
) -> Floats:
    """Return the mixture weights that maximise the features' mixture likelihood, with `pseudo_counts` (default 1).

    `log_score` is (n_features, n_candidates), and -inf where a candidate is ineligible. The result is the fixed point
    of EM. EM needs thousands of steps when candidates are similar, so Newton's method is used: the objective is
    concave, and its Lagrange term, `total_count` times the sum of the weights, makes them sum to one.
    """
    n_candidates = log_score.shape[1]
    max_score = log_score.max(axis=1, keepdims=True)
    is_usable = np.isfinite(max_score[:, 0])
    likelihood = np.exp(log_score[is_usable] - max_score[is_usable])
    frequency = np.ones(len(likelihood)) if feature_weight is None else feature_weight[is_usable]
    prior_counts = np.ones(n_candidates) if pseudo_counts is None else pseudo_counts
    total_count = frequency.sum() + prior_counts.sum()

    def compute_objective(weights: Floats) -> float:
        return float(
            frequency @ np.log(likelihood @ weights) + prior_counts @ np.log(weights) - total_count * weights.sum()
        )

    weights = np.full(n_candidates, 1 / n_candidates)
    for _ in range(_MAX_ITERATIONS):
        posterior = likelihood * weights / (likelihood @ weights)[:, None]
        em_update = (frequency @ posterior + prior_counts) / total_count
        gradient = total_count * (em_update - weights)  # With respect to relative changes of `weights`.
        step = np.linalg.solve((posterior.T * frequency) @ posterior + np.diag(prior_counts), gradient)
        if gradient @ step < _TOLERANCE:
            break
        newton_update = weights * (1 + step / max(1.0, -step.min() / 0.9))  # Damped to keep the weights positive.
        use_newton = gradient @ step < 0.1 or compute_objective(newton_update) > compute_objective(em_update)
        weights = newton_update if use_newton else em_update
    return weights / weights.sum()
