"""Constrained maximum entropy (Gull and Daniell, Nature 272, 1978), as Gelman states it."""

import enum
import warnings
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, ArrayLike, Float, Int

from jaxpet._checks import all_nonnegative, is_traced, positive_number, whole_number
from jaxpet.models import EmissionModel
from jaxpet.solvers import loop
from jaxpet.solvers.em import Image
from jaxpet.solvers.maximum_entropy.best_fit import Fit, best_fit
from jaxpet.solvers.maximum_entropy.bound import FIT_ITERATIONS, default_bound
from jaxpet.solvers.maximum_entropy.descent import Budget, Count, Flag, Run, Verdict, lbfgs, newton
from jaxpet.solvers.maximum_entropy.noise import ExactFit, Scalar
from jaxpet.solvers.maximum_entropy.problem import Problem
from jaxpet.solvers.result import Reconstruction, Status

# The sensitivity and the measure's projection; then the first dual point and the last image's projection.
_SET_UP_PAIRS, _DUAL_PAIRS = 1, 1
_LBFGS_PAIRS = 300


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


class MaxEntReconstruction(Reconstruction):
    """The result of `maxent`. It has no history, and `iterations` counts the steps on the dual.

    Attributes:
        multiplier: That of `lagrangian`: 0 when the bound is slack, infinite when it is infeasible or 0.
        deviance: The image's deviance.
        bound: The bound that was given or chosen.
        regime: A `Regime`. If the run did not converge, the one that it was working on.
        pairs: The projection pairs used, those for a default bound included.
    """

    multiplier: Float[Array, ""]
    deviance: Float[Array, ""]
    bound: Float[Array, ""]
    regime: Int[Array, ""]
    pairs: Int[Array, ""]


class MaxEntWarning(UserWarning):
    """`maxent` could not meet its bound, or did not converge."""


