"""PO, the Poisson: P(y) = exp(-mu) mu^y / y!, with mean and variance mu. SciPy's `poisson(mu)`."""

from perseo_cv.families.kernel import MU, Block, Kernel, Y, store
from perseo_cv.families.links import LOG
from perseo_cv.families.record import Family, Parameter
from perseo_cv.families.shared import expected_minimum
from perseo_cv.families.shared.count_densities import compute_saturated_poisson
from perseo_cv.families.shared.mixed_poisson import MixedPoisson
from perseo_cv.numerics.compile import jit_inline
from perseo_cv.numerics.elementary import exp, log_near_one

COUNT_MEAN = Parameter("mu", LOG, bounds=(-60.0, 60.0))


@Kernel
def saturated_kernel(block: Block, n: int) -> None:
    """Store log P(y) at mu = y. Count kernels omit this term, so they have no terms of size y log y that cancel."""
    for i in range(n):
        store(block, i, (compute_saturated_poisson(block[Y + i]),))


@jit_inline
def compute_log_ratio_term(y: float, mu: float, residual: float) -> float:
    """Return y log(mu / y), where `residual` is y - mu."""
    inv_y = 1.0 / (y if y > 0.0 else 1.0)
    log_ratio = log_near_one(mu * inv_y, -residual * inv_y)
    return y * log_ratio if y > 0.0 else 0.0


@jit_inline
def compute_derivatives(y: float, eta_mu: float) -> tuple[float, float, float]:
    mu = exp(eta_mu)
    return compute_log_ratio_term(y, mu, y - mu) + (y - mu), y - mu, -mu


@Kernel
def kernel(block: Block, n: int) -> None:
    for i in range(n):
        store(block, i, compute_derivatives(block[Y + i], block[MU + i]))


MIXED_POISSON = MixedPoisson(kernel, saturated_kernel, 1, expected_minimum.compute_nbi_minimum)

FAMILY = Family(
    code="PO",
    title="Poisson",
    support="count",
    parameters=(COUNT_MEAN,),
    kernel=kernel,
    constant=saturated_kernel,
    start=lambda pilot: (pilot.log_mean,),
    tails=MIXED_POISSON.tails,
    mean=lambda mu: mu,
    crps=MIXED_POISSON.crps,
    examples=((6.5,), (310.0,), (0.02,)),
)
