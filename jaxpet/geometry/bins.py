"""Which sinogram bin an event falls in, from its crystals or from its end points.

A bin is a flat 64-bit index into `geometry.shape`, and -1 stands for none.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

from jaxpet._checks import is_traced
from jaxpet.geometry.events import Events
from jaxpet.geometry.lines import Lines
from jaxpet.geometry.parallel import ParallelBeam
from jaxpet.geometry.scanner import Scanner, crystal_numbers, ring_angles
from jaxpet.geometry.sinogram import Geometry, SinogramGeometry

Bins = Int[np.ndarray, " event"]
Values = Float[np.ndarray, " event"]
AnyEvents = TypeVar("AnyEvents", bound=Events | Lines)

# Small enough for the temporaries to stay in cache.
_CHUNK = 2**15
# A table of all pairs in a ring of more crystals would cost more than it saves.
_MOST_TABULATED = 2048


class _Transaxial(NamedTuple):
    line: Bins  # a flat index into (view, radial)
    is_swapped: Bool[np.ndarray, " event"]  # whether the bin's line starts at the event's end


def bins_of_crystals(
    geometry: SinogramGeometry,
    start_crystal: ArrayLike,
    end_crystal: ArrayLike,
    tof_bin: ArrayLike | None = None,
) -> Bins:
    """The flat index into `geometry.shape` of each pair of crystals, or -1 if the sinogram has no such bin.

    Args:
        geometry: Any span and mashing.
        start_crystal: Numbered `ring * crystals_per_ring + crystal`. Either crystal may be the start.
        end_crystal: The other one.
        tof_bin: One of the geometry's time-of-flight bins, from 0 at the side of `start_crystal`.
    """
    scanner, tof = geometry.scanner, geometry.tof
    starts = crystal_numbers("start_crystal", start_crystal, scanner)
    ends = crystal_numbers("end_crystal", end_crystal, scanner)
    if (tof is None) != (tof_bin is None):
        raise ValueError("Give `tof_bin` if the geometry has time-of-flight bins, and only then.")
    tof_bins = starts if tof_bin is None else np.asarray(tof_bin)
    if not starts.shape == ends.shape == tof_bins.shape == (starts.size,):
        raise ValueError("Give one `start_crystal`, `end_crystal` and any `tof_bin` for each event.")
    table, planes = _tables(geometry)
    crystals, bins = scanner.crystals_per_ring, np.empty(len(starts), np.int64)
    for part in chunks(len(starts)):
        start, end = starts[part].astype(np.int32), ends[part].astype(np.int32)
        start_ring, end_ring = start // crystals, end // crystals
        start, end = start - start_ring * crystals, end - end_ring * crystals
        if table is None:
            line, swapped = _scanner_line(geometry, start, end)
        else:
            line, swapped = (column.take(start * crystals + end) for column in table)
        plane = planes.take((start_ring * scanner.rings + end_ring) * 2 + swapped)
        time = None
        if tof is not None:
            time = tof_bins[part].astype(np.int64)
            time += swapped * (tof.bins - 1 - 2 * time)
        bins[part] = _flat(geometry, time, plane, line)
    return bins


def bins_of_events(events: Events | Lines, geometry: Geometry) -> Bins:
    """The flat index into `geometry.shape` of each event, or -1 for padding and for events outside it.

    In a scanner the ends of `Lines` are where photons were detected, and may lie between crystals.
    Time-of-flight values go to the geometry's bins, which may be wider than the events' own.
    """
    bins = np.empty(len(checked_events(events)), np.int64)
    for part, values in binned_chunks(events, geometry):
        bins[part] = values
    return bins


def binned_chunks(events: Events | Lines, geometry: Geometry) -> Iterator[tuple[slice, Bins]]:
    """`bins_of_events`, a part at a time."""
    events = checked_events(events)
    _check_match(events, geometry)
    if isinstance(events, Events):
        assert isinstance(geometry, SinogramGeometry)
        for part in chunks(len(events), 8 * _CHUNK):
            some, tof = events[part], geometry.tof
            time = None if tof is None else _floor(tof_positions(some) / tof.bin_mm + tof.bins / 2)
            yield part, bins_of_crystals(geometry, some.start_crystal, some.end_crystal, time)
        return
    locate = None if isinstance(geometry, ParallelBeam) else crystal_locator(geometry.scanner)
    for part in chunks(len(events)):
        some = events[part]
        start, end = (np.array(points.T, float, order="C") for points in (some.start, some.end))
        if locate is None or isinstance(geometry, ParallelBeam):
            (line, swapped), shift_mm = _parallel_line(geometry, start, end)  # pyright: ignore
            plane = np.zeros_like(line)
        else:
            (start_ring, start_crystal), (end_ring, end_crystal) = locate(start), locate(end)
            line, swapped = _scanner_line(geometry, start_crystal, end_crystal)
            difference, shift_mm = np.where(swapped, -1, 1) * (start_ring - end_ring), 0.0
            plane = _plane(geometry, start_ring + end_ring, difference)
        time = None
        if (tof := geometry.tof) is not None:
            position_mm = np.where(swapped, -1, 1) * (tof_positions(some) + shift_mm)
            time = _floor(position_mm / tof.bin_mm + tof.bins / 2)
        yield part, _flat(geometry, time, plane, np.where((start != end).any(axis=0), line, -1))


def modelled_lines(events: Events | Lines, geometry: Geometry, bins: Bins) -> Lines:
    """The lines to project events along, given their bins: those of the bins, in the events' own directions.

    The sensitivity comes from those lines, and events that kept their own would give an image with stripes.
    `Lines` may lie between crystals, so they move only where bins merge pairs.
    """
    if not isinstance(geometry, SinogramGeometry):
        assert isinstance(events, Lines)
        return events
    is_given = isinstance(events, Lines)
    lines = events if isinstance(events, Lines) else events.lines(geometry.scanner)
    if not (geometry.merges_pairs or (geometry.scanner.is_cylinder and not is_given)):
        return lines
    dtype = np.result_type(lines.start, np.float32)
    start, end = (np.array(points, dtype, copy=is_given or None) for points in (lines.start, lines.end))
    z, yx = np.array(geometry.axial_endpoints()), np.reshape(geometry.transaxial_endpoints(), (2, -1, 2))
    for part in chunks(len(bins)):
        plane, line = np.divmod(np.maximum(bins[part], 0) % (z.shape[1] * yx.shape[1]), yx.shape[1])
        own = np.stack([start[part], end[part]])
        moved = np.concatenate([z[:, plane, None], yx[:, line]], axis=-1)
        is_swapped = ((own[1] - own[0]) * (moved[1] - moved[0]))[:, 1:].sum(axis=1, keepdims=True) < 0
        start[part], end[part] = np.where(bins[part, None] < 0, own, np.where(is_swapped, moved[::-1], moved))
    return eqx.tree_at(lambda lines: (lines.start, lines.end), lines, (start, end))


def checked_events(events: AnyEvents) -> AnyEvents:
    """One list of events, on the host."""
    if isinstance(events, Events):
        if events.tof_bin is not None and events.tof is None:
            raise ValueError("The events have a `tof_bin` but no bins. Give them `tof=TOF(...)`.")
        return events
    if not isinstance(events, Lines):
        raise TypeError(f"`events` is a {type(events).__name__}. Use `Events`, `Lines` or `scanner.lines`.")
    if is_traced(events) or events.start.ndim != 2:
        raise ValueError("This takes one list of events, outside `jit` and `vmap`. Call it for each list.")
    if len(events.shape) != 1:
        raise ValueError("These lines have all time-of-flight bins. Give each event its `tof_bin`.")
    return jax.tree.map(np.asarray, events)


def has_tof(events: Events | Lines) -> bool:
    return events.tof_bin is not None or events.tof_mm is not None


def chunks(length: int, size: int = _CHUNK) -> Iterator[slice]:
    return (slice(first, min(first + size, length)) for first in range(0, length, size))


def crystal_locator(scanner: Scanner) -> Callable[[Float[np.ndarray, "3 event"]], tuple[Values, Values]]:
    """A map from `(z, y, x)` to fractional ring and crystal numbers; whole ones on an irregular scanner."""
    from scipy.spatial import KDTree  # Slow to import.

    crystals, angles = scanner.crystals_per_ring, ring_angles(scanner)
    if scanner.offsets is not None or angles is None:
        live = np.flatnonzero(scanner.live_crystals())
        tree = KDTree(scanner.crystals_mm().reshape(-1, 3)[live])
        return lambda points: np.divmod(live[tree.query(points.T)[1]].astype(float), crystals)

    turn = np.sign(angles[-1] - angles[0])
    angles = turn * angles
    # Lines of a span may end beyond the last ring, so the outer spacings carry on.
    z, far = np.array(scanner.ring_z_mm), 1e6
    low, high = np.diff(z)[[0, -1]] if len(z) > 1 else (far, far)
    z = np.concatenate([[z[0] - far * low], z, [z[-1] + far * high]])
    rings = np.concatenate([[-far], np.arange(scanner.rings), [scanner.rings - 1 + far]])

    def locate(points: Float[np.ndarray, "3 event"]) -> tuple[Values, Values]:
        turns = (turn * np.arctan2(points[2], -points[1]) - angles[0]) / (2 * np.pi)
        angle = angles[0] + 2 * np.pi * (turns - np.floor(turns))
        return np.interp(points[0], z, rings), np.interp(angle, angles, np.arange(crystals + 1))

    return locate


@functools.lru_cache(maxsize=2)
def _tables(geometry: SinogramGeometry) -> tuple[_Transaxial | None, Bins]:
    """Lines by `(start, end)` crystal, and planes by `(start, end)` ring and whether they are swapped."""
    crystals, planes, lines = geometry.scanner.crystals_per_ring, geometry.plane_of_rings(), None
    if crystals <= _MOST_TABULATED:
        line, swapped = _scanner_line(geometry, *np.indices((crystals, crystals), float).reshape(2, -1))
        lines = _Transaxial(line.astype(np.int32), swapped)
    return lines, np.stack([planes, planes.T], axis=-1).ravel()


def _scanner_line(geometry: SinogramGeometry, start: Values, end: Values) -> _Transaxial:
    """The inverse of `geometry.crystal_pairs`, for fractional crystals too."""
    crystals, views = geometry.scanner.crystals_per_ring, geometry.views
    radial = end - start + np.where(end < start, crystals / 2, -crystals / 2)
    # In half crystals. A view of whole pairs also holds the odd radial bins, which lie half a crystal before.
    angle = 2 * end - radial - (geometry.mash - 1) + (0.5 if 2 * views * geometry.mash == crystals else 0)
    if geometry.arc_bin_mm is not None:
        radial = geometry.scanner.radius_mm * np.sin(np.pi * radial / crystals) / geometry.arc_bin_mm
    return _line(geometry, angle * (views / crystals), radial, geometry.radial_bins // 2)


def _parallel_line(geometry: ParallelBeam, start: np.ndarray, end: np.ndarray) -> tuple[_Transaxial, Values]:
    """Also how far each midpoint lies beyond that of its bin's line."""
    angle = np.arctan2(end[1] - start[1], start[0] - end[0])
    (y, x), sin, cos = (start + end) / 2, np.sin(angle), np.cos(angle)
    view = (angle - math.radians(geometry.view_offset_deg)) * (geometry.views / np.pi)
    radial = (y * sin + x * cos) / geometry.bin_mm
    return _line(geometry, view, radial, (geometry.bins - 1) / 2), x * sin - y * cos


