"""Choosing the projector for a geometry."""

import jax
import numpy as np

from jaxpet.geometry import ImageGrid, ParallelBeam, SinogramGeometry
from jaxpet.operators import LinearOperator
from jaxpet.projectors.sinogram import plan_sinogram


def projector(geometry: ParallelBeam | SinogramGeometry, grid: ImageGrid) -> LinearOperator:
    with jax.ensure_compile_time_eval():
        whole = plan_sinogram(geometry.all_views(), grid, jax.enable_x64.value)
        return (
            whole
            if len(geometry.view_indices) == geometry.views
            else whole.take_views(np.array(geometry.view_indices))
        )
