"""Line integrals through an image."""

from jaxpet.projectors.factory import projector

__all__ = ["projector"]
