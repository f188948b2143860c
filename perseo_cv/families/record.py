"""The records that define a family. The solver, the selector and the tests use a family only through these fields."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from perseo_cv.families.kernel import Kernel
from perseo_cv.families.links import Link
from perseo_cv.families.pilot import Pilot
from perseo_cv.families.supports import SUPPORTS, Support
from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.pickling import PickledByReference

SupportName = Literal["count", "binomial", "positive", "unit", "real"]
Role = Literal["location", "scale", "shape", "inflation", "mass", "variance"]
# One linear predictor for each parameter.
Predictors = Sequence[Floats | float]


@dataclass(frozen=True)
class Prior:
    """A weak normal prior on the mean of a linear predictor, for data of about unit scale.

    Empirical Bayes estimation starts from it. The prior mean is `centre`, plus `per_log_mean` times the log of a count
    feature's mean.

    A non-zero `widening` marks the scale parameter. It is the derivative, in this predictor, of the log of the standard
    deviation that the parameter accounts for: 1 for a log scale, and 1/2 for a log dispersion.
    """

    centre: float
    sd: float
    per_log_mean: float = 0.0
    widening: float = 0.0


@dataclass(frozen=True)
class Parameter:
    """A distribution parameter with its link function.

    `bounds` constrain the linear predictor during a fit, for data of about unit scale. A fit that ends at a bound has
    not failed.
    """

    name: str
    link: Link
    bounds: tuple[float, float] = (-math.inf, math.inf)
    prior: Prior | None = None
    role: Role | None = None
    """By default "location" for mu, "scale" if the prior has a `widening`, and otherwise "shape"."""

    def __post_init__(self) -> None:
        if self.role is None:
            object.__setattr__(self, "role", "location" if self.name == "mu" else "scale" if self.widening else "shape")

    @property
    def widening(self) -> float:
        return self.prior.widening if self.prior else 0.0


@dataclass(frozen=True)
class Nested:
    """A special case or limit of a family.

    A maximum-likelihood fit whose likelihood is below that of the nested `family` is restarted from the nested fit.
    `embed` maps the nested family's predictors to those of the enclosing family. An infinite value denotes the bound.
    """

    family: Family
    embed: Callable[..., Predictors]


@dataclass(frozen=True, eq=False, kw_only=True)
class Likelihood(PickledByReference):
    """The fields of a family that the solver needs."""

    parameters: tuple[Parameter, ...]
    kernel: Kernel
    start: Callable[[Pilot], Predictors]
    """Starting values of each linear predictor, which broadcast to (n_features, n_samples)."""
    constant: Kernel | None = None
    """The terms of the log density that depend on no parameter, if `kernel` omits them."""
    interval: Kernel | None = None
    """The kernel for the log probability of an interval, with which a continuous family can fit counts."""
    nests: tuple[Nested, ...] = ()

    def get_kernel(self, rounded: bool) -> Kernel:
        """Return `interval` if the response is `rounded` and the family has one, and otherwise `kernel`."""
        return self.interval if rounded and self.interval else self.kernel

    def get_parameter(self, name: str) -> Parameter:
        return next(parameter for parameter in self.parameters if parameter.name == name)

    @property
    def scale(self) -> Parameter | None:
        """The parameter with the role "scale", or None."""
        return next((parameter for parameter in self.parameters if parameter.role == "scale"), None)

    def get_parameter_names(self, *roles: Role) -> list[str]:
        """Return the names of the parameters whose role is in `roles`."""
        return [parameter.name for parameter in self.parameters if parameter.role in roles]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Family(Likelihood):
    """A distribution family.

    `tails`, `quantile`, `mean` and `crps` take float arrays of one shape: first y (inside the support) or a
    probability (inside (0, 1)) where there is one, then the parameters in order, then the trials of a binomial family.
    """

    code: str
    title: str
    support: SupportName
    tails: Callable[..., tuple[Floats, Floats]]
    """Returns (cdf, sf), each accurate where it is small."""
    mean: Callable[..., Floats]
    """Infinite or NaN where the mean is infinite or undefined."""
    examples: tuple[tuple[float, ...], ...]
    """Parameter values for the tests, with the trials last. The first set is easy to fit, and the last is extreme."""
    quantile: Callable[..., Floats] | None = None
    """If None, quantiles are computed by numerical inversion of `tails`."""
    crps: Callable[..., Floats] | None = None
    """If None, the CRPS is computed by quadrature."""
    tail_index: Callable[..., Floats] | None = None
    """Maps the parameters to a, where the survival function decays as y^-a. Infinite or None for a lighter tail."""
    exponential_rate: Callable[..., Floats] | None = None
    """Maps a real family's parameters to r, where the survival function decays as exp(-r y).

    Zero for a heavier tail, and infinite or None for a lighter one.
    """
    twin: str | None = None
    """The name of another candidate with the same distribution. `families="all"` includes only one of the two."""
    on_log_scale: Family | None = None
    """The family that log y follows with the same parameters, which is then fitted instead."""

    @property
    def domain(self) -> Support:
        """The `Support` record that `support` names."""
        return SUPPORTS[self.support]

    def __repr__(self) -> str:
        return f"<family {self.code}>"


@dataclass(frozen=True, eq=False, kw_only=True)
class Inflated(PickledByReference):
    """A continuous family with point masses at 0, at 1 or at both.

    Each mass has one further parameter, named in `parameters` after the base's. Its linear predictor is the log odds
    of that point against the continuous part: a logit link thus makes it a probability, and a log link the odds.
    """

    code: str
    title: str
    base: Family
    points: tuple[float, ...]
    parameters: tuple[Parameter, ...]
    examples: tuple[tuple[float, ...], ...]
    twin: str | None = None

    @property
    def support(self) -> SupportName:
        return self.base.support
