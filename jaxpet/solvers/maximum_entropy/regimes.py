"""The stages of a run, one for each regime of the bound.

A stage is compiled only if it may be needed, and leaves alone the replicates that do not need it.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxpet._checks import is_traced
from jaxpet._control import any_replicate
from jaxpet.io.checkpoint import CheckpointFile
from jaxpet.solvers import trees
from jaxpet.solvers.iterate import Image, Scalar
from jaxpet.solvers.maximum_entropy.ascent import Ascent, ascend, start_ascent
from jaxpet.solvers.maximum_entropy.best_fit import BestFit, best_fit, start_fit
from jaxpet.solvers.maximum_entropy.noise import Bins, Count, ExactFit, Flag
from jaxpet.solvers.maximum_entropy.problem import UNFINISHED, Limits, Problem
from jaxpet.solvers.result import Status


class Regime(enum.IntEnum):
    """What the bound did. Name it with `Regime(int(result.regime))`."""

    SLACK = 0
    """A multiple of the measure meets the bound. The image is the multiple that fits best."""
    ACTIVE = 1
    """The deviance equals the bound."""
    INFEASIBLE = 2
    """No image meets the bound. The image is that of maximum likelihood."""
    EXACT_FIT = 3
    """The bound is 0 and can be met. The image has the most entropy of those that fit exactly."""


@dataclass
class Stages:
    """The state of each stage that has begun, and the file that they go to `every` so many pairs."""

    states: dict[str, Any]
    file: CheckpointFile | None = None
    every: int = 0

    def run(self, name: str, start: Callable[[], Any], advance: Callable[..., Any], limits: Limits) -> Any:
        """Go on with a stage, or start it. Its state has a `status` and `pairs`."""
        state, saved = self.states.get(name), self.file and self.file.read()
        if self.file and saved and f"{name}.pairs" in saved:
            state = self.file.restored(saved, {name: jax.eval_shape(start)})[name]
            if limits.allow(state):
                self.file.announce(f"after {int(state.pairs)} projection pairs")
        state, saved = state or start(), None
        while True:
            pause = min(int(state.pairs) + self.every, int(limits.pairs)) if self.file else limits.pairs
            state = self.states[name] = advance(state, limits._replace(pairs=jnp.int32(pause)))
            if self.file is None or not limits.allow(state):
                return state
            self.file.write(self.states)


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
    cases = [~is_open, misses_counts | ~problem.measure.any(), noise.bound == 0]
    regime = jnp.select(cases, [Regime.SLACK, Regime.INFEASIBLE, Regime.EXACT_FIT], Regime.ACTIVE)
    status, v = jnp.where(is_open, UNFINISHED, Status.OK).astype(jnp.int32), jnp.zeros_like(noise.counts)
    image, zero = total * problem.measure, jnp.zeros_like(total)
    return Solution(image, deviance, zero, v, regime.astype(jnp.int32), status, jnp.int32(0), spent + 1)


def solve_regimes(problem: Problem, old: Solution, limits: Limits, stages: Stages, is_zero: list) -> Solution:
    """Meet the bound, or prove that it cannot be met and find the maximum-likelihood image."""
    for regime in (Regime.EXACT_FIT if zero else Regime.ACTIVE for zero in is_zero):
        if is_traced(old):
            old = _dual_if_wanted(problem, old, limits, regime)
        elif int(old.regime) == regime:
            old = _dual(problem, old, limits, stages, regime)
    if not is_traced(old) and int(old.regime) != Regime.INFEASIBLE:
        return old
    start = partial(start_fit, problem, old.regime == Regime.INFEASIBLE, old.pairs)
    return _with_fit(old, stages.run("fit", start, partial(best_fit, problem), limits))


@eqx.filter_jit
def _dual_if_wanted(problem: Problem, old: Solution, limits: Limits, regime: Regime) -> Solution:
    wanted = any_replicate(old.regime == regime)
    return jax.lax.cond(wanted, lambda: _dual(problem, old, limits, Stages({}), regime), lambda: old)


def _dual(problem: Problem, old: Solution, limits: Limits, stages: Stages, regime: Regime) -> Solution:
    exact = regime == Regime.EXACT_FIT
    posed, possible = _for_exact_fit(problem) if exact else (problem, jnp.array(True))
    start = partial(start_ascent, posed, (old.regime == regime) & possible, old.pairs + exact)
    ascent = stages.run("dual", start, lambda ascent, limits: ascend((posed, limits), ascent), limits)
    return _with_ascent(problem, old, ascent, possible, regime)


@eqx.filter_jit
def _for_exact_fit(problem: Problem) -> tuple[Problem, Flag]:
    """The problem without the voxels seen by a bin with no true counts, and whether it may have a fit."""
    noise = problem.noise
    trues = noise.counts - noise.background
    measure = jnp.where(problem.backproject((trues == 0).astype(trues.dtype)) > 0, 0, problem.measure)
    possible = (trues >= 0).all() & measure.any()
    measure = jnp.where(possible, measure / measure.sum(), problem.measure)
    sigma = jnp.sqrt(jnp.where(trues > 0, trues, 1))
    noise = ExactFit(noise.counts, noise.given_background, noise.bound, sigma)
    parts = (noise, measure, problem.project(measure))
    return eqx.tree_at(lambda p: (p.noise, p.measure, p.flat), problem, parts), possible


@eqx.filter_jit
def _with_ascent(problem: Problem, old: Solution, ascent: Ascent, possible: Flag, regime: Regime) -> Solution:
    point, infeasible = ascent.step.point, ~possible | (ascent.status == Status.INFEASIBLE)
    multiplier = jnp.where(regime == Regime.ACTIVE, point.multiplier / problem.unit, jnp.inf)
    to_fit = jnp.int32(Regime.INFEASIBLE), jnp.int32(UNFINISHED)
    outcome = trees.where(infeasible, to_fit, (old.regime, ascent.status))
    deviance = problem.noise.deviance(ascent.mean)
    new = Solution(ascent.image, deviance, multiplier, point.v, *outcome, ascent.iterations, ascent.pairs)
    return trees.where(old.regime == regime, new, old)


@jax.jit
def _with_fit(old: Solution, fit: BestFit) -> Solution:
    status = jnp.where(fit.status == Status.OK, jnp.int32(Status.INFEASIBLE), fit.status)
    new = old._replace(image=fit.image, deviance=fit.deviance, status=status, pairs=fit.pairs)
    return trees.where(old.regime == Regime.INFEASIBLE, new._replace(multiplier=jnp.inf), old)
