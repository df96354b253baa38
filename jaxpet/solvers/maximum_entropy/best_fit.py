"""The maximum-likelihood image, by EM or projected gradients with Nesterov's momentum and restarts."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxpet._control import any_replicate
from jaxpet._progress import advance
from jaxpet.solvers import trees
from jaxpet.solvers.maximum_entropy.noise import Gaussian
from jaxpet.solvers.maximum_entropy.problem import Problem
from jaxpet.solvers.maximum_entropy.state import UNFINISHED, Bins, Count, Flag, Image, Limits, Scalar
from jaxpet.solvers.result import Status

# The rounding of the bound on the deviance's distance from its minimum, in eps times the total counts.
# It excuses nothing while an iteration still takes this share off the deviance.
_ROUNDING, _STILL_FALLING = 8, 1e-5
# Momentum changes a voxel by at most this factor.
_MOST_GROWTH = 2
# EM cannot return from 0, so the image keeps a floor of at most this many counts in all.
_FLOOR_COUNTS = 1e-3


class BestFit(NamedTuple):
    """`image` is the last one whose `deviance` is known. `updated` follows it, and `ahead` adds momentum."""

    image: Image
    deviance: Scalar
    updated: Image
    ahead: Image
    since_restart: Scalar
    status: Count
    pairs: Count


def majoriser(problem: Problem) -> Image:
    """What the gradient is divided by, so that a plain step cannot lower the likelihood."""
    if isinstance(problem.noise, Gaussian):
        return problem.backproject(problem.flat / problem.noise.sigma**2)
    return problem.sensitivity


@eqx.filter_jit
def start_fit(problem: Problem, wanted: Flag, pairs: Count) -> BestFit:
    """Start from the multiple of the measure that accounts for all counts."""
    total = jnp.abs(problem.noise.counts).sum()
    image, status = total * problem.measure, jnp.where(wanted, jnp.int32(UNFINISHED), jnp.int32(Status.OK))
    deviance = problem.noise.deviance(total * problem.flat + problem.noise.background)
    return BestFit(image, deviance, image, image, jnp.zeros_like(total), status, pairs)


def improve(problem: Problem, fit: BestFit, divisor: Image, limits: Limits) -> tuple[BestFit, Bins]:
    """One iteration, and the expected counts of its `image`. `divisor` is the `majoriser`.

    It has converged when convexity bounds the deviance's distance from its minimum by `tolerance` times the
    deviance, or by as little as the float type can resolve.
    """
    noise, support, image = problem.noise, problem.measure > 0, fit.ahead
    gaussian, eps = isinstance(noise, Gaussian), jnp.finfo(image.dtype).eps
    mean = problem.mean(image)
    gradient, deviance = jnp.where(support, problem.backproject(noise.score(mean)), 0), noise.deviance(mean)
    # The best image accounts for no more counts than this.
    total = jnp.abs(noise.counts).sum()
    steepest = (gradient / jnp.where(support, problem.sensitivity, 1)).max()
    gap = 2 * (total * jnp.maximum(steepest, 0) - (gradient * image).sum())
    resolution = _ROUNDING * eps * (noise.deviance(jnp.zeros_like(mean)) if gaussian else total)
    resolution = jnp.where(deviance < (1 - _STILL_FALLING) * fit.deviance, 0, resolution)
    status = jnp.where(gap <= limits.tolerance * deviance + resolution, Status.OK, UNFINISHED)
    status = jnp.where(jnp.isfinite(gap), status, Status.STALLED).astype(jnp.int32)

    step_size = (problem.measure if gaussian else image) / jnp.where(support, divisor, 1)
    updated = jnp.maximum(image + step_size * gradient, 0)
    since_restart = jnp.where((gradient * (updated - fit.updated)).sum() > 0, fit.since_restart + 1, 0)
    momentum = since_restart / (since_restart + 3)
    if gaussian:
        ahead = jnp.maximum(updated + momentum * (updated - fit.updated), 0)
    else:
        # EM multiplies, so its momentum does too.
        growth = jnp.clip(
            updated / jnp.where(fit.updated > 0, fit.updated, 1), 1 / _MOST_GROWTH, _MOST_GROWTH
        )
        floor = jnp.minimum(eps / 2 * total, _FLOOR_COUNTS) * problem.measure
        ahead = jnp.maximum(updated * growth**momentum, floor)
    if limits.bar is not None:
        advance(limits.bar)
    return BestFit(image, deviance, updated, ahead, since_restart, status, fit.pairs + 1), mean


@eqx.filter_jit
def best_fit(problem: Problem, fit: BestFit, limits: Limits) -> BestFit:
    divisor = majoriser(problem)

    def iterate(fit: BestFit) -> BestFit:
        return trees.where(limits.allow(fit), improve(problem, fit, divisor, limits)[0], fit)

    return jax.lax.while_loop(lambda fit: any_replicate(limits.allow(fit)), iterate, fit)


def rough_fit(problem: Problem, iterations: int = 30) -> BestFit:
    """A few iterations of `best_fit`."""
    limits = Limits(jnp.int32(iterations), jnp.zeros_like(problem.unit), None)
    return best_fit(problem, start_fit(problem, problem.valid, jnp.int32(0)), limits)
