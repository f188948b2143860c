"""Predictions for entries that are undetected under a curve: their probability, and randomised quantile residuals."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from scipy import special

from perseo_cv.distributions.scaling import Scaling
from perseo_cv.families.links import IDENTITY
from perseo_cv.fitting.candidate import Candidate
from perseo_cv.fitting.censoring.likelihood import approximate_as_normal, map_curve_to_predictor
from perseo_cv.fitting.detection import DetectionCurve
from perseo_cv.fitting.posterior_quadrature import iter_sinh_nodes
from perseo_cv.numerics.arrays import Floats

_N_NODES = 17
# More nodes are needed if the curve's scale is non-linear in mu's predictor, as log y is for NO.
_N_NODES_IF_NONLINEAR = 129
# The integral extends at least this many standard deviations on each side of the median.
_MARGIN_SDS = 8.0
# The bin edges on which the conditional distribution of a normal score is tabulated.
_SCORE_GRID = np.linspace(-6.0, 6.0, 61)


@dataclass(frozen=True, eq=False)
class NondetectionModel:
    """A fitted candidate at its undetected entries. Every array has one element per undetected entry."""

    candidate: Candidate
    curve: DetectionCurve
    scaling: Scaling
    etas: dict[str, Floats]
    mu_sd: Floats
    """The posterior standard deviation of mu's predictor. It only widens the curve, so it needs no quadrature."""

    def compute_log_probability(self) -> Floats:
        """Return log(1 - max_probability P(value > threshold)), for a threshold that is normal about the midpoint.

        The side of the curve with the smaller probability is integrated, with nodes that are dense where the curve and
        the distribution overlap.
        """
        family, data_link, curve = self.candidate.family, self.candidate.transform.data_support.link, self.curve
        (median, sd), (threshold, width) = self._median_and_sd, self._midpoint_and_width
        mu_link = family.get_parameter("mu").link
        total_width, etas = np.hypot(width, self.mu_sd), [self.etas[parameter.name] for parameter in family.parameters]
        side = np.where(threshold < median, 1.0, -1.0)
        variance_fraction = np.square(sd) / (np.square(sd) + np.square(total_width))
        low = np.minimum(median - _MARGIN_SDS * sd, threshold - 3 * total_width)
        high = np.maximum(median + _MARGIN_SDS * sd, threshold + 3 * total_width)
        centre, tail_probability = median + variance_fraction * (threshold - median), np.zeros_like(median)
        n_nodes = _N_NODES_IF_NONLINEAR if _has_nonlinear_curve_scale(self.candidate) else _N_NODES
        for point, log_weight in iter_sinh_nodes(centre, total_width * np.sqrt(variance_fraction), low, high, n_nodes):
            z = mu_link.inverse(point)
            log_density = family.kernel(z, 0.0, etas)[0] + (family.constant(z, 0.0)[0] if family.constant else 0.0)
            x = np.fmax(data_link.forward(self.scaling.to_y(z)), -np.inf)
            side_probability = special.ndtr(side * (curve.midpoint - x) * width / (curve.width * total_width))
            node_mass = np.exp(log_density - mu_link.log_slope(z) + log_weight)
            tail_probability += np.nan_to_num(node_mass * side_probability)
        p_above_threshold = np.clip(np.where(side > 0, 1 - tail_probability, tail_probability), 0.0, 1.0)
        return np.log1p(-curve.max_probability * p_above_threshold)

    def draw_normal_scores(self, uniform: Floats) -> Floats:
        """Draw normal scores conditional on non-detection, by inverse transform sampling of `uniform`."""
        (median, sd), (threshold, width) = self._median_and_sd, self._midpoint_and_width
        values = median + np.hypot(sd, self.mu_sd) * (_SCORE_GRID[1:] + _SCORE_GRID[:-1])[:, None] / 2
        p_undetected = 1 - self.curve.max_probability * special.ndtr((values - threshold) / width)
        masses = np.diff(special.ndtr(_SCORE_GRID))[:, None] * p_undetected
        bin_fractions = (uniform * masses.sum(axis=0) - (masses.cumsum(axis=0) - masses)) / masses
        return _SCORE_GRID[0] + (_SCORE_GRID[1] - _SCORE_GRID[0]) * np.clip(bin_fractions, 0.0, 1.0).sum(axis=0)

    @cached_property
    def _median_and_sd(self) -> tuple[Floats, Floats]:
        """The median and SD of the normal approximation to the family, on the scale of mu's predictor."""
        family = self.candidate.family
        normal = approximate_as_normal(family)
        scale_eta = self.etas[family.scale.name if family.scale else "mu"]
        sd = np.exp(normal.log_sd_intercept + normal.log_sd_slope * scale_eta)
        return self.etas["mu"] + normal.median_shift * sd, sd

    @cached_property
    def _midpoint_and_width(self) -> tuple[Floats, Floats]:
        """The curve on the scale of mu's predictor, linearised at its midpoint or, if that is out of range, at mu."""
        family, transform = self.candidate.family, self.candidate.transform
        linearise_at = partial(map_curve_to_predictor, self.curve, family, transform, self.scaling)
        mu = family.get_parameter("mu").link.inverse(self.etas["mu"])
        x = transform.data_support.link.forward(self.scaling.to_y(mu))
        is_midpoint_in_range = np.isfinite(linearise_at(np.array(self.curve.midpoint))[0])
        return linearise_at(np.where(is_midpoint_in_range, self.curve.midpoint, x))


def _has_nonlinear_curve_scale(candidate: Candidate) -> bool:
    """Return whether mu's predictor is on a different scale from the curve, which is on that of the data's link."""
    transform = candidate.transform
    candidate_links = {transform.link, candidate.family.get_parameter("mu").link, IDENTITY}
    return transform.needs_bounds or candidate_links != {transform.data_support.link, IDENTITY}
