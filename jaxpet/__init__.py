"""Fast, differentiable PET reconstruction in JAX."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxpet import diagnostics, io, listmode, nn, phantoms, physics, pipeline, plot, priors, uncertainty
    from jaxpet.geometry import (
        TOF,
        Events,
        ImageGrid,
        Lines,
        ParallelBeam,
        Scanner,
        SinogramGeometry,
        scanners,
    )
    from jaxpet.models import EmissionModel, ListModeModel, deviance, log_likelihood, shard, stream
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

__all__ = [
    "TOF",
    "EmissionModel",
    "Events",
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
    "physics",
    "pipeline",
    "plot",
    "priors",
    "projector",
    "scanners",
    "shard",
    "stopping",
    "stream",
    "streamed_osem",
    "uncertainty",
]


def __getattr__(name: str) -> Any:
    # Everything loads on first use, so that `jaxpet --help` needs no JAX and a reconstruction no Matplotlib.
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"{__name__}.{name}"):
        return importlib.import_module(f"{__name__}.{name}")
    for package in ("geometry", "operators", "projectors", "physics", "models", "solvers"):
        if name in __all__ and hasattr(module := importlib.import_module(f"{__name__}.{package}"), name):
            return globals().setdefault(name, getattr(module, name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
