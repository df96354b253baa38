"""The noise in a MAP image, from its derivative (Fessler, IEEE Trans. Image Proc. 5, 1996)."""

from collections.abc import Callable, Mapping
from typing import overload

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxpet._checks import check_nonnegative, check_shape, is_traced
from jaxpet.models import Model
from jaxpet.models.padding import padded
from jaxpet.priors import Prior
from jaxpet.solvers import Reconstruction, Status, map_estimate
from jaxpet.solvers.inputs import checked_counts, working_dtype

Penalty = Prior | Callable[[Array], ArrayLike]
Estimate = Reconstruction | ArrayLike


@overload
def linearised_std(
    model: Model, counts: ArrayLike, prior: Penalty, estimate: Estimate, region: ArrayLike
) -> Float[Array, ""]: ...
@overload
def linearised_std(
    model: Model, counts: ArrayLike, prior: Penalty, estimate: Estimate, region: Mapping[str, ArrayLike]
) -> dict[str, Float[Array, ""]]: ...
def linearised_std(
    model: Model,
    counts: ArrayLike,
    prior: Penalty,
    estimate: Estimate,
    region: ArrayLike | Mapping[str, ArrayLike],
) -> Float[Array, ""] | dict[str, Float[Array, ""]]:
    """The standard deviation of a region's mean over repeated scans, from one scan's `map_estimate`.

    It is `sqrt(sum(counts * g**2))`, where `g` is the derivative of the mean by the counts, and costs one
    linear solve for each region, after a few passes that check the estimate. Empty voxels add nothing, so it
    is too low for a region with many of them.
    Under tracing, bad input or a failed estimate gives NaN.

    Args:
        model: The model that the estimate was made with, of a sinogram or of events.
        counts: Its counts.
        prior: Its prior.
        estimate: The converged result, or its image.
        region: A mask, weights of at least 0 for a weighted mean, or a dictionary of either.

    Example:
        >>> result = map_estimate(model, counts, prior)
        >>> linearised_std(model, counts, prior, result, phantom.regions["hot_lesion"])
    """
    model, counts = padded(model, checked_counts(model, counts))
    image = estimate.image if isinstance(estimate, Reconstruction) else estimate
    status = estimate.status if isinstance(estimate, Reconstruction) else jnp.int32(Status.OK)
    if not is_traced(status) and status != Status.OK:
        raise ValueError(f"`estimate` has the status {Status(int(status)).name}. Pass a converged one.")
    check_shape("estimate", image, model.operator.in_shape)
    check_nonnegative("estimate", image, "Pass the result of `map_estimate`.")

    def spread(name: str, weights: ArrayLike) -> Float[Array, ""]:
        check_shape(name, weights, model.operator.in_shape)
        check_nonnegative(name, weights, "Give a mask, or weights of at least 0.")
        if not is_traced(weights) and not np.any(np.asarray(weights)):
            raise ValueError(f"`{name}` selects no voxel. Enlarge it, or use a finer grid.")
        return _spread(model, counts, prior, jnp.asarray(image), status, jnp.asarray(weights))

    if isinstance(region, Mapping):
        return {name: spread(f"region[{name!r}]", weights) for name, weights in region.items()}
    return spread("region", region)


@eqx.filter_jit
def _spread(
    model: Model, counts: Array, prior: Penalty, image: Array, status: Array, weights: Array
) -> Float[Array, ""]:
    dtype = working_dtype(counts, image)
    counts, weights = counts.astype(dtype), weights.astype(dtype)

    def region_mean(counts: Array) -> tuple[Float[Array, ""], Array]:
        # This confirms that the image is the maximum, which takes a few passes if it is.
        result = map_estimate(model, counts, prior, init=image)
        return (weights * result.image).sum() / weights.sum(), result.status

    gradient, own_status = jax.grad(region_mean, has_aux=True)(counts)
    terms = jnp.where(counts > 0, jnp.sqrt(counts) * gradient, 0)
    # float32 cannot square every unit of activity.
    largest = jnp.abs(terms).max(initial=0)
    spread = largest * jnp.linalg.norm(terms.ravel() / jnp.where(largest > 0, largest, 1))
    return jnp.where((status == Status.OK) & (own_status == Status.OK), spread, jnp.nan)
