"""Quantiles and means of count distributions, from one ascending summation pass over their probabilities.

Each evaluation of a count cdf costs an integral, and root finding needs ten for each quantile and each mixture
component. The kernels evaluate probabilities much faster. These are summed term by term over short ranges of counts,
and in panels over long ones. The pass tracks an error bound, which brackets each quantile, nearly always to one count.
"""

import math
from collections.abc import Sequence

import numpy as np

from perseo_cv.distributions.count_panels import MIN_PANEL_SIZE, invert_panel_sum, sum_panel
from perseo_cv.distributions.count_terms import (
    CENTRE,
    COUNTS,
    DISCRETE,
    MASSES,
    MIN_SMOOTH_COUNT,
    MODE_LOCATION,
    MODE_SD,
    MODE_WEIGHT,
    N_COUNTS,
    SCRATCH,
    TERM_TYPE,
    TRIALS,
    CountTerm,
    Workspace,
    compute_log_masses,
    compute_masses,
    find_max_parameter,
    locate_modes,
    prepare_log_intervals,
    to_mass,
)
from perseo_cv.families.kernel import OUT
from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.compile import jit_inline, jit_no_alloc
from perseo_cv.numerics.elementary import exp, log

# In standard deviations of a component in log y: a panel that overlaps the range from _SDS_BELOW_MODE below its mode to
# _SDS_ABOVE_MODE above it is at most _MAX_PANEL_SDS wide.
_SDS_BELOW_MODE = 6.0
_SDS_ABOVE_MODE = 3.0
_MAX_PANEL_SDS = 14.0
# The starting points to try, in standard deviations below the modes. The first is a placeholder for the count zero.
_START_SDS = np.array([0.0, 3.0, 4.5, 5.75, 6.5, 7.5, 9.0, 12.0])
# The relative error of a kernel.
_KERNEL_ERROR = 3e-9
# The tolerance of the panels is set so that about this fraction of quantiles is left for root finding.
_UNRESOLVED_FRACTION = 3e-3
# The relative tolerance of a mean.
_MEAN_TOLERANCE = 1e-7
# The trapezoid rule's step in standard deviations, and the largest relative change of the sum when the step is doubled.
_TRAPEZOID_STEP = 0.6
_COARSE_RULE_TOLERANCE = 3e-4
_MAX_STEPS = 60
_MAX_COUNT = 1e60


def compute_fractional_quantiles(terms: Sequence[CountTerm], p: Floats) -> tuple[Floats, Floats]:
    """Return x and its error bound, where ceil(x) is the quantile at `p`. Both are NaN where the pass is inconclusive.

    `p` has shape (n_probabilities, n_entries). Where counts are summed term by term, x is the exact quantile and the
    error is zero. Inside a panel, x is a smooth function of the parameters.
    """
    quantiles, errors = np.full((2, *p.shape), np.nan)
    _fill_quantiles(Workspace.from_terms(terms), np.array(p, order="C"), quantiles, errors)
    return quantiles, errors


def compute_count_mean(term: CountTerm) -> Floats:
    """Return the mean of each entry, or NaN where the tail is too heavy for the sum to converge."""
    means = np.empty(len(term.centre))
    _fill_means(Workspace.from_terms([term]), means)
    return means


@jit_no_alloc
def _fill_quantiles(workspace: Workspace, p: Floats, quantiles: Floats, errors: Floats) -> None:
    for entry in range(p.shape[1]):
        _fill_entry_quantiles(workspace, entry, p[:, entry], quantiles[:, entry], errors[:, entry])


@jit_no_alloc
def _fill_means(workspace: Workspace, means: Floats) -> None:
    for entry in range(len(means)):
        locate_modes(workspace, entry, 0.0)
        mean = _integrate_mean_by_trapezoids(workspace, entry)
        means[entry] = _sum_mean_by_panels(workspace, entry) if math.isnan(mean) else mean


