"""One pass over the samples: the penalised log-likelihood of one feature, with its gradient and information."""

from typing import Any, NamedTuple, Self

import numpy as np

from perseo_cv.families.kernel import BLOCK, MU, OUT, ROW, TRIALS, WIDTH, Y, call_kernel
from perseo_cv.fitting.reml import RemlTerm, evaluate_reml_term
from perseo_cv.numerics.arrays import Bools, Floats, Ints
from perseo_cv.numerics.compile import jit_inline, jit_inline_ir, jit_no_alloc, jit_subroutine
from perseo_cv.numerics.simd import (
    LANES,
    allocate_aligned_zeros,
    broadcast_scalar,
    load_vector,
    select_where_less,
    store_vector,
    sum_lanes,
)


class Censoring(NamedTuple):
    """How to compute the kernel outputs of left-censored (undetected) entries, which a positive width marks.

    A second kernel reads row r of its predictors as `constants[feature, r] + slopes[r] * eta[source_predictors[r]]`.
    Its output `output_rows[i]`, times `output_factors[i]`, replaces the family's output i.
    """

    kernel_address: int  # The address of the second kernel, or 0 if no entry is undetected.
    source_predictors: Ints
    slopes: Floats
    constants: Floats
    output_rows: Ints
    output_factors: Floats


UNCENSORED = Censoring(0, np.zeros(0, int), np.zeros(0), np.zeros((1, 0)), np.zeros(0, int), np.zeros(0))


class Problem(NamedTuple):
    """The fixed inputs of the fits of many features. An array by feature may have a single row for all features.

    Arrays are contiguous, and the number of samples is a multiple of LANES. The coefficients of all parameters are
    concatenated: parameter k has those from `block_edges[k]` to `block_edges[k + 1]`. The kernel's predictors come
    first, followed by the log variances of any random terms.
    """

    kernel_address: int
    y: Floats  # (n_features, n_samples)
    trials_or_width: Floats  # By feature and sample, as are the next two.
    weight: Floats  # Real-valued frequency weights. A sample of weight zero may hold any values.
    offset: Floats
    columns: Floats  # (n_patterns, n_coefficients, n_samples)
    pattern: Ints  # (n_features,): the index into `columns`.
    block_edges: Ints
    bounds: Floats  # (n_parameters, 2), of the predictors.
    has_offset: Bools  # (n_predictors,)
    is_box_constrained: Bools  # By parameter, as are the next two: whether the predictor is a single coefficient.
    has_limiting_family: Bools  # Whether the family may tend to a simpler one as the predictor approaches a bound.
    has_relative_step: Bools  # Whether the step limit grows with the predictor, which can trade off against the scale.
    max_step: Floats  # By feature and parameter.
    censoring: Censoring
    reml: RemlTerm


class PenaltyArrays(NamedTuple):
    """The penalty sum(precision (theta - centre)^2) / 2. Both arrays are (n_features, n_coefficients)."""

    precision: Floats
    centre: Floats


class SolverState(NamedTuple):
    """The buffers that change during the fit of one feature."""

    block: Floats  # The kernel's inputs and outputs.
    censored_block: Floats  # A second block, for the undetected entries alone.
    active_weight: Floats  # One ROW for each predictor: the weight, or 0 where the predictor is beyond a bound.
    gradient: Floats
    information: Floats  # The negative Hessian, in the lower triangle.
    step: Floats
    trial_theta: Floats
    tolerance: float

    @classmethod
    def allocate(cls, n_predictors: int, n_coefficients: int, tolerance: float) -> Self:
        buffer = allocate_aligned_zeros(2 * BLOCK + n_predictors * ROW)
        block, censored_block, active_weight = buffer[:BLOCK], buffer[BLOCK : 2 * BLOCK], buffer[2 * BLOCK :]
        gradient, step, trial_theta = np.zeros((3, n_coefficients))
        n_entries = n_coefficients * n_coefficients
        padded_information = np.zeros(n_entries + LANES)  # It is cleared in whole SIMD vectors.
        information = padded_information[:n_entries].reshape(n_coefficients, n_coefficients)
        return cls(block, censored_block, active_weight, gradient, information, step, trial_theta, tolerance)


