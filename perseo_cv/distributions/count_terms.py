"""The probability mass function p(y) of a mixture of count distributions, evaluated by its components' kernels.

The compiled functions here, in `count_panels` and in `count_sums` share a `Workspace`, and process one entry at a time.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from perseo_cv.families.kernel import BLOCK, MU, OUT, ROW, WIDTH, Kernel, Y, call_kernel
from perseo_cv.numerics.arrays import Floats, Ints
from perseo_cv.numerics.compile import jit_inline, jit_subroutine
from perseo_cv.numerics.elementary import exp, log, log_near_one
from perseo_cv.numerics.simd import allocate_aligned_zeros

N_COUNTS = 40
"""The maximum number of counts whose probabilities are computed in one kernel call."""
MIN_SMOOTH_COUNT = 18.0
"""Kernels accept fractional counts from this value upwards."""
# The upper limit of a term's standard deviation in log y, and the finite-difference step that estimates it.
_MAX_MODE_SD = 0.5
_DIFFERENCE_STEP = 1e-3
# Smaller log probabilities are clipped to this value, because arithmetic near underflow is a hundred times slower.
_MIN_LOG_MASS = -500.0

# Indices into the second axis of `Workspace.parameters`.
WEIGHT, CENTRE, TRIALS, _ORIGIN, _UNIT, _PREDICTORS = range(6)
# Indices into the second axis of `Workspace.metadata`.
_KERNEL, _CONSTANT, TERM_TYPE, _N_PREDICTORS = range(4)
# The values of TERM_TYPE: a discrete family, or a rounded continuous family of y or of log y.
DISCRETE, _ROUNDED, _ROUNDED_LOG = range(3)
# Indices into the first axis of `Workspace.buffers`.
COUNTS, MASSES, SERIES, INTEGRAL, SCRATCH, _LOG_UPPER, _LOG_WIDTH, _CONSTANTS = range(8)
# Indices into the second axis of `Workspace.modes`.
MODE_WEIGHT, MODE_LOCATION, MODE_SD = range(3)


class CountTerm(NamedTuple):
    """The kernel and the kernel inputs of one mixture component. The arrays have shape (n_entries,)."""

    kernel: Kernel
    predictors: Sequence[Floats]
    centre: Floats
    """A count near the mode."""
    weight: Floats | float = 1.0
    constant: Kernel | None = None
    trials: Floats | float = math.inf
    rounding: tuple[bool, Floats, Floats] | None = None
    """For an interval kernel: whether y is log-transformed, the origin and the unit."""


class Workspace(NamedTuple):
    """The terms of a mixture packed into arrays for compiled code, with preallocated buffers."""

    metadata: Ints  # (n_terms, 4)
    parameters: Floats  # (n_terms, n_parameters, n_entries)
    block: Floats
    """The inputs and outputs of a kernel call."""
    buffers: Floats
    modes: Floats
    """(n_terms, 3): each term's weight, and its mode and standard deviation in log y, for the current entry."""

    @classmethod
    def from_terms(cls, terms: Sequence[CountTerm]) -> Self:
        metadata = np.empty((len(terms), 4), np.int64)
        parameters = np.empty((len(terms), _PREDICTORS + 4, len(terms[0].centre)))
        for k, term in enumerate(terms):
            is_log, origin, unit = term.rounding or (False, 0.0, 1.0)
            term_type = DISCRETE if term.rounding is None else _ROUNDED_LOG if is_log else _ROUNDED
            constant_address = term.constant.address if term.constant else 0
            metadata[k] = term.kernel.address, constant_address, term_type, len(term.predictors)
            for index, values in enumerate((term.weight, term.centre, term.trials, origin, unit, *term.predictors)):
                parameters[k, index] = values
        buffers = allocate_aligned_zeros(8 * (N_COUNTS + 8)).reshape(8, -1)
        return cls(metadata, parameters, allocate_aligned_zeros(BLOCK), buffers, np.zeros((len(terms), 3)))


@jit_inline
def find_max_parameter(workspace: Workspace, entry: int, parameter_index: int) -> float:
    """Return the maximum of one parameter over the terms with positive weight."""
    maximum = 0.0
    for k in range(len(workspace.metadata)):
        if workspace.parameters[k, WEIGHT, entry] > 0.0:
            maximum = max(maximum, workspace.parameters[k, parameter_index, entry])
    return maximum


