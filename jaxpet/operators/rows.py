"""Building blocks for kernels that XLA compiles well: whole rows, materialised results and blocks."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Integer

T = TypeVar("T")
Tap = tuple[Integer[Array, "*at"], Float[Array, "*at"]]

# More terms in one sum run out of registers; fewer store the total too often.
TAPS = 8
# Rows whose length is a multiple of this need no scalar tail.
VECTOR = 8


def take_rows(table: Float[Array, "row ..."], index: Integer[Array, "*at"]) -> Float[Array, "..."]:
    """`table[index]`, for indices that are known to be in range."""
    return table.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def add_rows(
    table: Float[Array, "row ..."], index: Integer[Array, "*at"], rows: Float[Array, "..."]
) -> Float[Array, "row ..."]:
    """The adjoint of `take_rows`, added to `table`."""
    return table.at[index].add(rows, mode="promise_in_bounds", wrap_negative_indices=False)


def clamp(value: Float[ArrayLike, "..."], low: ArrayLike, high: ArrayLike) -> Float[Array, "..."]:
    """`jnp.clip` in two instructions rather than six, because it does not pass NaN on."""
    value = jnp.where(jnp.greater(value, low), value, low)
    return jnp.where(value < high, value, high)


def without_fma(product: Float[ArrayLike, "..."]) -> Float[Array, "..."]:
    """A product that the compiler may not fuse into a multiply-add.

    An index and its weight are made in separate loops. If only one of them fused, they could round a position
    to different sides of a whole number.
    """
    largest = jnp.finfo(jnp.result_type(product)).max
    return jnp.where(jnp.less(product, largest), product, largest)


def as_index(whole: Float[Array, "..."]) -> Integer[Array, "..."]:
    """Whole numbers from 0 to 2^23 as indices, without the range checks of a conversion."""
    if whole.dtype != jnp.float32:
        return whole.astype(jnp.uint32)
    return jax.lax.bitcast_convert_type(whole + 2.0**23, jnp.uint32) & jnp.uint32(2**23 - 1)


def weighted_rows(table: Float[Array, "row lane"], taps: Iterable[Tap]) -> Float[Array, "*at lane"]:
    """The sum of `weight * table[index]` over `(index, weight)` taps, as one fused loop."""
    return total(weight[..., None] * take_rows(table, index) for index, weight in taps)


def total(terms: Iterable[Array]) -> Array:
    return functools.reduce(jnp.add, terms)


def accumulate(term: Callable[[Integer[Array, ""]], Array], count: int) -> Array:
    """The sum of `term(i)` for `i` below `count`, compiled once."""
    if count == 1:
        return materialise(lambda: term(jnp.int32(0)))
    start = _zeros_for(lambda: term(jnp.int32(0)))
    return jax.lax.fori_loop(0, count, lambda i, so_far: so_far + term(i), start)


def materialise(compute: Callable[[], T]) -> T:
    """Write a result to memory, so that the CPU compiler cannot fuse it into the loop that reads it.

    Fused into a transpose or a gather, a vector loop turns scalar and runs ten times slower. Some JAX
    versions drop an optimisation barrier before they fuse, but none fuses across a branch.
    """
    if not on_cpu():
        return compute()
    return jax.lax.cond(jax.lax.optimization_barrier(jnp.array(True)), compute, lambda: _zeros_for(compute))


def on_cpu() -> bool:
    """Whether to tune for caches. It never changes a result."""
    return jax.default_backend() == "cpu"


def block_elements() -> int:
    """How many numbers a loop makes at once: enough to share among cores, and few enough to stay cached."""
    return 2**17 if on_cpu() else 2**24


def even_parts(size: int, most: int, multiple: int = 1) -> tuple[int, int]:
    """The number and length of the fewest equal parts, of about `most` items or fewer, that cover `size`."""
    length = math.ceil(size / math.ceil(size / max(1, most)) / multiple) * multiple
    length = min(length, size)
    return math.ceil(size / length), length


def _zeros_for(compute: Callable[[], T]) -> T:
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(compute))
