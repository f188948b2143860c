"""The sum of p(y) over a long range of counts (a panel), from evaluations at a few fractional counts.

A Chebyshev series in log y interpolates y p(y), and the Euler-Maclaurin formula converts its integral to a sum:

    p(a) + ... + p(b) = integral of p from a - 1/2 to b + 1/2, minus (p'(b + 1/2) - p'(a - 1/2)) / 24
"""

import math

import numpy as np

from perseo_cv.distributions.count_terms import COUNTS, INTEGRAL, MASSES, N_COUNTS, SERIES, Workspace, compute_masses
from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.compile import jit_inline, jit_reduction, jit_subroutine
from perseo_cv.numerics.elementary import exp, log

_N_NODES = N_COUNTS
_ANGLES = np.pi * (np.arange(_N_NODES)[::-1] + 0.5) / _N_NODES
_NODES = np.cos(_ANGLES)
# The discrete cosine transform from the values at the nodes to Chebyshev coefficients.
_VALUES_TO_SERIES = (
    np.cos(np.arange(_N_NODES)[:, None] * _ANGLES) * np.r_[1.0, np.full(_N_NODES - 1, 2.0)][:, None] / _N_NODES
)
# The weights of Fejér's first quadrature rule.
_WEIGHTS = (2 / (1 - np.arange(0, _N_NODES, 2) ** 2.0)) @ _VALUES_TO_SERIES[::2]
# 1 / (2 j), the factor of coefficient j in the antiderivative of a Chebyshev series.
_ANTIDERIVATIVE_FACTORS = 0.5 / np.maximum(np.arange(_N_NODES + 1), 1)

MIN_PANEL_SIZE = 48.0
"""A panel of fewer counts saves no time, and p(y) may vary too rapidly in it for the Euler-Maclaurin formula."""
# A bound on that formula's next term, 7 p''' / 5760, as a multiple of p'. Where p' is zero, p / 10 replaces it.
_REMAINDER_BOUND = 5e-3


@jit_subroutine
def sum_panel(workspace: Workspace, entry: int, start: float, end: float, weighted: bool) -> tuple[float, float, float]:
    """Sum p(y), or y p(y) if `weighted`, over the counts in [`start`, `end`).

    Return the sum, the interpolation error, and the Euler-Maclaurin remainder at the two endpoints.
    """
    counts, masses = workspace.buffers[COUNTS], workspace.buffers[MASSES]
    series, integral = workspace.buffers[SERIES], workspace.buffers[INTEGRAL]
    log_start, half_width = _compute_log_interval(start, end)
    for i in range(_N_NODES):
        counts[i] = exp(log_start + half_width * (1.0 + _NODES[i]))
    compute_masses(workspace, entry, _N_NODES)
    for i in range(_N_NODES):
        masses[i] *= counts[i] * (counts[i] if weighted else 1.0)
    for j in range(_N_NODES):
        series[j] = _compute_dot_product(_VALUES_TO_SERIES[j], masses)
    integral[0], integral[1] = 0.0, half_width * (series[0] - 0.5 * series[2])
    for j in range(2, _N_NODES + 1):
        integral[j] = half_width * (series[j - 1] - series[j + 1]) * _ANTIDERIVATIVE_FACTORS[j]
    sum_at_start, _, start_slope = _evaluate_partial_sum(workspace, -1.0, start - 0.5, half_width)
    integral[0] = -sum_at_start
    total, _, end_slope = _evaluate_partial_sum(workspace, 1.0, end - 0.5, half_width)
    last_terms = (
        abs(series[_N_NODES - 1])
        + abs(series[_N_NODES - 2])
        + 0.25 * (abs(series[_N_NODES - 3]) + abs(series[_N_NODES - 4]))
    )
    return total, half_width * last_terms * (4.0 / _N_NODES), _REMAINDER_BOUND * (abs(start_slope) + abs(end_slope))


@jit_inline
def invert_panel_sum(
    workspace: Workspace, start: float, end: float, target: float, sum_error: float
) -> tuple[float, float]:
    """Return the fractional count at which the last summed panel reaches `target`, and its error bound, or two NaNs.

    `sum_error` is the error bound of the sum. Halley's method starts at the node where the cumulative quadrature sum
    first reaches `target`.
    """
    log_start, half_width = _compute_log_interval(start, end)
    i, cumulative = 0, half_width * _WEIGHTS[0] * workspace.buffers[MASSES, 0]
    while cumulative < target and i < _N_NODES - 1:
        i += 1
        cumulative += half_width * _WEIGHTS[i] * workspace.buffers[MASSES, i]
    y = workspace.buffers[COUNTS, i]
    for _ in range(12):
        total, mass, slope = _evaluate_partial_sum(workspace, (log(y) - log_start) / half_width - 1.0, y, half_width)
        step, log_slope = (target - total) / mass, slope / mass
        error = (
            2.0 * sum_error / mass
            + _REMAINDER_BOUND * (0.1 + abs(log_slope))
            + abs(log_slope) * step * step
            + 1e-13 * y
        )
        y += step / max(1.0 + 0.5 * step * log_slope, 0.5)
        if not (mass > 0.0 and start - 0.5 <= y <= end - 0.5):
            break
        if abs(step) < max(0.1, 1e-7 * y):
            return (y - 0.5, error) if error * max(abs(log_slope), 1.0 / y) < 0.1 else (math.nan, math.nan)
    return math.nan, math.nan


@jit_inline
def _compute_log_interval(start: float, end: float) -> tuple[float, float]:
    """Return the lower bound and the half-width of a panel in log y."""
    return log(start - 0.5), 0.5 * log((end - 0.5) / (start - 0.5))


@jit_subroutine
def _evaluate_partial_sum(workspace: Workspace, x: float, y: float, half_width: float) -> tuple[float, float, float]:
    """Return the panel's sum over the counts below `y`, p(y) and p'(y). `x` is log y mapped to [-1, 1]."""
    series, integral = workspace.buffers[SERIES], workspace.buffers[INTEGRAL]
    t, next_t, u, next_u = 1.0, x, 0.0, 1.0  # T(j) and U(j - 1), the Chebyshev polynomials of both kinds.
    area, value, slope = 0.0, 0.0, 0.0
    for j in range(_N_NODES + 1):
        area, value, slope = area + integral[j] * t, value + series[j] * t, slope + j * series[j] * u
        t, next_t, u, next_u = next_t, 2.0 * x * next_t - t, next_u, 2.0 * x * next_u - u
    slope = (slope / half_width - value) / (y * y)
    return area - slope / 24.0, value / y, slope


@jit_reduction
def _compute_dot_product(a: Floats, b: Floats) -> float:
    total = 0.0
    for i in range(_N_NODES):
        total += a[i] * b[i]
    return total
