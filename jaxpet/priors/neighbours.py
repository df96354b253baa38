"""A voxel's neighbours: all of them at once, or those most like it in an anatomical image."""

import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxpet._checks import as_float, is_traced
from jaxpet.geometry import ImageGrid
from jaxpet.operators.rows import materialise

_VOXELS_AT_ONCE = 4096


def checked_anatomy(anatomy: ArrayLike, shape: tuple[int, ...]) -> Float[Array, "..."]:
    if jnp.shape(anatomy) != shape:
        raise ValueError(
            f"`anatomy` has shape {jnp.shape(anatomy)}, but the grid needs {shape}. "
            "Register the anatomical image, resample it to the PET grid, and pass its array."
        )
    if not is_traced(anatomy) and not np.isfinite(np.asarray(anatomy)).all():
        raise ValueError("`anatomy` has NaN or infinite values. Replace them, for example with 0.")
    return as_float(anatomy)


def offsets(grid: ImageGrid, radius: int = 1) -> Int[np.ndarray, "neighbour axis"]:
    """The steps to the other voxels of a cube, nearest first. Entries `2 i` and `2 i + 1` are opposite."""
    cube = itertools.product(range(-radius, radius + 1), repeat=grid.ndim)
    half = np.array([step for step in cube if step > (0,) * grid.ndim])
    half = half[np.argsort(np.linalg.norm(half * grid.voxel_mm, axis=1), kind="stable")]
    return np.stack([half, -half], axis=1).reshape(-1, grid.ndim)


def shifter(image: Array) -> Callable[[ArrayLike], Array]:
    """A function that gives each voxel's neighbour at a step of at most 1 on each axis, and 0 outside."""
    padded = materialise(lambda: jnp.pad(image, 1))
    return lambda step: padded[
        tuple(slice(1 + k, 1 + k + n) for k, n in zip(np.asarray(step).tolist(), image.shape, strict=True))
    ]


def most_similar(
    features: Float[Array, "feature ..."], steps: Int[np.ndarray, "neighbour axis"], count: int
) -> tuple[Int[Array, "voxel count"], Float[Array, "voxel count"]]:
    """For each voxel, which of `steps` lead to the nearest features, and their mean squared difference.

    Ties go to the earlier step. A step that leaves the image has an infinite difference.
    """
    shape, table = features.shape[1:], features.reshape(len(features), -1)

    def of_voxel(voxel: Int[Array, ""]) -> tuple[Array, Array]:
        places = jnp.stack(jnp.unravel_index(voxel, shape))[None] + steps
        inside = ((places >= 0) & (places < np.array([shape]))).all(axis=1)
        others = table[:, jnp.ravel_multi_index(tuple(places.T), shape, mode="clip")]
        difference = ((others - table[:, voxel, None]) ** 2).mean(axis=0)
        likeness, chosen = jax.lax.top_k(jnp.where(inside, -difference, -jnp.inf), count)
        return chosen, -likeness

    return jax.lax.map(of_voxel, jnp.arange(math.prod(shape)), batch_size=_VOXELS_AT_ONCE)
