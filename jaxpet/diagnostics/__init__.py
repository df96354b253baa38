"""How a run converges, and how good its image is."""

from jaxpet.diagnostics.convergence import ConvergenceReport, check_convergence
from jaxpet.diagnostics.convergence_terms import ConvergenceRecorder, ConvergenceTerms, discrimination

__all__ = [
    "ConvergenceRecorder",
    "ConvergenceReport",
    "ConvergenceTerms",
    "check_convergence",
    "discrimination",
]
