"""The kernels for arbitrary lines: a chunk of lines takes a few steps at a time, all in vector loops."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxpet.geometry import TOF, ImageGrid
from jaxpet.operators.rows import VECTOR, block_elements, even_parts, materialise, take_rows, total
from jaxpet.projectors.rays import Rays, Segments, bordered_shape, layouts, sample, trace
from jaxpet.projectors.steps import BORDER

_STEPS = 8


class LineSource(Protocol):
    """A pytree that hands out lines by the chunk, so that they need not all be listed."""

    @property
    def size(self) -> int: ...

    def chunk(self, first: Array, size: int) -> Segments: ...


class _Job(NamedTuple):
    tof_bin: Array
    first: Array
    is_new: Array  # The last chunk overlaps the one before.
    rays: Rays


@dataclasses.dataclass(frozen=True)
class LineKernels:
    """Maps `(*grid.shape, batch)` to `(tof, line, batch)`.

    With `all_bins`, each line is projected once for each of those bins. `bin_mm` is None for densities.
    """

    grid: ImageGrid
    bin_mm: float | None = None
    all_bins: TOF | None = None
    stops_early: bool = True

    @property
    def differentiable(self) -> "LineKernels":
        """Reverse mode needs loops of a fixed length."""
        return dataclasses.replace(self, stops_early=False)

    @property
    def bins(self) -> int:
        return 1 if self.all_bins is None else self.all_bins.bins

    def forward(
        self, lines: LineSource, image: Float[Array, "*shape batch"]
    ) -> Float[Array, "tof line batch"]:
        batch, ndim = image.shape[-1], self.grid.ndim
        bordered = jnp.pad(image, [BORDER] * ndim + [(0, 0)])
        voxels = materialise(
            lambda: jnp.concatenate(
                [bordered.transpose(*order, ndim).reshape(-1, batch) for order in layouts(ndim)]
            )
        )

        def project(job: _Job, result: Array) -> Array:
            def add_steps(steps: Array, so_far: Array) -> Array:
                voxel, fractions, weight = materialise(lambda: sample(job.rays, steps, self.bin_mm))

                def interpolated(at: Array, axis: int) -> Array:
                    if axis == ndim - 1:
                        return take_rows(voxels, at)
                    stride = 1 if axis == ndim - 2 else job.rays.stride[axis][None]
                    near, far = interpolated(at, axis + 1), interpolated(at + stride, axis + 1)
                    return near + fractions[axis][..., None] * (far - near)

                return so_far + total(materialise(lambda: weight[..., None] * interpolated(voxel, 0)))

            sums = self._over_steps(
                job.rays, add_steps, jnp.zeros_like(image, shape=(len(job.is_new), batch))
            )
            sums *= job.rays.step_mm[:, None]
            return jax.lax.dynamic_update_slice(result, sums[None], (job.tof_bin, job.first, jnp.int32(0)))

        return self._over_jobs(
            lines, batch, project, jnp.zeros_like(image, shape=(self.bins, lines.size, batch))
        )

    def adjoint(
        self, lines: LineSource, values: Float[Array, "tof line batch"]
    ) -> Float[Array, "*shape batch"]:
        batch, ndim, shape = values.shape[-1], self.grid.ndim, bordered_shape(self.grid)
        window = jax.lax.ScatterDimensionNumbers((1,), (), (0,))

        # A scatter pays for each index, so all of a step's voxels go in as one row. In 3D each voxel has a
        # second sum for that, which belongs to its neighbour on the layout's middle axis.
        sums = (ndim - 1) * batch
        if (size := ndim * math.prod(shape) * sums) >= 2**32:
            raise ValueError(
                f"{batch} images of shape {self.grid.shape} are too many to back project at once. "
                "Use `jax.lax.map` with a smaller `batch_size` in place of `jax.vmap`."
            )

        def backproject(job: _Job, voxels: Array) -> Array:
            part = jax.lax.dynamic_slice(
                values, (job.tof_bin, job.first, jnp.int32(0)), (1, len(job.is_new), batch)
            )
            part = materialise(lambda: jnp.where(job.is_new[:, None], part[0] * job.rays.step_mm[:, None], 0))

            def scaled(steps: Array) -> tuple[Array, list[Array], Array]:
                voxel, fractions, weight = sample(job.rays, steps, self.bin_mm)
                return voxel * sums, fractions, weight[..., None] * part[None]

            def add_steps(steps: Array, voxels: Array) -> Array:
                first, fractions, update = materialise(lambda: scaled(steps))
                corner = np.arange(2 * (ndim - 1))[None, :, None]
                update = update.reshape(-1, 1, batch)
                for bit, fraction in enumerate(fractions):
                    update *= jnp.abs(
                        (1 - (corner >> bit) % 2).astype(update.dtype) - fraction.reshape(-1, 1, 1)
                    )
                return jax.lax.scatter_add(
                    voxels,
                    first.reshape(-1, 1),
                    update.reshape(-1, 2 * sums),
                    window,
                    mode="promise_in_bounds",
                )

            return self._over_steps(job.rays, add_steps, voxels)

        def folded(copy: Array, order: tuple[int, ...]) -> Array:
            copy, inside = (
                copy.reshape(*(shape[axis] for axis in order), -1, batch),
                slice(BORDER[0], -BORDER[1]),
            )
            image = copy[(inside,) * ndim][..., 0, :]
            if ndim == 3:
                image += copy[inside, BORDER[0] - 1 : -BORDER[1] - 1, inside, 1]
            return image.transpose(*map(order.index, range(ndim)), ndim)

        blank = jnp.zeros_like(values, shape=(size,))
        return total(
            map(folded, self._over_jobs(lines, batch, backproject, blank).reshape(ndim, -1), layouts(ndim))
        )

    def _over_jobs(
        self, lines: LineSource, batch: int, work: Callable[[_Job, Array], Array], state: Array
    ) -> Array:
        chunks, size = even_parts(lines.size, 2 * block_elements() // (_STEPS * batch), VECTOR)

        def run(index: Array, state: Array) -> Array:
            tof_bin, chunk = jnp.divmod(index.astype(jnp.int32), chunks)
            first = jnp.minimum(chunk * size, lines.size - size)
            segments = materialise(lambda: lines.chunk(first, size))
            if (tof := self.all_bins) is not None:
                centre = (tof_bin.astype(segments.start.dtype) - (tof.bins - 1) / 2) * tof.bin_mm
                segments = segments._replace(tof_mm=jnp.full(size, centre))
            rays = materialise(lambda: trace(segments, self.grid, self.bin_mm))
            return work(_Job(tof_bin, first, first + jnp.arange(size) >= chunk * size, rays), state)

        return jax.lax.fori_loop(
            0, self.bins * chunks, run if self.stops_early else jax.checkpoint(run), state
        )

    def _over_steps(self, rays: Rays, work: Callable[[Array, Array], Array], state: Array) -> Array:
        most = rays.steps.max().astype(jnp.int32) if self.stops_early else max(self.grid.shape)

        def run(group: Array, state: Array) -> Array:
            return work((group * _STEPS + jnp.arange(_STEPS)).astype(rays.steps.dtype)[:, None], state)

        return jax.lax.fori_loop(0, (most + _STEPS - 1) // _STEPS, run, state)
