"""Scatter between the few detectors of a coarse cylinder, and its interpolation to any lines."""

import dataclasses
import math
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.interpolate import CubicSpline

from jaxpet._module import Module
from jaxpet.geometry import TOF, Scanner
from jaxpet.operators.rows import Tap, materialise, weighted_rows
from jaxpet.physics.scatter.ends import Ends

# The Catmull-Rom cubic: the weights of four neighbours, from powers of the place between the middle two.
_CUBIC = np.array([[0, 2, 0, 0], [-1, 0, 1, 0], [2, -5, 4, -1], [-1, 3, -3, 1]]) / 2
# Scatter is smoother than the timing kernel, so narrower time-of-flight bins than this are interpolated.
_NODES_PER_FWHM = 4
# Shorter chords, as a share of the radius, see no scatter, and their slope would only magnify rounding.
_SHORTEST_CHORD = 0.25
_LINES_AT_ONCE = 2**10
_EXACT = jax.lax.Precision.HIGHEST


def tof_nodes_mm(tof: TOF) -> Float[np.ndarray, " node"]:
    """The centres of the time-of-flight bins that a table holds: all of them, unless they are narrow."""
    reach = (tof.bins - 1) / 2 * tof.bin_mm
    return np.linspace(-reach, reach, min(tof.bins, math.ceil(2 * reach / tof.fwhm_mm * _NODES_PER_FWHM) + 1))


