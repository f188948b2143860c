"""The priors of a fit: each family's defaults, and those that empirical Bayes learns from a training set.

Both are scale mixtures of normals. The mean of a predictor other than mu's has a Student t prior, and the coefficients
of each term have a mixture over a grid of standard deviations.
"""

from dataclasses import dataclass, field

import numpy as np

from perseo_cv.families import links
from perseo_cv.families.record import Parameter
from perseo_cv.families.supports import BINOMIAL
from perseo_cv.fitting.candidate import Transform
from perseo_cv.fitting.regression import Penalties, Penalty, Regression
from perseo_cv.fitting.response import Response
from perseo_cv.numerics.arrays import Bools, Floats

# The default prior standard deviation of a term's contribution to a predictor. The effect between two equal groups then
# has twice this standard deviation.
DEFAULT_EFFECT_SD = 1.25
EFFECT_SDS = np.array([0.02, 0.06, 0.18, 0.5, DEFAULT_EFFECT_SD])
DEFAULT_EFFECT_WEIGHTS = (EFFECT_SDS == DEFAULT_EFFECT_SD).astype(float)

# A Student t is a normal whose precision is multiplied by a gamma variable. The trapezoid rule in the log of that
# variable gives the precisions and weights of a finite mixture.
T_DF = 5.0
T_PRECISIONS = 2.2 / 3.0 ** np.arange(len(EFFECT_SDS))
T_WEIGHTS = (T_PRECISIONS * np.exp(-T_PRECISIONS)) ** (T_DF / 2)
T_WEIGHTS /= T_WEIGHTS.sum()

# The prior standard deviation of the mean of mu's predictor where the training values are all zeros, all successes or
# all undetected. Without a prior, the estimate would diverge.
_BOUNDARY_SD = 2.5


@dataclass(frozen=True, eq=False)
class Trend:
    """A t prior on the mean of a predictor. Its centre is the default plus a shift, piecewise linear in abundance."""

    knots: Floats
    """Mean abundances, on the scale of the data's link."""
    shifts: Floats
    """The shift of the centre at each knot."""
    scale: float
    mean_log_unit: float = 0.0
    """The mean log unit of the features, where a z-score has divided each feature's unit out of the scale parameter."""
    log_unit_coefficient: float = 0.0
    """The extent to which the prior applies to the scale in the matrix's unit, and not in the feature's unit."""

    def compute_shift(self, mean_abundance: Floats, unit: Floats) -> Floats:
        """Return the shift of the prior's centre for features with this `mean_abundance` and transform `unit`."""
        unit_correction = self.log_unit_coefficient * (np.log(unit) - self.mean_log_unit)
        return np.interp(mean_abundance, self.knots, self.shifts) - unit_correction


@dataclass(frozen=True, eq=False)
class PredictorPrior:
    """The learned prior of one parameter. A missing trend or term has the family's default prior."""

    trend: Trend | None = None
    effect_weights: dict[str, Floats] = field(default_factory=dict)
    """By term, the mixture weight of each of EFFECT_SDS."""


LearnedPriors = dict[str, PredictorPrior]
"""By parameter name."""


@dataclass(frozen=True, eq=False)
class Priors:
    """The priors of all candidates in one training set."""

    shrinkage: float = 1.0
    """Multiplies every prior precision. Zero gives unpenalised maximum likelihood."""
    learned: dict[str, LearnedPriors] = field(default_factory=dict)
    """By the keys in `Candidate.prior_keys`."""

    @property
    def is_flat(self) -> bool:
        return self.shrinkage == 0


FLAT_PRIORS = Priors(0.0)
FIXED_PRIORS = Priors()


def build_default_penalties(regression: Regression) -> Penalties:
    """Return the family's default priors as quadratic penalties, with one ridge on the variance of each predictor."""
    response, transform, penalties = regression.response, regression.transform, {}
    for parameter in regression.parameters:
        precision, centre = np.zeros((2, len(response.z)))
        if prior := parameter.prior:
            precision[:], centre[:] = prior.sd**-2, prior.centre
            if prior.per_log_mean:
                centre += prior.per_log_mean * np.log(response.pilot.mean_y[:, 0])
        if transform and parameter.role == "location" and transform.data_support.discrete:
            precision[_are_all_on_boundary(response, transform)] = _BOUNDARY_SD**-2
            centre -= response.pilot.average(response.offset)[:, 0]
        if parameter.role == "location" and response.censoring.kernel_address:
            has_detected = ((response.weight > 0) & response.in_support).any(axis=1)
            precision[response.has_undetected & ~has_detected] = _BOUNDARY_SD**-2
            centre += regression.initial_theta[:, regression.blocks[parameter.name].start]
        ridge = 0.0 if is_in_data_units(parameter, transform) else DEFAULT_EFFECT_SD**-2
        penalties[parameter.name] = Penalty(ridge, precision, centre)
    return penalties


def is_in_data_units(parameter: Parameter, transform: Transform | None) -> bool:
    """Return whether `parameter` is a location on the scale of the data, so that its effects are not dimensionless."""
    is_on_data_scale = transform is not None and parameter.link == transform.link == links.IDENTITY
    return is_on_data_scale and parameter.role == "location"


def _are_all_on_boundary(response: Response, transform: Transform) -> Bools:
    """Return, by feature, whether all training counts are zero or, for binomial data, equal to their trials."""
    pilot = response.pilot
    if transform.rounded:
        return response.n_finite_intervals == 0
    on_boundary = pilot.average(pilot.y) == 0
    if transform.family_support == BINOMIAL:
        on_boundary |= pilot.average(response.trials_or_width - pilot.y) == 0
    return on_boundary[:, 0]
