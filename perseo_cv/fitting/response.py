"""The transformed training response of a candidate, with the least-squares pilot fit that gives starting values."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from scipy import special

from perseo_cv.design.basis import Basis
from perseo_cv.distributions.scaling import Scaling
from perseo_cv.families.kernel import Kernel
from perseo_cv.families.pilot import Pilot
from perseo_cv.families.record import Family
from perseo_cv.families.supports import COUNT, POSITIVE, REAL, UNIT
from perseo_cv.fitting.candidate import Transform
from perseo_cv.fitting.censoring.likelihood import build_censoring
from perseo_cv.fitting.detection import DetectionCurve
from perseo_cv.fitting.objective import UNCENSORED, Censoring
from perseo_cv.fitting.observations import Observations
from perseo_cv.numerics.arrays import Bools, Floats
from perseo_cv.numerics.reductions import compute_mean_and_sd

# Estimated bounds lie BOUNDS_MARGIN / sqrt(n) training ranges beyond the training values.
BOUNDS_MARGIN = 2.0
# Replaces a count of zero wherever a starting value needs its logarithm.
_ZERO_PSEUDOCOUNT = 0.3


@dataclass(frozen=True, eq=False)
class Response:
    """Training values encoded for the solver, with their frequency weights.

    An array by feature and sample may have a single row, which then applies to all features.
    """

    z: Floats
    trials_or_width: Floats
    weight: Floats
    offset: Floats
    pilot: Pilot
    origin: Floats  # (n_features, 1), of the transform.
    unit: Floats  # (n_features, 1), of the transform.
    in_support: Bools
    """True where an entry has a value that the family scores."""
    censoring: Censoring = UNCENSORED
    _constant_sums: dict[Kernel, Floats] = field(default_factory=dict)

    @property
    def has_undetected(self) -> Bools:
        return np.asarray(((self.weight > 0) & ~self.in_support).any(axis=1))

    @cached_property
    def n_values(self) -> Floats:
        """By feature, the number of training entries that have a value."""
        return np.asarray((self.weight * self.in_support).sum(axis=1))

    @cached_property
    def n_finite_intervals(self) -> Floats:
        """By feature, the number of rounded counts whose interval has a finite lower end.

        The sum is rounded, because the weights of compressed rows add up to an integer only to within rounding error.
        """
        return np.rint((self.weight * np.isfinite(self.trials_or_width)).sum(axis=1))

    def sum_constant_term(self, term: Kernel | None) -> Floats:
        """Return each feature's weighted sum of a parameter-free `term`. It is cached, since families share terms."""
        if term is None:
            return np.zeros(len(self.z))
        if term not in self._constant_sums:
            weighted_terms = term(self.z, self.trials_or_width)[0] * self.weight
            self._constant_sums[term] = np.where(self.in_support, weighted_terms, 0.0).sum(axis=1)
        return self._constant_sums[term]


def prepare_response(
    data: Observations, is_sample: Bools, transform: Transform, basis: Basis, may_rescale: bool
) -> Response:
    """Transform the values and fit the pilot on `basis`. A z-score's origin is 0 if `basis` has no intercept."""
    floored_y = np.maximum(data.y, _ZERO_PSEUDOCOUNT) if transform.rounded else data.y
    origin, unit = _estimate_origin_and_unit(data, floored_y, is_sample, transform, may_rescale)
    if transform.name == "zscore" and not basis.has_constant:
        origin = np.zeros_like(origin)
    scaling = data.build_scaling(transform, origin, unit)
    z, trials_or_width, in_support = data.to_kernel_input(transform, scaling)
    offset = data.get_mu_offset(transform)

    in_likelihood = in_support if data.undetected is None else in_support | data.undetected.mask
    is_complete = in_support.all()
    weight = data.apply_weights(is_sample[None, :] if is_complete else in_likelihood & is_sample).astype(float)
    n_samples = weight.sum(axis=1, keepdims=True)
    normalised_weight = weight / np.maximum(n_samples, 1)
    with np.errstate(all="ignore"):
        y = scaling.to_z(floored_y) if transform.rounded else z
    # A count can lie outside the bounds although its interval overlaps them.
    if transform.rounded and transform.family_support != REAL:
        y = np.clip(y, 1e-9, 1 - 1e-9 if transform.family_support == UNIT else None)
    trials = data.trials
    if not is_complete:
        fill_value = 1.0 if transform.family_support.discrete else 0.5
        y, z, trials_or_width = (np.where(in_support, values, fill_value) for values in (y, z, trials_or_width))
        trials = None if trials is None else np.where(in_support, trials, 1.0)

    working = _to_working_scale(y, trials, transform)
    if data.undetected is not None:
        imputed = _impute_undetected(data, working, in_support & is_sample, transform, scaling, basis)
        working = np.where(data.undetected.mask, imputed, working)
        y = np.where(data.undetected.mask, transform.family_support.link.inverse(working), y)
    has_offset = offset.any()
    target = working - offset if has_offset else working
    if not is_complete:
        target = np.where(in_likelihood, target, np.einsum("fs,fs->f", target, normalised_weight)[:, None])
    fitted = basis.compute_predictor(basis.project_predictor(data.weight_for_projection(target)))
    if has_offset:
        fitted += offset
    # Rounded counts cannot resolve a standard deviation below the width of an interval.
    min_sd = np.minimum(0.3 * trials_or_width.min(axis=1, keepdims=True), 1.0) if transform.rounded else 1e-6
    pilot = Pilot(y, trials, normalised_weight, working, fitted, min_sd, n_samples)
    return Response(z, trials_or_width, weight, offset, pilot, origin, unit, in_support)


