"""The loss of photon pairs on their way out of the body."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxpet._checks import check_shape, is_sharded, is_traced
from jaxpet.operators import LinearOperator
from jaxpet.physics.maps import without_negatives
from jaxpet.physics.terms import Shape, Term
from jaxpet.projectors.bin_lines import BinProjector
from jaxpet.projectors.lines import LineProjector
from jaxpet.projectors.tof_nodes import TofNodes

# In 1/mm: denser than titanium, but under half of water's value in 1/cm.
_IMPLAUSIBLE_MU = 0.04
MU_REMEDY = "Attenuation is in 1/mm and at least 0: clip or repair the map."


class Attenuation(Term):
    """`attenuation_factors` as a term, which projects the map along the views in use."""

    operator: LinearOperator
    mu: Float[Array, "..."]

    @property
    def shape(self) -> Shape:
        return self.operator.out_shape

    def on_views(self, views: Int[Array, " view"]) -> Float[Array, "..."]:
        return jnp.exp(-self.operator.take_views(views).apply(self.mu))


def attenuation_factors(projector: LinearOperator, mu: ArrayLike) -> Float[Array, "..."]:
    """The share of pairs that survive along each line, `exp(-projector(mu))`.

    Args:
        projector: Gives line integrals in mm, without time of flight. The factors serve every bin of a line.
        mu: Attenuation at 511 keV in 1/mm; water has 0.0096.
    """
    if not isinstance(projector, LinearOperator):
        raise TypeError(
            f"`projector` is a {type(projector).__name__}, not an operator. "
            "Call `attenuation_factors(projector(geometry, grid), mu)`."
        )
    if any(map(_is_timed, jax.tree.leaves(projector, is_leaf=_is_timed))):
        raise ValueError(
            "`projector` has time of flight, but a pair is attenuated along its whole line. Use "
            "`projector(geometry.with_tof(None), grid)`, or `projector(events.without_tof(), grid)`."
        )
    check_shape("mu", mu, projector.in_shape)
    mu = without_negatives("mu", mu, MU_REMEDY)
    if not is_traced(mu) and not is_sharded(mu):
        _warn_of_wrong_unit(np.asarray(mu, np.float32))
    return jnp.exp(-projector(mu))


def _warn_of_wrong_unit(mu: Float[np.ndarray, "..."]) -> None:
    # Weighting by the values lets neither air nor a small implant decide.
    weighted, total = np.vdot(mu, mu), mu.sum()
    if weighted > _IMPLAUSIBLE_MU * total:
        warnings.warn(
            f"`mu` is typically {weighted / total:.3g}, but water has 0.0096 in 1/mm. "
            "If the map is in 1/cm, divide it by 10.",
            stacklevel=3,
        )


def _is_timed(part: Any) -> bool:
    if isinstance(part, LineProjector) and part.lines.has_centre:
        return True
    has_all_bins = isinstance(part, LineProjector | BinProjector) and part.kernels.all_bins is not None
    return has_all_bins or isinstance(part, TofNodes)
