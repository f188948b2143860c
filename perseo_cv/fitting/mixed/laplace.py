"""The objective of a model with random effects u, which are integrated out by the Laplace approximation.

With l the log-likelihood, Z the effects' columns and P their prior precisions, the conditional modes of u maximise
h = l - u'Pu / 2. The negative Hessian of h in u is H = Z'WZ + P, and the objective is h - log det(H / P) / 2, as in
lme4 and glmmTMB. The solver's coefficients are the fixed effects and the log variance of each term. H is sparse, so
the time of an evaluation is linear in the number of groups.

A heavy tail or zero inflation can make an entry of W negative, and the determinant could then vanish. So in the
determinant such entries are set to zero. The effects of an absorbed factor are maximised over and not integrated, so
its objective has no determinant.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from perseo_cv.fitting.objective import (
    PenaltyArrays,
    Problem,
    SolverState,
    evaluate_objective,
    get_feature_row,
    get_hessian_index_inline,
    get_hessian_row,
)
from perseo_cv.fitting.reml import RemlTerm
from perseo_cv.numerics.arrays import Floats, Ints, as_flat_view
from perseo_cv.numerics.compile import jit_inline, jit_inline_ir, jit_reduction, jit_subroutine
from perseo_cv.numerics.elementary import clip, log
from perseo_cv.numerics.sparse_cholesky import (
    CholeskyPattern,
    HybridSparseMatrix,
    compute_dot_product,
    compute_selected_inverse,
    factorise_ldl,
    fill_zeros,
    multiply_transposed,
    multiply_vector,
    solve_ldl,
)

# The tolerance of the modes, in squared posterior standard deviations. Finite differences of the information need it.
_MODE_TOLERANCE = 1e-12
_MAX_MODE_ITERATIONS = 60
# A search that ends further than this from the mode has failed, and the Laplace approximation there has no meaning.
_STALLED_MODE_TOLERANCE = 1.0
_DIFFERENCE_STEP = 1e-6
# Where the log-likelihood is convex, it may cancel all but this fraction of the effects' prior precision.
_MIN_PRECISION_FRACTION = 0.01


class EffectStructure(NamedTuple):
    """The fixed inputs of the random terms. Term t has the effects from `block_edges[t]` to `block_edges[t + 1]`."""

    block_edges: Ints
    predictor_indices: Ints  # By effect: the index of the predictor that it enters.
    columns: HybridSparseMatrix  # Z', with the samples of all predictors concatenated.
    triangle: CholeskyPattern  # The sparsity pattern of H and its Cholesky factor.
    column_products: HybridSparseMatrix
    """For each entry of `triangle`, the product of its two columns of Z, with all second derivatives concatenated."""
    is_integrated: bool


class EffectModes(NamedTuple):
    """The conditional modes of the random effects at `theta`. The first axis of every array is the feature."""

    theta: Floats
    effects: Floats
    slopes: Floats  # (n_features, n_coefficients, n_effects): minus the derivative of the modes in each coefficient.
    covariances: Floats  # The entries of the inverse of H in the sparsity pattern.
    skew_correction: Floats  # The effects' posterior means minus their modes.
    log_determinant: Floats  # (n_features, 1), of H / P.

    @classmethod
    def from_starting_values(cls, structure: EffectStructure, theta: Floats, effects: Floats) -> Self:
        n_features, n_effects = effects.shape
        return cls(
            theta=theta.copy(),
            effects=effects.copy(),
            slopes=np.zeros((n_features, theta.shape[1], n_effects)),
            covariances=np.zeros((n_features, len(structure.triangle.rows))),
            skew_correction=np.zeros((n_features, n_effects)),
            log_determinant=np.zeros((n_features, 1)),
        )


class MixedWorkspace(NamedTuple):
    """The additional inputs and buffers that the solver needs for a model with random effects."""

    structure: EffectStructure
    accepted_modes: EffectModes
    """At each feature's last accepted coefficients. They are the starting values of the next search."""
    trial_modes: EffectModes
    """At the coefficients being evaluated, for one feature."""
    effect_scratch: Floats  # (4, n_effects): the effects' precisions, trial values, gradient and step.
    cholesky_factor: Floats  # Of H.
    cross_information: Floats  # (n_coefficients, n_effects): minus the mixed second derivatives of h.
    shifts: Floats  # (n_predictors, n_samples): Zu.
    outputs: Floats  # (2, n_outputs, n_samples): the kernel's weighted derivatives, at Zu and at a perturbed Zu.
    log_determinant_gradient: Floats  # (n_predictors, n_samples): that of -log det H / 2 in each sample's predictors.
    sample_scratch: Floats  # (n_second_derivatives, n_samples)
    entry_scratch: Floats  # By entry of the triangle.
    scratch_state: SolverState

    @classmethod
    def allocate(cls, structure: EffectStructure, accepted_modes: EffectModes, problem: Problem) -> Self:
        _, n_coefficients, n_effects = accepted_modes.slopes.shape
        n_predictors, n_samples = len(problem.has_offset), problem.y.shape[1]
        n_second_derivatives = n_predictors * (n_predictors + 1) // 2
        return cls(
            structure,
            accepted_modes,
            EffectModes.from_starting_values(structure, np.zeros((1, n_coefficients)), np.zeros((1, n_effects))),
            effect_scratch=np.zeros((4, n_effects)),
            cholesky_factor=np.zeros(len(structure.triangle.rows)),
            cross_information=np.zeros((n_coefficients, n_effects)),
            shifts=np.zeros((n_predictors, n_samples)),
            outputs=np.zeros((2, 1 + n_predictors + n_second_derivatives, n_samples)),
            log_determinant_gradient=np.zeros((n_predictors, n_samples)),
            sample_scratch=np.zeros((n_second_derivatives, n_samples)),
            entry_scratch=np.zeros(len(structure.triangle.rows)),
            scratch_state=SolverState.allocate(n_predictors, n_coefficients, math.inf),
        )


