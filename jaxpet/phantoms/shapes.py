"""Analytic solids, in mm and in `(z, y, x)` order."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

Field = Float[np.ndarray, "..."]
Triple = tuple[float, float, float]


class Solid(NamedTuple):
    """`depth(z, y, x)` is the distance below the surface, negative outside. The rest is a bounding box."""

    depth: Callable[[Field, Field, Field], Field]
    center: Triple
    reach: Triple


def ellipsoid(center: Triple, radii: Triple, turn_deg: float = 0.0) -> Solid:
    """An ellipsoid turned about z, from +x towards +y. Its depth is exact to first order."""
    cos, sin = math.cos(math.radians(turn_deg)), math.sin(math.radians(turn_deg))

    def depth(z: Field, y: Field, x: Field) -> Field:
        z, y, x = z - center[0], y - center[1], x - center[2]
        if turn_deg:
            y, x = y * cos - x * sin, x * cos + y * sin
        # The tiny term gives the very centre a direction.
        squares = [(z / radii[0]) ** 2 + 1e-12, (y / radii[1]) ** 2, (x / radii[2]) ** 2]
        level = np.sqrt(squares[0] + squares[1] + squares[2])
        slope = np.sqrt(squares[0] / radii[0] ** 2 + squares[1] / radii[1] ** 2 + squares[2] / radii[2] ** 2)
        return (1 - level) * level / slope

    reach = radii[0], math.hypot(radii[1] * cos, radii[2] * sin), math.hypot(radii[2] * cos, radii[1] * sin)
    return Solid(depth, center, reach)


def sphere(center: Triple, radius: float) -> Solid:
    return ellipsoid(center, (radius, radius, radius))


def prism(section: Callable[[Field, Field], Field], center: Triple, reach: Triple) -> Solid:
    """A cross-section, given by its depth at `(y, x)`, drawn out along z to fill the bounding box."""
    return Solid(lambda z, y, x: np.minimum(section(y, x), reach[0] - np.abs(z - center[0])), center, reach)


def cylinder(center: Triple, radius: float, length: float) -> Solid:
    """A cylinder along z."""
    reach = (length / 2, radius, radius)
    return prism(lambda y, x: radius - norm(y - center[1], x - center[2]), center, reach)


def blend(*solids: Solid, fillet: float) -> Solid:
    """The union of solids, with its creases filled over about `fillet` mm."""

    def depth(z: Field, y: Field, x: Field) -> Field:
        union = solids[0].depth(z, y, x)
        for solid in solids[1:]:
            union = -smooth_minimum(-union, -solid.depth(z, y, x), fillet)
        return union

    low, high = bounds(*solids)
    return Solid(depth, tuple(((high + low) / 2).tolist()), tuple(((high - low) / 2 + fillet / 2).tolist()))


def bounds(*solids: Solid) -> tuple[Float[np.ndarray, "3"], Float[np.ndarray, "3"]]:
    """The lowest and highest corner of a box that holds the solids."""
    centers, reaches = np.array([(solid.center, solid.reach) for solid in solids]).swapaxes(0, 1)
    return (centers - reaches).min(axis=0), (centers + reaches).max(axis=0)


def smooth_minimum(a: Field, b: Field, width: float) -> Field:
    """The minimum, rounded off where `a` and `b` are within `width` of each other."""
    return np.minimum(a, b) - np.maximum(width - np.abs(a - b), 0) ** 2 / (4 * width)


def norm(a: Field, b: Field) -> Field:
    # Several times faster than `np.hypot`, whose guard against overflow is not needed for lengths in mm.
    return np.sqrt(a * a + b * b)
