"""Sums of a sinogram, of events or of a term along each axis, in little memory."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxpet._checks import check_nonnegative
from jaxpet._mapped import slabs
from jaxpet.geometry import Events, ParallelBeam, SinogramGeometry
from jaxpet.geometry.bins import bins_of_events, chunks
from jaxpet.geometry.sinogram import Geometry
from jaxpet.geometry.views import offsets_from_axis
from jaxpet.physics.terms import PerBin, on_views

# A background varies slowly with the angle, so a large one is sampled in this many views.
_MOST_BINS, _SAMPLED_VIEWS = 2**26, 13
# Where crystals form no rings, a bin's number says nothing of its place, and lines are grouped by distance.
_DISTANCES = 60


class Profiles(NamedTuple):
    """Counts along one axis, summed over all others."""

    tof: Float[np.ndarray, " tof"]
    plane: Float[np.ndarray, " plane"]
    radial: Float[np.ndarray, " radial"]

    @property
    def total(self) -> float:
        return float(self.plane.sum())


def profile_axes(geometry: Geometry) -> dict[str, np.ndarray]:
    """The positions in mm of the radial profile, and of the time-of-flight one if there is one."""
    if isinstance(geometry, ParallelBeam):
        axes = {"radial": offsets_from_axis(*geometry.endpoints()).mean(axis=0)}
    elif geometry.scanner.has_rings:
        axes = {"radial": offsets_from_axis(*geometry.transaxial_endpoints()).mean(axis=0)}
    else:
        axes = {"radial": (np.arange(_DISTANCES) + 0.5) * _distance_step_mm(geometry)}
    if (tof := geometry.tof) is not None:
        axes["tof"] = (np.arange(tof.bins) - (tof.bins - 1) / 2) * tof.bin_mm
    return axes


def profiles_of_counts(name: str, counts: np.ndarray, geometry: Geometry) -> Profiles:
    """From one sweep, which also finds bad values before any time is spent on a run."""
    counts, sums = counts.reshape(_four_axes(geometry)), _zeros(geometry)
    for where in slabs(counts, 2):
        if counts.dtype.kind != "u":
            check_nonnegative(
                name, counts[where], "Give the raw prompts, and the randoms with `background=`."
            )
        _add(sums, counts[where], (*where, slice(None), slice(None))[:2], np.arange(geometry.views), geometry)
    return sums


def profiles_of_events(events: Events, geometry: SinogramGeometry) -> Profiles:
    sums = _zeros(geometry)
    for part in chunks(len(events)):
        some = events[part] if geometry.tof else events[part].without_tof()
        bins = bins_of_events(some, geometry)
        tof, plane, _, radial = np.unravel_index(bins[bins >= 0], _four_axes(geometry))
        if not geometry.scanner.has_rings:
            radial = _distance_group(geometry, some.start_crystal, some.end_crystal)[bins >= 0]
        for profile, index in zip(sums, (tof, plane, radial), strict=True):
            profile += np.bincount(index, minlength=len(profile))
    return sums


def profiles_of_term(term: PerBin, geometry: Geometry) -> Profiles:
    """Of a value for each bin, such as the randoms."""
    sums, (tof_bins, planes, views, radial) = _zeros(geometry), _four_axes(geometry)
    count = min(views, max(_SAMPLED_VIEWS, _MOST_BINS * views // math.prod(geometry.shape)))
    for view in ((np.arange(count) + 0.5) * views / count).astype(int)[:, None]:
        values = np.broadcast_to(on_views(term, view), (*geometry.shape[:-2], 1, radial))
        _add(sums, values.reshape(tof_bins, planes, 1, radial), (slice(None), slice(None)), view, geometry)
    return Profiles(*(profile * views / count for profile in sums))


def _four_axes(geometry: Geometry) -> tuple[int, ...]:
    planes = 1 if isinstance(geometry, ParallelBeam) else geometry.planes
    return (geometry.tof.bins if geometry.tof else 1, planes, *geometry.shape[-2:])


def _has_radial_bins(geometry: Geometry) -> bool:
    return isinstance(geometry, ParallelBeam) or geometry.scanner.has_rings


def _zeros(geometry: Geometry) -> Profiles:
    tof_bins, planes, _, radial = _four_axes(geometry)
    return Profiles(*map(np.zeros, (tof_bins, planes, radial if _has_radial_bins(geometry) else _DISTANCES)))


def _add(
    sums: Profiles, part: np.ndarray, where: tuple[slice, ...], views: np.ndarray, geometry: Geometry
) -> None:
    """Add the part of a sinogram that lies in these TOF bins and planes, and in these views."""
    # 32 bits are quicker than 64, and hold a sum of small counts over the views.
    is_small = part.dtype.kind in "iu" and part.dtype.itemsize < 4
    merged = part.sum(axis=2, dtype=np.int32 if is_small else float)
    sums.tof[where[0]] += merged.sum(axis=(1, 2))
    sums.plane[where[1]] += merged.sum(axis=(0, 2))
    if isinstance(geometry, ParallelBeam) or geometry.scanner.has_rings:
        sums.radial[:] += merged.sum(axis=(0, 1))
    else:
        groups = _distance_group(geometry, *geometry.crystals_in(views))
        sums.radial[:] += np.bincount(groups.ravel(), part.sum(axis=(0, 1), dtype=float).ravel(), _DISTANCES)


def _distance_step_mm(geometry: SinogramGeometry) -> float:
    return float(np.linalg.norm(geometry.scanner.crystals_mm()[..., 1:], axis=-1).max()) / _DISTANCES


def _distance_group(geometry: SinogramGeometry, start: np.ndarray, end: np.ndarray) -> Int[np.ndarray, "..."]:
    yx_mm = geometry.scanner.crystals_mm().reshape(-1, 3)[:, 1:]
    # A line along z has no direction across it.
    with np.errstate(invalid="ignore"):
        distance_mm = np.nan_to_num(
            np.abs(offsets_from_axis(yx_mm[start], yx_mm[end])), nan=np.finfo(np.float32).max
        )
    return np.minimum(distance_mm / _distance_step_mm(geometry), _DISTANCES - 1).astype(int)
