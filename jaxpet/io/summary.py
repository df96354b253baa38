"""Grids, geometries and acquisitions in words, as rows of a name and a text."""

from collections.abc import Sequence

from jaxpet.geometry import TOF, ImageGrid, ParallelBeam, Scanner
from jaxpet.geometry.sinogram import Geometry
from jaxpet.io.contents import Acquisition


def describe_grid(grid: ImageGrid) -> str:
    return (
        f"{joined(grid.shape)} ({', '.join('zyx'[-grid.ndim :])}) voxels of {joined(grid.voxel_mm)} mm, "
        f"centred at ({joined(grid.center_mm, ', ')}) mm"
    )


def describe_geometry(geometry: Geometry) -> dict[str, str]:
    axes = ["tof"] * (geometry.tof is not None) + ["plane", "view", "radial"]
    if isinstance(geometry, ParallelBeam):
        axes.remove("plane")
        rows = {"lines": f"parallel, {geometry.bin_mm:g} mm apart"}
    else:
        scanner, segments, arc_bin_mm = geometry.scanner, geometry.segments, geometry.arc_bin_mm
        rows = {
            "scanner": describe_scanner(scanner),
            "segments": f"{len(segments)}, with ring differences {segments[0].min_difference} to "
            f"{segments[-1].max_difference}",
            "lines": f"view mashing {geometry.mash}, view offset {scanner.view_offset_deg:g} degrees, "
            + (f"arc-corrected to {arc_bin_mm:g} mm" if arc_bin_mm else "not arc-corrected"),
        }
    if isinstance(geometry, ParallelBeam) or geometry.scanner.has_rings:
        rows["field"] = f"{2 * geometry.fov_radius_mm:.0f} mm wide"
    return {
        "sinogram": f"{joined(geometry.shape)} ({', '.join(axes)}) bins",
        **rows,
        **describe_tof(geometry.tof),
    }


def describe_acquisition(scan: Acquisition) -> dict[str, str]:
    start, window = scan.start_s or 0, scan.energy_window_kev
    rows = {
        "time": scan.duration_s and f"from {start:g} to {start + scan.duration_s:g} s",
        "half-life": scan.half_life_s and f"{scan.half_life_s:g} s",
        "energy": window and f"from {window[0]:g} to {window[1]:g} keV",
    }
    return {name: text for name, text in rows.items() if text}


def describe_scanner(scanner: Scanner) -> str:
    return (
        f"{scanner.name or 'unnamed'}: {scanner.rings} x {scanner.crystals_per_ring} crystals on a "
        f"{'cylinder' if scanner.is_cylinder else 'polygon'} of radius {scanner.radius_mm:g} mm, "
        f"rings from {scanner.ring_z_mm[0] + 0:g} to {scanner.ring_z_mm[-1]:g} mm"
    )


def describe_tof(tof: TOF | None) -> dict[str, str]:
    if tof is None:
        return {}
    return {"tof": f"{tof.bins} bins of {tof.bin_mm:.4g} mm, resolution {tof.fwhm_mm:.4g} mm FWHM"}


def joined(numbers: Sequence[float], separator: str = " x ") -> str:
    return separator.join(f"{number:g}" for number in numbers)
