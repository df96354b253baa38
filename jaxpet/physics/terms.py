"""A value for each bin that stays in a compact form, and is expanded only for the bins in use.

An array that broadcasts to the sinogram is the simplest such value, so the functions here take either.
"""

import abc
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxpet._checks import all_nonnegative, as_float, check_array, check_nonnegative, is_traced
from jaxpet._module import Module
from jaxpet.geometry import Events, Lines
from jaxpet.geometry.bins import Bins, bins_of_events, chunks
from jaxpet.geometry.sinogram import Geometry

Shape = tuple[int, ...]

# 1 GiB in float32: more than any clinical sinogram has lines, and far fewer than it has bins with TOF.
MOST_EXPANDED = 2**28
_BINS_IN_A_BLOCK = 2**22


class Term(Module):
    """Factors or a background of one geometry. A model takes a term wherever it takes an array.

    A subclass defines `shape` and `on_views`. Terms and arrays combine with `*` and `+`, and stay compact.
    """

    # Makes NumPy leave `array * term` to `__rmul__`.
    __array_priority__ = 1000

    @property
    @abc.abstractmethod
    def shape(self) -> Shape:
        """The shape of all its values. It has the sinogram's rank, and broadcasts to its shape."""

    @abc.abstractmethod
    def on_views(self, views: Int[Array, " view"]) -> Float[Array, "..."]:
        """The values in these views, which may be traced."""

    def on_events(self, events: Events | Lines, geometry: Geometry) -> Float[ArrayLike, " event"]:
        """The value of the bin of its `geometry` that each event falls in, or 0 if there is none."""
        return self.on_bins(bins_of_events(events, geometry), geometry.shape)

    def on_bins(self, bins: Bins, shape: Shape) -> Float[ArrayLike, " event"]:
        """The values at flat indices into the sinogram's `shape`, and 0 at an index of -1."""
        views, radial = shape[-2:]
        # Sixteen bits sort in linear time. Events without a bin go last.
        view = np.empty(len(bins), np.uint16 if views < 2**16 else np.uint32)
        for part in chunks(len(bins)):
            view[part] = np.where(bins[part] < 0, views, bins[part] // radial % views)
        order = np.argsort(view, kind="stable")
        first_event = np.searchsorted(view[order], np.arange(views + 1, dtype=view.dtype))
        found = []
        for block, count in view_blocks(views, math.prod(self.shape) // views):
            chosen = bins[order[first_event[block[0]] : first_event[block[0] + count]]]
            if len(chosen) or not found:
                row, line = np.divmod(chosen, views * radial)
                in_block = row * (len(block) * radial) + line - block[0] * radial
                found.append(on_bins(on_views(self, block), in_block, (*shape[:-2], len(block), radial)))
        place = np.empty_like(order)
        place[order] = np.arange(len(order))
        xp = _numpy_for(found)
        return xp.concatenate([*found, np.zeros(len(bins) - first_event[-1], found[0].dtype)])[place]

    @property
    def ndim(self) -> int:
        """The length of `shape`."""
        return len(self.shape)

    @property
    def view_axis(self) -> int:
        """The axis of `shape` that counts the views."""
        return -2

    def expanded(self) -> Float[Array, "..."]:
        """All its values."""
        return _expanded(self)

    def total(self) -> Float[Array, ""]:
        """The sum of all its values."""
        return _total(self)

    def is_valid(self) -> Bool[Array, ""]:
        """Whether the values are usable. Construction cannot check traced ones."""
        arrays = jax.tree.leaves(eqx.filter(self, eqx.is_inexact_array))
        return jnp.array([jnp.isfinite(array).all() for array in arrays], bool).all()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.expanded(), dtype)

    def __mul__(self, other: "ArrayLike | Term") -> "Term":
        return times(self, other)

    def __add__(self, other: "ArrayLike | Term") -> "Term":
        return plus(self, other)

    def __truediv__(self, number: ArrayLike) -> "Term":
        return times(self, 1 / number)  # pyright: ignore[reportOperatorIssue]

    __rmul__, __radd__ = __mul__, __add__


PerBin = ArrayLike | Term


class _Combination(Term):
    parts: tuple[Array | Term, ...]

    @staticmethod
    @abc.abstractmethod
    def combine(a: Any, b: Any) -> Any: ...

    @classmethod
    def of(cls, parts: Iterable[PerBin]) -> Any:
        terms = tuple(part for part in parts if isinstance(part, Term))
        arrays = [part for part in parts if not isinstance(part, Term)]
        if not terms and len(arrays) == 1:
            return jnp.asarray(arrays[0])
        if not terms:
            return _combined(cls.combine, *arrays)
        # Joining the arrays would make a large one of small ones, or a copy.
        return terms[0] if len(terms) == 1 and not arrays else cls((*terms, *map(jnp.asarray, arrays)))

    @property
    def shape(self) -> Shape:
        return np.broadcast_shapes(*(part.shape for part in self.parts))

    def on_views(self, views: Int[Array, " view"]) -> Float[Array, "..."]:
        return _combined(self.combine, *(on_views(part, views) for part in self.parts))

    def on_bins(self, bins: Bins, shape: Shape) -> Float[ArrayLike, " event"]:
        return functools.reduce(self.combine, (on_bins(part, bins, shape) for part in self.parts))

    def is_valid(self) -> Bool[Array, ""]:
        valid = [part.is_valid() if isinstance(part, Term) else all_nonnegative(part) for part in self.parts]
        return jnp.stack(valid).all()


class Product(_Combination):
    @staticmethod
    def combine(a: Any, b: Any) -> Any:
        return a * b


class Sum(_Combination):
    @staticmethod
    def combine(a: Any, b: Any) -> Any:
        return a + b

    def total(self) -> Float[Array, ""]:
        return jnp.stack([total(part, self.shape) for part in self.parts]).sum()


def check_broadcasts(name: str, values: PerBin, shape: Shape) -> None:
    check_array(name, values)
    given = np.shape(values)
    if len(given) > len(shape) or any(
        n not in (1, m) for n, m in zip(given[::-1], shape[::-1], strict=False)
    ):
        raise ValueError(
            f"`{name}` has shape {given}, which does not broadcast to the data's shape {shape}. "
            "Give one number, or an array from the same geometry."
        )


def checked(name: str, values: PerBin, shape: Shape) -> Any:
    """Check factors or a background, and keep them as small as they were given."""
    check_broadcasts(name, values, shape)
    if isinstance(values, Term):
        return values
    check_nonnegative(name, values, "Give finite values of at least 0; a dead bin has a factor of 0.")
    return jnp.asarray(values, float) if isinstance(values, int | float) else as_float(values)


def times(*parts: PerBin) -> Any:
    """The product of values that broadcast together: an array if all are arrays, and otherwise a term."""
    return Product.of(parts)


def plus(*parts: PerBin) -> Any:
    """Their sum, likewise."""
    return Sum.of(parts)


def on_views(values: PerBin, views: Int[ArrayLike, " view"]) -> Any:
    """The part in these views. A host array, such as a file's, stays on the host and is not read whole."""
    if isinstance(values, Term):
        return _on_views(values, jnp.asarray(views, jnp.int32))
    if np.ndim(values) < 2 or np.shape(values)[-2] == 1:
        return values
    if isinstance(values, np.ndarray) and not is_traced(views):
        return values[..., np.asarray(views), :]
    return jnp.take(values, views, axis=-2, mode="clip")


def on_bins(values: PerBin, bins: Bins, shape: Shape) -> Any:
    """The values at flat indices into `shape`, and 0 at an index of -1."""
    if isinstance(values, Term):
        return values.on_bins(bins, shape)
    # On the host, a new number of events compiles nothing.
    xp = _numpy_for(values)
    own = (1,) * (len(shape) - np.ndim(values)) + np.shape(values)
    strides = [math.prod(own[axis + 1 :]) * (size > 1) for axis, size in enumerate(own)]
    flat, found = xp.asarray(values).reshape(-1), []
    for part in chunks(max(1, len(bins)), len(bins) + 1 if xp is jnp else 2**18):
        index = np.maximum(bins[part], 0)
        if np.shape(values) == shape[len(shape) - np.ndim(values) :] or own[1:] == shape[1:]:
            index %= flat.size
        else:
            index = np.dot(strides, np.unravel_index(index, shape))
        found.append(xp.where(bins[part] >= 0, flat[index], 0))
    return xp.concatenate(found)


def total(values: PerBin, shape: Shape) -> Float[Array, ""]:
    """The sum over all bins of `shape`."""
    own = values.total() if isinstance(values, Term) else jnp.sum(values)
    return own * (math.prod(shape) / max(1, math.prod(np.shape(values))))


def expanded(values: PerBin) -> Array:
    """All values, as an array."""
    return values.expanded() if isinstance(values, Term) else jnp.asarray(values)


def expanded_if_small(values: PerBin) -> Any:
    """An array if that is affordable, for it is quicker to read and easier to handle."""
    return expanded(values) if math.prod(np.shape(values)) <= MOST_EXPANDED else values


def view_blocks(views: int, bins_per_view: int) -> Iterator[tuple[Int[np.ndarray, " view"], int]]:
    """Runs of views that fit in memory, and how many of each are new.

    All have one length, and so share a compiled program: the last is filled up with its last view.
    """
    blocks = math.ceil(views / max(1, _BINS_IN_A_BLOCK // max(1, bins_per_view)))
    length = math.ceil(views / blocks)
    for first in range(0, views, length):
        yield np.minimum(first + np.arange(length), views - 1), min(length, views - first)


def _numpy_for(*values: Any) -> Any:
    return jnp if is_traced(values) else np


@functools.partial(jax.jit, static_argnums=0)
def _combined(combine: Any, *arrays: ArrayLike) -> Array:
    return functools.reduce(combine, jnp.broadcast_arrays(*arrays))


@eqx.filter_jit
def _on_views(term: Term, views: Int[Array, " view"]) -> Float[Array, "..."]:
    return term.on_views(views)


@eqx.filter_jit
def _expanded(term: Term) -> Float[Array, "..."]:
    axis, views = term.view_axis, term.shape[term.view_axis]
    (block, _), *others = view_blocks(views, math.prod(term.shape) // views)
    if not others:
        return term.on_views(jnp.asarray(block, jnp.int32))

    # Filled in place, a block at a time, so that temporaries are no larger than a block.
    def fill(values: Array, first: Array) -> tuple[Array, None]:
        part = term.on_views(first + jnp.arange(len(block), dtype=jnp.int32))
        return jax.lax.dynamic_update_slice_in_dim(values, part, first, axis), None

    dtype = jax.eval_shape(term.on_views, jnp.asarray(block, jnp.int32)).dtype
    firsts = np.minimum(np.arange(0, views, len(block)), views - len(block)).astype(np.int32)
    return jax.lax.scan(fill, jnp.zeros(term.shape, dtype), jnp.asarray(firsts))[0]


@eqx.filter_jit
def _total(term: Term) -> Float[Array, ""]:
    views = jnp.arange(term.shape[term.view_axis], dtype=jnp.int32)
    return jax.lax.map(lambda view: term.on_views(view[None]).sum(), views).sum()
