"""Joint activity and attenuation from TOF data (Rezaei et al., IEEE Trans. Med. Imaging 31, 2012)."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxpet._checks import (
    as_float,
    check_nonnegative,
    check_shape,
    checked_mask,
    is_traced,
    positive_number,
    whole_number,
)
from jaxpet.models import EmissionModel, log_likelihood
from jaxpet.models.likelihood import count_ratio
from jaxpet.models.sharding import sharded_like
from jaxpet.operators import LinearOperator
from jaxpet.phantoms.phantom import WATER_MU
from jaxpet.solvers import loop
from jaxpet.solvers.em import Image, multiplied, start_image
from jaxpet.solvers.result import Reconstruction, Status

# Attenuation converges more slowly than activity, and its projections are the cheaper ones.
_ATTENUATION_UPDATES = 3
_DEFAULT_SUBSETS, _FEWEST_VIEWS = 12, 8


class JointReconstruction(Reconstruction):
    """The result of `mlaa`: the activity as `image`, and the attenuation in 1/mm as `mu`."""

    mu: Float[Array, "..."]


class _Known(NamedTuple):
    """What the caller knows. One of `total_activity` and `tissue` fixes the scale."""

    total_activity: Float[Array, ""] | None
    tissue: Bool[Array, "..."] | None
    tissue_mu: Float[Array, ""]
    support: Bool[Array, "..."] | None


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
        subsets: As in `osem`. By default up to 12, of at least 8 views each.
        progress: Whether to show a progress bar. By default long runs do. Traced runs never do.

    Example:
        >>> result = mlaa(model, counts, projector(geometry.with_tof(None), grid), total_activity=5e4)
        >>> result.image, result.mu
    """
    counts, start = loop.checked_counts(model, counts), loop.checked_start(model, init)
    _check_operators(model, projector)
    known = _checked_knowledge(projector.in_shape, total_activity, tissue, tissue_mu, support)
    if init_mu is None and isinstance(init, JointReconstruction):
        init_mu = init.mu
    if init_mu is not None:
        check_shape("init_mu", init_mu, projector.in_shape)
        check_nonnegative("init_mu", init_mu, "Attenuation is in 1/mm and at least 0: clip the map.")
        init_mu = as_float(init_mu)
    if subsets is None:
        subsets = max(1, min(_DEFAULT_SUBSETS, model.views // _FEWEST_VIEWS))
    subsets, iterations = loop.checked_subsets(model, subsets), whole_number("iterations", iterations, 0)
    inputs = (model, counts, sharded_like(EmissionModel(projector), model), known, start, init_mu)
    with loop.progress_bar("MLAA", subsets * iterations, counts.size * iterations, progress, inputs) as bar:
        result = _mlaa(*inputs, subsets, iterations, bar)
    return loop.reported(loop.resumed(result, init))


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


@eqx.filter_jit
def _mlaa(
    model: EmissionModel,
    counts: Array,
    lines: EmissionModel,
    known: _Known,
    init: Image | None,
    init_mu: Image | None,
    subsets: int,
    iterations: int,
    bar: Int[Array, ""] | None,
) -> JointReconstruction:
    dtype = loop.working_dtype(counts, init)
    free = lines.field_of_view() if known.support is None else known.support
    free = jnp.broadcast_to(free, lines.operator.in_shape)
    chords = lines.project(free.astype(dtype))

    def update(state: tuple[Image, Image], q: Int[Array, ""]) -> tuple[tuple[Image, Image], tuple]:
        image, mu = state
        part, part_lines = model.subset(q, subsets), lines.subset(q, subsets)
        data = loop.usable(model.subset_of(counts, q, subsets), dtype)
        background = jnp.broadcast_to(part.background, data.shape).astype(dtype)
        emitted, part_chords = part.project(image), lines.subset_of(chords, q, subsets)

        def attenuation_update(mu: Image, _: Array) -> tuple[Image, None]:
            trues = emitted * jnp.exp(-part_lines.project(mu))[None]
            expected, found = trues.sum(0), (trues * count_ratio(data, trues + background)).sum(0)
            # A separable Newton step. With this curvature no line asks for a change of more than 1.
            curvature = part_chords * jnp.maximum(expected, found)
            step = _back_ratio(part_lines, expected - found, curvature, 0)
            return _with_known_tissue(jnp.where(free, jnp.maximum(mu + step, 0), mu), free, known), None

        mu, _ = loop.scan(attenuation_update, mu, _ATTENUATION_UPDATES, None)
        surviving = jnp.broadcast_to(jnp.exp(-part_lines.project(mu)), data.shape)
        mean = surviving * emitted + background
        image = multiplied(image, _back_ratio(part, surviving * count_ratio(data, mean), surviving, 1))
        fit = log_likelihood(data, mean), loop.count_unexplained(data, mean)
        return (_with_known_total(image, known), mu), fit

    def one_pass(state: tuple[tuple[Image, Image], Array], _: Array) -> tuple[tuple, Array]:
        images, (log_likelihoods, unexplained) = loop.scan(update, state[0], subsets, bar)
        return (images, unexplained.sum(dtype=jnp.int32)), log_likelihoods.sum()

    if init_mu is None:
        mu = jnp.where(free & (known.support is not None), known.tissue_mu, 0).astype(dtype)
    else:
        mu = loop.usable(init_mu, dtype)
    sensitivity = model.backproject(jnp.broadcast_to(jnp.exp(-lines.project(mu)), counts.shape))
    image = _with_known_total(start_image(model, counts, sensitivity, init), known)
    ((image, mu), unexplained), history = loop.scan(one_pass, ((image, mu), jnp.int32(0)), iterations, None)
    valid = loop.inputs_are_valid(model, counts, init, init_mu, known.total_activity, known.tissue_mu)
    valid &= jnp.isfinite(sensitivity).all()
    # If either image is unsound, neither is returned.
    image, status = loop.judged(jnp.where(jnp.isfinite(mu).all(), image, jnp.nan), valid)
    mu = jnp.where(status == Status.OK, mu, 0)
    return JointReconstruction(image, history, status, jnp.int32(iterations), unexplained, mu)


def _back_ratio(model: EmissionModel, above: Array, below: Array, unseen: float) -> Image:
    """The ratio of two back projections, made together."""
    above, below = jax.vmap(model.backproject)(jnp.stack([above, below]))
    # The square of a smaller divisor, which its derivative needs, would underflow.
    seen = below > 1e-12 * below.max()
    scale = jax.lax.stop_gradient(jnp.where(seen, below, 1))
    return jnp.where(seen, (above / scale) / jnp.where(seen, below / scale, 1), unseen)


def _with_known_total(image: Image, known: _Known) -> Image:
    if known.total_activity is None:
        return image
    total = image.sum()
    return image * (known.total_activity.astype(image.dtype) / jnp.where(total > 0, total, 1))


def _with_known_tissue(mu: Image, free: Bool[Array, "..."], known: _Known) -> Image:
    if known.tissue is None:
        return mu
    mean = jnp.mean(mu, where=known.tissue)
    return jnp.where(
        free & (mean > 0), mu * (known.tissue_mu.astype(mu.dtype) / jnp.where(mean > 0, mean, 1)), mu
    )
