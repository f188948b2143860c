"""The map from a value y to the z that a family models: a fixed link followed by an affine transform."""

from dataclasses import dataclass

import numpy as np

from perseo_cv.families.links import IDENTITY, Link
from perseo_cv.numerics.arrays import Floats


@dataclass(frozen=True)
class Scaling:
    """The map link(y) = origin + unit z.

    `origin` and `unit` broadcast to (n_features, n_samples), and include any division by size factors.
    """

    link: Link = IDENTITY
    origin: Floats | float = 0.0
    unit: Floats | float = 1.0

    def to_z(self, y: Floats) -> Floats:
        z = self.link.forward(y)
        z = z - self.origin if np.any(self.origin) else z
        return z / self.unit if np.any(self.unit != 1) else z

    def to_y(self, z: Floats) -> Floats:
        return self.link.inverse(self.origin + self.unit * z)

    def compute_log_jacobian(self, y: Floats) -> Floats | float:
        """Return log dz/dy."""
        return self.link.log_slope(y) - np.log(self.unit)
