"""The maximum-likelihood image, for a bound that cannot be met."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxpet.solvers import loop
from jaxpet.solvers.em import Image
from jaxpet.solvers.maximum_entropy.descent import Budget, Count, Flag
from jaxpet.solvers.maximum_entropy.noise import Gaussian, Scalar
from jaxpet.solvers.maximum_entropy.problem import Problem


class Fit(NamedTuple):
    image: Image
    deviance: Scalar
    converged: Flag
    pairs: Count


class _State(NamedTuple):
    fit: Fit
    previous: Image
    since_restart: Scalar
    going: Flag


def majoriser(problem: Problem) -> Image:
    """What the gradient is divided by, so that a plain step cannot lower the likelihood."""
    if isinstance(problem.noise, Gaussian):
        return problem.backproject(problem.flat / problem.noise.sigma**2)
    return problem.sensitivity


def rough_fit(problem: Problem, iterations: int = 30) -> Fit:
    """A few iterations of `best_fit`."""
    budget = Budget(jnp.int32(iterations), jnp.zeros_like(problem.unit), None)
    return best_fit(problem, problem.valid, jnp.int32(0), budget)


@eqx.filter_jit
def best_fit(problem: Problem, wanted: Flag, pairs: Count, budget: Budget) -> Fit:
    """EM, or projected gradients for Gaussian data, with Nesterov's momentum and restarts.

    It has converged when convexity bounds the deviance's distance from its minimum by `tolerance` times the
    deviance, or by as little as the float type can resolve.
    """
    noise, support = problem.noise, problem.measure > 0
    gaussian = isinstance(noise, Gaussian)
    divisor, sensitivity = (jnp.where(support, part, 1) for part in (majoriser(problem), problem.sensitivity))
    # The best image accounts for no more counts than this.
    size = jnp.abs(noise.counts).sum()
    eps = jnp.finfo(size.dtype).eps
    resolution = 8 * eps * (noise.deviance(jnp.zeros_like(noise.counts)) if gaussian else size)

    def step(state: _State) -> _State:
        image = state.fit.image
        mean = problem.mean(image)
        gradient = jnp.where(support, problem.backproject(noise.score(mean)), 0)
        deviance = noise.deviance(mean)
        gap = 2 * (size * jnp.maximum((gradient / sensitivity).max(), 0) - (gradient * image).sum())
        converged = gap <= budget.tolerance * deviance + resolution

        plain = jnp.maximum(image + gradient / divisor * (problem.measure if gaussian else image), 0)
        uphill = (gradient * (plain - state.previous)).sum() > 0
        since_restart = jnp.where(uphill, state.since_restart + 1, 0)
        momentum = since_restart / (since_restart + 3)
        if gaussian:
            ahead = jnp.maximum(plain + momentum * (plain - state.previous), 0)
        else:
            # EM multiplies, so its momentum does too, and a voxel that reached 0 could not return.
            growth = jnp.clip(plain / jnp.where(state.previous > 0, state.previous, 1), 0.5, 2)
            ahead = jnp.maximum(plain * growth**momentum, eps / 2 * size * problem.measure)
        pairs = state.fit.pairs + state.going
        going = state.going & ~converged & (pairs < budget.pairs) & jnp.isfinite(gap)
        if budget.bar is not None:
            loop.advance(budget.bar)
        fit = Fit(jnp.where(going, ahead, image), deviance, converged, pairs)
        return _State(fit, plain, since_restart, going)

    deviance = noise.deviance(size * problem.flat + noise.background)
    fit = Fit(size * problem.measure, deviance, jnp.array(False), pairs)
    start = _State(fit, fit.image, jnp.zeros_like(size), wanted & (pairs < budget.pairs))
    return jax.lax.while_loop(lambda state: loop.any_replicate(state.going), step, start).fit
