"""The base class for arrays of distributions on the original scale of the data, and its generic numerical methods.

The generic methods need no closed form: quantiles come from root finding on the cdf, and the mean and the continuous
ranked probability score (CRPS) from quadrature of the two tails.
"""

import abc
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from perseo_cv.distributions.count_sums import compute_fractional_quantiles
from perseo_cv.distributions.count_terms import CountTerm
from perseo_cv.numerics.arrays import Bools, Floats, Ints
from perseo_cv.numerics.quadrature import integrate_decreasing

Tails = tuple[Floats, Floats]
ArrayMap = Callable[[Any], Any]

# Entries are evaluated in batches of this size, which bounds the memory used by quadrature.
_BATCH_SIZE = 4096
# Quantiles of counts use little memory, and the few that need root finding cost as much as thousands that do not.
_QUANTILE_BATCH_SIZE = 32768
# A difference below this fraction of its operands has lost too many digits to cancellation.
_CANCELLATION_THRESHOLD = 0.02
# Every third step halves the number of floats in the bracket. That takes at most 64 steps, and a few more for counts.
_MAX_SEARCH_STEPS = 3 * 80
# Convergence is quadratic, so a Newton step from this error in the normal score leaves about its square.
_NEWTON_TOLERANCE = 3e-6
_MAX_NEWTON_STEPS = 6
# Quadrature uses quantiles only to locate and scale its panels, so a loose tolerance is sufficient.
_QUADRATURE_QUANTILE_TOLERANCE = 0.2


