"""Fillable phantoms that measure contrast and resolution."""

import math
from collections.abc import Sequence

import numpy as np

from jaxpet._checks import check_nonnegative, positive_number
from jaxpet.geometry import ImageGrid
from jaxpet.phantoms.phantom import ACRYLIC_MU, LUNG_MU, Part, Phantom, Tissue, render
from jaxpet.phantoms.shapes import Field, Solid, cylinder, norm, prism, sphere

NEMA_SPHERES_MM = (10, 13, 17, 22, 28, 37)
_WALL_MM = 3.0


def nema(grid: ImageGrid, *, spheres: float | Sequence[float] = 4.0) -> Phantom:
    """The NEMA NU 2 (IEC 61675-1) image-quality phantom, with a background of 1.

    The body is 300 by 230 mm outside and 180 mm long inside. Its six spheres lie in the plane z = 0, 70 mm
    from one end, on a circle of 114.4 mm about the 50 mm lung insert. The regions are `sphere_10mm` to
    `sphere_37mm`, `background`, `lung` and `wall`.

    Args:
        grid: A 2D or 3D grid.
        spheres: The activity in the spheres: one number, or six from the smallest to the largest.
    """
    if np.shape(spheres) not in ((), (6,)):
        raise ValueError(f"`spheres` must be one activity, or six, but it is {spheres!r}.")
    check_nonnegative("spheres", np.asarray(spheres), "Give activities relative to the background's 1.")
    tissues = {"wall": Tissue(0, ACRYLIC_MU), "background": Tissue(1), "lung": Tissue(0, LUNG_MU)}
    parts: list[Part] = [
        (prism(_torso, (20, 0, 0), (90 + _WALL_MM, 115, 150)), {"wall": 0, "background": _WALL_MM}),
        (cylinder((20, 0, 0), 25, 180), {"lung": 0}),
    ]
    for index, (diameter, activity) in enumerate(
        zip(NEMA_SPHERES_MM, np.broadcast_to(spheres, 6), strict=True)
    ):
        # The standard puts the 17 mm sphere on the horizontal axis.
        angle = math.radians(60 * (index - 2))
        name, center = f"sphere_{diameter}mm", (0, 57.2 * math.sin(angle), 57.2 * math.cos(angle))
        tissues[name] = Tissue(float(activity))
        parts.append((sphere(center, diameter / 2 + 1), {"wall": 0, name: 1}))
    return render(grid, tissues, parts)


def _torso(y: Field, x: Field) -> Field:
    """A half circle of radius 150 mm, on a flat base with corners of radius 80 mm."""
    below = y - 35
    base = 80 - norm(below, np.maximum(np.abs(x) - 70, 0))
    return np.where(below < 0, 150 - norm(below, x), base)


def rods(
    grid: ImageGrid,
    *,
    diameters_mm: Sequence[float] = (4.8, 6.4, 7.9, 9.5, 11.1, 12.7),
    radius_mm: float = 108.0,
    background: float = 0.0,
) -> Phantom:
    """A Derenzo-style cylinder, as long as its radius, with six sectors of rods of activity 1.

    Rods in a sector are two diameters apart, centre to centre. The regions are `rods_4.8mm` and so on,
    `background` and `wall`.

    Args:
        grid: A 2D or 3D grid.
        diameters_mm: The rods' diameter in each sector, clockwise from the top.
        radius_mm: The cylinder's inner radius.
        background: The activity between the rods. Above 1, the rods are cold.
    """
    if np.shape(diameters_mm) != (6,):
        raise ValueError(f"`diameters_mm` must be six numbers, one a sector, but it is {diameters_mm!r}.")
    radius = positive_number("radius_mm", radius_mm)
    check_nonnegative("background", background, "Give an activity relative to the rods' 1.")
    tissues = {"wall": Tissue(0, ACRYLIC_MU), "background": Tissue(float(background))}
    tank = cylinder((0, 0, 0), radius + _WALL_MM, radius + 2 * _WALL_MM)
    parts: list[Part] = [(tank, {"wall": 0, "background": _WALL_MM})]
    for index, diameter in enumerate(positive_number("diameters_mm", each) for each in diameters_mm):
        name = f"rods_{diameter:g}mm"
        tissues[name] = Tissue(1)
        parts.append((_sector(math.radians(60 * index - 90), diameter, radius), {name: 0}))
    return render(grid, tissues, parts)


def _sector(angle: float, diameter: float, radius: float) -> Solid:
    """A triangle of rods, with its tip near the axis, that opens in the direction `angle`."""
    pitch, tip = 2 * diameter, 0.08 * radius + diameter
    row_step = pitch * math.sqrt(3) / 2
    # The corner rods lie furthest out: `side` from the tip, at 30 degrees to the sector's axis.
    room = 0.97 * radius - diameter / 2
    if room < tip:
        raise ValueError(
            f"A rod of {diameter:g} mm does not fit `radius_mm={radius:g}`. Use thinner rods, or enlarge it."
        )
    side = math.sqrt(room**2 - tip**2 / 4) - tip * math.sqrt(3) / 2
    last_row = side // pitch
    cos, sin = math.cos(angle), math.sin(angle)

    def section(y: Field, x: Field) -> Field:
        along, across = x * cos + y * sin - tip, y * cos - x * sin
        row = np.rint(along / row_step).clip(0, last_row)
        place = np.minimum(np.rint(across / pitch + row / 2).clip(min=0), row)
        return diameter / 2 - norm(along - row * row_step, across - (place - row / 2) * pitch)

    return prism(
        section, (0, 0.58 * radius * sin, 0.58 * radius * cos), (radius / 2, 0.6 * radius, 0.6 * radius)
    )
