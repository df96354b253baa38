"""What the penalised methods with ordered subsets share."""

import math

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int

from jaxpet._checks import is_traced, whole_number
from jaxpet.priors.base import parameter
from jaxpet.solvers.iterate import Image, Scalar
from jaxpet.solvers.problem import Count, Method, Problem

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
# How far each pass turns the sequence of the golden ratio, so that it has an order of its own.
_TURN = 0.37
# A subset may see a voxel this much better than the average one does, before its step there is shortened.
_IMBALANCE = 1.5


class OrderedSubsets(Method):
    step: Scalar

    def __init__(self, subsets: int | None, step: ArrayLike) -> None:
        self.subsets = None if subsets is None else whole_number("subsets", subsets)
        self.step = parameter("step", step)
        if not is_traced(step) and step == 0:
            raise ValueError("`step` must be positive. 1 is about the step of EM.")

    def order(self, count: int, number: Count) -> Int[Array, " subset"]:
        """Steps of the golden ratio keep consecutive subsets far apart."""
        spread = (
            jnp.arange(count, dtype=jnp.float32) * _GOLDEN_RATIO + _TURN * number.astype(jnp.float32)
        ) % 1
        ranks = jnp.argsort(jnp.argsort(spread))
        return ((ranks - ranks[0]) % count).astype(jnp.int32)


def safe_sensitivity(problem: Problem) -> Image:
    """The sensitivity, raised in voxels that a few subsets see far better than the rest do."""
    best = problem.survey.sensitivities.max(axis=0)
    return jnp.maximum(problem.sensitivity, best * (problem.subsets / _IMBALANCE))
