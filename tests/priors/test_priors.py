import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxpet as jp
from jaxpet import priors

GRID = jp.ImageGrid((4, 5), (3.0, 2.0))
POTENTIALS = {
    priors.Quadratic: ({}, lambda a, b: (a - b) ** 2 / 2),
    priors.Huber: (
        {"delta": 0.3},
        lambda a, b: (a - b) ** 2 / 2 if abs(a - b) < 0.3 else 0.3 * (abs(a - b) - 0.15),
    ),
    priors.TotalVariation: ({"epsilon": 0.1}, lambda a, b: np.hypot(a - b, 0.1) - 0.1),
    priors.RelativeDifference: (
        {"gamma": 1.5, "epsilon": 0.1},
        lambda a, b: (a - b) ** 2 / (a + b + 1.5 * abs(a - b) + 0.1),
    ),
}


def neighbours_of(voxel, shape, radius=1):
    return [k for k in np.ndindex(shape) if 0 < np.abs(np.subtract(voxel, k)).max() <= radius]


def double_sum(grid, potential, image, kappa, chosen=neighbours_of):
    return sum(
        kappa[j] * kappa[k] * potential(image[j], image[k]) * grid.voxel_mm[-1] / 2
        / np.linalg.norm(np.subtract(j, k) * grid.voxel_mm)
        for j in np.ndindex(grid.shape)
        for k in chosen(j, grid.shape)
    )  # fmt: skip


def assert_matches(prior, expected, image, direction):
    np.testing.assert_allclose(prior(image), expected(image), rtol=1e-5)
    slope = (expected(image + 1e-6 * direction) - expected(image - 1e-6 * direction)) / 2e-6
    terms = prior.gradient(image) * direction
    np.testing.assert_allclose(terms.sum(), slope, atol=1e-5 * np.abs(terms).sum())


@pytest.mark.parametrize(
    ("kind", "grid"),
    [*itertools.product(POTENTIALS, [GRID]), (priors.RelativeDifference, jp.ImageGrid((3, 2, 4), (1, 3, 2)))],
)
def test_value_and_gradient_are_those_of_the_double_sum(kind, grid):
    image, kappa, direction = np.random.default_rng(0).random((3, *grid.shape))
    keywords, potential = POTENTIALS[kind]
    prior = kind(grid, beta=0.7, kappa=kappa, **keywords)
    assert_matches(prior, lambda x: 0.7 * double_sum(grid, potential, x, kappa), image, direction)
    a, b = jnp.asarray(image), jnp.asarray(kappa)
    np.testing.assert_allclose(prior.stiffness(a, b) * (a - b), prior.slope(a, b), rtol=1e-5)


def test_derivatives_by_the_image_and_the_parameters_are_those_of_the_double_sum():
    image, kappa, image_change, kappa_change = np.random.default_rng(3).random((4, *GRID.shape), np.float32)
    keywords, potential = POTENTIALS[priors.RelativeDifference]

    def penalty(image, beta, kappa):
        return priors.RelativeDifference(GRID, beta, kappa=kappa, **keywords)(image)

    def expected(step):
        x, k = image + step * np.float64(image_change), kappa + step * np.float64(kappa_change)
        return (0.7 + step) * double_sum(GRID, potential, x, k)

    by_image, by_beta, by_kappa = jax.jit(jax.grad(penalty, (0, 1, 2)))(image, 0.7, kappa)
    slope = (by_image * image_change).sum() + by_beta + (by_kappa * kappa_change).sum()
    np.testing.assert_allclose(slope, (expected(1e-6) - expected(-1e-6)) / 2e-6, rtol=1e-5)


PAIR = priors.RelativeDifference(jp.ImageGrid((1, 2), 1.0))
value_and_grad = eqx.filter_jit(jax.value_and_grad(lambda image, prior: prior(image)))


@pytest.mark.parametrize("unit", [1.0, 1e-30, 1e30, 0.0])
def test_relative_difference_of_one_pair_in_any_unit(unit):
    image = jnp.array([[1.0, 3.0]]) * unit
    value, gradient = value_and_grad(image, PAIR)
    np.testing.assert_allclose(value, 0.5 * unit, rtol=1e-6)
    for found in (gradient, PAIR.gradient(image)):
        np.testing.assert_allclose(found, np.array([[-0.4375, 0.3125]]) * (unit > 0), rtol=1e-6)


