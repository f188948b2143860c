"""A normal approximation to the posterior of one regression, and the Laplace approximation to its marginal likelihood.

The solver supports only normal priors. So it first finds a mode under wide ones, and `compute_laplace_approximation`
recovers a normal likelihood from the information there. Each mixture prior is then replaced by the single normal that
gives the same posterior mean, and the solver finds the next mode.

With information H, the posterior mean is about H^-1 t from the mode, where t is the gradient of -log det H / 2. In the
scale, the part of t that comes from mu's block is the Cox-Reid adjustment (Cox and Reid 1987, J R Stat Soc B 49:1), and
the remainder corrects for skewness. This module calls all of t the Cox-Reid gradient. Kernels have no third
derivatives, so t is a finite difference.
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from perseo_cv.families import links
from perseo_cv.fitting.block_priors import BlockPriors, PriorBlock
from perseo_cv.fitting.normal_mixtures import BlockLikelihood, BlockPosterior, compute_log_marginal
from perseo_cv.fitting.objective import PenaltyArrays
from perseo_cv.fitting.regression import Regression, select_best_solution
from perseo_cv.fitting.solver import Solution
from perseo_cv.numerics.arrays import Bools, Floats, Ints
from perseo_cv.numerics.cholesky import invert_with_min_pivot
from perseo_cv.numerics.compile import jit_no_alloc
from perseo_cv.numerics.elementary import clip, exp, log

# The solver stops once a step is below this many squared posterior standard deviations, and takes that step.
_TOLERANCE = 0.3
_DIFFERENCE_STEP = 1e-3
# The normal approximation to a likelihood is trusted over this distance in a predictor, which bounds its maximiser.
_TRUST_RADIUS = 2.0
# The minimum information about the mean of mu's predictor, which has no prior.
_MIN_INFORMATION = 0.1
# Below this posterior variance of mu's predictor, its mean and its mode give total log-scores within 0.01 nats. It is
# not 1 / n for an integer n, which is the variance from n Poisson reads, so that rounding cannot decide the comparison.
_MIN_SKEWED_VARIANCE = 1 / 20.5
# The log ratio of the fitted to the least-squares standard deviation, below which only tied values can be the cause.
_COLLAPSED_LOG_SD_RATIO = -8.0


class PenalisedMode(NamedTuple):
    """A solution, with the normal prior under which it is the mode."""

    solution: Solution
    penalty: PenaltyArrays


class VarianceComponentSlopes(NamedTuple):
    """Derivatives in the mean of the scale's predictor and in each log variance, (n_features, n_components)."""

    cox_reid_gradient: Floats
    log_se_slope: Floats
    """The derivative of the log standard error of mu's predictor."""


class LaplaceApproximation(NamedTuple):
    """Laplace approximation at a mode: block posteriors and log marginal likelihood."""

    mode: PenalisedMode
    block_posteriors: list[BlockPosterior]
    slopes: VarianceComponentSlopes
    log_marginal: Floats
    """The log marginal likelihood without the kernel's constant, or NaN where the fit failed."""


class _ModeSummary(NamedTuple):
    distance: Floats  # (n_features, n_coefficients): from the prior's centre.
    information_ratio: Floats  # The factor by which mu's information changes as the scale is adjusted.
    log_marginal: Floats


class Posterior(NamedTuple):
    """A normal distribution of the coefficients. The first axis of every array is the feature."""

    theta: Floats
    converged: Bools
    information: Floats
    """The inverse of the covariance: the observed information, with `precision` added to its diagonal."""
    expansion_point: Floats
    """The coefficients at which `information` was evaluated, which are within a short step of `theta`."""
    precision: Floats
    log_se_slope: Floats
    log_marginal: Floats


