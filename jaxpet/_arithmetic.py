"""Arithmetic whose derivative stays finite at 0."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike


def ratio(top: ArrayLike, bottom: Array, otherwise: ArrayLike = 0) -> Array:
    """`top / bottom`, or `otherwise` where `bottom` is not positive."""
    return jnp.where(bottom > 0, top / jnp.where(bottom > 0, bottom, 1), otherwise)
