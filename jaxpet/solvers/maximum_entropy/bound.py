"""The default bound on the deviance."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxpet._checks import as_float
from jaxpet.solvers import loop
from jaxpet.solvers.em import Image, mlem
from jaxpet.solvers.maximum_entropy.best_fit import rough_fit
from jaxpet.solvers.maximum_entropy.noise import Gaussian, Scalar
from jaxpet.solvers.maximum_entropy.problem import Problem

_FIT_ITERATIONS = 100
# With the fit's sensitivity and its last projection.
DEFAULT_BOUND_PAIRS = _FIT_ITERATIONS + 2
# Below this mean the sum over counts is used, and above it the asymptotic series. They differ by 1e-5 there.
_LARGE_MEAN = 12.0
_LARGEST_COUNT = 44
_SERIES = (863 / 252, 9 / 10, 19 / 60, 1 / 6, 1 / 6, 1)


def expected_deviance(mean: ArrayLike) -> Float[Array, "..."]:
    """The expected deviance of a Poisson bin from its own mean: 0 at 0, 1.16 at most, and 1 in the limit."""
    mean = as_float(mean)
    small = jnp.where((mean > 0) & (mean < _LARGE_MEAN), mean, 1)
    series = jnp.zeros_like(mean)
    for count in range(_LARGEST_COUNT, 0, -1):
        series = (series + count * math.log(count)) * (small * (1 / count))
    summed = 2 * (jnp.exp(-small) * series - small * jnp.log(small))
    asymptotic = jnp.polyval(jnp.array(_SERIES, mean.dtype), 1 / jnp.maximum(mean, _LARGE_MEAN))
    return jnp.where(mean < _LARGE_MEAN, jnp.where(mean > 0, summed, 0), asymptotic)


def default_bound(problem: Problem, progress: bool | None) -> Scalar:
    """The deviance expected of the true image, judged from a rough fit, and never below that fit's own."""
    noise = problem.noise
    if isinstance(noise, Gaussian):
        reached = rough_fit(problem, _FIT_ITERATIONS).deviance
        expected = jnp.full_like(reached, math.prod(problem.model.data_shape))
    else:
        start = problem.flat_start()
        fit = mlem(
            problem.model, noise.counts, _FIT_ITERATIONS, start, record=loop.nothing, progress=progress
        )
        reached, expected = _deviances(problem, fit.image)
    return jax.lax.stop_gradient(jnp.maximum(expected, reached + jnp.sqrt(2 * expected)))


@eqx.filter_jit
def _deviances(problem: Problem, image: Image) -> tuple[Scalar, Scalar]:
    mean = problem.model.mean(image)
    return problem.noise.deviance(mean), expected_deviance(mean).sum()
