"""The public interface to a family: `pc.family("NBI").logpdf(y, mu=20, sigma=0.1)`."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from perseo_cv.distributions.distribution import Distribution
from perseo_cv.distributions.parametric import Parametric
from perseo_cv.distributions.point_masses import PointMassMixture
from perseo_cv.distributions.transformed import Rounded, Transformed
from perseo_cv.errors import InputError, build_choice_error, format_list
from perseo_cv.families.links import IDENTITY, LOG, LOGIT
from perseo_cv.families.record import Family, Inflated
from perseo_cv.families.registry import get_family
from perseo_cv.numerics.arrays import Bools, Floats

_TRANSFORM_LINKS = {"log": LOG, "logit": LOGIT}
_BOUND_KEYWORDS = {"minmax": ("lower", "upper"), "shift": ("lower",)}


def get_named_family(code: str, rounded: bool = False) -> NamedFamily:
    """Return the registered family with the GAMLSS `code`, such as "NBI"."""
    return NamedFamily(get_family(code), rounded=rounded)


@dataclass(frozen=True, repr=False)
class NamedFamily:
    """The distribution functions of a family. Parameters are keyword arguments, arrays broadcast, and NaN gives NaN."""

    record: Family | Inflated
    transform: str = "identity"
    """The prefix of a candidate's name. The family's parameters describe the transformed values."""
    points: tuple[float, ...] = ()
    """The locations of the point masses in a suffix such as +0."""
    rounded: bool = False

    def __post_init__(self) -> None:
        if self.rounded and (self.points or isinstance(self.record, Inflated) or self.transform == "logit"):
            raise InputError(f"{self.name} cannot be rounded to counts. Omit rounded=.")

    @property
    def name(self) -> str:
        """The candidate's name, such as "logitNO+01"."""
        prefix = self.transform if self.transform in _TRANSFORM_LINKS | _BOUND_KEYWORDS else ""
        suffix = "+" + "".join(f"{point:g}" for point in self.points) if self.points else ""
        return prefix + self.record.code + suffix

    @property
    def masses(self) -> tuple[str, ...]:
        """The keywords for the probabilities of `points`."""
        return tuple(f"p{point:g}" for point in self.points)

    @property
    def parameters(self) -> tuple[str, ...]:
        """The keywords that every method requires."""
        return (*self._family_keywords, *_BOUND_KEYWORDS.get(self.transform, ()), *self.masses)

    @property
    def _family_keywords(self) -> tuple[str, ...]:
        names = tuple(parameter.name for parameter in self.record.parameters)
        return (*names, "trials") if self.record.support == "binomial" else names

    def __repr__(self) -> str:
        description = f"{self.name}({', '.join(self.parameters)}): {self.record.title}"
        if self.transform in _TRANSFORM_LINKS | _BOUND_KEYWORDS:
            description += f", after a {self.transform} transform"
        if self.rounded:
            description += ", rounded"
        return description

    def logpdf(self, y: ArrayLike, **parameters: ArrayLike) -> Floats:
        """Return the log density, or the log probability of a count or a point mass."""
        return self._build_distribution(parameters, y=y).logpdf(y)[()]

    def cdf(self, y: ArrayLike, **parameters: ArrayLike) -> Floats:
        """Return P(Y <= y)."""
        return self._build_distribution(parameters, y=y).cdf(y)[()]

    def sf(self, y: ArrayLike, **parameters: ArrayLike) -> Floats:
        """Return P(Y > y), which stays accurate where 1 - cdf rounds to zero."""
        return self._build_distribution(parameters, y=y).sf(y)[()]

    def crps(self, y: ArrayLike, **parameters: ArrayLike) -> Floats:
        """Return the continuous ranked probability score, in the units of `y`. Lower is better. It can be infinite."""
        return self._build_distribution(parameters, y=y).crps(y)[()]

    def ppf(self, p: ArrayLike, **parameters: ArrayLike) -> Floats:
        """Return the smallest y with cdf(y) >= `p`. For `p` of 0 or 1, return the bound of the support."""
        p = _convert_to_floats("p", p)
        _require_valid_values("p", p, (p >= 0) & (p <= 1), "a probability in [0, 1]")
        return self._build_distribution(parameters, p=p).ppf(p)[()]

    def mean(self, **parameters: ArrayLike) -> Floats:
        """Return the mean: infinity where it diverges, and NaN where it is undefined."""
        return self._build_distribution(parameters).mean()[()]

    def rvs(
        self,
        size: int | tuple[int, ...] | None = None,
        rng: int | np.random.Generator | None = None,
        **parameters: ArrayLike,
    ) -> Floats:
        """Draw random floats. `size` is their shape, by default that of the parameters. `rng` may be a seed."""
        shape = _get_broadcast_shape(self._validate_parameters(parameters))
        try:
            shape = shape if size is None else np.broadcast_to(np.empty(shape), size).shape
        except TypeError, ValueError:
            raise InputError(
                f"size must be a shape to which the parameters' shape {shape} broadcasts, got {size!r}."
            ) from None
        return self._build_distribution(parameters).rvs(shape, rng)[()]

    def _build_distribution(self, keywords: dict[str, ArrayLike], **arguments: ArrayLike) -> Distribution:
        """Validate the parameters in `keywords`, check that they broadcast with `arguments`, and bind them."""
        arrays = self._validate_parameters(keywords)
        _get_broadcast_shape(arrays | {name: _convert_to_floats(name, values) for name, values in arguments.items()})
        record, parameters = self.record, tuple(arrays[name] for name in self._family_keywords)
        if isinstance(record, Family):
            return self._wrap_distribution(Parametric(record, parameters), arrays)
        n_base_parameters = len(record.base.parameters)
        pairs = zip(record.parameters[n_base_parameters:], parameters[n_base_parameters:], strict=True)
        log_odds = [parameter.link.forward(values) for parameter, values in pairs]
        return PointMassMixture.from_log_odds(
            Parametric(record.base, parameters[:n_base_parameters]), record.points, log_odds
        )

    def _wrap_distribution(self, base: Parametric, arrays: dict[str, Floats]) -> Distribution:
        """Apply the candidate's transform, rounding and point masses to `base`."""
        if base.discrete or (self.name == self.record.code and not self.rounded):
            return base
        origin = arrays.get("lower", np.zeros(()))
        unit = arrays["upper"] - origin if "upper" in arrays else np.ones(())
        continuous = Transformed(base, _TRANSFORM_LINKS.get(self.transform, IDENTITY), origin, unit)
        if not self.points:
            return Rounded(continuous) if self.rounded else continuous
        masses = {point: arrays[name] for point, name in zip(self.points, self.masses, strict=True)}
        return PointMassMixture(continuous, masses, 1 - sum(masses.values(), np.zeros(())))

    def _validate_parameters(self, keywords: dict[str, ArrayLike]) -> dict[str, Floats]:
        """Validate the names, ranges and shapes in `keywords`, and return them as arrays in the family's order."""
        family_name = self.name
        for name in keywords:
            if name not in self.parameters:
                raise build_choice_error(f"{family_name} parameter", name, self.parameters)
        if missing := [f"{name}=" for name in self.parameters if name not in keywords]:
            raise InputError(
                f"{family_name} needs {format_list(missing)}. Pass each of {format_list(self.parameters)} by keyword."
            )
        arrays = {name: _convert_to_floats(name, keywords[name]) for name in self.parameters}
        for parameter in self.record.parameters:
            values, (low, high) = arrays[parameter.name], parameter.link.domain
            limits = [f"{operator} {bound:g}" for operator, bound in ((">", low), ("<", high)) if np.isfinite(bound)]
            requirement = " and ".join(limits if len(limits) == 2 else ["finite", *limits])
            _require_valid_values(
                f"{parameter.name} of {family_name}", values, (values > low) & (values < high), requirement
            )
        if (trials := arrays.get("trials")) is not None:
            is_count = (trials >= 0) & (trials == np.floor(trials)) & np.isfinite(trials)
            _require_valid_values("trials", trials, is_count, "an integer >= 0")
        _get_broadcast_shape(arrays)
        for name in _BOUND_KEYWORDS.get(self.transform, ()):
            _require_valid_values(name, arrays[name], np.isfinite(arrays[name]), "finite")
        if "upper" in arrays:
            width = np.asarray(arrays["upper"] - arrays["lower"])
            _require_valid_values("upper - lower", width, width > 0, "> 0")
        total = np.asarray(sum(arrays[name] for name in self.masses))
        for name, values in {**{name: arrays[name] for name in self.masses}, " + ".join(self.masses): total}.items():
            _require_valid_values(name, values, (values >= 0) & (values <= 1), "a probability in [0, 1]")
        return arrays


def _convert_to_floats(name: str, values: ArrayLike) -> Floats:
    if values is None:
        raise InputError(f"{name} is None. Pass a number or an array of numbers.")
    try:
        return np.asarray(values, dtype=float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a number or an array of numbers: {error}.") from None


def _require_valid_values(name: str, values: Floats, is_valid: Bools, requirement: str) -> None:
    """Raise `InputError` if any of `values` is neither valid nor NaN."""
    if len(invalid_values := np.unique(values[~is_valid & ~np.isnan(values)])):
        raise InputError(f"{name} must be {requirement}, got {format_list(invalid_values)}.")


def _get_broadcast_shape(arrays: dict[str, Floats]) -> tuple[int, ...]:
    """Return the broadcast shape of `arrays`, or raise `InputError` if they do not broadcast."""
    try:
        return np.broadcast_shapes(*(values.shape for values in arrays.values()))
    except ValueError:
        shapes = ", ".join(f"{name} {values.shape}" for name, values in arrays.items())
        raise InputError(f"These shapes do not broadcast: {shapes}. Pass scalars or arrays of equal length.") from None
