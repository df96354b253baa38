"""Stage three of the sinogram projector, for time of flight: from a line's activity profile to its bins.

Stage two leaves each profile on evenly spaced nodes, spread by a quadratic B-spline. That adds the same
variance wherever the activity lies, so a kernel narrowed by as much gives the right bins from few nodes.
"""

import math
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxpet._module import Module
from jaxpet.geometry import TOF
from jaxpet.operators.frozen import freeze
from jaxpet.operators.rows import TAPS, clamp, even_parts, materialise, take_rows, total
from jaxpet.projectors.knots import Windows, window_rows

KNOTS_PER_NODE = 3
_MOST_NODES = 16
# The kernel is cut where 6e-5 of it remains.
_SIGMAS = 4.0
# The nodes' greatest spacing, in sigmas of the kernel as a bin widens it, at which they still resolve it.
_RESOLVING_SPACING = 0.65
# The same in the kernel's own sigmas. The spline then takes a sixth of its variance, and leaves the rest.
_NARROWING_SPACING = 0.8


def node_spacing_mm(tof: TOF) -> float:
    """Fine enough for the kernel as widened by a bin, and for a narrowed kernel to remain."""
    widened_mm = math.sqrt(tof.sigma_mm**2 + tof.bin_mm**2 / 12)
    return min(_RESOLVING_SPACING * widened_mm, _NARROWING_SPACING * tof.sigma_mm)


class TofNodes(Module):
    """Planes of the same slope have lines of one length, so they form a family that shares its kernel."""

    fractions: Float[Array, "window node"]  # from the line's midpoint
    spread: Float[Array, ""]  # the variance that knots and nodes add, in squared fractions of a line
    delta_z_mm: Float[Array, " family"]
    family: Int[Array, " plane"]
    tof: TOF = eqx.field(static=True)

    @classmethod
    def plan(
        cls,
        tof: TOF,
        knots: Float[np.ndarray, " knot"],
        longest_mm: float,
        delta_z_mm: Float[np.ndarray, " plane"],
        depth: int,
    ) -> tuple["TofNodes", Windows, int, Float[np.ndarray, "node knot"]]:
        """The nodes, their windows, the knot that those begin on, and how nodes share a window's knots."""
        knot_spacing = knots[1] - knots[0]
        # A whole number of knots to a node makes the spline's moments exact on them.
        per_node = max(1, math.floor(node_spacing_mm(tof) / longest_mm / knot_spacing + 1e-6))
        most = max(TAPS, window_rows() // max(len(delta_z_mm), per_node * depth))
        count, nodes = even_parts(math.ceil((len(knots) - 1) / per_node) + 2, min(most, _MOST_NODES))
        windows = Windows(count, (nodes + 2) * per_node - 1, nodes * per_node)
        distance = np.abs((np.arange(windows.size) + 1) / per_node - np.arange(nodes)[:, None] - 1.5)
        shares = np.where(distance < 0.5, 0.75 - distance**2, np.maximum(0, 1.5 - distance) ** 2 / 2)

        # Slopes that differ by this little move no bin by more than a thousandth of the kernel's width.
        _, family = np.unique(np.round(np.abs(delta_z_mm) / (0.004 * tof.sigma_mm)), return_inverse=True)
        spacing = per_node * knot_spacing
        arrays = (
            knots[0] + spacing * (np.arange(count * nodes).reshape(count, nodes) - 0.5) - 0.5,
            np.array(spacing**2 / 4 + knot_spacing**2 / 6),
            np.bincount(family, np.abs(delta_z_mm)) / np.bincount(family),
            family.astype(np.int32),
        )
        return cls(*freeze(arrays), tof=tof), windows, 1 - 2 * per_node, shares

    def forward(
        self,
        window: Int[Array, ""],
        length_mm: Float[Array, " lane"],
        profile: Float[Array, "node plane lane"],
        onto: Float[Array, "plane bin lane"],
    ) -> Float[Array, "plane bin lane"]:
        weights = self._weights(window, length_mm, jnp.arange(self.tof.bins + 1), bin_axis=2)
        return onto + self._contract(weights, lambda node: profile[node])

    def adjoint(
        self, window: Int[Array, ""], length_mm: Float[Array, " lane"], bins: Float[Array, "plane bin lane"]
    ) -> Float[Array, "plane node lane"]:
        count = self.tof.bins
        longest_mm = jnp.hypot(length_mm.max(), self.delta_z_mm.max())
        reached_mm = self.fractions[window][None] * jnp.stack([length_mm.min(), longest_mm])[:, None]
        low, high = (
            (count / 2 + mm / self.tof.bin_mm).clip(0, count).astype(jnp.int32)
            for mm in (
                reached_mm.min() - _SIGMAS * self.tof.sigma_mm,
                reached_mm.max() + _SIGMAS * self.tof.sigma_mm,
            )
        )
        group = min(count, TAPS)

        def group_sum(index: Array) -> Array:
            first = low + group * index
            edges = jnp.minimum(first + jnp.arange(group + 1), count)
            weights = self._weights(window, length_mm, edges, bin_axis=1)
            return self._contract(weights, lambda i: bins[:, jnp.minimum(first + i, count - 1)])

        groups = (jnp.minimum(high, count - 1) - low) // group + 1
        return jax.lax.fori_loop(1, groups, lambda i, so_far: so_far + group_sum(i), group_sum(jnp.int32(0)))

    def _weights(
        self, window: Array, length_mm: Array, edges: Int[Array, " edge"], bin_axis: int
    ) -> Float[Array, "family old new lane"]:
        """Each node's share for the bins between `edges`."""

        def kernel() -> tuple[Array, Array, Array]:
            length = jnp.sqrt(length_mm[None] ** 2 + self.delta_z_mm[:, None] ** 2)[:, None, None]
            per_mm = jax.lax.rsqrt(2 * (self.tof.sigma_mm**2 - self.spread * length**2))
            return length, per_mm, (edges.astype(length.dtype) - self.tof.bins / 2) * self.tof.bin_mm

        length, per_mm, edges_mm = materialise(kernel)
        edges_mm = jnp.expand_dims(edges_mm, (0, 3 - bin_axis, 3))
        fractions, cut = jnp.expand_dims(self.fractions[window], (0, bin_axis, 3)), _SIGMAS / math.sqrt(2)
        cumulative = materialise(
            lambda: jax.lax.erf(clamp((edges_mm - fractions * length) * per_mm, -cut, cut))
        )
        return materialise(lambda: jnp.maximum(0, jnp.diff(cumulative, axis=bin_axis)) / 2)

    def _contract(
        self,
        weights: Float[Array, "family old new lane"],
        values: Callable[[int], Float[Array, "plane lane"]],
    ) -> Float[Array, "plane new lane"]:
        return total(
            take_rows(weights[:, i], self.family) * values(i)[:, None] for i in range(weights.shape[1])
        )