@jit_subroutine
def evaluate_marginal_objective(
    problem: Problem,
    penalty: PenaltyArrays,
    feature_index: int,
    theta: Floats,
    state: SolverState,
    workspace: MixedWorkspace,
) -> tuple[float, bool]:
    """Return the objective at `theta`, and whether it may be non-smooth there. Write its derivatives to `state`."""
    objective, is_clipped = _find_modes(problem, penalty, feature_index, theta, state, workspace)
    if not math.isfinite(objective):
        return -math.inf, is_clipped
    # The REML term affects the modes, but is excluded from the determinant.
    _add_reml_derivatives(problem.reml, feature_index, workspace, -1.0)
    _profile_out_effects(problem, feature_index, state, workspace)
    structure, modes, precision = workspace.structure, workspace.trial_modes, workspace.effect_scratch[0]
    is_convex = _is_convex_anywhere(workspace)
    if is_convex or structure.predictor_indices[0] != structure.predictor_indices[-1] or len(problem.reml.log_sd_slope):
        _factorise_information(workspace, True)
    log_determinant = modes.log_determinant[0, 0] = _compute_log_determinant(
        structure.triangle, workspace.cholesky_factor, precision
    )
    if not structure.is_integrated:
        return objective, is_clipped
    compute_selected_inverse(structure.triangle, workspace.cholesky_factor, modes.covariances[0])
    _add_log_variance_derivatives(state, workspace)
    _add_log_determinant_gradient(problem, penalty, feature_index, theta, state, workspace)
    return objective - 0.5 * log_determinant, is_clipped or is_convex


@jit_reduction
def _compute_log_determinant(triangle: CholeskyPattern, cholesky_factor: Floats, precision: Floats) -> float:
    """Return log det(H / P)."""
    total = 0.0
    for effect in range(len(precision)):
        total += log(cholesky_factor[triangle.column_starts[effect]] / precision[effect])
    return total


@jit_inline
def accept_trial_modes(workspace: MixedWorkspace, feature_index: int, theta: Floats) -> None:
    """Store the trial modes as the feature's accepted modes at `theta`."""
    accepted, trial = workspace.accepted_modes, workspace.trial_modes
    _copy_vector(theta, accepted.theta[feature_index])
    _copy_vector(trial.effects[0], accepted.effects[feature_index])
    _copy_vector(trial.covariances[0], accepted.covariances[feature_index])
    _copy_vector(trial.skew_correction[0], accepted.skew_correction[feature_index])
    _copy_vector(trial.log_determinant[0], accepted.log_determinant[feature_index])
    for j in range(len(theta)):
        _copy_vector(trial.slopes[0, j], accepted.slopes[feature_index, j])


@jit_inline
def _copy_vector(source: Floats, target: Floats) -> None:
    for i in range(len(source)):
        target[i] = source[i]


