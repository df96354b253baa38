"""Derivatives of EM and OSEM. scripts/derivative_checks.py runs the same checks on every projector."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from differences import errors, not_finite
from quick_compilation import unoptimised  # noqa: F401

import jaxpet as jp


@pytest.mark.parametrize(("kind", "solver"), [("lines", "mlem"), ("matrix", "osem")])
@pytest.mark.slow
def test_both_modes_agree_with_differences(float64, kind, solver):
    assert {name: pair for name, pair in errors(kind, solver).items() if not np.max(pair) < 1e-6} == {}


@pytest.mark.slow
def test_derivatives_are_finite_in_float32():
    assert not_finite("matrix", "osem") == []


def test_a_voxel_at_zero_with_a_large_gain_spoils_no_gradient():
    # The second voxel would grow 1000-fold in each iteration, if it were not 0.
    operator = jp.MatrixOperator(np.eye(2, dtype=np.float32))

    def total(counts, init):
        return jp.mlem(
            jp.EmissionModel(operator, background=np.array([0, 1e-3])), counts, 20, init
        ).image.sum()

    by_counts, by_init = jax.jit(jax.grad(total, (0, 1)))(jnp.array([5.0, 1]), jnp.array([2.0, 0]))
    np.testing.assert_allclose(by_counts, [1, 0], atol=1e-6)
    np.testing.assert_allclose(by_init, [0, 0], atol=1e-6)


def test_a_count_of_zero_has_a_derivative_even_where_it_empties_a_voxel():
    # One voxel in two bins, each its own subset: x becomes y0, then y0 y1 / (y0 + 1).
    model = jp.EmissionModel(jp.MatrixOperator(np.ones((2, 1), np.float32)), background=np.array([0.0, 1]))
    gradient = jax.jit(jax.grad(lambda counts: jp.osem(model, counts, 2, 1).image[0]))(jnp.array([0.0, 7]))
    np.testing.assert_allclose(gradient, [7, 0], rtol=1e-6)


def test_a_gradient_stores_one_image_for_each_iteration():
    bins, voxels = 4000, 50

    def scratch_bytes(iterations):
        def total(matrix, counts, factors):
            model = jp.EmissionModel(jp.MatrixOperator(matrix), factors)
            return jp.mlem(model, counts, iterations).image.sum()

        inputs = [np.ones(shape, np.float32) for shape in ((bins, voxels), bins, bins)]
        return jax.jit(jax.grad(total, (1, 2))).lower(*inputs).compile().memory_analysis().temp_size_in_bytes

    assert 0 < (scratch_bytes(200) - scratch_bytes(100)) / 100 < 1.5 * 4 * voxels
