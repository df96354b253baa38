"""NIfTI images, through nibabel.

NIfTI's axes point to the patient's right, front and head, so the way the patient lay ties them to the
scanner's. Our files have their origin at the scanner's centre, so images on different grids overlay.
"""

import contextlib
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from jaxpet.geometry import ImageGrid
from jaxpet.io.contents import Image
from jaxpet.io.patient import POSITIONS, Origin, Placement, scanner_to_lps

if TYPE_CHECKING:
    from nibabel.nifti1 import Nifti1Image

_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_MM_PER_UNIT = {"unknown": 1.0, "mm": 1.0, "meter": 1e3, "micron": 1e-3}
_MOST_GZIP_RATIO = 1032
# What we note in `descrip`, for NIfTI has no field for it.
_NOTE = re.compile(rf"jaxpet( position=(?P<position>{'|'.join(POSITIONS)}))?( origin=(?P<origin>stir))?")


def is_nifti(path: Path) -> bool:
    return path.name.lower().endswith((".nii", ".nii.gz"))


def write_image(path: Path, image: Image, stir_origin: bool) -> None:
    from nibabel.nifti1 import Nifti1Image  # Slow to import, and Interfile does not need it.

    grid = image.grid
    sides, first = grid.voxel_mm[::-1], grid.origin_mm[::-1]
    if grid.ndim == 2:
        sides, first = (*sides, sides[0]), (*first, 0.0)
    elif stir_origin:
        first = (*first[:2], grid.center_mm[0])
    affine = np.diag([*sides, 1.0])
    affine[:3, 3] = first
    affine = _LPS_TO_RAS @ scanner_to_lps(image.position) @ affine
    file = Nifti1Image(image.values.T, affine, dtype=image.values.dtype)
    file.set_qform(affine, "scanner")
    file.set_sform(affine, "scanner")
    file.header.set_xyzt_units("mm")
    position = f" position={image.position}" if image.position else ""
    file.header["descrip"] = "jaxpet" + position + " origin=stir" * stir_origin
    file.to_filename(path)


def noted_origin(path: Path) -> Origin | None:
    """Where the scanner's centre lies in a file that we wrote. Other files do not say."""
    with _opened(path) as file:
        note = _note(file)
        return None if note is None else "stir" if note["origin"] else "scanner"


def read_grid(path: Path, position: str | None) -> ImageGrid:
    with _opened(path) as file:
        return _place(file, position).grid


def read_image(path: Path, position: str | None) -> Image:
    with _opened(path) as file:
        placement = _place(file, position)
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
    # nibabel scales in float64, which would switch a whole reconstruction to that type.
    values = placement.arranged(stored, dtype.name if stored.dtype.name == dtype.name else np.float32)
    return Image(values, placement.grid, placement.position)


def _note(file: "Nifti1Image") -> re.Match[str] | None:
    return _NOTE.search(str(file.header["descrip"]))


def _place(file: "Nifti1Image", position: str | None) -> Placement:
    header, note = file.header, _note(file)
    if math.prod(file.shape[3:]) != 1:
        raise ValueError(f"A series of shape {file.shape} is not supported. Save one volume to a file.")
    if file.affine is None or not (header["sform_code"] or header["qform_code"]):
        raise ValueError(
            "The image has no orientation, so left and right are unknown. Set its sform or qform."
        )
    mm = _MM_PER_UNIT[str(header.get_xyzt_units()[0])]
    lps = np.diag([mm, mm, mm, 1.0]) @ _LPS_TO_RAS @ file.affine
    return Placement.of(lps, file.shape, position or (note["position"] if note else None))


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
