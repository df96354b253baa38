"""How ring pairs are grouped into the planes of a sinogram."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float


class Segment(NamedTuple):
    """The planes whose ring difference, start ring minus end ring, lies in one range.

    Planes are one ring apart if the range holds one difference, otherwise half a ring. They are
    centred on the scanner.
    """

    min_difference: int
    max_difference: int
    planes: int

    @classmethod
    def full(cls, min_difference: int, max_difference: int, rings: int) -> "Segment":
        """The segment with a plane for every ring pair in the range."""
        smallest = max(0, min_difference, -max_difference)
        planes = rings - smallest if min_difference == max_difference else 2 * (rings - smallest) - 1
        return cls(min_difference, max_difference, planes)

    def ring_sums(self, rings: int) -> Float[np.ndarray, " plane"]:
        """The sum of the two ring numbers in each plane."""
        step = 2 if self.min_difference == self.max_difference else 1
        return rings - 1 + step * (np.arange(self.planes) - (self.planes - 1) / 2)


def span_segments(rings: int, span: int, max_difference: int) -> tuple[Segment, ...]:
    """Segments of `span` differences, most negative first. An even span has one more in the middle one."""
    middle = min(span // 2, max_difference)
    upper = [
        (low, min(low + span - 1, max_difference)) for low in range(middle + 1, max_difference + 1, span)
    ]
    ranges = [*((-high, -low) for low, high in reversed(upper)), (-middle, middle), *upper]
    return tuple(Segment.full(low, high, rings) for low, high in ranges)


def check_segments(segments: tuple[Segment, ...], rings: int) -> None:
    """Raise unless the segments are ordered, disjoint and fit the scanner."""
    if not segments:
        raise ValueError("`segments` is empty. Give at least one segment.")
    previous = -rings
    for segment in segments:
        low, high, planes = segment
        if not previous < low <= high < rings:
            raise ValueError(
                f"The segment of ring differences {low} to {high} overlaps another, is out of order or does "
                f"not fit {rings} rings. List disjoint segments from the most negative to the most positive."
            )
        most = Segment.full(low, high, rings).planes
        if not 1 <= planes <= most:
            raise ValueError(
                f"The segment of ring differences {low} to {high} has {planes} planes, "
                f"but {rings} rings allow 1 to {most}."
            )
        previous = high
