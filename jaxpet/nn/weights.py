"""A network's weights on disk: a NumPy `.npz` archive, with a description of the architecture they fit."""

import copy
import dataclasses
import os
from pathlib import Path
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from jaxpet.io.archive import Archive
from jaxpet.nn.unrolled import Unrolled
from jaxpet.operators.frozen import Frozen, freeze, thaw

Net = TypeVar("Net")

_FORMAT = Archive("jaxpet_weights", 1, "`jaxpet.nn.save`", "Copy or save it again.")


def save(path: str | os.PathLike[str], network: PyTree, *, overwrite: bool = False) -> None:
    """Write the arrays of a network, or any pytree, to exactly this path. It appears whole or not at all."""
    path, arrays = Path(path), {name: _portable(leaf) for name, leaf in _arrays(network).items()}
    if not arrays:
        raise ValueError(
            f"`network` is a {type(network).__name__} with no weights. Call `save(path, network)`."
        )
    for name, values in arrays.items():
        if not np.isfinite(values).all():
            raise ValueError(
                f"`{name}` is not finite, so nothing was saved. Train with a lower learning rate."
            )
    _FORMAT.write(path, _settings(network, "network"), arrays, overwrite)


def load(path: str | os.PathLike[str], like: Net) -> Net:
    """A copy of `like` with the weights from a file. Build it as the saved one was built, with any key.

    An unrolled network gets the file's own start settings, since its weights were trained for them.
    """
    _, settings, stored = _FORMAT.read(Path(path))

    def started(keys: Any, node: Any) -> Any:
        if not isinstance(node, Unrolled):
            return node
        node = copy.copy(node)
        for field in ("start_iterations", "start_subsets"):
            value = settings.get(f"{_name(keys)}.{field}")
            object.__setattr__(node, field, None if value is None else int(value))
        return node

    like = jax.tree.map_with_path(started, like, is_leaf=lambda node: isinstance(node, Unrolled))
    arrays = _arrays(like)
    saved = settings | {name: f"an array of shape {values.shape}" for name, values in stored.items()}
    given = _settings(like, "network") | {name: f"an array of shape {a.shape}" for name, a in arrays.items()}
    for name in given | saved:
        # A setting on one side only may come from another version of a library's layer.
        matters = name in stored or name in arrays or (name in saved and name in given)
        if matters and saved.get(name) != given.get(name):
            raise ValueError(
                f"{path} holds another architecture: `{name}` is {saved.get(name, 'missing')} in the file, "
                f"but {given.get(name, 'missing')} in `like`. Build `like` as the saved network was built."
            )

    def loaded(keys: Any, leaf: Any) -> Any:
        if isinstance(leaf, Frozen):
            return freeze(stored[_name(keys)])
        return jnp.asarray(stored[_name(keys)], leaf.dtype) if _is_weight(leaf) else leaf

    return jax.tree.map_with_path(loaded, like, is_leaf=lambda node: isinstance(node, Frozen))


def _is_weight(leaf: Any) -> bool:
    return eqx.is_array(leaf) and not jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _name(keys: Any, root: str = "network") -> str:
    return root + jax.tree_util.keystr(keys)


def _arrays(network: PyTree) -> dict[str, Any]:
    return {_name(keys): leaf for keys, leaf in jax.tree.leaves_with_path(thaw(network)) if _is_weight(leaf)}


def _portable(leaf: Any) -> np.ndarray:
    # NumPy's format has no bfloat16.
    return np.asarray(leaf, np.float32 if leaf.dtype == jnp.bfloat16 else None)


def _settings(tree: PyTree, root: str) -> dict[str, str]:
    """The classes, functions and plain values in a network, those in static fields included."""
    found = {}
    for keys, node in jax.tree.leaves_with_path(tree, is_leaf=lambda node: isinstance(node, eqx.Module)):
        name = _name(keys, root)
        if isinstance(node, eqx.Module):
            found[name] = type(node).__name__
            for field in dataclasses.fields(node):
                found |= _settings(getattr(node, field.name, None), f"{name}.{field.name}")
        elif isinstance(node, int | float | str):
            found[name] = repr(node)
        elif hasattr(node, "__name__"):
            found[name] = node.__name__
    return found
