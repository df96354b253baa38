"""The quadratic, Huber, total variation and relative difference priors."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool

from jaxpet._checks import is_traced
from jaxpet.geometry import ImageGrid
from jaxpet.priors.base import Image, Scalar, parameter
from jaxpet.priors.pairwise import PairwisePrior


class Quadratic(PairwisePrior):
    """The potential `(a - b)^2 / 2`. `PairwisePrior` describes the sum and the arguments."""

    def potential(self, a: Image, b: Image) -> Image:
        return (a - b) ** 2 / 2

    def stiffness(self, a: Image, b: Image) -> Image:
        return jnp.ones_like(a)


class Huber(PairwisePrior):
    """The potential `(a - b)^2 / 2` up to a difference of `delta`, and its tangent beyond.

    `delta` is positive, in the image's unit. `PairwisePrior` describes the sum and the other arguments.
    """

    delta: Scalar

    def __init__(
        self, grid: ImageGrid, beta: ArrayLike = 1.0, *, delta: ArrayLike, kappa: ArrayLike | None = None
    ) -> None:
        super().__init__(grid, beta, kappa)
        self.delta = _positive("delta", delta)

    def potential(self, a: Image, b: Image) -> Image:
        slope = self.slope(a, b)
        return slope * (a - b - slope / 2)

    def slope(self, a: Image, b: Image) -> Image:
        return jnp.clip(a - b, -self.delta, self.delta)

    def stiffness(self, a: Image, b: Image) -> Image:
        return self.delta / jnp.maximum(jnp.abs(a - b), self.delta)

    def is_valid(self) -> Bool[Array, ""]:
        return super().is_valid() & (self.delta > 0)


class TotalVariation(PairwisePrior):
    """The potential `sqrt((a - b)^2 + epsilon^2) - epsilon`: total variation with its corner rounded.

    The diagonal neighbours make it nearly independent of an edge's direction. `epsilon` is positive, in the
    image's unit; a smaller one needs more passes. `PairwisePrior` describes the sum and the other arguments.
    """

    epsilon: Scalar

    def __init__(
        self, grid: ImageGrid, beta: ArrayLike = 1.0, *, epsilon: ArrayLike, kappa: ArrayLike | None = None
    ) -> None:
        super().__init__(grid, beta, kappa)
        self.epsilon = _positive("epsilon", epsilon)

    def potential(self, a: Image, b: Image) -> Image:
        square = _ratio(a - b, self.epsilon) ** 2
        return self.epsilon * square / (1 + jnp.sqrt(1 + square))

    def slope(self, a: Image, b: Image) -> Image:
        difference = _ratio(a - b, self.epsilon)
        return difference * jax.lax.rsqrt(1 + difference**2)

    def stiffness(self, a: Image, b: Image) -> Image:
        return jax.lax.rsqrt(1 + _ratio(a - b, self.epsilon) ** 2) / self.epsilon

    def is_valid(self) -> Bool[Array, ""]:
        return super().is_valid() & (self.epsilon > 0)


class RelativeDifference(PairwisePrior):
    """The potential `(a - b)^2 / (a + b + gamma |a - b| + epsilon)`, as in the PETRIC challenge.

    It is from Nuyts et al., IEEE Trans. Nucl. Sci. 49, 2002. `PairwisePrior` describes the sum.

    Args:
        grid: The image's grid.
        beta: The weight, at least 0.
        gamma: How much edges are spared.
        epsilon: Rounds the potential's corner at 0, in the image's unit. PETRIC takes 1e-3 of the maximum of
            an OSEM image. With 0, regions that are nearly empty converge slowly.
        kappa: An image of weights of at least 0. By default 1.
    """

    gamma: Scalar
    epsilon: Scalar

    def __init__(
        self,
        grid: ImageGrid,
        beta: ArrayLike = 1.0,
        gamma: ArrayLike = 2.0,
        epsilon: ArrayLike = 0.0,
        kappa: ArrayLike | None = None,
    ) -> None:
        super().__init__(grid, beta, kappa)
        self.gamma, self.epsilon = parameter("gamma", gamma), parameter("epsilon", epsilon)

    def potential(self, a: Image, b: Image) -> Image:
        return (a - b) * _ratio(a - b, self._denominator(a, b))

    def slope(self, a: Image, b: Image) -> Image:
        relative = _ratio(a - b, self._denominator(a, b))
        return relative * (2 - relative - self.gamma * jnp.abs(relative))

    def stiffness(self, a: Image, b: Image) -> Image:
        denominator = self._denominator(a, b)
        relative = (a - b) / denominator
        return (2 - relative - self.gamma * jnp.abs(relative)) / denominator

    def _denominator(self, a: Image, b: Image) -> Image:
        denominator = a + b + self.gamma * jnp.abs(a - b) + self.epsilon
        # Two empty voxels have no penalty and no slope.
        return jnp.where(denominator > 0, denominator, jnp.inf)


@jax.custom_jvp
def _ratio(top: Array, bottom: Array) -> Array:
    """A division whose derivative does not square the divisor, which underflows in nearly empty voxels."""
    return top / bottom


@_ratio.defjvp
def _ratio_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    ratio = _ratio(*primals)
    return ratio, (tangents[0] - ratio * tangents[1]) / primals[1]


def _positive(name: str, value: ArrayLike) -> Scalar:
    number = parameter(name, value)
    if not is_traced(value) and value == 0:
        raise ValueError(
            f"`{name}` must be positive. Give a difference that is small beside the image's edges."
        )
    return number
