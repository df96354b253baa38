"""The penalised-likelihood problem, and what a method that solves it must provide."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxpet.models import Model
from jaxpet.models.likelihood import count_ratio
from jaxpet.priors import Prior
from jaxpet.solvers import loop
from jaxpet.solvers.em import Image, start_image
from jaxpet.solvers.implicit import constant, with_implicit_derivatives

Scalar = Float[Array, ""]

# As a share of the level. A voxel that reached 0 during a run could hide a line's counts for good.
_FLOOR = 1e-9
# The prior's Hessian reaches twice its diagonal, and momentum is stable for steps up to 4/3 of its inverse.
_CURVATURE_WEIGHT = 1.5


class Problem(eqx.Module):
    """Maximise `log-likelihood - prior` over images of at least 0, with 0 where no line passes.

    `level` is the uniform activity that would account for all counts. It sets every scale.
    """

    model: Model
    counts: Array
    prior: Prior
    sensitivity: Image
    total_counts: Scalar
    level: Scalar

    def __init__(self, model: Model, counts: Array, prior: Prior, sensitivity: Image) -> None:
        self.model, self.counts, self.prior, self.sensitivity = model, counts, prior, sensitivity
        self.total_counts = loop.usable(counts, sensitivity.dtype).sum()
        some_counts = jnp.where(self.total_counts > 0, self.total_counts, 1)
        self.level = start_image(model, some_counts, sensitivity, None).max()

    def start(self, init: Image | None) -> Image:
        return self.feasible(start_image(self.model, self.total_counts, self.sensitivity, init))

    def feasible(self, image: Image) -> Image:
        """The nearest image that a method may visit."""
        return jnp.where(self.sensitivity > 0, jnp.maximum(image, _FLOOR * self.level), 0)

    def with_zeros(self, image: Image) -> Image:
        """0 in place of the floor that `feasible` keeps to."""
        return jnp.where(image <= 2 * _FLOOR * self.level, 0, image)

    def reach(self, image: Image) -> Image:
        """What takes the image's place in EM's step `x / s`, so that a voxel can reach 0 and leave it.

        A background hides the curvature of empty lines, and so allows longer steps there.
        """
        share = self.model.total_background().astype(image.dtype) / jnp.maximum(self.total_counts, 1)
        return image + self.level * (0.05 + 1.5 * jnp.minimum(share, 1))

    def signature(self) -> Float[Array, " 4"]:
        """A few numbers that tell this problem from another."""
        ramp = jnp.linspace(0, 1, self.sensitivity.size, dtype=self.level.dtype).reshape(
            self.sensitivity.shape
        )
        background = self.model.total_background().astype(self.level.dtype)
        return jnp.stack([self.total_counts, self.level, background, self.prior(self.level * ramp)])

    def gradient(self, image: Image) -> Image:
        """The objective's gradient."""
        ratio = count_ratio(loop.usable(self.counts, image.dtype), self.model.mean(image))
        return self.model.backproject(ratio) - self.sensitivity - self.prior.gradient(image)

    def differentiable(self, solution: Image, trusted: Array) -> Image:
        """The solution, with the derivatives that keep the gradient at 0 in the voxels that are not empty."""
        fixed = constant(self)
        scale = preconditioner(fixed.reach(solution), fixed.sensitivity, fixed.prior.curvature(solution))
        # Not every method reaches 0 exactly, so a voxel that one more step would empty counts as empty.
        free = trusted & (solution > 0) & (solution + scale * fixed.gradient(solution) > 0)
        return with_implicit_derivatives(solution, lambda x: -self.gradient(x), jnp.where(free, scale, 0))


def preconditioner(reach: Image, sensitivity: Image, curvature: Image) -> Image:
    """1 over the sum of two curvatures: the likelihood's, `sensitivity / reach`, and the prior's."""
    seen = sensitivity > 0
    return jnp.where(seen, reach / jnp.where(seen, sensitivity + _CURVATURE_WEIGHT * reach * curvature, 1), 0)


class Fit(NamedTuple):
    """What a pass saw of the objective, at no extra projection.

    Attributes:
        objective: Its value, added up over the subsets as the pass reached them.
        opening: Its value at the image that the pass began with, judged from the first subset.
        unexplained: How many bins were left out.
    """

    objective: Scalar
    opening: Scalar
    unexplained: Int[Array, ""]


class Method(eqx.Module):
    """An algorithm for `map_estimate`. Its state is a named tuple of arrays with a field `image`."""

    @abc.abstractmethod
    def begin(
        self, model: Model, counts: Array, prior: Prior, init: Image | None, dtype: jnp.dtype | type
    ) -> tuple[Problem, Any]:
        """The problem, and the state before the first pass."""

    @abc.abstractmethod
    def one_pass(self, problem: Problem, state: Any, number: Int[Array, ""]) -> tuple[Any, Fit]:
        """Use all the data once. `number` counts passes from 0, and goes on after a resume."""

    def restarted(self, fresh: Any, earlier: Any) -> Any:
        """The state to start from after a run on other data, or with another model or prior."""
        return fresh

    @property
    def reaches_maximum(self) -> bool:
        """Whether it converges to the maximum over all images, which implicit derivatives assume."""
        return True
