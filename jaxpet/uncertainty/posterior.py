"""The posterior of the expected counts, and its maximum-entropy images (Gelman, section 5)."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxpet._module import Module
from jaxpet.models import EmissionModel
from jaxpet.solvers import MaxEntReconstruction, maxent

# Expected counts that are reconstructed together. Each takes about 40 times its own memory.
_BATCH_ENTRIES = 2**20


class Posterior(Module):
    """Samples of the expected counts given the data, under a flat prior on those that some image can produce.

    Attributes:
        samples: The expected counts, stacked along a first axis.
        deviances: The deviance of the data from each sample.
        effective_samples: Their worth in independent samples, for the bin or deviance that mixes worst.
        approximate: Whether the prior is the stand-in of `approximate_posterior`.
    """

    samples: Float[Array, "sample ..."]
    deviances: Float[Array, " sample"]
    effective_samples: Float[Array, ""]
    approximate: bool = eqx.field(static=True)

    @staticmethod
    def of(samples: Array, deviances: Array, approximate: bool) -> "Posterior":
        series = jnp.column_stack([samples.reshape(len(samples), -1), deviances])
        return Posterior(samples, deviances, effective_sample_size(series).min(), approximate)

    @property
    def mean(self) -> Float[Array, "..."]:
        """The posterior mean of the expected counts."""
        # Differences keep a bin that never varies at exactly its value, which an exact fit depends on.
        return self.samples[0] + (self.samples - self.samples[:1]).mean(axis=0)

    @property
    def expected_deviance(self) -> Float[Array, ""]:
        """Gelman's choice of bound: `maxent(model, counts, posterior.expected_deviance)`."""
        return self.deviances.mean()

    def images(
        self, model: EmissionModel, measure: ArrayLike | None = None, max_pairs: int = 5000
    ) -> MaxEntReconstruction:
        """For each sample, the image of most entropy that produces it. Check each `status`."""
        return _exact_fits(model, self.samples, measure, max_pairs)

    def image_at_mean(
        self, model: EmissionModel, measure: ArrayLike | None = None, max_pairs: int = 5000
    ) -> MaxEntReconstruction:
        """The image of most entropy that produces the posterior mean."""
        return maxent(model, self.mean, 0, measure, max_pairs=max_pairs)


@eqx.filter_jit
def _exact_fits(
    model: EmissionModel, samples: Array, measure: ArrayLike | None, max_pairs: int
) -> MaxEntReconstruction:
    def fit(mean: Array) -> MaxEntReconstruction:
        return maxent(model, mean, 0, measure, max_pairs=max_pairs)

    # A batch that divides the samples evenly is compiled only once.
    most = max(1, min(len(samples), _BATCH_ENTRIES // max(samples[0].size, 1)))
    return jax.lax.map(fit, samples, batch_size=next(n for n in range(most, 0, -1) if len(samples) % n == 0))


@jax.jit
def effective_sample_size(series: Float[Array, "sample quantity"]) -> Float[Array, " quantity"]:
    """How many independent draws each column of a Markov chain is worth, at most its length.

    Autocorrelations are summed in pairs until a pair is negative (Geyer, Statistical Science 7, 1992).
    """
    length = len(series)
    centred = series - series[:1]
    centred -= centred.mean(axis=0, keepdims=True)
    spread = jnp.abs(centred).max(axis=0, keepdims=True)
    spectrum = jnp.fft.rfft(centred / jnp.where(spread > 0, spread, 1), 2 * length, axis=0)
    covariance = jnp.fft.irfft(jnp.abs(spectrum) ** 2, axis=0)[: length - length % 2]
    pairs = covariance[::2] + covariance[1::2]
    time = 2 * jnp.maximum(jax.lax.cummin(pairs, axis=0), 0).sum(axis=0) / covariance[0] - 1
    return jnp.where(spread[0] > 0, length / jnp.maximum(time, 1), length)
