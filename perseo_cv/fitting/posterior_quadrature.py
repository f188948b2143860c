"""Quadrature over the posterior of the predictors of the scale and of mu, in standardised variables a and b.

The outer rule is in a, for the scale. Each of its nodes has an inner Gauss-Hermite rule in b, for mu.

For a new group, the normal distribution of mu's predictor may be far wider than the family itself. The integrand then
has a mode that is narrow relative to the normal, and a heavy tail adds a second mode at the normal's centre. So
`integrate_over_mu` uses the trapezoid rule after a sinh map, whose nodes are dense at the first mode and sparser with
distance from it.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import special

from perseo_cv.numerics.arrays import Bools, Floats

# The posterior of a log scale has a long right tail, which gives an outlier most of its probability. So the nodes in a
# extend far to the right.
_SKEWED_SCALE_POINTS = np.array([-1.6, 0.0, 1.6, 3.6, 7.0])
# The number of nodes in b for each of those. The error of mu matters little where the scale is already large.
_SKEWED_N_MU_NODES = (3, 3, 3, 1, 1)
# The number of nodes in b where mu's posterior is wide: for the central scale nodes in total, and for each tail node.
_N_WIDE_CENTRAL_NODES = 63
_N_WIDE_TAIL_NODES = 7

# The bisection for the likelihood's mode covers this many standard deviations of the normal on each side.
_SEARCH_RADIUS_SDS = 12.0
_N_BISECTIONS = 13
_N_SINH_NODES = 27
# The sinh rule extends this many standard deviations beyond both modes.
_MARGIN_SDS = 5.0

ShiftedKernel = Callable[[Floats, int], Floats]
"""Takes (shift, n_outputs), and returns the kernel's first outputs with the shift added to mu's predictor."""


class ScaleNode(NamedTuple):
    """One node of the outer rule."""

    point: float  # The value of a.
    weight: Floats  # By feature and sample.
    n_mu_nodes: int  # The size of the Gauss-Hermite rule in b.


@cache
def compute_gauss_hermite(n_nodes: int) -> tuple[Floats, Floats]:
    """Return the Gauss-Hermite points and weights for an expectation under a standard normal."""
    points, weights = special.roots_hermitenorm(n_nodes)
    return points, weights / weights.sum()


def build_normal_scale_nodes(n_scale_nodes: int, n_mu_nodes: int) -> list[ScaleNode]:
    """Return the Gauss-Hermite rule in a."""
    rule = compute_gauss_hermite(n_scale_nodes)
    return [ScaleNode(point, weight, n_mu_nodes) for point, weight in zip(*rule, strict=True)]


def build_skewed_scale_nodes(log_sd_error: Floats, direction: float) -> list[ScaleNode]:
    """Return the trapezoid rule in a for a variance with an inverse gamma posterior.

    `log_sd_error` is the posterior standard deviation of the log standard deviation. With c = 2 `log_sd_error` and
    u = c a, the log density is -u / 2 - (u + exp(-u) - 1) / c^2. It is exact for normal values under limma's prior, and
    tends to a standard normal as c tends to zero. `direction` is the sign of a that increases the variance.
    """
    c = np.maximum(2 * log_sd_error, 1e-3)
    u = _SKEWED_SCALE_POINTS[:, None, None] * c
    weights = np.exp(-u / 2 - (u + np.expm1(-u)) / np.square(c)) * np.gradient(_SKEWED_SCALE_POINTS)[:, None, None]
    points = direction * _SKEWED_SCALE_POINTS
    return list(map(ScaleNode, points, weights / weights.sum(axis=0), _SKEWED_N_MU_NODES, strict=True))


def build_mu_nodes(scale_node: ScaleNode, n_scale_nodes: int, has_wide_mu: Bools | None) -> tuple[Floats, Floats]:
    """Return the points in b at `scale_node`, and their weights.

    Where `has_wide_mu`, they are a uniform grid that is dense enough for the mixture's components to overlap.
    """
    points, weights = compute_gauss_hermite(scale_node.n_mu_nodes)
    if has_wide_mu is None or not has_wide_mu.any():
        return points, weights
    is_central = scale_node.n_mu_nodes > 1 or n_scale_nodes == 1
    n_nodes = _N_WIDE_CENTRAL_NODES // min(n_scale_nodes, 3) if is_central else _N_WIDE_TAIL_NODES
    grid = (np.arange(n_nodes) - (n_nodes - 1) / 2) * 2 / np.sqrt(n_nodes)
    density = np.exp(-np.square(grid) / 2)
    points, weights = (np.pad(array, (0, n_nodes - len(array)))[:, None, None] for array in (points, weights))
    return (
        np.where(has_wide_mu, grid[:, None, None], points),
        np.where(has_wide_mu, (density / density.sum())[:, None, None], weights),
    )


def find_likelihood_mode(shifted_kernel: ShiftedKernel, sd: Floats, hessian_row: int) -> tuple[Floats, Floats]:
    """Return the shift that maximises each value's likelihood, by bisection, and the observed information there.

    `sd` is the normal's standard deviation, and `hessian_row` the kernel's output of the second derivative in mu.
    """
    shift, step = np.zeros_like(sd), _SEARCH_RADIUS_SDS * sd
    for _ in range(_N_BISECTIONS):
        step = step / 2
        score = shifted_kernel(shift, 2)[1]
        # A monotone likelihood, such as a zero count's, is followed only while its slope matters beside the normal's.
        shift = shift + step * np.where(np.abs(score) * sd > 1e-2, np.sign(score), -np.sign(shift))
    outputs = shifted_kernel(shift, hessian_row + 1)
    return shift, np.fmax(-outputs[hessian_row], 0.0)


def integrate_over_mu(shifted_kernel: ShiftedKernel, sd: Floats, mode: Floats, information: Floats) -> Floats:
    """Return log E[exp(kernel)] over a shift ~ N(0, `sd`^2). `mode` and `information` are those of the likelihood."""
    width = 1 / np.sqrt(information + sd**-2.0)
    centre = mode * information * np.square(width)
    low = np.minimum(-_MARGIN_SDS * sd, centre - _MARGIN_SDS * width)
    high = np.maximum(_MARGIN_SDS * sd, centre + _MARGIN_SDS * width)
    log_total = np.full(len(sd), -np.inf)
    for shift, log_weight in iter_sinh_nodes(centre, width, low, high, _N_SINH_NODES):
        log_likelihood = np.fmax(shifted_kernel(shift, 1)[0], -np.inf)
        log_total = np.logaddexp(log_total, log_likelihood - np.square(shift / sd) / 2 + log_weight)
    return log_total - np.log(sd * np.sqrt(2 * np.pi))


def iter_sinh_nodes(
    centre: Floats, width: Floats, low: Floats, high: Floats, n_nodes: int
) -> Iterator[tuple[Floats, Floats]]:
    """Yield `n_nodes` points from `low` to `high` with their log weights. They are dense within `width` of `centre`."""
    start, stop = np.arcsinh((low - centre) / width), np.arcsinh((high - centre) / width)
    step = (stop - start) / (n_nodes - 1)
    for k in range(n_nodes):
        distance = width * np.sinh(start + k * step)
        yield centre + distance, np.log(step * np.sqrt(np.square(width) + np.square(distance)))
