"""BB, the beta-binomial with mean n mu and variance n mu (1 - mu) (1 + n sigma) / (1 + sigma).

SciPy's `betabinom(n, mu / sigma, (1 - mu) / sigma)`.
"""

import math

import numpy as np

from perseo_cv.families.builtin import bi, nbii
from perseo_cv.families.kernel import MU, SIGMA, TRIALS, Block, Kernel, Y, store
from perseo_cv.families.links import LOG
from perseo_cv.families.location_scale import Derivatives
from perseo_cv.families.pilot import Pilot
from perseo_cv.families.record import Family, Nested, Parameter, Predictors, Prior
from perseo_cv.families.shared import binomial_sums
from perseo_cv.families.shared.count_densities import compute_nb_size
from perseo_cv.numerics.compile import jit_inline
from perseo_cv.numerics.elementary import clip, logistic


@jit_inline
def compute_derivatives(y: float, trials: float, eta_mu: float, eta_sigma: float) -> Derivatives:
    """Treat successes and failures as two NBII counts with the same sigma, conditional on their sum."""
    p, q, _, _ = logistic(clip(eta_mu, -300.0, 300.0))
    size = compute_nb_size(eta_sigma)
    successes = nbii.compute_derivatives(y, trials * p, size * p)
    failures = nbii.compute_derivatives(trials - y, trials * q, size * q)
    total = nbii.compute_derivatives(trials, trials, size)
    return (
        successes[0] + failures[0] - total[0],
        q * successes[1] - p * failures[1],
        successes[2] + failures[2] - total[2],
        q * q * successes[3] + p * p * failures[3] - p * q * (successes[1] + failures[1]),
        q * successes[4] - p * failures[4],
        successes[5] + failures[5] - total[5],
    )


@Kernel
def kernel(block: Block, n: int) -> None:
    for i in range(n):
        store(block, i, compute_derivatives(block[Y + i], block[TRIALS + i], block[MU + i], block[SIGMA + i]))


def start(pilot: Pilot) -> Predictors:
    """Estimate the correlation between trials from the variance in excess of the binomial variance."""
    assert pilot.trials is not None
    eta_mu = bi.estimate_start_logit(pilot)
    p = 1 / (1 + np.exp(-eta_mu))
    variance = pilot.trials * p * (1 - p)
    excess_variance = pilot.average(np.square(pilot.y - pilot.trials * p) - variance)
    correlation = excess_variance / (pilot.average(variance * (pilot.trials - 1)) + 1e-9)
    correlation = np.clip(correlation, 0.1 / (1 + pilot.average(pilot.trials)), 0.8)
    return eta_mu, np.log(correlation / (1 - correlation))


FAMILY = Family(
    code="BB",
    title="beta-binomial",
    support="binomial",
    parameters=(
        bi.SUCCESS_PROBABILITY,
        Parameter("sigma", LOG, bounds=(-40.0, 20.0), prior=Prior(-3.0, 2.0, widening=0.5)),
    ),
    kernel=kernel,
    constant=bi.saturated_kernel,
    start=start,
    tails=binomial_sums.tails,
    mean=lambda mu, sigma, trials: trials * mu,
    crps=binomial_sums.crps,
    nests=(Nested(bi.FAMILY, lambda mu: (mu, -math.inf)),),
    examples=((0.3, 0.2, 30.0), (0.55, 1.8, 200.0), (0.995, 1e-6, 200.0)),
)
