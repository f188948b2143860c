"""BEINF1, one with odds nu, and otherwise BE(mu, sigma). The mean is (mu + nu) / (1 + nu)."""

from dataclasses import replace

from perseo_cv.families.builtin import be
from perseo_cv.families.links import LOG
from perseo_cv.families.record import Inflated
from perseo_cv.families.shared.point_masses import ONE_MASS

FAMILY = Inflated(
    code="BEINF1",
    title="beta with a mass at 1",
    base=be.FAMILY,
    points=(1.0,),
    parameters=(*be.FAMILY.parameters, replace(ONE_MASS.parameters[0], name="nu", link=LOG)),
    examples=((0.7, 0.25, 0.3), (0.4, 0.6, 1.5), (0.995, 0.002, 1e-6)),
)
