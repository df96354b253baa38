"""The kernel method (Wang and Qi, IEEE Trans. Med. Imaging 34, 2015): anatomy as an operator."""

import math

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxpet._checks import is_traced, whole_number
from jaxpet.geometry.grid import ImageGrid, checked_grid
from jaxpet.operators.frozen import Table, freeze, thaw
from jaxpet.operators.image import ImageOperator
from jaxpet.operators.rows import take_rows
from jaxpet.priors.base import Scalar, parameter
from jaxpet.priors.neighbours import checked_anatomy, most_similar, offsets


class KernelOperator(ImageOperator):
    """Makes each voxel a weighted mean of the coefficients of nearby voxels that look like it.

    Reconstruct the coefficients with `A @ K` in the model, then apply `K` to get the image.

    Args:
        grid: The image's grid.
        anatomy: An MR, CT or high-count PET image on the grid, or several stacked along a first axis.
        neighbours: How many voxels each mean takes, itself included. By default 9 in 2D and 27 in 3D.
        radius: They are chosen within this many voxels along each axis. Ties go to the nearest.
        sigma: A weight is `exp(-d^2 / (2 sigma^2))`, where `d` is the root-mean-square difference of the
            anatomical images, each in units of its standard deviation.

    Example:
        >>> K = KernelOperator(grid, mr_image)
        >>> image = K(mlem(EmissionModel(A @ K, factors), counts).image)
    """

    sources: Int[Array, "neighbour voxel"]
    weights: Table
    grid: ImageGrid = eqx.field(static=True)

    def __init__(
        self,
        grid: ImageGrid,
        anatomy: ArrayLike,
        neighbours: int | None = None,
        radius: int = 2,
        sigma: ArrayLike = 1.0,
    ) -> None:
        self.grid = checked_grid(grid)
        stack = jnp.shape(anatomy)[:1] if jnp.ndim(anatomy) == grid.ndim + 1 else ()
        features = checked_anatomy(anatomy, stack + grid.shape).reshape(-1, *grid.shape)
        count = whole_number("neighbours", 3**grid.ndim if neighbours is None else neighbours)
        window = (2 * whole_number("radius", radius) + 1) ** grid.ndim
        if count > window:
            raise ValueError(
                f"`neighbours={count}` exceeds the {window} voxels within `radius={radius}`. "
                "Use fewer, or a larger radius."
            )
        width = parameter("sigma", sigma)
        if not is_traced(sigma) and sigma == 0:
            raise ValueError("`sigma` must be positive. 1 is one standard deviation of the anatomical image.")
        self.sources, self.weights = freeze(_tables(features, width, grid, count, radius))

    def apply(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        return (
            (thaw(self.weights).astype(x.dtype) * take_rows(x.ravel(), self.sources))
            .sum(axis=0)
            .reshape(x.shape)
        )


@eqx.filter_jit
def _tables(
    features: Float[Array, "feature ..."], sigma: Scalar, grid: ImageGrid, count: int, radius: int
) -> tuple[Int[Array, "neighbour voxel"], Float[Array, "neighbour voxel"]]:
    variance = features.var(axis=tuple(range(1, features.ndim)), keepdims=True)
    steps = np.pad(offsets(grid, radius), ((1, 0), (0, 0)))
    chosen, difference = most_similar(features / jnp.sqrt(jnp.where(variance > 0, variance, 1)), steps, count)
    inside = jnp.isfinite(difference)
    weights = jnp.where(inside, jnp.exp(-jnp.where(inside, difference, 0) / (2 * sigma**2)), 0)
    strides = [math.prod(grid.shape[axis + 1 :]) for axis in range(grid.ndim)]
    sources = jnp.arange(len(chosen))[:, None] + jnp.where(inside, jnp.asarray(steps @ strides)[chosen], 0)
    return sources.T.astype(jnp.int32), (weights / weights.sum(axis=1, keepdims=True)).T
