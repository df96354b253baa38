import jax
import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxpet as jp

GRID = jp.ImageGrid((4, 10, 10), 2.0)
# Mostly air, then lung, water and one voxel of metal, in 1/mm.
MU = np.repeat(np.float32([1e-5, 0.003, 0.0096, 0.3]), [300, 49, 50, 1]).reshape(GRID.shape)


@pytest.mark.parametrize(
    ("name", "scale", "unit"), [("a.hv", 10, None), ("a.hv", 1, "1/mm"), ("a.nii", 10, "1/cm")]
)
def test_maps_come_back_per_mm(tmp_path, name, scale, unit):
    jp.io.write_image(tmp_path / name, scale * MU, GRID)
    np.testing.assert_allclose(jp.io.read_attenuation(tmp_path / name, unit).values, MU, rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "values", "unit", "cause"),
    [
        ("a.nii", MU, None, "does not record a map's unit"),
        ("a.hv", MU, None, "0.0096 is implausible in 1/cm"),
        ("a.hv", 10 * MU, "1/mm", "0.096 is implausible in 1/mm"),
        ("a.hv", MU * 1e5 - 1000, None, "CT numbers"),
        ("a.hv", MU * np.nan, None, "NaN"),
        ("a.hv", 0 * MU, None, "0 everywhere"),
        ("a.hv", 10 * MU, "HU", "implausible in HU"),
        ("a.hv", MU, "cm", "Use '1/cm', '1/mm' or 'HU'"),
    ],
)
def test_the_unit_is_never_guessed(tmp_path, name, values, unit, cause):
    jp.io.write_image(tmp_path / name, values, GRID)
    with pytest.raises(ValueError, match=cause):
        jp.io.read_attenuation(tmp_path / name, unit)


def test_a_map_that_stir_saved_as_nifti_is_placed_rightly_or_not_at_all(tmp_path):
    def save(first_z):
        affine = nibabel.affines.from_matvec(-2 * np.eye(3), [9, 9, -first_z])
        nibabel.save(nibabel.Nifti1Image(MU.T, affine), tmp_path / "a.nii")
        return tmp_path / "a.nii"

    with pytest.raises(ValueError, match=r"a\.nii: .* middle lies at \(3, 0, 0\) mm.* stir if STIR wrote"):
        jp.io.read_attenuation(save(0), "1/mm")
    assert jp.io.read_attenuation(save(0), "1/mm", origin="stir").grid == GRID
    assert jp.io.read_attenuation(save(-3), "1/mm").grid == GRID


def test_ct_numbers_follow_two_lines():
    hu = np.array([-3024, -1000, -500, 0, 1000], np.int16)
    np.testing.assert_allclose(jp.io.attenuation_from_ct(hu), [0, 0, 0.0048, 0.0096, 0.01491], rtol=1e-6)
    np.testing.assert_allclose(jp.io.attenuation_from_ct(hu, 80)[-1], 0.01354, rtol=1e-6)
    with pytest.raises(ValueError, match="80 to 140 kVp, not 70"):
        jp.io.attenuation_from_ct(hu, 70)


def test_resampling_averages_down_and_interpolates_up():
    np.testing.assert_allclose(jp.io.resample(MU, GRID, GRID), MU, rtol=1e-6)
    coarse = jp.io.resample(MU, GRID, jp.ImageGrid((2, 2, 5), (4, 10, 4)))
    np.testing.assert_allclose(coarse, MU.reshape(2, 2, 2, 5, 5, 2).mean(axis=(1, 3, 5)), rtol=1e-5)

    def ramp(grid):
        z, y, x = np.ix_(*grid.axes_mm())
        return z + 2 * y - 3 * x

    fine = jp.ImageGrid(GRID.shape, 0.7, (1, -2, 3))
    np.testing.assert_allclose(jp.io.resample(ramp(GRID), GRID, fine), ramp(fine), atol=1e-5)
    weights = jax.jit(jax.grad(lambda mu: jp.io.resample(mu, GRID, jp.ImageGrid((1, 1, 1), 20)).sum()))(MU)
    np.testing.assert_allclose(weights, 1e-3, rtol=1e-5)


@given(st.floats(4, 9), st.floats(-3, 3))
def test_resampling_onto_larger_voxels_keeps_the_total(side, shift):
    onto = jp.ImageGrid(GRID.shape, side, shift)
    assert float(jp.io.resample(MU, GRID, onto).sum()) * side**3 == pytest.approx(MU.sum() * 8, rel=1e-5)
