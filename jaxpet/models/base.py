"""What a solver may ask of a model."""

import abc
import math
from typing import Any, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxpet._checks import all_nonnegative, as_array, as_float, check_nonnegative, check_shape
from jaxpet.operators import LinearOperator
from jaxpet.physics.terms import Term


class Model(eqx.Module):
    """Expected counts `factors * operator(image) + background`. It holds no counts."""

    operator: LinearOperator
    factors: Float[Array, "..."]
    background: Float[Array, "..."]

    def mean(self, image: ArrayLike) -> Float[Array, "..."]:
        """The expected counts."""
        trues = self.project(image)
        return trues + _like(self.background, trues)

    def project(self, image: ArrayLike) -> Float[Array, "..."]:
        """The expected counts without the background: the model's linear part."""
        check_shape("image", image, self.operator.in_shape)
        projection = self.operator(image)
        return _like(self.factors, projection) * projection

    def backproject(self, values: ArrayLike) -> Float[Array, "..."]:
        """The adjoint of `project`."""
        check_shape("values", values, self.operator.out_shape)
        values = as_float(values)
        return self.operator.T(_like(self.factors, values) * values)

    @abc.abstractmethod
    def sensitivity(self, dtype: jnp.dtype | type = np.float32) -> Float[Array, "..."]:
        """The expected counts from a unit of activity in each voxel."""

    @abc.abstractmethod
    def log_likelihood(
        self, counts: ArrayLike, image: ArrayLike, mean: Float[Array, "..."] | None = None
    ) -> Float[Array, ""]:
        """The log-likelihood of an image. Passing its `mean` saves the projection."""

    @abc.abstractmethod
    def total_background(self) -> Float[Array, ""]:
        """The expected counts from an empty image."""

    def field_of_view(self) -> Bool[Array, "..."]:
        """Where an image can be reconstructed. It broadcasts to the image's shape."""
        return self.operator.field_of_view()

    def is_valid(self) -> Bool[Array, ""]:
        """Whether the values are usable. Construction cannot check traced ones."""
        terms = (self.factors, self.background)
        return jnp.stack([t.is_valid() if isinstance(t, Term) else all_nonnegative(t) for t in terms]).all()

    @property
    def views(self) -> int:
        """The length of the data axis that subsets split."""
        return self.operator.out_shape[self.operator.view_axis]

    @property
    def data_shape(self) -> tuple[int, ...]:
        """The shape of the counts as they were measured."""
        return self.operator.out_shape

    def place(self, data: Any) -> Array:
        """Counts, or other values for each bin, in the operator's layout. Only `shard` makes that differ."""
        return as_array(data)

    def placed_counts(self, counts: ArrayLike, name: str = "counts") -> Array:
        """`place`, for an array that must have a value for each bin."""
        is_placed = hasattr(counts, "shape") and np.shape(counts) == self.operator.out_shape
        check_shape(name, counts, self.operator.out_shape if is_placed else self.data_shape)
        return self.place(counts)

    def collect(self, data: Array) -> Array:
        """The inverse of `place`."""
        return data

    def subset(self, index: int | Int[Array, ""], count: int) -> Self:
        """The model of views `index::count`, where `index` may be traced.

        All subsets have one shape: a shorter one ends with a view that expects no counts.
        """
        views, _ = self._subset_views(index, count)
        parts = (self.subset_of(self.factors, index, count), self.subset_of(self.background, index, count))
        return eqx.tree_at(
            lambda model: (model.operator, model.factors, model.background),
            self,
            (self.operator.take_views(views), *parts),
        )

    def subset_of(self, data: ArrayLike, index: int | Int[Array, ""], count: int) -> Array:
        """The part of counts, or of anything that broadcasts to them, that matches `subset(index, count)`."""
        axis, (views, exists) = self.operator.view_axis, self._subset_views(index, count)
        if isinstance(data, Term):
            data = data.on_views(views)
        elif (data := _with_rank(jnp.asarray(data), len(self.operator.out_shape))).shape[axis] > 1:
            data = jnp.take(data, views, axis=axis, mode="clip")
        if self.views % count == 0:
            return data
        exists = exists.reshape(-1, *(1,) * (-axis - 1))
        return jnp.where(_with_rank(exists, data.ndim), data, jnp.zeros((), data.dtype))

    def _subset_views(
        self, index: int | Int[Array, ""], count: int
    ) -> tuple[Int[Array, " view"], Bool[Array, " view"]]:
        """The views of a subset, and which of them are more than padding."""
        views = index + count * jnp.arange(math.ceil(self.views / count), dtype=jnp.int32)
        return jnp.minimum(views, self.views - 1), views < self.views


def checked_operator(operator: LinearOperator) -> LinearOperator:
    if not isinstance(operator, LinearOperator):
        raise TypeError(
            f"`operator` is a {type(operator).__name__}, not an operator. "
            "Use `projector(geometry, grid)` or `MatrixOperator(matrix)`."
        )
    return operator


def check_broadcasts(name: str, values: ArrayLike, shape: tuple[int, ...]) -> None:
    given = np.shape(values)
    if len(given) > len(shape) or any(
        n not in (1, m) for n, m in zip(given[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(
            f"`{name}` has shape {given}, which does not broadcast to the data's shape {shape}. "
            "Give one number, or an array from the same geometry."
        )


def per_bin(name: str, values: ArrayLike, shape: tuple[int, ...]) -> Float[Array, "..."]:
    """Check factors or a background, and keep them as small as they were given."""
    check_broadcasts(name, values, shape)
    if isinstance(values, Term):
        return values
    check_nonnegative(name, values, "Give finite values of at least 0; a dead bin has a factor of 0.")
    return jnp.asarray(values, float) if isinstance(values, int | float) else as_float(values)


def _with_rank(values: Array, rank: int) -> Array:
    return values.reshape((1,) * (rank - values.ndim) + values.shape)


def _like(values: Array, other: Array) -> Array:
    values = values.expanded() if isinstance(values, Term) else values
    return _with_rank(values, other.ndim).astype(other.dtype)
