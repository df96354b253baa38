"""The sinogram projector's kernels: its stages, run on one cache-sized block of lines at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpet.operators.frozen import thaw
from jaxpet.operators.rows import block_elements, even_parts, materialise
from jaxpet.operators.sparse import SparseRows
from jaxpet.projectors.knots import Windows, window_rows
from jaxpet.projectors.pixel_driven import backproject_parallel
from jaxpet.projectors.steps import BORDER, Stepper, Steps
from jaxpet.projectors.tof_nodes import TofNodes

# The compiler unrolls vector loops to this many lanes, and runs what is left over more slowly.
_LANES = 32

Image = Float[Array, "z y x batch"]
Sinogram = Float[Array, "tof plane view radial batch"]


class SinogramTables(NamedTuple):
    lines: Steps  # each (view, radial)
    to_planes: SparseRows | None  # None where the knots already are the result
    from_planes: SparseRows | None
    delta_z_mm: Float[Array, " plane"]
    nodes: TofNodes | None

    @property
    def sinogram_shape(self) -> tuple[int, ...]:
        return (1 if self.nodes is None else self.nodes.tof.bins, len(self.delta_z_mm), *self.lines.low.shape)

    def thawed(self) -> "SinogramTables":
        """With the small tables as floats. The sparse matrices thaw what they read."""
        return self._replace(lines=thaw(self.lines), delta_z_mm=thaw(self.delta_z_mm), nodes=thaw(self.nodes))


@dataclass(frozen=True)
class SinogramKernels:
    """`depth` is the number of slices, padded for vector loops.

    `lines_per_pixel` is given for a plain parallel beam, whose adjoint needs no scatter.
    """

    stepper: Stepper
    windows: Windows
    slices: int
    depth: int
    lines_per_pixel: int | None

    def forward(self, tables: SinogramTables, image: Image) -> Sinogram:
        (bins, planes, views, radial), batch = tables.sinogram_shape, image.shape[-1]
        padding = (BORDER, BORDER, (0, self.depth - self.slices), (0, 0))
        columns = jnp.pad(jnp.moveaxis(image, 0, 2), padding).reshape(-1, self.depth * batch)
        blocks, size = self._blocks(tables, batch)

        def project(block: Array, sinogram: Array) -> Array:
            first, lines = _block_of(tables.lines, block, size)
            length_mm = jnp.repeat(lines.length_mm, batch)

            def add_window(window: Array, lines: Steps, so_far: Array) -> Array:
                values = self.stepper.forward(lines, columns)
                if tables.to_planes is None:
                    return values.reshape(so_far.shape)
                values = values.reshape(-1, size, self.depth, batch).swapaxes(1, 2).reshape(-1, size * batch)
                if tables.nodes is None:
                    return tables.to_planes.times(values, window, so_far)
                profile = tables.to_planes.times(values, window).reshape(-1, planes, size * batch)
                return tables.nodes.forward(window, length_mm, profile, so_far)

            shape = (planes, size * batch) if tables.nodes is None else (planes, bins, size * batch)
            values = self._over_windows(lines, add_window, jnp.zeros_like(image, shape=shape))
            values = values.reshape(planes, bins, size, batch) * _step_lengths(tables.delta_z_mm, lines)
            return jax.lax.dynamic_update_slice_in_dim(sinogram, values.swapaxes(0, 1), first, 2)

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
            weights = jnp.where(is_new, _step_lengths(tables.delta_z_mm, lines), 0)
            values = materialise(
                lambda: (
                    jax.lax.dynamic_slice_in_dim(sinogram, first, size, 2).swapaxes(0, 1) * weights
                ).reshape(-1, size * batch)
            )
            length_mm = jnp.repeat(lines.length_mm, batch)

            def add_window(window: Array, lines: Steps, columns: Array) -> Array:
                sums = values
                if tables.nodes is not None:
                    sums = tables.nodes.adjoint(window, length_mm, sums.reshape(planes, bins, -1))
                if (from_planes := tables.from_planes) is not None:
                    by_depth = materialise(lambda: from_planes.times(sums.reshape(-1, size * batch), window))
                    sums = by_depth.reshape(-1, self.depth, size, batch).swapaxes(1, 2)
                return self.stepper.adjoint(lines, sums.reshape(-1, self.depth * batch), columns)

            return self._over_windows(lines, add_window, columns)

        shape = (*self.stepper.padded_shape, self.depth, batch)
        blank = jnp.zeros_like(sinogram, shape=(shape[0] * shape[1], self.depth * batch))
        columns = jax.lax.fori_loop(0, blocks, backproject, blank)
        inside = slice(BORDER[0], -BORDER[1])
        # In one move, each slice would sweep the whole image through the cache.
        by_row = materialise(
            lambda: (
                columns.reshape(shape)[inside, inside, : self.slices]
                .swapaxes(1, 2)
                .reshape(-1, self.stepper.shape[1] * batch)
            )
        )
        return by_row.reshape(-1, self.slices, self.stepper.shape[1], batch).swapaxes(0, 1)

    def _blocks(self, tables: SinogramTables, batch: int) -> tuple[int, int]:
        """The number of blocks, and the lines in each."""
        rows = max(self.windows.size * self.depth, math.prod(tables.sinogram_shape[:2]))
        # Long rows of lanes are faster, as long as a block stays in cache.
        lanes = min(max(128 * window_rows() // rows, 64), 16 * block_elements())
        return even_parts(
            tables.lines.low.size, lanes // batch, _LANES // math.gcd(_LANES, batch) if batch < _LANES else 1
        )

    def _over_windows(
        self, lines: Steps, work: Callable[[Array, Steps, Array], Array], state: Array
    ) -> Array:
        """Run `work` on each window that these lines reach in the image, counting knots from its first."""
        count, size, stride = self.windows
        if count == 1:
            return work(jnp.int32(0), lines, state)
        ends = lines.knot[None] + lines.knot_slope[None] * jnp.stack([lines.low - 0.5, lines.high + 0.5])
        hits = (lines.high > lines.low)[None]
        first = jnp.floor((jnp.where(hits, ends, count * stride + size).min() - size) / stride) + 1
        last = jnp.ceil((jnp.where(hits, ends, -1).max() + 1) / stride)

        def run(window: Array, state: Array) -> Array:
            return work(
                window, lines._replace(knot=lines.knot - (window * stride).astype(state.dtype)), state
            )

        first, last = (end.clip(0, count).astype(jnp.int32) for end in (first, last))
        return jax.lax.fori_loop(first, last, run, state)


def _block_of(lines: Steps, block: Array, size: int) -> tuple[Array, Steps]:
    first = jnp.minimum(block * size, lines.low.size - size)
    return first, materialise(
        lambda: jax.tree.map(lambda all: jax.lax.dynamic_slice_in_dim(all.ravel(), first, size), lines)
    )


def _step_lengths(delta_z_mm: Float[Array, " plane"], lines: Steps) -> Float[Array, "plane 1 line 1"]:
    obliquity = jnp.sqrt(1 + (delta_z_mm[:, None] / lines.length_mm[None]) ** 2)
    return (obliquity * lines.step_mm[None])[:, None, :, None]
