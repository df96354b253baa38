"""From the pairs of a coarse ring of detectors to the bins of a sinogram."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.interpolate import make_interp_spline

from jaxpet.geometry import Scanner, SinogramGeometry
from jaxpet.operators.rows import materialise, weighted_rows

# The Catmull-Rom cubic: the weights of four neighbours, from powers of the place between the middle two.
_CUBIC = np.array([[0, 2, 0, 0], [-1, 0, 1, 0], [2, -5, 4, -1], [-1, 3, -3, 1]]) / 2


class Upsampling(NamedTuple):
    """Cubic interpolation in the angle and the z of both ends of each bin's line.

    A coarse pair is a start crystal and a gap, the number of crystals from there to its end. Only `gaps`
    of up to half the ring are simulated, since the others are those pairs reversed.
    """

    gaps: Int[np.ndarray, " gap"]
    pair: Int[np.ndarray, "tap view radial"]
    pair_shares: Float[np.ndarray, "tap view radial"]
    ring_shares: Float[np.ndarray, "2 plane ring"]
    chord_mm: Float[np.ndarray, "view radial"]
    rise_mm: Float[np.ndarray, " plane"]

    @classmethod
    def of(cls, coarse: Scanner, geometry: SinogramGeometry) -> "Upsampling":
        crystals, ends = coarse.crystals_per_ring, np.array(geometry.transaxial_endpoints())
        whole, part = np.divmod(np.arctan2(ends[..., 1], -ends[..., 0]) * crystals / (2 * math.pi), 1)
        shares = np.moveaxis(part[..., None] ** np.arange(4) @ _CUBIC, -1, 1)
        start, end = whole.astype(np.int32)[:, None] + np.arange(-1, 3, dtype=np.int32)[:, None, None]
        start, end = start[:, None] % crystals, end[None] % crystals
        gap = (end - start) % crystals
        is_reversed, gap = gap > crystals // 2, np.minimum(gap, crystals - gap)
        gaps = np.arange(gap.min(), crystals // 2 + 1, dtype=np.int32)
        pair = (is_reversed * len(gaps) + gap - gaps[0]) * crystals + np.where(is_reversed, end, start)

        ring_z, z = np.array(coarse.ring_z_mm), np.array(geometry.axial_endpoints())
        ring_shares = np.ones((*z.shape, 1))
        if coarse.rings > 1:
            spline = make_interp_spline(ring_z, np.eye(coarse.rings), k=min(3, coarse.rings - 1))
            # With a span, a line may end beyond the last ring, although none of its pairs does.
            z = z.clip(ring_z[0], ring_z[-1])
            ring_shares = spline(z)
        return cls(
            gaps,
            pair.reshape(16, *pair.shape[2:]).astype(np.int32),
            (shares[0][:, None] * shares[1][None]).reshape(16, *pair.shape[2:]),
            ring_shares,
            np.linalg.norm(ends[1] - ends[0], axis=-1),
            z[1] - z[0],
        )

    def apply(
        self, pairs: Float[Array, "tof gap crystal ring ring"]
    ) -> Float[Array, "tof plane view radial"]:
        """Interpolate, and divide by the cosine to the fourth power of each line's slope."""
        start, end = jnp.asarray(self.ring_shares)
        ring_shares = (start[:, :, None] * end[:, None]).reshape(len(start), -1)

        def one_bin(both_ways: Float[Array, "2 gap crystal ring ring"]) -> Float[Array, "plane view radial"]:
            table = materialise(lambda: both_ways.reshape(-1, ring_shares.shape[1]))
            taps = list(zip(jnp.asarray(self.pair), jnp.asarray(self.pair_shares), strict=True))
            lines = materialise(lambda: weighted_rows(table, taps))
            bins = jnp.einsum("pq,vrq->pvr", ring_shares, lines, precision=jax.lax.Precision.HIGHEST)
            slope = jnp.asarray(self.rise_mm)[:, None, None] / self.chord_mm[None]
            return jnp.maximum(bins, 0) * (1 + slope**2) ** 2

        # Swapping a line's ends reverses its time-of-flight bins.
        return jax.lax.map(one_bin, jnp.stack([pairs, pairs[::-1].swapaxes(-1, -2)], axis=1))
