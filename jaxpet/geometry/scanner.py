"""Where a scanner's crystals are."""

import math
from collections.abc import Sequence

import equinox as eqx
import numpy as np
from jaxtyping import Float

from jaxpet._checks import positive_number, whole_number


class Scanner(eqx.Module):
    """A stack of identical rings of crystals. Build one with `cylinder` or `polygon`.

    Crystal 0 lies at -y, turned by `view_offset_deg`, and the numbers grow towards +x.
    Positions are mean interaction points, so a radius includes the depth of interaction.
    `radius_mm` is a cylinder's radius, or the distance from the axis to the middle of a polygon's blocks.
    """

    ring_yx_mm: tuple[tuple[float, float], ...] = eqx.field(static=True, repr=False)
    ring_z_mm: tuple[float, ...] = eqx.field(static=True, repr=False)
    radius_mm: float = eqx.field(static=True)
    view_offset_deg: float = eqx.field(static=True)
    is_cylinder: bool = eqx.field(static=True)
    name: str = eqx.field(static=True)

    @classmethod
    def cylinder(
        cls,
        *,
        radius_mm: float,
        crystals_per_ring: int,
        rings: int | None = None,
        ring_spacing_mm: float | None = None,
        ring_z_mm: Sequence[float] | None = None,
        view_offset_deg: float = 0.0,
        name: str = "",
    ) -> "Scanner":
        """Crystals evenly spaced on a circle.

        Give `rings` and `ring_spacing_mm` for even rings about z = 0, or `ring_z_mm` for any others.
        """
        radius_mm = positive_number("radius_mm", radius_mm)
        crystals = whole_number("crystals_per_ring", crystals_per_ring, 2)
        ring = _blocks(radius_mm, crystals, np.zeros(1), view_offset_deg)
        z = _ring_positions(rings, ring_spacing_mm, ring_z_mm)
        return cls(ring, z, radius_mm, float(view_offset_deg), True, name)

    @classmethod
    def polygon(
        cls,
        *,
        radius_mm: float,
        blocks: int,
        crystals_per_block: int,
        crystal_pitch_mm: float,
        rings: int | None = None,
        ring_spacing_mm: float | None = None,
        ring_z_mm: Sequence[float] | None = None,
        view_offset_deg: float = 0.0,
        name: str = "",
    ) -> "Scanner":
        """Flat blocks on a regular polygon, the first centred at -y. Rings are given as for `cylinder`."""
        radius_mm, blocks = positive_number("radius_mm", radius_mm), whole_number("blocks", blocks, 3)
        crystals = whole_number("crystals_per_block", crystals_per_block)
        along = (np.arange(crystals) - (crystals - 1) / 2) * positive_number(
            "crystal_pitch_mm", crystal_pitch_mm
        )
        side = 2 * radius_mm * math.tan(math.pi / blocks)
        if np.ptp(along) >= side:
            raise ValueError(
                f"Blocks overlap: their crystals span {np.ptp(along):.1f} mm on sides of {side:.1f} mm. "
                "Use a larger radius, fewer blocks or fewer crystals."
            )
        ring = _blocks(radius_mm, blocks, along, view_offset_deg)
        z = _ring_positions(rings, ring_spacing_mm, ring_z_mm)
        return cls(ring, z, radius_mm, float(view_offset_deg), False, name)

    @property
    def rings(self) -> int:
        return len(self.ring_z_mm)

    @property
    def crystals_per_ring(self) -> int:
        return len(self.ring_yx_mm)

    def crystals_mm(self) -> Float[np.ndarray, "ring crystal 3"]:
        """The position of every crystal, as `(z, y, x)`."""
        positions = np.empty((self.rings, self.crystals_per_ring, 3))
        positions[..., 0] = np.array(self.ring_z_mm)[:, None]
        positions[..., 1:] = self.ring_yx_mm
        return positions


def _blocks(
    radius_mm: float, blocks: int, along_mm: Float[np.ndarray, " crystal"], offset_deg: float
) -> tuple[tuple[float, float], ...]:
    if not math.isfinite(offset_deg):
        raise ValueError(f"`view_offset_deg` must be finite, but it is {offset_deg}.")
    angle = (math.radians(offset_deg) + 2 * np.pi * np.arange(blocks) / blocks)[:, None]
    y = -radius_mm * np.cos(angle) + along_mm * np.sin(angle)
    x = radius_mm * np.sin(angle) + along_mm * np.cos(angle)
    return tuple(zip(y.ravel().tolist(), x.ravel().tolist(), strict=True))


def _ring_positions(
    rings: int | None, spacing_mm: float | None, z_mm: Sequence[float] | None
) -> tuple[float, ...]:
    if z_mm is None and rings is not None and spacing_mm is not None:
        rings = whole_number("rings", rings)
        z = (np.arange(rings) - (rings - 1) / 2) * positive_number("ring_spacing_mm", spacing_mm)
        return tuple(z.tolist())
    if z_mm is None or spacing_mm is not None or rings not in (None, np.size(z_mm)):
        raise ValueError("Give either `rings` and `ring_spacing_mm`, or `ring_z_mm` alone.")
    z = np.asarray(z_mm, float)
    if z.ndim != 1 or z.size == 0 or not np.isfinite(z).all() or (np.diff(z) <= 0).any():
        raise ValueError("`ring_z_mm` must list one finite position for each ring, in increasing order.")
    return tuple(z.tolist())
