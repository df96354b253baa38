"""Images, sinograms and events in files. Readers convert to the library's units and axis order."""

from jaxpet.geometry.resampling import resample
from jaxpet.io.attenuation import attenuation_from_ct, read_attenuation
from jaxpet.io.contents import Acquisition, Image, Sinogram
from jaxpet.io.files import (
    read,
    read_geometry,
    read_grid,
    read_image,
    read_layout,
    read_listmode,
    read_sinogram,
    write_image,
    write_sinogram,
)
from jaxpet.io.listmode import Events, ListMode

__all__ = [
    "Acquisition",
    "Events",
    "Image",
    "ListMode",
    "Sinogram",
    "attenuation_from_ct",
    "read",
    "read_attenuation",
    "read_geometry",
    "read_grid",
    "read_image",
    "read_layout",
    "read_listmode",
    "read_sinogram",
    "resample",
    "write_image",
    "write_sinogram",
]
