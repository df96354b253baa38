"""Stage three of the sinogram projector, for time of flight: from a line's activity profile to its bins.

Stage two leaves each profile on evenly spaced nodes, spread by a quadratic B-spline. That adds the same
variance wherever the activity lies, so a kernel narrowed by as much gives the right bins from few nodes.
"""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jaxtyping import Array, Float, Int
from scipy.interpolate import BSpline

from jaxpet.geometry import TOF
from jaxpet.operators.rows import accumulate, even_parts, stored, take_rows, total

KNOTS_PER_NODE = 3
_MOST_TERMS = 48


def node_spacing_mm(tof: TOF) -> float:
    """Fine enough for the kernel as widened by a bin, and for a narrowed kernel to remain."""
    return min(0.65 * math.sqrt(tof.sigma_mm**2 + tof.bin_mm**2 / 12), 0.8 * tof.sigma_mm)


def tof_shares(edges_mm: Float[Array, "edge ..."], sigma_mm: Float[Array, "..."]) -> Float[Array, "bin ..."]:
    """The part of a centred Gaussian between each two edges."""
    cumulative = stored(lambda: jax.lax.erf(edges_mm / (math.sqrt(2) * sigma_mm)))
    return jnp.maximum(0, cumulative[1:] - cumulative[:-1]) / 2


class TofNodes(eqx.Module):
    """Planes that climb alike have lines of one length, so they form a family that shares its kernel."""

    fractions: Float[Array, " node"]  # from the line's midpoint
    spread: Float[Array, ""]  # the variance that knots and nodes add, in squared fractions of a line
    climb_mm: Float[Array, " family"]
    family: Int[Array, " plane"]
    tof: TOF = eqx.field(static=True)

    @classmethod
    def plan(
        cls,
        tof: TOF,
        knots: Float[np.ndarray, " knot"],
        longest_mm: float,
        climb_mm: Float[np.ndarray, " plane"],
        table: scipy.sparse.csr_array,
    ) -> tuple["TofNodes", scipy.sparse.csr_array]:
        """The nodes, and stage two's `table` with a row for each `(node, plane)`."""
        knot_spacing = knots[1] - knots[0]
        # A whole number of knots to a node makes the spline's moments exact on them.
        spacing = knot_spacing * max(1, math.floor(node_spacing_mm(tof) / longest_mm / knot_spacing + 1e-6))
        count = math.ceil((knots[-1] - knots[0]) / spacing + 1e-6) + 2
        breaks = knots[0] + spacing * (np.arange(count + 3) - 2)
        sharing = scipy.sparse.csr_array(BSpline.design_matrix(knots, breaks, 2).T)
        sharing.data[sharing.data < 1e-12] = 0
        knot_of_column = np.arange(table.shape[1]) * len(knots) // table.shape[1]
        rows = scipy.sparse.vstack(
            [table.multiply(sharing[[node]][:, knot_of_column]) for node in range(count)], "csr"
        )
        rows.eliminate_zeros()

        # Climbs that differ by this little move no bin by more than a thousandth of the kernel's width.
        _, family = np.unique(np.round(np.abs(climb_mm) / (0.004 * tof.sigma_mm)), return_inverse=True)
        climbs = np.bincount(family, np.abs(climb_mm)) / np.bincount(family)
        arrays = (
            breaks[:count] + 1.5 * spacing - 0.5,
            np.array(spacing**2 / 4 + knot_spacing**2 / 6),
            climbs,
            family.astype(np.int32),
        )
        return cls(*jax.device_put(arrays), tof), rows

    def forward(
        self, length_mm: Float[Array, " lane"], profile: Float[Array, "node plane lane"]
    ) -> Float[Array, "bin plane lane"]:
        return self._contract(stored(lambda: jnp.transpose(self._weights(length_mm), (1, 2, 0, 3))), profile)

    def adjoint(
        self, length_mm: Float[Array, " lane"], bins: Float[Array, "bin plane lane"]
    ) -> Float[Array, "node plane lane"]:
        return self._contract(stored(lambda: jnp.transpose(self._weights(length_mm), (1, 0, 2, 3))), bins)

    def _weights(self, length_mm: Float[Array, " lane"]) -> Float[Array, "bin family node lane"]:
        length = jnp.sqrt(length_mm[None] ** 2 + self.climb_mm[:, None] ** 2)[None, :, None]
        edges = (jnp.arange(self.tof.bins + 1, dtype=length.dtype) - self.tof.bins / 2) * self.tof.bin_mm
        sigma = jnp.sqrt(self.tof.sigma_mm**2 - self.spread * length**2)
        return tof_shares(edges[:, None, None, None] - self.fractions[None, None, :, None] * length, sigma)

    def _contract(
        self, weights: Float[Array, "family old new lane"], values: Float[Array, "old plane lane"]
    ) -> Float[Array, "new plane lane"]:
        families, old, new, lanes = weights.shape
        groups, group = even_parts(old, _MOST_TERMS)
        flat = weights.reshape(families * old, new, lanes)

        def term(index: Array) -> Array:
            clipped = jnp.minimum(index, old - 1)
            product = take_rows(flat, self.family * old + clipped) * values[clipped][:, None]
            return product if groups * group == old else jnp.where(index < old, product, 0)

        return accumulate(lambda g: total(term(g * group + i) for i in range(group)), groups).swapaxes(0, 1)
