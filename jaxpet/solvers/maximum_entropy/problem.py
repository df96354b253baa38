"""The maximum-entropy problem, with its Lagrangian and its dual as plain functions."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxpet._checks import all_nonnegative, as_float, check_nonnegative, check_shape, is_traced
from jaxpet._module import Module
from jaxpet.models import EmissionModel
from jaxpet.models.likelihood import kl_terms
from jaxpet.solvers.inputs import checked_counts, inputs_are_valid, working_dtype, zero_invalid
from jaxpet.solvers.iterate import Image, Scalar
from jaxpet.solvers.maximum_entropy.noise import Bins, Count, Flag, Gaussian, Noise, Poisson
from jaxpet.solvers.result import Status, count_unexplained


def relative_entropy(values: ArrayLike, measure: ArrayLike) -> Scalar:
    """`sum(p log(p / m))`, with both arguments scaled to sum to 1: minus Gelman's `S(values | measure)`.

    It is 0 for proportional arguments and for values that are all 0, and infinite if a value is positive
    where the measure is 0.
    """
    check_shape("measure", measure, jnp.shape(values))
    for name, array in (("values", values), ("measure", measure)):
        check_nonnegative(name, array, "Entropy is defined for finite values of at least 0.")
    return _relative_entropy(as_float(values), as_float(measure))


@jax.jit
def _relative_entropy(values: Float[Array, "..."], measure: Float[Array, "..."]) -> Scalar:
    p, m = _proportions(values), _proportions(measure)
    terms = jnp.where(m > 0, kl_terms(p, jnp.where(m > 0, m, 1)), jnp.where(p > 0, jnp.inf, 0))
    return jnp.where((p == 0).all(), 0, terms.sum())


def _proportions(values: Float[Array, "..."]) -> Float[Array, "..."]:
    total = values.sum()
    return values / jnp.where(total > 0, total, 1)


class Problem(Module):
    """Least `relative_entropy(image, measure)`, subject to a bound on the deviance. See `Problem.of`.

    The solvers work on `unit * image`, so that none of their numbers depends on the model's scale.

    Attributes:
        measure: It sums to 1, and is 0 where the model sees nothing.
        unit: The true counts expected from the measure.
        flat: The projection of the measure. It sums to 1.
    """

    model: EmissionModel
    noise: Noise
    measure: Image
    sensitivity: Image
    unit: Scalar
    flat: Bins
    valid: Flag
    unexplained_bins: Count

    @staticmethod
    def of(
        model: EmissionModel,
        counts: ArrayLike,
        deviance: ArrayLike,
        measure: ArrayLike | None = None,
        sigma: ArrayLike | None = None,
    ) -> "Problem":
        """Check the arguments, which are those of `maxent`, and spend one projection pair on the set-up."""
        if not isinstance(model, EmissionModel):
            raise TypeError(
                f"`model` is a {type(model).__name__}, but maximum entropy needs an `EmissionModel`: its "
                "bound counts the empty bins too. Bin list-mode events, and use `EmissionModel(operator)`."
            )
        check_shape("deviance", deviance, ())
        check_nonnegative("deviance", deviance, "Give a finite bound of at least 0, or None for the default.")
        if measure is not None:
            check_shape("measure", measure, model.operator.in_shape)
            check_nonnegative("measure", measure, "Give finite weights of at least 0; 0 excludes a voxel.")
            measure = as_float(measure)
        if sigma is None:
            counts = checked_counts(model, counts)
        else:
            counts, sigma = _checked_gaussian(model, counts, sigma)
        problem = _set_up(model, counts, jnp.asarray(deviance, float), measure, sigma)
        if measure is not None and not is_traced(problem) and not problem.measure.any():
            raise ValueError("`measure` is 0 in every voxel that the model sees. Make it positive in some.")
        return problem

    @property
    def sound(self) -> Flag:
        """False if the set-up showed that the operator has negative entries."""
        return all_nonnegative(self.flat, self.sensitivity)

    def flat_start(self) -> Image:
        """The multiple of the measure that accounts for all counts, in the model's own units."""
        return self.measure * (jnp.abs(self.noise.counts).sum() / self.unit)

    def with_bound(self, deviance: Scalar) -> "Problem":
        return eqx.tree_at(lambda problem: problem.noise.bound, self, deviance)

    def project(self, image: Image) -> Bins:
        return self.model.project(image / self.unit)

    def backproject(self, values: Bins) -> Image:
        return self.model.backproject(values) / self.unit

    def mean(self, image: Image) -> Bins:
        return self.project(image) + self.noise.background


