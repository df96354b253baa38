"""Reconstruction algorithms."""

from jaxpet.solvers.em import Iterate, em_step, mlem
from jaxpet.solvers.maximum_entropy import MaxEntReconstruction, MaxEntWarning, Regime, maxent
from jaxpet.solvers.osem import osem
from jaxpet.solvers.result import Reconstruction, Status, UnexplainedCountsWarning

__all__ = [
    "Iterate",
    "MaxEntReconstruction",
    "MaxEntWarning",
    "Reconstruction",
    "Regime",
    "Status",
    "UnexplainedCountsWarning",
    "em_step",
    "maxent",
    "mlem",
    "osem",
]
