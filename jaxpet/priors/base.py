"""What a solver may ask of a prior, and the prior that wraps any function."""

import abc
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float

from jaxpet._checks import all_nonnegative, as_float, check_nonnegative
from jaxpet._module import Module

Image = Float[Array, "..."]
Scalar = Float[Array, ""]

_PROBES = 8
_POWER_STEPS = 6


class Prior(Module):
    """A penalty on an image: `prior(image)` is one number, its weight included.

    A subclass defines `__call__`. It may also define faster forms of `gradient` and `curvature`.
    """

    @abc.abstractmethod
    def __call__(self, image: ArrayLike) -> Scalar: ...

    def gradient(self, image: ArrayLike) -> Image:
        """The penalty's gradient."""
        return jax.grad(self.__call__)(as_float(image))

    def curvature(self, image: ArrayLike) -> Image:
        """An image `c` for preconditioning, such that the Hessian is at most about `2 diag(c)`.

        By default it is the length of the Hessian's rows, from random probes, raised until that holds.
        """
        image = as_float(image)
        _, hessian = jax.linearize(self.gradient, image)

        def probe(index: ArrayLike) -> Image:
            key = jax.random.fold_in(jax.random.key(0), index)
            return jax.random.rademacher(key, image.shape, image.dtype)

        def power_step(_: Array, vector: Image) -> Image:
            length = jnp.linalg.norm(vector.ravel())
            return scale * hessian(scale * vector / jnp.where(length > 0, length, 1))

        rows = jax.lax.fori_loop(
            0, _PROBES, lambda i, so_far: so_far + jnp.abs(hessian(probe(i))) / _PROBES, jnp.zeros_like(image)
        )
        scale = jnp.where(rows > 0, jax.lax.rsqrt(rows), 0)
        largest = jnp.linalg.norm(jax.lax.fori_loop(0, _POWER_STEPS, power_step, probe(0)).ravel())
        return rows * jnp.maximum(1, largest / 2)

    def within(self, seen: Bool[Array, "..."]) -> Self:
        """The prior without its terms on the voxels that are not `seen`.

        One that cannot drop them stays as it is. Those voxels then settle wherever they cost it least.
        """
        return self

    def is_valid(self) -> Bool[Array, ""]:
        """Whether the values are usable. Construction cannot check traced ones."""
        return jnp.array(True)


class Function(Prior):
    """`beta * function(image)`, for any differentiable function with one number as its result.

    Args:
        function: A Python function or an Equinox module, such as a network. A module's weights can change
            without recompiling.
        beta: The weight, at least 0.
    """

    function: Callable[[Image], ArrayLike]
    beta: Scalar

    def __init__(self, function: Callable[[Image], ArrayLike], beta: ArrayLike = 1.0) -> None:
        if isinstance(function, type):
            raise TypeError(f"The prior is a class. Build one first: `{function.__name__}(grid, beta)`.")
        if not callable(function):
            raise TypeError(
                f"The prior is a {type(function).__name__}, which cannot be called. "
                "Use one from `jaxpet.priors`, or a function that takes an image and returns one number."
            )
        self.function = function
        self.beta = parameter("beta", beta)

    def __call__(self, image: ArrayLike) -> Scalar:
        image = as_float(image)
        value = self.function(image)
        check_scalar(value)
        return self.beta.astype(image.dtype) * jnp.asarray(value, image.dtype)

    def is_valid(self) -> Bool[Array, ""]:
        return all_nonnegative(self.beta)


def check_scalar(penalty: object) -> None:
    """Raise unless what a prior returned is one number."""
    shape = () if isinstance(penalty, int | float) else getattr(penalty, "shape", None)
    if shape != ():
        found = f"a {type(penalty).__name__}" if shape is None else f"an array of shape {shape}"
        raise ValueError(f"The prior must return a scalar, but it returned {found}. Sum it over the voxels.")


def parameter(name: str, value: ArrayLike) -> Scalar:
    """One number of at least 0, as an array, so that a new value does not recompile."""
    if value is None or jnp.shape(value):
        raise ValueError(
            f"`{name}` must be one number. Use `kappa` for a weight that varies over the image, "
            "or build the prior inside `jax.vmap` for a batch."
        )
    check_nonnegative(name, value, "Give a finite value of at least 0.")
    return jnp.asarray(value, jnp.result_type(float))
