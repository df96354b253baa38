"""Settings that suit a sinogram when the user gives none."""

import math
from collections.abc import Sequence

import numpy as np

from jaxpet.geometry import ImageGrid, ParallelBeam, SinogramGeometry
from jaxpet.io.contents import Geometry

# About what clinical protocols use: 2 or 3 passes over some 20 subsets.
_UPDATES = 40
_MOST_SUBSETS = 21
_FEWEST_VIEWS_IN_A_SUBSET = 6


def default_grid(
    geometry: Geometry,
    shape: Sequence[int] | None = None,
    voxel_mm: Sequence[float] | None = None,
    center_mm: Sequence[float] | None = None,
) -> ImageGrid:
    """A grid over the field of view, with whatever is given in place of the default.

    Voxels are as wide as the central bins, unless a plane would then have more voxels than bins. A `shape`
    alone divides the field of view, and a `voxel_mm` alone fills it.
    """
    views, bins = geometry.shape[-2:]
    radius = geometry.fov_radius_mm
    side = round(max(_central_bin_mm(geometry), radius * math.sqrt(math.pi / (views * bins))), 2)
    size, sides = np.full(2, 2 * radius), np.full(2, side)
    if isinstance(geometry, SinogramGeometry):
        planes, spacing = _slices(geometry, side)
        size = np.array([planes * spacing, *size])
        sides = np.array([spacing * min(planes, max(1, round(side / spacing))), *sides])
    if voxel_mm is not None:
        sides = np.broadcast_to(voxel_mm, size.shape)
    elif shape is not None:
        sides = (size / shape).round(4)
    if shape is None:
        counts = np.ceil(size / sides - 1e-6).astype(int)
        # An odd width puts a voxel on the axis.
        counts[-2:] |= 1
        shape = [int(count) for count in counts]
    return ImageGrid(shape, sides.tolist(), center_mm or 0.0)


def default_subsets(views: int) -> int:
    """As many as leave each subset enough views, or somewhat fewer if that makes them equal."""
    most = max(1, min(_MOST_SUBSETS, views // _FEWEST_VIEWS_IN_A_SUBSET))
    return next((count for count in range(most, most // 2, -1) if views % count == 0), most)


def default_iterations(subsets: int) -> int:
    return math.ceil(_UPDATES / subsets)


def axial_range_mm(geometry: SinogramGeometry) -> tuple[float, float]:
    """The z of the outermost planes, at the middle of their lines."""
    middles = np.mean(geometry.axial_endpoints(), axis=0)
    return float(middles.min()), float(middles.max())


def _slices(geometry: SinogramGeometry, side_mm: float) -> tuple[int, float]:
    """How many axial positions the planes have, and their mean spacing."""
    count = len({total for part in geometry.segments for total in part.ring_sums(geometry.scanner.rings)})
    low, high = axial_range_mm(geometry)
    return count, round((high - low) / (count - 1), 9) if count > 1 else side_mm


def _central_bin_mm(geometry: Geometry) -> float:
    if isinstance(geometry, ParallelBeam):
        return geometry.bin_mm
    return geometry.arc_bin_mm or math.pi * geometry.scanner.radius_mm / geometry.scanner.crystals_per_ring
