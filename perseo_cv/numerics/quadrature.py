"""Quadrature rules on [0, 1], and adaptive integrals and sums of many decreasing functions at once.

Compiled loops use the rules as constants, for one panel of an integral or of a long sum.
"""

import functools
from collections.abc import Callable

import numpy as np
from numpy.polynomial import Legendre

from perseo_cv.numerics.arrays import Floats, Ints

# Integration stops at this distance, whose square does not yet overflow.
_MAX_DISTANCE = 1e140
_MIN_SCALE = 1e-160

_N_NODES = 17
_CHEBYSHEV_NODES = (1 - np.cos(np.linspace(0, np.pi, _N_NODES)))[:, None] / 2
# The initial panels end at these multiples of `scale`.
_INITIAL_EDGES = np.array([0.0, 3.0, 30.0, 2e5, np.inf])[:, None]
# A panel is bisected while its fine and coarse rules differ by more than this fraction of the total. The coarse rule
# uses every second node.
_TOLERANCE = 1e-6
_MAX_SPLITS = 40
# Beyond this distance, a sum over integers is indistinguishable from an integral.
_CONTINUOUS_DISTANCE = 1e5

DecreasingFunction = Callable[[Ints, Floats], Floats]


@functools.cache
def compute_gauss_legendre(n_nodes: int) -> tuple[Floats, Floats]:
    """Return the nodes and weights of the Gauss-Legendre rule on (0, 1)."""
    nodes, weights = np.polynomial.legendre.leggauss(n_nodes)
    return (nodes + 1) / 2, weights / 2


def compute_gauss_lobatto(n_nodes: int) -> tuple[Floats, Floats]:
    """Return the nodes and weights of the Gauss-Lobatto rule on [0, 1], which includes both endpoints."""
    legendre = Legendre.basis(n_nodes - 1, domain=(0, 1))
    # `roots` has a complex dtype, though all roots of a Legendre polynomial's derivative are real.
    nodes = np.concatenate([[0.0], legendre.deriv().roots().real, [1.0]])
    return nodes, 1 / (n_nodes * (n_nodes - 1) * legendre(nodes) ** 2)


def compute_euler_maclaurin_rule(n_nodes: int) -> tuple[Floats, Floats, Floats]:
    """Return (nodes, weights, cumulative), to sum a smooth f over N integers from its values at Gauss nodes.

    The integers are the midpoints of N equal subintervals of the panel. By the Euler-Maclaurin formula (DLMF 2.10.1),
    their sum has the weights `N weights[0] + weights[1] / N + weights[2] / N^3`. The partial sum up to a node, with
    half of its last term, is `f @ (N cumulative[0] + cumulative[1] / N)`.
    """
    nodes, gauss_weights = compute_gauss_legendre(n_nodes)
    vandermonde = np.polynomial.legendre.legvander(2 * nodes - 1, n_nodes - 1)
    to_series = np.linalg.inv(vandermonde)

    def differentiate_basis(order: int, x: Floats | float) -> Floats:
        """Return a derivative of each node's Lagrange polynomial at `x`. Order -1 is the integral from 0."""
        if order < 0:
            series = np.polynomial.legendre.legint(to_series, lbnd=-1, scl=0.5)
        else:
            series = np.polynomial.legendre.legder(to_series, order, scl=2)
        return np.polynomial.legendre.legval(2 * np.asarray(x) - 1, series)

    first_difference, third_difference = (
        differentiate_basis(order, 1.0) - differentiate_basis(order, 0.0) for order in (1, 3)
    )
    cumulative = (
        differentiate_basis(-1, nodes),
        differentiate_basis(1, nodes) / 12 + differentiate_basis(1, 0.0)[:, None] / 24,
    )
    return (
        nodes,
        np.array([gauss_weights, -first_difference / 24, 7 * third_difference / 5760]),
        np.ascontiguousarray(cumulative),
    )


