"""The legs of a scattered pair's path: from each scatter point to each detector.

Points stand in columns along z, and so do detectors. All legs between two columns share their path in the
plane, so whole columns of the image are sampled once, and one matrix product then follows each leg through z.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxpet.geometry import ImageGrid
from jaxpet.geometry.resampling import resample
from jaxpet.operators.rows import TAPS, as_index, clamp, materialise, weighted_rows
from jaxpet.physics.scatter.coarse import coarser

PerLeg = Float[Array, "crystal ring point"]
# The real and imaginary parts, kept apart because XLA does not vectorise complex numbers.
Spectrum = Float[Array, "frequency 2 crystal ring point"]

_EXACT = jax.lax.Precision.HIGHEST


class LegLayout(NamedTuple):
    """Where the detectors and the points of a column are, and where along a leg images are sampled."""

    crystal_yx: Float[Array, "crystal 2"]
    ring_z: Float[Array, " ring"]
    level_z: Float[Array, " level"]
    fractions: Float[Array, " sample"]


class Sampler(NamedTuple):
    """An image, ready to be read along legs."""

    columns: Float[Array, "y x z"]
    z_shares: Float[Array, "sample z ring level"]
    grid: ImageGrid

    @classmethod
    def of(
        cls, image: Float[Array, "z y x"], grid: ImageGrid, voxel_mm: float, layout: LegLayout
    ) -> "Sampler":
        coarse = coarser(grid, voxel_mm)
        columns = jnp.pad(jnp.moveaxis(resample(image, grid, coarse), 0, -1), ((1, 2), (1, 2), (0, 0)))
        along, level_z = layout.fractions[:, None, None], layout.level_z[None, None]
        z = level_z + along * (layout.ring_z[None, :, None] - level_z)
        slices = jnp.asarray(coarse.axes_mm()[0], image.dtype)[None, :, None, None]
        return cls(columns, jnp.maximum(1 - jnp.abs(z[:, None] - slices) / coarse.voxel_mm[0], 0), coarse)

    def means(self, yx: Float[Array, "crystal column sample 2"]) -> PerLeg:
        """The image's mean along each leg."""
        sums = jnp.einsum("ncsz,szrl->nrcl", self._columns_at(yx), self.z_shares, precision=_EXACT)
        return materialise(lambda: sums.reshape(*sums.shape[:2], -1) / len(self.z_shares))

    def profiles(
        self, yx: Float[Array, "crystal column sample 2"]
    ) -> Float[Array, "sample crystal ring point"]:
        """The terms of those means, from the point to the detector."""
        terms = jnp.einsum("ncsz,szrl->snrcl", self._columns_at(yx), self.z_shares, precision=_EXACT)
        return materialise(lambda: terms.reshape(*terms.shape[:3], -1) / len(self.z_shares))

    def _columns_at(self, yx: Float[Array, "*at 2"]) -> Float[Array, "*at z"]:
        grid, width = self.grid, self.columns.shape[1]
        y, x = (
            clamp(
                (yx[..., axis - 1] - grid.origin_mm[axis]) / grid.voxel_mm[axis] + 1, 0, grid.shape[axis] + 1
            )
            for axis in (1, 2)
        )
        row, column = jnp.floor(y), jnp.floor(x)
        taps = materialise(
            lambda: [
                (as_index((row + j) * width + column + i), (1 - abs(row + j - y)) * (1 - abs(column + i - x)))
                for j, i in np.ndindex(2, 2)
            ]
        )
        return materialise(lambda: weighted_rows(self.columns.reshape(-1, grid.shape[0]), taps))


class Legs(NamedTuple):
    """What the scatter formula needs of each leg.

    Attributes:
        direction: The unit vector from the point to the detector, as `(z, y, x)`.
        solid_angle: That of a unit of the detector's area, seen from the point.
        depth: The integral of the attenuation at 511 keV.
        source: The pairs from this leg of which one photon reaches the detector and the other scatters at the
            point. With time of flight, their Fourier transform by the distance from the leg's middle.
        delay: With time of flight, the Fourier factor of a photon's travel along this leg.
    """

    direction: tuple[PerLeg, ...]
    solid_angle: PerLeg
    depth: PerLeg
    source: PerLeg | Spectrum
    delay: Spectrum | None


def trace_legs(
    activity: Sampler,
    mu: Sampler,
    layout: LegLayout,
    column_yx: Float[Array, "column 2"],
    cross_section: Float[Array, "column level"],
    frequencies: Float[Array, " frequency"] | None,
) -> Legs:
    """The legs from the points of some columns, each with its `mu` times its volume, to all detectors."""
    crystal_yx, (columns, levels) = layout.crystal_yx, cross_section.shape
    across = crystal_yx[:, None] - column_yx[None]
    yx = column_yx[None, :, None] + layout.fractions[None, None, :, None] * across[:, :, None]

    dz = jnp.tile(layout.ring_z[:, None] - layout.level_z[None], columns)[None]
    dy, dx = (jnp.repeat(across[:, None, :, axis], levels, axis=-1) for axis in (0, 1))
    length = jnp.sqrt(dz**2 + dy**2 + dx**2)
    outward = (crystal_yx / jnp.linalg.norm(crystal_yx, axis=1, keepdims=True))[:, :, None, None]
    solid_angle = (dy * outward[:, 0] + dx * outward[:, 1]) / length**3
    depth = length * mu.means(yx)
    weight = cross_section.reshape(1, 1, -1) * solid_angle * jnp.exp(-depth) * length

    if frequencies is None:
        source, delay = weight * activity.means(yx), None
    else:
        phase = frequencies[:, None, None, None] * length[None]
        source = weight[None, None] * _transform(activity.profiles(yx), phase)
        delay = jnp.stack([jnp.cos(phase / 2), jnp.sin(phase / 2)], axis=1)
    return materialise(
        lambda: Legs((dz / length, dy / length, dx / length), solid_angle, depth, source, delay)
    )


def _transform(profiles: Float[Array, "sample ..."], phase: Float[Array, "frequency ..."]) -> Spectrum:
    """The sum of `profiles * exp(1j * phase * (fraction - 1 / 2))`, by Horner's rule."""
    step = phase / len(profiles)
    turn = materialise(lambda: jnp.exp(1j * step))

    def add(total: Array, profile: Array) -> tuple[Array, None]:
        return total * turn + profile[None], None

    total = jax.lax.scan(add, jnp.zeros_like(turn), profiles, reverse=True, unroll=TAPS)[0]
    total *= jnp.exp(0.5j * (step - phase))
    return jnp.stack([total.real, total.imag], axis=1)
