"""The one driver of all iterative methods: checks, the loop over passes, its history, and the status."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, PyTree

from jaxpet._checks import check_shape, is_traced, whole_number
from jaxpet._control import dry_run
from jaxpet._module import Module
from jaxpet._progress import is_compiling, progress_bar
from jaxpet.io.checkpoint import CheckpointFile, describe_run
from jaxpet.models import Model
from jaxpet.models.base import check_model
from jaxpet.models.padding import padded
from jaxpet.models.streaming import stays_on_host
from jaxpet.physics.host_array import HostArray
from jaxpet.physics.terms import Term
from jaxpet.priors import Prior
from jaxpet.priors.base import check_scalar
from jaxpet.solvers import passes as steps
from jaxpet.solvers.checkpoint import Checkpoint
from jaxpet.solvers.inputs import check_callbacks, checked_counts, checked_start, working_dtype
from jaxpet.solvers.iterate import Record, Scalar, Stop, log_likelihood_of
from jaxpet.solvers.passes import Plan, Run
from jaxpet.solvers.problem import Count, Method, Problem, survey
from jaxpet.solvers.result import Reconstruction, has_no_image, raise_on_failure
from jaxpet.solvers.signature import full_signature

CheckpointLike = Checkpoint | str | os.PathLike[str] | None

# An eager run is compiled for a stretch of up to this many passes, so that no other length compiles again.
_LONGEST_STRETCH, _HISTORY_BYTES = 128, 2**26
# A progress bar is part of the program, so the choice of one should not depend on the passes either.
_USUAL_PASSES = 50


def solve(
    method: Method,
    model: Model,
    counts: ArrayLike,
    passes: int,
    init: ArrayLike | Reconstruction | None = None,
    *,
    record: Record | None = None,
    stop: Stop | None = None,
    checkpoint: CheckpointLike = None,
    progress: bool | None = None,
) -> Reconstruction:
    """Run any `Method` for a number of passes over the data. The other arguments are those of `mlem`.

    The default history is the log-likelihood, added up over the subsets as each pass reaches them.
    """
    if not isinstance(method, Method):
        raise TypeError(f"`method` is {method!r}. Give an instance of a subclass of `solvers.Method`.")
    inputs = Inputs.of(model, counts, init, record, stop)
    return raise_on_failure(
        drive(inputs, method, whole_number("passes", passes, 0), checkpoint, progress).result
    )


class Inputs(NamedTuple):
    """A caller's arguments, checked. A list of events may have been padded, unlike the `given` ones."""

    model: Model
    counts: Array | Term
    given_model: Model
    given_counts: Any
    start: Array | None
    earlier: Reconstruction | None
    record: Record | None
    stop: Stop | None

    @classmethod
    def of(
        cls,
        model: Model,
        counts: Any,
        init: ArrayLike | Reconstruction | None,
        record: Record | None,
        stop: Stop | None,
    ) -> "Inputs":
        check_model(model)
        check_callbacks(record, stop)
        start, earlier = checked_start(model, init), init if isinstance(init, Reconstruction) else None
        if stays_on_host(model, counts):
            check_shape("counts", counts, model.data_shape)
            data = model, HostArray("counts", counts, model.data_shape, model.operator.view_axis)
        elif record is None and (stop is None or issubclass(type(stop), Module)):
            data = padded(model, checked_counts(model, counts))
        else:
            # A caller's own function may pair the means with arrays of the list's length.
            data = model, checked_counts(model, counts)
        return cls(*data, model, counts, start, earlier, record, stop)

    @property
    def dtype(self) -> jnp.dtype:
        return working_dtype(self.counts, self.start)


class Outcome(NamedTuple):
    result: Reconstruction
    run: Run
    problem: Problem