class Distribution(abc.ABC):
    """One distribution for each entry of an array, for example of shape (n_features, n_samples).

    The methods from `logpdf` to `rvs` broadcast their argument against the parameters, and NaN in either gives NaN.
    They call the methods from `compute_log_density` onwards on flattened batches without NaN, which is the only case
    that a subclass must handle. In those methods, the last axis of an argument indexes the entries.
    """

    def logpdf(self, y: ArrayLike) -> Floats:
        """Return the log density, or the log probability of a count or a point mass."""
        return self._evaluate_in_batches(lambda batch, y: batch.compute_log_density(y), y)

    def cdf(self, y: ArrayLike) -> Floats:
        """Return P(Y <= y)."""
        return self._evaluate_in_batches(lambda batch, y: batch.compute_tails(y)[0], y)

    def sf(self, y: ArrayLike) -> Floats:
        """Return P(Y > y), which stays accurate where 1 - cdf rounds to zero."""
        return self._evaluate_in_batches(lambda batch, y: batch.compute_tails(y)[1], y)

    def compute_randomised_tails(self, y: ArrayLike, fraction: ArrayLike) -> Floats:
        """Return P(Y < y) + `fraction` P(Y = y) and its complement, stacked on a new first axis."""

        def evaluate(batch: Self, y: Floats, fraction: Floats) -> Floats:
            left_limits = np.array(batch.compute_left_limit_tails(y))
            if not batch.discrete:
                return (1 - fraction) * left_limits + fraction * np.array(batch.compute_tails(y))
            # P(Y = y) is far cheaper than a second cdf, which is needed only where the subtraction cancels.
            mass = fraction * np.exp(batch.compute_log_density(y))
            lower, upper = np.minimum(left_limits[0] + mass, 1.0), left_limits[1] - mass
            if len(indices := np.flatnonzero(upper < _CANCELLATION_THRESHOLD * left_limits[1])):
                sf = batch.select_entries(indices).compute_tails(y[indices])[1]
                upper[indices] = (1 - fraction[indices]) * left_limits[1, indices] + fraction[indices] * sf
            return np.array([lower, upper])

        return self._evaluate_in_batches(evaluate, y, fraction, leading_shape=(2,))

    def compute_cdf_limits(self, y: ArrayLike) -> Floats:
        """Return P(Y < y) and P(Y <= y), stacked on a new first axis."""

        def evaluate(batch: Self, y: Floats) -> Floats:
            return np.array([batch.compute_left_limit_tails(y)[0], batch.compute_tails(y)[0]])

        return self._evaluate_in_batches(evaluate, y, leading_shape=(2,))

    def ppf(self, p: ArrayLike) -> Floats:
        """Return the smallest y with cdf(y) >= `p`. For `p` of 0 or 1, return the bound of the support."""
        return self._evaluate_in_batches(lambda batch, p: batch.invert_cdf(p), p)

    def compute_quantiles(self, probabilities: Sequence[float]) -> Floats:
        """Return `ppf` at each of `probabilities`, which lie in (0, 1), stacked on a new first axis.

        For a discrete distribution, one summation pass gives all the quantiles.
        """

        def evaluate(batch: Self) -> Floats:
            p = np.array(probabilities)[:, None] + np.zeros(batch.is_defined().shape)
            if batch.discrete:
                return batch.find_count_quantiles(p)
            return np.array([batch.find_quantile(probability) for probability in p])

        return self._evaluate_in_batches(evaluate, leading_shape=(len(probabilities),), batch_size=_QUANTILE_BATCH_SIZE)

    def interpolate_ppf(self, p: ArrayLike) -> Floats:
        """Return `ppf` for `p` in (0, 1), with the mass of each count k uniform on [k - 1/2, k + 1/2]."""

        def evaluate(batch: Self, p: Floats) -> Floats:
            y = batch.find_quantile(p)
            if not batch.discrete:
                return y
            cdf, sf = batch.compute_tails(y)
            excess = np.where(p < 0.5, cdf - p, 1 - p - sf)
            return y + 0.5 - np.fmin(np.fmax(excess / np.exp(batch.compute_log_density(y)), 0.0), 1.0)

        return self._evaluate_in_batches(evaluate, p)

    def mean(self) -> Floats:
        """Return the mean: infinity where it diverges, and NaN where it is undefined."""
        return self._evaluate_in_batches(lambda batch: batch.compute_mean())

    def crps(self, y: ArrayLike) -> Floats:
        """Return the integral of (cdf(x) - [y <= x])^2 over x. Lower is better, and a heavy tail makes it infinite."""
        return self._evaluate_in_batches(lambda batch, y: batch.compute_crps(y), y)

    def rvs(self, size: int | tuple[int, ...] | None = None, rng: int | np.random.Generator | None = None) -> Floats:
        """Draw values by inverse transform sampling. `size` is their shape, by default that of the parameters."""
        shape = np.shape(self.is_defined()) if size is None else size
        return self.ppf(np.random.default_rng(rng).uniform(np.finfo(float).tiny, 1.0, shape))

    def _evaluate_in_batches(
        self,
        evaluate: Callable[..., Floats],
        *arguments: ArrayLike,
        leading_shape: tuple[int, ...] = (),
        batch_size: int = _BATCH_SIZE,
    ) -> Floats:
        """Call `evaluate(batch, *arguments)` on flattened batches of the entries without NaN, and fill others with NaN.

        `leading_shape` is the shape that `evaluate` returns for one entry.
        """
        arrays = [np.asarray(values, dtype=float) for values in arguments]
        is_valid = self.is_defined()
        for values in arrays:
            is_valid = is_valid & ~np.isnan(values)

        def flatten_valid(values: ArrayLike) -> Floats:
            return np.broadcast_to(np.asarray(values, dtype=float), is_valid.shape)[is_valid]

        flattened, arrays = self.map_parameters(flatten_valid), list(map(flatten_valid, arrays))
        result = np.full((*leading_shape, *is_valid.shape), np.nan)
        batches = [slice(start, start + batch_size) for start in range(0, np.count_nonzero(is_valid), batch_size)]
        with np.errstate(all="ignore"):
            batch_results = [
                evaluate(flattened.select_entries(batch), *(values[batch] for values in arrays)) for batch in batches
            ]
        if batch_results:
            result[..., is_valid] = np.concatenate(batch_results, axis=-1)
        return result

    @abc.abstractmethod
    def map_parameters(self, function: ArrayMap) -> Self:
        """Return a copy with `function` applied to each parameter array."""

    @abc.abstractmethod
    def is_defined(self) -> Bools:
        """Return whether each entry has no NaN parameter, in the broadcast shape of the parameters."""

    def select_by_mask(self, mask: Bools) -> Self:
        """Broadcast the parameters to the shape of `mask`, and return the entries where it is true, flattened."""
        return self.map_parameters(lambda values: np.broadcast_to(values, mask.shape)[mask])

    def select_entries(self, indices: Ints | Bools | slice) -> Self:
        """Return the entries at `indices` of a flattened distribution."""
        return self.map_parameters(lambda values: values[indices])

    @property
    def discrete(self) -> bool:
        """Whether all the mass is on 0, 1, 2, ..."""
        return False

    @property
    @abc.abstractmethod
    def support_bounds(self) -> tuple[Floats, Floats]:
        """The lower and the upper bound of the support."""

    @property
    @abc.abstractmethod
    def tail_index(self) -> Floats:
        """The exponent a for which sf(y) decays like y^-a, or infinity if it decays faster than any power."""

    @abc.abstractmethod
    def compute_log_density(self, y: Floats) -> Floats:
        """Return `logpdf` for flattened entries."""

    @abc.abstractmethod
    def compute_tails(self, y: Floats) -> Tails:
        """Return P(Y <= y) and P(Y > y)."""

    def compute_left_limit_tails(self, y: Floats) -> Tails:
        """Return P(Y < y) and P(Y >= y)."""
        return self.compute_tails(np.ceil(y) - 1 if self.discrete else y)

    def invert_cdf(self, p: Floats) -> Floats:
        """Return `ppf` for flattened entries."""
        lower, upper = self.support_bounds
        is_interior = (p > 0) & (p < 1)
        boundary_values = np.select([p == 0, p == 1], [lower, upper], np.nan)
        return np.where(is_interior, self.find_quantile(np.where(is_interior, p, 0.5)), boundary_values)

    def find_quantile(self, p: Floats, tolerance: float = 0.0) -> Floats:
        """Return `invert_cdf` for `p` in (0, 1). The cdf there may differ from `p` by `tolerance` * min(p, 1 - p)."""
        if self.discrete:
            return self.find_count_quantiles(p[None], tolerance)[0]
        return search_quantile(self, p, *self.support_bounds, tolerance)

    def approximate_quantile(self, p: Floats) -> Floats:
        """Return an approximation of `find_quantile`, as the starting value for root finding."""
        return self.find_quantile(p)

    def build_count_terms(self) -> list[CountTerm]:
        """Return the components of a count distribution, or an empty list if no kernel gives their probabilities."""
        return []

    def find_count_quantiles(self, p: Floats, tolerance: float = 0.0) -> Floats:
        """Return `find_quantile` of a count distribution for `p` of shape (n_probabilities, n_entries).

        Summing the probabilities brackets each quantile. Root finding on the cdf resolves brackets of several counts.
        """
        terms = self.build_count_terms()
        estimate, error = compute_fractional_quantiles(terms, p) if terms else np.full((2, *p.shape), np.nan)
        low, high = np.maximum(np.ceil(estimate - error) - 1, -1.0), np.ceil(estimate + error)
        probability_indices, entry_indices = np.nonzero(high - low != 1)
        if len(entry_indices):
            indices = probability_indices, entry_indices
            unresolved, search_low, search_high = self.select_entries(entry_indices), low[indices], high[indices]
            lower, upper = unresolved.support_bounds
            search_low = np.where(np.isnan(search_high), lower - 1, search_low)
            search_high = np.fmin(search_high, upper)
            high[indices] = search_quantile(unresolved, p[indices], search_low, search_high, tolerance)
        return high

    def compute_mean(self) -> Floats:
        """Return `mean` for flattened entries by quadrature, which requires a light lower tail."""
        is_finite = self.tail_index > 1
        mean = np.full(is_finite.shape, np.inf)
        if is_finite.any():
            mean[is_finite] = TailIntegrals(self.select_entries(is_finite)).compute_mean()
        return mean

    def compute_crps(self, y: Floats) -> Floats:
        """Return `crps` for flattened entries.

        The CRPS is linear in `y` on any interval without mass, so it is extrapolated from a point of the support.
        """
        is_finite = self.tail_index > 0.5
        crps = np.full(y.shape, np.inf)
        if not is_finite.any():
            return crps
        subset, y = (self, y) if is_finite.all() else (self.select_entries(is_finite), y[..., is_finite])
        nearest = np.clip(np.where(np.isfinite(y), y, 0.0), *subset.support_bounds)
        linear_term = np.abs(y - nearest)
        if self.discrete and (nearest != np.floor(nearest)).any():
            linear_term += (nearest - np.floor(nearest)) * np.subtract(*subset.compute_tails(nearest))
            nearest = np.floor(nearest)
        nearest_crps = subset.compute_fast_crps(nearest)
        if len(unresolved := np.flatnonzero(~np.isfinite(np.atleast_2d(nearest_crps)).all(axis=0))):
            integrals = TailIntegrals(subset.select_entries(unresolved))
            nearest_crps[..., unresolved] = integrals.compute_crps(nearest[..., unresolved])
        crps[..., is_finite] = nearest_crps + linear_term
        return crps

    def compute_fast_crps(self, y: Floats) -> Floats:
        """Return a finite CRPS for `y` in the support or on its bounds, or NaN where adaptive quadrature is needed."""
        return np.full(y.shape, np.nan)


