"""`jaxpet info`: what a file holds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from jaxpet import io
from jaxpet.geometry import ImageGrid, ParallelBeam
from jaxpet.io.contents import Geometry


def info(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="An Interfile header or a NIfTI image.")],
    layout_only: Annotated[
        bool, typer.Option("--layout-only", help="Do not read the values, as for a template without data.")
    ] = False,
) -> None:
    """Describe an image or a sinogram."""
    layout = io.read_layout(file)
    show({"image": describe_grid(layout)} if isinstance(layout, ImageGrid) else describe_geometry(layout))
    if layout_only:
        return
    contents = io.read(file)
    values = contents.values
    low, high, total = values.min(), values.max(), values.sum(dtype=np.float64)
    summary = f"{values.dtype}, from {low:.6g} to {high:.6g}, sum {total:.10g}"
    show({"position": contents.position or "not stated", "values": summary})


def show(rows: dict[str, str]) -> None:
    for name, text in rows.items():
        typer.echo(f"{name:<10}{text}")


def describe_grid(grid: ImageGrid) -> str:
    return (
        f"{_joined(grid.shape)} ({', '.join('zyx'[-grid.ndim :])}) voxels of {_joined(grid.voxel_mm)} mm, "
        f"centred at ({_joined(grid.center_mm, ', ')}) mm"
    )


def describe_geometry(geometry: Geometry) -> dict[str, str]:
    axes = ["tof"] * (geometry.tof is not None) + ["plane", "view", "radial"]
    if isinstance(geometry, ParallelBeam):
        axes.remove("plane")
        rows = {"lines": f"parallel, {geometry.bin_mm:g} mm apart"}
    else:
        scanner, segments, arc_bin_mm = geometry.scanner, geometry.segments, geometry.arc_bin_mm
        rows = {
            "scanner": f"{scanner.name or 'unnamed'}: {scanner.rings} x {scanner.crystals_per_ring} crystals "
            f"on a {'cylinder' if scanner.is_cylinder else 'polygon'} of radius {scanner.radius_mm:g} mm, "
            f"rings from {scanner.ring_z_mm[0] + 0:g} to {scanner.ring_z_mm[-1]:g} mm",
            "segments": f"{len(segments)}, with ring differences {segments[0].min_difference} to "
            f"{segments[-1].max_difference}",
            "lines": f"view mashing {geometry.mash}, view offset {scanner.view_offset_deg:g} degrees, "
            + (f"arc-corrected to {arc_bin_mm:g} mm" if arc_bin_mm else "not arc-corrected"),
        }
    rows["field"] = f"{2 * geometry.fov_radius_mm:.0f} mm wide"
    if geometry.tof is not None:
        rows["tof"] = f"bins of {geometry.tof.bin_mm:.4g} mm, resolution {geometry.tof.fwhm_mm:.4g} mm FWHM"
    return {"sinogram": f"{_joined(geometry.shape)} ({', '.join(axes)}) bins", **rows}


def _joined(numbers: Sequence[float], separator: str = " x ") -> str:
    return separator.join(f"{number:g}" for number in numbers)
