"""The Newton solver for all families. It uses only a kernel's derivatives, and has no case for any named family."""

import math
from typing import NamedTuple

import numpy as np

from perseo_cv.fitting.mixed.laplace import MixedWorkspace, accept_trial_modes, evaluate_marginal_objective
from perseo_cv.fitting.objective import PenaltyArrays, Problem, SolverState, evaluate_objective, get_feature_row
from perseo_cv.numerics.arrays import Bools, Floats, Ints
from perseo_cv.numerics.cholesky import solve_newton_step
from perseo_cv.numerics.compile import jit_inline, jit_no_alloc
from perseo_cv.numerics.elementary import clip
from perseo_cv.numerics.simd import LANES

MAX_ITERATIONS = 300
MAX_HALVINGS = 30
# The tolerance of the Newton decrement, gradient @ step, which is twice the predicted gain of a step. Taking that last
# step leaves an error of about its square.
TOLERANCE = 1e-6
# A fit whose line search fails, or that moves slowly along a ridge, has converged if its decrement is below this.
STALLED_TOLERANCE = 2e-3
# The gradient vanishes at a bound, so a fit cannot return from one. A jump therefore goes all the way to the bound only
# if the decrement is below _SMALL_DECREMENT, and is otherwise limited to _MAX_JUMP.
_SMALL_DECREMENT = 0.01
_MAX_JUMP = 5.0
# With random effects the information is approximate, and a convex log-likelihood gives the objective kinks and small
# discontinuities. Such a fit has converged once a step gains less than this, or this many halvings find no gain.
_NONSMOOTH_MIN_GAIN = 1e-4
_NONSMOOTH_MAX_HALVINGS = 8


class Solution(NamedTuple):
    """The solver's result. The first axis of every array is the feature."""

    theta: Floats
    objective: Floats
    """The penalised log-likelihood, without the kernel's constant."""
    converged: Bools
    information: Floats
    """The negative Hessian, (n_features, n_coefficients, n_coefficients). It is empty unless `curvature=True`."""
    expansion_point: Floats
    """The coefficients at which `information` was evaluated: `theta` before the last step."""
    reml_term: Floats
    """The REML term at `expansion_point`, which is included in `objective`."""
    effects: Floats
    """The conditional modes of the random effects at `expansion_point`, (n_features, n_effects)."""


