"""What a method is given, and what it must provide."""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxpet._arithmetic import ratio
from jaxpet._control import scan
from jaxpet._module import Module
from jaxpet.models import Model
from jaxpet.models.streaming import expecting
from jaxpet.physics.terms import Term
from jaxpet.priors import Prior
from jaxpet.solvers.inputs import inputs_are_valid, zero_invalid
from jaxpet.solvers.iterate import Image, Iterate, Scalar
from jaxpet.solvers.subsets import checked_subsets, most_subsets, safe_subsets, total_counts

Count = Int[Array, ""]

# As a share of the level. A voxel that reached 0 during a run could hide a line's counts for good.
_FLOOR = 1e-9
# The least reach as a share of the level, and what each share of background in the counts adds to it.
_LEAST_REACH, _BACKGROUND_REACH = 0.05, 1.5
# The prior's Hessian reaches twice its diagonal, and momentum is stable for steps up to 4/3 of its inverse.
_CURVATURE_WEIGHT = 1.5


class Survey(NamedTuple):
    """What is worked out once from the model and the counts.

    Attributes:
        sensitivities: Those of the subsets, or one if they are all alike.
        level: The uniform activity that would account for all counts. It sets every scale.
    """

    sensitivities: Float[Array, "subset ..."]
    sensitivity: Image
    total_counts: Scalar
    total_background: Scalar
    level: Scalar
    safe_subsets: Count
    valid: Bool[Array, ""]


class Problem(Module):
    """Maximise `log-likelihood - prior` over images of at least 0. Unseen voxels are reported as 0.

    Attributes:
        subsets: How many subsets a pass visits.
        is_warm: Whether the caller gave the start image.
    """

    model: Model
    counts: Array | Term
    prior: Prior | None
    survey: Survey
    subsets: int = eqx.field(static=True)
    is_warm: bool = eqx.field(static=True)

    @property
    def sensitivity(self) -> Image:
        return self.survey.sensitivity

    @property
    def level(self) -> Scalar:
        return self.survey.level

    @property
    def relaxation(self) -> Scalar:
        """Up to 1: a factor on each subset's step, which makes a pass as gentle as one of `safe_subsets`."""
        return self.survey.safe_subsets.astype(self.level.dtype) / self.subsets

    def at(self, image: Image) -> Iterate:
        """The image with all the data."""
        return Iterate(self.model, self.counts, image, self.sensitivity)

    def subset_at(self, image: Image, order: Int[Array, " subset"], place: Count) -> Iterate:
        """The image with the subset at this place of a pass."""
        data, index = (
            expecting((self.model, self.counts), self.model, order, place, self.subsets),
            order[place],
        )
        sensitivity = jnp.take(self.survey.sensitivities, index, axis=0, mode="clip")
        return Iterate(*data, image, sensitivity, index=index, subsets=self.subsets)

    def penalty(self, image: Image) -> Scalar:
        return jnp.zeros((), image.dtype) if self.prior is None else self.prior(image)

    def penalty_gradient(self, image: Image) -> Image:
        return jnp.zeros_like(image) if self.prior is None else self.prior.gradient(image)

    def gradient(self, iterate: Iterate) -> Image:
        """The objective's gradient; from a subset, an estimate of it."""
        of_data = iterate.subsets * (iterate.correction - iterate.sensitivity)
        return of_data - self.penalty_gradient(iterate.image)

    def feasible(self, image: Image) -> Image:
        """The nearest image that an additive method may visit."""
        return jnp.maximum(image, _FLOOR * self.level)

    def reported(self, image: Image) -> Image:
        """The image with 0 where no line passes, and with a prior in place of the floor of `feasible`."""
        is_empty = self.sensitivity <= 0
        if self.prior is not None:
            is_empty |= (image >= 0) & (image <= 2 * _FLOOR * self.level)
        return jnp.where(is_empty, 0, image)

    def reach(self, image: Image) -> Image:
        """What takes the image's place in EM's step `x / s`, so that a voxel can reach 0 and leave it.

        A background hides the curvature of empty lines, and so allows longer steps there.
        """
        share = self.survey.total_background / jnp.maximum(self.survey.total_counts, 1)
        return image + self.level * (_LEAST_REACH + _BACKGROUND_REACH * jnp.minimum(share, 1))

    def preconditioner(self, image: Image, sensitivity: Image | None = None) -> Image:
        """1 over the sum of two curvatures: the likelihood's, `sensitivity / reach`, and the prior's."""
        reach, sensitivity = self.reach(image), self.sensitivity if sensitivity is None else sensitivity
        curvature = 0 if self.prior is None else self.prior.curvature(image)
        return ratio(reach, sensitivity + _CURVATURE_WEIGHT * reach * curvature)


