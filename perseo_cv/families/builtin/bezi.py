"""BEZI, zero with probability nu, and otherwise a beta with mean mu and precision sigma. The mean is (1 - nu) mu."""

from dataclasses import replace

from perseo_cv.families.record import Inflated
from perseo_cv.families.shared import beta
from perseo_cv.families.shared.point_masses import ONE_MASS

FAMILY = Inflated(
    code="BEZI",
    title="beta with precision sigma and a mass at 0",
    base=beta.BY_PRECISION,
    points=(0.0,),
    parameters=(*beta.BY_PRECISION.parameters, replace(ONE_MASS.parameters[0], name="nu")),
    twin="BEINF0",
    examples=((0.3, 15.0, 0.25), (0.6, 1.8, 0.6), (0.005, 2.5e5, 1e-6)),
)
