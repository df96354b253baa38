"""The linear operator, with its transpose, composition, scaling and subsets."""

import abc
import dataclasses
import math
from typing import TYPE_CHECKING

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxpet._checks import as_float, check_shape, is_traced
from jaxpet._lengths import resized
from jaxpet._module import Module
from jaxpet._printing import describe
from jaxpet.operators.frozen import Frozen, Table, freeze, thaw

if TYPE_CHECKING:
    import lineax

Shape = tuple[int, ...]


class LinearOperator(Module):
    """A linear map from arrays of `in_shape` to arrays of `out_shape`.

    `A(x)` applies it, `A.T` is its adjoint, `A @ B` applies `B` and then `A`, and `2 * A` scales it.
    The result has the input's precision. A subclass defines the two shapes and `apply`; the adjoint comes
    from JAX's transposition unless it also defines `apply_adjoint`.
    """

    # Makes NumPy leave `np.float32(2) * A` to `__rmul__`.
    __array_ufunc__ = None

    @property
    @abc.abstractmethod
    def in_shape(self) -> Shape:
        """The shape of its input."""

    @property
    @abc.abstractmethod
    def out_shape(self) -> Shape:
        """The shape of its output."""

    @abc.abstractmethod
    def apply(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        """The map itself, on a float array of `in_shape`."""

    def apply_adjoint(self, y: Float[Array, "..."]) -> Float[Array, "..."]:
        """The adjoint, on a float array of `out_shape`."""
        return jax.linear_transpose(self.apply, jnp.zeros_like(y, shape=self.in_shape))(y)[0]

    def apply_adjoint_to_broadcast(self, y: Float[Array, "..."]) -> Float[Array, "..."]:
        """The adjoint, on an array with 1 for some of the lengths in `out_shape`. That may cost less."""
        return self.apply_adjoint(jnp.broadcast_to(y, self.out_shape))

    def __call__(self, x: ArrayLike) -> Float[Array, "..."]:
        check_shape("the operator's input", x, self.in_shape)
        x = as_float(x)
        if (padded := self.padded()) is self or is_traced(self, x):
            return _apply(self, x)
        return resized(_apply(padded, resized(x, padded.in_shape[-1])), self.out_shape[-1])

    def _shown(self) -> list[str]:
        # Tables say little to a reader. The operators inside this one, and its few settings, say more.
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.repr}
        return [f"{self.in_shape} -> {self.out_shape}"] + [
            f"{name.lstrip('_')}={describe(value)}"
            for name, value in values.items()
            if isinstance(value, LinearOperator | float) or _is_setting(value)
        ]

    @property
    def T(self) -> "LinearOperator":
        """The adjoint, as an operator."""
        return Transposed(self)

    def __matmul__(self, inner: "LinearOperator") -> "LinearOperator":
        if not isinstance(inner, LinearOperator):
            raise TypeError("`A @ B` composes two operators. To apply an operator to an array, write `A(x)`.")
        if inner.out_shape != self.in_shape:
            raise ValueError(
                f"In `A @ B`, B returns shape {inner.out_shape} but A takes shape {self.in_shape}. "
                "Build both on the same grid, and check their order."
            )
        return Composed(self, inner)

    def __mul__(self, scale: ArrayLike) -> "LinearOperator":
        if isinstance(scale, LinearOperator) or np.ndim(scale) != 0:
            raise ValueError(
                "An operator can be multiplied by one number only. Compose operators with `@`, "
                "and give weights for each bin to `EmissionModel` as `factors`."
            )
        return Scaled(
            self, freeze(as_float(scale) if isinstance(scale, jax.Array) else np.array(scale, float))
        )

    __rmul__ = __mul__

    def __truediv__(self, scale: ArrayLike) -> "LinearOperator":
        return self * (1 / jnp.asarray(scale, float))

    def __neg__(self) -> "LinearOperator":
        return self * -1.0

    @property
    def view_axis(self) -> int:
        """The output axis that ordered subsets split, counted from the end."""
        return -len(self.out_shape)

    def take_views(self, views: Int[Array, " view"]) -> "LinearOperator":
        """The operator that gives only these entries of `view_axis`, which may be traced.

        By default it computes all views and drops the rest; projectors compute only those asked for.
        """
        return ViewsOf(self, views)

    def view_at(self, rank: Int[Array, " view"]) -> Int[Array, " view"]:
        """The views at these places in the order that the operator is fastest in."""
        return rank

    def padded(self) -> "LinearOperator":
        """This map with zeros after its events, up to a length that many lists share. Otherwise itself."""
        return self

    def field_of_view(self) -> Bool[Array, "..."]:
        """Where the input is sampled well enough to reconstruct. It broadcasts to `in_shape`."""
        return jnp.array(True)

    def as_lineax(
        self, dtype: jax.typing.DTypeLike = jnp.float32, tags: object = ()
    ) -> "lineax.AbstractLinearOperator":
        """This map for Lineax's solvers, on inputs of `dtype`, with Lineax's `tags`."""
        import lineax  # Slow to import, and needed nowhere else.

        return lineax.FunctionLinearOperator(self, jax.ShapeDtypeStruct(self.in_shape, dtype), tags)


