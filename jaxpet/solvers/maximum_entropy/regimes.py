"""The stages of a run, one for each regime of the bound.

A stage is compiled only if it may be needed, and leaves alone the replicates that do not need it.
"""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxpet._checks import is_traced
from jaxpet._control import any_replicate
from jaxpet.solvers import trees
from jaxpet.solvers.maximum_entropy.ascent import Ascent, ascend, start_ascent
from jaxpet.solvers.maximum_entropy.best_fit import BestFit, best_fit, start_fit
from jaxpet.solvers.maximum_entropy.noise import ExactFit
from jaxpet.solvers.maximum_entropy.problem import Problem
from jaxpet.solvers.maximum_entropy.state import (
    UNFINISHED,
    Bins,
    Count,
    Flag,
    Image,
    Limits,
    Regime,
    Scalar,
    Stages,
)
from jaxpet.solvers.result import Status


class Solution(NamedTuple):
    """What the stages have found so far. `regime` is the one to work on while the status is `UNFINISHED`."""

    image: Image
    deviance: Scalar
    multiplier: Scalar
    v: Bins
    regime: Count
    status: Count
    iterations: Count
    pairs: Count


@eqx.filter_jit
def try_measure(problem: Problem, unexplained_by_any: Count, spent: Count) -> Solution:
    """The best multiple of the measure, which settles a slack bound. The set-up has taken one pair."""
    noise, total = problem.noise, problem.noise.best_total(problem.flat)
    misses_counts = problem.unexplained_bins > unexplained_by_any
    deviance = noise.deviance(total * problem.flat + noise.background)
    is_open = ((deviance > noise.bound) | misses_counts) & problem.valid & problem.sound
    regime = jnp.select(
        [~is_open, misses_counts | ~problem.measure.any(), noise.bound == 0],
        [Regime.SLACK, Regime.INFEASIBLE, Regime.EXACT_FIT],
        Regime.ACTIVE,
    ).astype(jnp.int32)
    status, v = jnp.where(is_open, UNFINISHED, Status.OK).astype(jnp.int32), jnp.zeros_like(noise.counts)
    image, zero = total * problem.measure, jnp.zeros_like(total)
    return Solution(image, deviance, zero, v, regime, status, jnp.int32(0), spent + 1)


def try_dual(
    problem: Problem, solution: Solution, limits: Limits, stages: Stages, regime: Regime
) -> Solution:
    """Meet an active bound, or a bound of 0, or prove that it cannot be met."""
    if is_traced(solution):
        return _dual_if_wanted(problem, solution, limits, regime)
    return _dual(problem, solution, limits, stages, regime) if int(solution.regime) == regime else solution


@eqx.filter_jit
def _dual_if_wanted(problem: Problem, solution: Solution, limits: Limits, regime: Regime) -> Solution:
    wanted = any_replicate(solution.regime == regime)
    return jax.lax.cond(
        wanted, lambda: _dual(problem, solution, limits, Stages({}), regime), lambda: solution
    )


def _dual(problem: Problem, solution: Solution, limits: Limits, stages: Stages, regime: Regime) -> Solution:
    wanted, exact = solution.regime == regime, regime == Regime.EXACT_FIT
    posed, possible = _for_exact_fit(problem) if exact else (problem, True)
    ascent = stages.run(
        "dual",
        lambda: start_ascent(posed, wanted & possible, solution.pairs + exact),
        lambda ascent, limits: ascend((posed, limits), ascent),
        limits,
    )
    return _with_ascent(problem, solution, ascent, jnp.asarray(possible), regime)


@eqx.filter_jit
def _for_exact_fit(problem: Problem) -> tuple[Problem, Flag]:
    """The problem without the voxels seen by a bin with no true counts, and whether it may have a fit."""
    noise = problem.noise
    trues = noise.counts - noise.background
    measure = jnp.where(problem.backproject((trues == 0).astype(trues.dtype)) > 0, 0, problem.measure)
    possible = (trues >= 0).all() & measure.any()
    measure = jnp.where(possible, measure / measure.sum(), problem.measure)
    noise = ExactFit(
        noise.counts, noise.given_background, noise.bound, jnp.sqrt(jnp.where(trues > 0, trues, 1))
    )
    parts = (noise, measure, problem.project(measure))
    return eqx.tree_at(lambda p: (p.noise, p.measure, p.flat), problem, parts), possible


@eqx.filter_jit
def _with_ascent(problem: Problem, old: Solution, ascent: Ascent, possible: Flag, regime: Regime) -> Solution:
    point, infeasible = ascent.step.point, ~possible | (ascent.status == Status.INFEASIBLE)
    new = Solution(
        image=ascent.image,
        deviance=problem.noise.deviance(ascent.mean),
        multiplier=jnp.where(regime == Regime.ACTIVE, point.multiplier / problem.unit, jnp.inf),
        v=point.v,
        regime=jnp.where(infeasible, jnp.int32(Regime.INFEASIBLE), old.regime),
        status=jnp.where(infeasible, jnp.int32(UNFINISHED), ascent.status),
        iterations=ascent.iterations,
        pairs=ascent.pairs,
    )
    return trees.where(old.regime == regime, new, old)


def try_best_fit(problem: Problem, solution: Solution, limits: Limits, stages: Stages) -> Solution:
    """The maximum-likelihood image, where the bound is proved infeasible."""
    if not is_traced(solution) and int(solution.regime) != Regime.INFEASIBLE:
        return solution
    start = functools.partial(start_fit, problem, solution.regime == Regime.INFEASIBLE, solution.pairs)
    return _with_fit(solution, stages.run("fit", start, functools.partial(best_fit, problem), limits))


@jax.jit
def _with_fit(old: Solution, fit: BestFit) -> Solution:
    status = jnp.where(fit.status == Status.OK, jnp.int32(Status.INFEASIBLE), fit.status)
    new = old._replace(image=fit.image, deviance=fit.deviance, status=status, pairs=fit.pairs)
    new = new._replace(multiplier=jnp.full_like(fit.deviance, jnp.inf))
    return trees.where(old.regime == Regime.INFEASIBLE, new, old)
