"""Likelihoods of the point masses: y is 0 for a value in the continuous component, and k for one at the k-th mass.

Each linear predictor is the log odds of its mass against the continuous component. The masses and the continuous
component have no parameter in common, so they are fitted separately.
"""

from dataclasses import replace

import numpy as np

from perseo_cv.families.kernel import MU, SIGMA, Block, Kernel, Y, store
from perseo_cv.families.links import LOG, LOGIT
from perseo_cv.families.pilot import Pilot
from perseo_cv.families.record import Likelihood, Parameter, Prior
from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.elementary import exp, log, logistic

_MASS = Parameter("mass", LOGIT, bounds=(-30.0, 30.0), prior=Prior(-3.0, 2.0), role="mass")


@Kernel
def one_mass_kernel(block: Block, n: int) -> None:
    for i in range(n):
        is_mass = block[Y + i] > 0.0
        p_mass, p_continuous, log_mass, log_continuous = logistic(block[MU + i])
        store(
            block,
            i,
            (log_mass if is_mass else log_continuous, p_continuous if is_mass else -p_mass, -p_mass * p_continuous),
        )


@Kernel
def two_mass_kernel(block: Block, n: int) -> None:
    for i in range(n):
        is_first, is_second = block[Y + i] == 1.0, block[Y + i] == 2.0
        first_odds, second_odds = exp(block[MU + i]), exp(block[SIGMA + i])
        p_continuous = 1.0 / (1.0 + first_odds + second_odds)
        p_first, p_second = first_odds * p_continuous, second_odds * p_continuous
        value = log(p_continuous) + (block[MU + i] if is_first else 0.0) + (block[SIGMA + i] if is_second else 0.0)
        d_first = p_continuous + p_second if is_first else -p_first
        d_second = p_continuous + p_first if is_second else -p_second
        store(
            block,
            i,
            (
                value,
                d_first,
                d_second,
                -p_first * (p_continuous + p_second),
                p_first * p_second,
                -p_second * (p_continuous + p_first),
            ),
        )


def _estimate_log_odds(pilot: Pilot, category: int) -> Floats:
    return np.log((pilot.average((pilot.y == category).astype(float)) + 0.005) / (pilot.zero_fraction + 0.005))


ONE_MASS = Likelihood(parameters=(_MASS,), kernel=one_mass_kernel, start=lambda pilot: (_estimate_log_odds(pilot, 1),))
TWO_MASSES = Likelihood(
    parameters=(replace(_MASS, link=LOG), replace(_MASS, name="second mass", link=LOG)),
    kernel=two_mass_kernel,
    start=lambda pilot: (_estimate_log_odds(pilot, 1), _estimate_log_odds(pilot, 2)),
)
