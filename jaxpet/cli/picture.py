"""What the commands that save a picture share."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from jaxpet.cli.filters import smoothed
from jaxpet.geometry import ImageGrid
from jaxpet.physics import GaussianBlur

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".jpg", ".jpeg", ".pdf", ".svg")
# With fewer counts than this in each resolution cell, a picture shows only speckle.
_COUNTS_IN_A_CELL = 10
_HEADROOM, _MOST_CONTRAST = 1.25, 20


def prepare(path: Path) -> None:
    """Check a picture's name, and let Matplotlib draw without a screen."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(f"{path}: the name gives no picture format. End it with {', '.join(_SUFFIXES)}.")
    import matplotlib  # Slow to import, and `--help` and `info` do not need it.

    matplotlib.use("agg")


def preview(image: Float[np.ndarray, "..."], grid: ImageGrid, title: str, counts: float | None) -> "Figure":
    """Three views through the centre of mass. With few `counts` they are smoothed, and the title says so."""
    from jaxpet import plot

    if counts is not None:
        sides = [size for size, n in zip(grid.size_mm, grid.shape, strict=True) if n > 1]
        cells = max(1, counts / _COUNTS_IN_A_CELL)
        fwhm_mm = float(f"{(math.prod(sides) / cells) ** (1 / max(1, len(sides))):.2g}")
        if fwhm_mm > grid.voxel_mm[-1]:
            image = smoothed(image, GaussianBlur(grid, fwhm_mm))
            title += f"\nFew counts: smoothed by {fwhm_mm:g} mm for this picture only"
    top = scale_top(image)
    shown = np.minimum(image, top)
    profiles = (np.moveaxis(shown, axis, 0).sum(tuple(range(1, grid.ndim))) for axis in range(grid.ndim))
    center = [float(np.average(mm, weights=sums)) for mm, sums in zip(grid.axes_mm(), profiles, strict=True)]
    return plot.orthogonal(image, grid, at_mm=center, vmax=top, title=title)


def scale_top(image: Float[np.ndarray, "..."]) -> float:
    """A top for the colour scale that shows the body, and lets a hot spot such as the bladder saturate."""
    values = image[image > 0].astype(float)
    # A fifth of the activity lies below this. That leaves out the air, however much of the image it fills.
    body = np.quantile(values, 0.2, weights=values, method="inverted_cdf")
    bright = np.quantile(values[values >= body], 0.98)
    return float(min(_HEADROOM * bright, _MOST_CONTRAST * body, values.max()))


def save(figure: "Figure", path: Path) -> None:
    import matplotlib.pyplot as plt

    figure.savefig(path, dpi=130, bbox_inches="tight")
    plt.close(figure)
