"""Joint activity and attenuation from TOF data (Rezaei et al., IEEE Trans. Med. Imaging 31, 2012)."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxpet._arithmetic import ratio
from jaxpet._checks import (
    all_nonnegative,
    as_float,
    check_nonnegative,
    check_shape,
    checked_mask,
    is_traced,
    positive_number,
    whole_number,
)
from jaxpet._control import scan
from jaxpet.models import EmissionModel, Model
from jaxpet.models.likelihood import count_ratio
from jaxpet.models.sharding import sharded_like
from jaxpet.operators import LinearOperator
from jaxpet.phantoms.phantom import WATER_MU
from jaxpet.solvers.driver import CheckpointLike, Inputs, drive
from jaxpet.solvers.inputs import zero_invalid
from jaxpet.solvers.iterate import Image, Iterate, Record, Stop, multiplied
from jaxpet.solvers.problem import Count, Method, Problem, uniform_image
from jaxpet.solvers.result import Reconstruction, extended, has_no_image, raise_on_failure, with_status

# Attenuation converges more slowly than activity, and its projections are the cheaper ones.
_ATTENUATION_UPDATES = 3


class JointReconstruction(Reconstruction):
    """The result of `mlaa`: the activity as `image`, and the attenuation in 1/mm as `mu`."""

    mu: Float[Array, "..."]


class _Known(NamedTuple):
    """What the caller knows. One of `total_activity` and `tissue` fixes the scale."""

    total_activity: Float[Array, ""] | None
    tissue: Bool[Array, "..."] | None
    tissue_mu: Float[Array, ""]
    support: Bool[Array, "..."] | None


class _State(NamedTuple):
    image: Image
    mu: Image
    chords: Float[Array, "..."]


def mlaa(
    model: EmissionModel,
    counts: ArrayLike,
    projector: LinearOperator,
    iterations: int = 50,
    init: ArrayLike | Reconstruction | None = None,
    *,
    total_activity: ArrayLike | None = None,
    tissue: ArrayLike | None = None,
    tissue_mu: ArrayLike = WATER_MU,
    support: ArrayLike | None = None,
    init_mu: ArrayLike | None = None,
    subsets: int | None = None,
    record: Record | None = None,
    stop: Stop | None = None,
    checkpoint: CheckpointLike = None,
    progress: bool | None = None,
) -> JointReconstruction:
    """Maximise the likelihood over both the activity and the attenuation (MLAA).

    The data fix the activity only up to a factor, so give either `total_activity` or `tissue`.

    Args:
        model: The time-of-flight model without the attenuation that is sought. Its factors hold the
            efficiencies, and the attenuation of anything known, such as the bed.
        counts: The measured counts. float64 counts or `init` select float64.
        projector: The same lines without time of flight. Its grid, which may be coarser, is that of `mu`.
        iterations: Passes over all subsets. The history holds the log-likelihood, summed along each pass.
        init: An activity to start from, or an earlier result to resume.
        total_activity: The sum of the activity image.
        tissue: A mask on the grid of `mu`, in which the mean attenuation is known. It lies within `support`.
        tissue_mu: That mean, in 1/mm. By default water's.
        support: A mask of the body's outline. Outside it `mu` keeps its start value. Without it, some of
            the body's attenuation is placed in the air around it.
        init_mu: The attenuation to start from. By default `tissue_mu` in `support`, and 0 elsewhere.
        subsets: By default up to 24, with steps that are shortened where they hold too few counts.
        record, stop, checkpoint, progress: As in `mlem`. An iterate's model has the attenuation so far.

    Example:
        >>> result = mlaa(model, counts, projector(geometry.with_tof(None), grid), total_activity=5e4)
        >>> result.image, result.mu
    """
    data = Inputs.of(model, counts, init, record, stop)
    _check_operators(model, projector)
    known = _checked_knowledge(projector.in_shape, total_activity, tissue, tissue_mu, support)
    if init_mu is None and isinstance(init, JointReconstruction):
        init_mu = init.mu
    if init_mu is not None:
        check_shape("init_mu", init_mu, projector.in_shape)
        check_nonnegative("init_mu", init_mu, "Attenuation is in 1/mm and at least 0: clip the map.")
        init_mu = as_float(init_mu)
    method = _MLAA(sharded_like(EmissionModel(projector), model), known, init_mu, subsets=subsets)
    iterations = whole_number("iterations", iterations, 0)
    result, run, _ = drive(data, method, iterations, checkpoint, progress, name="MLAA")
    valid = all_nonnegative(*(a for a in (init_mu, known.total_activity, known.tissue_mu) if a is not None))
    # If either image is unsound, neither is returned.
    image = jnp.where(jnp.isfinite(run.state.mu).all(), result.image, jnp.nan)
    image, status = with_status(image, valid, result.status)
    mu = jnp.where(has_no_image(status), 0, run.state.mu)
    return raise_on_failure(extended(result, JointReconstruction, image=image, status=status, mu=mu))


def _check_operators(model: EmissionModel, projector: LinearOperator) -> None:
    if not isinstance(model, EmissionModel):
        raise TypeError(f"`model` is a {type(model).__name__}. Bin the events, and use an `EmissionModel`.")
    if not isinstance(projector, LinearOperator):
        raise TypeError(f"`projector` is a {type(projector).__name__}. Use `projector(geometry, grid)`.")
    data, lines = model.data_shape, projector.out_shape
    if data[1:] != lines or data[0] < 2:
        raise ValueError(
            f"MLAA needs data with time-of-flight bins and a `projector` without, but the shapes are {data} "
            f"and {lines}. Give the model's geometry a `TOF`, and project with `geometry.with_tof(None)`."
        )
    if model.operator.view_axis != projector.view_axis:
        raise ValueError(
            "The model's operator and `projector` split different axes. Give both one `view_axis`."
        )


def _checked_knowledge(
    shape: tuple[int, ...],
    total_activity: ArrayLike | None,
    tissue: ArrayLike | None,
    tissue_mu: ArrayLike,
    support: ArrayLike | None,
) -> _Known:
    if (total_activity is None) == (tissue is None):
        raise ValueError(
            "Time-of-flight data fix the activity only up to a factor. Give exactly one of `total_activity` "
            "and `tissue`, a mask in which the attenuation is known."
        )
    if tissue is not None and support is None:
        raise ValueError("`tissue` fixes the scale only within a known outline. Give that as `support`.")

    def number(name: str, value: ArrayLike) -> Array:
        check_shape(name, value, ())
        return jnp.asarray(value if is_traced(value) else positive_number(name, value), float)

    known = _Known(
        None if total_activity is None else number("total_activity", total_activity),
        None if tissue is None else checked_mask("tissue", tissue, shape),
        number("tissue_mu", tissue_mu),
        None if support is None else checked_mask("support", support, shape),
    )
    if (
        tissue is not None
        and not is_traced(tissue, support)
        and np.any(np.asarray(tissue) > np.asarray(support))
    ):
        raise ValueError("Part of `tissue` lies outside `support`. Choose a region well inside the body.")
    return known


class _MLAA(Method):
    """For each subset, a few Newton steps on the attenuation and then an EM update of the activity."""

    lines: EmissionModel
    known: _Known
    init_mu: Image | None

    is_multiplicative: ClassVar[bool] = True
    keeps_state: ClassVar[bool] = False

    @property
    def free(self) -> Bool[Array, "..."]:
        free = self.lines.field_of_view() if self.known.support is None else self.known.support
        return jnp.broadcast_to(free, self.lines.operator.in_shape)

    def init(self, problem: Problem, image: Image) -> _State:
        mu = jnp.where(self.free & (self.known.support is not None), self.known.tissue_mu, 0)
        mu = zero_invalid(mu if self.init_mu is None else self.init_mu, image.dtype)
        state = _State(image, mu, self.lines.project(self.free.astype(image.dtype)))
        if not problem.is_warm:
            sensitivity = self.adjusted(state, problem.at(image)).sensitivity
            image = uniform_image(problem.model, problem.survey.total_counts, sensitivity)
        return state._replace(image=_with_known_total(image, self.known))

    def adjusted(self, state: _State, iterate: Iterate) -> Iterate:
        model, surviving = iterate.model, jnp.exp(-iterate.part_of(self.lines).project(state.mu))
        factors = model.on_bins(model.factors, surviving.dtype) * surviving[None]
        return iterate.with_model(model.placed(model.placement, model.operator, factors, model.background))

    def subset_step(self, problem: Problem, state: _State, subset: Iterate, number: Count) -> _State:
        lines, counts, image = subset.part_of(self.lines), subset.counts, state.image
        chords = self.lines.subset_of(state.chords, subset.index, subset.subsets)
        background = subset.model.on_bins(subset.model.background, image.dtype)
        relaxation = problem.relaxation if self.subsets is None else 1

        def change_in_survival(mu: Image) -> Array:
            return jnp.broadcast_to(jnp.exp(lines.project(state.mu - mu)), counts.shape)

        def attenuation_update(mu: Image, _: Array) -> tuple[Image, None]:
            trues = subset.trues * change_in_survival(mu)
            expected, found = trues.sum(0), (trues * count_ratio(counts, trues + background)).sum(0)
            # A separable Newton step. With this curvature no line asks for a change of more than 1.
            step = relaxation * _back_ratio(lines, expected - found, chords * jnp.maximum(expected, found), 0)
            mu = jnp.where(self.free, jnp.maximum(mu + step, 0), mu)
            return _with_known_tissue(mu, self.free, self.known), None

        mu, _ = scan(attenuation_update, state.mu, _ATTENUATION_UPDATES)
        change = change_in_survival(mu)
        gain = _back_ratio(
            subset.model, change * count_ratio(counts, change * subset.trues + background), change, 1
        )
        image = multiplied(image, 1 - relaxation + relaxation * gain)
        return _State(_with_known_total(image, self.known), mu, state.chords)


def _back_ratio(model: Model, above: Array, below: Array, unseen: float) -> Image:
    """The ratio of two back projections, made together."""
    above, below = jax.vmap(model.backproject)(jnp.stack([above, below]))
    # The square of a smaller divisor, which its derivative needs, would underflow.
    seen = below > 1e-12 * below.max()
    scale = jax.lax.stop_gradient(jnp.where(seen, below, 1))
    return jnp.where(seen, (above / scale) / jnp.where(seen, below / scale, 1), unseen)


def _with_known_total(image: Image, known: _Known) -> Image:
    if known.total_activity is None:
        return image
    return image * ratio(known.total_activity.astype(image.dtype), image.sum())


def _with_known_tissue(mu: Image, free: Bool[Array, "..."], known: _Known) -> Image:
    if known.tissue is None:
        return mu
    mean = jnp.mean(mu, where=known.tissue)
    return jnp.where(
        free & (mean > 0), mu * (known.tissue_mu.astype(mu.dtype) / jnp.where(mean > 0, mean, 1)), mu
    )
