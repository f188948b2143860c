"""NBI, the negative binomial with mean mu and variance mu + sigma mu^2.

With size r = 1 / sigma, P(y) = Gamma(y + r) / (Gamma(r) y!) (r / (r + mu))^r (mu / (r + mu))^y.
SciPy's `nbinom(1 / sigma, 1 / (1 + sigma mu))`.
"""

import math

import numpy as np

from perseo_cv.families.builtin import po
from perseo_cv.families.kernel import MU, OUT, ROW, SIGMA, Block, Kernel, Y, store
from perseo_cv.families.links import LOG
from perseo_cv.families.record import Family, Nested, Parameter, Prior
from perseo_cv.families.shared import expected_minimum
from perseo_cv.families.shared.count_densities import compute_nb_derivatives_from_terms, compute_nb_size
from perseo_cv.families.shared.mixed_poisson import MixedPoisson
from perseo_cv.families.shared.shape_terms import is_constant, load_six_terms, store_terms
from perseo_cv.numerics.compile import jit_inline
from perseo_cv.numerics.elementary import exp
from perseo_cv.numerics.special import compute_shifted_gamma

# At the lower bound, even counts of 1e10 are Poisson to seven digits.
DISPERSION = Parameter("sigma", LOG, bounds=(-40.0, 20.0), prior=Prior(-1.5, 1.5, widening=0.5))


@jit_inline
def _compute_size_terms(block: Block, i: int) -> tuple[float, ...]:
    size = compute_nb_size(block[SIGMA + i])
    return (*compute_shifted_gamma(size), size)


@jit_inline
def store_outputs(block: Block, n: int) -> None:
    """Store the kernel outputs of a block. Several short loops are faster than one with a long dependency chain.

    If sigma is constant, its gamma terms are computed once.
    """
    store_terms(block, n, is_constant(block, SIGMA, n), _compute_size_terms)
    for i in range(n):
        block[OUT + 5 * ROW + i] = exp(block[MU + i])
    for i in range(n):
        product, remainder, slope, curvature, size, mu = load_six_terms(block, i)
        size_terms = product, remainder, slope, curvature
        store(block, i, compute_nb_derivatives_from_terms(block[Y + i], mu, size, size_terms))


@Kernel
def kernel(block: Block, n: int) -> None:
    store_outputs(block, n)


MIXED_POISSON = MixedPoisson(kernel, po.saturated_kernel, 2, expected_minimum.compute_nbi_minimum)

FAMILY = Family(
    code="NBI",
    title="negative binomial, variance mu + sigma mu^2",
    support="count",
    parameters=(po.COUNT_MEAN, DISPERSION),
    kernel=kernel,
    constant=po.saturated_kernel,
    start=lambda pilot: (pilot.log_mean, np.log(pilot.dispersion)),
    tails=MIXED_POISSON.tails,
    mean=lambda mu, sigma: mu,
    crps=MIXED_POISSON.crps,
    nests=(Nested(po.FAMILY, lambda mu: (mu, -math.inf)),),
    examples=((25.0, 0.3), (0.6, 1.5), (400.0, 1e-6)),
)
