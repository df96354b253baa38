"""Attenuation maps and CT images, whose files seldom state their unit."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxpet._checks import as_float
from jaxpet.io.contents import Image
from jaxpet.io.files import PathLike, check_placed, format_of, read_image
from jaxpet.io.patient import Origin
from jaxpet.phantoms.phantom import WATER_MU
from jaxpet.physics.maps import implausible_value, without_negatives

Unit = Literal["1/cm", "1/mm", "HU"]

_MM_PER_UNIT = {"1/cm": 10, "1/mm": 1}
# Every CT image has some air in it, at -1000 HU.
_AIR_HU = -800
# Tube voltage, then the slope and the intercept of bone's line against HU + 1000, in 1/mm.
_BONE = np.array(
    [
        (80, 3.64e-6, 6.26e-3),
        (100, 4.43e-6, 5.44e-3),
        (110, 4.92e-6, 4.88e-3),
        (120, 5.10e-6, 4.71e-3),
        (130, 5.51e-6, 4.24e-3),
        (140, 5.64e-6, 4.08e-3),
    ]
)
_HOW = "`unit=` (--attenuation-unit on the command line)"


def attenuation_from_ct(hu: ArrayLike, kvp: float = 120.0) -> Float[Array, "..."]:
    """Attenuation at 511 keV in 1/mm, from CT numbers taken at a tube voltage of `kvp`.

    One line joins air and water, and a flatter one serves bone (Carney et al., Med. Phys. 33, 2006).
    """
    if not _BONE[0, 0] <= kvp <= _BONE[-1, 0]:
        raise ValueError(
            f"The conversion is known from 80 to 140 kVp, not {kvp:g}. Give the nearest as `kvp`."
        )
    slope, intercept = (float(np.interp(kvp, _BONE[:, 0], column)) for column in _BONE.T[1:])
    above_air = jnp.maximum(as_float(hu) + 1000, 0)
    return jnp.minimum(WATER_MU / 1000 * above_air, slope * above_air + intercept)


def read_attenuation(
    path: PathLike,
    unit: Unit | None = None,
    *,
    position: str | None = None,
    origin: Origin | None = None,
    kvp: float | None = None,
) -> Image:
    """Read an attenuation map or a CT image, and return the attenuation at 511 keV in 1/mm.

    Args:
        path: An image in any format.
        unit: That of the stored values. DICOM states it, Interfile is in 1/cm by STIR's convention, and NIfTI
            needs it. Values that are implausible in the unit are an error.
        position: As in `read_image`.
        origin: As in `read_image`. It is needed if the file does not place the image in the scanner.
        kvp: A CT's tube voltage. By default the file's, or 120 if it gives none.
    """
    if unit not in (None, "HU", *_MM_PER_UNIT):
        raise ValueError(f"`unit` is {unit!r}. Use '1/cm', '1/mm' or 'HU'.")
    image = read_image(path, position=position, origin=origin)
    stated = unit or image.unit or ("1/cm" if format_of(Path(path)) == "Interfile" else None)
    if stated is None:
        raise ValueError(f"{path} does not record a map's unit. Give 1/cm, 1/mm or HU with {_HOW}.")
    if stated not in ("HU", *_MM_PER_UNIT):
        raise ValueError(f"{path} holds values in {stated}. Give an attenuation map or a CT image.")
    if stated == "HU":
        values = _from_ct(path, image, kvp or image.kvp or 120.0)
    else:
        values = _in_plausible_mm(path, image, stated)
    check_placed(path, image.grid, origin)
    return replace(image, values=values, unit="1/mm", kvp=None)


def _from_ct(path: PathLike, image: Image, kvp: float) -> Float[np.ndarray, "..."]:
    low, high = float(image.values.min()), float(image.values.max())
    if not -np.inf < low < _AIR_HU < high < np.inf:
        raise ValueError(
            f"{path}: values from {low:.4g} to {high:.4g} are implausible in HU, where air has -1000 and "
            f"water 0. Check that it is a CT image, and give its unit with {_HOW}."
        )
    return np.asarray(attenuation_from_ct(image.values.astype(np.float32, copy=False), kvp))


def _in_plausible_mm(path: PathLike, image: Image, unit: str) -> Float[np.ndarray, "..."]:
    mm, remedy = _MM_PER_UNIT[unit], f"For CT numbers give HU with {_HOW}; else clip the map at 0."
    values = without_negatives(str(path), image.values, remedy, mm).astype(np.float32) / np.float32(mm)
    if not values.any():
        raise ValueError(f"{path} is 0 everywhere. Check the map, or leave it out.")
    if (typical := implausible_value(values)) is not None:
        raise ValueError(
            f"{path}: a typical value of {typical * mm:.3g} is implausible in {unit}, where water has "
            f"{WATER_MU * mm:g} at 511 keV. Check that it is an attenuation map, "
            f"and give its unit with {_HOW}."
        )
    return values
