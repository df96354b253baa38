"""The maximum-likelihood image, for a bound that cannot be met."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxpet.solvers import loop
from jaxpet.solvers.em import Image
from jaxpet.solvers.maximum_entropy.descent import Budget, Count, Flag
from jaxpet.solvers.maximum_entropy.noise import Bins, Gaussian, Scalar
from jaxpet.solvers.maximum_entropy.problem import Problem


class Fit(NamedTuple):
    image: Image
    deviance: Scalar
    converged: Flag
    pairs: Count


class _State(NamedTuple):
    image: Image
    mean: Bins
    previous: Image
    since_restart: Scalar
    converged: Flag
    pairs: Count
    going: Flag


@eqx.filter_jit
def best_fit(problem: Problem, wanted: Flag, pairs: Count, budget: Budget) -> Fit:
    """EM, or projected gradients for Gaussian data, with Nesterov's momentum and restarts.

    It has converged when no voxel would grow, and the image as a whole would not move, by more than
    `tolerance / 1000` of itself in one plain step.
    """
    noise, support = problem.noise, problem.measure > 0
    gaussian = isinstance(noise, Gaussian)
    majoriser = problem.backproject(problem.flat / noise.sigma**2) if gaussian else problem.sensitivity
    threshold = jnp.maximum(budget.tolerance / 1000, 4 * jnp.finfo(problem.unit.dtype).eps)
    size = jnp.abs(noise.counts).sum()

    def step(state: _State) -> _State:
        image, mean = state.image, problem.mean(state.image)
        gradient = problem.backproject(noise.score(mean))
        gain = jnp.where(support, gradient / jnp.where(support, majoriser, 1), 0)
        plain = jnp.maximum(image + gain * (problem.measure if gaussian else image), 0)
        moved = (problem.sensitivity * jnp.abs(plain - image)).sum()
        converged = (gain.max() <= threshold * (size if gaussian else 1)) & (moved <= threshold * size)
        uphill = (gradient * (plain - state.previous)).sum() > 0
        since_restart = jnp.where(uphill, state.since_restart + 1, 0)
        ahead = plain + since_restart / (since_restart + 3) * (plain - state.previous)
        # EM cannot revive a voxel that has reached 0.
        floor = 0 if gaussian else jnp.maximum(plain / 2, threshold**2 * size * problem.measure)
        pairs = state.pairs + state.going
        going = state.going & ~converged & (pairs < budget.pairs) & jnp.isfinite(moved)
        if budget.bar is not None:
            loop.advance(budget.bar)
        image = jnp.where(going, jnp.maximum(ahead, floor), image)
        return _State(image, mean, plain, since_restart, converged, pairs, going)

    image = size * problem.measure
    mean = size * problem.flat + noise.background
    start = _State(
        image, mean, image, jnp.zeros_like(size), jnp.array(False), pairs, wanted & (pairs < budget.pairs)
    )
    end = jax.lax.while_loop(lambda state: loop.any_replicate(state.going), step, start)
    return Fit(end.image, noise.deviance(end.mean), end.converged, end.pairs)