@jit_inline_ir
def _get_diagonal_row(packed_rows: Floats, k: int) -> Floats:
    """Return the row for the pair of predictors (`k`, `k`), from rows in the order of the second derivatives."""
    return packed_rows[get_hessian_index_inline(k, k)]


@jit_subroutine
def _evaluate_conditional_objective(
    problem: Problem,
    penalty: PenaltyArrays,
    feature_index: int,
    theta: Floats,
    state: SolverState,
    shifts: Floats,
    outputs: Floats,
) -> tuple[float, bool]:
    """Call `evaluate_objective` with `shifts` added to the predictors, and store its derivatives in `outputs`."""
    return evaluate_objective(problem, penalty, feature_index, theta, state, (shifts, outputs))


@jit_inline
def _find_modes(
    problem: Problem,
    penalty: PenaltyArrays,
    feature_index: int,
    theta: Floats,
    state: SolverState,
    workspace: MixedWorkspace,
) -> tuple[float, bool]:
    """Maximise h by Newton's method, starting from a linear extrapolation of the accepted modes to `theta`.

    Return the maximum, or -inf if the search fails, and whether a predictor is clipped at a bound.
    """
    structure, accepted, effects = workspace.structure, workspace.accepted_modes, workspace.trial_modes.effects[0]
    scratch = workspace.effect_scratch
    precision, trial_effects, gradient, step = scratch[0], scratch[1], scratch[2], scratch[3]
    edges, max_step = structure.block_edges, get_feature_row(problem.max_step, feature_index)
    for term in range(len(edges) - 1):
        term_precision = math.exp(-theta[len(theta) - len(edges) + 1 + term])
        for effect in range(edges[term], edges[term + 1]):
            precision[effect] = term_precision
    _copy_vector(accepted.effects[feature_index], effects)
    fill_zeros(step)
    for j in range(len(theta)):
        change = clip(theta[j] - accepted.theta[feature_index, j], -1.0, 1.0)
        for effect in range(len(step)):
            step[effect] -= change * accepted.slopes[feature_index, j, effect]
    objective, decrement, step_length, is_clipped = -math.inf, math.inf, 1.0, False
    for _ in range(_MAX_MODE_ITERATIONS):
        # The limit applies to the extrapolation too, because the slopes are arbitrarily large where H is near singular.
        for effect in range(len(trial_effects)):
            step_limit = max_step[structure.predictor_indices[effect]]
            trial_effects[effect] = effects[effect] + clip(step_length * step[effect], -step_limit, step_limit)
        multiply_transposed(structure.columns, trial_effects, as_flat_view(workspace.shifts))
        trial_objective, is_clipped = _evaluate_conditional_objective(
            problem, penalty, feature_index, theta, state, workspace.shifts, workspace.outputs[0]
        )
        _add_reml_derivatives(problem.reml, feature_index, workspace, 1.0)
        for effect in range(len(trial_effects)):
            trial_objective -= 0.5 * precision[effect] * trial_effects[effect] ** 2
        if trial_objective > objective - 1e-10 - 1e-14 * abs(objective):
            objective, step_length = trial_objective, 1.0
            _copy_vector(trial_effects, effects)
            multiply_vector(structure.columns, as_flat_view(workspace.outputs[0, 1:]), gradient)
            for effect in range(len(trial_effects)):
                gradient[effect] -= precision[effect] * effects[effect]
            _factorise_information(workspace, False)
            _copy_vector(gradient, step)
            solve_ldl(structure.triangle, workspace.cholesky_factor, step)
            decrement = compute_dot_product(step, gradient)
            if not decrement > _MODE_TOLERANCE:
                break
        elif objective == -math.inf:
            break
        else:
            step_length *= 0.5
    return (objective if decrement < _STALLED_MODE_TOLERANCE else -math.inf), is_clipped


@jit_inline
def _add_reml_derivatives(reml: RemlTerm, feature_index: int, workspace: MixedWorkspace, sign: float) -> None:
    """Add `sign` times the REML term's gradient and Hessian diagonal, by sample, to the kernel's derivatives."""
    k, leverage = reml.scale_index, reml.sample_scratch[0]
    scores, curvatures = workspace.outputs[0, 1 + k], workspace.outputs[0, get_hessian_row(len(workspace.shifts), k, k)]
    for i in range(len(leverage)):
        log_sd_slope = reml.log_sd_slope[feature_index]
        scores[i] += sign * log_sd_slope * leverage[i]
        curvatures[i] -= sign * 2.0 * log_sd_slope**2 * leverage[i] * (1.0 - leverage[i])


