"""How a run converges, and how good its image is."""

from jaxpet.diagnostics.convergence import ConvergenceReport, check_convergence
from jaxpet.diagnostics.convergence_terms import ConvergenceRecorder, ConvergenceTerms, discrimination
from jaxpet.diagnostics.entropy import Comparisons, Frontier, comparisons, em_path, maxent_frontier
from jaxpet.diagnostics.metrics import (
    PetricCriteria,
    background_variability,
    contrast_recovery,
    nrmse,
    petric_criteria,
    psnr,
)
from jaxpet.solvers.maximum_entropy import relative_entropy

__all__ = [
    "Comparisons",
    "ConvergenceRecorder",
    "ConvergenceReport",
    "ConvergenceTerms",
    "Frontier",
    "PetricCriteria",
    "background_variability",
    "check_convergence",
    "comparisons",
    "contrast_recovery",
    "discrimination",
    "em_path",
    "maxent_frontier",
    "nrmse",
    "petric_criteria",
    "psnr",
    "relative_entropy",
]
