"""Interfile images.

In x and y, `first pixel offset` is the centre of the first voxel. In z it is the middle of the volume.
"""

from decimal import Decimal
from pathlib import Path

import numpy as np

from jaxpet.geometry import ImageGrid
from jaxpet.io.contents import Image
from jaxpet.io.interfile import binary
from jaxpet.io.interfile.header import Header, Keys, exact

# STIR has only 3D images, so a 2D one is stored as one plane, with this key.
_AXES = "jaxpet image dimensions"


def read_grid(header: Header) -> ImageGrid:
    if header.is_sinogram or header.is_listmode:
        raise ValueError(
            f"This is {'list mode' if header.is_listmode else 'a sinogram'}, but an image is needed here."
        )
    if header.is_siemens:
        raise ValueError("Siemens's Interfile images are not supported. Convert the image to NIfTI.")
    ndim = header.integer("number of dimensions", low=2, high=3)
    shape, sides, center = [], [], []
    for axis, name in enumerate("xyz"[:ndim], 1):
        header.choice(f"matrix axis label [{axis}]", {name: name}, name)
        size = header.integer(f"matrix size [{axis}]")
        side = header.positive(f"scaling factor (mm/pixel) [{axis}]")
        default = "0" if name == "z" else str(-(size // 2) * side)
        offset = header.number(f"first pixel offset (mm) [{axis}]", default)
        shape.insert(0, size)
        sides.insert(0, float(side))
        center.insert(0, float(offset + _offset_to_middle(name, size, side)))
    kept = -2 if shape[0] == 1 and header.integer(_AXES, "3") == 2 else 0
    return ImageGrid(shape[kept:], sides[kept:], center[kept:])


def read_image(header: Header) -> Image:
    grid = read_grid(header)
    stored = binary.read_stored(header, grid.shape)[0]
    factors = binary.scales(header, grid.shape[0] if grid.ndim == 3 else 1)
    values = stored.astype(binary.decoded_type(stored, factors), copy=factors != [1])
    if factors != [1]:
        values *= np.reshape(factors, (-1,) + (1,) * (grid.ndim - 1))
    return Image(values, grid, binary.read_position(header))


def write_image(path: Path, image: Image) -> None:
    grid = image.grid
    axes = list(zip(grid.shape, grid.voxel_mm, grid.center_mm, strict=True))[::-1]
    keys: Keys = {"process status": "Reconstructed", "number of dimensions": 3}
    if grid.ndim == 2:
        axes.append((1, grid.voxel_mm[-1], 0.0))
        keys[_AXES] = 2
    for axis, (name, (size, side, center)) in enumerate(zip("xyz", axes, strict=True), 1):
        keys[f"matrix axis label [{axis}]"] = name
        keys[f"!matrix size [{axis}]"] = size
        keys[f"scaling factor (mm/pixel) [{axis}]"] = side
        keys[f"first pixel offset (mm) [{axis}]"] = exact(center) - _offset_to_middle(name, size, exact(side))
    binary.write_pair(path, image.values, image.position, "Image", keys)


def _offset_to_middle(axis: str, size: int, side: Decimal) -> Decimal:
    return Decimal(0) if axis == "z" else side * (size - 1) / 2