SampleBuffers = tuple[Floats, Floats] | None
"""The shift to add to each predictor, and a buffer for the kernel's weighted outputs. Both have samples as columns."""


def get_hessian_index(k: Any, other_k: Any) -> Any:
    """Return the index of the second derivative in predictors `k` >= `other_k`, in the packed lower triangle."""
    return k * (k + 1) // 2 + other_k


get_hessian_index_inline = jit_inline(get_hessian_index)


@jit_inline
def get_hessian_row(n_predictors: int, k: int, other_k: int) -> int:
    """Return the row of the second derivative in predictors `k` >= `other_k`, among all of a kernel's outputs."""
    return 1 + n_predictors + get_hessian_index_inline(k, other_k)


@jit_inline_ir
def get_feature_row(array: Floats, feature_index: int) -> Floats:
    """Return a feature's row of `array`, which may have a single row for all features."""
    return array[min(feature_index, len(array) - 1)]


@jit_inline
def evaluate_objective(
    problem: Problem,
    penalty: PenaltyArrays,
    feature_index: int,
    theta: Floats,
    state: SolverState,
    sample_buffers: SampleBuffers,
) -> tuple[float, bool]:
    """Return the objective at `theta`, and whether a predictor was clipped at a bound.

    The gradient and the information are written to `state`.
    """
    objective = _evaluate_penalty(penalty, feature_index, theta, state)
    is_clipped = False
    for first_sample in range(0, problem.y.shape[1], ROW):
        n_samples = min(ROW, problem.y.shape[1] - first_sample)
        is_clipped |= _fill_block(problem, feature_index, theta, state, first_sample, n_samples, sample_buffers)
        _call_kernels(problem, feature_index, state, n_samples)
        objective += _accumulate_block(problem, feature_index, state, first_sample, n_samples)
        if sample_buffers is not None:
            for row in range(1, len(sample_buffers[1])):
                for i in range(0, n_samples, LANES):
                    outputs = load_vector(state.block, OUT + row * ROW + i)
                    store_vector(sample_buffers[1], row * problem.y.shape[1] + first_sample + i, outputs)
    reml = problem.reml
    if len(reml.log_sd_slope):
        shifts = reml.sample_scratch[0]
        for i in range(len(shifts)):
            shifts[i] = 0.0
            if sample_buffers is not None:
                shifts[i] = sample_buffers[0][reml.scale_index, i]
        columns = problem.columns[problem.pattern[feature_index]]
        objective += evaluate_reml_term(reml, feature_index, columns, theta, state.gradient, state.information)
    return objective, is_clipped


@jit_no_alloc
def evaluate_kernel(problem: Problem, etas: Floats, outputs: Floats, state: SolverState) -> None:
    """Fill `outputs`, (n_outputs, n_features, n_samples), with the kernel's first outputs at the predictors `etas`."""
    for feature_index in range(len(problem.y)):
        y, trials_or_width = problem.y[feature_index], get_feature_row(problem.trials_or_width, feature_index)
        for first_sample in range(0, len(y), ROW):
            n_samples = min(ROW, len(y) - first_sample)
            for i in range(n_samples):
                state.block[Y + i], state.block[TRIALS + i] = y[first_sample + i], trials_or_width[first_sample + i]
                for k in range(len(etas)):
                    state.block[MU + k * ROW + i] = etas[k, feature_index, first_sample + i]
            _call_kernels(problem, feature_index, state, n_samples)
            for row in range(len(outputs)):
                for i in range(n_samples):
                    outputs[row, feature_index, first_sample + i] = state.block[OUT + row * ROW + i]


@jit_inline
def _call_kernels(problem: Problem, feature_index: int, state: SolverState, n_samples: int) -> None:
    call_kernel(problem.kernel_address, state.block, n_samples)
    if problem.censoring.kernel_address:
        _replace_censored_outputs(problem.censoring, feature_index, state, n_samples)