def _is_setting(value: object) -> bool:
    return (isinstance(value, Frozen) or eqx.is_inexact_array(value)) and math.prod(np.shape(value)) <= 3  # pyright: ignore


@eqx.filter_jit
def _apply(operator: LinearOperator, x: Float[Array, "..."]) -> Float[Array, "..."]:
    return operator.apply(x)


class Transposed(LinearOperator):
    operator: LinearOperator

    @property
    def in_shape(self) -> Shape:
        return self.operator.out_shape

    @property
    def out_shape(self) -> Shape:
        return self.operator.in_shape

    def apply(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        return self.operator.apply_adjoint(x)

    def apply_adjoint(self, y: Float[Array, "..."]) -> Float[Array, "..."]:
        return self.operator.apply(y)

    @property
    def T(self) -> LinearOperator:
        return self.operator

    def padded(self) -> LinearOperator:
        operator = self.operator.padded()
        return self if operator is self.operator else Transposed(operator)


class Composed(LinearOperator):
    outer: LinearOperator
    inner: LinearOperator

    @property
    def in_shape(self) -> Shape:
        return self.inner.in_shape

    @property
    def out_shape(self) -> Shape:
        return self.outer.out_shape

    def apply(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        return self.outer.apply(self.inner.apply(x))

    def apply_adjoint(self, y: Float[Array, "..."]) -> Float[Array, "..."]:
        return self.inner.apply_adjoint(self.outer.apply_adjoint(y))

    def apply_adjoint_to_broadcast(self, y: Float[Array, "..."]) -> Float[Array, "..."]:
        return self.inner.apply_adjoint(self.outer.apply_adjoint_to_broadcast(y))

    @property
    def view_axis(self) -> int:
        return self.outer.view_axis

    def take_views(self, views: Int[Array, " view"]) -> LinearOperator:
        return Composed(self.outer.take_views(views), self.inner)

    def view_at(self, rank: Int[Array, " view"]) -> Int[Array, " view"]:
        return self.outer.view_at(rank)

    def padded(self) -> LinearOperator:
        outer, inner = self.outer.padded(), self.inner.padded()
        is_unchanged = outer is self.outer and inner is self.inner
        return self if is_unchanged or outer.in_shape != inner.out_shape else Composed(outer, inner)

    def field_of_view(self) -> Bool[Array, "..."]:
        # An inner map that keeps the shape, such as a blur, works on the outer one's grid.
        same_grid = self.inner.in_shape == self.outer.in_shape
        return self.inner.field_of_view() & (self.outer.field_of_view() if same_grid else True)


class _Wrapper(LinearOperator):
    """An operator that changes only the output of another."""

    operator: LinearOperator

    @property
    def in_shape(self) -> Shape:
        return self.operator.in_shape

    @property
    def view_axis(self) -> int:
        return self.operator.view_axis

    def field_of_view(self) -> Bool[Array, "..."]:
        return self.operator.field_of_view()


class Scaled(_Wrapper):
    _scale: Table

    @property
    def scale(self) -> Float[Array, ""]:
        return thaw(self._scale)

    @property
    def out_shape(self) -> Shape:
        return self.operator.out_shape

    def apply(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        return self.operator.apply(self.scale.astype(x.dtype) * x)

    def apply_adjoint(self, y: Float[Array, "..."]) -> Float[Array, "..."]:
        return self.scale.astype(y.dtype) * self.operator.apply_adjoint(y)

    def apply_adjoint_to_broadcast(self, y: Float[Array, "..."]) -> Float[Array, "..."]:
        return self.scale.astype(y.dtype) * self.operator.apply_adjoint_to_broadcast(y)

    def take_views(self, views: Int[Array, " view"]) -> LinearOperator:
        return Scaled(self.operator.take_views(views), self._scale)

    def padded(self) -> LinearOperator:
        operator = self.operator.padded()
        return self if operator is self.operator else Scaled(operator, self._scale)

    def view_at(self, rank: Int[Array, " view"]) -> Int[Array, " view"]:
        return self.operator.view_at(rank)


class ViewsOf(_Wrapper):
    views: Int[Array, " view"]

    @property
    def out_shape(self) -> Shape:
        shape = list(self.operator.out_shape)
        shape[self.view_axis] = len(self.views)
        return tuple(shape)

    def apply(self, x: Float[Array, "..."]) -> Float[Array, "..."]:
        return jnp.take(self.operator.apply(x), self.views, axis=self.view_axis, mode="clip")
