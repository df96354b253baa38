"""Exact posterior samples for small problems, by hit-and-run slice sampling in `{A x : x >= 0}`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jaxtyping import ArrayLike, Float, PRNGKeyArray

from jaxpet._checks import is_traced, whole_number
from jaxpet.models import EmissionModel
from jaxpet.solvers.maximum_entropy import Problem
from jaxpet.solvers.maximum_entropy.best_fit import rough_fit
from jaxpet.uncertainty.posterior import Posterior

Vector = Float[np.ndarray, " n"]
Matrix = Float[np.ndarray, "n m"]

_MOST_BINS = 32
_MOST_VOXELS = 4096
_WARM_UP_ROUNDS = 8
_PLANES = 512


def sample_posterior(
    key: PRNGKeyArray,
    model: EmissionModel,
    counts: ArrayLike,
    samples: int = 1000,
    measure: ArrayLike | None = None,
    *,
    sigma: ArrayLike | None = None,
) -> Posterior:
    """Sample the expected counts given the data, under a flat prior on all that an image can produce.

    It takes at most 32 bins and 4096 voxels, since the chain mixes too slowly beyond that. Each step solves a
    non-negative least-squares problem on the host, so it cannot run under `jit` or `vmap`. Where the matrix
    has fewer independent rows than bins, the prior is flat on its range.

    Args:
        key: The source of randomness.
        model: Turns an image into expected counts.
        counts: The data.
        samples: How many to keep. Two steps for each dimension lie between them.
        measure: Only its zeros matter: those voxels are left out. By default, those out of view.
        sigma: The standard deviation of Gaussian data, as for `maxent`.
    """
    samples = whole_number("samples", samples, 2)
    if isinstance(model, EmissionModel):
        _check_size(model)
    problem = Problem.of(model, counts, 0.0, measure, sigma)
    if is_traced(key, problem):
        raise ValueError(
            "The exact sampler cannot be traced. Call it in a loop, or use `approximate_posterior`."
        )
    matrix, support = _matrix(problem)
    noise = problem.noise
    data, background = (np.asarray(values, float).ravel() for values in (noise.counts, noise.background))

    # Gaussian bins are measured in their own sigma, and Poisson bins in counts.
    scale = np.ones_like(data) if sigma is None else np.broadcast_to(sigma, noise.counts.shape).ravel()
    left, values, _ = np.linalg.svd(matrix / matrix.sum(axis=0), full_matrices=False)
    basis = left[:, values > 10 * np.finfo(noise.counts.dtype).eps * values[0]] * matrix.any(axis=1)[:, None]
    generators = basis.T @ (matrix / matrix.sum(axis=0))
    filled = data > 0

    def log_density(point: Vector) -> float:
        mean = basis @ point + background
        if sigma is not None:
            return -0.5 * np.sum(((mean - data) / scale) ** 2)
        return data[filled] @ np.log(mean[filled]) - mean.sum() if (mean[filled] > 0).all() else -np.inf

    # The start is a rough fit, raised by about a standard deviation so that it lies inside the cone.
    fitted = np.asarray(rough_fit(problem).image / problem.unit, float)[support] * matrix.sum(axis=0)
    spread = np.sqrt(data + 1) if sigma is None else scale
    start = generators @ (fitted + np.median(spread) / len(fitted))
    generator = np.random.default_rng(np.asarray(jax.random.bits(key, (4,), jnp.uint32)))
    covariance = np.linalg.inv(basis.T @ (basis / spread[:, None] ** 2))
    points = _chain(generator, log_density, _Cone(generators).holds, start, covariance, samples)

    trues = jnp.asarray(np.maximum(points @ basis.T, 0).reshape(-1, *noise.counts.shape), noise.counts.dtype)
    means = trues + noise.background[None]
    return Posterior.of(means, jax.vmap(noise.deviance)(means), approximate=False)


def _check_size(model: EmissionModel) -> None:
    bins, voxels = (int(np.prod(shape)) for shape in (model.operator.out_shape, model.operator.in_shape))
    if bins > _MOST_BINS or voxels > _MOST_VOXELS:
        raise ValueError(
            f"The exact sampler takes at most {_MOST_BINS} bins and {_MOST_VOXELS} voxels, but this model "
            f"has {bins} and {voxels}. Use `approximate_posterior`."
        )


def _matrix(problem: Problem) -> tuple[Matrix, np.ndarray]:
    """The model's columns for the voxels of the measure, and which those are."""
    support, counts = np.asarray(problem.measure > 0), problem.noise.counts
    rows = jax.vmap(problem.model.backproject)(
        jnp.eye(counts.size, dtype=counts.dtype).reshape(-1, *counts.shape)
    )
    if not support.any() or (rows < 0).any():
        raise ValueError(
            "The model sees no voxel, or has negative entries. Check its operator and its factors."
        )
    return np.asarray(rows, float)[:, support], support


class _Cone:
    """The non-negative combinations of some columns. It remembers planes that cut off refused points."""

    def __init__(self, generators: Matrix) -> None:
        self.generators = np.ascontiguousarray(generators)
        self.planes, self.refused = np.zeros((_PLANES, len(generators))), 0

    def holds(self, point: Vector) -> bool:
        rounding = 1e-10 * np.sqrt(point @ point)
        if (self.planes @ point).max() > rounding:
            return False
        weights, distance = scipy.optimize.nnls(self.generators, point, maxiter=10_000)
        # A residual near the rounding error has no reliable direction.
        if distance > 1e5 * rounding:
            self.planes[self.refused % _PLANES] = (point - self.generators @ weights) / distance
            self.refused += 1
        return distance <= rounding


def _chain(
    generator: np.random.Generator,
    log_density: Callable[[Vector], float],
    inside: Callable[[Vector], bool],
    point: Vector,
    covariance: Matrix,
    samples: int,
) -> Matrix:
    """Slice sampling (Neal, Annals of Statistics 31, 2003) along random lines, shaped in a warm-up."""
    size = len(point)

    def run(point: Vector, covariance: Matrix, count: int, steps: int) -> Matrix:
        kept, root, level = np.empty((count, size)), np.linalg.cholesky(covariance), log_density(point)
        for index in range(count * steps):
            heading = generator.standard_normal(size)
            line = root @ heading * (6 / np.linalg.norm(heading))
            floor, low = level - generator.exponential(), -generator.random()
            high = low + 1
            while high - low > 1e-12:
                offset = low + (high - low) * generator.random()
                trial = point + offset * line
                # The cheap test comes first.
                if (trial_level := log_density(trial)) > floor and inside(trial):
                    point, level = trial, trial_level
                    break
                low, high = (offset, high) if offset < 0 else (low, offset)
            kept[index // steps] = point
        return kept

    for _ in range(_WARM_UP_ROUNDS):
        visited = run(point, covariance, 25 * size, size)
        point, covariance = visited[-1], 0.05 * covariance + 0.95 * np.atleast_2d(np.cov(visited.T))
    return run(point, covariance, samples, 2 * size)
