"""The bias and spread of any estimator, from many simulated scans."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from jaxpet._checks import as_float, check_nonnegative, check_shape, checked_mask, is_traced, whole_number
from jaxpet._control import scan
from jaxpet._module import Module
from jaxpet._progress import advance, progress_bar
from jaxpet.models import EmissionModel, Model
from jaxpet.models.poisson import check_key, sample_poisson
from jaxpet.operators.rows import even_parts
from jaxpet.solvers import Reconstruction, Status, mlem
from jaxpet.solvers.result import has_no_image

Estimator = Callable[..., Reconstruction | Array]

# The default batch holds at most this many replicates, and this many entries of counts and results.
_LARGEST_BATCH, _BATCH_ENTRIES = 32, 2**23
_TYPICAL_PASSES = 50


class Spread(Module):
    """The statistics of an image, or of a region's mean, over replicates.

    Attributes:
        mean: The mean.
        std: The sample standard deviation.
        truth: What was to be estimated. A bootstrap does not know it.
        replicates: How many replicates these figures rest on.
    """

    mean: Float[Array, "..."]
    std: Float[Array, "..."]
    truth: Float[Array, "..."] | None
    replicates: Int[Array, ""]

    @property
    def bias(self) -> Float[Array, "..."]:
        """The mean less the truth."""
        if self.truth is None:
            raise ValueError("A bootstrap has no truth to measure a bias from. Use `replicate_study`.")
        return self.mean - jnp.broadcast_to(self.truth, self.mean.shape)

    @property
    def standard_error(self) -> Float[Array, "..."]:
        """The standard deviation of `mean` and `bias` themselves."""
        return self.std / jnp.sqrt(jnp.maximum(self.replicates, 1).astype(self.std.dtype))

    @property
    def rmse(self) -> Float[Array, "..."]:
        """The root-mean-square error over the replicates."""
        return _root(self.bias**2 + self.std**2 - self.standard_error**2)


class Study(Spread):
    """The `Spread` of each voxel, and more.

    Attributes:
        regions: The `Spread` of each region's mean.
        region_means: Those means themselves, with the replicates on a first axis.
        status: Each replicate's `Status`. Those that gave no image are left out of every `Spread`.
        history: If the estimator recorded its images, their `Study`, with an axis for the iterations.
    """

    regions: dict[str, Spread]
    region_means: dict[str, Float[Array, "replicate ..."]]
    status: Int[Array, " replicate"] = eqx.field(metadata={"names": Status})
    history: "Study | None"


class ReplicateWarning(UserWarning):
    """Some replicates did not end with `Status.OK`."""


def replicate_study(
    key: PRNGKeyArray,
    model: EmissionModel,
    truth: ArrayLike,
    estimator: Estimator = mlem,
    replicates: int = 100,
    *,
    regions: Mapping[str, ArrayLike] | None = None,
    batch_size: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Study:
    """Simulate many scans of `truth`, reconstruct each, and keep only the statistics.

    Args:
        key: Replicate `i` has the counts `model.sample(jax.random.fold_in(key, i), truth)`.
        model: Simulates the counts, and is passed to the estimator.
        truth: The activity.
        estimator: Any traceable `estimator(model, counts, **options)` that returns a `Reconstruction`, an
            image, or images stacked on leading axes. Reuse one function object, or each call recompiles.
        replicates: The number of scans.
        regions: Named masks, such as `phantom.regions`.
        batch_size: The most replicates to reconstruct together, which sets the memory. By default up to 32,
            and fewer for large problems. It changes the result only by the estimator's rounding.
        progress: Whether to show a progress bar. By default long runs do. Traced runs never do.
        options: Passed to the estimator. With `record=lambda it: it.image`, the result has a `history`.

    Example:
        >>> study = replicate_study(key, model, truth, mlem, regions=masks, record=lambda it: it.image)
        >>> study.std, study.history.regions["lesion"].bias
    """
    if not isinstance(model, EmissionModel):
        raise TypeError(f"`model` is a {type(model).__name__}. Only an `EmissionModel` can simulate a scan.")
    check_shape("truth", truth, model.operator.in_shape)
    check_nonnegative("truth", truth, "Activity must be finite and at least 0.")
    truth = as_float(truth)
    trial = Trial.of(key, model, model.mean(truth), estimator, options, regions)
    return trial.repeated(truth, replicates, batch_size, progress)


class _Measured(NamedTuple):
    """Images, perhaps stacked, and their mean in each region."""

    images: Float[Array, "..."]
    regions: dict[str, Float[Array, "..."]]


class Trial(Module):
    """Draws Poisson counts about `expected`, and measures their estimate."""

    key: PRNGKeyArray
    model: Model
    expected: Float[Array, "..."]
    estimator: Estimator
    options: dict[str, Any]
    masks: dict[str, Bool[Array, "..."]]

    @staticmethod
    def of(
        key: PRNGKeyArray,
        model: Model,
        expected: Array,
        estimator: Estimator,
        options: dict[str, Any],
        regions: Mapping[str, ArrayLike] | None,
    ) -> "Trial":
        check_key(key)
        if not callable(estimator):
            raise TypeError(f"`estimator` is a {type(estimator).__name__}. Pass a function, such as `mlem`.")
        if not isinstance(regions, Mapping | None):
            raise TypeError(f"`regions` is a {type(regions).__name__}. Name the masks: `{{'lesion': mask}}`.")
        shape = model.operator.in_shape
        masks = {
            name: checked_mask(f"regions[{name!r}]", mask, shape) for name, mask in (regions or {}).items()
        }
        return Trial(key, model, expected, estimator, options, masks)

    def repeated(
        self, truth: Array | None, replicates: int, batch_size: int | None, progress: bool | None
    ) -> Study:
        replicates = whole_number("replicates", replicates, 2)
        batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
        work = self.expected.size * replicates * _TYPICAL_PASSES
        with progress_bar("Replicates", replicates, work, progress, self) as bar:
            study = _study(self, truth, replicates, batch_size, bar)
        _report(study)
        return study

    def run(self, index: Int[Array, ""]) -> tuple[list[_Measured], Int[Array, ""]]:
        """The final image of one replicate, its history if that holds images, and its status."""
        counts = sample_poisson(jax.random.fold_in(self.key, index), self.expected)
        result: Any = self.estimator(self.model, counts, **self.options)
        shape = self.model.operator.in_shape
        image: Any = getattr(result, "image", result)
        if not eqx.is_array(image) or image.shape[-len(shape) :] != shape:
            found = f"shape {image.shape}" if eqx.is_array(image) else f"a {type(image).__name__}"
            raise ValueError(
                f"`estimator` returned {found}. Return a result, or an array that ends in shape {shape}."
            )
        history: Any = getattr(result, "history", None)
        has_images = eqx.is_array(history) and history.shape[1:] == shape
        measured = [self.measure(as_float(images)) for images in [image] + [history] * has_images]
        # Of stacked results, a failure counts before any other status.
        statuses = jnp.ravel(jnp.asarray(getattr(result, "status", Status.OK)))
        status = statuses[jnp.argmax(statuses + len(Status) * has_no_image(statuses))]
        finite = jnp.stack([jnp.isfinite(part.images).all() for part in measured]).all()
        status = jnp.where(finite, status, Status.NOT_FINITE)
        return measured, jnp.where(jnp.isfinite(counts).all(), status, Status.INVALID_INPUT).astype(jnp.int32)

    def measure(self, images: Float[Array, "..."]) -> _Measured:
        axes = tuple(range(-len(self.model.operator.in_shape), 0))
        masks = {name: jnp.broadcast_to(mask, images.shape) for name, mask in self.masks.items()}
        return _Measured(images, {name: images.mean(axes, where=mask) for name, mask in masks.items()})


class _Moments(NamedTuple):
    """Welford's running mean and sum of squared deviations, which do not cancel in float32."""

    replicates: Int[Array, ""]
    mean: PyTree[Array]
    squares: PyTree[Array]

    def adding(self, values: PyTree[Array], wanted: Bool[Array, ""]) -> "_Moments":
        def added(mean: Array, squares: Array, value: Array) -> tuple[Array, Array]:
            gap, before = jnp.where(wanted, value - mean, 0), self.replicates.astype(value.dtype)
            return mean + gap / (before + 1), squares + gap**2 * (before / (before + 1))

        pairs = jax.tree.map(added, self.mean, self.squares, values)
        mean, squares = jax.tree.transpose(jax.tree.structure(values), None, pairs)
        return _Moments(self.replicates + wanted.astype(jnp.int32), mean, squares)