def integrate_decreasing(function: DecreasingFunction, length: Floats, scale: Floats, discrete: bool = False) -> Floats:
    """Integrate `function(indices, distance)` from 0 to `length`, which may be infinite, for each entry of `length`.

    `function` is positive and decreasing, with an initial decay length of about `scale`. With `discrete`, it is instead
    summed over the integer distances below `length`.

    Panels are bisected on the scale of log(scale + distance), so that long ranges and power-law tails are cheap. The
    rule has nodes at both ends of a panel, so it cannot miss a drop of a monotone function.
    """
    n_entries = len(length)
    scale = np.maximum(scale, 1.0 if discrete else _MIN_SCALE)
    edges = np.minimum(_INITIAL_EDGES * scale, np.minimum(length, _MAX_DISTANCE))
    edges = np.floor(edges) if discrete else edges
    indices, low, high = np.tile(np.arange(n_entries), len(edges) - 1), edges[:-1].ravel(), edges[1:].ravel()
    total = np.zeros(n_entries)
    for n_splits in range(_MAX_SPLITS + 1):
        indices, low, high = (column[high > low] for column in (indices, low, high))
        if not len(indices):
            break
        nodes, weights = _build_panel_rules(low, high, scale[indices], discrete)
        values = function(indices, nodes)
        # A function that has reached 0 stays 0, even if its formula overflows at extreme distances.
        values = np.where(np.logical_or.accumulate(values == 0), 0.0, values)
        # Unlike `sum`, `accumulate` adds in the same order for any number of entries.
        fine, coarse = np.add.accumulate(weights * values, axis=1)[:, -1]
        max_error = _TOLERANCE * (total + np.bincount(indices, fine, n_entries))[indices]
        needs_split = (np.abs(fine - coarse) > np.abs(max_error)) & (n_splits < _MAX_SPLITS)
        total += np.bincount(indices[~needs_split], fine[~needs_split], n_entries)
        indices, low, high = indices[needs_split], low[needs_split], high[needs_split]
        middle = low + (high - low) / (1 + np.sqrt((high + scale[indices]) / (low + scale[indices])))
        middle = np.ceil(middle) if discrete else middle
        indices, low, high = np.tile(indices, 2), np.concatenate([low, middle]), np.concatenate([middle, high])
    unbounded_indices = np.flatnonzero(length == np.inf)
    total[unbounded_indices] += _extrapolate_power_tail(function, unbounded_indices)
    return total


def _extrapolate_power_tail(function: DecreasingFunction, indices: Ints) -> Floats:
    """Return the integral beyond _MAX_DISTANCE, assuming that the tail continues as the same power law."""
    distances = np.broadcast_to([[_MAX_DISTANCE / np.e], [_MAX_DISTANCE]], (2, len(indices)))
    inner_value, outer_value = function(indices, distances)
    with np.errstate(all="ignore"):
        exponent = np.log(inner_value / outer_value)
        return np.where(outer_value > 0, outer_value * _MAX_DISTANCE / np.maximum(exponent - 1, 0.0), 0.0)


def _build_panel_rules(low: Floats, high: Floats, scale: Floats, discrete: bool) -> tuple[Floats, Floats]:
    """Return the nodes, (n_nodes, n_panels), and the weights of the fine and coarse rules, (2, n_nodes, n_panels)."""
    log_width = np.log1p((high - low) / (low + scale))
    nodes = low + (low + scale) * np.expm1(log_width * _CHEBYSHEV_NODES)
    weights = _compute_clenshaw_curtis_weights() * (log_width * (nodes + scale))
    if discrete:
        is_summed = low < _CONTINUOUS_DISTANCE
        counts, count_indices = np.unique((high - low)[is_summed], return_inverse=True)
        steps, step_weights = _build_summation_rules(counts)
        nodes = np.floor(nodes)
        nodes[:, is_summed] = low[is_summed] + steps[:, count_indices]
        weights[..., is_summed] = step_weights[..., count_indices]
    return nodes, weights


@functools.cache
def _compute_clenshaw_curtis_weights() -> Floats:
    return _compute_averaging_weights(_CHEBYSHEV_NODES, np.array([np.inf]))


def _build_summation_rules(counts: Floats) -> tuple[Floats, Floats]:
    """Return integer nodes and weights for sums over 0, ..., count - 1. A short sum is taken term by term."""
    node_indices = np.arange(_N_NODES)[:, None]
    padded_counts = np.maximum(counts, _N_NODES)
    steps = node_indices + np.round((padded_counts - _N_NODES) * _CHEBYSHEV_NODES)
    weights = padded_counts * _compute_averaging_weights((steps + 0.5) / padded_counts, padded_counts)
    return np.minimum(steps, counts - 1), np.where(counts <= _N_NODES, node_indices < counts, weights)


def _compute_averaging_weights(nodes: Floats, counts: Floats) -> Floats:
    """Return weights on all nodes, and on every second node, for a polynomial's mean over `counts` midpoints.

    The midpoints are those of equal subintervals of (0, 1). The Gram polynomials (DLMF 18.19: Hahn polynomials with
    both parameters 0) are orthogonal on them, so all but the first have mean 0. For an infinite count they are the
    Legendre polynomials.
    """
    x = 4 * nodes - 2
    gram = [np.ones_like(x), x]
    for k in range(1, _N_NODES - 1):
        gram.append(x * gram[k] - (1 - (k / counts) ** 2) / (1 - 0.25 / k**2) * gram[k - 1])
    values = np.moveaxis(np.array(gram), -1, 0)
    weights = np.zeros((2, *nodes.shape))
    for step in (1, 2):
        size = len(nodes[::step])
        weights[step - 1, ::step] = np.linalg.solve(values[:, :size, ::step], np.eye(size)[0]).T
    return weights
