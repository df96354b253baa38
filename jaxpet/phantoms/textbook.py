"""The Shepp-Logan phantom."""

import numpy as np

from jaxpet._checks import positive_number
from jaxpet.geometry.grid import ImageGrid, checked_grid
from jaxpet.phantoms.phantom import BONE_MU, Phantom, Tissue, render
from jaxpet.phantoms.shapes import Solid, ellipsoid

_TISSUES = {
    "skull": Tissue(1.0, BONE_MU),
    "brain": Tissue(0.2),
    "ventricles": Tissue(0.0),
    "tumours": Tissue(0.3),
    "tumour_in_ventricle": Tissue(0.1),
    "tumour_overlap": Tissue(0.4),
}


def shepp_logan(grid: ImageGrid, *, width_mm: float | None = None) -> Phantom:
    """The Shepp-Logan head with Toft's contrasts. In 3D, the plane z = 0 is the 2D phantom.

    Args:
        grid: A 2D or 3D grid.
        width_mm: The side of the square in which the phantom is defined. By default the grid's shorter
            transaxial side.
    """
    fitted = min(checked_grid(grid).size_mm[-2:])
    width_mm = fitted if width_mm is None else positive_number("width_mm", width_mm)
    ventricles = [_ellipse(0.22, 0, 0.11, 0.31, 0.22, -18), _ellipse(-0.22, 0, 0.16, 0.41, 0.28, 18)]
    tumours = [
        _ellipse(0, 0.35, 0.21, 0.25, 0.41),
        _ellipse(0, 0.1, 0.046, 0.046, 0.05),
        _ellipse(0, -0.1, 0.046, 0.046, 0.05),
        _ellipse(-0.08, -0.605, 0.046, 0.023, 0.05),
        _ellipse(0, -0.605, 0.023, 0.023, 0.02),
        _ellipse(0.06, -0.605, 0.023, 0.046, 0.02),
    ]
    solids = {
        "skull": [_ellipse(0, 0, 0.69, 0.92, 0.81)],
        "brain": [_ellipse(0, -0.0184, 0.6624, 0.874, 0.78)],
        "ventricles": ventricles,
        "tumours": tumours,
        # The definition adds up the ellipses, so their overlaps have values of their own.
        "tumour_in_ventricle": [_overlap(tumour, each) for tumour in tumours[:3] for each in ventricles],
        "tumour_overlap": [_overlap(tumours[1], tumours[0])],
    }
    parts = [(solid, {name: 0.0}) for name, group in solids.items() for solid in group]
    return render(grid, _TISSUES, parts, scale=width_mm / 200)


def _ellipse(x: float, up: float, a: float, b: float, c: float, turn_deg: float = 0) -> Solid:
    """A row of the published table, whose y points up and whose square runs from -1 to 1, at 200 mm wide."""
    return ellipsoid((0, -100 * up, 100 * x), (100 * c, 100 * b, 100 * a), -turn_deg)


def _overlap(small: Solid, large: Solid) -> Solid:
    return small._replace(depth=lambda z, y, x: np.minimum(small.depth(z, y, x), large.depth(z, y, x)))