@given(st.lists(st.sampled_from([0.0, 1e-30, 1e-3, 1.0, 7.0]), min_size=2, max_size=2))
def test_relative_difference_is_finite_and_homogeneous_at_zeros(values):
    image = jnp.array([values])
    value, gradient = value_and_grad(image, PAIR)
    np.testing.assert_allclose(gradient, PAIR.gradient(image), atol=1e-6, equal_nan=False)
    np.testing.assert_allclose((gradient * image).sum(), value, rtol=1e-5, equal_nan=False)


def test_bowsher_keeps_the_most_similar_neighbours():
    image, anatomy, direction = np.random.default_rng(1).random((3, *GRID.shape))

    def chosen(j, shape):
        return sorted(neighbours_of(j, shape), key=lambda k: abs(anatomy[k] - anatomy[j]))[:4]

    prior, potential = priors.bowsher(priors.Quadratic(GRID), anatomy), POTENTIALS[priors.Quadratic][1]
    assert_matches(prior, lambda x: double_sum(GRID, potential, x, 1 + 0 * x, chosen), image, direction)


def test_default_curvature_bounds_a_dense_hessian():
    curvature = eqx.filter_jit(priors.Function(lambda x: x.sum() ** 2, beta=0.5).curvature)(jnp.ones(100))
    assert (
        1 < (1 / curvature).sum() < 2.01
    )  # The largest eigenvalue of a matrix of ones over diag(curvature).


def test_kernel_is_a_gaussian_mean_of_the_nearest_features():
    rng = np.random.default_rng(2)
    features, (x, y) = rng.random((2, *GRID.shape)), rng.random((2, *GRID.shape))
    scaled = np.moveaxis(features / features.std(axis=(1, 2), keepdims=True), 0, -1)
    matrix = np.zeros(GRID.shape * 2)
    for j in np.ndindex(GRID.shape):
        distance = {k: np.mean((scaled[j] - scaled[k]) ** 2) for k in [j, *neighbours_of(j, GRID.shape, 2)]}
        for k in sorted(distance, key=distance.get)[:11]:
            matrix[j + k] = np.exp(-distance[k] / (2 * 0.8**2))
        matrix[j] /= matrix[j].sum()
    kernel = priors.KernelOperator(GRID, features, neighbours=11, sigma=0.8)
    np.testing.assert_allclose(kernel(x), np.tensordot(matrix, x), rtol=1e-5)
    np.testing.assert_allclose(kernel.T(y), np.tensordot(y, matrix), rtol=1e-5)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: priors.Quadratic(GRID, beta=-1), "`beta` is negative"),
        (lambda: priors.Function(jnp.sum, beta=-1), "`beta` is negative"),
        (lambda: priors.Quadratic(GRID, beta=np.ones(GRID.shape)), "one number"),
        (lambda: priors.Quadratic(GRID, kappa=-np.ones(GRID.shape)), "`kappa` is negative"),
        (lambda: priors.Quadratic(GRID, kappa=np.ones((5, 4))), "`kappa` has shape"),
        (lambda: priors.RelativeDifference(GRID, gamma=np.nan), "`gamma` is NaN"),
        (lambda: priors.Huber(GRID, delta=0), "`delta` must be positive"),
        (lambda: priors.Quadratic(GRID)(np.ones((5, 4))), "`image` has shape"),
        (lambda: priors.Function(jnp.square)(np.ones(3)), "must return a scalar"),
        (lambda: priors.bowsher(priors.Quadratic(GRID), np.ones((8, 10))), "resample it"),
        (lambda: priors.bowsher(priors.Quadratic(GRID), np.full(GRID.shape, np.nan)), "NaN"),
        (lambda: priors.bowsher(priors.Quadratic(GRID), np.ones(GRID.shape), 9), "at most 8"),
        (lambda: priors.KernelOperator(GRID, np.ones((8, 10))), "resample it"),
        (lambda: priors.KernelOperator(GRID, np.ones(GRID.shape), 26), "larger radius"),
        (lambda: priors.KernelOperator(GRID, np.ones(GRID.shape), sigma=0), "`sigma` must be positive"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises(ValueError, match=message):
        make()
