"""Fits of the counts by accelerated EM: the maximum-likelihood image, and the default bound."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxpet._checks import as_float
from jaxpet._control import any_replicate
from jaxpet._progress import advance
from jaxpet.solvers import trees
from jaxpet.solvers.iterate import Image, Scalar
from jaxpet.solvers.maximum_entropy.noise import Bins, Count, Flag, Gaussian
from jaxpet.solvers.maximum_entropy.problem import UNFINISHED, Limits, Problem
from jaxpet.solvers.result import Status

# The rounding of the bound on the deviance's distance from its minimum, in eps times the total counts.
# It excuses nothing while an iteration still takes this share off the deviance.
_ROUNDING, _STILL_FALLING = 8, 1e-5
# Momentum changes a voxel by at most this factor.
_MOST_GROWTH = 2
# EM cannot return from 0, so the image keeps a floor of at most this many counts in all.
_FLOOR_COUNTS = 1e-3
# The fit is assessed whenever its iterations have doubled, up to this many.
MOST_ITERATIONS = 2048
# It has levelled off if doubling its iterations closed less than this share of the way to the bound. The
# first iterations say nothing of that, since a large background slows them.
_LEVELLED_OFF, _LEAST_ITERATIONS = 0.3, 32
# Below this mean the sum over counts is used, and above it the asymptotic series. They differ by 1e-5 there.
_LARGE_MEAN, _LARGEST_COUNT = 12.0, 44
_SERIES = (863 / 252, 9 / 10, 19 / 60, 1 / 6, 1 / 6, 1)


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
    """A step of EM, or for Gaussian data of projected gradients, with Nesterov's momentum and restarts.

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


def expected_deviance(mean: ArrayLike) -> Float[Array, "..."]:
    """The expected deviance of a Poisson bin from its own mean: 0 at 0, 1.16 at most, and 1 in the limit."""
    mean = as_float(mean)
    small = jnp.where((mean > 0) & (mean < _LARGE_MEAN), mean, 1)
    series = jnp.zeros_like(mean)
    for count in range(_LARGEST_COUNT, 0, -1):
        series = (series + count * math.log(count)) * (small * (1 / count))
    summed = 2 * (jnp.exp(-small) * series - small * jnp.log(small))
    asymptotic = jnp.polyval(jnp.array(_SERIES, mean.dtype), 1 / jnp.maximum(mean, _LARGE_MEAN))
    return jnp.where(mean < _LARGE_MEAN, jnp.where(mean > 0, summed, 0), asymptotic)


class BoundSearch(NamedTuple):
    """A fit of the counts, its deviance when it was last assessed, and what that said of the true image."""

    fit: BestFit
    reached: Scalar
    expected: Scalar
    settled: Flag
    bound: Scalar
    status: Count
    pairs: Count


@eqx.filter_jit
def start_search(problem: Problem) -> BoundSearch:
    unknown = jnp.full_like(problem.unit, jnp.inf)
    fit = start_fit(problem, problem.valid, jnp.int32(0))
    return BoundSearch(fit, unknown, unknown, jnp.array(False), 0 * problem.unit, fit.status, fit.pairs)


@eqx.filter_jit
def search_bound(problem: Problem, search: BoundSearch, limits: Limits) -> BoundSearch:
    """Fit the counts until the deviance expected of the true image is known, and known to be within reach.

    Going on would fit the noise, which lowers that estimate at low counts. If the fit levels off above it,
    the model is not exact, and the bound is just above the fit's deviance instead.
    """
    divisor = majoriser(problem)

    def assess(last: BoundSearch, mean: Bins) -> BoundSearch:
        reached = last.fit.deviance
        expected = jnp.where(last.settled, last.expected, _expected_of_truth(problem, mean))
        # One standard deviation of the deviance. A model that is not exact widens it in proportion.
        margin = jnp.sqrt(2 * expected)
        within_reach = reached + margin * jnp.maximum(reached / jnp.maximum(expected, 1), 1)
        shortfall = within_reach - expected
        levelled = (shortfall > 0) & (jnp.abs(last.reached - reached) <= _LEVELLED_OFF * shortfall)
        levelled &= last.pairs >= _LEAST_ITERATIONS
        bound = jnp.where(levelled, jnp.maximum(within_reach, last.reached), expected)
        settled = (levelled | (reached <= expected)) & (jnp.abs(expected - last.expected) <= margin)
        known = settled & (levelled | (shortfall <= 0))
        status = jnp.where(known | ~jnp.isfinite(reached), jnp.int32(Status.OK), last.status)
        return BoundSearch(last.fit, reached, expected, settled, bound, status, last.pairs)

    def iterate(old: BoundSearch) -> BoundSearch:
        fit, mean = improve(problem, old.fit, divisor, limits)
        new = old._replace(fit=fit, pairs=fit.pairs)
        due = limits.allow(old) & (fit.pairs > 1) & (jax.lax.population_count(fit.pairs) == 1)
        new = jax.lax.cond(any_replicate(due), lambda: assess(new, mean), lambda: new)
        return trees.where(limits.allow(old), new, old)

    return jax.lax.while_loop(lambda search: any_replicate(limits.allow(search)), iterate, search)


def _expected_of_truth(problem: Problem, mean: Bins) -> Scalar:
    if isinstance(problem.noise, Gaussian):
        return jnp.full_like(problem.unit, math.prod(problem.model.data_shape))
    # A fit of few counts also explains the background's own, and so expects more counts than there are.
    total = mean.sum()
    return expected_deviance(mean * (problem.noise.counts.sum() / jnp.where(total > 0, total, 1))).sum()
