"""Checks on an attenuation map, which is silently wrong in another unit or if it misses part of the body."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import ArrayLike, Float

from jaxpet._checks import check_nonnegative, is_sharded, is_traced
from jaxpet.geometry import ImageGrid
from jaxpet.geometry.field_of_view import FieldOfView
from jaxpet.phantoms.phantom import WATER_MU

# From lung to aluminium, in 1/mm. The range spans a factor of ten, so no map passes in both units.
_PLAUSIBLE = (0.0025, 0.025)
# Air has 1e-5 in 1/mm, and a map of a source in air holds little else.
_AIR_MU = 5e-5
# In a noisy CT of a small object, the air outweighs it.
_NOISY_AIR_MU = 4e-4
# Lung has three times this, and noise in air seldom reaches it.
LEAST_MATTER_MU = 1e-3
# Noise and ringing in air reach about this far below 0. CT numbers go much further.
_MOST_NEGATIVE = WATER_MU / 4
# Matter thinner than this share of the field of view's radius, such as a bed, may cross a map's edge.
_THIN = 0.12
# A round body that only touches a face is under half as wide there as two voxels further in.
_TAPER = 0.7


def without_negatives(name: str, mu: ArrayLike, remedy: str, mm_per_unit: float = 1.0) -> Any:
    """The map with small negative values as 0. Any others are an error."""
    if not is_traced(mu) and not is_sharded(mu) and np.asarray(mu).min() >= 0:
        check_nonnegative(name, mu, remedy)
        return mu
    xp = jnp if is_traced(mu) or is_sharded(mu) else np
    mu = xp.asarray(mu)
    mu = xp.where((mu < 0) & (mu >= -_MOST_NEGATIVE * mm_per_unit), 0, mu)
    check_nonnegative(name, mu, remedy)
    return mu


def implausible_value(mu: Float[np.ndarray, "..."]) -> float | None:
    """The typical value of a map that should be in 1/mm, if no body or phantom has it."""
    matter = mu[mu > 0].astype(float)
    if matter.size == 0:
        return None
    # Weighting by the values lets neither air nor a metal implant decide.
    typical = float(np.quantile(matter, 0.5, weights=matter, method="inverted_cdf"))
    is_mostly_air = typical < _AIR_MU or (typical < _NOISY_AIR_MU and matter.max() > WATER_MU / 2)
    return typical if typical >= _PLAUSIBLE[1] or (typical < _PLAUSIBLE[0] and not is_mostly_air) else None


def check_unit(mu: Float[np.ndarray, "..."]) -> None:
    if (typical := implausible_value(mu)) is not None:
        raise ValueError(
            f"`mu` is typically {typical:.3g}, but water has {WATER_MU:g} in 1/mm. Convert the map to 1/mm, "
            "as `io.read_attenuation` does. For a truly unusual material, give its `attenuation_factors` as "
            "`factors`."
        )


def check_edges(
    mu: Float[np.ndarray, "..."], grid: ImageGrid, field: FieldOfView, within: ImageGrid | None = None
) -> None:
    """Refuse a map with a face that cuts through matter in the field of view, and in any `within`."""
    inside, thin_mm = field.host_mask(grid), _THIN * field.radius_mm
    for axis, name in enumerate("zyx"[-grid.ndim :]):
        side_mm = grid.voxel_mm[axis]
        for end, sign in ((0, -1), (-1, 1)):
            centre_mm = grid.axes_mm()[axis][end]
            face_mm = centre_mm + sign * side_mm / 2
            if within and sign * (face_mm - within.center_mm[axis]) > 0.999 * within.size_mm[axis] / 2:
                continue
            # Each voxel of a layer, as the share of it that water would fill.
            seen = inside.take(end, axis) / WATER_MU
            layers = (mu.take(end - sign * depth, axis, mode="wrap") for depth in (0, 2))
            face, deeper = (seen * layer * (layer > LEAST_MATTER_MU) for layer in layers)
            if name == "z":
                is_short = sign * ((field.low_z_mm, field.high_z_mm)[end] - centre_mm) > 0.999 * side_mm
                is_cut = is_short and face.sum() * np.prod(grid.voxel_mm[1:]) > thin_mm**2
            else:
                across_mm = grid.voxel_mm[-1 if name == "y" else -2]
                thick = face.sum(axis=-1) * across_mm > thin_mm
                is_cut = abs(face_mm) < field.radius_mm and face[thick].sum() > _TAPER * deeper[thick].sum()
            if is_cut:
                raise ValueError(
                    f"The attenuation map ends at {name} = {face_mm:.4g} mm, inside the field of view, and "
                    "matter reaches that edge. Give a map that covers the whole body there, and check where "
                    "it is placed. Zeros in place of a body that goes on would make its slices far too cold: "
                    "add slices of air only if the object truly ends there."
                )
