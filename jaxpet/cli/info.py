"""`jaxpet info`: what a file holds."""

from collections.abc import Sequence

import numpy as np
import typer

from jaxpet import io
from jaxpet.cli.options import Info
from jaxpet.geometry import TOF, ImageGrid, ParallelBeam, Scanner
from jaxpet.io.contents import Geometry
from jaxpet.io.files import contents_of, format_of


def run(options: Info) -> None:
    file, kind = options.file, contents_of(options.file)
    # Read first: any folder passes for DICOM until then.
    layout = io.read_listmode(file) if kind == "list mode" else io.read_layout(file)
    show({"format": f"{format_of(file)} {kind}"})
    if isinstance(layout, io.ListMode):
        _show_listmode(layout, options.layout_only)
        return
    show({"image": describe_grid(layout)} if isinstance(layout, ImageGrid) else describe_geometry(layout))
    if options.layout_only:
        return
    contents = io.read_image(file) if kind == "image" else io.read_sinogram(file)
    show({"position": contents.position or "not stated", "values": _summary(contents.values)})
    if isinstance(contents, io.Sinogram):
        show({} if contents.delayed is None else {"delayed": _summary(contents.delayed)})
        show(describe_acquisition(contents.acquisition))
    elif contents.unit is not None:
        show({"unit": contents.unit + (f", at {contents.kvp:g} kVp" if contents.kvp else "")})


def _show_listmode(scan: io.ListMode, layout_only: bool) -> None:
    crystals = scan.scanner.crystals_per_ring
    loose = f"{scan.scanner.name or 'unnamed'}: {crystals:,} crystals that do not form identical rings"
    show({"scanner": _describe_scanner(scan.scanner) if scan.has_rings else loose})
    show(_describe_tof(scan.tof) | {"position": scan.position or "not stated"})
    if not layout_only:
        totals = scan.totals(progress=True)
        show({"events": f"{totals.prompts:,} prompts, {totals.delayed:,} delayed"})
        show(describe_acquisition(totals.acquisition))


def _summary(values: np.ndarray) -> str:
    low, high, total = values.min(), values.max(), values.sum(dtype=np.float64)
    return f"{values.dtype}, from {low:.6g} to {high:.6g}, sum {total:.10g}"


def show(rows: dict[str, str]) -> None:
    for name, text in rows.items():
        typer.echo(f"{name:<9} {text}")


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
            "scanner": _describe_scanner(scanner),
            "segments": f"{len(segments)}, with ring differences {segments[0].min_difference} to "
            f"{segments[-1].max_difference}",
            "lines": f"view mashing {geometry.mash}, view offset {scanner.view_offset_deg:g} degrees, "
            + (f"arc-corrected to {arc_bin_mm:g} mm" if arc_bin_mm else "not arc-corrected"),
        }
    rows["field"] = f"{2 * geometry.fov_radius_mm:.0f} mm wide"
    return {
        "sinogram": f"{_joined(geometry.shape)} ({', '.join(axes)}) bins",
        **rows,
        **_describe_tof(geometry.tof),
    }


def describe_acquisition(scan: io.Acquisition) -> dict[str, str]:
    start, window = scan.start_s or 0, scan.energy_window_kev
    rows = {
        "time": scan.duration_s and f"from {start:g} to {start + scan.duration_s:g} s",
        "half-life": scan.half_life_s and f"{scan.half_life_s:g} s",
        "energy": window and f"from {window[0]:g} to {window[1]:g} keV",
    }
    return {name: text for name, text in rows.items() if text}


def _describe_scanner(scanner: Scanner) -> str:
    return (
        f"{scanner.name or 'unnamed'}: {scanner.rings} x {scanner.crystals_per_ring} crystals on a "
        f"{'cylinder' if scanner.is_cylinder else 'polygon'} of radius {scanner.radius_mm:g} mm, "
        f"rings from {scanner.ring_z_mm[0] + 0:g} to {scanner.ring_z_mm[-1]:g} mm"
    )


def _describe_tof(tof: TOF | None) -> dict[str, str]:
    if tof is None:
        return {}
    return {"tof": f"{tof.bins} bins of {tof.bin_mm:.4g} mm, resolution {tof.fwhm_mm:.4g} mm FWHM"}


def _joined(numbers: Sequence[float], separator: str = " x ") -> str:
    return separator.join(f"{number:g}" for number in numbers)