class ScatterTable(Module):
    """Scatter between all pairs of detectors, interpolated cubically in the angle and the z of both ends.

    Without time of flight there is one node.
    """

    pairs: Float[Array, "node start_crystal end_crystal start_ring end_ring"]
    cylinder: Scanner = eqx.field(static=True)
    tof: TOF | None = eqx.field(static=True)

    def scaled(self, by_rings: Float[Array, "*start_and_end_ring"]) -> Self:
        return dataclasses.replace(self, pairs=self.pairs * jnp.array(by_rings, self.pairs.dtype, ndmin=5))

    def without_tof(self) -> Self:
        """The sum of the time-of-flight bins."""
        weights = jnp.asarray(self._node_shares().sum(axis=0), self.pairs.dtype)
        pairs = jnp.tensordot(weights, self.pairs, 1, precision=_EXACT)
        return dataclasses.replace(self, pairs=pairs[None], tof=None)

    @eqx.filter_jit
    def on_lines(self, ends: Ends, tof_bin: Int[Array, " line"] | None = None) -> Float[Array, " line"]:
        """The scatter of each line in a list; with time of flight, in its own bin."""
        nodes, crystals, _, rings, _ = self.pairs.shape
        rows = self.pairs.reshape(-1, rings * rings)

        def node_taps(tof_bin: Array) -> list[Tap]:
            if self.tof is None or nodes == self.tof.bins:
                return [(tof_bin, jnp.ones_like(tof_bin, rows.dtype))]
            place = tof_bin.astype(rows.dtype) * ((nodes - 1) / (self.tof.bins - 1))
            below = jnp.minimum(jnp.floor(place), nodes - 2)
            return [(below.astype(jnp.int32) + i, 1 - abs(below + i - place)) for i in (0, 1)]

        def on_part(part: tuple[Ends, Array]) -> Array:
            (z, y, x), tof_bin = part
            taps = materialise(
                lambda: [
                    (node * crystals**2 + pair, node_share * pair_share)
                    for node, node_share in node_taps(tof_bin)
                    for pair, pair_share in self._pair_taps(y, x)
                ]
            )
            by_rings = materialise(lambda: weighted_rows(rows, taps))
            return jnp.maximum((by_rings * self._ring_shares(z)).sum(axis=-1), 0) * self._obliquity(z, y, x)

        lines = ends[0].shape[1]
        tof_bin = jnp.zeros(lines, jnp.int32) if tof_bin is None else tof_bin.astype(jnp.int32)

        def in_parts(values: Array) -> Array:
            padding = [(0, 0)] * (values.ndim - 1) + [(0, -lines % _LINES_AT_ONCE)]
            return jnp.moveaxis(
                jnp.pad(values, padding).reshape(*values.shape[:-1], -1, _LINES_AT_ONCE), -2, 0
            )

        return jax.lax.map(on_part, jax.tree.map(in_parts, (ends, tof_bin))).ravel()[:lines]

    def on_planes(
        self, z: Float[Array, "2 plane"], y: Float[Array, "2 view radial"], x: Float[Array, "2 view radial"]
    ) -> Float[Array, "tof plane view radial"]:
        """The scatter of the same transaxial lines in each plane, which one matrix product gives."""
        taps, ring_shares = materialise(lambda: (self._pair_taps(y, x), self._ring_shares(z)))
        obliquity = materialise(lambda: self._obliquity(z[:, :, None, None], y[:, None], x[:, None]))
        nodes = self.pairs.reshape(len(self.pairs), -1, ring_shares.shape[1])
        by_rings = jax.lax.map(lambda rows: weighted_rows(rows, taps), nodes)
        if self.tof is not None and len(nodes) != self.tof.bins:
            by_rings = jnp.tensordot(self._node_shares().astype(nodes.dtype), by_rings, 1, precision=_EXACT)

        def in_tof_bin(by_rings: Float[Array, "view radial rings"]) -> Float[Array, "plane view radial"]:
            return (
                jnp.maximum(jnp.einsum("pq,vrq->pvr", ring_shares, by_rings, precision=_EXACT), 0) * obliquity
            )

        return jax.lax.map(in_tof_bin, by_rings)

    def _node_shares(self) -> Float[np.ndarray, "tof node"]:
        last = len(self.pairs) - 1
        place = np.linspace(0, last, 1 if self.tof is None else self.tof.bins)
        return np.maximum(1 - np.abs(place[:, None] - np.arange(last + 1)), 0)

    def _pair_taps(self, y: Float[Array, "2 *at"], x: Float[Array, "2 *at"]) -> list[Tap]:
        crystals = self.cylinder.crystals_per_ring
        place = jnp.arctan2(x, -y).astype(self.pairs.dtype) * (crystals / (2 * math.pi))
        whole, neighbours = jnp.floor(place), []
        part = place - whole
        for step, (a, b, c, d) in enumerate(_CUBIC.T.tolist(), -1):
            share = a + part * (b + part * (c + part * d))
            neighbours.append(((whole.astype(jnp.int32) + step) % crystals, share))
        return [(i[0] * crystals + j[1], u[0] * v[1]) for i, u in neighbours for j, v in neighbours]

    def _ring_shares(self, z: Float[Array, "2 line"]) -> Float[Array, "line rings"]:
        ring_z, dtype = np.array(self.cylinder.ring_z_mm), self.pairs.dtype
        if len(ring_z) == 1:
            return jnp.ones((z.shape[1], 1), dtype)
        # With a span, a line may end beyond the last ring, although none of its pairs does.
        z, knots = z.astype(dtype).clip(float(ring_z[0]), float(ring_z[-1])), jnp.asarray(ring_z[:-1], dtype)
        piece = (z[..., None] >= knots[None, None, 1:]).sum(axis=-1)
        a, b, c, d = jnp.asarray(CubicSpline(ring_z, np.eye(len(ring_z))).c, dtype)[:, piece]
        beyond = (z - knots[piece])[..., None]
        start, end = materialise(lambda: d + beyond * (c + beyond * (b + beyond * a)))
        return (start[:, :, None] * end[:, None]).reshape(len(start), -1)

    def _obliquity(self, z: Array, y: Array, x: Array) -> Array:
        """One over the cosine to the fourth power of a line's slope, by which its unscattered pairs fall."""
        shortest = _SHORTEST_CHORD * self.cylinder.radius_mm
        chord_squared = jnp.maximum((y[1] - y[0]) ** 2 + (x[1] - x[0]) ** 2, shortest**2)
        return ((1 + (z[1] - z[0]) ** 2 / chord_squared) ** 2).astype(self.pairs.dtype)
