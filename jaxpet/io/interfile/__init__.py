"""Interfile, a text header beside a file of raw numbers, in the dialects of STIR and Siemens."""

from jaxpet.io.interfile.binary import data_path
from jaxpet.io.interfile.header import Header
from jaxpet.io.interfile.image import read_grid, read_image, write_image
from jaxpet.io.interfile.sinogram import read_geometry, read_sinogram, write_sinogram

__all__ = [
    "Header",
    "data_path",
    "read_geometry",
    "read_grid",
    "read_image",
    "read_sinogram",
    "write_image",
    "write_sinogram",
]
