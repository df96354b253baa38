"""What the unrolled networks share: checked input, a start image and its scale, the loop and the report."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, PyTree

from jaxpet._arithmetic import ratio
from jaxpet._checks import whole_number
from jaxpet._module import Module
from jaxpet.models import Model
from jaxpet.nn.convolution import checked_ndim
from jaxpet.solvers import Iterate, Reconstruction, osem
from jaxpet.solvers.inputs import checked_counts, checked_start, inputs_are_valid, working_dtype, zero_invalid
from jaxpet.solvers.iterate import Image, Record
from jaxpet.solvers.problem import start_image
from jaxpet.solvers.result import count_unexplained, raise_on_failure, with_status
from jaxpet.solvers.subsets import warn_if_sparse

Network = Callable[[Float[Array, "channel *space"]], Float[Array, "channel *space"]]

# A network learns fastest with inputs and outputs of about 1, but updates and corrections are smaller.
UPDATE_GAIN = 20.0
_CORRECTION_SIZE = 0.25
# Of OSEM, where only its subsets are given.
_START_PASSES = 6


class NetworkMaker(Protocol):
    """Builds a network, as `ConvNet` does."""

    def __call__(
        self, ndim: int, in_channels: int, out_channels: int, /, *, key: PRNGKeyArray
    ) -> Network: ...


class Start(NamedTuple):
    """Where the learned iterations start, and that image's typical value, which they use as their unit."""

    iterate: Iterate
    scale: Float[Array, ""]

    @property
    def image(self) -> Image:
        return ratio(self.iterate.image, self.scale)

    def at(self, image: Image) -> Iterate:
        """The iterate of an image given in units of `scale`."""
        return Iterate(self.iterate.model, self.iterate.counts, self.scale * image, self.iterate.sensitivity)


class Unrolled(Module):
    """A fixed number of iterations, each with weights of its own, after a few passes of OSEM.

    Networks see only ratios, so the result scales with the counts and inversely with the model, as EM's does.
    Each array in `stages` has a first axis that counts the iterations.
    """

    stages: PyTree = eqx.field(repr=False)
    ndim: int = eqx.field(static=True)
    iterations: int = eqx.field(static=True)
    memory: int = eqx.field(static=True)
    start_iterations: int | None = eqx.field(static=True)
    start_subsets: int | None = eqx.field(static=True)

    def __init__(
        self,
        ndim: int,
        iterations: int,
        memory: int,
        start_iterations: int | None,
        start_subsets: int | None,
        make_stage: Callable[[PRNGKeyArray], PyTree],
        key: PRNGKeyArray,
    ) -> None:
        self.ndim, self.iterations = checked_ndim(ndim), whole_number("iterations", iterations)
        self.memory = whole_number("memory", memory, 0)
        self.start_subsets = None if start_subsets is None else whole_number("start_subsets", start_subsets)
        if start_iterations is None:
            self.start_iterations = None if start_subsets is None else _START_PASSES
        else:
            self.start_iterations = whole_number("start_iterations", start_iterations, 0)
        self.stages = eqx.filter_vmap(make_stage)(jax.random.split(key, iterations))

    def __call__(
        self,
        model: Model,
        counts: ArrayLike,
        init: ArrayLike | Reconstruction | None = None,
        *,
        record: Record | None = None,
        checkpoint: bool = True,
    ) -> Reconstruction:
        """Reconstruct one scan.

        Args:
            model: Turns an image into expected counts.
            counts: The measured counts. float64 counts or `init` select float64.
            init: A start image, in place of the passes of OSEM.
            record: A function of an `Iterate`, whose value after each learned iteration goes into the
                history. By default there is no history.
            checkpoint: Whether a gradient recomputes each iteration, instead of storing its inner values.
        """
        counts, start = checked_counts(model, counts), checked_start(model, init)
        if len(model.operator.in_shape) != self.ndim:
            raise ValueError(
                f"The network was built for {self.ndim}D images, but the model's have shape "
                f"{model.operator.in_shape}. Build it with `ndim=grid.ndim`."
            )
        if self.start_subsets and self.start_iterations and start is None:
            warn_if_sparse(model, counts, min(self.start_subsets, model.views))
        return raise_on_failure(_run(self, model, counts, start, record, checkpoint))

    @abc.abstractmethod
    def blank_memory(self, start: Start) -> PyTree[Array]:
        """What the first iteration receives besides the image."""

    @abc.abstractmethod
    def step(self, stage: Any, start: Start, image: Image, memory: Any) -> tuple[Image, PyTree[Array]]:
        """One iteration, on an image in units of `start.scale`."""


def typical(values: Array, weights: Array) -> Float[Array, ""]:
    """A weighted mean that cannot overflow."""
    return (values * ratio(weights, weights.sum())).sum()


def evaluate(network: Network, inputs: list[Array], memory: Array) -> tuple[Array, Array]:
    """A correction from a network's first output channel, and the memory with the others added."""
    outputs = network(jnp.concatenate([jnp.stack(inputs), memory]))
    needed = (1 + len(memory), *memory.shape[1:])
    if jnp.shape(outputs) != needed:
        raise ValueError(
            f"The network returns shape {jnp.shape(outputs)}, but shape {needed} is needed. It must put its "
            "`out_channels` first and keep the image's size: pad its convolutions."
        )
    return _CORRECTION_SIZE * outputs[0], memory + outputs[1:]


@eqx.filter_jit
def _run(
    net: Unrolled, model: Model, counts: Array, init: Image | None, record: Record | None, checkpoint: bool
) -> Reconstruction:
    dtype = working_dtype(counts, init)
    data, sensitivity = zero_invalid(counts, dtype), model.sensitivity(dtype)
    first = start_image(model, data, sensitivity, init)
    uniform = Iterate(model, data, start_image(model, data, sensitivity, None), sensitivity)
    if init is None and net.start_iterations != 0:
        subsets = net.start_subsets and min(net.start_subsets, model.views)
        first = osem(model, data, subsets, net.start_iterations).image
    # Weighting by counts makes the scale independent of the empty space around the object.
    start = Start(Iterate(model, data, first, sensitivity), typical(first, first * sensitivity))
    weights, structure = eqx.partition(net.stages, eqx.is_array)

    def iteration(state: tuple[Image, Any], weights: Any) -> tuple[tuple[Image, Any], PyTree[Array]]:
        cast = jax.tree.map(lambda leaf: leaf.astype(dtype) if eqx.is_inexact_array(leaf) else leaf, weights)
        image, memory = net.step(eqx.combine(cast, structure), start, *state)
        image = jnp.where(uniform.image > 0, image, 0)
        return (image, memory), None if record is None else record(start.at(image))

    body = jax.checkpoint(iteration, prevent_cse=False) if checkpoint else iteration
    state = (start.image, net.blank_memory(start))
    (image, _), history = jax.lax.scan(body, state, weights, length=net.iterations)
    image, status = with_status(start.scale * image, inputs_are_valid(model, counts, init))
    unexplained = count_unexplained(counts, uniform.mean)
    return Reconstruction(image, history, status, jnp.int32(net.iterations), unexplained)
