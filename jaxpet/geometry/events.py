"""Coincidences as a scanner records them."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxpet.geometry.lines import Lines
from jaxpet.geometry.scanner import Scanner
from jaxpet.geometry.tof import TOF, checked_tof

_COLUMNS = ("start_crystal", "end_crystal", "is_prompt", "tof_bin", "tof_mm", "tof_fwhm_mm", "time_s")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Events:
    """A list of coincidences, on the host. Each array has one entry for each event.

    Args:
        start_crystal: One crystal, numbered `ring * crystals_per_ring + crystal`.
        end_crystal: The other.
        is_prompt: False for a delayed coincidence. By default all are prompts.
        tof_bin: The time-of-flight bin, from 0 at the side of `start_crystal`.
        tof: Those bins; or, with `tof_mm`, the range and the resolution.
        tof_mm: In place of `tof_bin`, the measured position from the midpoint towards `end_crystal`.
        tof_fwhm_mm: Each event's own resolution.
        time_s: From the start of the scan.
    """

    start_crystal: Int[np.ndarray, " event"]
    end_crystal: Int[np.ndarray, " event"]
    is_prompt: Bool[np.ndarray, " event"] = None  # pyright: ignore[reportAssignmentType]
    tof_bin: Int[np.ndarray, " event"] | None = None
    _: dataclasses.KW_ONLY
    tof: TOF | None = None
    tof_mm: Float[np.ndarray, " event"] | None = None
    tof_fwhm_mm: Float[np.ndarray, " event"] | None = None
    time_s: Float[np.ndarray, " event"] | None = None

    def __post_init__(self) -> None:
        checked_tof(self.tof)
        count = np.size(self.start_crystal)
        is_prompt = np.ones(count, bool) if self.is_prompt is None else np.asarray(self.is_prompt, bool)
        for name, values in (self._columns() | {"is_prompt": is_prompt}).items():
            if np.shape(values) != (count,):
                raise ValueError(
                    f"`{name}` has shape {np.shape(values)}, but there are {count} events. "
                    "Give one value for each."
                )
            object.__setattr__(self, name, np.asarray(values))

    def __len__(self) -> int:
        return len(self.start_crystal)

    def __repr__(self) -> str:
        prompts = np.count_nonzero(self.is_prompt)
        return f"Events({prompts:,} prompts and {len(self) - prompts:,} delayed, tof={self.tof})"

    def __getitem__(self, selection: slice | np.ndarray) -> "Events":
        """The events picked by a slice, a mask or an array of indices."""
        return Events(**{name: values[selection] for name, values in self._columns().items()}, tof=self.tof)

    @property
    def prompts(self) -> "Events":
        """The prompt coincidences."""
        return self if self.is_prompt.all() else self[self.is_prompt]

    @property
    def delayed(self) -> "Events":
        """The delayed coincidences."""
        return self[~self.is_prompt]

    @property
    def counts(self) -> Int[Array, " prompt"]:
        """What a solver takes as the counts of this list's model: 1 for each prompt."""
        return jax.device_put(np.ones(np.count_nonzero(self.is_prompt), np.uint8))

    def without_tof(self) -> "Events":
        """The same events with no time of flight."""
        return Events(self.start_crystal, self.end_crystal, self.is_prompt, time_s=self.time_s)

    def lines(self, scanner: Scanner) -> Lines:
        """The lines between the events' crystals, with their time of flight."""
        ends = scanner.lines(self.start_crystal, self.end_crystal)
        tof, fwhm_mm = self.tof, self.tof_fwhm_mm
        if self.tof_mm is not None and tof is None and fwhm_mm is None:
            fwhm_mm = scanner.timing_fwhm_mm()
        return Lines(ends.start, ends.end, tof, self.tof_bin, tof_mm=self.tof_mm, tof_fwhm_mm=fwhm_mm)

    @staticmethod
    def concatenate(lists: Sequence["Events"]) -> "Events":
        """Several lists of one kind, one after another."""
        columns = [part._columns() for part in lists]
        if len({(part.tof, *names) for part, names in zip(lists, columns, strict=True)}) != 1:
            raise ValueError("Give at least one list, with the same time of flight and times in all of them.")
        joined = {name: np.concatenate([part[name] for part in columns]) for name in columns[0]}
        return Events(**joined, tof=lists[0].tof)

    def _columns(self) -> dict[str, np.ndarray]:
        return {name: values for name in _COLUMNS if (values := getattr(self, name)) is not None}
