"""Arbitrary lines, and list-mode events."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxpet._checks import as_array, is_traced
from jaxpet._module import Module
from jaxpet.geometry.tof import TOF, checked_tof


class Lines(Module):
    """Line segments in any direction. A segment of no length gives 0, and pads a list of events.

    Args:
        start: One end of each line, `(n, 3)` as `(z, y, x)` or `(n, 2)` as `(y, x)`, in mm. It may be traced.
        end: The other end.
        tof: Time-of-flight bins. Without `tof_bin` or `tof_mm`, a projection has all bins: `(tof, n)`.
        tof_bin: The bin of each event, from 0 at the start's side.
        tof_mm: In place of `tof_bin`, each event's measured position from the midpoint towards the end.
            Projections are then densities, per mm of that position.
        tof_fwhm_mm: Each event's own resolution, in place of `tof.fwhm_mm`. With `tof_mm` it replaces `tof`.
    """

    start: Float[Array | np.ndarray, "n dim"]
    end: Float[Array | np.ndarray, "n dim"]
    tof: TOF | None = eqx.field(static=True)
    tof_bin: Int[Array | np.ndarray, " n"] | None
    tof_mm: Float[Array | np.ndarray, " n"] | None
    tof_fwhm_mm: Float[Array | np.ndarray, " n"] | None

    def __init__(
        self,
        start: ArrayLike,
        end: ArrayLike,
        tof: TOF | None = None,
        tof_bin: ArrayLike | None = None,
        *,
        tof_mm: ArrayLike | None = None,
        tof_fwhm_mm: ArrayLike | None = None,
    ) -> None:
        self.start, self.end, self.tof = _finite("start", start), _finite("end", end), checked_tof(tof)
        if self.start.ndim != 2 or self.start.shape[1] not in (2, 3):
            raise ValueError(
                f"`start` has shape {self.start.shape}. Reshape it to (n, 3), or to (n, 2) in 2D."
            )
        if self.end.shape != self.start.shape:
            raise ValueError(
                f"`start` has shape {self.start.shape} but `end` has {self.end.shape}. "
                "Give both ends of every line."
            )
        if tof_fwhm_mm is not None and np.ndim(tof_fwhm_mm) == 0:
            tof_fwhm_mm = _array(tof_fwhm_mm)[None].repeat(len(self))
        self.tof_bin, self.tof_mm = self._per_line("tof_bin", tof_bin), self._per_line("tof_mm", tof_mm)
        self.tof_fwhm_mm = self._per_line("tof_fwhm_mm", tof_fwhm_mm)
        self._check_tof()

    def __len__(self) -> int:
        return self.start.shape[-2]

    def __getitem__(self, selection: slice | ArrayLike) -> "Lines":
        """The lines picked by a slice, a mask or an array of indices."""
        if np.ndim(selection) == 0 and not isinstance(selection, slice):  # pyright: ignore
            raise TypeError(
                "Select lines with a slice, a mask or an array of indices, such as `lines[i : i + 1]`."
            )
        if is_traced(self, selection):
            return jax.tree.map(lambda values: jnp.asarray(values)[selection], self)  # pyright: ignore
        # On the host, a new length compiles nothing.
        return jax.tree.map(lambda values: np.asarray(values)[selection], self)  # pyright: ignore

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of a projection."""
        has_all_bins = self.tof_bin is None and self.tof_mm is None
        return (self.tof.bins, len(self)) if self.tof is not None and has_all_bins else (len(self),)

    @property
    def counts(self) -> Int[Array, "*batch n"]:
        """What a solver takes as the counts of these events: 1 for each, and 0 for padding."""
        if is_traced(self):
            return jnp.any(self.start != self.end, axis=-1).astype(jnp.uint8)
        return as_array((np.asarray(self.start) != np.asarray(self.end)).any(axis=-1).astype(np.uint8))

    def without_tof(self) -> "Lines":
        """The same segments, as attenuation needs them."""
        return Lines(self.start, self.end)

    def padded(self, length: int | None = None) -> "Lines":
        """Add lines of no length, which cost almost nothing, so that lists of any length share one shape.

        By default the length is rounded up to a power of two.
        """
        length = 1 << max(0, len(self) - 1).bit_length() if length is None else length
        if length < len(self):
            raise ValueError(f"{len(self)} lines do not fit in `length={length}`. Use at least {len(self)}.")

        def pad(values: Any, fill: int = 0) -> Any:
            widths = [(0, length - len(self))] + [(0, 0)] * (values.ndim - 1)
            return (jnp if is_traced(values) else np).pad(values, widths, constant_values=fill)

        padded = jax.tree.map(pad, self)
        if self.tof_fwhm_mm is None:
            return padded
        return eqx.tree_at(lambda lines: lines.tof_fwhm_mm, padded, pad(self.tof_fwhm_mm, 1))

    @staticmethod
    def stack(lists: Sequence["Lines"], length: int | None = None) -> "Lines":
        """Pad lists to one length, by default the next power of two, and stack them for `jax.vmap`."""
        if len({jax.tree.structure(lines) for lines in lists}) != 1:
            raise ValueError("Give at least one list, and the same kind of time of flight in all of them.")
        length = len(max(lists, key=len).padded(length))
        return jax.tree.map(lambda *values: jnp.stack(values), *(lines.padded(length) for lines in lists))

    def _per_line(self, name: str, values: ArrayLike | None) -> Any:
        if values is None:
            return None
        array = _finite(name, values)
        if array.shape != (len(self),):
            raise ValueError(
                f"`{name}` has shape {array.shape}, but there are {len(self)} lines. Give one value for each."
            )
        return array

    def _check_tof(self) -> None:
        bins, widths = self.tof_bin, self.tof_fwhm_mm
        if bins is not None and self.tof_mm is not None:
            raise ValueError("Give `tof_bin` or `tof_mm`, not both.")
        if self.tof is None and (bins is not None or (self.tof_mm is None) != (widths is None)):
            raise ValueError("Time-of-flight values need their bins and resolution. Pass `tof=TOF(...)`.")
        if widths is not None and not is_traced(widths) and (np.asarray(widths) <= 0).any():
            raise ValueError("`tof_fwhm_mm` has values of 0 or less. Give each event's resolution in mm.")
        if self.tof is None or bins is None or len(self) == 0:
            return
        if not jnp.issubdtype(bins.dtype, jnp.integer):
            raise ValueError(f"`tof_bin` is {bins.dtype}. Give integers, or pass positions as `tof_mm`.")
        if (
            not is_traced(bins)
            and not 0 <= (values := np.asarray(bins)).min() <= values.max() < self.tof.bins
        ):
            raise ValueError(
                f"`tof_bin` runs from {values.min()} to {values.max()}, outside the bins 0 to "
                f"{self.tof.bins - 1}. If yours are centred on 0, add {self.tof.bins // 2}."
            )


def _array(values: ArrayLike) -> Any:
    # Host arrays stay on the host: a projector keeps its own ordered copy.
    return jnp.asarray(values) if isinstance(values, jax.Array) or is_traced(values) else np.asarray(values)


def _finite(name: str, values: ArrayLike) -> Any:
    array = _array(values)
    if not is_traced(array) and not (finite := np.isfinite(np.asarray(array))).all():
        first = np.unravel_index(finite.argmin(), finite.shape)[0]
        raise ValueError(f"`{name}` is NaN or infinite, first in line {first}. Drop or repair those lines.")
    return array
