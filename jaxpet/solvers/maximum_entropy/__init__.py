"""Constrained maximum entropy: the solver, and the problem's Lagrangian and dual."""

from jaxpet.solvers.maximum_entropy.best_fit import expected_deviance
from jaxpet.solvers.maximum_entropy.problem import (
    Point,
    Problem,
    dual,
    lagrangian,
    on_edge,
    optimality,
    relative_entropy,
)
from jaxpet.solvers.maximum_entropy.regimes import Regime
from jaxpet.solvers.maximum_entropy.solve import MaxEntReconstruction, MaxEntWarning, maxent

__all__ = [
    "MaxEntReconstruction",
    "MaxEntWarning",
    "Point",
    "Problem",
    "Regime",
    "dual",
    "expected_deviance",
    "lagrangian",
    "maxent",
    "on_edge",
    "optimality",
    "relative_entropy",
]
