"""Maximum likelihood by expectation maximisation (Shepp and Vardi, IEEE Trans. Med. Imaging 1, 1982)."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PyTree

from jaxpet._checks import as_float, check_shape, is_sharded, is_traced, whole_number
from jaxpet.models import Model
from jaxpet.models.likelihood import count_ratio
from jaxpet.solvers import loop
from jaxpet.solvers.result import Reconstruction, Status

Image = Float[Array, "..."]


@dataclass(frozen=True)
class Iterate:
    """An image along a run, as `record` sees it. Each property is computed once, and only if it is used."""

    model: Model
    counts: Float[Array, "..."]
    image: Image
    sensitivity: Image

    @functools.cached_property
    def mean(self) -> Float[Array, "..."]:
        """The expected counts."""
        return self.model.mean(self.image)

    @functools.cached_property
    def log_likelihood(self) -> Float[Array, ""]:
        """That of the model, at no further projection."""
        return self.model.log_likelihood(self.counts, self.image, self.mean)

    @functools.cached_property
    def gain(self) -> Image:
        """What EM multiplies the image by; 1 where the sensitivity is 0."""
        seen = self.sensitivity > 0
        correction = self.model.backproject(count_ratio(self.counts, self.mean))
        return jnp.where(seen, correction / jnp.where(seen, self.sensitivity, 1), 1)

    @functools.cached_property
    def next_image(self) -> Image:
        """The image after one more EM update."""
        return multiplied(self.image, self.gain)


def multiplied(image: Image, gain: Image) -> Image:
    """`image * gain`. The derivative by a voxel at 0 is a product of gains: its overflow must not spread."""
    return image * jnp.where(image > 0, gain, jax.lax.stop_gradient(gain))


Record = Callable[[Iterate], PyTree[Array]]
Stop = Callable[[Iterate], Bool[Array, ""]]


def em_step(model: Model, counts: ArrayLike, image: ArrayLike, sensitivity: ArrayLike | None = None) -> Image:
    """One EM update, `image * backproject(counts / mean) / sensitivity`, for use in a loop of your own.

    A voxel that the model does not see keeps its value. Pass `model.sensitivity()` to save a back projection.
    """
    image = as_float(image)
    counts = loop.usable(loop.checked_counts(model, counts), image.dtype)
    sensitivity = (
        model.sensitivity(image.dtype) if sensitivity is None else jnp.asarray(sensitivity, image.dtype)
    )
    check_shape("sensitivity", sensitivity, model.operator.in_shape)
    return Iterate(model, counts, image, sensitivity).next_image


def check_start_can_move(counts: Array, init: Image | None) -> None:
    if (
        init is not None
        and not is_traced(counts, init)
        and not np.any(np.asarray(init))
        and (is_sharded(counts) or np.any(np.asarray(counts)))
    ):
        raise ValueError(
            "`init` is 0 everywhere, and EM never leaves 0. Start from ones, or leave `init` out."
        )


def start_image(model: Model, counts: Array, sensitivity: Image, init: Image | None) -> Image:
    """`init`, or a uniform field of view that accounts for all counts; either way 0 where no line passes."""
    dtype = sensitivity.dtype
    if init is not None:
        # EM never leaves 0, so nothing is differentiated by a voxel that starts there.
        return jnp.where((sensitivity > 0) & (init > 0), loop.usable(init, dtype), 0)
    inside = jnp.broadcast_to(model.field_of_view(), sensitivity.shape) & (sensitivity > 0)
    expected = jnp.where(inside, sensitivity, 0).sum()
    return jnp.where(inside, loop.usable(counts, dtype).sum() / jnp.where(expected > 0, expected, 1), 0)


def mlem(
    model: Model,
    counts: ArrayLike,
    iterations: int = 50,
    init: ArrayLike | Reconstruction | None = None,
    *,
    record: Record | None = None,
    stop: Stop | None = None,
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
        progress: Whether to show a progress bar. By default long runs do. Traced runs never do.

    Example:
        >>> result = mlem(model, counts, iterations=20, record=lambda it: jnp.abs(it.image - truth).mean())
    """
    counts, start = loop.checked_counts(model, counts), loop.checked_start(model, init)
    check_start_can_move(counts, start)
    loop.check_callbacks(record, stop)
    iterations = whole_number("iterations", iterations, 0)
    with loop.progress_bar(
        "EM-ML", iterations, counts.size * iterations, progress, model, counts, start
    ) as bar:
        result = _mlem(model, counts, start, iterations, record or _log_likelihood, stop, bar)
    return loop.reported(loop.resumed(result, init))


def _log_likelihood(iterate: Iterate) -> Float[Array, ""]:
    return iterate.log_likelihood


@eqx.filter_jit
def _mlem(
    model: Model,
    counts: Array,
    init: Image | None,
    iterations: int,
    record: Record,
    stop: Stop | None,
    bar: Int[Array, ""] | None,
) -> Reconstruction:
    dtype = loop.working_dtype(counts, init)
    sensitivity = model.sensitivity(dtype)
    at = functools.partial(Iterate, model, loop.usable(counts, dtype), sensitivity=sensitivity)

    def visit(image: Image) -> _Visit:
        iterate = at(image)
        entry = jax.tree.map(jnp.asarray, record(iterate))
        if stop is None:
            return _Visit(iterate.next_image, entry, jnp.array(False))
        done = jnp.asarray(stop(iterate), bool)
        return _Visit(jnp.where(done, image, iterate.next_image), entry, done)

    def step(state: _Visit, _: Int[Array, ""]) -> tuple[_Visit, tuple[PyTree[Array], Array]]:
        running = True if stop is None else loop.any_replicate(~state.done)
        state = (
            visit(state.image)
            if running is True
            else jax.lax.cond(running, lambda: visit(state.image), lambda: state)
        )
        return state, (state.entry, state.done)

    start = start_image(model, counts, sensitivity, init)
    blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(visit, start))
    state, (entries, stopped) = loop.scan(step, blank._replace(image=start), iterations, bar)
    # A step projects the image it starts from, so only the last entry needs a projection of its own.
    last = at(state.image)
    history = jax.tree.map(
        lambda old, new: jnp.concatenate([old, jnp.asarray(new)[None]])[1:], entries, record(last)
    )
    reached = True if stop is None else state.done | stop(last)
    outcome = jnp.where(reached, Status.OK, Status.ITERATION_LIMIT)
    valid = loop.inputs_are_valid(model, counts, init) & jnp.isfinite(sensitivity).all()
    image, status = loop.judged(state.image, valid, outcome)
    updates = (~stopped).sum(dtype=jnp.int32)
    return Reconstruction(image, history, status, updates, loop.count_unexplained(counts, last.mean))


class _Visit(NamedTuple):
    """The image to go on from, what was recorded of the one before, and whether that one met the rule."""

    image: Image
    entry: PyTree[Array]
    done: Bool[Array, ""]
