"""ZIP, the zero-inflated Poisson: 0 with probability sigma, and otherwise PO(mu). The mean is (1 - sigma) mu."""

import math

from perseo_cv.families.builtin import po
from perseo_cv.families.kernel import MU, SIGMA, Block, Kernel, Y, store
from perseo_cv.families.pilot import Pilot
from perseo_cv.families.record import Family, Nested, Predictors
from perseo_cv.families.shared import zero_inflation
from perseo_cv.families.shared.shape_terms import load_three_terms
from perseo_cv.families.shared.zero_inflation import inflate_block, inflate_one_parameter


@Kernel
def kernel(block: Block, n: int) -> None:
    for i in range(n):
        store(block, i, po.compute_derivatives(block[Y + i], block[MU + i]))
    inflate_block(block, n, SIGMA, load_three_terms, inflate_one_parameter)


def start(pilot: Pilot) -> Predictors:
    eta_mu, _, eta_sigma = zero_inflation.estimate_start(pilot, dispersed=False)
    return eta_mu, eta_sigma


FAMILY = Family(
    code="ZIP",
    title="zero-inflated Poisson",
    support="count",
    parameters=(po.COUNT_MEAN, zero_inflation.create_inflation_parameter("sigma")),
    kernel=kernel,
    constant=po.saturated_kernel,
    start=start,
    tails=lambda y, mu, sigma: zero_inflation.inflate_tails(po.MIXED_POISSON.tails(y, mu), sigma),
    mean=lambda mu, sigma: (1 - sigma) * mu,
    crps=lambda y, mu, sigma: po.MIXED_POISSON.crps(y, mu, weight=1 - sigma),
    nests=(Nested(po.FAMILY, lambda mu: (mu, -math.inf)),),
    examples=((6.5, 0.3), (0.8, 0.1), (250.0, 1e-6)),
)
