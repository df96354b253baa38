"""Attenuation maps from files, placed in the scanner and added up."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import scipy.ndimage

from jaxpet import io
from jaxpet.geometry import ImageGrid
from jaxpet.geometry.field_of_view import FieldOfView
from jaxpet.geometry.sinogram import Geometry
from jaxpet.io.attenuation import Unit
from jaxpet.io.files import PathLike, format_of, states_origin
from jaxpet.io.patient import Origin
from jaxpet.phantoms.phantom import WATER_MU
from jaxpet.physics.maps import check_edges

# A CT's voxels are far finer than attenuation needs.
_FINE_MAP_MM = 2.0


def read_maps(
    paths: Sequence[PathLike],
    geometry: Geometry,
    grid: ImageGrid,
    unit: Unit | None = None,
    *,
    position: str | None = None,
    origin: Origin | None = None,
    kvp: float | None = None,
) -> io.Image:
    """The sum of attenuation maps, such as the patient's, the bed's and a coil's, in 1/mm.

    Each must cover its matter in the field of view of `geometry`, except where another takes over.
    Voxels much finer than both 2 mm and those of the image's `grid` are averaged. The other arguments are
    those of `io.read_attenuation`, and serve only the files that need them: `origin` moves no map whose
    place is known, and if any map is NIfTI, `unit` is for those alone.
    """
    for first, second in itertools.combinations(paths, 2):
        if Path(first).exists() and Path(second).exists() and Path(first).samefile(second):
            raise ValueError(f"The attenuation map {second} is given twice, and maps add up. Give it once.")
    lacks_unit = [format_of(Path(path)) == "NIfTI" for path in paths]
    maps = []
    for path, needs_unit in zip(paths, lacks_unit, strict=True):
        its_unit = unit if needs_unit or not any(lacks_unit) else None
        mu = io.read_attenuation(path, its_unit, position=position, origin=origin_for(path, origin), kvp=kvp)
        if mu.grid.ndim != grid.ndim:
            raise ValueError(f"{path} is {mu.grid.ndim}D, but the prompts need a {grid.ndim}D map.")
        maps.append(_no_finer_than_needed(mu, grid))
    return maps[0] if len(maps) == 1 else _added(maps, paths, FieldOfView.of(geometry))


def origin_for(path: PathLike, origin: Origin | None) -> Origin | None:
    """One origin serves several images, so it must not move one whose place is known."""
    return None if states_origin(path) else origin


def _no_finer_than_needed(mu: io.Image, grid: ImageGrid) -> io.Image:
    sides = np.maximum(mu.grid.voxel_mm, np.minimum(grid.voxel_mm, _FINE_MAP_MM))
    if sides.prod() < 2 * math.prod(mu.grid.voxel_mm):
        return mu
    # The same faces, so that no voxel at an edge is part air.
    counts = np.ceil((mu.grid.size_mm / sides).round(6)).astype(int)
    coarse = ImageGrid(counts.tolist(), (mu.grid.size_mm / counts).tolist(), mu.grid.center_mm)
    return io.Image(np.asarray(io.resample(mu.values, mu.grid, coarse)), coarse, unit=mu.unit)


def _added(maps: Sequence[io.Image], paths: Sequence[PathLike], field: FieldOfView) -> io.Image:
    """The sum, on the finest of the grids, continued until it holds them all."""
    if maps[0].grid.ndim == 3:
        thickest_mm = max(mu.grid.voxel_mm[0] for mu in maps)
        maps = [_continued(mu, field, thickest_mm) for mu in maps]
    common = min((mu.grid for mu in maps), key=lambda grid: math.prod(grid.voxel_mm))
    for mu in maps:
        reach_mm = np.subtract(mu.grid.size_mm, common.voxel_mm) / 2
        common = common.covering(
            np.transpose([mu.grid.center_mm - reach_mm, mu.grid.center_mm + reach_mm]).tolist()
        )
    parts = [np.asarray(io.resample(mu.values, mu.grid, common)) for mu in maps]
    total = np.sum(parts, axis=0)
    # The sum hides a map's own edges. Matter may reach one only where another map takes over.
    for mu, part, path in zip(maps, parts, paths, strict=True):
        width = 2 * np.ceil(np.divide(mu.grid.voxel_mm, common.voxel_mm)).astype(int) + 3
        is_continued = scipy.ndimage.maximum_filter(total - part > WATER_MU / 10, width)
        try:
            check_edges(
                mu.values * (np.asarray(io.resample(is_continued, common, mu.grid)) == 0), mu.grid, field
            )
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None
    return io.Image(total, common, unit="1/mm")


def _continued(mu: io.Image, field: FieldOfView, length_mm: float) -> io.Image:
    """Repeat end slices that reach the scanner's ends, or resampling would mix air into its last planes."""
    z, side_mm = mu.grid.axes_mm()[0], mu.grid.voxel_mm[0]
    slices = math.ceil(length_mm / side_mm) + 1
    before, after = (
        slices * (short_mm < side_mm) for short_mm in (z[0] - field.low_z_mm, field.high_z_mm - z[-1])
    )
    added = [(int(before), int(after)), (0, 0), (0, 0)]
    return io.Image(np.pad(mu.values, added, "edge"), mu.grid.padded(added))
