"""Patient coordinates, which NIfTI and DICOM use, and how they lie in the scanner."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float, Real

from jaxpet.geometry import ImageGrid

Origin = Literal["scanner", "stir", "middle"] | Sequence[float]

# The scanner's axis that points to the patient's left, to their back and to their head: x is 1, y 2 and z 3.
# The keys are DICOM's: head or feet first, then supine, prone, or decubitus on the right or left side.
POSITIONS = {
    "HFS": (1, 2, -3),
    "HFP": (-1, -2, -3),
    "HFDR": (-2, 1, -3),
    "HFDL": (2, -1, -3),
    "FFS": (-1, 2, 3),
    "FFP": (1, -2, 3),
    "FFDR": (-2, -1, 3),
    "FFDL": (2, 1, 3),
}
# Each with its SNOMED CT code, and the older SNOMED RT one.
_FIRST = {"HF": {"102540008", "F-10470"}, "FF": {"102541007", "F-10480"}}
_SIDE = {
    "S": {"40199007", "F-10340"},
    "P": {"1240000", "F-10310"},
    "DR": {"102535000", "F-10317"},
    "DL": {"102536004", "F-10319"},
}
# In radians: 0.05 mm at the edge of a wide image.
_MOST_TILT = 1e-4


def check_position(position: str | None) -> None:
    if position is not None and position not in POSITIONS:
        raise ValueError(f"`position` is {position!r}. Use None or one of {', '.join(POSITIONS)}.")


def position_of_codes(codes: Iterable[str]) -> str | None:
    """The position that DICOM's orientation and gantry-relationship codes describe, if they do."""
    codes = set(codes)
    first, side = (next((key for key in part if part[key] & codes), "") for part in (_FIRST, _SIDE))
    return (first or "HF") + (side or "S") if first or side else None


def scanner_to_lps(position: str | None) -> Float[np.ndarray, "4 4"]:
    """The affine from the scanner's (x, y, z) to the patient's (left, posterior, superior)."""
    axes = np.array([*POSITIONS[position or "HFS"], 4])
    return np.eye(4)[np.abs(axes) - 1] * np.sign(axes)[:, None]


class Placement(NamedTuple):
    """A grid in the scanner, and the swaps and flips that bring a file's voxels onto it."""

    grid: ImageGrid
    orientation: Float[np.ndarray, "3 2"]
    position: str | None

    @classmethod
    def of(cls, lps: Float[np.ndarray, "4 4"], shape: Sequence[int], position: str | None) -> "Placement":
        """From the affine that takes a stored index to patient coordinates. A `shape` of two axes is 2D."""
        from nibabel.orientations import inv_ornt_aff, io_orientation

        affine, stored = scanner_to_lps(position).T @ lps, (*shape, 1, 1)[:3]
        if not np.isfinite(affine).all() or np.linalg.det(affine) == 0:
            raise ValueError("The image's orientation is singular or not finite. Repair its header.")
        orientation = io_orientation(affine)
        affine = affine @ inv_ornt_aff(orientation, stored)
        sides = np.diag(affine)[:3]
        if (np.abs(affine[:3, :3] - np.diag(sides)) > _MOST_TILT * sides).any():
            raise ValueError("Oblique images are not supported. Resample it along the scanner's axes.")
        sizes = np.array(stored)[np.argsort(orientation[:, 0])]
        center = affine[:3, 3] + sides * (sizes - 1) / 2
        axes = slice(1 if len(shape) == 2 and sizes[2] == 1 else 2, None, -1)
        # Headers hold about float32's digits: drop those that are only rounding.
        sides = [float(str(side)) for side in sides.astype(np.float32)]
        return cls(_rounded(sizes[axes].tolist(), sides[axes], center[axes]), orientation, position)

    def arranged(
        self, stored: Real[np.ndarray, "..."], dtype: np.dtype | str | type
    ) -> Real[np.ndarray, "..."]:
        from nibabel.orientations import apply_orientation

        values = apply_orientation(stored.reshape((*stored.shape, 1, 1)[:3]), self.orientation).T
        return np.ascontiguousarray(values, dtype).reshape(self.grid.shape)


def moved(grid: ImageGrid, origin: Origin | None) -> ImageGrid:
    """The grid about the scanner's centre, given where that lies in the file."""
    if origin is None or (isinstance(origin, str) and origin == "scanner"):
        return grid
    if not isinstance(origin, str) and np.shape(origin) == (grid.ndim,):
        center = np.subtract(grid.center_mm, origin)
    elif isinstance(origin, str) and origin == "middle":
        center = np.zeros(grid.ndim)
    elif isinstance(origin, str) and origin == "stir":
        center = np.array([*grid.origin_mm[:-2], *grid.center_mm[-2:]])
    else:
        raise ValueError(
            f"`origin` is {origin!r}. Use 'scanner', 'stir', 'middle', or a point of {grid.ndim} numbers."
        )
    return _rounded(grid.shape, grid.voxel_mm, center)


def is_centred(grid: ImageGrid) -> bool:
    """Whether the middle lies at the origin, give or take the half voxel across that an even size may add."""
    slack = np.array([0.0] * (grid.ndim - 2) + list(grid.voxel_mm[-2:])) / 2 + 1e-2
    return bool((np.abs(grid.center_mm) <= slack).all())


def _rounded(shape: Sequence[int], sides: Sequence[float], center: Float[np.ndarray, " axis"]) -> ImageGrid:
    return ImageGrid(shape, sides, (center.round(4) + 0.0).tolist())
