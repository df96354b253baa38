"""PETSIRD, the vendor-neutral list-mode format, through its own package."""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from jaxtyping import Float

from jaxpet.geometry import Events, Scanner, SinogramGeometry
from jaxpet.io.contents import Acquisition
from jaxpet.io.listmode.base import Chunk, Integers, ListMode
from jaxpet.io.listmode.petsird_scanner import Detectors, Efficiencies, Timing
from jaxpet.io.patient import position_of_codes
from jaxpet.physics.terms import view_blocks

_CHUNK_EVENTS = 2**15
# Working out one pair's efficiency takes the memory of this many bins.
_BINS_FOR_A_PAIR = 32


def is_petsird(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(5) == b"yardl"


class PetsirdListMode(ListMode):
    """Its records are rows of start crystal, end crystal, whether prompt, and time-of-flight bin."""

    def __init__(self, path: Path) -> None:
        import petsird  # Other formats do not need it.

        self.path, self.size_bytes, self._layout = path, path.stat().st_size, {}
        with path.open("rb") as file, _damage_named(""):
            header = _reader(file).read_header()
        scanner = header.scanner
        with _damage_named(""):
            self._detectors = Detectors(scanner)
            self._timing = Timing(scanner)
            self._efficiencies = Efficiencies(scanner, self._detectors)
            window = scanner.event_energy_bin_edges[0].edges[[0, -1]].tolist()
        self.scanner, self.has_rings, self.tof = (
            self._detectors.scanner,
            self._detectors.has_rings,
            self._timing.tof,
        )
        self.is_timed = self._timing.is_timed
        self.has_delayed = scanner.delayed_event_policy != petsird.CoincidencePolicy.NONE
        lying = vars(header.exam.patient_orientation).values() if header.exam else ()
        self.position = position_of_codes(code.code_value for code in lying)
        resolution = float(next(iter(scanner.energy_resolution_at_511), 0))
        self.acquisition = Acquisition(energy_window_kev=tuple(window), energy_resolution=resolution or None)

    def efficiency(self, start_crystal: Integers, end_crystal: Integers) -> Float[np.ndarray, " event"]:
        return self._efficiencies(np.asarray(start_crystal), np.asarray(end_crystal))

    def normalisation(self, geometry: SinogramGeometry | Scanner) -> Float[np.ndarray, "plane view radial"]:
        if isinstance(geometry, Scanner):
            geometry = SinogramGeometry.of_all_pairs(geometry)
        else:
            self._check_geometry(geometry)
        factors, planes = np.zeros(geometry.shape[-3:], np.float32), geometry.plane_of_rings()
        views, live = np.array(geometry.view_indices), geometry.scanner.live_crystals().ravel()
        for block, count in view_blocks(len(views), _BINS_FOR_A_PAIR * geometry.mash * geometry.radial_bins):
            crystals = np.array(geometry.crystals_in(views[block[:count]]))
            for rings in np.argwhere(planes >= 0):
                ends = crystals.reshape(2, -1) + rings[:, None] * geometry.scanner.crystals_per_ring
                # A crystal has no coincidences with itself.
                start, end = ends * live[ends].all(axis=0)
                pairs = self.efficiency(start, end).reshape(crystals.shape[1:])
                factors[planes[*rings], block[:count]] += pairs.sum(axis=1)
        return factors

    def _decode(self, records: np.ndarray) -> Events:
        start, end, is_prompt, tof_bin = records.T
        if not self._timing.is_timed:
            return Events(start, end, is_prompt > 0)
        if self.tof is not None:
            return Events(start, end, is_prompt > 0, tof_bin, tof=self.tof)
        kind = self._detectors.kind
        position_mm, fwhm_mm = self._timing.per_event(kind[start], kind[end], tof_bin)
        return Events(
            start, end, is_prompt > 0, tof=self._timing.window, tof_mm=position_mm, tof_fwhm_mm=fwhm_mm
        )

    def _chunks(self) -> Generator[Chunk]:
        with self.path.open("rb") as file:
            done, now_ms, blocks = 0, 0, self._blocks(file)
            while batch := list(_first_of(blocks, _CHUNK_EVENTS)):
                starts, stops, records = zip(*batch, strict=True)
                times_ms = np.maximum.accumulate([now_ms, *starts])[1:]
                first = np.cumsum([0, *map(len, records[:-1])])
                yield Chunk(
                    np.concatenate(records), times_ms, first, (min(starts), max(stops)), file.tell() - done
                )
                done, now_ms = file.tell(), times_ms[-1]

    def _blocks(self, file: BinaryIO) -> Iterator[tuple[int, int, np.ndarray]]:
        """The start and stop of each block of events, in ms, and its records."""
        import petsird

        with _damage_named(f"{self.path}: "):
            reader = _reader(file)
            reader.read_header()
            for case in reader.read_time_blocks():
                block: Any = vars(case)["value"]
                if isinstance(block, petsird.EventTimeBlock):
                    yield block.time_interval.start, block.time_interval.stop, self._records(block)
                elif isinstance(block, petsird.BedMovementTimeBlock | petsird.GantryMovementTimeBlock):
                    moves = vars(block).get("transforms") or [vars(block).get("transform")]
                    if not all(np.allclose(move.matrix, np.eye(3, 4), atol=1e-4) for move in moves if move):
                        raise NotImplementedError("A bed or gantry that moves is not supported.")

    def _records(self, block: Any) -> np.ndarray:
        parts: list[np.ndarray] = [np.empty((0, 4), np.int32)]
        kinds = itertools.combinations_with_replacement(range(self._detectors.kinds), 2)
        for (second, first), (is_prompt, lists) in itertools.product(
            kinds, enumerate([block.delayed_events, block.prompt_events])
        ):
            if lists and (events := lists[first][second]):
                start, end, tof_bin = np.array([(*event.detection_bins, event.tof_idx) for event in events]).T
                if tof_bin.max() >= self._timing.bins[first, second]:
                    raise ValueError(f"an event has time-of-flight bin {tof_bin.max()}")
                crystals = self._detectors.crystals(first, start), self._detectors.crystals(second, end)
                parts.append(np.column_stack([*crystals, np.full(len(events), is_prompt), tof_bin]))
        return np.concatenate(parts, dtype=np.int32)


def _first_of(
    blocks: Iterator[tuple[int, int, np.ndarray]], events: float
) -> Iterator[tuple[int, int, np.ndarray]]:
    """As many blocks as hold about this many events. An empty one counts as one."""
    for block in blocks:
        yield block
        if (events := events - 1 - len(block[2])) <= 0:
            return


def _reader(file: BinaryIO) -> Any:
    import petsird

    try:
        return petsird.BinaryPETSIRDReader(file, skip_completed_check=True)
    except RuntimeError as error:
        raise NotImplementedError(
            f"The file is not in the version of PETSIRD that the installed `petsird` reads ({error}). "
            "Convert it again with that version."
        ) from None


@contextlib.contextmanager
def _damage_named(prefix: str) -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        raise ValueError(f"{prefix}{error}") from None
    # The package does not validate, so damage surfaces as whichever error it runs into.
    except (EOFError, BufferError, LookupError, ValueError, ArithmeticError, MemoryError) as error:
        raise ValueError(
            f"{prefix}The PETSIRD file is truncated or damaged ({error}). Copy it again."
        ) from None
