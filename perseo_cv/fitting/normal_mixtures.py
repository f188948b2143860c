"""The posterior of a block of coefficients, under a normal likelihood and a prior that is a mixture of normals."""

import math
from typing import NamedTuple, Self

import numpy as np

from perseo_cv.numerics.arrays import Floats, Ints
from perseo_cv.numerics.compile import jit_inline_no_fma, jit_no_alloc
from perseo_cv.numerics.elementary import clip, exp, log


class BlockLikelihood(NamedTuple):
    """log L = score'u - information u'u / 2, where u is the block's coefficients minus the prior's centre."""

    score: Floats
    """By feature, the norm of the score vector. It is signed if the block is a single coefficient."""
    information: Floats
    rank: Floats


class BlockPosterior(NamedTuple):
    """The posterior under the prior u ~ sum over k of mixture_weights[k] N(0, I / precisions[k])."""

    likelihood: BlockLikelihood
    mixture_weights: Floats  # (n_components,)
    precisions: Floats  # (n_components, n_features), as are the next two.
    probabilities: Floats
    """The posterior probability of each component."""
    variances: Floats
    """The posterior variance under each component. Its posterior mean is that variance times the score."""
    log_marginal: Floats
    """log E[L] under the prior. It is by feature, as are the next two."""
    mean_matched_precision: Floats
    """The precision of the single normal prior that gives the same posterior mean."""
    variance_matched_precision: Floats
    """That of the normal prior that gives the same posterior variance, but at least the smallest of `precisions`."""

    @classmethod
    def from_likelihood(cls, likelihood: BlockLikelihood, precisions: Floats, mixture_weights: Floats) -> Self:
        """Compute the posterior. `precisions` may have a single column for all features."""
        n_features = len(likelihood.score)
        by_component, by_feature = np.empty((3, len(mixture_weights), n_features)), np.empty((5, n_features))
        by_component[0] = precisions
        posterior = cls(likelihood, mixture_weights, *by_component, *by_feature[:3])
        _fill_posterior(posterior, by_feature[3], by_feature[4])
        return posterior

    def select_features(self, feature_indices: Ints) -> Self:
        """Return the posterior of the features at `feature_indices`, which must be increasing."""
        if len(feature_indices) == len(self.log_marginal):
            return self
        likelihood = BlockLikelihood._make(array[feature_indices] for array in self.likelihood)
        return self.from_likelihood(likelihood, self.precisions[:, feature_indices], self.mixture_weights)

    def average_over_components(self, values: Floats) -> Floats:
        """Average `values`, (n_components, n_features), with the components' posterior probabilities as weights."""
        return (self.probabilities * values).sum(axis=0)


@jit_inline_no_fma
def compute_log_marginal(likelihood: BlockLikelihood, feature_index: int, precision: float) -> float:
    """Return log E[L] under u ~ N(0, I / `precision`)."""
    variance = 1.0 / (likelihood.information[feature_index] + precision)
    return 0.5 * (
        likelihood.rank[feature_index] * log(precision * variance) + likelihood.score[feature_index] ** 2 * variance
    )


@jit_no_alloc
def _fill_posterior(posterior: BlockPosterior, scratch: Floats, other_scratch: Floats) -> None:
    """Compute the fields of `posterior` from its likelihood, mixture weights and precisions."""
    _compute_component_probabilities(posterior, scratch)
    _match_moments(posterior, scratch, other_scratch)


@jit_inline_no_fma
def _compute_component_probabilities(posterior: BlockPosterior, total: Floats) -> None:
    """Fill `probabilities` and `log_marginal` by log-sum-exp. `total` is scratch space."""
    log_marginal, feature_indices = posterior.log_marginal, range(len(total))
    # Until the last loop, `log_marginal` holds the maximum log term.
    for f in feature_indices:
        log_marginal[f], total[f] = -math.inf, 0.0
    for k in range(len(posterior.mixture_weights)):
        log_terms, precision = posterior.probabilities[k], posterior.precisions[k]
        log_weight = log(posterior.mixture_weights[k])
        for f in feature_indices:
            log_terms[f] = log_weight + compute_log_marginal(posterior.likelihood, f, precision[f])
        for f in feature_indices:
            log_marginal[f] = log_terms[f] if log_terms[f] > log_marginal[f] else log_marginal[f]
    for k in range(len(posterior.mixture_weights)):
        probability = posterior.probabilities[k]
        for f in feature_indices:
            probability[f] = exp(probability[f] - log_marginal[f])
            total[f] += probability[f]
    for k in range(len(posterior.mixture_weights)):
        probability = posterior.probabilities[k]
        for f in feature_indices:
            probability[f] /= total[f]
    for f in feature_indices:
        log_marginal[f] += log(total[f])


@jit_inline_no_fma
def _match_moments(posterior: BlockPosterior, within: Floats, between: Floats) -> None:
    """Fill `variances` and the two matched precisions.

    `within` and `between` are scratch space for the two terms of the law of total variance over the components.
    """
    (score, information, rank), feature_indices = posterior.likelihood, range(len(within))
    mean_matched, variance_matched = posterior.mean_matched_precision, posterior.variance_matched_precision
    for f in feature_indices:
        within[f], between[f], mean_matched[f], variance_matched[f] = 0.0, 0.0, 0.0, math.inf
    for k in range(len(posterior.mixture_weights)):
        probability, precision, variance = posterior.probabilities[k], posterior.precisions[k], posterior.variances[k]
        for f in feature_indices:
            variance[f] = 1.0 / (information[f] + precision[f])
            within[f] += probability[f] * variance[f]
            mean_matched[f] += probability[f] * variance[f] * precision[f]
    for k in range(len(posterior.mixture_weights)):
        probability, precision, variance = posterior.probabilities[k], posterior.precisions[k], posterior.variances[k]
        for f in feature_indices:
            between[f] += probability[f] * (variance[f] - within[f]) ** 2
            variance_matched[f] = min(variance_matched[f], precision[f])
    for f in feature_indices:
        total_variance = within[f] + score[f] ** 2 / max(rank[f], 1.0) * between[f]
        mean_matched[f] = mean_matched[f] / within[f]
        variance_matched[f] = clip(1.0 / total_variance - information[f], variance_matched[f], math.inf)
