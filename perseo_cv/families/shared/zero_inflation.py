"""Functions shared by the zero-inflated count families: y is a structural zero, or else follows a base family."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from perseo_cv.families.kernel import OUT, Block, Y, store
from perseo_cv.families.links import LOGIT
from perseo_cv.families.pilot import Pilot
from perseo_cv.families.record import Parameter, Prior
from perseo_cv.families.shared.shape_terms import count_less_equal, is_constant
from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.compile import jit_inline, jit_inline_ir
from perseo_cv.numerics.elementary import exp, log_near_one

# With w the posterior probability that y came from the base family: whether w > 1/2; the log probability, minus that of
# the base if w > 1/2; w; w (1 - w); and the first two derivatives in the log odds of a structural zero.
MixtureTerms = tuple[bool, float, float, float, float, float]


def create_inflation_parameter(name: str) -> Parameter:
    """Return the parameter for the probability of a structural zero."""
    return Parameter(name, LOGIT, bounds=(-30.0, 30.0), prior=Prior(-3.0, 2.0), role="inflation")


@jit_inline
def compute_mixture_terms(y: float, base_log_pmf: float, eta: float) -> MixtureTerms:
    """Return the mixture terms at `y`, from the base's log probability and `eta`, the log odds of a structural zero."""
    log_odds = base_log_pmf - eta if y == 0.0 else np.inf
    # The odds are of the less probable component, and `*_major` is the probability of the more probable one.
    prior_odds, posterior_odds = exp(-abs(eta)), exp(-abs(log_odds))
    prior_major, posterior_major = 1.0 / (1.0 + prior_odds), 1.0 / (1.0 + posterior_odds)
    log_major_weight = -(eta if eta > 0.0 else 0.0) if log_odds > 0.0 else (0.0 if eta > 0.0 else eta)
    log_remainder = log_major_weight + log_near_one(
        (1.0 + posterior_odds) * prior_major, (posterior_odds - prior_odds) * prior_major
    )
    w, p_structural = (
        (posterior_major, posterior_odds * posterior_major)
        if log_odds > 0.0
        else (posterior_odds * posterior_major, posterior_major)
    )
    w_variance = w * p_structural
    slope = p_structural - (prior_major if eta > 0.0 else prior_odds * prior_major)
    return log_odds > 0.0, log_remainder, w, w_variance, slope, w_variance - prior_odds * prior_major * prior_major


@jit_inline
def inflate_one_parameter(base: tuple[float, ...], mixture: MixtureTerms) -> tuple[float, ...]:
    """Return the zero-inflated kernel outputs, from the outputs `base` of a family with one parameter."""
    value, d_mu, d_mu_mu = base
    is_base_major, log_remainder, w, w_variance, slope, curvature = mixture
    value = (value if is_base_major else 0.0) + log_remainder
    return value, w * d_mu, slope, w * d_mu_mu + w_variance * d_mu * d_mu, -w_variance * d_mu, curvature


@jit_inline
def inflate_two_parameters(base: tuple[float, ...], mixture: MixtureTerms) -> tuple[float, ...]:
    """Return the zero-inflated kernel outputs, from the outputs `base` of a family with two parameters."""
    value, d_mu, d_sigma, d_mu_mu, d_mu_sigma, d_sigma_sigma = base
    is_base_major, log_remainder, w, w_variance, slope, curvature = mixture
    return (
        (value if is_base_major else 0.0) + log_remainder,
        w * d_mu,
        w * d_sigma,
        slope,
        w * d_mu_mu + w_variance * d_mu * d_mu,
        w * d_mu_sigma + w_variance * d_mu * d_sigma,
        w * d_sigma_sigma + w_variance * d_sigma * d_sigma,
        -w_variance * d_mu,
        -w_variance * d_sigma,
        curvature,
    )


@jit_inline_ir
def inflate_block(
    block: Block, n: int, row: int, load_outputs: Callable[..., Any], inflate: Callable[..., Any]
) -> None:
    """Replace the base family's outputs in `block`, which `load_outputs` reads, by the zero-inflated outputs.

    `row` is the offset of the log odds of a structural zero. The mixture terms are the same for all positive counts, so
    they are computed once if the block has no zeros and that row is constant.
    """
    if is_constant(block, row, n) and count_less_equal(block, Y, n, 0.0) == 0:
        mixture = compute_mixture_terms(1.0, 0.0, block[row])
        for i in range(n):
            store(block, i, inflate(load_outputs(block, i), mixture))
    else:
        for i in range(n):
            base = load_outputs(block, i)
            store(block, i, inflate(base, compute_mixture_terms(block[Y + i], block[OUT + i], block[row + i])))


def estimate_min_probability(pilot: Pilot) -> Floats:
    """Return the approximate estimate, under the weak prior, of the probability of an event that was never observed."""
    return 0.4 * np.minimum(pilot.single_sample_weight, 0.1)


def estimate_start(pilot: Pilot, *, dispersed: bool) -> tuple[Floats, Floats, Floats]:
    """Return starting values (log mean, log dispersion, logit of the structural zero probability).

    They approximately match the mean, the variance and the proportion of zeros. In sparse data, overdispersion and zero
    inflation explain the same zeros, and the penalised fit favours overdispersion. The iteration therefore approaches
    the probability from below, stops early if the base is `dispersed`, and is damped by two positive pseudo-counts.
    """

    def match_base_moments(p_structural: Floats) -> tuple[Floats, Floats]:
        dispersion = (1 + pilot.dispersion) * (1 - p_structural) - 1
        return pilot.mean_y / (1 - p_structural), np.maximum(dispersion, 0.3 * np.minimum(pilot.dispersion, 1.0))

    p_structural, damping = estimate_min_probability(pilot), 2 * pilot.single_sample_weight
    min_probability = np.maximum(p_structural, 0.05 * pilot.zero_fraction)
    for _ in range(2 if dispersed else 6):
        mean, dispersion = match_base_moments(p_structural)
        base_p_zero = np.exp(-np.log1p(dispersion * mean) / dispersion if dispersed else -mean)
        excess_zeros = pilot.zero_fraction - base_p_zero
        p_structural = np.clip(excess_zeros / (1 - base_p_zero + damping * base_p_zero), min_probability, 0.99)
    return (
        pilot.log_mean - np.log1p(-p_structural),
        np.log(match_base_moments(p_structural)[1]),
        special.logit(p_structural),
    )


def inflate_tails(base_tails: tuple[Floats, Floats], p_structural: Floats) -> tuple[Floats, Floats]:
    """Return the zero-inflated (cdf, sf), from those of the base and the probability of a structural zero."""
    return p_structural + (1 - p_structural) * base_tails[0], (1 - p_structural) * base_tails[1]
