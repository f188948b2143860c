"""ZIP2, the zero-inflated Poisson with mean mu: 0 with probability sigma, and otherwise PO(mu / (1 - sigma))."""

import math

from perseo_cv.families.builtin import po
from perseo_cv.families.kernel import MU, SIGMA, Block, Kernel, Y, store
from perseo_cv.families.record import Family, Nested
from perseo_cv.families.shared import zero_inflation
from perseo_cv.numerics.compile import jit_inline
from perseo_cv.numerics.elementary import logistic


@jit_inline
def compute_derivatives(y: float, eta_mu: float, eta_sigma: float) -> tuple[float, ...]:
    sigma, complement, _, log_complement = logistic(eta_sigma)
    poisson = po.compute_derivatives(y, eta_mu - log_complement)
    mixture = zero_inflation.compute_mixture_terms(y, poisson[0], eta_sigma)
    value, d_mu, d_sigma, d_mu_mu, d_mu_sigma, d_sigma_sigma = zero_inflation.inflate_one_parameter(poisson, mixture)
    cross_derivative = d_mu_sigma + sigma * d_mu_mu
    return (
        value,
        d_mu,
        d_sigma + sigma * d_mu,
        d_mu_mu,
        cross_derivative,
        d_sigma_sigma + sigma * (d_mu_sigma + cross_derivative + complement * d_mu),
    )


@Kernel
def kernel(block: Block, n: int) -> None:
    for i in range(n):
        store(block, i, compute_derivatives(block[Y + i], block[MU + i], block[SIGMA + i]))


FAMILY = Family(
    code="ZIP2",
    title="zero-inflated Poisson, by its mean",
    support="count",
    parameters=(po.COUNT_MEAN, zero_inflation.create_inflation_parameter("sigma")),
    kernel=kernel,
    constant=po.saturated_kernel,
    start=lambda pilot: (pilot.log_mean, zero_inflation.estimate_start(pilot, dispersed=False)[2]),
    tails=lambda y, mu, sigma: zero_inflation.inflate_tails(po.MIXED_POISSON.tails(y, mu / (1 - sigma)), sigma),
    mean=lambda mu, sigma: mu,
    crps=lambda y, mu, sigma: po.MIXED_POISSON.crps(y, mu / (1 - sigma), weight=1 - sigma),
    nests=(Nested(po.FAMILY, lambda mu: (mu, -math.inf)),),
    twin="ZIP",
    examples=((4.5, 0.3), (0.8, 0.1), (250.0, 1e-6)),
)
