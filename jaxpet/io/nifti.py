"""NIfTI images, through nibabel.

NIfTI's axes point to the patient's right, front and head, so the way the patient lay ties them to the
scanner's. Their origin is the scanner's centre, which makes images on different grids overlay in a viewer.
"""

import contextlib
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from jaxtyping import Float

from jaxpet.geometry import ImageGrid
from jaxpet.io.contents import Image

if TYPE_CHECKING:
    from nibabel.nifti1 import Nifti1Image

# What the scanner's (x, y, z) are multiplied by to give (right, anterior, superior).
_RAS_SIGNS = {"HFS": (-1, -1, -1), "HFP": (1, 1, -1), "FFS": (1, -1, 1), "FFP": (-1, 1, 1)}
_MM_PER_UNIT = {"unknown": 1.0, "mm": 1.0, "meter": 1e3, "micron": 1e-3}
_MOST_GZIP_RATIO = 1032
# In radians: 0.05 mm at the edge of a wide image.
_MOST_TILT = 1e-4


def is_nifti(path: Path) -> bool:
    return path.name.lower().endswith((".nii", ".nii.gz"))


def ras_signs(position: str | None) -> Float[np.ndarray, " 3"]:
    if position is not None and position not in _RAS_SIGNS:
        raise ValueError(f"NIfTI is not supported for the decubitus position {position}. Use Interfile.")
    return np.array(_RAS_SIGNS[position or "HFS"], float)


def write_image(path: Path, image: Image, stir_origin: bool) -> None:
    from nibabel.nifti1 import Nifti1Image  # Slow to import, and Interfile does not need it.

    grid, signs = image.grid, ras_signs(image.position)
    sides, first = grid.voxel_mm[::-1], grid.origin_mm[::-1]
    if grid.ndim == 2:
        sides, first = (*sides, sides[0]), (*first, 0.0)
    elif stir_origin:
        first = (*first[:2], grid.center_mm[0])
    affine = np.diag([*(signs * sides), 1.0])
    affine[:3, 3] = signs * first
    file = Nifti1Image(image.values.T, affine, dtype=image.values.dtype)
    file.set_qform(affine, "scanner")
    file.set_sform(affine, "scanner")
    file.header.set_xyzt_units("mm")
    file.header["descrip"] = "jaxpet" + (f" position={image.position}" if image.position else "")
    file.to_filename(path)


def read_grid(path: Path, position: str | None) -> ImageGrid:
    with _opened(path) as file:
        return _place(file, position, False).grid


def read_image(path: Path, position: str | None, stir_origin: bool) -> Image:
    from nibabel.orientations import apply_orientation

    with _opened(path) as file:
        grid, orientation, position = _place(file, position, stir_origin)
        dtype = np.dtype(file.get_data_dtype())
        if dtype.kind not in "iuf":
            raise ValueError(f"Voxels of type {dtype} are not supported. Save one real number in each.")
        size, needed = path.stat().st_size, math.prod(file.shape) * dtype.itemsize
        if needed > size * (_MOST_GZIP_RATIO if path.suffix.lower() == ".gz" else 1):
            raise ValueError(
                f"The header describes {needed:,} bytes of voxels, which a file of {size:,} cannot hold. "
                "It is truncated or damaged: copy it again."
            )
        stored = np.asarray(file.dataobj)
    values = apply_orientation(stored.reshape((*stored.shape, 1, 1)[:3]), orientation).T
    # nibabel scales in float64, which would switch a whole reconstruction to that type.
    scaled = values.dtype.name != dtype.name
    values = np.ascontiguousarray(values, np.float32 if scaled else dtype.name)
    return Image(values.reshape(grid.shape), grid, position)


class _Placement(NamedTuple):
    grid: ImageGrid
    orientation: Float[np.ndarray, "3 2"]
    position: str | None


def _place(file: "Nifti1Image", position: str | None, stir_origin: bool) -> _Placement:
    """The grid in the scanner, and the swaps and flips that bring the voxels onto it."""
    from nibabel.orientations import inv_ornt_aff, io_orientation

    header, shape = file.header, (*file.shape, 1, 1)[:3]
    if math.prod(file.shape[3:]) != 1:
        raise ValueError(f"A series of shape {file.shape} is not supported. Save one volume to a file.")
    if file.affine is None or not (header["sform_code"] or header["qform_code"]):
        raise ValueError(
            "The image has no orientation, so left and right are unknown. Set its sform or qform."
        )
    if noted := re.search(r"jaxpet position=(\w+)", str(header["descrip"])):
        position = position or noted[1]
    mm = _MM_PER_UNIT[str(header.get_xyzt_units()[0])]
    affine = np.diag([*(mm * ras_signs(position)), 1.0]) @ file.affine
    if not np.isfinite(affine).all() or np.linalg.det(affine) == 0:
        raise ValueError("The affine is singular or not finite. Repair the sform or qform.")
    orientation = io_orientation(affine)
    affine = affine @ inv_ornt_aff(orientation, shape)
    sides = np.diag(affine)[:3]
    if (np.abs(affine[:3, :3] - np.diag(sides)) > _MOST_TILT * sides).any():
        raise ValueError("Oblique images are not supported. Resample it along the scanner's axes.")
    sizes = np.array(shape)[np.argsort(orientation[:, 0])]
    center = affine[:3, 3] + sides * (sizes - 1) / 2
    if stir_origin:
        center[2] = affine[2, 3]
    axes = slice(1 if len(file.shape) == 2 and sizes[2] == 1 else 2, None, -1)
    # The header holds float32: drop the digits that are only its rounding.
    sides = [float(str(side)) for side in sides.astype(np.float32)]
    grid = ImageGrid(sizes[axes].tolist(), sides[axes], (center.round(4) + 0.0)[axes].tolist())
    return _Placement(grid, orientation, position)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator["Nifti1Image"]:
    from nibabel.filebasedimages import ImageFileError
    from nibabel.loadsave import load
    from nibabel.spatialimages import HeaderDataError

    try:
        yield cast("Nifti1Image", load(path, mmap=False))
    except PermissionError:
        raise
    except (ImageFileError, HeaderDataError, EOFError, OSError, KeyError, zlib.error) as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"The file is truncated, damaged or not NIfTI ({cause}). Copy it again.") from None
