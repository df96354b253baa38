"""`map_estimate`: the driver run to convergence on a penalised likelihood, with implicit derivatives."""

import warnings
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import ArrayLike

from jaxpet._checks import check_nonnegative, check_shape, is_traced, whole_number
from jaxpet.models import Model
from jaxpet.priors import Function, Prior
from jaxpet.solvers.driver import CheckpointLike, Inputs, drive, penalty_is_traced
from jaxpet.solvers.implicit import constant
from jaxpet.solvers.iterate import Image, Record, Scalar, Stop
from jaxpet.solvers.penalised.derivatives import MOST_PASSES, with_derivatives
from jaxpet.solvers.penalised.optimiser import Optimiser
from jaxpet.solvers.penalised.svrg import SVRG
from jaxpet.solvers.problem import Method
from jaxpet.solvers.result import Reconstruction, Status, extended, raise_on_failure

# A network has no maximum to converge to.
_NETWORK_PASSES = 25


class MapReconstruction(Reconstruction):
    """The result of `map_estimate`. `iterations` counts passes.

    Attributes:
        residual: The last estimate of the relative distance to the maximum, and infinite before the first.
    """

    residual: Scalar


class DivergenceWarning(UserWarning):
    """A run ended far worse than it began."""


class ConvergenceWarning(UserWarning):
    """A run that was left to converge did not."""


def map_estimate(
    model: Model,
    counts: ArrayLike,
    prior: Prior | Callable[[Image], ArrayLike] | None,
    passes: int | None = None,
    init: ArrayLike | Reconstruction | None = None,
    *,
    method: Method | Any = None,
    tolerance: ArrayLike = 3e-3,
    record: Record | None = None,
    stop: Stop | None = None,
    checkpoint: CheckpointLike = None,
    progress: bool | None = None,
) -> MapReconstruction:
    """Maximise `log-likelihood - prior(image)` over images of at least 0. Voxels that no line sees are 0.

    The status is `OK` once the residual is under the tolerance, and `ITERATION_LIMIT` if the passes run out.
    The image's derivatives, by the counts and by every array in the model and the prior, are those of the
    maximum. They are NaN if the image is over 1% from it, or if they cannot be found to that accuracy.

    Args:
        model: A model of a sinogram or of list-mode events.
        counts: The measured counts, integers or floats. float64 counts or `init` select float64.
        prior: One from `jaxpet.priors`, any function from an image to one number, or `None`.
        passes: A cap on how often all the data are projected and back projected. By default 1,000.
        init: A start image, or an earlier result to resume. By default the field of view, filled uniformly.
        method: `solvers.SVRG()`, which is the default, any other `solvers.Method`, or an Optax optimiser.
        tolerance: The residual at which to stop. The default meets the criteria of the PETRIC challenge, and
            0 takes all the passes.
        record, stop, checkpoint, progress: As in `mlem`. The default history is the objective as each pass
            met it, which costs no projection.

    Example:
        >>> prior = priors.RelativeDifference(grid, beta=0.05, epsilon=1e-3 * start.max())
        >>> result = map_estimate(model, counts, prior)
        >>> result.image, result.residual
    """
    inputs = Inputs.of(model, counts, init, record, stop)
    if not isinstance(prior, Prior):
        prior = Function(_no_penalty if prior is None else prior)
    if not isinstance(method, Method):
        method = SVRG() if method is None else Optimiser(method)
    check_shape("tolerance", tolerance, ())
    check_nonnegative("tolerance", tolerance, "Give a small positive number, or 0 to take all the passes.")
    is_network = isinstance(method, Optimiser) and method.network is not None
    if is_network and init is not None and getattr(init, "state", None) is None:
        raise ValueError("A network starts from its weights, not from an image. Leave `init` out.")
    default_cap = _NETWORK_PASSES if is_network else MOST_PASSES
    cap = default_cap if passes is None else whole_number("passes", passes, 0)

    def run() -> Any:
        goal = None if is_network else jnp.asarray(tolerance, inputs.dtype)
        options = {"prior": prior, "tolerance": goal, "is_open_ended": passes is None}
        return drive(inputs, method, cap, checkpoint, progress, **options)

    if not (penalty_is_traced(prior, inputs) or is_traced(inputs, method, tolerance)) or is_network:
        result, end, _ = run()
    else:
        # The conversion also finds the arrays that a prior or `record` closes over.
        result, end = constant(eqx.filter_closure_convert(lambda: run()[:2]))()
        result = eqx.tree_at(lambda r: r.image, result, with_derivatives(inputs, prior, result))
    residual = jnp.full((), jnp.inf, inputs.dtype) if end.residual is None else end.residual.value
    result = extended(result, MapReconstruction, residual=residual)
    _warn(result, passes is None)
    return raise_on_failure(result)


def _no_penalty(_image: Image) -> float:
    return 0.0


def _warn(result: MapReconstruction, was_left_to_converge: bool) -> None:
    if is_traced(result):
        return
    if int(result.status) == Status.DIVERGED:
        warnings.warn(
            "The run diverged, and its image is 0. Use a shorter step or the default method, and check that "
            "the prior has a lower bound and a finite gradient, which `sqrt(d**2)` lacks at 0.",
            DivergenceWarning,
            stacklevel=3,
        )
    if int(result.status) == Status.ITERATION_LIMIT and was_left_to_converge:
        warnings.warn(
            f"After {MOST_PASSES} passes the residual is still {float(result.residual):.2g}. Use a stronger "
            "or smoother prior, or pass the result as `init` to go on.",
            ConvergenceWarning,
            stacklevel=3,
        )
