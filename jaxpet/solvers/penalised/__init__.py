"""Penalised likelihood: the image that maximises `log-likelihood - prior`."""

from jaxpet.solvers.penalised.bsrem import BSREM
from jaxpet.solvers.penalised.estimate import (
    ConvergenceWarning,
    DivergenceWarning,
    MapReconstruction,
    map_estimate,
)
from jaxpet.solvers.penalised.optimiser import Optimiser
from jaxpet.solvers.penalised.svrg import SVRG

__all__ = [
    "BSREM",
    "SVRG",
    "ConvergenceWarning",
    "DivergenceWarning",
    "MapReconstruction",
    "Optimiser",
    "map_estimate",
]
