"""The spread of an estimate."""

from jaxpet.uncertainty.approximate import approximate_posterior
from jaxpet.uncertainty.bootstrap import bootstrap
from jaxpet.uncertainty.exact import sample_posterior
from jaxpet.uncertainty.gaussian import misfit_in_cone, misfit_of_equal_means, misfit_of_identity
from jaxpet.uncertainty.linearised import linearised_std
from jaxpet.uncertainty.posterior import Posterior, effective_sample_size
from jaxpet.uncertainty.replicates import ReplicateWarning, Spread, Study, replicate_study

__all__ = [
    "Posterior",
    "ReplicateWarning",
    "Spread",
    "Study",
    "approximate_posterior",
    "bootstrap",
    "effective_sample_size",
    "linearised_std",
    "misfit_in_cone",
    "misfit_of_equal_means",
    "misfit_of_identity",
    "replicate_study",
    "sample_posterior",
]
