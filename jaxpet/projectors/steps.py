"""Stage one of the sinogram projector: Joseph's steps through y and x, taken once for whole z columns.

Each step is shared linearly between the two nearest knots, which are evenly spaced along every line.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxpet.geometry import ImageGrid
from jaxpet.operators.rows import (
    TAPS,
    VECTOR,
    Tap,
    accumulate,
    add_rows,
    as_index,
    block_elements,
    clamp,
    even_parts,
    materialise,
    weighted_rows,
    without_fma,
)

# Zeros before and after each transaxial axis. A step clamped to the far edge also reads its neighbour.
BORDER = (1, 2)

PerLine = Float[Array | np.ndarray, "..."]


class Steps(NamedTuple):
    """Transaxial lines, in voxel numbers. Step `i` lies on voxel plane `i` of the line's main axis."""

    along_x: PerLine  # 1 if the main axis is x, 0 if it is y
    across: PerLine  # where step 0 lies on the other axis
    across_slope: PerLine
    low: PerLine  # where the line begins and ends on its main axis, or enters and leaves the image
    high: PerLine
    knot: PerLine  # where step 0 lies among the knots
    knot_slope: PerLine
    step_mm: PerLine
    length_mm: PerLine

    @classmethod
    def of(
        cls,
        start_mm: Float[np.ndarray, "*line 2"],
        end_mm: Float[np.ndarray, "*line 2"],
        grid: ImageGrid,
        one_axis_per_view: bool = False,
    ) -> "Steps":
        """Lines with two knots, 0 at the start and 1 at the end."""
        # At 45 degrees the choice of axis is a matter of rounding. Make it in float32, as other toolkits do.
        travel = np.abs(end_mm.astype(np.float32) - start_mm.astype(np.float32))
        along_x = travel[..., 1] > travel[..., 0]
        if one_axis_per_view:
            along_x = np.broadcast_to(along_x[:, :1], along_x.shape)
        start, end = ((point - grid.origin_mm[-2:]) / grid.voxel_mm[-2:] for point in (start_mm, end_mm))
        (a0, b0), (a1, b1) = (
            np.moveaxis(np.where(along_x[..., None], p[..., ::-1], p), -1, 0) for p in (start, end)
        )
        slope, length_mm = (b1 - b0) / (a1 - a0), np.linalg.norm(end_mm - start_mm, axis=-1)
        # Rounding must not let a line through voxel centres touch their neighbours.
        across, slope = np.round(b0 - a0 * slope, 10), np.round(slope, 12)
        low, high = np.minimum(a0, a1), np.maximum(a0, a1)
        return cls(
            along_x * 1.0,
            across,
            slope,
            low,
            high,
            -a0 / (a1 - a0),
            1 / (a1 - a0),
            length_mm / (high - low),
            length_mm,
        )

    def span(self, shape: tuple[int, int]) -> tuple[Float[np.ndarray, "..."], Float[np.ndarray, "..."]]:
        """The first and last step that touch the image. The first is the greater if there is none."""
        steps, width = np.where(self.along_x, shape[1], shape[0]), np.where(self.along_x, shape[0], shape[1])
        slope = np.where(self.across_slope == 0, 1e-30, self.across_slope)
        entering, leaving = np.sort([(-1 - self.across) / slope, (width - self.across) / slope], axis=0)
        first = np.ceil(np.maximum(entering, self.low - 0.5)).clip(0, steps)
        return first, np.floor(np.minimum(leaving, self.high + 0.5)).clip(-1, steps - 1)


