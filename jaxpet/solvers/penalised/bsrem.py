"""Block sequential regularised EM (Ahn and Fessler, IEEE Trans. Med. Imaging 22, 2003)."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import ArrayLike

from jaxpet.priors.base import parameter
from jaxpet.solvers.iterate import Image, Iterate, Scalar
from jaxpet.solvers.penalised.ordered import OrderedSubsets, safe_sensitivity
from jaxpet.solvers.problem import Count, Problem


class _State(NamedTuple):
    image: Image
    preconditioner: Image


class BSREM(OrderedSubsets):
    """A step along each subset's gradient in turn, of length `step / (1 + decay * passes so far)`.

    Its preconditioner is that of `SVRG`, which allows for the prior, so a strong prior needs no shorter step.

    Args:
        subsets: How many subsets of the views or events to take. By default up to 24, with a step that
            is shortened where they hold too few counts.
        step: The first step. 1 is about that of OSEM.
        decay: How fast the step shrinks. With 0 the run ends in a cycle, as OSEM does.
    """

    decay: Scalar

    def __init__(self, subsets: int | None = None, step: ArrayLike = 1.0, decay: ArrayLike = 0.1) -> None:
        super().__init__(subsets, step)
        self.decay = parameter("decay", decay)

    def init(self, problem: Problem, image: Image) -> _State:
        return _State(problem.feasible(image), jnp.zeros_like(image))

    def begin_pass(self, problem: Problem, state: _State, number: Count) -> _State:
        return _State(state.image, problem.preconditioner(state.image, safe_sensitivity(problem)))

    def subset_step(self, problem: Problem, state: _State, subset: Iterate, number: Count) -> _State:
        image, relaxation = state.image, problem.relaxation if self.subsets is None else 1
        step = (relaxation * self.step / (1 + self.decay * number)).astype(image.dtype)
        change = step * state.preconditioner * problem.gradient(subset)
        change = jnp.clip(change, -image / 2, step * problem.reach(image))
        return state._replace(image=problem.feasible(image + change))
