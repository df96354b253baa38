"""A few numbers that tell one run's inputs from another's by what they do, however they are stored."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxpet.solvers.iterate import Image, Iterate
from jaxpet.solvers.problem import Problem

Signature = Float[Array, "part 3"]

# Far above the rounding of another machine or version, and below any change that would show in an image.
_TOLERANCE = 5e-5


@eqx.filter_jit
def signature_of(problem: Problem, *others: Array) -> Signature:
    """The totals, the sensitivity, the gradients of one subset and of the prior at a probe, and `others`."""
    survey = problem.survey
    probe = problem.level * (1.5 + _noise(problem.sensitivity, 1))
    subset = problem.subset_at(probe, jnp.zeros(1, jnp.int32), jnp.int32(0))
    images = problem.sensitivity, subset.correction, *(problem.penalty_gradient(n * probe) for n in (1, 100))
    return jnp.stack(
        [sketch(part) for part in (survey.total_counts, survey.total_background, *images, *others)]
    )


@eqx.filter_jit
def full_signature(problem: Problem, *others: Array) -> Signature:
    """Also each subset's factors and background where it has counts, which takes a sweep through the data."""
    order, blank = jnp.arange(problem.subsets, dtype=jnp.int32), jnp.zeros_like(problem.sensitivity)

    def sums(part: Iterate) -> list[Array]:
        terms = part.model.factors, part.model.background
        return [(part.counts * part.model.on_bins(term, blank.dtype)).sum() for term in terms]

    of_subsets = jax.lax.map(lambda place: problem.subset_at(blank, order, place).total(sums), order)
    return signature_of(problem, *of_subsets, *others)


def agree(first: Signature, second: Signature) -> Bool[Array, ""]:
    """Whether two signatures differ by no more than rounding."""
    if first.shape != second.shape:
        return jnp.array(False)
    return (jnp.abs(first - second) <= _TOLERANCE * first[:, :1]).all()


def sketch(values: Array) -> Float[Array, " 3"]:
    """The length, and two projections on noise. Any change moves those by about its own length."""
    values = jnp.asarray(values, jnp.float32)
    largest = jnp.abs(values).max()
    values /= jnp.where(largest > 0, largest, 1)
    return largest * jnp.stack(
        [jnp.sqrt((values**2).sum()), *((values * _noise(values, n)).sum() for n in (2, 3))]
    )


def _noise(like: Image, seed: int) -> Image:
    """Values from -1 to 1 by an integer hash. `jax.random` does not promise its numbers across versions."""
    bits = jnp.arange(like.size, dtype=jnp.uint32) + jnp.uint32(seed << 28)
    for _ in range(3):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(0x2C1B3C6D)
    return ((bits >> 8).astype(like.dtype) * 2.0**-23 - 1).reshape(like.shape)
