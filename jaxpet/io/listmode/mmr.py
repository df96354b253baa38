"""The Siemens mMR's list mode: an Interfile header, and 32-bit words that are events or tags.

A word that starts with the bits 01 is a prompt, and 00 a delayed event; the rest is its bin in a span-1
sinogram. One that starts with 100 gives the time in ms. Other tags are skipped.
"""

import math
import warnings
from collections.abc import Generator

import numpy as np
from jaxtyping import Int

from jaxpet.geometry import Events, SinogramGeometry, scanners
from jaxpet.io.interfile import binary
from jaxpet.io.interfile.header import Header
from jaxpet.io.interfile.scanner import scanner_name
from jaxpet.io.interfile.sinogram import read_acquisition, siemens_order
from jaxpet.io.listmode.base import Binner, Chunk, Integers, ListMode

# Small enough for the temporaries to stay in cache.
_CHUNK_WORDS = 2**16
_TAG, _TIME_TAG, _ADDRESS, _TIME = 2**31, 0b100, 2**30 - 1, 2**29 - 1
# The addresses are those of span 1, whatever the header's `axial compression` and `segment table` say.
_FIXED_KEYS = {
    "LM event and tag words format (bits)": "32",
    "number of TOF time bins": "1",
    "number of projections": "344",
    "number of views": "252",
    "maximum ring difference": "60",
}


class MmrListMode(ListMode):
    def __init__(self, header: Header) -> None:
        self.path, self.scanner = header.path, scanners.mmr()
        if scanner_name(header) != self.scanner.name:
            raise ValueError("Of Siemens's list-mode files only the mMR's (system 2008) are supported.")
        for key, value in _FIXED_KEYS.items():
            header.choice(key, {value: value}, value)
        self.position, self.acquisition = binary.read_position(header), read_acquisition(header)
        self._layout = {"radial_bins": 344, "max_ring_difference": 60}
        self._data, self._offset = binary.data_file(header)
        self.size_bytes = self._data.stat().st_size - self._offset
        if self.size_bytes <= 0 or self.size_bytes % 4:
            raise ValueError(
                f"The data file {self._data.name} is truncated: its {max(0, self.size_bytes):,} bytes "
                "do not end with a whole 32-bit word. Copy it again."
            )
        words = self.size_bytes // 4
        if words != (stated := header.integer("total listmode word counts", str(words), 0, 2**62)):
            warnings.warn(
                f"{self.path}: {self._data.name} has {words:,} words, but the header says {stated:,}. "
                "Unless it is an excerpt, it is truncated or belongs to another header.",
                stacklevel=3,
            )

        stored = self.geometry()
        firsts = dict(
            zip(stored.segments, np.cumsum([0, *(s.planes for s in stored.segments)]), strict=False)
        )
        planes = np.concatenate([firsts[s] + np.arange(s.planes) for s in siemens_order(stored.segments)])
        self._rings: Int[np.ndarray, "2 plane"] = np.array(stored.ring_pairs(), np.int32)[:, planes]
        self._crystals: Int[np.ndarray, "2 line"] = np.array(stored.crystal_pairs(), np.int32).reshape(2, -1)

    def _check_geometry(self, geometry: SinogramGeometry) -> None:
        super()._check_geometry(geometry)
        # Bins that the scanner never records would pass for lines without activity.
        stored = self.geometry()
        if (
            geometry.max_ring_difference > stored.max_ring_difference
            or geometry.radial_bins > stored.radial_bins
        ):
            raise ValueError(
                f"{self.path}: the mMR records ring differences up to {stored.max_ring_difference}, and "
                f"{stored.radial_bins} radial bins. Use no more."
            )

    def _chunks(self) -> Generator[Chunk]:
        now_ms, is_in_order = 0, True
        with self._data.open("rb") as file:
            file.seek(self._offset)
            while (words := np.fromfile(file, "<u4", _CHUNK_WORDS)).size:
                is_tag = words >= _TAG
                at = np.flatnonzero(is_tag)
                is_time = words[at] >> 29 == _TIME_TAG
                stamps = (words[at[is_time]] & _TIME).astype(np.int64)
                times_ms = np.maximum.accumulate(np.append(now_ms, stamps))
                if is_in_order and not (is_in_order := (times_ms[1:] == stamps).all()):
                    warnings.warn(
                        f"{self.path}: the time tags run backwards, so frames and durations may be wrong. "
                        "Check that the file holds one whole scan.",
                        stacklevel=1,
                    )
                # A tag's place among the events is its own, less the tags before it.
                first = np.append(0, (at - np.arange(len(at)))[is_time])
                now_ms = int(times_ms[-1])
                covered = (int(stamps[0]), now_ms + 1) if stamps.size else (math.inf, -math.inf)
                yield Chunk(words[~is_tag], times_ms, first, covered, words.nbytes)

    def _decode(self, records: np.ndarray) -> Events:
        plane, line = self._addresses(records)
        start, end = self._rings[:, plane] * self.scanner.crystals_per_ring + self._crystals[:, line]
        return Events(start, end, records > _ADDRESS)

    def _binner(self, geometry: SinogramGeometry) -> Binner:
        """Two look-ups straight from the address, which is several times quicker than going by crystals."""
        size, (views, radial) = math.prod(geometry.shape), geometry.shape[-2:]
        none = -4 * size
        planes = geometry.plane_of_rings()[*self._rings]
        plane_starts = np.where(planes < 0, none, planes * views * radial)
        by_crystals = np.full((self.scanner.crystals_per_ring,) * 2, none)
        by_crystals[geometry.crystal_pairs()] = np.arange(views * radial).reshape(views, 1, radial)
        lines = by_crystals[*self._crystals]

        def bins(records: np.ndarray) -> Integers:
            plane, line = self._addresses(records)
            flat = plane_starts.take(plane) + lines.take(line) + (records >> 30) * np.int64(size)
            return np.maximum(flat, -1, out=flat)

        return bins

    def _addresses(self, records: np.ndarray) -> tuple[Integers, Integers]:
        """Each event's plane in the file's order, and its flat index into (view, radial)."""
        address, lines = records & _ADDRESS, self._crystals.shape[1]
        plane = address // lines
        if plane.max(initial=0) >= self._rings.shape[1]:
            raise ValueError(
                f"{self.path}: {self._data.name} has an event at bin {address.max():,}, beyond the mMR's "
                "last. It is damaged, or is not the raw 32-bit list."
            )
        return plane, address - plane * lines
