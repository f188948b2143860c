"""A family at fixed parameters, defined for every real y, and the conversion of its parameters to another unit."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from perseo_cv.distributions.count_terms import CountTerm
from perseo_cv.distributions.distribution import ArrayMap, Distribution, Tails, has_no_nan
from perseo_cv.errors import InputError
from perseo_cv.families.record import Family
from perseo_cv.numerics.arrays import Bools, Floats

# A family's formulas are valid only inside its support. At this y, the CRPS has converged to its limit at zero.
_MIN_POSITIVE_Y = 1e-200
# The exponents with which a parameter may depend on the unit of y.
_UNIT_EXPONENTS = (0.0, 1.0, -0.5, 0.5, -1.0, 2.0)


def evaluate_log_density(family: Family, y: Floats, trials: Floats | float, predictors: Sequence[Floats]) -> Floats:
    """Return the log density, including its parameter-free term, for `y` inside the support."""
    log_density = family.kernel(y, trials, predictors)[0]
    return log_density if family.constant is None else log_density + family.constant(y, trials)[0]


@dataclass(frozen=True, eq=False)
class Parametric(Distribution):
    """A family at fixed parameters. Outside the support, the density is 0 and the cdf is 0 or 1."""

    family: Family
    parameters: tuple[Floats, ...]
    """The family's parameters in order, followed by the number of trials for a binomial family."""

    @property
    def discrete(self) -> bool:
        return self.family.domain.discrete

    def map_parameters(self, function: ArrayMap) -> Self:
        return replace(self, parameters=tuple(map(function, self.parameters)))

    def is_defined(self) -> Bools:
        return has_no_nan(*self.parameters)

    @property
    def support_bounds(self) -> tuple[Floats, Floats]:
        lower, upper = (np.full(len(self.parameters[0]), bound) for bound in self.family.domain.link.domain)
        return lower, self.parameters[-1] if self.family.support == "binomial" else upper

    @property
    def tail_index(self) -> Floats:
        return self._evaluate_decay_rate(self.family.tail_index)

    @property
    def exponential_rate(self) -> Floats:
        """The rate r for which sf(y) decays like exp(-r y). It is zero for a power-law tail."""
        return np.where(self.tail_index < np.inf, 0.0, self._evaluate_decay_rate(self.family.exponential_rate))

    def _evaluate_decay_rate(self, function: Callable[..., Floats] | None) -> Floats:
        return np.full(len(self.parameters[0]), np.inf if function is None else function(*self.parameters))

    @property
    def predictors(self) -> list[Floats]:
        """The linear predictor of each parameter."""
        pairs = zip(self.family.parameters, self.parameters, strict=False)
        return [parameter.link.forward(values) for parameter, values in pairs]

    def compute_log_density(self, y: Floats) -> Floats:
        lower, upper = self.support_bounds
        if self.discrete:
            in_support = (y >= lower) & (y <= upper) & (y == np.floor(y)) & np.isfinite(y)
        else:
            in_support = (y > lower) & (y < upper)
        y = np.where(in_support, y, 0.0 if self.discrete else 0.5)
        trials = upper if self.family.support == "binomial" else 0.0
        return np.where(in_support, evaluate_log_density(self.family, y, trials, self.predictors), -np.inf)

    def compute_tails(self, y: Floats) -> Tails:
        lower, upper = self.support_bounds
        y = np.floor(y) if self.discrete else y
        is_interior = (y >= lower if self.discrete else y > lower) & (y < upper)
        arguments = np.broadcast_arrays(y, *self.parameters)
        cdf = (y >= upper).astype(float)
        sf = 1 - cdf
        if is_interior.any():
            cdf[is_interior], sf[is_interior] = self.family.tails(*(argument[is_interior] for argument in arguments))
        return cdf, sf

    def find_quantile(self, p: Floats, tolerance: float = 0.0) -> Floats:
        if self.family.quantile is None:
            return super().find_quantile(p, tolerance)
        return self.family.quantile(p, *self.parameters)

    def build_count_terms(self) -> list[CountTerm]:
        family, mu = self.family, self.parameters[0]
        term = CountTerm(family.kernel, self.predictors, mu, constant=family.constant)
        trials = self.parameters[-1]
        return [term._replace(centre=mu * trials, trials=trials) if family.support == "binomial" else term]

    def compute_mean(self) -> Floats:
        return self.family.mean(*self.parameters)

    def compute_fast_crps(self, y: Floats) -> Floats:
        if self.family.crps is None:
            return super().compute_fast_crps(y)
        if self.family.support in ("positive", "unit"):
            y = np.clip(y, _MIN_POSITIVE_Y, np.nextafter(self.support_bounds[1], 0.0))
        arguments = np.broadcast_arrays(y, *self.parameters)
        return np.array(self.family.crps(*(argument.flatten() for argument in arguments))).reshape(y.shape)


def rescale_parameters(family: Family, parameters: Sequence[Floats], origin: Floats, unit: Floats) -> list[Floats]:
    """Return the parameters of `origin` + `unit` z from those of z. `origin` is zero unless the support is real."""
    if np.all(unit == 1) and not np.any(origin):
        return list(parameters)
    if (exponents := _find_unit_exponents(family)) is None:
        raise InputError(
            f"{family.code} was fitted to rescaled values, and its parameters cannot be converted to the original "
            "unit. Use predict() for its quantiles and mean."
        )
    return _apply_unit_exponents(parameters, exponents, origin, unit)


def is_scale_family_in_mu(family: Family) -> bool:
    """Return whether multiplying `mu` by a constant multiplies the random variable by the same constant."""
    return _find_unit_exponents(family) == (1.0, *[0.0] * (len(family.parameters) - 1))


def _apply_unit_exponents(
    parameters: Sequence[Floats], exponents: Sequence[float], origin: Floats, unit: Floats
) -> list[Floats]:
    mu, *other_parameters = (values * unit**exponent for values, exponent in zip(parameters, exponents, strict=True))
    return [origin + mu, *other_parameters]


@functools.cache
def _find_unit_exponents(family: Family) -> tuple[float, ...] | None:
    """Return the exponent of the unit in each parameter, such as (1, -1/2) for IG, or None if no combination fits.

    Each combination is tested against the cdf at the family's first example.
    """
    p, origin, unit = np.array([0.2, 0.5, 0.9]), np.array(0.3 if family.support == "real" else 0.0), np.array(1.1)
    example = tuple(np.full(len(p), value) for value in family.examples[0])
    y = origin + unit * Parametric(family, example).ppf(p)
    for exponents in itertools.product(_UNIT_EXPONENTS, repeat=len(example)):
        rescaled = Parametric(family, tuple(_apply_unit_exponents(example, exponents, origin, unit)))
        if np.allclose(rescaled.cdf(y), p, rtol=0, atol=1e-7):
            return exponents
    return None
