"""Stage two of the sinogram projector: how many knots a geometry needs, and the table from knots to planes.

At a given fraction of the way from start to end, every line of a plane has the same z. So one sparse
matrix interpolates in z and sums over knots for all lines.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy.sparse
from jaxtyping import Float

from jaxpet.operators.rows import block_elements, even_parts

# Relative L2 errors against Joseph's method that the number of knots aims for, with a margin below
# the documented 2e-2 and 1e-3.
_POINT_ERROR = 1.5e-2
_NOISE_ERROR = 6e-4
# A point's squared relative error is `m^3` over this, for knots `m` voxels apart in z.
_TENT_DIVISOR = 10
# The share of that which an image of noise shows in one step.
_NOISE_SHARE = 0.2
# Lines may meet a grid of one voxel at their midpoints alone, yet knots need a spacing.
_LEAST_REACH = 1e-3


def knots_per_line(delta_z: Float[np.ndarray, " plane"], steps: float) -> float:
    """The knots over a whole line for planes that cross `delta_z` slices, with `steps` in a typical bin.

    A voxel's weight along a line is a tent, and knots `m` voxels apart in z cut its three corners: that
    leaves a relative error of `sqrt(m^3 / 10)`. A point may lie on any slope. Noise meets all planes, and
    its error averages over the steps.
    """
    slopes = np.linspace(0, 1, 101)
    spread = np.interp(slopes, np.linspace(0, 1, len(delta_z)), np.sort(np.abs(delta_z))) ** 3
    worst = max(spread.mean(), spread[-1] / 4)
    for_points = worst / _TENT_DIVISOR / _POINT_ERROR**2
    for_noise = spread.mean() / _TENT_DIVISOR * _NOISE_SHARE / steps / _NOISE_ERROR**2
    return max(for_points, for_noise) ** (1 / 3)


def place_knots(first: float, last: float, per_line: float) -> Float[np.ndarray, " knot"]:
    """Even fractions of a line that cover `first` to `last`.

    One lies at the midpoint, where all planes through a central voxel have their corners.
    """
    per_line = max(per_line, 1 / max(abs(first - 0.5), abs(last - 0.5), _LEAST_REACH))
    low = math.floor((first - 0.5) * per_line)
    return 0.5 + np.arange(low, max(low + 1, math.ceil((last - 0.5) * per_line)) + 1) / per_line


class Windows(NamedTuple):
    """Runs of `size` knots that begin `stride` apart. The stages work on one at a time, to stay in cache."""

    number: int
    size: int
    stride: int

    @classmethod
    def covering(cls, knots: int, depth: int) -> "Windows":
        count, size = even_parts(knots, max(8, window_rows() // depth))
        return cls(count, size, size)


def window_rows() -> int:
    """How many rows of lanes a stage should make at once."""
    return block_elements() // 32


def axial_table(
    start: Float[np.ndarray, " plane"],
    end: Float[np.ndarray, " plane"],
    knots: Float[np.ndarray, " knot"],
    shares: Float[np.ndarray, "sum knot"],
    slices: int,
    depth: int,
) -> scipy.sparse.csr_array:
    """The matrix from `(knot, depth)` to `(sum, plane)`, where each sum takes its `shares` of the knots.

    The planes' ends are in voxel numbers, and columns are padded from `slices` to `depth`.
    """
    knot = np.argsort(shares == 0, kind="stable")[:, None, : np.count_nonzero(shares, axis=1).max()]
    share = np.take_along_axis(shares[:, None], knot, 2)[..., None]
    # Rounding must not let a plane through a slice's centre touch the next slice.
    z = np.round(start[:, None] + (end - start)[:, None] * knots[knot], 9)[..., None]
    near = np.floor(z).astype(np.int32) + np.arange(2, dtype=np.int32)
    weight = np.where((near >= 0) & (near < slices), (1 - np.abs(z - near)) * share, 0)
    column = near.clip(0, slices - 1) + depth * knot.astype(np.int32)[..., None]
    first_entry = np.arange(len(shares) * len(start) + 1) * 2 * knot.shape[-1]
    table = scipy.sparse.csr_array(
        (weight.ravel(), column.ravel(), first_entry), (len(start) * len(shares), len(knots) * depth)
    )
    table.eliminate_zeros()
    return table
