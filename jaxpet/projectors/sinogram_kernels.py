"""The sinogram projector's kernels: its stages, run on one cache-sized block of lines at a time."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpet.operators.rows import VECTOR, block_elements, even_parts, stored
from jaxpet.operators.sparse import SparseRows
from jaxpet.projectors.pixel_driven import backproject_parallel
from jaxpet.projectors.steps import BORDER, Stepper, Steps
from jaxpet.projectors.tof_nodes import TofNodes

Image = Float[Array, "z y x batch"]
Sinogram = Float[Array, "tof plane view radial batch"]


class SinogramTables(NamedTuple):
    lines: Steps  # each (view, radial)
    to_planes: SparseRows | None  # None where the knots already are the result
    from_planes: SparseRows | None
    climb_mm: Float[Array, " plane"]
    nodes: TofNodes | None

    @property
    def sinogram_shape(self) -> tuple[int, ...]:
        return (1 if self.nodes is None else self.nodes.tof.bins, len(self.climb_mm), *self.lines.low.shape)


@dataclass(frozen=True)
class SinogramKernels:
    """`depth` is the number of slices, padded for vector loops.

    `lines_per_pixel` is given for a plain parallel beam, whose adjoint needs no scatter.
    """

    stepper: Stepper
    slices: int
    depth: int
    lines_per_pixel: int | None

    def forward(self, tables: SinogramTables, image: Image) -> Sinogram:
        (bins, planes, views, radial), batch = tables.sinogram_shape, image.shape[-1]
        padding = (BORDER, BORDER, (0, self.depth - self.slices), (0, 0))
        columns = stored(lambda: jnp.pad(jnp.moveaxis(image, 0, 2), padding).reshape(-1, self.depth * batch))
        blocks, size = self._blocks(tables, batch)

        def project(block: Array, sinogram: Array) -> Array:
            first, lines = _block_of(tables.lines, block, size)
            values = self.stepper.forward(lines, columns)
            if tables.to_planes is not None:
                by_depth = values.reshape(-1, size, self.depth, batch).swapaxes(1, 2)
                values = tables.to_planes.times(by_depth.reshape(-1, size * batch))
            if tables.nodes is not None:
                values = tables.nodes.forward(
                    jnp.repeat(lines.length_mm, batch), values.reshape(-1, planes, size * batch)
                )
            values = values.reshape(bins, planes, size, batch) * _step_lengths(tables.climb_mm, lines)
            return jax.lax.dynamic_update_slice_in_dim(sinogram, values, first, 2)

        blank = jnp.zeros_like(image, shape=(bins, planes, views * radial, batch))
        return jax.lax.fori_loop(0, blocks, project, blank).reshape(bins, planes, views, radial, batch)

    def adjoint(self, tables: SinogramTables, sinogram: Sinogram) -> Image:
        if self.lines_per_pixel is not None:
            return backproject_parallel(
                tables.lines, sinogram[0, 0], self.stepper.shape, self.lines_per_pixel
            )[None]
        bins, planes, _, _, batch = sinogram.shape
        sinogram = sinogram.reshape(bins, planes, -1, batch)
        blocks, size = self._blocks(tables, batch)

        def backproject(block: Array, columns: Array) -> Array:
            first, lines = _block_of(tables.lines, block, size)
            # The last block overlaps the one before, and must not count those lines again.
            is_new = (first + jnp.arange(size) >= block * size)[None, None, :, None]
            weights = jnp.where(is_new, _step_lengths(tables.climb_mm, lines), 0)
            part = jax.lax.dynamic_slice_in_dim(sinogram, first, size, 2)
            values = stored(lambda: (part * weights).reshape(-1, size * batch))
            if tables.nodes is not None:
                values = tables.nodes.adjoint(
                    jnp.repeat(lines.length_mm, batch), values.reshape(bins, planes, -1)
                )
            if (from_planes := tables.from_planes) is not None:
                by_depth = stored(lambda: from_planes.times(values.reshape(-1, size * batch)))
                by_line = by_depth.reshape(-1, self.depth, size, batch).swapaxes(1, 2)
                values = by_line
            return self.stepper.adjoint(lines, values.reshape(-1, self.depth * batch), columns)

        shape = (*self.stepper.padded_shape, self.depth, batch)
        blank = jnp.zeros_like(sinogram, shape=(shape[0] * shape[1], self.depth * batch))
        columns = jax.lax.fori_loop(0, blocks, backproject, blank).reshape(shape)
        inside = slice(BORDER[0], -BORDER[1])
        return jnp.moveaxis(columns[inside, inside, : self.slices], 2, 0)

    def _blocks(self, tables: SinogramTables, batch: int) -> tuple[int, int]:
        """The number of blocks, and the lines in each."""
        largest = self.stepper.knots * self.depth
        if tables.to_planes is not None:
            largest = max(largest, tables.to_planes.rows)
        lanes = min(max(8 * block_elements() // largest, block_elements() // 2048), block_elements())
        return even_parts(
            tables.lines.low.size, lanes // batch, VECTOR // math.gcd(VECTOR, batch) if batch < 32 else 1
        )


def _block_of(lines: Steps, block: Array, size: int) -> tuple[Array, Steps]:
    first = jnp.minimum(block * size, lines.low.size - size)
    return first, stored(
        lambda: jax.tree.map(lambda all: jax.lax.dynamic_slice_in_dim(all.ravel(), first, size), lines)
    )


def _step_lengths(climb_mm: Float[Array, " plane"], lines: Steps) -> Float[Array, "1 plane line 1"]:
    return (lines.step_mm[None] * jnp.sqrt(1 + (climb_mm[:, None] / lines.length_mm[None]) ** 2))[
        None, :, :, None
    ]
