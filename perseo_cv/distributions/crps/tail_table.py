"""Piecewise polynomial approximations of the two tails of a location-scale family, far cheaper than its cdf.

Entries that differ only in location and scale share one table, which is the usual case for the samples of a fold.
"""

import functools
from typing import NamedTuple

import numpy as np

from perseo_cv.distributions.parametric import Parametric, evaluate_log_density
from perseo_cv.families.record import Family
from perseo_cv.numerics.arrays import Bools, Floats, Ints
from perseo_cv.numerics.quadrature import compute_gauss_legendre

# The edges of the panels, as distances from the centre in units of about one standard deviation.
PANEL_EDGES = np.array([0.0, *2.0 ** np.arange(11)])
N_COEFFICIENTS = 8
_SIDES = np.array([[-1.0], [1.0]])
# Chebyshev-Lobatto points on [-1, 1], and the same points mapped to every panel.
_STANDARD_KNOTS = -np.cos(np.linspace(0, np.pi, N_COEFFICIENTS))
_KNOTS = np.append(
    (PANEL_EDGES[:-1, None] + np.diff(PANEL_EDGES)[:, None] * (_STANDARD_KNOTS[:-1] + 1) / 2).ravel(), PANEL_EDGES[-1]
)
_VALUES_TO_COEFFICIENTS = np.linalg.inv(np.vander(_STANDARD_KNOTS, increasing=True)).T
# A table is rejected if its last Chebyshev terms, a conservative error estimate, change a probability by more.
_MAX_INTERPOLATION_ERROR = 5e-5
# It is also rejected if the total mass of its two tails differs from 1 by more.
_MAX_MASS_ERROR = 5e-6
_MIN_TAIL_PROBABILITY = 1e-300


class TailTables(NamedTuple):
    """Tables of the standardised variable u, where z = centre + scale u. The first four fields are per entry."""

    centre: Floats
    scale: Floats
    table_indices: Ints
    is_accurate: Bools
    coefficients: Floats
    """(n_tables, 2, n_panels, 8): log cdf(-u) and log sf(u), as polynomials over each panel mapped to [-1, 1]."""
    edge_tails: Floats
    """(n_tables, 2, n_panels + 1): cdf(-u) and sf(u) at PANEL_EDGES."""


@functools.cache
def is_location_scale(family: Family) -> bool:
    """Return whether `family` has real support, with `mu` as its location and `sigma` as its scale."""
    if family.support != "real" or len(family.parameters) < 2:
        return False
    mu, sigma, *shapes = np.transpose(family.examples)
    x = np.array([[-1.3], [0.4], [2.1]])
    tails = Parametric(family, (mu, sigma, *shapes)).compute_tails(mu + sigma * x)
    standard = Parametric(family, (np.zeros_like(mu), np.ones_like(mu), *shapes))
    standard_tails = standard.compute_tails(np.broadcast_to(x, tails[0].shape))
    return np.allclose(tails, standard_tails, rtol=0, atol=1e-7)


def build_tail_tables(base: Parametric) -> TailTables:
    """Build one table for each unique combination of shape parameters in the flattened distribution `base`."""
    mu, sigma, *shapes = base.parameters
    unique_indices, table_indices = find_unique_rows(shapes, len(mu))
    standard = Parametric(
        base.family,
        (np.zeros(len(unique_indices)), np.ones(len(unique_indices)), *(shape[unique_indices] for shape in shapes)),
    )
    lower_quartile, upper_quartile = (standard.find_quantile(np.full(len(unique_indices), p)) for p in (0.25, 0.75))
    centre, scale = (lower_quartile + upper_quartile) / 2, 0.75 * (upper_quartile - lower_quartile)

    tails = np.maximum(_compute_tails_at_knots(standard, centre, scale), _MIN_TAIL_PROBABILITY)
    step = N_COEFFICIENTS - 1
    panel_log_tails = np.lib.stride_tricks.sliding_window_view(np.log(tails), step + 1, axis=-1)[..., ::step, :]
    coefficients = np.ascontiguousarray(panel_log_tails) @ _VALUES_TO_COEFFICIENTS
    edge_tails = np.ascontiguousarray(tails[..., ::step])
    last_terms = np.abs(coefficients[..., -1]) / 64 + np.abs(coefficients[..., -2]) / 128
    is_accurate = (np.minimum(last_terms, 1.0) * edge_tails[..., :-1] < _MAX_INTERPOLATION_ERROR).all(axis=(1, 2))
    is_accurate &= np.abs(edge_tails[..., 0].sum(axis=1) - 1) < _MAX_MASS_ERROR
    return TailTables(
        mu + sigma * centre[table_indices],
        sigma * scale[table_indices],
        table_indices,
        is_accurate[table_indices],
        coefficients,
        edge_tails,
    )


def find_unique_rows(columns: list[Floats], n_rows: int) -> tuple[Ints, Ints]:
    """Return the index of one occurrence of each unique row of `columns`, and the inverse indices, like `np.unique`."""
    unique_indices, inverse = np.zeros(1, dtype=np.intp), np.zeros(n_rows, dtype=np.intp)
    for column in columns:
        _, unique_indices, inverse = np.unique(inverse + 1j * column if len(unique_indices) > 1 else column, True, True)
    return unique_indices, inverse


def _compute_tails_at_knots(standard: Parametric, centre: Floats, scale: Floats) -> Floats:
    """Return cdf(-u) and sf(u) at the knots, with shape (n_tables, 2, n_knots).

    A family with shape parameters can need many tables, so its density is integrated, which is cheaper than the cdf.
    The mass is accumulated from the outermost knot inwards, so that small tail probabilities keep their precision.
    """

    def compute_exact_tails(distance: Floats) -> Floats:
        cdf, sf = standard.compute_tails(centre + scale * (_SIDES * distance)[..., None])
        return np.moveaxis(np.stack([cdf[0], sf[1]]), -1, 0)

    if len(standard.parameters) == 2:
        return compute_exact_tails(_KNOTS)
    nodes, weights = compute_gauss_legendre(3)
    u = _SIDES * (_KNOTS[:-1] + np.diff(_KNOTS) * nodes[:, None])[:, None]
    centres, scales, *predictors = (values[:, None, None, None] for values in (centre, scale, *standard.predictors))
    density = np.exp(evaluate_log_density(standard.family, centres + scales * u, 0.0, predictors))
    interval_masses = np.einsum("tnsk,n->tsk", density, weights) * (scale[:, None, None] * np.diff(_KNOTS))
    inward_masses = np.concatenate([compute_exact_tails(PANEL_EDGES[-1:]), interval_masses[..., ::-1]], axis=-1)
    return np.cumsum(inward_masses, axis=-1)[..., ::-1]
