"""Choosing the projector for a geometry."""

import functools

import jax
import numpy as np

from jaxpet.geometry import ImageGrid, Lines, ParallelBeam, SinogramGeometry
from jaxpet.operators import LinearOperator
from jaxpet.projectors.bin_lines import BinProjector
from jaxpet.projectors.lines import LineProjector
from jaxpet.projectors.pairs import PairProjector
from jaxpet.projectors.plan import plan_sinogram


def projector(geometry: ParallelBeam | SinogramGeometry | Lines, grid: ImageGrid) -> LinearOperator:
    """The fastest operator from an image on `grid` to its line integrals, in mm, by Joseph's method.

    A line steps along the axis that it travels furthest on and interpolates linearly across it, with zeros
    outside the image. It is clipped at its ends; one that misses the image or has no length gives 0.
    Nothing is masked. `A.T` is the exact adjoint.

    Example:
        >>> A = projector(SinogramGeometry(scanners.mmr(), radial_bins=344, span=11), grid)
        >>> sinogram = A(image)
    """
    if not isinstance(geometry, ParallelBeam | SinogramGeometry | Lines) or not isinstance(grid, ImageGrid):
        raise TypeError(
            f"`projector` takes a ParallelBeam, SinogramGeometry or Lines, then an ImageGrid, "
            f"but it got a {type(geometry).__name__} and a {type(grid).__name__}."
        )
    if isinstance(geometry, Lines):
        return LineProjector.of(geometry, grid)
    if isinstance(geometry, ParallelBeam) and grid.ndim != 2:
        raise ValueError("A ParallelBeam needs a 2D grid. Use `jax.vmap` for a stack of slices.")
    if isinstance(geometry, SinogramGeometry) and grid.ndim != 3:
        raise ValueError("A scanner's sinogram needs a 3D grid. For one slice, use the shape (1, y, x).")
    with jax.ensure_compile_time_eval():
        whole = _all_views(geometry.all_views(), grid, jax.dtypes.canonicalize_dtype(float))
        return (
            whole
            if geometry == geometry.all_views()
            else whole.take_views(jax.device_put(np.array(geometry.view_indices)))
        )


# Subsets share the tables, the compiled code and the rounding of their whole sinogram.
@functools.lru_cache(maxsize=2)
def _all_views(
    geometry: ParallelBeam | SinogramGeometry, grid: ImageGrid, _precision: np.dtype
) -> LinearOperator:
    if isinstance(geometry, SinogramGeometry) and not geometry.scanner.has_rings:
        return PairProjector.of(geometry, grid)
    if isinstance(geometry, SinogramGeometry) and geometry.scanner.crystal_offsets_mm() is not None:
        return BinProjector.of(geometry, grid, np.arange(geometry.planes), np.arange(geometry.radial_bins))
    return plan_sinogram(geometry, grid)