@jit_inline
def _fill_entry_quantiles(workspace: Workspace, entry: int, p: Floats, quantiles: Floats, errors: Floats) -> None:
    """Run the summation pass for one entry, writing to `quantiles` and `errors` as the sum reaches each `p`."""
    min_p, max_p = 1.0, 0.0
    for probability in p:
        min_p, max_p = min(min_p, probability), max(max_p, probability)
    centre, trials = find_max_parameter(workspace, entry, CENTRE), find_max_parameter(workspace, entry, TRIALS)
    tolerance = max(_UNRESOLVED_FRACTION * min(min_p, 1.0 - max_p) / (30.0 + centre), 1e-13)
    dropped_weight = locate_modes(workspace, entry, 0.2 * tolerance)
    start, zero_mass, total, lower_tail_error = _skip_lower_tail(workspace, entry, min_p, tolerance)
    sum_error, width, max_sds = dropped_weight + lower_tail_error, 8.0, math.sqrt(-2.0 * log(1.0 - max_p))
    for j in range(len(p)):
        if p[j] < zero_mass * (1.0 - _KERNEL_ERROR):
            quantiles[j], errors[j] = 0.0, 0.0
    for _ in range(_MAX_STEPS):
        end = _find_panel_end(workspace.modes, start, width, max_sds) if trials == math.inf else start
        if end - start < MIN_PANEL_SIZE:
            n_counts = int(min(8.0 if start + centre < 2.0 else N_COUNTS, trials + 1.0 - start))
            _compute_consecutive_masses(workspace, entry, start, n_counts)
            for i in range(n_counts):
                previous_total, total = total, total + workspace.buffers[MASSES, i]
                margin = sum_error + _KERNEL_ERROR * total
                for j in range(len(p)):
                    if previous_total + margin < p[j] <= total - margin:
                        quantiles[j], errors[j] = start + i, 0.0
            start, width = start + n_counts, max(width, 1.0)
        else:
            mass, interpolation_error, endpoint_error = sum_panel(workspace, entry, start, end, False)
            if not interpolation_error <= tolerance:
                width = 0.6 * log(end / start)
                continue
            sum_error += interpolation_error + endpoint_error
            for j in range(len(p)):
                if total < p[j] <= total + mass:
                    quantiles[j], errors[j] = invert_panel_sum(
                        workspace, start, end, p[j] - total, sum_error + _KERNEL_ERROR * p[j]
                    )
            start, total, width = end, total + mass, 1.5 * width
        if not total < max_p or start > min(trials, _MAX_COUNT):
            return


@jit_inline
def _skip_lower_tail(
    workspace: Workspace, entry: int, min_p: float, tolerance: float
) -> tuple[float, float, float, float]:
    """Return the count at which the pass starts, P(Y = 0), P(Y < start), and the error bound of P(Y < start).

    The kernel of a rounded term gives its cdf. For a discrete term, p(y) increases from the count 1 to the mode, so
    y p(y) bounds its mass from 1 to y.
    """
    counts, modes = workspace.buffers[COUNTS], workspace.modes
    rounded_cdf, discrete_mass = workspace.buffers[MASSES], workspace.buffers[SCRATCH]
    for i in range(8):
        log_count = math.inf
        for k in range(len(modes)):
            if modes[k, MODE_WEIGHT] > 0.0:
                log_count = min(log_count, modes[k, MODE_LOCATION] - _START_SDS[i] * modes[k, MODE_SD])
        counts[i], rounded_cdf[i], discrete_mass[i] = np.floor(exp(log_count)) if i else 0.0, 0.0, 0.0
    if not MIN_SMOOTH_COUNT <= counts[1] < _MAX_COUNT:
        return 0.0, 0.0, 0.0, 0.0
    prepare_log_intervals(workspace, 8)
    cached_constant = 0
    for k in range(len(modes)):
        if modes[k, MODE_WEIGHT] > 0.0:
            cached_constant = compute_log_masses(workspace, entry, k, 8, True, cached_constant)
            accumulator = discrete_mass if workspace.metadata[k, TERM_TYPE] == DISCRETE else rounded_cdf
            for i in range(8):
                accumulator[i] += modes[k, MODE_WEIGHT] * to_mass(workspace.block[OUT + i])
    for i in range(1, 8):
        error = counts[i] * discrete_mass[i]
        if counts[i] >= MIN_SMOOTH_COUNT and error <= 2.0 * tolerance and rounded_cdf[i] < 0.9 * min_p:
            return counts[i] + 1.0, discrete_mass[0] + rounded_cdf[0], discrete_mass[0] + rounded_cdf[i], error
    return 0.0, 0.0, 0.0, 0.0


