"""Going through an array that may be a mapped file, without keeping the file's pages."""

import itertools
import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np

# Mapped pages count as the process's memory until they are released.
_SLAB_BYTES = 2**27


def slabs(array: np.ndarray, axes: int) -> Iterator[tuple[slice, ...]]:
    """Cut the array along its first `axes`, and release its file's pages after each piece."""
    cuts, size = [], array.nbytes
    for length in array.shape[:axes]:
        if size > _SLAB_BYTES:
            size //= length
            step = max(1, _SLAB_BYTES // size)
            cuts.append([slice(first, first + step) for first in range(0, length, step)])
    for where in itertools.product(*cuts):
        yield where
        release(array)


def release(array: Any) -> None:
    """Give back the pages that have been read, if the array is a file's. They stay in the system's cache."""
    while isinstance(getattr(array, "base", None), np.ndarray):
        array = array.base
    # A copy-on-write map would lose the changes made to it. Windows has no such call.
    if isinstance(array, np.memmap) and array.mode != "c" and hasattr(array.base, "madvise"):
        array.base.madvise(mmap.MADV_DONTNEED)  # pyright: ignore
