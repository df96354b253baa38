"""The model of a list of events (Parra and Barrett, IEEE Trans. Med. Imaging 17, 1998)."""

from typing import Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxpet._checks import all_nonnegative, as_float, check_nonnegative, check_shape
from jaxpet.models.base import Model, checked_operator
from jaxpet.models.likelihood import magnitude, raised_to_floor
from jaxpet.models.placement import Index, Placement
from jaxpet.operators import LinearOperator
from jaxpet.physics.terms import checked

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
        self.factors = checked("factors", factors, operator.out_shape)
        self.background = checked("background", background, operator.out_shape)
        self.placement = Placement(is_list=True)
        self.background_counts = checked("total_background", total_background, ())
        check_shape("sensitivity", sensitivity, operator.in_shape)
        check_nonnegative("sensitivity", sensitivity, "Back project the factors of all detector pairs.")
        self.sensitivity_image = image = as_float(sensitivity)
        if field_of_view is None:
            field_of_view = operator.field_of_view() & (image > _LEAST_SENSITIVITY * image.max())
        self.inside = checked("field_of_view", field_of_view, operator.in_shape) > 0

    def sensitivity(self, dtype: DTypeLike = np.float32) -> Float[Array, "..."]:
        return self.sensitivity_image.astype(dtype)

    def poisson_sum(self, counts: Array, image: Array, mean: Array, floor: Array | None) -> Float[Array, ""]:
        """`sum(counts log(mean)) - sensitivity . |image| - total_background`.

        A list has no perfect fit to count from, so this is as large as the list is long, and float32 resolves
        about 1e-7 of that. It lacks the empty bins too, where a negative voxel would otherwise gain.
        """
        counts = counts.astype(mean.dtype)
        least, penalty = raised_to_floor(counts, mean, floor)
        logs = counts * jnp.log(least) - penalty
        trues = self.sensitivity(mean.dtype) * magnitude(image.astype(mean.dtype))
        return logs.sum() - trues.sum() - self.background_counts.astype(mean.dtype)

    def total_background(self) -> Float[Array, ""]:
        return self.background_counts

    def field_of_view(self) -> Bool[Array, "..."]:
        return self.inside

    def is_valid(self) -> Bool[Array, ""]:
        return super().is_valid() & all_nonnegative(self.sensitivity_image, self.background_counts)

    def subset(self, index: Index, count: int) -> Self:
        """The events `index::count` in the operator's own order, as a scan `count` times shorter."""
        return eqx.tree_at(
            lambda model: (model.sensitivity_image, model.background_counts),
            super().subset(index, count),
            (self.sensitivity_image / count, self.background_counts / count),
        )
