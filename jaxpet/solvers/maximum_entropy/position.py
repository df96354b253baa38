"""The dual near one point: its derivatives, by autodiff on `dual`, and a search with no projection."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int

from jaxpet.solvers import loop, trees
from jaxpet.solvers.em import Image
from jaxpet.solvers.maximum_entropy.noise import Bins, Scalar, Shift
from jaxpet.solvers.maximum_entropy.problem import Point, Problem, dual

_TRIALS = 20
# A search ends once the slope has shrunk to this share of its first value.
_FLAT_ENOUGH = 0.1


@dataclass(frozen=True)
class Position:
    """A point on the edge of the cone. Each property is computed once, and only if it is used.

    The solvers minimise `cost`, which is minus the dual.
    """

    problem: Problem
    point: Point
    steepness: Scalar

    def cost(self, point: Point) -> Scalar:
        return -dual(self.problem, point, self.weight)

    @functools.cached_property
    def shares(self) -> Image:
        """The image, scaled to sum to 1."""
        return -jax.grad(lambda b: dual(self.problem, self.point._replace(b=b)))(self.point.b)

    @functools.cached_property
    def weight(self) -> Scalar:
        """The margin's multiplier: with it, a shift leaves the cost unchanged."""
        return (self.problem.sensitivity * self.shares).sum() / self.steepness

    @functools.cached_property
    def total(self) -> Scalar:
        return self.problem.noise.total(self.weight, self.point.multiplier)

    @functools.cached_property
    def cost_by_v(self) -> Bins:
        return jax.grad(lambda v: self.cost(self.point._replace(v=v)))(self.point.v)

    @functools.cached_property
    def projection(self) -> Bins:
        return self.problem.project(self.shares)

    @functools.cached_property
    def gradient(self) -> Bins:
        """The cost's gradient by `v`, with `b` following it."""
        return jnp.where(self.problem.noise.free, self.cost_by_v + self.projection, 0)

    @functools.cached_property
    def variance(self) -> Bins:
        return self.problem.noise.variance(self.point.v, self.point.multiplier)

    @functools.cached_property
    def scale_slope(self) -> Scalar:
        """The cost's derivative when the whole point is scaled, which leaves the margin at 0."""
        return (self.shares * self.point.b).sum()

    @functools.cached_property
    def scale_curvature(self) -> Scalar:
        return (self.shares * (self.point.b - self.scale_slope) ** 2).sum()

    @functools.cached_property
    def scale_stiffness(self) -> Scalar:
        """That curvature, damped so that Newton's step stays bounded where the cost is almost linear."""
        return self.scale_curvature + 0.3 * jnp.abs(self.scale_slope) + jnp.finfo(self.steepness.dtype).tiny

    def tangent(self, change: Bins, or_point: ArrayLike = False) -> Point:
        """A change of the free bins, shifted so that it runs along the edge.

        With `or_point`, the one back projection goes to the point's own `v` instead.
        """
        change = jnp.where(self.problem.noise.free, change, 0)
        amount = (self.cost_by_v * change).sum() / -(self.weight * self.steepness)
        v = change - amount
        source = v if or_point is False else jnp.where(or_point, self.point.v, v)
        return Point(v, amount, self.problem.backproject(source))

    def hessian_times(self, direction: Point) -> Point:
        return jax.jvp(jax.grad(self.cost), (self.point,), (direction,))[1]

    def slope(self, direction: Point) -> Scalar:
        return jax.jvp(self.cost, (self.point,), (direction,))[1]

    def moved(self, direction: Point, length: Scalar, shift: Shift | None = None) -> tuple["Position", Shift]:
        """The position after a step and a shift back to the edge. A known `shift` saves finding it."""
        v, multiplier, b = trees.add_scaled(self.point, length, direction)
        shift = self.problem.noise.shift(v, multiplier) if shift is None else shift
        point = Point(v - shift.amount, shift.multiplier, b - shift.amount * self.problem.sensitivity)
        return Position(self.problem, point, shift.steepness), shift


