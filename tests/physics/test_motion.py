import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage
from hypothesis import example, given
from hypothesis import strategies as st
from quick_compilation import unoptimised  # noqa: F401

import jaxpet as jp

GRID = jp.ImageGrid((4, 6, 5), (3.0, 2.0, 2.5), (1.0, -2.0, 0.5))
FLAT = jp.ImageGrid((7, 7), 2.0)
IMAGE, OTHER = np.random.default_rng(0).random((2, *GRID.shape), np.float32)
CENTRES = np.stack(np.meshgrid(*GRID.axes_mm(), indexing="ij"), axis=-1)
shifts, angles = (st.tuples(*[st.integers(-10 * n, 10 * n).map(lambda i: i / 10)] * 3) for n in (5, 180))


@pytest.mark.parametrize(
    ("turn", "point", "expected"),
    [
        ((90, 0, 0), (0, 0, 1), (0, 1, 0)),
        ((0, 90, 0), (1, 0, 0), (0, 0, 1)),
        ((0, 0, 90), (0, 1, 0), (1, 0, 0)),
        ((0, 90, 90), (0, 1, 0), (0, 0, 1)),
    ],
)
def test_angles_turn_as_documented_and_the_shift_comes_last(turn, point, expected):
    motion = jp.RigidMotion(GRID, (1, 2, 3), turn, pivot_mm=(5, 5, 5))
    np.testing.assert_allclose(motion.move_points(np.add(point, 5)), np.add(expected, (6, 7, 8)), atol=1e-5)


@given(shifts, angles, shifts)
@example((0, 0, 0), (20, 90, -35), (1, 0, 0))
def test_the_inverse_scipy_and_the_adjoint_agree(shift, turn, pivot):
    motion = jp.RigidMotion(GRID, shift, turn, pivot)
    sources = np.asarray(motion.inverse.move_points(CENTRES))
    np.testing.assert_allclose(motion.move_points(sources), CENTRES, atol=1e-4)
    indices = np.moveaxis((sources - GRID.origin_mm) / GRID.voxel_mm, -1, 0)
    expected = scipy.ndimage.map_coordinates(IMAGE, indices, order=1, mode="grid-constant")
    np.testing.assert_allclose(motion(IMAGE), expected, atol=1e-4)
    assert np.vdot(IMAGE, motion.T(OTHER)) == pytest.approx(np.vdot(motion(IMAGE), OTHER), rel=1e-5)


def test_no_motion_changes_nothing_and_a_huge_one_leaves_nothing():
    np.testing.assert_array_equal(jp.RigidMotion(GRID)(IMAGE), IMAGE)
    np.testing.assert_array_equal(jp.RigidMotion(GRID, (1e12, 0, -1e12))(IMAGE), 0)


def test_the_derivative_at_rest_is_the_central_difference():
    image = np.random.default_rng(1).random(FLAT.shape, np.float32)
    jacobian = jax.jit(jax.jacfwd(lambda pose: jp.RigidMotion(FLAT, pose[:2], pose[2])(image)))(jnp.zeros(3))
    by_y, by_x = (slope[1:-1, 1:-1] for slope in np.gradient(np.pad(image, 1), 2.0))
    y, x = np.ix_(*FLAT.axes_mm())
    expected = np.stack([-by_y, -by_x, np.radians(y * by_x - x * by_y)], axis=-1)
    np.testing.assert_allclose(jacobian, expected, atol=1e-6)


def test_lines_move_against_the_image_and_keep_their_time_of_flight():
    # A quarter turn and whole voxels, so that interpolating the image loses nothing.
    rng, motion = np.random.default_rng(2), jp.RigidMotion(FLAT, (2, -2), 90)
    image, start = np.pad(rng.random((3, 3), np.float32), 2), rng.normal(0, 10, (8, 2))
    events = jp.Lines(start, rng.normal(0, 1, (8, 2)) - start, jp.TOF(3, 4.0, 6.0), np.arange(8) % 3).padded(
        9
    )
    undone = motion.inverse.move_lines(events)
    expected = jp.projector(events, FLAT)(motion(image))
    assert (expected > 0.01).sum() > 4
    np.testing.assert_allclose(jp.projector(undone, FLAT)(image), expected, atol=1e-5)
    np.testing.assert_array_equal(undone.counts, events.counts)


def test_gradient_descent_finds_a_motion_from_noisy_counts():
    grid, pose = jp.ImageGrid((32, 32), 3.0), np.float32([1.8, -2.4, 2])
    y, x = np.ix_(*grid.axes_mm())

    def spots(shift, angle):
        # As complex numbers, x + iy.
        centres = np.array([25, -20 + 18j, -8 - 24j]) * np.exp(1j * np.radians(angle)) + shift
        return 200 * sum(np.exp(-(np.abs(x + 1j * y - centre) ** 2) / 60) for centre in centres)

    counts = np.random.default_rng(0).poisson(spots(pose[1] + 1j * pose[0], pose[2]) + 1)

    def misfit(guess):
        return jp.deviance(counts, jp.RigidMotion(grid, guess[:2], guess[2])(spots(0, 0)) + 1)

    found = jax.lax.fori_loop(0, 100, lambda _, guess: guess - 1e-3 * jax.grad(misfit)(guess), jnp.zeros(3))
    np.testing.assert_allclose(found, pose, atol=0.2)


def test_a_traced_motion_of_nan_shows_in_the_status():
    def status(angle):
        return jp.mlem(jp.EmissionModel(jp.RigidMotion(FLAT, None, angle)), np.ones(FLAT.shape), 1).status

    assert jax.jit(jax.vmap(status))(jnp.array([0, jnp.nan])).tolist() == [
        jp.Status.OK,
        jp.Status.INVALID_INPUT,
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jp.RigidMotion(GRID, (1, 2)), "`shift_mm` must be three numbers"),
        (lambda: jp.RigidMotion(FLAT, angles_deg=(1, 2)), "one number in 2D"),
        (lambda: jp.RigidMotion(FLAT, (0, np.nan)), "must be finite"),
        (lambda: jp.RigidMotion(FLAT).move_points(CENTRES), "2 coordinates"),
        (lambda: jp.RigidMotion(FLAT).move_lines(jp.ParallelBeam(4, 4, 1.0)), "A @ motion"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