@jit_inline
def _find_panel_end(modes: Floats, start: float, width: float, max_sds: float) -> float:
    """Return the exclusive end of a panel that begins at the count `start` and is at most `width` wide in log y.

    The panel ends early where it is `max_sds` standard deviations above every mode.
    """
    if start < MIN_SMOOTH_COUNT:
        return start
    log_start = log(start)
    log_end, log_limit = log_start + width, -math.inf
    for k in range(len(modes)):
        location, sd = modes[k, MODE_LOCATION], modes[k, MODE_SD]
        log_limit = max(log_limit, location + max_sds * sd)
        if log_start < location + _SDS_ABOVE_MODE * sd:
            log_end = min(log_end, max(location - _SDS_BELOW_MODE * sd, log_start + _MAX_PANEL_SDS * sd))
    return np.ceil(exp(min(log_end, log_limit) if log_start < log_limit else log_end)) + 1.0


@jit_inline
def _compute_consecutive_masses(workspace: Workspace, entry: int, start: float, n_counts: int) -> None:
    for i in range(n_counts):
        workspace.buffers[COUNTS, i] = start + i
    compute_masses(workspace, entry, n_counts)


@jit_inline
def _integrate_mean_by_trapezoids(workspace: Workspace, entry: int) -> float:
    """Return one term's mean as the integral of y^2 p(y) over log y, or NaN unless p is smooth and far from y = 0."""
    location, step = workspace.modes[0, MODE_LOCATION], _TRAPEZOID_STEP * workspace.modes[0, MODE_SD]
    counts = workspace.buffers[COUNTS]
    mode, even_sum, odd_sum = exp(location), 0.0, 0.0
    if not mode * step > 2.0:
        return math.nan
    for direction in (1.0, -1.0):
        converged, node_offset = False, 0.5
        while not converged:
            for i in range(16):
                counts[i] = exp(location + direction * step * (node_offset + i))
            compute_masses(workspace, entry, 16)
            for i in range(16):
                value = step * counts[i] * counts[i] * workspace.buffers[MASSES, i]
                if not (MIN_SMOOTH_COUNT <= counts[i] < _MAX_COUNT and node_offset < 100.0):
                    return math.nan
                even_sum, odd_sum = (
                    (even_sum + value, odd_sum) if (i % 2 == 0) == (direction > 0.0) else (even_sum, odd_sum + value)
                )
                if value < 0.1 * _MEAN_TOLERANCE * (even_sum + odd_sum):
                    converged = True
                    break
            node_offset += 16.0
    return even_sum + odd_sum if abs(even_sum - odd_sum) <= _COARSE_RULE_TOLERANCE * (even_sum + odd_sum) else math.nan


@jit_inline
def _sum_mean_by_panels(workspace: Workspace, entry: int) -> float:
    """Return the sum of y p(y) over all counts, or NaN if it does not converge."""
    centre = find_max_parameter(workspace, entry, CENTRE)
    start, total, width, min_magnitude = 0.0, 0.0, 8.0, centre if centre > 1.0 else 0.0
    for _ in range(_MAX_STEPS):
        end = _find_panel_end(workspace.modes, start, width, _SDS_ABOVE_MODE)
        if end - start < MIN_PANEL_SIZE:
            _compute_consecutive_masses(workspace, entry, start, N_COUNTS)
            for i in range(N_COUNTS):
                total += (start + i) * workspace.buffers[MASSES, i]
            start, width = start + N_COUNTS, max(width, 1.0)
            remainder = start * start * workspace.buffers[MASSES, N_COUNTS - 1]
        else:
            panel_sum, error, _ = sum_panel(workspace, entry, start, end, True)
            if not error <= _MEAN_TOLERANCE * max(total + panel_sum, min_magnitude):
                width = 0.6 * log(end / start)
                continue
            start, total, width = end, total + panel_sum, 2.0 * log(end / start)
            remainder = workspace.buffers[MASSES, N_COUNTS - 1]
        if start > centre + 2.0 and remainder <= 0.1 * _MEAN_TOLERANCE * total:
            return total
        if not start < _MAX_COUNT:
            break
    return math.nan
