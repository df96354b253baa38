"""Where things are: image grids, scanners, sinogram layouts and time-of-flight bins."""

from jaxpet.geometry import scanners
from jaxpet.geometry.events import Events
from jaxpet.geometry.grid import ImageGrid
from jaxpet.geometry.lines import Lines
from jaxpet.geometry.parallel import ParallelBeam
from jaxpet.geometry.scanner import Scanner
from jaxpet.geometry.segments import Segment
from jaxpet.geometry.sinogram import SinogramGeometry
from jaxpet.geometry.tof import TOF

__all__ = [
    "TOF",
    "Events",
    "ImageGrid",
    "Lines",
    "ParallelBeam",
    "Scanner",
    "Segment",
    "SinogramGeometry",
    "scanners",
]
