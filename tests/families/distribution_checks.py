"""The checks that every distribution must pass, against direct summation and Gauss-Legendre quadrature.

A distribution here is any object with the methods logpdf, cdf, sf, crps, ppf and mean, at fixed parameters.
"""

import numpy as np
from numpy.testing import assert_allclose
from scipy import special

NODES, WEIGHTS = special.roots_sh_legendre(16)
GEOMETRIC_STEPS = 4.0 ** np.arange(-500, 200)
MAX_TERMS = 100_000


def compute_panel_edges(distribution, *extra_edges):
    """Return edges between which the cdf is smooth: quantiles, and geometric steps from the median and the extremes."""
    lower, median, upper = distribution.ppf([0.0, 0.5, 1.0])
    quantiles = distribution.ppf(special.expit(np.arange(-30.0, 30.0, 0.5)))
    steps = GEOMETRIC_STEPS[470:]
    first, last = quantiles[~np.isin(quantiles, [0.0, 1.0])][[0, -1]]
    geometric_edges = [
        lower + GEOMETRIC_STEPS,
        upper - steps,
        median + steps,
        median - steps,
        first - steps,
        last + steps,
    ]
    edges = np.unique(np.concatenate([quantiles, *geometric_edges, [lower, upper, 0.0, 1.0], extra_edges]))
    return edges[
        (edges >= min([lower, *extra_edges]))
        & (edges <= max([upper, *extra_edges]))
        & (np.abs(edges) <= GEOMETRIC_STEPS[-1])
    ]


def integrate_panels(function, edges):
    widths = np.diff(edges)
    return function(edges[:-1, None] + widths[:, None] * NODES) @ WEIGHTS * widths


def build_count_grid(distribution):
    return np.arange(min(distribution.ppf(1 - 1e-14) + 20, MAX_TERMS))


def integrate_tails(distribution, discrete, points, power):
    """Return, for each of `points`, the integrals of cdf^power below it and of sf^power above it."""
    if discrete:
        counts = build_count_grid(distribution)
        tail_edges = len(counts) * 2.0 ** np.arange(400 if len(counts) == MAX_TERMS else 0)
        edges = np.unique(np.concatenate([counts, [len(counts)], tail_edges, points]))
        below, above = (tail(edges[:-1]) ** power * np.diff(edges) for tail in (distribution.cdf, distribution.sf))
        if len(tail_edges):
            above[edges[:-1] >= tail_edges[0]] = integrate_panels(
                lambda y: distribution.sf(y) ** power, edges[edges >= tail_edges[0]]
            )
    else:
        edges = compute_panel_edges(distribution, *points)
        below = integrate_panels(lambda y: distribution.cdf(y) ** power, edges)
        above = integrate_panels(lambda y: distribution.sf(y) ** power, edges)
    return np.array([(below[edges[1:] <= point].sum(), above[edges[:-1] >= point].sum()) for point in points]).T


def has_power_tail(distribution, power):
    """Return whether the far upper tail is at least as heavy as y^-power."""
    if distribution.ppf(1 - 1e-14) < 1e3 * (1 + abs(distribution.ppf(0.5))):
        return False
    near_sf, far_sf = distribution.sf([1e100, 1e120])
    return far_sf > 0 and np.log(near_sf / far_sf) <= 1.001 * power * np.log(1e20)


def check_mass(distribution, discrete, mass_points=()):
    """Assert that the density integrates to the cdf from below, to the sf from above, and to 1 in total."""
    if discrete:
        edges = build_count_grid(distribution)
        masses = np.exp(distribution.logpdf(edges))
    else:
        # Floating-point spacing is too coarse to resolve a density next to a non-zero bound of the support.
        edges = compute_panel_edges(distribution)
        for bound in distribution.ppf([0.0, 1.0]):
            edges = edges[np.abs(edges - bound) >= 1e-9 * abs(bound) + 1e-290] if np.isfinite(bound) else edges
        masses = integrate_panels(lambda y: np.exp(distribution.logpdf(y)) * ~np.isin(y, mass_points), edges)
        for point in mass_points:
            masses[(edges[:-1] < point) & (point <= edges[1:])] += np.exp(distribution.logpdf(point))
            assert edges[0] < point < edges[-1] or np.exp(distribution.logpdf(point)) <= compute_max_outer_mass(
                distribution, edges, point
            )
        masses = np.append(distribution.cdf(edges[0]), masses)
    remaining_mass = distribution.sf(edges[-1])
    assert abs(masses.sum() + remaining_mass - 1) < 1e-7
    assert_allclose(distribution.cdf(edges), np.cumsum(masses), rtol=1e-6, atol=1e-13)
    assert_allclose(
        distribution.sf(edges[:-1]), np.cumsum(masses[::-1])[-2::-1] + remaining_mass, rtol=1e-6, atol=1e-13
    )


def compute_max_outer_mass(distribution, edges, point):
    """Return the probability outside `edges` on the side of `point`, plus a rounding tolerance."""
    return (distribution.cdf(edges[0]) if point <= edges[0] else distribution.sf(edges[-1])) * (1 + 1e-9)


def check_quantiles(distribution, discrete):
    """Assert that the cdf crosses p at ppf(p)."""
    p = np.array([1e-9, 1e-3, 0.1, 0.37, 0.5, 0.8, 0.999, 1 - 1e-9])
    quantiles = distribution.ppf(p)
    step = 0.5 if discrete else 1e-13 * np.abs(np.nan_to_num(quantiles)) + 1e-300
    tolerance = 1e-6 * np.minimum(p, 1 - p) + 1e-15
    assert np.all(distribution.cdf(np.nan_to_num(quantiles) - step) < p + tolerance)
    assert np.all(distribution.cdf(quantiles + step) >= p - tolerance)
    if discrete:
        assert np.array_equal(distribution.ppf(distribution.cdf(quantiles[:-2])), quantiles[:-2])


def check_mean(distribution, discrete):
    if has_power_tail(distribution, 1.0):
        assert not np.isfinite(distribution.mean())
        return
    median = distribution.ppf(0.5)
    (below,), (above,) = integrate_tails(distribution, discrete, [median], power=1)
    assert_allclose(distribution.mean(), median + above - below, rtol=1e-9, atol=1e-5 * (above + below))


def check_crps(distribution, discrete):
    """Check the CRPS at typical values, at outliers, at 0 and 1, outside the support and between counts."""
    low, median, high = distribution.ppf([0.1, 0.5, 0.9])
    outlier_distance = 30 * (high - low) + discrete
    y = np.array([low, median, high, median - outlier_distance, median + outlier_distance, 0.0, 1.0, 0.4, -2.0])
    y = y[y < MAX_TERMS] if discrete else y
    if has_power_tail(distribution, 0.5):
        assert np.all(distribution.crps(y) == np.inf)
        return
    assert_allclose(distribution.crps(y), integrate_tails(distribution, discrete, y, power=2).sum(axis=0), rtol=1e-4)
