"""Tables that an optimiser leaves alone.

Equinox and Optax take every float array in a module for a weight, and weight decay shrinks one even if its
gradient is 0. A static field would compile again for each table. So a table travels as integers: its bits.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree, UInt

from jaxpet._checks import is_traced
from jaxpet._module import Module
from jaxpet._printing import describe


class Frozen(Module):
    """The bits of an array in float32 and, if it was made in float64, in that too.

    Thawing copies, so a kernel should index a large table first: `thaw(table[rows])`.
    """

    single: UInt[Array | np.ndarray, "..."]
    double: UInt[Array | np.ndarray, "..."] | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.single.shape

    def __len__(self) -> int:
        return len(self.single)

    def __getitem__(self, index: Any) -> "Frozen":
        return jax.tree.map(lambda bits: bits[index], self)

    def values(self) -> Float[Array, "..."]:
        """In the best precision that it has. Outside `jax.enable_x64`, JAX cuts 64 bits to useless 32."""
        if self.double is not None and jax.dtypes.canonicalize_dtype(self.double.dtype) == jnp.uint64:
            return jax.lax.bitcast_convert_type(self.double, jnp.float64)
        return jax.lax.bitcast_convert_type(self.single, jnp.float32)

    def astype(self, dtype: jnp.dtype) -> "Table":
        """A table that thaws to `dtype`."""
        if dtype == jnp.float32:
            return Frozen(self.single, None)
        return self if jax.eval_shape(Frozen.values, self).dtype == dtype else self.values().astype(dtype)

    def __repr__(self) -> str:
        return describe(self.values())


Table = Float[Array, "..."] | Frozen


def freeze(tree: PyTree) -> Any:
    """Put arrays on the device, the floats among them frozen. Traced ones stay differentiable.

    NumPy arrays may be used in place, so they must not change afterwards.
    """

    def frozen(leaf: Any) -> Any:
        if is_traced(leaf) or not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        values = np.asarray(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype))
        double = values.view(np.uint64) if values.dtype == np.float64 else None
        return Frozen(values.astype(np.float32, copy=False).view(np.uint32), double)

    return jax.device_put(jax.tree.map(frozen, tree))


def thaw(tree: PyTree) -> Any:
    """The inverse of `freeze`."""
    return jax.tree.map(lambda node: node.values() if _is_frozen(node) else node, tree, is_leaf=_is_frozen)


def in_precision(tables: PyTree, dtype: jnp.dtype) -> Any:
    """Convert all floats, frozen or not."""

    def converted(table: Table) -> Table:
        is_float = isinstance(table, Frozen) or jnp.issubdtype(table.dtype, jnp.floating)
        return table.astype(dtype) if is_float else table

    return jax.tree.map(converted, tables, is_leaf=_is_frozen)


def _is_frozen(node: Any) -> bool:
    return isinstance(node, Frozen)
