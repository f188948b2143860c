"""The five supports that a family can have."""

from dataclasses import dataclass

from perseo_cv.families.links import IDENTITY, LOG, LOGIT, Link
from perseo_cv.numerics.pickling import PickledByReference


@dataclass(frozen=True)
class Support(PickledByReference):
    """A set of possible values of the response."""

    name: str
    link: Link
    """The scale on which effects are additive. Its domain contains y, or y / trials for a binomial family."""
    discrete: bool = False


COUNT = Support("count", LOG, discrete=True)
BINOMIAL = Support("binomial", LOGIT, discrete=True)
UNIT = Support("unit", LOGIT)
POSITIVE = Support("positive", LOG)
REAL = Support("real", IDENTITY)

SUPPORTS = {support.name: support for support in (COUNT, BINOMIAL, UNIT, POSITIVE, REAL)}
