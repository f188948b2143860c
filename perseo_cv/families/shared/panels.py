"""Gauss-Legendre sums of a density and its derivatives, vectorised over many intervals.

The workspace has rows like those of a kernel's block, with one lane per interval. If l is the log density, g its
gradient and H its Hessian, then the log of the integral has gradient E[g] and Hessian E[H] + Var[g], under the weights
exp(l).
"""

import numpy as np

from perseo_cv.families.kernel import OUT, ROW, Block
from perseo_cv.numerics.compile import jit_inline
from perseo_cv.numerics.elementary import clip, exp, log_near_one
from perseo_cv.numerics.quadrature import compute_gauss_legendre
from perseo_cv.numerics.simd import LANES

# Up to nine precomputed values that determine one observation's distribution.
DensityConstants = tuple[float, ...]

# Row offsets in the workspace. The running sums have the layout of the kernel outputs.
SUMS = OUT
# The log density and gradient at the first node. Sums are relative to them, to avoid underflow and cancellation.
_REFERENCE = SUMS + 15 * ROW
_CONSTANTS = _REFERENCE + 5 * ROW
# A panel extends from PANEL_START over the signed PANEL_LENGTH. SCALED_LENGTH is |length| times the roughness.
PANEL_START, PANEL_LENGTH, SCALED_LENGTH, FIRST_FREE_ROW = range(_CONSTANTS + 9 * ROW, _CONSTANTS + 13 * ROW, ROW)

MAX_PANEL_NODES = 8
# The orders of the rules, and the scaled length up to which each lower order is accurate to eight digits.
_ORDERS = (2, 3, 5, MAX_PANEL_NODES)
_MAX_SCALED_LENGTHS = (0.009, 0.06, 0.3)
_RULES = np.array([np.pad(compute_gauss_legendre(order), ((0, 0), (0, MAX_PANEL_NODES - order))) for order in _ORDERS])


@jit_inline
def store_constants(workspace: Block, i: int, constants: DensityConstants) -> None:
    for row in range(len(constants)):
        workspace[_CONSTANTS + row * ROW + i] = constants[row]


@jit_inline
def load_constants(workspace: Block, i: int) -> DensityConstants:
    offset = _CONSTANTS + i
    return (
        workspace[offset], workspace[offset + ROW], workspace[offset + 2 * ROW],
        workspace[offset + 3 * ROW], workspace[offset + 4 * ROW], workspace[offset + 5 * ROW],
        workspace[offset + 6 * ROW], workspace[offset + 7 * ROW], workspace[offset + 8 * ROW],
    )  # fmt: skip


