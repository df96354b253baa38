import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpet.solvers.implicit import constant, with_implicit_derivatives


@jax.jit
def cube_root(values):
    root = jnp.cbrt(constant(values))
    preconditioner = jnp.where(root > 0, 1 / root**2, 0)
    return with_implicit_derivatives(root, lambda x: x**3 - values, preconditioner)


@pytest.mark.slow
def test_first_and_second_derivatives_in_both_modes(float64):
    values = jnp.array([[8.0, 0.0, 1.0], [27.0, 1.0, 0.0]])
    safe = np.where(values > 0, values, np.inf)
    for jacobian in (jax.jacfwd, jax.jacrev):
        diagonals = jax.vmap(jacobian(cube_root))(values).diagonal(axis1=1, axis2=2)
        np.testing.assert_allclose(diagonals, safe ** (-2 / 3) / 3, rtol=1e-9)
    hessian = jax.hessian(lambda v: cube_root(v).sum())(values[0])
    np.testing.assert_allclose(hessian, np.diag(-2 / 9 * safe[0] ** (-5 / 3)), atol=1e-9)


def test_a_failed_solve_gives_nan_and_a_large_one_succeeds():
    curvatures = jnp.geomspace(0.1, 1, 200_000)

    def total(target, steps):
        solution = constant(target / curvatures)
        ones = jnp.ones_like(solution)
        return with_implicit_derivatives(
            solution, lambda x: curvatures * x - target, ones, max_steps=steps
        ).sum()

    gradient = jax.jit(jax.grad(total), static_argnums=1)
    np.testing.assert_allclose(gradient(curvatures, 100), 1 / curvatures, rtol=1e-3)
    assert np.isnan(gradient(curvatures, 3)).all()


def test_coupled_pytree_in_any_unit():
    matrix = np.array([[2.0, 1, 0], [1, 3, 1], [0, 1, 4]], np.float32)

    @jax.jit
    def last_unknown(target, unit, order):
        def residual(parts):
            values = unit * (matrix @ jnp.append(*parts)) - target[order]
            return values[:2], values[2]

        x = constant(jnp.linalg.solve(matrix, target[order]) / unit)
        return with_implicit_derivatives((x[:2], x[2]), residual, (jnp.ones(2) / unit, 1 / unit))[1]

    for unit in (1e-20, 1.0, 1e20):
        gradient = jax.grad(last_unknown)(jnp.ones(3), unit, jnp.arange(3))
        np.testing.assert_allclose(gradient * unit, np.linalg.inv(matrix)[2], rtol=1e-4)
