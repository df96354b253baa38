"""The model of a binned emission scan."""

import math

import equinox as eqx
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxpet._checks import as_float, check_nonnegative, check_shape, is_traced
from jaxpet.models.base import Model, checked_operator
from jaxpet.models.likelihood import log_likelihood
from jaxpet.models.poisson import check_key, sample_poisson
from jaxpet.operators import LinearOperator
from jaxpet.physics import terms
from jaxpet.physics.terms import PerBin, Term, checked


class EmissionModel(Model):
    """Poisson counts with mean `factors * operator(image) + background`.

    Args:
        operator: A projector, perhaps composed with a resolution model: `A @ GaussianBlur(...)`.
        factors: The product of attenuation factors, efficiencies and any calibration.
        background: Expected randoms and scatter, in counts.

    Factors and background broadcast to the operator's output, so they need no time-of-flight axis.
    Each is a number, an array or a compact `physics.Term`.
    """

    def __init__(self, operator: LinearOperator, factors: PerBin = 1.0, background: PerBin = 0.0) -> None:
        self.operator = checked_operator(operator)
        self.factors = checked("factors", factors, operator.out_shape)
        self.background = checked("background", background, operator.out_shape)

    def sensitivity(self, dtype: DTypeLike = jnp.float32) -> Float[Array, "..."]:
        return _sensitivity(self, dtype)

    def poisson_sum(self, counts: Array, image: Array, mean: Array, floor: Array | None) -> Float[Array, ""]:
        return log_likelihood(counts, mean, floor=floor)

    def total_background(self) -> Float[Array, ""]:
        # Unlike an array, a term has no padding.
        shape = self.data_shape if isinstance(self.background, Term) else self.operator.out_shape
        return terms.total(self.background, shape)

    def sample(self, key: PRNGKeyArray, image: ArrayLike) -> Float[Array, "..."]:
        """Draw the counts of one scan: whole numbers, in the image's float type."""
        check_key(key)
        check_nonnegative("image", image, "Activity must be finite and at least 0.")
        return sample_poisson(key, self.mean(image))

    def with_total_counts(
        self, total: ArrayLike, image: ArrayLike, background_fraction: float | None = None
    ) -> "EmissionModel":
        """Rescale the scan so that `image` is expected to give `total` counts, background included.

        Factors and background scale together, as with a longer or shorter scan. With `background_fraction`,
        that share of the total is background instead: of the present shape, or uniform if there is none.
        """
        check_shape("total", total, ())
        check_nonnegative("total", total, "Give the expected number of counts.")
        check_nonnegative("image", image, "Activity must be finite and at least 0.")
        trues, background, shape = self.project(image).sum(), self.total_background(), self.background
        total = jnp.asarray(total, trues.dtype)
        background = background.astype(trues.dtype)
        if not is_traced(trues) and trues == 0:
            raise ValueError("`image` gives no counts in this model. Put activity inside the field of view.")
        if background_fraction is None:
            factor_scale = background_scale = total / (trues + background)
        elif not is_traced(background_fraction) and not 0 <= background_fraction < 1:
            raise ValueError(
                f"`background_fraction` must be at least 0 and below 1, not {background_fraction}."
            )
        else:
            if not isinstance(shape, Term):
                shape = jnp.where(background > 0, shape, self.place(jnp.ones((), shape.dtype)))
            background = jnp.where(background > 0, background, float(math.prod(self.data_shape)))
            factor_scale = total * (1 - background_fraction) / trues
            background_scale = total * background_fraction / background
        scaled = terms.times(self.factors, factor_scale), terms.times(shape, background_scale)
        return eqx.tree_at(lambda model: (model.factors, model.background), self, scaled)


@eqx.filter_jit
def _sensitivity(model: Model, dtype: DTypeLike) -> Float[Array, "..."]:
    return model.operator.apply_adjoint_to_broadcast(as_float(model.on_bins(model.factors, dtype)))
