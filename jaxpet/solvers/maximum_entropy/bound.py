"""The default bound on the deviance."""

import math
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxpet._checks import as_float
from jaxpet._control import any_replicate
from jaxpet.solvers import trees
from jaxpet.solvers.maximum_entropy.best_fit import BestFit, improve, majoriser, start_fit
from jaxpet.solvers.maximum_entropy.noise import Gaussian
from jaxpet.solvers.maximum_entropy.problem import Problem
from jaxpet.solvers.maximum_entropy.state import Bins, Count, Flag, Limits, Scalar
from jaxpet.solvers.result import Status

# The fit is assessed whenever its iterations have doubled, up to this many.
MOST_ITERATIONS = 2048
# It has levelled off if doubling its iterations closed less than this share of the way to the bound. The
# first iterations say nothing of that, since a large background slows them.
_LEVELLED_OFF, _LEAST_ITERATIONS = 0.3, 32
# Below this mean the sum over counts is used, and above it the asymptotic series. They differ by 1e-5 there.
_LARGE_MEAN = 12.0
_LARGEST_COUNT = 44
_SERIES = (863 / 252, 9 / 10, 19 / 60, 1 / 6, 1 / 6, 1)


def expected_deviance(mean: ArrayLike) -> Float[Array, "..."]:
    """The expected deviance of a Poisson bin from its own mean: 0 at 0, 1.16 at most, and 1 in the limit."""
    mean = as_float(mean)
    small = jnp.where((mean > 0) & (mean < _LARGE_MEAN), mean, 1)
    series = jnp.zeros_like(mean)
    for count in range(_LARGEST_COUNT, 0, -1):
        series = (series + count * math.log(count)) * (small * (1 / count))
    summed = 2 * (jnp.exp(-small) * series - small * jnp.log(small))
    asymptotic = jnp.polyval(jnp.array(_SERIES, mean.dtype), 1 / jnp.maximum(mean, _LARGE_MEAN))
    return jnp.where(mean < _LARGE_MEAN, jnp.where(mean > 0, summed, 0), asymptotic)


class BoundSearch(NamedTuple):
    """A fit of the counts, its deviance when it was last assessed, and what that said of the true image."""

    fit: BestFit
    reached: Scalar
    expected: Scalar
    settled: Flag
    bound: Scalar
    status: Count

    @property
    def pairs(self) -> Count:
        return self.fit.pairs


@eqx.filter_jit
def start_search(problem: Problem) -> BoundSearch:
    unknown = jnp.full_like(problem.unit, jnp.inf)
    fit = start_fit(problem, problem.valid, jnp.int32(0))
    return BoundSearch(fit, unknown, unknown, jnp.array(False), jnp.zeros_like(unknown), fit.status)


@eqx.filter_jit
def search_bound(problem: Problem, search: BoundSearch, limits: Limits) -> BoundSearch:
    """Fit the counts until the deviance expected of the true image is known, and known to be within reach.

    Going on would fit the noise, which lowers that estimate at low counts. If the fit levels off above it,
    the model is not exact, and the bound is just above the fit's deviance instead.
    """
    divisor = majoriser(problem)

    def assess(last: BoundSearch, mean: Bins) -> BoundSearch:
        reached = last.fit.deviance
        expected = jnp.where(last.settled, last.expected, _expected_of_truth(problem, mean))
        # One standard deviation of the deviance. A model that is not exact widens it in proportion.
        margin = jnp.sqrt(2 * expected)
        within_reach = reached + margin * jnp.maximum(reached / jnp.maximum(expected, 1), 1)
        shortfall = within_reach - expected
        levelled = (shortfall > 0) & (jnp.abs(last.reached - reached) <= _LEVELLED_OFF * shortfall)
        levelled &= last.pairs >= _LEAST_ITERATIONS
        bound = jnp.where(levelled, jnp.maximum(within_reach, last.reached), expected)
        settled = (levelled | (reached <= expected)) & (jnp.abs(expected - last.expected) <= margin)
        known = settled & (levelled | (shortfall <= 0))
        status = jnp.where(known | ~jnp.isfinite(reached), jnp.int32(Status.OK), last.status)
        return BoundSearch(last.fit, reached, expected, settled, bound, status)

    def iterate(old: BoundSearch) -> BoundSearch:
        fit, mean = improve(problem, old.fit, divisor, limits)
        new = old._replace(fit=fit)
        due = limits.allow(old) & (fit.pairs > 1) & (jax.lax.population_count(fit.pairs) == 1)
        new = jax.lax.cond(any_replicate(due), lambda: assess(new, mean), lambda: new)
        return trees.where(limits.allow(old), new, old)

    return jax.lax.while_loop(lambda search: any_replicate(limits.allow(search)), iterate, search)


def _expected_of_truth(problem: Problem, mean: Bins) -> Scalar:
    if isinstance(problem.noise, Gaussian):
        return jnp.full_like(problem.unit, math.prod(problem.model.data_shape))
    # A fit of few counts also explains the background's own, and so expects more counts than there are.
    total = mean.sum()
    return expected_deviance(mean * (problem.noise.counts.sum() / jnp.where(total > 0, total, 1))).sum()
