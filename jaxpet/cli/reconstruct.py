"""`jaxpet reconstruct`: from counts to an image, a picture of it and a record of the settings."""

import dataclasses
import importlib.metadata
import json
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import ArrayLike

from jaxpet import io
from jaxpet._checks import check_nonnegative
from jaxpet.cli import corrections, images, numbers, picture
from jaxpet.cli.checkpoint import Checkpoint
from jaxpet.cli.corrections import Report
from jaxpet.cli.defaults import default_mash, default_span
from jaxpet.cli.filters import smoothed
from jaxpet.cli.info import describe_acquisition, describe_geometry, describe_grid, show
from jaxpet.cli.methods import Method
from jaxpet.cli.options import Algorithm, Reconstruct
from jaxpet.geometry import ImageGrid, SinogramGeometry
from jaxpet.io.files import contents_of, image_files, states_origin
from jaxpet.io.output import check_writable, staged
from jaxpet.models import ListModeModel, Model
from jaxpet.physics import GaussianBlur
from jaxpet.projectors import projector

_BYTES_FOR_AN_EVENT = 4
# A subset of a list needs enough events to leave no part of the image empty.
_EVENTS_FOR_A_VIEW = 10_000
_HISTOGRAM_OPTIONS = ("span", "mash", "template")
_TERM_OPTIONS = ("crystal_pairs", "efficiencies", "factors", "divide_by", "background", "additive", "delayed")


class _Setting(NamedTuple):
    """What is settled before any counts are looked at."""

    grid: ImageGrid
    resolution: GaussianBlur | None
    mu: io.Image | None


def run(options: Reconstruct) -> None:
    _refuse_idle_options(options)
    source = _opened(options)
    output, position = options.output, source.position
    outputs = image_files(output, position)
    stem = re.sub(r"(?i)\.(hv|nii|nii\.gz)$", "", output.name)
    preview, record = options.preview or output.with_name(f"{stem}.png"), output.with_name(f"{stem}.json")
    picture.prepare(preview)
    check_writable([*outputs, preview, record], options.overwrite)
    saved = options.checkpoint or output.with_name(f"{stem}.checkpoint")
    if saved.resolve() in [path.resolve() for path in (*outputs, preview, record)]:
        raise ValueError(f"--checkpoint {saved} is also an output. Choose another name.")
    check_writable([saved], overwrite=True)

    if isinstance(source, io.Sinogram):
        lines = source.geometry
    else:
        lines = _histogram_geometry(options, source) if source.has_rings else source.scanner
    grid = images.grid_for(options, lines, position)
    smoothing = images.blur_for("--smooth-mm", options.smooth_mm, grid)
    resolution = images.blur_for("--resolution-mm", options.resolution_mm, grid)
    setting = _Setting(grid, resolution, images.attenuation_map(options, lines, position, grid))

    steps: dict[str, str] = {}

    def report(name: str, text: str) -> None:
        steps[name] = text
        show({name: text})

    if isinstance(source, io.Sinogram):
        method, model, counts = _binned(options, source, None, setting, report)
    elif isinstance(lines, SinogramGeometry):
        scan = source.histogram(lines, numbers.interval("--frame-s", options.frame_s), progress=True)
        method, model, counts = _binned(options, scan, source, setting, report)
    else:
        method, model, counts = _unbinned(options, source, setting, report)
    report("method", str(method))
    checkpoint = Checkpoint(saved, options.checkpoint_every, repr(method), model, counts, report)
    image = method.solve(model, counts, grid, checkpoint)
    if not image.any():
        raise ValueError("The image is empty: no counts cross the grid. Check the grid and the factors.")
    image = np.asarray(image if smoothing is None else smoothed(image, smoothing), np.float32)

    total = float(np.asarray(counts).sum(dtype=np.float64)) if smoothing is None else None
    figure = picture.preview(image, grid, f"{options.prompts.name}: {method}", total)
    with staged([*outputs, preview, record], options.overwrite) as drafts:
        io.write_image(drafts[output], image, grid, position=position)
        picture.save(figure, drafts[preview])
        _write_record(drafts[record], options, grid, steps)
    saved.unlink(missing_ok=True)
    show({"image": str(output), "picture": str(preview), "settings": str(record)})


def _refuse_idle_options(options: Reconstruct) -> None:
    if options.attenuation is None:
        options.refuse("needs a map. Give it with --attenuation", "attenuation_unit", "kvp", "scatter")
    if options.origin and all(states_origin(path) for path in (options.attenuation, options.like) if path):
        raise ValueError("--origin is for DICOM and for NIfTI from other programs. Leave it out.")
    if not options.scatter:
        options.refuse("is for --scatter. Give that too", "energy_window_kev", "energy_resolution")
    if options.calibration is None:
        options.refuse("is for --calibration. Give that too; 1 will do", "duration_s", "half_life", "delay_s")


