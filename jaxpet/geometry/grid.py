"""The voxel grid of an image."""

import math
from collections.abc import Sequence

import equinox as eqx
import numpy as np
from jaxtyping import Float

from jaxpet._checks import positive_number, whole_number
from jaxpet._module import Module


class ImageGrid(Module):
    """A regular grid of voxels in array order: `(z, y, x)`, or `(y, x)` in 2D.

    Args:
        shape: The number of voxels along each axis.
        voxel_mm: The voxel's side, one number or one for each axis.
        center_mm: The middle of the volume, relative to the scanner's centre.
    """

    shape: tuple[int, ...] = eqx.field(static=True)
    voxel_mm: tuple[float, ...] = eqx.field(static=True)
    center_mm: tuple[float, ...] = eqx.field(static=True)

    def __init__(
        self,
        shape: Sequence[int],
        voxel_mm: float | Sequence[float],
        center_mm: float | Sequence[float] = 0.0,
    ) -> None:
        if np.shape(shape) not in ((2,), (3,)):
            raise ValueError(f"`shape` must be (y, x) or (z, y, x), but it is {shape!r}.")
        self.shape = tuple(whole_number("shape", n) for n in shape)
        sides = _per_axis("voxel_mm", voxel_mm, len(shape))
        self.voxel_mm = tuple(positive_number("voxel_mm", side) for side in sides)
        self.center_mm = _per_axis("center_mm", center_mm, len(shape))

    @property
    def ndim(self) -> int:
        """2 or 3."""
        return len(self.shape)

    @property
    def size_mm(self) -> tuple[float, ...]:
        """The distance from face to face along each axis."""
        return tuple(n * side for n, side in zip(self.shape, self.voxel_mm, strict=True))

    @property
    def origin_mm(self) -> tuple[float, ...]:
        """The centre of the first voxel."""
        return tuple(float(axis[0]) for axis in self.axes_mm())

    def axes_mm(self) -> tuple[Float[np.ndarray, " _"], ...]:
        """The voxel centres along each axis. `np.ix_(*grid.axes_mm())` makes them broadcast."""
        return tuple(
            center + side * (np.arange(n) - (n - 1) / 2)
            for n, side, center in zip(self.shape, self.voxel_mm, self.center_mm, strict=True)
        )

    def padded(self, voxels: Sequence[tuple[int, int]]) -> "ImageGrid":
        """The grid with this many voxels added before and after each axis."""
        before, after = np.transpose(voxels)
        center_mm = np.round(self.center_mm + (after - before) * np.array(self.voxel_mm) / 2, 9)
        return ImageGrid(self.shape + before + after, self.voxel_mm, center_mm)

    def covering(self, bounds_mm: Sequence[tuple[float, float]]) -> "ImageGrid":
        """The grid with the fewest voxels added whose centres reach these bounds along each axis."""
        axes = zip(bounds_mm, self.axes_mm(), self.voxel_mm, strict=True)
        lacking = [((mm[0] - low) / side, (high - mm[-1]) / side) for (low, high), mm, side in axes]
        return self.padded(np.ceil(np.round(lacking, 6)).clip(min=0).astype(int).tolist())


def checked_grid(grid: ImageGrid) -> ImageGrid:
    if not isinstance(grid, ImageGrid):
        raise TypeError(f"`grid` is a {type(grid).__name__}, not a grid. Use `ImageGrid(shape, voxel_mm)`.")
    return grid


def _per_axis(name: str, value: float | Sequence[float], ndim: int) -> tuple[float, ...]:
    if np.shape(value) not in ((), (ndim,)):
        raise ValueError(f"`{name}` must be one number or {ndim}, one for each axis, but it is {value!r}.")
    numbers = tuple(np.broadcast_to(np.asarray(value, float), ndim).tolist())
    if not all(map(math.isfinite, numbers)):
        raise ValueError(f"`{name}` must be finite, but it is {value!r}.")
    return numbers
