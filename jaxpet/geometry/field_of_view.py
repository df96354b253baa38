"""The part of space that a sinogram samples from every direction."""

from typing import Any, NamedTuple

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
        if isinstance(geometry, ParallelBeam):
            return cls(geometry.fov_radius_mm, 0.0, 0.0)
        scanner = geometry.scanner
        # A flat table of crystals counts as one ring, whatever their z.
        z = (
            scanner.crystals_mm()[..., 0]
            if scanner.rings == 1
            else np.mean(geometry.axial_endpoints(), axis=0)
        )
        radius_mm = geometry.all_views().fov_radius_mm if scanner.has_rings else scanner.radius_mm
        return cls(radius_mm, float(z.min()), float(z.max()))

    def mask(self, grid: ImageGrid) -> Bool[Array, "..."]:
        return self._contains(grid, *(jnp.asarray(axis) for axis in np.ix_(*grid.axes_mm())))

    def host_mask(self, grid: ImageGrid) -> Bool[np.ndarray, "..."]:
        return self._contains(grid, *np.ix_(*grid.axes_mm()))

    def _contains(self, grid: ImageGrid, *axes_mm: Any) -> Any:
        *z, y, x = axes_mm
        inside = y**2 + x**2 <= self.radius_mm**2
        if not z:
            return inside
        # Any slice that those planes reach, rounding aside.
        reach = 0.999 * grid.voxel_mm[0]
        return inside & (z[0] > self.low_z_mm - reach) & (z[0] < self.high_z_mm + reach)
