"""Settings that suit a sinogram when the user gives none."""

import math
from collections.abc import Sequence

import numpy as np

from jaxpet.geometry import ImageGrid, ParallelBeam, Scanner, SinogramGeometry
from jaxpet.geometry.sinogram import Geometry

# About what clinical protocols use: 2 or 3 passes over some 20 subsets.
_UPDATES = 40
_MOST_SUBSETS = 21
_FEWEST_VIEWS_IN_A_SUBSET = 6
# Finer bins than this cost time and memory, and show nothing more.
_MOST_BINS, _MOST_BINS_FOR_AN_EVENT, _FEWEST_VIEWS = 2**28, 20, 36
_VOXELS_ACROSS, _FIELD_OF_BORE = 101, 0.75


def default_grid(
    geometry: Geometry,
    shape: Sequence[int] | None = None,
    voxel_mm: Sequence[float] | None = None,
    center_mm: Sequence[float] | None = None,
) -> ImageGrid:
    """A grid over the field of view, with whatever is given in place of the default.

    Voxels are as wide as the central bins, unless a plane would then have more voxels than bins, and there is
    a slice for each axial position. A `shape` alone divides the field, and a `voxel_mm` alone fills it.
    """
    views, bins = geometry.shape[-2:]
    radius = geometry.fov_radius_mm
    side = round(max(_central_bin_mm(geometry), radius * math.sqrt(math.pi / (views * bins))), 2)
    counts, sides = shape or [0] * 3, voxel_mm or [0.0] * 3
    axes = [_across(2 * radius, counts[axis], sides[axis], side) for axis in (-2, -1)]
    if isinstance(geometry, SinogramGeometry):
        axes.insert(0, _along(geometry, counts[0], sides[0], side))
        center_mm = center_mm or (round(sum(axial_range_mm(geometry)) / 2, 3) + 0, 0, 0)
    return ImageGrid([count for count, _ in axes], [side for _, side in axes], center_mm or 0.0)


def crystal_grid(
    scanner: Scanner,
    shape: Sequence[int] | None = None,
    voxel_mm: Sequence[float] | None = None,
    center_mm: Sequence[float] | None = None,
) -> ImageGrid:
    """As `default_grid`, for a scanner without sinograms: most of its bore, over its whole length."""
    z, y, x = scanner.crystals_mm().reshape(-1, 3).T
    width = 2 * _FIELD_OF_BORE * np.hypot(y, x).min()
    side = float(f"{width / _VOXELS_ACROSS:.2g}")
    sizes = zip((max(np.ptp(z), side), width, width), shape or [0] * 3, voxel_mm or [0.0] * 3, strict=True)
    axes = [_across(*size, side) for size in sizes]
    middle = (round((z.min() + z.max()) / 2, 2) + 0, 0, 0)
    return ImageGrid([count for count, _ in axes], [side for _, side in axes], center_mm or middle)


def default_span(rings: int) -> int:
    """Odd, and about a sixth of the rings up to 11, as on the Siemens mMR."""
    return min(11, rings // 6 | 1)


def default_mash(unmashed: SinogramGeometry, events: float) -> int:
    """1, unless the sinogram would be huge or nearly empty."""
    views, most = unmashed.views, min(_MOST_BINS, _MOST_BINS_FOR_AN_EVENT * events)
    allowed = [mash for mash in range(1, max(1, views // _FEWEST_VIEWS) + 1) if views % mash == 0]
    return next((mash for mash in allowed if math.prod(unmashed.shape) / mash <= most), allowed[-1])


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


def _across(width_mm: float, count: int, side_mm: float, usual_mm: float) -> tuple[int, float]:
    """The count and side of voxels along x or y, where 0 stands for one that was not given."""
    side_mm = side_mm or (width_mm / count if count else usual_mm)
    # An odd count puts a voxel on the axis.
    return count or _steps(width_mm, side_mm) | 1, side_mm


def _along(geometry: SinogramGeometry, count: int, side_mm: float, usual_mm: float) -> tuple[int, float]:
    """The same along z. The end slices are centred on the end planes or beyond, or they would be too hot."""
    low, high = axial_range_mm(geometry)
    if not count and not side_mm:
        count = len({total for part in geometry.segments for total in part.ring_sums(geometry.scanner.rings)})
    side_mm = side_mm or round((high - low) / max(1, count - 1), 9) or usual_mm
    return count or _steps(high - low, side_mm) + 1, side_mm


def _steps(length_mm: float, step_mm: float) -> int:
    return math.ceil(round(length_mm / step_mm, 6))


def _central_bin_mm(geometry: Geometry) -> float:
    if isinstance(geometry, ParallelBeam):
        return geometry.bin_mm
    return geometry.arc_bin_mm or math.pi * geometry.scanner.radius_mm / geometry.scanner.crystals_per_ring
