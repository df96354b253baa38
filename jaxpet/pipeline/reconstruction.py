"""From a scanner's files to an image, as `jaxpet reconstruct` goes."""

import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxpet import io
from jaxpet.geometry import Events, ImageGrid
from jaxpet.geometry.sinogram import Geometry
from jaxpet.io.files import PathLike
from jaxpet.io.summary import describe_acquisition, describe_geometry, describe_grid, joined
from jaxpet.pipeline.corrections import Report, model_keywords
from jaxpet.pipeline.filters import smoothed
from jaxpet.pipeline.grids import chosen_grid
from jaxpet.pipeline.maps import read_maps
from jaxpet.pipeline.measurement import Measurement, chosen_binning, open_prompts, read_measurement
from jaxpet.pipeline.memory import check_memory
from jaxpet.pipeline.methods import solve
from jaxpet.pipeline.model import ScanTerms, scan_terms
from jaxpet.pipeline.profiles import Profiles, profiles_of_events, profiles_of_term
from jaxpet.pipeline.saving import write_term
from jaxpet.pipeline.settings import Settings
from jaxpet.solvers import Checkpoint


@dataclass(frozen=True, eq=False)
class ReconstructedScan:
    """The result of `reconstruct`.

    Attributes:
        image: The values, with their grid, the patient's position and any unit.
        steps: What was done, by the name of each step.
        seconds: The time that the "reading", the "corrections" and the "solver" took.
        measurement: The prompts and their geometry.
        terms: The model's normalisation, attenuation, randoms and scatter.
    """

    image: io.Image
    steps: dict[str, str]
    seconds: dict[str, float]
    measurement: Measurement = field(repr=False)
    terms: ScanTerms = field(repr=False)

    def profiles(self) -> dict[str, Profiles]:
        """The prompts, and whichever of randoms, scatter and given background the model has."""
        scan, terms = self.measurement, self.terms
        # Events with continuous times get their time-of-flight bins only with the model.
        is_same = terms.geometry.tof == scan.geometry.tof
        prompts = scan.profiles if is_same else profiles_of_events(scan.prompts, terms.geometry)  # pyright: ignore
        parts = {"randoms": terms.randoms, "scatter": terms.scatter, "background": terms.other_background}
        found = {
            name: profiles_of_term(part, terms.geometry) for name, part in parts.items() if part is not None
        }
        return {"prompts": prompts} | found

    def write_term(self, name: str, path: PathLike, *, overwrite: bool = False) -> None:
        """Write the expected "randoms" or "scatter" as a sinogram, which `background=` takes back."""
        if name not in ("randoms", "scatter") or name not in self.steps:
            raise ValueError(f"The run made no estimate of {name!r}, only those that its `steps` name.")
        term, times = getattr(self.terms, name), self.measurement.acquisition
        write_term(path, term, self.terms.geometry, self.image.position, times, overwrite)


