"""The projector for all pairs of crystals that form no rings."""

import dataclasses

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxpet.geometry import ImageGrid, Lines, SinogramGeometry
from jaxpet.operators.base import LinearOperator, Shape
from jaxpet.operators.frozen import Table, freeze, thaw
from jaxpet.projectors.lines import LineProjector


class PairProjector(LinearOperator):
    """Makes the lines of its views only when it is applied, since a table of all would not fit in memory."""

    crystals_mm: Table  # (crystal, 3)
    views: Int[Array, " view"]
    geometry: SinogramGeometry = eqx.field(static=True)
    grid: ImageGrid = eqx.field(static=True)

    @classmethod
    def of(cls, geometry: SinogramGeometry, grid: ImageGrid) -> "PairProjector":
        tables = (geometry.scanner.crystals_mm()[0], np.array(geometry.view_indices, np.int32))
        return cls(*freeze(tables), geometry=geometry, grid=grid)

    @property
    def in_shape(self) -> Shape:
        return self.grid.shape

    @property
    def out_shape(self) -> Shape:
        return (*self.geometry.shape[:-2], len(self.views), self.geometry.radial_bins)

    @property
    def view_axis(self) -> int:
        return -2

    def apply(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        crystals_mm = thaw(self.crystals_mm)
        start, end = (crystals_mm[jnp.ravel(crystal)] for crystal in self.geometry.crystals_in(self.views))
        lines = LineProjector.of(Lines(start, end, self.geometry.tof), self.grid)
        return lines.apply(x).reshape(self.out_shape)

    def take_views(self, views: Int[Array, " view"]) -> "PairProjector":
        return dataclasses.replace(self, views=self.views[views])
