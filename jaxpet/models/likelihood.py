"""How well expected counts explain Poisson counts."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from jaxpet._checks import as_array, as_float, check_nonnegative, check_shape, is_traced, positive_number

# Expected counts have no unit, so this floor does not depend on the operator's scale.
# Its square is still a normal float32, which keeps second derivatives finite.
_SMALLEST_MEAN = 1e-15


def floored(mean: Float[Array, "..."]) -> Float[Array, "..."]:
    """Expected counts that are safe to divide by, or to take the logarithm of."""
    return jnp.where(mean > 0, jnp.maximum(mean, _SMALLEST_MEAN), 1)


def count_ratio(counts: Float[Array, "..."], mean: Float[Array, "..."]) -> Float[Array, "..."]:
    """`counts / mean`, and 0 where nothing is expected."""
    return jnp.where(mean > 0, counts / floored(mean), 0)


def kl_terms(a: Float[Array, "..."], b: Float[Array, "..."]) -> Float[Array, "..."]:
    """`a log(a / b) - a + b` for `a >= 0` and `b > 0`, without cancellation where the two are close."""
    a_or_b = jnp.where(a > 0, a, b)
    v = (a_or_b - b) / (a_or_b + b)
    # log(a / b) = 2 atanh(v), whose first term cancels against b - a.
    series = v * (a_or_b - b) + 2 * a_or_b * v**3 * sum(v ** (2 * k) / (2 * k + 3) for k in range(7))
    direct = a_or_b * _log_ratio(a_or_b, b) - a_or_b + b
    return jnp.where(a > 0, jnp.where(jnp.abs(v) < 0.1, series, direct), b)


def _log_ratio(a: Float[Array, "..."], b: Float[Array, "..."]) -> Float[Array, "..."]:
    """`log(a / b)`, even where the ratio is no float. `log(a) - log(b)` would lose digits everywhere."""
    bits = jnp.finfo(jnp.result_type(a, b)).maxexp // 2
    up, down, shift = 2.0**bits, 2.0**-bits, 2 * bits * math.log(2)
    is_huge, is_tiny = a * down > b, b * down > a
    scaled_a = a * jnp.where(is_huge, down, jnp.where(is_tiny, up, 1.0))
    scaled_b = b * jnp.where(is_huge, up, jnp.where(is_tiny, down, 1.0))
    return jnp.log(scaled_a / scaled_b) + jnp.where(is_huge, shift, jnp.where(is_tiny, -shift, 0.0))


# Differentiating the series by the mean would cost ten times the value.
_misfit = jax.custom_jvp(kl_terms)
_misfit.defjvps(
    lambda change, _, counts, mean: jax.jvp(lambda a: kl_terms(a, mean), (counts,), (change,))[1],
    lambda change, _, counts, mean: (1 - counts / mean) * change,
)


def deviance(counts: ArrayLike, mean: ArrayLike, *, floor: ArrayLike | None = None) -> Float[Array, ""]:
    """The Poisson deviance `2 sum(y log(y / mean) - y + mean)`.

    It is infinite if a bin has counts and a mean of 0 or less, and NaN if any mean is. In a bin without
    counts, a negative mean costs as much as its opposite.

    Args:
        counts: The measured counts.
        mean: The expected counts, of the same shape.
        floor: A small positive mean, such as 1e-3 of the typical one. Below it the function goes on as a
            parabola, so that a loss stays finite and its gradient leads back to positive means.
    """
    mean = as_float(mean)
    check_shape("counts", counts, mean.shape)
    check_nonnegative("counts", counts, "Poisson counts are finite and at least 0: pass the raw prompts.")
    return _deviance(as_array(counts), mean, checked_floor(floor))


@jax.jit
def _deviance(counts: Array, mean: Float[Array, "..."], floor: Array | None) -> Float[Array, ""]:
    counts = counts.astype(mean.dtype)
    least, penalty = raised_to_floor(counts, mean, floor)
    if floor is None:
        terms = jnp.where(counts > 0, _misfit(counts, least), magnitude(mean))
    else:
        terms = jnp.where(counts > 0, _misfit(counts, least) + (mean - least), mean)
    return 2 * (terms + penalty).sum()


def raised_to_floor(counts: Array, mean: Array, floor: Array | None) -> tuple[Array, Array]:
    """A mean that has a logarithm, and what `-counts log(mean)` exceeds its value there by."""
    if floor is None:
        least, penalty = floored(mean), jnp.where((counts > 0) & (mean <= 0), jnp.inf, 0)
    else:
        least = jnp.where(mean < floor, floor, mean).astype(mean.dtype)
        # Taylor's series at the floor. A bin without counts has the same curvature below 0 as one count.
        below = jnp.where(counts > 0, least - mean, jnp.where(mean < 0, -mean, 0)) / least
        penalty = counts * below + jnp.where(counts > 0, counts, 1) * below**2 / 2
    return least, jnp.where(jnp.isnan(mean) | ~(counts >= 0), jnp.nan, penalty)


def magnitude(values: Array) -> Array:
    """The absolute value, with a slope of 1 at 0."""
    return jnp.where(values < 0, -values, values)


def checked_floor(floor: ArrayLike | None) -> Array | None:
    if floor is None:
        return None
    check_shape("floor", floor, ())
    return jnp.asarray(floor if is_traced(floor) else positive_number("floor", floor), float)


def log_likelihood(counts: ArrayLike, mean: ArrayLike, *, floor: ArrayLike | None = None) -> Float[Array, ""]:
    """The Poisson log-likelihood, counted from that of a perfect fit: `-deviance / 2`, with its arguments.

    Without that constant, float32 could not resolve its changes at clinical count levels.
    """
    return -deviance(counts, mean, floor=floor) / 2
