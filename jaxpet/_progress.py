"""Progress bars, moved from Python or from compiled code."""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int
from tqdm import tqdm

from jaxpet._checks import is_traced

# Bins times iterations below which a run is too short for the callback to be worth its cost.
_LONG_RUN = 2e7
_bars: dict[int, Any] = {}
_bar_numbers = itertools.count()


def bar(name: str, total: float | None, wanted: bool | None, **options: Any) -> Any:
    """A `tqdm`. By default it appears after two seconds, and only in a terminal or a notebook."""
    shown = sys.stderr.isatty() or "ipykernel" in sys.modules if wanted is None else wanted
    return tqdm(
        desc=name, total=total, delay=0 if wanted else 2, leave=bool(wanted), disable=not shown, **options
    )


@contextlib.contextmanager
def progress_bar(
    name: str, steps: int | None, work: float, wanted: bool | None, *inputs: Any
) -> Iterator[Int[Array, ""] | None]:
    """A handle for `advance`; `None` under tracing, and by default when there is little `work`."""
    if (wanted is None and work <= _LONG_RUN) or is_compiling() or is_traced(inputs):
        yield None
        return
    number = next(_bar_numbers)
    with bar(name, steps, wanted) as _bars[number]:
        # The number is an operand, so a new bar does not recompile.
        yield None if _bars[number].disable else jnp.int32(number)
        jax.effects_barrier()
    del _bars[number]


def advance(handle: Int[Array, ""] | None, steps: int | Int[Array, ""] = 1) -> None:
    """Move a progress bar on, from inside compiled code."""
    if handle is not None:
        jax.debug.callback(_advance, handle, steps)


def _advance(handle: Any, steps: Any) -> None:
    _bars[int(handle)].update(int(steps))


def is_compiling() -> bool:
    """Whether this is inside `jit`, even when every input is a concrete array that was closed over."""
    return is_traced(_zero())


@jax.jit
def _zero() -> Array:
    return jnp.zeros(())