@eqx.filter_jit
def _study(
    trial: Trial, truth: Array | None, replicates: int, batch_size: int | None, bar: Int[Array, ""] | None
) -> Study:
    # Under `jit`, the estimator is traced once for both its shapes and its values.
    run = jax.jit(lambda index: trial.run(index))
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(run, jnp.int32(0))[0])
    entries = trial.expected.size + sum(leaf.size for leaf in jax.tree.leaves(zeros))
    batches, size = even_parts(replicates, batch_size or min(_LARGEST_BATCH, _BATCH_ENTRIES // entries))

    def add_batch(moments: _Moments, batch: Int[Array, ""]) -> tuple[_Moments, PyTree[Array]]:
        # The last batch is filled with replicates that do not count, so that all have one shape.
        indices = batch * size + jnp.arange(size, dtype=jnp.int32)
        measured, status = jax.vmap(run)(indices)
        wanted = (indices < replicates) & ~has_no_image(status)
        # One at a time, so that the order of the sums does not depend on the batches.
        moments, _ = jax.lax.scan(lambda old, new: (old.adding(*new), None), moments, (measured, wanted))
        if bar is not None:
            advance(bar, jnp.minimum(size, replicates - batch * size))
        return moments, ([part.regions for part in measured], status)

    start = _Moments(jnp.int32(0), zeros, zeros)
    (count, means, squares), kept = scan(add_batch, start, batches)
    region_means, status = jax.tree.map(lambda values: jax.lax.collapse(values, 0, 2)[:replicates], kept)
    stds = jax.tree.map(lambda total: _root(total / jnp.maximum(count - 1, 1).astype(total.dtype)), squares)
    true_regions = {} if truth is None else trial.measure(truth).regions

    def study_of(part: int, history: Study | None) -> Study:
        mean, std = means[part], stds[part]
        regions = {
            name: Spread(mean.regions[name], std.regions[name], true_regions.get(name), count)
            for name in trial.masks
        }
        return Study(mean.images, std.images, truth, count, regions, region_means[part], status, history)

    return study_of(0, study_of(1, None) if len(means) > 1 else None)


def _root(squares: Float[Array, "..."]) -> Float[Array, "..."]:
    """A square root whose derivative is finite in voxels that never vary."""
    return jnp.where(squares > 0, jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)


def _report(study: Study) -> None:
    if is_traced(study) or not study.status.any():
        return
    status = np.asarray(study.status)
    found = ", ".join(
        f"{(status == code).sum()} with {code.name}" for code in Status if code and code in status
    )
    message = (
        f"Of {len(status)} replicates, some did not end well: {found}. The first is {status.nonzero()[0][0]}."
    )
    if study.replicates < 2:
        raise ValueError(f"{message} Too few are left. Call the estimator on one scan to see the cause.")
    warnings.warn(f"{message} The statistics rest on {study.replicates}.", ReplicateWarning, stacklevel=4)
