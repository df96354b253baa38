"""`parallelproj-core` at its best: z last in its image, planes fastest in its lines, and events sorted."""

import dataclasses

import numpy as np
import parallelproj_core as core
import scipy.special

import jaxpet as jp


@dataclasses.dataclass
class Peer:
    """Joseph's projector on the peer's layouts. `image` and `data` convert from jaxpet's."""

    start: np.ndarray  # (..., 3), as (x, y, z)
    end: np.ndarray
    grid: jp.ImageGrid
    tof: jp.TOF | None = None
    tof_bin: np.ndarray | None = None
    sigmas: float = 3.0
    tabulated: bool = False

    @classmethod
    def of_sinogram(cls, geometry: jp.SinogramGeometry | jp.ParallelBeam, grid: jp.ImageGrid) -> "Peer":
        ends = geometry.endpoints()
        if grid.ndim == 2:
            return cls(*(_z_last(np.pad(end, ((0, 0), (0, 0), (1, 0)))) for end in ends), grid, geometry.tof)
        return cls(*(_z_last(np.moveaxis(end, 0, 2)) for end in ends), grid, geometry.tof)

    @classmethod
    def of_events(cls, events: jp.Lines, grid: jp.ImageGrid) -> "Peer":
        bins = None if events.tof_bin is None else np.asarray(events.tof_bin, np.int16)
        return cls(_z_last(events.start), _z_last(events.end), grid, events.tof, bins)

    def sorted(self) -> tuple["Peer", np.ndarray]:
        """The events in the order that the peer recommends, and that order."""
        keys = np.empty(len(self.start), np.int64)
        bins = np.zeros(len(keys), np.int16) if self.tof_bin is None else self.tof_bin
        width, count = (1.0, 1) if self.tof is None else (self.tof.bin_mm, self.tof.bins)
        core.tof_lm_sort_key(self.start, self.end, *self._frame(), keys, width, _one(0), bins, count)
        order = np.argsort(keys)
        bins = None if self.tof_bin is None else self.tof_bin[order]
        return dataclasses.replace(self, start=self.start[order], end=self.end[order], tof_bin=bins), order

    def image(self, image: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(np.reshape(image, (-1, *image.shape[-2:])).T)

    def data(self, sinogram: np.ndarray) -> np.ndarray:
        leading = list(range(sinogram.ndim - 2))[::-1]
        return np.ascontiguousarray(np.moveaxis(sinogram, leading, range(2, sinogram.ndim)))

    def forward(self, image: np.ndarray) -> np.ndarray:
        bins = (self.tof.bins,) if self.tof is not None and self.tof_bin is None else ()
        data = np.zeros(self.start.shape[:-1] + bins, np.float32)
        self._call("fwd", image, data)
        return data

    def back(self, data: np.ndarray) -> np.ndarray:
        image = np.zeros((*self.grid.shape[::-1], 1)[:3], np.float32)
        self._call("back", image, data)
        return image

    def pair(self, image: np.ndarray) -> np.ndarray:
        return self.back(np.sqrt(self.forward(image)))

    def _frame(self) -> tuple[np.ndarray, np.ndarray]:
        flat = 3 - self.grid.ndim
        return _z_last((0.0,) * flat + tuple(self.grid.origin_mm)), _z_last(
            (1.0,) * flat + self.grid.voxel_mm
        )

    def _call(self, direction: str, image: np.ndarray, data: np.ndarray) -> None:
        shared = (self.start, self.end, image, *self._frame(), data)
        if (tof := self.tof) is None:
            return getattr(core, f"joseph3d_{direction}")(*shared)
        name = f"joseph3d_tof_{'sino' if self.tof_bin is None else 'lm'}_{direction}"
        bins = (tof.bins,) if self.tof_bin is None else (self.tof_bin, tof.bins)
        if not self.tabulated:
            return getattr(core, name)(*shared, tof.bin_mm, _one(tof.sigma_mm), _one(0), *bins, self.sigmas)
        table = scipy.special.ndtr(np.linspace(-self.sigmas, self.sigmas, 257)).astype(np.float32)
        reach = self.sigmas * tof.sigma_mm
        return getattr(core, name + "_tab")(
            *shared, tof.bin_mm, _one(0), *bins, table, -reach, reach, _one(1)
        )


def _z_last(points: np.ndarray | tuple[float, ...]) -> np.ndarray:
    return np.ascontiguousarray(np.flip(points, axis=-1), np.float32)


def _one(value: float) -> np.ndarray:
    return np.array([value], np.float32)
