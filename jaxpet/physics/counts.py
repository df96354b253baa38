"""The counts of each line of a sinogram, from the sinogram itself or from events."""

import math

import numpy as np
from jaxtyping import ArrayLike, Float

from jaxpet.geometry import Events, Lines, SinogramGeometry
from jaxpet.geometry.bins import binned_chunks
from jaxpet.physics.normalisation import summed_tof


def line_counts(
    name: str, counts: ArrayLike | Events | Lines, geometry: SinogramGeometry
) -> Float[ArrayLike, "plane view radial"]:
    """The sum over time-of-flight bins. Events that fall in no bin of `geometry` are left out."""
    if not isinstance(counts, Events | Lines):
        return summed_tof(name, counts, geometry)
    lines = np.zeros(math.prod(geometry.shape[-3:]), np.float32)
    for _, bins in binned_chunks(counts, geometry):
        np.add.at(lines, bins[bins >= 0] % len(lines), np.float32(1))
    return lines.reshape(geometry.shape[-3:])
