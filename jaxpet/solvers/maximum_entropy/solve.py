"""Constrained maximum entropy (Gull and Daniell, Nature 272, 1978), as Gelman states it."""

import warnings

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxpet._checks import is_traced, positive_number, whole_number
from jaxpet.models import EmissionModel
from jaxpet.solvers import loop
from jaxpet.solvers.implicit import constant
from jaxpet.solvers.maximum_entropy.bound import DEFAULT_BOUND_PAIRS, default_bound
from jaxpet.solvers.maximum_entropy.derivative import with_derivatives
from jaxpet.solvers.maximum_entropy.descent import Budget, Verdict
from jaxpet.solvers.maximum_entropy.problem import Problem
from jaxpet.solvers.maximum_entropy.regimes import Answer, Regime, try_best_fit, try_dual, try_measure
from jaxpet.solvers.result import Reconstruction, Status

_TYPICAL_PAIRS = 50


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
        deviance: The bound. By default the deviance expected of the true image, judged from 100 EM
            iterations; derivatives hold that value fixed. `counts.size` is the paper's choice, which is wrong
            at low counts. 0 gives the paper's maximum-likelihood image, with entropy to break a tie.
        measure: What the image looks like in the absence of data, at any scale. Voxels where it is 0 stay 0.
            By default it is uniform over the field of view.
        sigma: If given, the data are Gaussian with this standard deviation (one number, or one for each bin)
            and may be negative. The deviance is then `sum(((counts - mean) / sigma) ** 2)`.
        tolerance: The relative error of the image at which to stop.
        max_pairs: A cap on the projection pairs, apart from those for a default bound.
        progress: Whether to show a progress bar. By default long runs do. Traced runs never do.

    A bound that cannot be met gives the maximum-likelihood image with `Status.INFEASIBLE`. Outside `jit` and
    `vmap`, that and any failure to converge also raise a `MaxEntWarning`.

    The image, the multiplier and the deviance are differentiable by the model and by every array argument. A
    derivative solves one linear system at the solution, and stores no iterate.
    Voxels of 0 stay at 0, and the infinite slope of the deviance at a count of 0 is left out.

    Example:
        >>> result = maxent(model, counts)
        >>> result.image, result.deviance, Regime(int(result.regime))
    """
    tolerance = positive_number("tolerance", tolerance)
    max_pairs = whole_number("max_pairs", max_pairs, 3)
    posed = Problem.of(model, counts, 0.0 if deviance is None else deviance, measure, sigma)
    if deviance is None:
        posed = posed.with_bound(default_bound(constant(posed), progress))
    problem = constant(posed)
    # Only a traced bound needs both the solver for 0 and the one for other values.
    is_zero = [False, True] if is_traced(deviance) else [deviance is not None and np.asarray(deviance) == 0]

    with loop.progress_bar("Max-ent", None, problem.flat.size * _TYPICAL_PAIRS, progress, problem) as bar:
        budget = Budget(jnp.int32(min(max_pairs, 2**31 - 1)), jnp.asarray(tolerance, problem.unit.dtype), bar)
        answer = try_measure(problem)
        for exact in is_zero:
            answer = try_dual(problem, answer, budget, bool(exact))
        answer = try_best_fit(problem, answer, budget)
    result = loop.reported(_result(posed, answer, budget, DEFAULT_BOUND_PAIRS if deviance is None else 0))
    _warn(result)
    return result


@eqx.filter_jit
def _result(problem: Problem, answer: Answer, budget: Budget, extra_pairs: int) -> MaxEntReconstruction:
    answer, unit = with_derivatives(problem, answer), constant(problem.unit)
    status = jnp.select(
        [
            answer.verdict == Verdict.SOLVED,
            answer.verdict == Verdict.INFEASIBLE,
            answer.pairs >= budget.pairs,
        ],
        [Status.OK, Status.INFEASIBLE, Status.ITERATION_LIMIT],
        Status.STALLED,
    )
    image, status = loop.judged(jnp.where(problem.sound, answer.image / unit, jnp.nan), problem.valid, status)
    return MaxEntReconstruction(
        image=image,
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
            f"No image has a deviance of {float(result.bound):.6g}, so this is the maximum-likelihood "
            f"image, with {float(result.deviance):.6g}. Raise `deviance`, or leave it out."
        )
    if status == Status.ITERATION_LIMIT:
        faults.append("The image had not converged when the projection pairs ran out. Raise `max_pairs`.")
    if status == Status.STALLED:
        faults.append("The solver stalled before the image converged. Use float64, or a larger `deviance`.")
    if faults:
        warnings.warn(" ".join(faults), MaxEntWarning, stacklevel=3)