@jit_inline
def _is_convex_anywhere(workspace: MixedWorkspace) -> bool:
    """Return whether any sample has a positive second derivative in a predictor with random effects."""
    is_convex = False
    for k in range(len(workspace.shifts)):
        curvatures = workspace.outputs[0, get_hessian_row(len(workspace.shifts), k, k)]
        for i in range(len(curvatures) if _has_effects(workspace.structure, k) else 0):
            is_convex |= curvatures[i] > 0.0
    return is_convex


@jit_subroutine
def _factorise_information(workspace: MixedWorkspace, concave_part_only: bool) -> None:
    """Compute the Cholesky factor of H.

    `concave_part_only` omits the negative entries of W, and the terms between predictors, whose expectation is about 0.
    """
    structure, precision, n_predictors = workspace.structure, workspace.effect_scratch[0], len(workspace.shifts)
    curvatures = as_flat_view(workspace.outputs[0, 1 + n_predictors :])
    if concave_part_only:
        curvatures = as_flat_view(workspace.sample_scratch)
        fill_zeros(curvatures)
        for k in range(n_predictors):
            unclipped = workspace.outputs[0, get_hessian_row(n_predictors, k, k)]
            clipped = _get_diagonal_row(workspace.sample_scratch, k)
            for i in range(len(unclipped)):
                clipped[i] = min(unclipped[i], 0.0)
    multiply_vector(structure.column_products, curvatures, workspace.cholesky_factor)
    for entry in range(len(workspace.cholesky_factor)):
        workspace.cholesky_factor[entry] = -workspace.cholesky_factor[entry]
    for j in range(len(precision)):
        workspace.cholesky_factor[structure.triangle.column_starts[j]] += precision[j]
    factorise_ldl(structure.triangle, workspace.cholesky_factor, precision, _MIN_PRECISION_FRACTION)


@jit_inline
def _profile_out_effects(problem: Problem, feature_index: int, state: SolverState, workspace: MixedWorkspace) -> None:
    """Compute the slopes of the modes, and replace the information with its Schur complement over the effects.

    Among the log variances and the coefficients of predictors without random terms, the determinant cancels half of the
    correction. For normal values this is the average information of Gilmour, Thompson and Cullis (1995, Biometrics
    51:1440).
    """
    structure, cross_information = workspace.structure, workspace.cross_information
    slopes, weights = workspace.trial_modes.slopes[0], workspace.sample_scratch
    columns, n_predictors = problem.columns[problem.pattern[feature_index]], len(workspace.shifts)
    effect_edges, coefficient_edges = structure.block_edges, problem.block_edges
    for k in range(len(problem.bounds)):
        for j in range(coefficient_edges[k], coefficient_edges[k + 1]):
            if k < n_predictors:
                for effect_k in range(n_predictors):
                    curvatures = workspace.outputs[0, get_hessian_row(n_predictors, max(effect_k, k), min(effect_k, k))]
                    for i in range(len(curvatures) if _has_effects(structure, effect_k) else 0):
                        weights[effect_k, i] = -curvatures[i] * columns[j, i]
                multiply_vector(structure.columns, as_flat_view(weights), cross_information[j])
            else:
                fill_zeros(cross_information[j])
                for effect in range(effect_edges[k - n_predictors], effect_edges[k - n_predictors + 1]):
                    penalty_gradient = workspace.effect_scratch[0, effect] * workspace.trial_modes.effects[0, effect]
                    cross_information[j, effect] = -penalty_gradient if structure.is_integrated else 0.0
            _copy_vector(cross_information[j], slopes[j])
            solve_ldl(structure.triangle, workspace.cholesky_factor, slopes[j])
            # The effects' remaining gradient is tiny, but so is the information about an absorbed intercept.
            state.gradient[j] -= compute_dot_product(slopes[j], workspace.effect_scratch[2])
            for other_k in range(k + 1):
                is_full = _has_effects(structure, k) or _has_effects(structure, other_k) or not structure.is_integrated
                for other_j in range(coefficient_edges[other_k], min(coefficient_edges[other_k + 1], j + 1)):
                    fraction = 1.0 if is_full else 0.5
                    correction = compute_dot_product(cross_information[j], slopes[other_j])
                    state.information[j, other_j] -= fraction * correction


