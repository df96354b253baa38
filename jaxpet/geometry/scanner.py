"""Where a scanner's crystals are."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

from jaxpet._checks import positive_number, whole_number
from jaxpet._module import Module
from jaxpet.geometry.lines import Lines
from jaxpet.geometry.tof import MM_PER_PS, TOF

# What is true of a scanner beyond the places of its crystals.
PROPERTIES = (
    "gaps",
    "gap_rings",
    "crystals_per_block",
    "min_distance_mm",
    "max_ring_difference",
    "coincidence_window_ns",
    "timing_fwhm_ps",
    "energy_window_kev",
    "energy_resolution",
)


class Scanner(Module):
    """Rings of crystals. Build one with `cylinder`, `polygon` or `from_crystals`.

    Crystal 0 lies at -y, turned by `view_offset_deg`, and the numbers grow towards +x.
    Positions are mean interaction points, so a radius includes the depth of interaction.
    `radius_mm` is a cylinder's radius, or the distance from the axis to the middle of a polygon's blocks.
    The attributes below are keywords of all three constructors, and `dataclasses.replace` changes them.
    `name` is only a label.

    Attributes:
        gaps: The positions in each ring that hold no crystal.
        gap_rings: The rings that hold none.
        crystals_per_block: Axial and transaxial, gaps included.
        min_distance_mm: Across the axis, between two crystals in coincidence.
        max_ring_difference: Between two crystals in coincidence.
        coincidence_window_ns: The window's full width, often written 2 tau.
        timing_fwhm_ps: The coincidence timing resolution.
        energy_window_kev: The lowest and the highest energy accepted.
        energy_resolution: The FWHM at 511 keV, as a share of 511 keV.
    """

    ring_yx_mm: tuple[tuple[float, float], ...] = eqx.field(static=True, repr=False)
    ring_z_mm: tuple[float, ...] = eqx.field(static=True, repr=False)
    radius_mm: float = eqx.field(static=True)
    view_offset_deg: float = eqx.field(static=True)
    is_cylinder: bool = eqx.field(static=True)
    name: str = eqx.field(static=True)
    # Bytes, because a static field must hash, and hash quickly.
    offsets: bytes | None = eqx.field(static=True, repr=False, default=None)
    gaps: tuple[int, ...] = eqx.field(static=True, repr=False, default=())
    gap_rings: tuple[int, ...] = eqx.field(static=True, repr=False, default=())
    crystals_per_block: tuple[int, int] | None = eqx.field(static=True, default=None)
    min_distance_mm: float | None = eqx.field(static=True, default=None)
    max_ring_difference: int | None = eqx.field(static=True, default=None)
    coincidence_window_ns: float | None = eqx.field(static=True, default=None)
    timing_fwhm_ps: float | None = eqx.field(static=True, default=None)
    energy_window_kev: tuple[float, float] | None = eqx.field(static=True, default=None)
    energy_resolution: float | None = eqx.field(static=True, default=None)

    def __post_init__(self) -> None:
        self.gaps = _positions("gaps", self.gaps, self.crystals_per_ring)
        self.gap_rings = _positions("gap_rings", self.gap_rings, self.rings)
        for name in ("min_distance_mm", "coincidence_window_ns", "timing_fwhm_ps", "energy_resolution"):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, positive_number(name, value))
        if self.max_ring_difference is not None:
            self.max_ring_difference = whole_number("max_ring_difference", self.max_ring_difference, 0)
        if (block := self.crystals_per_block) is not None:
            if np.shape(block) != (2,):
                raise ValueError(f"`crystals_per_block` is {block!r}. Give (axial, transaxial).")
            axial, transaxial = (whole_number("crystals_per_block", count) for count in block)
            self.crystals_per_block = (axial, transaxial)
        if (window := self.energy_window_kev) is not None:
            if np.shape(window) != (2,) or not 0 <= window[0] < window[1] < math.inf:
                raise ValueError(f"`energy_window_kev` is {window!r}. Give (lowest, highest).")
            self.energy_window_kev = (float(window[0]), float(window[1]))
        if (self.energy_resolution or 0) >= 1:
            raise ValueError(f"`energy_resolution` is {self.energy_resolution}. Give a share: 0.11 for 11%.")
        if (self.min_distance_mm or 0) > 2 * np.hypot(*np.transpose(self.ring_yx_mm)).max():
            raise ValueError(f"No two crystals are `min_distance_mm={self.min_distance_mm}` apart. Lower it.")

    @classmethod
    def cylinder(
        cls,
        *,
        radius_mm: float,
        crystals_per_ring: int,
        rings: int | None = None,
        ring_spacing_mm: float | None = None,
        ring_z_mm: Sequence[float] | None = None,
        view_offset_deg: float = 0.0,
        name: str = "",
        **properties: Any,
    ) -> "Scanner":
        """Crystals evenly spaced on a circle.

        Give `rings` and `ring_spacing_mm` for even rings about z = 0, or `ring_z_mm` for any others.
        """
        radius_mm = positive_number("radius_mm", radius_mm)
        crystals = whole_number("crystals_per_ring", crystals_per_ring, 2)
        ring = _blocks(radius_mm, crystals, np.zeros(1), view_offset_deg)
        z = _ring_positions(rings, ring_spacing_mm, ring_z_mm)
        return cls(ring, z, radius_mm, float(view_offset_deg), True, name, **properties)

    @classmethod
    def polygon(
        cls,
        *,
        radius_mm: float,
        blocks: int,
        crystals_per_block: int | tuple[int, int],
        crystal_pitch_mm: float,
        rings: int | None = None,
        ring_spacing_mm: float | None = None,
        ring_z_mm: Sequence[float] | None = None,
        view_offset_deg: float = 0.0,
        name: str = "",
        **properties: Any,
    ) -> "Scanner":
        """Flat blocks on a regular polygon, the first centred at -y. Rings are given as for `cylinder`.

        `crystals_per_block` is the transaxial number, or `(axial, transaxial)`.
        """
        if np.ndim(crystals_per_block):
            properties["crystals_per_block"] = crystals_per_block
        radius_mm, blocks = positive_number("radius_mm", radius_mm), whole_number("blocks", blocks, 3)
        crystals = whole_number("crystals_per_block", np.ravel(crystals_per_block)[-1])
        along = (np.arange(crystals) - (crystals - 1) / 2) * positive_number(
            "crystal_pitch_mm", crystal_pitch_mm
        )
        side = 2 * radius_mm * math.tan(math.pi / blocks)
        if np.ptp(along) >= side:
            raise ValueError(
                f"Blocks overlap: their crystals span {np.ptp(along):.1f} mm on sides of {side:.1f} mm. "
                "Use a larger radius, fewer blocks or fewer crystals."
            )
        ring = _blocks(radius_mm, blocks, along, view_offset_deg)
        z = _ring_positions(rings, ring_spacing_mm, ring_z_mm)
        return cls(ring, z, radius_mm, float(view_offset_deg), False, name, **properties)

    @classmethod
    def from_crystals(cls, positions_mm: ArrayLike, name: str = "", **properties: Any) -> "Scanner":
        """Any scanner, from the `(z, y, x)` of its crystals.

        A table of shape `(ring, crystal, 3)`, with rings in order of z and crystals in order around each,
        also has sinograms. One of shape `(crystal, 3)`, in any order, serves list mode.
        """
        table = np.asarray(positions_mm, float)
        if table.ndim not in (2, 3) or table.shape[-1] != 3 or table.size < 6 or not np.isfinite(table).all():
            raise ValueError(
                f"`positions_mm` must hold finite (z, y, x) of two or more crystals, "
                f"with shape (ring, crystal, 3) or (crystal, 3). It has shape {table.shape}."
            )
        table = table.reshape(-1, *table.shape[-2:])
        z, ring = table[..., 0].mean(axis=1), table[..., 1:].mean(axis=0)
        if (np.diff(z) <= 0).any():
            raise ValueError(
                "The rings of `positions_mm` are not in order of z. Check that points are (z, y, x), "
                "then sort the rings or pass a flat table."
            )
        radius_mm = float(np.linalg.norm(ring, axis=1).mean())
        regular = cls(
            tuple(map(tuple, ring.tolist())), tuple(z.tolist()), radius_mm, 0.0, False, name, **properties
        )
        offsets = table - regular.crystals_mm()
        return (
            regular
            if np.abs(offsets).max() < 1e-4
            else dataclasses.replace(regular, offsets=offsets.tobytes())
        )

    @property
    def rings(self) -> int:
        """The number of rings. A flat table of crystals counts as one."""
        return len(self.ring_z_mm)

    @property
    def crystals_per_ring(self) -> int:
        """The number of positions in a ring, gaps included."""
        return len(self.ring_yx_mm)

    @property
    def has_rings(self) -> bool:
        """False for a flat table of crystals that do not go once round, whose pairs have no useful order."""
        return self.rings > 1 or self.is_cylinder or ring_angles(self) is not None

    def live_crystals(self) -> Bool[np.ndarray, "ring crystal"]:
        """Which positions hold a crystal."""
        live = np.ones((self.rings, self.crystals_per_ring), bool)
        live[:, list(self.gaps)] = live[list(self.gap_rings)] = False
        return live

    def in_coincidence(self, start_crystal: ArrayLike, end_crystal: ArrayLike) -> Bool[np.ndarray, "..."]:
        """Whether pairs of positions can record a coincidence."""
        start = crystal_numbers("start_crystal", start_crystal, self).astype(np.intp)
        end = crystal_numbers("end_crystal", end_crystal, self).astype(np.intp)
        live, crystals, yx = self.live_crystals().ravel(), self.crystals_per_ring, np.array(self.ring_yx_mm)
        near_rings = self.rings_in_coincidence()[start // crystals, end // crystals]
        apart = self.far_enough(yx[start % crystals], yx[end % crystals])
        return live[start] & live[end] & (start != end) & near_rings & apart

    def rings_in_coincidence(self) -> Bool[np.ndarray, "ring ring"]:
        """Which pairs of rings `max_ring_difference` allows."""
        difference = np.abs(np.subtract.outer(np.arange(self.rings), np.arange(self.rings)))
        return difference <= (self.rings if self.max_ring_difference is None else self.max_ring_difference)

    def far_enough(self, start_yx_mm: Any, end_yx_mm: Any) -> Any:
        """Which pairs of places `min_distance_mm` allows. They may be traced."""
        # A pair at exactly that distance is allowed in float32 too.
        return ((end_yx_mm - start_yx_mm) ** 2).sum(axis=-1) >= (self.min_distance_mm or 0) ** 2 * (1 - 1e-5)

    def timing_fwhm_mm(self) -> float:
        """The timing resolution as a length along a line."""
        if self.timing_fwhm_ps is None:
            raise ValueError("Time of flight needs the timing resolution. Give the scanner `timing_fwhm_ps`.")
        return self.timing_fwhm_ps * MM_PER_PS

    def crystals_mm(self) -> Float[np.ndarray, "ring crystal 3"]:
        """The position of every crystal, as `(z, y, x)`."""
        positions = np.empty((self.rings, self.crystals_per_ring, 3))
        positions[..., 0] = np.array(self.ring_z_mm)[:, None]
        positions[..., 1:] = self.ring_yx_mm
        offsets = self.crystal_offsets_mm()
        return positions if offsets is None else positions + offsets

    def crystal_offsets_mm(self) -> Float[np.ndarray, "ring crystal 3"] | None:
        """How far each crystal lies from a stack of identical flat rings; `None` if the scanner is one."""
        return None if self.offsets is None else np.frombuffer(self.offsets).reshape(self.rings, -1, 3)

    def lines(
        self,
        start_crystal: ArrayLike,
        end_crystal: ArrayLike,
        tof: TOF | None = None,
        tof_bin: ArrayLike | None = None,
    ) -> Lines:
        """The lines between pairs of crystals, numbered `ring * crystals_per_ring + crystal`."""
        positions = self.crystals_mm().reshape(-1, 3).astype(np.float32)
        start = positions.take(crystal_numbers("start_crystal", start_crystal, self), axis=0)
        end = positions.take(crystal_numbers("end_crystal", end_crystal, self), axis=0)
        return Lines(start, end, tof, tof_bin)


def crystal_numbers(name: str, numbers: ArrayLike, scanner: Scanner) -> Int[np.ndarray, "..."]:
    """Check that these number the scanner's crystals."""
    array, crystals = np.asarray(numbers), scanner.rings * scanner.crystals_per_ring
    if array.size == 0:
        return array.astype(np.intp)
    if array.dtype.kind not in "iu" or not 0 <= array.min() <= array.max() < crystals:
        raise ValueError(f"`{name}` must hold integers from 0 to {crystals - 1}, this scanner's crystals.")
    return array.astype(np.intp) if array.dtype == np.uint64 else array


