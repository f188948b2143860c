"""Quantile mapping: the cdf of a source distribution, followed by the quantile function of a target distribution."""

import numpy as np

from perseo_cv.distributions.crps.tail_table import is_location_scale
from perseo_cv.distributions.distribution import Distribution
from perseo_cv.distributions.point_masses import PointMassMixture
from perseo_cv.distributions.transformed import Transformed
from perseo_cv.families.links import Link
from perseo_cv.numerics.arrays import Floats

# For a smaller tail probability, 1 - p retains too few digits, and the tail itself soon underflows. Beyond this
# probability in either tail, the map is extrapolated linearly on the link scale.
_MIN_TAIL_PROBABILITY = 1e-7


def map_quantiles(source: Distribution, target: Distribution, y: Floats, link: Link) -> Floats:
    """Return the quantiles of `target` at the cdf of `y` under `source`. The map is finite and increasing in `y`.

    `source` and `target` must be distributions of the same candidate. A value at a point mass is unchanged. The mass of
    a count k is uniform on [k - 1/2, k + 1/2], so the result is fractional, and rounds to the count with the same
    mid-p value.
    """
    if isinstance(source, PointMassMixture) and isinstance(target, PointMassMixture):
        is_at_point = np.isin(y, list(source.masses))
        continuous_y = np.where(is_at_point, np.nan, y)
        return np.where(is_at_point, y, map_quantiles(source.base, target.base, continuous_y, link))
    with np.errstate(all="ignore"):
        if isinstance(source, Transformed) and isinstance(target, Transformed) and _have_same_shape(source, target):
            (mu, sigma, *_), (target_mu, target_sigma, *_) = source.base.parameters, target.base.parameters
            return target.scaling.to_y(target_mu + (source.to_z(y) - mu) * (target_sigma / sigma))
        lower, upper = source.compute_randomised_tails(y, 0.5)
        p = np.clip(np.where(lower < upper, lower, 1 - upper), _MIN_TAIL_PROBABILITY, 1 - _MIN_TAIL_PROBABILITY)
        quantiles = target.interpolate_ppf(p)
        if (is_extreme := np.minimum(lower, upper) < _MIN_TAIL_PROBABILITY).any():
            quantiles[is_extreme] = _extrapolate_tail(
                source.select_by_mask(is_extreme),
                target.select_by_mask(is_extreme),
                y[is_extreme],
                p[is_extreme],
                quantiles[is_extreme],
                link,
            )
    return quantiles


def _have_same_shape(source: Transformed, target: Transformed) -> bool:
    """Return whether `source` and `target` differ only in location and scale."""
    shapes = zip(source.base.parameters[2:], target.base.parameters[2:], strict=True)
    return is_location_scale(source.base.family) and all(np.array_equal(*pair, equal_nan=True) for pair in shapes)


def _extrapolate_tail(
    source: Distribution, target: Distribution, y: Floats, p: Floats, target_quantile: Floats, link: Link
) -> Floats:
    """Extrapolate the map to `y` from the quantile of `source` at `p`, which maps to `target_quantile`."""
    source_quantile = source.interpolate_ppf(p)
    if source.discrete:
        # Preserve a count's relative distance from the support's bound, or from -1/2 if that bound is infinite.
        bound = np.where(p < 0.5, -0.5, source.support_bounds[1] + 0.5)
        bound = np.where(np.isfinite(bound), bound, -0.5)
        return bound + (target_quantile - bound) * ((y - bound) / (source_quantile - bound))
    median_p = np.full(p.shape, 0.5)
    y, source_quantile, target_quantile, source_median, target_median = map(
        link.forward, (y, source_quantile, target_quantile, source.ppf(median_p), target.ppf(median_p))
    )
    slope = (target_quantile - target_median) / (source_quantile - source_median)
    slope = np.where(np.isfinite(slope) & (slope > 0), slope, 1.0)
    return link.inverse(target_quantile + (y - source_quantile) * slope)
