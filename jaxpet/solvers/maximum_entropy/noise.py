"""What the dual problem needs to know of Poisson data, Gaussian data and an exact fit.

Half the deviance of `mean` is the largest value of `phi(u) - u . mean` over `u`. The dual variables are
`v = multiplier * u`, and they must keep `margin(v, multiplier) >= 0`, which is a cone. A point is put on
its edge by a shift, `v - t` and `multiplier + t`. That changes `A.T v` by `-t A.T 1`, with no projection.
"""

import abc
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxpet._module import Module
from jaxpet.models.likelihood import count_ratio, deviance
from jaxpet.solvers.iterate import Scalar

Bins = Float[Array, "..."]
Count = Int[Array, ""]
Flag = Bool[Array, ""]

# Newton's method for a total: its most steps, and the least share of the total that one step leaves.
_TOTAL_STEPS, _LEAST_SHARE = 30, 0.05
# The same for a shift: its steps, and the share of the margin that may be left at a root.
_SHIFT_STEPS, _SHIFT_RESIDUAL = 8, 1e-3


class Shift(NamedTuple):
    """The shift that makes the margin 0, the multiplier there, and how fast the margin falls (or NaN)."""

    amount: Scalar
    multiplier: Scalar
    margin_slope: Scalar


class Noise(Module):
    """Data, their background, and the bound on their deviance."""

    counts: Bins
    given_background: Float[Array, "..."]
    bound: Scalar

    @property
    def background(self) -> Bins:
        return jnp.broadcast_to(self.given_background, self.counts.shape)

    @property
    def free(self) -> Bool[Array, "..."]:
        """The bins whose dual variable is not known in advance."""
        return jnp.ones(self.counts.shape, bool)

    @abc.abstractmethod
    def deviance(self, mean: Bins) -> Scalar: ...

    @abc.abstractmethod
    def score(self, mean: Bins) -> Bins:
        """The log-likelihood's derivative by the mean, which is `u` at the solution."""

    @abc.abstractmethod
    def best_total(self, flat: Bins) -> Scalar:
        """The multiple of `flat`, at least 0, that fits best."""

    @abc.abstractmethod
    def margin(self, v: Bins, multiplier: Scalar) -> Scalar: ...

    @abc.abstractmethod
    def shift(self, v: Bins, multiplier: Scalar) -> Shift: ...

    @abc.abstractmethod
    def variance(self, v: Bins, multiplier: Scalar, mean: Bins | float = 0) -> Bins:
        """`-phi''(u)` in the free bins, and 1 in the others. With the image's `mean`, a safer step's."""

    def least_score(self) -> float:
        """How low `u` may go in a free bin."""
        return -jnp.inf

    def total(self, weight: Scalar, multiplier: Scalar) -> Scalar:
        """The image's sum, from the weight of the margin in the dual."""
        return 1 / weight

    def longest_step(self, v: Bins, multiplier: Scalar, dv: Bins, dmultiplier: Scalar) -> Scalar:
        """How far along a direction the margin stays defined."""
        return jnp.full_like(multiplier, jnp.inf)


class Poisson(Noise):
    """`phi(u) = sum(y log(1 + u))`, with `u = -1` in empty bins."""

    @property
    def free(self) -> Bool[Array, "..."]:
        return self.counts > 0

    def deviance(self, mean: Bins) -> Scalar:
        return deviance(self.counts, mean)

    def score(self, mean: Bins) -> Bins:
        return count_ratio(self.counts, mean) - 1

    def best_total(self, flat: Bins) -> Scalar:
        def inverse_gain(total: Scalar) -> Scalar:
            mean = jnp.where(self.free, total * flat + self.background, 1)
            return flat.sum() / (self.counts * (flat / mean)).sum()

        # The reciprocal of EM's gain is concave, and linear without a background, so few steps are needed.
        def improve(state: tuple[Scalar, Scalar, Array]) -> tuple[Scalar, Scalar, Array]:
            total, _, steps = state
            value, slope = jax.jvp(inverse_gain, (total,), (total,))
            return total * jnp.maximum(1 + (1 - value) / slope, _LEAST_SHARE), total, steps + 1

        def moving(state: tuple[Scalar, Scalar, Array]) -> Flag:
            total, previous, steps = state
            return ((1 - previous / total) ** 2 > jnp.finfo(flat.dtype).eps) & (steps < _TOTAL_STEPS)

        zero = jnp.zeros((), flat.dtype)
        start = jnp.where(inverse_gain(zero) < 1, self.counts.sum() / flat.sum(), 0)
        return jax.lax.while_loop(moving, improve, (start, zero, jnp.int32(0)))[0]

    def margin(self, v: Bins, multiplier: Scalar) -> Scalar:
        u = v * (1 / multiplier)
        terms = self.counts * jnp.log1p(jnp.where(self.free, u, 0)) - self.background * u
        return terms.sum() - self.bound / 2

    def shift(self, v: Bins, multiplier: Scalar) -> Shift:
        margin, counts = self.margin(v, multiplier), self.counts.sum()
        background = (self.background * jnp.where(self.free, 1 + v * (1 / multiplier), 0)).sum()
        # A shift divides every 1 + u by one number, exp(k).
        k, slope = _larger_root(lambda k: margin - counts * k - background * jnp.expm1(-k), margin)
        amount = multiplier * jnp.expm1(k)
        return Shift(amount, multiplier + amount, -slope / (multiplier + amount))

    def variance(self, v: Bins, multiplier: Scalar, mean: Bins | float = 0) -> Bins:
        # Where the image expects far more than the point implies, Newton's step would leave the domain.
        inverse_ratio = multiplier / (multiplier + v)
        return jnp.where(self.free, jnp.maximum(self.counts * inverse_ratio, mean) * inverse_ratio, 1)

    def least_score(self) -> float:
        # There `1 + u` keeps half of its digits.
        return float(jnp.finfo(self.counts.dtype).eps) ** 0.5 - 1

    def total(self, weight: Scalar, multiplier: Scalar) -> Scalar:
        return multiplier / weight

    def longest_step(self, v: Bins, multiplier: Scalar, dv: Bins, dmultiplier: Scalar) -> Scalar:
        shrinking = jnp.where(self.free, -(dv + dmultiplier) / (v + multiplier), 0).max()
        return 1 / jnp.abs(jnp.maximum(jnp.maximum(shrinking, -dmultiplier / multiplier), 0))


