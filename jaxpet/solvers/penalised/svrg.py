"""Stochastic variance-reduced gradients (Johnson and Zhang, NeurIPS 2013), with momentum."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int

from jaxpet.models import Model
from jaxpet.priors import Prior
from jaxpet.solvers import loop
from jaxpet.solvers.em import Image
from jaxpet.solvers.penalised.problem import Fit, Problem, Scalar, preconditioner
from jaxpet.solvers.penalised.subsets import Images, SubsetMethod, safe_sensitivity, sweep

# How many steps the momentum remembers, in the first pass and later.
_FIRST_MEMORY = 6.0
_MEMORY = 10.0
# Of the total counts. An objective that falls by more than this is not worth going on from.
_RUINOUS_LOSS = 0.01
# The pace multiplies the memory, and below 1 the step too.
_LEAST_PACE, _MOST_PACE = 1e-4, 2.0


class _State(NamedTuple):
    """`corrections` holds each subset's `A_q.T(counts / mean)` at `anchor`, the last full gradient's image.

    Before that it holds the subsets' sensitivities, which makes a step one of plain ordered subsets.
    """

    image: Image
    velocity: Image
    corrections: Images
    safe_sensitivity: Image
    anchor: Image
    anchor_gradient: Image
    anchor_objective: Scalar
    pace: Scalar
    updates_left: Int[Array, ""]


class SVRG(SubsetMethod):
    """The default method of `map_estimate`. It needs no tuning.

    One pass of ordered subsets comes first, unless there is an `init`. Then every third pass finds the full
    gradient, and the two between take a step for each subset, corrected by that gradient. Where the objective
    then gains too little, step and momentum shrink; if it falls far, the two passes are undone.

    Args:
        subsets: How many subsets of the views or events to take, each of which stores an image. By default
            up to 24.
        step: A factor on the step.
    """

    def __init__(self, subsets: int | None = None, step: ArrayLike = 1.0) -> None:
        super().__init__(subsets, step)

    def begin(
        self, model: Model, counts: Array, prior: Prior, init: Image | None, dtype: jnp.dtype | type
    ) -> tuple[Problem, _State]:
        problem, parts = self.split(model, counts, prior, dtype)
        image, zeros = problem.start(init), jnp.zeros_like(problem.sensitivity)
        unknown, one, updates = jnp.array(-jnp.inf, dtype), jnp.ones((), dtype), jnp.int32(init is None)
        return problem, _State(
            image, zeros, parts, safe_sensitivity(parts), image, zeros, unknown, one, updates
        )

    def one_pass(self, problem: Problem, state: _State, number: Int[Array, ""]) -> tuple[_State, Fit]:
        prior, count, dtype = problem.prior, len(state.corrections), state.image.dtype
        moving = state.updates_left > 0
        any_moving = loop.any_replicate(moving)
        memory = jnp.maximum(1, state.pace * jnp.where(number == 0, _FIRST_MEMORY, _MEMORY))
        momentum = jnp.where(moving, 1 - 1 / memory, 0)
        steadiness = _steadiness(problem, count)
        step = self.step.astype(dtype) * jnp.minimum(1, state.pace)
        scale = step * preconditioner(
            steadiness * problem.reach(state.image), state.safe_sensitivity, prior.curvature(state.image)
        )
        limit = jnp.sqrt(jnp.minimum(1, state.pace) * steadiness)
        # A line with counts but almost no mean at the anchor would drive its voxels up at every step.
        most_rise = jnp.where(number == 0, jnp.inf, max(0.25, 2 / count) * problem.reach(state.anchor))
        full_gradient = state.corrections.sum(axis=0) - problem.sensitivity

        def ahead(image: Image, velocity: Image) -> Image:
            return problem.feasible(jnp.maximum(image + momentum * velocity, image / 2))

        def update(carry: tuple[Image, Image, Images], q: Int[Array, ""], correction: Image) -> tuple:
            image, velocity, corrections = carry
            stored = corrections[q]

            def moved() -> tuple[Image, Image]:
                gradient = (
                    full_gradient + count * (correction - stored) - prior.gradient(ahead(image, velocity))
                )
                # The likelihood's curvature changes with the image, so one step may only halve or double it.
                low, high = -image / 2, jnp.minimum(problem.reach(image), most_rise)
                change = jnp.clip(momentum * velocity + scale * gradient, limit * low, limit * high)
                new = problem.feasible(image + change)
                return jnp.where(moving, new, image), jnp.where(moving, change, velocity)

            image, velocity = jax.lax.cond(any_moving, moved, lambda: (image, velocity))
            return image, velocity, corrections.at[q].set(jnp.where(moving, stored, correction))

        (image, velocity, corrections), fit = sweep(
            problem, count, number, state[:3], lambda carry: ahead(*carry[:2]), update
        )
        state = _State(image, velocity, corrections, *state[3:])._replace(updates_left=state.updates_left - 1)
        new = jax.lax.cond(moving, lambda: state, lambda: _anchored(problem, state, fit.objective, number))
        return new, fit


def _steadiness(problem: Problem, count: int) -> Scalar:
    """From 0 to 1, a factor on the step for scans in which few of a subset's counts pass through a voxel."""
    image = problem.sensitivity
    crossing = problem.total_counts * (max(image.shape) / image.size / count)
    return jnp.where(crossing > 0, crossing / (crossing + _MEMORY), 1)


def _anchored(problem: Problem, state: _State, objective: Scalar, number: Int[Array, ""]) -> _State:
    """The state after a full gradient, which also gave the exact objective."""
    gradient = state.corrections.sum(axis=0) - problem.sensitivity - problem.prior.gradient(state.image)
    move, gain = state.image - state.anchor, objective - state.anchor_objective
    rounding = 100 * jnp.finfo(objective.dtype).eps * (jnp.abs(objective) + problem.total_counts)
    ruined = ~jnp.isfinite(objective) | (gain < -rounding - _RUINOUS_LOSS * problem.total_counts)
    # Near the maximum, the trapezoid rule resolves gains that the objective's rounding hides.
    gain = jnp.where(jnp.abs(gain) > rounding, gain, ((state.anchor_gradient + gradient) * move).sum() / 2)
    # A move onto the maximum gains half of what the slope promised, a short one more, and a noisy one less.
    promised = (state.anchor_gradient * move).sum()
    worse = ruined | (gain < 0)
    factor = jnp.select([worse, gain < 0.3 * promised, gain > 0.6 * promised], [0.5, 0.7, 1.25], 1.0)
    image = jnp.where(ruined, state.anchor, state.image)
    # Without the first pass of ordered subsets, the early anchors lie far from the answer and age quickly.
    updates = jnp.where((number == 0) | (number == 2), 1, 2)
    return state._replace(
        image=image,
        velocity=jnp.where(worse, 0, state.velocity),
        anchor=image,
        anchor_gradient=jnp.where(ruined, 0, gradient),
        anchor_objective=jnp.where(ruined, -jnp.inf, objective),
        pace=jnp.clip(state.pace * factor.astype(objective.dtype), _LEAST_PACE, _MOST_PACE),
        updates_left=jnp.where(ruined, 0, updates).astype(jnp.int32),
    )
