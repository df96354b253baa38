"""The grid of a reconstruction, where the user gives none or only part of it."""

import math
from collections.abc import Sequence

import numpy as np

from jaxpet import io
from jaxpet.geometry import ImageGrid, ParallelBeam, Scanner, SinogramGeometry
from jaxpet.geometry.sinogram import Geometry
from jaxpet.io.files import check_placed
from jaxpet.io.summary import describe_grid
from jaxpet.physics.response import axial_sampling_mm
from jaxpet.pipeline.maps import origin_for
from jaxpet.pipeline.settings import Settings

# For a scanner without identical rings.
_VOXELS_ACROSS, _FIELD_OF_BORE = 101, 0.75
# Several times what a total-body scanner needs. More is a slip, such as metres for mm.
_MOST_VOXELS = 10**9
_LEAST_VOXEL_MM = 1e-6


def default_grid(
    geometry: Geometry,
    shape: Sequence[int] | None = None,
    voxel_mm: Sequence[float] | None = None,
    center_mm: Sequence[float] | None = None,
) -> ImageGrid:
    """A grid over the field of view, with whatever is given in place of the default.

    Voxels are as wide as the central bins, unless a plane would then have more voxels than bins, and there is
    a slice for each axial position. A `shape` alone divides the field, and a `voxel_mm` alone fills it.
    A scanner without identical rings gets most of its bore, over its whole length.
    """
    counts, sides = shape or [0] * 3, voxel_mm or [0.0] * 3
    if isinstance(geometry, SinogramGeometry) and not geometry.scanner.has_rings:
        low, high, _ = axial_sampling_mm(geometry.scanner)
        width, side = _bore_mm(geometry.scanner)
        spacing = side
    else:
        low, high, spacing = axial_sampling_mm(geometry)
        views, bins = geometry.shape[-2:]
        width = 2 * geometry.fov_radius_mm
        side = round(max(_central_bin_mm(geometry), width / 2 * math.sqrt(math.pi / (views * bins))), 2)
    axes = [_across(width, counts[axis], sides[axis], side) for axis in (-2, -1)]
    if not isinstance(geometry, ParallelBeam):
        axes.insert(0, _along(high - low, counts[0], sides[0], round(spacing, 9) or side))
        center_mm = center_mm or (round((low + high) / 2, 3) + 0, 0, 0)
    return ImageGrid([count for count, _ in axes], [side for _, side in axes], center_mm or 0.0)


def chosen_grid(settings: Settings, geometry: Geometry, position: str | None) -> ImageGrid:
    ndim, like = 2 if isinstance(geometry, ParallelBeam) else 3, settings.like
    if like is None:
        grid = default_grid(
            geometry,
            settings.per_axis("shape", ndim, above=0),
            settings.per_axis("voxel_mm", ndim, above=_LEAST_VOXEL_MM),
            settings.per_axis("center_mm", ndim),
        )
    else:
        origin = origin_for(like, settings.checked_origin(ndim))
        if (grid := io.read_grid(like, position=position, origin=origin)).ndim != ndim:
            raise ValueError(f"`like={like}` is {grid.ndim}D, but the prompts need a {ndim}D grid.")
        check_placed(like, grid, origin)
    if math.prod(grid.shape) > _MOST_VOXELS:
        raise ValueError(f"A grid of {describe_grid(grid)} exceeds {_MOST_VOXELS:,} voxels. Use larger ones.")
    return grid


def _across(width_mm: float, count: int, side_mm: float, usual_mm: float) -> tuple[int, float]:
    """The count and side of voxels along x or y, where 0 stands for one that was not given."""
    side_mm = side_mm or (width_mm / count if count else usual_mm)
    # An odd count puts a voxel on the axis.
    return count or _steps(width_mm, side_mm) | 1, side_mm


def _along(length_mm: float, count: int, side_mm: float, usual_mm: float) -> tuple[int, float]:
    """The same along z. The end slices are centred on the end planes or beyond, or they would be too hot."""
    side_mm = side_mm or (count and round(length_mm / max(1, count - 1), 9)) or usual_mm
    return count or _steps(length_mm, side_mm) + 1, side_mm


def _steps(length_mm: float, step_mm: float) -> int:
    return math.ceil(round(length_mm / step_mm, 5))


def _central_bin_mm(geometry: ParallelBeam | SinogramGeometry) -> float:
    if isinstance(geometry, ParallelBeam):
        return geometry.bin_mm
    return geometry.arc_bin_mm or math.pi * geometry.scanner.radius_mm / geometry.scanner.crystals_per_ring


def _bore_mm(scanner: Scanner) -> tuple[float, float]:
    """The width to cover, and a round size for its voxels."""
    _, y, x = scanner.crystals_mm().reshape(-1, 3).T
    width = float(2 * _FIELD_OF_BORE * np.hypot(y, x).min())
    return width, float(f"{width / _VOXELS_ACROSS:.2g}")
