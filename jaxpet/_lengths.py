"""Lists of any length in few shapes: JAX compiles a program for each shape, and keeps it."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxpet._checks import is_traced

_BUCKETS_PER_DOUBLING = 8
# So many lines take far less time to project than a program takes to load.
_LEAST_STEP = 1024


def bucket_size(length: int) -> int:
    """The length to pad a list to. That adds less than an eighth of it, or than 1,024 entries."""
    power_of_two = 1 << max(0, length.bit_length() - 1)
    step = max(_LEAST_STEP, power_of_two // _BUCKETS_PER_DOUBLING)
    return -(-length // step) * step


def resized(values: Array, length: int, axis: int = -1) -> Array:
    """Cut an axis to `length`, or fill it with zeros. Values in the host's memory compile nothing."""
    if values.shape[axis] == length:
        return values
    kept, added = [slice(None)] * values.ndim, [(0, 0)] * values.ndim
    kept[axis], added[axis] = slice(length), (0, max(0, length - values.shape[axis]))
    if not _is_on_host(values):
        return jnp.pad(values[tuple(kept)], added)
    device = values.sharding if values.committed else None
    return jax.device_put(np.pad(np.asarray(values)[tuple(kept)], added), device)


def _is_on_host(values: Array) -> bool:
    return not is_traced(values) and [device.platform for device in values.devices()] == ["cpu"]
