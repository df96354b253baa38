"""DICOM series of PET or CT slices, one to a file, through pydicom."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxpet.geometry import ImageGrid
from jaxpet.io.contents import Image
from jaxpet.io.patient import POSITIONS, Placement, position_of_codes

if TYPE_CHECKING:
    from pydicom.dataset import Dataset

_UNITS = {"BQML": "Bq/mL", "1CM": "1/cm"}
# Positions are often rounded to 0.1 mm or 0.01 mm.
_ROUNDING_MM = 0.11
_MOST_LISTED = 5


class _Slice(NamedTuple):
    path: Path
    header: "Dataset"

    def numbers(self, keyword: str, count: int, default: float | None = None) -> Float[np.ndarray, " _"]:
        with _damage_named(self.path):
            value = self.header.get(keyword)
            numbers = np.array(default if value is None or value == "" else value, float, ndmin=1)
        if numbers.shape != (count,) or not np.isfinite(numbers).all():
            raise ValueError(
                f"{self.path.name} has no valid {keyword}. It is truncated, damaged or not a slice."
            )
        return numbers

    def text(self, keyword: str) -> str:
        with _damage_named(self.path):
            return str(self.header.get(keyword) or "").strip()


def is_dicom(path: Path) -> bool:
    """Whether this is a folder or a DICOM file. Scanners often give the files no suffix."""
    if path.is_dir() or path.suffix.lower() in (".dcm", ".ima"):
        return True
    with path.open("rb") as file:
        return file.read(132)[128:] == b"DICM"


def read_grid(path: Path, position: str | None) -> ImageGrid:
    return _stacked(_series(path), position)[1].grid


def read_image(path: Path, position: str | None) -> Image:
    slices, placement = _stacked(_series(path), position)
    first = slices[0]
    # Decoding comes first, so that a size which the files cannot hold is never allocated.
    stored = np.empty((len(slices), *_pixels(first).shape), np.float32)
    for index, part in enumerate(slices):
        stored[index] = _pixels(part)
    is_ct = first.text("Modality") == "CT"
    unit = "HU" if is_ct else _UNITS.get(first.text("Units"), first.text("Units") or None)
    kvp = float(first.numbers("KVP", 1)[0]) if is_ct and first.text("KVP") else None
    return Image(placement.arranged(stored.T, np.float32), placement.grid, placement.position, unit, kvp)


def _series(path: Path) -> list[_Slice]:
    """The slices of a folder, or those beside a file that belong to its series."""
    from pydicom.filereader import dcmread  # Slow to import, and other formats do not need it.

    series: dict[str, list[_Slice]] = defaultdict(list)
    for file in sorted((path if path.is_dir() else path.parent).iterdir()):
        skipped = file != path and (file.name.startswith(".") or file.name.upper() == "DICOMDIR")
        if file.is_file() and not skipped and is_dicom(file):
            with _damage_named(file):
                part = _Slice(file, dcmread(file, stop_before_pixels=True))
            if not part.text("SeriesInstanceUID"):
                raise ValueError(f"{file.name} names no series: it is truncated or damaged. Copy it again.")
            series[part.text("SeriesInstanceUID")].append(part)
    if not series:
        raise ValueError("This is a folder with no DICOM files. Give a file, or the folder of the slices.")
    chosen = [slices for slices in series.values() if path.is_dir() or path in (s.path for s in slices)]
    if len(chosen) > 1:
        listed = "; ".join(
            f"{len(slices)} {slices[0].text('Modality')} files such as {slices[0].path.name}"
            for slices in chosen[:_MOST_LISTED]
        )
        raise ValueError(
            f"The folder mixes {len(chosen)} series: {listed}. Give one file of the series to read."
        )
    return chosen[0]


def _stacked(slices: list[_Slice], position: str | None) -> tuple[list[_Slice], Placement]:
    """The slices in order along their normal, once they are known to make one even volume."""
    first = slices[0]
    if first.numbers("NumberOfFrames", 1, 1)[0] > 1:
        raise ValueError("Multi-frame (enhanced) DICOM is not supported. Export one slice to a file.")
    layout = {"Rows": 1, "Columns": 1, "PixelSpacing": 2, "ImageOrientationPatient": 6}
    for (keyword, count), part in itertools.product(layout.items(), slices):
        if not np.allclose(part.numbers(keyword, count), first.numbers(keyword, count), rtol=0, atol=1e-4):
            raise ValueError(
                f"{part.path.name} and {first.path.name} differ in {keyword}. Remove the files that are not "
                "slices of this volume."
            )
    along_row, along_column = first.numbers("ImageOrientationPatient", 6).reshape(2, 3)
    normal = np.cross(along_row, along_column)
    slices = sorted(slices, key=lambda part: part.numbers("ImagePositionPatient", 3) @ normal)
    corners = np.array([part.numbers("ImagePositionPatient", 3) for part in slices])
    if len(slices) == 1:
        step = normal * first.numbers("SliceThickness", 1)[0]
    else:
        step = (corners[-1] - corners[0]) / (len(slices) - 1)
        _check_even(slices, corners, step)
    if (stated := first.numbers("NumberOfSlices", 1, 0)[0]) > len(slices):
        raise ValueError(f"Slices are missing: the series has {len(slices)} of {stated:.0f}. Copy it again.")

    between_rows, between_columns = first.numbers("PixelSpacing", 2)
    lps = np.eye(4)
    lps[:3] = np.transpose([along_row * between_columns, along_column * between_rows, step, corners[0]])
    shape = (int(first.numbers("Columns", 1)[0]), int(first.numbers("Rows", 1)[0]), len(slices))
    return slices, Placement.of(lps, shape, position or _position(first))


def _check_even(
    slices: list[_Slice], corners: Float[np.ndarray, "slice 3"], step: Float[np.ndarray, " 3"]
) -> None:
    gaps = np.linalg.norm(np.diff(corners, axis=0), axis=1)

    def pair(index: np.intp) -> str:
        return f"{slices[index].path.name} and {slices[index + 1].path.name}"

    if gaps.min() < 1e-3:
        raise ValueError(
            f"{pair(gaps.argmin())} lie at the same place, as in a dynamic or gated series. Keep one frame "
            "in the folder, and no copies."
        )
    drift = np.linalg.norm(corners - corners[0] - np.outer(np.arange(len(slices)), step), axis=1)
    if drift.max() > min(_ROUNDING_MM, gaps.min() / 4):
        raise ValueError(
            f"Slices are missing or uneven: {pair(gaps.argmax())} lie {gaps.max():.4g} mm apart, and others "
            f"{gaps.min():.4g} mm. Copy the whole series."
        )


def _position(part: _Slice) -> str | None:
    if (stated := part.text("PatientPosition").upper()) in POSITIONS:
        return stated
    # PET slices usually hold codes instead.
    with _damage_named(part.path):
        items = [*part.header.get("PatientOrientationCodeSequence", [])]
        items += [inner for item in items for inner in item.get("PatientOrientationModifierCodeSequence", [])]
        items += part.header.get("PatientGantryRelationshipCodeSequence", [])
        return position_of_codes(str(item.get("CodeValue")) for item in items)


def _pixels(part: _Slice) -> Float[np.ndarray, "row column"]:
    from pydicom.filereader import dcmread

    with _damage_named(part.path):
        pixels = dcmread(part.path).pixel_array
    if pixels.ndim != 2:
        raise ValueError(f"{part.path.name} holds colours or several frames. Give a PET or CT series.")
    return pixels * part.numbers("RescaleSlope", 1, 1)[0] + part.numbers("RescaleIntercept", 1, 0)[0]


@contextlib.contextmanager
def _damage_named(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError:
        raise
    # pydicom parses lazily, and damage surfaces as almost any kind of error.
    except Exception as error:
        cause = " ".join(str(error).split())
        raise ValueError(f"{path.name} is truncated, damaged or cannot be decoded ({cause})") from None
