"""Setting up the sinogram projector for a geometry and a grid: one function for each of its stages.

    image --1--> sums at knots --2--> planes                    without time of flight
    image --1--> sums at knots --2--> nodes --3--> TOF bins     with it

Stage one steps along each transaxial line once, for whole z columns, and shares each step between the two
nearest knots, which lie at even fractions of every line. Stage two interpolates in z for each plane.
"""

import math
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float

from jaxpet.geometry import TOF, ImageGrid, ParallelBeam, SinogramGeometry
from jaxpet.geometry.field_of_view import FieldOfView
from jaxpet.operators.frozen import freeze
from jaxpet.operators.rows import VECTOR
from jaxpet.operators.sparse import SparseRows
from jaxpet.projectors.bin_lines import BinProjector
from jaxpet.projectors.knots import Windows, axial_table, knots_per_line, place_knots
from jaxpet.projectors.pixel_driven import lines_per_pixel
from jaxpet.projectors.sinogram import SinogramProjector, SteepBins
from jaxpet.projectors.sinogram_kernels import SinogramKernels, SinogramTables
from jaxpet.projectors.steps import Stepper, Steps
from jaxpet.projectors.tof_nodes import KNOTS_PER_NODE, TofNodes, node_spacing_mm

Geometry = ParallelBeam | SinogramGeometry

# A z, in voxel numbers, that is too far from the first slice to take any of it.
_OUTSIDE_IMAGE = -2


def plan_sinogram(geometry: Geometry, grid: ImageGrid) -> SinogramProjector:
    """Work out every table on the host, in float64."""
    lines, planes = _Transaxial.of(geometry, grid), _Planes.of(geometry, grid)
    steep, is_shared = _steep_bins(geometry, grid, lines, planes)
    knots = _plan_knots(lines, planes, is_shared, geometry.tof)
    stepper, steps = _plan_steps(lines, knots)
    to_planes, from_planes = _axial_matrices(planes, is_shared, knots)
    per_pixel = (
        lines_per_pixel(steps) if isinstance(geometry, ParallelBeam) and geometry.tof is None else None
    )
    return SinogramProjector(
        SinogramTables(freeze(steps), to_planes, from_planes, freeze(planes.delta_z_mm), knots.nodes),
        steep,
        SinogramKernels(stepper, knots.windows, planes.slices, planes.depth, per_pixel),
        grid,
        leading_shape=geometry.shape[:-2],
        margins=(lines.kept.start, lines.hits.shape[1] - lines.kept.stop),
        fov=FieldOfView.of(geometry),
    )


class _Transaxial(NamedTuple):
    """The lines of one plane, seen along z, and the first and last step of each that touch the image."""

    steps: Steps
    image_shape: tuple[int, int]
    first: Float[np.ndarray, "view radial"]
    last: Float[np.ndarray, "view radial"]
    travel_mm: Float[np.ndarray, "view radial"]  # along x or y, whichever is more

    @classmethod
    def of(cls, geometry: Geometry, grid: ImageGrid) -> "_Transaxial":
        if isinstance(geometry, ParallelBeam):
            corner = np.abs(grid.center_mm) + np.array(grid.size_mm) / 2 + 2 * np.array(grid.voxel_mm)
            start, end = geometry.endpoints(float(np.linalg.norm(corner)))
        else:
            start, end = geometry.transaxial_endpoints()
        steps = Steps.of(start, end, grid, one_axis_per_view=isinstance(geometry, ParallelBeam))
        shape = (grid.shape[-2], grid.shape[-1])
        lines = cls(steps, shape, *steps.span(shape), np.abs(end - start).max(axis=-1))
        if not lines.hits.any():
            raise ValueError(
                "No line of the geometry crosses the grid. Check its `center_mm` and `voxel_mm`."
            )
        return lines

    @property
    def hits(self) -> Bool[np.ndarray, "view radial"]:
        return self.first <= self.last

    @property
    def kept(self) -> slice:
        """The radial bins, without those at either side that miss the image in every view."""
        crossing = np.flatnonzero(self.hits.any(axis=0))
        return slice(int(crossing[0]), int(crossing[-1]) + 1)


class _Planes(NamedTuple):
    """Where each plane's lines start and end in z. A parallel beam is one plane through one slice."""

    ends: Float[np.ndarray, "2 plane"]  # in voxel numbers
    delta_z_mm: Float[np.ndarray, " plane"]
    slices: int

    @classmethod
    def of(cls, geometry: Geometry, grid: ImageGrid) -> "_Planes":
        if isinstance(geometry, ParallelBeam):
            return cls(np.zeros((2, 1)), np.zeros(1), 1)
        z_mm = np.array(geometry.axial_endpoints())
        return cls((z_mm - grid.origin_mm[0]) / grid.voxel_mm[0], z_mm[1] - z_mm[0], grid.shape[0])

    @property
    def depth(self) -> int:
        """The slices, padded for vector loops."""
        return self.slices if self.slices < VECTOR else math.ceil(self.slices / VECTOR) * VECTOR


class _Knots(NamedTuple):
    """What lies between the stages: the knots, and the sums that stage two makes of each window of them."""

    fractions: Float[np.ndarray, " knot"]  # of the way along a line
    windows: Windows
    weights: Float[np.ndarray, "sum knot_in_window"]  # one sum of all, or one for each TOF node
    nodes: TofNodes | None


