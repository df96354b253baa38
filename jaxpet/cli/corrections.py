"""The model that the options describe. Each correction is reported as it is made."""

import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
from jaxtyping import ArrayLike

from jaxpet import io, physics, pipeline
from jaxpet._checks import check_nonnegative
from jaxpet.cli import numbers, terms
from jaxpet.cli.options import Reconstruct
from jaxpet.geometry import ImageGrid, SinogramGeometry
from jaxpet.models import EmissionModel
from jaxpet.operators import LinearOperator
from jaxpet.physics.normalisation import per_crystal
from jaxpet.physics.terms import plus, times
from jaxpet.projectors import projector

Report = Callable[[str, str], None]

# Span 11 makes neighbouring planes differ by a fifth, which gives a roughness of 0.36.
_STRIPED = 0.15


def sinogram_model(
    options: Reconstruct,
    scan: io.Sinogram,
    events: io.ListMode | None,
    operator: LinearOperator,
    grid: ImageGrid,
    mu: io.Image | None,
    report: Report,
) -> EmissionModel:
    """`events` is the file that `scan` was histogrammed from, if it was."""
    geometry = scan.geometry
    window = _energy_window(options, scan)
    scale = counts_per_unit(options, scan.acquisition, report)
    weights = terms.product(options.factors or [], options.divide_by or [], geometry)
    background = terms.summed("--background", options.background or [], geometry)
    additive = terms.summed("--additive", options.additive or [], geometry)
    efficiencies = _efficiencies(options.efficiencies, scan)

    weights = times(weights * scale, _crystal_pairs(options, scan, events, efficiencies, weights, report))
    background = plus(background, _randoms(options, scan, efficiencies, report))
    survival = 1.0
    if mu is not None:
        survival = physics.attenuation_factors(projector(geometry.with_tof(None), mu.grid), mu.values)
    factors = times(weights, survival)
    if options.additive:
        background = plus(background, times(factors, additive))
    if window is not None and mu is not None and isinstance(geometry, SinogramGeometry):
        estimate = pipeline.estimate_scatter(
            scan.values,
            geometry,
            grid,
            mu.values,
            mu_grid=mu.grid,
            normalisation=weights,
            randoms=background,
            survival=survival,
            window=window,
        )
        background = plus(background, estimate.scatter)
        report(
            "scatter",
            f"{float(estimate.fraction):.1%} of the trues and scatter, for {window.low_kev:g} to "
            f"{window.high_kev:g} keV at a resolution of {window.resolution:g}",
        )
    return EmissionModel(operator, factors, background)


def counts_per_unit(options: Reconstruct, scan: io.Acquisition, report: Report) -> float:
    if options.calibration is None:
        return 1.0
    duration_s = scan.duration_s if options.duration_s is None else options.duration_s
    if duration_s is None:
        raise ValueError(f"{options.prompts} does not give the scan's duration. Give it with --duration-s.")
    if options.half_life is None and scan.half_life_s is None:
        raise ValueError(
            f"{options.prompts} does not give the half-life. Give it with --half-life, such as F-18."
        )
    half_life_s = scan.half_life_s if options.half_life is None else _half_life_s(options.half_life)
    start_s = (scan.start_s or 0) + (options.delay_s or 0)
    scale = float(physics.Calibration(options.calibration, duration_s, half_life_s, start_s).counts_per_unit)
    decay = "no decay"
    if half_life_s is not None:
        decay = f"decay corrected to {start_s:g} s before it, half-life {half_life_s:g} s"
    report("unit", f"Bq/mL in a frame of {duration_s:g} s, {decay}")
    return scale


def _half_life_s(text: str) -> float | None:
    def plain(name: str) -> str:
        # F-18, f18 and 18F are one nuclide.
        return "".join(sorted(name.lower().replace("-", ""), key=str.isdigit))

    if not terms.is_file(text):
        return float(text)
    known = {plain(name): seconds for name, seconds in physics.HALF_LIFE_S.items()} | {"none": None}
    if plain(text) not in known:
        raise ValueError(
            f"--half-life is {text!r}. Give seconds, none, or one of {', '.join(physics.HALF_LIFE_S)}."
        )
    return known[plain(text)]


def _energy_window(options: Reconstruct, scan: io.Sinogram) -> physics.EnergyWindow | None:
    if not options.scatter:
        return None
    if not isinstance(scan.geometry, SinogramGeometry):
        raise ValueError(
            "--scatter needs a scanner's sinogram, but this one has parallel lines. Leave it out."
        )
    ends = (
        numbers.interval("--energy-window-kev", options.energy_window_kev)
        or scan.acquisition.energy_window_kev
    )
    if ends is None:
        raise ValueError(
            f"{options.prompts} does not give the energy window. Give it with --energy-window-kev."
        )
    share = (
        scan.acquisition.energy_resolution if options.energy_resolution is None else options.energy_resolution
    )
    return physics.EnergyWindow(*ends) if share is None else physics.EnergyWindow(*ends, share)


