"""Stochastic variance-reduced gradients (Johnson and Zhang, NeurIPS 2013), with Nesterov's momentum.

At an anchor image, one pass stores each subset's gradient `g_q(anchor)`. A later step with subset `q` of `n`
then estimates the full gradient as `sum g(anchor) + n (g_q(x) - g_q(anchor))`, whose noise vanishes as the
run converges. The step size and the momentum follow a trust region's rule, applied at each anchor.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxpet._arithmetic import ratio
from jaxpet._control import only_if
from jaxpet.solvers.iterate import Image, Iterate, Scalar
from jaxpet.solvers.penalised.ordered import OrderedSubsets, safe_sensitivity
from jaxpet.solvers.problem import Count, Fit, Problem
from jaxpet.solvers.subsets import counts_through_voxel

# The momentum is `1 - 1 / memory`, where the memory counts steps. The first pass has a shorter one.
_FIRST_MEMORY, _MEMORY = 6.0, 10.0
# The trust multiplies the memory, and below 1 the step size too.
_LEAST_TRUST, _MOST_TRUST = 1e-4, 2.0
# A move onto the maximum gains half of what its slope promised, a short move more, and a noisy one less.
_POOR_GAIN, _GOOD_GAIN = 0.3, 0.6
_AFTER_LOSS, _AFTER_POOR_GAIN, _AFTER_GOOD_GAIN = 0.5, 0.7, 1.25
# A move that loses this much of the objective for each count is rejected.
_REJECTED_LOSS = 0.01
# In units of the float type's precision.
_OBJECTIVE_ROUNDING = 100
# A line with counts but almost no mean at the anchor would drive its voxels up at every step.
_LARGEST_RISE = 0.25


class _State(NamedTuple):
    """`corrections` holds each subset's `backproject(counts / mean)` at the anchor.

    Before the first anchor it holds their sensitivities, which makes a step one of plain ordered subsets.
    A pass with no `passes_to_anchor` left makes the image the new anchor, and does not move it.
    """

    image: Image
    velocity: Image
    corrections: Float[Array, "subset ..."]
    anchor: Image
    anchor_gradient: Image
    anchor_objective: Scalar
    trust: Scalar
    passes_to_anchor: Count
    is_at_anchor: Bool[Array, ""]
    # These hold for one pass.
    data_gradient: Image
    step_size: Image
    momentum: Scalar


class SVRG(OrderedSubsets):
    """The default method of `map_estimate`. It needs no tuning.

    One pass of ordered subsets comes first, unless there is an `init`. Then every third pass finds the full
    gradient, and the two between take a step for each subset, corrected by that gradient. Where the objective
    then gains too little, step and momentum shrink; if it falls far, the two passes are undone.

    Args:
        subsets: How many subsets of the views or events to take, each of which stores an image. By default
            up to 24. The step is shortened where they hold few counts.
        step: A factor on the step.
    """

    def __init__(self, subsets: int | None = None, step: ArrayLike = 1.0) -> None:
        super().__init__(subsets, step)

    def init(self, problem: Problem, image: Image) -> _State:
        image, zeros, one = problem.feasible(image), jnp.zeros_like(image), jnp.ones((), image.dtype)
        return _State(
            image=image,
            velocity=zeros,
            corrections=jnp.broadcast_to(problem.survey.sensitivities, (problem.subsets, *image.shape)),
            anchor=image,
            anchor_gradient=zeros,
            anchor_objective=-jnp.inf * one,
            trust=one,
            passes_to_anchor=jnp.int32(not problem.is_warm),
            is_at_anchor=jnp.array(False),
            data_gradient=zeros,
            step_size=zeros,
            momentum=0 * one,
        )

    def begin_pass(self, problem: Problem, state: _State, number: Count) -> _State:
        memory = jnp.maximum(1, state.trust * jnp.where(number == 0, _FIRST_MEMORY, _MEMORY))
        # Sparse subsets are noisy in the likelihood's part of the step, not in the prior's.
        preconditioner = problem.preconditioner(state.image, safe_sensitivity(problem) / _damping(problem))
        return state._replace(
            data_gradient=state.corrections.sum(axis=0) - problem.sensitivity,
            step_size=self.step.astype(memory.dtype) * jnp.minimum(1, state.trust) * preconditioner,
            momentum=jnp.where(state.passes_to_anchor > 0, 1 - 1 / memory, 0),
        )

    def probe(self, problem: Problem, state: _State) -> Image:
        return problem.feasible(jnp.maximum(state.image + state.momentum * state.velocity, state.image / 2))

    def subset_step(self, problem: Problem, state: _State, subset: Iterate, number: Count) -> _State:
        is_moving, correction = state.passes_to_anchor > 0, subset.correction
        at_anchor = state.corrections[subset.index]

        def move() -> tuple[Image, Image]:
            gradient = state.data_gradient + problem.subsets * (correction - at_anchor)
            gradient -= problem.penalty_gradient(subset.image)
            # The likelihood's curvature changes with the image, so one step may only halve or double it.
            rise = max(_LARGEST_RISE, 2 / problem.subsets) * problem.reach(state.anchor)
            rise = jnp.minimum(problem.reach(state.image), jnp.where(number == 0, jnp.inf, rise))
            limit = jnp.sqrt(jnp.minimum(1, state.trust) * _damping(problem))
            velocity = state.momentum * state.velocity + state.step_size * gradient
            velocity = jnp.clip(velocity, -limit * state.image / 2, limit * rise)
            return problem.feasible(state.image + velocity), velocity

        image, velocity = only_if(is_moving, move, (state.image, state.velocity))
        corrections = state.corrections.at[subset.index].set(jnp.where(is_moving, at_anchor, correction))
        return state._replace(image=image, velocity=velocity, corrections=corrections)

    def end_pass(self, problem: Problem, state: _State, fit: Fit, number: Count) -> _State:
        moved = state._replace(passes_to_anchor=state.passes_to_anchor - 1, is_at_anchor=jnp.array(False))
        # The stored corrections are large and stay as they are, so they are kept out of the branch.
        gradient, moved = (
            state.corrections.sum(axis=0) - problem.sensitivity,
            moved._replace(corrections=None),
        )
        new = jax.lax.cond(
            state.passes_to_anchor > 0,
            lambda: moved,
            lambda: _anchored(problem, moved, gradient, fit, number),
        )
        return new._replace(corrections=state.corrections)

    def own_gradient(self, state: _State) -> tuple[Bool[Array, ""], Image]:
        return state.is_at_anchor, state.anchor_gradient


def _damping(problem: Problem) -> Scalar:
    """From 0 to 1, a factor on the step for scans in which few of a subset's counts pass through a voxel."""
    counts = counts_through_voxel(problem.model, problem.survey.total_counts) / problem.subsets
    return ratio(counts, counts + _MEMORY) + (counts == 0)


