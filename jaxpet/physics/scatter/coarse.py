"""Coarser grids, which are all that scatter needs."""

import math

import numpy as np

from jaxpet.geometry import ImageGrid


def coarser(grid: ImageGrid, voxel_mm: float | np.ndarray) -> ImageGrid:
    """Voxels of up to this size between the same outermost centres. Larger ones stay as they are."""
    shape, sides = [], []
    for count, side, most in zip(
        grid.shape, grid.voxel_mm, np.broadcast_to(voxel_mm, grid.ndim), strict=True
    ):
        steps = min(count - 1, math.ceil((count - 1) * side / most))
        shape.append(steps + 1)
        sides.append(side * (count - 1) / steps if steps else side)
    return ImageGrid(shape, sides, grid.center_mm)
