"""The adjoint of Joseph's method for a parallel beam, as a gather.

The lines of a view are evenly spaced, so each pixel can find the few that touch it.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxpet.operators.rows import (
    TAPS,
    VECTOR,
    Tap,
    accumulate,
    as_index,
    block_elements,
    clamp,
    even_parts,
    materialise,
    weighted_rows,
    without_fma,
)
from jaxpet.projectors.steps import Steps


def lines_per_pixel(lines: Steps) -> int | None:
    """The most lines of one view that touch a pixel; `None` if a view has no single spacing and main axis."""
    if lines.across.shape[1] < 2 or np.ptp(lines.along_x, axis=1).any():
        return None
    return min(math.ceil(2 / np.abs(np.diff(lines.across, axis=1)).min() - 1e-6), lines.across.shape[1] + 1)


def backproject_parallel(
    lines: Steps, sinogram: Float[Array, "view radial batch"], shape: tuple[int, int], taps: int
) -> Float[Array, "y x batch"]:
    views, radial, batch = sinogram.shape
    groups, group = even_parts(views, (TAPS if batch >= VECTOR else 2 * TAPS) // taps)
    bands, band = even_parts(shape[0], 16 * block_elements() // (shape[1] * batch))

    def by_group(values: Array, mode: str) -> Array:
        padded = jnp.pad(values, [(0, groups * group - views)] + [(0, 0)] * (values.ndim - 1), mode)
        return padded.reshape(groups, group, *values.shape[1:])

    # A pixel lies at radial bin `origin + per_y * y + per_x * x`, and reaches `1 / sharpness` either side.
    spacing = (lines.across[:, -1] - lines.across[:, 0]) / (radial - 1)
    along_x, slope = lines.along_x[:, 0] > 0, lines.across_slope[:, 0]
    per_y, per_x = jnp.where(along_x, 1, -slope) / spacing, jnp.where(along_x, -slope, 1) / spacing
    layout = (-lines.across[:, 0] / spacing, per_y, per_x, jnp.abs(spacing), 1 / jnp.abs(spacing))
    layouts = materialise(lambda: by_group(jnp.stack(layout, axis=1), "edge"))
    bordered = jnp.pad(sinogram * lines.step_mm[..., None], ((0, 0), (taps, taps), (0, 0)))
    rows = materialise(lambda: by_group(bordered, "constant").reshape(-1, batch))
    y, x = jnp.arange(band, dtype=rows.dtype)[:, None], jnp.arange(shape[1], dtype=rows.dtype)[None]

    def taps_of(view: Array, layout: Array, first_y: Array) -> list[Tap]:
        origin, per_y, per_x, sharpness, reach = layout
        position = (origin + without_fma(per_y * (first_y + y))) + without_fma(per_x * x)
        first = clamp(jnp.floor(position - reach) + 1, -1 if taps > radial else -taps, radial)
        row = as_index(first + taps) + (view * (radial + 2 * taps)).astype(jnp.uint32)
        return [(row + i, clamp(1 - jnp.abs(first + i - position) * sharpness, 0, 1)) for i in range(taps)]

    def one_band(first_y: Array) -> Array:
        def group_sum(index: Array) -> Array:
            view, layout = index * group + jnp.arange(group), layouts[index]
            if batch < VECTOR:
                return weighted_rows(
                    rows, (tap for i in range(group) for tap in taps_of(view[i], layout[i], first_y))
                )
            stacked = materialise(lambda: jax.vmap(taps_of, (0, 0, None))(view, layout, first_y))
            return weighted_rows(rows, ((row[i], weight[i]) for i in range(group) for row, weight in stacked))

        return accumulate(group_sum, groups)

    image = jax.lax.map(one_band, band * jnp.arange(bands, dtype=rows.dtype))
    return image.reshape(-1, shape[1], batch)[: shape[0]]
