"""Slices of images, in radiological display: anterior and the head are up, the patient's left is right."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxpet._checks import check_shape
from jaxpet.geometry import ImageGrid
from jaxpet.plot.style import ColourScale, panels

_VIEWS = ("axial", "coronal", "sagittal")
_PANEL_INCHES = 3.2
_PANELS_IN_A_ROW = 4


def compare(
    grid: ImageGrid | None = None,
    *,
    at_mm: Sequence[float] | None = None,
    vmax: float | None = None,
    cmap: str | None = None,
    **images: Any,
) -> Figure:
    """Show images side by side on one colour scale, each under its keyword. 3D images get three views each.

    Args:
        grid: Gives axes in mm. By default that of a phantom or file among the images; failing that, the axes
            count voxels.
        at_mm: The `(z, y, x)` that the views of 3D images pass through. By default the middle.
        vmax: The top of the colour scale.
        cmap: The name of a Matplotlib colour map.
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
    figure, axes = panels(rows, columns, size, "compressed", height_ratios=heights)
    cells = [(name, view) for view in views for name in arrays]
    pictures = [slicer.cut(arrays[name], view) for name, view in cells]
    scale = ColourScale(pictures, vmax, cmap)
    for panel, (name, view), picture in zip(axes.flat, cells, pictures, strict=False):
        slicer.draw(panel, picture, view, scale)
        panel.set_title("" if view else name.replace("_", " "))
        if view is not None:
            panel.set_ylabel(f"{slicer.caption(view)}\n{panel.get_ylabel()}")
    for panel in axes[:, 1:].flat:
        panel.set_ylabel("")
        panel.tick_params(labelleft=False)
    for panel in axes.flat[len(cells) :]:
        panel.set_axis_off()
    scale.add_bar(figure, axes)
    return figure


def orthogonal(
    image: Any,
    grid: ImageGrid | None = None,
    *,
    at_mm: Sequence[float] | None = None,
    vmax: float | None = None,
    cmap: str | None = None,
    title: str | None = None,
) -> Figure:
    """Show the axial, coronal and sagittal views through one point. The arguments are those of `compare`.

    A 2D image, or a single plane, has only its axial view.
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
    figure, axes = panels(1, len(views), size, width_ratios=widths)
    pictures = [slicer.cut(arrays["image"], view) for view in views]
    scale = ColourScale(pictures, vmax, cmap)
    for panel, view, picture in zip(axes.flat, views, pictures, strict=True):
        slicer.draw(panel, picture, view, scale)
        panel.set_title("" if view is None else slicer.caption(view))
    scale.add_bar(figure, axes)
    if title:
        figure.suptitle(title, parse_math=False)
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