def has_no_nan(*arrays: ArrayLike) -> Bools:
    """Return, for each entry of the broadcast `arrays`, whether none of them is NaN."""
    return ~np.any(np.broadcast_arrays(*map(np.isnan, arrays)), axis=0)


def refine_quantile(distribution: Distribution, p: Floats, start: Floats) -> Floats:
    """Return quantiles of a continuous distribution by Newton's method on the normal score of the cdf.

    The iteration begins at `start`. The result is NaN where it does not converge.
    """
    quantiles, y, active, target_score = np.full(len(p), np.nan), start, np.arange(len(p)), special.ndtri(p)
    for _ in range(_MAX_NEWTON_STEPS):
        subset = distribution.select_entries(active)
        cdf, sf = subset.compute_tails(y)
        score = np.copysign(special.ndtri(np.minimum(cdf, sf)), cdf - sf)
        score_error = target_score[active] - score
        y = y + score_error * np.exp(-0.5 * np.square(score) - subset.compute_log_density(y)) / np.sqrt(2 * np.pi)
        converged = np.abs(score_error) < _NEWTON_TOLERANCE
        quantiles[active[converged]] = y[converged]
        is_active = ~converged & np.isfinite(y)
        if not len(active := active[is_active]):
            break
        y = y[is_active]
    return np.where(np.isfinite(quantiles), quantiles, np.nan)


