"""What list-mode files share: time frames, events and histograms."""

import abc
import contextlib
import math
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxpet import _progress
from jaxpet.geometry import TOF, Events, ImageGrid, Lines, Scanner, SinogramGeometry
from jaxpet.io.contents import Acquisition, Sinogram
from jaxpet.listmode import Scan, bins_of_crystals
from jaxpet.physics import pairs_per_bin

Frame = tuple[float, float]
Integers = Int[np.ndarray, " event"]
# From records to flat indices into `(2, *geometry.shape)`, delayed events first. -1 stands for no bin.
Binner = Callable[[np.ndarray], Integers]

# A template may put the same crystals at another depth of interaction.
_SAME_CRYSTAL = 0.05
_WHOLE = (0.0, math.inf)


class Totals(NamedTuple):
    prompts: int
    delayed: int
    acquisition: Acquisition


class Chunk(NamedTuple):
    """Consecutive records. Those from `first_record[i]` on have the time `times_ms[i]`, which never falls."""

    records: np.ndarray
    times_ms: Int[np.ndarray, " tick"]
    first_record: Int[np.ndarray, " tick"]
    covered_ms: tuple[float, float]
    size_bytes: int

    def between(self, start_ms: float, end_ms: float) -> "Chunk":
        edges = np.append(self.first_record, len(self.records))
        first, last = edges[np.searchsorted(self.times_ms, [start_ms, end_ms])]
        return self._replace(
            records=self.records[first:last], first_record=self.first_record.clip(first, last) - first
        )

    def times_s(self) -> Float[np.ndarray, " record"]:
        return np.repeat(self.times_ms / 1000, np.diff(self.first_record, append=len(self.records)))


