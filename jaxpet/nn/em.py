"""EM with a learned regulariser (after Mehranian and Reader, IEEE TRPMS 5, 2021)."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from jaxpet._arithmetic import ratio
from jaxpet.nn.convolution import ConvNet
from jaxpet.nn.unrolled import UPDATE_GAIN, Network, NetworkMaker, Start, Unrolled, evaluate
from jaxpet.solvers.iterate import Image

_FIRST_STRENGTH = 20.0


class Regulariser(NamedTuple):
    network: Network
    log_strength: Float[Array, ""]


class UnrolledEM(Unrolled):
    """Each iteration takes an EM update, has a network propose a better image, and merges the two.

    The merged image minimises EM's surrogate plus a quadratic pull towards the proposal,
    `x - em * log(x) + strength / 2 * (x - proposal)**2`, so it is never negative. Untrained, with the default
    network, the iterations are exactly EM's.

    Args:
        ndim: The number of image axes, 2 or 3.
        iterations: The number of learned iterations.
        network: Called as `network(ndim, in_channels, out_channels, key=key)` for each iteration.
        memory: Channels that each network hands on to the next.
        start_iterations, start_subsets: The OSEM run that gives the start image. By default it is `osem`'s
            own; given subsets take 6 passes, and are at most as many as the views.
        key: Draws the first weights.

    Example:
        >>> net = UnrolledEM(grid.ndim, network=functools.partial(ConvNet, width=48), key=key)
        >>> image = net(model, counts).image
    """

    def __init__(
        self,
        ndim: int,
        iterations: int = 4,
        *,
        network: NetworkMaker = ConvNet,
        memory: int = 3,
        start_iterations: int | None = None,
        start_subsets: int | None = None,
        key: PRNGKeyArray,
    ) -> None:
        def stage(key: PRNGKeyArray) -> Regulariser:
            return Regulariser(
                network(ndim, 3 + memory, 1 + memory, key=key), jnp.float32(math.log(_FIRST_STRENGTH))
            )

        super().__init__(ndim, iterations, memory, start_iterations, start_subsets, stage, key)

    def blank_memory(self, start: Start) -> Float[Array, "channel ..."]:
        return jnp.zeros_like(start.image, shape=(self.memory, *start.image.shape))

    def step(self, stage: Regulariser, start: Start, image: Image, memory: Array) -> tuple[Image, Array]:
        em = ratio(start.at(image).next_image, start.scale)
        change, memory = evaluate(stage.network, [em, start.image - em, UPDATE_GAIN * (em - image)], memory)
        return merge(em, em + change, jnp.exp(stage.log_strength)), memory


def merge(em: Image, proposal: Image, strength: Float[Array, ""]) -> Image:
    """The root `x >= 0` of `strength * x**2 + b * x - em`, in whichever form does not cancel."""
    b = 1 - strength * proposal
    # The tiny term keeps the gradient finite where both others vanish.
    total = jnp.where(b > 0, b, -b) + jnp.sqrt(b**2 + 4 * strength * em + jnp.finfo(em.dtype).eps ** 2)
    return jnp.where(b > 0, 2 * em / total, total / (2 * strength))
