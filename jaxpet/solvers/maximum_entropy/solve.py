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
from jaxpet.solvers.checkpoint import Checkpoint
from jaxpet.solvers.driver import CheckpointLike
from jaxpet.solvers.implicit import constant
from jaxpet.solvers.maximum_entropy.best_fit import MOST_ITERATIONS, search_bound, start_search
from jaxpet.solvers.maximum_entropy.derivative import with_derivatives
from jaxpet.solvers.maximum_entropy.problem import UNFINISHED, Limits, Problem
from jaxpet.solvers.maximum_entropy.regimes import Regime, Solution, Stages, solve_regimes, try_measure
from jaxpet.solvers.result import Reconstruction, Status, raise_on_failure, with_status
from jaxpet.solvers.signature import sketch

# The pairs of a usual run, and more than any run's. Twice that is still an int32.
_TYPICAL_PAIRS, _ENDLESS = 50, 2**30 - 1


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
    checkpoint: CheckpointLike = None,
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
        checkpoint: A path or a `Checkpoint`, whose `every` counts pairs. The same call goes on from the file.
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
    if checkpoint is not None:
        if is_traced(problem, init):
            raise ValueError("A traced run cannot save a checkpoint. Call it outside `jit` and `vmap`.")
        checkpoint, method = Checkpoint.of(checkpoint), f"maxent, bound {deviance}, tolerance {tolerance}"
        stages.file = checkpoint.open(method, counts, partial(_signature, problem))
        stages.every = checkpoint.interval(model)

    with progress_bar("Max-ent", None, problem.flat.size * _TYPICAL_PAIRS, progress, problem) as bar:
        limits = Limits(jnp.int32(MOST_ITERATIONS), jnp.asarray(tolerance, problem.unit.dtype), bar)
        if deviance is None:
            search = stages.run("bound", partial(start_search, whole), partial(search_bound, whole), limits)
            posed, problem = (part.with_bound(search.bound) for part in (posed, problem))
            spent = search.pairs
        earlier = jnp.int32(0) if init is None else init.pairs
        limits = limits._replace(pairs=jnp.maximum(spent, earlier) + max_pairs)
        solution = try_measure(problem, whole.unexplained_bins, spent)
        result = _result(posed, solve_regimes(problem, solution, limits, stages, is_zero), whole)
    if not is_traced(result) and int(result.status) == UNFINISHED:
        result = dataclasses.replace(result, state=(inputs, stages.states))
    _warn(raise_on_failure(result))
    return result


def _resumed(init: MaxEntReconstruction | None, inputs: Any) -> dict[str, Any]:
    """The stages of `init`, if it is known to have had these inputs. A run without them is only longer."""
    if init is None or init.state is None or is_traced(init, inputs):
        return {}
    (old, old_layout), (new, layout) = jax.tree.flatten(init.state[0]), jax.tree.flatten(inputs)
    is_readable = all(getattr(leaf, "is_fully_addressable", True) for leaf in new)
    is_same = is_readable and old_layout == layout and all(map(np.array_equal, old, new))
    # A copy, since L-BFGS overwrites its memory.
    return jax.device_put(init.state[1], may_alias=False) if is_same else {}


def _signature(problem: Problem) -> Array:
    parts = problem.unit, problem.measure, problem.sensitivity, problem.flat, problem.noise.background
    return jnp.stack([sketch(part) for part in (*parts, getattr(problem.noise, "sigma", problem.unit))])


@eqx.filter_jit
def _result(problem: Problem, solution: Solution, whole: Problem) -> MaxEntReconstruction:
    image, multiplier, deviance = with_derivatives(problem, solution)
    image = jnp.where(problem.sound, image / constant(problem.unit), jnp.nan)
    image, status = with_status(image, problem.valid, solution.status)
    deviance = jnp.where(problem.unexplained_bins > whole.unexplained_bins, jnp.inf, deviance)
    common = image, None, status, solution.iterations, problem.unexplained_bins
    own = multiplier, deviance, problem.noise.bound, solution.regime, solution.pairs
    return MaxEntReconstruction(*common, *own)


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
