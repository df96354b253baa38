"""Any Optax optimiser as a method, on the voxels or on the weights of a network."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, PyTree

from jaxpet._checks import as_float
from jaxpet.solvers.iterate import Image, Iterate, Scalar
from jaxpet.solvers.problem import Count, Fit, Method, Problem

# As a share of the level. A square root of exactly 0 has no gradient to leave by.
_EMPTY_START = 1e-4


class _State(NamedTuple):
    image: Image
    parameters: PyTree[Array]
    optimiser: PyTree[Array]
    fit: Fit
    passes_owed: Int[Array, ""]


class Optimiser(Method):
    """Maximise with an Optax optimiser, on full gradients. `map_estimate` wraps a bare optimiser in this.

    The parameters are the square roots of the image over its mean level, and the loss has a curvature of
    about 1, so learning rates do not depend on units. Each trial of a line search counts as a pass.

    Args:
        optimiser: Such as `optax.adam(0.05)` or `optax.lbfgs()`. Reuse the object, or each call recompiles.
        network: For the deep image prior (Ulyanov et al., CVPR 2018), an Equinox module whose weights are
            optimised in place of the voxels. The image is the softplus of its output, scaled so that 0 gives
            the mean level. Derivatives then go through the iterations.
        network_input: What the network is called on, such as noise or an anatomical image.

    Example:
        >>> method = Optimiser(optax.adam(1e-3), network, mr_image)
        >>> result = map_estimate(model, counts, prior=None, passes=500, method=method)
    """

    optimiser: Any = eqx.field(static=True)
    network: Callable[[Array], Array] | None
    network_input: Array | None

    def __init__(
        self,
        optimiser: Any,
        network: Callable[[Array], Array] | None = None,
        network_input: ArrayLike | None = None,
    ) -> None:
        if not (hasattr(optimiser, "init") and hasattr(optimiser, "update")):
            raise TypeError(
                f"The method is {optimiser!r}. Use `solvers.SVRG()`, `solvers.BSREM()`, "
                "or an Optax optimiser such as `optax.adam(0.05)`."
            )
        if (network is None) != (network_input is None):
            raise ValueError("Give both `network` and `network_input`, or neither.")
        if network is not None and not any(map(eqx.is_inexact_array, jax.tree.leaves(network))):
            raise ValueError("`network` has no weights to optimise. Pass an Equinox module.")
        self.optimiser, self.network, self.subsets = optimiser, network, 1
        self.network_input = None if network_input is None else as_float(network_input)

    def init(self, problem: Problem, image: Image) -> _State:
        dtype = image.dtype
        if self.network is None:
            start = problem.reported(image)
            parameters = jnp.sqrt(jnp.where(start > 0, start / problem.level, _EMPTY_START))
        else:
            parameters = eqx.filter(self.network, eqx.is_inexact_array)
        blank = Fit(jnp.zeros((), dtype), jnp.zeros((), dtype), jnp.int32(0))
        image = self._image(problem, parameters)
        return _State(image, parameters, self.optimiser.init(parameters), blank, jnp.int32(0))

    def restarted(self, fresh: _State, earlier: _State) -> _State:
        # A network's weights cannot be recovered from its image.
        return (
            fresh
            if self.network is None
            else fresh._replace(image=earlier.image, parameters=earlier.parameters)
        )

    def subset_step(self, problem: Problem, state: _State, subset: Iterate, number: Count) -> _State:
        return jax.lax.cond(
            state.passes_owed > 0,
            lambda: state._replace(passes_owed=state.passes_owed - 1),
            lambda: self._step(problem, state),
        )

    def own_fit(self, state: _State) -> Fit:
        return state.fit

    def _step(self, problem: Problem, state: _State) -> _State:
        import optax  # Slow to import, and needed nowhere else.

        unit = 4 * problem.level * problem.sensitivity.max()

        def loss(parameters: PyTree[Array]) -> tuple[Scalar, Int[Array, ""]]:
            image = self._image(problem, parameters)
            iterate = problem.at(image)
            return (problem.penalty(image) - iterate.log_likelihood) / unit, iterate.unexplained_bins

        def evaluated() -> tuple[tuple[Scalar, Int[Array, ""]], PyTree[Array]]:
            return jax.value_and_grad(loss, has_aux=True)(state.parameters)

        # A line search leaves the value and gradient of the point that it chose.
        known, gradient = (optax.tree.get(state.optimiser, name) for name in ("value", "grad"))
        if known is None or gradient is None:
            reused, ((value, unexplained), gradient) = jnp.array(False), evaluated()
        else:
            reused, stored = (
                jnp.isfinite(known),
                ((known.astype(unit.dtype), state.fit.unexplained_bins), gradient),
            )
            (value, unexplained), gradient = jax.lax.cond(reused, lambda: stored, evaluated)
        updates, optimiser = optax.with_extra_args_support(self.optimiser).update(
            gradient,
            state.optimiser,
            state.parameters,
            value=value,
            grad=gradient,
            value_fn=lambda p: loss(p)[0],
        )
        parameters = optax.apply_updates(state.parameters, updates)
        trials = jnp.asarray(optax.tree.get(optimiser, "num_linesearch_steps", 0), jnp.int32)
        fit = Fit(-value * unit, -value * unit, unexplained)
        optimiser = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), optimiser, state.optimiser)
        return _State(self._image(problem, parameters), parameters, optimiser, fit, trials - reused)

    def _image(self, problem: Problem, parameters: PyTree[Array]) -> Image:
        if self.network is None or self.network_input is None:
            return problem.feasible(problem.level * parameters**2)
        output, shape = eqx.combine(parameters, self.network)(self.network_input), problem.sensitivity.shape
        if output.shape not in (shape, (1, *shape)):
            raise ValueError(f"`network` returns shape {output.shape}, but the image has shape {shape}.")
        relative = jax.nn.softplus(output.reshape(shape)).astype(problem.level.dtype) / math.log(2)
        return problem.feasible(problem.level * relative)
