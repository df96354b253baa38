import functools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxpet as jp
from jaxpet.phantoms.phantom import BONE_MU, WATER_MU

SLICE = jp.ImageGrid((48, 56), voxel_mm=4.0, center_mm=(10.0, 0.0))
VOLUME = jp.ImageGrid((7, 24, 24), voxel_mm=(6.0, 10.0, 10.0))
draw_slices = jax.jit(jax.vmap(functools.partial(jp.phantoms.random_phantom, grid=SLICE)))


def slices(seed):
    return draw_slices(jax.random.split(jax.random.key(seed), 16))


def check_physical(phantom, radius_mm):
    activity, mu = np.asarray(phantom.activity), np.asarray(phantom.mu)
    y, x = (axis - axis.mean() for axis in np.ix_(*phantom.grid.axes_mm()[-2:]))
    assert activity.dtype == mu.dtype == np.float32
    assert activity.min() >= 0 and 0 < activity.max() < 3
    assert mu.min() >= 0 and mu.max() <= BONE_MU * 1.00001
    assert not activity[mu == 0].any()
    assert not mu[..., np.hypot(y, x) > radius_mm].any()
    assert np.median(mu[phantom.regions["body"]]) == pytest.approx(WATER_MU, rel=1e-3)
    assert not np.any(phantom.regions["body"] & phantom.regions["lesions"])


@given(st.integers(0, 2**31 - 1))
@pytest.mark.slow
def test_slices_are_physical_and_fit_the_grid(seed):
    check_physical(slices(seed), 96)


def test_keys_give_repeatable_and_varied_bodies():
    phantoms = slices(0)
    np.testing.assert_array_equal(phantoms.activity, slices(0).activity)
    likeness = np.corrcoef(np.reshape(phantoms.activity, (16, -1)))[np.triu_indices(16, 1)]
    assert likeness.max() < 0.9
    areas = np.sum(phantoms.regions["body"], axis=(1, 2))
    assert areas.max() > 1.5 * areas.min()
    inside = np.asarray(phantoms.mu)[phantoms.regions["body"]]
    assert inside.min() < 0.35 * WATER_MU and inside.max() > 0.99 * BONE_MU
    assert np.any(phantoms.regions["lesions"])


def test_a_volume_varies_along_z_and_keeps_to_its_radius(float64):
    for seed in range(5):
        phantom = jp.phantoms.random_phantom(jax.random.key(seed), VOLUME, radius_mm=100)
        check_physical(phantom, 100)
        activity = np.asarray(phantom.activity)
        assert activity.shape == VOLUME.shape
        assert 0 < np.abs(activity[3] - activity[4]).sum() < np.abs(activity[3] - activity[6]).sum()


def test_bad_arguments_name_their_cause():
    with pytest.raises(TypeError, match="not a grid"):
        jp.phantoms.random_phantom(SLICE, jax.random.key(0))
    with pytest.raises(ValueError, match="`radius_mm` must be positive"):
        jp.phantoms.random_phantom(jax.random.key(0), SLICE, radius_mm=0)
