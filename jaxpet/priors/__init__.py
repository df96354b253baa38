"""Penalties on an image, for `map_estimate`, and the kernel method."""

from jaxpet.priors.base import Function, Prior
from jaxpet.priors.kernel import KernelOperator
from jaxpet.priors.pairwise import PairwisePrior, bowsher
from jaxpet.priors.potentials import Huber, Quadratic, RelativeDifference, TotalVariation

__all__ = [
    "Function",
    "Huber",
    "KernelOperator",
    "PairwisePrior",
    "Prior",
    "Quadratic",
    "RelativeDifference",
    "TotalVariation",
    "bowsher",
]