def _checked_gaussian(model: EmissionModel, counts: ArrayLike, sigma: ArrayLike) -> tuple[Array, Array]:
    counts = as_float(model.placed_counts(counts))
    if jnp.ndim(sigma) > 0:
        # A sharded model's padding holds zeros.
        sigma = model.placed_counts(sigma, "sigma")
        sigma = jnp.where(model.place(np.ones((1,) * sigma.ndim, bool)), sigma, 1)
    if not is_traced(is_finite := jnp.isfinite(counts).all()) and not is_finite:
        raise ValueError("`counts` holds NaN or infinite values. Replace them, and give them a large sigma.")
    if not is_traced(is_positive := _is_positive(jnp.asarray(sigma, float))) and not is_positive:
        raise ValueError("`sigma` must be positive and finite. For an exact fit, pass `deviance=0`.")
    return counts, jnp.asarray(sigma, float)


def _is_positive(values: Array) -> Flag:
    return ((values > 0) & (values < np.inf)).all()


@eqx.filter_jit
def _set_up(
    model: EmissionModel, counts: Array, bound: Scalar, given: Image | None, sigma: Array | None
) -> Problem:
    dtype = working_dtype(counts, given)
    terms = [model.on_bins(term, dtype) for term in (model.factors, model.background)]
    model = eqx.tree_at(lambda model: [model.factors, model.background], model, terms)
    sensitivity = model.sensitivity(dtype)
    measure = jnp.broadcast_to(model.field_of_view(), sensitivity.shape) if given is None else given
    measure = _proportions(jnp.where(sensitivity > 0, zero_invalid(measure, dtype), 0))
    valid = inputs_are_valid(model, bound, given) & (given is None or measure.any())
    flat = model.project(measure)
    unit = jnp.where(measure.any(), flat.sum(), 1)
    background, bound = terms[1], bound.astype(dtype)
    if sigma is None:
        valid &= all_nonnegative(counts)
        mean = flat + jnp.broadcast_to(background, flat.shape)
        noise = Poisson(jnp.where(mean > 0, zero_invalid(counts, dtype), 0), background, bound)
        unexplained = count_unexplained(counts, mean)
    else:
        valid &= jnp.isfinite(counts).all() & _is_positive(sigma)
        noise = Gaussian(counts.astype(dtype), background, bound, sigma.astype(dtype))
        unexplained = jnp.int32(0)
    return Problem(model, noise, measure, sensitivity / unit, unit, flat / unit, valid, unexplained)


# The status of a stage that has work left.
UNFINISHED = Status.ITERATION_LIMIT


class Limits(NamedTuple):
    """When to stop, and the progress bar to move meanwhile. `pairs` counts from the start of the run."""

    pairs: Count
    tolerance: Scalar
    bar: Count | None

    def allow(self, state: Any) -> Flag:
        return (state.status == UNFINISHED) & (state.pairs < self.pairs)


def lagrangian(problem: Problem, image: ArrayLike, multiplier: ArrayLike) -> Scalar:
    """`relative_entropy(image, measure) + multiplier * (deviance - bound) / (2 sum(image))`.

    Dividing by the sum makes it convex in `image / sum(image)` and `1 / sum(image)`.
    """
    image = as_float(image)
    excess = problem.noise.deviance(problem.model.mean(image)) - problem.noise.bound
    return relative_entropy(image, problem.measure) + multiplier * excess / (2 * image.sum())


def optimality(problem: Problem, image: ArrayLike, multiplier: ArrayLike) -> tuple[Image, Scalar]:
    """The conditions that an active solution meets: both results are 0 there.

    They are the Lagrangian's derivative by the logarithm of each voxel, and the deviance less its bound.
    """
    image = as_float(image)
    gradient = jax.grad(lagrangian, argnums=1)(problem, image, multiplier)
    return image * gradient, problem.noise.deviance(problem.model.mean(image)) - problem.noise.bound


class Point(NamedTuple):
    """Dual variables, or a direction among them. `b` is `problem.backproject(v)`."""

    v: Bins
    multiplier: Scalar
    b: Image

    @staticmethod
    def of(problem: Problem, mean: Bins, multiplier: ArrayLike) -> "Point":
        """The point that belongs to these expected counts and this multiplier of the Lagrangian."""
        multiplier = problem.unit * multiplier
        v = multiplier * problem.noise.score(mean)
        return Point(v, multiplier, problem.backproject(v))


def dual(problem: Problem, point: Point, weight: ArrayLike = 0.0) -> Scalar:
    """`weight * margin - log(sum(measure * exp(b)))`: the Lagrangian's least value over images.

    At any point whose margin is 0 (see `on_edge`), it is a lower bound on the solution's relative entropy.
    `weight` is the multiplier of that constraint.
    """
    top = jax.lax.stop_gradient(jnp.where(problem.measure > 0, point.b, -jnp.inf).max())
    terms = problem.measure * jnp.exp(jnp.where(problem.measure > 0, point.b - top, 0))
    return problem.noise.margin(point.v, point.multiplier) * weight - top - jnp.log(terms.sum())


def on_edge(problem: Problem, point: Point) -> tuple[Point, Scalar]:
    """The point shifted until its margin is 0, and how steeply the margin falls there (or NaN)."""
    amount, multiplier, margin_slope = problem.noise.shift(point.v, point.multiplier)
    return Point(point.v - amount, multiplier, point.b - amount * problem.sensitivity), margin_slope