def ring_angles(scanner: Scanner) -> Float[np.ndarray, " crystal_plus_1"] | None:
    """Each crystal's angle from -y towards +x, then the first's again; `None` unless they go once round."""
    y, x = np.array([*scanner.ring_yx_mm, scanner.ring_yx_mm[0]]).T
    angles = np.unwrap(np.arctan2(x, -y))
    turn = angles[-1] - angles[0]
    return angles if (np.diff(angles) * turn > 0).all() and abs(turn) < 3 * np.pi else None


def _positions(name: str, numbers: Sequence[int], count: int) -> tuple[int, ...]:
    positions = tuple(sorted({whole_number(name, number, 0) for number in numbers}))
    if positions and (positions[-1] >= count or len(positions) == count):
        raise ValueError(f"`{name}` must list some, but not all, of the numbers from 0 to {count - 1}.")
    return positions


def _blocks(
    radius_mm: float, blocks: int, along_mm: Float[np.ndarray, " crystal"], offset_deg: float
) -> tuple[tuple[float, float], ...]:
    if not math.isfinite(offset_deg):
        raise ValueError(f"`view_offset_deg` must be finite, but it is {offset_deg}.")
    angle = (math.radians(offset_deg) + 2 * np.pi * np.arange(blocks) / blocks)[:, None]
    y = -radius_mm * np.cos(angle) + along_mm * np.sin(angle)
    x = radius_mm * np.sin(angle) + along_mm * np.cos(angle)
    return tuple(zip(y.ravel().tolist(), x.ravel().tolist(), strict=True))


def _ring_positions(
    rings: int | None, spacing_mm: float | None, z_mm: Sequence[float] | None
) -> tuple[float, ...]:
    if z_mm is None and rings is not None and spacing_mm is not None:
        rings = whole_number("rings", rings)
        z = (np.arange(rings) - (rings - 1) / 2) * positive_number("ring_spacing_mm", spacing_mm)
        return tuple(z.tolist())
    if z_mm is None or spacing_mm is not None or rings not in (None, np.size(z_mm)):
        raise ValueError("Give either `rings` and `ring_spacing_mm`, or `ring_z_mm` alone.")
    z = np.asarray(z_mm, float)
    if z.ndim != 1 or z.size == 0 or not np.isfinite(z).all() or (np.diff(z) <= 0).any():
        raise ValueError("`ring_z_mm` must list one finite position for each ring, in increasing order.")
    return tuple(z.tolist())
