"""The angle-of-view system matrix of a ring of wide detectors."""

import math

import numpy as np

from jaxpet._checks import positive_number, whole_number
from jaxpet.geometry import ImageGrid
from jaxpet.operators import MatrixOperator
from jaxpet.operators.frozen import freeze

_POINTS_PER_SIDE = 128
_MOST_ENTRIES = 2**26


def detector_ring(
    grid: ImageGrid, detectors: int, radius_mm: float, offset_deg: float = 0.0
) -> MatrixOperator:
    """The chance that each pair of detectors records an emission from each pixel, as a dense matrix.

    Equal arcs fill a circle about the origin, the first starting at `offset_deg` from +x towards +y. An entry
    is the share of the lines through a pixel that end on that pair, among those that end on two different
    detectors, so each column sums to 1. The rows are the pairs `(0, 1), (0, 2), ..., (1, 2), ...`, without
    those that see no pixel.

    The angles are exact. They are averaged over a lattice of at least 128 x 128 points in the image.
    """
    detectors, radius = whole_number("detectors", detectors, 2), positive_number("radius_mm", radius_mm)
    if not isinstance(grid, ImageGrid) or grid.ndim != 2:
        raise ValueError(f"`grid` is {grid}, but a ring needs a 2D `ImageGrid`.")
    if not math.isfinite(offset_deg):
        raise ValueError(f"`offset_deg` must be finite, but it is {offset_deg}.")
    pixels, pairs = math.prod(grid.shape), math.comb(detectors, 2)
    if pixels * pairs > _MOST_ENTRIES:
        raise ValueError(
            f"{pairs} pairs and {pixels} pixels exceed the limit of {_MOST_ENTRIES} entries. "
            "Use `projector` with a `SinogramGeometry`, which stores no matrix."
        )
    per_side = math.ceil(_POINTS_PER_SIDE / min(grid.shape))
    inside = (np.arange(per_side) + 0.5) / per_side - 0.5
    y, x = (axis[:, None] + side * inside for axis, side in zip(grid.axes_mm(), grid.voxel_mm, strict=True))
    points = (x[None, :, None, :] + 1j * y[:, None, :, None]).reshape(pixels, -1)
    points = points / radius * np.exp(-1j * math.radians(offset_deg))
    if np.abs(points).max() >= 1:
        raise ValueError(
            f"The image reaches beyond `radius_mm={radius}`. Enlarge the ring, or shrink the grid."
        )

    # Seen from a point, the pair changes only at the directions of the detectors' edges.
    edges = np.exp(2j * np.pi * np.arange(detectors) / detectors)
    start = np.sort(np.angle(edges - points[..., None]) % np.pi, axis=-1)
    width = np.diff(start, append=start[..., :1] + np.pi, axis=-1)
    heading = np.exp(1j * (start + width / 2))
    offset = (points[..., None] / heading).imag
    ends = (heading * (sign * np.sqrt(1 - offset**2) + 1j * offset) for sign in (1, -1))
    first, second = np.sort(
        [np.floor(np.angle(end) * detectors / (2 * np.pi)) % detectors for end in ends], axis=0
    )

    cell = ((first * detectors + second) * pixels + np.arange(pixels)[:, None, None]).astype(int)
    angles = np.bincount(cell.ravel(), width.ravel(), detectors**2 * pixels).reshape(
        detectors, detectors, pixels
    )
    matrix = angles[np.triu_indices(detectors, 1)]
    matrix /= matrix.sum(axis=0)
    return freeze(MatrixOperator(matrix[matrix.max(axis=1) > 1e-9], in_shape=grid.shape))
