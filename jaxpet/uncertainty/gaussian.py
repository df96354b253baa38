"""The posterior expected misfit `sum((M - y)^2) / sigma^2` in the three examples of Gelman's section 6."""

import jax.numpy as jnp
from jax.scipy.special import erfcx
from jaxtyping import Array, ArrayLike, Float

from jaxpet._checks import as_float, check_shape, is_traced, positive_number, whole_number


def misfit_of_identity(data: ArrayLike, sigma: ArrayLike) -> Float[Array, ""]:
    """Each mean is a voxel of its own. The misfit tends to the number of bins as the data grow."""
    return _truncated_square(_standardised(data, sigma)).sum()


def misfit_of_equal_means(data: ArrayLike, sigma: ArrayLike) -> Float[Array, ""]:
    """All means are one positive number. Far from 0, the misfit averages `1 + (n - 1)` over data sets."""
    z = _standardised(data, sigma)
    return _truncated_square(z.mean() * z.size**0.5) + ((z - z.mean()) ** 2).sum()


def misfit_in_cone(
    data: ArrayLike, sigma: ArrayLike, posterior_mean: ArrayLike, rank: int
) -> Float[Array, ""]:
    """The means lie in any cone of dimension `rank`: `rank + y . (y - E[M | y]) / sigma^2`.

    This holds the other two examples. Subtract any background from both arrays first.
    """
    z = _standardised(data, sigma)
    check_shape("posterior_mean", posterior_mean, z.shape)
    return whole_number("rank", rank) + (z * (z - as_float(posterior_mean) / sigma)).sum()


def _standardised(data: ArrayLike, sigma: ArrayLike) -> Float[Array, "..."]:
    check_shape("sigma", sigma, ())
    if not is_traced(sigma):
        positive_number("sigma", sigma)
    return as_float(data) / sigma


def _truncated_square(z: Float[Array, "..."]) -> Float[Array, "..."]:
    """`E[(M - z)^2] = 1 - z pdf(z) / cdf(z)` for a unit normal M about z, given M > 0."""
    return 1 - z * (2 / jnp.pi) ** 0.5 / erfcx(-jnp.minimum(z, 12) / 2**0.5)
