"""The quantities in EM-ML's convergence theory, measured at one iterate.

Gregor, Olesen and Thomason, "On Convergence of the EM-ML Algorithm for PET Reconstruction", University of
Tennessee report UT-CS-07-605, 2007.
"""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jax.scipy.special import xlogy
from jaxtyping import Array, ArrayLike, Float

from jaxpet._checks import as_float, check_nonnegative, check_shape
from jaxpet._module import Module
from jaxpet.models import Model
from jaxpet.models.likelihood import kl_terms
from jaxpet.models.padding import padded
from jaxpet.solvers import Iterate, Reconstruction
from jaxpet.solvers.inputs import checked_counts, working_dtype, zero_invalid
from jaxpet.solvers.problem import start_image
from jaxpet.solvers.stopping import duality_gap


class ConvergenceTerms(NamedTuple):
    """What the theory says of an iterate `x`, whose update is `x'`, and an ML image `x*`. All are in counts.

    `KLs` is `discrimination` weighted by the sensitivity `s`.

    Attributes:
        misfit: `K(x)`, minus the log-likelihood. For binned counts it is half the deviance.
        excess: `K(x) - K(x*)`.
        excess_bound: What `excess` cannot exceed, known without `x*`: half the duality gap.
        distance: `KLs(x*, x)`.
        step: `KLs(x', x)`.
        step_norm: `sum(s |x' - x|)`.
        pinsker_constant: `2/3 s.x' + 4/3 s.x`, the `C` in `step_norm**2 <= C * step`.
        trues: `s.x`, the counts expected from the image.
    """

    misfit: Float[Array, "..."]
    excess: Float[Array, "..."]
    excess_bound: Float[Array, "..."]
    distance: Float[Array, "..."]
    step: Float[Array, "..."]
    step_norm: Float[Array, "..."]
    pinsker_constant: Float[Array, "..."]
    trues: Float[Array, "..."]

    @property
    def squared_step(self) -> Float[Array, "..."]:
        """`step_norm**2 / pinsker_constant`, which `step` bounds."""
        return self.step_norm**2 / jnp.where(self.pinsker_constant > 0, self.pinsker_constant, 1)


class ConvergenceRecorder(Module):
    """A `record` for `mlem` that gives `ConvergenceTerms`, at no extra projection.

    An ML image is only ever known roughly. So `x*` is the EM update of `reference`, and `K(x*)` is the misfit
    of `reference`: for that pair, Proposition 3 and its corollaries hold exactly, converged or not.

    Args:
        model: As for `mlem`.
        counts: As for `mlem`.
        reference: An ML image, or the result of a much longer run.

    Attributes:
        image: `x*`.
        misfit: `K(x*)`.
        uncertainty: The most by which `misfit` can exceed the least possible, and so understate each excess.

    Example:
        >>> record = ConvergenceRecorder(model, counts, mlem(model, counts, iterations=2000))
        >>> mlem(model, counts, iterations=200, record=record).history.excess
    """

    image: Float[Array, "..."]
    misfit: Float[Array, ""]
    uncertainty: Float[Array, ""]

    def __init__(self, model: Model, counts: ArrayLike, reference: ArrayLike | Reconstruction) -> None:
        model, counts = padded(model, checked_counts(model, counts))
        image = reference.image if isinstance(reference, Reconstruction) else reference
        check_shape("reference", image, model.operator.in_shape)
        check_nonnegative("reference", image, "Pass an ML image, such as the result of a long `mlem` run.")
        self.image, self.misfit, self.uncertainty = _stand_in(model, counts, as_float(image))

    def __call__(self, iterate: Iterate) -> ConvergenceTerms:
        sensitivity, image, update = iterate.sensitivity, iterate.image, iterate.next_image
        misfit, trues = -iterate.log_likelihood, (sensitivity * image).sum()
        # A voxel that has underflowed to 0 is not infinitely far from a reference that left a trace in it.
        positive = jnp.maximum(image, jnp.finfo(image.dtype).tiny)
        return ConvergenceTerms(
            misfit=misfit,
            excess=misfit - self.misfit.astype(image.dtype),
            excess_bound=duality_gap(iterate) / 2,
            distance=discrimination(self.image.astype(image.dtype), positive, sensitivity),
            step=discrimination(update, image, sensitivity),
            step_norm=(sensitivity * jnp.abs(update - image)).sum(),
            pinsker_constant=2 / 3 * (sensitivity * update).sum() + 4 / 3 * trues,
            trues=trues,
        )


def discrimination(a: ArrayLike, b: ArrayLike, weights: ArrayLike = 1.0) -> Float[Array, ""]:
    """Kullback's discrimination `sum(weights * (a log(a / b) - a + b))`: at least 0, whatever the totals."""
    a, b = as_float(a), as_float(b)
    check_shape("b", b, a.shape)
    for name, values in (("a", a), ("b", b), ("weights", weights)):
        check_nonnegative(name, values, "A discrimination compares finite values of at least 0.")
    weights = jnp.broadcast_to(weights, a.shape)
    # EM drives voxels towards 0 without limit, until `a / b` leaves the range of a float.
    moderate = (a > 1e-30 * b) & (b > 1e-30 * a)
    terms = jnp.where(moderate, kl_terms(a, b), xlogy(a, a) - xlogy(a, b) - a + b)
    return (weights * jnp.where(weights > 0, terms, 0)).sum()


def first_iterate(model: Model, counts: Array, init: Float[Array, "..."] | None) -> Iterate:
    """The iterate that `mlem` starts from, which its history leaves out."""
    dtype = working_dtype(counts, init)
    sensitivity = model.sensitivity(dtype)
    image = start_image(model, counts, sensitivity, init)
    return Iterate(model, zero_invalid(counts, dtype), image, sensitivity)


@eqx.filter_jit
def _stand_in(model: Model, counts: Array, reference: Float[Array, "..."]) -> tuple[Array, Array, Array]:
    iterate = first_iterate(model, counts, reference)
    return iterate.next_image, -iterate.log_likelihood, duality_gap(iterate) / 2
