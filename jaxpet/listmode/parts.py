"""All the lines of a geometry or a scanner, in parts that fit in memory and share one compiled program."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np
from jaxtyping import Float

from jaxpet.geometry import TOF, ImageGrid, Scanner, SinogramGeometry
from jaxpet.geometry.bins import chunks
from jaxpet.geometry.sinogram import Geometry
from jaxpet.operators import LinearOperator
from jaxpet.physics.normalisation import pairs_per_bin
from jaxpet.projectors import projector

Ends = tuple[Float[np.ndarray, "line dim"], Float[np.ndarray, "line dim"]]

_MOST_LINES, _MOST_BINS = 2**22, 2**25


@dataclasses.dataclass(frozen=True)
class Views:
    """Some views of a sinogram: `views` selects them from its view axis."""

    geometry: Geometry
    views: slice

    def projector(self, grid: ImageGrid, tof: TOF | None) -> LinearOperator:
        return projector(self.geometry.with_tof(tof), grid)

    def ends(self) -> Ends:
        start, end = self.geometry.endpoints()
        return start.reshape(-1, start.shape[-1]), end.reshape(-1, end.shape[-1])

    def pairs(self, efficiencies: np.ndarray) -> np.ndarray:
        assert isinstance(self.geometry, SinogramGeometry)
        return np.asarray(pairs_per_bin(self.geometry, efficiencies))

    def take(self, values: np.ndarray) -> np.ndarray:
        """This part of values that broadcast to the whole sinogram."""
        return values[..., self.views, :] if values.ndim > 1 and values.shape[-2] > 1 else values


@dataclasses.dataclass(frozen=True)
class Pairs:
    """Some pairs of crystals. Padding joins a crystal to itself."""

    scanner: Scanner
    start: np.ndarray
    end: np.ndarray

    def projector(self, grid: ImageGrid, tof: TOF | None) -> LinearOperator:
        return projector(self.scanner.lines(self.start, self.end, tof), grid)

    def ends(self) -> Ends:
        lines = self.scanner.lines(self.start, self.end)
        return np.asarray(lines.start), np.asarray(lines.end)

    def pairs(self, efficiencies: np.ndarray) -> np.ndarray:
        return efficiencies.take(self.start) * efficiencies.take(self.end)

    def take(self, values: np.ndarray) -> np.ndarray:
        """This part of one value for every pair."""
        return np.where(self.start != self.end, values, 0)


def view_parts(geometry: Geometry, tof_bins: int) -> Iterator[Views]:
    views, lines = geometry.shape[-2], math.prod(geometry.with_tof(None).shape)
    fewest = min(views, math.ceil(lines / _lines_per_part(tof_bins)))
    count = next(count for count in range(fewest, views + 1) if views % count == 0)
    return (Views(geometry.subset(index, count), slice(index, None, count)) for index in range(count))


def parts(source: Geometry | Scanner, tof_bins: int) -> Iterator[Views | Pairs]:
    """Parts for projections with this many time-of-flight bins."""
    lines = sinogram_of_all_pairs(source) if isinstance(source, Scanner) else source
    if lines is not None:
        yield from view_parts(lines, tof_bins)
        return
    assert isinstance(source, Scanner)
    crystals = source.rings * source.crystals_per_ring
    pairs = crystals * (crystals - 1) // 2
    size = min(pairs, _lines_per_part(tof_bins))
    for part in chunks(pairs, size):
        pair = part.start + np.arange(size)
        # Each crystal with the next, then each with the next but one, and so on half way round the table.
        distance, start = np.divmod(pair, crystals)
        yield Pairs(source, start, np.where(pair < pairs, (start + distance + 1) % crystals, start))


def sinogram_of_all_pairs(scanner: Scanner) -> SinogramGeometry | None:
    """One bin for each pair, if the scanner is a stack of like rings, for which that is far faster."""
    crystals = scanner.crystals_per_ring
    if scanner.offsets is not None or scanner.rings == 1 or crystals % 2:
        return None
    # A cylinder's views are made parallel, whereas events join the crystals themselves.
    return SinogramGeometry(dataclasses.replace(scanner, is_cylinder=False), radial_bins=crystals - 1)


def _lines_per_part(tof_bins: int) -> int:
    return max(1, min(_MOST_LINES, _MOST_BINS // tof_bins))