def _opened(options: Reconstruct) -> io.Sinogram | io.ListMode:
    if contents_of(options.prompts) == "list mode":
        return io.read_listmode(options.prompts)
    options.refuse("is for list mode. Leave it out with a sinogram", "frame_s", *_HISTOGRAM_OPTIONS)
    return io.read_sinogram(options.prompts)


def _histogram_geometry(options: Reconstruct, source: io.ListMode) -> SinogramGeometry:
    if options.template is not None:
        options.refuse("is set by --template. Give one of the two", "span", "mash")
        if not isinstance(geometry := io.read_geometry(options.template), SinogramGeometry):
            raise ValueError(f"--template {options.template} has parallel lines. Give a scanner's sinogram.")
        return geometry
    span = options.span or default_span(source.scanner.rings)
    # Going by the whole file gives all of its frames the same bins, and so the same grid.
    mash = options.mash or default_mash(source.geometry(span=span), source.size_bytes / _BYTES_FOR_AN_EVENT)
    return source.geometry(span=span, mash=mash)


def _binned(
    options: Reconstruct, scan: io.Sinogram, events: io.ListMode | None, setting: _Setting, report: Report
) -> tuple[Method, Model, ArrayLike]:
    (grid, resolution, mu), geometry, path = setting, scan.geometry, options.prompts
    method = Method.of(options, geometry.views)
    check_nonnegative(str(path), scan.values, "Give the raw prompts, and the randoms with --background.")
    if not (total := scan.values.sum(dtype=np.float64)):
        raise ValueError(f"{path} holds no counts. Check that it is the measured data.")
    _report_scan(
        f"{total:,.0f} counts in {describe_geometry(geometry)['sinogram']}", scan.acquisition, setting, report
    )
    operator = projector(geometry, grid)
    operator = operator if resolution is None else operator @ resolution
    return method, corrections.sinogram_model(options, scan, events, operator, grid, mu, report), scan.values


def _unbinned(
    options: Reconstruct, source: io.ListMode, setting: _Setting, report: Report
) -> tuple[Method, Model, ArrayLike]:
    reason = f"needs a sinogram, but the crystals of {options.prompts} do not form identical rings"
    options.refuse(f"{reason}. Leave it out", *_HISTOGRAM_OPTIONS, *_TERM_OPTIONS, "randoms", "scatter")
    if options.algorithm == Algorithm.MAXENT:
        raise ValueError(f"maxent {reason}. Use another algorithm.")
    (grid, resolution, mu), frame_s = setting, numbers.interval("--frame-s", options.frame_s)
    totals = source.totals(frame_s, progress=True)
    if not totals.prompts:
        raise ValueError(f"{options.prompts} holds no prompts. Check that it is the measured data.")
    if totals.delayed and options.randoms is None:
        warnings.warn(f"Randoms are not corrected: that {reason}.", stacklevel=1)
    method = Method.of(options, max(options.subsets or 1, totals.prompts // _EVENTS_FOR_A_VIEW))
    _report_scan(f"{totals.prompts:,} events, in list mode", totals.acquisition, setting, report)
    scale = corrections.counts_per_unit(options, totals.acquisition, report)

    events = source.events(frame_s)
    lines = source.lines(events[events.is_prompt])
    operator = projector(lines, grid)
    sensitivity = scale * (
        source.sensitivity(grid) if mu is None else source.sensitivity(grid, mu.values, mu.grid)
    )
    if resolution is not None:
        operator, sensitivity = operator @ resolution, resolution.T(sensitivity)
    # With no background, an event's own factor cancels from every update.
    return method, ListModeModel(operator, sensitivity), lines.counts


def _report_scan(prompts: str, acquisition: io.Acquisition, setting: _Setting, report: Report) -> None:
    report("prompts", prompts)
    if time := describe_acquisition(acquisition).get("time"):
        report("time", time)
    report("grid", describe_grid(setting.grid))
    if setting.mu is not None:
        report("map", describe_grid(setting.mu.grid))


def _write_record(path: Path, options: Reconstruct, grid: ImageGrid, steps: dict[str, str]) -> None:
    given = {name: value for name, value in dataclasses.asdict(options).items() if value not in (None, [])}
    record = {
        "versions": {name: importlib.metadata.version(name) for name in ("jaxpet", "jax")},
        "folder": Path.cwd(),
        "options": given,
        "grid": {"shape": grid.shape, "voxel_mm": grid.voxel_mm, "center_mm": grid.center_mm},
        "steps": steps,
    }
    path.write_text(json.dumps(record, indent=2, default=str) + "\n", encoding="utf-8")
