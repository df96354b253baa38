"""Models whose data stay on the host or on disk, and reach the device a subset at a time.

Compiled code fetches each subset through a callback, so a solver runs the same program wherever its data lie.
"""

from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxpet.models.base import AnyModel, Model, check_is_whole
from jaxpet.models.placement import Placement
from jaxpet.physics.host_array import HostArray
from jaxpet.physics.terms import PerBin, checked

Tree = TypeVar("Tree")

# A NumPy array of counts that is larger than this is never copied to the device whole.
_LARGEST_COPY_BYTES = 2**30


def stream(model: AnyModel, *, factors: PerBin | None = None, background: PerBin | None = None) -> AnyModel:
    """The same model, for data that do not fit in memory. Solvers then read one subset at a time.

    Args:
        model: A model that is not sharded. Its counts are a NumPy array, usually memory-mapped.
        factors, background: In place of the model's own, for arrays that must stay on disk too.

    Example:
        >>> result = map_estimate(stream(model), np.load("prompts.npy", mmap_mode="r"), prior)
    """
    check_is_whole(model)

    def kept(name: str, own: PerBin, given: PerBin | None) -> PerBin:
        if isinstance(given, np.ndarray) and given.ndim:
            return HostArray(name, given, model.data_shape, model.operator.view_axis)
        return own if given is None else checked(name, given, model.data_shape)

    terms = kept("factors", model.factors, factors), kept("background", model.background, background)
    return model.placed(Streamed(model.placement.is_list), model.operator, *terms)


class Streamed(Placement):
    """In the order of the measurement, with the counts left on the host."""


def stays_on_host(model: Model, counts: Any) -> bool:
    if not isinstance(counts, np.ndarray) or counts.size == 0:
        return False
    is_huge = type(model.placement) is Placement and counts.nbytes > _LARGEST_COPY_BYTES
    return is_huge or isinstance(model.placement, Streamed)


def expecting(tree: Tree, model: Model, indices: Int[Array, " subset"], done: Array, count: int) -> Tree:
    """Tell the host arrays in `tree` that these subsets are read in turn, and how many of them have been."""

    def told(node: Any) -> Any:
        if not isinstance(node, HostArray):
            return node
        views = jax.vmap(lambda index: model.placement.subset_views(model.operator, index, count)[0])(indices)
        upcoming = jnp.where(jnp.arange(len(indices))[:, None] > done, views, -1)
        return eqx.tree_at(lambda array: array.upcoming, node, upcoming, is_leaf=lambda leaf: leaf is None)

    return jax.tree.map(told, tree, is_leaf=lambda node: isinstance(node, HostArray))