def maximise_objective(
    problem: Problem,
    penalty: PenaltyArrays,
    start: Floats,
    feature_indices: Ints | None = None,
    workspace: MixedWorkspace | None = None,
    *,
    tolerance: float = TOLERANCE,
    curvature: bool = False,
) -> Solution:
    """Maximise from `start`, (n_features, n_coefficients). Features not in `feature_indices` stay there, unconverged.

    A model with random effects needs `workspace`. With `curvature`, the solution includes the information. An infinite
    `tolerance` takes no step, and so evaluates the objective and the information at `start`.
    """
    n_features, n_coefficients = start.shape
    sample_arrays = (problem.y, problem.trials_or_width, problem.weight, problem.offset, problem.columns)
    assert {array.shape[-1] for array in sample_arrays} == {problem.y.shape[1] // LANES * LANES}
    information = np.zeros((n_features, n_coefficients * curvature, n_coefficients * curvature))
    objective, converged = np.full(n_features, -np.inf), np.zeros(n_features, bool)
    effects = np.zeros((n_features, 0))
    solution = Solution(start.copy(), objective, converged, information, start.copy(), np.zeros(n_features), effects)
    state = SolverState.allocate(len(problem.has_offset), n_coefficients, tolerance)
    _maximise_features(
        problem,
        penalty,
        np.arange(n_features) if feature_indices is None else feature_indices,
        state,
        solution,
        workspace,
    )
    return solution if workspace is None else solution._replace(effects=workspace.accepted_modes.effects.copy())


@jit_no_alloc
def _maximise_features(
    problem: Problem,
    penalty: PenaltyArrays,
    feature_indices: Ints,
    state: SolverState,
    solution: Solution,
    workspace: MixedWorkspace | None,
) -> None:
    for feature_index in feature_indices:
        solution.objective[feature_index], solution.converged[feature_index] = _maximise_feature(
            problem, penalty, feature_index, solution, state, workspace
        )


@jit_inline
def _maximise_feature(
    problem: Problem,
    penalty: PenaltyArrays,
    feature_index: int,
    solution: Solution,
    state: SolverState,
    workspace: MixedWorkspace | None,
) -> tuple[float, bool]:
    """Run Newton's method with step halving on one feature. Return the objective and whether it converged."""
    theta, information = solution.theta[feature_index], solution.information[feature_index]
    objective, decrement, step_length = -math.inf, math.inf, 0.0
    iterations = halvings = 0
    may_jump, jumped = True, False
    for j in range(len(theta)):
        state.step[j] = 0.0
    _propose_step(problem, theta, step_length, state)
    while True:
        if workspace is None:
            trial_objective, is_nonsmooth = evaluate_objective(
                problem, penalty, feature_index, state.trial_theta, state, None
            )
        else:
            trial_objective, is_nonsmooth = evaluate_marginal_objective(
                problem, penalty, feature_index, state.trial_theta, state, workspace
            )
        # Near the optimum, the gain is smaller than the rounding error of the sum.
        if trial_objective > objective - 1e-10 - 1e-14 * abs(objective):
            gain, objective, iterations, halvings = trial_objective - objective, trial_objective, iterations + 1, 0
            for j in range(len(theta)):
                theta[j] = solution.expansion_point[feature_index, j] = state.trial_theta[j]
            for j in range(len(information)):
                for other_j in range(j + 1):
                    information[j, other_j] = information[other_j, j] = state.information[j, other_j]
            solution.reml_term[feature_index] = problem.reml.value[0]
            if workspace is not None:
                accept_trial_modes(workspace, feature_index, theta)
            if state.tolerance == math.inf:
                return objective, True
            _apply_active_bounds(problem, theta, state)
            decrement, is_concave = solve_newton_step(state.information, state.gradient, state.step)
            if decrement < state.tolerance and is_concave:
                return objective + 0.5 * decrement * _try_final_step(problem, theta, state), True
            if (
                workspace is not None
                and gain < (_NONSMOOTH_MIN_GAIN if is_nonsmooth else 0.01 * state.tolerance)
                and decrement < 1.0
            ):
                return objective, True
            if iterations == MAX_ITERATIONS or not math.isfinite(decrement):
                return objective, decrement < STALLED_TOLERANCE
            step_length = _limit_step_length(problem, feature_index, theta, state.step)
        elif iterations == 0 or halvings >= (
            _NONSMOOTH_MAX_HALVINGS if workspace is not None and is_nonsmooth else MAX_HALVINGS
        ):
            # Clipping a predictor with covariates at its bound makes a kink, where the gradient never vanishes.
            return objective, iterations > 0 and (is_nonsmooth or decrement < STALLED_TOLERANCE)
        elif jumped:
            may_jump = False
        else:
            step_length, halvings = 0.5 * step_length, halvings + 1
        _propose_step(problem, theta, step_length, state)
        max_distance = math.inf if decrement < _SMALL_DECREMENT else _MAX_JUMP
        jumped = (
            may_jump
            and halvings == 0
            and decrement < 1.0
            and _try_jump_to_bounds(problem, penalty, feature_index, max_distance, state)
        )


@jit_inline
def _propose_step(problem: Problem, theta: Floats, step_length: float, state: SolverState) -> None:
    """Set `state.trial_theta` to `theta` + `step_length` `state.step`, projected onto the box constraints."""
    for j in range(len(theta)):
        state.trial_theta[j] = theta[j] + step_length * state.step[j]
    for k in range(len(problem.bounds)):
        if problem.is_box_constrained[k]:
            j = problem.block_edges[k]
            state.trial_theta[j] = clip(state.trial_theta[j], problem.bounds[k, 0], problem.bounds[k, 1])


@jit_inline
def _try_final_step(problem: Problem, theta: Floats, state: SolverState) -> bool:
    """Take the last step without evaluating it, if it is short and within bounds, and return whether it was taken.

    A long step could leave a flat ridge of the objective.
    """
    _propose_step(problem, theta, 1.0, state)
    for j in range(len(theta)):
        if state.step[j] ** 2 > 4.0 * state.tolerance or state.trial_theta[j] != theta[j] + state.step[j]:
            return False
    for j in range(len(theta)):
        theta[j] = state.trial_theta[j]
    return True


@jit_inline
def _apply_active_bounds(problem: Problem, theta: Floats, state: SolverState) -> None:
    """Remove from the Newton system each coefficient that is at a bound with its gradient pointing outwards."""
    for k in range(len(problem.bounds)):
        j = problem.block_edges[k]
        is_at_lower, is_at_upper = theta[j] <= problem.bounds[k, 0], theta[j] >= problem.bounds[k, 1]
        if problem.is_box_constrained[k] and (is_at_lower if state.gradient[j] < 0.0 else is_at_upper):
            for other_j in range(len(theta)):
                state.information[j, other_j] = state.information[other_j, j] = 0.0
            state.gradient[j], state.information[j, j] = 0.0, 1.0


@jit_inline
def _limit_step_length(problem: Problem, feature_index: int, theta: Floats, step: Floats) -> float:
    """Return the largest fraction of `step`, up to 1, that moves no predictor by more than `max_step` (as an RMS).

    A shape that is already large may move by half of its size, because GG's nu can be hundreds from its optimum.
    """
    max_ratio = 1.0
    for k in range(len(problem.bounds)):
        squared_step = squared_theta = 0.0
        for j in range(problem.block_edges[k], problem.block_edges[k + 1]):
            squared_step += step[j] * step[j]
            squared_theta += theta[j] * theta[j]
        squared_limit = max(
            get_feature_row(problem.max_step, feature_index)[k] ** 2,
            0.25 * squared_theta if problem.has_relative_step[k] else 0.0,
        )
        max_ratio = max(max_ratio, squared_step / squared_limit)
    return 1.0 / math.sqrt(max_ratio)


@jit_inline
def _try_jump_to_bounds(
    problem: Problem, penalty: PenaltyArrays, feature_index: int, max_distance: float, state: SolverState
) -> bool:
    """Move each unpenalised dispersion or shape that is approaching a bound up to `max_distance` towards it.

    Near a limiting family such as the Poisson, the log-likelihood is linear in exp(eta). Newton's steps in eta then all
    have length 1, and twenty would be needed. Return whether `state.trial_theta` was changed.
    """
    jumped = False
    for k in range(len(problem.bounds)):
        j = problem.block_edges[k]
        bound = problem.bounds[k, 1 if state.step[j] > 0.0 else 0]
        is_unpenalised = penalty.precision[feature_index, j] == 0.0
        may_jump = problem.has_limiting_family[k] and problem.is_box_constrained[k] and is_unpenalised
        if may_jump and 0.9 < abs(state.step[j]) < 1.1 and math.isfinite(bound):
            state.trial_theta[j], jumped = (
                clip(bound, state.trial_theta[j] - max_distance, state.trial_theta[j] + max_distance),
                True,
            )
    return jumped
