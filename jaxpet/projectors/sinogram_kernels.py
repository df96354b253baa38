"""The sinogram projector's kernels: its stages, run on one cache-sized block of lines at a time."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpet.operators.rows import VECTOR, even_parts, on_cpu, stored
from jaxpet.operators.sparse import SparseRows
from jaxpet.projectors.steps import Stepper, Steps
from jaxpet.projectors.tof_nodes import TofNodes


class SinogramTables(NamedTuple):
    lines: Steps  # each (view, radial)
    to_planes: SparseRows | None  # None where the knots already are the result
    from_planes: SparseRows | None
    climb_mm: Float[Array, " plane"]
    nodes: TofNodes | None


@dataclass(frozen=True)
class SinogramKernels:
    """Maps `(z, y, x, batch)` to `(tof, plane, view, radial, batch)`. `depth` is z, padded for vector loops."""

    stepper: Stepper
    slices: int
    depth: int

    def forward(
        self, tables: SinogramTables, image: Float[Array, "z y x batch"]
    ) -> Float[Array, "tof plane view radial batch"]:
        batch, planes = image.shape[-1], len(tables.climb_mm)
        columns = jnp.pad(jnp.moveaxis(image, 0, 2), ((0, 0), (0, 0), (0, self.depth - self.slices), (0, 0)))
        columns = columns.reshape(-1, self.depth * batch)
        blocks, size = self._blocks(tables, batch)

        def project(block: Array, sinogram: Array) -> Array:
            first, lines = _block_of(tables.lines, block, size)
            values = self.stepper.forward(lines, columns)
            if tables.to_planes is not None:
                by_depth = values.reshape(-1, size, self.depth, batch).swapaxes(1, 2)
                values = tables.to_planes.times(by_depth.reshape(-1, size * batch))
            values = values.reshape(-1, planes, size * batch)
            length_mm = jnp.repeat(lines.length_mm, batch)
            if tables.nodes is not None:
                values = tables.nodes.forward(length_mm, values)
            values = values * _obliquity(tables.climb_mm, length_mm)
            return jax.lax.dynamic_update_slice_in_dim(
                sinogram, values.reshape(-1, planes, size, batch), first, 2
            )

        bins, (views, radial) = 1 if tables.nodes is None else tables.nodes.tof.bins, tables.lines.low.shape
        blank = jnp.zeros_like(image, shape=(bins, planes, views * radial, batch))
        return jax.lax.fori_loop(0, blocks, project, blank).reshape(bins, planes, views, radial, batch)

    def adjoint(
        self, tables: SinogramTables, sinogram: Float[Array, "tof plane view radial batch"]
    ) -> Float[Array, "z y x batch"]:
        bins, planes, _, _, batch = sinogram.shape
        sinogram = sinogram.reshape(bins, planes, -1, batch)
        blocks, size = self._blocks(tables, batch)

        def backproject(block: Array, columns: Array) -> Array:
            first, lines = _block_of(tables.lines, block, size)
            # The last block overlaps the one before, and must not count those lines again.
            lines = lines._replace(
                step_mm=jnp.where(first + jnp.arange(size) >= block * size, lines.step_mm, 0)
            )
            length_mm = jnp.repeat(lines.length_mm, batch)
            values = jax.lax.dynamic_slice_in_dim(sinogram, first, size, 2).reshape(bins, planes, -1)
            values = stored(lambda: values * _obliquity(tables.climb_mm, length_mm))
            if tables.nodes is not None:
                values = tables.nodes.adjoint(length_mm, values)
            if (from_planes := tables.from_planes) is not None:
                by_depth = stored(lambda: from_planes.times(values.reshape(-1, size * batch)))
                values = stored(lambda: by_depth.reshape(-1, self.depth, size, batch).swapaxes(1, 2))
            return self.stepper.adjoint(lines, values.reshape(-1, size, self.depth * batch), columns)

        blank = jnp.zeros_like(sinogram, shape=(math.prod(self.stepper.shape), self.depth * batch))
        columns = jax.lax.fori_loop(0, blocks, backproject, blank).reshape(
            *self.stepper.shape, self.depth, batch
        )
        return jnp.moveaxis(columns[:, :, : self.slices], 2, 0)

    def _blocks(self, tables: SinogramTables, batch: int) -> tuple[int, int]:
        """The number of blocks, and the lines in each."""
        largest = self.stepper.knots * self.depth
        if tables.to_planes is not None:
            largest = max(largest, tables.to_planes.rows)
        lanes = min(max(2**20 // largest, 64), 2**16) if on_cpu() else max(2**26 // largest, 256)
        multiple = VECTOR // math.gcd(VECTOR, batch)
        return even_parts(tables.lines.low.size, lanes // batch, multiple if batch < 32 else 1)


def _block_of(lines: Steps, block: Array, size: int) -> tuple[Array, Steps]:
    first = jnp.minimum(block * size, lines.low.size - size)
    return first, stored(
        lambda: jax.tree.map(lambda values: jax.lax.dynamic_slice_in_dim(values.ravel(), first, size), lines)
    )


def _obliquity(
    climb_mm: Float[Array, " plane"], length_mm: Float[Array, " lane"]
) -> Float[Array, "1 plane lane"]:
    return jnp.sqrt(1 + (climb_mm[:, None] / length_mm[None]) ** 2)[None]
