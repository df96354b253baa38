"""Random bodies for training, drawn inside compiled code.

Lengths are in units of the radius that a body must fit in, measured from the middle of the grid.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxpet._checks import positive_number
from jaxpet.geometry.grid import ImageGrid, checked_grid
from jaxpet.phantoms.phantom import BONE_MU, LUNG_MU, WATER_MU, Phantom

Field = Float[Array, "..."]

_WAVES = 12
_ORGANS, _LESIONS = 10, 6
_MOST_DRAWS = 2048


def random_phantom(key: PRNGKeyArray, grid: ImageGrid, *, radius_mm: float | None = None) -> Phantom:
    """A random body, with its activity and attenuation. It works under `jit` and `vmap`.

    An irregular outline holds some of: a skin, a shell of bone, smooth texture, patches, folded sheets,
    organs (some of them lung or bone), and small hot and cold lesions. Activities lie between 0 and about 2.
    The regions are `lesions`, which may be empty, and the rest of the `body`.

    Args:
        key: Picks the body. A finer grid of the same extent shows the same one.
        grid: A 2D or 3D grid. The body lies about its middle, and may run past its ends along z.
        radius_mm: The body fits in a cylinder of this radius, and its features scale with it. By default
            half the grid's width; give less if the field of view is smaller.
    """
    widest = min(checked_grid(grid).size_mm[-2:]) / 2
    radius = widest if radius_mm is None else positive_number("radius_mm", radius_mm)
    activity, mu, body, lesions = _draw(key, grid, radius)
    return Phantom(activity, mu, grid, {"body": body, "lesions": lesions})


class _Dice:
    """Hands out uniform numbers from one draw, since each call of the generator is slow to compile."""

    def __init__(self, key: PRNGKeyArray) -> None:
        self.unused = jax.random.uniform(key, (_MOST_DRAWS,), jnp.float32)

    def between(self, low: float, high: float, *shape: int) -> Array:
        taken, self.unused = jnp.split(self.unused, [math.prod(shape)])
        return low + (high - low) * taken.reshape(shape)

    def log_between(self, low: float, high: float, *shape: int) -> Array:
        return jnp.exp(self.between(math.log(low), math.log(high), *shape))

    def chance(self, probability: ArrayLike, *shape: int) -> Array:
        return self.between(0, 1, *shape) < probability

    def directions(self, count: int, ndim: int) -> Float[Array, "count ndim"]:
        turn = self.between(0, 2 * math.pi, count)
        if ndim == 2:
            return jnp.stack([jnp.sin(turn), jnp.cos(turn)], axis=1)
        z = self.between(-1, 1, count)
        ring = jnp.sqrt(1 - z**2)
        return jnp.stack([z, ring * jnp.sin(turn), ring * jnp.cos(turn)], axis=1)


class _Ellipsoid(NamedTuple):
    """A solid of revolution: its radius is `along` in the direction `axis`, and `across` at right angles."""

    center: Float[Array, "*count ndim"]
    axis: Float[Array, "*count ndim"]
    along: Float[Array, "*count"]
    across: Float[Array, "*count"]

    def depth(self, point: Sequence[Field]) -> Field:
        offsets = [p - center for p, center in zip(point, self.center, strict=True)]
        along = sum(offset * a for offset, a in zip(offsets, self.axis, strict=True)) ** 2
        across = jnp.maximum(sum(offset**2 for offset in offsets) - along, 0)
        return _depth([along, across], [self.along, self.across])


def _depth(squared_offsets: Sequence[ArrayLike], radii: Sequence[Array]) -> Field:
    """The distance below an ellipsoid's surface, to first order."""
    squares = [(offset + 1e-12) / radius**2 for offset, radius in zip(squared_offsets, radii, strict=True)]
    level = jnp.sqrt(sum(squares))
    return (
        (1 - level) * level / jnp.sqrt(sum(s / radius**2 for s, radius in zip(squares, radii, strict=True)))
    )


def _waves(dice: _Dice, axes: Sequence[Field], wavelength: ArrayLike) -> Field:
    """A smooth field of unit variance. Its plane waves are cheap products of one factor for each axis."""
    numbers = (
        2 * math.pi / wavelength * dice.between(0.6, 1.4, _WAVES, 1) * dice.directions(_WAVES, len(axes))
    )
    factors = [jnp.exp(1j * k[:, None] * axis[None]) for k, axis in zip(numbers.T, axes, strict=True)]
    phase = jnp.exp(1j * dice.between(0, 2 * math.pi, _WAVES))
    product = "w,wy,wx->yx" if len(axes) == 2 else "w,wz,wy,wx->zyx"
    return jnp.einsum(product, phase, *factors, precision="highest").real * math.sqrt(2 / _WAVES)


def _over(old: Field, new: ArrayLike, share: Field) -> Field:
    return old * (1 - share) + new * share


