"""From a scan's measurements to its model, and from its files to a quantitative image."""

from jaxpet.pipeline.filters import smoothed
from jaxpet.pipeline.grids import default_grid
from jaxpet.pipeline.maps import read_maps
from jaxpet.pipeline.memory import estimate_memory
from jaxpet.pipeline.methods import solve
from jaxpet.pipeline.model import ScanTerms, corrected_model, scan_terms
from jaxpet.pipeline.reconstruction import ReconstructedScan, reconstruct
from jaxpet.pipeline.scatter import ScatterEstimate, ScatterScaleWarning, estimate_scatter
from jaxpet.pipeline.settings import Settings

__all__ = [
    "ReconstructedScan",
    "ScanTerms",
    "ScatterEstimate",
    "ScatterScaleWarning",
    "Settings",
    "corrected_model",
    "default_grid",
    "estimate_memory",
    "estimate_scatter",
    "read_maps",
    "reconstruct",
    "scan_terms",
    "smoothed",
    "solve",
]
