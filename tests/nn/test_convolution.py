import equinox as eqx
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import correlate

import jaxpet as jp
from jaxpet.nn.convolution import convolve

apply = eqx.filter_jit(lambda net, x: net(x))


@pytest.mark.parametrize("shape", [(5, 6), (3, 4, 5)])
def test_convolve_matches_scipy(shape):
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(*shape, 2)), rng.normal(size=(*(3,) * len(shape), 2, 4))
    expected = [
        sum(correlate(x[..., i], kernel[..., i, out], mode="constant") for i in range(2)) for out in range(4)
    ]
    np.testing.assert_allclose(jax.jit(convolve)(x, kernel.reshape(-1, 4)), np.stack(expected, -1), atol=1e-5)


@pytest.mark.parametrize("shape", [(5, 6), (1, 4, 5)])
def test_identity_kernels_return_each_voxel_to_its_place(shape, randomised):
    ndim = len(shape)
    width = 2 * 2**ndim
    kernel = np.zeros((3**ndim, width, width), np.float32)
    kernel[3**ndim // 2] = np.eye(width)
    net = randomised(jp.nn.ConvNet, ndim, 2, 2, width=width, depth=2)
    net = jax.tree.map(lambda _: kernel.reshape(-1, width), net)
    x = np.random.default_rng(0).normal(size=(2, *shape)).astype(np.float32)
    np.testing.assert_array_equal(apply(net, x), x)


@given(seed=st.integers(0, 1000), exponent=st.floats(-10, 10))
def test_is_homogeneous_but_not_linear(seed, exponent, randomised):
    net = randomised(jp.nn.ConvNet, 2, 1, 2, width=4, depth=3)
    x = np.random.default_rng(seed).normal(size=(1, 7, 8))
    np.testing.assert_allclose(apply(net, 10**exponent * x) / 10**exponent, apply(net, x), atol=1e-5)
    assert np.abs(apply(net, -x) + apply(net, x)).max() > 0.01


def test_bad_arguments_name_their_cause(randomised):
    with pytest.raises(ValueError, match="must be 2 or 3"):
        jp.nn.ConvNet(4, 1, 1, key=jax.random.key(0))
    with pytest.raises(ValueError, match="`depth` must be at least 2"):
        jp.nn.ConvNet(2, 1, 1, depth=1, key=jax.random.key(0))
    with pytest.raises(ValueError, match="Put the channels first"):
        randomised(jp.nn.ConvNet, 2, 1, 1)(np.ones((8, 8, 1)))
