"""Rules that end a run: `mlem(model, counts, iterations=cap, stop=rule)`.

Their thresholds are arrays, so a new one does not recompile, and each replicate may have its own.
"""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxpet._checks import check_nonnegative
from jaxpet._module import Module
from jaxpet.models import EmissionModel
from jaxpet.models.likelihood import count_ratio
from jaxpet.solvers.iterate import Iterate

__all__ = ["DevianceTarget", "DualityGap", "duality_gap"]


def duality_gap(iterate: Iterate) -> Float[Array, ""]:
    """An upper bound on how far the deviance lies above the least possible, at no extra projection.

    With gains `g`, total counts `Y`, `R = sum(y r / mean)` and `c = max(max g, R / Y)`, weak duality gives

        deviance - least deviance <= 2 (Y log c + s.x - Y + R / c)

    for any image `x`. The least is over images in the field of view, and wherever else `x` is positive.
    Counts that `x` cannot explain are left out. A rounding allowance keeps it above 5e-7 Y in float32.
    """

    def totals(part: Iterate) -> tuple[Array, Array]:
        background = part.model.on_bins(part.model.background, part.image.dtype)
        explained = jnp.where(part.mean > 0, part.counts, 0)
        return explained.sum(), (count_ratio(part.counts, part.mean) * background).sum()

    model, image, (total, from_background) = iterate.model, iterate.image, iterate.total(totals)
    # EM never fills a voxel outside the field of view, so its gain may stay above 1 for ever.
    free = (jnp.broadcast_to(model.field_of_view(), image.shape) | (image > 0)) & (iterate.sensitivity > 0)
    c = jnp.maximum(jnp.where(free, iterate.gain, 0).max(), from_background / jnp.where(total > 0, total, 1))
    c = jnp.where(c > 0, c, 1)
    # Y = s.(x g) + R turns the differences of large totals into sums of small terms.
    expected = iterate.sensitivity * image
    gap = total * jnp.log(c) + (expected * (1 - iterate.gain)).sum() + from_background * (1 - c) / c
    rounding = jnp.finfo(image.dtype).eps * (total + expected.sum() + 4 * jnp.abs(gap))
    return 2 * (jnp.maximum(gap, 0) + rounding)


class DualityGap(Module):
    """Stop once the deviance is proved to lie within `tolerance` of the least possible.

    This certifies the optimisation, not the image: on noisy data the best image comes far earlier.
    """

    tolerance: Float[Array, ""]

    def __init__(self, tolerance: ArrayLike) -> None:
        self.tolerance = _threshold("tolerance", tolerance)

    def __call__(self, iterate: Iterate) -> Bool[Array, ""]:
        return duality_gap(iterate) <= self.tolerance


class DevianceTarget(Module):
    """Stop at the first image whose deviance is at most `target`: the discrepancy principle.

    The true image's deviance is about 1 for each bin that expects a count or more, and less for emptier bins.
    """

    target: Float[Array, ""]

    def __init__(self, target: ArrayLike) -> None:
        self.target = _threshold("target", target)

    def __call__(self, iterate: Iterate) -> Bool[Array, ""]:
        if not isinstance(iterate.model, EmissionModel):
            raise TypeError(
                f"A deviance needs binned counts, which a {type(iterate.model).__name__} does not have. "
                "Use `DualityGap`, or an `EmissionModel`."
            )
        return -2 * iterate.log_likelihood <= self.target


def _threshold(name: str, value: ArrayLike) -> Float[Array, ""]:
    if jnp.shape(value):
        raise ValueError(f"`{name}` must be one number. Build the rule inside `jax.vmap` for a batch.")
    check_nonnegative(name, value, "Give a finite deviance of at least 0.")
    return jnp.asarray(value, jnp.result_type(float))
