"""How a run converges, and how good its image is."""

from jaxpet.diagnostics.convergence import ConvergenceReport, check_convergence
from jaxpet.diagnostics.convergence_terms import ConvergenceRecorder, ConvergenceTerms, discrimination
from jaxpet.diagnostics.entropy import Comparisons, Frontier, comparisons, em_path, maxent_frontier
from jaxpet.solvers.maximum_entropy import relative_entropy

__all__ = [
    "Comparisons",
    "ConvergenceRecorder",
    "ConvergenceReport",
    "ConvergenceTerms",
    "Frontier",
    "check_convergence",
    "comparisons",
    "discrimination",
    "em_path",
    "maxent_frontier",
    "relative_entropy",
]
