"""Time-of-flight bins and resolution."""

import math

import equinox as eqx

from jaxpet._checks import positive_number, whole_number
from jaxpet._module import Module

# A difference in arrival time moves the annihilation point by half the distance that light travels.
MM_PER_PS = 0.299792458 / 2
FWHM_PER_SIGMA = math.sqrt(8 * math.log(2))


class TOF(Module):
    """A Gaussian time-of-flight kernel, integrated over each bin.

    Bins count from 0 and grow from a line's start to its end. Bin `k` is centred
    `(k - (bins - 1) / 2) * bin_mm` beyond the line's midpoint.
    """

    bins: int = eqx.field(static=True)
    bin_mm: float = eqx.field(static=True)
    fwhm_mm: float = eqx.field(static=True)

    def __init__(self, bins: int, bin_mm: float, fwhm_mm: float) -> None:
        self.bins = whole_number("bins", bins)
        self.bin_mm = positive_number("bin_mm", bin_mm)
        self.fwhm_mm = positive_number("fwhm_mm", fwhm_mm)

    @classmethod
    def from_picoseconds(cls, bins: int, bin_ps: float, fwhm_ps: float) -> "TOF":
        """Build from the bin width and the coincidence timing resolution in picoseconds."""
        bin_ps, fwhm_ps = positive_number("bin_ps", bin_ps), positive_number("fwhm_ps", fwhm_ps)
        return cls(bins, bin_ps * MM_PER_PS, fwhm_ps * MM_PER_PS)

    @property
    def sigma_mm(self) -> float:
        """The kernel's standard deviation."""
        return self.fwhm_mm / FWHM_PER_SIGMA


def checked_tof(tof: TOF | None) -> TOF | None:
    if not isinstance(tof, TOF | None):
        raise TypeError(
            f"`tof` is {tof!r}. Give `TOF(bins, bin_mm, fwhm_mm)`, `TOF.from_picoseconds(...)` or None."
        )
    return tof