def _efficiencies(path: Path | None, scan: io.Sinogram) -> ArrayLike | None:
    if path is None:
        return None
    geometry = _with_crystals("--efficiencies", scan)
    try:
        with path.open("rb") as file:
            values = np.lib.format.read_array(file).astype(np.float32)
    except ValueError as error:
        raise ValueError(
            f"{path} is not a whole .npy array of numbers ({error}). Write it with np.save."
        ) from None
    return per_crystal(f"--efficiencies {path}", values, geometry)


def _crystal_pairs(
    options: Reconstruct,
    scan: io.Sinogram,
    events: io.ListMode | None,
    efficiencies: ArrayLike | None,
    others: terms.PerBin,
    report: Report,
) -> ArrayLike:
    if options.crystal_pairs is None and not physics.has_crystal_pairs(scan.geometry):
        return 1.0
    # A scanner's normalisation has the pairs in it already.
    has_normalisation = any(map(terms.is_file, [*(options.factors or []), *(options.divide_by or [])]))
    wanted = options.crystal_pairs
    if wanted is None:
        wanted = efficiencies is not None or not has_normalisation
        _warn_of_stripes(scan, others, wanted)
    if not wanted:
        options.refuse("weighs the crystal pairs. Leave out --no-crystal-pairs", "efficiencies")
        report("pairs", "left to the given factors" if has_normalisation else "one in each bin")
        return 1.0
    geometry = _with_crystals("--crystal-pairs", scan)
    report("pairs", "counted in each bin" + ", with their efficiencies" * (efficiencies is not None))
    if events is not None and efficiencies is None:
        return events.factors(geometry)
    return physics.pairs_per_bin(geometry, efficiencies)


def _warn_of_stripes(scan: io.Sinogram, others: terms.PerBin, has_pairs: bool) -> None:
    """With a span, planes hold more and fewer ring pairs in turn, so the counts show a wrong default."""
    geometry = _with_crystals("--crystal-pairs", scan)
    planes, within = geometry.plane_of_rings(), (*range(scan.values.ndim - 3), -2, -1)
    pairs = np.bincount(planes[planes >= 0], minlength=geometry.planes)
    weights = others.mean(axis=(*range(others.ndim - 3), -2, -1)) if others.ndim else np.ones(geometry.planes)
    totals = scan.values.sum(axis=within, dtype=np.float64)
    used = (totals > 0) & (weights > 0) & (pairs > 0)
    if used.sum() < 5:
        return
    without = np.log(totals[used] / weights[used])
    roughness = [np.median(np.abs(np.diff(logs, 2))) for logs in (without, without - np.log(pairs[used]))]
    if roughness[has_pairs] > max(_STRIPED, 2 * roughness[not has_pairs]):
        advice = (
            "do not follow their numbers of crystal pairs, as in simulated or normalised data. "
            "Give --no-crystal-pairs"
            if has_pairs
            else "follow their numbers of crystal pairs, which the factors lack. Give --crystal-pairs"
        )
        warnings.warn(f"The planes' counts {advice}, or the image may have stripes.", stacklevel=1)


def _randoms(options: Reconstruct, scan: io.Sinogram, live: ArrayLike | None, report: Report) -> ArrayLike:
    if options.randoms is False:
        options.refuse("gives the randoms. Leave out --no-randoms", "delayed")
        return 0.0
    if options.delayed is not None:
        # A number would pass for a term, so the name is made absolute.
        delayed = terms.read("--delayed", str(options.delayed.absolute()), scan.geometry)
    elif scan.delayed is not None and scan.delayed.any():
        check_nonnegative(
            f"delayed events of {options.prompts}", delayed := scan.delayed, "Copy the file again."
        )
        if options.randoms is None and (options.background or options.additive):
            warnings.warn(
                "Randoms are fitted to the file's delayed events and added to the given background. Give "
                "--no-randoms if that has them already, or --randoms if not.",
                stacklevel=1,
            )
    else:
        options.refuse(
            f"needs delayed events, and {options.prompts} has none. Give them with --delayed", "randoms"
        )
        return 0.0
    report("randoms", f"fitted to {delayed.sum(dtype=np.float64):,.0f} delayed events")
    return physics.randoms_from_delayed(delayed, _with_crystals("Fitting randoms", scan), live=live)


def _with_crystals(purpose: str, scan: io.Sinogram) -> SinogramGeometry:
    if not physics.has_crystal_pairs(scan.geometry):
        raise ValueError(
            f"{purpose} needs bins of crystal pairs, but these are arc-corrected, resampled or parallel."
        )
    return scan.geometry