class ListMode(abc.ABC):
    """A list-mode file. It holds no events: each method goes through the file once.

    A frame is `(start, end)` in seconds from the start of the scan. It includes its start, but not its end.

    Attributes:
        scanner: Where the crystals are.
        tof: The events' time-of-flight bins, if they all share one even set.
        is_timed: Whether the events have time of flight, in those bins or in others.
        position: How the patient lay, such as "HFS", if the file says.
        acquisition: The nuclide's half-life and the energy window, if the file says.
        has_rings: Whether the crystals form identical rings, as a sinogram needs.
        has_delayed: Whether delayed coincidences were recorded.
        size_bytes: The size of the events' file.
    """

    path: Path
    scanner: Scanner
    tof: TOF | None = None
    position: str | None
    acquisition: Acquisition
    is_timed: bool = False
    has_rings: bool = True
    has_delayed: bool = True
    size_bytes: int
    _layout: dict[str, Any]

    def geometry(self, **layout: Any) -> SinogramGeometry:
        """A sinogram for these events. Keywords such as `span` and `mash` are those of `SinogramGeometry`."""
        self._check_rings()
        own: dict[str, Any] = {**self._layout, "tof": self.tof}
        if "segments" in layout:
            own["max_ring_difference"] = None
        return SinogramGeometry(self.scanner, **(own | layout))

    @property
    def pairs(self) -> SinogramGeometry | Scanner:
        """The geometry for a model of the events themselves, with each pair of crystals on its own."""
        return self.geometry() if self.has_rings else self.scanner

    def chunks(self, frame_s: Frame | None = None) -> Iterator[Events]:
        """The events of a frame, a part at a time."""
        return (self._events(part) for part, _ in self._in_frames(_frames_ms([frame_s]), False))

    def events(self, frame_s: Frame | None = None) -> Events:
        """All events of a frame, in memory."""
        return self.frame(frame_s)[0]

    def frame(
        self, frame_s: Frame | None = None, *, progress: bool | None = None
    ) -> tuple[Events, Acquisition]:
        """All events of a frame, and the part of it that the file covers."""
        parts, acquisition = [], self.acquisition
        for part, times in self._in_frames(_frames_ms([frame_s]), progress):
            parts.append(self._events(part))
            acquisition = times or acquisition
        return Events.concatenate(parts), acquisition

    def lines(self, events: Events | None = None) -> Lines:
        """The lines of `events`, with their time of flight. By default those of all prompts in the file."""
        events = self.events().prompts if events is None else events
        return replace(events, tof=events.tof or self.tof).lines(self.scanner)

    def totals(self, frame_s: Frame | None = None, *, progress: bool | None = None) -> Totals:
        """How many events a frame has, and the part of it that the file covers."""
        prompts, events, acquisition = 0, 0, self.acquisition
        for part, times in self._in_frames(_frames_ms([frame_s]), progress):
            records = part.records
            prompts, events = prompts + int(self._decode(records).is_prompt.sum()), events + len(records)
            acquisition = times or acquisition
        return Totals(prompts, events - prompts, acquisition)

    def histogram(
        self, geometry: SinogramGeometry, frame_s: Frame | None = None, *, progress: bool | None = None
    ) -> Sinogram:
        """Count a frame's events in each bin: prompts in `.values`, and delayed ones in `.delayed`.

        Events that `geometry` has no bin for are left out. `.acquisition` gives the part of the frame that
        the file covers. A model of the result needs `factors(geometry)`.
        """
        return next(self.histograms(geometry, [frame_s], progress=progress))

    def histograms(
        self, geometry: SinogramGeometry, frames_s: Sequence[Frame | None], *, progress: bool | None = None
    ) -> Iterator[Sinogram]:
        """The `histogram` of each of several frames in turn, from one pass. They must be in order."""
        self._check_geometry(geometry)
        return self._histograms(geometry, _frames_ms(frames_s), progress)

    def factors(self, geometry: SinogramGeometry) -> Float[ArrayLike, "plane view radial"]:
        """Each bin's crystal pairs, without gaps, weighted by any efficiencies that the file holds."""
        self._check_geometry(geometry)
        normalisation = self.normalisation(geometry)
        return pairs_per_bin(geometry) if normalisation is None else normalisation

    def normalisation(self, geometry: SinogramGeometry | Scanner) -> Float[np.ndarray, "..."] | None:
        """The `normalisation` for a model: the file's own efficiencies, or `None` if its format has none."""
        if not isinstance(geometry, Scanner):
            self._check_geometry(geometry)
        return None

    def sensitivity(
        self, grid: ImageGrid, mu: ArrayLike | None = None, mu_grid: ImageGrid | None = None
    ) -> Float[Array, "..."]:
        """What a `ListModeModel` needs: all pairs' efficiencies, attenuated and back projected.

        `mu` is in 1/mm, on `mu_grid` or else on `grid`. Time-of-flight bins are taken to cover the image.
        """
        pairs = self.geometry(tof=None) if self.has_rings else self.scanner
        return Scan(pairs, grid, normalisation=self.normalisation(pairs), mu=mu, mu_grid=mu_grid).sensitivity

    def efficiency(self, start_crystal: Integers, end_crystal: Integers) -> Float[np.ndarray, " event"]:
        """The efficiency of pairs of crystals, which is 0 if they cannot record a coincidence."""
        return self.scanner.in_coincidence(start_crystal, end_crystal).astype(np.float32)

    @abc.abstractmethod
    def _chunks(self) -> Generator[Chunk]: ...

    @abc.abstractmethod
    def _decode(self, records: np.ndarray) -> Events: ...

    def _events(self, part: Chunk) -> Events:
        return replace(self._decode(part.records), time_s=part.times_s())

    def _binner(self, geometry: SinogramGeometry) -> Binner:
        size, merged = math.prod(geometry.shape), self._merged_tof_bins(geometry.tof)

        def bins(records: np.ndarray) -> Integers:
            events = self._decode(records)
            tof_bin = None if merged is None else merged[events.tof_bin]
            flat = bins_of_crystals(geometry, events.start_crystal, events.end_crystal, tof_bin)
            return np.where(flat < 0, -1, flat + size * events.is_prompt)

        return bins

    def _histograms(
        self, geometry: SinogramGeometry, frames: list[Frame], progress: bool | None
    ) -> Iterator[Sinogram]:
        bins, counts = self._binner(geometry), None
        for part, acquisition in self._in_frames(frames, progress):
            if counts is None:
                # The last entry takes the events that have no bin.
                counts = np.zeros(2 * math.prod(geometry.shape) + 1, np.int32)
            np.add.at(counts, bins(part.records), np.int32(1))
            if acquisition is not None:
                (delayed, prompts), counts = counts[:-1].reshape(2, *geometry.shape), None
                yield Sinogram(
                    prompts, geometry, self.position, acquisition, delayed if self.has_delayed else None
                )

    def _in_frames(
        self, frames: list[Frame], progress: bool | None
    ) -> Iterator[tuple[Chunk, Acquisition | None]]:
        """The records of each frame in parts. A frame's last part comes with its times."""
        waiting, began, ended, nothing = deque(frames), math.inf, -math.inf, None
        bar = _progress.bar("Events", self.size_bytes, progress, unit="B", unit_scale=True)
        with bar, contextlib.closing(self._chunks()) as chunks:
            for chunk in chunks:
                began, ended = min(began, chunk.covered_ms[0]), max(ended, chunk.covered_ms[1])
                nothing = chunk.between(0, 0)
                while waiting[0][1] <= chunk.times_ms[-1]:
                    yield chunk.between(*waiting[0]), self._timed(waiting.popleft(), began, ended)
                    if not waiting:
                        return
                if len((part := chunk.between(*waiting[0])).records):
                    yield part, None
                bar.update(chunk.size_bytes)
        if nothing is None:
            raise ValueError(f"{self.path} holds no events.")
        yield from ((nothing, self._timed(frame, began, ended)) for frame in waiting)

    def _timed(self, frame: Frame, began_ms: float, ended_ms: float) -> Acquisition:
        """The times of the part of a frame that the file covers."""
        start, end = max(frame[0], began_ms), min(frame[1], ended_ms)
        if start < end:
            return replace(self.acquisition, start_s=start / 1000, duration_s=(end - start) / 1000)
        if frame == _WHOLE:
            return replace(self.acquisition, start_s=None, duration_s=None)
        limit = (
            f"events start at {began_ms / 1000:g} s"
            if frame[1] <= began_ms
            else f"events end at {ended_ms / 1000:g} s"
        )
        raise ValueError(
            f"{self.path}: the frame from {frame[0] / 1000:g} to {frame[1] / 1000:g} s is empty, for the "
            f"{limit if began_ms < math.inf else 'file has no time tags'}. Give seconds into the scan."
        )

    def _check_rings(self) -> None:
        if not self.has_rings:
            raise ValueError(
                f"{self.path}: the crystals do not form identical rings of an even number, so the events "
                "have no sinogram. Reconstruct them in list mode."
            )

    def _check_geometry(self, geometry: SinogramGeometry) -> None:
        self._check_rings()
        if not isinstance(geometry, SinogramGeometry):
            raise TypeError(f"`geometry` is a {type(geometry).__name__}. Use this file's `geometry(...)`.")
        ours, theirs = self.scanner.crystals_mm(), geometry.scanner.crystals_mm()
        if ours.shape != theirs.shape or np.abs(ours - theirs).max() > _SAME_CRYSTAL * self.scanner.radius_mm:
            raise ValueError(
                f"{self.path}: the sinogram is not of this scanner, which has {self.scanner.rings} x "
                f"{self.scanner.crystals_per_ring} crystals at a radius of {self.scanner.radius_mm:g} mm."
            )
        # Raises for bins that were arc-corrected or resampled.
        geometry.crystal_pairs()
        self._merged_tof_bins(geometry.tof)

    def _merged_tof_bins(self, tof: TOF | None) -> Int[np.ndarray, " tof"] | None:
        """The bin of `tof` that holds each of ours. It may lie outside them."""
        if tof is None:
            return None
        if self.tof is not None:
            merged = round(tof.bin_mm / self.tof.bin_mm)
            beyond, rest = divmod(self.tof.bins - merged * tof.bins, 2)
            if rest == 0 and beyond >= 0 and math.isclose(merged * self.tof.bin_mm, tof.bin_mm, rel_tol=1e-3):
                return (np.arange(self.tof.bins) - beyond) // merged
        raise ValueError(
            f"{self.path}: the sinogram's time-of-flight bins are not sums of whole bins of the events, "
            f"which have {self.tof or 'none in common'}. Use those, or `geometry.with_tof(None)`."
        )


def _frames_ms(frames_s: Sequence[Frame | None]) -> list[Frame]:
    frames = [_WHOLE if frame is None else frame for frame in frames_s]
    is_paired = len(frames) > 0 and all(np.shape(frame) == (2,) for frame in frames)
    # Rounding keeps 1.001 s from falling just short of the tag at 1001 ms.
    edges = (1000 * np.array(frames if is_paired else [(0, 0)], float)).round(6)
    if not (edges[0, 0] >= 0 and (edges[:, 0] < edges[:, 1]).all() and (edges[:-1, 1] <= edges[1:, 0]).all()):
        raise ValueError(
            f"The frames are {list(frames_s)}. Give each as (start, end) in seconds, from 0 up, with the "
            "start first and no overlap."
        )
    return [(start, end) for start, end in edges.tolist()]
