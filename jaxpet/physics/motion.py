"""The rigid motion of an object, as a linear map of its image and as a map of lines."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.spatial.transform import Rotation
from jaxtyping import Array, ArrayLike, Float

from jaxpet._checks import as_float, is_traced
from jaxpet.geometry import ImageGrid, Lines
from jaxpet.geometry.grid import checked_grid
from jaxpet.operators.base import Shape
from jaxpet.operators.frozen import Table, freeze, thaw
from jaxpet.operators.image import ImageOperator
from jaxpet.operators.primitive import apply_kernels

Numbers = ArrayLike | Sequence[ArrayLike]


class RigidMotion(ImageOperator):
    """Turn an image about a pivot, then shift it: a point `p` goes to `R (p - pivot) + pivot + shift`.

    Values are interpolated linearly, with zeros outside the image, so they stay at least 0. Where that
    interpolation has a kink, as it has everywhere at zero motion, derivatives by the motion are the mean of
    those on its two sides. `.T` is the exact adjoint, and `.inverse` is the opposite motion.

    Args:
        grid: The image's grid.
        shift_mm: `(z, y, x)`, or `(y, x)` in 2D. It may be traced, as may the other two.
        angles_deg: In 2D one angle, which turns +x towards +y. In 3D the angles about `(z, y, x)`, which turn
            +x towards +y, +z towards +x, and +y towards +z. The turn about x comes first, that about z last.
        pivot_mm: The point to turn about. By default the scanner's centre.

    Example:
        >>> model = EmissionModel(A @ RigidMotion(grid, shift_mm=(0, 3), angles_deg=2))
    """

    _shift_mm: Table
    _angles_deg: Table
    _pivot_mm: Table
    grid: ImageGrid = eqx.field(static=True)

    def __init__(
        self,
        grid: ImageGrid,
        shift_mm: Numbers | None = None,
        angles_deg: Numbers | None = None,
        pivot_mm: Numbers | None = None,
    ) -> None:
        self.grid = checked_grid(grid)
        self._shift_mm = _checked("shift_mm", shift_mm, grid.ndim)
        self._angles_deg = _checked("angles_deg", angles_deg, math.comb(grid.ndim, 2))
        self._pivot_mm = _checked("pivot_mm", pivot_mm, grid.ndim)

    @property
    def shift_mm(self) -> Float[Array, " axis"]:
        """The shift, in array order."""
        return thaw(self._shift_mm)

    @property
    def angles_deg(self) -> Float[Array, " angle"]:
        """The angles: one in 2D, and three in 3D."""
        return thaw(self._angles_deg)

    @property
    def pivot_mm(self) -> Float[Array, " axis"]:
        """The point that it turns about."""
        return thaw(self._pivot_mm)

    @property
    def rotation(self) -> Float[Array, "axis axis"]:
        """The matrix `R`, for points in array order."""
        return _matrix(self.angles_deg)

    @property
    def inverse(self) -> "RigidMotion":
        """The motion that takes every point back."""
        angles = -self.angles_deg if self.grid.ndim == 2 else _inverse_angles(self.angles_deg)
        return RigidMotion(self.grid, -self.shift_mm, angles, self.pivot_mm + self.shift_mm)

    def move_points(self, points_mm: ArrayLike) -> Float[Array, "... axis"]:
        """Where the motion takes these points."""
        points = as_float(points_mm)
        if points.shape[-1:] != (self.grid.ndim,):
            raise ValueError(
                f"`points_mm` has shape {points.shape}. Put the {self.grid.ndim} coordinates last."
            )
        rotation = self.rotation
        offset = self.shift_mm + self.pivot_mm - _product(rotation, self.pivot_mm)
        turned = _product(points, rotation.T.astype(points.dtype))
        return turned + jnp.broadcast_to(offset.astype(points.dtype), points.shape)

    def move_lines(self, lines: Lines) -> Lines:
        """Where the motion takes these lines or events. Nothing is interpolated.

        A moved object gives along `lines` what it gave at rest along `motion.inverse.move_lines(lines)`.
        """
        if not isinstance(lines, Lines):
            raise TypeError(f"`lines` is a {type(lines).__name__}. Use `Lines(start, end)`, or `A @ motion`.")
        ends = self.move_points(lines.start), self.move_points(lines.end)
        return eqx.tree_at(lambda moved: (moved.start, moved.end), lines, ends)

    def apply(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        return apply_kernels(_Resampling(self.grid.shape), self._source(), x, self.grid.shape, adjoint=False)

    def _source(self) -> "_Source":
        # Written as a displacement, which is exactly 0 at zero motion.
        back, dtype = self.rotation.T, self.angles_deg.dtype
        change, voxel = back - jnp.eye(len(back), dtype=dtype), jnp.array(self.grid.voxel_mm, dtype)
        centre = jnp.array(self.grid.center_mm, dtype)
        offset_mm = _product(change, centre - self.pivot_mm) - _product(back, self.shift_mm)
        return _Source(change * voxel[None] / voxel[:, None], offset_mm / voxel)


def _checked(name: str, value: Numbers | None, count: int) -> Table:
    with jax.ensure_compile_time_eval():
        numbers = jnp.zeros(count) if value is None else jnp.atleast_1d(jnp.asarray(value, float))
    if numbers.shape != (count,):
        wanted = {1: "one number in 2D", 2: "two numbers, (y, x)", 3: "three numbers, (z, y, x)"}[count]
        raise ValueError(f"`{name}` must be {wanted}, but it has shape {numbers.shape}.")
    if not is_traced(numbers) and not np.isfinite(np.asarray(numbers)).all():
        raise ValueError(f"`{name}` must be finite, but it is {numbers}.")
    return freeze(numbers)


@jax.jit
def _matrix(angles_deg: Float[Array, " angle"]) -> Float[Array, "axis axis"]:
    # SciPy's axes are (x, y, z), and a 2D motion is one about z.
    flat = len(angles_deg) == 1
    turn = Rotation.from_euler("xyz", jnp.pad(angles_deg, (0, 2 * flat))[::-1], degrees=True)
    return turn.as_matrix()[::-1, ::-1][int(flat) :, int(flat) :]


@jax.jit
def _inverse_angles(angles_deg: Float[Array, "3"]) -> Float[Array, "3"]:
    turn = Rotation.from_euler("xyz", angles_deg[::-1], degrees=True)
    return jnp.asarray(turn.inv().as_euler("xyz", degrees=True))[::-1]


def _product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=jax.lax.Precision.HIGHEST)


class _Source(NamedTuple):
    """The voxel at `i` from the image's middle takes its value from `slope @ i + offset` voxels away."""

    slope: Float[Array, "axis axis"]
    offset: Float[Array, " axis"]


