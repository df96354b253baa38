"""The checks that every solver makes of its counts and its start."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxpet._checks import (
    all_nonnegative,
    as_float,
    check_nonnegative,
    check_shape,
    is_nonnegative,
    is_sharded,
)
from jaxpet.models.base import Model, check_model
from jaxpet.solvers.result import Reconstruction


def checked_counts(model: Model, counts: ArrayLike) -> Array:
    """Check counts against the model. Integers stay as they are: they may be far smaller than floats."""
    check_model(model)
    placed = model.placed_counts(counts)
    remedy = "Pass the raw prompts, and give randoms and scatter to the model as `background`."
    check_nonnegative("counts", placed if is_sharded(placed) else counts, remedy)
    return placed


def checked_start(model: Model, init: ArrayLike | Reconstruction | None) -> Float[Array, "..."] | None:
    """The image to start from, if the caller gave one."""
    if init is None:
        return None
    image = init.image if isinstance(init, Reconstruction) else init
    check_shape("init", image, model.operator.in_shape)
    check_nonnegative("init", image, "Start from a finite image of at least 0, or leave `init` out.")
    return as_float(image)


def check_callbacks(record: Any, stop: Any = None) -> None:
    """Raise for a name or a threshold in place of a function."""
    cases = ("record", record, "lambda it: it.image"), ("stop", stop, "stopping.DualityGap(100.0)")
    for name, value, example in cases:
        if value is not None and (isinstance(value, type) or not callable(value)):
            raise TypeError(f"`{name}` is {value!r}. Pass a function of an iterate, such as `{example}`.")


def working_dtype(*arrays: Any) -> jnp.dtype:
    """float64 if the caller passed any of these arrays in it, otherwise float32."""
    is_double = any(a is not None and a.dtype == jnp.float64 for a in arrays)
    return jnp.dtype(jnp.float64 if is_double else jnp.float32)


def zero_invalid(values: Array, dtype: Any) -> Float[Array, "..."]:
    """Floats with bad traced values zeroed, so that one replicate cannot spoil a gradient summed over all."""
    return jnp.where(is_nonnegative(values), values.astype(dtype), 0)


def inputs_are_valid(model: Model, *arrays: Array | None) -> Bool[Array, ""]:
    return model.is_valid() & all_nonnegative(0, *(array for array in arrays if array is not None))
