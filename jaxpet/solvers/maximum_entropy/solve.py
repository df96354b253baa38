"""Constrained maximum entropy (Gull and Daniell, Nature 272, 1978), as Gelman states it."""

import dataclasses
import warnings
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxpet._checks import is_traced, positive_number, whole_number
from jaxpet._progress import progress_bar
from jaxpet.models import EmissionModel
from jaxpet.solvers.implicit import constant
from jaxpet.solvers.maximum_entropy.bound import MOST_ITERATIONS, search_bound, start_search
from jaxpet.solvers.maximum_entropy.derivative import with_derivatives
from jaxpet.solvers.maximum_entropy.problem import Problem
from jaxpet.solvers.maximum_entropy.regimes import Solution, try_best_fit, try_dual, try_measure
from jaxpet.solvers.maximum_entropy.state import UNFINISHED, Limits, Regime, Stages
from jaxpet.solvers.result import Reconstruction, Status, raise_on_failure, with_status

_TYPICAL_PAIRS = 50
# No run is this long, and twice it is still an int32.
_ENDLESS = 2**30 - 1


class MaxEntReconstruction(Reconstruction):
    """The result of `maxent`. It has no history, and `iterations` counts the steps on the dual.

    Attributes:
        multiplier: That of `lagrangian`: 0 when the bound is slack, infinite when it is infeasible or 0.
        deviance: The image's deviance.
        bound: The bound that was given or chosen.
        regime: A `Regime`. If the run did not converge, the one that it was working on.
        pairs: The projection pairs used, those for a default bound and those before a resume included.
        state: What an eager run that reached `max_pairs` needs to go on: about 25 sinograms. Otherwise None.
    """

    multiplier: Float[Array, ""]
    deviance: Float[Array, ""]
    bound: Float[Array, ""]
    regime: Int[Array, ""] = eqx.field(metadata={"names": Regime})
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
    init: MaxEntReconstruction | None = None,
    progress: bool | None = None,
) -> MaxEntReconstruction:
    """The image of most entropy relative to `measure`, among those whose deviance is at most `deviance`.

    Args:
        model: Turns an image into expected counts.
        counts: The measured counts. float64 counts or `measure` select float64.
        deviance: The bound. By default the deviance expected of the true image, or just above the least
            that the model reaches; derivatives hold that value fixed. `counts.size` is the paper's choice,
            which is wrong at low counts. 0 gives its maximum-likelihood image, with entropy to break a tie.
        measure: What the image looks like in the absence of data, at any scale. Voxels where it is 0 stay 0.
            By default it is uniform over the field of view.
        sigma: If given, the data are Gaussian with this standard deviation (one number, or one for each bin)
            and may be negative. The deviance is then `sum(((counts - mean) / sigma) ** 2)`.
        tolerance: The relative error of the image at which to stop.
        max_pairs: A cap on the projection pairs, apart from those for a default bound.
        init: An earlier result, which `max_pairs` then adds to. The image is that of one longer run. Under
            tracing, or with a result of other arguments, the earlier pairs are spent again.
        progress: Whether to show a progress bar. By default long runs do. Traced runs never do.

    A bound that cannot be met gives the maximum-likelihood image with `Status.INFEASIBLE`. Outside `jit` and
    `vmap`, that and any failure to converge also raise a `MaxEntWarning`.

    The image, the multiplier and the deviance are differentiable by the model and by every array argument. A
    derivative solves one linear system at the solution, and stores no iterate. It is NaN unless both
    converged. Voxels of 0 stay at 0, and the infinite slope of the deviance at a count of 0 is left out.

    Example:
        >>> result = maxent(model, counts)
        >>> result.image, result.deviance, Regime(int(result.regime))
    """
    tolerance = positive_number("tolerance", tolerance)
    max_pairs = min(whole_number("max_pairs", max_pairs, 3), _ENDLESS)
    if not isinstance(init, MaxEntReconstruction | None):
        raise TypeError("`init` must be a result of `maxent`. To draw the image towards one, use `measure`.")
    posed = Problem.of(model, counts, 0.0 if deviance is None else deviance, measure, sigma)
    problem = whole = constant(posed)
    # The whole field of view sets the default bound, and shows which counts only the measure cannot explain.
    if measure is not None and (deviance is None or is_traced(problem) or int(problem.unexplained_bins)):
        support = jnp.where(model.field_of_view() | (problem.measure > 0), 1, problem.measure)
        whole = constant(Problem.of(model, counts, 0.0, support, sigma))
    # Only a traced bound needs both the solver for 0 and the one for other values.
    is_zero = [False, True] if is_traced(deviance) else [deviance is not None and np.asarray(deviance) == 0]
    inputs = (problem, deviance is None, tolerance, problem.unit.dtype.itemsize)
    stages, spent = Stages(_resumed(init, inputs)), jnp.int32(0)

    with progress_bar("Max-ent", None, problem.flat.size * _TYPICAL_PAIRS, progress, problem) as bar:
        limits = Limits(jnp.int32(MOST_ITERATIONS), jnp.asarray(tolerance, problem.unit.dtype), bar)
        if deviance is None:
            search = stages.run("bound", partial(start_search, whole), partial(search_bound, whole), limits)
            posed, problem, spent = (
                posed.with_bound(search.bound),
                problem.with_bound(search.bound),
                search.pairs,
            )
        limits = limits._replace(
            pairs=jnp.maximum(spent, jnp.int32(0) if init is None else init.pairs) + max_pairs
        )
        solution = try_measure(problem, whole.unexplained_bins, spent)
        for zero in is_zero:
            solution = try_dual(
                problem, solution, limits, stages, Regime.EXACT_FIT if zero else Regime.ACTIVE
            )
        result = _result(posed, try_best_fit(problem, solution, limits, stages))
    if not is_traced(result) and int(result.status) == UNFINISHED:
        result = dataclasses.replace(result, state=(inputs, stages.arrays))
    _warn(raise_on_failure(result))
    return result


