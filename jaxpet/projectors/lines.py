"""The projector for a list of lines or events."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxpet._checks import is_traced
from jaxpet._lengths import bucket_size
from jaxpet._module import Module
from jaxpet.geometry import ImageGrid, Lines
from jaxpet.geometry.tof import FWHM_PER_SIGMA
from jaxpet.operators.base import LinearOperator, Shape
from jaxpet.operators.frozen import Table, freeze, thaw
from jaxpet.operators.primitive import apply_kernels
from jaxpet.projectors.line_kernels import LineKernels
from jaxpet.projectors.rays import Segments, trace

_SET_UP_CHUNK = 2**18


class ListedLines(Module):
    """One row for each line: its start, its end, then its kernel's centre and its sigma where it has them.

    Rows beyond `size` are spare lines of no length.
    """

    rows: Table
    size: int = eqx.field(static=True)
    ndim: int = eqx.field(static=True)
    has_centre: bool = eqx.field(static=True)
    common_sigma_mm: float | None = eqx.field(static=True)

    def chunk(self, first: Array, size: int) -> Segments:
        columns = thaw(
            jax.tree.map(lambda rows: jax.lax.dynamic_slice_in_dim(rows, first, size), self.rows)
        ).T
        start, end, rest = jnp.split(columns, [self.ndim, 2 * self.ndim])
        sigma = rest[-1] if len(rest) > self.has_centre else None
        if self.common_sigma_mm is not None:
            sigma = jnp.full(size, self.common_sigma_mm, columns.dtype)
        return Segments(start, end, rest[0] if self.has_centre else None, sigma)


class LineProjector(LinearOperator):
    """Joseph's line integrals along any segments, clipped at their ends.

    Lines are kept in order of main axis, first plane and length, so that a chunk walks its planes together.
    `order` lists them in that order and `position` is its inverse; a subset is left as it was asked for.
    A concrete list has spare lines in all three, which only `padded` brings into use.
    """

    lines: ListedLines
    order: Int[Array, " line"] | None
    position: Int[Array, " line"] | None
    kernels: LineKernels = eqx.field(static=True)

    @classmethod
    def of(cls, lines: Lines, grid: ImageGrid) -> "LineProjector":
        if lines.start.ndim != 2:
            raise ValueError("These are stacked lists of lines. Build their projectors inside `jax.vmap`.")
        if lines.start.shape[1] != grid.ndim:
            raise ValueError(
                f"The lines are {lines.start.shape[1]}D but the grid is {grid.ndim}D. Use one of each kind."
            )
        tof = lines.tof
        bin_mm = None if tof is None or lines.tof_mm is not None else tof.bin_mm
        kernels = LineKernels(grid, bin_mm, tof if len(lines.shape) == 2 else None)
        if is_traced(lines):
            listed = _listed(lines, jnp)
            order = jnp.argsort(_sort_keys(jax.lax.stop_gradient(listed), kernels)).astype(jnp.int32)
            listed = dataclasses.replace(listed, rows=listed.rows[order])
            position = jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=jnp.int32))
        else:
            listed = _listed(jax.tree.map(np.asarray, lines), np)
            order = np.arange(bucket_size(listed.size), dtype=np.int32)
            order[: listed.size] = np.argsort(_host_sort_keys(listed, kernels), kind="stable")
            # Frees the unordered rows before the device takes its copy.
            listed = dataclasses.replace(listed, rows=_with_spare_lines(listed, order))
            position = np.empty_like(order)
            position[order] = np.arange(len(order), dtype=np.int32)
        return cls(*freeze((listed, order, position)), kernels=kernels)

    @property
    def in_shape(self) -> Shape:
        return self.kernels.grid.shape

    @property
    def out_shape(self) -> Shape:
        return (self.lines.size,) if self.kernels.all_bins is None else (self.kernels.bins, self.lines.size)

    @property
    def view_axis(self) -> int:
        return -1

    def apply(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        y = apply_kernels(self.kernels, self.lines, x, (self.kernels.bins, self.lines.size), adjoint=False)
        y = y.reshape(self.out_shape)
        if self.position is None or y.size == 0:
            return y
        return y.at[..., self.position[: self.lines.size]].get(mode="promise_in_bounds", unique_indices=True)

    def take_views(self, views: Int[Array, " view"]) -> "LineProjector":
        rows = self.lines.rows[views if self.position is None else self.position[: self.lines.size][views]]
        return LineProjector(
            dataclasses.replace(self.lines, rows=rows, size=len(views)), None, None, self.kernels
        )

    def view_at(self, rank: Int[Array, " view"]) -> Int[Array, " view"]:
        return rank if self.order is None else self.order[: self.lines.size][rank]

    def padded(self) -> "LineProjector":
        size = self.lines.rows.shape[-2]
        if size == self.lines.size:
            return self
        return dataclasses.replace(self, lines=dataclasses.replace(self.lines, size=size))


def _with_spare_lines(lines: ListedLines, order: Int[np.ndarray, " row"]) -> Float[np.ndarray, "row column"]:
    given = np.asarray(lines.rows)
    # Ones, because a kernel must have a width.
    rows = np.ones((len(order), given.shape[1]), given.dtype)
    np.take(given, order[: lines.size], axis=0, out=rows[: lines.size], mode="clip")
    return rows


def _listed(lines: Lines, xp: Any) -> ListedLines:
    tof, centre, columns = lines.tof, lines.tof_mm, [lines.start, lines.end]
    dtype = jax.dtypes.canonicalize_dtype(np.result_type(lines.start.dtype, np.float32))
    if tof is not None and lines.tof_bin is not None:
        centre = (lines.tof_bin.astype(dtype) - (tof.bins - 1) / 2) * tof.bin_mm
    if centre is not None:
        columns.append(centre[:, None])
    if lines.tof_fwhm_mm is not None:
        columns.append(lines.tof_fwhm_mm[:, None] / FWHM_PER_SIGMA)
    common = tof.sigma_mm if tof is not None and lines.tof_fwhm_mm is None else None
    rows = xp.concatenate(columns, axis=1, dtype=dtype)
    return ListedLines(rows, len(rows), lines.start.shape[1], centre is not None, common)


@eqx.filter_jit
def _sort_keys(lines: ListedLines, kernels: LineKernels) -> Int[Array, " line"]:
    """16 bits, which NumPy sorts in linear time. Lines that miss the image go last."""
    rays = trace(lines.chunk(jnp.int32(0), lines.size), kernels.grid, kernels.bin_mm)
    planes = max(kernels.grid.shape) + 1
    first, count = (
        (rays.first * min(1, 256 / planes)).astype(jnp.int32),
        (rays.steps * (64 / planes)).astype(jnp.int32),
    )
    return jnp.where(rays.steps > 0, rays.axis << 14 | first << 6 | count, 3 << 14).astype(jnp.uint16)


def _host_sort_keys(lines: ListedLines, kernels: LineKernels) -> Int[np.ndarray, " line"]:
    """Work in chunks of few sizes, so that memory stays small and a new length rarely recompiles."""
    size = _SET_UP_CHUNK if lines.size > _SET_UP_CHUNK // 16 else _SET_UP_CHUNK // 16
    keys = np.empty(lines.size, np.uint16)
    with jax.ensure_compile_time_eval():
        for first in range(0, lines.size, size):
            rows = np.asarray(lines.rows[first : first + size])
            chunk = dataclasses.replace(lines, rows=np.pad(rows, ((0, size - len(rows)), (0, 0))), size=size)
            keys[first : first + size] = np.asarray(_sort_keys(chunk, kernels))[: len(rows)]
    return keys