def search_quantile(distribution: Distribution, p: Floats, low: Floats, high: Floats, tolerance: float) -> Floats:
    """Return the smallest y in (`low`, `high`] with cdf(y) >= `p`, to within `tolerance` * min(p, 1 - p).

    The normal score of the cdf is nearly linear in y or in log y, so the Illinois method converges in a few steps.
    """
    low, high, active, discrete = low.copy(), high.copy(), np.arange(len(p)), distribution.discrete
    target_score = special.ndtri(p)
    low_score, high_score = np.full((2, len(p)), np.nan)
    was_below = np.zeros(len(p), bool)
    for step in range(_MAX_SEARCH_STEPS):
        y = _bisect_bracket(low[active], high[active], discrete)
        is_active = (low[active] < y) & (y < high[active])
        active, y = active[is_active], y[is_active]
        if not len(active):
            break
        if step % 3 or step < 6:
            secant_root = _interpolate_root(low[active], high[active], low_score[active], high_score[active], discrete)
            y = np.where((low[active] < secant_root) & (secant_root < high[active]), secant_root, y)
        cdf, sf = distribution.select_entries(active).compute_tails(y)
        target = p[active]
        # Counts use the cdf and never the sf, so that ppf(cdf(k)) is exactly k.
        excess = np.where((target > 0.5) & (not discrete), 1 - target - sf, cdf - target)
        max_error, is_below = tolerance * np.minimum(target, 1 - target), excess < 0
        high[active] = np.where(excess >= -max_error, y, high[active])
        low[active] = np.where(excess < max_error, y, low[active])
        score = np.copysign(special.ndtri(np.minimum(cdf, sf)), cdf - sf) - target_score[active]
        # The Illinois rule: halve the score of an endpoint that is retained twice in a row.
        damping = np.where(is_below == was_below[active], 0.5, 1.0)
        low_score[active] = np.where(is_below, score, damping * low_score[active])
        high_score[active] = np.where(is_below, damping * high_score[active], score)
        was_below[active] = is_below
    return high