def _line(geometry: Geometry, view: Values, radial: Values, middle: float) -> _Transaxial:
    """The nearest line, given a view that goes round the full circle and an offset from the middle bin."""
    views, radial_bins = geometry.views, geometry.shape[-1]
    half_turns, whole_view = np.divmod(_floor(view + 0.5), views)
    swapped = (half_turns & 1).astype(bool)
    whole_radial = _floor(np.where(swapped, -radial, radial) + (middle + 0.5))
    place = np.full(views, -1)
    place[geometry.view_indices] = np.arange(len(geometry.view_indices))
    whole_view = place.take(whole_view)
    exists = (whole_view >= 0) & (whole_radial >= 0) & (whole_radial < radial_bins)
    return _Transaxial(np.where(exists, whole_view * radial_bins + whole_radial, -1), swapped)


def _plane(geometry: SinogramGeometry, ring_sum: Values, difference: Values) -> Bins:
    rings = geometry.scanner.rings
    # For each ring difference: its segment's first plane and number of planes, and the planes for each ring.
    table, first = np.zeros((3, 2 * rings + 1)), 0
    for low, high, planes in geometry.segments:
        table[:, rings + low : rings + high + 1] = [[first], [planes], [0.5 if low == high else 1]]
        first += planes
    first, planes, density = table.take(_floor(difference + (rings + 0.5)), axis=1, mode="clip")
    place = np.floor((ring_sum - (rings - 1)) * density + planes / 2)
    return np.where((place >= 0) & (place < planes), first + place, -1).astype(np.int64)


