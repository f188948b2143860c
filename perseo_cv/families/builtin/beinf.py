"""BEINF, where 0, 1 and BE(mu, sigma) have the weights nu : tau : 1. The mean is (mu + tau) / (1 + nu + tau)."""

from dataclasses import replace

from perseo_cv.families.builtin import be
from perseo_cv.families.links import LOG
from perseo_cv.families.record import Inflated
from perseo_cv.families.shared.point_masses import ONE_MASS

FAMILY = Inflated(
    code="BEINF",
    title="beta with masses at 0 and 1",
    base=be.FAMILY,
    points=(0.0, 1.0),
    parameters=(
        *be.FAMILY.parameters,
        replace(ONE_MASS.parameters[0], name="nu", link=LOG),
        replace(ONE_MASS.parameters[0], name="tau", link=LOG),
    ),
    examples=((0.3, 0.25, 0.3, 0.2), (0.6, 0.6, 1.5, 0.4), (0.005, 0.002, 1e-6, 20.0)),
)
