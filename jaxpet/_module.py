"""The base class of the library's objects: a pytree that `jax.jit` takes as a function, and that prints."""

import dataclasses
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import numpy as np
import wadler_lindig

from jaxpet._checks import is_traced
from jaxpet._printing import describe, listing


class Module(eqx.Module):
    """An `eqx.Module` that can be hashed although it holds arrays, and that prints their values.

    Declare a field of codes as `eqx.field(metadata={"names": SomeEnum})` to print it by name, and one that
    would not interest a user as `eqx.field(repr=False)`. Override `_shown` to print something else.
    """

    def __hash__(self) -> int:
        try:
            return super().__hash__()
        except TypeError:
            # Reading arrays would be slow. A module keeps its own alive, so no other can have their ids.
            return hash((type(self), *map(id, jax.tree.leaves(self))))

    def __eq__(self, other: object) -> bool:
        # JAX's caches ask this in the middle of a trace, and need a plain answer.
        if self is other:
            return True
        if type(self) is not type(other):
            return False
        (leaves, structure), (others, other_structure) = jax.tree.flatten(self), jax.tree.flatten(other)
        return structure == other_structure and all(map(_same_leaf, leaves, others))  # pyright: ignore

    def __repr__(self) -> str:
        return listing(f"{type(self).__name__}(", self._shown(), ")")

    def __pdoc__(self, **_: Any) -> wadler_lindig.AbstractDoc:
        """How Equinox prints this inside a module of the user's."""
        return wadler_lindig.TextDoc(repr(self))

    def _shown(self) -> list[str]:
        """What `repr` lists between the brackets."""
        return [
            f"{field.name}={describe(value, field.metadata.get('names'))}"
            for field in dataclasses.fields(self)
            if field.repr and (value := getattr(self, field.name, None)) is not None
        ]

    if not TYPE_CHECKING:

        def __getattribute__(self, name: str) -> Any:
            # Equinox's own bound methods would compare the arrays with JAX, bypassing `__eq__` above.
            value = object.__getattribute__(self, name)
            if type(value) is types.MethodType and value.__self__ is self and not name.startswith("__"):
                return BoundMethod(value.__func__, self)
            return value


class BoundMethod(Module):
    """A method together with its module, as a pytree."""

    __func__: Callable[..., Any] = eqx.field(static=True)
    __self__: Module

    def __init__(self, function: Callable[..., Any], module: Module) -> None:
        self.__func__, self.__self__ = function, module
        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            if hasattr(function, name):
                object.__setattr__(self, name, getattr(function, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """Gives `help` and `jax.jit` the method's signature."""
        return types.MethodType(self.__func__, self.__self__)

    def __repr__(self) -> str:
        return f"<method {getattr(self, '__name__', '')} of {type(self.__self__).__name__}>"


def _same_leaf(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if is_traced(a, b):
        return False
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return a.dtype == b.dtype and np.array_equal(a, b)
    with jax.ensure_compile_time_eval():
        return bool(eqx.tree_equal(a, b))