def drive(
    inputs: Inputs,
    method: Method,
    passes: int,
    checkpoint: CheckpointLike,
    progress: bool | None,
    *,
    name: str | None = None,
    prior: Prior | None = None,
    problem: Problem | None = None,
    tolerance: Scalar | None = None,
    enough: Count | None = None,
    is_open_ended: bool = False,
    after_pass: Callable[[Reconstruction], object] | None = None,
) -> Outcome:
    """Take up to `passes`, in one `lax.scan` under tracing and otherwise in stretches between checkpoints.

    Args:
        problem: That of `pose`, if the caller has it already.
        tolerance: The residual at which the run has converged.
        enough: The passes to take, if that is traced and `passes` only bounds it.
        is_open_ended: Whether `passes` is a default that an eager history need not fill.
    """
    name, problem = name or type(method).__name__, problem or pose(inputs, method, prior)
    plan = Plan(method, inputs.record, inputs.stop, tolerance)
    run = steps.begin(problem, plan, inputs.start, None if inputs.earlier is None else inputs.earlier.state)
    if method.is_multiplicative and not is_traced(run.is_stuck) and run.is_stuck:
        raise ValueError("`init` is 0 everywhere, and EM never leaves 0. Start from ones, or leave it out.")
    blank, has_closure = dry_run(steps.observe, problem, plan, run)
    has_closure |= penalty_is_traced(prior, inputs)
    if has_closure or is_compiling() or is_traced(problem, plan, run, enough):
        if checkpoint is not None or after_pass is not None:
            raise ValueError("A traced run cannot save its state. Call it outside `jit`, `vmap` and `grad`.")
        run, entries = steps.scanned(problem, plan, run, passes, enough)
        return Outcome(_result(inputs, problem, plan, run, entries, passes), run, problem)

    entries = jax.tree.map(lambda entry: np.zeros((0, *entry.shape), entry.dtype), blank.entry)
    entry_bytes = sum(entry.size * entry.dtype.itemsize for entry in jax.tree.leaves(blank.entry))
    longest = max(1, min(_LONGEST_STRETCH, _HISTORY_BYTES // max(1, entry_bytes)))
    file, interval = None, passes if after_pass is None else 1
    if checkpoint is not None:
        checkpoint = Checkpoint.of(checkpoint)
        description = describe_run(name, problem.subsets, passes)
        # A model that the method holds counts by what it does, not by its tables.
        settings = jax.tree.leaves(method, is_leaf=lambda node: isinstance(node, Model))
        others = [method.image(run.state), *filter(eqx.is_array, settings)]
        file = checkpoint.open(description, inputs.given_counts, lambda: full_signature(problem, *others))
        interval = checkpoint.interval(inputs.model)
        run, entries = _restored(file, plan, run, entries)

    work = np.size(inputs.counts) * max(0 if is_open_ended else passes, _USUAL_PASSES)
    steps_left = None if is_open_ended else (passes - int(run.passes)) * problem.subsets
    with progress_bar(name, steps_left, work, progress) as bar:
        while (done := int(run.passes)) < passes and not run.is_done:
            until = min(passes, done + longest, (done // interval + 1) * interval)
            run, new = steps.stretch(problem, plan, run, np.int32(until), longest, bar)
            entries = _appended(entries, new, int(run.passes) - done)
            if until % interval or (file is None and after_pass is None):
                continue
            so_far = _result(inputs, problem, plan, run, entries, int(run.passes))
            if has_no_image(so_far.status):
                break
            if after_pass is not None:
                after_pass(so_far)
            if file is not None and until < passes and not run.is_done:
                file.write({"run": run, "entries": entries})
    length = int(run.passes) if is_open_ended else passes
    return Outcome(_result(inputs, problem, plan, run, entries, length), run, problem)


def pose(inputs: Inputs, method: Method, prior: Prior | None) -> Problem:
    subsets = method.count(inputs.given_model)
    found = survey(inputs.model, inputs.counts, subsets, inputs.dtype)
    prior = None if prior is None else prior.within(found.sensitivity > 0)
    return Problem(inputs.model, inputs.counts, prior, found, subsets, inputs.start is not None)


def penalty_is_traced(prior: Prior | None, inputs: Inputs) -> bool:
    """Whether a prior holds or closes over traced values. It must return one number."""
    if prior is None:
        return False
    shape, has_closure = dry_run(_penalty, prior, inputs.model.operator.in_shape, inputs.dtype)
    check_scalar(shape)
    return has_closure or is_traced(prior)


def _penalty(prior: Prior, shape: tuple[int, ...], dtype: jnp.dtype) -> Scalar:
    return prior(jnp.ones(shape, dtype))


def _appended(entries: PyTree[np.ndarray], new: PyTree[Array], taken: int) -> PyTree[np.ndarray]:
    return jax.tree.map(lambda old, more: np.concatenate([old, np.asarray(more)[:taken]]), entries, new)


def _restored(file: CheckpointFile, plan: Plan, run: Run, entries: PyTree[np.ndarray]) -> tuple[Run, Any]:
    if (arrays := file.read()) is None:
        return run, entries
    done = int(arrays.get("run.passes", 0))
    if "history" in arrays:
        arrays["entries"] = np.roll(arrays["history"], plan.lag)
    like = jax.tree.map(lambda empty: np.zeros((done, *empty.shape[1:]), empty.dtype), entries)
    saved = file.restored(arrays, {"run": run, "entries": like})
    file.announce(f"after pass {done}")
    return saved["run"], jax.tree.map(np.asarray, saved["entries"])


def _result(
    inputs: Inputs, problem: Problem, plan: Plan, run: Run, entries: Any, length: int
) -> Reconstruction:
    """The result, which goes on from the history and the count of the one that was resumed."""
    result, earlier = steps.finish(problem, plan, run), inputs.earlier
    # On the host, a history of a new length compiles nothing.
    xp = jnp if is_traced(result, entries, run, earlier) else np

    def history(entries: Array, last: Array) -> Array:
        """Once a run has stopped, its last entry repeats."""
        places = np.arange(length) + plan.lag
        joined = xp.concatenate([xp.asarray(entries), xp.asarray(last)[None]])
        return joined[xp.where(places < xp.asarray(run.passes), places, len(joined) - 1)]

    entries = jax.tree.map(history, entries, result.history)
    passes, status = result.iterations, result.status
    if earlier is not None:
        layouts = [jax.tree.map(lambda part: part.shape[1:], parts) for parts in (earlier.history, entries)]
        if layouts[0] == layouts[1]:
            entries = jax.tree.map(
                lambda old, new: xp.concatenate([xp.asarray(old, new.dtype), new]), earlier.history, entries
            )
        passes += earlier.iterations
        status = jnp.where(has_no_image(earlier.status), earlier.status, status)
    entries = entries if xp is jnp else jax.device_put(entries)
    label = "log-likelihood" + ("" if problem.prior is None else " - prior")
    label = label if plan.record in (None, log_likelihood_of) else None
    return dataclasses.replace(result, history=entries, status=status, iterations=passes, history_label=label)
