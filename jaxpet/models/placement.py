"""Where a model's values for each bin lie, and how a subset is taken from there."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxpet._checks import as_array
from jaxpet._module import Module
from jaxpet.operators.base import LinearOperator, Shape
from jaxpet.physics.terms import PerBin, Term

Index = int | Int[Array, ""]


class Placement(Module):
    """On one device, in the order of the measurement. `shard` and `stream` give a model another.

    Attributes:
        is_list: Whether subsets count along the operator's own order. That groups similar events, so each
            subset is a stratified sample and stays fast to project.
    """

    is_list: bool = eqx.field(static=True, default=False, repr=False)

    def views(self, operator: Any) -> int:
        return operator.out_shape[operator.view_axis]

    def data_shape(self, operator: Any) -> Shape:
        return operator.out_shape

    def place(self, operator: Any, data: Any) -> Array:
        return as_array(data)

    def collect(self, operator: Any, data: Array) -> Array:
        return data

    def subset(self, operator: Any, index: Index, count: int) -> LinearOperator:
        return operator.take_views(self.subset_views(operator, index, count)[0])

    def subset_of(self, operator: Any, data: PerBin, index: Index, count: int) -> Array:
        axis, (views, exists) = operator.view_axis, self.subset_views(operator, index, count)
        if isinstance(data, Term):
            part = data.on_views(views)
        elif (part := with_rank(as_array(data), len(operator.out_shape))).shape[axis] > 1:
            part = jnp.take(part, views, axis=axis, mode="clip")
        return part if self.views(operator) % count == 0 else without_padding(part, exists, axis)

    def subset_views(
        self, operator: Any, index: Index, count: int
    ) -> tuple[Int[Array, " view"], Bool[Array, " view"]]:
        """The views of a subset, and which of them are more than padding."""
        total = self.views(operator)
        ranks = index + count * jnp.arange(math.ceil(total / count), dtype=jnp.int32)
        views = jnp.minimum(ranks, total - 1)
        return (operator.view_at(views) if self.is_list else views), ranks < total


def without_padding(data: Array, exists: Bool[Array, " view"], axis: int) -> Array:
    """Zeros in the views that do not exist."""
    exists = exists.reshape(-1, *(1,) * (-axis - 1))
    return jnp.where(with_rank(exists, data.ndim), data, jnp.zeros((), data.dtype))


def with_rank(values: Any, rank: int) -> Any:
    """Add leading axes, without moving or reading an array."""
    values = values if isinstance(values, jax.Array) else np.asarray(values)
    return values if values.ndim >= rank else values[(None,) * (rank - values.ndim)]
