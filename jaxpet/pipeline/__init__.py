"""From a scan's measurements to the model that reconstructs it quantitatively."""

from jaxpet.pipeline.model import ScanTerms, corrected_model, scan_terms
from jaxpet.pipeline.scatter import ScatterEstimate, ScatterScaleWarning, estimate_scatter

__all__ = [
    "ScanTerms",
    "ScatterEstimate",
    "ScatterScaleWarning",
    "corrected_model",
    "estimate_scatter",
    "scan_terms",
]
