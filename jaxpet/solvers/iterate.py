"""An image together with a scan, or with one subset of it, and all that follows from the two."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxpet._arithmetic import ratio
from jaxpet._control import summed
from jaxpet.models import Model
from jaxpet.models.likelihood import count_ratio
from jaxpet.models.placement import Index
from jaxpet.models.streaming import expecting
from jaxpet.physics.terms import Term, expanded
from jaxpet.solvers.inputs import zero_invalid
from jaxpet.solvers.result import count_unexplained

Image = Float[Array, "..."]
Scalar = Float[Array, ""]
Sum = TypeVar("Sum")

# A scan with more bins than this is projected in pieces. One of them takes 512 MiB in float32.
BINS_AT_ONCE = 2**27


class _Sums(NamedTuple):
    correction: Image
    log_likelihood: Scalar
    unexplained_bins: Int[Array, ""]


class Iterate:
    """An image along a run, as `record` sees it. Each property is computed once, and only if it is used.

    A method's step gets the iterate of one subset: the views `index::subsets` of the scan.
    """

    def __init__(
        self,
        model: Model,
        counts: Array | Term,
        image: Image,
        sensitivity: Image | None = None,
        *,
        index: Index = 0,
        subsets: int = 1,
    ) -> None:
        self._scan, self._known_sensitivity = (model, counts), sensitivity
        self.image, self.index, self.subsets = image, index, subsets
        most_views = max(1, BINS_AT_ONCE * model.views // max(1, math.prod(model.data_shape)))
        self._pieces = math.ceil(math.ceil(model.views / subsets) / most_views)

    @functools.cached_property
    def model(self) -> Model:
        """The model of these views."""
        return self.part_of(self._scan[0])

    @functools.cached_property
    def counts(self) -> Float[Array, "..."]:
        """Their counts."""
        model, counts = self._scan
        counts = expanded(counts) if self.subsets == 1 else model.subset_of(counts, self.index, self.subsets)
        return zero_invalid(counts, self.image.dtype)

    @functools.cached_property
    def sensitivity(self) -> Image:
        """The counts expected in them from a unit of activity in each voxel."""
        if self._known_sensitivity is not None:
            return self._known_sensitivity
        return self.total(lambda piece: piece.model.sensitivity(self.image.dtype))

    @functools.cached_property
    def trues(self) -> Float[Array, "..."]:
        """The expected counts without the background."""
        return self.model.project(self.image)

    @functools.cached_property
    def mean(self) -> Float[Array, "..."]:
        """The expected counts."""
        return self.trues + self.model.on_bins(self.model.background, self.image.dtype)

    @functools.cached_property
    def log_likelihood(self) -> Scalar:
        """That of the model, without the `unexplained_bins`."""
        if self._pieces > 1:
            return self._sums.log_likelihood
        return self.model.poisson_sum(jnp.where(self.mean <= 0, 0, self.counts), self.image, self.mean, None)

    @functools.cached_property
    def unexplained_bins(self) -> Int[Array, ""]:
        """How many bins hold counts although they expect none."""
        return self._sums.unexplained_bins if self._pieces > 1 else count_unexplained(self.counts, self.mean)

    @functools.cached_property
    def correction(self) -> Image:
        """`backproject(counts / mean)`. Less the sensitivity, it is the log-likelihood's gradient."""
        if self._pieces > 1:
            return self._sums.correction
        return self.model.backproject(count_ratio(self.counts, self.mean))

    @functools.cached_property
    def gain(self) -> Image:
        """What EM multiplies the image by; 1 where the sensitivity is 0."""
        return ratio(self.correction, self.sensitivity, 1)

    @functools.cached_property
    def next_image(self) -> Image:
        """The image after one more EM update."""
        return multiplied(self.image, self.gain)

    def part_of(self, model: Model) -> Any:
        """These views of any model of the same lines."""
        return model if self.subsets == 1 else model.subset(self.index, self.subsets)

    def with_model(self, model: Model) -> "Iterate":
        """The same views and image, with another model of those views."""
        other = Iterate(*self._scan, self.image, index=self.index, subsets=self.subsets)
        other.model, other._pieces = model, 1
        return other

    def total(self, term: Callable[["Iterate"], Sum]) -> Sum:
        """A sum over bins that `term` takes of an iterate, in pieces if there are too many for the memory."""
        if self._pieces <= 1:
            return term(self)
        count = self.subsets * self._pieces
        indices = self.index + self.subsets * jnp.arange(self._pieces, dtype=jnp.int32)

        def of_piece(place: Int[Array, ""]) -> Sum:
            scan = expecting(self._scan, self._scan[0], indices, place, count)
            return term(Iterate(*scan, self.image, index=indices[place], subsets=count))

        return summed(of_piece, self._pieces)

    @functools.cached_property
    def _sums(self) -> _Sums:
        # One sweep serves all three, and the compiler drops those that nothing reads.
        return self.total(lambda piece: _Sums(piece.correction, piece.log_likelihood, piece.unexplained_bins))


Record = Callable[[Iterate], PyTree[Array]]
Stop = Callable[[Iterate], Bool[Array, ""]]


def multiplied(image: Image, gain: Image) -> Image:
    """`image * gain`. The derivative by a voxel at 0 is a product of gains: its overflow must not spread."""
    return image * jnp.where(image > 0, gain, jax.lax.stop_gradient(gain))


def log_likelihood_of(iterate: Iterate) -> Scalar:
    """The default `record` of EM-ML."""
    return iterate.log_likelihood


def nothing(_: Any) -> None:
    """The `record` of a run whose history is not needed."""
