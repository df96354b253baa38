"""Arithmetic on factors and backgrounds, which may have fewer axes than the data."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike


@jax.jit
def times(a: ArrayLike, b: ArrayLike) -> Array:
    return jnp.multiply(*jnp.broadcast_arrays(a, b))


@jax.jit
def plus(a: ArrayLike, b: ArrayLike) -> Array:
    return jnp.add(*jnp.broadcast_arrays(a, b))
