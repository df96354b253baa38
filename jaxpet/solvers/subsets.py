"""The one rule for the default number of ordered subsets.

The views set how many there can be. The counts set how many of those are safe: an update multiplies by 0
each voxel that none of its subset's counts pass through, and nothing brings such a voxel back.
"""

import math
import warnings
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxpet._arithmetic import ratio
from jaxpet._checks import is_traced, whole_number
from jaxpet.models import Model
from jaxpet.physics.terms import Term, expanded
from jaxpet.solvers.inputs import zero_invalid

# Each divides by 2 or 3 all the way down to 1, so that neighbours in `nested_order` merge into fewer subsets.
_CHOICES = (24, 18, 16, 12, 9, 8, 6, 4, 3, 2, 1)
_FEWEST_VIEWS = 6
# Noise-equivalent counts of one subset through a typical voxel. End slices and cold regions get far fewer.
_ENOUGH_COUNTS, _TOO_FEW_COUNTS = 50.0, 3.0
# What the subset that sees a voxel worst must have of an equal share, on average over the field of view.
_LEAST_BALANCE = 0.4


class SparseSubsetsWarning(UserWarning):
    """The subsets that were asked for hold too few counts each."""


@eqx.filter_jit
def total_counts(counts: Array | Term, dtype: Any = jnp.float32) -> Float[Array, ""]:
    return counts.total().astype(dtype) if isinstance(counts, Term) else zero_invalid(counts, dtype).sum()


def most_subsets(model: Model) -> int:
    """Up to 24 of at least 6 views each, or somewhat fewer where that saves padding."""
    return most_subsets_of_views(max(1, model.views))


def most_subsets_of_views(views: int) -> int:
    allowed = [count for count in _CHOICES if count <= max(1, views // _FEWEST_VIEWS)]
    close = [count for count in allowed if 3 * count >= 2 * allowed[0]]
    return min(close, key=lambda count: int(20 * (-views % count) / views))


@eqx.filter_jit
def safe_subsets(
    model: Model, counts: Array | Term, most: int, sensitivities: Float[Array, "subset ..."] | None = None
) -> Int[Array, ""]:
    """The largest divisor of `most` on the way down to 1 that leaves each subset enough counts.

    Given the sensitivities of the `most` subsets, each must also see its share of the image.
    """
    divisors = _divisors(most)
    is_safe = jnp.array(divisors) <= effective_counts(model, counts) / _ENOUGH_COUNTS
    if sensitivities is not None and len(sensitivities) > 1:
        inside = jnp.broadcast_to(model.field_of_view(), sensitivities.shape[1:])
        whole, balance = jnp.sum(sensitivities.sum(axis=0), where=inside), []
        for count in divisors:
            sensitivities = sensitivities.reshape(-1, count, *inside.shape).sum(axis=0)
            balance.append(count * jnp.sum(sensitivities.min(axis=0), where=inside))
        is_safe &= jnp.stack(balance) >= _LEAST_BALANCE * whole
    return jnp.where(is_safe, jnp.array(divisors, jnp.int32), 1).max()


@eqx.filter_jit
def effective_counts(model: Model, counts: Array | Term) -> Float[Array, ""]:
    """The noise-equivalent counts through a voxel."""
    total = total_counts(counts)
    signal = ratio(jnp.maximum(total - model.total_background(), 0), total)
    if model.placement.is_list:
        # A subset is a sample of the events, so one with a weight of 100 is still only one.
        total = ratio(1, (ratio(zero_invalid(expanded(counts), total.dtype), total) ** 2).sum())
    return counts_through_voxel(model, total) * signal**2


def counts_through_voxel(model: Model, total: Float[Array, ""]) -> Float[Array, ""]:
    """About how many counts have a line that passes through any one voxel."""
    shape = model.operator.in_shape
    voxels = math.prod(shape)
    return total * (min(max(shape, default=1), math.sqrt(voxels)) / voxels)


def nested_order(count: int) -> list[int]:
    """An order in which each run of subsets makes up one subset of a divisor, in that divisor's own order."""
    if count == 1:
        return [0]
    coarser = _divisors(count)[1]
    return [first + step for first in nested_order(coarser) for step in range(0, count, coarser)]


def checked_subsets(model: Model, subsets: int) -> int:
    subsets = whole_number("subsets", subsets)
    if subsets > model.views > 0:
        raise ValueError(f"`subsets={subsets}` exceeds the {model.views} views. Use at most {model.views}.")
    return subsets


def warn_if_sparse(model: Model, counts: Array | Term, subsets: int) -> None:
    if is_traced(total := total_counts(counts)):
        return
    each = float(counts_through_voxel(model, total)) / subsets
    if subsets > 1 and 0 < each < _TOO_FEW_COUNTS:
        warnings.warn(
            f"With {subsets} subsets, only about {each:.2g} counts of each pass through a voxel, so many "
            "voxels will be set to 0. Leave `subsets` out to have it chosen from the counts.",
            SparseSubsetsWarning,
            stacklevel=4,
        )


def _divisors(count: int) -> list[int]:
    """`count`, and what is left after each division by the smallest prime factor."""
    if count == 1:
        return [1]
    return [count, *_divisors(count // next(n for n in range(2, count + 1) if count % n == 0))]
