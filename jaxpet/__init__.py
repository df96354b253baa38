"""Fast, differentiable PET reconstruction in JAX."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jaxpet.geometry import TOF, ImageGrid, Lines, ParallelBeam, Scanner, SinogramGeometry, scanners
from jaxpet.models import EmissionModel, ListModeModel, deviance, log_likelihood
from jaxpet.operators import LinearOperator, MatrixOperator
from jaxpet.physics import GaussianBlur, attenuation_factors
from jaxpet.projectors import projector
from jaxpet.solvers import Reconstruction, Status, em_step, maxent, mlem, osem, stopping

if TYPE_CHECKING:
    from jaxpet import diagnostics, io, listmode, phantoms, plot, uncertainty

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
    "Scanner",
    "SinogramGeometry",
    "Status",
    "attenuation_factors",
    "deviance",
    "diagnostics",
    "em_step",
    "io",
    "listmode",
    "log_likelihood",
    "maxent",
    "mlem",
    "osem",
    "phantoms",
    "plot",
    "projector",
    "scanners",
    "stopping",
    "uncertainty",
]


def __getattr__(name: str) -> ModuleType:
    # Matplotlib and nibabel are slow to import, so the packages that need them load on first use.
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
