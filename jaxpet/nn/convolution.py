"""A small convolutional network that trains quickly on a CPU."""

import itertools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jaxpet._checks import as_float, whole_number

_TAPS = (-1, 0, 1)


class ConvNet(eqx.Module):
    """Residual 3x3 or 3x3x3 convolutions with ReLUs, from `(channel, *space)` to `(channel, *space)`.

    It has no biases, so `net(c * x) == c * net(x)` for any `c >= 0`, which helps it at new noise levels
    (Mohan et al., ICLR 2020). It works at half resolution, with each block of 2x2 or 2x2x2 voxels stacked as
    channels (Zhang et al., IEEE Trans. Image Process. 27, 2018). Untrained, it returns zeros.

    Args:
        ndim: The number of spatial axes, 2 or 3. They may have any lengths.
        in_channels, out_channels: The lengths of the first axis.
        width: The channels of the hidden layers.
        depth: The number of convolutions, at least 2.
        key: Draws the first weights.
    """

    weights: tuple[Float[Array, "tap_and_in out"], ...]
    ndim: int = eqx.field(static=True)
    in_channels: int = eqx.field(static=True)

    def __init__(
        self,
        ndim: int,
        in_channels: int,
        out_channels: int,
        width: int = 32,
        depth: int = 5,
        *,
        key: PRNGKeyArray,
    ) -> None:
        self.ndim, self.in_channels = checked_ndim(ndim), whole_number("in_channels", in_channels)
        hidden = [whole_number("width", width)] * (whole_number("depth", depth, 2) - 1)
        channels = [in_channels * 2**ndim, *hidden, whole_number("out_channels", out_channels) * 2**ndim]
        shapes = [(3**ndim * before, after) for before, after in itertools.pairwise(channels)]
        drawn = (
            jax.random.normal(key, shape, jnp.float32) / math.sqrt(shape[0])
            for key, shape in zip(jax.random.split(key, depth - 1), shapes[:-1], strict=True)
        )
        self.weights = (*drawn, jnp.zeros(shapes[-1], jnp.float32))

    def __call__(self, x: ArrayLike) -> Float[Array, "channel *space"]:
        x = as_float(x)
        if x.ndim != self.ndim + 1 or len(x) != self.in_channels:
            raise ValueError(
                f"The network takes {self.in_channels} channels and then {self.ndim} spatial axes, but its "
                f"input has shape {x.shape}. Put the channels first, and use `jax.vmap` for a batch."
            )
        first, *middle, last = (weight.astype(x.dtype) for weight in self.weights)
        hidden = convolve(_stacked(x), first)
        for weight in middle:
            hidden += convolve(jax.nn.relu(hidden), weight)
        return _unstacked(convolve(hidden, last), x.shape[1:])


def checked_ndim(ndim: int) -> int:
    if whole_number("ndim", ndim) not in (2, 3):
        raise ValueError(f"`ndim` counts the image's axes, so it must be 2 or 3, but it is {ndim}.")
    return int(ndim)


# The checkpoint makes a gradient store `x`, not its shifted copies.
@jax.checkpoint
def convolve(
    x: Float[Array, "*space in"], weight: Float[Array, "tap_and_in out"]
) -> Float[Array, "*space out"]:
    """Correlate with a kernel of shape `(3, ..., 3, in, out)`, given as a matrix, with zeros outside.

    Inside a loop, XLA's CPU gradient of a convolution is several times slower than that of matrix products.
    The taps along x are gathered before each product and the others are added after it, so both stay small.
    """
    ndim, channels = x.ndim - 1, x.shape[-1]
    rows = jnp.concatenate([_shifted(x, (0,) * (ndim - 1) + (tap,)) for tap in _TAPS], axis=-1)
    planes = weight.reshape(-1, 3, 3 * channels, weight.shape[1]).swapaxes(1, 2)
    terms = [
        _shifted(part, (*z_tap, y_tap, 0))
        for z_tap, plane in zip(itertools.product(_TAPS, repeat=ndim - 2), planes, strict=True)
        for y_tap, part in zip(_TAPS, jnp.split(rows @ plane.reshape(3 * channels, -1), 3, -1), strict=True)
    ]
    return sum(terms[1:], terms[0])


def _shifted(x: Array, offsets: tuple[int, ...]) -> Array:
    """At each voxel, the value that lies `offsets` further on."""
    return jax.lax.pad(x, jnp.zeros((), x.dtype), [(-offset, offset, 0) for offset in (*offsets, 0)])


def _stacked(x: Float[Array, "channel *space"]) -> Float[Array, "*half block_and_channel"]:
    halves = [(n + 1) // 2 for n in x.shape[1:]]
    even = jnp.pad(x, [(0, 0), *((0, n % 2) for n in x.shape[1:])])
    blocks = even.reshape(len(x), *(n for half in halves for n in (half, 2)))
    return blocks.transpose(*range(1, blocks.ndim, 2), *range(0, blocks.ndim, 2)).reshape(*halves, -1)


def _unstacked(x: Float[Array, "*half block_and_channel"], shape: tuple[int, ...]) -> Array:
    ndim, halves = len(shape), x.shape[:-1]
    order = (ndim, *(axis for i in range(ndim) for axis in (i, ndim + 1 + i)))
    even = x.reshape(*halves, -1, *(2,) * ndim).transpose(order).reshape(-1, *(2 * half for half in halves))
    return even[:, *map(slice, shape)]