def _flat(geometry: Geometry, time: Bins | None, plane: Bins, line: Bins) -> Bins:
    lines = math.prod(geometry.shape[-2:])
    flat, exists = plane * lines + line, (plane >= 0) & (line >= 0)
    if time is not None:
        flat += time * math.prod(geometry.shape[1:])
        exists &= (time >= 0) & (time < geometry.shape[0])
    return (flat + 1) * exists - 1


def _floor(values: Values) -> Bins:
    return np.floor(values).astype(np.int64)


def tof_positions(events: Events | Lines) -> Values:
    """Each event's place from its midpoint towards its end, in mm."""
    if events.tof is None or events.tof_bin is None:
        return np.asarray(events.tof_mm, float)
    return (np.asarray(events.tof_bin) - (events.tof.bins - 1) / 2) * events.tof.bin_mm


def _check_match(events: Events | Lines, geometry: Geometry) -> None:
    if not isinstance(geometry, Geometry):
        raise TypeError(f"`geometry` is a {type(geometry).__name__}. Use a SinogramGeometry or ParallelBeam.")
    ndim = 3 if isinstance(events, Events) else events.start.shape[1]
    if ndim != (2 if isinstance(geometry, ParallelBeam) else 3):
        raise ValueError(f"The events are {ndim}D. A ParallelBeam takes 2D events and a scanner 3D ones.")
    if geometry.tof is None:
        return
    if not has_tof(events):
        raise ValueError("The events have no time of flight. Use `geometry.with_tof(None)`.")
    if events.tof is not None and events.tof_mm is None and events.tof.bin_mm > 1.001 * geometry.tof.bin_mm:
        raise ValueError(
            f"The events' time-of-flight bins of {events.tof.bin_mm:g} mm cannot be split into the "
            f"geometry's of {geometry.tof.bin_mm:g} mm. Use `geometry.with_tof(events.tof)`."
        )
