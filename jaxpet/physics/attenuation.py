"""The loss of photon pairs on their way out of the body."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxpet._checks import check_nonnegative, check_shape
from jaxpet.operators import LinearOperator


def attenuation_factors(projector: LinearOperator, mu: ArrayLike) -> Float[Array, "..."]:
    """The share of pairs that survive along each line, `exp(-projector(mu))`.

    Args:
        projector: Gives line integrals in mm.
        mu: Attenuation at 511 keV in 1/mm; water has 0.0096.
    """
    check_shape("mu", mu, projector.in_shape)
    check_nonnegative("mu", mu, "Attenuation is in 1/mm and at least 0: clip or repair the map.")
    return jnp.exp(-projector(mu))
