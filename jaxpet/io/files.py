"""Reading and writing, in the format that a file's name gives."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jaxtyping import ArrayLike, Real

from jaxpet._checks import is_traced
from jaxpet.geometry import ImageGrid
from jaxpet.io import interfile, nifti
from jaxpet.io.contents import Geometry, Image, Sinogram, check_position
from jaxpet.io.output import staged

PathLike = str | os.PathLike[str]


def read_image(path: PathLike, *, position: str | None = None, stir_origin: bool = False) -> Image:
    """Read a NIfTI image (`.nii`, `.nii.gz`) or an Interfile header (`.hv`) with its data.

    The keywords are for NIfTI, whose coordinates are the patient's and not the scanner's.

    Args:
        path: The file.
        position: How the patient lay. By default what `write_image` noted in the file, or else "HFS".
        stir_origin: Whether STIR wrote the file: it counts z from the first plane, not from the middle one.
    """
    check_position(position)
    with _source(path) as path:
        if nifti.is_nifti(path):
            return nifti.read_image(path, position, stir_origin)
        return interfile.read_image(interfile.Header(path))


def read_sinogram(path: PathLike) -> Sinogram:
    """Read an Interfile header (`.hs`, `.s.hdr`) with its data, as `([tof,] plane, view, radial)`."""
    with _source(path) as path:
        return interfile.read_sinogram(interfile.Header(path))


def read(path: PathLike) -> Image | Sinogram:
    """Read whichever of the two the file holds."""
    return read_image(path) if isinstance(read_layout(path), ImageGrid) else read_sinogram(path)


def read_layout(path: PathLike) -> ImageGrid | Geometry:
    """An image's grid or a sinogram's geometry, without the values. The data file need not exist."""
    with _source(path) as path:
        if nifti.is_nifti(path):
            return nifti.read_grid(path, None)
        header = interfile.Header(path)
        return interfile.read_geometry(header) if header.is_sinogram else interfile.read_grid(header)


def read_grid(path: PathLike, *, position: str | None = None) -> ImageGrid:
    """An image's grid, without its values. `position` is as in `read_image`."""
    check_position(position)
    with _source(path) as path:
        if nifti.is_nifti(path):
            return nifti.read_grid(path, position)
        return interfile.read_grid(interfile.Header(path))


def read_geometry(path: PathLike) -> Geometry:
    """A sinogram's geometry. The header may be a template that has no data."""
    with _source(path) as path:
        return interfile.read_geometry(interfile.Header(path))


def write_image(
    path: PathLike,
    values: ArrayLike,
    grid: ImageGrid,
    *,
    position: str | None = None,
    stir_origin: bool = False,
    overwrite: bool = False,
) -> None:
    """Write NIfTI (`.nii`, `.nii.gz`), or an Interfile header (`.hv`) with its data beside it (`.v`).

    Args:
        path: The file.
        values: The image. It is stored in its own number type, with no change of unit.
        grid: Its grid.
        position: How the patient lay, which orients a NIfTI file. None counts as "HFS".
        stir_origin: For NIfTI, count z from the first plane as STIR does, and not from the scanner's centre.
        overwrite: Whether to replace files that exist.
    """
    path = Path(path)
    image = Image(_storable(values, grid.shape), grid, position)
    with staged(image_files(path, position), overwrite) as drafts:
        if nifti.is_nifti(path):
            nifti.write_image(drafts[path], image, stir_origin)
        else:
            interfile.write_image(drafts[path], image)


def write_sinogram(
    path: PathLike,
    values: ArrayLike,
    geometry: Geometry,
    *,
    position: str | None = None,
    overwrite: bool = False,
) -> None:
    """Write an Interfile header (`.hs`) with its data beside it (`.s`). Arguments are as in `write_image`.

    STIR reads the result for a cylinder with even rings. Other geometries get keys of our own, and STIR
    rejects them.
    """
    path = Path(path)
    check_position(position)
    if path.suffix.lower() != ".hs":
        raise ValueError(f"{path}: a sinogram is written as Interfile. End its name with .hs.")
    sinogram = Sinogram(_storable(values, geometry.shape), geometry, position)
    with staged([interfile.data_path(path), path], overwrite) as drafts:
        interfile.write_sinogram(drafts[path], sinogram)


def image_files(path: Path, position: str | None) -> list[Path]:
    """The files that `write_image` would make, or the error it would raise for this name and position."""
    check_position(position)
    if nifti.is_nifti(path):
        nifti.ras_signs(position)
        return [path]
    if path.suffix.lower() == ".hv":
        return [interfile.data_path(path), path]
    raise ValueError(f"{path}: the name gives no image format. End it with .nii, .nii.gz or .hv.")


@contextlib.contextmanager
def _source(path: PathLike) -> Iterator[Path]:
    """Check that the file is there, and put its name on any complaint about its contents."""
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Give an Interfile header or a NIfTI file.")
    if not path.is_file():
        raise FileNotFoundError(f"{path}: there is no such file.")
    try:
        yield path
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _storable(values: ArrayLike, shape: tuple[int, ...]) -> Real[np.ndarray, "..."]:
    if is_traced(values):
        raise ValueError("`values` is traced. Write files outside `jit`, `vmap` and `grad`.")
    array = np.asarray(values)
    if array.shape != shape:
        raise ValueError(
            f"`values` has shape {array.shape}, but its grid or geometry has {shape}. "
            "Write one array to a file, with its axes in the same order."
        )
    if array.dtype.kind in "iu" or array.dtype.name in ("float32", "float64"):
        return array
    if not np.can_cast(array.dtype, np.float32):
        raise ValueError(f"`values` has type {array.dtype}. Convert it to integers, float32 or float64.")
    return array.astype(np.uint8 if array.dtype == bool else np.float32)
