"""Images and sinograms in files. Readers convert to the library's units and axis order."""

from jaxpet.io.attenuation import read_attenuation
from jaxpet.io.contents import Image, Sinogram
from jaxpet.io.files import (
    read,
    read_geometry,
    read_grid,
    read_image,
    read_layout,
    read_sinogram,
    write_image,
    write_sinogram,
)

__all__ = [
    "Image",
    "Sinogram",
    "read",
    "read_attenuation",
    "read_geometry",
    "read_grid",
    "read_image",
    "read_layout",
    "read_sinogram",
    "write_image",
    "write_sinogram",
]
