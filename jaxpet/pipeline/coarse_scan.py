"""A scan with neighbouring lines merged, which is all that the estimate of its scatter needs.

The scanner's surface is cut into patches, and all lines between two patches become their mean line. So the
work that follows is the same for any sinogram or list of events, however large.
"""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxpet._arithmetic import ratio
from jaxpet._checks import is_traced
from jaxpet._module import Module
from jaxpet.geometry import Events, Lines, Scanner, SinogramGeometry
from jaxpet.operators.rows import materialise
from jaxpet.physics.counts import line_counts
from jaxpet.physics.scatter.ends import CrystalEnds, Ends, StackedEnds, bin_ends
from jaxpet.physics.terms import PerBin, on_views, view_blocks

_PATCHES_PER_RING = 96
# The four fields of a coarse scan, and the six coordinates of the ends, weighted by the normalisation.
_SUMS = 10


class CoarseScan(Module):
    """For each merged line, the sums over its live bins. `factors` include attenuation."""

    ends: Ends
    counts: Float[Array, " line"]
    normalisation: Float[Array, " line"]
    factors: Float[Array, " line"]
    randoms: Float[Array, " line"]


def coarse_scan(
    prompts: ArrayLike | Events | Lines,
    geometry: SinogramGeometry,
    cylinder: Scanner,
    normalisation: PerBin,
    survival: PerBin,
    randoms: PerBin,
) -> CoarseScan:
    """Sweep through a scan, a few views at a time. Each ring of `cylinder` has a row of patches."""
    ends, counts = bin_ends(geometry), line_counts("prompts", prompts, geometry)
    planes, views, radial = geometry.shape[-3:]
    terms, tof_bins = (normalisation, survival, randoms), 1 if geometry.tof is None else geometry.tof.bins
    values_per_line = max(_SUMS, *(math.prod(np.shape(term)[:-3]) for term in terms))
    sums = jnp.zeros(((cylinder.rings * _PATCHES_PER_RING) ** 2, _SUMS), float)
    for block, new in view_blocks(views, planes * radial * values_per_line):
        parts = [on_views(term, block) for term in terms]
        sums = _add_views(
            sums, ends, cylinder, jnp.asarray(block), jnp.int32(new), on_views(counts, block), parts, tof_bins
        )
        # Otherwise the blocks would pile up, waiting their turn.
        jax.block_until_ready(sums)
    if not is_traced(sums):
        sums = np.asarray(sums)
        if not sums[:, 1].any():
            raise ValueError("The normalisation is 0 in every bin. Check the factors and the efficiencies.")
        sums = sums[sums[:, 1] > 0]
    return _from_sums(sums)


@eqx.filter_jit
def _add_views(
    sums: Float[Array, "line sum"],
    ends: StackedEnds | CrystalEnds,
    cylinder: Scanner,
    views: Int[Array, " view"],
    new_views: Int[Array, ""],
    counts: Float[Array, "plane view radial"],
    terms: list[Array],
    tof_bins: int,
) -> Float[Array, "line sum"]:
    normalisation, survival, randoms = (
        jnp.broadcast_to(jnp.array(term, sums.dtype, ndmin=4).mean(axis=0), counts.shape) for term in terms
    )
    normalisation = jnp.where(jnp.arange(len(views))[None, :, None] < new_views, normalisation, 0)
    plane, view, radial = jnp.indices(counts.shape, sparse=True)
    z, y, x = ends.at(plane, views[view], radial)
    ring_z = jnp.asarray(cylinder.ring_z_mm, z.dtype)
    row = materialise(lambda: jnp.searchsorted((ring_z[1:] + ring_z[:-1]) / 2, z, method="compare_all"))
    column = materialise(lambda: jnp.floor(jnp.arctan2(y, x) * (_PATCHES_PER_RING / (2 * math.pi))))
    start, end = row * _PATCHES_PER_RING + column.astype(row.dtype) % _PATCHES_PER_RING
    line = jnp.minimum(start, end) * (cylinder.rings * _PATCHES_PER_RING) + jnp.maximum(start, end)
    ordered = [jnp.where(start <= end, axis[side], axis[1 - side]) for axis in (z, y, x) for side in (0, 1)]
    values = [counts, normalisation, normalisation * survival, tof_bins * randoms]
    values = jnp.stack([*values, *(normalisation * each for each in ordered)], axis=-1, dtype=sums.dtype)
    return sums.at[line].add(jnp.where(normalisation[..., None] > 0, values, 0))


@jax.jit
def _from_sums(sums: Float[Array, "line sum"]) -> CoarseScan:
    counts, normalisation, factors, randoms = sums[:, :4].T
    z, y, x = ratio(sums[:, 4:].T, normalisation[None]).reshape(3, 2, -1)
    return CoarseScan((z, y, x), counts, normalisation, factors, randoms)
