"""The prompts of a scan as they will be reconstructed: a sinogram, a list's histogram, or its events."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from jaxpet import io
from jaxpet.geometry import Events, Scanner, SinogramGeometry
from jaxpet.geometry.scanner import PROPERTIES
from jaxpet.geometry.sinogram import Geometry
from jaxpet.io.files import PathLike, contents_of
from jaxpet.physics import has_crystal_pairs
from jaxpet.physics.terms import PerBin
from jaxpet.pipeline.profiles import Profiles, profiles_of_counts, profiles_of_events
from jaxpet.pipeline.settings import Settings

_BINNING = ("span", "mash", "template")
# No format takes fewer, so the file's size bounds its events. None takes over three times as many.
_BYTES_FOR_AN_EVENT, _MOST_SLACK = 4, 3
# An event costs about as much as this many bins, in time and in memory.
_BINS_FOR_AN_EVENT = 15
# These fit in any memory, and are quick to count.
_FEW_EVENTS = 10**7
_NO_RINGS = "needs a sinogram, but the crystals do not form identical rings. Leave it out"


class Binning(NamedTuple):
    """The bins of a scan. For a list: at most how many events it has, and whether they stay events."""

    geometry: Geometry
    events: int | None
    keeps_events: bool


@dataclass(frozen=True, eq=False)
class Measurement:
    """What the file of the prompts gives.

    Attributes:
        path: The file.
        geometry: The bins that could have held a count.
        prompts: A sinogram, or events.
        profiles: Their sums along each axis.
        delayed: The delayed coincidences in the same form, if there are any.
        delayed_total: Their number.
        acquisition: The times of the frame, and what else the file says.
        normalisation: The file's own efficiencies of the bins, if it has any.
        corrections: What the file says has been corrected already.
    """

    path: PathLike
    geometry: Geometry
    prompts: np.ndarray | Events
    profiles: Profiles
    delayed: np.ndarray | Events | None
    delayed_total: float
    acquisition: io.Acquisition
    normalisation: PerBin | None
    corrections: frozenset[str]


def open_prompts(path: PathLike, settings: Settings) -> io.Sinogram | io.ListMode:
    if contents_of(path) == "list mode":
        return io.read_listmode(path)
    settings.refuse("is for list mode. Leave it out with a sinogram", "frame_s", "list_mode", *_BINNING)
    return io.read_sinogram(path)


def chosen_binning(source: io.Sinogram | io.ListMode, settings: Settings) -> Binning:
    """By default full resolution, as events or as a histogram, whichever is cheaper."""
    if isinstance(source, io.Sinogram):
        return Binning(source.geometry, None, False)
    needs_bins = settings.algorithm == "maxent"
    if needs_bins:
        settings.refuse("leaves out the empty bins, which maxent needs. Leave it out", "list_mode")
    geometry = _list_geometry(source, settings)
    if not source.has_rings and (needs_bins or settings.list_mode is False):
        raise ValueError(f"{'maxent' if needs_bins else '`list_mode=False`'} {_NO_RINGS}.")
    # Where rings differ, bins are projected one by one, as events are.
    bins_for_an_event = _BINS_FOR_AN_EVENT if geometry.scanner.offsets is None else 1
    events, break_even = (
        source.size_bytes // _BYTES_FOR_AN_EVENT,
        math.prod(geometry.shape) / bins_for_an_event,
    )
    # A histogram would lose the time of flight of events that share no bins for it.
    has_histogram = source.has_rings and (source.tof is not None or not source.is_timed)
    keeps_events = settings.list_mode
    if keeps_events is None and (needs_bins or any(map(settings.is_given, _BINNING))):
        keeps_events = False
    # Counting takes a pass through the file, so it is left out where the bound settles the matter.
    is_surely_histogram = settings.frame_s is None and events > max(_FEW_EVENTS, _MOST_SLACK * break_even)
    may_keep_events = keeps_events or (keeps_events is None and not (has_histogram and is_surely_histogram))
    if may_keep_events and events > min(break_even, _FEW_EVENTS):
        events = sum(source.totals(settings.frame_s)[:2])
    if keeps_events is None:
        keeps_events = events <= break_even or not has_histogram
    return Binning(geometry, events, keeps_events)


def read_measurement(
    path: PathLike, source: io.Sinogram | io.ListMode, binning: Binning, settings: Settings
) -> Measurement:
    geometry, normalisation, corrections = binning.geometry, None, frozenset()
    if isinstance(source, io.ListMode):
        assert isinstance(geometry, SinogramGeometry)
        normalisation = source.normalisation(geometry if source.has_rings else source.scanner)
        if not binning.keeps_events:
            source = source.histogram(geometry, settings.frame_s)
    if isinstance(source, io.Sinogram):
        prompts, delayed, acquisition, corrections = (
            source.values,
            source.delayed,
            source.acquisition,
            source.corrections,
        )
        profiles = profiles_of_counts(str(path), prompts, geometry)
        delayed_total = (
            0 if delayed is None else profiles_of_counts(f"delayed events of {path}", delayed, geometry).total
        )
    else:
        events, acquisition = source.frame(settings.frame_s)
        # Their times are of no more use, and would take a third of their memory.
        events = replace(events, time_s=None)
        if geometry.tof is None and source.tof is not None:
            events = events.without_tof()
        prompts, delayed = events.prompts, events.delayed
        profiles, delayed_total = profiles_of_events(prompts, geometry), len(delayed)  # pyright: ignore
    if acquisition.duration_s is None:
        acquisition = replace(acquisition, duration_s=settings.duration_s)
    if not profiles.total:
        raise ValueError(f"{path} holds no counts. Check that it is the measured data.")
    return Measurement(
        path, geometry, prompts, profiles, delayed, delayed_total, acquisition, normalisation, corrections
    )


def _list_geometry(source: io.ListMode, settings: Settings) -> SinogramGeometry:
    if not source.has_rings:
        settings.refuse(_NO_RINGS, *_BINNING)
        return SinogramGeometry.of_all_pairs(source.scanner, source.tof)
    if settings.template is not None:
        if not isinstance(geometry := io.read_geometry(settings.template), SinogramGeometry):
            raise ValueError(f"`template={settings.template}` has parallel lines. Give a scanner's sinogram.")
        return _with_gaps_of(source.scanner, geometry)
    if settings.span or settings.mash:
        return source.geometry(span=settings.span or 1, mash=settings.mash or 1)
    # A correction cannot be made finer, so the coarsest sets the bins.
    given = [io.read_geometry(path) for path in settings.sinogram_files]
    candidates = [source.geometry(), *(other for other in given if isinstance(other, SinogramGeometry))]
    tof = min((other.tof for other in candidates if other.tof), key=lambda tof: tof.bins, default=None)
    lines = min(candidates, key=lambda other: math.prod(other.shape[-3:]))
    return _with_gaps_of(source.scanner, lines.with_tof(source.tof and tof))


def _with_gaps_of(scanner: Scanner, geometry: SinogramGeometry) -> SinogramGeometry:
    """A header gives the bins, but only the list's own scanner knows which pairs can count."""
    own = geometry.scanner
    if own.crystals_mm().shape != scanner.crystals_mm().shape or not has_crystal_pairs(geometry):
        # The list will refuse it, with the cause.
        return geometry
    own = replace(own, **{name: getattr(scanner, name) for name in PROPERTIES})
    return SinogramGeometry(
        own, geometry.radial_bins, mash=geometry.mash, tof=geometry.tof, segments=geometry.segments
    )
