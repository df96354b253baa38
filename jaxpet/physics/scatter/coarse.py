"""Images on coarser grids, which are all that scatter needs."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxpet.geometry import ImageGrid


def coarser(grid: ImageGrid, voxel_mm: float) -> ImageGrid:
    """Voxels of up to this size between the same outermost centres. Larger ones stay as they are."""
    shape, sides = [], []
    for count, side in zip(grid.shape, grid.voxel_mm, strict=True):
        steps = min(count - 1, math.ceil((count - 1) * side / voxel_mm))
        shape.append(steps + 1)
        sides.append(side * (count - 1) / steps if steps else side)
    return ImageGrid(shape, sides, grid.center_mm)


def averaged(image: Float[Array, "z y x"], grid: ImageGrid, target: ImageGrid) -> Float[Array, "..."]:
    """The image's mean over each voxel of `target`, with zeros outside it."""
    for old, side, new, width in zip(
        grid.axes_mm(), grid.voxel_mm, target.axes_mm(), target.voxel_mm, strict=True
    ):
        overlap = np.clip((side + width) / 2 - np.abs(old[:, None] - new), 0, min(side, width))
        shares = jnp.asarray(overlap / width, image.dtype)
        image = jnp.tensordot(image, shares, (0, 0), precision=jax.lax.Precision.HIGHEST)
    return image