class Gaussian(Noise):
    """`phi(u) = u . y - |sigma u|^2 / 2`. The best multiplier has a closed form, so the margin ignores it."""

    given_sigma: Float[Array, "..."]

    @property
    def sigma(self) -> Bins:
        return jnp.broadcast_to(self.given_sigma, self.counts.shape)

    def deviance(self, mean: Bins) -> Scalar:
        return (((self.counts - mean) / self.sigma) ** 2).sum()

    def score(self, mean: Bins) -> Bins:
        return (self.counts - mean) / self.sigma**2

    def best_total(self, flat: Bins) -> Scalar:
        overlap = (flat * self.score(self.background)).sum()
        return jnp.where(overlap > 0, overlap / ((flat / self.sigma) ** 2).sum(), 0)

    def margin(self, v: Bins, multiplier: Scalar) -> Scalar:
        norm = jnp.sqrt(self.bound * ((self.sigma * v) ** 2).sum())
        return (v * (self.counts - self.background)).sum() - norm

    def shift(self, v: Bins, multiplier: Scalar) -> Shift:
        margin, trues = self.margin(v, multiplier), (self.counts - self.background).sum()
        square, cross, ones = ((self.sigma**2 * term).sum() for term in (v**2, v, 1))

        def growth(t: Scalar) -> Scalar:
            change = t * (t * ones - 2 * cross) / square
            return change / (jnp.sqrt(1 + change) + 1)

        t, slope = _larger_root(
            lambda t: margin - t * trues - jnp.sqrt(self.bound * square) * growth(t), margin
        )
        return Shift(t, jnp.sqrt(square / self.bound) * (1 + growth(t)), -slope)

    def variance(self, v: Bins, multiplier: Scalar, mean: Bins | float = 0) -> Bins:
        return self.sigma**2


class ExactFit(Gaussian):
    """A bound of 0, for which the kind of noise does not matter. `sigma` only preconditions."""

    @property
    def free(self) -> Bool[Array, "..."]:
        return self.counts > self.background

    def margin(self, v: Bins, multiplier: Scalar) -> Scalar:
        return (v * (self.counts - self.background)).sum()

    def shift(self, v: Bins, multiplier: Scalar) -> Shift:
        trues = (self.counts - self.background).sum()
        return Shift(self.margin(v, multiplier) / trues, jnp.ones_like(multiplier), trues)


def _larger_root(concave: Callable[[Scalar], Scalar], at_zero: Scalar) -> tuple[Scalar, Scalar]:
    """The root at which a concave function falls, and its slope there; NaN if Newton's method finds none."""
    zero, slope_at = jnp.zeros_like(at_zero), jax.grad(concave)
    slope, curvature = jax.value_and_grad(slope_at)(zero)
    root = 2 * at_zero / (jnp.sqrt(jnp.maximum(slope**2 - 2 * curvature * at_zero, 0)) - slope)
    root = jax.lax.fori_loop(0, _SHIFT_STEPS, lambda _, root: root - concave(root) / slope_at(root), root)
    found = (jnp.abs(concave(root)) <= _SHIFT_RESIDUAL * jnp.abs(at_zero)) & (slope_at(root) < 0)
    return root, jnp.where(found, slope_at(root), jnp.nan)
