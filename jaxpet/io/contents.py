"""What a file holds, whatever its format."""

from dataclasses import dataclass, field

import numpy as np
from jaxtyping import Real

from jaxpet.geometry import ImageGrid, ParallelBeam, SinogramGeometry

Geometry = SinogramGeometry | ParallelBeam

# DICOM's codes: head or feet first, then supine, prone, or decubitus on the right or left side.
POSITIONS = ("HFS", "HFP", "HFDR", "HFDL", "FFS", "FFP", "FFDR", "FFDL")


@dataclass(frozen=True, eq=False)
class Image:
    """Voxel values on their grid. `position` is how the patient lay, such as "HFS", if the file says."""

    values: Real[np.ndarray, "..."] = field(repr=False)
    grid: ImageGrid
    position: str | None = None


@dataclass(frozen=True, eq=False)
class Sinogram:
    """Bin values in their geometry. `position` is how the patient lay, such as "HFS", if the file says."""

    values: Real[np.ndarray, "..."] = field(repr=False)
    geometry: Geometry
    position: str | None = None


def check_position(position: str | None) -> None:
    if position is not None and position not in POSITIONS:
        raise ValueError(f"`position` is {position!r}. Use None or one of {', '.join(POSITIONS)}.")