def _interpolate_root(low: Floats, high: Floats, low_score: Floats, high_score: Floats, discrete: bool) -> Floats:
    """Return the root of the secant through the endpoints' scores, or the midpoint unless both scores are finite."""
    fraction = np.where(np.isfinite(high_score - low_score), low_score / (low_score - high_score), 0.5)
    shifted_low, shifted_high = low + discrete, high + discrete
    root = np.where(
        shifted_low > 0,
        shifted_low * (shifted_high / shifted_low) ** fraction - discrete,
        low + fraction * (high - low),
    )
    return np.where(high < np.inf, np.minimum(np.ceil(root), high - 1), np.nan) if discrete else root


def _bisect_bracket(low: Floats, high: Floats, discrete: bool) -> Floats:
    """Return a point that about halves the number of floats in the bracket, so the exponent converges first."""
    if discrete:
        return np.floor(np.minimum(low / 2 + high / 2, np.where(high < np.inf, np.inf, 16 + low * low)))
    low_rank, high_rank = (np.abs(end).view(np.int64) // 2 * np.sign(end).astype(np.int64) for end in (low, high))
    return np.copysign(np.abs(low_rank + high_rank).view(np.float64), low_rank + high_rank)


class TailIntegrals:
    """The mean and the CRPS of any flattened distribution, by quadrature of its two tails.

    The cdf is integrated below a centre c, which approximates the median, and the survival function above c.
    """

    def __init__(self, distribution: Distribution) -> None:
        self.distribution = distribution
        low, self.centre, high = (
            distribution.find_quantile(np.full(distribution.support_bounds[0].shape, p), _QUADRATURE_QUANTILE_TOLERANCE)
            for p in (0.2, 0.5, 0.8)
        )
        self.scales = {-1: self.centre - low, 1: high - self.centre}

    def compute_mean(self) -> Floats:
        """Return c, plus the integral of the upper tail, minus that of the lower tail."""
        return self.centre + self._integrate_tail(1, power=1) - self._integrate_tail(-1, power=1)

    def compute_crps(self, y: Floats) -> Floats:
        """Return the integrals of the squared tails, plus |y - c|, minus twice the integral of the tail from c to y."""
        centre_crps = self._integrate_tail(-1, power=2) + self._integrate_tail(1, power=2)
        integrals_to_y = [
            self._integrate_tail(-1, 1, limit=limit) + self._integrate_tail(1, 1, limit=limit)
            for limit in np.atleast_2d(y)
        ]
        crps = centre_crps + np.abs(y - self.centre) - 2 * np.reshape(integrals_to_y, y.shape)
        return np.where(np.isinf(self.centre), np.inf, crps)

    def _integrate_tail(self, side: int, power: int, limit: Floats | None = None) -> Floats:
        """Integrate cdf^`power` below c (`side` -1) or sf^`power` above c (`side` 1).

        The integral ends at `limit`, by default the bound of the support.
        """
        tail_side = int(side > 0)
        start = self.centre - (self.distribution.discrete and not tail_side)

        def evaluate_tail(indices: Ints, distance: Floats) -> Floats:
            subset = self.distribution.select_entries(indices)
            return subset.compute_tails(start[indices] + side * distance)[tail_side] ** power

        length = side * ((self.distribution.support_bounds[tail_side] if limit is None else limit) - self.centre)
        return integrate_decreasing(evaluate_tail, np.fmax(length, 0.0), self.scales[side], self.distribution.discrete)
