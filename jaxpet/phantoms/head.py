"""A head with an FDG-like brain. z = 0 passes through the basal ganglia, and +x is the patient's left."""

import math

import numpy as np

from jaxpet.geometry import ImageGrid
from jaxpet.phantoms.phantom import BONE_MU, Part, Phantom, Tissue, render
from jaxpet.phantoms.shapes import Field, Solid, Triple, blend, ellipsoid, norm, smooth_minimum, sphere

_TISSUES = {
    "scalp": Tissue(0.6),
    "skull": Tissue(0.1, BONE_MU),
    "csf": Tissue(0.0),
    "grey_matter": Tissue(4.0),
    "white_matter": Tissue(1.0),
    "cerebellum": Tissue(3.4),
    "brainstem": Tissue(2.2),
    "ventricles": Tissue(0.0),
    "caudate": Tissue(4.4),
    "putamen": Tissue(4.8),
    "thalamus": Tissue(4.2),
    "hot_lesion": Tissue(6.5),
    "small_lesion": Tissue(6.5),
    "cold_lesion": Tissue(0.2),
}
_CORTEX_MM = 3.2

_CEREBRUM = blend(
    ellipsoid((-6, 10, 0), (62, 76, 67)),
    ellipsoid((-9, -20, 0), (54, 63, 59)),
    *(ellipsoid((28, -6, x), (21, 40, 21)) for x in (-39, 39)),
    fillet=8,
)
_HINDBRAIN = blend(*(ellipsoid((42, 41, x), (22, 29, 29)) for x in (-20, 20)), fillet=8)
# The hollow beneath the frontal lobes, between the temporal ones.
_SKULL_BASE = ellipsoid((60, -42, 0), (36, 56, 25))


def brain(grid: ImageGrid, *, lesions: bool = True, scale: float = 1.0) -> Phantom:
    """An adult head whose grey matter has 4 times the activity of its white matter.

    The regions are `scalp`, `skull`, `csf`, `grey_matter`, `white_matter`, `ventricles`, `caudate`,
    `putamen`, `thalamus`, `hot_lesion`, `small_lesion`, `cold_lesion`, `cerebellum` and `brainstem`.

    Args:
        grid: A 2D or 3D grid. A 2D grid shows the plane of the deep nuclei and the lesions.
        lesions: Whether to include the lesions: hot ones of 12 and 6 mm, and a cold one of 14 mm.
        scale: The size relative to life, in which the head is 160 mm wide and 200 mm long.
    """
    head = Solid(_head_depth, (0, 0, 0), (86, 104, 84))
    face_and_neck = blend(
        ellipsoid((62, -42, 0), (58, 52, 54)), ellipsoid((90, 18, 0), (70, 54, 54)), fillet=20
    )
    parts: list[Part] = [
        (face_and_neck, {"scalp": 0}),
        (ellipsoid((105, 18, 0), (48, 17, 17)), {"skull": 0}),
        (head, {"scalp": 0, "skull": 5, "csf": 11}),
        (_CEREBRUM._replace(depth=_cortex_depth), {"grey_matter": 0, "white_matter": _CORTEX_MM}),
        (_HINDBRAIN._replace(depth=_cerebellum_depth), {"cerebellum": 1, "white_matter": 13}),
        (ellipsoid((44, 9, 0), (40, 13, 13)), {"brainstem": 0}),
        (ellipsoid((6, -2, 0), (11, 15, 2)), {"ventricles": 0}),
    ]
    for side in (-1, 1):
        parts += [
            (ellipsoid((-1, -27, 14 * side), (12, 10, 5.5), 18 * side), {"caudate": 0}),
            (ellipsoid((3, -13, 27 * side), (12, 17, 5.2), -16 * side), {"putamen": 0}),
            (ellipsoid((1, 4, 11.5 * side), (10, 15, 8.5), -18 * side), {"thalamus": 0}),
            (_lateral_ventricle(side), {"ventricles": 0}),
        ]
    if lesions:
        parts += [
            (sphere((0, -50, 23), 6), {"hot_lesion": 0}),
            (sphere((0, 52, 22), 3), {"small_lesion": 0}),
            (sphere((0, 53, -27), 7), {"cold_lesion": 0}),
        ]
    return render(grid, _TISSUES, parts, scale)