@dataclasses.dataclass(frozen=True)
class _Resampling:
    """Linear interpolation, one neighbour at a time, so that memory stays that of a few images."""

    shape: Shape
    both_sides: bool = False

    @property
    def differentiable(self) -> "_Resampling":
        """The same values from three neighbours on each axis, whose slopes at a kink share equally."""
        return dataclasses.replace(self, both_sides=True)

    def forward(self, source: _Source, image: Float[Array, "*shape batch"]) -> Float[Array, "*shape batch"]:
        def gather(result: Array, rows: Array, voxel: Array, weight: Array) -> Array:
            return result + weight * rows.at[voxel].get(mode="promise_in_bounds")

        return self._over_neighbours(gather, source, image)

    def adjoint(self, source: _Source, image: Float[Array, "*shape batch"]) -> Float[Array, "*shape batch"]:
        def scatter(result: Array, rows: Array, voxel: Array, weight: Array) -> Array:
            return result.at[voxel].add(weight * rows, mode="promise_in_bounds")

        return self._over_neighbours(scatter, source, image)

    def _over_neighbours(self, add: Callable[..., Array], source: _Source, image: Array) -> Array:
        rows, steps = image.reshape(-1, image.shape[-1]), (-1, 0, 1) if self.both_sides else (0, 1)
        neighbours = np.array(list(itertools.product(steps, repeat=len(self.shape))), np.int32)

        def visit(result: Array, neighbour: Array) -> tuple[Array, None]:
            return add(result, rows, *self._tap(source, neighbour)), None

        return jax.lax.scan(jax.checkpoint(visit), jnp.zeros_like(rows), neighbours)[0].reshape(image.shape)

    def _tap(self, source: _Source, neighbour: Array) -> tuple[Array, Array]:
        """For every voxel: the flat index of this neighbour of its source, and that neighbour's weight."""
        indices = jnp.indices(self.shape, source.offset.dtype, sparse=True)
        voxel, weight = jnp.int32(0), jnp.ones((), source.offset.dtype)
        for axis, size in enumerate(self.shape):
            away = source.offset[axis]
            for slope, index, length in zip(source.slope[axis], indices, self.shape, strict=True):
                away = away + slope * (index - (length - 1) / 2)
            whole = jnp.round(away) if self.both_sides else jnp.floor(away)
            # `maximum` has a slope of one half at a tie.
            below, above = jnp.maximum(whole - away, 0), jnp.maximum(away - whole, 0)
            step = neighbour[axis]
            share = jnp.where(step == 0, 1 - below - above, jnp.where(step < 0, below, above))
            at = jnp.clip(indices[axis] + whole, -2, size + 1).astype(jnp.int32) + step
            voxel = voxel * size + jnp.clip(at, 0, size - 1)
            weight = weight * jnp.where((at >= 0) & (at < size), share, 0)
        return voxel.ravel(), weight.reshape(-1, 1)