def maxent(
    model: EmissionModel,
    counts: ArrayLike,
    deviance: ArrayLike | None = None,
    measure: ArrayLike | None = None,
    *,
    sigma: ArrayLike | None = None,
    tolerance: float = 1e-3,
    max_pairs: int = 5000,
    progress: bool | None = None,
) -> MaxEntReconstruction:
    """The image of most entropy relative to `measure`, among those whose deviance is at most `deviance`.

    Args:
        model: Turns an image into expected counts.
        counts: The measured counts. float64 counts or `measure` select float64.
        deviance: The bound. By default the deviance expected of the true image, judged from 100 EM iterations;
            derivatives hold that value fixed. `counts.size` is the paper's choice, which is wrong at low
            counts. 0 gives the paper's maximum-likelihood image, with entropy to break a tie.
        measure: What the image looks like in the absence of data, at any scale. Voxels where it is 0 stay 0.
            By default it is uniform over the field of view.
        sigma: If given, the data are Gaussian with this standard deviation (one number, or one for each bin)
            and may be negative. The deviance is then `sum(((counts - mean) / sigma) ** 2)`.
        tolerance: The relative error of the image at which to stop.
        max_pairs: A cap on the projection pairs, apart from those for a default bound.
        progress: Whether to show a progress bar. By default long runs do. Traced runs never do.

    A bound that cannot be met gives the maximum-likelihood image with `Status.INFEASIBLE`. Outside `jit` and
    `vmap`, that and any failure to converge also raise a `MaxEntWarning`.

    Example:
        >>> result = maxent(model, counts)
        >>> result.image, result.deviance, Regime(int(result.regime))
    """
    tolerance = positive_number("tolerance", tolerance)
    max_pairs = whole_number("max_pairs", max_pairs, _SET_UP_PAIRS + _DUAL_PAIRS)
    problem = Problem.of(model, counts, 0.0 if deviance is None else deviance, measure, sigma)
    if deviance is None:
        problem = problem.with_bound(default_bound(problem, progress))
        kinds = [False]
    else:
        kinds = [False, True] if is_traced(deviance) else [bool(np.asarray(deviance) == 0)]

    work = problem.flat.size * 50
    with loop.progress_bar("Max-ent", None, work, progress, problem) as bar:

        def budget(pairs: int) -> Budget:
            return Budget(np.int32(pairs), np.asarray(tolerance, problem.unit.dtype), bar)  # pyright: ignore

        # Each stage is compiled only if it may be needed, and skips the replicates that do not need it.
        answer = _slack(problem)
        for exact in kinds:
            if _possibly(wanted := _is_open(problem, answer, exact)):
                posed, verdict = _exact_fit(problem, wanted) if exact else (problem, _opened(wanted))
                run = lbfgs(posed, verdict, answer.pairs + _DUAL_PAIRS, budget(min(max_pairs, _LBFGS_PAIRS)))
                if _possibly(run.verdict == Verdict.OPEN):
                    run = newton(posed, run, budget(max_pairs * 3 // 4))
                answer = _with_run(problem, answer, run, wanted, exact)
        if _possibly(wanted := answer.verdict != Verdict.SOLVED):
            answer = _with_fit(problem, answer, best_fit(problem, wanted, answer.pairs, budget(max_pairs)))
        result = _result(problem, answer, np.int32(max_pairs), FIT_ITERATIONS + 2 if deviance is None else 0)
    _warn(result)
    return loop.reported(result)


class _Answer(NamedTuple):
    image: Image
    deviance: Scalar
    multiplier: Scalar
    regime: Count
    verdict: Count
    iterations: Count
    pairs: Count


def _possibly(flag: Flag) -> bool:
    return is_traced(flag) or bool(flag)


def _opened(wanted: Flag) -> Count:
    return jnp.where(wanted, jnp.int32(Verdict.OPEN), jnp.int32(Verdict.SOLVED))


def _is_open(problem: Problem, answer: _Answer, exact: bool) -> Flag:
    return (answer.verdict == Verdict.OPEN) & ((problem.noise.bound == 0) == exact)


def _is_sound(problem: Problem) -> Flag:
    return all_nonnegative(problem.flat, problem.sensitivity)


@eqx.filter_jit
def _slack(problem: Problem) -> _Answer:
    noise = problem.noise
    total = noise.best_total(problem.flat)
    deviance = noise.deviance(total * problem.flat + noise.background)
    verdict = _opened((deviance > noise.bound) & problem.valid & _is_sound(problem))
    verdict = jnp.where((verdict == Verdict.OPEN) & ~problem.measure.any(), Verdict.INFEASIBLE, verdict)
    regime, pairs = jnp.int32(Regime.SLACK), jnp.int32(_SET_UP_PAIRS)
    return _Answer(
        total * problem.measure, deviance, jnp.zeros_like(total), regime, verdict, jnp.int32(0), pairs
    )


@eqx.filter_jit
def _exact_fit(problem: Problem, wanted: Flag) -> tuple[Problem, Count]:
    """The problem for a bound of 0, without the voxels that a bin with no true counts sees."""
    noise = problem.noise
    trues = noise.counts - noise.background
    measure = jnp.where(problem.backproject((trues == 0).astype(trues.dtype)) > 0, 0, problem.measure)
    impossible = (trues < 0).any() | ~measure.any()
    measure = jnp.where(impossible, problem.measure, measure / measure.sum())
    exact = ExactFit(
        noise.counts, noise.given_background, noise.bound, jnp.sqrt(jnp.where(trues > 0, trues, 1))
    )
    posed = eqx.tree_at(
        lambda p: (p.noise, p.measure, p.flat), problem, (exact, measure, problem.project(measure))
    )
    return posed, jnp.where(wanted & impossible, Verdict.INFEASIBLE, _opened(wanted))


@eqx.filter_jit
def _with_run(problem: Problem, answer: _Answer, run: Run, wanted: Flag, exact: bool) -> _Answer:
    multiplier = jnp.full_like(problem.unit, jnp.inf) if exact else run.point.multiplier / problem.unit
    regime = jnp.int32(Regime.EXACT_FIT if exact else Regime.ACTIVE)
    deviance = problem.noise.deviance(run.mean)
    found = _Answer(run.image, deviance, multiplier, regime, run.verdict, run.iterations, run.pairs + exact)
    return optax.tree.where(wanted, found, answer)


@eqx.filter_jit
def _with_fit(problem: Problem, answer: _Answer, fit: Fit) -> _Answer:
    """Use the best fit where the dual proved the bound infeasible, or left open what the fit now shows."""
    shown = (answer.verdict == Verdict.OPEN) & fit.converged & (fit.deviance > problem.noise.bound)
    verdict = jnp.where(fit.converged, jnp.int32(Verdict.INFEASIBLE), jnp.int32(Verdict.OPEN))
    infinite, regime = jnp.full_like(fit.deviance, jnp.inf), jnp.int32(Regime.INFEASIBLE)
    found = _Answer(fit.image, fit.deviance, infinite, regime, verdict, answer.iterations, fit.pairs)
    return optax.tree.where(
        shown | (answer.verdict == Verdict.INFEASIBLE), found, answer._replace(pairs=fit.pairs)
    )


@eqx.filter_jit
def _result(problem: Problem, answer: _Answer, max_pairs: Count, extra_pairs: int) -> MaxEntReconstruction:
    status = jnp.select(
        [
            ~_is_sound(problem),
            answer.verdict == Verdict.SOLVED,
            answer.verdict == Verdict.INFEASIBLE,
            answer.pairs >= max_pairs,
        ],
        [Status.NOT_FINITE, Status.OK, Status.INFEASIBLE, Status.ITERATION_LIMIT],
        Status.STALLED,
    )
    image, status = loop.judged(answer.image / problem.unit, problem.valid, status)
    return MaxEntReconstruction(
        image=jnp.where(status == Status.NOT_FINITE, 0, image),
        history=None,
        status=status,
        iterations=answer.iterations,
        unexplained_bins=problem.unexplained_bins,
        multiplier=answer.multiplier,
        deviance=answer.deviance,
        bound=problem.noise.bound,
        regime=answer.regime,
        pairs=answer.pairs + extra_pairs,
    )


def _warn(result: MaxEntReconstruction) -> None:
    if is_traced(result):
        return
    status, faults = int(result.status), []
    if int(result.regime) == Regime.INFEASIBLE:
        faults.append(
            f"No image has a deviance of {float(result.bound):.6g}, so this is the maximum-likelihood image, with "
            f"{float(result.deviance):.6g}. Raise `deviance`, or leave it out."
        )
    if status == Status.ITERATION_LIMIT:
        faults.append("The image had not converged when the projection pairs ran out. Raise `max_pairs`.")
    if status == Status.STALLED:
        faults.append("The solver stalled before the image converged. Use float64, or a larger `deviance`.")
    if faults:
        warnings.warn(" ".join(faults), MaxEntWarning, stacklevel=3)