def _resumed(init: MaxEntReconstruction | None, inputs: Any) -> dict[str, list[Array]]:
    """The stages of `init`, if it is known to have had these inputs. A run without them is only longer."""
    if init is None or init.state is None or is_traced(init, inputs):
        return {}
    (old, old_layout), (new, layout) = jax.tree.flatten(init.state[0]), jax.tree.flatten(inputs)
    if old_layout != layout or not all(map(_equal, old, new)):
        return {}
    # A copy, since L-BFGS overwrites its memory.
    return jax.device_put(init.state[1], may_alias=False)


def _equal(old: Any, new: Any) -> bool:
    return getattr(new, "is_fully_addressable", True) and np.array_equal(old, new)


@eqx.filter_jit
def _result(problem: Problem, solution: Solution) -> MaxEntReconstruction:
    image, multiplier, deviance = with_derivatives(problem, solution)
    image = jnp.where(problem.sound, image / constant(problem.unit), jnp.nan)
    image, status = with_status(image, problem.valid, solution.status)
    return MaxEntReconstruction(
        image=image,
        history=None,
        status=status,
        iterations=solution.iterations,
        unexplained_bins=problem.unexplained_bins,
        multiplier=multiplier,
        deviance=deviance,
        bound=problem.noise.bound,
        regime=solution.regime,
        pairs=solution.pairs,
    )


def _warn(result: MaxEntReconstruction) -> None:
    if is_traced(result):
        return
    status, faults = int(result.status), []
    if int(result.regime) == Regime.INFEASIBLE:
        faults.append(
            f"No image has a deviance of {float(result.bound):.6g}, so this is the maximum-likelihood "
            f"image, with {float(result.deviance):.6g}. Raise `deviance`, or widen `measure`."
        )
    if status == Status.ITERATION_LIMIT:
        faults.append("The image had not converged when the projection pairs ran out. Raise `max_pairs`.")
    if status == Status.STALLED:
        faults.append("The solver stalled before the image converged. Use float64, or a larger `deviance`.")
    if faults:
        warnings.warn(" ".join(faults), MaxEntWarning, stacklevel=3)
