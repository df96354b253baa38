"""A Gaussian filter that does not dim the ends of a short image."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import ArrayLike, Float

from jaxpet.geometry import ImageGrid
from jaxpet.physics import GaussianBlur


def smoothed(image: ArrayLike, grid: ImageGrid, fwhm_mm: float | Sequence[float]) -> Float[np.ndarray, "..."]:
    """Gaussian means over the voxels that exist, so that a uniform image stays uniform up to its faces."""
    blur = GaussianBlur(grid, fwhm_mm)
    return np.asarray(blur(image)) / np.asarray(blur(np.ones(grid.shape, np.float32)))
