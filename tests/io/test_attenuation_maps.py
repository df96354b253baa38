import numpy as np
import pytest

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
        ("a.hv", MU, "HU", "Use '1/cm' or '1/mm'"),
    ],
)
def test_the_unit_is_never_guessed(tmp_path, name, values, unit, cause):
    jp.io.write_image(tmp_path / name, values, GRID)
    with pytest.raises(ValueError, match=cause):
        jp.io.read_attenuation(tmp_path / name, unit)
