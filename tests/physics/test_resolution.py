import jax
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

import jaxpet as jp

GRID = jp.ImageGrid((3, 12, 11), (2.0, 1.0, 3.0))
IMAGE = np.random.default_rng(0).random(GRID.shape)


def expected(image, voxel_mm, fwhm_mm):
    sigma = np.array(fwhm_mm) / np.sqrt(8 * np.log(2)) / voxel_mm
    return gaussian_filter(image, sigma, mode="constant", truncate=8)


@pytest.mark.parametrize("fwhm_mm", [4.0, (9.0, 7.0, 0.0)])
def test_the_blur_is_scipys(fwhm_mm):
    blurred = jp.GaussianBlur(GRID, fwhm_mm)(IMAGE)
    np.testing.assert_allclose(blurred, expected(IMAGE, GRID.voxel_mm, fwhm_mm), atol=5e-5)


def test_a_traced_width_gives_the_same_blur_and_its_derivative():
    blurred, slope = jax.jit(lambda w: jax.jvp(lambda w: jp.GaussianBlur(GRID, w)(IMAGE), (w,), (1.0,)))(9.0)
    below, at, above = (expected(IMAGE, GRID.voxel_mm, width) for width in (8.99, 9.0, 9.01))
    np.testing.assert_allclose(blurred, at, atol=1e-6)
    np.testing.assert_allclose(slope, (above - below) / 0.02, atol=1e-6)


def test_a_single_slice_keeps_its_activity():
    image = np.zeros((1, 15, 15))
    image[0, 7, 7] = 1
    blurred = jp.GaussianBlur(jp.ImageGrid(image.shape, 2.0), 5.0)(image)
    np.testing.assert_allclose(blurred[0], expected(image[0], 2.0, 5.0), atol=1e-6)


@pytest.mark.parametrize(
    ("fwhm_mm", "cause"), [(-1, "negative"), (np.nan, "NaN"), ((1, 2), "one number or 3")]
)
def test_bad_widths_are_refused(fwhm_mm, cause):
    with pytest.raises(ValueError, match=cause):
        jp.GaussianBlur(GRID, fwhm_mm)
