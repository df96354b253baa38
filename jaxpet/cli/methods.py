"""The solver that the options choose, and its schedule."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxpet import priors, solvers
from jaxpet.cli.defaults import default_iterations, default_subsets
from jaxpet.cli.options import Algorithm, Reconstruct
from jaxpet.geometry import ImageGrid
from jaxpet.models import EmissionModel, Model

_BETA, _MAP_PASSES = 0.01, 10
# The PETRIC challenge's rounding of the prior's corner, as a share of the start image's maximum.
_EPSILON = 1e-3


class Method(NamedTuple):
    algorithm: Algorithm
    subsets: int
    iterations: int
    beta: float

    @classmethod
    def of(cls, options: Reconstruct, views: int) -> "Method":
        algorithm = options.algorithm
        if algorithm != Algorithm.OSEM:
            options.refuse(f"is for osem. Leave it out with {algorithm}", "subsets")
        if algorithm != Algorithm.MAP:
            options.refuse(f"is for map. Leave it out with {algorithm}", "beta")
        if options.iterations is not None and algorithm == Algorithm.MAXENT:
            raise ValueError("maxent runs until it converges. Leave --iterations out.")
        subsets = options.subsets or (1 if algorithm == Algorithm.MLEM else default_subsets(views))
        if subsets > views:
            raise ValueError(f"--subsets {subsets} exceeds the {views} views. Use at most {views}.")
        usual = _MAP_PASSES if algorithm == Algorithm.MAP else default_iterations(subsets)
        return cls(
            algorithm, subsets, options.iterations or usual, _BETA if options.beta is None else options.beta
        )

    def __str__(self) -> str:
        return {
            Algorithm.OSEM: f"OSEM, {self.iterations} iterations of {self.subsets} subsets",
            Algorithm.MLEM: f"EM-ML, {self.iterations} iterations",
            Algorithm.MAP: f"MAP, relative difference prior, beta {self.beta:g}, {self.iterations} passes",
            Algorithm.MAXENT: "maximum entropy",
        }[self.algorithm]

    def solve(self, model: Model, counts: ArrayLike, grid: ImageGrid) -> Float[Array, "..."]:
        if self.algorithm == Algorithm.OSEM:
            return solvers.osem(model, counts, self.subsets, self.iterations).image
        if self.algorithm == Algorithm.MLEM:
            return solvers.mlem(model, counts, self.iterations).image
        if self.algorithm == Algorithm.MAXENT:
            assert isinstance(model, EmissionModel)
            return solvers.maxent(model, counts).image
        start = solvers.osem(model, counts, self.subsets, 1).image
        # Weighing by the sensitivity frees beta of the image's unit and of the scale of the factors.
        prior = priors.RelativeDifference(
            grid, self.beta, epsilon=_EPSILON * start.max(), kappa=jnp.sqrt(model.sensitivity())
        )
        return solvers.map_estimate(model, counts, prior, passes=self.iterations, init=start).image
