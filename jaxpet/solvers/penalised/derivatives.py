"""Derivatives of the maximum of a penalised likelihood, from the condition that its gradient is 0."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp

from jaxpet.priors import Prior
from jaxpet.solvers.driver import Inputs, drive, pose
from jaxpet.solvers.implicit import constant, with_implicit_derivatives
from jaxpet.solvers.iterate import Image
from jaxpet.solvers.penalised.svrg import SVRG
from jaxpet.solvers.result import Reconstruction, has_no_image

MOST_PASSES = 1000
# A derivative depends on which voxels are empty, and on the prior's curvature. Both settle after the image.
_TOLERANCES = {"float32": 1e-4, "float64": 1e-7}
# An image further than this from the maximum, relative to its length, has no claim to its derivatives.
_FURTHEST = 0.01
# Where rounding keeps the run from its tolerance, this is near enough.
_LARGEST_RESIDUAL = 1e-3


def with_derivatives(inputs: Inputs, prior: Prior, result: Reconstruction) -> Image:
    """The result's image. Only when it is differentiated does the run go on, to a finer tolerance."""
    maximum = eqx.filter_closure_convert(lambda: _maximum(inputs, prior, result))
    return _standing_for(maximum, result.image)


def _maximum(inputs: Inputs, prior: Prior, result: Reconstruction) -> Image:
    def refine() -> tuple[Image, Any, Reconstruction]:
        warm = inputs._replace(start=result.image, earlier=None, record=None, stop=None)
        tolerance = jnp.where(has_image, _TOLERANCES[inputs.dtype.name], jnp.inf).astype(inputs.dtype)
        refined, run, _ = drive(warm, SVRG(), MOST_PASSES, None, False, prior=prior, tolerance=tolerance)
        return run.state.image, run.residual, refined

    has_image, problem = ~has_no_image(result.status), pose(inputs, SVRG(1), prior)
    (unseen, residual, refined), fixed = constant(eqx.filter_closure_convert(refine))(), constant(problem)
    solution = jnp.where(has_image, jnp.where(fixed.sensitivity > 0, refined.image, unseen), 0)
    scale = fixed.preconditioner(solution)
    # A voxel that one more step would empty counts as empty, and stays so.
    free = has_image & (solution > 0) & (solution + scale * fixed.gradient(fixed.at(solution)) > 0)
    distance, length = (
        jnp.linalg.norm(x.ravel() / fixed.level) for x in (refined.image - result.image, solution)
    )
    solution = with_implicit_derivatives(
        solution,
        lambda image: -problem.gradient(problem.at(image)),
        jnp.where(free, scale, 0),
        converged=(residual.value <= _LARGEST_RESIDUAL) & (distance <= _FURTHEST * length),
    )
    return jnp.where(fixed.sensitivity > 0, solution, 0)


@eqx.filter_custom_jvp
def _standing_for(_maximum: Callable[[], Image], image: Image) -> Image:
    return image


@_standing_for.def_jvp
def _standing_for_jvp(primals: tuple[Any, Image], tangents: tuple[Any, Any]) -> tuple[Image, Image]:
    _, change = eqx.filter_jvp(lambda maximum: maximum(), primals[:1], tangents[:1])
    return _standing_for(*primals), jnp.zeros_like(primals[1]) if change is None else change
