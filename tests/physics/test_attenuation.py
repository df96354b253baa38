import jax
import numpy as np
import pytest

import jaxpet as jp

# Two lines, each through 50 voxels of 4 mm.
A = jp.MatrixOperator(np.kron(np.eye(2), np.full(50, 4.0)), in_shape=(2, 50))
WATER = np.full((2, 50), 0.0096)


def test_200_mm_of_water_pass_a_seventh_batched_or_not():
    np.testing.assert_allclose(jp.attenuation_factors(A, WATER), 0.1466, atol=1e-4)
    batch = jax.vmap(lambda mu: jp.attenuation_factors(A, mu))(np.array([WATER, 0 * WATER]))
    np.testing.assert_allclose(batch, [[0.1466] * 2, [1, 1]], atol=1e-4)


@pytest.mark.parametrize(("mu", "cause"), [(WATER.T, "shape"), (WATER[None], "vmap"), (-WATER, "negative")])
def test_bad_maps_are_refused(mu, cause):
    with pytest.raises(ValueError, match=cause):
        jp.attenuation_factors(A, mu)


def test_swapped_arguments_are_refused():
    with pytest.raises(TypeError, match="not an operator"):
        jp.attenuation_factors(WATER, A)


@pytest.mark.filterwarnings("error")
def test_a_map_per_cm_warns_but_a_steel_implant_does_not():
    with pytest.warns(UserWarning, match="0.096.*divide it by 10"):
        jp.attenuation_factors(A, 10 * WATER)
    with_steel = np.where(np.arange(50) == 7, 0.066, WATER)
    np.testing.assert_allclose(jp.attenuation_factors(A, with_steel), 0.117, atol=1e-3)


TOF, ENDS = jp.TOF(3, 100.0, 90.0), ([[0.0, -300.0]], [[0.0, 300.0]])


@pytest.mark.parametrize(
    "geometry",
    [
        jp.ParallelBeam(4, 5, 40.0, TOF),
        jp.Lines(*ENDS, TOF),
        jp.Lines(*ENDS, TOF, [1]),
        jp.Lines(*ENDS, tof_mm=[0.0], tof_fwhm_mm=60.0),
    ],
    ids=["sinogram", "lines", "binned events", "continuous events"],
)
def test_time_of_flight_is_refused_with_the_remedy(geometry):
    grid = jp.ImageGrid((20, 20), 10.0)
    operator = jp.projector(geometry, grid)
    for wrapped in (operator, 2 * operator @ jp.GaussianBlur(grid, 5.0)):
        with pytest.raises(ValueError, match=r"with_tof\(None\).*without_tof\(\)"):
            jp.attenuation_factors(wrapped, np.zeros(grid.shape))
