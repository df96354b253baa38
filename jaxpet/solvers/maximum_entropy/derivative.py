"""Derivatives of the solution, from the conditions that it meets, so that no iteration is stored.

Let `g` be the log-likelihood's gradient at the image `x`, `F` minus its Hessian, `T = sum(x)`, and `l` be
`log(x / measure)` less its mean, weighted by `x`. An active solution has `l / multiplier = g` and
`deviance = bound`. With `D` for the change that the inputs make at a fixed image, and `w = 1 / multiplier`:

    (w E + F) dx - w l dk = Dg + w centred(D log measure)      dk = d log(multiplier / T)
                   l . dx = (D deviance - D bound) / (2 w)

where `E = diag(1 / x) - (1 1' + 1 l' + l 1') / T` is `T` times the entropy's Hessian. The second row fixes
`dx` along `l`. Across `l` the first is positive definite, and conjugate gradients solve it.

An exact fit and the maximum-likelihood image have only the first row, in the limit of a small `w`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxpet._control import any_replicate
from jaxpet.solvers.implicit import constant, with_implicit_derivatives
from jaxpet.solvers.inputs import zero_invalid
from jaxpet.solvers.iterate import Image, Scalar
from jaxpet.solvers.maximum_entropy.noise import Flag
from jaxpet.solvers.maximum_entropy.problem import Problem
from jaxpet.solvers.maximum_entropy.regimes import Regime, Solution
from jaxpet.solvers.result import Status

# Powers of eps. The small `w`, relative to `F`, biases the result, and amplifies the solver's residual.
_SMALL_WEIGHT, _RESIDUAL = 2 / 3, 0.8
# A limit is off by about twice what doubling changes, and another right side may be a few times worse.
_AGREEMENT = 2e-3
# The image, the multiplier and the deviance.
_Outputs = tuple[Image, Scalar, Scalar]


def with_derivatives(problem: Problem, solution: Solution) -> _Outputs:
    """The outputs of a solution to `constant(problem)`, as functions of `problem`. Its `unit` stays fixed."""
    return _outputs(eqx.tree_at(lambda problem: problem.unit, problem, constant(problem.unit)), solution)


@eqx.filter_custom_jvp
def _outputs(problem: Problem, solution: Solution) -> _Outputs:
    return solution.image, solution.multiplier, solution.deviance


@_outputs.def_jvp
def _outputs_jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[_Outputs, _Outputs]:
    problem, solution = primals
    image, multiplier, _ = outputs = _outputs(problem, solution)
    return outputs, _changes(problem, tangents[0], solution._replace(image=image, multiplier=multiplier))


def _changes(problem: Problem, tangent: Problem, solution: Solution) -> _Outputs:
    slack, active, infeasible, exact = (solution.regime == regime for regime in Regime)
    x = jnp.where(problem.valid, zero_invalid(solution.image, solution.image.dtype), 0)
    mean, per_total = problem.mean(x), _reciprocal(x.sum())
    information = -jax.jvp(problem.noise.score, (mean,), (jnp.ones_like(mean),))[1]

    def fisher_times(dx: Image) -> Image:
        return problem.backproject(information * problem.project(dx))

    def centred(values: Image) -> Image:
        return values - (x * values).sum() * per_total

    fisher_x = fisher_times(x)
    small = jnp.finfo(x.dtype).eps ** _SMALL_WEIGHT * (x * fisher_x).sum() * per_total
    w = jnp.where(active, 1 / jnp.where(active, solution.multiplier * problem.unit, 1), small)

    def at_fixed_image(problem: Problem) -> tuple[Image, Image, Scalar, Scalar]:
        noise, mean = problem.noise, problem.mean(x)
        # The dual's own score is free of the image's error, which a large multiplier would amplify.
        score = noise.score(mean)
        score += constant(jnp.where(active | exact, w * solution.v - score, 0))
        log_measure = jnp.log(jnp.where(x > 0, problem.measure, 1))
        return problem.backproject(score), log_measure, noise.deviance(mean), noise.bound

    values, changes = eqx.filter_jvp(at_fixed_image, (problem,), (tangent,))
    g, log_measure, _, _ = values
    d_g, d_log_measure, d_deviance, d_bound = (
        jnp.zeros_like(value) if d is None else d for value, d in zip(values, changes, strict=True)
    )
    # Maximum likelihood ignores the measure, and holds a voxel at 0 where the gradient is negative.
    log_ratio = jnp.where(infeasible, 0, centred(jnp.log(jnp.where(x > 0, x, 1)) - log_measure))
    barrier = jnp.where(infeasible, jnp.maximum(-g, 0), 0)

    # The unknown is `u = dx / sqrt(x)`, which keeps the system symmetric and leaves a voxel of 0 at 0.
    root = jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), 0)
    right_side = root * (d_g + jnp.where(infeasible, 0, w) * centred(d_log_measure))
    diagonal = w + barrier + fisher_x

    def matrix_times(u: Image, factor: Scalar | int = 1) -> Image:
        dx = root * u
        low_rank = ((1 + log_ratio) * dx.sum() + (log_ratio * dx).sum()) * per_total
        return factor * ((w + barrier) * u - w * root * low_rank) + root * fisher_times(dx)

    def is_at_limit() -> Flag:
        """Whether the response to noise stays the same with `w` and the barrier doubled."""
        noise = jax.random.normal(jax.random.key(0), mean.shape, mean.dtype) * jnp.sqrt(information)
        probe, factors = root * problem.backproject(noise), jnp.array([1, 2], x.dtype)
        responses = jax.lax.map(lambda k: _solve(partial(matrix_times, factor=k), probe, diagonal), factors)
        once, twice = (root * per_total * response for response in responses)
        return ((once - twice) ** 2).sum() <= _AGREEMENT**2 * (once**2).sum()

    sound = jax.lax.cond(any_replicate(exact | infeasible), is_at_limit, lambda: True) | slack | active
    sound &= (solution.status == Status.OK) | (solution.status == Status.INFEASIBLE)

    # The second row fixes the part of `u` along `constraint`, and the first row the part across it.
    constraint = jnp.where(active, root * log_ratio, 0)
    normal = constraint * _reciprocal((constraint**2).sum())

    def across(u: Image) -> Image:
        return u - normal * (constraint * u).sum()

    along = normal * _reciprocal(2 * w) * (d_deviance - d_bound)
    rest = jnp.where(slack, 0, across(right_side - matrix_times(along)))
    u = along + _solve(lambda u: across(matrix_times(across(u))) + w * (u - across(u)), rest, diagonal, sound)
    d_k = (normal * (matrix_times(u) - right_side)).sum() * _reciprocal(w)
    d_multiplier = jnp.where(active, solution.multiplier, 0) * (d_k + (root * u).sum() * per_total)

    # A slack bound leaves only the scale free, which keeps `x . g` at 0.
    d_log_scale = (x * (d_g + (g - fisher_x) * d_log_measure)).sum() * _reciprocal((x * fisher_x).sum())
    dx = jnp.where(slack, x * (d_log_measure + d_log_scale), root * u)
    d_deviance = jnp.select([active & sound, exact & sound], [d_bound, 0], d_deviance - 2 * (g * dx).sum())
    return dx, d_multiplier, d_deviance


def _reciprocal(values: Image) -> Image:
    return jnp.where(values > 0, 1 / jnp.where(values > 0, values, 1), 0)


def _solve(product: Callable[[Image], Image], target: Image, diagonal: Image, sound: Any = True) -> Image:
    """The `u` with `product(u) = target`, as the derivative of that equation's root by its right side."""
    zeros, tolerance = jnp.zeros_like(target), float(jnp.finfo(target.dtype).eps) ** _RESIDUAL
    root = partial(with_implicit_derivatives, zeros, converged=sound, tolerance=tolerance)
    return jax.jvp(lambda b: root(lambda u: product(u) - b, _reciprocal(diagonal)), (zeros,), (target,))[1]