def reconstruct(
    prompts: PathLike, *, checkpoint: Checkpoint | None = None, report: Report | None = None, **settings: Any
) -> ReconstructedScan:
    """The image of a sinogram or a list-mode file: what `jaxpet reconstruct` makes of it.

    Args:
        prompts: An Interfile sinogram, an mMR list-mode header, or a PETSIRD file.
        checkpoint: Where a long run saves its state, and resumes from.
        report: Called with each step's name and a line about it, as the step is made; `print` will do.
        settings: The fields of `Settings`.

    Example:
        >>> image = reconstruct("scan.l.hdr", attenuation="mu.hv", scatter=True, calibration=2.1e-9).image
    """
    chosen, steps, clock = Settings(**settings), {}, [time.perf_counter()]

    def note(name: str, text: str) -> None:
        steps[name] = text
        if report is not None:
            report(name, text)

    source = open_prompts(prompts, chosen)
    binning = chosen_binning(source, chosen)
    if not binning.keeps_events and (chosen.subsets or 1) > (views := binning.geometry.views):
        raise ValueError(f"`subsets={chosen.subsets}` exceeds the {views} views. Use at most {views}.")
    grid = chosen_grid(chosen, binning.geometry, source.position)
    resolution_mm, smooth_mm = (_widths_mm(chosen, name, grid) for name in ("resolution_mm", "smooth_mm"))
    check_memory(binning, grid, chosen)
    mu = _attenuation_map(chosen, binning.geometry, grid, source.position)
    scan = read_measurement(prompts, source, binning, chosen)
    _report_inputs(scan, grid, mu, note)
    clock.append(time.perf_counter())

    keywords = model_keywords(chosen, scan, note)
    keywords |= {} if mu is None else {"mu": mu.values, "mu_grid": mu.grid}
    terms = scan_terms(scan.prompts, scan.geometry, grid, enlarge_grid=True, **keywords)
    if terms.grid != grid:
        note("enlarged", f"to {describe_grid(terms.grid)}, which hold the activity")
        check_memory(binning, terms.grid, chosen)
    if terms.scatter_estimate is not None:
        window = keywords["scatter"]
        note(
            "scatter",
            f"{float(terms.scatter_estimate.fraction):.1%} of the trues and scatter, for "
            f"{window.low_kev:g} to {window.high_kev:g} keV at a resolution of {window.resolution:g}",
        )

    model = terms.model(scan.prompts, resolution_mm)
    clock.append(time.perf_counter())

    counts = scan.prompts.counts if isinstance(scan.prompts, Events) else scan.prompts
    schedule = {"subsets": chosen.subsets, "iterations": chosen.iterations, "beta": chosen.beta}
    values = solve(
        model, counts, terms.grid, chosen.algorithm, **schedule, checkpoint=checkpoint, report=note
    ).image
    if smooth_mm is not None:
        note("filter", f"Gaussian, {joined(smooth_mm)} mm FWHM")
        values = smoothed(values, terms.grid, smooth_mm)
    values = np.asarray(values if terms.grid == grid else io.resample(values, terms.grid, grid), np.float32)
    if not values.any():
        raise ValueError("The image is empty: no counts cross the grid. Check the grid and the factors.")
    spans = np.diff([*clock, time.perf_counter()]).round(2).tolist()
    seconds: dict[str, float] = dict(zip(("reading", "corrections", "solver"), spans, strict=True))
    unit = None if chosen.calibration is None else "Bq/mL"
    return ReconstructedScan(io.Image(values, grid, source.position, unit), steps, seconds, scan, terms)


def _widths_mm(settings: Settings, name: str, grid: ImageGrid) -> list[float] | None:
    widths = settings.per_axis(name, grid.ndim)
    if widths is not None and not 0 <= min(widths) <= max(widths) <= max(grid.size_mm):
        raise ValueError(f"`{name}=` must lie between 0 and the image's size, {max(grid.size_mm):g} mm.")
    return widths


def _attenuation_map(
    settings: Settings, geometry: Geometry, grid: ImageGrid, position: str | None
) -> io.Image | None:
    if not settings.attenuation:
        return None
    origin = settings.checked_origin(grid.ndim)
    return read_maps(
        settings.attenuation,
        geometry,
        grid,
        settings.attenuation_unit,
        position=position,
        origin=origin,
        kvp=settings.kvp,
    )


def _report_inputs(scan: Measurement, grid: ImageGrid, mu: io.Image | None, report: Report) -> None:
    if isinstance(scan.prompts, Events):
        report("prompts", f"{len(scan.prompts):,} events, in list mode")
    else:
        report(
            "prompts", f"{scan.profiles.total:,.0f} counts in {describe_geometry(scan.geometry)['sinogram']}"
        )
    if time := describe_acquisition(scan.acquisition).get("time"):
        report("time", time)
    report("grid", describe_grid(grid))
    if mu is not None:
        report("map", describe_grid(mu.grid))
