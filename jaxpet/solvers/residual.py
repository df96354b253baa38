"""How far an image is from the maximum, estimated from full gradients along a run.

Near the maximum the distance is `H^-1 g`, for the Hessian `H` and the gradient `g`. The preconditioner `P`
stands in for `H^-1`, but it suits the directions that converge first. Two gradients measure the curvature
`c` along the move between them, relative to `1 / P`, and what remains is much like that move. So the distance
is about `P g / c`, with the smallest `c` seen of late.
"""

from typing import NamedTuple

import jax.numpy as jnp

from jaxpet._arithmetic import ratio
from jaxpet.solvers.iterate import Image, Scalar
from jaxpet.solvers.problem import Count, Problem

# Below this curvature, still flatter directions hide behind the measured one. Allow for them, up to a limit.
_WELL_CONDITIONED, _MOST_ALLOWANCE = 0.05, 10.0
# Assumed while no move has been measured.
_UNKNOWN_CURVATURE = 1e-3
# The smallest curvature is forgotten at this rate, for rounding makes one up now and then.
_RECOVERY = 1.5
# Where noise hides the curvature, the image may go on at its present speed for this share of the run so far.
_DRIFT = 0.1
# The gradient is a difference of two sums of the sensitivity's size, each good to a few last digits.
_ROUNDING = 4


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
        allowance = jnp.clip(jnp.sqrt(_WELL_CONDITIONED / curvature), 1, _MOST_ALLOWANCE)
        rounding = _ROUNDING * jnp.finfo(image.dtype).eps * problem.sensitivity
        resolved = gradient - jnp.clip(gradient, -rounding, rounding)
        newton_step = jnp.maximum(scale * resolved / curvature, -image)
        drift = move * (_DRIFT * passes / jnp.maximum(passes - self.passes, 1)).astype(image.dtype)
        value = jnp.maximum(allowance * _size(problem, image, newton_step), _size(problem, image, drift))
        return Residual(value, image, gradient, lowest, passes)


def _size(problem: Problem, image: Image, change: Image) -> Scalar:
    """The root mean square of a change over the object, as a share of the object's typical activity.

    Square roots keep a hot spot from setting that scale. Air and poorly seen voxels count for less.
    """
    image, change = (jnp.where(problem.sensitivity > 0, x / problem.level, 0) for x in (image, change))
    # A scan without counts has an empty maximum, which is no unit for anything.
    image = jnp.where(problem.survey.total_counts > 0, image, problem.sensitivity > 0)
    typical = ratio(image.sum(), jnp.sqrt(image).sum()) ** 2
    voxels = ratio(image.sum(), typical)
    seen = ratio(problem.sensitivity, ratio((problem.sensitivity * image).sum(), image.sum()))
    weighted = ratio(2 * image, image + typical / 2) * ratio(change, typical)
    return jnp.sqrt(ratio((seen * weighted**2).sum(), voxels))
