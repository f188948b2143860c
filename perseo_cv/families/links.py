"""Link functions: increasing maps onto the real line, for a parameter or as a transform of the response."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from perseo_cv.numerics.arrays import Floats
from perseo_cv.numerics.pickling import PickledByReference


@dataclass(frozen=True)
class Link(PickledByReference):
    """An increasing function that is finite inside the open interval `domain`, with its inverse."""

    name: str
    forward: Callable[[Floats], Floats]
    inverse: Callable[[Floats], Floats]
    domain: tuple[float, float]

    def log_slope(self, x: Floats) -> Floats | float:
        """Return the log of the derivative of `forward` at `x`.

        That derivative is 1 over the product of the distances from `x` to the finite ends of `domain`.
        """
        return -sum((np.log(np.abs(x - end)) for end in self.domain if np.isfinite(end)), 0.0)


IDENTITY = Link("identity", np.asarray, np.asarray, (-math.inf, math.inf))
LOG = Link("log", np.log, np.exp, (0.0, math.inf))
LOGIT = Link("logit", special.logit, special.expit, (0.0, 1.0))
