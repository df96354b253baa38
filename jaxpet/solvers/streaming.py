"""OSEM on data that stay on disk."""

import itertools
import mmap
from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxpet._checks import check_nonnegative, check_shape, is_traced, whole_number
from jaxpet.models import EmissionModel, Model
from jaxpet.models.base import check_broadcasts
from jaxpet.models.sharding import Sharded
from jaxpet.solvers import loop
from jaxpet.solvers.em import Image, check_start_can_move, start_image
from jaxpet.solvers.osem import subset_update
from jaxpet.solvers.result import Reconstruction, Status

# Neighbouring subsets share the file's pages, so one sweep through it reads this many bytes' worth of them.
_SWEEP_BYTES = 2**30
# Mapped pages count as the process's memory until they are released.
_SLAB_BYTES = 2**27

Parts = dict[str, Any]


def streamed_osem(
    model: EmissionModel,
    counts: np.ndarray,
    subsets: int,
    iterations: int = 3,
    init: ArrayLike | Reconstruction | None = None,
    *,
    factors: np.ndarray | None = None,
    background: np.ndarray | None = None,
    after_pass: Callable[[Reconstruction], object] | None = None,
    progress: bool | None = None,
) -> Reconstruction:
    """`osem`, with one subset of the data on the device at a time. It cannot be traced.

    Args:
        model: The model of the whole sinogram.
        counts: A NumPy array, usually memory-mapped: `np.load(path, mmap_mode="r")`.
        subsets, iterations, init, progress: As in `osem`. More subsets need less memory for the data.
        factors, background: In place of the model's own, for arrays that must stay on disk too.
        after_pass: Called with the result so far after each pass, for instance to save it.

    Example:
        >>> result = streamed_osem(model, np.memmap("prompts.s", np.uint8, "r", shape=geometry.shape), 34)
    """
    _check_arguments(model, counts, init, factors, background)
    start, subsets = loop.checked_start(model, init), loop.checked_subsets(model, subsets)
    iterations, counts = whole_number("iterations", iterations, 0), np.asarray(counts)
    given = {"factors": factors, "background": background}
    terms = {
        name: _checked_term(name, values, counts.shape)
        for name, values in given.items()
        if values is not None
    }
    total = _checked_total("counts", counts)
    check_start_can_move(jnp.asarray(total > 0), start)
    dtype = loop.working_dtype(jnp.zeros((), counts.dtype.newbyteorder("=")), start)

    def stream(arrays: Parts) -> Iterator[tuple[Array, Parts]]:
        for index, parts in enumerate(_subsets(arrays, model.operator.view_axis, model.views, subsets)):
            yield jnp.int32(index), parts
            if bar is not None:
                loop.advance(bar)

    with loop.progress_bar("OSEM", subsets * (iterations + 1), counts.size * iterations, progress) as bar:
        only_factors = {name: values for name, values in terms.items() if name == "factors"}
        sensitivities = [
            _sensitivity(model, parts, index, subsets, dtype).block_until_ready()
            for index, parts in stream(only_factors)
        ]
        sensitivity = sum(sensitivities[1:], sensitivities[0])
        valid = model.is_valid() & jnp.isfinite(sensitivity).all()
        image, status = loop.judged(start_image(model, jnp.asarray(total, dtype), sensitivity, start), valid)
        so_far = Reconstruction(image, jnp.zeros(0, dtype), status, jnp.int32(0), jnp.int32(0))
        so_far = loop.resumed(so_far, init)
        for _ in range(iterations):
            if so_far.status != Status.OK:
                break
            fit, unexplained = jnp.zeros((), dtype), jnp.int32(0)
            for (index, parts), part_sensitivity in zip(
                stream(terms | {"counts": counts}), sensitivities, strict=True
            ):
                # The next subset is read while this one is projected, but no more may queue up.
                image, seen = _update(
                    model, parts, index, subsets, image.block_until_ready(), part_sensitivity
                )
                fit, unexplained = fit + seen[0], unexplained + seen[1]
            image, status = loop.judged(image, valid)
            # JAX would compile again for each length of the history.
            history = jax.device_put(np.append(so_far.history, fit))
            so_far = Reconstruction(image, history, status, so_far.iterations + 1, unexplained)
            if after_pass is not None and status == Status.OK:
                after_pass(so_far)
    return loop.reported(so_far)


