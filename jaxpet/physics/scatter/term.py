"""Simulated scatter as a term of a model."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxpet.geometry import SinogramGeometry
from jaxpet.physics.scatter.ends import CrystalEnds, StackedEnds, bin_ends
from jaxpet.physics.scatter.table import ScatterTable
from jaxpet.physics.terms import Term


class Scatter(Term):
    """A table of scatter in the bins of a sinogram, in the units of a projection."""

    table: ScatterTable
    ends: StackedEnds | CrystalEnds
    bins: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, table: ScatterTable, geometry: SinogramGeometry) -> None:
        self.table, self.ends, self.bins = table, bin_ends(geometry), geometry.shape

    @property
    def shape(self) -> tuple[int, ...]:
        return self.bins

    @eqx.filter_jit
    def on_views(self, views: Int[Array, " view"]) -> Float[Array, "..."]:
        ends, (*tof, planes, _, radial) = self.ends, self.bins
        shape = (*tof, planes, len(views), radial)
        if isinstance(ends, StackedEnds):
            return self.table.on_planes(ends.z_mm, ends.y_mm[:, views], ends.x_mm[:, views]).reshape(shape)
        plane, view, offset = jnp.indices(shape[-3:]).reshape(3, -1)
        lines = ends.at(plane, views[view], offset)

        def in_tof_bin(tof_bin: Int[Array, ""]) -> Float[Array, " line"]:
            return self.table.on_lines(lines, jnp.full_like(plane, tof_bin))

        return jax.lax.map(in_tof_bin, jnp.arange(tof[0] if tof else 1)).reshape(shape)
