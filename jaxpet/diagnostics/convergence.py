"""The inequalities of EM-ML's convergence theory, and their margins along a run."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxpet._checks import is_traced, whole_number
from jaxpet._module import Module
from jaxpet._printing import describe
from jaxpet.diagnostics.convergence_terms import ConvergenceRecorder, ConvergenceTerms, first_iterate
from jaxpet.models import Model
from jaxpet.models.padding import padded
from jaxpet.solvers import Reconstruction, Status, mlem
from jaxpet.solvers.inputs import checked_counts, checked_start
from jaxpet.solvers.iterate import nothing

Margins = dict[str, Float[Array, "*batch iteration"]]

_REFERENCE_RUN_FACTOR = 10


class ConvergenceReport(Module):
    """A run of `n` iterations, held against the theory. `print` it for a table of the least margins.

    Attributes:
        image: The last iterate.
        status: The run's `Status`.
        terms: The quantities at iterates 0 to `n`, along the last axis.
        reference: What stood in for the ML image, and how uncertain its misfit is.
        margins: For each inequality, its larger side minus its smaller at iterates 0 to `n - 1`, in counts.
        printed_margins: The same for the paper's own forms, which have the misfit in place of the excess.
            They hold only for binned counts that some image fits exactly.
        tolerance: How far below 0 a margin can fall through rounding, or because the run ends a hair closer
            to the optimum than the reference.
    """

    image: Float[Array, "..."]
    status: Int[Array, "*batch"]
    terms: ConvergenceTerms
    reference: ConvergenceRecorder
    margins: Margins
    printed_margins: Margins
    tolerance: Float[Array, "*batch iteration"]

    @property
    def holds(self) -> Bool[Array, "*batch"]:
        """Whether the input was valid and every general inequality held throughout, for each replicate."""
        held = [self._held(name, margin) for name, margin in self.margins.items()]
        return jnp.stack(held).all(axis=0) & (self.status == Status.OK)

    def _shown(self) -> list[str]:
        values = {"holds": self.holds, "iterations": self.tolerance.shape[-1], "image": self.image}
        return [f"status={describe(self.status, Status)}", *(f"{k}={describe(v)}" for k, v in values.items())]

    def __str__(self) -> str:
        if is_traced(self):
            return repr(self)
        printed = {f"{name}, as printed": margin for name, margin in self.printed_margins.items()}
        lines = [f"{'inequality':<28}{'least margin':>13}{'at k':>7}"]
        for name, margin in (self.margins | printed).items():
            least = np.unravel_index(np.argmin(margin), margin.shape)
            held = self._held(name, margin).all()
            verdict = "holds" if margin[least] >= 0 else "holds within tolerance" if held else "fails"
            lines.append(f"{name:<28}{margin[least]:>13.3g}{least[-1]:>7}  {verdict}")
        return "\n".join(lines)

    def _held(self, name: str, margin: Array) -> Bool[Array, "*batch"]:
        # Corollary 2 sums over the run, and so does its rounding.
        allowed = self.tolerance.cumsum(axis=-1) if name.startswith("corollary_2") else self.tolerance
        return (margin >= -allowed).all(axis=-1)


def check_convergence(
    model: Model,
    counts: ArrayLike,
    iterations: int = 100,
    init: ArrayLike | Reconstruction | None = None,
    *,
    reference: ArrayLike | Reconstruction | None = None,
) -> ConvergenceReport:
    """Run EM-ML, and report the margin of each inequality of Gregor, Olesen and Thomason at each iteration.

    The general forms hold for any sensitivity, background and noise. It works under `jit` and `vmap`.

    Args:
        model: As for `mlem`.
        counts: As for `mlem`. float64 resolves margins that float32 loses in rounding.
        iterations: The length of the run.
        init: As for `mlem`.
        reference: An ML image, or at least one that fits better than the whole run. By default the result of
            a run 10 times as long, which is most of the cost.
    """
    model, counts = padded(model, checked_counts(model, counts))
    start = checked_start(model, init)
    iterations = whole_number("iterations", iterations)
    given = reference is not None
    if reference is None:
        reference = mlem(model, counts, _REFERENCE_RUN_FACTOR * iterations, start, record=nothing)
    recorder = ConvergenceRecorder(model, counts, reference)
    run = mlem(model, counts, iterations, start, record=recorder)
    report, reachable = _report(model, counts, start, recorder, run)
    if given and not is_traced(report):
        _check_reference(report, reachable)
    return report


def excess_bounds(terms: ConvergenceTerms) -> tuple[Float[Array, " iterate"], Float[Array, " iterate"]]:
    """The O(1/k) and o(1/k) bounds on the excess at iterates `k = 0, 1, ...` of one run.

    The excess never rises, and its sum from iterate `j` on is at most the distance at `j`. Take `j = 0`, or
    `j = k // 2`, where the distance itself tends to 0.
    """
    k = np.arange(len(terms.distance))
    return terms.distance[0] / (k + 1), terms.distance[k // 2] / (k - k // 2 + 1)


@eqx.filter_jit
def _report(
    model: Model, counts: Array, init: Array | None, recorder: ConvergenceRecorder, run: Reconstruction
) -> tuple[ConvergenceReport, Bool[Array, ""]]:
    """The report, and whether the start is positive wherever the reference is."""
    start = first_iterate(model, counts, init)
    terms = jax.tree.map(
        lambda first, rest: jnp.concatenate([first[None], rest]), recorder(start), run.history
    )
    now = jax.tree.map(lambda values: values[:-1], terms)
    descent, approach = -jnp.diff(terms.misfit), -jnp.diff(terms.distance)
    slow_bound, fast_bound = excess_bounds(now)

    def bounds_on(excess: Array) -> Margins:
        return {
            "corollary_1": slow_bound - excess,
            "corollary_2": terms.distance[0] - jnp.cumsum(excess),
            "corollary_3": fast_bound - excess,
            "proposition_3": approach - excess,
        }

    margins = bounds_on(now.excess) | {
        "proposition_1": descent - now.step,
        "proposition_2_misfit": descent,
        "proposition_2_distance": approach,
        "step_bound": now.excess - now.step,
        "norm_bound": now.step - now.squared_step,
        "duality_gap": now.excess_bound - now.excess,
    }
    size = start.counts.sum() + now.trues + jnp.abs(now.misfit) + now.distance
    tolerance = 4 * jnp.finfo(size.dtype).eps * size + jnp.clip(-terms.excess[-1], 0, 1e-6 * size)
    printed = bounds_on(now.misfit)
    reachable = ((start.image > 0) | (recorder.image == 0)).all()
    return ConvergenceReport(run.image, run.status, terms, recorder, margins, printed, tolerance), reachable


def _check_reference(report: ConvergenceReport, reachable: Bool[Array, ""]) -> None:
    if not reachable:
        raise ValueError(
            "`reference` is positive where the start image is 0, so EM cannot approach it. "
            "Give both runs the same `init`, or leave `reference` out."
        )
    if report.terms.excess[-1] < -report.tolerance[-1]:
        raise ValueError(
            "`reference` fits the counts worse than the run does, so it is not an ML image. "
            "Pass the result of a longer run, or leave `reference` out."
        )
