import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxpet.diagnostics.metrics import background_variability, contrast_recovery, nrmse, petric_criteria, psnr

TRUTH = np.array([[1.0, 1, 1, 1], [4, 4, 0, 0]], np.float32)
WARM, HOT, COLD = TRUTH == 1, TRUTH == 4, TRUTH == 0
EVERYWHERE = TRUTH >= 0


@given(st.integers(0, 1000), st.sampled_from([1e-25, 1.0, 1e25]))
def test_errors_follow_their_definitions_in_any_unit(seed, unit):
    error = np.random.default_rng(seed).normal(size=TRUTH.shape)
    image, truth = (TRUTH + error) * unit, TRUTH * unit
    assert nrmse(image, truth) == pytest.approx(np.linalg.norm(error) / 6, rel=1e-5)
    assert psnr(image, truth) == pytest.approx(10 * np.log10(16 / np.mean(error**2)), abs=1e-4)
    assert nrmse(image, truth, WARM) == pytest.approx(np.linalg.norm(error[0]) / 2, rel=1e-5)
    assert psnr(image, truth, WARM) == pytest.approx(-10 * np.log10(np.mean(error[0] ** 2)), abs=1e-4)


def test_contrast_recovery_of_hot_and_cold_regions_ignores_the_scale():
    image = 7 * np.array([[0.5, 1.5, 1, 1], [2, 3, 0.1, 0.3]])
    assert contrast_recovery(image, TRUTH, HOT, WARM) == pytest.approx(0.5)
    assert contrast_recovery(image, TRUTH, COLD, WARM) == pytest.approx(0.8)


def test_background_variability_is_the_spread_of_region_means():
    image = np.array([[8.0, 10, 0, 5], [10, 10, 22, 5]])
    columns = [np.indices(image.shape)[1] == column for column in range(3)]
    assert background_variability(image, columns) == pytest.approx(0.1, rel=1e-5)


@pytest.mark.parametrize(
    ("error", "worst"),
    [
        (0.004 * HOT, 0.8),
        (-0.006 * HOT, 1.2),
        (0.011 * WARM, 1.1),
        (0.019 * COLD, 0.95),
        (0.021 * COLD, 1.05),
    ],
)
def test_each_petric_limit_decides(error, worst):
    criteria = petric_criteria(50 * (TRUTH + error), 50 * TRUTH, EVERYWHERE, WARM, {"hot": HOT})
    assert criteria.worst == pytest.approx(worst, rel=1e-3)
    assert criteria.passed == (worst < 1)


def test_metrics_batch_and_differentiate():
    images = np.stack([TRUTH, TRUTH + 1, TRUTH * np.nan])
    criteria = jax.jit(jax.vmap(lambda x: petric_criteria(x, TRUTH, EVERYWHERE, WARM, {"hot": HOT})))(images)
    assert criteria.passed.tolist() == [True, False, False]
    gradients = jax.jit(jax.vmap(jax.grad(nrmse), (0, None)))(images[:2], TRUTH)
    np.testing.assert_array_equal(gradients[0], 0)
    np.testing.assert_allclose(gradients[1], 1 / (6 * np.sqrt(8)), rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nrmse(TRUTH[None], TRUTH), "vmap"),
        (lambda: nrmse(TRUTH * np.nan, TRUTH), "`image` has NaN"),
        (lambda: nrmse(TRUTH, TRUTH, COLD), "`truth` is 0"),
        (lambda: psnr(TRUTH, 0 * TRUTH), "no positive peak"),
        (lambda: psnr(TRUTH, TRUTH, TRUTH), "not a mask"),
        (lambda: psnr(TRUTH, TRUTH, TRUTH > 9), "selects no voxel"),
        (lambda: contrast_recovery(TRUTH, TRUTH, WARM, WARM), "no contrast"),
        (lambda: contrast_recovery(TRUTH, TRUTH, HOT, COLD), "no activity in the background"),
        (lambda: background_variability(TRUTH, WARM), "two or more masks"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
