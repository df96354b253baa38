"""Argument checks whose errors name the argument, the cause and the remedy."""

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike, Bool, Float


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    """Return `value` as an `int`, if it is a whole number of at least `minimum`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise ValueError(f"`{name}` must be a Python integer, but it is {value!r}.") from None
    if number < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}, but it is {number}.")
    return number


def positive_number(name: str, value: Any) -> float:
    """Return `value` as a `float`, if it is finite and above zero."""
    try:
        number = float(value)
    except (TypeError, ValueError):
        raise ValueError(f"`{name}` must be one number, not traced, but it is {value!r}.") from None
    if not 0 < number < math.inf:
        raise ValueError(f"`{name}` must be positive and finite, but it is {number}.")
    return number


def as_array(values: ArrayLike) -> Array:
    """Measured values as a JAX array of their `device_dtype`.

    Unlike `jnp.asarray` it takes the big-endian data of raw files, and compiles nothing for a new shape.
    """
    if isinstance(values, list | tuple) and not is_traced(values):
        values = np.asarray(values)
    if isinstance(values, np.ndarray | np.generic) and values.dtype.kind in "biufc":
        return jax.device_put(_aligned_copy(values, device_dtype(values.dtype)))
    return jnp.asarray(values)


def device_dtype(dtype: np.dtype) -> np.dtype:
    """The type in which JAX holds such values. Integers that might wrap in 32 bits become floats."""
    if np.issubdtype(dtype, np.integer) and not np.can_cast(dtype, jax.dtypes.canonicalize_dtype(int)):
        dtype = np.dtype(float)
    return jax.dtypes.canonicalize_dtype(dtype.newbyteorder("="))


def _aligned_copy(values: np.ndarray | np.generic, dtype: np.dtype) -> np.ndarray:
    """JAX adopts an array on a 64-byte boundary without a second copy. It must not adopt the caller's."""
    buffer = np.empty(values.size * dtype.itemsize + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    copy = buffer[start : start + values.size * dtype.itemsize].view(dtype).reshape(values.shape)
    copy[...] = values
    return copy


def as_float(values: ArrayLike) -> Float[Array, "..."]:
    """Return a float32 array, or a float64 one if that is what the caller passed."""
    check_array("the input", values)
    if isinstance(values, np.ndarray) and values.dtype.kind in "biu":
        return jax.device_put(_aligned_copy(values, np.dtype(np.float32)))
    array = as_array(values)
    if jnp.iscomplexobj(array):
        raise ValueError("Complex values are not supported. Pass the real and imaginary parts separately.")
    keep = array.dtype == jnp.float64 and not jax.typeof(array).weak_type
    return array.astype(jnp.float64 if keep else jnp.float32)


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a tracer, so that its values cannot be read."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(trees))


def is_sharded(values: Any) -> bool:
    """Whether this is a concrete array of which devices hold different parts."""
    return isinstance(values, jax.Array) and not is_traced(values) and not values.is_fully_replicated


def check_array(name: str, values: Any) -> None:
    """Raise for `None`, and for a phantom, a result or a file in place of the array that it holds."""
    if values is None:
        raise TypeError(f"`{name}` is None. Give a number or an array, or leave it out for its default.")
    if hasattr(values, "shape"):
        return
    for field in ("activity", "image", "values"):
        if hasattr(values, field) and not callable(getattr(values, field)):
            raise TypeError(
                f"`{name}` is a {type(values).__name__}, not an array. "
                f"Pass one of its fields, such as `.{field}`."
            )


def check_shape(name: str, values: Any, shape: tuple[int, ...]) -> None:
    """Raise unless `values` has exactly this shape."""
    check_array(name, values)
    actual = np.shape(values)
    if actual == shape:
        return
    if not shape:
        remedy = "Give one number, and use `jax.vmap` for a batch."
    elif len(actual) > len(shape) and actual[-len(shape) :] == shape:
        remedy = "Use `jax.vmap` for a batch."
    else:
        remedy = "Check that it belongs to the same grid or geometry, with its axes in the same order."
    raise ValueError(f"`{name}` has shape {actual}, but shape {shape} is needed. {remedy}")


def checked_mask(name: str, mask: ArrayLike, shape: tuple[int, ...]) -> Bool[Array, "..."]:
    """A mask of this shape that selects some voxel. It may be given as zeros and ones."""
    check_shape(name, mask, shape)
    if not is_traced(mask):
        values = np.asarray(mask)
        if not ((values == 0) | (values == 1)).all():
            raise ValueError(f"`{name}` is not a mask. Select voxels: `labels == 2`.")
        if not values.any():
            raise ValueError(f"`{name}` selects no voxel. Enlarge it, or use a finer grid.")
    return jnp.asarray(mask, bool)


def is_nonnegative(values: ArrayLike) -> Bool[Array, "..."]:
    """Which values are finite and not negative."""
    values = jnp.asarray(values)
    return (values >= 0) & jnp.isfinite(values)


@jax.jit
def all_nonnegative(*arrays: ArrayLike) -> Bool[Array, ""]:
    """Whether every value is finite and not negative."""
    return jnp.stack([is_nonnegative(values).all() for values in arrays]).all()


def check_nonnegative(name: str, values: ArrayLike, remedy: str) -> None:
    """Raise if concrete `values` hold a negative, NaN or infinite entry."""
    if is_traced(values):
        return
    check_array(name, values)
    if is_sharded(values):
        # No process need hold all of it, and all must reach the same verdict.
        with jax.ensure_compile_time_eval():
            if not all_nonnegative(values):
                raise ValueError(f"`{name}` has negative, NaN or infinite entries. {remedy}")
        return
    array = np.asarray(values)
    # Two reductions, with no temporary the size of a sinogram. NaN fails both comparisons.
    if array.size == 0 or (array.min() >= 0 and array.max() < math.inf):
        return
    faults = {"NaN": np.isnan(array), "infinite": np.isinf(array), "negative": array < 0}
    cause, mask = next((cause, mask) for cause, mask in faults.items() if mask.any())
    if array.ndim == 0:
        raise ValueError(f"`{name}` is {cause}. {remedy}")
    first = tuple(int(i) for i in np.unravel_index(mask.argmax(), array.shape))
    raise ValueError(
        f"`{name}` is {cause} in {mask.sum()} of {array.size} entries, first at {first}. {remedy}"
    )
