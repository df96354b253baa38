"""Approximate posterior samples for any size, by Hamiltonian Monte Carlo on the image."""

import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxpet._checks import is_traced, whole_number
from jaxpet.models import EmissionModel
from jaxpet.solvers import trees
from jaxpet.solvers.em import Image
from jaxpet.solvers.maximum_entropy import Problem
from jaxpet.solvers.maximum_entropy.best_fit import majoriser, rough_fit
from jaxpet.solvers.maximum_entropy.noise import Bins, Gaussian, Scalar
from jaxpet.uncertainty.posterior import Posterior

_MOST_ENTRIES = 2**28
_LEAPS = 24
_ACCEPTANCE = 0.8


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
    and `vmap`, and spends 24 projection pairs on each sample and each step of the warm-up.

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


class _State(NamedTuple):
    position: Image
    energy: Scalar
    gradient: Image
    mean: Bins


# The state, the logarithm of the leapfrog step, and the samples so far.
_Chain = tuple[_State, Scalar, Float[Array, "sample ..."]]


@eqx.filter_jit
def _sample(key: PRNGKeyArray, problem: Problem, samples: int, warm_up: int, rank: int | None) -> Posterior:
    noise, support = problem.noise, problem.measure > 0
    voxels = support.sum()
    shape = (jnp.minimum((problem.flat > 0).sum() if rank is None else rank, voxels) / voxels).astype(
        noise.counts.dtype
    )
    # The image is unit * softplus(position) ** power, which makes the likelihood's largest curvature about 1.
    if isinstance(noise, Gaussian):
        power, unit = 1, jnp.sqrt(problem.measure / jnp.where(support, majoriser(problem), 1))
    else:
        power, unit = 2, jnp.where(support, 0.25 / jnp.where(support, problem.sensitivity, 1), 0)

    def state_at(position: Image) -> _State:
        def prior_energy(position: Image) -> Scalar:
            log_softplus = jnp.where(
                position > -20, jnp.log(jax.nn.softplus(jnp.maximum(position, -20))), position
            )
            return -jnp.where(
                support, (shape * power - 1) * log_softplus + jax.nn.log_sigmoid(position), 0
            ).sum()

        image, pull_back = jax.vjp(lambda position: unit * jax.nn.softplus(position) ** power, position)
        mean = problem.mean(image)
        energy, gradient = jax.value_and_grad(prior_energy)(position)
        gradient -= pull_back(problem.backproject(noise.score(mean)))[0]
        return _State(position, energy + noise.deviance(mean) / 2, gradient, mean)

    # The start is a rough fit, raised by about one standard deviation of a voxel.
    level = (rough_fit(problem).image / jnp.where(support, unit, 1) + 1) ** (1 / power)
    start = state_at(level + jnp.log(-jnp.expm1(-level)))
    steps = jnp.arange(warm_up + samples)
    learning_rates = jnp.where(steps < warm_up, 1 / jnp.sqrt(steps / 4 + 1), 0).astype(shape.dtype)
    first_step = jnp.asarray(math.log(0.5) - math.log(support.size) / 4, shape.dtype)

    def step(carry: _Chain, inputs: tuple[Array, PRNGKeyArray, Scalar]) -> tuple[_Chain, None]:
        (state, log_step, kept), (index, key, learning_rate) = carry, inputs
        state, acceptance = _hamiltonian_step(key, state, state_at, jnp.exp(log_step))
        kept = kept.at[jnp.maximum(index - warm_up, 0)].set(state.mean)
        return (state, log_step + learning_rate * (acceptance - _ACCEPTANCE), kept), None

    kept = jnp.zeros_like(noise.counts, shape=(samples, *noise.counts.shape))
    inputs = (steps, jax.random.split(key, len(steps)), learning_rates)
    (_, _, kept), _ = jax.lax.scan(step, (start, first_step, kept), inputs)
    kept = jnp.where(_is_usable(problem), kept, jnp.nan)
    posterior = Posterior.of(kept, jax.lax.map(noise.deviance, kept), approximate=True)
    # A chain that never moved has no autocorrelation to measure.
    worth = jnp.where((kept != kept[:1]).any(), posterior.effective_samples, 1)
    return eqx.tree_at(lambda p: p.effective_samples, posterior, worth)


def _hamiltonian_step(
    key: PRNGKeyArray, state: _State, state_at: Callable[[Image], _State], step: Scalar
) -> tuple[_State, Float[Array, ""]]:
    """One leapfrog trajectory with a Metropolis test. Its step is jittered, so that no mode resonates."""
    momentum_key, step_key, test_key = jax.random.split(key, 3)
    momentum = jax.random.normal(momentum_key, state.position.shape, step.dtype)
    step *= jax.random.uniform(step_key, (), step.dtype, 0.4, 1.6)

    def leap(_: int, moving: tuple[_State, Image]) -> tuple[_State, Image]:
        halfway = moving[1] - step / 2 * moving[0].gradient
        there = state_at(moving[0].position + step * halfway)
        return there, halfway - step / 2 * there.gradient

    proposal, last = jax.lax.fori_loop(0, _LEAPS, leap, (state, momentum))
    gain = state.energy - proposal.energy + ((momentum - last) * (momentum + last)).sum() / 2
    acceptance = jnp.nan_to_num(jnp.exp(jnp.minimum(gain, 0)))
    return trees.where(jax.random.uniform(test_key, (), step.dtype) < acceptance, proposal, state), acceptance
