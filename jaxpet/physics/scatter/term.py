"""Simulated scatter as a term of a model."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxpet._checks import is_traced
from jaxpet.geometry import SinogramGeometry
from jaxpet.geometry.bins import Bins, chunks
from jaxpet.physics.scatter.ends import CrystalEnds, StackedEnds, bin_ends
from jaxpet.physics.scatter.table import ScatterTable
from jaxpet.physics.terms import Shape, Term

_EVENTS_AT_ONCE = 2**16


class Scatter(Term):
    """A table of scatter in the bins of a sinogram, in the units of a projection."""

    table: ScatterTable
    ends: StackedEnds | CrystalEnds
    bins: Shape = eqx.field(static=True)

    def __init__(self, table: ScatterTable, geometry: SinogramGeometry) -> None:
        self.table, self.ends, self.bins = table, bin_ends(geometry), geometry.shape

    @property
    def shape(self) -> Shape:
        return self.bins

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

    def on_bins(self, bins: Bins, shape: Shape) -> Float[ArrayLike, " event"]:
        xp, found = jnp if is_traced(self) else np, []
        for part in chunks(max(1, len(bins)), _EVENTS_AT_ONCE):
            some = bins[part]
            padded = np.pad(np.maximum(some, 0), (0, _EVENTS_AT_ONCE - len(some)))
            index = jax.device_put(np.array(np.unravel_index(padded, (1, *shape)[-4:]), np.int32))
            found.append(xp.where(some >= 0, xp.asarray(_at_index(self, index))[: len(some)], 0))
        return xp.concatenate(found)


@eqx.filter_jit
def _at_index(scatter: Scatter, index: Int[Array, "4 event"]) -> Float[Array, " event"]:
    tof_bin, plane, view, radial = index
    return scatter.table.on_lines(scatter.ends.at(plane, view, radial), tof_bin)
