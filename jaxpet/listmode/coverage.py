"""Whether the counts show activity outside the image's grid, or a body that the attenuation map lacks.

Lines that miss the activity still count scatter and randoms, which need not be modelled. But those vary
slowly from line to line, whereas the counts fall abruptly at the edge of a body. So this sums nearly direct
lines into radial profiles, for each slab along z and each direction, and looks for such edges.
"""

import math
from typing import Any

import numpy as np
from jaxtyping import ArrayLike, Bool, Float, Int

from jaxpet._checks import is_traced
from jaxpet._mapped import release
from jaxpet._progress import is_compiling
from jaxpet.geometry import Events, ImageGrid, Lines, ParallelBeam
from jaxpet.geometry.field_of_view import FieldOfView
from jaxpet.geometry.sinogram import Geometry
from jaxpet.geometry.views import offsets_from_axis
from jaxpet.listmode.conversion import histogram
from jaxpet.phantoms.phantom import WATER_MU
from jaxpet.physics.maps import LEAST_MATTER_MU
from jaxpet.physics.terms import PerBin, Term, on_views, view_blocks

# Sums of counts, expected background and normalisation.
Profiles = Float[np.ndarray, "3 slab direction step"]

_DIRECTIONS = 24
# A step of a profile is about 10 mm in a clinical scanner.
_STEPS_IN_A_RADIUS = 32
# Beyond this share of the radius, coincidence rules that the scanner does not state make edges of their own.
_WIDEST = 0.8
# A nearly direct line climbs at most this many steps.
_MOST_CLIMB = 4
# Large sinograms are sampled: the most lines to work out factors for, and the most to sum.
_MOST_LINES, _MOST_SUMMED = 2**25, 2**22
# An edge halves the net counts within two steps, beyond doubt. It is a fall by this share of their usual
# level, or a faint one after a plateau: the tail of scatter may fall as fast, but does so all along.
_CLEAR_FALL, _FAINT_FALL, _LEAST_SIGMAS = 0.25, 0.05, 6.0
# A source narrower than this many steps may be in air, and attenuates little in any case.
_BODY_STEPS = 4
# Slabs beyond the ends of a body count less than this share of the busiest.
_BUSY = 0.6
# A body's outline is sought down to this share of the mean level, which a hot organ sets, and of the gross
# counts, whose background is inexact. It lies within this share of the radius, clear of coincidence rules.
_FAINTEST_BODY, _LEAST_OF_GROSS, _WIDEST_OUTLINE = 1e-3, 0.1, 0.55
# A map's slice is blank if it has less than this share of the matter of one within these steps.
_BLANK, _NEAR_STEPS = 0.25, 3
# Resolution and alignment may put counts this far beyond the flat end of a phantom.
_END_MARGIN_MM = 4.0


class GridTooSmallError(ValueError):
    """The image's grid cuts through activity. `grid` is a larger one, on the same voxels, that does not."""

    def __init__(self, message: str, grid: ImageGrid | None = None) -> None:
        super().__init__(message)
        self.grid = grid


def can_check(*inputs: Any) -> bool:
    """Whether values can be read. Under `jit` even those worked out from concrete inputs cannot."""
    return not is_traced(inputs) and not is_compiling()


