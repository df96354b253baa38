"""Joseph's method for one chunk of arbitrary lines: where each line's steps fall, and what they weigh."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from jaxpet.geometry import ImageGrid
from jaxpet.operators.rows import as_index, clamp, without_fma
from jaxpet.projectors.steps import BORDER

PerLine = Float[Array, " line"]

# A time-of-flight kernel is cut where less than 5e-4 of it remains.
_TOF_SIGMAS = 3.55


class Segments(NamedTuple):
    """Lines in mm. `tof_mm` is the centre of a line's kernel, from its midpoint."""

    start: Float[Array, "dim line"]
    end: Float[Array, "dim line"]
    tof_mm: PerLine | None = None
    sigma_mm: PerLine | None = None


class Rays(NamedTuple):
    """Lines as steps 0, 1, ... `steps - 1` over the voxel planes of each one's main axis."""

    axis: Integer[Array, " line"]
    first: PerLine  # the plane of step 0
    steps: PerLine
    corner: Integer[Array, " line"]  # where that plane begins in memory
    main_stride: Integer[Array, " line"]
    # One entry for each other axis, in voxels:
    across: tuple[PerLine, ...]
    slope: tuple[PerLine, ...]
    width: tuple[PerLine, ...]
    stride: tuple[Integer[Array, " line"], ...]  # all but the last, which is 1
    low: PerLine  # the line's ends, in steps
    high: PerLine
    step_mm: PerLine
    # The distance from the kernel's centre at step 0, its change per step, and 1 mm, over sqrt(2) sigma:
    tof: tuple[PerLine, PerLine, PerLine] | None


def layouts(ndim: int) -> list[tuple[int, ...]]:
    """The image is stored once for each main axis, which comes first so that a step's voxels lie together."""
    return [(1, 2, 0), (2, 1, 0), (0, 1, 2)] if ndim == 3 else [(0, 1), (1, 0)]


def bordered_shape(grid: ImageGrid) -> tuple[int, ...]:
    return tuple(size + sum(BORDER) for size in grid.shape)


def trace(segments: Segments, grid: ImageGrid, bin_mm: float | None) -> Rays:
    """Clip lines to their ends, the image and their TOF kernel. A `bin_mm` of None means a density."""
    orders, shape = layouts(grid.ndim), bordered_shape(grid)
    dtype = segments.start.dtype
    travel_mm = [segments.end[axis] - segments.start[axis] for axis in range(grid.ndim)]
    sizes = jnp.abs(jnp.stack([travel_mm[order[0]] for order in orders]))
    axis = sum(
        (sizes[: i + 1].max(axis=0) < sizes[i + 1 :].max(axis=0)).astype(jnp.int32)
        for i in range(grid.ndim - 1)
    )
    assert isinstance(axis, jax.Array)

    def by_role(values: list, dtype: jnp.dtype = dtype) -> list[Array]:
        """The main axis's value first, then the others' in order."""
        values = [jnp.asarray(value, dtype) for value in values]
        is_main = [axis == i for i in range(grid.ndim)]
        return [jnp.select(is_main, [values[a] for a in role]) for role in zip(*orders, strict=True)]

    squared = sum(travel**2 for travel in travel_mm)
    exists = (squared > 0) & jnp.isfinite(squared)
    length_mm = jnp.sqrt(jnp.where(exists, squared, 1))
    middle_mm = (segments.start + segments.end) / 2
    middle, *middles = by_role(
        [
            jnp.where(exists, mm - origin, 0) / voxel
            for mm, origin, voxel in zip(middle_mm, grid.origin_mm, grid.voxel_mm, strict=True)
        ]
    )
    travel, *travels = by_role(
        [jnp.where(exists, mm, 1) / voxel for mm, voxel in zip(travel_mm, grid.voxel_mm, strict=True)]
    )
    planes, *widths = by_role(list(grid.shape))
    _, *bordered = by_role(list(shape), jnp.dtype(jnp.uint32))
    main_stride, strides = jnp.prod(jnp.stack(bordered), axis=0, dtype=jnp.uint32), bordered[1:]
    slopes, mm_per_plane = [other / travel for other in travels], length_mm / travel

    # Planes are counted from the line's midpoint until the first one is known.
    low, high = -jnp.abs(travel) / 2 - 0.5, jnp.abs(travel) / 2 + 0.5
    limits = [(-1 - at, width - at, slope) for at, width, slope in zip(middles, widths, slopes, strict=True)]
    if segments.tof_mm is not None and (sigma := segments.sigma_mm) is not None:
        box = bin_mm or 0.0
        reach = jnp.minimum(_TOF_SIGMAS * jnp.sqrt(sigma**2 + box**2 / 12), _TOF_SIGMAS * sigma + box / 2)
        limits.append((segments.tof_mm - reach, segments.tof_mm + reach, mm_per_plane))
    for lower, upper, rate in jax.lax.stop_gradient(limits):
        rate = jnp.where(rate == 0, 1e-20, rate)
        low, high = (
            jnp.maximum(low, jnp.minimum(lower / rate, upper / rate)),
            jnp.minimum(high, jnp.maximum(lower / rate, upper / rate)),
        )
    first = jax.lax.stop_gradient(clamp(jnp.ceil(middle + low), 0, planes))
    count = jax.lax.stop_gradient(
        jnp.where(exists, clamp(jnp.floor(middle + high) + 1 - first, 0, planes - first), 0)
    )

    offset, tof = first - middle, None
    if segments.tof_mm is not None and segments.sigma_mm is not None:
        scale = 1 / (math.sqrt(2) * segments.sigma_mm)
        tof = ((offset * mm_per_plane - segments.tof_mm) * scale, mm_per_plane * scale, scale)
    across = tuple(at + offset * slope for at, slope in zip(middles, slopes, strict=True))
    ends = (-jnp.abs(travel) / 2 - offset, jnp.abs(travel) / 2 - offset)
    corner = axis.astype(jnp.uint32) * math.prod(shape) + as_index(first + BORDER[0]) * main_stride
    others = (across, tuple(slopes), tuple(widths), tuple(strides))
    return Rays(axis, first, count, corner, main_stride, *others, *ends, jnp.abs(mm_per_plane), tof)


def sample(
    rays: Rays, step: Float[Array, "step 1"], bin_mm: float | None
) -> tuple[Integer[Array, "step line"], list[Array], Array]:
    """Each step's lowest voxel, how far it lies towards the next on each other axis, and its weight."""
    rays = jax.tree.map(lambda values: values[None], rays)
    is_taken = step < rays.steps
    voxel, fractions = rays.corner + as_index(jnp.where(is_taken, step, 0)) * rays.main_stride, []
    for across, slope, width, stride in zip(
        rays.across, rays.slope, rays.width, (*rays.stride, 1), strict=True
    ):
        position = clamp(across + without_fma(slope * step), -1, width)
        voxel += as_index(jnp.floor(position) + BORDER[0]) * stride
        fractions.append(position - jnp.floor(position))
    weight = clamp(rays.high - step, -0.5, 0.5) - clamp(rays.low - step, -0.5, 0.5)
    if rays.tof is not None:
        start, change, per_mm = rays.tof
        distance = start + change * step
        if bin_mm is None:
            weight *= jnp.exp(-(distance**2)) * (per_mm / math.sqrt(math.pi))
        else:
            half = bin_mm / 2 * per_mm
            weight *= clamp(jax.lax.erf(distance + half) - jax.lax.erf(distance - half), 0, 2) / 2
    return voxel, fractions, jnp.where(is_taken, weight, 0)
