"""From a scan's measurements to the model that reconstructs it quantitatively."""

from jaxpet.pipeline.model import corrected_model
from jaxpet.pipeline.scatter import ScatterEstimate, ScatterScaleWarning, estimate_scatter

__all__ = ["ScatterEstimate", "ScatterScaleWarning", "corrected_model", "estimate_scatter"]