def _check_arguments(model: Model, counts: Any, *others: Any) -> None:
    if not isinstance(model, EmissionModel) or isinstance(model, Sharded):
        raise TypeError(
            f"`model` is a {type(model).__name__}, but only a plain `EmissionModel` streams. Use `osem`."
        )
    if is_traced(model, counts, others):
        raise ValueError("`streamed_osem` reads its data as it goes, so it cannot be traced. Use `osem`.")
    check_shape("counts", counts, model.operator.out_shape)


def _checked_term(name: str, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    check_broadcasts(name, values, shape)
    values = np.asarray(values)[(None,) * (len(shape) - np.ndim(values))]
    _checked_total(name, values)
    return values


def _checked_total(name: str, array: np.ndarray) -> float:
    """The sum, from a sweep that also finds bad values before any time is spent on the run."""
    total = 0.0
    for where in _slabs(array, array.ndim - 1):
        slab = array[where]
        if slab.dtype.kind != "u":
            label = f"{name}[{', '.join(f'{axis.start}:{axis.stop}' for axis in where)}]" if where else name
            check_nonnegative(label, slab, "Give finite values of at least 0, and counts as raw prompts.")
        total += float(slab.sum(dtype=np.uint64 if slab.dtype.kind == "u" else float))
    return total


def _subsets(arrays: Parts, axis: int, views: int, count: int) -> Iterator[Parts]:
    """Each subset of the arrays in turn, ending with zeros where it has a view fewer than the first."""
    together = max(1, _SWEEP_BYTES * count // max(1, sum(array.nbytes for array in arrays.values())))
    for first in range(0, count, together):
        indices = range(first, min(first + together, count))
        read = {name: _read(array, axis, views, indices, count) for name, array in arrays.items()}
        for _ in indices:
            yield {name: parts.pop(0) for name, parts in read.items()}


def _read(array: np.ndarray, axis: int, views: int, indices: range, count: int) -> list[np.ndarray]:
    axis, shape = axis % array.ndim, list(array.shape)
    shape[axis] = views
    array, shape[axis] = np.broadcast_to(array, shape), -(-views // count)
    parts, before = [np.zeros(shape, array.dtype.newbyteorder("=")) for _ in indices], (slice(None),) * axis
    for where in _slabs(array, axis):
        for index, part in zip(indices, parts, strict=True):
            values = array[where][(*before, slice(index, None, count))]
            part[where][(*before, slice(values.shape[axis]))] = values
    return parts


def _slabs(array: np.ndarray, axes: int) -> Iterator[tuple[slice, ...]]:
    """Cut the array along its first `axes`, and release its file's pages after each piece."""
    cuts, size = [], array.nbytes
    for length in array.shape[:axes]:
        if size > _SLAB_BYTES:
            size //= length
            step = max(1, _SLAB_BYTES // size)
            cuts.append([slice(first, first + step) for first in range(0, length, step)])
    for where in itertools.product(*cuts):
        yield where
        _release(array)


def _release(array: Any) -> None:
    while isinstance(array.base, np.ndarray):
        array = array.base
    # A copy-on-write map would lose the changes made to it. Windows has no such call.
    if isinstance(array, np.memmap) and array.mode != "c" and hasattr(array.base, "madvise"):
        array.base.madvise(mmap.MADV_DONTNEED)  # pyright: ignore


def _subset_with(model: Model, terms: Parts, index: Int[Array, ""], count: int) -> Model:
    part = model.subset(index, count)
    values = (terms.get("factors", part.factors), terms.get("background", part.background))
    return eqx.tree_at(lambda model: (model.factors, model.background), part, values)


@eqx.filter_jit
def _sensitivity(model: Model, terms: Parts, index: Int[Array, ""], count: int, dtype: Any) -> Image:
    return _subset_with(model, terms, index, count).sensitivity(dtype)


@eqx.filter_jit
def _update(
    model: Model, parts: Parts, index: Int[Array, ""], count: int, image: Image, sensitivity: Image
) -> tuple[Image, tuple[Float[Array, ""], Int[Array, ""]]]:
    return subset_update(_subset_with(model, parts, index, count), parts["counts"], image, sensitivity)
