"""A value for each bin that stays in a compact form, and is expanded only for the bins in use."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int


class Term(eqx.Module):
    """Factors or a background of one geometry. A model takes a term wherever it takes an array."""

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of all its values. It has the sinogram's rank, and broadcasts to its shape."""

    @abc.abstractmethod
    def on_views(self, views: Int[Array, " view"]) -> Float[Array, "..."]:
        """The values in these views, which may be traced."""

    @property
    def view_axis(self) -> int:
        """The axis of `shape` that counts the views."""
        return -2

    def expanded(self) -> Float[Array, "..."]:
        """All its values."""
        return self.on_views(jnp.arange(self.shape[self.view_axis], dtype=jnp.int32))

    def total(self) -> Float[Array, ""]:
        """The sum of all its values."""
        views = jnp.arange(self.shape[self.view_axis], dtype=jnp.int32)
        return jax.lax.map(lambda view: self.on_views(view[None]).sum(), views).sum()

    def is_valid(self) -> Bool[Array, ""]:
        """Whether the values are usable. Construction cannot check traced ones."""
        arrays = jax.tree.leaves(eqx.filter(self, eqx.is_inexact_array))
        return jnp.array([jnp.isfinite(array).all() for array in arrays], bool).all()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.expanded(), dtype)
