"""The scanner's finite resolution, as a blur of the image."""

import math
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxpet._checks import check_nonnegative, is_traced
from jaxpet.geometry import ImageGrid
from jaxpet.geometry.tof import FWHM_PER_SIGMA
from jaxpet.operators.frozen import Table, freeze, thaw
from jaxpet.operators.image import ImageOperator

_SIGMAS = 4.0
# Beyond this radius in voxels, a matrix product beats a sum of shifted copies.
_MOST_SHIFTS = 8
# A traced width is unknown, and its kernel must be summed beyond a thin image to be normalised.
_TRACED_RADIUS = 64


class GaussianBlur(ImageOperator):
    """A Gaussian blur, sampled at voxel centres out to 4 sigma, with zeros outside the image.

    An axis of one voxel, such as z in a single slice, is not blurred.

    Args:
        grid: The image's grid.
        fwhm_mm: Full width at half maximum, one number or one for each axis. It may be 0, or traced.
    """

    _fwhm_mm: Table
    grid: ImageGrid = eqx.field(static=True)
    radii: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, grid: ImageGrid, fwhm_mm: ArrayLike | Sequence[float]) -> None:
        if not isinstance(grid, ImageGrid):
            raise TypeError(f"`GaussianBlur` takes an ImageGrid first, but it got a {type(grid).__name__}.")
        with jax.ensure_compile_time_eval():
            widths = jnp.asarray(fwhm_mm, float)
            if widths.shape not in ((), (grid.ndim,)):
                raise ValueError(
                    f"`fwhm_mm` must be one number or {grid.ndim}, but it has shape {widths.shape}."
                )
            self._fwhm_mm = freeze(jnp.broadcast_to(widths, (grid.ndim,)))
        check_nonnegative("fwhm_mm", widths, "Give a width of at least 0 mm.")
        self.grid = grid
        if is_traced(widths):
            radii = [max(size, _TRACED_RADIUS) for size in grid.shape]
        else:
            sigmas = np.asarray(widths) / FWHM_PER_SIGMA / np.array(grid.voxel_mm)
            radii = [math.ceil(_SIGMAS * sigma) for sigma in sigmas]
        self.radii = tuple(radius if size > 1 else 0 for radius, size in zip(radii, grid.shape, strict=True))

    @property
    def fwhm_mm(self) -> Float[Array, " axis"]:
        """The width along each axis."""
        return thaw(self._fwhm_mm)

    def apply(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        for axis, radius in enumerate(self.radii):
            sigma = self.fwhm_mm[axis].astype(x.dtype) / (FWHM_PER_SIGMA * self.grid.voxel_mm[axis])
            # At a twentieth of a voxel the kernel is already one tap.
            kernel = jnp.exp(-0.5 * (jnp.arange(radius + 1, dtype=x.dtype) / jnp.maximum(sigma, 0.05)) ** 2)
            x = _convolve(x, kernel / (2 * kernel.sum() - 1), axis)
        return x

    def apply_adjoint(self, y: Float[Array, "..."]) -> Float[Array, "..."]:
        return self.apply(y)


def _convolve(x: Float[Array, "..."], half_kernel: Float[Array, " tap"], axis: int) -> Float[Array, "..."]:
    size, radius = x.shape[axis], len(half_kernel) - 1
    if radius > _MOST_SHIFTS:
        matrix = jax.scipy.linalg.toeplitz(jnp.pad(half_kernel, (0, size))[:size])
        return jnp.moveaxis(
            jnp.tensordot(x, matrix, (axis, 0), precision=jax.lax.Precision.HIGHEST), -1, axis
        )
    padding = [(radius, radius) if other == axis else (0, 0) for other in range(x.ndim)]
    # Without the barrier XLA recomputes the previous axis for every tap.
    padded = jax.lax.optimization_barrier(jnp.pad(x, padding))
    shifted = (jax.lax.slice_in_dim(padded, tap, tap + size, axis=axis) for tap in range(2 * radius + 1))
    return sum((half_kernel[abs(tap - radius)] * copy for tap, copy in enumerate(shifted)), jnp.zeros_like(x))
