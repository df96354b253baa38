"""`map_estimate`: checks, the loop over passes, the verdict and the derivatives."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int, PyTree

from jaxpet._checks import is_traced, whole_number
from jaxpet.models import Model
from jaxpet.priors import Function, Prior
from jaxpet.priors.base import check_scalar
from jaxpet.solvers import loop, trees
from jaxpet.solvers.em import Image, Iterate, Record
from jaxpet.solvers.implicit import constant
from jaxpet.solvers.penalised.optimiser import Optimiser
from jaxpet.solvers.penalised.problem import Fit, Method, Problem
from jaxpet.solvers.penalised.svrg import SVRG
from jaxpet.solvers.result import Reconstruction, Status


class _Saved(NamedTuple):
    """A method's state, the signature of the problem that it belongs to, and the passes spent on that."""

    state: Any
    signature: Array
    passes: Int[Array, ""]


class MapReconstruction(Reconstruction):
    """The result of `map_estimate`. `iterations` counts passes, and a resume reads `state`."""

    state: _Saved


class DivergenceWarning(UserWarning):
    """A run ended far worse than it began."""


def map_estimate(
    model: Model,
    counts: ArrayLike,
    prior: Prior | Callable[[Image], ArrayLike] | None,
    passes: int = 25,
    init: ArrayLike | Reconstruction | None = None,
    *,
    method: Method | Any = None,
    record: Record | None = None,
    progress: bool | None = None,
) -> MapReconstruction:
    """Maximise `log-likelihood - prior(image)` over images of at least 0. Voxels that no line sees are 0.

    The image's derivatives, by the counts and by every array in the model and the prior, are those of the
    maximum, so they are as good as the run is converged. Empty voxels stay empty. The history has none.

    A run that diverges has `Status.DIVERGED` and an image of 0, and warns unless it is traced.

    Args:
        model: A model of a sinogram or of list-mode events.
        counts: The measured counts, integers or floats. float64 counts or `init` select float64.
        prior: One from `jaxpet.priors`, any function from an image to one number, or `None`.
        passes: How often to project and back project all the data, full gradients included.
        init: A start image, or an earlier result to resume. By default the field of view, filled uniformly.
        method: `solvers.SVRG()`, which is the default, `solvers.BSREM()`, an Optax optimiser, or
            `solvers.Optimiser` for the deep image prior.
        record: A function of an `Iterate`, whose value after each pass goes into the history. By default the
            objective as the pass met it, which costs no projection.
        progress: Whether to show a progress bar. By default long runs do. Traced runs never do.

    Example:
        >>> prior = priors.RelativeDifference(grid, beta=0.05, epsilon=1e-3 * start.max())
        >>> image = map_estimate(model, counts, prior, passes=10).image
    """
    counts, start = loop.checked_counts(model, counts), loop.checked_start(model, init)
    passes = whole_number("passes", passes, 0)
    loop.check_callbacks(record)
    if not isinstance(prior, Prior):
        prior = Function(_no_penalty if prior is None else prior)
    if not isinstance(method, Method):
        method = SVRG() if method is None else Optimiser(method)
    saved = init.state if isinstance(init, MapReconstruction) else None
    if start is not None and saved is None and not method.reaches_maximum:
        raise ValueError("A network starts from its weights, not from an image. Leave `init` out.")
    with loop.progress_bar("MAP", passes, counts.size * passes, progress, model, counts, prior, start) as bar:
        result = _map_estimate(model, counts, prior, passes, start, saved, method, record, bar)
    if not is_traced(result) and result.status == Status.DIVERGED:
        warnings.warn(
            "The run diverged, and its image is 0. Use a shorter step or the default method, and check that "
            "the prior has a lower bound and a finite gradient, which `sqrt(d**2)` lacks at 0.",
            DivergenceWarning,
            stacklevel=2,
        )
    return loop.reported(loop.resumed(result, init))


def _no_penalty(_image: Image) -> float:
    return 0.0


@eqx.filter_jit
def _map_estimate(
    model: Model,
    counts: Array,
    prior: Prior,
    passes: int,
    init: Image | None,
    saved: _Saved | None,
    method: Method,
    record: Record | None,
    bar: Int[Array, ""] | None,
) -> MapReconstruction:
    dtype = loop.working_dtype(counts, init)
    check_scalar(jax.eval_shape(lambda x: prior(x), jax.ShapeDtypeStruct(model.operator.in_shape, dtype)))

    def run() -> MapReconstruction:
        problem, state = method.begin(model, counts, prior, init, dtype)
        signature, done = problem.signature(), jnp.int32(0)
        if saved is not None and _layout(saved.state) == _layout(state):
            unchanged = jnp.allclose(saved.signature, signature, rtol=1e-6, atol=0)
            unchanged &= jnp.array_equal(problem.with_zeros(saved.state.image), jnp.asarray(init))
            restart = method.restarted(state, saved.state), done
            state, done = trees.where(unchanged, (saved.state, saved.passes), restart)
        first_image = state.image

        def one_pass(state: Any, index: Int[Array, ""]) -> tuple[Any, tuple[Fit, PyTree[Array]]]:
            state, fit = method.one_pass(problem, state, done + index)
            if record is None:
                return state, (fit, fit.objective)
            image = problem.with_zeros(state.image)
            entry = record(Iterate(model, loop.usable(counts, dtype), image, problem.sensitivity))
            return state, (fit, jax.tree.map(jnp.asarray, entry))

        state, (fits, history) = loop.scan(one_pass, state, passes, bar)
        diverged = _has_diverged(problem, fits, first_image, state.image) if passes else jnp.array(False)
        image, status = loop.judged(
            jnp.where(diverged, 0, problem.with_zeros(state.image)),
            loop.inputs_are_valid(model, counts, init) & prior.is_valid(),
            jnp.where(diverged, Status.DIVERGED, Status.OK),
        )
        unexplained = fits.unexplained[-1] if passes else jnp.int32(0)
        state = _Saved(state, signature, done + passes)
        return MapReconstruction(image, history, status, jnp.int32(passes), unexplained, state)

    if not method.reaches_maximum:
        return run()
    # The conversion also finds the arrays that a prior or `record` closes over.
    result = constant(eqx.filter_closure_convert(run))()
    problem = Problem(model, counts, prior, model.sensitivity(dtype))
    return eqx.tree_at(
        lambda r: r.image, result, problem.differentiable(result.image, result.status == Status.OK)
    )


def _layout(state: PyTree[Array]) -> tuple[Any, list[Any]]:
    leaves, structure = jax.tree.flatten(state)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]


def _has_diverged(problem: Problem, fits: Fit, first: Image, last: Image) -> Bool[Array, ""]:
    """Whether the run overflowed, lost a tenth of a nat for each count, or expects ten times too many."""
    counts = problem.total_counts + 1000
    expected = [(problem.sensitivity * image).sum() for image in (first, last)]
    holds_its_fit = fits.opening[-1] > fits.opening[0] - 0.1 * counts
    return ~(jnp.isfinite(fits.objective[-1]) & holds_its_fit & (expected[1] <= 10 * (counts + expected[0])))
