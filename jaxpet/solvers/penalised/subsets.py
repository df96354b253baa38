"""What the methods with ordered subsets share."""

import math
from collections.abc import Callable
from typing import TypeVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from jaxpet._checks import is_traced, whole_number
from jaxpet.models import Model
from jaxpet.models.likelihood import count_ratio
from jaxpet.priors import Prior
from jaxpet.priors.base import parameter
from jaxpet.solvers import loop
from jaxpet.solvers.em import Image
from jaxpet.solvers.penalised.problem import Fit, Method, Problem, Scalar

Carry = TypeVar("Carry")
Images = Float[Array, "subset ..."]

_SUBSETS = 24
_FEWEST_VIEWS = 6
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class SubsetMethod(Method):
    subsets: int | None = eqx.field(static=True)
    step: Scalar

    def __init__(self, subsets: int | None, step: ArrayLike) -> None:
        self.subsets = None if subsets is None else whole_number("subsets", subsets)
        self.step = parameter("step", step)
        if not is_traced(step) and step == 0:
            raise ValueError("`step` must be positive. 1 is about the step of EM.")

    def count(self, model: Model) -> int:
        """The number of subsets: by default up to 24, of 6 views or more, with little padding."""
        views = model.views
        if self.subsets is None:
            most = max(1, min(_SUBSETS, views // _FEWEST_VIEWS))
            return min(range(most, most * 3 // 4, -1), key=lambda n: round(20 * (-views % n) / max(views, 1)))
        return loop.checked_subsets(model, self.subsets)

    def split(
        self, model: Model, counts: Array, prior: Prior, dtype: jnp.dtype | type
    ) -> tuple[Problem, Images]:
        """The problem, and the sensitivity of each subset."""
        count = self.count(model)
        _, parts = loop.scan(
            lambda _, q: (None, model.subset(q, count).sensitivity(dtype)), None, count, None
        )
        return Problem(model, counts, prior, parts.sum(axis=0)), parts


def safe_sensitivity(parts: Images) -> Image:
    """The sensitivity, raised in voxels that a few subsets see far better than the rest do."""
    return jnp.maximum(parts.sum(axis=0), parts.max(axis=0) * (len(parts) / 1.5))


def sweep(
    problem: Problem,
    count: int,
    number: Int[Array, ""],
    carry: Carry,
    image_of: Callable[[Carry], Image],
    update: Callable[[Carry, Int[Array, ""], Image], Carry],
) -> tuple[Carry, Fit]:
    """For each subset `q`, call `update(carry, q, A_q.T(counts / mean))` at `image_of(carry)`.

    Steps of the golden ratio keep consecutive subsets far apart, and each pass has its own order.
    """
    spread = (jnp.arange(count, dtype=jnp.float32) * _GOLDEN_RATIO + 0.37 * number.astype(jnp.float32)) % 1
    ranks = jnp.argsort(jnp.argsort(spread))
    # Every pass opens with subset 0, so that the openings can be compared.
    order = ((ranks - ranks[0]) % count).astype(jnp.int32)

    def step(carry: Carry, place: Int[Array, ""]) -> tuple[Carry, tuple[Array, Array]]:
        image, q = image_of(carry), order[place]
        part = problem.model.subset(q, count)
        counts = loop.usable(problem.model.subset_of(problem.counts, q, count), image.dtype)
        mean = part.mean(image)
        seen = part.log_likelihood(counts, image, mean), loop.count_unexplained(counts, mean)
        return update(carry, q, part.backproject(count_ratio(counts, mean))), seen

    penalty = problem.prior(image_of(carry))
    carry, (fits, unexplained) = loop.scan(step, carry, count, None)
    return carry, Fit(fits.sum() - penalty, count * fits[0] - penalty, unexplained.sum(dtype=jnp.int32))