@eqx.filter_jit
def _draw(key: PRNGKeyArray, grid: ImageGrid, radius_mm: float) -> tuple[Field, Field, Field, Field]:
    dice, ndim = _Dice(key), grid.ndim
    axes = [
        jnp.asarray((axis - center) / radius_mm, jnp.float32)
        for axis, center in zip(grid.axes_mm(), grid.center_mm, strict=True)
    ]
    waves, half_length = functools.partial(_waves, dice, axes), grid.size_mm[0] / (2 * radius_mm)
    voxel = math.prod(grid.voxel_mm) ** (1 / ndim) / radius_mm

    def share(depth: Field) -> Field:
        """The part of a voxel that lies below a surface."""
        return jnp.clip(0.5 + depth / voxel, 0, 1)

    # Bent coordinates make every outline irregular.
    *z, y, x = jnp.meshgrid(*axes, indexing="ij", sparse=True)
    rim = 1 - voxel / 2 - jnp.sqrt(y**2 + x**2)
    bend = dice.between(0, 0.035)
    y, x = (p + dice.between(-0.06, 0.06) + bend * waves(0.9) for p in (y, x))
    turn = dice.between(0, math.pi)
    point = [*z, y * jnp.cos(turn) - x * jnp.sin(turn), x * jnp.cos(turn) + y * jnp.sin(turn)]
    radii = [*(dice.between(0.8, 3) * max(half_length, 0.6) for _ in z), *dice.between(0.5, 0.9, 2)]
    depth = jnp.minimum(_depth([p**2 for p in point], radii), rim)
    skin, bone, gap = dice.between(0, 0.06, 3) * dice.chance(0.5)
    inner = depth - (skin + bone + gap / 2)

    activity = _over(
        dice.log_between(0.1, 0.8), dice.between(0, 1), dice.chance(0.4) * share(waves(0.6) / 10 - 0.06)
    )

    # Sheets follow the zeros of a wavy field down to some depth, and line the surface. Some have a cleft.
    wavelength = dice.log_between(0.15, 0.6)
    beyond = jnp.maximum(inner - dice.log_between(0.05, 0.7) * (1 + 0.3 * waves(0.5)), 0)
    sheet = jnp.sqrt((waves(wavelength) * wavelength / (2 * math.pi)) ** 2 + beyond**2)
    sheet = jnp.where(dice.chance(0.6), jnp.minimum(sheet, inner), sheet)
    cleft, present = dice.between(-0.01, 0.008), dice.chance(0.65)
    activity = _over(activity, dice.between(0.3, 1.3), present * share(dice.log_between(0.012, 0.05) - sheet))
    activity *= 1 - present * jnp.maximum(share(cleft - sheet) - share(-cleft - sheet), 0)

    # A slice meets only some of the solids in a volume.
    more = 1 if ndim == 2 else int(np.clip(round(6 * half_length), 1, 4))
    spread = jnp.stack([*(jnp.float32(half_length) for _ in z), *radii[-2:]])[None]

    def solids(count: int, sizes: tuple[float, float], longest: float) -> _Ellipsoid:
        centers = spread * dice.directions(count, ndim) * dice.between(0, 0.7, count, 1) ** (1 / ndim)
        across = dice.log_between(*sizes, count)
        along = across * dice.log_between(1, longest, count)
        return _Ellipsoid(centers, dice.directions(count, ndim), along, across)

    def paint(maps: list[Field], solid: tuple[_Ellipsoid, Array, list[Array]]) -> tuple[list[Field], None]:
        shape, present, values = solid
        part = present * share(shape.depth(point))
        return [_over(old, new, part) for old, new in zip(maps, values, strict=True)], None

    count = _ORGANS * more
    is_lung, is_bone = dice.chance(0.15, count), dice.chance(0.1, count)
    uptake = jnp.maximum(dice.between(-0.25, 1.3, count), 0) * jnp.where(is_lung, 0.15, 1)
    organ_mu = jnp.select([is_lung, is_bone], [LUNG_MU, BONE_MU], WATER_MU).astype(jnp.float32)
    organs = solids(count, (0.025, 0.18), 3), dice.chance(dice.between(0.2, 1), count), [uptake, organ_mu]
    (activity, mu), _ = jax.lax.scan(paint, [activity, jnp.full_like(activity, WATER_MU)], organs)
    activity *= jnp.exp(dice.between(0, 0.15) * waves(dice.log_between(0.3, 1.5)))

    count = _LESIONS * more
    uptake = jnp.where(dice.chance(0.75, count), dice.between(0.8, 2, count), dice.between(0, 0.1, count))
    spots = solids(count, (0.015, 0.06), 1.3), dice.chance(0.6, count), [uptake, jnp.ones_like(uptake)]
    (activity, lesions), _ = jax.lax.scan(paint, [activity, jnp.zeros_like(activity)], spots)

    body, core, shell = share(depth), share(inner), share(depth - skin) - share(depth - skin - bone)
    outer = body - share(depth - skin)
    activity = core * activity + shell * dice.between(0, 0.15) + outer * dice.between(0, 0.4)
    mu = core * mu + shell * BONE_MU + (body - core - shell) * WATER_MU
    is_lesion = lesions * core > 0.5
    return jnp.maximum(activity, 0), jnp.maximum(mu, 0), (body > 0.5) & ~is_lesion, is_lesion
