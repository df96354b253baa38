"""Physical effects between the activity and the counts."""

from jaxpet.physics.attenuation import attenuation_factors
from jaxpet.physics.calibration import HALF_LIFE_S, Calibration
from jaxpet.physics.motion import RigidMotion
from jaxpet.physics.normalisation import (
    efficiencies_from_scan,
    has_crystal_pairs,
    live_crystals,
    pairs_per_bin,
)
from jaxpet.physics.randoms import randoms_from_delayed, randoms_from_singles
from jaxpet.physics.resolution import GaussianBlur
from jaxpet.physics.scatter import EnergyWindow, fit_tails, scatter_tails, simulate_scatter
from jaxpet.physics.terms import Term

__all__ = [
    "HALF_LIFE_S",
    "Calibration",
    "EnergyWindow",
    "GaussianBlur",
    "RigidMotion",
    "Term",
    "attenuation_factors",
    "efficiencies_from_scan",
    "fit_tails",
    "has_crystal_pairs",
    "live_crystals",
    "pairs_per_bin",
    "randoms_from_delayed",
    "randoms_from_singles",
    "scatter_tails",
    "simulate_scatter",
]