@np.errstate(all="ignore")
def _impute_undetected(
    data: Observations, working: Floats, is_detected: Bools, transform: Transform, scaling: Scaling, basis: Basis
) -> Floats:
    """Impute the undetected entries on the working scale, for the pilot fit only.

    Far above a detection curve the probability of non-detection is flat, so a group that is all undetected must start
    below the curve. An isolated undetected entry starts at the lowest detected value.
    """
    assert data.undetected is not None
    mechanism = data.undetected.mechanism
    min_detected = working.min(axis=1, keepdims=True, where=is_detected, initial=np.inf)
    if isinstance(mechanism, DetectionCurve):
        floor = transform.data_support.link.inverse(np.array(mechanism.midpoint - mechanism.width))
    else:
        floor = mechanism
    floor = transform.family_support.link.forward(scaling.to_z(floor))
    floor = np.nan_to_num(np.fmin(np.where(np.isfinite(floor), floor, np.nan), min_detected), posinf=0.0)
    if not isinstance(mechanism, DetectionCurve):
        return floor
    fitted_mask = basis.compute_predictor(basis.project_predictor(data.undetected.mask.astype(float)))
    undetected_fraction = np.clip(fitted_mask, 0.0, 1.0)
    return floor + np.where(np.isfinite(min_detected), min_detected - floor, 0.0) * (1 - undetected_fraction**4)


def censor_response(
    response: Response, data: Observations, is_sample: Bools, family: Family, transform: Transform
) -> Response:
    """Return a copy of `response` whose undetected entries are encoded as left-censored for `family`."""
    assert data.undetected is not None
    scaling, is_undetected = data.build_scaling(transform, response.origin, response.unit), data.undetected.mask
    threshold, width, censoring = build_censoring(data, is_sample, family, transform, scaling)
    z, width = np.where(is_undetected, threshold, response.z), np.where(is_undetected, width, 0.0)
    return replace(response, z=z, trials_or_width=width, censoring=censoring)


def prepare_mass_response(data: Observations, is_sample: Bools, mass_points: tuple[float, ...]) -> Response:
    """Return the categorical response of the point masses: k at the k-th of `mass_points`, and 0 elsewhere."""
    category = data.encode_point_masses(mass_points)
    observed = ~np.isnan(data.y)
    weight = data.apply_weights(observed & is_sample).astype(float)
    zeros, unit = np.zeros((1, len(is_sample))), np.ones((len(category), 1))
    pilot = Pilot(category, None, weight / np.maximum(weight.sum(axis=1, keepdims=True), 1), zeros, zeros)
    return Response(category, zeros, weight, zeros, pilot, 0 * unit, unit, observed)


def _to_working_scale(y: Floats, trials: Floats | None, transform: Transform) -> Floats:
    """Apply the link of the family's support, with a pseudocount of 0.5 for counts."""
    if transform.family_support == COUNT:
        return np.log(y + 0.5)
    if transform.family_support.discrete and trials is not None:
        return special.logit((y + 0.5) / (trials + 1))
    return transform.family_support.link.forward(y)


def _estimate_origin_and_unit(
    data: Observations, y: Floats, is_sample: Bools, transform: Transform, may_rescale: bool
) -> tuple[Floats, Floats]:
    """Return the origin and unit that bring each feature to order 1, as the default priors and bounds assume."""
    origin, unit = np.zeros((len(y), 1)), np.ones((len(y), 1))
    needs_bounds = transform.needs_bounds
    rescales = may_rescale and (transform.name == "zscore" or transform.family_support == POSITIVE)
    if not (needs_bounds or rescales):
        return origin, unit
    values = y if data.offset is None else y / np.exp(data.offset)
    mask = is_sample & ~np.isnan(values)
    for atom in transform.atoms:
        mask &= y != atom
    with np.errstate(all="ignore"):
        if needs_bounds:
            low, high = transform.bounds or _estimate_bounds(values, mask)
            origin, unit = origin + low, unit * (high - low)
        if transform.name == "zscore":
            # The unit is two standard deviations: default scale priors assume an SD of 0.5, as is typical of logs.
            origin, sd = compute_mean_and_sd(values, data.apply_weights(mask))
            unit = 2 * sd
        elif rescales:
            log_values = np.log(values - origin if needs_bounds else values)
            unit = np.exp(compute_mean_and_sd(log_values, data.apply_weights(mask & (values > origin)))[0])
    # A feature whose values are all equal or all missing gives no usable unit.
    origin = np.where(np.isfinite(origin), origin, 0.0)
    is_valid_unit = np.isfinite(unit) & (unit > 1e-14 * np.abs(origin))
    return origin, np.where(is_valid_unit, unit, np.where(origin == 0, 1.0, np.abs(origin)))


def _estimate_bounds(values: Floats, mask: Bools) -> tuple[Floats, Floats]:
    """Return the range of each feature's `values` in `mask`, extended by a margin on both sides."""
    low = values.min(axis=1, keepdims=True, where=mask, initial=np.inf)
    high = values.max(axis=1, keepdims=True, where=mask, initial=-np.inf)
    n_values = mask.sum(axis=1, keepdims=True)
    margin = BOUNDS_MARGIN / np.sqrt(n_values) * np.where(high > low, high - low, np.maximum(np.abs(low), 1.0))
    return low - margin, high + margin