@np.errstate(all="ignore")
def approximate_posterior(regression: Regression, priors: BlockPriors, exact_marginal: bool) -> Posterior:
    """Return the posterior. With `exact_marginal`, the marginal likelihood is recomputed at the last mode."""
    laplace = compute_laplace_approximation(regression, priors, find_initial_mode(regression, priors))
    solution, penalty = mode = find_next_mode(regression, priors, laplace)
    log_marginal = (
        compute_laplace_approximation(regression, priors, mode, laplace.slopes) if exact_marginal else laplace
    ).log_marginal
    precision = priors.expand_precisions([block.variance_matched_precision for block in laplace.block_posteriors])
    theta, _, converged, information, expansion_point, *_ = solution
    np.einsum("fii->fi", information)[:] += precision - penalty.precision
    if len(skewed := _find_skewed_features(regression, information, converged)):
        theta[skewed] += _compute_skew_correction(regression, expansion_point, information, precision, skewed)
        information[skewed], expansion_point[skewed] = (
            regression.compute_information(theta, precision, skewed)[skewed],
            theta[skewed],
        )
    log_se_slope = laplace.slopes.log_se_slope[:, 0] if priors.variance_component_columns else np.zeros(len(theta))
    return Posterior(theta, converged, information, expansion_point, precision, log_se_slope, log_marginal)


def find_initial_mode(regression: Regression, priors: BlockPriors) -> PenalisedMode:
    """Maximise under wide normal priors, so that an outlying feature is not shrunk to the prior's centre."""
    precisions = [block.precisions[_choose_initial_component(regression, block)] for block in priors.blocks]
    penalty = PenaltyArrays(priors.expand_precisions(precisions), priors.normal_penalty.centre.copy())
    scale = regression.likelihood.scale
    if scale and (j := priors.variance_component_columns.get(scale.name)) is not None:
        penalty.centre[:, j] += (
            min(priors.shrinkage, 1.0)
            * scale.widening
            * _count_interpolated_values(regression)
            / penalty.precision[:, j]
        )
    return PenalisedMode(regression.solve_from_cold_start(penalty, tolerance=_TOLERANCE, curvature=True), penalty)


def _choose_initial_component(regression: Regression, block: PriorBlock) -> int:
    """Return the index of the mixture component that `block` starts under: widest for effects, middle for a mean.

    A shape starts under its narrowest, because under a wide prior a heavy tail would put an unbounded spike on tied
    values. The scale's effects start under the middle one, because a few samples have a skewed likelihood, whose normal
    approximation far from the centre is inaccurate elsewhere.
    """
    role, middle = regression.get_parameter(block.parameter).role, len(block.precisions) // 2
    if block.term:
        return middle if role == "scale" else -1
    return 0 if role == "shape" else middle


def _count_interpolated_values(regression: Regression) -> Floats:
    """Return each feature's number of continuous values if mu has at least as many coefficients, and otherwise zero.

    Such values carry no information about the scale, which would collapse without the Cox-Reid gradient. That gradient
    then equals their number. A rounded count of zero only bounds `mu` from above, so it is not counted.
    """
    response, transform = regression.response, regression.transform
    if transform is None or transform.family_support.discrete:
        return np.zeros(len(response.z))
    n_values = response.n_finite_intervals if transform.rounded else response.n_values
    return np.where(n_values <= regression.bases["mu"].rank, n_values, 0.0)


def find_next_mode(regression: Regression, priors: BlockPriors, laplace: LaplaceApproximation) -> PenalisedMode:
    """Maximise under the normal priors that match the mixtures' posterior means, with the Cox-Reid gradient added."""
    precision, centre = (
        priors.expand_precisions([block.mean_matched_precision for block in laplace.block_posteriors]),
        priors.normal_penalty.centre.copy(),
    )
    j = list(priors.variance_component_columns.values())
    # A linear term only moves the centre of a normal prior.
    centre[:, j] += laplace.slopes.cox_reid_gradient / precision[:, j]
    penalty = PenaltyArrays(precision, centre)
    solve = partial(regression.solve, penalty=penalty, tolerance=_TOLERANCE, curvature=True)
    solution = solve(_extrapolate_mode(laplace.mode, penalty))
    if len(feature_indices := np.flatnonzero(~solution.converged)):
        solution = select_best_solution(solution, solve(laplace.mode.solution.theta, feature_indices=feature_indices))
    return PenalisedMode(
        solution._replace(converged=solution.converged & ~_has_collapsed_scale(regression, solution.theta)), penalty
    )


