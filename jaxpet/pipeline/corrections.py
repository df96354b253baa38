"""From the settings of a reconstruction to the keywords of `corrected_model`."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import ArrayLike

from jaxpet import physics
from jaxpet.geometry import SinogramGeometry
from jaxpet.physics.normalisation import per_crystal
from jaxpet.pipeline import given
from jaxpet.pipeline.measurement import Measurement
from jaxpet.pipeline.settings import Settings

Report = Callable[[str, str], None]

# Each correction: how a header's name for it starts, and the settings that make it.
_CORRECTIONS = {
    "normalisation": ("normali", ("norm", "efficiencies", "crystal_pairs")),
    "attenuation": ("atten", ("attenuation",)),
    "randoms": ("random", ("randoms", "delayed")),
    "scatter": ("scatter", ("scatter",)),
    "decay": ("decay", ()),
}
# Span 11 makes neighbouring planes differ by a fifth, which gives a roughness of 0.36.
_STRIPED = 0.15
_NO_PAIRS = "needs bins of crystal pairs, but these are arc-corrected, resampled or parallel. Leave it out"


def model_keywords(settings: Settings, scan: Measurement, report: Report) -> dict[str, Any]:
    """All but the map, the resolution and the scan itself. Each correction is reported."""
    for name in _applied(scan):
        settings.refuse(
            f"would correct {scan.path} twice: its header lists {name} among the applied corrections. "
            "Leave it out, or give the raw prompts",
            *_CORRECTIONS[name][1],
        )
    window, calibration = _energy_window(settings, scan), _calibration(settings, scan, report)
    holds_pairs = settings.crystal_pairs is False and settings.norm is None
    keywords = {
        "factors": given.product(settings.factors, settings.divide_by, scan.geometry, holds_pairs),
        "background": given.background("background", settings.background, scan),
        "additive": given.background("additive", settings.additive, scan),
        **_normalisation(settings, scan, report),
        "delayed": _delayed(settings, scan, report),
        "calibration": calibration,
        "scatter": window,
    }
    _report_what_is_missing(settings, scan, keywords["delayed"] is not None, report)
    return keywords


def _applied(scan: Measurement) -> list[str]:
    stated = " ".join(scan.corrections)
    return [name for name, (stem, _) in _CORRECTIONS.items() if stem in stated]


def _has_factor_files(settings: Settings) -> bool:
    return any(map(given.is_file, (*settings.factors, *settings.divide_by)))


def _calibration(settings: Settings, scan: Measurement, report: Report) -> physics.Calibration | None:
    if settings.calibration is None:
        return None
    stated = scan.acquisition
    duration_s = stated.duration_s if settings.duration_s is None else settings.duration_s
    if duration_s is None:
        raise ValueError(f"{scan.path} does not give the scan's duration. Give it with `duration_s=`.")
    if settings.half_life is None and stated.half_life_s is None:
        raise ValueError(f"{scan.path} does not give the half-life. Give it with `half_life=`, such as F-18.")
    half_life_s = stated.half_life_s if settings.half_life is None else _half_life_s(settings.half_life)
    if half_life_s is not None and "decay" in _applied(scan):
        raise ValueError(
            f"{scan.path} is corrected for decay already, its header says. Give `half_life=none`."
        )
    start_s = (stated.start_s or 0) + (settings.delay_s or 0)
    calibration = physics.Calibration(settings.calibration, duration_s, half_life_s, start_s)
    decay = "no decay"
    if half_life_s is not None:
        decay = f"decay corrected to {start_s:g} s before it, half-life {half_life_s:g} s"
    report("unit", f"Bq/mL in a frame of {duration_s:g} s, {decay}")
    return calibration


def _half_life_s(half_life: float | str) -> float | None:
    def plain(name: str) -> str:
        # F-18, f18 and 18F are one nuclide.
        return "".join(sorted(name.lower().replace("-", ""), key=str.isdigit))

    if not isinstance(half_life, str):
        return half_life
    known = {plain(name): seconds for name, seconds in physics.HALF_LIFE_S.items()} | {"none": None}
    if plain(half_life) not in known:
        raise ValueError(
            f"`half_life=` is {half_life!r}. Give seconds, none, or one of {', '.join(physics.HALF_LIFE_S)}."
        )
    return known[plain(half_life)]


def _energy_window(settings: Settings, scan: Measurement) -> physics.EnergyWindow | None:
    if not settings.scatter:
        return None
    if not isinstance(scan.geometry, SinogramGeometry):
        raise ValueError(
            "`scatter=` needs a scanner's sinogram, but this one has parallel lines. Leave it out."
        )
    sources = (settings, scan.acquisition, scan.geometry.scanner)
    ends = next((source.energy_window_kev for source in sources if source.energy_window_kev), None)
    if ends is None:
        raise ValueError(f"{scan.path} does not give the energy window. Give it with `energy_window_kev=`.")
    resolutions = [source.energy_resolution for source in sources if source.energy_resolution is not None]
    return physics.EnergyWindow(*ends, *resolutions[:1])


def _normalisation(settings: Settings, scan: Measurement, report: Report) -> dict[str, Any]:
    """The keyword that says how many counts each bin's crystals give; none for the builder's default."""
    geometry = scan.geometry
    if settings.norm is not None:
        report("pairs", f"in the normalisation {settings.norm}")
        return {"normalisation": given.normalisation(settings.norm, geometry)}
    if not physics.has_crystal_pairs(geometry):
        settings.refuse(_NO_PAIRS, "crystal_pairs", "efficiencies")
        return {}
    if settings.crystal_pairs is False or "normalisation" in _applied(scan):
        report("pairs", "left to the given factors" if _has_factor_files(settings) else "one in each bin")
        return {"normalisation": 1.0}
    if settings.efficiencies is not None:
        report("pairs", "counted in each bin, with their efficiencies")
        return {"efficiencies": _efficiencies(settings, geometry)}
    if settings.crystal_pairs is None:
        if _has_factor_files(settings) and (
            scan.normalisation is not None or not _has_one_pair_a_bin(geometry)
        ):
            raise ValueError(
                "Not every bin is one pair of perfect crystals, and a sinogram in `factors=` or `divide_by=` "
                "may or may not say so. If it is a normalisation, give it with `norm=`, or add "
                "`crystal_pairs=False`. If not, as with attenuation factors, add `crystal_pairs=True`."
            )
        _warn_of_stripes(scan, geometry)
    if scan.normalisation is None:
        report("pairs", "counted in each bin")
        return {}
    report("pairs", "counted in each bin, with the file's efficiencies")
    return {"normalisation": scan.normalisation}


def _has_one_pair_a_bin(geometry: SinogramGeometry) -> bool:
    return not geometry.merges_pairs and bool(physics.pairs_per_bin(geometry).all())


def _efficiencies(settings: Settings, geometry: SinogramGeometry) -> ArrayLike:
    path = settings.efficiencies
    try:
        with open(path, "rb") as file:  # pyright: ignore
            values = np.lib.format.read_array(file).astype(np.float32)
    except ValueError as error:
        raise ValueError(
            f"{path} is not a whole .npy array of numbers ({error}). Write it with np.save."
        ) from None
    return per_crystal(f"efficiencies={path}", values, geometry)


def _warn_of_stripes(scan: Measurement, geometry: SinogramGeometry) -> None:
    """With a span, planes hold more and fewer ring pairs in turn, and measured counts follow them."""
    planes, totals = geometry.plane_of_rings(), scan.profiles.plane
    pairs = np.bincount(planes[planes >= 0], minlength=geometry.planes)
    used = (totals > 0) & (pairs > 0)
    if used.sum() < 5:
        return
    logs = np.log(totals[used])
    without, with_pairs = (np.median(np.abs(np.diff(each, 2))) for each in (logs, logs - np.log(pairs[used])))
    if with_pairs > max(_STRIPED, 2 * without):
        warnings.warn(
            "The planes' counts do not follow their numbers of crystal pairs, as in simulated or normalised "
            "data. Give `crystal_pairs=False`, or the image may have stripes.",
            stacklevel=1,
        )


def _delayed(settings: Settings, scan: Measurement, report: Report) -> Any:
    if settings.randoms is False or "randoms" in _applied(scan):
        return None
    if settings.delayed is not None:
        counts, share = given.delayed(settings.delayed, scan)
        # Without a time-of-flight axis they stand for the whole window.
        delayed, total = counts if share == 1 else counts / np.float32(share), counts.sum(dtype=np.float64)
    elif total := scan.delayed_total:
        delayed = scan.delayed
        if settings.randoms is None and (settings.background or settings.additive):
            warnings.warn(
                "Randoms are fitted to the file's delayed events and added to the given background. Give "
                "`randoms=False` if that has them already, or `randoms=True` if not.",
                stacklevel=1,
            )
    else:
        settings.refuse(
            f"needs delayed events, and {scan.path} has none. Give them with `delayed=`", "randoms"
        )
        return None
    if not physics.has_crystal_pairs(scan.geometry):
        raise ValueError(
            f"Fitting randoms {_NO_PAIRS} with `randoms=False`, and give them with `background=`."
        )
    report("randoms", f"fitted to {total:,.0f} delayed events")
    return delayed


def _report_what_is_missing(settings: Settings, scan: Measurement, has_randoms: bool, report: Report) -> None:
    """A given term may stand for a correction, and only the user knows whether it does."""
    has_factors, has_background = _has_factor_files(settings), bool(settings.background or settings.additive)
    has_efficiencies = scan.normalisation is not None and settings.crystal_pairs is not False
    corrections = {
        "normalisation": (settings.norm or settings.efficiencies or has_efficiencies, has_factors),
        "attenuation": (settings.attenuation, has_factors),
        "randoms": (has_randoms, has_background),
        "scatter": (settings.scatter, has_background),
        # Without a calibration, the image has no scale that dead time could change.
        "dead time": (settings.calibration is None, bool(settings.factors or settings.divide_by)),
    }
    left = {
        name: maybe for name, (made, maybe) in corrections.items() if not made and name not in _applied(scan)
    }
    if names := [name for name, maybe in left.items() if not maybe]:
        report("missing", f"not corrected for {', '.join(names)}")
    if names := [name for name, maybe in left.items() if maybe]:
        report(
            "assumed",
            f"not corrected for {', '.join(names)}, unless the given factors and background do that",
        )
