"""What a file holds, whatever its format."""

from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Real

from jaxpet.geometry import ImageGrid
from jaxpet.geometry.sinogram import Geometry


@dataclass(frozen=True)
class Acquisition:
    """What a file says about its scan, with `None` for what it does not.

    Attributes:
        start_s: From the start of the scan to that of this frame.
        duration_s: The frame's length.
        half_life_s: The nuclide's.
        energy_window_kev: The lowest and highest energy that was accepted.
        energy_resolution: The FWHM at 511 keV, as a share of 511 keV.
    """

    start_s: float | None = None
    duration_s: float | None = None
    half_life_s: float | None = None
    energy_window_kev: tuple[float, float] | None = None
    energy_resolution: float | None = None


@dataclass(frozen=True, eq=False)
class Image:
    """Voxel values on their grid.

    If the file says, `position` is how the patient lay, such as "HFS", `unit` is that of the values, such as
    "Bq/mL" or "HU", and `kvp` is a CT's tube voltage.
    """

    values: Real[np.ndarray, "..."] = field(repr=False)
    grid: ImageGrid
    position: str | None = None
    unit: str | None = None
    kvp: float | None = None


@dataclass(frozen=True, eq=False)
class Sinogram:
    """Bin values in their geometry.

    If the file has them, `position` is how the patient lay, such as "HFS", and `delayed` holds the delayed
    coincidences that go with the prompts in `values`. `corrections` names those that the header says were
    applied, in lower case and without spaces.
    """

    values: Real[np.ndarray, "..."] = field(repr=False)
    geometry: Geometry
    position: str | None = None
    acquisition: Acquisition = Acquisition()
    delayed: Real[np.ndarray, "..."] | None = field(default=None, repr=False)
    corrections: frozenset[str] = frozenset()
