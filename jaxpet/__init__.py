"""Fast, differentiable PET reconstruction in JAX."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jaxpet import priors
from jaxpet.geometry import TOF, ImageGrid, Lines, ParallelBeam, Scanner, SinogramGeometry, scanners
from jaxpet.models import EmissionModel, ListModeModel, deviance, log_likelihood, shard
from jaxpet.operators import LinearOperator, MatrixOperator
from jaxpet.physics import GaussianBlur, RigidMotion, attenuation_factors
from jaxpet.projectors import projector
from jaxpet.solvers import (
    Reconstruction,
    Status,
    em_step,
    fbp,
    map_estimate,
    maxent,
    mlaa,
    mlem,
    osem,
    stopping,
    streamed_osem,
)

if TYPE_CHECKING:
    from jaxpet import diagnostics, io, listmode, nn, phantoms, pipeline, plot, uncertainty

__all__ = [
    "TOF",
    "EmissionModel",
    "GaussianBlur",
    "ImageGrid",
    "LinearOperator",
    "Lines",
    "ListModeModel",
    "MatrixOperator",
    "ParallelBeam",
    "Reconstruction",
    "RigidMotion",
    "Scanner",
    "SinogramGeometry",
    "Status",
    "attenuation_factors",
    "deviance",
    "diagnostics",
    "em_step",
    "fbp",
    "io",
    "listmode",
    "log_likelihood",
    "map_estimate",
    "maxent",
    "mlaa",
    "mlem",
    "nn",
    "osem",
    "phantoms",
    "pipeline",
    "plot",
    "priors",
    "projector",
    "scanners",
    "shard",
    "stopping",
    "streamed_osem",
    "uncertainty",
]


def __getattr__(name: str) -> ModuleType:
    # Matplotlib and nibabel are slow to import, so the packages that need them load on first use.
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
