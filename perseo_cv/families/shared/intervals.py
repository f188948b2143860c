"""Interval kernels for families without a convenient cdf, by quadrature of the density and its derivatives.

A family chooses a working scale u on which its density is unimodal, with the mode near 0. It supplies three inline
functions:

    transform_interval(block, i)     the lower end, upper end and width in u of interval i, and its DensityConstants
    evaluate_node(u, constants)      the log density of u, then the kernel's derivatives at the corresponding y
    compute_roughness(u, constants)  1 / the panel length near u that 8 Gauss-Legendre nodes integrate to 9 digits

Most intervals are narrow: they need one panel of two to eight nodes. A wide interval is split into at most two
segments. Each is integrated panel by panel, away from the mode, until the remaining mass is negligible. Unlike a series
for an incomplete gamma or beta function, this costs no more for a huge shape parameter, gives exact derivatives in the
shape parameters, and works on the log scale, where no tail underflows.
"""

import math
from collections.abc import Callable
from typing import Any

from perseo_cv.families.kernel import OUT, ROW, Block
from perseo_cv.families.shared.panels import (
    FIRST_FREE_ROW,
    MAX_PANEL_NODES,
    PANEL_LENGTH,
    PANEL_START,
    SCALED_LENGTH,
    SUMS,
    DensityConstants,
    accumulate_node,
    clear_sums,
    count_nodes,
    finalise_sums,
    get_node,
    load_constants,
    pad_lanes,
    store_constants,
)
from perseo_cv.numerics.compile import jit_inline, jit_inline_ir
from perseo_cv.numerics.elementary import log
from perseo_cv.numerics.simd import LANES, allocate_stack_floats

WorkingInterval = tuple[float, float, float, DensityConstants]
InlineFunction = Callable[..., Any]

# Further row offsets in the workspace.
(
    _REMAINING,  # The signed length that remains of the current segment.
    _NEXT_START,  # The start of the second segment.
    _NEXT_REMAINING,  # The signed length of the second segment.
    _MAX_LOG_MASS,  # The largest log mass of a panel so far.
    _IS_COMPLEMENT,  # Whether the segments cover the two tails instead of the interval.
    _SOURCE_INDEX,  # The index in the block of the lane's observation.
    _WORKSPACE_SIZE,
) = range(FIRST_FREE_ROW, FIRST_FREE_ROW + 7 * ROW, ROW)
# The rows that `transform_interval` may read: the inputs, and the shape terms in the first output rows.
_N_INPUT_ROWS = OUT // ROW + 3

# A segment ends where the log mass per panel has dropped by this much.
_NEGLIGIBLE_LOG_DROP = 19.0
# If the log density at both ends is this far below that at the mode, the interval holds most of the mass. It is then
# computed as 1 minus the two tails, which preserves the digits of a log probability near 0.
_COMPLEMENT_LOG_DROP = 2.0
_MAX_PANELS = 200


@jit_inline
def combine_roughness(slope: float, sqrt_curvature: float, length_scale: float) -> float:
    """Return the roughness from the log density's `slope`, `sqrt_curvature`, and the length over which they vary."""
    return 0.1 * abs(slope) + 0.27 * sqrt_curvature + 1.0 / length_scale


@jit_inline
def compute_exp_length_scale(t: float) -> float:
    """Return the length scale of a log density with a term exp(t). It grows for t < 0, where that term vanishes."""
    return 2.2 - 0.5 * t if t < 0.0 else 2.2


@jit_inline_ir
def integrate_intervals(
    block: Block,
    n: int,
    n_parameters: int,
    transform_interval: InlineFunction,
    evaluate_node: InlineFunction,
    compute_roughness: InlineFunction,
) -> None:
    """Store the interval kernel outputs of the first `n` observations of `block`."""
    workspace = allocate_workspace()
    integrate_narrow(block, workspace, n, n_parameters, transform_interval, evaluate_node, compute_roughness)
    integrate_wide(block, workspace, n, n_parameters, transform_interval, evaluate_node, compute_roughness)


@jit_inline_ir
def allocate_workspace() -> Block:
    return allocate_stack_floats(_WORKSPACE_SIZE)


