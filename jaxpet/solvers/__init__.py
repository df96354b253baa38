"""Reconstruction algorithms."""

from jaxpet.solvers.em import Iterate, em_step, mlem
from jaxpet.solvers.osem import osem
from jaxpet.solvers.result import Reconstruction, Status, UnexplainedCountsWarning

__all__ = ["Iterate", "Reconstruction", "Status", "UnexplainedCountsWarning", "em_step", "mlem", "osem"]
