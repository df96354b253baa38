"""Bringing another sinogram into the bins of the prompts."""

import math

import numpy as np
from jaxtyping import Float, Int, Real

from jaxpet._mapped import release
from jaxpet.geometry import TOF, ParallelBeam, SinogramGeometry
from jaxpet.geometry.sinogram import Geometry
from jaxpet.io.summary import describe_geometry
from jaxpet.physics import has_crystal_pairs, pairs_per_bin

# Headers round lengths to six digits.
_SAME_MM = 0.01


def same_lines(a: Geometry, b: Geometry) -> bool:
    """Whether two sinograms have the same lines in the same order, whatever their time of flight."""
    a, b = a.with_tof(None), b.with_tof(None)
    if type(a) is not type(b) or a.shape != b.shape:
        return False
    return np.allclose(_landmarks(a), _landmarks(b), rtol=0, atol=_SAME_MM)


def summed_into(
    values: Real[np.ndarray, "..."], fine: Geometry, geometry: Geometry
) -> Float[np.ndarray, "..."]:
    """Counts or efficiencies in the bins of `geometry`, from the same bins or from finer ones.

    Bins that `geometry` lacks are left out. The result has a time-of-flight axis if both sinograms do.
    """
    values = _summed_tof(values, fine.tof, geometry.tof)
    if same_lines(fine, geometry):
        return values.astype(np.float32, copy=False)
    if not (has_crystal_pairs(fine) and has_crystal_pairs(geometry)):
        raise _mismatch(fine, geometry)
    if (planes := _planes_holding(fine, geometry)) is None:
        raise _mismatch(fine, geometry)
    leading, first = values.shape[:-3], fine.radial_bins // 2 - geometry.radial_bins // 2
    sums = np.zeros((*leading, *geometry.shape[-3:]), np.float32)
    for plane in np.flatnonzero(planes >= 0):
        kept = values[..., plane, :, first : first + geometry.radial_bins]
        by_view = kept.reshape(*leading, geometry.views, -1, geometry.radial_bins)
        sums[..., planes[plane], :, :] += by_view.sum(axis=-2, dtype=np.float32)
    return sums


def averaged_into(
    values: Real[np.ndarray, "..."], fine: Geometry, geometry: Geometry, adds_tof: bool = False
) -> Float[np.ndarray, "..."]:
    """As `summed_into`, for factors such as attenuation: their mean over each bin's crystal pairs.

    Time-of-flight bins are averaged too, unless `adds_tof`.
    """
    tof_bins = 1
    if fine.tof is not None and not adds_tof:
        tof_bins = _summed_tof(np.ones(fine.tof.bins), fine.tof, geometry.tof).max()
    if same_lines(fine, geometry) or not has_crystal_pairs(fine):
        sums = summed_into(values, fine, geometry)
        return sums if tof_bins == 1 else sums / np.float32(tof_bins)
    pairs = np.asarray(pairs_per_bin(fine), np.float32)
    weights = summed_into(pairs, fine.with_tof(None), geometry) * np.float32(tof_bins)
    return summed_into(values * pairs, fine, geometry) / np.where(weights > 0, weights, np.float32(1))


def _summed_tof(values: np.ndarray, fine: TOF | None, tof: TOF | None) -> np.ndarray:
    if fine is None:
        return values
    if tof is None:
        total = np.zeros(values.shape[1:], np.float32)
        for one_bin in values:
            total += one_bin
            release(values)
        return total
    merged = round(tof.bin_mm / fine.bin_mm)
    beyond, odd = divmod(fine.bins - merged * tof.bins, 2)
    if odd or beyond < 0 or not math.isclose(merged * fine.bin_mm, tof.bin_mm, abs_tol=_SAME_MM):
        raise ValueError(
            f"Its {fine.bins} time-of-flight bins of {fine.bin_mm:.4g} mm do not add up to the prompts' "
            f"{tof.bins} of {tof.bin_mm:.4g} mm. Give it in their bins, or without time of flight."
        )
    kept = values[beyond : fine.bins - beyond]
    return kept if merged == 1 else kept.reshape(-1, merged, *kept.shape[1:]).sum(axis=1, dtype=np.float32)


def _planes_holding(fine: SinogramGeometry, geometry: SinogramGeometry) -> Int[np.ndarray, " plane"] | None:
    """The plane of `geometry` that holds each fine one, or -1. `None` unless the fine bins fill its bins."""
    theirs, ours = fine.scanner.crystals_mm(), geometry.scanner.crystals_mm()
    if theirs.shape != ours.shape or not np.allclose(theirs, ours, rtol=0, atol=_SAME_MM):
        return None
    if geometry.mash % fine.mash or fine.radial_bins < geometry.radial_bins:
        return None
    source, target = fine.plane_of_rings().ravel(), geometry.plane_of_rings().ravel()
    # The last entry takes the ring pairs that the fine sinogram lacks.
    planes = np.full(fine.planes + 1, -1)
    planes[source] = target
    return planes[:-1] if planes[-1] < 0 and (planes[source] == target).all() else None


def _mismatch(other: Geometry, prompts: Geometry) -> ValueError:
    theirs, ours = (describe_geometry(geometry.with_tof(None)) for geometry in (other, prompts))
    differences = [
        f" It has '{text}' where they have '{ours.get(row, 'no ' + row)}'."
        for row, text in theirs.items()
        if text != ours.get(row)
    ]
    return ValueError(
        "It is not in the geometry of the prompts, nor in finer bins that fill theirs."
        + "".join(differences[:1])
    )


def _landmarks(geometry: Geometry) -> Float[np.ndarray, " _"]:
    """Lengths in mm that together fix every line."""
    if isinstance(geometry, ParallelBeam):
        return np.concatenate(geometry.endpoints(), axis=None)
    return np.concatenate([geometry.transaxial_endpoints(), geometry.axial_endpoints()], axis=None)
