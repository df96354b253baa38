"""Where the line of each sinogram bin meets the detectors."""

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxpet._module import Module
from jaxpet.geometry import SinogramGeometry

# z, y and x, each with the start and the end along its first axis. They broadcast against each other.
Ends = tuple[Float[Array, "2 ..."], Float[Array, "2 ..."], Float[Array, "2 ..."]]


class StackedEnds(Module):
    """In a stack of like rings, z depends only on a bin's plane, and y and x only on its view and offset."""

    z_mm: Float[Array, "2 plane"]
    y_mm: Float[Array, "2 view radial"]
    x_mm: Float[Array, "2 view radial"]

    def at(self, plane: Int[Array, "..."], view: Int[Array, "..."], radial: Int[Array, "..."]) -> Ends:
        return self.z_mm[:, plane], self.y_mm[:, view, radial], self.x_mm[:, view, radial]


class CrystalEnds(Module):
    """In any other scanner, a bin joins two crystals."""

    crystals_mm: Float[Array, "3 ring crystal"]
    ring: Int[Array, "2 plane"]
    crystal: Int[Array, "2 view radial"]

    def at(self, plane: Int[Array, "..."], view: Int[Array, "..."], radial: Int[Array, "..."]) -> Ends:
        z, y, x = self.crystals_mm[:, self.ring[:, plane], self.crystal[:, view, radial]]
        return z, y, x


def bin_ends(geometry: SinogramGeometry) -> StackedEnds | CrystalEnds:
    scanner = geometry.scanner
    with jax.ensure_compile_time_eval():
        if scanner.offsets is None:
            y, x = np.moveaxis(np.array(geometry.transaxial_endpoints()), -1, 0)
            return jax.device_put(StackedEnds(np.array(geometry.axial_endpoints()), y, x))  # pyright: ignore
        crystal = np.array(geometry.crystal_pairs(), np.min_scalar_type(scanner.crystals_per_ring))[:, :, 0]
        tables = np.moveaxis(scanner.crystals_mm(), -1, 0), np.array(geometry.ring_pairs(), int), crystal
        return CrystalEnds(*jax.device_put(tables))
