"""The projector for arbitrary lines, against chords and an independent NumPy projector."""

import jax
import joseph
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxpet as jp

GRIDS = {
    2: jp.ImageGrid((17, 20), (3.0, 2.5), (1.0, -4.0)),
    3: jp.ImageGrid((11, 14, 13), (4.0, 3.0, 3.5), (2.0, -1.0, 3.0)),
}
TOF = jp.TOF(9, 16.0, 20.0)
# Every list has this length, so that the tests share their compiled code.
LINES = 64


def random_case(ndim, seed=0):
    """Lines in every direction, of which some end inside the image and some miss it; and an image."""
    rng = np.random.default_rng(seed)
    start, end = rng.uniform(-40, 40, (2, LINES, ndim)).astype(np.float32)
    return start, end, rng.random(GRIDS[ndim].shape, np.float32)


def project(image, start, end, *tof, **per_event):
    lines = jp.Lines(start, end, *tof, **per_event)
    return np.asarray(jp.projector(lines.padded(LINES), GRIDS[image.ndim])(image))[..., : len(lines)]


def assert_close(actual, expected, share):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=share * np.abs(expected).max())


@pytest.mark.parametrize("ndim", [2, 3])
@given(seed=st.integers(0, 2**31))
def test_any_line_follows_joseph(ndim, seed):
    start, end, image = random_case(ndim, seed)
    assert set(np.abs(end - start).argmax(axis=1)) == set(range(ndim))
    expected = joseph.project(start, end, GRIDS[ndim], [image])[0]
    assert_close(project(image, start, end), expected, 2e-5)
    assert_close(project(image, end, start), expected, 2e-5)


@pytest.mark.parametrize("ndim", [2, 3])
def test_a_line_that_ends_inside_an_image_of_ones_gives_its_length(ndim):
    start, end, image = random_case(ndim)
    start, end = start / 3, end / 3
    end[:8] = start[:8] + end[:8] / 50
    lengths = np.linalg.norm(end - start, axis=1)
    np.testing.assert_allclose(project(np.ones_like(image), start, end), lengths, atol=1e-4)


def test_lines_along_axes_on_faces_outside_and_of_no_length():
    # The image spans z = -20 to 24, y = -22 to 20 and x = -19.75 to 25.75.
    chords = [
        ((-99, 0, 0), (99, 0, 0), 44),
        ((0, 99, 0), (0, -99, 0), 42),
        ((0, 0, -1e4), (0, 0, 1e4), 45.5),
        ((0, 0, 3), (0, 0, 99), 22.75),
        ((24, 0, -99), (24, 0, 99), 45.5 / 2),
        ((24, 20, -99), (24, 20, 99), 45.5 / 4),
        ((26, 0, -99), (26, 0, 99), 0),
        ((0, 0, 30), (0, 0, 99), 0),
        ((1e6, 1e6, 0), (1e6, -1e6, 1e6), 0),
        ((1, 2, 3), (1, 2, 3), 0),
    ]
    start, end, expected = (np.array(column, np.float32) for column in zip(*chords, strict=True))
    np.testing.assert_allclose(project(np.ones(GRIDS[3].shape), start, end), expected, atol=1e-3)


def test_tof_bins_follow_joseph_and_add_up_to_the_line():
    start, end, image = random_case(2)
    bins = project(image, start, end, TOF)
    assert_close(bins, joseph.project(start, end, GRIDS[2], [image], TOF)[0], 1e-3)
    assert_close(project(image, end, start, TOF)[::-1], bins, 1e-4)
    assert_close(bins.sum(axis=0), project(image, start, end), 1e-3)


@given(seed=st.integers(0, 2**31))
def test_events_take_their_own_bin(seed):
    start, end, image = random_case(3, seed)
    bins = np.random.default_rng(seed).integers(0, TOF.bins, LINES, np.uint8)
    expected = joseph.project(start, end, GRIDS[3], [image], TOF)[0, bins, np.arange(LINES)]
    assert_close(project(image, start, end, TOF, bins), expected, 1e-3)
    assert_close(project(image, end, start, TOF, TOF.bins - 1 - bins), expected, 1e-3)


def test_a_point_near_the_end_gives_each_event_its_own_gaussian_density():
    grid, rng = GRIDS[2], np.random.default_rng(1)
    image = np.zeros(grid.shape, np.float32)
    image[5, 18] = 1
    y, x = grid.axes_mm()[0][5], grid.axes_mm()[1][18]
    start, end = np.tile(np.float32([[[y, -70]], [[y, 50]]]), (1, LINES, 1))
    position, fwhm = rng.uniform(0, 50, LINES), rng.uniform(10, 60, LINES)
    sigma = fwhm / np.sqrt(8 * np.log(2))
    density = np.exp(-0.5 * ((position - (x + 10)) / sigma) ** 2) / (sigma * np.sqrt(2 * np.pi))
    assert_close(project(image, start, end, tof_mm=position, tof_fwhm_mm=fwhm), 2.5 * density, 2e-3)


@pytest.mark.parametrize("tof", [(), (TOF, np.arange(LINES) % 3 + 3)], ids=["plain", "tof"])
def test_back_projection_is_the_transpose_of_joseph(tof):
    start, end, _ = random_case(3)
    images, values = np.random.default_rng(2).random((8, *GRIDS[3].shape)), np.linspace(1, 2, LINES)
    rows = joseph.project(start, end, GRIDS[3], images, *tof[:1])
    rows = rows[:, tof[1], np.arange(LINES)] if tof else rows
    back = jp.projector(jp.Lines(start, end, *tof), GRIDS[3]).T(values)
    np.testing.assert_allclose(np.tensordot(images, back, 3), rows @ values, rtol=5e-4 if tof else 1e-5)


def test_derivatives_by_traced_end_points_match_central_differences(float64):
    start, end, image = (values.astype(float) for values in random_case(2))
    bins, grid = np.full(LINES, 4), GRIDS[2]

    def reference(ends):
        return joseph.project(*ends, grid, [image], TOF)[0, 4]

    def total(ends):
        return jp.projector(jp.Lines(*ends, TOF, bins), grid)(image).sum()

    ends = np.array([start, end])
    value, gradient = jax.jit(jax.value_and_grad(total))(ends)
    np.testing.assert_allclose(value, reference(ends).sum(), rtol=1e-3)
    for side, axis in np.ndindex(2, 2):
        step = np.zeros_like(ends)
        step[side, :, axis] = 1e-6
        assert_close(gradient[side, :, axis], (reference(ends + step) - reference(ends - step)) / 2e-6, 5e-3)


def test_no_lines_project_to_nothing():
    operator = jp.projector(jp.Lines(np.zeros((0, 3)), np.zeros((0, 3)), TOF, []), GRIDS[3])
    assert operator(np.ones(GRIDS[3].shape)).shape == (0,)
    np.testing.assert_array_equal(operator.T(np.zeros(0)), np.zeros(GRIDS[3].shape))


def test_lines_and_grid_must_have_the_same_dimension():
    with pytest.raises(ValueError, match="lines are 2D but the grid is 3D"):
        jp.projector(jp.Lines(*random_case(2)[:2]), GRIDS[3])
