"""ZAIG, zero with probability nu, and otherwise IG(mu, sigma). The mean is (1 - nu) mu."""

from dataclasses import replace

from perseo_cv.families.builtin import ig
from perseo_cv.families.record import Inflated
from perseo_cv.families.shared.point_masses import ONE_MASS

FAMILY = Inflated(
    code="ZAIG",
    title="inverse Gaussian with a mass at 0",
    base=ig.FAMILY,
    points=(0.0,),
    parameters=(*ig.FAMILY.parameters, replace(ONE_MASS.parameters[0], name="nu")),
    examples=((10.0, 0.15, 0.25), (0.5, 2.0, 0.6), (100.0, 0.003, 1e-6)),
)