class Coverage:
    """The checks for one scan, whose set-up serves any number of its frames."""

    def __init__(self, geometry: Geometry, normalisation: PerBin, background: PerBin) -> None:
        self._geometry, self._field = geometry, FieldOfView.of(geometry)
        self._sample_lines()
        self._background = self._summed_tof(background)
        self._normalisation = self._summed_tof(normalisation)

    def check(self, prompts: Any, grid: ImageGrid, mu: ArrayLike | None, mu_grid: ImageGrid) -> None:
        """Raise if the prompts show a body that `mu` lacks, or activity outside `grid`."""
        is_list = isinstance(prompts, Events | Lines)
        counts = self._kept(histogram(prompts, self._sample)) if is_list else self._summed_tof(prompts)
        profiles = self._profiles(counts, self._slab)
        net, weight = (profiles[0] - profiles[1]).sum(axis=0), profiles[2].sum(axis=0)
        seen = (weight > 0) & (net > 0)
        if not seen.any():
            return
        mean_level = float(np.average(net[seen] / weight[seen], weights=net[seen]))
        usual_level = min(mean_level, self._outline_level(profiles.sum(axis=1, keepdims=True), mean_level))
        if mu is not None and np.asarray(mu).max() > LEAST_MATTER_MU:
            self._check_map(profiles, np.asarray(mu), mu_grid, usual_level)
            self._check_blank_slices(counts, np.asarray(mu), mu_grid, usual_level)
        self._check_grid(counts, grid, usual_level)

    def _sample_lines(self) -> None:
        geometry = self._geometry.with_tof(None)
        if isinstance(geometry, ParallelBeam):
            radius_mm, bin_mm, z = geometry.fov_radius_mm / _WIDEST, geometry.bin_mm, np.zeros((2, 1))
        else:
            scanner, z = geometry.scanner, np.array(geometry.axial_endpoints())
            radius_mm = scanner.radius_mm
            bin_mm = geometry.arc_bin_mm or math.pi * radius_mm / scanner.crystals_per_ring
        self._radius_mm = radius_mm
        self._step_mm = max(radius_mm / _STEPS_IN_A_RADIUS, bin_mm)
        self._steps = math.ceil(min(self._field.radius_mm, _WIDEST * radius_mm) / self._step_mm)
        climb_mm = np.abs(z[1] - z[0])
        most_climb_mm = max(_MOST_CLIMB * self._step_mm, climb_mm.min())
        self._planes = np.flatnonzero(climb_mm <= most_climb_mm)

        lines = math.prod(geometry.shape[-2:])
        stride = math.ceil(lines * max(len(climb_mm) / _MOST_LINES, len(self._planes) / _MOST_SUMMED))
        self._stride = max(1, min(stride, geometry.shape[-2] * 2 // _DIRECTIONS))
        self._sample = sample = geometry.subset(0, self._stride)
        self._z_mm = z[:, self._planes, None, None]
        start, end = sample.endpoints() if isinstance(sample, ParallelBeam) else sample.transaxial_endpoints()
        if (
            not isinstance(sample, ParallelBeam)
            and (offsets := sample.scanner.crystal_offsets_mm()) is not None
        ):
            rings = np.array(sample.ring_pairs(), int)[:, self._planes, None, None]
            self._z_mm = self._z_mm + offsets[rings, np.array(sample.crystal_pairs())[:, None, :, 0], 0]

        self._chord_mm = np.linalg.norm(end - start, axis=-1)
        with np.errstate(invalid="ignore"):
            signed_mm = np.nan_to_num(offsets_from_axis(start, end), nan=radius_mm)
        # The angle, from +x towards +y, of the way from the axis to the line.
        self._angle = np.arctan2(end[..., 1] - start[..., 1], start[..., 0] - end[..., 0]) + np.pi * (
            signed_mm < 0
        )
        self._offset_mm = np.abs(signed_mm)
        direction = np.rint(self._angle * _DIRECTIONS / (2 * np.pi)).astype(int) % _DIRECTIONS
        step = (self._offset_mm / self._step_mm).astype(int)
        self._cell = direction * self._steps + step
        self._is_used = (step < self._steps) & (np.abs(self._z_mm[1] - self._z_mm[0]) <= most_climb_mm)
        self._slab = (
            ((self._z_mm.mean(axis=0) - self._field.low_z_mm) / self._step_mm).astype(int).clip(min=0)
        )

    def _kept(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, *values.shape[-2:])[self._planes]

    def _summed_tof(self, values: PerBin) -> Float[np.ndarray, "plane view radial"]:
        """The values of the sampled lines."""
        shape, has_tof = self._geometry.shape, self._geometry.tof is not None

        def summed(part: np.ndarray, views: slice) -> np.ndarray:
            total = np.zeros((), np.float32)
            for one_bin in part if has_tof else [part]:
                total = total + self._kept(one_bin[..., views, :]).astype(np.float32)
                release(values)
            return total

        if not isinstance(values, Term):
            return summed(np.broadcast_to(values, shape), np.s_[:: self._stride])
        views, parts = np.arange(0, shape[-2], self._stride), []
        for block, count in view_blocks(len(views), math.prod(values.shape) // shape[-2]):
            part = np.broadcast_to(on_views(values, views[block]), (*shape[:-2], len(block), shape[-1]))
            parts.append(summed(part, np.s_[:count]))
        return np.concatenate(parts, axis=1)

    def _profiles(self, counts: np.ndarray, slab: Int[np.ndarray, "..."]) -> Profiles:
        """Sums over the lines of each slab. Those with a slab of -1 are left out."""
        used = self._is_used & (slab >= 0) & (self._normalisation > 0)
        shape = (int(slab.max(initial=0)) + 1, _DIRECTIONS, self._steps)
        cell = np.broadcast_to(slab * math.prod(shape[1:]) + self._cell, used.shape)[used]
        columns = (counts, self._background, self._normalisation)
        return np.array(
            [np.bincount(cell, values[used], math.prod(shape)).reshape(shape) for values in columns]
        )

    def _outline_level(self, pooled: Profiles, mean_level: float) -> float:
        """The level just inside the body's outline, which no hot organ sets; infinite if none shows."""
        levels, gross = _levels(pooled)[0], pooled[0, 0] / np.where(pooled[2, 0] > 0, pooled[2, 0], np.nan)
        edges = _falls(pooled, np.inf, _FAINTEST_BODY * mean_level)[0] & (levels > _LEAST_OF_GROSS * gross)
        edges[:, int(_WIDEST_OUTLINE * self._radius_mm / self._step_mm) :] = False
        outermost = {way: np.flatnonzero(steps)[-1] for way, steps in enumerate(edges) if steps.any()}
        if len(outermost) < _DIRECTIONS / 4:
            return math.inf
        inside = [np.nanmax(levels[way, max(step - 2, 0) : step + 1]) for way, step in outermost.items()]
        return float(np.median(inside))

    def _check_grid(self, counts: np.ndarray, grid: ImageGrid, usual_level: float) -> None:
        # A projector reaches one voxel beyond the outermost centres.
        reach_mm, centre_mm = (np.array(grid.size_mm) + grid.voxel_mm) / 2, grid.center_mm
        sin, cos = np.sin(self._angle), np.cos(self._angle)
        from_centre_mm = np.abs(self._offset_mm - centre_mm[-2] * sin - centre_mm[-1] * cos)
        beside, below, above = range(3)
        side = np.where(from_centre_mm >= reach_mm[-2] * np.abs(sin) + reach_mm[-1] * np.abs(cos), beside, -1)
        if grid.ndim == 3:
            width_mm = 2 * np.hypot(*(np.abs(centre_mm[1:]) + reach_mm[1:]))
            climb_mm = np.abs(self._z_mm[1] - self._z_mm[0]) * width_mm / np.maximum(self._chord_mm, width_mm)
            height_mm = self._z_mm.mean(axis=0) - centre_mm[0]
            is_clear = np.abs(height_mm) - climb_mm / 2 >= 0.999 * reach_mm[0] - 0.001 * grid.voxel_mm[0]
            side = np.where(is_clear, np.where(height_mm < 0, below, above), side)
        profiles = self._profiles(counts, side)
        edges = _edges(profiles, usual_level) | _edges(profiles.sum(axis=2, keepdims=True), usual_level)
        if not edges.any():
            return
        radius_mm = (np.flatnonzero(edges.any(axis=(0, 1)))[-1] + 3) * self._step_mm
        bounds: list[Any] = [(-radius_mm, radius_mm)] * 2
        if grid.ndim == 3:
            is_short = edges[below:].any()
            bounds.insert(0, self._field[1:] if is_short else (centre_mm[0],) * 2)
        larger = grid.covering(bounds)
        where = "beyond its end slices" if edges[below:].any() else f"up to {radius_mm:.0f} mm from the axis"
        raise GridTooSmallError(
            f"The grid cuts through activity: the counts show some {where}. "
            f"Reconstruct on ImageGrid({larger.shape}, {larger.voxel_mm}, {larger.center_mm}), and crop the "
            "result with `io.resample`.",
            larger,
        )

    def _check_map(self, profiles: Profiles, mu: np.ndarray, grid: ImageGrid, usual_level: float) -> None:
        slab_levels = np.nan_to_num(_levels(profiles.sum(axis=(2, 3))))
        is_busy = slab_levels >= _BUSY * slab_levels.max()
        middles_mm = self._field.low_z_mm + (np.arange(len(is_busy)) + 0.5) * self._step_mm
        is_near = np.ones((len(is_busy), 1), bool)
        if grid.ndim == 3:
            apart_mm = np.abs(middles_mm[:, None] - grid.axes_mm()[0])
            is_near = apart_mm <= 1.5 * self._step_mm + grid.voxel_mm[0]
        profiles = profiles * ~self._shadow(mu, grid, is_near)
        self._refuse_bodies(profiles, usual_level, middles_mm if len(is_busy) > 1 else None)
        # Pooling the slabs that the body fills finds it in fewer counts.
        self._refuse_bodies(profiles[:, is_busy].sum(axis=1, keepdims=True), usual_level, None)

    def _check_blank_slices(
        self, counts: np.ndarray, mu: np.ndarray, grid: ImageGrid, usual_level: float
    ) -> None:
        """Slabs are too thick to show a few missing slices, so look beyond each flat end of the matter."""
        if grid.ndim == 2 or isinstance(self._geometry, ParallelBeam):
            return
        (z, y, x), side_mm, is_matter = grid.axes_mm(), grid.voxel_mm[0], mu > LEAST_MATTER_MU
        near_mm, areas = _NEAR_STEPS * self._step_mm, mu.sum(axis=(1, 2), where=is_matter)
        is_body = areas > _BLANK * np.where(np.abs(z[:, None] - z) <= near_mm, areas, 0).max(axis=1)
        # How far along z a line strays from its middle while it crosses the matter.
        radius_mm = np.hypot(y[:, None], x)[is_matter.any(axis=0)].max()
        climb_mm = np.maximum(np.abs(self._z_mm[1] - self._z_mm[0]), self._steepest_climbs_mm())
        clear_mm = _END_MARGIN_MM + climb_mm * min(radius_mm / self._radius_mm, 1) / 2
        padded = np.pad(is_body, 1)
        for sign, is_last in ((-1, is_body & ~padded[:-2]), (1, is_body & ~padded[2:])):
            for face_mm in z[is_last] + sign * side_mm / 2:
                beyond_mm, slices_mm = (sign * (at - face_mm) for at in (self._z_mm.mean(axis=0), z))
                gap_mm = slices_mm[is_body & (slices_mm > 0)].min(initial=np.inf) - side_mm / 2
                is_blank = (clear_mm < beyond_mm) & (beyond_mm < np.minimum(near_mm, gap_mm - clear_mm))
                is_inside = (-near_mm < beyond_mm) & (beyond_mm < 0)
                if not (is_blank.any() and is_inside.any()):
                    continue
                profiles = self._profiles(counts, np.select([is_blank, is_inside], [0, 1], -1))
                outside, inside = _levels(profiles.sum(axis=(2, 3)))
                # The tip of a head that has moved a little counts far less than the slices before it.
                if outside >= _BUSY * inside:
                    is_near = (slices_mm > 0) & (slices_mm < min(near_mm + side_mm, gap_mm))
                    unmapped = profiles[:, :1] * ~self._shadow(mu, grid, is_near[None])
                    self._refuse_bodies(unmapped, usual_level, np.array([face_mm]))

    def _steepest_climbs_mm(self) -> Float[np.ndarray, "plane 1 1"]:
        """Among the ring pairs that each sampled plane merges."""
        assert not isinstance(self._geometry, ParallelBeam)
        planes, z = self._geometry.plane_of_rings(), np.array(self._geometry.scanner.ring_z_mm)
        climbs_mm = np.zeros(self._geometry.planes)
        np.maximum.at(climbs_mm, planes[planes >= 0], np.abs(z[:, None] - z)[planes >= 0])
        return climbs_mm[self._planes, None, None]

    def _refuse_bodies(self, unmapped: Profiles, usual_level: float, z_mm: np.ndarray | None) -> None:
        """Raise if lines that miss the map's matter show a body. `z_mm` says where each slab lies."""
        levels, edges = _levels(unmapped), _edges(unmapped, usual_level)
        for slab in np.flatnonzero(edges.any(axis=(1, 2))):
            # Only towards the outermost edge is a narrow source not smeared over many steps.
            step = int(np.flatnonzero(edges[slab].any(axis=0))[-1])
            if _is_wide(levels[slab, edges[slab, :, step]], step) or _is_rim(levels[slab], edges[slab]):
                near = "" if z_mm is None else f", near z = {z_mm[slab]:.0f} mm"
                raise ValueError(
                    "The counts show a body that the attenuation map lacks, up to "
                    f"{(step + 1) * self._step_mm:.0f} mm from the axis{near}. Give a map of the whole "
                    "body, arms included, and check that it lines up with the scan."
                )

    def _shadow(
        self, mu: np.ndarray, grid: ImageGrid, is_near: Bool[np.ndarray, "slab slice"]
    ) -> Bool[np.ndarray, "slab direction step"]:
        """Where lines cross more than a step of water, in the slices near each slab."""
        (y, x), slabs = grid.axes_mm()[-2:], len(is_near)
        slices = mu.reshape(-1, len(y) * len(x))
        footprints = np.array([slices[near].max(axis=0, initial=0) for near in is_near])
        water_mm2 = footprints * (footprints > LEAST_MATTER_MU) * (math.prod(grid.voxel_mm[-2:]) / WATER_MU)
        # The borders and the middle of each direction.
        angles = (np.arange(2 * _DIRECTIONS + 1) - 1) * np.pi / _DIRECTIONS
        width_mm = max(self._step_mm, *grid.voxel_mm[-2:])
        bands_mm = (np.arange(self._steps) + 0.5) * self._step_mm + np.array([[-0.5], [0.5]]) * width_mm
        thickness_mm = np.empty((slabs, len(angles), self._steps))
        for index, angle in enumerate(angles):
            offset_mm = (y[:, None] * np.sin(angle) + x * np.cos(angle)).ravel()
            order = np.argsort(offset_mm)
            running = np.cumsum(np.pad(water_mm2[:, order], ((0, 0), (1, 0))), axis=1, dtype=float)
            first, last = np.searchsorted(offset_mm[order], bands_mm)
            thickness_mm[:, index] = (running[:, last] - running[:, first]) / width_mm
        is_thick = thickness_mm > self._step_mm
        return is_thick[:, :-1:2] | is_thick[:, 1::2] | is_thick[:, 2::2]


def _levels(profiles: Profiles) -> Float[np.ndarray, "slab direction step"]:
    """Net counts for a unit of normalisation, or NaN where there are no lines."""
    counts, background, normalisation = profiles
    return (counts - background) / np.where(normalisation > 0, normalisation, np.nan)


def _is_wide(levels: Float[np.ndarray, "direction step"], edge: int) -> bool:
    """Whether the counts stay high for a body's width inwards from an edge, wherever that can be seen."""
    if edge + 1 < _BODY_STEPS:
        return False
    outside = np.nanmin(levels[:, edge + 1 : edge + 3], axis=1, keepdims=True)
    inside = levels[:, edge + 1 - _BODY_STEPS : edge + 1] - outside
    # The last step may be mostly outside the body, and the first in the shadow of a map that cuts it.
    is_low = (inside < np.nanmax(inside, axis=1, keepdims=True) / 3)[:, :-1]
    return not is_low.any() and bool(np.isfinite(inside[:, 1:]).all(axis=1).any())


def _is_rim(levels: Float[np.ndarray, "direction step"], edges: Bool[np.ndarray, "direction step"]) -> bool:
    """Whether the counts go on for two steps beyond the map's shadow, on opposite sides and in most views.

    A map that is only shifted leaves a rim on one side, and sources beside the body show in few views.
    """
    is_hidden = np.isnan(levels)
    is_level = levels[:, 2:-1] > levels[:, 3:] / 2
    has_rim = (edges[:, 3:] & is_level & (is_hidden[:, 1:-2] | is_hidden[:, :-3])).any(axis=1)
    return bool((has_rim & np.roll(has_rim, _DIRECTIONS // 2)).mean() >= 0.5)


def _edges(profiles: Profiles, usual_level: float) -> Bool[np.ndarray, "slab direction step"]:
    """The steps beyond which the counts fall as they do at the edge of a body."""
    return _falls(profiles, _CLEAR_FALL * usual_level, _FAINT_FALL * usual_level)


def _falls(profiles: Profiles, clear: float, faint: float) -> Bool[np.ndarray, "slab direction step"]:
    """The steps beyond which the net counts halve: by more than `clear`, or than `faint` after a plateau."""
    levels, edges = _levels(profiles), np.zeros(profiles.shape[1:], bool)
    counts, weight = profiles[0], np.where(profiles[2] > 0, profiles[2], np.nan)
    for ahead in (1, 2):
        inner, outer = np.s_[..., :-ahead], np.s_[..., ahead:]
        fall = levels[inner] - np.maximum(levels[outer], 0)
        # Poisson noise, were both steps to count at one rate.
        doubt = _LEAST_SIGMAS * np.sqrt((counts[inner] + counts[outer]) / (weight[inner] * weight[outer]))
        fall_before = np.pad(fall, ((0, 0), (0, 0), (ahead, 0)), constant_values=np.nan)[inner]
        is_sudden = (fall > faint) & (fall > 2 * np.abs(fall_before) + doubt)
        is_clear = fall > np.maximum(clear, doubt)
        edges[inner] |= (fall > levels[inner] / 2) & (is_clear | is_sudden)
    return edges
