"""Maximise the dual with Optax's L-BFGS."""

import functools
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxpet._control import any_replicate
from jaxpet._progress import advance
from jaxpet.solvers import trees
from jaxpet.solvers.iterate import Image, Scalar
from jaxpet.solvers.maximum_entropy.line_search import Position, Step, evaluate, take_step
from jaxpet.solvers.maximum_entropy.noise import Bins, Count, ExactFit, Flag
from jaxpet.solvers.maximum_entropy.problem import UNFINISHED, Limits, Point, Problem, on_edge
from jaxpet.solvers.result import Status

_MEMORY = 10
# A run has stalled after this many line searches in a row that found no step, or once the misfit has had
# no new low for this many steps and for half of the run.
_FAILURES, _PATIENCE = 2, 500
# Scaling the point scales the rounding errors in `b` too, which start at about this many times eps. `b` is
# computed afresh when they reach the tolerance, but not before they have grown by this factor.
_ROUNDING, _LEAST_GROWTH = 30, 10
# `b < 0` in every voxel proves that the bound cannot be met. This allows for its rounding.
_PROOF = 1e-3
# Shares of the tolerance. Derivatives amplify an image's error, and an exact fit has no bound on it at all.
_ACTIVE_SHARE, _EXACT_FIT_SHARE = 0.35, 0.01


class Ascent(NamedTuple):
    """The last step, with the image, its expected counts, the gradient and the direction that led to it.

    `growth` is how much the point has been scaled up since `b` was computed, and `least_misfit` holds that
    misfit and its iteration.
    """

    step: Step
    image: Image
    mean: Bins
    gradient: Bins
    direction: Bins
    growth: Scalar
    failures: Count
    least_misfit: tuple[Scalar, Count]
    status: Count
    iterations: Count
    pairs: Count
    memory: Any


def _optimiser() -> Any:
    import optax  # Slow to import.

    return optax.scale_by_lbfgs(_MEMORY)


@eqx.filter_jit
def start_ascent(problem: Problem, wanted: Flag, pairs: Count) -> Ascent:
    """Start from the best multiple of the measure. The other replicates count as finished."""
    total = problem.noise.best_total(problem.flat)
    image, mean = total * problem.measure, total * problem.flat + problem.noise.background
    score = problem.noise.score(mean)
    v = jnp.where(problem.noise.free, jnp.maximum(score, problem.noise.least_score()), score)
    point, _ = on_edge(problem, Point(v, jnp.ones_like(total), problem.backproject(v)))
    # Newton's step from a point of 0, but no longer than changes any voxel by a factor of e.
    slope = (problem.measure * point.b).sum()
    largest = jnp.where(problem.measure > 0, jnp.abs(point.b), 0).max()
    scale = jnp.minimum(jnp.abs(slope) / (problem.measure * (point.b - slope) ** 2).sum(), 1 / largest)
    point = jax.tree.map(lambda part: jnp.where(scale > 0, scale, 1) * part, point)
    zero, one, zeros, none = jnp.zeros_like(total), jnp.ones_like(total), jnp.zeros_like(mean), jnp.int32(0)
    memory = _optimiser().init(zeros)._replace(params=None, updates=None)
    memory = memory._replace(weights_memory=memory.weights_memory.astype(zero.dtype))
    step, status = Step(*on_edge(problem, point), zero, one), jnp.where(wanted, jnp.int32(UNFINISHED), none)
    least_misfit = (zero + jnp.inf, none)
    return Ascent(step, image, mean, zeros, zeros, one, none, least_misfit, status, none, pairs + 0, memory)


