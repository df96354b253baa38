"""The projector for sinograms, as an operator."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxpet._module import Module
from jaxpet.geometry import TOF, ImageGrid
from jaxpet.geometry.field_of_view import FieldOfView
from jaxpet.operators.base import LinearOperator, Shape
from jaxpet.operators.primitive import apply_kernels
from jaxpet.projectors.bin_lines import BinProjector
from jaxpet.projectors.sinogram_kernels import SinogramKernels, SinogramTables


class SteepBins(Module):
    """The planes and radial bins in which some lines mostly follow z, so that they must step through it."""

    projector: BinProjector
    planes: Int[Array, " plane"]
    radial: Int[Array, " radial"]


class SinogramProjector(LinearOperator):
    """Joseph's line integrals for a sinogram, in stages that share work between its lines.

    Radial bins that miss the image in every view are not computed: `margins` counts them on either side.
    """

    tables: SinogramTables
    steep: SteepBins | None
    kernels: SinogramKernels = eqx.field(static=True)
    grid: ImageGrid = eqx.field(static=True)
    leading_shape: Shape = eqx.field(static=True)
    margins: tuple[int, int] = eqx.field(static=True)
    fov: FieldOfView = eqx.field(static=True)

    @property
    def in_shape(self) -> Shape:
        return self.grid.shape

    @property
    def out_shape(self) -> Shape:
        views, radial = self.tables.lines.low.shape
        return (*self.leading_shape, views, radial + sum(self.margins))

    @property
    def view_axis(self) -> int:
        return -2

    def apply(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        tables, image = self.tables.thawed(), x.reshape(-1, *self.grid.shape[-2:])
        y = apply_kernels(self.kernels, tables, image, tables.sinogram_shape, adjoint=False)
        if (steep := self.steep) is not None:
            exact = steep.projector.apply(x).reshape(len(y), len(steep.planes), -1, len(steep.radial))
            y = y.at[:, steep.planes[:, None], :, steep.radial[None]].set(
                exact.transpose(1, 3, 0, 2), unique_indices=True
            )
        return jnp.pad(y, ((0, 0), (0, 0), (0, 0), self.margins)).reshape(self.out_shape)

    def apply_adjoint_to_broadcast(self, y: Float[Array, "..."]) -> Float[Array, "..."]:
        if (nodes := self.tables.nodes) is None or self.steep is not None or len(y) > 1:
            return super().apply_adjoint_to_broadcast(y)
        # Equal values in all time-of-flight bins act as one bin of their total width.
        wide = TOF(1, nodes.tof.bins * nodes.tof.bin_mm, nodes.tof.fwhm_mm)
        tables = self.tables._replace(nodes=dataclasses.replace(nodes, tof=wide))
        merged = dataclasses.replace(self, tables=tables, leading_shape=(1, *self.leading_shape[1:]))
        return merged.apply_adjoint(jnp.broadcast_to(y, merged.out_shape))

    def take_views(self, views: Int[Array, " view"]) -> "SinogramProjector":
        lines = jax.tree.map(lambda values: jnp.take(values, views, axis=0, mode="clip"), self.tables.lines)
        steep = self.steep and dataclasses.replace(
            self.steep, projector=self.steep.projector.take_views(views)
        )
        return dataclasses.replace(self, tables=self.tables._replace(lines=lines), steep=steep)

    def field_of_view(self) -> Bool[Array, "..."]:
        return self.fov.mask(self.grid)
