"""The spread of an estimate."""

from jaxpet.uncertainty.approximate import approximate_posterior
from jaxpet.uncertainty.exact import sample_posterior
from jaxpet.uncertainty.gaussian import misfit_in_cone, misfit_of_equal_means, misfit_of_identity
from jaxpet.uncertainty.posterior import Posterior, effective_sample_size

__all__ = [
    "Posterior",
    "approximate_posterior",
    "effective_sample_size",
    "misfit_in_cone",
    "misfit_of_equal_means",
    "misfit_of_identity",
    "sample_posterior",
]
