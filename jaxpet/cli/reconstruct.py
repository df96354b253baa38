"""`jaxpet reconstruct`: from counts to an image, a picture of it and a record of the settings."""

import contextlib
import dataclasses
import importlib.metadata
import json
import re
from pathlib import Path
from typing import Any

from jaxpet import io, pipeline, solvers
from jaxpet.cli import picture
from jaxpet.cli.info import show
from jaxpet.cli.options import Reconstruct
from jaxpet.io.files import image_files
from jaxpet.io.output import check_writable, staged
from jaxpet.pipeline.saving import sinogram_files

_NUMBERS = ("frame_s", "energy_window_kev", "resolution_mm", "shape", "voxel_mm", "center_mm", "smooth_mm")


def run(options: Reconstruct) -> None:
    settings, output = _settings(options), options.output
    stem = re.sub(r"(?i)\.(hv|nii|nii\.gz)$", "", output.name)
    preview, record = options.preview or output.with_name(f"{stem}.png"), output.with_name(f"{stem}.json")
    checkpoint = options.checkpoint or output.with_name(f"{stem}.checkpoint")
    terms = {"randoms": options.save_randoms, "scatter": options.save_scatter}
    terms = {name: path for name, path in terms.items() if path is not None}
    outputs = [
        *image_files(output, None),
        preview,
        record,
        *(f for p in terms.values() for f in sinogram_files(p)),
    ]
    picture.prepare(preview)
    check_writable(outputs, options.overwrite)
    check_writable([checkpoint], overwrite=True)
    _check_distinct(outputs, checkpoint)

    scan = pipeline.reconstruct(
        options.prompts,
        checkpoint=solvers.Checkpoint(checkpoint, options.checkpoint_every),
        report=lambda name, text: show({name: text}),
        **settings,
    )
    figure = picture.preview(scan, f"{options.prompts.name}: {scan.steps['method']}")
    with staged(outputs, options.overwrite) as drafts:
        io.write_image(drafts[output], scan.image.values, scan.image.grid, position=scan.image.position)
        for name, path in terms.items():
            scan.write_background(name, drafts[path])
        picture.save(figure, drafts[preview])
        _write_record(drafts[record], options, scan)
    checkpoint.unlink(missing_ok=True)
    saved = {"saved": ", ".join(map(str, terms.values()))} if terms else {}
    show({"image": str(output), **saved, "picture": str(preview), "settings": str(record)})


def _settings(options: Reconstruct) -> dict[str, Any]:
    """The options that are settings of the library, with numbers in place of their text."""
    settings = {field.name: getattr(options, field.name) for field in dataclasses.fields(pipeline.Settings)}
    for name in _NUMBERS:
        if isinstance(numbers := _parsed(settings[name], many=True), str):
            raise ValueError(f"`{name}=` is {numbers!r}. Give numbers, with commas between them.")
        settings[name] = numbers
    for name in ("factors", "divide_by", "background", "additive"):
        settings[name] = [_parsed(term) for term in settings[name] or []]
    settings["half_life"] = _parsed(options.half_life)
    settings["origin"] = _parsed(options.origin and options.origin.lower(), many=True)
    if options.save_scatter and not options.scatter:
        raise ValueError("`save_scatter=` is for `scatter=True`. Give that too.")
    if options.save_randoms and options.randoms is False:
        raise ValueError("`save_randoms=` needs the randoms. Leave out `randoms=False`.")
    # Asking for the randoms refuses at once a scan that has none.
    return settings | ({"randoms": True} if options.save_randoms else {})


def _parsed(text: str | None, many: bool = False) -> Any:
    """The number or numbers in a text, or else the text."""
    if text is not None:
        with contextlib.suppress(ValueError):
            return tuple(map(float, text.split(","))) if many else float(text)
    return text


def _check_distinct(outputs: list[Path], checkpoint: Path) -> None:
    places = [path.resolve() for path in outputs]
    if checkpoint.resolve() in places:
        raise ValueError(f"--checkpoint {checkpoint} is also an output. Choose another name.")
    for path in places:
        if places.count(path) > 1:
            raise ValueError(f"{path} is the name of two outputs. Choose another for one of them.")


def _write_record(path: Path, options: Reconstruct, scan: pipeline.ReconstructedScan) -> None:
    record = {
        "versions": {name: importlib.metadata.version(name) for name in ("jaxpet", "jax")},
        "folder": Path.cwd(),
        "options": {name: value for name, value in vars(options).items() if value not in (None, [])},
        "grid": dataclasses.asdict(scan.image.grid),
        "steps": scan.steps,
        "seconds": scan.seconds,
    }
    path.write_text(json.dumps(record, indent=2, default=str) + "\n", encoding="utf-8")
