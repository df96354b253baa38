"""The model of a list of events (Parra and Barrett, IEEE Trans. Med. Imaging 17, 1998)."""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxpet._checks import all_nonnegative, as_float, check_nonnegative, check_shape
from jaxpet.models.base import Model, checked_operator, per_bin
from jaxpet.models.likelihood import floored
from jaxpet.operators import LinearOperator

# Below this share of the largest sensitivity, a voxel is only grazed and one event would make it huge.
_LEAST_SENSITIVITY = 1e-4


class ListModeModel(Model):
    """Events, each from a bin that expects `factors * operator(image) + background` counts.

    Solvers take `events.counts` as its counts. `listmode.model` builds one from a scanner's geometry.

    Args:
        operator: The projector of the events, perhaps composed with a resolution model.
        sensitivity: The counts expected from a unit of activity in each voxel, in all the bins that could
            have held an event. It includes the factors and the resolution model.
        factors: One number, or one for each event.
        background: Expected randoms and scatter in each event's bin; per mm for events with `tof_mm`.
        total_background: Expected randoms and scatter in all bins. It only shifts the log-likelihood.
        field_of_view: The voxels that the default start fills. By default those with more than 1e-4 of the
            largest sensitivity.

    Example:
        >>> model = ListModeModel(projector(events, grid), binned_model.sensitivity())
        >>> result = osem(model, events.counts, subsets=10)
    """

    sensitivity_image: Float[Array, "..."]
    background_counts: Float[Array, ""]
    inside: Bool[Array, "..."]

    def __init__(
        self,
        operator: LinearOperator,
        sensitivity: ArrayLike,
        factors: ArrayLike = 1.0,
        background: ArrayLike = 0.0,
        *,
        total_background: ArrayLike = 0.0,
        field_of_view: ArrayLike | None = None,
    ) -> None:
        self.operator = checked_operator(operator)
        if len(operator.out_shape) != 1:
            raise ValueError(
                f"`operator` gives shape {operator.out_shape}, not one value for each event. Give the events "
                "their `tof_bin`, or use `EmissionModel` for binned counts."
            )
        self.factors = per_bin("factors", factors, operator.out_shape)
        self.background = per_bin("background", background, operator.out_shape)
        self.background_counts = per_bin("total_background", total_background, ())
        check_shape("sensitivity", sensitivity, operator.in_shape)
        check_nonnegative("sensitivity", sensitivity, "Back project the factors of all detector pairs.")
        self.sensitivity_image = image = as_float(sensitivity)
        if field_of_view is None:
            field_of_view = operator.field_of_view() & (image > _LEAST_SENSITIVITY * image.max())
        self.inside = per_bin("field_of_view", field_of_view, operator.in_shape) > 0

    def sensitivity(self, dtype: jnp.dtype | type = np.float32) -> Float[Array, "..."]:
        return self.sensitivity_image.astype(dtype)

    def log_likelihood(
        self, counts: ArrayLike, image: ArrayLike, mean: Float[Array, "..."] | None = None
    ) -> Float[Array, ""]:
        """`sum(counts log(mean)) - sensitivity . image - total_background`, without events of mean 0.

        A list has no perfect fit to count from, so this is as large as the list is long, and float32 resolves
        about 1e-7 of that. `stopping.duality_gap` does not depend on it.
        """
        counts = self.placed_counts(counts)
        mean = self.mean(image) if mean is None else mean
        logs = jnp.asarray(counts).astype(mean.dtype) * jnp.log(floored(mean))
        trues = self.sensitivity(mean.dtype) * jnp.asarray(image).astype(mean.dtype)
        return logs.sum() - trues.sum() - self.background_counts.astype(mean.dtype)

    def total_background(self) -> Float[Array, ""]:
        return self.background_counts

    def field_of_view(self) -> Bool[Array, "..."]:
        return self.inside

    def is_valid(self) -> Bool[Array, ""]:
        return super().is_valid() & all_nonnegative(self.sensitivity_image, self.background_counts)

    def subset(self, index: int | Int[Array, ""], count: int) -> Self:
        """The events `index::count` in the operator's own order, as a scan `count` times shorter.

        That order groups similar lines, so each subset is a stratified sample and stays fast to project.
        """
        return eqx.tree_at(
            lambda model: (model.sensitivity_image, model.background_counts),
            super().subset(index, count),
            (self.sensitivity_image / count, self.background_counts / count),
        )

    def _subset_views(
        self, index: int | Int[Array, ""], count: int
    ) -> tuple[Int[Array, " view"], Bool[Array, " view"]]:
        ranks, exists = super()._subset_views(index, count)
        return self.operator.view_at(ranks), exists
