"""The dual near one point: its derivatives, by autodiff on `dual`, and a line search with no projection."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxpet._control import any_replicate
from jaxpet.solvers import trees
from jaxpet.solvers.iterate import Image, Scalar
from jaxpet.solvers.maximum_entropy.noise import Bins, Count, Flag, Shift
from jaxpet.solvers.maximum_entropy.problem import Point, Problem, dual

# Keeps Newton's step in the point's scale below 1 / 0.3, where the cost is almost linear in it.
_SCALE_DAMPING = 0.3
# The least share of a direction's curvature that is left once the scale is eliminated: the rest is rounding.
_LEAST_CURVATURE = 1e-4
# A search goes at most this share of the way to where the cost is undefined.
_TO_BOUNDARY = 0.9
# It ends once the slope has shrunk to this share of its first value.
_FLAT_ENOUGH = 0.1
# A trial keeps this share of the bracket from either end, or is at most this many times the last.
_INSET, _EXPANSION = 0.1, 4
# Where the cost falls for ever, the bound cannot be met, and a step of this length is proof enough.
_LONGEST_STEP = 16
_TRIALS = 20


class Position(NamedTuple):
    """A point whose margin is 0, its image, and the derivatives there of the cost: minus the dual."""

    problem: Problem
    point: Point
    margin_slope: Scalar
    total: Scalar
    image: Image
    mean: Bins
    # By `v`, with `b` following it.
    gradient: Bins
    # How far `mean` is from the expected counts that the point implies, as a deviance.
    misfit: Scalar
    # By the scale of the whole point, which leaves the margin at 0.
    scale_slope: Scalar
    scale_curvature: Scalar


def evaluate(problem: Problem, point: Point, margin_slope: Scalar) -> Position:
    """It takes one projection."""
    noise, (cost, weight) = problem.noise, _cost_near(problem, point, margin_slope)
    by_v, _, proportions = jax.grad(cost)(point)
    total, projection = noise.total(weight, point.multiplier), problem.project(proportions)
    image, mean = total * proportions, total * projection + noise.background
    gradient = jnp.where(noise.free, by_v + projection, 0)
    misfit = ((total * gradient) ** 2 / noise.variance(point.v, point.multiplier)).sum()
    slope = (proportions * point.b).sum()
    curvature = (proportions * (point.b - slope) ** 2).sum()
    return Position(problem, point, margin_slope, total, image, mean, gradient, misfit, slope, curvature)


def _cost_near(problem: Problem, point: Point, margin_slope: Scalar) -> tuple[Callable[..., Scalar], Scalar]:
    """The cost, and the margin's weight in it, with which a shift of this point leaves it unchanged."""
    proportions = -jax.grad(lambda b: dual(problem, point._replace(b=b)))(point.b)
    weight = (problem.sensitivity * proportions).sum() / margin_slope
    return lambda point: -dual(problem, point, weight), weight


def _moved(here: Position, direction: Point, length: Scalar, shift: Shift | None) -> tuple[Point, Shift]:
    """The point after a step and a shift back to a margin of 0. A known `shift` saves finding it."""
    v, multiplier, b = trees.add_scaled(here.point, length, direction)
    shift = here.problem.noise.shift(v, multiplier) if shift is None else shift
    return Point(v - shift.amount, shift.multiplier, b - shift.amount * here.problem.sensitivity), shift


class Step(NamedTuple):
    """A new point, made of `length` times a change and `scale` times the old point."""

    point: Point
    margin_slope: Scalar
    length: Scalar
    scale: Scalar