class _Search(NamedTuple):
    trial: Scalar
    below: Scalar
    below_slope: Scalar
    above: Scalar
    above_slope: Scalar
    length: Scalar
    shift: Shift
    going: Bool[Array, ""]
    trials: Int[Array, ""]


class Move(NamedTuple):
    """A new point, made of `along` times a change and `scale` times the old point."""

    point: Point
    steepness: Scalar
    along: Scalar
    scale: Scalar


def advance(here: Position, change: Bins, wanted: Bool[Array, ""], refresh: Bool[Array, ""]) -> Move:
    """Step along `change`, for one back projection; or with `refresh`, stay and compute `b` afresh.

    The cost curves far less when the point is scaled than in any other way. So the direction is Newton's in
    the plane of `change` and the point itself, which takes that one small eigenvalue out of the problem.
    """
    tangent = here.tangent(change, refresh)
    product = here.hessian_times(tangent)
    slope = (here.gradient * change).sum()
    curvature = trees.inner(product, tangent)
    coupling = (product.b * (here.point.b - here.scale_slope)).sum()
    stiffness = here.scale_stiffness
    reduced = jnp.maximum(curvature - coupling**2 / stiffness, 1e-4 * curvature)
    along = jnp.where(reduced > 0, (coupling * here.scale_slope / stiffness - slope) / reduced, 0)
    outward = -(here.scale_slope + coupling * along) / stiffness
    direction = jax.tree.map(lambda t, p: along * t + outward * p, tangent, here.point)

    length, shift = _search(here, direction, along * slope + outward * here.scale_slope, wanted & ~refresh)
    there, _ = here.moved(direction, length, shift)
    point = trees.where(length > 0, there.point, here.point)
    point = point._replace(b=jnp.where(refresh, tangent.b, point.b))
    along, outward = (jnp.where(length > 0, length * part, 0) for part in (along, outward))
    return Move(point, shift.steepness, along, 1 + outward)


def _search(here: Position, direction: Point, first_slope: Scalar, wanted: Array) -> tuple[Scalar, Shift]:
    """Bracket the least cost by its slope alone, since float32 cannot resolve the cost's last changes."""
    longest = 0.9 * here.problem.noise.longest_step(*here.point[:2], *direction[:2])

    def attempt(search: _Search) -> _Search:
        there, shift = here.moved(direction, search.trial)
        slope = there.slope(direction)
        falling, flat = slope < 0, jnp.abs(slope) <= _FLAT_ENOUGH * -first_slope
        tried = (search.trial, slope)
        below, below_slope = trees.where(falling, tried, (search.below, search.below_slope))
        above, above_slope = trees.where(falling, (search.above, search.above_slope), tried)
        share = jnp.clip(jnp.nan_to_num(below_slope / (below_slope - above_slope), nan=0.5), 0.1, 0.9)
        growth = jnp.where(slope > first_slope, jnp.minimum(first_slope / (first_slope - slope), 4), 4)
        trial = jnp.where(
            jnp.isfinite(above), below + share * (above - below), jnp.minimum(growth * below, longest)
        )
        length, shift = trees.where(
            search.going & (falling | flat), (search.trial, shift), (search.length, search.shift)
        )
        # Where the cost falls for ever, the bound cannot be met, and a long step is proof enough.
        going = search.going & ~flat & (below < jnp.minimum(longest, 16))
        return _Search(trial, below, below_slope, above, above_slope, length, shift, going, search.trials + 1)

    zero = jnp.zeros_like(first_slope)
    stay = Shift(zero, here.point.multiplier, here.steepness)
    going = wanted & (first_slope < 0)
    start = _Search(
        jnp.minimum(1, longest), zero, first_slope, zero + jnp.inf, zero, zero, stay, going, jnp.int32(0)
    )
    end = jax.lax.while_loop(lambda s: loop.any_replicate(s.going) & (s.trials < _TRIALS), attempt, start)
    return end.length, end.shift
