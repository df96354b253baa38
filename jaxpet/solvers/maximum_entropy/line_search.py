"""The dual near one point: its derivatives, by autodiff on `dual`, and a line search with no projection."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxpet._control import any_replicate
from jaxpet.solvers import trees
from jaxpet.solvers.maximum_entropy.noise import Shift
from jaxpet.solvers.maximum_entropy.problem import Point, Problem, dual
from jaxpet.solvers.maximum_entropy.state import Bins, Count, Flag, Image, Scalar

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


@dataclass(frozen=True)
class Position:
    """A point whose margin is 0, and `cost`, which is minus the dual. Properties are cached."""

    problem: Problem
    point: Point
    margin_slope: Scalar

    def cost(self, point: Point) -> Scalar:
        return -dual(self.problem, point, self.margin_weight)

    @functools.cached_property
    def proportions(self) -> Image:
        """The image, scaled to sum to 1."""
        return -jax.grad(lambda b: dual(self.problem, self.point._replace(b=b)))(self.point.b)

    @functools.cached_property
    def margin_weight(self) -> Scalar:
        """The margin's multiplier: with it, a shift leaves the cost unchanged."""
        return (self.problem.sensitivity * self.proportions).sum() / self.margin_slope

    @functools.cached_property
    def total(self) -> Scalar:
        return self.problem.noise.total(self.margin_weight, self.point.multiplier)

    @functools.cached_property
    def cost_by_v(self) -> Bins:
        return jax.grad(lambda v: self.cost(self.point._replace(v=v)))(self.point.v)

    @functools.cached_property
    def projection(self) -> Bins:
        return self.problem.project(self.proportions)

    @functools.cached_property
    def mean(self) -> Bins:
        return self.total * self.projection + self.problem.noise.background

    @functools.cached_property
    def gradient(self) -> Bins:
        """The cost's gradient by `v`, with `b` following it."""
        return jnp.where(self.problem.noise.free, self.cost_by_v + self.projection, 0)

    @functools.cached_property
    def misfit(self) -> Scalar:
        """How far the image's expected counts are from those that the point implies, as a deviance."""
        variance = self.problem.noise.variance(self.point.v, self.point.multiplier)
        return ((self.total * self.gradient) ** 2 / variance).sum()

    @functools.cached_property
    def scale_slope(self) -> Scalar:
        """The cost's derivative when the whole point is scaled, which leaves the margin at 0."""
        return (self.proportions * self.point.b).sum()

    @functools.cached_property
    def scale_curvature(self) -> Scalar:
        return (self.proportions * (self.point.b - self.scale_slope) ** 2).sum()

    def moved(self, direction: Point, length: Scalar, shift: Shift | None = None) -> tuple["Position", Shift]:
        """The position after a step and a shift back to a margin of 0. A known `shift` saves finding it."""
        v, multiplier, b = trees.add_scaled(self.point, length, direction)
        shift = self.problem.noise.shift(v, multiplier) if shift is None else shift
        point = Point(v - shift.amount, shift.multiplier, b - shift.amount * self.problem.sensitivity)
        return Position(self.problem, point, shift.margin_slope), shift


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
    # The change, shifted so that the margin stays 0 to first order.
    change = jnp.where(here.problem.noise.free, change, 0)
    amount = (here.cost_by_v * change).sum() / -(here.margin_weight * here.margin_slope)
    back_projection = here.problem.backproject(jnp.where(refresh, here.point.v, change - amount))
    tangent = Point(change - amount, amount, back_projection)
    product = jax.jvp(jax.grad(here.cost), (here.point,), (tangent,))[1]
    slope, curvature = (here.gradient * change).sum(), trees.inner(product, tangent)
    cross = (product.b * (here.point.b - here.scale_slope)).sum()
    by_scale = here.scale_curvature + _SCALE_DAMPING * jnp.abs(here.scale_slope) + jnp.finfo(slope.dtype).tiny
    reduced = jnp.maximum(curvature - cross**2 / by_scale, _LEAST_CURVATURE * curvature)
    of_change = jnp.where(reduced > 0, (cross * here.scale_slope / by_scale - slope) / reduced, 0)
    of_point = -(here.scale_slope + cross * of_change) / by_scale
    direction = jax.tree.map(lambda t, p: of_change * t + of_point * p, tangent, here.point)

    first_slope = of_change * slope + of_point * here.scale_slope
    length, shift = _search(here, direction, first_slope, wanted & ~refresh)
    point = trees.where(length > 0, here.moved(direction, length, shift)[0].point, here.point)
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
        there, shift = here.moved(direction, search.trial)
        slope = jax.jvp(there.cost, (there.point,), (direction,))[1]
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
    return jax.lax.while_loop(
        lambda search: any_replicate(search.running) & (search.trials < _TRIALS), attempt, start
    ).best
