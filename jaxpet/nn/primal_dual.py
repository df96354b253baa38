"""Learned primal-dual reconstruction (after Adler and Oektem, IEEE Trans. Med. Imaging 37, 2018)."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxpet._arithmetic import ratio
from jaxpet.nn.convolution import ConvNet
from jaxpet.nn.unrolled import (
    UPDATE_GAIN,
    Network,
    NetworkMaker,
    Start,
    Unrolled,
    evaluate,
    typical,
)
from jaxpet.solvers.iterate import Image

# Keeps residuals bounded in bins that expect almost nothing, as a share of the typical count.
_FLOOR = 0.01


class Networks(NamedTuple):
    primal: Network
    dual: Network


class Memories(NamedTuple):
    primal: Float[Array, "channel ..."]
    dual: Float[Array, "sinogram channel view radial"]


class LearnedPrimalDual(Unrolled):
    """Each iteration has one network correct the residual of the data, and another the image.

    The dual variable is the relative residual, `(counts - mean) / mean`, so its back projection over the
    sensitivity needs no step size, whatever the attenuation. Untrained, the iterations are close to EM's.
    The dual network is 2D, and treats each `(view, radial)` sinogram of a plane and TOF bin alike.

    The arguments are those of `UnrolledEM`. `dual_network` is by default of the same kind as `network`.
    """

    def __init__(
        self,
        ndim: int,
        iterations: int = 4,
        *,
        network: NetworkMaker = ConvNet,
        dual_network: NetworkMaker | None = None,
        memory: int = 3,
        start_iterations: int | None = None,
        start_subsets: int | None = None,
        key: PRNGKeyArray,
    ) -> None:
        def stage(key: PRNGKeyArray) -> Networks:
            primal_key, dual_key = jax.random.split(key)
            return Networks(
                network(ndim, 3 + memory, 1 + memory, key=primal_key),
                (dual_network or network)(2, 2 + memory, 1 + memory, key=dual_key),
            )

        super().__init__(ndim, iterations, memory, start_iterations, start_subsets, stage, key)

    def blank_memory(self, start: Start) -> Memories:
        counts = start.iterate.model.collect(start.iterate.counts)
        if counts.ndim < 2:
            raise ValueError(
                f"`LearnedPrimalDual` convolves sinograms, but the data have shape {counts.shape}. "
                "Use `UnrolledEM` for list mode and other unordered lines."
            )
        sinograms, *shape = _sinograms(counts).shape
        return Memories(
            jnp.zeros_like(start.image, shape=(self.memory, *start.image.shape)),
            jnp.zeros_like(counts, shape=(sinograms, self.memory, *shape)),
        )

    def step(self, stage: Networks, start: Start, image: Image, memory: Memories) -> tuple[Image, Memories]:
        iterate = start.at(image)
        unit = typical(iterate.mean, iterate.mean)
        # The network must not see a sharded model's padding.
        counts, mean = (ratio(iterate.model.collect(bins), unit) for bins in (iterate.counts, iterate.mean))
        residual = (counts - mean) / (mean + _FLOOR)
        correction, dual_memory = jax.vmap(functools.partial(evaluate, stage.dual))(
            [_sinograms(residual), _sinograms(mean)], memory.dual
        )
        dual = iterate.model.place(residual + correction.reshape(residual.shape))

        update = image * ratio(iterate.model.backproject(dual), iterate.sensitivity)
        inputs = [image, start.image - image, UPDATE_GAIN * update]
        change, primal_memory = evaluate(stage.primal, inputs, memory.primal)
        return jax.nn.relu(image + update + change), Memories(primal_memory, dual_memory)


def _sinograms(values: Array) -> Float[Array, "sinogram view radial"]:
    return values.reshape(-1, *values.shape[-2:])
