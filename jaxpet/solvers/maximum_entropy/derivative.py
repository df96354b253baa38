"""Derivatives of the solution, from the conditions that it meets, so that no iteration is stored."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxpet.solvers import loop
from jaxpet.solvers.em import Image
from jaxpet.solvers.implicit import constant, with_implicit_derivatives
from jaxpet.solvers.maximum_entropy.descent import Count
from jaxpet.solvers.maximum_entropy.noise import Scalar
from jaxpet.solvers.maximum_entropy.problem import Problem
from jaxpet.solvers.maximum_entropy.regimes import Answer, Regime


class _Solution(NamedTuple):
    image: Image
    multiplier: Scalar
    deviance: Scalar


def with_derivatives(problem: Problem, answer: Answer) -> Answer:
    """The answer to `constant(problem)`, as a function of `problem`. Its `unit` stays fixed."""
    problem = eqx.tree_at(lambda problem: problem.unit, problem, constant(problem.unit))
    solution = _Solution(answer.image, answer.multiplier, answer.deviance)
    return answer._replace(**_solution_of(problem, solution, answer.regime)._asdict())


@eqx.filter_custom_jvp
def _solution_of(problem: Problem, solution: _Solution, regime: Count) -> _Solution:
    return solution


@_solution_of.def_jvp
def _linearised(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[_Solution, _Solution]:
    problem, _, regime = primals
    solution = _solution_of(*primals)
    return solution, _change(problem, tangents[0], solution, regime)


def _change(problem: Problem, tangent: Problem, solution: _Solution, regime: Count) -> _Solution:
    """Differentiate `log(x / m) - mean(log(x / m)) = multiplier * g` and `deviance = bound`.

    Here `g` is the log-likelihood's gradient, and means are weighted by `x`. The unknown is `dx / sqrt(x)`,
    which makes the system symmetric and leaves a voxel of 0 at 0.
    """
    slack, active, infeasible, exact = (regime == member for member in Regime)
    image = jnp.where(problem.valid, loop.usable(solution.image, solution.image.dtype), 0)
    positive = image > 0
    root = jnp.where(positive, jnp.sqrt(jnp.where(positive, image, 1)), 0)
    total = image.sum()
    shares = _divide(image, total)

    def at_this_image(problem: Problem) -> tuple[Image, Image, Scalar, Scalar]:
        mean = problem.mean(image)
        score = problem.noise.score(mean)
        # At an exact fit the score is only the solver's error, which the large multiplier would amplify.
        score -= jnp.where(exact, constant(score), 0)
        log_measure = jnp.log(jnp.where(positive, problem.measure, 1))
        return problem.backproject(score), log_measure, problem.noise.deviance(mean), problem.noise.bound

    (gradient, log_measure, _, _), changes = eqx.filter_jvp(at_this_image, (problem,), (tangent,))
    shapes = (image, image, total, total)
    d_gradient, d_log_measure, d_deviance, d_bound = (
        jnp.zeros_like(like) if change is None else change
        for change, like in zip(changes, shapes, strict=True)
    )
    mean = problem.mean(image)
    weights = -jax.jvp(problem.noise.score, (mean,), (jnp.ones_like(mean),))[1]

    def bend(change: Image) -> Image:
        return problem.backproject(weights * problem.project(change))

    def centred(values: Image) -> Image:
        return values - (shares * values).sum()

    bent = bend(image)
    # A finite multiplier stands in for an infinite one, as large as rounding allows.
    ridge = jnp.finfo(image.dtype).eps ** (2 / 3) * (shares * bent).sum()
    softness = jnp.where(active, 1 / jnp.where(active, solution.multiplier * problem.unit, 1), ridge)
    # Maximum likelihood holds a voxel at 0 where the gradient is negative, and ignores the measure.
    held = jnp.where(infeasible, jnp.maximum(-gradient, 0), 0)
    length = jnp.sqrt(jnp.where(total > 0, total, 1))
    flat = root / length
    tilt = jnp.where(infeasible, 0, flat * centred(jnp.log(jnp.where(positive, image, 1)) - log_measure))

    def hessian_times(u: Image) -> Image:
        of_entropy = u - flat * ((flat + tilt) * u).sum() - tilt * (flat * u).sum()
        return softness * of_entropy + held * u + root * bend(root * u)

    # An active bound fixes the step along `tilt`, and the rest is solved for across it.
    normal = jnp.where(active, _divide(tilt, (tilt**2).sum()), 0)

    def across(u: Image) -> Image:
        return u - normal * (tilt * u).sum()

    along = normal * _divide(1, 2 * softness * length) * (d_deviance - d_bound)
    force = root * (d_gradient + jnp.where(infeasible, 0, softness) * centred(d_log_measure))
    u = along + _solve(
        lambda u: across(hessian_times(across(u))) + softness * (u - across(u)),
        jnp.where(slack, 0, across(force - hessian_times(along))),
        softness + held + bent,
    )
    unbalanced = _divide(1, softness) * (normal * (hessian_times(u) - force)).sum() + (flat * u).sum()
    d_multiplier = jnp.where(active, solution.multiplier, 0) * unbalanced / length

    # A slack bound leaves only the scale free, which keeps `x . g` at 0.
    pull = (image * (d_gradient + (gradient - bent) * d_log_measure)).sum()
    d_image = jnp.where(slack, image * (d_log_measure + _divide(pull, (image * bent).sum())), root * u)
    d_deviance = jnp.where(active, d_bound, d_deviance - 2 * (gradient * d_image).sum())
    return _Solution(d_image, d_multiplier, d_deviance)


def _divide(values: Image | float, by: Image) -> Image:
    return values * jnp.where(by > 0, 1 / jnp.where(by > 0, by, 1), 0)


def _solve(product: Callable[[Image], Image], target: Image, diagonal: Image) -> Image:
    """The `u` with `product(u) = target`, as the derivative of that equation's root by its right side."""
    zeros, tolerance = jnp.zeros_like(target), float(jnp.finfo(target.dtype).eps) ** 0.8

    def root(side: Image) -> Image:
        return with_implicit_derivatives(
            zeros, lambda u: product(u) - side, _divide(1, diagonal), tolerance=tolerance
        )

    return jax.jvp(root, (zeros,), (target,))[1]
