"""Reconstruction algorithms."""

from jaxpet.solvers import stopping
from jaxpet.solvers.em import Iterate, em_step, mlem
from jaxpet.solvers.fbp import fbp
from jaxpet.solvers.maximum_entropy import MaxEntReconstruction, MaxEntWarning, Regime, maxent
from jaxpet.solvers.mlaa import JointReconstruction, mlaa
from jaxpet.solvers.osem import osem
from jaxpet.solvers.penalised import (
    BSREM,
    SVRG,
    DivergenceWarning,
    MapReconstruction,
    Optimiser,
    map_estimate,
)
from jaxpet.solvers.result import Reconstruction, Status, UnexplainedCountsWarning
from jaxpet.solvers.streaming import streamed_osem

__all__ = [
    "BSREM",
    "SVRG",
    "DivergenceWarning",
    "Iterate",
    "JointReconstruction",
    "MapReconstruction",
    "MaxEntReconstruction",
    "MaxEntWarning",
    "Optimiser",
    "Reconstruction",
    "Regime",
    "Status",
    "UnexplainedCountsWarning",
    "em_step",
    "fbp",
    "map_estimate",
    "maxent",
    "mlaa",
    "mlem",
    "osem",
    "stopping",
    "streamed_osem",
]
