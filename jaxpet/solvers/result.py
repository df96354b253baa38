"""What every solver returns."""

import dataclasses
import enum
import warnings
from typing import Any, TypeVar

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from jaxpet._checks import all_nonnegative, is_traced
from jaxpet._module import Module


class Status(enum.IntEnum):
    """How a run ended. Test `result.status == Status.OK`, or name it: `Status(int(result.status))`."""

    OK = 0
    """The run did what was asked."""
    INVALID_INPUT = 1
    """Traced counts, factors, background or start held negative or non-finite values. The image is 0."""
    NOT_FINITE = 2
    """The run overflowed, or the operator has negative entries. The image is 0."""
    ITERATION_LIMIT = 3
    """The iterations ran out before the stopping rule or the tolerance was met."""
    INFEASIBLE = 4
    """No image meets the bound of `maxent`. The image is that of maximum likelihood."""
    STALLED = 5
    """Rounding stopped the progress before the stopping rule was met. Use float64."""
    DIVERGED = 6
    """`map_estimate` overflowed, or ended far worse than it began. The image is 0."""


class Reconstruction(Module):
    """A solver's result. Pass it as `init` to resume.

    Attributes:
        image: The estimate.
        history: What was recorded after each iteration, stacked along a first axis.
        status: A `Status`, for each replicate under vmap.
        iterations: How many iterations have run, those before a resume included.
        unexplained_bins: How many bins were left out, because they hold counts that neither the image nor the
            background can explain.
        state: What a method needs besides the image to go on exactly where it stopped.
        history_label: What the default history holds, for plots.
    """

    image: Float[Array, "..."]
    history: PyTree[Array]
    status: Int[Array, ""] = eqx.field(metadata={"names": Status})
    iterations: Int[Array, ""]
    unexplained_bins: Int[Array, ""]
    state: Any = eqx.field(default=None, kw_only=True, repr=False)
    history_label: str | None = eqx.field(static=True, default=None, kw_only=True, repr=False)


Result = TypeVar("Result", bound=Reconstruction)


def extended(result: Reconstruction, kind: type[Result], **changes: Any) -> Result:
    """The result as one of a subclass, with its further fields and any others that change."""
    return kind(**{field.name: getattr(result, field.name) for field in dataclasses.fields(result)} | changes)


class UnexplainedCountsWarning(UserWarning):
    """Some counts lie in bins where the model expects none."""


def count_unexplained(counts: Array, mean: Float[Array, "..."]) -> Int[Array, ""]:
    return ((counts > 0) & (mean <= 0)).sum(dtype=jnp.int32)


def with_status(
    image: Float[Array, "..."], valid: Bool[Array, ""], status: ArrayLike = Status.OK
) -> tuple[Float[Array, "..."], Int[Array, ""]]:
    """The image and its status, with 0 in place of an image that cannot be trusted."""
    status = jnp.where(all_nonnegative(image) | (status == Status.DIVERGED), status, Status.NOT_FINITE)
    status = jnp.where(valid, status, Status.INVALID_INPUT).astype(jnp.int32)
    return jnp.where(has_no_image(status), 0, image), status


def has_no_image(status: Int[Array, "*batch"]) -> Bool[Array, "*batch"]:
    """Whether a run failed, so that its image is 0."""
    return (status == Status.INVALID_INPUT) | (status == Status.NOT_FINITE) | (status == Status.DIVERGED)


def raise_on_failure(result: Result) -> Result:
    """Tell an eager caller what a traced one must read from the result."""
    if is_traced(result):
        return result
    if int(result.status) == Status.INVALID_INPUT:
        raise ValueError("The model or `init` holds negative or non-finite values. Check how it was made.")
    if int(result.status) == Status.NOT_FINITE:
        raise ValueError(
            "The image became negative or overflowed. Check that the operator has no negative entries, "
            "and that counts, factors and `init` are of sensible size."
        )
    if bins := int(result.unexplained_bins):
        warnings.warn(
            f"{bins} bins hold counts that no voxel or background can explain, and were left out. "
            "If that is many, use a larger grid, add a background, or check for factors of 0.",
            UnexplainedCountsWarning,
            stacklevel=3,
        )
    return result