@dataclass(frozen=True)
class Stepper:
    """Sums image columns into knots, and back, for a block of lines. The caller multiplies by `step_mm`.

    Columns have a border of zeros, on which steps outside the image land, so that they need no mask.
    `reach` bounds the steps that reach one knot, and `ends_inside` says whether any line ends in the image.
    """

    shape: tuple[int, int]
    knots: int
    reach: int
    ends_inside: bool

    @property
    def padded_shape(self) -> tuple[int, int]:
        return self.shape[0] + sum(BORDER), self.shape[1] + sum(BORDER)

    def forward(self, lines: Steps, columns: Float[Array, "pixel depth"]) -> Float[Array, "knot line depth"]:
        is_scalar = columns.shape[1] < VECTOR
        groups, group = even_parts(self.reach, TAPS if is_scalar else TAPS // 2)
        lines = jax.tree.map(lambda values: values[None], lines)
        knot = jnp.arange(self.knots, dtype=columns.dtype)[:, None]
        first = jnp.zeros_like(knot)
        if self.reach < max(self.shape):
            first = jnp.floor((knot - lines.knot) / lines.knot_slope - 1 / jnp.abs(lines.knot_slope)) + 1
        frame = self._frame(lines)

        def taps_of(step: Array) -> list[Tap]:
            taps = self._taps(lines, frame, step)
            if self.knots == 1:
                return taps
            share = clamp(1 - jnp.abs(lines.knot + lines.knot_slope * step - knot), 0, 1)
            return [(pixel, weight * share) for pixel, weight in taps]

        def group_sum(index: Array) -> Array:
            steps = first + (index * group).astype(columns.dtype)
            if is_scalar:
                return weighted_rows(
                    columns, (tap for offset in range(group) for tap in taps_of(steps + offset))
                )
            stacked = materialise(
                lambda: jax.vmap(lambda i: taps_of(steps + i))(jnp.arange(group, dtype=steps.dtype))
            )
            return weighted_rows(
                columns, ((pixel[i], weight[i]) for i in range(group) for pixel, weight in stacked)
            )

        return accumulate(group_sum, groups)

    def adjoint(
        self, lines: Steps, sums: Float[Array, "knot_and_line depth"], columns: Float[Array, "pixel depth"]
    ) -> Float[Array, "pixel depth"]:
        """Add the back projection of `sums` to `columns`."""
        lines = jax.tree.map(lambda values: values[None], lines)
        group = min(max(self.shape), math.ceil(block_elements() / (4 * lines.low.size * sums.shape[1])))
        frame = self._frame(lines)
        first, count = materialise(lambda: self._steps_taken(lines))

        def add_group(index: Array, columns: Array) -> Array:
            step = first + (index * group + jnp.arange(group)).astype(sums.dtype)[:, None]
            pixels, knots = materialise(
                lambda: (self._taps(lines, frame, step), self._knot_taps(lines, step))
            )
            pixel, weight = (jnp.stack(pair) for pair in zip(*pixels, strict=True))
            if self.knots == 1:
                return add_rows(columns, pixel, weight[..., None] * sums[None, None])
            taps = materialise(
                lambda: [
                    (jnp.broadcast_to(knot, weight.shape).ravel(), (share[None] * weight).ravel())
                    for knot, share in knots
                ]
            )
            return add_rows(columns, pixel.ravel(), weighted_rows(sums, taps))

        return jax.lax.fori_loop(0, (count + group - 1) // group, add_group, columns)

    def _steps_taken(self, lines: Steps) -> tuple[Array, Array]:
        """Each line's first step that reaches a knot inside the image, and the most that any line takes."""
        low, high = lines.low - 0.5, lines.high + 0.5
        if self.knots > 1:
            before, after = ((knot - lines.knot) / lines.knot_slope for knot in (-1, self.knots))
            low, high = (
                jnp.maximum(low, jnp.minimum(before, after)),
                jnp.minimum(high, jnp.maximum(before, after)),
            )
        first = jnp.floor(low) + 1
        return first, (jnp.ceil(high) - first).max().astype(jnp.int32)

    def _frame(self, lines: Steps) -> tuple[Array, ...]:
        """For each line, the size and the stride of its main axis and of the other one."""
        sizes = jnp.array(self.shape, lines.low.dtype)
        strides = jnp.array([self.padded_shape[1], 1], jnp.uint32)
        along_x = lines.along_x > 0
        return materialise(
            lambda: tuple(
                jnp.where(along_x, pair[1 - i], pair[i]) for pair in (sizes, strides) for i in (0, 1)
            )
        )

    def _taps(self, lines: Steps, frame: tuple[Array, ...], step: Array) -> list[Tap]:
        """The two pixels either side of each step."""
        steps, width, step_stride, stride = frame
        across = clamp(lines.across + without_fma(lines.across_slope * step), -1, width)
        below = jnp.floor(across)
        # With one knot on a square, all lines take the same steps, and the compiler can share that work.
        last = self.shape[0] if self.shape[0] == self.shape[1] else steps
        pixel = (
            as_index(clamp(step, -1, last) + BORDER[0]) * step_stride + as_index(below + BORDER[0]) * stride
        )
        taps = [(pixel, 1 - (across - below)), (pixel + stride, across - below)]
        if not self.ends_inside:
            return taps
        covered = clamp(clamp(lines.high - step, -0.5, 0.5) - clamp(lines.low - step, -0.5, 0.5), 0, 1)
        return [(pixel, weight * covered) for pixel, weight in taps]

    def _knot_taps(self, lines: Steps, step: Array) -> list[Tap]:
        if self.knots == 1:
            return []
        position = lines.knot + without_fma(lines.knot_slope * step)
        below, line = (
            clamp(jnp.floor(position), 0, self.knots - 2),
            jnp.arange(lines.low.size, dtype=jnp.uint32),
        )
        return [
            (as_index(knot) * line.size + line[None], clamp(1 - jnp.abs(position - knot), 0, 1))
            for knot in (below, below + 1)
        ]
