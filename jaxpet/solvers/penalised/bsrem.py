"""Block sequential regularised EM (Ahn and Fessler, IEEE Trans. Med. Imaging 22, 2003)."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int

from jaxpet.models import Model
from jaxpet.priors import Prior
from jaxpet.priors.base import parameter
from jaxpet.solvers.em import Image
from jaxpet.solvers.penalised.problem import Fit, Problem, Scalar, preconditioner
from jaxpet.solvers.penalised.subsets import Images, SubsetMethod, safe_sensitivity, sweep


class _State(NamedTuple):
    image: Image
    sensitivities: Images


class BSREM(SubsetMethod):
    """A step along each subset's gradient in turn, of length `step / (1 + decay * passes so far)`.

    Its preconditioner is that of `SVRG`, which allows for the prior, so a strong prior needs no shorter step.

    Args:
        subsets: How many subsets of the views or events to take. By default up to 24.
        step: The first step. 1 is about that of OSEM.
        decay: How fast the step shrinks. With 0 the run ends in a cycle, as OSEM does.
    """

    decay: Scalar

    def __init__(self, subsets: int | None = None, step: ArrayLike = 1.0, decay: ArrayLike = 0.1) -> None:
        super().__init__(subsets, step)
        self.decay = parameter("decay", decay)

    def begin(
        self, model: Model, counts: Array, prior: Prior, init: Image | None, dtype: jnp.dtype | type
    ) -> tuple[Problem, _State]:
        problem, sensitivities = self.split(model, counts, prior, dtype)
        return problem, _State(problem.start(init), sensitivities)

    def one_pass(self, problem: Problem, state: _State, number: Int[Array, ""]) -> tuple[_State, Fit]:
        image, sensitivities = state
        count, curvature = len(sensitivities), problem.prior.curvature(image)
        step = (self.step / (1 + self.decay * number)).astype(image.dtype)
        scale = step * preconditioner(problem.reach(image), safe_sensitivity(sensitivities), curvature)

        def update(image: Image, q: Int[Array, ""], correction: Image) -> Image:
            gradient = count * (correction - sensitivities[q]) - problem.prior.gradient(image)
            return problem.feasible(
                image + jnp.clip(scale * gradient, -image / 2, step * problem.reach(image))
            )

        image, fit = sweep(problem, count, number, image, lambda image: image, update)
        return _State(image, sensitivities), fit