@jit_subroutine
def locate_modes(workspace: Workspace, entry: int, negligible_weight: float) -> float:
    """Fill `workspace.modes` from a quadratic fit to log(y p(y)), and return the total weight of the dropped terms.

    Terms with weight <= `negligible_weight` are dropped. Without the modes, quadrature could miss a narrow component
    between two nodes. A term whose centre is at most MIN_SMOOTH_COUNT gets the location -inf.
    """
    dropped_weight, modes, block = 0.0, workspace.modes, workspace.block
    for k in range(len(modes)):
        weight, centre = workspace.parameters[k, WEIGHT, entry], workspace.parameters[k, CENTRE, entry]
        modes[k, MODE_WEIGHT], modes[k, MODE_LOCATION], modes[k, MODE_SD] = weight, -math.inf, _MAX_MODE_SD
        if weight <= negligible_weight:
            modes[k, MODE_WEIGHT], dropped_weight = 0.0, dropped_weight + weight
        elif centre > MIN_SMOOTH_COUNT and workspace.parameters[k, TRIALS, entry] == math.inf:
            for i in range(8):
                workspace.buffers[COUNTS, i] = centre * exp((i - 1) * _DIFFERENCE_STEP)
            prepare_log_intervals(workspace, 8)
            compute_log_masses(workspace, entry, k, 8, False, 0)
            slope = (block[OUT + 2] - block[OUT]) / (2.0 * _DIFFERENCE_STEP) + 1.0
            curvature = (2.0 * block[OUT + 1] - block[OUT] - block[OUT + 2]) / _DIFFERENCE_STEP**2
            modes[k, MODE_LOCATION] = log(centre)
            if curvature * _MAX_MODE_SD**2 > 1.0:
                modes[k, MODE_LOCATION], modes[k, MODE_SD] = log(centre) + slope / curvature, 1.0 / math.sqrt(curvature)
    return dropped_weight


@jit_subroutine
def compute_masses(workspace: Workspace, entry: int, n_counts: int) -> None:
    """Write the mixture's probabilities of the first `n_counts` values of the COUNTS buffer to the MASSES buffer."""
    prepare_log_intervals(workspace, n_counts)
    masses, block, cached_constant = workspace.buffers[MASSES], workspace.block, 0
    for i in range(n_counts):
        masses[i] = 0.0
    for k in range(len(workspace.modes)):
        weight = workspace.modes[k, MODE_WEIGHT]
        if weight > 0.0:
            cached_constant = compute_log_masses(workspace, entry, k, n_counts, False, cached_constant)
            for i in range(n_counts):
                masses[i] += weight * to_mass(block[OUT + i])


@jit_inline
def to_mass(log_mass: float) -> float:
    return exp(_MIN_LOG_MASS if log_mass < _MIN_LOG_MASS else log_mass)


@jit_subroutine
def prepare_log_intervals(workspace: Workspace, n_counts: int) -> None:
    """Compute the upper bound and the width in log y of each count's rounding interval, if any term needs them."""
    counts, upper, width = workspace.buffers[COUNTS], workspace.buffers[_LOG_UPPER], workspace.buffers[_LOG_WIDTH]
    for k in range(len(workspace.metadata)):
        if workspace.metadata[k, TERM_TYPE] == _ROUNDED_LOG:
            for i in range(n_counts):
                relative_width = 1.0 / abs(counts[i] - 0.5)
                upper[i], width[i] = log(counts[i] + 0.5), log_near_one(1.0 + relative_width, relative_width)
            return


@jit_subroutine
def compute_log_masses(
    workspace: Workspace, entry: int, term_index: int, n_counts: int, cumulative: bool, cached_constant: int
) -> int:
    """Write one term's log probabilities of the first `n_counts` COUNTS to the output row of `workspace.block`.

    Call `prepare_log_intervals` first. With `cumulative`, a rounded term writes its log cdf instead. `cached_constant`
    is the address of the constant kernel whose values are in the _CONSTANTS buffer, or 0. Return its new value.
    """
    block, parameters = workspace.block, workspace.parameters[term_index, :, entry]
    counts, constants = workspace.buffers[COUNTS], workspace.buffers[_CONSTANTS]
    term_type, constant = workspace.metadata[term_index, TERM_TYPE], workspace.metadata[term_index, _CONSTANT]
    if term_type == DISCRETE:
        trials = parameters[TRIALS] if parameters[TRIALS] < math.inf else 0.0
        for i in range(n_counts):
            block[Y + i], block[WIDTH + i] = counts[i], trials
    else:
        origin, inverse_unit = parameters[_ORIGIN], 1.0 / parameters[_UNIT]
        log_uppers, log_widths = workspace.buffers[_LOG_UPPER], workspace.buffers[_LOG_WIDTH]
        for i in range(n_counts):
            upper, width = (log_uppers[i], log_widths[i]) if term_type == _ROUNDED_LOG else (counts[i] + 0.5, 1.0)
            block[Y + i] = (upper - origin) * inverse_unit
            block[WIDTH + i] = math.inf if cumulative | (counts[i] == 0.0) else width * inverse_unit
    if constant and constant != cached_constant:
        call_kernel(constant, block, n_counts)
        for i in range(n_counts):
            constants[i] = block[OUT + i]
    for j in range(workspace.metadata[term_index, _N_PREDICTORS]):
        predictor_row, eta = block[MU + j * ROW :], parameters[_PREDICTORS + j]
        for i in range(n_counts):
            predictor_row[i] = eta
    call_kernel(workspace.metadata[term_index, _KERNEL], block, n_counts)
    if constant:
        for i in range(n_counts):
            block[OUT + i] += constants[i]
    return constant if constant else cached_constant
