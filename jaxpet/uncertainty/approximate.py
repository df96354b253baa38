"""Approximate posterior samples for any size, by Hamiltonian Monte Carlo on the image."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxpet._arithmetic import ratio
from jaxpet._checks import is_traced, whole_number
from jaxpet._module import Module
from jaxpet.models import EmissionModel
from jaxpet.solvers.maximum_entropy import Problem
from jaxpet.solvers.maximum_entropy.best_fit import majoriser, rough_fit
from jaxpet.solvers.maximum_entropy.noise import Gaussian
from jaxpet.uncertainty.posterior import Posterior

Image = Float[Array, "..."]

_MOST_ENTRIES = 2**28
_LEAPS = 24
_ACCEPTANCE = 0.8
_FIRST_STEP = 0.5
# Each trajectory scales its step by a factor in this range, so that no mode resonates.
_JITTER = (0.4, 1.6)
# Below this, log(softplus(x)) is x to float precision.
_LOG_IS_LINEAR = -20


def approximate_posterior(
    key: PRNGKeyArray,
    model: EmissionModel,
    counts: ArrayLike,
    samples: int = 200,
    measure: ArrayLike | None = None,
    *,
    sigma: ArrayLike | None = None,
    rank: int | None = None,
    warm_up: int = 100,
) -> Posterior:
    """Sample the expected counts under an **approximation** to the flat prior of `sample_posterior`.

    The prior is `x ** (rank / voxels - 1)` in each voxel. It gives the total counts their exact posterior,
    and is itself exact when the matrix has full column rank. The sampler needs no matrix, runs under `jit`
    and `vmap`, and spends 24 projection pairs on each sample and each step of the warm-up. It is BlackJAX's
    Hamiltonian Monte Carlo, which the `sampling` extra installs.

    Args:
        key, model, counts, samples, measure, sigma: As for `sample_posterior`. Samples times bins may not
            exceed 2^28.
        rank: The rank of the system matrix. By default the bins that see the image, or the voxels if fewer.
        warm_up: The steps that tune the sampler and are discarded.

    Under tracing, bad values give samples of NaN.
    """
    samples, warm_up = whole_number("samples", samples, 2), whole_number("warm_up", warm_up)
    if samples * jnp.size(counts) > _MOST_ENTRIES:
        raise ValueError(
            f"{samples} samples of {jnp.size(counts)} bins exceed the limit of {_MOST_ENTRIES} values. "
            "Ask for fewer samples, or use fewer bins."
        )
    rank = None if rank is None else whole_number("rank", rank)
    problem = Problem.of(model, counts, 0.0, measure, sigma)
    if not is_traced(problem) and not _is_usable(problem):
        raise ValueError(
            "The model sees no voxel, or has negative entries. Check its operator and its factors."
        )
    return _sample(key, problem, samples, warm_up, rank)


def _is_usable(problem: Problem) -> Array:
    return problem.valid & problem.sound & problem.measure.any()


class _Target(Module):
    """The posterior of an unconstrained `position`, whose image is `unit * softplus(position) ** power`.

    That map makes the likelihood's largest curvature about 1 in every voxel, so no mass matrix is needed.
    """

    problem: Problem
    unit: Image
    prior_shape: Float[Array, ""]
    power: int = eqx.field(static=True)

    @staticmethod
    def of(problem: Problem, rank: int | None) -> "_Target":
        support = problem.measure > 0
        share = jnp.minimum((problem.flat > 0).sum() if rank is None else rank, support.sum()) / support.sum()
        if isinstance(problem.noise, Gaussian):
            power, unit = 1, jnp.sqrt(ratio(problem.measure, majoriser(problem)))
        else:
            # The square root of a Poisson mean has a variance of 1/4.
            power, unit = 2, ratio(support / 4, problem.sensitivity)
        dtype = problem.noise.counts.dtype
        return _Target(problem, unit.astype(dtype), share.astype(dtype), power)

    def mean(self, position: Image) -> Float[Array, "..."]:
        return self.problem.mean(self.unit * jax.nn.softplus(position) ** self.power)

    def log_density(self, position: Image) -> Float[Array, ""]:
        """Up to a constant. The sampler rejects a position where it is -inf or NaN."""
        log_softplus = jnp.where(
            position > _LOG_IS_LINEAR,
            jnp.log(jax.nn.softplus(jnp.maximum(position, _LOG_IS_LINEAR))),
            position,
        )
        # The prior on the image, times the map's slope.
        log_prior = (self.prior_shape * self.power - 1) * log_softplus + jax.nn.log_sigmoid(position)
        return log_prior.sum(where=self.unit > 0) - self.problem.noise.deviance(self.mean(position)) / 2

    def start(self) -> Image:
        """A rough fit, raised by about one standard deviation of a voxel."""
        softplus = (ratio(rough_fit(self.problem).image, self.unit) + 1) ** (1 / self.power)
        return softplus + jnp.log(-jnp.expm1(-softplus))


@eqx.filter_jit
def _sample(key: PRNGKeyArray, problem: Problem, samples: int, warm_up: int, rank: int | None) -> Posterior:
    blackjax, target, counts = _blackjax(), _Target.of(problem, rank), problem.noise.counts
    kernel, unit_masses = blackjax.hmc.build_kernel(), jnp.ones(target.unit.size, counts.dtype)
    begin_tuning, tune, tuned = blackjax.adaptation.step_size.dual_averaging_adaptation(_ACCEPTANCE)

    # One loop for the warm-up and the samples compiles the projectors once.
    def step(carry: tuple[Any, Any, Array], inputs: tuple[Array, PRNGKeyArray]) -> tuple[Any, None]:
        (state, tuning, kept), (index, key) = carry, inputs
        jitter_key, key = jax.random.split(key)
        step_size = jnp.where(index < warm_up, jnp.exp(tuning.log_step_size), tuned(tuning))
        step_size *= jax.random.uniform(jitter_key, (), counts.dtype, *_JITTER)
        state, info = kernel(
            key, state, target.log_density, step_size.astype(counts.dtype), unit_masses, _LEAPS
        )
        acceptance = info.acceptance_rate.astype(float)
        tuning = jax.lax.cond(index < warm_up, tune, lambda same, _: same, tuning, acceptance)
        return (
            state,
            tuning,
            kept.at[jnp.maximum(index - warm_up, 0)].set(target.mean(state.position)),
        ), None

    # The best step shrinks with the fourth root of the dimension.
    tuning = begin_tuning(jnp.asarray(_FIRST_STEP / target.unit.size**0.25, float))
    start = blackjax.hmc.init(target.start(), target.log_density)
    kept, steps = jnp.zeros_like(counts, shape=(samples, *counts.shape)), warm_up + samples
    (_, _, kept), _ = jax.lax.scan(
        step, (start, tuning, kept), (jnp.arange(steps), jax.random.split(key, steps))
    )
    kept = jnp.where(_is_usable(problem), kept, jnp.nan)
    posterior = Posterior.of(kept, jax.lax.map(problem.noise.deviance, kept), approximate=True)
    # A chain that never moved has no autocorrelation to measure.
    worth = jnp.where((kept != kept[:1]).any(), posterior.effective_samples, 1)
    return eqx.tree_at(lambda p: p.effective_samples, posterior, worth)


def _blackjax() -> Any:
    try:
        import blackjax
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            '`approximate_posterior` needs BlackJAX. Install it with `pip install "jaxpet[sampling]"`, '
            "or `pip install blackjax`."
        ) from error
    return blackjax