@jit_inline_ir
def integrate_narrow(
    block: Block,
    workspace: Block,
    n: int,
    n_parameters: int,
    transform_interval: InlineFunction,
    evaluate_node: InlineFunction,
    compute_roughness: InlineFunction,
) -> None:
    """Store the outputs of the intervals that need only one panel. The shape terms of the others are preserved."""
    for i in range(n):
        _, upper, width, constants = transform_interval(block, i)
        store_constants(workspace, i, constants)
        workspace[PANEL_START + i], workspace[PANEL_LENGTH + i] = upper, -width
        workspace[SCALED_LENGTH + i] = width * compute_roughness(upper - 0.5 * width, load_constants(workspace, i))
        clear_sums(workspace, i, n_parameters)
    n_lanes = pad_lanes(workspace, n)
    for j in range(count_nodes(workspace, n)):
        for i in range(n_lanes):
            u, weight = get_node(workspace, i, j)
            accumulate_node(workspace, i, n_parameters, j == 0, weight, evaluate_node(u, load_constants(workspace, i)))
    for i in range(n_lanes):
        finalise_sums(workspace, i, n_parameters, False)
    _copy_narrow_outputs(block, workspace, n, n_parameters)


@jit_inline_ir
def integrate_wide(
    block: Block,
    workspace: Block,
    n: int,
    n_parameters: int,
    transform_interval: InlineFunction,
    evaluate_node: InlineFunction,
    compute_roughness: InlineFunction,
) -> None:
    """Store the outputs of the intervals that `integrate_narrow` skipped. Both must use the same `workspace`."""
    n_wide, n_lanes = _gather_wide_inputs(block, workspace, n)
    for i in range(n_lanes):
        lower, upper, width, constants = transform_interval(workspace, i)
        store_constants(workspace, i, constants)
        lane_constants = load_constants(workspace, i)
        log_mode_density = evaluate_node(0.0, lane_constants)[0]
        lower_drop = log_mode_density - evaluate_node(lower, lane_constants)[0]
        upper_drop = log_mode_density - evaluate_node(upper, lane_constants)[0]
        _plan_segments(workspace, i, lower, upper, width, lower_drop, upper_drop)
        clear_sums(workspace, i, n_parameters)
    for segment in range(2):
        for panel in range(_MAX_PANELS):
            for i in range(n_lanes):
                u, lane_constants = workspace[PANEL_START + i], load_constants(workspace, i)
                _plan_panel(workspace, i, evaluate_node(u, lane_constants)[0], compute_roughness(u, lane_constants))
            if not _has_nonzero(workspace, PANEL_LENGTH, n_lanes):
                break
            for j in range(MAX_PANEL_NODES):
                for i in range(n_lanes):
                    u, weight = get_node(workspace, i, j)
                    outputs = evaluate_node(u, load_constants(workspace, i))
                    accumulate_node(workspace, i, n_parameters, segment + panel + j == 0, weight, outputs)
            if not _advance_panel(workspace, n_lanes):
                break
        if not _start_next_segment(workspace, n_lanes):
            break
    for i in range(n_lanes):
        finalise_sums(workspace, i, n_parameters, workspace[_IS_COMPLEMENT + i] > 0.0)
    _scatter_wide_outputs(block, workspace, n_wide, n_parameters)