# The state is updated in place, since it is twenty-five times the data.
@functools.partial(eqx.filter_jit, donate="all-except-first")
def ascend(inputs: tuple[Problem, Limits], start: Ascent) -> Ascent:
    """Alternate a projection, which tests the point, with a back projection, which moves it."""
    problem, limits = inputs
    eps = jnp.finfo(start.image.dtype).eps

    def iterate(old: Ascent) -> Ascent:
        here = evaluate(problem, old.step.point, old.step.margin_slope)
        status, deviance_agrees = _status(here, limits.tolerance)
        stale = old.growth > jnp.maximum(limits.tolerance / (_ROUNDING * eps), _LEAST_GROWTH)
        stale |= (status == Status.OK) & ~deviance_agrees & (old.step.length != 0)
        is_low = here.misfit < old.least_misfit[0]
        _, when = least = trees.where(is_low, (here.misfit, old.iterations), old.least_misfit)
        stalled = (old.failures >= _FAILURES) | (old.iterations > when + jnp.maximum(when, _PATIENCE))
        is_open = stale | (status == UNFINISHED)
        status = jnp.select([~is_open, stalled], [status, Status.STALLED], UNFINISHED).astype(jnp.int32)
        moving, (direction, memory) = limits.allow(old) & (status == UNFINISHED), _direction(here, old)
        move = functools.partial(take_step, here, direction, moving, moving & stale)
        step = jax.lax.cond(any_replicate(moving), move, lambda: old.step)
        advance(limits.bar)
        growth = jnp.where(stale, 1, jnp.maximum(old.growth * jnp.abs(step.scale), 1))
        failures = jnp.where((step.length == 0) & ~stale, old.failures + 1, 0)
        progress = growth, failures, least, status, old.iterations + moving, old.pairs + 1
        new = Ascent(step, here.image, here.mean, here.gradient, direction, *progress, None)
        return trees.where(limits.allow(old), new, old._replace(memory=None))._replace(memory=memory)

    return jax.lax.while_loop(lambda ascent: any_replicate(limits.allow(ascent)), iterate, start)


def _direction(here: Position, last: Ascent) -> tuple[Bins, Any]:
    """Optax has no preconditioner, so it is shown each step in variables that make the diagonal uniform."""
    noise, (v, multiplier, _) = here.problem.noise, here.point
    scale, step = jnp.sqrt(noise.variance(v, multiplier, here.mean)), last.step.length * last.direction
    convex = (step * (here.gradient - last.gradient)).sum() > 0
    memory = last.memory._replace(params=jnp.zeros_like(step), updates=last.gradient / scale)
    uphill, memory = _optimiser().update(here.gradient / scale, memory, step * scale)
    weights = jnp.where(convex, memory.weights_memory, 0)
    direction = jnp.where(convex, uphill, here.gradient / scale) / -scale
    direction = jnp.where(v <= noise.least_score() * multiplier, jnp.maximum(direction, 0), direction)
    return direction, memory._replace(params=None, updates=None, weights_memory=weights)


def _status(here: Position, tolerance: Scalar) -> tuple[Count, Flag]:
    """The status by the dual, and for `OK` whether the image's own deviance bears that out."""
    problem, noise, multiplier = here.problem, here.problem.noise, here.point.multiplier
    b = jnp.where(problem.measure > 0, here.point.b, -jnp.inf)
    rounding = jnp.finfo(b.dtype).eps * jnp.abs(here.point.v).max() * problem.sensitivity
    status = jnp.where((b + 2 * rounding).max() < -_PROOF, Status.INFEASIBLE, UNFINISHED)
    if isinstance(noise, ExactFit):
        solved = here.misfit <= (_EXACT_FIT_SHARE * tolerance) ** 2 * here.margin_slope
        return jnp.where(solved, Status.OK, status), solved
    # To second order, the image's squared relative error is at most multiplier * misfit / (4 total).
    # That vanishes at a point of 0 too, so the point's scale and the deviance are also tested.
    solved = (
        (multiplier * here.misfit <= 4 * (_ACTIVE_SHARE * tolerance) ** 2 * here.total)
        & (here.scale_slope**2 <= tolerance**2 * here.scale_curvature)
        & (jnp.abs(here.misfit - 2 * here.total * here.scale_slope / multiplier) <= tolerance * noise.bound)
    )
    needed = any_replicate(solved | (b.max() < 0))
    excess = jax.lax.cond(needed, noise.deviance, lambda _: noise.bound, here.mean) - noise.bound
    # If `b < 0` and yet the image meets the bound, as a point source's can, the duality gap is all rounding.
    at_rounding = (b.max() < 0) & (excess <= 0)
    agrees = at_rounding | (jnp.abs(excess) <= 2 * tolerance * noise.bound)
    return jnp.where(solved | at_rounding, Status.OK, status), agrees
