"""What sinogram geometries share: lines by angle and offset, and subsets of views."""

import copy
from typing import Self

import equinox as eqx
import numpy as np
from jaxtyping import Float

from jaxpet._checks import whole_number
from jaxpet._module import Module
from jaxpet.geometry.tof import TOF, checked_tof

Points = Float[np.ndarray, "view radial 2"]


class ViewGeometry(Module):
    """A geometry whose lines are grouped into views.

    `views` counts the views of the whole sinogram, and `view_indices` lists those that a subset keeps.
    """

    views: int = eqx.field(static=True)
    view_indices: range = eqx.field(static=True)
    tof: TOF | None = eqx.field(static=True)

    def subset(self, index: int, count: int) -> Self:
        """Keep the views `index::count`."""
        index, count = whole_number("index", index, 0), whole_number("count", count)
        if count > len(self.view_indices):
            raise ValueError(f"There are only {len(self.view_indices)} views for {count} subsets. Use fewer.")
        if index >= count:
            raise ValueError(f"`index` must lie between 0 and {count - 1}, but it is {index}.")
        return self._replace("view_indices", self.view_indices[index::count])

    def view_range(self, start: int, stop: int) -> Self:
        """Keep the views `start:stop`."""
        return self._replace("view_indices", self.view_indices[start:stop])

    def all_views(self) -> Self:
        """The whole sinogram that this may be a subset of."""
        return self._replace("view_indices", range(self.views))

    def with_tof(self, tof: TOF | None) -> Self:
        """The same lines with other time-of-flight bins, or with none."""
        return self._replace("tof", checked_tof(tof))

    @property
    def _tof_shape(self) -> tuple[int, ...]:
        return () if self.tof is None else (self.tof.bins,)

    def _replace(self, field: str, value: object) -> Self:
        # `eqx.tree_at` cannot reach static fields.
        changed = copy.copy(self)
        object.__setattr__(changed, field, value)
        return changed


def parallel_lines(
    angle: Float[np.ndarray, " view"],
    offset_mm: Float[np.ndarray, " radial"],
    half_length_mm: float | Float[np.ndarray, " radial"],
) -> tuple[Points, Points]:
    """Starts and ends, as `(y, x)`. At angle 0 a line runs from +y to -y and its offset is x."""
    sin, cos = np.sin(angle)[:, None], np.cos(angle)[:, None]
    middle = np.stack([offset_mm * sin, offset_mm * cos], axis=-1)
    to_start = np.stack([half_length_mm * cos, -half_length_mm * sin], axis=-1)
    return middle + to_start, middle - to_start


def offsets_from_axis(start: Points, end: Points) -> Float[np.ndarray, "view radial"]:
    """Each line's signed distance from the scanner's axis, as `parallel_lines` takes it."""
    cross = start[..., 0] * end[..., 1] - start[..., 1] * end[..., 0]
    return cross / np.linalg.norm(end - start, axis=-1)
