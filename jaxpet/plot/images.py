"""Slices of images, in radiological display: anterior and the head are up, the patient's left is right."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxpet._checks import check_shape
from jaxpet.geometry import ImageGrid
from jaxpet.plot.style import ColourScale, Where, add_title, check_room, panels

_VIEWS = ("axial", "coronal", "sagittal")
_PANEL_INCHES = 3.2
_PANELS_IN_A_ROW = 4
_DIFFERENCE_NAME = re.compile(r"\b(diff|difference|error|residual|bias|minus)s?\b| - ", re.IGNORECASE)
_ROUNDING = 1e-3


def compare(
    grid: ImageGrid | None = None,
    *,
    at_mm: Sequence[float] | None = None,
    vmax: float | None = None,
    cmap: str | None = None,
    ax: Where = None,
    **images: Any,
) -> Figure:
    """Show images side by side on one colour scale, each under its keyword. 3D images get three views each.

    Differences share a second scale, centred on 0 if they are signed. An image counts as one if it has under
    half of another's total, and has negative values or a word such as "error" or "bias" in its name.

    Args:
        grid: Gives axes in mm. By default that of a phantom or file among the images; failing that, the axes
            count voxels.
        at_mm: The `(z, y, x)` that the views of 3D images pass through. By default the middle.
        vmax: The top of the colour scale. It and `cmap` leave the differences' scale alone.
        cmap: The name of a Matplotlib colour map.
        ax: Axes to draw in: one for each image, or in 3D one row of them for each view that you want.
        images: Arrays, phantoms, reconstructions or images read from files, all of one shape.

    Example:
        >>> compare(truth=phantom, em=mlem(model, counts))
    """
    if not images:
        raise ValueError("There is nothing to show. Name each image, as in `compare(truth=x, em=y)`.")
    arrays, slicer = _unpacked(images, grid, at_mm)
    tall, wide = slicer.grid.size_mm[-2:]
    if slicer.grid.ndim == 2:
        rows = math.ceil(len(arrays) / _PANELS_IN_A_ROW)
        columns, views, heights = math.ceil(len(arrays) / rows), [None], [tall] * rows
    else:
        long = slicer.grid.size_mm[0]
        rows, columns, views, heights = 3, len(arrays), [0, 1, 2], [tall, long, long * wide / tall]
    inches = _PANEL_INCHES * np.clip(np.array(heights) / wide, 0.2, 1.5)
    size = (_PANEL_INCHES * columns + 1.3, inches.sum() + 0.7 * rows)
    figure, axes = panels(ax, rows, columns, size, "compressed", height_ratios=heights)
    check_room(axes, len(arrays), "images")
    cells = [(name, view) for view in views[: axes.size // len(arrays)] for name in arrays]
    pictures = {(name, view): slicer.cut(arrays[name], view) for name, view in cells}
    scales = _scales(pictures, vmax, cmap)
    for panel, (name, view) in zip(axes.flat, cells, strict=False):
        slicer.draw(panel, pictures[name, view], view, scales[name])
        panel.set_title("" if view else name.replace("_", " "))
        if view is not None:
            panel.set_ylabel(f"{slicer.caption(view)}\n{panel.get_ylabel()}")
    if ax is None:
        for panel in axes[:, 1:].flat:
            panel.set_ylabel("")
            panel.tick_params(labelleft=False)
        for panel in axes.flat[len(cells) :]:
            panel.set_axis_off()
    _add_bars(axes, [scales[name] for name, _ in cells])
    return figure


def _scales(
    pictures: dict[tuple[str, int | None], np.ndarray], vmax: float | None, cmap: str | None
) -> dict[str, ColourScale]:
    """Each image's scale: one for all differences, and one for the rest."""
    by_name: dict[str, list[np.ndarray]] = {}
    for (name, _), picture in pictures.items():
        by_name.setdefault(name, []).append(picture)
    differences = _differences(by_name)
    others = [name for name in by_name if name not in differences]
    scales = {}
    for names in filter(None, (others, differences)):
        own = [picture for name in names for picture in by_name[name]]
        choices = (None, None) if names is differences else (vmax, cmap)
        scales |= dict.fromkeys(names, ColourScale(own, *choices, differences=names is differences))
    return scales


def _differences(pictures: dict[str, list[np.ndarray]]) -> list[str]:
    """Those that are signed or named so, and have a small total. A noisy FBP image keeps its total."""
    totals, suspects = {}, []
    for name, own in pictures.items():
        values = np.concatenate([picture[np.isfinite(picture)] for picture in own])
        totals[name] = values.sum()
        is_signed = values.min(initial=0) < -_ROUNDING * values.max(initial=0)
        if is_signed or _DIFFERENCE_NAME.search(name.replace("_", " ")):
            suspects.append(name)
    plain = [totals[name] for name, own in pictures.items() if not ColourScale(own, None, None).is_signed]
    return [name for name in suspects if totals[name] < max(plain, default=-np.inf) / 2]


def _add_bars(axes: np.ndarray, scales: list[ColourScale]) -> None:
    """One bar after each block of neighbouring panels that share a scale."""
    if len(set(scales)) == 1:
        scales[0].add_bar(axes[: math.ceil(len(scales) / axes.shape[1]), : len(scales)])
        return
    rows = [scales[first : first + axes.shape[1]] for first in range(0, len(scales), axes.shape[1])]
    for row, alike in itertools.groupby(range(len(rows)), rows.__getitem__):
        block = axes[list(alike)]
        for scale, columns in itertools.groupby(range(len(row)), row.__getitem__):
            scale.add_bar(block[:, list(columns)])