def take_step(here: Position, change: Bins, wanted: Flag, refresh: Flag) -> Step:
    """Step along `change`, for one back projection; or with `refresh`, stay and compute `b` afresh.

    The cost curves far less when the point is scaled than in any other way. So the direction is Newton's in
    the plane of `change` and the point itself, which takes that one small eigenvalue out of the problem.
    """
    cost, weight = _cost_near(here.problem, here.point, here.margin_slope)
    # The change, shifted so that the margin stays 0 to first order.
    change = jnp.where(here.problem.noise.free, change, 0)
    amount = (jax.grad(cost)(here.point).v * change).sum() / -(weight * here.margin_slope)
    back_projection = here.problem.backproject(jnp.where(refresh, here.point.v, change - amount))
    tangent = Point(change - amount, amount, back_projection)
    product = jax.jvp(jax.grad(cost), (here.point,), (tangent,))[1]
    slope, curvature = (here.gradient * change).sum(), trees.inner(product, tangent)
    cross = (product.b * (here.point.b - here.scale_slope)).sum()
    by_scale = here.scale_curvature + _SCALE_DAMPING * jnp.abs(here.scale_slope) + jnp.finfo(slope.dtype).tiny
    reduced = jnp.maximum(curvature - cross**2 / by_scale, _LEAST_CURVATURE * curvature)
    of_change = jnp.where(reduced > 0, (cross * here.scale_slope / by_scale - slope) / reduced, 0)
    of_point = -(here.scale_slope + cross * of_change) / by_scale
    direction = jax.tree.map(lambda t, p: of_change * t + of_point * p, tangent, here.point)

    first_slope = of_change * slope + of_point * here.scale_slope
    length, shift = _search(here, direction, first_slope, wanted & ~refresh)
    point = trees.where(length > 0, _moved(here, direction, length, shift)[0], here.point)
    point = point._replace(b=jnp.where(refresh, tangent.b, point.b))
    of_change, of_point = (jnp.where(length > 0, length * part, 0) for part in (of_change, of_point))
    return Step(point, shift.margin_slope, of_change, 1 + of_point)


class _Search(NamedTuple):
    """`below` and `above` bracket the least cost: each is a length and the slope there."""

    trial: Scalar
    below: tuple[Scalar, Scalar]
    above: tuple[Scalar, Scalar]
    best: tuple[Scalar, Shift]
    running: Flag
    trials: Count


def _search(here: Position, direction: Point, first_slope: Scalar, wanted: Flag) -> tuple[Scalar, Shift]:
    """Bracket the least cost by its slope alone, since float32 cannot resolve the cost's last changes."""
    point, noise = here.point, here.problem.noise
    longest = _TO_BOUNDARY * noise.longest_step(point.v, point.multiplier, direction.v, direction.multiplier)

    def attempt(search: _Search) -> _Search:
        there, shift = _moved(here, direction, search.trial, None)
        slope = jax.jvp(_cost_near(here.problem, there, shift.margin_slope)[0], (there,), (direction,))[1]
        falling, flat = slope < 0, jnp.abs(slope) <= _FLAT_ENOUGH * -first_slope
        low, low_slope = below = trees.where(falling, (search.trial, slope), search.below)
        high, high_slope = above = trees.where(falling, search.above, (search.trial, slope))
        share = jnp.clip(jnp.nan_to_num(low_slope / (low_slope - high_slope), nan=0.5), _INSET, 1 - _INSET)
        secant = jnp.where(slope > first_slope, first_slope / (first_slope - slope), jnp.inf)
        further = jnp.minimum(jnp.minimum(secant, _EXPANSION) * low, longest)
        trial = jnp.where(jnp.isfinite(high), low + share * (high - low), further)
        best = trees.where(search.running & (falling | flat), (search.trial, shift), search.best)
        running = search.running & ~flat & (low < jnp.minimum(longest, _LONGEST_STEP))
        return _Search(trial, below, above, best, running, search.trials + 1)

    zero = jnp.zeros_like(first_slope)
    stay, running = (zero, Shift(zero, point.multiplier, here.margin_slope)), wanted & (first_slope < 0)
    bracket = (zero, first_slope), (zero + jnp.inf, zero)
    start = _Search(jnp.minimum(1, longest), *bracket, stay, running, jnp.int32(0))
    return jax.lax.while_loop(lambda s: any_replicate(s.running) & (s.trials < _TRIALS), attempt, start).best
