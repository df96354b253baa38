"""Events to a sinogram, and a sinogram to events."""

from collections.abc import Iterable

import jax
import numpy as np
from jaxtyping import ArrayLike, Int, PRNGKeyArray, Shaped

from jaxpet._checks import check_nonnegative, check_shape
from jaxpet.geometry import Events, Lines
from jaxpet.geometry.bins import binned_chunks
from jaxpet.geometry.sinogram import Geometry
from jaxpet.physics.terms import view_blocks


def histogram(
    events: Events | Lines | Iterable[Events | Lines],
    geometry: Geometry,
    dtype: jax.typing.DTypeLike = np.int32,
) -> Shaped[np.ndarray, "..."]:
    """Count events into a sinogram of `geometry.shape`. Padding and events outside it are left out.

    Args:
        events: One list, or the chunks of one too long for memory. Only its prompts are counted, unless it
            has none, as in `events.delayed`.
        geometry: Any span and mashing. Its time-of-flight bins may be wider than the events', or absent.
        dtype: The type of the counts. A narrower one saves memory, and is an error if a bin overflows.
    """
    counts, total = np.zeros(geometry.shape, np.dtype(dtype)), 0  # pyright: ignore
    has_prompts = False
    for chunk in [events] if isinstance(events, Events | Lines) else events:
        is_prompt = chunk.is_prompt if isinstance(chunk, Events) else None
        if not has_prompts and is_prompt is not None and is_prompt.any():
            has_prompts = True
            if total:
                # The chunks so far held only delayed events.
                counts[...], total = 0, 0
        for part, bins in binned_chunks(chunk, geometry):
            bins = bins[(bins >= 0) & is_prompt[part] if has_prompts and is_prompt is not None else bins >= 0]
            np.add.at(counts.reshape(-1), bins, counts.dtype.type(1))
            total += len(bins)
    if counts.sum(dtype=np.float64) != total:
        raise ValueError(f"Some bins hold more counts than `dtype={counts.dtype}` can. Use a wider type.")
    return counts


def events_from_sinogram(counts: ArrayLike, geometry: Geometry, key: PRNGKeyArray | None = None) -> Lines:
    """One event for each count, along its bin's line. With a `key` they are shuffled, as in a real scan."""
    check_shape("counts", counts, geometry.shape)
    check_nonnegative("counts", counts, "Pass the raw prompts, with nothing subtracted.")
    counts, found = np.asarray(counts), []
    views = geometry.shape[-2]
    for block, count in view_blocks(views, counts.size // views):
        part = geometry.view_range(block[0], block[0] + count)
        values = counts[..., block[0] : block[0] + count, :].ravel()
        bins = np.flatnonzero(values)
        repeats = values[bins].astype(np.int64)
        if (repeats != values[bins]).any():
            raise ValueError(
                "`counts` holds fractions. Pass the raw prompts, or draw some with `model.sample`."
            )
        found.append(events_in_bins(part, bins.repeat(repeats)))
    return joined(found, None if key is None else generator(key))


def events_in_bins(geometry: Geometry, bins: Int[np.ndarray, " event"]) -> Lines:
    """The events of flat indices into `geometry.shape`."""
    tof, (start, end) = (
        geometry.tof,
        (points.reshape(-1, points.shape[-1]) for points in geometry.endpoints()),
    )
    time, line = np.divmod(bins, len(start))
    # Signed, so that centring the bins does not wrap round.
    tof_bin = None if tof is None else time.astype(np.int16 if tof.bins < 2**15 else np.int32)
    return Lines(start.take(line, axis=0), end.take(line, axis=0), tof, tof_bin)


def joined(lists: list[Lines], shuffler: np.random.Generator | None) -> Lines:
    order = None if shuffler is None else shuffler.permutation(sum(map(len, lists)))

    def join(*arrays: np.ndarray) -> np.ndarray:
        values = np.concatenate(arrays)
        return values if order is None else values.take(order, axis=0)

    return jax.tree.map(join, *lists)


def generator(key: PRNGKeyArray) -> np.random.Generator:
    """NumPy's generator, since the length of a list is not known in advance."""
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))
