"""Reading and writing, in the format that a file's name or its first bytes give."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
from jaxtyping import ArrayLike, Real

from jaxpet._checks import check_array, is_traced
from jaxpet.geometry import ImageGrid
from jaxpet.geometry.sinogram import Geometry
from jaxpet.io import dicom, interfile, listmode, nifti
from jaxpet.io.contents import Acquisition, Image, Sinogram
from jaxpet.io.listmode import ListMode
from jaxpet.io.output import staged
from jaxpet.io.patient import Origin, check_position, is_centred, moved

PathLike = str | os.PathLike[str]


def read_image(path: PathLike, *, position: str | None = None, origin: Origin | None = None) -> Image:
    """Read NIfTI (`.nii`, `.nii.gz`), an Interfile header (`.hv`) with its data, or a DICOM series.

    NIfTI and DICOM are in the patient's coordinates, which the keywords tie to the scanner's.

    Args:
        path: The file. For DICOM, the folder of the slices or any one of them.
        position: How the patient lay. By default what the file says, or else "HFS".
        origin: Where the scanner's centre lies. "scanner": at the file's origin. "middle": at the middle of
            the volume. "stir": as in a NIfTI file from STIR, which counts z from the first plane. Or the
            `(z, y, x)` that it has in the grid read without `origin`. By default the file's origin stays.
    """
    check_position(position)
    with _source(path, "NIfTI", "DICOM", "Interfile") as (path, kind):
        if kind == "Interfile":
            image = interfile.read_image(interfile.Header(path))
        else:
            image = (nifti if kind == "NIfTI" else dicom).read_image(path, position)
        return replace(image, grid=moved(image.grid, _origin(path, kind, origin)))


def read_sinogram(path: PathLike) -> Sinogram:
    """Read an Interfile header (`.hs`, `.s.hdr`) with its data, as `([tof,] plane, view, radial)`."""
    with _source(path, "Interfile") as (path, _):
        return interfile.read_sinogram(interfile.Header(path))


def read_listmode(path: PathLike) -> ListMode:
    """Open the header of a Siemens mMR list (`.l.hdr`), or a binary PETSIRD file. No event is read yet."""
    with _source(path, "Interfile", "PETSIRD") as (path, kind):
        if kind == "PETSIRD":
            return listmode.PetsirdListMode(path)
        if not (header := interfile.Header(path)).is_listmode:
            raise ValueError("This is an image or a sinogram, but list mode is needed here.")
        return listmode.MmrListMode(header)


def read(path: PathLike) -> Image | Sinogram | ListMode:
    """Read an image, a sinogram or list mode, whichever the file holds."""
    readers = {"image": read_image, "sinogram": read_sinogram, "list mode": read_listmode}
    return readers[contents_of(path)](path)


def read_layout(path: PathLike) -> ImageGrid | Geometry:
    """An image's grid or a sinogram's geometry, without the values. The data file need not exist."""
    return read_grid(path) if contents_of(path) == "image" else read_geometry(path)


def read_grid(path: PathLike, *, position: str | None = None, origin: Origin | None = None) -> ImageGrid:
    """An image's grid, without its values. The keywords are those of `read_image`."""
    check_position(position)
    with _source(path, "NIfTI", "DICOM", "Interfile") as (path, kind):
        if kind == "Interfile":
            grid = interfile.read_grid(interfile.Header(path))
        else:
            grid = (nifti if kind == "NIfTI" else dicom).read_grid(path, position)
        return moved(grid, _origin(path, kind, origin))


def read_geometry(path: PathLike) -> Geometry:
    """A sinogram's geometry. The header may be a template that has no data."""
    with _source(path, "Interfile") as (path, _):
        return interfile.read_geometry(interfile.Header(path))


def format_of(path: Path) -> Literal["NIfTI", "DICOM", "PETSIRD", "Interfile"]:
    if not path.exists():
        raise FileNotFoundError(f"{path}: there is no such file.")
    if not (path.is_file() or path.is_dir()):
        raise OSError(f"{path} is a pipe or a device. Save its contents to a file.")
    if nifti.is_nifti(path) and path.is_file():
        return "NIfTI"
    return "DICOM" if dicom.is_dicom(path) else "PETSIRD" if listmode.is_petsird(path) else "Interfile"


def contents_of(path: PathLike) -> Literal["image", "sinogram", "list mode"]:
    with _source(path) as (path, kind):
        if kind != "Interfile":
            return "list mode" if kind == "PETSIRD" else "image"
        header = interfile.Header(path)
        return "list mode" if header.is_listmode else "sinogram" if header.is_sinogram else "image"


