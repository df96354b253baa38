"""Maximise the dual with L-BFGS, and with Newton's method where that is not enough."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxpet.solvers import loop
from jaxpet.solvers.em import Image
from jaxpet.solvers.maximum_entropy.conjugate import newton_direction
from jaxpet.solvers.maximum_entropy.noise import Bins, ExactFit, Scalar
from jaxpet.solvers.maximum_entropy.position import Move, Position, advance
from jaxpet.solvers.maximum_entropy.problem import Point, Problem, on_edge

Count = Int[Array, ""]
Flag = Bool[Array, ""]

_MEMORY = 10
_LBFGS_STEPS = 300
_NEWTON_STEPS = 100
_CG_STEPS = 250
# `b < 0` in every voxel proves that the bound cannot be met. This allows for its rounding.
_PROOF = -1e-3


class Verdict(enum.IntEnum):
    OPEN = 0
    SOLVED = 1
    INFEASIBLE = 2


class Budget(NamedTuple):
    """When to stop, and the progress bar to move meanwhile."""

    pairs: Count
    tolerance: Scalar
    bar: Count | None


class Run(NamedTuple):
    """Where the dual solvers stand. The image and the mean belong to the point.

    `amplification` is how much the point has been scaled up since `b` was computed.
    """

    point: Point
    steepness: Scalar
    amplification: Scalar
    image: Image
    mean: Bins
    verdict: Count
    pairs: Count
    iterations: Count


@eqx.filter_jit
def lbfgs(problem: Problem, verdict: Count, pairs: Count, budget: Budget) -> Run:
    """Start from the best multiple of the measure. Only replicates with an open `verdict` move."""
    mean = problem.noise.best_total(problem.flat) * problem.flat + problem.noise.background
    point, steepness = on_edge(problem, Point.of(problem, mean, 1 / problem.unit))
    # Newton's step from the cone's tip, but no longer than changes any voxel by a factor of e.
    slope = (problem.measure * point.b).sum()
    reach = jnp.where(problem.measure > 0, jnp.abs(point.b), 0).max()
    scale = jnp.minimum(jnp.abs(slope) / (problem.measure * (point.b - slope) ** 2).sum(), 1 / reach)
    point, steepness = on_edge(
        problem, jax.tree.map(lambda part: jnp.where(scale > 0, scale, 1) * part, point)
    )
    # The point's back projection and the last image's projection make one more pair.
    start = Run(
        point, steepness, jnp.ones_like(steepness), problem.measure, mean, verdict, pairs + 1, jnp.int32(0)
    )

    import optax  # Slow to import.

    optimiser: Any = optax.scale_by_lbfgs(_MEMORY)

    def propose(here: Position, memory: Any, along: Scalar, _: Flag, __: Count) -> tuple[Bins, Any, Count]:
        # Optax has no preconditioner, so it is shown each step in variables that make the diagonal uniform.
        state, gradient, change = memory
        spread, step = jnp.sqrt(here.variance), along * change
        curved = (step * (here.gradient - gradient)).sum() > 0
        state = state._replace(params=jnp.zeros_like(step), updates=gradient / spread)
        change, state = optimiser.update(here.gradient / spread, state, step * spread)
        change = jnp.where(curved, change, here.gradient / spread) / -spread
        weights = jnp.where(curved, state.weights_memory, 0)
        state = state._replace(params=None, updates=None, weights_memory=weights)
        return change, (state, here.gradient, change), jnp.int32(0)

    zeros = jnp.zeros_like(mean)
    state = optimiser.init(zeros)._replace(params=None, updates=None)
    state = state._replace(weights_memory=state.weights_memory.astype(mean.dtype))
    return _descend(problem, start, propose, (state, zeros, zeros), budget, _LBFGS_STEPS)


@eqx.filter_jit
def newton(problem: Problem, run: Run, budget: Budget) -> Run:
    """Go on from `run`, with directions from conjugate gradients."""

    def propose(here: Position, _: None, __: Scalar, wanted: Flag, spare: Count) -> tuple[Bins, None, Count]:
        change, steps = newton_direction(here, wanted, jnp.minimum(spare, _CG_STEPS), budget.bar)
        return change, None, steps

    return _descend(problem, run, propose, None, budget, _NEWTON_STEPS)


def _descend(
    problem: Problem,
    start: Run,
    propose: Callable[[Position, Any, Scalar, Flag, Count], tuple[Bins, Any, Count]],
    memory: Any,
    budget: Budget,
    steps: int,
) -> Run:
    """Alternate a projection, which judges the point, with a back projection, which moves it."""

    # Scaling the point scales the rounding errors in `b` too. Beyond this, `b` is computed afresh.
    trusted = jnp.maximum(budget.tolerance / (30 * jnp.finfo(start.steepness.dtype).eps), 10)

    def step(state: _Descent) -> _Descent:
        run, memory, along, failures, going = state
        here = Position(problem, run.point, run.steepness)
        stale = going & (run.amplification > trusted)
        verdict = jnp.where(going & ~stale, _verdict(here, budget.tolerance), run.verdict)
        going &= (verdict == Verdict.OPEN) & (run.pairs < budget.pairs) & (failures < 2)
        going &= run.iterations < start.iterations + steps
        change, memory, spent = propose(here, memory, along, going & ~stale, budget.pairs - run.pairs - 1)
        point, steepness, along, scale = jax.lax.cond(
            loop.any_replicate(going),
            lambda: advance(here, change, going, going & stale),
            lambda: Move(run.point, run.steepness, along, jnp.ones_like(along)),
        )
        if budget.bar is not None:
            loop.advance(budget.bar)
        amplification = jnp.where(going & stale, 1, jnp.maximum(run.amplification * jnp.abs(scale), 1))
        image, mean = here.total * here.shares, here.total * here.projection + problem.noise.background
        pairs = run.pairs + jnp.where(going, 1 + spent, 0)
        run = Run(point, steepness, amplification, image, mean, verdict, pairs, run.iterations + going)
        return _Descent(run, memory, along, jnp.where((along == 0) & ~stale, failures + 1, 0), going)

    state = _Descent(
        start, memory, jnp.zeros_like(start.steepness), jnp.int32(0), start.verdict == Verdict.OPEN
    )
    return jax.lax.while_loop(lambda state: loop.any_replicate(state.going), step, state).run


class _Descent(NamedTuple):
    run: Run
    memory: Any
    along: Scalar
    failures: Count
    going: Flag


def _verdict(here: Position, tolerance: Scalar) -> Count:
    noise, multiplier = here.problem.noise, here.point.multiplier
    # How far the image's expected counts are from those that the point implies, as a deviance.
    misfit = ((here.total * here.gradient) ** 2 / here.variance).sum()
    if isinstance(noise, ExactFit):
        solved = misfit <= (tolerance / 100) ** 2 * here.steepness
    else:
        # To second order, the image's squared relative error is at most multiplier * misfit / (4 total).
        # That vanishes at the cone's tip too, so the point's scale and the deviance are also tested.
        excess = misfit - 2 * here.total * here.scale_slope / multiplier
        solved = (
            (multiplier * misfit <= 2 * tolerance**2 * here.total)
            & (here.scale_slope**2 <= tolerance**2 * here.scale_curvature)
            & (jnp.abs(excess) <= tolerance * noise.bound)
        )
    infeasible = jnp.where(here.problem.measure > 0, here.point.b, -jnp.inf).max() < _PROOF
    return jnp.where(solved, Verdict.SOLVED, jnp.where(infeasible, Verdict.INFEASIBLE, Verdict.OPEN)).astype(
        jnp.int32
    )
