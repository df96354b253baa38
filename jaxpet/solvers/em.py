"""Maximum likelihood by expectation maximisation (Shepp and Vardi, IEEE Trans. Med. Imaging 1, 1982).

With ordered subsets it is OSEM (Hudson and Larkin, IEEE Trans. Med. Imaging 13, 1994).
"""

import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int

from jaxpet._arithmetic import ratio
from jaxpet._checks import all_nonnegative, as_float, check_nonnegative, check_shape, is_traced, whole_number
from jaxpet.models import Model, stream
from jaxpet.solvers import trees
from jaxpet.solvers.driver import CheckpointLike, Inputs, drive, pose
from jaxpet.solvers.inputs import checked_counts
from jaxpet.solvers.iterate import Image, Iterate, Record, Stop, log_likelihood_of, multiplied
from jaxpet.solvers.problem import Count, Method, Problem
from jaxpet.solvers.result import Reconstruction, raise_on_failure
from jaxpet.solvers.subsets import most_subsets, nested_order, safe_subsets, warn_if_sparse

# About what clinical protocols take, and what `mlem` takes by default.
DEFAULT_UPDATES = 48
# The passes of an explicit number of subsets.
_TEXTBOOK_PASSES = 3


class EM(Method):
    """One EM update for each subset in turn."""

    is_multiplicative: ClassVar[bool] = True
    keeps_state: ClassVar[bool] = False

    def subset_step(self, problem: Problem, state: Image, subset: Iterate, number: Count) -> Image:
        return subset.next_image


class _NestedEM(EM):
    def order(self, count: int, number: Count) -> Int[Array, " subset"]:
        return jnp.array(nested_order(count), jnp.int32)


class _Merging(NamedTuple):
    image: Image
    correction: Image
    sensitivity: Image
    merged: Count


class _MergingEM(_NestedEM):
    """`_NestedEM` for a traced number of subsets. Shapes are static, so it adds up runs of smaller ones."""

    def init(self, problem: Problem, image: Image) -> _Merging:
        return _Merging(image, jnp.zeros_like(image), jnp.zeros_like(image), jnp.int32(0))

    def subset_step(self, problem: Problem, state: _Merging, subset: Iterate, number: Count) -> _Merging:  # pyright: ignore
        sums = _Merging(
            state.image,
            state.correction + subset.correction,
            state.sensitivity + subset.sensitivity,
            state.merged + 1,
        )
        updated = self.init(problem, multiplied(state.image, ratio(sums.correction, sums.sensitivity, 1)))
        return trees.where(sums.merged * problem.survey.safe_subsets >= problem.subsets, updated, sums)


def em_step(model: Model, counts: ArrayLike, image: ArrayLike, sensitivity: ArrayLike | None = None) -> Image:
    """One EM update, `image * backproject(counts / mean) / sensitivity`, for use in a loop of your own.

    A voxel that the model does not see keeps its value. Pass `model.sensitivity()` to save a back projection.
    An image with a negative or non-finite voxel is refused, or under tracing gives NaN.
    """
    counts, image = checked_counts(model, counts), as_float(image)
    check_nonnegative("image", image, "EM needs a finite image of at least 0: clip it first.")
    if sensitivity is not None:
        sensitivity = jnp.asarray(sensitivity, image.dtype)
        check_shape("sensitivity", sensitivity, model.operator.in_shape)
    return _em_step(model, counts, image, sensitivity)


@eqx.filter_jit
def _em_step(model: Model, counts: Array, image: Image, sensitivity: Image | None) -> Image:
    return jnp.where(all_nonnegative(image), Iterate(model, counts, image, sensitivity).next_image, jnp.nan)


