"""Small random Poisson problems of one shape, with ML images from SciPy."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from hypothesis import strategies as st
from scipy.optimize import minimize
from scipy.special import kl_div

import jaxpet as jp
from jaxpet.models import Model

BINS, VOXELS = 12, 5


class Problem(NamedTuple):
    matrix: np.ndarray
    background: np.ndarray
    truth: np.ndarray
    counts: np.ndarray
    start: np.ndarray

    @property
    def model(self):
        return jp.EmissionModel(jp.MatrixOperator(self.matrix), background=self.background)

    def misfit(self, image):
        return kl_div(self.counts, self.matrix @ np.asarray(image, float) + self.background).sum()

    def ml_image(self):
        sensitivity = self.matrix.sum(axis=0)
        columns = self.matrix / sensitivity

        def misfit_and_gradient(trues):
            mean = columns @ trues + self.background + 1e-300
            return kl_div(self.counts, mean).sum(), columns.T @ (1 - self.counts / mean)

        options = {"ftol": 0, "gtol": 1e-10}
        start, bounds = self.truth * sensitivity, [(1e-12, None)] * VOXELS
        trues = minimize(misfit_and_gradient, start, jac=True, bounds=bounds, options=options).x
        return np.where(trues > 1e-12, trues, 0) / sensitivity


def random_problem(seed, noisy=True, background=0.3, level=20.0, column_decades=2):
    rng = np.random.default_rng(seed)
    matrix = rng.random((BINS, VOXELS)) ** 4
    sensitivity = 10 ** rng.uniform(-column_decades, column_decades, VOXELS)
    matrix *= sensitivity / matrix.sum(axis=0)
    truth, start = level * rng.uniform(0.1, 5, (2, VOXELS)) / sensitivity
    background = background * level * rng.random(BINS)
    mean = matrix @ truth + background
    return Problem(matrix, background, truth, rng.poisson(mean).astype(float) if noisy else mean, start)


def problems(noisy=None):
    return st.builds(
        random_problem,
        seed=st.integers(0, 2**16),
        noisy=st.booleans() if noisy is None else st.just(noisy),
        background=st.sampled_from([0.3, 0.0, 10.0]),
        level=st.sampled_from([20.0, 0.5, 1e4]),
        column_decades=st.sampled_from([2, 0]),
    )


class EventModel(Model):
    """A problem's bins with counts as weighted events: its means do not add up to the expected total."""

    whole_sensitivity: jnp.ndarray
    whole_background: jnp.ndarray

    @classmethod
    def of(cls, problem):
        hit = problem.counts > 0
        events = jp.MatrixOperator(problem.matrix[hit]), jnp.ones(()), jnp.asarray(problem.background[hit])
        totals = jnp.asarray(problem.matrix.sum(axis=0)), jnp.asarray(problem.background.sum())
        return cls(*events, *totals), problem.counts[hit]

    def sensitivity(self, dtype=jnp.float32):
        return self.whole_sensitivity.astype(dtype)

    def total_background(self):
        return self.whole_background

    def log_likelihood(self, counts, image, mean=None):
        mean = self.mean(image) if mean is None else mean
        return (counts * jnp.log(mean)).sum() - self.whole_sensitivity @ image - self.whole_background
