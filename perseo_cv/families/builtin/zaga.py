"""ZAGA, zero with probability nu, and otherwise GA(mu, sigma). The mean is (1 - nu) mu."""

from dataclasses import replace

from perseo_cv.families.builtin import ga
from perseo_cv.families.record import Inflated
from perseo_cv.families.shared.point_masses import ONE_MASS

FAMILY = Inflated(
    code="ZAGA",
    title="gamma with a mass at 0",
    base=ga.FAMILY,
    points=(0.0,),
    parameters=(*ga.FAMILY.parameters, replace(ONE_MASS.parameters[0], name="nu")),
    examples=((10.0, 0.4, 0.25), (0.5, 1.5, 0.6), (1e10, 0.02, 1e-6)),
)
