"""Known objects, with their activity, attenuation and regions."""

from jaxpet.phantoms.head import brain
from jaxpet.phantoms.phantom import Phantom
from jaxpet.phantoms.quality import nema, rods
from jaxpet.phantoms.random import random_phantom
from jaxpet.phantoms.textbook import shepp_logan

__all__ = ["Phantom", "brain", "nema", "random_phantom", "rods", "shepp_logan"]