def _lateral_ventricle(side: int) -> Solid:
    frontal_horn = ellipsoid((-4, -32, 7.5 * side), (11, 14, 4.6), 25 * side)
    body = ellipsoid((-15, -2, 10 * side), (6, 32, 6.5), -12 * side)
    atrium = ellipsoid((-3, 29, 23 * side), (13, 13, 5), -24 * side)
    return blend(frontal_horn, body, atrium, fillet=4)


def _head_depth(z: Field, y: Field, x: Field) -> Field:
    cranium = blend(_CEREBRUM, _HINDBRAIN, fillet=8).depth(z, y, x)
    return smooth_minimum(cranium, -_SKULL_BASE.depth(z, y, x), 6) + 13


def _cerebellum_depth(z: Field, y: Field, x: Field) -> Field:
    """Leaves of white matter fan out from the brainstem."""
    depth = _HINDBRAIN.depth(z, y, x)
    return depth * (1 + 0.35 * np.sin(13 * np.arctan2(z - 42, norm(y - 14, x / 2) - 14)))


def _cortex_depth(z: Field, y: Field, x: Field) -> Field:
    """The depth below the folded surface of the cerebrum."""
    outer = _CEREBRUM.depth(z, y, x)
    base = np.minimum(-_HINDBRAIN.depth(z, y, x) - 1, -_SKULL_BASE.depth(z, y, x))
    inside = (outer > 0) & (base > 0)
    depth = np.full(inside.shape, -1, np.float32)
    z, y, x, outer, base = (
        np.broadcast_to(values, inside.shape)[inside] for values in (z, y, x, outer, base)
    )
    side = np.abs(x)

    # Sulci follow the zeros of a wavy field. Reading it near the surface point above makes them run inwards.
    stretch = np.maximum(np.sqrt(((z + 6) / 62) ** 2 + (y / 86) ** 2 + (x / 67) ** 2), 0.1) ** -0.8
    across, drift = _folds(((z + 6) * stretch, y * stretch, x * stretch), seed=5)
    sulci = norm(across / stretch, np.maximum(np.minimum(outer, base + 11) - 15.5 - 3.5 * drift, 0))

    # The fissure between the hemispheres stops at the corpus callosum, and has shallow sulci of its own.
    callosum = np.maximum(ellipsoid((4, -6, 0), (36, 46, 400)).depth(z, y, x), 0)
    midline = norm(x, callosum)
    across, drift = _folds((z, y, 0.3 * x + 20 * np.sign(x)), seed=1)
    medial_sulci = norm(norm(across, callosum), np.maximum(side - 6 - 2 * drift, 0))

    # The Sylvian fissure leads in from the side, and spreads over the insula.
    beyond = np.maximum(np.abs(z - 3) - 12, 0)
    sheet = side - 43 + (y + 8) ** 2 / 150 + 0.8 * np.sin(y / 2.6)
    insula = norm(sheet, norm(np.maximum(np.abs(y + 10) - 17, 0), beyond))
    opening = norm(0.5 * (y + 20) + 0.85 * z + 0.15 * (side - 43), np.maximum(-sheet, 0))
    sylvian = np.minimum(insula, norm(opening, np.maximum(y - 20, 0)))

    grooves = np.minimum(np.minimum(sulci, medial_sulci), sylvian) - 0.5
    depth[inside] = smooth_minimum(grooves, np.minimum(np.minimum(outer, base), midline - 0.9), 3.5)
    return depth


def _folds(point: tuple[Field, Field, Field], seed: int) -> tuple[Field, Field]:
    """The distance to the nearest zero of a sum of plane waves, and an unrelated field of unit size."""
    count, wavenumber = 12, 2 * math.pi / 27
    value = drift = np.zeros_like(point[0])
    slope = [value] * 3
    for index in range(count):
        # Directions on a golden spiral cover the half sphere evenly.
        height, turn = (index + 0.5) / count, 2.39996 * index + seed
        ring = math.sqrt(1 - height**2)
        direction: Triple = (height, ring * math.sin(turn), ring * math.cos(turn))
        phase = sum(wavenumber * d * p for d, p in zip(direction, point, strict=True)) + seed * index**2
        cos = np.cos(phase)
        value, drift = value + np.sin(phase), drift + (-1) ** index * cos
        slope = [total + d * cos for total, d in zip(slope, direction, strict=True)]
    steepness = np.sqrt(slope[0] ** 2 + slope[1] ** 2 + slope[2] ** 2 + 1)
    return np.abs(value) / (wavenumber * steepness), drift / math.sqrt(count)