def states_origin(path: PathLike) -> bool:
    """Whether an image's file says where the scanner's centre is."""
    with _source(path) as (path, kind):
        return kind == "Interfile" or _origin(path, kind, None) is not None


def check_placed(path: PathLike, grid: ImageGrid, origin: Origin | None) -> None:
    """Raise unless the place in the scanner of an image that was read with this `origin` is known."""
    if origin is None and not is_centred(grid) and not states_origin(path):
        middle = ", ".join(f"{mm:g}" for mm in grid.center_mm)
        raise ValueError(
            f"{path}: the file does not say where the scanner's centre is, and its middle lies at ({middle}) "
            "mm from its origin. Give `origin=` (--origin on the command line): stir if STIR wrote the file, "
            "scanner if its origin is the scanner's centre, middle if its middle is, or else the centre's "
            "z, y and x."
        )


def write_image(
    path: PathLike,
    values: ArrayLike,
    grid: ImageGrid,
    *,
    position: str | None = None,
    origin: Literal["scanner", "stir"] = "scanner",
    overwrite: bool = False,
) -> None:
    """Write NIfTI (`.nii`, `.nii.gz`), or an Interfile header (`.hv`) with its data beside it (`.v`).

    Args:
        path: The file.
        values: The image. It is stored in its own number type, with no change of unit.
        grid: Its grid.
        position: How the patient lay, which orients a NIfTI file. None counts as "HFS".
        origin: For NIfTI, "stir" counts z from the first plane as STIR does, not from the scanner's centre.
        overwrite: Whether to replace files that exist.
    """
    path = Path(path)
    if origin not in ("scanner", "stir"):
        raise ValueError(f"`origin` is {origin!r}. Use 'scanner' or 'stir'.")
    image = Image(_storable(values, grid.shape), grid, position)
    with staged(image_files(path, position), overwrite) as drafts:
        if nifti.is_nifti(path):
            nifti.write_image(drafts[path], image, origin == "stir")
        else:
            interfile.write_image(drafts[path], image)


def write_sinogram(
    path: PathLike,
    values: ArrayLike,
    geometry: Geometry,
    *,
    position: str | None = None,
    acquisition: Acquisition | None = None,
    overwrite: bool = False,
) -> None:
    """Write an Interfile header (`.hs`) with its data beside it (`.s`). Arguments are as in `write_image`.

    `acquisition` records the frame's times, the half-life and the energy window. STIR reads the result for a
    cylinder with even rings. Other geometries get keys of our own, and STIR rejects them.
    """
    path = Path(path)
    check_position(position)
    if path.suffix.lower() != ".hs":
        raise ValueError(f"{path}: a sinogram is written as Interfile. End its name with .hs.")
    sinogram = Sinogram(_storable(values, geometry.shape), geometry, position, acquisition or Acquisition())
    with staged([interfile.data_path(path), path], overwrite) as drafts:
        interfile.write_sinogram(drafts[path], sinogram)


def image_files(path: Path, position: str | None) -> list[Path]:
    """The files that `write_image` would make, or the error it would raise for this name and position."""
    check_position(position)
    if nifti.is_nifti(path):
        return [path]
    if path.suffix.lower() == ".hv":
        return [interfile.data_path(path), path]
    raise ValueError(f"{path}: the name gives no image format. End it with .nii, .nii.gz or .hv.")


@contextlib.contextmanager
def _source(path: PathLike, *formats: str) -> Iterator[tuple[Path, str]]:
    """Check that the file is there in one of `formats`, and put its name on any complaint about it."""
    path = Path(path)
    kind = format_of(path)
    if formats and kind not in formats:
        found = (
            "a folder" if path.is_dir() else "PETSIRD list mode" if kind == "PETSIRD" else f"a {kind} image"
        )
        raise ValueError(f"{path} is {found}, but {' or '.join(formats)} is needed here.")
    try:
        yield path, kind
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _origin(path: Path, kind: str, given: Origin | None) -> Origin | None:
    """An Interfile image is in the scanner's coordinates already, whoever wrote it."""
    if kind == "Interfile" and isinstance(given, str) and given == "stir":
        return None
    return nifti.noted_origin(path) if kind == "NIfTI" and given is None else given


def _storable(values: ArrayLike, shape: tuple[int, ...]) -> Real[np.ndarray, "..."]:
    if is_traced(values):
        raise ValueError("`values` is traced. Write files outside `jit`, `vmap` and `grad`.")
    check_array("values", values)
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
