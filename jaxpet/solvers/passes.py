"""The compiled parts of the driver: the start, a pass over the subsets, the loops of passes, and the end."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, PyTree

from jaxpet._checks import all_nonnegative
from jaxpet._control import only_if, scan
from jaxpet._progress import advance
from jaxpet.solvers import trees
from jaxpet.solvers.iterate import Image, Iterate, Record, Scalar, Stop
from jaxpet.solvers.problem import Count, Fit, Method, Problem, start_image
from jaxpet.solvers.residual import Residual
from jaxpet.solvers.result import Reconstruction, Status, with_status
from jaxpet.solvers.signature import Signature, agree, signature_of

Flag = Bool[Array, ""]

# A run has diverged if it loses this much of the objective for each count, or expects this many too many.
_RUINOUS_LOSS, _RUINOUS_EXCESS = 0.1, 10.0
# Added to the counts in those tests, so that the noise of a tiny scan passes them.
_SLACK_COUNTS = 1000.0


class Plan(NamedTuple):
    """What to run, what to keep of it, and when to stop."""

    method: Method
    record: Record | None
    stop: Stop | None
    tolerance: Scalar | None

    @property
    def lag(self) -> int:
        """`record` sees the image that a pass begins with, so that EM-ML can use the same projection."""
        return int(self.record is not None)


class Run(NamedTuple):
    """Where a run stands.

    Attributes:
        passes: Those of this call. `number` also counts those of the results that it resumed exactly.
        first_opening, first_trues: The objective and the expected trues at the start.
    """

    state: Any
    passes: Count
    number: Count
    fit: Fit
    residual: Residual | None
    first_opening: Scalar
    first_trues: Scalar
    is_valid: Flag
    is_stuck: Flag
    is_done: Flag


class Saved(NamedTuple):
    """The `state` of a result."""

    state: Any
    number: Count
    residual: Residual | None
    signature: Signature


class Observation(NamedTuple):
    entry: PyTree[Array]
    stops: Flag


@eqx.filter_jit
def begin(problem: Problem, plan: Plan, start: Image | None, saved: Any) -> Run:
    method, survey = plan.method, problem.survey
    image = start_image(problem.model, problem.counts, problem.sensitivity, start)
    state, number = method.init(problem, image), jnp.int32(0)
    residual = None if plan.tolerance is None else Residual.unknown(image)
    if (
        isinstance(saved, Saved)
        and start is not None
        and _layout(saved[:3]) == _layout((state, number, residual))
    ):
        is_same = agree(saved.signature, signature_of(problem))
        is_same &= jnp.array_equal(problem.reported(method.image(saved.state)), start)
        afresh = method.restarted(state, saved.state), number, residual
        state, number, residual = trees.where(is_same, saved[:3], afresh)
    is_stuck = jnp.array(method.is_multiplicative and start is not None) & (survey.total_counts > 0)
    is_stuck &= start is not None and ~start.any()
    is_valid = survey.valid & all_nonnegative(0 if start is None else start)
    is_valid &= problem.prior is None or problem.prior.is_valid()
    unknown, trues = jnp.full((), -jnp.inf, image.dtype), (problem.sensitivity * method.image(state)).sum()
    fit = Fit(unknown, unknown, jnp.int32(0))
    return Run(state, jnp.int32(0), number, fit, residual, unknown, trues, is_valid, is_stuck, ~is_valid)


def _layout(tree: PyTree[Array]) -> tuple[Any, list[Any]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]


def _whole(problem: Problem, plan: Plan, run: Run) -> Iterate:
    image = plan.method.image(run.state)
    return plan.method.adjusted(
        run.state, problem.at(image if problem.prior is None else problem.reported(image))
    )


def _observed(plan: Plan, run: Run, whole: Iterate) -> Observation:
    entry = run.fit.objective if plan.record is None else jax.tree.map(jnp.asarray, plan.record(whole))
    return Observation(entry, jnp.asarray(plan.stop is not None and plan.stop(whole), bool))


@eqx.filter_jit
def observe(problem: Problem, plan: Plan, run: Run) -> Observation:
    return _observed(plan, run, _whole(problem, plan, run))


def _sweep(problem: Problem, plan: Plan, run: Run, whole: Iterate, bar: Count | None) -> Run:
    """One step for each subset, and then the test of convergence."""
    method, number = plan.method, run.number
    order = method.order(problem.subsets, number)

    def step(state: Any, place: Count) -> tuple[Any, tuple[Scalar, Count]]:
        image = method.probe(problem, state)
        subset = whole if problem.subsets == 1 and image is whole.image else None
        subset = subset or method.adjusted(state, problem.subset_at(image, order, place))
        seen = subset.log_likelihood, subset.unexplained_bins
        advance(bar)
        return method.subset_step(problem, state, subset, number), seen

    state = method.begin_pass(problem, run.state, number)
    penalty = problem.penalty(method.probe(problem, state))
    if problem.subsets == 1:
        state, seen = step(state, jnp.int32(0))
        fits, unexplained = (value[None] for value in seen)
    else:
        state, (fits, unexplained) = scan(step, state, problem.subsets)
    fit = Fit(fits.sum() - penalty, problem.subsets * fits[0] - penalty, unexplained.sum(dtype=jnp.int32))
    fit = method.own_fit(state) or fit
    state = method.end_pass(problem, state, fit, number)
    first = jnp.where(run.first_opening == -jnp.inf, fit.opening, run.first_opening)
    run = run._replace(state=state, passes=run.passes + 1, number=number + 1, fit=fit, first_opening=first)
    return run if plan.tolerance is None else _with_residual(problem, plan, run)


def _with_residual(problem: Problem, plan: Plan, run: Run) -> Run:
    method, residual, image = plan.method, run.residual, plan.method.image(run.state)
    assert residual is not None and plan.tolerance is not None
    is_due, gradient = method.own_gradient(run.state) or (run.number % method.check_interval == 0, None)

    def measure() -> Residual:
        known = problem.gradient(problem.at(image)) if gradient is None else gradient
        return residual.updated(problem, image, known, run.number)

    new = only_if(is_due, measure, residual)
    return run._replace(residual=new, is_done=is_due & (new.value < plan.tolerance))


def _pass(problem: Problem, plan: Plan, run: Run, bar: Count | None) -> tuple[Run, PyTree[Array]]:
    whole = _whole(problem, plan, run)
    entry, stops = _observed(plan, run, whole)
    if plan.stop is None:
        run = _sweep(problem, plan, run, whole, bar)
    else:
        run = only_if(~stops, lambda: _sweep(problem, plan, run, whole, bar), run._replace(is_done=stops))
    return run, run.fit.objective if plan.record is None else entry


def _blank_entry(problem: Problem, plan: Plan, run: Run, *batch: int) -> PyTree[Array]:
    entry = jax.eval_shape(lambda: observe(problem, plan, run).entry)
    return jax.tree.map(lambda leaf: jnp.zeros((*batch, *leaf.shape), leaf.dtype), entry)


@eqx.filter_jit
def scanned(problem: Problem, plan: Plan, run: Run, passes: int, enough: Count | None) -> tuple[Run, Any]:
    """All passes in one `lax.scan`, which can be differentiated."""
    if plan.tolerance is not None:
        # Derivatives come from the solution here, and the cap is far too long to step through.
        return stretch(problem, plan, run, jnp.int32(passes), max(1, passes), None)
    if plan.stop is None and enough is None:
        return scan(lambda run, _: _pass(problem, plan, run, None), run, passes)

    def step(run: Run, _: Count) -> tuple[Run, PyTree[Array]]:
        wanted = ~run.is_done & (enough is None or run.passes < enough)
        return only_if(
            wanted, lambda: _pass(problem, plan, run, None), (run, _blank_entry(problem, plan, run))
        )

    return scan(step, run, passes)


@eqx.filter_jit
def stretch(
    problem: Problem, plan: Plan, run: Run, until: Any, room: int, bar: Count | None
) -> tuple[Run, Any]:
    """Passes until there have been `until`, with their entries at the start of `room` places."""
    first = run.passes

    def step(carry: tuple[Run, Any]) -> tuple[Run, Any]:
        run, entry = _pass(problem, plan, carry[0], bar)
        return run, jax.tree.map(lambda all, one: all.at[carry[0].passes - first].set(one), carry[1], entry)

    start = run, _blank_entry(problem, plan, run, room)
    return jax.lax.while_loop(lambda carry: ~carry[0].is_done & (carry[0].passes < until), step, start)


@eqx.filter_jit
def finish(problem: Problem, plan: Plan, run: Run) -> Reconstruction:
    """The result, with the last entry as its history."""
    method, whole = plan.method, _whole(problem, plan, run)
    entry, stops = _observed(plan, run, whole)
    has_goal = plan.stop is not None or plan.tolerance is not None
    status = jnp.where(run.is_done | stops | (not has_goal), Status.OK, Status.ITERATION_LIMIT)
    if problem.prior is not None:
        status = jnp.where(_has_diverged(problem, run, method.image(run.state)), Status.DIVERGED, status)
    image, status = with_status(problem.reported(whole.image), run.is_valid & ~run.is_stuck, status)
    saved = Saved(run.state, run.number, run.residual, signature_of(problem)) if method.keeps_state else None
    return Reconstruction(image, entry, status, run.passes, run.fit.unexplained_bins, state=saved)


def _has_diverged(problem: Problem, run: Run, image: Image) -> Flag:
    """Whether the run overflowed, or ended far worse than it began."""
    counts = problem.survey.total_counts + _SLACK_COUNTS

    def is_worse_than_flat() -> Flag:
        both = jnp.stack([image, jnp.full_like(image, problem.level)])
        own, flat = jax.lax.map(lambda x: problem.at(x).log_likelihood - problem.penalty(x), both)
        return ~(own > flat - _RUINOUS_LOSS * counts)

    # One subset can mislead, so a fall in its fit is checked on all the data.
    seems_worse = ~(run.fit.opening > run.first_opening - _RUINOUS_LOSS * counts) & (run.passes > 0)
    is_bounded = (problem.sensitivity * image).sum() <= _RUINOUS_EXCESS * (counts + run.first_trues)
    overflowed = (run.passes > 0) & ~(jnp.isfinite(run.fit.objective) & is_bounded)
    return overflowed | only_if(seems_worse, is_worse_than_flat, jnp.array(False))