@eqx.filter_jit
def survey(model: Model, counts: Array | Term, subsets: int, dtype: Any) -> Survey:
    blank, order = jnp.zeros(model.operator.in_shape, dtype), jnp.arange(subsets, dtype=jnp.int32)

    def of_subset(_: None, index: Count) -> tuple[None, Image]:
        part = expecting(model, model, order, index, subsets)
        return None, Iterate(part, counts, blank, index=index, subsets=subsets).sensitivity

    if model.placement.is_list:
        whole = model.sensitivity(dtype)
        parts = whole[None] / subsets
    else:
        parts = scan(of_subset, None, subsets)[1]
        whole = parts.sum(axis=0)
    total = total_counts(counts, dtype)
    level = uniform_image(model, jnp.where(total > 0, total, 1), whole).max()
    valid = inputs_are_valid(model, None if isinstance(counts, Term) else counts) & jnp.isfinite(whole).all()
    background, safe = model.total_background().astype(dtype), safe_subsets(model, counts, subsets, parts)
    return Survey(parts, whole, total, background, level, safe, valid)


def uniform_image(model: Model, total: Scalar, sensitivity: Image) -> Image:
    """A uniform field of view that accounts for `total` counts, and 0 where no line passes."""
    inside = jnp.broadcast_to(model.field_of_view(), sensitivity.shape) & (sensitivity > 0)
    return jnp.where(inside, ratio(total, jnp.where(inside, sensitivity, 0).sum()), 0)


def start_image(model: Model, counts: Array | Term, sensitivity: Image, init: Image | None) -> Image:
    """`init`, or the `uniform_image` of the counts; either way 0 where no line passes."""
    if init is None:
        return uniform_image(model, total_counts(counts, sensitivity.dtype), sensitivity)
    # EM never leaves 0, so nothing is differentiated by a voxel that starts there.
    return jnp.where((sensitivity > 0) & (init > 0), zero_invalid(init, sensitivity.dtype), 0)


class Fit(NamedTuple):
    """What a pass saw of the objective, at no extra projection.

    Attributes:
        objective: Its value, added up over the subsets as the pass reached them.
        opening: Its value at the image that the pass began with, judged from the first subset.
    """

    objective: Scalar
    opening: Scalar
    unexplained_bins: Count


class Method(Module):
    """An iterative algorithm, as its steps. `solve` and `map_estimate` supply everything else.

    Its state is the image, or a named tuple of arrays with a field `image`. Only `subset_step` is required.

    Attributes:
        subsets: How many subsets a pass visits. By default as many as the views allow, up to 24.
    """

    subsets: int | None = eqx.field(static=True, default=None, kw_only=True)

    # Whether it multiplies the image, and so can never leave a start of 0.
    is_multiplicative: ClassVar[bool] = False
    # Whether a result must keep more than the image for a run to go on.
    keeps_state: ClassVar[bool] = True
    # Passes between two measurements of the residual, each of which costs a pass.
    check_interval: ClassVar[int] = 8

    def init(self, problem: Problem, image: Image) -> Any:
        """The state before the first pass."""
        return image

    @abc.abstractmethod
    def subset_step(self, problem: Problem, state: Any, subset: Iterate, number: Count) -> Any:
        """The state after a step with one subset. `number` counts passes from 0, across resumes."""

    def begin_pass(self, problem: Problem, state: Any, number: Count) -> Any:
        """The state for the first step of a pass."""
        return state

    def end_pass(self, problem: Problem, state: Any, fit: Fit, number: Count) -> Any:
        """The state after all subsets have had their step."""
        return state

    def count(self, model: Model) -> int:
        return most_subsets(model) if self.subsets is None else checked_subsets(model, self.subsets)

    def order(self, count: int, number: Count) -> Int[Array, " subset"]:
        """The subsets in the order of this pass. It begins with subset 0, so that passes can be compared."""
        return jnp.arange(count, dtype=jnp.int32)

    def image(self, state: Any) -> Image:
        return state if isinstance(state, jax.Array) else state.image

    def probe(self, problem: Problem, state: Any) -> Image:
        """The image at which the next subset is evaluated."""
        return self.image(state)

    def adjusted(self, state: Any, iterate: Iterate) -> Iterate:
        """For a method that also estimates a part of the model: the iterate with that estimate in place."""
        return iterate

    def own_fit(self, state: Any) -> Fit | None:
        """For a method that evaluates the objective itself: what it saw in the last pass."""
        return None

    def own_gradient(self, state: Any) -> tuple[Bool[Array, ""], Image] | None:
        """For a method that takes full gradients: whether the last pass took one at the image, and that."""
        return None

    def restarted(self, fresh: Any, earlier: Any) -> Any:
        """The state to start from after a run on other data, or with another model or prior."""
        return fresh