def _has_collapsed_scale(regression: Regression, theta: Floats) -> Bools:
    """Return whether a heavy tail has let the scale collapse onto tied values, where the likelihood is unbounded."""
    family, transform = regression.likelihood, regression.transform
    if not (family.scale and family.get_parameter_names("shape") and transform and not transform.data_support.discrete):
        return np.zeros(len(theta), bool)
    change = regression.compute_predictor_means(theta - regression.initial_theta)[family.scale.name]
    return family.scale.widening * change < _COLLAPSED_LOG_SD_RATIO


def _extrapolate_mode(previous: PenalisedMode, penalty: PenaltyArrays) -> Floats:
    """Take a Newton step under `penalty` from the `previous` mode, whose known derivatives save one evaluation."""
    theta, information = previous.solution.theta, previous.solution.information.copy()
    np.einsum("fii->fi", information)[:] += penalty.precision - previous.penalty.precision
    gradient = previous.penalty.precision * (theta - previous.penalty.centre) - penalty.precision * (
        theta - penalty.centre
    )
    return theta + _limit_step(np.einsum("fij,fj->fi", invert_information(information, penalty.precision)[0], gradient))


def _limit_step(step: Floats) -> Floats:
    """Shorten each feature's `step` so that it moves no coefficient by more than 1."""
    return step / np.maximum(np.abs(step).max(axis=1, keepdims=True), 1.0)


@np.errstate(all="ignore")
def compute_laplace_approximation(
    regression: Regression, priors: BlockPriors, mode: PenalisedMode, slopes: VarianceComponentSlopes | None = None
) -> LaplaceApproximation:
    """Combine the mixture priors with the normal approximation at `mode`. If `slopes` is None, compute them there."""
    (solution, penalty), centre = mode, priors.normal_penalty.centre
    theta, precision = solution.theta, penalty.precision
    variance, log_determinant = invert_information(_decouple_mu_effects(regression, solution.information), precision)
    slopes = slopes or _compute_cox_reid_slopes(regression, priors, mode, variance)
    component_columns = np.array(list(priors.variance_component_columns.values()), np.intp)
    summary = _ModeSummary(np.empty(theta.shape), *np.empty((2, len(theta))))
    _summarise_mode(mode, centre, variance, log_determinant, component_columns, slopes, summary)
    log_marginal, blocks = summary.log_marginal, []
    for block in priors.blocks:
        likelihood, columns = BlockLikelihood(*np.empty((3, len(theta)))), block.columns
        likelihood.rank[:] = block.rank
        _divide_by_prior(summary, variance, precision, columns.start, columns.stop, block.parameter == "mu", likelihood)
        blocks.append(BlockPosterior.from_likelihood(likelihood, block.precisions, block.mixture_weights))
        log_marginal += blocks[-1].log_marginal
    return LaplaceApproximation(mode, blocks, slopes, np.where(solution.converged, log_marginal, np.nan))


