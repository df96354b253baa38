"""What the stages of `maxent` share."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxpet.solvers.result import Status

Bins = Float[Array, "..."]
Image = Float[Array, "..."]
Scalar = Float[Array, ""]
Count = Int[Array, ""]
Flag = Bool[Array, ""]
State = TypeVar("State")

# The status of a stage that has work left.
UNFINISHED = Status.ITERATION_LIMIT


class Regime(enum.IntEnum):
    """What the bound did. Name it with `Regime(int(result.regime))`."""

    SLACK = 0
    """A multiple of the measure meets the bound. The image is the multiple that fits best."""
    ACTIVE = 1
    """The deviance equals the bound."""
    INFEASIBLE = 2
    """No image meets the bound. The image is that of maximum likelihood."""
    EXACT_FIT = 3
    """The bound is 0 and can be met. The image has the most entropy of those that fit exactly."""


class Limits(NamedTuple):
    """When to stop, and the progress bar to move meanwhile. `pairs` counts from the start of the run."""

    pairs: Count
    tolerance: Scalar
    bar: Count | None

    def allow(self, state: Any) -> Flag:
        return (state.status == UNFINISHED) & (state.pairs < self.pairs)


@dataclass
class Stages:
    """The arrays of each stage that has begun. `save` is called with them `every` so many pairs."""

    arrays: dict[str, list[Array]]
    save: Callable[[dict[str, list[Array]]], None] | None = None
    every: int = 0

    def run(
        self, name: str, start: Callable[[], State], advance: Callable[..., State], limits: Limits
    ) -> State:
        """Go on with a stage, or start it. Its state has a `status` and `pairs`."""
        if name in self.arrays:
            state: Any = jax.tree.unflatten(jax.tree.structure(jax.eval_shape(start)), self.arrays[name])
        else:
            state = start()
        while True:
            pause = min(int(state.pairs) + self.every, int(limits.pairs)) if self.save else limits.pairs
            state = advance(state, limits._replace(pairs=jnp.int32(pause)))
            self.arrays[name] = jax.tree.leaves(state)
            if self.save is None or not limits.allow(state):
                return state
            self.save(self.arrays)
