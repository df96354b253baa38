"""The projector for sinograms: what it plans for a geometry, and its face as an operator."""

import dataclasses
import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxpet.geometry import ImageGrid, ParallelBeam, SinogramGeometry
from jaxpet.operators.base import LinearOperator, Shape
from jaxpet.operators.primitive import apply_kernels
from jaxpet.operators.rows import VECTOR
from jaxpet.operators.sparse import SparseRows
from jaxpet.projectors.knots import axial_table, knots_per_line, place_knots
from jaxpet.projectors.sinogram_kernels import SinogramKernels, SinogramTables
from jaxpet.projectors.steps import Stepper, Steps
from jaxpet.projectors.tof_nodes import KNOTS_PER_NODE, TofNodes, node_spacing_mm


class SinogramProjector(LinearOperator):
    """Joseph's line integrals for a sinogram, in two stages that share work between its lines.

    Radial bins that miss the image in every view are not computed: `margins` counts them on either side.
    """

    tables: SinogramTables
    kernels: SinogramKernels = eqx.field(static=True)
    grid: ImageGrid = eqx.field(static=True)
    leading_shape: Shape = eqx.field(static=True)
    margins: tuple[int, int] = eqx.field(static=True)
    fov_radius_mm: float = eqx.field(static=True)
    fov_z_mm: tuple[float, float] = eqx.field(static=True)

    @property
    def in_shape(self) -> Shape:
        return self.grid.shape

    @property
    def out_shape(self) -> Shape:
        views, radial = self.tables.lines.low.shape
        return (*self.leading_shape, views, radial + sum(self.margins))

    @property
    def view_axis(self) -> int:
        return -2

    def apply(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        tables, lines = jax.lax.stop_gradient(self.tables), self.tables.lines.low.shape
        bins = 1 if tables.nodes is None else tables.nodes.tof.bins
        image = x.reshape(-1, *self.grid.shape[-2:])
        y = apply_kernels(self.kernels, tables, image, (bins, len(tables.climb_mm), *lines), adjoint=False)
        return jnp.pad(y, ((0, 0), (0, 0), (0, 0), self.margins)).reshape(self.out_shape)

    def take_views(self, views: Int[Array, " view"]) -> "SinogramProjector":
        lines = jax.tree.map(lambda values: jnp.take(values, views, axis=0, mode="clip"), self.tables.lines)
        return dataclasses.replace(self, tables=self.tables._replace(lines=lines))

    def field_of_view(self) -> Bool[Array, "..."]:
        *z, y, x = (jnp.asarray(axis) for axis in np.ix_(*self.grid.axes_mm()))
        inside = y**2 + x**2 <= self.fov_radius_mm**2
        if not z:
            return inside
        # Any slice that a plane's midpoint reaches, rounding aside.
        reach = 0.999 * self.grid.voxel_mm[0]
        return inside & (z[0] > self.fov_z_mm[0] - reach) & (z[0] < self.fov_z_mm[1] + reach)


@functools.lru_cache(maxsize=2)
def plan_sinogram(
    geometry: ParallelBeam | SinogramGeometry, grid: ImageGrid, _x64: bool
) -> SinogramProjector:
    """Plan for all views, so that every subset shares the tables, the compiled code and the rounding."""
    plane_shape = (grid.shape[-2], grid.shape[-1])
    if isinstance(geometry, ParallelBeam):
        reach = math.hypot(
            *(abs(c) + s / 2 + v for c, s, v in zip(grid.center_mm, grid.size_mm, grid.voxel_mm, strict=True))
        )
        lines, z_mm = Steps.of(*geometry.endpoints(reach), grid), np.zeros((2, 1))
        slices, z, leading = 1, z_mm, geometry.shape[:-2]
    else:
        lines, z_mm = Steps.of(*geometry.transaxial_endpoints(), grid), np.array(geometry.axial_endpoints())
        slices, z, leading = grid.shape[0], (z_mm - grid.origin_mm[0]) / grid.voxel_mm[0], geometry.shape[:-2]

    first, last = lines.span(plane_shape)
    hits = first <= last
    if not hits.any():
        raise ValueError("No line of the geometry crosses the grid. Check its `center_mm` and `voxel_mm`.")
    used = np.flatnonzero(hits.any(axis=0))
    margins = (int(used[0]), int(hits.shape[1] - 1 - used[-1]))

    climb_mm, tof = z_mm[1] - z_mm[0], geometry.tof
    longest_mm = math.hypot(lines.length_mm.max(), np.abs(climb_mm).max())
    knots = np.array([0.5])
    if tof is not None or climb_mm.any():
        steps = float(np.median((last - first + 1)[hits]))
        if tof is not None:
            steps = min(steps, math.hypot(3.5 * tof.sigma_mm, tof.bin_mm) / np.median(lines.step_mm))
        per_line = knots_per_line(z[1] - z[0], max(steps, 1))
        if tof is not None:
            nodes = longest_mm / node_spacing_mm(tof)
            per_line = nodes * max(KNOTS_PER_NODE, math.ceil(per_line / nodes))
        fractions = np.array([(lines.knot + lines.knot_slope * step)[hits] for step in (first, last)])
        knots = place_knots(fractions.min(), fractions.max(), per_line)
        spacing = knots[1] - knots[0]
        lines = lines._replace(knot=(lines.knot - knots[0]) / spacing, knot_slope=lines.knot_slope / spacing)
    window = (
        max(plane_shape)
        if len(knots) == 1
        else min(max(plane_shape), math.ceil(2 / np.abs(lines.knot_slope[hits]).min()))
    )

    depth = slices if slices < VECTOR else math.ceil(slices / VECTOR) * VECTOR
    table, nodes = axial_table(z[0], z[1], knots, slices, depth), None
    if tof is not None:
        nodes, table = TofNodes.plan(tof, knots, longest_mm, climb_mm, table)
    is_identity = table.shape == (1, 1) and table.sum() == 1
    pair = (None, None) if is_identity else (SparseRows.of(table), SparseRows.of(table.T))
    lines = jax.device_put(jax.tree.map(lambda values: values[:, used[0] : used[-1] + 1], lines))
    middle = z_mm.mean(axis=0)
    return SinogramProjector(
        SinogramTables(lines, *pair, jax.device_put(climb_mm), nodes),
        SinogramKernels(Stepper(plane_shape, len(knots), window), slices, depth),
        grid,
        leading,
        margins,
        geometry.fov_radius_mm,
        (float(middle.min()), float(middle.max())),
    )