@jit_no_alloc
def _summarise_mode(
    mode: PenalisedMode,
    centre: Floats,
    variance: Floats,
    log_determinant: Floats,
    component_columns: Ints,
    slopes: VarianceComponentSlopes,
    summary: _ModeSummary,
) -> None:
    """Fill `summary` with the Laplace approximation under the normal priors, without the Cox-Reid and REML terms."""
    for f in range(len(centre)):
        theta, precision, adjusted_centre = mode.solution.theta[f], mode.penalty.precision[f], mode.penalty.centre[f]
        distance, twice_correction, log_ratio = summary.distance[f], -log_determinant[f], 0.0
        for j in range(len(theta)):
            distance[j] = theta[j] - centre[f, j]
            twice_correction += precision[j] * ((theta[j] - adjusted_centre[j]) ** 2 - distance[j] ** 2)
            twice_correction += log(precision[j] if precision[j] > 0.0 else 2 * math.pi)
        for k, j in enumerate(component_columns):
            # The blocks are evaluated where the remaining Cox-Reid gradient would move the scale, by at most 1.
            remaining_gradient = slopes.cox_reid_gradient[f, k] - precision[j] * (adjusted_centre[j] - centre[f, j])
            step = clip(variance[f, j, j] * remaining_gradient, -1.0, 1.0)
            for other_j in range(len(theta)):
                distance[other_j] += variance[f, j, other_j] * (step / variance[f, j, j])
            log_ratio -= 2.0 * slopes.log_se_slope[f, k] * step
        objective = mode.solution.objective[f] - mode.solution.reml_term[f]
        summary.log_marginal[f], summary.information_ratio[f] = objective + 0.5 * twice_correction, exp(log_ratio)


@jit_no_alloc
def _divide_by_prior(
    summary: _ModeSummary,
    variance: Floats,
    precision: Floats,
    start: int,
    stop: int,
    is_mu_block: bool,
    likelihood: BlockLikelihood,
) -> None:
    """Fill `likelihood` by dividing a block's marginal posterior, taken as spherical, by the solver's normal prior.

    That prior's contribution is also subtracted from `summary.log_marginal`.
    """
    for f in range(len(variance)):
        prior_precision, rank, squared_norm, trace = precision[f, start], likelihood.rank[f], 0.0, 0.0
        for j in range(start, stop):
            squared_norm, trace = squared_norm + summary.distance[f, j] ** 2, trace + variance[f, j, j]
        norm = summary.distance[f, start] if stop - start == 1 else math.sqrt(squared_norm)
        # A column of zeros has the prior's variance, and carries no information about the likelihood.
        information = rank / (trace - (stop - start - rank) / prior_precision) - prior_precision if rank > 0 else 0.0
        information = clip(information, prior_precision * abs(norm) / _TRUST_RADIUS, math.inf)
        factor = summary.information_ratio[f] if is_mu_block else 1.0
        likelihood.score[f], likelihood.information[f] = (
            factor * (information + prior_precision) * norm,
            factor * information,
        )
        summary.log_marginal[f] -= compute_log_marginal(likelihood, f, prior_precision)


def invert_information(information: Floats, precision: Floats) -> tuple[Floats, Floats]:
    """Return the inverse of `information`, which includes the prior's `precision`, and the log of its determinant.

    With heavy tails or zero inflation, the log-likelihood can be convex at the mode. It may cancel at most half of
    `precision`.
    """
    return invert_with_min_pivot(information, np.where(precision > 0, 0.5 * precision, _MIN_INFORMATION))


def _decouple_mu_effects(regression: Regression, information: Floats) -> Floats:
    """Return `information` with zeros between mu's effects and the other parameters.

    The expectation of those terms is about zero. Where a prior shrinks an effect far from its maximum-likelihood value
    they are large, and the normal approximation becomes so flat that its maximum is many nats too high.
    """
    if regression.transform is None:
        return information
    mu, decoupled = regression.blocks["mu"], information.copy()
    effect_columns, other_columns = slice(1, mu.stop), slice(mu.stop, None)
    decoupled[:, effect_columns, other_columns] = decoupled[:, other_columns, effect_columns] = 0.0
    return decoupled


