"""The CRPS of a transformed location-scale family, continuous or rounded, from its tail tables.

This is the fast path for the default candidates. It returns NaN where its accuracy is not assured, and the caller then
falls back to the generic adaptive quadrature. Throughout, link(y) = centre + scale u, and `distance` is |u|.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple

from perseo_cv.distributions.crps.tail_table import N_COEFFICIENTS, PANEL_EDGES, build_tail_tables, is_location_scale
from perseo_cv.distributions.parametric import Parametric
from perseo_cv.distributions.scaling import Scaling
from perseo_cv.families.links import IDENTITY, LOG, LOGIT
from perseo_cv.numerics.arrays import Bools, Floats, Ints
from perseo_cv.numerics.compile import jit_cached, jit_inline, jit_reduction
from perseo_cv.numerics.elementary import exp, log, polynomial
from perseo_cv.numerics.quadrature import compute_gauss_legendre

_to_tuple: Any = to_fixed_tuple  # Its annotations include an argument that callers do not pass.

_LINKS = (IDENTITY, LOG, LOGIT)
_IDENTITY, _LOG, _LOGIT = range(3)
_NODES, _WEIGHTS = compute_gauss_legendre(8)
_N_PANELS = len(PANEL_EDGES) - 1
# Integration stops when the remainder is below this fraction of the CRPS.
_TOLERANCE = 1e-7
# Eight nodes resolve the derivative of the inverse link over an interval of this length on the link scale.
_MAX_STEP_LENGTH = 4.0
_MAX_STEPS = 400
# A sum over counts is replaced by an Euler-Maclaurin corrected integral from _MIN_SMOOTH_COUNT upwards, if the scale of
# the distribution is at least _MIN_SMOOTH_SCALE counts.
_MIN_SMOOTH_COUNT = 6.0
_MIN_SMOOTH_SCALE = 3.0


class _Entry(NamedTuple):
    """The distribution of one entry. `table_index` selects its table in `coefficients` and `edge_tails`."""

    link: int
    centre: float
    scale: float
    table_index: int
    coefficients: Floats
    edge_tails: Floats


def compute_tabulated_crps(base: Parametric, scaling: Scaling, y: Floats, rounded: bool) -> Floats:
    """Return `Distribution.compute_fast_crps` for `base` back-transformed by `scaling`."""
    # For a family with shape parameters, the table is imprecise in the far tails, and exp amplifies that error. Its
    # density can also be much narrower at the mode than its scale, which the sum over counts would not detect.
    has_shapes = bool(base.family.get_parameter_names("shape"))
    is_unsupported = (has_shapes and (rounded or scaling.link == LOG)) or (rounded and scaling.link == LOGIT)
    if is_unsupported or scaling.link not in _LINKS or not is_location_scale(base.family):
        return np.full(y.shape, np.nan)
    centre, scale, *tables = build_tail_tables(base)
    centre, scale = scaling.origin + scaling.unit * centre, scaling.unit * scale
    compute_crps = _compute_rounded_crps if rounded else _compute_continuous_crps
    crps = compute_crps(np.array(y, ndmin=2, order="C"), _LINKS.index(scaling.link), centre, scale, *tables)
    return crps.reshape(y.shape)


@jit_inline
def _to_y(entry: _Entry, u: float) -> float:
    link_value = entry.centre + entry.scale * u
    if entry.link == _IDENTITY:
        return link_value
    return exp(link_value) if entry.link == _LOG else 1.0 / (1.0 + exp(-link_value))


@jit_inline
def _to_u(entry: _Entry, y: float) -> float:
    link_value = y if entry.link == _IDENTITY else log(y if entry.link == _LOG else y / (1.0 - y))
    return (link_value - entry.centre) / entry.scale


@jit_inline
def _differentiate_inverse_link(link: int, link_value: float) -> float:
    """Return dy / d link(y) at link(y) = `link_value`."""
    exponential = exp(-abs(link_value) if link == _LOGIT else (link_value if link == _LOG else 0.0))
    return exponential / ((1.0 + exponential) * (1.0 + exponential)) if link == _LOGIT else exponential


@jit_inline
def _find_panel(distance: float) -> int:
    """Return the index of the panel that contains `distance`, or _N_PANELS beyond the last edge."""
    panel = 0
    while panel < _N_PANELS and distance >= PANEL_EDGES[panel + 1]:
        panel += 1
    return panel


@jit_inline
def _get_interpolant(entry: _Entry, side: int, panel: int) -> tuple:
    """Return a panel's midpoint, inverse half-width, tail probability at its inner edge, and coefficients.

    `side` is 0 for the lower tail and 1 for the upper tail.
    """
    coefficients = _to_tuple(entry.coefficients[entry.table_index, side, panel], N_COEFFICIENTS)
    low, high = PANEL_EDGES[panel], PANEL_EDGES[panel + 1]
    return 0.5 * (low + high), 2.0 / (high - low), entry.edge_tails[entry.table_index, side, panel], coefficients


@jit_inline
def _evaluate_tail(interpolant: tuple, distance: float) -> float:
    midpoint, inverse_half_width, max_tail, coefficients = interpolant
    tail = exp(polynomial((distance - midpoint) * inverse_half_width, coefficients))
    return max_tail if tail > max_tail else tail  # The polynomial oscillates in a panel where the tail underflows.


@jit_reduction
def _integrate_interval(
    interpolant: tuple, low: float, high: float, squared: bool, link: int, centre: float, signed_scale: float
) -> float:
    """Integrate a tail or its square over y, between the distances `low` and `high`, by Gauss-Legendre quadrature."""
    total = 0.0
    for node in range(len(_NODES)):
        distance = low + (high - low) * _NODES[node]
        tail = _evaluate_tail(interpolant, distance)
        total += (
            _WEIGHTS[node]
            * (tail * tail if squared else tail)
            * _differentiate_inverse_link(link, centre + signed_scale * distance)
        )
    return total * (high - low) * abs(signed_scale)


@jit_cached
def _integrate_tail(entry: _Entry, side: int, squared: bool, low: float, y_limit: float, partial_crps: float) -> float:
    """Integrate a tail or its square over y, outwards from the distance `low` to y = `y_limit`.

    The result will be added to `partial_crps`, so the tolerance is relative to their sum.
    """
    sign = 2.0 * side - 1.0
    max_distance = sign * _to_u(entry, y_limit) if abs(y_limit) < math.inf else math.inf
    max_step = math.inf if entry.link == _IDENTITY else _MAX_STEP_LENGTH / entry.scale
    total, panel = 0.0, _find_panel(low)
    for _ in range(_MAX_STEPS):
        if low >= max_distance:
            return total
        if abs(y_limit) < math.inf:
            remaining_length = abs(y_limit - _to_y(entry, sign * low))
        else:
            # For an infinite range, the interval up to twice the current distance approximates the remainder.
            slope = _differentiate_inverse_link(entry.link, entry.centre + sign * entry.scale * low)
            remaining_length = max(low, 1.0) * entry.scale * slope
        max_tail = entry.edge_tails[entry.table_index, side, panel]
        if remaining_length * max_tail * (max_tail if squared else 1.0) <= _TOLERANCE * (partial_crps + total):
            return total
        if panel == _N_PANELS:
            break
        high = min(PANEL_EDGES[panel + 1], low + max_step, max_distance)
        total += _integrate_interval(
            _get_interpolant(entry, side, panel), low, high, squared, entry.link, entry.centre, sign * entry.scale
        )
        low, panel = high, panel + (high == PANEL_EDGES[panel + 1])
    return math.nan


@jit_inline
def _compute_pivot_crps(entry: _Entry, pivot: float, lower_bound: float, partial_crps: float) -> float:
    """Return the CRPS of max(Y, `lower_bound`) at u = `pivot`, the larger of the centre and the lower bound."""
    upper_integral = _integrate_tail(entry, 1, True, pivot, 1.0 if entry.link == _LOGIT else math.inf, partial_crps)
    return upper_integral + _integrate_tail(entry, 0, True, 0.0, lower_bound, partial_crps + upper_integral)


@jit_inline
def _compute_crps_increment(entry: _Entry, pivot: float, y: float, partial_crps: float) -> float:
    """Return the change of the CRPS from u = `pivot` to `y`, which is the integral of 2 cdf - 1."""
    step = y - _to_y(entry, pivot)
    return abs(step) - 2.0 * _integrate_tail(entry, int(step > 0.0), False, pivot, y, partial_crps + abs(step))


@jit_cached
def _compute_continuous_crps(
    y: Floats,
    link: int,
    centre: Floats,
    scale: Floats,
    table_indices: Ints,
    is_accurate: Bools,
    coefficients: Floats,
    edge_tails: Floats,
) -> Floats:
    crps = np.full(y.shape, np.nan)
    for i in range(y.shape[1]):
        if is_accurate[i]:
            entry = _Entry(link, centre[i], scale[i], table_indices[i], coefficients, edge_tails)
            centre_crps = _compute_pivot_crps(entry, 0.0, -math.inf if link == _IDENTITY else 0.0, 0.0)
            for j in range(len(y)):
                crps[j, i] = centre_crps + _compute_crps_increment(entry, 0.0, y[j, i], centre_crps)
    return crps


@jit_inline
def _interpolate_tails(entry: _Entry, y: float) -> tuple[float, float]:
    """Return cdf(y) and sf(y). Beyond the last panel they are NaN, unless the tail is negligible."""
    u = _to_u(entry, y)
    side, panel = int(u > 0.0), _find_panel(abs(u))
    if panel < _N_PANELS:
        tail = _evaluate_tail(_get_interpolant(entry, side, panel), abs(u))
    else:
        tail = 0.0 if entry.edge_tails[entry.table_index, side, panel] < _TOLERANCE**2 else math.nan
    return (1.0 - tail, tail) if side else (tail, 1.0 - tail)


@jit_cached
def _evaluate_sf_stencil(entry: _Entry, count: float) -> tuple[float, float, float, float]:
    """Return the sf at `count` - 3/2, - 1/2, + 1/2 and + 3/2."""
    a, b = _interpolate_tails(entry, count - 1.5)[1], _interpolate_tails(entry, count - 0.5)[1]
    return a, b, _interpolate_tails(entry, count + 0.5)[1], _interpolate_tails(entry, count + 1.5)[1]


@jit_inline
def _compute_midpoint_correction(a: float, b: float, c: float, d: float) -> float:
    """Return the midpoint sum from a count upwards minus the integral, from the four terms around that count.

    This is the Euler-Maclaurin formula (DLMF 2.10.1), with central differences for the derivatives.
    """
    return (c - b) / 24.0 - 17.0 / 5760.0 * (d - a - 3.0 * (c - b))


@jit_inline
def _integrate_remaining_terms(entry: _Entry, start: float, y: float, partial_crps: float) -> float:
    """Return the sum of a rounded distribution's CRPS terms from the count `start` upwards, for `y` >= `start`."""
    pivot = max(_to_u(entry, start), 0.0)
    total = _compute_pivot_crps(entry, pivot, start, partial_crps)
    a, b, c, d = _evaluate_sf_stencil(entry, start)
    total += _compute_midpoint_correction(a * a, b * b, c * c, d * d)
    if y > start or pivot == 0.0:
        total += _compute_crps_increment(entry, pivot, y, partial_crps + total)
        total += 2.0 * (
            _compute_midpoint_correction(*_evaluate_sf_stencil(entry, y)) - _compute_midpoint_correction(a, b, c, d)
        )
    return total


