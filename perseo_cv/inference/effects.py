"""Effect sizes on a scale that is common to all families of a matrix, whatever their links and transforms."""

import math
from dataclasses import dataclass, replace

import numpy as np

from perseo_cv.data.kinds import Kind
from perseo_cv.distributions.scaling import Scaling
from perseo_cv.families import links
from perseo_cv.families.record import Family, Parameter
from perseo_cv.fitting.candidate import Candidate
from perseo_cv.fitting.response import Response
from perseo_cv.numerics.arrays import Floats

_DIFFERENCE_STEP = 1e-6  # For a central difference in a linear predictor of order one.


@dataclass(frozen=True)
class EffectScale:
    """The scale of an effect, which is a difference of values on the scale of `link`, divided by `unit`."""

    name: str
    link: links.Link
    unit: float = math.log(2)


LOG2_FOLD_CHANGE = EffectScale("log2 fold change", links.LOG)
LOG2_ODDS_RATIO = EffectScale("log2 odds ratio", links.LOGIT)
DIFFERENCE = EffectScale("difference", links.IDENTITY, 1.0)
_SCALES_BY_LINK = {scale.link: scale for scale in (LOG2_FOLD_CHANGE, LOG2_ODDS_RATIO, DIFFERENCE)}


def get_effect_scale(kind: Kind) -> EffectScale:
    """Return the scale of effects on the location, for data of this `kind`."""
    return _SCALES_BY_LINK[kind.support.link]


def get_parameter_effect_scale(parameter: Parameter) -> EffectScale:
    """Return the scale of effects on a `parameter` other than the location."""
    is_log = parameter.link == links.LOG
    scale = replace(LOG2_FOLD_CHANGE, name="log2 ratio") if is_log else _SCALES_BY_LINK[parameter.link]
    return replace(scale, name=f"{scale.name} of {parameter.name}")


@dataclass(frozen=True, eq=False)
class EffectMap:
    """The map from one parameter's linear predictor, as fitted to transformed values, to the effect scale."""

    link: links.Link
    scaling: Scaling
    scale: EffectScale

    @classmethod
    def from_candidate(cls, candidate: Candidate, kind: Kind, response: Response, parameter_name: str) -> EffectMap:
        origin, unit, parameter = response.origin, response.unit, candidate.family.get_parameter(parameter_name)
        if parameter.role == "location":
            return cls(parameter.link, Scaling(candidate.transform.link, origin, unit), get_effect_scale(kind))
        identity = Scaling(origin=0 * origin, unit=np.ones_like(unit))
        return cls(parameter.link, identity, get_parameter_effect_scale(parameter))

    def substitute_unit_mean(self, family: Family, mean_predictors: dict[str, Floats]) -> EffectMap:
        """Return the map of mu, which uses the distribution's mean if a unit family's mu can lie outside (0, 1).

        The other parameters are fixed at `mean_predictors`, their linear predictors averaged over the samples.
        """
        link = self.link
        if family.support != "unit" or link is links.LOGIT:
            return self
        other_parameters = [
            parameter.link.inverse(mean_predictors[parameter.name][:, None])
            for parameter in family.parameters
            if parameter.name != "mu"
        ]
        return replace(self, link=replace(link, inverse=lambda eta: family.mean(link.inverse(eta), *other_parameters)))

    def to_original_scale(self, eta: Floats) -> Floats:
        """Return the parameter at the predictor `eta`, on the original scale of the data."""
        with np.errstate(all="ignore"):
            return self.scaling.to_y(self.link.inverse(eta))

    def to_effect_scale(self, eta: Floats) -> Floats:
        """Return `eta` on the effect scale, or NaN where that is undefined, as for a negative location of counts."""
        origin, unit = self.scaling.origin, self.scaling.unit
        # Cancel a link and its inverse analytically: a probability of 1 - 1e-20 would round to 1 between them.
        if self.link is links.IDENTITY and self.scaling.link == self.scale.link:
            return (origin + unit * eta) / self.scale.unit
        if self.link == self.scale.link == links.LOGIT and np.all(origin == 0) and np.all(unit == 1):
            return eta / self.scale.unit
        with np.errstate(all="ignore"):
            return self.scale.link.forward(self.to_original_scale(eta)) / self.scale.unit

    def compute_derivative(self, eta: Floats) -> Floats:
        """Return the derivative of `to_effect_scale` at `eta`."""
        difference = self.to_effect_scale(eta + _DIFFERENCE_STEP) - self.to_effect_scale(eta - _DIFFERENCE_STEP)
        return difference / (2 * _DIFFERENCE_STEP)

    @property
    def predictor_origin(self) -> Floats:
        """The predictor, (n_features, 1), that would be zero if the values had not been standardised."""
        origin, unit = np.asarray(self.scaling.origin), np.asarray(self.scaling.unit)
        return -origin / unit if self.link is links.IDENTITY else -np.log(unit)
