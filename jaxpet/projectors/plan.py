"""Setting up the sinogram projector for a geometry and a grid."""

import math

import jax
import numpy as np
from jaxtyping import Float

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


def plan_sinogram(geometry: ParallelBeam | SinogramGeometry, grid: ImageGrid) -> SinogramProjector:
    shape, tof = (grid.shape[-2], grid.shape[-1]), geometry.tof
    if isinstance(geometry, ParallelBeam):
        corner = np.abs(grid.center_mm) + np.array(grid.size_mm) / 2 + 2 * np.array(grid.voxel_mm)
        start, end = geometry.endpoints(float(np.linalg.norm(corner)))
        slices, z_mm, z = 1, np.zeros((2, 1)), np.zeros((2, 1))
    else:
        (start, end), z_mm = geometry.transaxial_endpoints(), np.array(geometry.axial_endpoints())
        slices, z = grid.shape[0], (z_mm - grid.origin_mm[0]) / grid.voxel_mm[0]

    lines = Steps.of(start, end, grid, one_axis_per_view=isinstance(geometry, ParallelBeam))
    first, last = lines.span(shape)
    hits = first <= last
    if not hits.any():
        raise ValueError("No line of the geometry crosses the grid. Check its `center_mm` and `voxel_mm`.")
    crossing = np.flatnonzero(hits.any(axis=0))
    kept = slice(int(crossing[0]), int(crossing[-1]) + 1)

    # A line is steep if it climbs further than it travels along x or y.
    climb_mm, steep = z_mm[1] - z_mm[0], None
    travel_mm = np.where(hits, np.abs(end - start).max(axis=-1), np.inf).min(axis=0)
    planes, radial = (
        np.flatnonzero(np.abs(climb_mm) > travel_mm.min()),
        np.flatnonzero(travel_mm < np.abs(climb_mm).max()),
    )
    if isinstance(geometry, SinogramGeometry) and len(planes):
        indices = jax.device_put((planes.astype(np.int32), (radial - kept.start).astype(np.int32)))
        steep = SteepBins(BinProjector.of(geometry, grid, planes, radial), *indices)
    is_shared = np.ones(len(climb_mm), bool)
    if len(radial) == len(crossing) and len(planes) < len(climb_mm):
        is_shared[planes] = False

    depth = slices if slices < VECTOR else math.ceil(slices / VECTOR) * VECTOR
    knots, windows, shares = np.array([0.5]), Windows(1, 1, 1), np.ones((1, 1))
    reach, nodes = max(shape), None
    if tof is not None or climb_mm.any():
        longest_mm = math.hypot(lines.length_mm.max(), np.abs(climb_mm).max())
        steps, step_mm = float(np.median((last - first + 1)[hits])), float(np.median(lines.step_mm))
        per_line = _knots_per_line(np.diff(z, axis=0)[0, is_shared], steps, step_mm, longest_mm, tof)
        fractions = np.array([(lines.knot + lines.knot_slope * step)[hits] for step in (first, last)])
        knots = place_knots(fractions.min(), fractions.max(), per_line)
        if tof is None:
            windows, first_knot = Windows.covering(len(knots), depth), 0
            shares = np.ones((1, windows.size))
        else:
            nodes, windows, first_knot, shares = TofNodes.plan(tof, knots, longest_mm, climb_mm, depth)
        spacing = knots[1] - knots[0]
        knots = knots[0] + spacing * (first_knot + np.arange(windows.number * windows.stride + windows.size))
        lines = lines._replace(knot=(lines.knot - knots[0]) / spacing, knot_slope=lines.knot_slope / spacing)
        reach = min(reach, math.ceil(2 / np.abs(lines.knot_slope[hits]).min()))

    start_z, end_z = np.where(is_shared, z, -2)
    tables = [
        axial_table(start_z, end_z, knots[w * windows.stride :][: windows.size], shares, slices, depth)
        for w in range(windows.number)
    ]
    to_planes = from_planes = None
    if tables[0].shape != (1, 1) or tables[0].sum() != 1:
        # Going back, stage three leaves the nodes of each plane together.
        by_plane = np.arange(len(shares) * len(climb_mm)).reshape(len(shares), -1).T.ravel()
        to_planes, from_planes = (
            SparseRows.of(*tables),
            SparseRows.of(*(table[by_plane].T for table in tables)),
        )

    ends_inside = bool(((first < lines.low + 0.5) | (last > lines.high - 0.5))[hits].any())
    low, high = np.maximum(lines.low, first - 0.5), np.minimum(lines.high, last + 0.5)
    lines = lines._replace(low=low, high=np.maximum(low, high))
    lines = jax.tree.map(lambda values: values[:, kept], lines)
    per_pixel = lines_per_pixel(lines) if isinstance(geometry, ParallelBeam) and tof is None else None
    return SinogramProjector(
        SinogramTables(freeze(lines), to_planes, from_planes, freeze(climb_mm), nodes),
        steep,
        SinogramKernels(Stepper(shape, windows.size, reach, ends_inside), windows, slices, depth, per_pixel),
        grid,
        geometry.shape[:-2],
        (kept.start, hits.shape[1] - kept.stop),
        FieldOfView.of(geometry),
    )


def _knots_per_line(
    climb: Float[np.ndarray, " plane"], steps: float, step_mm: float, longest_mm: float, tof: TOF | None
) -> float:
    if tof is None:
        return knots_per_line(climb, steps)
    # Only the steps inside its kernel reach a bin.
    in_kernel = math.hypot(2 * math.sqrt(math.pi) * tof.sigma_mm, tof.bin_mm) / step_mm
    nodes = longest_mm / node_spacing_mm(tof)
    return nodes * max(
        KNOTS_PER_NODE, math.ceil(knots_per_line(climb, max(1, min(steps, in_kernel))) / nodes)
    )
