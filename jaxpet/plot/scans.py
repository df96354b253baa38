"""One picture of a reconstructed scan: its image, and its background against its prompts."""

import math

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

from jaxpet.geometry import ImageGrid
from jaxpet.pipeline import ReconstructedScan, smoothed
from jaxpet.pipeline.profiles import Profiles, profile_axes
from jaxpet.plot.images import orthogonal
from jaxpet.plot.style import tidy

# With fewer counts than this in each resolution cell, a picture shows only speckle.
_COUNTS_IN_A_CELL = 10
_HEADROOM, _MOST_CONTRAST = 1.25, 20
_PROFILE_INCHES = 2.8


def overview(scan: ReconstructedScan, title: str = "") -> Figure:
    """Three views through the image's centre of mass, above the profiles of prompts, randoms and scatter.

    Hot spots saturate. An image of few counts that had no filter is smoothed, and the title says so.
    """
    image, grid = scan.image.values, scan.image.grid
    fwhm_mm = _speckle_mm(grid, scan.measurement.profiles.total)
    if "filter" not in scan.steps and fwhm_mm > grid.voxel_mm[-1]:
        image = smoothed(image, grid, fwhm_mm)
        title += f"\nFew counts: smoothed by {fwhm_mm:g} mm for this picture only"
    top = scale_top(image)
    shown = np.minimum(image, top)
    sums = (np.moveaxis(shown, axis, 0).sum(tuple(range(1, grid.ndim))) for axis in range(grid.ndim))
    center = [float(np.average(mm, weights=each)) for mm, each in zip(grid.axes_mm(), sums, strict=True)]
    figure = orthogonal(image, grid, at_mm=center, vmax=top, title=title.strip())
    if len(profiles := scan.profiles()) > 1:
        _add_profiles(figure, profiles, profile_axes(scan.geometry))
    return figure


def scale_top(image: Float[np.ndarray, "..."]) -> float:
    """A top for the colour scale that shows the body, and lets a hot spot such as the bladder saturate."""
    values = image[image > 0].astype(float)
    # A third of the activity lies below this. That leaves out the air and its scatter, however wide.
    body = np.quantile(values, 1 / 3, weights=values, method="inverted_cdf")
    bright = np.quantile(values[values >= body], 0.98)
    return float(min(_HEADROOM * bright, _MOST_CONTRAST * body, values.max()))


def _speckle_mm(grid: ImageGrid, counts: float) -> float:
    sides = [size for size, voxels in zip(grid.size_mm, grid.shape, strict=True) if voxels > 1]
    cells = max(1, counts / _COUNTS_IN_A_CELL)
    return float(f"{(math.prod(sides) / cells) ** (1 / max(1, len(sides))):.2g}")


def _add_profiles(figure: Figure, profiles: dict[str, Profiles], axes_mm: dict[str, np.ndarray]) -> None:
    """The backgrounds are stacked, so that their top should meet the prompts outside the body."""
    width, height = figure.get_size_inches()
    figure.set_size_inches(width, height + _PROFILE_INCHES)
    share = _PROFILE_INCHES / (height + _PROFILE_INCHES)
    figure.get_layout_engine().set(rect=(0, share, 1, 1 - share))  # pyright: ignore
    prompts, *backgrounds = profiles.values()
    labels = {"radial": "radial offset (mm)", "tof": "TOF position (mm)"}
    for column, (axis, mm) in enumerate(axes_mm.items()):
        panel = figure.add_axes(
            ((column + 0.15) / len(axes_mm), 0.18 * share, 0.8 / len(axes_mm), 0.72 * share)
        )
        panel.plot(mm, getattr(prompts, axis), color="black", linewidth=1, label="prompts")
        panel.stackplot(
            mm, *(getattr(each, axis) for each in backgrounds), labels=list(profiles)[1:], alpha=0.6
        )
        tidy(panel, labels[axis], "counts")
        if column == 0:
            panel.legend(frameon=False, fontsize="small")
