"""`jaxpet info`: what a file holds."""

import numpy as np
import typer

from jaxpet import io
from jaxpet.cli.options import Info
from jaxpet.geometry import ImageGrid
from jaxpet.io.files import contents_of, format_of
from jaxpet.io.summary import (
    describe_acquisition,
    describe_geometry,
    describe_grid,
    describe_scanner,
    describe_tof,
)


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
    show({"scanner": describe_scanner(scan.scanner) if scan.has_rings else loose})
    show(describe_tof(scan.tof) | {"position": scan.position or "not stated"})
    if not layout_only:
        totals = scan.totals()
        show({"events": f"{totals.prompts:,} prompts, {totals.delayed:,} delayed"})
        show(describe_acquisition(totals.acquisition))


def _summary(values: np.ndarray) -> str:
    low, high, total = values.min(), values.max(), values.sum(dtype=np.float64)
    return f"{values.dtype}, from {low:.6g} to {high:.6g}, sum {total:.10g}"


def show(rows: dict[str, str]) -> None:
    for name, text in rows.items():
        typer.echo(f"{name:<9} {text}")
