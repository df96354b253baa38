"""The solver that the options choose, and its schedule."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxpet import priors, solvers
from jaxpet.cli.checkpoint import Checkpoint
from jaxpet.cli.defaults import default_iterations, default_subsets
from jaxpet.cli.options import Algorithm, Reconstruct
from jaxpet.geometry import ImageGrid
from jaxpet.models import EmissionModel, Model
from jaxpet.solvers import Reconstruction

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
        if algorithm == Algorithm.MAXENT:
            options.refuse(
                "is not for maxent, which cannot resume. Leave it out", "checkpoint", "checkpoint_every"
            )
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

    def solve(
        self, model: Model, counts: ArrayLike, grid: ImageGrid, checkpoint: Checkpoint
    ) -> Float[Array, "..."]:
        if self.algorithm == Algorithm.MAXENT:
            assert isinstance(model, EmissionModel)
            checkpoint.read()  # Any that exists is another method's.
            return solvers.maxent(model, counts).image
        if self.algorithm == Algorithm.MLEM:
            return checkpoint.run(functools.partial(solvers.mlem, model, counts), self.iterations).image
        if self.algorithm == Algorithm.MAP:
            return self._map(model, counts, grid, checkpoint).image
        if isinstance(model, EmissionModel):
            return self._streamed(model, counts, checkpoint).image
        return checkpoint.run(
            functools.partial(solvers.osem, model, counts, self.subsets), self.iterations
        ).image

    def _streamed(self, model: EmissionModel, counts: ArrayLike, checkpoint: Checkpoint) -> Reconstruction:
        """A sinogram of any size streams: that costs little, and needs no guess at the free memory."""
        arrays = checkpoint.read()
        saved = None if arrays is None else Reconstruction(**arrays)
        passes = self.iterations - (0 if saved is None else int(saved.iterations))
        save = functools.partial(checkpoint.save_if_due, passes=self.iterations)
        return solvers.streamed_osem(model, np.asarray(counts), self.subsets, passes, saved, after_pass=save)

    def _map(
        self, model: Model, counts: ArrayLike, grid: ImageGrid, checkpoint: Checkpoint
    ) -> Reconstruction:
        start = solvers.osem(model, counts, self.subsets, 1).image
        # Weighing by the sensitivity frees beta of the image's unit and of the scale of the factors.
        prior = priors.RelativeDifference(
            grid, self.beta, epsilon=_EPSILON * start.max(), kappa=jnp.sqrt(model.sensitivity())
        )
        return checkpoint.run(
            functools.partial(solvers.map_estimate, model, counts, prior), self.iterations, start
        )
