"""Reconstruction algorithms."""

from jaxpet.solvers import stopping
from jaxpet.solvers.checkpoint import Checkpoint
from jaxpet.solvers.driver import solve
from jaxpet.solvers.em import em_step, mlem, osem, streamed_osem
from jaxpet.solvers.fbp import fbp
from jaxpet.solvers.iterate import Iterate
from jaxpet.solvers.maximum_entropy import MaxEntReconstruction, MaxEntWarning, Regime, maxent
from jaxpet.solvers.mlaa import JointReconstruction, mlaa
from jaxpet.solvers.penalised.bsrem import BSREM
from jaxpet.solvers.penalised.estimate import (
    ConvergenceWarning,
    DivergenceWarning,
    MapReconstruction,
    map_estimate,
)
from jaxpet.solvers.penalised.optimiser import Optimiser
from jaxpet.solvers.penalised.svrg import SVRG
from jaxpet.solvers.problem import Method
from jaxpet.solvers.result import Reconstruction, Status, UnexplainedCountsWarning
from jaxpet.solvers.subsets import SparseSubsetsWarning

__all__ = [
    "BSREM",
    "SVRG",
    "Checkpoint",
    "ConvergenceWarning",
    "DivergenceWarning",
    "Iterate",
    "JointReconstruction",
    "MapReconstruction",
    "MaxEntReconstruction",
    "MaxEntWarning",
    "Method",
    "Optimiser",
    "Reconstruction",
    "Regime",
    "SparseSubsetsWarning",
    "Status",
    "UnexplainedCountsWarning",
    "em_step",
    "fbp",
    "map_estimate",
    "maxent",
    "mlaa",
    "mlem",
    "osem",
    "solve",
    "stopping",
    "streamed_osem",
]
