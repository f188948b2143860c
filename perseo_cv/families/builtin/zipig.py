"""ZIPIG, the zero-inflated PIG: 0 with probability nu, and otherwise PIG(mu, sigma). The mean is (1 - nu) mu."""

import math

from perseo_cv.families.builtin import nbi, pig, po
from perseo_cv.families.builtin.zip import FAMILY as ZIP
from perseo_cv.families.kernel import NU, Block, Kernel
from perseo_cv.families.record import Family, Nested
from perseo_cv.families.shared import zero_inflation
from perseo_cv.families.shared.shape_terms import load_six_terms
from perseo_cv.families.shared.zero_inflation import inflate_block, inflate_two_parameters


@Kernel
def kernel(block: Block, n: int) -> None:
    pig.store_outputs(block, n)
    inflate_block(block, n, NU, load_six_terms, inflate_two_parameters)


FAMILY = Family(
    code="ZIPIG",
    title="zero-inflated Poisson-inverse Gaussian",
    support="count",
    parameters=(po.COUNT_MEAN, nbi.DISPERSION, zero_inflation.create_inflation_parameter("nu")),
    kernel=kernel,
    constant=po.saturated_kernel,
    start=lambda pilot: zero_inflation.estimate_start(pilot, dispersed=True),
    tails=lambda y, mu, sigma, nu: zero_inflation.inflate_tails(pig.MIXED_POISSON.tails(y, mu, sigma), nu),
    mean=lambda mu, sigma, nu: (1 - nu) * mu,
    crps=lambda y, mu, sigma, nu: pig.MIXED_POISSON.crps(y, mu, sigma, 1 - nu),
    nests=(
        Nested(pig.FAMILY, lambda mu, sigma: (mu, sigma, -math.inf)),
        Nested(ZIP, lambda mu, sigma: (mu, -math.inf, sigma)),
    ),
    examples=((25.0, 0.3, 0.25), (0.9, 1.2, 0.1), (400.0, 1e-6, 1e-6)),
)
