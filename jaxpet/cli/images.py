"""The images that a reconstruction refers to: its own grid, and the attenuation map."""

import math
from pathlib import Path

import numpy as np

from jaxpet import io
from jaxpet.cli import numbers
from jaxpet.cli.defaults import axial_range_mm, crystal_grid, default_grid
from jaxpet.cli.info import describe_grid
from jaxpet.cli.options import Reconstruct
from jaxpet.geometry import ImageGrid, ParallelBeam, Scanner
from jaxpet.geometry.sinogram import Geometry
from jaxpet.io.files import check_placed, states_origin
from jaxpet.io.patient import Origin
from jaxpet.physics import GaussianBlur

# Several times what a total-body scanner needs. More is a slip, such as metres for mm.
_MOST_VOXELS = 10**9
# A map may stop short of the last planes, which see little, but not miss much of the image.
_LEAST_MAP_COVERAGE = 0.75
# A CT's voxels are far finer than attenuation needs.
_FINE_MAP_MM = 2.0


def grid_for(options: Reconstruct, lines: Geometry | Scanner, position: str | None) -> ImageGrid:
    ndim, like = 2 if isinstance(lines, ParallelBeam) else 3, options.like
    if like is None:
        given = (
            numbers.per_axis("--shape", options.shape, ndim, int, above=0),
            numbers.per_axis("--voxel-mm", options.voxel_mm, ndim, float, above=1e-6),
            numbers.per_axis("--center-mm", options.center_mm, ndim, float),
        )
        grid = crystal_grid(lines, *given) if isinstance(lines, Scanner) else default_grid(lines, *given)
    elif options.shape or options.voxel_mm or options.center_mm:
        raise ValueError("Give --like, or --shape, --voxel-mm and --center-mm, but not both.")
    else:
        origin = _origin(options, like, ndim)
        if (grid := io.read_grid(like, position=position, origin=origin)).ndim != ndim:
            raise ValueError(f"--like {like} is {grid.ndim}D, but the prompts need a {ndim}D grid.")
        check_placed(like, grid, origin)
    if math.prod(grid.shape) > _MOST_VOXELS:
        raise ValueError(f"A grid of {describe_grid(grid)} exceeds {_MOST_VOXELS:,} voxels. Use larger ones.")
    return grid


def blur_for(option: str, fwhm_mm: str | None, grid: ImageGrid) -> GaussianBlur | None:
    widths = numbers.per_axis(option, fwhm_mm, grid.ndim, float)
    if widths is None:
        return None
    if not 0 <= min(widths) <= max(widths) <= max(grid.size_mm):
        raise ValueError(f"{option} is {fwhm_mm}, but it must lie between 0 and the image's size.")
    return GaussianBlur(grid, widths)


def attenuation_map(
    options: Reconstruct, lines: Geometry | Scanner, position: str | None, grid: ImageGrid
) -> io.Image | None:
    """The map in 1/mm, once it is known to lie where the image does."""
    if (path := options.attenuation) is None:
        return None
    origin = _origin(options, path, grid.ndim)
    mu = io.read_attenuation(
        path, options.attenuation_unit, position=position, origin=origin, kvp=options.kvp
    )
    if mu.grid.ndim != grid.ndim:
        raise ValueError(f"{path} is {mu.grid.ndim}D, but the prompts need a {grid.ndim}D map.")
    misplaced = (
        f"The map has {describe_grid(mu.grid)}, and the origin is the scanner's centre. Check --origin, "
        "pad the map with zeros, or reconstruct only its part with --shape, --voxel-mm and --center-mm."
    )
    if not isinstance(lines, ParallelBeam):
        planes = _faces_mm(grid) if isinstance(lines, Scanner) else axial_range_mm(lines)
        low, high = np.clip(planes, *_faces_mm(grid))
        covered = np.ptp(np.clip(_faces_mm(mu.grid), low, high))
        if covered < _LEAST_MAP_COVERAGE * (high - low):
            raise ValueError(
                f"{path} covers only {covered / (high - low):.0%} of the planes from z = {low:g} to "
                f"{high:g} mm. {misplaced}"
            )
    if (2 * np.abs(np.subtract(grid.center_mm, mu.grid.center_mm)) > mu.grid.size_mm)[-2:].any():
        raise ValueError(f"{path} lies beside the middle of the image. {misplaced}")
    sides = np.maximum(mu.grid.voxel_mm, np.minimum(grid.voxel_mm, _FINE_MAP_MM))
    if sides.prod() < 2 * math.prod(mu.grid.voxel_mm):
        return mu
    counts = np.ceil((mu.grid.size_mm / sides).round(6)).astype(int)
    coarse = ImageGrid(counts.tolist(), sides.tolist(), mu.grid.center_mm)
    return io.Image(np.asarray(io.resample(mu.values, mu.grid, coarse)), coarse)


def _origin(options: Reconstruct, path: Path, ndim: int) -> Origin | None:
    """One option serves both images, so it must not move one whose place is known."""
    return None if states_origin(path) else numbers.origin(options.origin, ndim)


def _faces_mm(grid: ImageGrid) -> tuple[float, float]:
    return grid.center_mm[0] - grid.size_mm[0] / 2, grid.center_mm[0] + grid.size_mm[0] / 2
