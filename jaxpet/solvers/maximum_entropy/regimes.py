"""One stage for each regime of the bound.

A stage is compiled only if it may be needed, and leaves alone the replicates that do not need it.
"""

import enum
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from jaxpet._checks import is_traced
from jaxpet.solvers import loop, trees
from jaxpet.solvers.em import Image
from jaxpet.solvers.maximum_entropy.best_fit import best_fit
from jaxpet.solvers.maximum_entropy.descent import Budget, Count, Flag, Run, Verdict, lbfgs, newton
from jaxpet.solvers.maximum_entropy.noise import ExactFit, Scalar
from jaxpet.solvers.maximum_entropy.problem import Problem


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


class Answer(NamedTuple):
    """What the stages have found so far."""

    image: Image
    deviance: Scalar
    multiplier: Scalar
    regime: Count
    verdict: Count
    iterations: Count
    pairs: Count


@eqx.filter_jit
def try_measure(problem: Problem) -> Answer:
    """The best multiple of the measure, which settles a slack bound. The set-up has taken one pair."""
    noise = problem.noise
    total = noise.best_total(problem.flat)
    deviance = noise.deviance(total * problem.flat + noise.background)
    verdict = _verdict((deviance > noise.bound) & problem.valid & problem.sound, ~problem.measure.any())
    regime, multiplier = jnp.int32(Regime.SLACK), jnp.zeros_like(total)
    return Answer(total * problem.measure, deviance, multiplier, regime, verdict, jnp.int32(0), jnp.int32(1))


def try_dual(problem: Problem, answer: Answer, budget: Budget, exact: bool) -> Answer:
    """Meet a bound above 0, or with `exact` a bound of 0, or prove that it cannot be met."""
    if is_traced(answer):
        return _dual_for_any(problem, answer, budget, exact)
    return _dual(problem, answer, budget, exact) if _is_open(problem, answer, exact) else answer


def try_best_fit(problem: Problem, answer: Answer, budget: Budget) -> Answer:
    """The maximum-likelihood image, where the bound is proved infeasible."""
    return _best_fit(problem, answer, budget) if _may_be(answer.verdict, Verdict.INFEASIBLE) else answer


def _may_be(verdict: Count, value: Verdict) -> bool:
    return is_traced(verdict) or int(verdict) == value


def _verdict(wanted: Flag, impossible: Flag | bool) -> Count:
    unsolved = jnp.where(impossible, Verdict.INFEASIBLE, Verdict.OPEN)
    return jnp.where(wanted, unsolved, Verdict.SOLVED).astype(jnp.int32)


@eqx.filter_jit
def _is_open(problem: Problem, answer: Answer, exact: bool) -> Flag:
    return (answer.verdict == Verdict.OPEN) & ((problem.noise.bound == 0) == exact)


@eqx.filter_jit
def _dual_for_any(problem: Problem, answer: Answer, budget: Budget, exact: bool) -> Answer:
    wanted = loop.any_replicate(_is_open(problem, answer, exact))
    return jax.lax.cond(wanted, lambda: _dual(problem, answer, budget, exact), lambda: answer)


def _dual(problem: Problem, answer: Answer, budget: Budget, exact: bool) -> Answer:
    wanted = _is_open(problem, answer, exact)
    posed, impossible = _for_exact_fit(problem) if exact else (problem, False)
    run = lbfgs(posed, _verdict(wanted, impossible), answer.pairs + exact, budget)
    if _may_be(run.verdict, Verdict.OPEN):
        run = newton(posed, run, budget)
    return _with_run(problem, answer, run, wanted, exact)


@eqx.filter_jit
def _for_exact_fit(problem: Problem) -> tuple[Problem, Flag]:
    """The problem without the voxels seen by a bin with no true counts, and whether it plainly has no fit."""
    noise = problem.noise
    trues = noise.counts - noise.background
    measure = jnp.where(problem.backproject((trues == 0).astype(trues.dtype)) > 0, 0, problem.measure)
    impossible = (trues < 0).any() | ~measure.any()
    measure = jnp.where(impossible, problem.measure, measure / measure.sum())
    spread = jnp.sqrt(jnp.where(trues > 0, trues, 1))
    parts = (
        ExactFit(noise.counts, noise.given_background, noise.bound, spread),
        measure,
        problem.project(measure),
    )
    return eqx.tree_at(lambda p: (p.noise, p.measure, p.flat), problem, parts), impossible


@eqx.filter_jit
def _with_run(problem: Problem, answer: Answer, run: Run, wanted: Flag, exact: bool) -> Answer:
    multiplier = jnp.full_like(problem.unit, jnp.inf) if exact else run.point.multiplier / problem.unit
    regime = jnp.int32(Regime.EXACT_FIT if exact else Regime.ACTIVE)
    deviance = problem.noise.deviance(run.mean)
    found = Answer(run.image, deviance, multiplier, regime, run.verdict, run.iterations, run.pairs)
    return trees.where(wanted, found, answer)


@eqx.filter_jit
def _best_fit(problem: Problem, answer: Answer, budget: Budget) -> Answer:
    wanted = answer.verdict == Verdict.INFEASIBLE
    fit = best_fit(problem, wanted, answer.pairs, budget)
    verdict = jnp.where(fit.converged, jnp.int32(Verdict.INFEASIBLE), jnp.int32(Verdict.OPEN))
    multiplier, regime = jnp.full_like(fit.deviance, jnp.inf), jnp.int32(Regime.INFEASIBLE)
    found = Answer(fit.image, fit.deviance, multiplier, regime, verdict, answer.iterations, fit.pairs)
    return trees.where(wanted, found, answer)