def mlem(
    model: Model,
    counts: ArrayLike,
    iterations: int = 50,
    init: ArrayLike | Reconstruction | None = None,
    *,
    record: Record | None = None,
    stop: Stop | None = None,
    checkpoint: CheckpointLike = None,
    progress: bool | None = None,
) -> Reconstruction:
    """Reconstruct with EM-ML: `x <- x * A.T(y / (A x + r)) / A.T(1)`.

    Args:
        model: Turns an image into expected counts.
        counts: The measured counts, integers or floats. float64 counts or `init` select float64.
        iterations: The number of updates.
        init: A start image, or an earlier result to resume. By default the field of view, filled uniformly.
        record: A function of an `Iterate`, whose value after each iteration goes into the history. By default
            the log-likelihood. Reuse one function object between calls, or each call recompiles.
        stop: A rule from `jaxpet.stopping`, or any test of an `Iterate`. Each replicate keeps the first image
            that passes, and its history repeats from there; `iterations` becomes a cap.
        checkpoint: A file's path, or a `solvers.Checkpoint`. If the run is killed, the same call resumes it.
        progress: Whether to show a progress bar. By default long runs do, in a terminal or a notebook.

    Example:
        >>> result = mlem(model, counts, iterations=20, record=lambda it: jnp.abs(it.image - truth).mean())
    """
    inputs = Inputs.of(model, counts, init, record, stop)._replace(record=record or log_likelihood_of)
    iterations = whole_number("iterations", iterations, 0)
    return raise_on_failure(
        drive(inputs, EM(subsets=1), iterations, checkpoint, progress, name="EM-ML").result
    )


def osem(
    model: Model,
    counts: ArrayLike,
    subsets: int | None = None,
    iterations: int | None = None,
    init: ArrayLike | Reconstruction | None = None,
    *,
    record: Record | None = None,
    stop: Stop | None = None,
    checkpoint: CheckpointLike = None,
    progress: bool | None = None,
) -> Reconstruction:
    """Reconstruct with one EM update for each subset of views in turn. Subset `q` holds `q::subsets`.

    The default history costs no projection: it adds up each subset's log-likelihood as the pass reaches it.
    `record=lambda it: it.log_likelihood` gives the exact value after each pass, for one more projection.

    Args:
        model, counts, init, record, stop, checkpoint, progress: As in `mlem`.
        subsets: By default as many as the views and the counts allow, from 24 down to 1 for a sparse scan.
        iterations: Passes over all subsets. By default enough for 48 updates, or 3 if `subsets` is given.

    Example:
        >>> image = osem(model, counts).image
    """
    return raise_on_failure(
        _osem(Inputs.of(model, counts, init, record, stop), subsets, iterations, checkpoint, progress)
    )


def streamed_osem(
    model: Model,
    counts: np.ndarray,
    subsets: int | None = None,
    iterations: int | None = None,
    init: ArrayLike | Reconstruction | None = None,
    *,
    factors: np.ndarray | None = None,
    background: np.ndarray | None = None,
    after_pass: Callable[[Reconstruction], object] | None = None,
    progress: bool | None = None,
) -> Reconstruction:
    """`osem` on `stream(model, factors=factors, background=background)`.

    `after_pass` is called with the result so far after each pass.
    """
    inputs = Inputs.of(stream(model, factors=factors, background=background), counts, init, None, None)
    return raise_on_failure(_osem(inputs, subsets, iterations, None, progress, after_pass))


def planned_osem(inputs: Inputs, subsets: int | None) -> tuple[Method, Problem]:
    """The method for these subsets or the default ones, and its problem."""
    if subsets is not None:
        method = EM(subsets=subsets)
        warn_if_sparse(inputs.model, inputs.counts, method.count(inputs.given_model))
        return method, pose(inputs, method, None)
    safe = safe_subsets(inputs.model, inputs.counts, most_subsets(inputs.given_model))
    # The counts give a first answer. The subsets' sensitivities, which the run needs anyway, may lower it.
    while not is_traced(safe):
        problem = pose(inputs, method := _NestedEM(subsets=int(safe)), None)
        if not is_traced(safe := problem.survey.safe_subsets) and int(safe) == problem.subsets:
            return method, problem
    return _MergingEM(), pose(inputs, _MergingEM(), None)


def _osem(
    inputs: Inputs,
    subsets: int | None,
    iterations: int | None,
    checkpoint: CheckpointLike,
    progress: bool | None,
    after_pass: Callable[[Reconstruction], object] | None = None,
) -> Reconstruction:
    passes = None if iterations is None else whole_number("iterations", iterations, 0)
    (method, problem), enough = planned_osem(inputs, subsets), None
    if passes is None and isinstance(method, _MergingEM):
        passes, enough = DEFAULT_UPDATES, -(-DEFAULT_UPDATES // problem.survey.safe_subsets)
    elif passes is None:
        passes = math.ceil(DEFAULT_UPDATES / problem.subsets) if subsets is None else _TEXTBOOK_PASSES
    options = {"name": "OSEM", "problem": problem, "enough": enough, "after_pass": after_pass}
    return drive(inputs, method, passes, checkpoint, progress, **options).result
