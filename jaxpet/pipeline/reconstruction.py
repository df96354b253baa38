"""From a scanner's files to an image, as `jaxpet reconstruct` goes."""

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxpet import io
from jaxpet.geometry import Events, ImageGrid
from jaxpet.geometry.sinogram import Geometry
from jaxpet.io.files import PathLike
from jaxpet.io.summary import describe_acquisition, describe_geometry, describe_grid, joined
from jaxpet.models import Model
from jaxpet.physics.terms import PerBin
from jaxpet.pipeline.corrections import Report, model_keywords
from jaxpet.pipeline.filters import smoothed
from jaxpet.pipeline.grids import chosen_grid
from jaxpet.pipeline.maps import read_maps
from jaxpet.pipeline.measurement import Binning, Measurement, chosen_binning, open_prompts, read_measurement
from jaxpet.pipeline.memory import check_memory
from jaxpet.pipeline.methods import solve
from jaxpet.pipeline.model import scan_terms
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
        geometry: The model's bins: those, with time-of-flight bins if the events have continuous times.
        backgrounds: Each bin's expected "randoms", "scatter" and given "background", if there are any.
    """

    image: io.Image
    steps: dict[str, str]
    seconds: dict[str, float]
    measurement: Measurement = field(repr=False)
    geometry: Geometry = field(repr=False)
    backgrounds: dict[str, PerBin] = field(repr=False)

    def profiles(self) -> dict[str, Profiles]:
        """The prompts, and whichever of randoms, scatter and given background the model has."""
        scan = self.measurement
        is_same = self.geometry.tof == scan.geometry.tof
        prompts = scan.profiles if is_same else profiles_of_events(scan.prompts, self.geometry)  # pyright: ignore
        found = {name: profiles_of_term(term, self.geometry) for name, term in self.backgrounds.items()}
        return {"prompts": prompts} | found

    def write_background(self, name: str, path: PathLike, *, overwrite: bool = False) -> None:
        """Write one of the `backgrounds` as a sinogram, which `background=` takes back."""
        if name not in self.backgrounds:
            raise ValueError(f"The model has no {name!r}. It has {list(self.backgrounds)}.")
        term, times = self.backgrounds[name], self.measurement.acquisition
        write_term(path, term, self.geometry, self.image.position, times, overwrite)


class _Modelled(NamedTuple):
    model: Model
    grid: ImageGrid
    geometry: Geometry
    backgrounds: dict[str, PerBin]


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
    _check_widths(chosen, grid)
    check_memory(binning, grid, chosen)
    mu = _attenuation_map(chosen, binning.geometry, grid, source.position)
    scan = read_measurement(prompts, source, binning, chosen)
    _report_inputs(scan, grid, mu, note)
    clock.append(time.perf_counter())

    model, solved_on, geometry, backgrounds = _modelled(chosen, scan, binning, grid, mu, note)
    clock.append(time.perf_counter())

    counts = scan.prompts.counts if isinstance(scan.prompts, Events) else scan.prompts
    schedule = {"subsets": chosen.subsets, "iterations": chosen.iterations, "beta": chosen.beta}
    values = solve(
        model, counts, solved_on, chosen.algorithm, **schedule, checkpoint=checkpoint, report=note
    ).image
    if (smooth_mm := chosen.per_axis("smooth_mm", grid.ndim)) is not None:
        note("filter", f"Gaussian, {joined(smooth_mm)} mm FWHM")
        values = smoothed(values, solved_on, smooth_mm)
    values = np.asarray(values if solved_on == grid else io.resample(values, solved_on, grid), np.float32)
    if not values.any():
        raise ValueError("The image is empty: no counts cross the grid. Check the grid and the factors.")
    spans = np.diff([*clock, time.perf_counter()]).round(2).tolist()
    seconds: dict[str, float] = dict(zip(("reading", "corrections", "solver"), spans, strict=True))
    unit = None if chosen.calibration is None else "Bq/mL"
    return ReconstructedScan(
        io.Image(values, grid, source.position, unit), steps, seconds, scan, geometry, backgrounds
    )


def _modelled(
    settings: Settings,
    scan: Measurement,
    binning: Binning,
    grid: ImageGrid,
    mu: io.Image | None,
    report: Report,
) -> _Modelled:
    """Only what the solver and the result need, so that the other sinograms are freed before the run."""
    keywords = model_keywords(settings, scan, report)
    keywords |= {} if mu is None else {"mu": mu.values, "mu_grid": mu.grid}
    terms = scan_terms(scan.prompts, scan.geometry, grid, enlarge_grid=True, **keywords)
    window = keywords["scatter"]
    del keywords
    if terms.grid != grid:
        report("enlarged", f"to {describe_grid(terms.grid)}, which hold the activity")
        check_memory(binning, terms.grid, settings)
    if terms.scatter_estimate is not None:
        report(
            "scatter",
            f"{float(terms.scatter_estimate.fraction):.1%} of the trues and scatter, for "
            f"{window.low_kev:g} to {window.high_kev:g} keV at a resolution of {window.resolution:g}",
        )
    model = jax.block_until_ready(terms.model(scan.prompts, settings.per_axis("resolution_mm", grid.ndim)))
    parts = {"randoms": terms.randoms, "scatter": terms.scatter, "background": terms.other_background}
    backgrounds = {name: part for name, part in parts.items() if part is not None}
    return _Modelled(model, terms.grid, terms.geometry, backgrounds)


def _check_widths(settings: Settings, grid: ImageGrid) -> None:
    for name in ("resolution_mm", "smooth_mm"):
        widths = settings.per_axis(name, grid.ndim)
        if widths is not None and not 0 <= min(widths) <= max(widths) <= max(grid.size_mm):
            raise ValueError(f"`{name}=` must lie between 0 and the image's size, {max(grid.size_mm):g} mm.")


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
