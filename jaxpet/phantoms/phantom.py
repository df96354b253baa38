"""A phantom, and how solids of known tissues become one."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxpet._checks import positive_number
from jaxpet._module import Module
from jaxpet.geometry.grid import ImageGrid, checked_grid
from jaxpet.phantoms.shapes import Field, Solid, bounds

# Attenuation at 511 keV, in 1/mm.
WATER_MU = 0.0096
BONE_MU = 0.0151
ACRYLIC_MU = 0.0110
LUNG_MU = 0.3 * WATER_MU


class Phantom(Module):
    """A known object on a grid.

    Attributes:
        activity: The mean activity concentration in each voxel, in arbitrary units.
        mu: The mean attenuation at 511 keV in each voxel, in 1/mm.
        grid: Where the voxels are.
        regions: For each tissue, the voxels in which it has the largest share. The masks are disjoint, and a
            tissue that has no such voxel on this grid has no entry.
    """

    activity: Float[Array, "..."]
    mu: Float[Array, "..."]
    grid: ImageGrid
    regions: dict[str, Bool[Array, "..."]]


class Tissue(NamedTuple):
    activity: float
    mu: float = WATER_MU


# A solid, and the depth at which each of its tissues begins, outermost first.
Part = tuple[Solid, Mapping[str, float]]


def render(
    grid: ImageGrid, tissues: Mapping[str, Tissue], parts: Sequence[Part], scale: float = 1.0
) -> Phantom:
    """Paint the parts in order, each over those before, and average over each voxel. A 2D grid is z = 0."""
    scale = positive_number("scale", scale)
    flat = checked_grid(grid).ndim == 2
    axes = [axis / scale for axis in (np.zeros(1),) * flat + grid.axes_mm()]
    voxel = np.array((0.0,) * flat + grid.voxel_mm) / scale
    offsets = _sample_offsets(voxel[flat:], voxel)

    boxes = [_voxels_near([solid], axes, voxel) for solid, _ in parts]
    planes, rows, columns = _voxels_near([solid for solid, _ in parts], axes, voxel)
    z, y, x = (
        (axis + offset[:, None]).astype(np.float32) for axis, offset in zip(axes, offsets, strict=True)
    )
    number = {name: index for index, name in enumerate(tissues, start=1)}
    values = np.array([Tissue(0, 0), *tissues.values()], float)
    maps = np.zeros((2, *map(len, axes)), np.float32)
    largest = np.zeros(maps.shape[1:], np.uint8)

    # One plane at a time, so that memory does not grow with the samples in the whole volume.
    for plane in range(planes.start, planes.stop):
        labels = np.zeros((offsets.shape[1], *maps.shape[2:]), np.uint8)
        for (solid, layers), (k, j, i) in zip(parts, boxes, strict=True):
            if k.start <= plane < k.stop:
                depth = solid.depth(z[:, plane, None, None], y[:, j, None], x[:, None, i])
                for name, start in layers.items():
                    np.copyto(labels[:, j, i], number[name], where=depth > start, casting="unsafe")
        shares = _shares(labels[:, rows, columns], len(values))
        maps[:, plane, rows, columns] = np.einsum("tq,tyx->qyx", values, shares)
        largest[plane, rows, columns] = shares.argmax(axis=0)

    if not maps.any():
        raise ValueError(f"The phantom lies at the origin, outside {grid}. Move or enlarge the grid.")
    activity, mu = jax.device_put(list(maps.reshape(2, *grid.shape)))
    masks = ((name, largest.reshape(grid.shape) == index) for name, index in number.items())
    return Phantom(activity, mu, grid, {name: jax.device_put(mask) for name, mask in masks if mask.any()})


def _sample_offsets(sides: Field, voxel: Field) -> Float[np.ndarray, "3 sample"]:
    """Points spread through a voxel. No two share a coordinate, so flat faces are placed finely."""
    per_mm = 4 if len(sides) == 2 else 1.4
    count = int(np.clip(math.prod((sides * per_mm).tolist()), 8, 256))
    steps = np.array([math.sqrt(2), (1 + math.sqrt(5)) / 2, 1 / count])
    ranks = (steps[:, None] * np.arange(count) % 1).argsort(axis=1).argsort(axis=1)
    return voxel[:, None] * ((ranks + 0.5) / count - 0.5)


def _voxels_near(solids: Sequence[Solid], axes: Sequence[Field], voxel: Field) -> list[slice]:
    low, high = bounds(*solids)
    return [
        slice(*np.searchsorted(axis, ends).tolist())
        for axis, *ends in zip(axes, low - voxel / 2, high + voxel / 2, strict=True)
    ]


def _shares(labels: Int[np.ndarray, "sample y x"], count: int) -> Float[np.ndarray, "tissue y x"]:
    return np.stack([(labels == label).sum(axis=0, dtype=np.uint16) for label in range(count)]) / len(labels)
