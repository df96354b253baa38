"""Arithmetic on pytrees. Optax has it too, but is too slow to import with the package."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

Tree = TypeVar("Tree")


def where(condition: ArrayLike, chosen: Tree, otherwise: Tree) -> Tree:
    return jax.tree.map(lambda first, second: jnp.where(condition, first, second), chosen, otherwise)


def add_scaled(base: Tree, scale: Array, step: Tree) -> Tree:
    return jax.tree.map(lambda first, second: first + scale * second, base, step)


def product(first: Tree, second: Tree) -> Tree:
    return jax.tree.map(jnp.multiply, first, second)


def inner(first: Tree, second: Tree) -> Float[Array, ""]:
    """The inner product, as plain sums: a matrix product would lose precision on a GPU."""
    return jax.tree.reduce(jnp.add, jax.tree.map(jnp.sum, product(first, second)))
