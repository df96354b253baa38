"""A term that is a NumPy array, perhaps a file's, which compiled code reads through a callback."""

import itertools
import weakref
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxpet._checks import check_nonnegative, device_dtype
from jaxpet._mapped import slabs
from jaxpet.physics.terms import Shape, Term, check_broadcasts

# Subsets share the file's pages, so one sweep through it reads this many bytes' worth of them.
_SWEEP_BYTES = 2**30

# Programs know an array by a number, so they serve any array of its shape and keep none alive.
_arrays: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()
_read_ahead: dict[int, dict[bytes, np.ndarray]] = {}
_numbers = itertools.count()


class HostArray(Term):
    """A NumPy array that compiled code reads by views.

    Attributes:
        ticket: The array's number. It keeps the array alive.
        upcoming: The views of the subsets that will be read next, a row for each, and -1 in rows to ignore.
    """

    ticket: Int[np.ndarray, " 1"] = eqx.field(repr=False)
    upcoming: Int[Array, "subset view"] | None = eqx.field(repr=False)
    sum: Float[np.ndarray, ""]
    dtype: np.dtype = eqx.field(static=True)
    extent: tuple[int, ...] = eqx.field(static=True)
    axis: int = eqx.field(static=True, repr=False)

    def __init__(self, name: str, array: np.ndarray, shape: Shape, view_axis: int = -2) -> None:
        check_broadcasts(name, array, shape)
        self.axis, number = view_axis, next(_numbers)
        _arrays[number], self.ticket, self.upcoming = array, np.array([number], np.int32), None
        weakref.finalize(self.ticket, lambda _: _read_ahead.pop(number, None), array)
        extent = [1] * (len(shape) - array.ndim) + list(array.shape)
        repeats, extent[self.axis] = shape[view_axis] / extent[self.axis], shape[view_axis]
        self.extent, self.sum = tuple(extent), np.array(repeats * _checked_sum(name, array))
        self.dtype = device_dtype(array.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.extent

    @property
    def view_axis(self) -> int:
        return self.axis

    def on_views(self, views: Int[Array, " view"]) -> Array:
        shape = list(self.extent)
        shape[self.axis] = len(views)
        upcoming = self.upcoming
        if upcoming is None or upcoming.shape[1] != len(views):
            upcoming = views[None][:0]
        fetch = _Fetch(tuple(shape), self.dtype, self.axis)
        result = jax.ShapeDtypeStruct(fetch.shape, self.dtype)
        return jax.pure_callback(fetch, result, self.ticket, views, upcoming, vmap_method="sequential")

    def total(self) -> Float[Array, ""]:
        return jnp.asarray(self.sum)

    def is_valid(self) -> Bool[Array, ""]:
        return jnp.array(True)


class _Fetch(eqx.Module):
    """Reads a subset of this shape, and as many of the upcoming ones as one sweep may hold."""

    shape: tuple[int, ...]
    dtype: np.dtype
    axis: int

    def __call__(self, ticket: Any, views: Any, upcoming: Any) -> np.ndarray:
        number, views, upcoming = int(np.asarray(ticket)[0]), np.asarray(views), np.asarray(upcoming)
        waiting = _read_ahead.setdefault(number, {})
        if (part := waiting.pop(views.tobytes(), None)) is not None:
            return part
        waiting.clear()
        array, axis = np.asarray(_arrays[number]), self.axis % len(self.shape)
        array = array[(None,) * (len(self.shape) - array.ndim)]
        together = max(1, _SWEEP_BYTES // (int(np.prod(self.shape)) * self.dtype.itemsize))
        wanted = [views, *upcoming[upcoming[:, 0] >= 0]][:together]
        parts = [np.empty(self.shape, self.dtype) for _ in wanted]
        for where in slabs(array, axis):
            for subset, part in zip(wanted, parts, strict=True):
                part[where] = array[where][(slice(None),) * axis + (subset % array.shape[axis],)]
        waiting.update((subset.tobytes(), part) for subset, part in zip(wanted[1:], parts[1:], strict=True))
        return parts[0]


def _checked_sum(name: str, array: np.ndarray) -> float:
    """The sum, from a sweep that also finds bad values before any time is spent on the run."""
    total = 0.0
    for where in slabs(array, array.ndim - 1):
        slab = array[where]
        if slab.dtype.kind != "u":
            label = f"{name}[{', '.join(f'{axis.start}:{axis.stop}' for axis in where)}]" if where else name
            check_nonnegative(label, slab, "Give finite values of at least 0, and counts as raw prompts.")
        total += float(slab.sum(dtype=np.uint64 if slab.dtype.kind == "u" else float))
    return total