def _steep_bins(
    geometry: Geometry, grid: ImageGrid, lines: _Transaxial, planes: _Planes
) -> tuple[SteepBins | None, Bool[np.ndarray, " plane"]]:
    """The bins that must step through z, line by line, and which planes the shared stages still serve.

    A line is steep if it travels further along z than along x or y.
    """
    travel_mm, delta_z_mm = (
        np.where(lines.hits, lines.travel_mm, np.inf).min(axis=0),
        np.abs(planes.delta_z_mm),
    )
    is_steep, radial = delta_z_mm > travel_mm.min(), np.flatnonzero(travel_mm < delta_z_mm.max())
    all_planes = np.ones_like(is_steep)
    if isinstance(geometry, ParallelBeam) or not is_steep.any():
        return None, all_planes
    steep_planes = np.flatnonzero(is_steep)
    indices = jax.device_put((steep_planes.astype(np.int32), (radial - lines.kept.start).astype(np.int32)))
    steep = SteepBins(BinProjector.of(geometry, grid, steep_planes, radial), *indices)
    covers_whole_planes = len(radial) == np.isfinite(travel_mm).sum()
    return steep, ~is_steep if covers_whole_planes and not is_steep.all() else all_planes


def _plan_knots(
    lines: _Transaxial, planes: _Planes, is_shared: Bool[np.ndarray, " plane"], tof: TOF | None
) -> _Knots:
    """As many knots as the planes' slopes and the TOF kernel need, and stage three's nodes."""
    if tof is None and not planes.delta_z_mm.any():
        return _Knots(np.array([0.5]), Windows(1, 1, 1), np.ones((1, 1)), None)
    steps = lines.steps
    longest_mm = math.hypot(steps.length_mm.max(), np.abs(planes.delta_z_mm).max())
    per_line = _knots_per_line(lines, np.diff(planes.ends, axis=0)[0, is_shared], longest_mm, tof)
    in_image = np.array(
        [(steps.knot + steps.knot_slope * end)[lines.hits] for end in (lines.first, lines.last)]
    )
    needed = place_knots(in_image.min(), in_image.max(), per_line)
    if tof is None:
        nodes, windows, first_knot = None, Windows.covering(len(needed), planes.depth), 0
        weights = np.ones((1, windows.size))
    else:
        nodes, windows, first_knot, weights = TofNodes.plan(
            tof, needed, longest_mm, planes.delta_z_mm, planes.depth
        )
    numbers = first_knot + np.arange(windows.number * windows.stride + windows.size)
    return _Knots(needed[0] + (needed[1] - needed[0]) * numbers, windows, weights, nodes)


def _knots_per_line(
    lines: _Transaxial, delta_z: Float[np.ndarray, " plane"], longest_mm: float, tof: TOF | None
) -> float:
    steps = float(np.median((lines.last - lines.first + 1)[lines.hits]))
    if tof is None:
        return knots_per_line(delta_z, steps)
    # Only the steps inside its kernel reach a bin.
    kernel_mm = math.hypot(2 * math.sqrt(math.pi) * tof.sigma_mm, tof.bin_mm)
    steps = max(1, min(steps, kernel_mm / float(np.median(lines.steps.step_mm))))
    nodes = longest_mm / node_spacing_mm(tof)
    return nodes * max(KNOTS_PER_NODE, math.ceil(knots_per_line(delta_z, steps) / nodes))


def _plan_steps(lines: _Transaxial, knots: _Knots) -> tuple[Stepper, Steps]:
    """Stage one: each line that is kept, clipped to the image, with its steps placed among the knots."""
    steps, steps_per_knot = lines.steps, max(lines.image_shape)
    if len(knots.fractions) > 1:
        first, spacing = knots.fractions[0], knots.fractions[1] - knots.fractions[0]
        steps = steps._replace(knot=(steps.knot - first) / spacing, knot_slope=steps.knot_slope / spacing)
        steps_per_knot = min(steps_per_knot, math.ceil(2 / np.abs(steps.knot_slope[lines.hits]).min()))
    ends_inside = ((lines.first < steps.low + 0.5) | (lines.last > steps.high - 0.5))[lines.hits].any()
    low, high = np.maximum(steps.low, lines.first - 0.5), np.minimum(steps.high, lines.last + 0.5)
    steps, kept = steps._replace(low=low, high=np.maximum(low, high)), lines.kept
    stepper = Stepper(lines.image_shape, knots.windows.size, steps_per_knot, bool(ends_inside))
    return stepper, jax.tree.map(lambda values: values[:, kept], steps)


def _axial_matrices(
    planes: _Planes, is_shared: Bool[np.ndarray, " plane"], knots: _Knots
) -> tuple[SparseRows, SparseRows] | tuple[None, None]:
    """Stage two, forward and back, with a matrix for each window. One plane in its own slice needs none."""
    start, end = np.where(is_shared, planes.ends, _OUTSIDE_IMAGE)
    count, size, stride = knots.windows
    matrices = [
        axial_table(
            start, end, knots.fractions[first : first + size], knots.weights, planes.slices, planes.depth
        )
        for first in range(0, count * stride, stride)
    ]
    if matrices[0].shape == (1, 1) and matrices[0].sum() == 1:
        return None, None
    # Going back, stage three leaves the nodes of each plane together.
    by_plane = np.arange(len(knots.weights) * len(start)).reshape(len(knots.weights), -1).T.ravel()
    return SparseRows.of(*matrices), SparseRows.of(*(matrix[by_plane].T for matrix in matrices))
