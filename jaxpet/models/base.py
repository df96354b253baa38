"""What a solver may ask of a model."""

import abc
import copy
from typing import Any, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxpet._checks import all_nonnegative, as_float, check_nonnegative, check_shape
from jaxpet._control import any_replicate
from jaxpet._module import Module
from jaxpet.models.likelihood import checked_floor
from jaxpet.models.placement import Index, Placement, with_rank
from jaxpet.operators import LinearOperator
from jaxpet.physics.terms import PerBin, Term


class Model(Module):
    """Expected counts `factors * operator(image) + background`. It holds no counts.

    `placement` says where values for each bin lie: on one device, or as `shard` or `stream` has arranged.
    """

    operator: LinearOperator
    factors: Float[Array, "..."] | Term
    background: Float[Array, "..."] | Term
    placement: Placement = eqx.field(static=True, default=Placement(), kw_only=True, repr=False)

    def mean(self, image: ArrayLike) -> Float[Array, "..."]:
        """The expected counts."""
        trues = self.project(image)
        return trues + self.on_bins(self.background, trues.dtype)

    def project(self, image: ArrayLike) -> Float[Array, "..."]:
        """The expected counts without the background: the model's linear part."""
        check_shape("image", image, self.operator.in_shape)
        projection = self.operator(image)
        return self.on_bins(self.factors, projection.dtype) * projection

    def backproject(self, values: ArrayLike) -> Float[Array, "..."]:
        """The adjoint of `project`."""
        check_shape("values", values, self.operator.out_shape)
        values = as_float(values)
        return self.operator.T(self.on_bins(self.factors, values.dtype) * values)

    @abc.abstractmethod
    def sensitivity(self, dtype: DTypeLike = np.float32) -> Float[Array, "..."]:
        """The expected counts from a unit of activity in each voxel."""

    def log_likelihood(
        self,
        counts: ArrayLike,
        image: ArrayLike,
        mean: Float[Array, "..."] | None = None,
        *,
        floor: ArrayLike | None = None,
    ) -> Float[Array, ""]:
        """The log-likelihood of an image, without the bins whose counts no image could explain.

        It is NaN if the image holds one, and -inf if the image expects nothing of a bin that has counts.
        `floor` keeps it finite for training, as in `deviance`. Passing the `mean` saves the projection.
        """
        check_shape("image", image, self.operator.in_shape)
        check_nonnegative("counts", counts, "Poisson counts are finite and at least 0: pass the raw prompts.")
        return _log_likelihood(self, self.placed_counts(counts), as_float(image), mean, checked_floor(floor))

    def poisson_sum(self, counts: Array, image: Array, mean: Array, floor: Array | None) -> Float[Array, ""]:
        """The log-likelihood of placed counts, with no bin left out. Define this or `log_likelihood`."""
        return self.log_likelihood(counts, image, mean)

    @abc.abstractmethod
    def total_background(self) -> Float[Array, ""]:
        """The expected counts from an empty image."""

    def field_of_view(self) -> Bool[Array, "..."]:
        """Where an image can be reconstructed. It broadcasts to the image's shape."""
        return self.operator.field_of_view()

    def is_valid(self) -> Bool[Array, ""]:
        """Whether the values are usable. Construction cannot check traced ones."""
        terms = (self.factors, self.background)
        return jnp.stack([t.is_valid() if isinstance(t, Term) else all_nonnegative(t) for t in terms]).all()

    @property
    def views(self) -> int:
        """The length of the data axis that subsets split."""
        return self.placement.views(self.operator)

    @property
    def data_shape(self) -> tuple[int, ...]:
        """The shape of the counts as they were measured."""
        return self.placement.data_shape(self.operator)

    def place(self, data: Any) -> Array:
        """Counts, or other values for each bin, in the operator's layout. Only `shard` makes that differ."""
        return self.placement.place(self.operator, data)

    def placed_counts(self, counts: ArrayLike, name: str = "counts") -> Array:
        """`place`, for an array that must have a value for each bin."""
        is_placed = hasattr(counts, "shape") and np.shape(counts) == self.operator.out_shape
        check_shape(name, counts, self.operator.out_shape if is_placed else self.data_shape)
        return self.place(counts)

    def collect(self, data: Array) -> Array:
        """The inverse of `place`."""
        return self.placement.collect(self.operator, data)

    def on_bins(self, values: Array | Term, dtype: DTypeLike) -> Array:
        """Factors or a background as an array that broadcasts to the operator's output."""
        values = self.place(values.expanded()) if isinstance(values, Term) else values
        return with_rank(values, len(self.operator.out_shape)).astype(dtype)

    def subset(self, index: Index, count: int) -> Self:
        """The model of views `index::count`, where `index` may be traced.

        All subsets have one shape: a shorter one ends with a view that expects no counts.
        """
        operator = self.placement.subset(self.operator, index, count)
        terms = (self.subset_of(self.factors, index, count), self.subset_of(self.background, index, count))
        return self.placed(self.placement, operator, *terms)

    def subset_of(self, data: PerBin, index: Index, count: int) -> Array:
        """The part of counts, or of anything that broadcasts to them, that matches `subset(index, count)`."""
        return self.placement.subset_of(self.operator, data, index, count)

    def placed(
        self, placement: Placement, operator: LinearOperator, factors: PerBin, background: PerBin
    ) -> Self:
        """A copy with other parts, which are not checked."""
        other = copy.copy(self)
        vars(other).update(placement=placement, operator=operator, factors=factors, background=background)
        return other


AnyModel = TypeVar("AnyModel", bound=Model)


@eqx.filter_jit
def _log_likelihood(
    model: Model, counts: Array, image: Array, mean: Array | None, floor: Array | None
) -> Array:
    mean = model.mean(image) if mean is None else mean
    unexplained = (counts > 0) & (mean <= 0)
    # A bin that a full image leaves empty is dead. Finding those costs a projection, which few calls need.
    dead = jax.lax.cond(
        any_replicate(unexplained.any()),
        lambda: unexplained & (model.mean(jnp.ones_like(image)) <= 0),
        lambda: unexplained,
    )
    total = model.poisson_sum(jnp.where(dead, 0, counts), image, mean, floor)
    return jnp.where(jnp.isnan(image).any(), jnp.nan, total)


def check_model(model: Model) -> None:
    if not isinstance(model, Model):
        raise TypeError(f"`model` is a {type(model).__name__}, not a model. Use `EmissionModel(operator)`.")


def check_is_whole(model: Model) -> None:
    check_model(model)
    if type(model.placement) is not Placement:
        done = type(model.placement).__name__.lower()
        raise ValueError(f"`model` is {done} already. Give the model that it was made from.")


def checked_operator(operator: LinearOperator) -> LinearOperator:
    if not isinstance(operator, LinearOperator):
        raise TypeError(
            f"`operator` is a {type(operator).__name__}, not an operator. "
            "Use `projector(geometry, grid)` or `MatrixOperator(matrix)`."
        )
    return operator
