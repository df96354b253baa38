"""Gelman's four comparisons, for one image, along EM's iterates and along the maximum-entropy frontier."""

import warnings
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxpet._checks import as_float, check_nonnegative, check_shape, is_traced
from jaxpet.models import EmissionModel
from jaxpet.solvers import Iterate, MaxEntWarning, maxent, mlem
from jaxpet.solvers.iterate import Image
from jaxpet.solvers.maximum_entropy import Problem, relative_entropy


class Comparisons(NamedTuple):
    """How far an estimate is from four things. Each is 0 at best; the last two are None without a true image.

    Attributes:
        from_measure: `relative_entropy(image, measure)`.
        deviance: The deviance of the counts.
        from_truth: `relative_entropy(image, truth)`: infinite if the image is positive where the truth is 0.
        from_true_mean: The relative entropy of the expected counts, against those of the true image.
    """

    from_measure: Float[Array, "..."]
    deviance: Float[Array, "..."]
    from_truth: Float[Array, "..."] | None
    from_true_mean: Float[Array, "..."] | None


class Frontier(NamedTuple):
    """The comparisons of the maximum-entropy image at each bound, and the `Status` of each run."""

    comparisons: Comparisons
    status: Int[Array, " bound"]


class _Comparer(eqx.Module):
    problem: Problem
    truth: Image | None
    true_mean: Float[Array, "..."] | None

    @staticmethod
    def of(problem: Problem, truth: ArrayLike | None) -> "_Comparer":
        if truth is None:
            return _Comparer(problem, None, None)
        truth = _checked_image("truth", truth, problem)
        return _Comparer(problem, truth, problem.model.mean(truth))

    def __call__(self, iterate: Iterate) -> Comparisons:
        return self.compare(iterate.image, iterate.mean)

    @eqx.filter_jit
    def compare(self, image: Image, mean: Float[Array, "..."]) -> Comparisons:
        return Comparisons(
            relative_entropy(image, self.problem.measure),
            self.problem.noise.deviance(mean),
            None if self.truth is None else relative_entropy(image, self.truth),
            None if self.true_mean is None else relative_entropy(mean, self.true_mean),
        )


def _checked_image(name: str, image: ArrayLike, problem: Problem) -> Image:
    check_shape(name, image, problem.measure.shape)
    check_nonnegative(name, image, "Activity must be finite and at least 0.")
    return as_float(image).astype(problem.measure.dtype)


def comparisons(
    model: EmissionModel,
    counts: ArrayLike,
    image: ArrayLike,
    truth: ArrayLike | None = None,
    measure: ArrayLike | None = None,
    *,
    sigma: ArrayLike | None = None,
) -> Comparisons:
    """The four columns of Gelman's Table 1 for one image. `measure` and `sigma` are as for `maxent`."""
    problem = Problem.of(model, counts, 0.0, measure, sigma)
    image = _checked_image("image", image, problem)
    return _Comparer.of(problem, truth).compare(image, model.mean(image))


def em_path(
    model: EmissionModel,
    counts: ArrayLike,
    iterations: int = 200,
    truth: ArrayLike | None = None,
    measure: ArrayLike | None = None,
) -> Comparisons:
    """The comparisons of EM's iterates. Entry `k` is iterate `k`, and 0 is the start: the measure."""
    problem = Problem.of(model, counts, 0.0, measure)
    comparer, start = _Comparer.of(problem, truth), problem.flat_start()
    history = mlem(model, counts, iterations, start, record=comparer).history
    first = comparer.compare(start, model.mean(start))
    return jax.tree.map(lambda entry, rest: jnp.concatenate([entry[None], rest]), first, history)


def maxent_frontier(
    model: EmissionModel,
    counts: ArrayLike,
    deviances: ArrayLike,
    truth: ArrayLike | None = None,
    measure: ArrayLike | None = None,
) -> Frontier:
    """The most entropy that any image has at each of these deviances. EM's path cannot cross it."""
    bounds = jnp.asarray(deviances, float)
    if bounds.ndim != 1 or bounds.size == 0:
        raise ValueError(f"`deviances` has shape {bounds.shape}. Give a list of one or more bounds.")
    check_nonnegative("deviances", bounds, "Give finite bounds of at least 0.")
    comparer = _Comparer.of(Problem.of(model, counts, 0.0, measure), truth)

    def at(bound: Float[Array, ""]) -> Frontier:
        result = maxent(model, counts, bound, comparer.problem.measure, progress=False)
        return Frontier(comparer.compare(result.image, model.mean(result.image)), result.status)

    # One bound at a time: the tightest takes far longer than the others, and memory stays that of one run.
    if is_traced(comparer, bounds):
        return jax.lax.map(at, bounds)
    # Eager runs compile only the stages that they need. Their statuses stand in for the warnings.
    with warnings.catch_warnings(action="ignore", category=MaxEntWarning):
        return jax.tree.map(lambda *entries: jnp.stack(entries), *map(at, bounds))
