"""BI, the binomial with n trials of success probability mu. SciPy's `binom(n, mu)`."""

import numpy as np

from perseo_cv.families.builtin import po
from perseo_cv.families.kernel import MU, TRIALS, Block, Kernel, Y, store
from perseo_cv.families.links import LOGIT
from perseo_cv.families.pilot import Pilot
from perseo_cv.families.record import Family, Parameter
from perseo_cv.families.shared import binomial_sums
from perseo_cv.families.shared.count_densities import compute_saturated_poisson
from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.compile import jit_inline
from perseo_cv.numerics.elementary import logistic

SUCCESS_PROBABILITY = Parameter("mu", LOGIT, bounds=(-45.0, 45.0))


@Kernel
def saturated_kernel(block: Block, n: int) -> None:
    """Store log P(y) at mu = y / trials. The binomial is two Poisson counts, conditional on their sum."""
    for i in range(n):
        y, trials = block[Y + i], block[TRIALS + i]
        joint_log_pmf = compute_saturated_poisson(y) + compute_saturated_poisson(trials - y)
        store(block, i, (joint_log_pmf - compute_saturated_poisson(trials),))


@jit_inline
def compute_derivatives(y: float, trials: float, eta_mu: float) -> tuple[float, float, float]:
    p, q, _, _ = logistic(eta_mu)
    residual = y * q - (trials - y) * p
    success_term = po.compute_log_ratio_term(y, trials * p, residual)
    failure_term = po.compute_log_ratio_term(trials - y, trials * q, -residual)
    return success_term + failure_term, residual, -trials * p * q


@Kernel
def kernel(block: Block, n: int) -> None:
    for i in range(n):
        store(block, i, compute_derivatives(block[Y + i], block[TRIALS + i], block[MU + i]))


def estimate_start_logit(pilot: Pilot) -> Floats:
    """Shift the pilot fit to match the observed number of successes, because empirical logits are biased towards 0."""
    assert pilot.trials is not None
    total = pilot.average(pilot.trials) + 2e-3
    observed = pilot.average(pilot.y) + 1e-3
    fitted = pilot.average(pilot.trials / (1 + np.exp(-pilot.fitted))) + 1e-3
    return pilot.fitted + np.log(observed * (total - fitted) / (fitted * (total - observed)))


FAMILY = Family(
    code="BI",
    title="binomial",
    support="binomial",
    parameters=(SUCCESS_PROBABILITY,),
    kernel=kernel,
    constant=saturated_kernel,
    start=lambda pilot: (estimate_start_logit(pilot),),
    tails=lambda y, mu, trials: binomial_sums.tails(y, mu, 0.0, trials),
    mean=lambda mu, trials: trials * mu,
    crps=lambda y, mu, trials: binomial_sums.crps(y, mu, 0.0, trials),
    examples=((0.3, 20.0), (0.5, 1.0), (0.995, 200.0)),
)
