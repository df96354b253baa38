"""Writing a term as a sinogram, which may be larger than memory."""

import math
from pathlib import Path

import numpy as np

from jaxpet import io
from jaxpet.geometry.sinogram import Geometry
from jaxpet.io.files import PathLike
from jaxpet.io.interfile import data_path
from jaxpet.io.output import staged
from jaxpet.physics.terms import PerBin, on_views, view_blocks


def sinogram_files(path: Path) -> list[Path]:
    """The data file and the header of a sinogram of this name."""
    if path.suffix.lower() != ".hs":
        raise ValueError(f"{path}: a sinogram is written as Interfile. End its name with .hs.")
    return [data_path(path), path]


def write_term(
    path: PathLike,
    term: PerBin,
    geometry: Geometry,
    position: str | None,
    acquisition: io.Acquisition,
    overwrite: bool,
) -> None:
    """A term that is the same in all time-of-flight bins is written without them, as each line's total."""
    path, tof_bins = Path(path), 1
    if geometry.tof is not None and (np.ndim(term) < len(geometry.shape) or np.shape(term)[0] == 1):
        geometry, tof_bins = geometry.with_tof(None), geometry.tof.bins
    (*leading, views, radial), files = geometry.shape, sinogram_files(path)
    with staged(files, overwrite) as drafts:
        zeros = np.broadcast_to(np.float32(0), geometry.shape)
        io.write_sinogram(drafts[path], zeros, geometry, position=position, acquisition=acquisition)
        with drafts[files[0]].open("r+b") as file:
            for block, count in view_blocks(views, math.prod(leading) * radial):
                values = np.broadcast_to(on_views(term, block), (1, *leading, len(block), radial))
                rows = (tof_bins * values[..., :count, :]).astype("<f4").reshape(-1, count * radial)
                for row, run in enumerate(rows):
                    file.seek((row * views + int(block[0])) * radial * run.itemsize)
                    file.write(run.data)