def _compute_cox_reid_slopes(
    regression: Regression, priors: BlockPriors, mode: PenalisedMode, variance: Floats
) -> VarianceComponentSlopes:
    """Compute the Cox-Reid gradient and the slope of mu's log standard error, by finite differences.

    Both are clipped: a larger variance cannot add information about mu, and each coefficient contributes at most 1 to
    the gradient in a log standard deviation.
    """
    # Point masses have no mu, and no variance components either.
    solution, mu = mode.solution, regression.blocks.get("mu", slice(0, 0)).start
    # Undetected entries do not bound the scale from above, so a gradient beyond `n_values` would make it diverge.
    max_gradient = np.minimum(regression.rank, regression.response.n_values)
    gradients, log_se_slopes = np.zeros((2, len(variance), len(priors.variance_component_columns)))
    for k, (name, column) in enumerate(priors.variance_component_columns.items()):
        direction = _compute_cox_reid_direction(regression, mode, column)
        derivative = _differentiate_information(
            regression, solution.expansion_point, mode.penalty.precision, direction, solution.information
        )
        log_sd_slope = regression.get_parameter(name).widening or 1.0
        log_slopes = [
            np.einsum("fij,fij->f", variance, derivative),
            derivative[:, mu, mu] / solution.information[:, mu, mu],
        ]
        gradient, log_se_slope = np.fmax(-0.5 * np.array(log_slopes) / log_sd_slope, 0.0)
        gradients[:, k] = min(priors.shrinkage, 1.0) * log_sd_slope * np.fmin(gradient, max_gradient)
        log_se_slopes[:, k] = log_sd_slope * np.fmin(log_se_slope, 1.0)
    return VarianceComponentSlopes(gradients, log_se_slopes)


def _compute_cox_reid_direction(regression: Regression, mode: PenalisedMode, column: int) -> Floats:
    """Return the direction of the finite difference for a variance component: usually the unit vector of `column`.

    Where mu can separate a few rounded counts from the zeros, the likelihood is constant as the scale and the effects
    shrink together. The Cox-Reid gradient that prevents this collapse appears only along that ridge.
    """
    information, mu = mode.solution.information, regression.blocks["mu"]
    direction = np.zeros(mode.solution.theta.shape)
    direction[:, column] = 1.0
    if regression.transform and regression.transform.rounded:
        feature_indices = np.flatnonzero(_count_interpolated_values(regression))
        variance = invert_information(
            information[feature_indices, mu, mu], mode.penalty.precision[feature_indices, mu]
        )[0]
        direction[feature_indices, mu] = -np.einsum("fij,fj->fi", variance, information[feature_indices, mu, column])
    return direction


def _differentiate_information(
    regression: Regression,
    theta: Floats,
    precision: Floats,
    direction: Floats,
    information: Floats,
    feature_indices: Ints | None = None,
) -> Floats:
    """Return the forward difference of `information` along `direction`, for `feature_indices` or for all features."""
    derivative = regression.compute_information(theta + _DIFFERENCE_STEP * direction, precision, feature_indices)
    if feature_indices is not None:
        derivative, information = derivative[feature_indices], information[feature_indices]
    derivative -= information
    derivative *= 1 / _DIFFERENCE_STEP
    return derivative


def _find_skewed_features(regression: Regression, information: Floats, converged: Bools) -> Ints:
    """Return the indices of the features whose mu is so uncertain that skewness matters, as with a few small counts."""
    transform = regression.transform
    if transform is None or (
        regression.likelihood.get_parameter("mu").link == links.IDENTITY and not transform.rounded
    ):
        return np.empty(0, np.intp)
    mu = regression.blocks["mu"]
    variance = (regression.bases["mu"].is_active_column / np.einsum("fii->fi", information[:, mu, mu])).sum(axis=1)
    return np.flatnonzero(converged & (variance > _MIN_SKEWED_VARIANCE))


def _compute_skew_correction(
    regression: Regression, theta: Floats, information: Floats, precision: Floats, feature_indices: Ints
) -> Floats:
    """Return the posterior mean minus the mode, H^-1 t, for the component of t in the mean of mu's predictor."""
    mu, rank = regression.blocks["mu"].start, regression.rank[feature_indices]
    variance = invert_information(information[feature_indices], precision[feature_indices])[0]
    derivative = _differentiate_information(
        regression, theta, precision, np.eye(theta.shape[1])[mu], information, feature_indices
    )
    gradient = np.clip(np.nan_to_num(-0.5 * np.einsum("fij,fij->f", variance, derivative)), -rank, rank)
    return _limit_step(variance[:, mu] * gradient[:, None])
