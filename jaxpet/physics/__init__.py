"""Physical effects between the activity and the counts."""

from jaxpet.physics.attenuation import attenuation_factors
from jaxpet.physics.calibration import HALF_LIFE_S, Calibration
from jaxpet.physics.normalisation import (
    efficiencies_from_scan,
    has_crystal_pairs,
    live_crystals,
    pairs_per_bin,
)
from jaxpet.physics.randoms import randoms_from_delayed, randoms_from_singles
from jaxpet.physics.resolution import GaussianBlur

__all__ = [
    "HALF_LIFE_S",
    "Calibration",
    "GaussianBlur",
    "attenuation_factors",
    "efficiencies_from_scan",
    "has_crystal_pairs",
    "live_crystals",
    "pairs_per_bin",
    "randoms_from_delayed",
    "randoms_from_singles",
]
