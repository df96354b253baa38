"""Sinogram bins as single lines, for those that the two-stage projector cannot share work between."""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxpet._module import Module
from jaxpet.geometry import ImageGrid, SinogramGeometry
from jaxpet.geometry.field_of_view import FieldOfView
from jaxpet.operators.base import LinearOperator, Shape
from jaxpet.operators.frozen import freeze, thaw
from jaxpet.operators.primitive import apply_kernels
from jaxpet.projectors.line_kernels import LineKernels
from jaxpet.projectors.rays import Segments


class BinLines(Module):
    """Both ends of each bin: z by plane, `(y, x)` by transaxial line, and each crystal's offset.

    The floats are frozen until a projection begins.
    """

    z_mm: Float[Array, "2 plane"]
    yx_mm: Float[Array, "2 view radial 2"]
    offsets: tuple[Float[Array, "ring crystal 3"], Int[Array, "2 plane"], Int[Array, "2 view radial"]] | None
    sigma_mm: float | None = eqx.field(static=True)

    @property
    def shape(self) -> Shape:
        return (self.z_mm.shape[1], *self.yx_mm.shape[1:3])

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))

    def chunk(self, first: Array, size: int) -> Segments:
        # Planes go fastest: they share their main axis and their first and last steps.
        line, plane = jnp.divmod(first + jnp.arange(size, dtype=jnp.int32), self.shape[0])
        ends = jnp.concatenate([self.z_mm[:, plane, None], self.yx_mm.reshape(2, -1, 2)[:, line]], axis=-1)
        if self.offsets is not None:
            offsets_mm, ring, crystal = self.offsets
            ends += offsets_mm[ring[:, plane], crystal.reshape(2, -1)[:, line]]
        sigma = None if self.sigma_mm is None else jnp.full(size, self.sigma_mm, ends.dtype)
        return Segments(ends[0].T, ends[1].T, None, sigma)


class BinProjector(LinearOperator):
    """Projects some planes and radial bins of a sinogram, one line at a time."""

    lines: BinLines
    kernels: LineKernels = eqx.field(static=True)
    fov: FieldOfView = eqx.field(static=True)

    @classmethod
    def of(
        cls, geometry: SinogramGeometry, grid: ImageGrid, planes: np.ndarray, radial: np.ndarray
    ) -> "BinProjector":
        tof, offsets = geometry.tof, geometry.scanner.crystal_offsets_mm()
        if offsets is not None:
            crystals = np.array(geometry.crystal_pairs())[:, :, 0, radial]
            offsets = (offsets, np.array(geometry.ring_pairs(), int)[:, planes], crystals)
        z_mm, yx_mm = (
            np.array(geometry.axial_endpoints())[:, planes],
            np.array(geometry.transaxial_endpoints())[:, :, radial],
        )
        lines = BinLines(*freeze((z_mm, yx_mm, offsets)), sigma_mm=tof and tof.sigma_mm)
        return cls(lines, LineKernels(grid, tof and tof.bin_mm, tof), FieldOfView.of(geometry))

    @property
    def in_shape(self) -> Shape:
        return self.kernels.grid.shape

    @property
    def out_shape(self) -> Shape:
        return self.lines.shape if self.kernels.all_bins is None else (self.kernels.bins, *self.lines.shape)

    @property
    def view_axis(self) -> int:
        return -2

    def apply(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        bins, lines = self.kernels.bins, thaw(self.lines)
        y = apply_kernels(self.kernels, lines, x, (bins, lines.size), adjoint=False)
        return y.reshape(bins, -1, lines.shape[0]).swapaxes(1, 2).reshape(self.out_shape)

    def take_views(self, views: Int[Array, " view"]) -> "BinProjector":
        offsets = self.lines.offsets and (*self.lines.offsets[:2], self.lines.offsets[2][:, views])
        lines = dataclasses.replace(self.lines, yx_mm=self.lines.yx_mm[:, views], offsets=offsets)
        return dataclasses.replace(self, lines=lines)

    def field_of_view(self) -> Bool[Array, "..."]:
        return self.fov.mask(self.kernels.grid)
