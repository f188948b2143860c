"""GEOM, the geometric: P(y) = mu^y / (1 + mu)^(y + 1), with mean mu and variance mu + mu^2.

NBI with sigma = 1, and SciPy's `geom(1 / (1 + mu), loc=-1)`.
"""

import numpy as np

from perseo_cv.families.builtin import po
from perseo_cv.families.kernel import MU, Block, Kernel, Y, store
from perseo_cv.families.record import Family
from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.elementary import logistic


@Kernel
def kernel(block: Block, n: int) -> None:
    for i in range(n):
        y = block[Y + i]
        p, q, log_p, log_q = logistic(block[MU + i])
        store(block, i, ((y * log_p if y > 0.0 else 0.0) + log_q, y * q - p, -(y + 1.0) * p * q))


def tails(y: Floats, mu: Floats) -> tuple[Floats, Floats]:
    log_sf = -(y + 1) * np.log1p(1 / mu)
    return -np.expm1(log_sf), np.exp(log_sf)


def crps(y: Floats, mu: Floats) -> Floats:
    """Return the sum over k of (F(k) - [k >= y])^2, which reduces to two geometric series."""
    return y + 2 * mu * np.expm1(-y * np.log1p(1 / mu)) + mu * (mu / (1 + 2 * mu))


FAMILY = Family(
    code="GEOM",
    title="geometric",
    support="count",
    parameters=(po.COUNT_MEAN,),
    kernel=kernel,
    start=lambda pilot: (pilot.log_mean,),
    tails=tails,
    mean=lambda mu: mu,
    crps=crps,
    examples=((6.5,), (310.0,), (0.02,)),
)
