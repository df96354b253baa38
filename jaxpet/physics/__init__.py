"""Physical effects between the activity and the counts."""

from jaxpet.physics.attenuation import attenuation_factors
from jaxpet.physics.resolution import GaussianBlur

__all__ = ["GaussianBlur", "attenuation_factors"]
