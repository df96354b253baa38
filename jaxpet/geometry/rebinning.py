"""From a scan's counts to line integrals along evenly spaced parallel lines, one sinogram for each slice."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxpet._arithmetic import ratio
from jaxpet._checks import whole_number
from jaxpet.geometry.grid import ImageGrid
from jaxpet.geometry.parallel import ParallelBeam
from jaxpet.geometry.sinogram import SinogramGeometry

Bins = Float[Array, "#tof #plane #view #radial"]
Sinograms = Float[Array, "slice view radial"]


class Rebinning(NamedTuple):
    """Single-slice rebinning (Daube-Witherspoon and Muehllehner, J. Nucl. Med. 28, 1987) and arc correction.

    Bin `(v, r)` of the result is the line `x cos(angles[v]) + y sin(angles[v]) = first_mm + r * bin_mm`.
    """

    planes: Int[Array, " used"]
    slice_weights: Float[Array, "slice used"]
    climb_mm: Float[Array, " used"]
    length_mm: Float[Array, "view radial"]
    # Where each new bin lies among the old ones, along one axis after the other. Radial positions count
    # a border of zeros.
    view_positions: Float[Array, "view radial"]
    radial_positions: Float[Array, "view radial"]
    angles: Float[Array, " view"]
    angle_weights: Float[Array, " view"]
    first_mm: Float[Array, ""]
    bin_mm: Float[Array, ""]

    @classmethod
    def of(
        cls, geometry: ParallelBeam | SinogramGeometry, grid: ImageGrid, max_ring_difference: int
    ) -> "Rebinning":
        limit = whole_number("max_ring_difference", max_ring_difference, 0)
        if isinstance(geometry, ParallelBeam):
            axial, ends = (np.zeros(1, int), np.ones((1, 1)), np.zeros(1)), geometry.endpoints()
        else:
            axial, ends = _axial_tables(geometry, grid, limit), geometry.transaxial_endpoints()
        return cls(*map(jnp.asarray, (*axial, *_transaxial_tables(*ends))))

    def astype(self, dtype: Any) -> "Rebinning":
        return Rebinning(self.planes, *(table.astype(dtype) for table in self[1:]))

    def __call__(self, counts: Bins, factors: Bins, background: Bins) -> Sinograms:
        """Correct and rebin. Factors and background may have axes of length 1."""
        counts, factors, background = (
            values if values.shape[1] == 1 else values[:, self.planes]
            for values in (counts, factors, background)
        )
        # A line counts in proportion to its sensitivity, and not at all if one of its TOF bins is dead.
        weights = factors.min(axis=0)
        trues = ((counts - background) * ratio(weights[None], factors)).sum(axis=0)
        trues /= jnp.sqrt(1 + (self.climb_mm[:, None, None] / self.length_mm[None]) ** 2)
        trues, weights = (
            jnp.tensordot(self.slice_weights, values, 1, precision="highest")
            for values in jnp.broadcast_arrays(trues, weights)
        )
        live = weights > 0
        sinograms = _filled(ratio(trues, weights), live, axis=2)
        sinograms = _filled(sinograms, live.any(axis=2, keepdims=True), axis=1)
        bordered = jnp.pad(_sampled(sinograms, self.view_positions, axis=1), ((0, 0), (0, 0), (1, 1)))
        return _sampled(bordered, self.radial_positions, axis=2)


def _filled(values: Sinograms, live: Bool[Array, "_ _ _"], axis: int) -> Sinograms:
    """Bridge dead bins with a straight line between the nearest live ones, or the nearest one at an end."""
    size = live.shape[axis]
    index = jax.lax.broadcasted_iota(jnp.int32, live.shape, axis)
    low = jax.lax.cummax(jnp.where(live, index, -1), axis)
    high = jax.lax.cummin(jnp.where(live, index, size), axis, reverse=True)
    low, high = jnp.where(low < 0, high, low), jnp.where(high == size, low, high)
    fraction = (index - low).astype(values.dtype) / jnp.maximum(high - low, 1).astype(values.dtype)
    return _between(values, low, high, fraction, axis)


def _sampled(values: Sinograms, positions: Float[Array, "view radial"], axis: int) -> Sinograms:
    low = jnp.floor(positions)[None]
    return _between(values, low.astype(jnp.int32), low.astype(jnp.int32) + 1, positions[None] - low, axis)


def _between(values: Sinograms, low: Array, high: Array, fraction: Array, axis: int) -> Sinograms:
    below, above = (jnp.take_along_axis(values, index.clip(0), axis, mode="clip") for index in (low, high))
    return below + fraction * (above - below)


def _axial_tables(geometry: SinogramGeometry, grid: ImageGrid, limit: int) -> tuple[np.ndarray, ...]:
    """The planes to use, how much of each lies in each slice, and how far their lines climb."""
    start_ring, end_ring = geometry.ring_pairs()
    difference = np.abs(start_ring - end_ring)
    planes = np.flatnonzero(difference <= max(limit, difference.min()))
    start, end = (z[planes] for z in geometry.axial_endpoints())

    # Each plane stands for a slab as thick as the step between midpoints.
    steps = np.diff(np.unique((start_ring + end_ring)[planes] / 2))
    side = grid.voxel_mm[0]
    thickness = steps.min() * np.median(np.diff(geometry.scanner.ring_z_mm)) if steps.size else side
    distance = np.abs(grid.axes_mm()[0][:, None] - (start + end) / 2)
    overlap = np.clip(((side + thickness) / 2 - distance) / min(side, thickness), 0, 1).round(6)
    # A slice in a gap between rings takes the nearest planes.
    nearest = np.isclose(distance, distance.min(axis=1, keepdims=True))
    return planes, np.where(overlap.any(axis=1, keepdims=True), overlap, nearest), end - start


def _transaxial_tables(start: np.ndarray, end: np.ndarray) -> tuple[np.ndarray, ...]:
    """The rest of `Rebinning`'s fields. Angles and offsets may run either way, as the crystals do."""
    (along_y, along_x), (y, x) = np.moveaxis(start - end, -1, 0), np.moveaxis(start, -1, 0)
    angle = np.unwrap(np.unwrap(np.arctan2(-along_x, along_y), axis=1), axis=0)
    offset = x * np.cos(angle) + y * np.sin(angle)
    views, bins = angle.shape

    angles = angle.mean(axis=1)
    view_positions = np.stack([_positions(angles, column) for column in angle.T], axis=1)
    offset = np.stack(
        [
            np.interp(at, np.arange(views), column)
            for at, column in zip(view_positions.T, offset.T, strict=True)
        ],
        axis=1,
    )
    # The bins keep their number and their central width, so the even ones cover all of the uneven ones.
    profile, middle = offset.mean(axis=0), bins // 2
    bin_mm = np.gradient(profile)[middle]
    offsets = profile[middle] + bin_mm * (np.arange(bins) - middle)
    bordered = np.pad(offset, ((0, 0), (1, 1)), "reflect", reflect_type="odd")
    radial_positions = np.stack([_positions(offsets, row) for row in bordered])

    steps = np.abs(np.diff(angles))
    gaps = np.append(steps, np.pi - steps.sum())
    weights = (gaps + np.roll(gaps, 1)) / 2
    return np.hypot(along_y, along_x), view_positions, radial_positions, angles, weights, offsets[0], bin_mm


def _positions(wanted: np.ndarray, given: np.ndarray) -> np.ndarray:
    """Fractional indices into `given`, which stop at its ends."""
    order = np.argsort(given)
    return np.interp(wanted, given[order], order)