def _anchored(problem: Problem, state: _State, data_gradient: Image, fit: Fit, number: Count) -> _State:
    """Accept or reject the move since the last anchor, now that the objective and its gradient are exact."""
    gradient, total = data_gradient - problem.penalty_gradient(state.image), problem.survey.total_counts
    move, gain = state.image - state.anchor, fit.objective - state.anchor_objective
    rounding = _OBJECTIVE_ROUNDING * jnp.finfo(gain.dtype).eps * (jnp.abs(fit.objective) + total)
    rejected = ~jnp.isfinite(fit.objective) | (gain < -rounding - _REJECTED_LOSS * total)
    # Near the maximum, the trapezoid rule resolves gains that the objective's rounding hides.
    gain = jnp.where(jnp.abs(gain) > rounding, gain, ((state.anchor_gradient + gradient) * move).sum() / 2)
    promised, lost = (state.anchor_gradient * move).sum(), rejected | (gain < 0)
    factor = jnp.select(
        [lost, gain < _POOR_GAIN * promised, gain > _GOOD_GAIN * promised],
        [_AFTER_LOSS, _AFTER_POOR_GAIN, _AFTER_GOOD_GAIN],
        1.0,
    )
    image = jnp.where(rejected, state.anchor, state.image)
    # Without the first pass of ordered subsets, the early anchors lie far from the answer and age quickly.
    passes = jnp.where((number == 0) | (number == 2), 1, 2)
    return state._replace(
        image=image,
        velocity=jnp.where(lost, 0, state.velocity),
        anchor=image,
        anchor_gradient=jnp.where(rejected, 0, gradient),
        anchor_objective=jnp.where(rejected, -jnp.inf, fit.objective),
        trust=jnp.clip(state.trust * factor.astype(gain.dtype), _LEAST_TRUST, _MOST_TRUST),
        passes_to_anchor=jnp.where(rejected, 0, passes).astype(jnp.int32),
        is_at_anchor=~rejected,
    )
