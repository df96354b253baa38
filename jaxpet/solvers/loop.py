"""What the solvers share: checked input, the loop with its progress bar, and the report."""

import contextlib
import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree
from tqdm import tqdm

from jaxpet._checks import (
    all_nonnegative,
    as_float,
    check_nonnegative,
    check_shape,
    is_nonnegative,
    is_sharded,
    is_traced,
    whole_number,
)
from jaxpet.models import Model
from jaxpet.solvers.result import Reconstruction, Status, UnexplainedCountsWarning

State = TypeVar("State")
Result = TypeVar("Result", bound=Reconstruction)

# Bins times iterations below which a run is too short for the callback to be worth its cost.
_LONG_RUN = 2e7
_bars: dict[int, Any] = {}
_bar_numbers = itertools.count()


def checked_counts(model: Model, counts: ArrayLike) -> Array:
    """Check counts against the model. Integers stay as they are: they may be far smaller than floats."""
    if not isinstance(model, Model):
        raise TypeError(f"`model` is a {type(model).__name__}, not a model. Use `EmissionModel(operator)`.")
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


def checked_subsets(model: Model, subsets: int) -> int:
    subsets = whole_number("subsets", subsets)
    if subsets > model.views > 0:
        raise ValueError(f"`subsets={subsets}` exceeds the {model.views} views. Use at most {model.views}.")
    return subsets


def check_callbacks(record: Any, stop: Any = None) -> None:
    """Raise for a name or a threshold in place of a function."""
    cases = ("record", record, "lambda it: it.image"), ("stop", stop, "stopping.DualityGap(100.0)")
    for name, value, example in cases:
        if value is not None and (isinstance(value, type) or not callable(value)):
            raise TypeError(f"`{name}` is {value!r}. Pass a function of an iterate, such as `{example}`.")


def working_dtype(*arrays: Array | None) -> jnp.dtype:
    """float64 if the caller passed any of these arrays in it, otherwise float32."""
    is_double = any(a is not None and a.dtype == jnp.float64 for a in arrays)
    return jnp.dtype(jnp.float64 if is_double else jnp.float32)


def usable(values: Array, dtype: Any) -> Float[Array, "..."]:
    """Floats with bad traced values zeroed, so that one replicate cannot spoil a gradient summed over all."""
    return jnp.where(is_nonnegative(values), values.astype(dtype), 0)


def inputs_are_valid(model: Model, *arrays: Array | None) -> Bool[Array, ""]:
    return model.is_valid() & all_nonnegative(*(array for array in arrays if array is not None))


def nothing(_: Any) -> None:
    """The `record` of a run whose history is not needed."""


def count_unexplained(counts: Array, mean: Float[Array, "..."]) -> Int[Array, ""]:
    return ((counts > 0) & (mean <= 0)).sum(dtype=jnp.int32)


def judged(
    image: Float[Array, "..."], valid: Bool[Array, ""], status: ArrayLike = Status.OK
) -> tuple[Float[Array, "..."], Int[Array, ""]]:
    """The image and its status, with 0 in place of an image that cannot be trusted."""
    sound = all_nonnegative(image)
    status = jnp.where(valid, jnp.where(sound, status, Status.NOT_FINITE), Status.INVALID_INPUT)
    return jnp.where(valid & sound, image, 0), status.astype(jnp.int32)


def has_no_image(status: Int[Array, "*batch"]) -> Bool[Array, "*batch"]:
    """Whether a run failed, so that its image is 0."""
    return (status == Status.INVALID_INPUT) | (status == Status.NOT_FINITE) | (status == Status.DIVERGED)


def scan(
    step: Callable[[State, Int[Array, ""]], tuple[State, PyTree[Array]]],
    state: State,
    length: int,
    bar: Int[Array, ""] | None,
) -> tuple[State, PyTree[Array]]:
    """Run `step(state, index)` in one `lax.scan`. Gradients store the states, and recompute the rest."""
    stride = max(1, length // 100)

    def body(state: State, index: Int[Array, ""]) -> tuple[State, PyTree[Array]]:
        if (handle := bar) is not None:
            jax.lax.cond((index + 1) % stride == 0, lambda: advance(handle, stride), lambda: None)
        return jax.checkpoint(step, prevent_cse=False)(state, index)

    return jax.lax.scan(body, state, jnp.arange(length, dtype=jnp.int32))


@jax.custom_batching.custom_vmap
def any_replicate(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """Whether `flag` holds in any member of the enclosing vmaps. A `lax.cond` on this really skips work."""
    return flag


@any_replicate.def_vmap
def _any_in_batch(_size: int, _batched: Any, flags: Bool[Array, " batch"]) -> tuple[Bool[Array, ""], bool]:
    return any_replicate(flags.any()), False


def advance(bar: Int[Array, ""], steps: int | Int[Array, ""] = 1) -> None:
    """Move a progress bar on, from inside compiled code."""
    jax.debug.callback(_advance, bar, steps)


def _advance(bar: Any, steps: Any) -> None:
    _bars[int(bar)].update(int(steps))


@contextlib.contextmanager
def progress_bar(
    name: str, steps: int | None, work: float, wanted: bool | None, *inputs: Any
) -> Iterator[Int[Array, ""] | None]:
    """A handle for `scan` or `advance`; `None` under tracing, and by default when there is little `work`."""
    if not (work > _LONG_RUN if wanted is None else wanted) or is_traced(_probe(), inputs):
        yield None
        return
    number = next(_bar_numbers)
    with tqdm(desc=name, total=steps, delay=0 if wanted else 2, leave=bool(wanted)) as _bars[number]:
        # The number is an operand, so a new bar does not recompile.
        yield jnp.int32(number)
        jax.effects_barrier()
    del _bars[number]


@jax.jit
def _probe() -> Array:
    """Gives a tracer inside `jit`, even when every input is a concrete array that was closed over."""
    return jnp.zeros(())


def resumed(result: Result, init: ArrayLike | Reconstruction | None) -> Result:
    """Continue the iteration count of `init`, and its history if it recorded the same things."""
    if not isinstance(init, Reconstruction):
        return result
    history = result.history
    layouts = [jax.tree.map(lambda entries: entries.shape[1:], part) for part in (init.history, history)]
    if layouts[0] == layouts[1]:
        history = jax.tree.map(
            lambda old, new: jnp.concatenate([old.astype(new.dtype), new]), init.history, history
        )
    failed = has_no_image(init.status)
    changes = (history, init.iterations + result.iterations, jnp.where(failed, init.status, result.status))
    return eqx.tree_at(
        lambda r: (r.history, r.iterations, r.status), result, changes, is_leaf=lambda x: x is None
    )


def reported(result: Result) -> Result:
    """Tell an eager caller what a traced one must read from the result."""
    if is_traced(result):
        return result
    if result.status == Status.INVALID_INPUT:
        raise ValueError("The model or `init` holds negative or non-finite values. Check how it was made.")
    if result.status == Status.NOT_FINITE:
        raise ValueError(
            "The image became negative or overflowed. Check that the operator has no negative entries, "
            "and that counts, factors and `init` are of sensible size."
        )
    if result.unexplained_bins > 0:
        warnings.warn(
            f"{int(result.unexplained_bins)} bins hold counts that no voxel or background can explain, and "
            "were left out. If that is many, use a larger grid, add a background, or check for factors of 0.",
            UnexplainedCountsWarning,
            stacklevel=3,
        )
    return result