@jit_inline
def _has_effects(structure: EffectStructure, k: int) -> bool:
    """Return whether any random term enters predictor `k`."""
    has_effects = False
    for term in range(len(structure.block_edges) - 1):
        has_effects |= structure.predictor_indices[structure.block_edges[term]] == k
    return has_effects


@jit_inline
def _add_log_variance_derivatives(state: SolverState, workspace: MixedWorkspace) -> None:
    """Add the gradient and the information in the log variances to `state`.

    As a variance tends to zero, so does its average information, while the true information tends to minus the slope.
    """
    structure, modes, edges = workspace.structure, workspace.trial_modes, workspace.structure.block_edges
    for term in range(len(edges) - 1):
        sum_of_squares = df = sum_of_squared_reliabilities = 0.0
        for effect in range(edges[term], edges[term + 1]):
            precision = workspace.effect_scratch[0, effect]
            reliability = 1.0 - precision * modes.covariances[0, structure.triangle.column_starts[effect]]
            sum_of_squares += precision * modes.effects[0, effect] ** 2
            df, sum_of_squared_reliabilities = df + reliability, sum_of_squared_reliabilities + reliability**2
        j, slope = len(state.gradient) - len(edges) + 1 + term, 0.5 * (sum_of_squares - df)
        state.gradient[j] += slope
        state.information[j, j] += 0.5 * sum_of_squares + (
            -slope * (1.0 - sum_of_squared_reliabilities / df) if slope < 0.0 else 0.0
        )


@jit_inline
def _add_log_determinant_gradient(
    problem: Problem,
    penalty: PenaltyArrays,
    feature_index: int,
    theta: Floats,
    state: SolverState,
    workspace: MixedWorkspace,
) -> None:
    """Add the gradient of -log det H / 2 through W, and compute the skew correction of the modes.

    Kernels have no third derivatives, so those are finite differences of the second.
    """
    structure, modes, entries = workspace.structure, workspace.trial_modes, workspace.entry_scratch
    eta_gradients = workspace.log_determinant_gradient
    n_predictors, skew_correction = len(workspace.shifts), workspace.trial_modes.skew_correction[0]
    for entry in range(len(entries)):
        entries[entry] = 2.0 * modes.covariances[0, entry]
    for j in range(len(skew_correction)):
        entries[structure.triangle.column_starts[j]] *= 0.5
    multiply_transposed(structure.column_products, entries, as_flat_view(workspace.sample_scratch))
    fill_zeros(as_flat_view(eta_gradients))
    for effect_k in range(n_predictors):
        if not _has_effects(structure, effect_k):
            continue
        variance = _get_diagonal_row(workspace.sample_scratch, effect_k)
        shifts = workspace.shifts[effect_k]
        curvatures = workspace.outputs[0, get_hessian_row(n_predictors, effect_k, effect_k)]
        for i in range(len(shifts)):
            shifts[i] += _DIFFERENCE_STEP
        _evaluate_conditional_objective(
            problem, penalty, feature_index, theta, workspace.scratch_state, workspace.shifts, workspace.outputs[1]
        )
        for i in range(len(shifts)):
            shifts[i] -= _DIFFERENCE_STEP
            variance[i] *= 0.5 / _DIFFERENCE_STEP if curvatures[i] < 0.0 else 0.0
        for k in range(n_predictors):
            row = get_hessian_row(n_predictors, max(effect_k, k), min(effect_k, k))
            unperturbed, perturbed = workspace.outputs[0, row], workspace.outputs[1, row]
            eta_gradient = eta_gradients[k]
            for i in range(len(shifts)):
                eta_gradient[i] += variance[i] * (perturbed[i] - unperturbed[i])
    multiply_vector(structure.columns, as_flat_view(eta_gradients), skew_correction)
    for k in range(len(problem.bounds)):
        for j in range(problem.block_edges[k], problem.block_edges[k + 1]):
            state.gradient[j] -= compute_dot_product(modes.slopes[0, j], skew_correction)
            if k < n_predictors:
                state.gradient[j] += compute_dot_product(
                    problem.columns[problem.pattern[feature_index], j], eta_gradients[k]
                )
    solve_ldl(structure.triangle, workspace.cholesky_factor, skew_correction)