@jit_inline
def _sum_crps_terms(entry: _Entry, y: float) -> float:
    """Sum (cdf(k + 1/2) - [y <= k])^2 over counts k: term by term, and by integration once the terms vary slowly."""
    edge = 0
    while edge < _N_PANELS and entry.edge_tails[entry.table_index, 0, edge] > _TOLERANCE:
        edge += 1
    has_light_lower_tail = entry.edge_tails[entry.table_index, 0, edge] <= _TOLERANCE
    count = max(np.floor(_to_y(entry, -PANEL_EDGES[edge]) - 0.5), 0.0) if has_light_lower_tail else 0.0
    total = max(count - y, 0.0)
    for _ in range(_MAX_STEPS):
        if count >= _MIN_SMOOTH_COUNT and entry.scale * (count if entry.link == _LOG else 1.0) >= _MIN_SMOOTH_SCALE:
            return total + _integrate_remaining_terms(entry, count, max(y, count), total)
        cdf, sf = _interpolate_tails(entry, count + 0.5)
        total += cdf * cdf if count < y else sf * sf
        count += 1.0
        if count > _MIN_SMOOTH_COUNT and sf <= _TOLERANCE * min(total, 1.0):
            return total + max(y - count, 0.0)
    return math.nan


@jit_cached
def _compute_rounded_crps(
    y: Floats,
    link: int,
    centre: Floats,
    scale: Floats,
    table_indices: Ints,
    is_accurate: Bools,
    coefficients: Floats,
    edge_tails: Floats,
) -> Floats:
    crps = np.full(y.shape, np.nan)
    for i in range(y.shape[1]):
        if is_accurate[i]:
            entry = _Entry(link, centre[i], scale[i], table_indices[i], coefficients, edge_tails)
            for j in range(len(y)):
                crps[j, i] = _sum_crps_terms(entry, y[j, i])
    return crps
