"""Expected counts, likelihoods and subsets."""

from jaxpet.models.base import Model
from jaxpet.models.emission import EmissionModel
from jaxpet.models.likelihood import deviance, log_likelihood
from jaxpet.models.listmode import ListModeModel
from jaxpet.models.poisson import sample_poisson
from jaxpet.models.sharding import shard
from jaxpet.models.streaming import stream

__all__ = [
    "EmissionModel",
    "ListModeModel",
    "Model",
    "deviance",
    "log_likelihood",
    "sample_poisson",
    "shard",
    "stream",
]
