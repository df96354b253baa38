"""The part of space that a sinogram samples from every direction."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from jaxpet.geometry.grid import ImageGrid
from jaxpet.geometry.parallel import ParallelBeam
from jaxpet.geometry.sinogram import Geometry


class FieldOfView(NamedTuple):
    """A cylinder about the scanner's axis, between the midpoints of its outermost planes."""

    radius_mm: float
    low_z_mm: float
    high_z_mm: float

    @classmethod
    def of(cls, geometry: Geometry) -> "FieldOfView":
        middle = (
            np.zeros(1) if isinstance(geometry, ParallelBeam) else np.mean(geometry.axial_endpoints(), axis=0)
        )
        return cls(geometry.all_views().fov_radius_mm, float(middle.min()), float(middle.max()))

    def mask(self, grid: ImageGrid) -> Bool[Array, "..."]:
        *z, y, x = (jnp.asarray(axis) for axis in np.ix_(*grid.axes_mm()))
        inside = y**2 + x**2 <= self.radius_mm**2
        if not z:
            return inside
        # Any slice that those planes reach, rounding aside.
        reach = 0.999 * grid.voxel_mm[0]
        return inside & (z[0] > self.low_z_mm - reach) & (z[0] < self.high_z_mm + reach)