@jit_inline
def _evaluate_penalty(penalty: PenaltyArrays, feature_index: int, theta: Floats, state: SolverState) -> float:
    """Return minus the penalty, and initialise the gradient and the information with its derivatives."""
    objective = 0.0
    for entry in range(0, state.information.size, LANES):
        store_vector(state.information, entry, broadcast_scalar(0.0))
    for j in range(len(theta)):
        precision, distance = penalty.precision[feature_index, j], theta[j] - penalty.centre[feature_index, j]
        objective -= 0.5 * precision * distance * distance
        state.gradient[j] = -precision * distance
        state.information[j, j] = precision
    return objective


@jit_inline
def _fill_block(
    problem: Problem,
    feature_index: int,
    theta: Floats,
    state: SolverState,
    first_sample: int,
    n_samples: int,
    sample_buffers: SampleBuffers,
) -> bool:
    """Fill the block with `n_samples` values and their predictors, and return whether any predictor was clipped."""
    columns = problem.columns[problem.pattern[feature_index]]
    weight, offset = get_feature_row(problem.weight, feature_index), get_feature_row(problem.offset, feature_index)
    for i in range(0, n_samples, LANES):
        store_vector(state.block, Y + i, load_vector(problem.y[feature_index], first_sample + i))
        trials_or_width = load_vector(get_feature_row(problem.trials_or_width, feature_index), first_sample + i)
        store_vector(state.block, TRIALS + i, trials_or_width)
    zero = clipped_weight = broadcast_scalar(0.0)
    for k in range(len(problem.has_offset)):
        low, high = broadcast_scalar(problem.bounds[k, 0]), broadcast_scalar(problem.bounds[k, 1])
        for i in range(0, n_samples, LANES):
            eta = load_vector(offset, first_sample + i) if problem.has_offset[k] else zero
            if sample_buffers is not None:
                eta = eta + load_vector(sample_buffers[0], k * problem.y.shape[1] + first_sample + i)
            for j in range(problem.block_edges[k], problem.block_edges[k + 1]):
                eta = eta + broadcast_scalar(theta[j]) * load_vector(columns, j * columns.shape[1] + first_sample + i)
            sample_weight = load_vector(weight, first_sample + i)
            active_weight = select_where_less(eta, low, zero, select_where_less(high, eta, zero, sample_weight))
            clipped_weight = clipped_weight + select_where_less(
                active_weight * active_weight, sample_weight * sample_weight, sample_weight * sample_weight, zero
            )
            clipped_eta = select_where_less(eta, low, low, select_where_less(high, eta, high, eta))
            store_vector(state.block, MU + k * ROW + i, clipped_eta)
            store_vector(state.active_weight, k * ROW + i, active_weight)
    return sum_lanes(clipped_weight) > 0.0


@jit_subroutine
def _replace_censored_outputs(censoring: Censoring, feature_index: int, state: SolverState, n_samples: int) -> None:
    """Overwrite the block's outputs at its undetected entries with those of the censoring kernel."""
    block, censored_block = state.block, state.censored_block
    constants, n_censored = get_feature_row(censoring.constants, feature_index), 0
    for i in range(n_samples):
        if block[WIDTH + i] > 0.0:
            censored_block[Y + n_censored], censored_block[WIDTH + n_censored] = block[Y + i], block[WIDTH + i]
            for row in range(len(constants)):
                eta = block[MU + censoring.source_predictors[row] * ROW + i]
                censored_block[MU + row * ROW + n_censored] = constants[row] + censoring.slopes[row] * eta
            n_censored += 1
    call_kernel(censoring.kernel_address, censored_block, n_censored)
    for i in range(n_samples - 1, -1, -1):
        if block[WIDTH + i] > 0.0:
            n_censored -= 1
            for row in range(len(censoring.output_rows)):
                output = censored_block[OUT + censoring.output_rows[row] * ROW + n_censored]
                block[OUT + row * ROW + i] = censoring.output_factors[row] * output


