"""Line integrals through an image."""

from jaxpet.projectors.detector_ring import detector_ring
from jaxpet.projectors.factory import projector

__all__ = ["detector_ring", "projector"]
