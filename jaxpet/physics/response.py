"""What a scanner does to an image before its lines sample it."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxpet.geometry import ImageGrid, ParallelBeam, Scanner
from jaxpet.geometry.field_of_view import FieldOfView
from jaxpet.geometry.sinogram import Geometry
from jaxpet.operators import LinearOperator
from jaxpet.operators.frozen import Table, freeze, thaw
from jaxpet.operators.image import ImageOperator
from jaxpet.physics.resolution import GaussianBlur

# Slices this little thinner than the planes' spacing differ from it by a header's rounding.
_SAME_SPACING = 0.99


class SliceMeans(ImageOperator):
    """Replaces each slice by a weighted mean of the slices."""

    weights: Table

    def apply(self, x: Float[Array, "z y x"]) -> Float[Array, "z y x"]:
        return jnp.tensordot(thaw(self.weights).astype(x.dtype), x, 1, precision="highest")


def image_response(
    geometry: Geometry | Scanner, grid: ImageGrid, fwhm_mm: ArrayLike | Sequence[float] | None = None
) -> LinearOperator | None:
    """The operator to put between an image and its projector, or `None` if there is no need for one.

    It blurs by `fwhm_mm`, and makes lines as thick as their planes are apart, so that they miss none of
    the slices of a finer grid. Along z it takes means over the slices in the field of view: a body goes on
    beyond the scanner's ends, and zeros there would heat the end slices.
    """
    blur = None if fwhm_mm is None else GaussianBlur(grid, fwhm_mm)
    if isinstance(geometry, ParallelBeam) or grid.ndim == 2 or grid.shape[0] == 1:
        return blur
    low_mm, high_mm, spacing_mm = axial_sampling_mm(geometry)
    slices, side_mm = grid.shape[0], grid.voxel_mm[0]
    if blur is None and side_mm >= _SAME_SPACING * spacing_mm:
        return None

    column = ImageGrid((slices, 1, 1), grid.voxel_mm, (grid.center_mm[0], 0, 0))
    in_view = FieldOfView(np.inf, low_mm, high_mm).mask(column).ravel()
    apart_mm = side_mm * np.abs(np.subtract.outer(np.arange(slices), np.arange(slices)))
    weights = jnp.asarray(np.maximum(1 - apart_mm / max(spacing_mm, side_mm), 0), float)
    if blur is not None:
        along_z = GaussianBlur(column, fwhm_mm)  # pyright: ignore[reportArgumentType]
        weights = jax.vmap(along_z)(weights[..., None, None])[..., 0, 0]
    weights = weights * in_view[None]
    totals = weights.sum(axis=1, keepdims=True)
    means = SliceMeans(grid, freeze(weights / jnp.where(totals > 0, totals, 1)))
    if blur is None:
        return means
    with jax.ensure_compile_time_eval():
        across_mm = blur.fwhm_mm * jnp.array([0, 1, 1])
    return means @ GaussianBlur(grid, across_mm)


def axial_sampling_mm(geometry: Geometry | Scanner) -> tuple[float, float, float]:
    """The lowest and the highest z of the middles of lines, and the mean step between those z; 0 for none."""
    if isinstance(geometry, ParallelBeam):
        return 0.0, 0.0, 0.0
    if isinstance(geometry, Scanner):
        z = geometry.crystals_mm()[..., 0]
        low, high, positions = float(z.min()), float(z.max()), 2 * geometry.rings - 1
    else:
        _, low, high = FieldOfView.of(geometry)
        rings = geometry.scanner.rings
        positions = len({total for segment in geometry.segments for total in segment.ring_sums(rings)})
    return low, high, (high - low) / (positions - 1) if positions > 1 else 0.0
