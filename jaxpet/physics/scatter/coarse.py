"""Coarser grids, which are all that scatter needs."""

import math

from jaxpet.geometry import ImageGrid


def coarser(grid: ImageGrid, voxel_mm: float) -> ImageGrid:
    """Voxels of up to this size between the same outermost centres. Larger ones stay as they are."""
    shape, sides = [], []
    for count, side in zip(grid.shape, grid.voxel_mm, strict=True):
        steps = min(count - 1, math.ceil((count - 1) * side / voxel_mm))
        shape.append(steps + 1)
        sides.append(side * (count - 1) / steps if steps else side)
    return ImageGrid(shape, sides, grid.center_mm)