@jit_inline
def _weight_derivatives(problem: Problem, state: SolverState, n_samples: int) -> None:
    """Multiply the block's derivatives by `state.active_weight`.

    A sample of weight zero may hold NaN, so its terms are masked and not multiplied by zero.
    """
    n_predictors, zero = len(problem.has_offset), broadcast_scalar(0.0)
    for k in range(n_predictors):
        for i in range(0, n_samples, LANES):
            weight, score_index = load_vector(state.active_weight, k * ROW + i), OUT + (1 + k) * ROW + i
            weighted_score = weight * load_vector(state.block, score_index)
            store_vector(state.block, score_index, select_where_less(zero, weight * weight, weighted_score, zero))
            for other_k in range(k + 1):
                weight_product = weight * load_vector(state.active_weight, other_k * ROW + i)
                hessian_index = OUT + get_hessian_row(n_predictors, k, other_k) * ROW + i
                weighted_hessian = weight * load_vector(state.block, hessian_index)
                masked_hessian = select_where_less(zero, weight_product, weighted_hessian, zero)
                store_vector(state.block, hessian_index, masked_hessian)


@jit_inline
def _accumulate_block(
    problem: Problem, feature_index: int, state: SolverState, first_sample: int, n_samples: int
) -> float:
    """Add the block's derivatives to the gradient and the information, and return its weighted log-likelihood."""
    _weight_derivatives(problem, state, n_samples)
    columns, block, edges = problem.columns[problem.pattern[feature_index]], state.block, problem.block_edges
    n_predictors, zero = len(problem.has_offset), broadcast_scalar(0.0)
    for k in range(n_predictors):
        for j in range(edges[k], edges[k + 1]):
            column_start, sums = j * columns.shape[1] + first_sample, zero
            for i in range(0, n_samples, LANES):
                sums = sums + load_vector(block, OUT + (1 + k) * ROW + i) * load_vector(columns, column_start + i)
            state.gradient[j] += sum_lanes(sums)
            for other_k in range(k + 1):
                hessian_start = OUT + get_hessian_row(n_predictors, k, other_k) * ROW
                start, stop = edges[other_k], min(edges[other_k + 1], j + 1)
                _accumulate_information(state, columns, j, start, stop, hessian_start, first_sample, n_samples)
    sums = zero
    for i in range(0, n_samples, LANES):
        weight = load_vector(get_feature_row(problem.weight, feature_index), first_sample + i)
        sums = sums + select_where_less(zero, weight * weight, weight * load_vector(block, OUT + i), zero)
    return sum_lanes(sums)


@jit_inline
def _accumulate_information(
    state: SolverState,
    columns: Floats,
    j: int,
    start: int,
    stop: int,
    hessian_start: int,
    first_sample: int,
    n_samples: int,
) -> None:
    """Add the block's information between coefficient `j` and the coefficients from `start` to `stop`.

    `hessian_start` is the index in the block of their weighted second derivatives. The loop is unrolled so that four
    sums share their loads.
    """
    row, stride, zero = state.information[j], columns.shape[1], broadcast_scalar(0.0)
    while start + 4 <= stop:
        sum_0 = sum_1 = sum_2 = sum_3 = zero
        for i in range(0, n_samples, LANES):
            hessian = load_vector(state.block, hessian_start + i)
            weighted_column = hessian * load_vector(columns, j * stride + first_sample + i)
            index = start * stride + first_sample + i
            sum_0 = sum_0 + weighted_column * load_vector(columns, index)
            sum_1 = sum_1 + weighted_column * load_vector(columns, index + stride)
            sum_2 = sum_2 + weighted_column * load_vector(columns, index + 2 * stride)
            sum_3 = sum_3 + weighted_column * load_vector(columns, index + 3 * stride)
        for sums in (sum_0, sum_1, sum_2, sum_3):
            row[start] -= sum_lanes(sums)
            start += 1
    for other_j in range(start, stop):
        sums = zero
        for i in range(0, n_samples, LANES):
            hessian = load_vector(state.block, hessian_start + i)
            weighted_column = hessian * load_vector(columns, j * stride + first_sample + i)
            sums = sums + weighted_column * load_vector(columns, other_j * stride + first_sample + i)
        row[other_j] -= sum_lanes(sums)
