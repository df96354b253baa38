"""The 2D parallel-beam geometry."""

import math

import equinox as eqx
import numpy as np

from jaxpet._checks import positive_number, whole_number
from jaxpet.geometry.tof import TOF, checked_tof
from jaxpet.geometry.views import Points, ViewGeometry, parallel_lines


class ParallelBeam(ViewGeometry):
    """Evenly spaced, unbounded parallel lines over 180 degrees, with axes `([tof,] view, radial)`.

    Bin `(v, r)` is the line `x cos(a) + y sin(a) = (r - (bins - 1) / 2) * bin_mm`, with
    `a = 180 v / views + view_offset_deg` degrees. At `a = 0` it runs from +y to -y.
    """

    bins: int = eqx.field(static=True)
    bin_mm: float = eqx.field(static=True)
    view_offset_deg: float = eqx.field(static=True)

    def __init__(
        self, views: int, bins: int, bin_mm: float, tof: TOF | None = None, view_offset_deg: float = 0.0
    ) -> None:
        self.views = whole_number("views", views)
        self.view_indices = range(self.views)
        self.bins = whole_number("bins", bins)
        self.bin_mm = positive_number("bin_mm", bin_mm)
        self.tof = checked_tof(tof)
        if not math.isfinite(view_offset_deg):
            raise ValueError(f"`view_offset_deg` must be finite, but it is {view_offset_deg}.")
        self.view_offset_deg = float(view_offset_deg)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a projection."""
        return (*self._tof_shape, len(self.view_indices), self.bins)

    @property
    def fov_radius_mm(self) -> float:
        """The radius of the disc that every view covers."""
        return self.bins * self.bin_mm / 2

    def endpoints(self, half_length_mm: float | None = None) -> tuple[Points, Points]:
        """Two points on each line, as `(y, x)`: by default one detector width either side of its middle."""
        angle = np.pi * np.array(self.view_indices) / self.views + math.radians(self.view_offset_deg)
        offset = (np.arange(self.bins) - (self.bins - 1) / 2) * self.bin_mm
        return parallel_lines(angle, offset, half_length_mm or self.bins * self.bin_mm)
