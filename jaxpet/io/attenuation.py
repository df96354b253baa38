"""Attenuation maps, whose files seldom state their unit."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from jaxpet._checks import check_nonnegative
from jaxpet.io.contents import Image
from jaxpet.io.files import PathLike, read_image
from jaxpet.io.nifti import is_nifti

_MM_PER_UNIT = {"1/cm": 10, "1/mm": 1}
# From lung to aluminium, in 1/mm. The range spans a factor of ten, so no map passes in both units.
_PLAUSIBLE = (0.0025, 0.025)


def read_attenuation(
    path: PathLike,
    unit: Literal["1/cm", "1/mm"] | None = None,
    *,
    position: str | None = None,
    stir_origin: bool = False,
) -> Image:
    """Read a map of attenuation at 511 keV, and return it in 1/mm.

    `unit` is that of the stored values. Interfile maps are in 1/cm by STIR's convention; NIfTI has none, so
    it needs `unit`. Values that are implausible in that unit are an error. The keywords are `read_image`'s.
    """
    image = read_image(path, position=position, stir_origin=stir_origin)
    how = "`unit=` (--attenuation-unit on the command line)"
    if unit is None and is_nifti(Path(path)):
        raise ValueError(f"{path}: NIfTI does not record a map's unit. Give 1/cm or 1/mm with {how}.")
    unit = unit or "1/cm"
    if unit not in _MM_PER_UNIT:
        raise ValueError(f"`unit` is {unit!r}. Use '1/cm' or '1/mm'.")
    check_nonnegative(str(path), image.values, "Convert CT numbers to attenuation, and clip the map at 0.")
    stored = image.values[image.values > 0].astype(float)
    if stored.size == 0:
        raise ValueError(f"{path} is 0 everywhere. Check the map, or leave it out.")
    # Weighting by the values lets neither air nor a metal implant decide.
    typical = np.quantile(stored, 0.5, weights=stored, method="inverted_cdf")
    mm = _MM_PER_UNIT[unit]
    if not _PLAUSIBLE[0] <= typical / mm < _PLAUSIBLE[1]:
        raise ValueError(
            f"{path}: a typical value of {typical:.3g} is implausible in {unit}, where water has "
            f"{0.0096 * mm:g} at 511 keV. Check that it is an attenuation map, and give its unit with {how}."
        )
    return replace(image, values=image.values.astype(np.float32) / np.float32(mm))
