"""Bringing an image from one grid onto another."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxpet._checks import as_float, check_shape
from jaxpet.geometry.grid import ImageGrid


def resample(values: ArrayLike, grid: ImageGrid, onto: ImageGrid) -> Float[Array, "..."]:
    """An image of concentration or attenuation on another grid, with 0 outside its own.

    Along each axis, a larger voxel takes the mean of what it covers, and a smaller one is interpolated
    linearly. Convert CT numbers to attenuation first, since 0 HU is water.
    """
    check_shape("values", values, grid.shape)
    if onto.ndim != grid.ndim:
        raise ValueError(f"`grid` is {grid.ndim}D but `onto` is {onto.ndim}D. Give two grids of one kind.")
    image = as_float(values)
    # The axes that shrink most go first, which keeps the arrays between them small.
    for axis in sorted(range(grid.ndim), key=lambda axis: onto.shape[axis] / grid.shape[axis]):
        side = grid.voxel_mm[axis]
        width = max(side, onto.voxel_mm[axis])
        distance = np.abs(onto.axes_mm()[axis][:, None] - grid.axes_mm()[axis])
        overlap = np.clip((side + width) / 2 - distance, 0, side).round(9)
        weights = jnp.asarray(overlap / width, image.dtype)
        image = jnp.moveaxis(jnp.tensordot(weights, image, ((1,), (axis,)), precision="highest"), 0, axis)
    return image
