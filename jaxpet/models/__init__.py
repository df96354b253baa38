"""Expected counts, likelihoods and subsets."""

from jaxpet.models.base import Model
from jaxpet.models.emission import EmissionModel
from jaxpet.models.likelihood import deviance, log_likelihood
from jaxpet.models.poisson import sample_poisson

__all__ = ["EmissionModel", "Model", "deviance", "log_likelihood", "sample_poisson"]
