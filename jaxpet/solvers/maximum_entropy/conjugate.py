"""Newton's direction for the dual, by conjugate gradients."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxpet.solvers import loop, trees
from jaxpet.solvers.maximum_entropy.noise import Bins, Scalar
from jaxpet.solvers.maximum_entropy.position import Position

# A change of the free bins, and a multiple of the point. The second is redundant, but so soft a direction
# that the iteration would not find it without a coordinate of its own.
_Unknown = tuple[Bins, Scalar]

_REDUCTION = 1e-5


class _State(NamedTuple):
    solution: Bins
    residual: _Unknown
    direction: _Unknown
    size: Scalar
    steps: Int[Array, ""]
    going: Bool[Array, ""]


def newton_direction(
    here: Position, wanted: Bool[Array, ""], limit: Int[Array, ""], bar: Int[Array, ""] | None
) -> tuple[Bins, Int[Array, ""]]:
    """A change of the free bins, and the projection pairs that it took.

    The libraries' solvers would spend a pair on their start, and could not skip finished replicates.
    """
    pull_back = jax.linear_transpose(here.tangent, here.gradient)
    centred = here.point.b - here.scale_slope
    diagonal = (here.total * here.point.multiplier / here.variance, 1 / here.scale_stiffness)

    def hessian_times(unknown: _Unknown) -> _Unknown:
        tangent = here.tangent(unknown[0])
        # Scaling the point leaves the margin at 0, so it acts through `b` alone.
        product = here.hessian_times(tangent._replace(b=tangent.b + unknown[1] * centred))
        return pull_back(product)[0], (product.b * centred).sum()

    def step(state: _State) -> _State:
        product = hessian_times(state.direction)
        curvature = trees.inner(product, state.direction)
        going = state.going & (curvature > 0)
        length = jnp.where(going, state.size / curvature, 0)
        residual = trees.add_scaled(state.residual, -length, product)
        scaled = trees.product(diagonal, residual)
        size = trees.inner(scaled, residual)
        direction = trees.add_scaled(scaled, jnp.where(going, size / state.size, 0), state.direction)
        steps = state.steps + state.going
        if bar is not None:
            loop.advance(bar)
        going &= (size > _REDUCTION * start.size) & (steps < limit)
        return _State(state.solution + length * state.direction[0], residual, direction, size, steps, going)

    downhill = (-here.gradient, -here.scale_slope)
    scaled = trees.product(diagonal, downhill)
    zeros, going = jnp.zeros_like(here.gradient), wanted & (limit > 0)
    start = _State(zeros, downhill, scaled, trees.inner(scaled, downhill), jnp.int32(0), going)
    end = jax.lax.while_loop(lambda state: loop.any_replicate(state.going), step, start)
    return end.solution, end.steps
