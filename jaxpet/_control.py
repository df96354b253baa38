"""Loops and branches that stay cheap under `vmap` and `grad`."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from jaxpet._checks import is_traced

State = TypeVar("State")


def scan(
    step: Callable[[State, Int[Array, ""]], tuple[State, PyTree[Array]]], state: State, length: int
) -> tuple[State, PyTree[Array]]:
    """Run `step(state, index)` in one `lax.scan`. Gradients store the states, and recompute the rest."""
    return jax.lax.scan(jax.checkpoint(step, prevent_cse=False), state, jnp.arange(length, dtype=jnp.int32))


def summed(term: Callable[[Int[Array, ""]], State], length: int) -> State:
    """The sum of `term(index)`, one pytree at a time."""
    zero = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(term, jnp.int32(0)))
    return scan(lambda so_far, index: (jax.tree.map(jnp.add, so_far, term(index)), None), zero, length)[0]


@eqx.filter_jit
def dry_run(function: Callable[..., Any], *arguments: Any) -> tuple[Any, bool]:
    """The shapes that a function returns, and whether it closes over traced values. It is traced once."""
    program, shapes, _ = eqx.filter_make_jaxpr(function)(*arguments)
    return shapes, is_traced(program.consts)


@jax.custom_batching.custom_vmap
def any_replicate(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """Whether `flag` holds in any member of the enclosing vmaps. A `lax.cond` on this really skips work."""
    return flag


@any_replicate.def_vmap
def _any_in_batch(_size: int, _batched: Any, flags: Bool[Array, " batch"]) -> tuple[Bool[Array, ""], bool]:
    return any_replicate(flags.any()), False


def only_if(wanted: Bool[Array, ""], compute: Callable[[], State], otherwise: State) -> State:
    """`compute()` for the replicates that want it. It is skipped if none does."""

    def chosen() -> State:
        return jax.tree.map(lambda new, old: jnp.where(wanted, new, old), compute(), otherwise)

    return jax.lax.cond(any_replicate(wanted), chosen, lambda: otherwise)
