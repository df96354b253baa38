"""Slices of sinograms."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from jaxpet._checks import check_shape, whole_number
from jaxpet.geometry import ParallelBeam, SinogramGeometry
from jaxpet.geometry.sinogram import Geometry
from jaxpet.geometry.views import offsets_from_axis
from jaxpet.plot.style import ColourScale, Where, add_title, panels


class _Axis(NamedTuple):
    label: str
    centers: np.ndarray

    @property
    def edges(self) -> np.ndarray:
        if len(self.centers) == 1:
            return self.centers + np.array([-0.5, 0.5])
        padded = np.pad(self.centers.astype(float), 1, "reflect", reflect_type="odd")
        return (padded[1:] + padded[:-1]) / 2


def sinogram(
    values: Any,
    geometry: Geometry | None = None,
    *,
    plane: int | None = None,
    view: int = 0,
    vmax: float | None = None,
    cmap: str | None = None,
    title: str | None = None,
    ax: Where = None,
) -> Figure:
    """Show one plane's views, summed over time of flight, and beside it one view's planes and TOF bins.

    Args:
        values: An array, or a sinogram read from a file.
        geometry: Gives axes in mm and degrees. Without it they count bins, and three axes mean
            `(plane, view, radial)`.
        plane: The plane to show. By default the middle one, which is the central direct plane.
        view: The view whose planes (those of the same segment) and TOF bins to show.
        vmax: The top of the colour scales.
        cmap: The name of a Matplotlib colour map.
        title: A heading for the figure.
        ax: Axes to draw in, for as many of the panels as there are axes.
    """
    geometry = geometry or getattr(values, "geometry", None)
    data = np.asarray(getattr(values, "values", values))
    if geometry is not None:
        if not isinstance(geometry, Geometry):
            raise TypeError(f"`geometry` is a {type(geometry).__name__}, not a sinogram's. Leave it out.")
        check_shape("values", data, geometry.shape)
    if data.ndim not in (2, 3, 4):
        raise ValueError(
            f"`values` has shape {data.shape}, but a sinogram is ([tof,] [plane,] view, radial)."
        )
    if isinstance(geometry, ParallelBeam):
        data = data[..., None, :, :]
    data = data.reshape((1,) * (4 - data.ndim) + data.shape)
    tof_bins, planes, views, _ = data.shape
    plane = _index("plane", planes // 2 if plane is None else plane, planes)
    view = _index("view", view, views)
    segment = _segment_of(plane, planes, geometry)
    tof_axis, plane_axis, view_axis, radial_axis = _axes(data.shape, segment, geometry)

    heading = [f"plane {plane}"] * (planes > 1)
    summed = ["all TOF bins"] * (tof_bins > 1)
    pictures = [(heading + summed, view_axis, data[:, plane].sum(axis=0, dtype=float))]
    if planes > 1:
        pictures.append(([f"view {view}", *summed], plane_axis, data[:, segment, view].sum(0, dtype=float)))
    if tof_bins > 1:
        pictures.append(([*heading, f"view {view}"], tof_axis, data[:, plane, view].astype(float)))

    figure, axes = panels(ax, 1, len(pictures), (4.4 * len(pictures) + 0.4, 3.8))
    for panel, (caption, axis, picture) in zip(axes.flat, pictures, strict=False):
        scale = ColourScale([picture], vmax, cmap)
        panel.pcolormesh(
            radial_axis.edges, axis.edges, picture, cmap=scale.cmap, norm=scale.norm, rasterized=True
        )
        panel.set(xlabel=radial_axis.label, ylabel=axis.label, title=", ".join(caption))
        panel.invert_yaxis()
        panel.tick_params(labelsize="small")
        scale.add_bar(np.array([[panel]]))
    add_title(title, axes, is_own_figure=ax is None)
    return figure


def _index(name: str, index: int, count: int) -> int:
    if whole_number(name, index, 0) >= count:
        raise ValueError(f"`{name}` must lie between 0 and {count - 1}, but it is {index}.")
    return index


def _segment_of(plane: int, planes: int, geometry: Geometry | None) -> slice:
    if not isinstance(geometry, SinogramGeometry):
        return slice(0, planes)
    starts = np.cumsum([0, *(segment.planes for segment in geometry.segments)])
    following = np.searchsorted(starts, plane, side="right")
    return slice(starts[following - 1], starts[following])


def _axes(shape: tuple[int, ...], segment: slice, geometry: Geometry | None) -> list[_Axis]:
    names = ("TOF bin", "plane", "view", "radial bin")
    tof, plane, view, radial = (_Axis(name, np.arange(n)) for name, n in zip(names, shape, strict=True))
    if geometry is None:
        return [tof, plane, view, radial]
    if geometry.tof is not None:
        tof = _Axis("TOF position (mm)", (tof.centers - tof.centers.mean()) * geometry.tof.bin_mm)
    view = _Axis("angle from view 0 (degrees)", 180 * np.array(geometry.view_indices) / geometry.views)
    if isinstance(geometry, SinogramGeometry):
        plane = _Axis("z (mm)", np.mean(geometry.axial_endpoints(), axis=0)[segment])
        start, end = geometry.transaxial_endpoints()
    else:
        start, end = geometry.endpoints()
    # On a block scanner a bin's distance from the axis varies a little from view to view.
    return [tof, plane, view, _Axis("radial offset (mm)", offsets_from_axis(start, end).mean(axis=0))]
