"""A Gaussian filter that does not dim the ends of a short image."""

import numpy as np
from jaxtyping import ArrayLike, Float

from jaxpet.physics import GaussianBlur


def smoothed(image: ArrayLike, blur: GaussianBlur) -> Float[np.ndarray, "..."]:
    """Weighted means over the voxels that exist, so that a uniform image stays uniform up to its faces."""
    return np.asarray(blur(image)) / np.asarray(blur(np.ones(blur.in_shape, np.float32)))