@jit_inline
def clear_sums(workspace: Block, i: int, n_parameters: int) -> None:
    for row in range((n_parameters + 1) * (n_parameters + 2) // 2):
        workspace[SUMS + row * ROW + i] = 0.0
    for row in range(n_parameters + 1):
        workspace[_REFERENCE + row * ROW + i] = 0.0


@jit_inline
def pad_lanes(workspace: Block, n: int) -> int:
    """Fill the last SIMD vector with dummy lanes, and return the number of lanes. A full vector costs no extra time."""
    n_lanes = -(-n // LANES) * LANES
    for i in range(n, n_lanes):
        for row in range(SUMS, FIRST_FREE_ROW, ROW):
            workspace[row + i] = 1.0
    return n_lanes


@jit_inline
def count_nodes(workspace: Block, n: int) -> int:
    """Return the largest number of nodes that any lane needs.

    Each lane still uses the rule for its scaled length, so its result does not depend on the other lanes.
    """
    max_order = 0
    for i in range(n):
        order = _ORDERS[0]
        for rule in range(len(_MAX_SCALED_LENGTHS)):
            order = _ORDERS[rule + 1] if workspace[SCALED_LENGTH + i] > _MAX_SCALED_LENGTHS[rule] else order
        max_order = max(max_order, order if workspace[SCALED_LENGTH + i] <= 1.0 else 1)
    return max_order


@jit_inline
def get_node(workspace: Block, i: int, j: int) -> tuple[float, float]:
    """Return the abscissa and weight of node `j` in lane `i`."""
    unit_node, weight = _RULES[0, 0, j], _RULES[0, 1, j]
    for rule in range(len(_MAX_SCALED_LENGTHS)):
        higher_order = _RULES[rule + 1, 0, j], _RULES[rule + 1, 1, j]
        unit_node, weight = (
            higher_order if workspace[SCALED_LENGTH + i] > _MAX_SCALED_LENGTHS[rule] else (unit_node, weight)
        )
    length = workspace[PANEL_LENGTH + i]
    return workspace[PANEL_START + i] + unit_node * length, weight * abs(length)


@jit_inline
def accumulate_node(
    workspace: Block, i: int, n_parameters: int, is_first: bool, weight: float, outputs: tuple[float, ...]
) -> None:
    """Add one node, with quadrature `weight` and kernel `outputs`, to the sums of lane `i`."""
    for row in range(n_parameters + 1):
        reference = workspace[_REFERENCE + row * ROW + i]
        workspace[_REFERENCE + row * ROW + i] = outputs[row] if is_first else reference
    # The clip applies only where the log density is so low that its rounding error would overflow `exp`.
    mass = weight * exp(clip(outputs[0] - workspace[_REFERENCE + i], -700.0, 100.0))
    is_significant = mass > 1e-290 * weight
    workspace[SUMS + i] += mass if is_significant else 0.0
    for a in range(1, n_parameters + 1):
        deviation = outputs[a] - workspace[_REFERENCE + a * ROW + i]
        workspace[SUMS + a * ROW + i] += mass * deviation if is_significant else 0.0
        for b in range(1, a + 1):
            row = n_parameters + a * (a - 1) // 2 + b
            second_moment = outputs[row] + deviation * (outputs[b] - workspace[_REFERENCE + b * ROW + i])
            workspace[SUMS + row * ROW + i] += mass * second_moment if is_significant else 0.0


@jit_inline
def finalise_sums(workspace: Block, i: int, n_parameters: int, is_complement: bool) -> None:
    """Convert the sums of lane `i` to interval kernel outputs. With `is_complement`, they cover the two tails."""
    total = workspace[SUMS + i]
    tail_mass = total * exp(workspace[_REFERENCE + i]) if total > 0.0 else 0.0
    value = log_near_one(1.0 - tail_mass if is_complement else total, -tail_mass if is_complement else total - 1.0)
    workspace[SUMS + i] = value if is_complement else value + workspace[_REFERENCE + i]
    factor, inv_total = -tail_mass / (1.0 - tail_mass) if is_complement else 1.0, 1.0 / total
    is_nonzero = (total > 0.0) & (factor != 0.0)
    for a in range(1, n_parameters + 1):
        deviation_a = workspace[SUMS + a * ROW + i] * inv_total
        for b in range(1, a + 1):
            row, deviation_b = n_parameters + a * (a - 1) // 2 + b, workspace[SUMS + b * ROW + i] * inv_total
            gradient_product = (
                (1.0 - factor)
                * (deviation_a + workspace[_REFERENCE + a * ROW + i])
                * (deviation_b + workspace[_REFERENCE + b * ROW + i])
            )
            hessian = factor * (
                workspace[SUMS + row * ROW + i] * inv_total - deviation_a * deviation_b + gradient_product
            )
            workspace[SUMS + row * ROW + i] = hessian if is_nonzero else 0.0
    for a in range(1, n_parameters + 1):
        gradient = factor * (workspace[SUMS + a * ROW + i] * inv_total + workspace[_REFERENCE + a * ROW + i])
        workspace[SUMS + a * ROW + i] = gradient if is_nonzero else 0.0
