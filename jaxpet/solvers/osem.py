"""EM with ordered subsets (Hudson and Larkin, IEEE Trans. Med. Imaging 13, 1994)."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, PyTree

from jaxpet._checks import whole_number
from jaxpet.models import Model
from jaxpet.solvers import loop
from jaxpet.solvers.em import Image, Iterate, Record, check_start_can_move, start_image
from jaxpet.solvers.result import Reconstruction


def osem(
    model: Model,
    counts: ArrayLike,
    subsets: int,
    iterations: int = 3,
    init: ArrayLike | Reconstruction | None = None,
    *,
    record: Record | None = None,
    progress: bool | None = None,
) -> Reconstruction:
    """Reconstruct with one EM update for each subset of views in turn.

    Subset `q` holds the views `q::subsets` and has its own sensitivity. `iterations` counts passes over all
    subsets, and the other arguments are those of `mlem`.

    The default history costs no projection: it adds up each subset's log-likelihood as the pass reaches it.
    `record=lambda it: it.log_likelihood` gives the exact value after each pass, for one more projection.
    """
    counts, start = loop.checked_counts(model, counts), loop.checked_start(model, init)
    check_start_can_move(counts, start)
    loop.check_callbacks(record)
    subsets, iterations = loop.checked_subsets(model, subsets), whole_number("iterations", iterations, 0)
    # The sensitivities take one step for each subset too.
    steps = subsets * (iterations + 1)
    with loop.progress_bar("OSEM", steps, counts.size * iterations, progress, model, counts, start) as bar:
        result = _osem(model, counts, start, subsets, iterations, record, bar)
    return loop.reported(loop.resumed(result, init))


def subset_update(
    model: Model, counts: Array, image: Image, sensitivity: Image
) -> tuple[Image, tuple[Array, Array]]:
    """The image after one subset's update, and its log-likelihood and unexplained bins before that."""
    iterate = Iterate(model, loop.usable(counts, image.dtype), image, sensitivity)
    return iterate.next_image, (iterate.log_likelihood, loop.count_unexplained(iterate.counts, iterate.mean))


@eqx.filter_jit
def _osem(
    model: Model,
    counts: Array,
    init: Image | None,
    subsets: int,
    iterations: int,
    record: Record | None,
    bar: Int[Array, ""] | None,
) -> Reconstruction:
    dtype = loop.working_dtype(counts, init)
    _, sensitivities = loop.scan(
        lambda _, q: (None, model.subset(q, subsets).sensitivity(dtype)), None, subsets, bar
    )
    sensitivity = sensitivities.sum(axis=0)

    def update(image: Image, q: Int[Array, ""]) -> tuple[Image, tuple[Array, Array]]:
        part = model.subset_of(counts, q, subsets)
        return subset_update(model.subset(q, subsets), part, image, sensitivities[q])

    def one_pass(state: tuple[Image, Array], _: Int[Array, ""]) -> tuple[tuple[Image, Array], PyTree[Array]]:
        image, (log_likelihoods, unexplained) = loop.scan(update, state[0], subsets, bar)
        whole = Iterate(model, loop.usable(counts, dtype), image, sensitivity)
        return (image, unexplained.sum(dtype=jnp.int32)), log_likelihoods.sum() if record is None else record(
            whole
        )

    start = (start_image(model, counts, sensitivity, init), jnp.int32(0))
    (image, unexplained), history = loop.scan(one_pass, start, iterations, None)
    valid = loop.inputs_are_valid(model, counts, init) & jnp.isfinite(sensitivity).all()
    image, status = loop.judged(image, valid)
    return Reconstruction(
        image, jax.tree.map(jnp.asarray, history), status, jnp.int32(iterations), unexplained
    )
