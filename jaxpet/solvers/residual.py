"""How far an image is from the maximum, estimated from full gradients along a run.

Near the maximum the distance is `H^-1 g`, for the Hessian `H` and the gradient `g`. The preconditioner `P`
stands in for `H^-1`, but it suits the directions that converge first. Two gradients measure the curvature
`c` along the move between them, relative to `1 / P`, and what remains is much like that move. So the distance
is about `P g / c`, with the smallest `c` seen of late.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxpet._arithmetic import ratio
from jaxpet.operators.rows import materialise
from jaxpet.solvers.iterate import Image, Scalar
from jaxpet.solvers.problem import Count, Problem

# Flatter directions hide behind the measured one, the more so the lower it is and the longer the run.
# These say where the margin for them begins, and where it ends.
_WELL_CONDITIONED, _QUICK_RUN, _MOST_MARGIN = 0.05, 8, 30.0
# Assumed while no move has been measured.
_UNKNOWN_CURVATURE = 1e-3
# The smallest curvature is forgotten at this rate, for rounding makes one up now and then.
_RECOVERY = 1.5
# The gradient is a difference of two sums of the sensitivity's size, each good to a few last digits.
_ROUNDING = 4
# Activity above this multiple of the typical one is a hot spot. It takes a few rounds to find both.
_HOT, _ROUNDS = 3.0, 6
# A voxel is in the object, even if it is cold, where there is activity within this many voxels.
_NEAR = 3
# The weight of a voxel deep in the object, which puts the estimate on the high side.
_FULL_WEIGHT = 1.9


class Residual(NamedTuple):
    """The last estimate, and the image, gradient, curvature and number of passes that it was made from."""

    value: Scalar
    image: Image
    gradient: Image
    curvature: Scalar
    passes: Count

    @classmethod
    def unknown(cls, image: Image) -> "Residual":
        infinity = jnp.full((), jnp.inf, image.dtype)
        return cls(infinity, image, jnp.zeros_like(image), infinity, jnp.int32(0))

    def updated(self, problem: Problem, image: Image, gradient: Image, passes: Count) -> "Residual":
        scale = problem.preconditioner(image)
        move = jnp.where((self.passes > 0) & (scale > 0), image - self.image, 0)
        measured = ratio((move * (self.gradient - gradient)).sum(), (move * ratio(move, scale)).sum())
        lowest = jnp.where(measured > 0, jnp.minimum(measured, _RECOVERY * self.curvature), self.curvature)
        curvature = jnp.minimum(lowest, jnp.where(measured > 0, 1, _UNKNOWN_CURVATURE))
        margin = jnp.maximum(jnp.sqrt(_WELL_CONDITIONED / curvature), (passes / _QUICK_RUN) ** 1.5)
        distance = _relative_size(problem, image, gradient, scale / curvature)
        value = jnp.clip(margin.astype(image.dtype), 1, _MOST_MARGIN) * distance
        return Residual(value, image, gradient, lowest, passes)


def _relative_size(problem: Problem, image: Image, gradient: Image, step: Image) -> Scalar:
    """The root mean square of `step * gradient` over the object, as a share of its typical activity.

    Air and poorly seen voxels count for less.
    """
    sensitivity, step = problem.sensitivity, step / problem.level
    image = jnp.where(sensitivity > 0, image / problem.level, 0)
    # A scan without counts has an empty maximum, which is no unit for anything.
    body = activity = jnp.where(problem.survey.total_counts > 0, image, sensitivity > 0)
    typical = jnp.ones((), image.dtype)
    for _ in range(_ROUNDS):
        typical = ratio(body.sum(), jnp.sqrt(body).sum()) ** 2
        body = jnp.minimum(activity, _HOT * typical)
    # In a hot spot even the gradient's rounding stands for a distance that counts.
    rounding = _ROUNDING * jnp.finfo(image.dtype).eps * sensitivity * ratio(body, activity, 1)
    change = jnp.maximum(step * (gradient - jnp.clip(gradient, -rounding, rounding)), -image)
    nearby, seen = _local_mean(activity), ratio(sensitivity, ratio((sensitivity * body).sum(), body.sum()))
    weighted = _FULL_WEIGHT * ratio(nearby, nearby + typical / 2) * ratio(change, typical)
    return jnp.sqrt(ratio((seen * weighted**2).sum() * typical, body.sum()))


def _local_mean(image: Image) -> Image:
    width = 2 * _NEAR + 1
    for axis in range(image.ndim):
        padded = jnp.pad(image, [(_NEAR * (other == axis),) * 2 for other in range(image.ndim)], "edge")
        total = sum(jax.lax.slice_in_dim(padded, k, k + image.shape[axis], axis=axis) for k in range(width))
        image = materialise(lambda total=total: jnp.divide(total, width))
    return image
