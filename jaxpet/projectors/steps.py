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
from jaxpet.operators.rows import TAPS, VECTOR, Tap, accumulate, add_rows, even_parts, stored, weighted_rows

PerLine = Float[Array | np.ndarray, "..."]


class Steps(NamedTuple):
    """Transaxial lines, in voxel numbers. Step `i` lies on voxel plane `i` of the line's main axis."""

    along_x: PerLine  # 1 if the main axis is x, 0 if it is y
    across: PerLine  # where step 0 lies on the other axis
    across_slope: PerLine
    low: PerLine  # where the line begins and ends on its main axis
    high: PerLine
    knot: PerLine  # where step 0 lies among the knots
    knot_slope: PerLine
    step_mm: PerLine
    length_mm: PerLine

    @classmethod
    def of(
        cls, start_mm: Float[np.ndarray, "*line 2"], end_mm: Float[np.ndarray, "*line 2"], grid: ImageGrid
    ) -> "Steps":
        """Lines with two knots, 0 at the start and 1 at the end."""
        # At 45 degrees the choice of axis is a matter of rounding. Make it in float32, as other toolkits do.
        travel = np.abs(end_mm.astype(np.float32) - start_mm.astype(np.float32))
        along_x = travel[..., 1] > travel[..., 0]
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
    """Sums image columns into knots, and back, for a block of lines.

    `window` bounds the number of steps that reach one knot.
    """

    shape: tuple[int, int]
    knots: int
    window: int

    def forward(self, lines: Steps, columns: Float[Array, "pixel depth"]) -> Float[Array, "knot line depth"]:
        groups, group = even_parts(self.window, TAPS // 2)
        lines = jax.tree.map(lambda values: values[None], lines)
        knot = jnp.arange(self.knots, dtype=columns.dtype)[:, None]
        first = jnp.zeros_like(knot)
        if self.window < max(self.shape):
            reach = 1 / jnp.abs(lines.knot_slope)
            first = jnp.floor((knot - lines.knot) / lines.knot_slope - reach) + 1

        def taps_of(step: Array) -> list[Tap]:
            share = (
                1
                if self.knots == 1
                else jnp.maximum(0, 1 - jnp.abs(lines.knot + lines.knot_slope * step - knot))
            )
            return self._taps(lines, step, share)

        def group_sum(index: Array) -> Array:
            steps = first + (index * group).astype(columns.dtype)
            if columns.shape[1] < VECTOR:
                return weighted_rows(
                    columns, (tap for offset in range(group) for tap in taps_of(steps + offset))
                )
            offsets = jnp.arange(group, dtype=columns.dtype)[:, None, None]
            stacked = stored(lambda: jax.vmap(lambda offset: taps_of(steps + offset))(offsets))
            return weighted_rows(
                columns, ((pixel[i], weight[i]) for i in range(group) for pixel, weight in stacked)
            )

        return accumulate(group_sum, groups)

    def adjoint(
        self, lines: Steps, sums: Float[Array, "knot line depth"], columns: Float[Array, "pixel depth"]
    ) -> Float[Array, "pixel depth"]:
        """Add the back projection of `sums` to `columns`."""
        _, count, depth = sums.shape
        lines = jax.tree.map(lambda values: values[None], lines)
        groups, group = even_parts(max(self.shape), math.ceil(2**17 / (count * depth)))

        def add_group(index: Array, columns: Array) -> Array:
            step = (index * group + jnp.arange(group)).astype(sums.dtype)[:, None]
            pixels, knots = stored(lambda: (self._taps(lines, step, 1), self._knot_taps(lines, step)))
            values = (
                sums if self.knots == 1 else stored(lambda: weighted_rows(sums.reshape(-1, depth), knots))
            )
            for pixel, weight in pixels:
                columns = add_rows(columns, pixel, weight[..., None] * values)
            return columns

        return jax.lax.fori_loop(0, groups, add_group, columns)

    def _taps(self, lines: Steps, step: Array, share: Array | int) -> list[Tap]:
        """The two pixels either side of each step, with the part of the step that lies between the line's ends."""
        rows, row_length = self.shape
        along_x = lines.along_x > 0
        steps, width = (
            jnp.where(along_x, *sizes).astype(step.dtype) for sizes in (self.shape[::-1], self.shape)
        )
        covered = jnp.clip(jnp.minimum(step + 0.5, lines.high) - jnp.maximum(step - 0.5, lines.low), 0, 1)
        weight = jnp.where((step >= 0) & (step < steps), covered * share * lines.step_mm, 0)
        across = lines.across + lines.across_slope * step
        taps = []
        for near in (jnp.floor(across), jnp.floor(across) + 1):
            y, x = jnp.where(along_x, near, step), jnp.where(along_x, step, near)
            pixel = jnp.clip(y, 0, rows - 1).astype(jnp.int32) * row_length + jnp.clip(
                x, 0, row_length - 1
            ).astype(jnp.int32)
            taps.append(
                (pixel, jnp.where((near >= 0) & (near < width), weight * (1 - jnp.abs(across - near)), 0))
            )
        return taps

    def _knot_taps(self, lines: Steps, step: Array) -> list[Tap]:
        position = lines.knot + lines.knot_slope * step
        below, line = (
            jnp.clip(jnp.floor(position), 0, self.knots - 2),
            jnp.arange(position.shape[1], dtype=jnp.int32)[None],
        )
        return [
            (knot.astype(jnp.int32) * line.size + line, jnp.maximum(0, 1 - jnp.abs(position - knot)))
            for knot in (below, below + 1)
        ]
