"""The layout of a scanner's sinogram, and the line that each bin stands for."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Float, Int

from jaxpet._checks import positive_number, whole_number
from jaxpet.geometry.parallel import ParallelBeam
from jaxpet.geometry.scanner import Scanner
from jaxpet.geometry.segments import Segment, check_segments, span_segments
from jaxpet.geometry.tof import TOF, checked_tof
from jaxpet.geometry.views import Points, ViewGeometry, offsets_from_axis, parallel_lines


class SinogramGeometry(ViewGeometry):
    """A scanner's sinogram, with axes `([tof,] plane, view, radial)`.

    Planes run from the most negative segment to the most positive. A bin stands for one line, however
    many crystal pairs it holds: that number belongs in a model's factors. On a cylinder all lines of a view
    are parallel, as in STIR; on other scanners they join the crystals.

    Args:
        scanner: Where the crystals are.
        radial_bins: Bins in a view; bin `radial_bins // 2` passes through the axis. By default three
            quarters of the crystals in a ring.
        span: Ring differences that share a segment.
        mash: Neighbouring views that share a view.
        max_ring_difference: By default all ring pairs are kept.
        tof: Time-of-flight bins.
        arc_bin_mm: The even width of arc-corrected radial bins (cylinders only).
        views: Any other number of views over 180 degrees, in place of `mash` (cylinders only).
        segments: Any other grouping of ring pairs, in place of `span` and `max_ring_difference`.
    """

    scanner: Scanner = eqx.field(static=True)
    radial_bins: int = eqx.field(static=True)
    segments: tuple[Segment, ...] = eqx.field(static=True, repr=False)
    arc_bin_mm: float | None = eqx.field(static=True)

    def __init__(
        self,
        scanner: Scanner,
        radial_bins: int | None = None,
        span: int = 1,
        mash: int = 1,
        max_ring_difference: int | None = None,
        tof: TOF | None = None,
        *,
        arc_bin_mm: float | None = None,
        views: int | None = None,
        segments: Sequence[tuple[int, int, int]] | None = None,
    ) -> None:
        if not isinstance(scanner, Scanner):
            raise TypeError(
                f"`scanner` is a {type(scanner).__name__}, not a Scanner. "
                "Use `Scanner.cylinder(...)`, or call a preset: `scanners.mmr()`."
            )
        crystals, rings = scanner.crystals_per_ring, scanner.rings
        self.scanner, self.tof = scanner, checked_tof(tof)
        if not scanner.is_cylinder and (arc_bin_mm is not None or views is not None):
            raise ValueError("`arc_bin_mm` and `views` need a cylindrical scanner. Leave them out.")

        # Bins for all pairs need no order.
        if not scanner.has_rings and (radial_bins != crystals - 1 or mash != 1):
            raise ValueError(
                "The crystals do not go once round a ring, so they have no sinogram. Give `from_crystals` "
                "a table of shape (ring, crystal, 3), or use list mode."
            )

        if views is None:
            if crystals % (2 * whole_number("mash", mash)):
                raise ValueError(
                    f"{crystals} crystals per ring give {crystals / 2:g} views, which `mash={mash}` does not "
                    "divide. Use an even number of crystals, and a divisor of the views."
                )
            views = crystals // (2 * mash)
        elif mash != 1:
            raise ValueError("Give `views` or `mash`, not both.")
        self.views = whole_number("views", views)
        self.view_indices = range(self.views)

        self.radial_bins = whole_number(
            "radial_bins", 3 * crystals // 4 if radial_bins is None else radial_bins
        )
        self.arc_bin_mm = None if arc_bin_mm is None else positive_number("arc_bin_mm", arc_bin_mm)
        reach = crystals / 2 if self.arc_bin_mm is None else scanner.radius_mm / self.arc_bin_mm
        if self.radial_bins // 2 >= reach:
            raise ValueError(
                f"`radial_bins={self.radial_bins}` reaches outside the ring. "
                f"Use at most {2 * math.ceil(reach) - 1}."
            )

        if segments is None:
            limit = rings - 1 if max_ring_difference is None else max_ring_difference
            if whole_number("max_ring_difference", limit, 0) >= rings:
                raise ValueError(
                    f"`max_ring_difference={limit}` does not fit {rings} rings. Use at most {rings - 1}."
                )
            segments = span_segments(rings, whole_number("span", span), limit)
        elif span != 1 or max_ring_difference is not None:
            raise ValueError("Give `segments`, or `span` and `max_ring_difference`, not both.")
        self.segments = tuple(Segment(*map(int, segment)) for segment in segments)
        check_segments(self.segments, rings)
        if scanner.offsets is not None and self.merges_pairs:
            raise ValueError(
                "This scanner's rings differ, so its crystal pairs cannot share bins. Use span 1 and mash 1."
            )

    @classmethod
    def of_all_pairs(cls, scanner: Scanner, tof: TOF | None = None) -> "SinogramGeometry":
        """One bin for each pair of crystals of any scanner, on the line that joins them.

        Crystals keep their numbers. Rings of an odd number become a flat table, which may gain a last gap.
        """
        if scanner.crystals_per_ring % 2:
            scanner = _as_even_table(scanner)
        # A cylinder's views are made parallel, whereas events join the crystals themselves.
        scanner = dataclasses.replace(scanner, is_cylinder=False)
        limit = scanner.max_ring_difference
        limit = None if limit is None else min(limit, scanner.rings - 1)
        return cls(scanner, scanner.crystals_per_ring - 1, max_ring_difference=limit, tof=tof)

    @property
    def planes(self) -> int:
        """The number of planes in all segments."""
        return sum(segment.planes for segment in self.segments)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a projection."""
        return (*self._tof_shape, self.planes, len(self.view_indices), self.radial_bins)

    @property
    def mash(self) -> int:
        """Neighbouring views that share a view; 1 if the views do not divide the ring evenly."""
        mash, rest = divmod(self.scanner.crystals_per_ring, 2 * self.views)
        return 1 if rest else mash

    @property
    def merges_pairs(self) -> bool:
        """Whether a span or mashing puts several crystal pairs into one bin."""
        return self.mash > 1 or any(low != high for low, high, _ in self.segments)

    @property
    def max_ring_difference(self) -> int:
        """The largest ring difference that any segment holds."""
        return max(-self.segments[0].min_difference, self.segments[-1].max_difference)

    @property
    def fov_radius_mm(self) -> float:
        """The radius of the cylinder that every view covers."""
        outermost = np.abs(offsets_from_axis(*self.transaxial_endpoints())).max(axis=1).min()
        return float(min(outermost * (1 + 1 / self.radial_bins), self.scanner.radius_mm))

    def crystal_pairs(
        self,
    ) -> tuple[Int[np.ndarray, "view mash radial"], Int[np.ndarray, "view mash radial"]]:
        """The numbers, within their rings, of the start and end crystals that each bin holds."""
        return self.crystals_in(np.array(self.view_indices))

    def crystals_in(self, views: Any) -> tuple[Any, Any]:
        """`crystal_pairs` for these views of the whole sinogram, which may be traced."""
        crystals = self.scanner.crystals_per_ring
        if self.arc_bin_mm is not None or 2 * self.views * self.mash != crystals:
            raise ValueError(
                "Bins that were arc-corrected or resampled in angle do not belong to crystal pairs."
            )
        view = (views[:, None] * self.mash + np.arange(self.mash)[None])[..., None]
        radial = self._radial_numbers()[None, None]
        return (view - (radial + 1) // 2 + crystals // 2) % crystals, (view + radial // 2) % crystals

    def transaxial_endpoints(self) -> tuple[Points, Points]:
        """The `(y, x)` of starts and ends, which all planes share."""
        scanner = self.scanner
        if not scanner.is_cylinder:
            start, end = (
                np.array(scanner.ring_yx_mm)[crystal].mean(axis=1) for crystal in self.crystal_pairs()
            )
            return start, end
        half_crystal = np.pi / scanner.crystals_per_ring
        first = math.radians(scanner.view_offset_deg) + half_crystal * (self.mash - 1)
        if self.arc_bin_mm is None:
            offset = scanner.radius_mm * np.sin(half_crystal * self._radial_numbers())
        else:
            offset = self.arc_bin_mm * self._radial_numbers().astype(float)
        angle = first + np.pi * np.array(self.view_indices) / self.views
        return parallel_lines(angle, offset, np.sqrt(scanner.radius_mm**2 - offset**2))

    def axial_endpoints(self) -> tuple[Float[np.ndarray, " plane"], Float[np.ndarray, " plane"]]:
        """The z of starts and ends, which all lines of a plane share."""
        rings, ring_z = self.scanner.rings, np.array(self.scanner.ring_z_mm)
        if rings == 1:
            return ring_z, ring_z
        # `np.interp` alone would not go beyond the outermost rings.
        ring = np.array(self.ring_pairs())
        below = np.floor(ring).astype(int).clip(0, rings - 2)
        start, end = (1 - (ring - below)) * ring_z[below] + (ring - below) * ring_z[below + 1]
        return start, end

    def ring_pairs(self) -> tuple[Float[np.ndarray, " plane"], Float[np.ndarray, " plane"]]:
        """The start and end ring of each plane's line. With a span they may be fractions, or out of range."""
        sums = np.concatenate([segment.ring_sums(self.scanner.rings) for segment in self.segments])
        difference = np.concatenate(
            [np.full(planes, (low + high) / 2) for low, high, planes in self.segments]
        )
        return (sums + difference) / 2, (sums - difference) / 2

    def endpoints(
        self,
    ) -> tuple[Float[np.ndarray, "plane view radial 3"], Float[np.ndarray, "plane view radial 3"]]:
        """The start and end of every line, as float32 `(z, y, x)`. A clinical sinogram's take gigabytes."""
        points = np.empty((2, *self.shape[-3:], 3), np.float32)
        points[..., 0] = np.array(self.axial_endpoints())[:, :, None, None]
        points[..., 1:] = np.array(self.transaxial_endpoints())[:, None]
        if (offsets := self.scanner.crystal_offsets_mm()) is not None:
            rings, crystals = np.array(self.ring_pairs(), int), np.array(self.crystal_pairs())[:, :, 0]
            points += offsets[rings[:, :, None, None], crystals[:, None]]
        return points[0], points[1]

    def plane_of_rings(self) -> Int[np.ndarray, "start_ring end_ring"]:
        """The plane that holds each ring pair, or -1."""
        rings = self.scanner.rings
        start, end = np.indices((rings, rings))
        plane, first = np.full((rings, rings), -1), 0
        for segment in self.segments:
            sums = segment.ring_sums(rings)
            position = np.searchsorted(sums, start + end).clip(max=segment.planes - 1)
            held = (segment.min_difference <= start - end) & (start - end <= segment.max_difference)
            plane = np.where(held & (sums[position] == start + end), first + position, plane)
            first += segment.planes
        return plane

    def _radial_numbers(self) -> Int[np.ndarray, " radial"]:
        return np.arange(self.radial_bins) - self.radial_bins // 2


def _as_even_table(scanner: Scanner) -> Scanner:
    if not scanner.rings_in_coincidence().all():
        raise ValueError("`max_ring_difference` needs an even number of positions in a ring. Add a gap.")
    positions, live = scanner.crystals_mm().reshape(-1, 3), scanner.live_crystals().ravel()
    if len(live) % 2:
        positions, live = np.vstack([positions, positions[-1]]), np.append(live, False)
    table = Scanner.from_crystals(positions)
    return dataclasses.replace(
        scanner,
        ring_yx_mm=table.ring_yx_mm,
        ring_z_mm=table.ring_z_mm,
        offsets=table.offsets,
        gaps=np.flatnonzero(~live),
        gap_rings=(),
        crystals_per_block=None,
    )


Geometry = ParallelBeam | SinogramGeometry