@jit_inline
def _copy_narrow_outputs(block: Block, workspace: Block, n: int, n_parameters: int) -> None:
    for row in range((n_parameters + 1) * (n_parameters + 2) // 2):
        for i in range(n):
            narrow_output, previous_output = workspace[SUMS + row * ROW + i], block[OUT + row * ROW + i]
            block[OUT + row * ROW + i] = narrow_output if workspace[SCALED_LENGTH + i] <= 1.0 else previous_output


@jit_inline
def _gather_wide_inputs(block: Block, workspace: Block, n: int) -> tuple[int, int]:
    """Copy the inputs of the wide intervals to the first lanes, and repeat the last to fill a SIMD vector.

    Returns the number of wide intervals and the number of lanes.
    """
    n_wide = n_gathered = 0
    for i in range(n):
        n_wide += not workspace[SCALED_LENGTH + i] <= 1.0
    for i in range(n if n_wide else 0):
        workspace[_SOURCE_INDEX + n_gathered] = i
        n_gathered += not workspace[SCALED_LENGTH + i] <= 1.0
    n_lanes = -(-n_wide // LANES) * LANES
    for lane in range(n_lanes):
        i = int(workspace[_SOURCE_INDEX + min(lane, n_wide - 1)])
        for row in range(_N_INPUT_ROWS):
            workspace[row * ROW + lane] = block[row * ROW + i]
    return n_wide, n_lanes


@jit_inline
def _scatter_wide_outputs(block: Block, workspace: Block, n_wide: int, n_parameters: int) -> None:
    for lane in range(n_wide):
        i = int(workspace[_SOURCE_INDEX + lane])
        for row in range((n_parameters + 1) * (n_parameters + 2) // 2):
            block[OUT + row * ROW + i] = workspace[SUMS + row * ROW + lane]


@jit_inline
def _plan_segments(
    workspace: Block, i: int, lower: float, upper: float, width: float, lower_drop: float, upper_drop: float
) -> None:
    """Set the start and signed length of the two segments of lane `i`, with the dominant segment first.

    `lower_drop` and `upper_drop` are the log density at the mode minus that at each end of the interval.
    """
    lower_drop = lower_drop if lower > -math.inf else math.inf
    upper_drop = upper_drop if upper < math.inf else math.inf
    contains_mode = (lower < 0.0) & (upper > 0.0)
    is_complement = contains_mode & (lower_drop > _COMPLEMENT_LOG_DROP) & (upper_drop > _COMPLEMENT_LOG_DROP)
    if is_complement:
        lower_tail = lower, -math.inf if lower_drop < math.inf else 0.0
        upper_tail = upper, math.inf if upper_drop < math.inf else 0.0
        first, second = (lower_tail, upper_tail) if lower_drop < upper_drop else (upper_tail, lower_tail)
    elif contains_mode:
        first, second = ((0.0, lower), (0.0, upper)) if -lower > upper else ((0.0, upper), (0.0, lower))
    else:
        first, second = (upper, -width) if upper <= 0.0 else (lower, width), (0.0, 0.0)
    workspace[PANEL_START + i], workspace[_REMAINING + i] = first
    workspace[_NEXT_START + i], workspace[_NEXT_REMAINING + i] = second
    workspace[_IS_COMPLEMENT + i] = is_complement
    workspace[_MAX_LOG_MASS + i] = -math.inf
    workspace[SCALED_LENGTH + i] = 1.0


@jit_inline
def _plan_panel(workspace: Block, i: int, log_density: float, roughness: float) -> None:
    """Set the length of the next panel in lane `i`. Panels with less mass need fewer digits, so they are longer."""
    log_mass = log_density - log(roughness)
    max_log_mass = workspace[_MAX_LOG_MASS + i]
    remaining = workspace[_REMAINING + i]
    max_log_mass = log_mass if log_mass > max_log_mass else max_log_mass
    log_drop = max_log_mass - log_mass
    length = (1.0 + log_drop / 10.0) / roughness
    length = math.copysign(length, remaining) if length < abs(remaining) else remaining
    workspace[_MAX_LOG_MASS + i] = max_log_mass
    workspace[PANEL_LENGTH + i] = length if log_drop < _NEGLIGIBLE_LOG_DROP else 0.0


@jit_inline
def _advance_panel(workspace: Block, n_lanes: int) -> bool:
    """Move every lane past its current panel, and return whether any segment is unfinished."""
    for i in range(n_lanes):
        start, length = workspace[PANEL_START + i], workspace[PANEL_LENGTH + i]
        workspace[PANEL_START + i] = start + length
        workspace[_REMAINING + i] = workspace[_REMAINING + i] - length if start + length != start else 0.0
    return _has_nonzero(workspace, _REMAINING, n_lanes)


@jit_inline
def _start_next_segment(workspace: Block, n_lanes: int) -> bool:
    """Move every lane to its second segment, and return whether any of those is non-empty."""
    for i in range(n_lanes):
        workspace[PANEL_START + i] = workspace[_NEXT_START + i]
        workspace[_REMAINING + i] = workspace[_NEXT_REMAINING + i]
    return _has_nonzero(workspace, _REMAINING, n_lanes)


@jit_inline
def _has_nonzero(workspace: Block, row: int, n_lanes: int) -> bool:
    count = 0
    for i in range(n_lanes):
        count += abs(workspace[row + i]) > 0.0
    return count > 0
