"""Gaussian filters that do not dim the ends of a short image."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import ArrayLike, Float

from jaxpet.geometry import ImageGrid
from jaxpet.physics import GaussianBlur


def gaussian(grid: ImageGrid, fwhm_mm: Sequence[float]) -> GaussianBlur:
    """A blur along the axes that have several voxels: a single plane has none to share its activity with."""
    return GaussianBlur(grid, [width * (n > 1) for width, n in zip(fwhm_mm, grid.shape, strict=True)])


def smoothed(image: ArrayLike, blur: GaussianBlur) -> Float[np.ndarray, "..."]:
    """Weighted means over the voxels that exist, so that a uniform image stays uniform up to its faces."""
    return np.asarray(blur(image)) / np.asarray(blur(np.ones(blur.in_shape, np.float32)))
