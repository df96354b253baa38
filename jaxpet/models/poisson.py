"""Poisson sampling that stays exact in float32.

`jax.random.poisson` loses its acceptance test to cancellation at large means: its variance is 1.6 times
too large at 1e8.
"""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxpet._checks import as_float, check_nonnegative
from jaxpet.models.likelihood import kl_terms

_LARGE_MEAN = 10.0
# Below `_LARGE_MEAN`, a larger count is less likely than 2^-32.
_LARGEST_SMALL_COUNT = 36
# Each block repeats its rejection step only until its own bins are accepted.
_BLOCK = 2**16


def sample_poisson(key: PRNGKeyArray, mean: ArrayLike) -> Float[Array, "..."]:
    """Independent Poisson counts, as whole numbers of the mean's float type.

    Under tracing, a negative or non-finite mean gives NaN counts, which the solvers flag.
    Counts have no derivative by their mean, and asking for one is an error.
    """
    check_key(key)
    check_nonnegative("mean", mean, "Expected counts must be finite and at least 0: check the image.")
    return _sample(key, _not_differentiated(as_float(mean)))


@jax.custom_jvp
def _not_differentiated(mean: Float[Array, "..."]) -> Float[Array, "..."]:
    return mean


@functools.partial(_not_differentiated.defjvp, symbolic_zeros=True)
def _refuse_derivative(primals: tuple[Array], tangents: tuple[Any]) -> tuple[Array, Any]:
    # No derivative of one draw averages to that of every loss: noise changes with the mean too.
    if not isinstance(tangents[0], SymbolicZero):
        raise TypeError(
            "Poisson counts are whole numbers, so they have no derivative by the image or the model. To hold "
            "the counts fixed, pass both through `jax.lax.stop_gradient` before you sample. For the slope of "
            "an expected loss, use `model.mean`, or differences between scans."
        )
    return primals[0], tangents[0]


def check_key(key: PRNGKeyArray) -> None:
    """Raise unless this is one JAX key, typed or as raw bits."""
    dtype = getattr(key, "dtype", None)
    if dtype is None or not (jnp.issubdtype(dtype, jax.dtypes.prng_key) or dtype == jnp.uint32):
        raise TypeError("The first argument must be a JAX key. Make one with `jax.random.key(seed)`.")


@jax.jit
def _sample(key: PRNGKeyArray, mean: Float[Array, "..."]) -> Float[Array, "..."]:
    blocks = max(1, math.ceil(mean.size / _BLOCK))
    padded = jnp.pad(mean.ravel(), (0, -mean.size % blocks)).reshape(blocks, -1)
    counts = jax.lax.map(lambda block: _sample_block(*block), (jax.random.split(key, blocks), padded))
    return counts.ravel()[: mean.size].reshape(mean.shape)


def _sample_block(key: PRNGKeyArray, mean: Float[Array, " bin"]) -> Float[Array, " bin"]:
    small_key, large_key = jax.random.split(key)
    counts = _by_rejection(large_key, mean, _by_inversion(small_key, mean))
    return jnp.where((mean >= 0) & jnp.isfinite(mean), counts, jnp.nan)


def _by_inversion(key: PRNGKeyArray, mean: Float[Array, " bin"]) -> Float[Array, " bin"]:
    """Count the upper tails that exceed a uniform number, which resolves even tiny means."""
    uniform = (jax.random.bits(key, mean.shape, jnp.uint32).astype(mean.dtype) + 0.5) * 2.0**-32
    masses = [jnp.exp(-mean)]
    for count in range(1, _LARGEST_SMALL_COUNT + 1):
        masses.append(masses[-1] * (mean * (1 / count)))
    tails = itertools.accumulate(reversed(masses[1:]))
    return sum(((uniform < tail).astype(mean.dtype) for tail in tails), jnp.zeros_like(mean))


def _by_rejection(
    key: PRNGKeyArray, mean: Float[Array, " bin"], counts: Float[Array, " bin"]
) -> Float[Array, " bin"]:
    """Redraw large means by transformed rejection (Hoermann, Insurance Math. Econom. 12, 1993)."""
    b = 0.931 + 2.53 * jnp.sqrt(mean)
    a = -0.059 + 0.02483 * b
    hat_scale = 1.1239 + 1.1328 / (b - 3.4)
    whole = jnp.floor(mean)

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        key, counts, pending = state
        key, draw_key = jax.random.split(key)
        u, v = jax.random.uniform(draw_key, (2, *mean.shape), mean.dtype)
        margin = 0.5 - jnp.abs(u - 0.5)
        k = whole + jnp.floor((2 * a / margin + b) * (u - 0.5) + (mean - whole) + 0.43)
        fits = (k >= 0) & (jnp.log(v * hat_scale / (a / margin**2 + b)) < _log_mass(k, mean))
        return key, jnp.where(pending & fits, k, counts), pending & ~fits

    pending = (mean >= _LARGE_MEAN) & jnp.isfinite(mean)
    return jax.lax.while_loop(lambda state: state[2].any(), attempt, (key, counts, pending))[1]


def _log_mass(k: Float[Array, " bin"], mean: Float[Array, " bin"]) -> Float[Array, " bin"]:
    stirling = 0.5 * jnp.log(2 * math.pi * k) + 1 / (12 * k) - 1 / (360 * k**3) + 1 / (1260 * k**5)
    exact = jnp.select([k == 0, k == 1, k == 2], [0.0, 1.0, 2 - math.log(2)], stirling)
    return -kl_terms(k, mean) - exact