def orthogonal(
    image: Any,
    grid: ImageGrid | None = None,
    *,
    at_mm: Sequence[float] | None = None,
    vmax: float | None = None,
    cmap: str | None = None,
    title: str | None = None,
    ax: Where = None,
) -> Figure:
    """Show the axial, coronal and sagittal views through one point. The arguments are those of `compare`.

    A 2D image, or a single plane, has only its axial view. With `ax`, it draws a view in each of the axes.
    """
    arrays, slicer = _unpacked({"image": image}, grid, at_mm)
    tall, wide = slicer.grid.size_mm[-2:]
    if slicer.grid.ndim == 2:
        views, widths, height = [None], [wide], tall
    else:
        views, widths, height = [0, 1, 2], [wide, wide, tall], max(tall, slicer.grid.size_mm[0])
    per_mm = 1.1 * _PANEL_INCHES / max(*widths, height)
    title_inches = 0.3 * len((title or "").splitlines())
    size = (per_mm * sum(widths) + 0.8 * len(views) + 0.9, per_mm * height + 1.0 + title_inches)
    figure, axes = panels(ax, 1, len(views), size, width_ratios=widths)
    views = views[: axes.size]
    pictures = [slicer.cut(arrays["image"], view) for view in views]
    scale = ColourScale(pictures, vmax, cmap)
    for panel, view, picture in zip(axes.flat, views, pictures, strict=False):
        slicer.draw(panel, picture, view, scale)
        panel.set_title("" if view is None else slicer.caption(view))
    _add_bars(axes, [scale] * len(views))
    add_title(title, axes, is_own_figure=ax is None)
    return figure


class _Slicer:
    """Cuts and draws views. A view is the axis that it is perpendicular to, or `None` for a 2D image."""

    def __init__(self, grid: ImageGrid, unit: str, at_mm: Sequence[float] | None) -> None:
        point = np.asarray(grid.center_mm if at_mm is None else at_mm, float)
        half = np.array(grid.size_mm) / 2
        self.low, self.high = grid.center_mm - half, grid.center_mm + half
        if point.shape != half.shape or not ((self.low <= point) & (point <= self.high)).all():
            raise ValueError(
                f"`at_mm={at_mm}` must be a point of the image, between {self.low.tolist()} and "
                f"{self.high.tolist()} {unit}, in (z, y, x) order."
            )
        self.index = [int(np.abs(axis - p).argmin()) for axis, p in zip(grid.axes_mm(), point, strict=True)]
        self.grid, self.unit = grid, unit

    def cut(self, image: np.ndarray, view: int | None) -> np.ndarray:
        return (image if view is None else image.take(self.index[view], axis=view)).astype(float)

    def caption(self, view: int) -> str:
        position = self.grid.axes_mm()[view][self.index[view]]
        return f"{_VIEWS[view]}, {'zyx'[view]} = {round(position, 1) + 0:g}{' mm' * (self.unit == 'mm')}"

    def draw(self, panel: Axes, picture: np.ndarray, view: int | None, scale: ColourScale) -> None:
        down, right = (-2, -1) if view is None else (axis for axis in range(3) if axis != view)
        extent = (self.low[right], self.high[right], self.high[down], self.low[down])
        panel.imshow(picture, scale.cmap, scale.norm, extent=extent, origin="upper", aspect="equal")
        panel.set(xlabel=f"{'zyx'[right]} ({self.unit})", ylabel=f"{'zyx'[down]} ({self.unit})")
        panel.tick_params(labelsize="small")


def _unpacked(
    images: dict[str, Any], grid: ImageGrid | None, at_mm: Sequence[float] | None
) -> tuple[dict[str, np.ndarray], _Slicer]:
    if not isinstance(grid, ImageGrid | None):
        raise TypeError(
            f"`grid` is a {type(grid).__name__}, not an `ImageGrid`. "
            "`compare` takes its images by name, as in `compare(grid, truth=x)`."
        )
    arrays = {name: _array(name, image) for name, image in images.items()}
    if grid is None:
        grids = {image.grid for image in images.values() if hasattr(image, "grid")}
        if len(grids) > 1:
            raise ValueError("The images lie on different grids. Plot them apart, or pass the `grid` to use.")
        grid = next(iter(grids), None)
    unit, shape = "voxels" if grid is None else "mm", next(iter(arrays.values())).shape
    grid = grid or ImageGrid(shape, 1.0, [(n - 1) / 2 for n in shape])
    for name, array in arrays.items():
        check_shape(name, array, grid.shape)
    if grid.ndim == 3 and grid.shape[0] == 1:
        grid, at_mm = ImageGrid(grid.shape[1:], grid.voxel_mm[1:], grid.center_mm[1:]), None
        arrays = {name: array[0] for name, array in arrays.items()}
    return arrays, _Slicer(grid, unit, at_mm)


def _array(name: str, image: Any) -> np.ndarray:
    """The voxels of a phantom, a reconstruction, a file or a bare array."""
    held = (getattr(image, field) for field in ("activity", "image", "values") if hasattr(image, field))
    array = np.asarray(next(held, image))
    if array.dtype == object:
        raise TypeError(f"`{name}` is a {type(image).__name__}. Pass an image that it holds.")
    if array.ndim not in (2, 3):
        raise ValueError(
            f"`{name}` has shape {array.shape}, but an image is (y, x) or (z, y, x). "
            "Reshape it, or pick one of a batch."
        )
    return array
