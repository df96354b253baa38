import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jaxpet as jp

RNG = np.random.default_rng(0)
M, N, X = RNG.normal(size=(6, 4)), RNG.normal(size=(4, 4)), RNG.normal(size=4)


def uneven(rows, columns):
    """Empty rows, short rows and one full row."""
    matrix = RNG.normal(size=(rows, columns)) * (RNG.random((rows, columns)) < 0.2 * RNG.random((rows, 1)))
    matrix[:3], matrix[-2] = 0, 1
    return matrix


@jax.jit
def whole_and_part(A, views, x, y):
    part = A.take_views(views)
    return A(x), A.T(y), part(x), part.T(y[views])


@pytest.mark.parametrize(
    ("matrix", "out_shape", "convert"),
    [
        (uneven(24, 9), (12, 2), np.asarray),
        (uneven(24, 9), (12, 2), scipy.sparse.csc_matrix),  # few views, so the subset is cut from the whole
        (uneven(60, 300), (60,), scipy.sparse.csr_array),
        (uneven(2000, 500), (20, 100), scipy.sparse.coo_array),
        (np.zeros((20, 3)), (20,), scipy.sparse.csr_array),
    ],
)
def test_a_matrix_and_its_views_multiply_as_in_numpy(matrix, out_shape, convert):
    views = np.array([out_shape[0] - 2, 0, out_shape[0] - 1, 5, 5])
    x, y = RNG.normal(size=matrix.shape[1]), RNG.normal(size=out_shape)
    full = matrix.reshape(*out_shape, -1)
    expected = (
        full @ x,
        np.tensordot(y, full, y.ndim),
        full[views] @ x,
        np.tensordot(y[views], full[views], y.ndim),
    )
    actual = whole_and_part(jp.MatrixOperator(convert(matrix), out_shape=out_shape), views, x, y)
    for result, reference in zip(actual, expected, strict=True):
        np.testing.assert_allclose(result, reference, atol=1e-5 * np.abs(reference).max())


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
def test_a_subset_makes_nothing_as_long_as_the_whole_projection(convert):
    A = jp.MatrixOperator(convert(uneven(37 * 11, 9)), out_shape=(37, 11))

    def there_and_back(A, views, x):
        return A.take_views(views).T(A.take_views(views)(x))

    text = jax.jit(there_and_back).lower(A, np.arange(2), np.ones(9)).as_text()
    assert "tensor<2x11xf32>" in text and "tensor<37x11xf32>" not in text


def test_repeated_sparse_entries_add_up_and_integers_are_accepted():
    A = jp.MatrixOperator(scipy.sparse.coo_array(([1, 2, 4], ([0, 0, 1], [1, 1, 0]))))
    np.testing.assert_array_equal(A([1, 10]), [30, 4])


def test_algebra_follows_the_matrices():
    A, B = jp.MatrixOperator(M), jp.MatrixOperator(N)
    np.testing.assert_allclose((np.float32(3) * -(A @ B.T) / 2)(X), -1.5 * M @ N.T @ X, rtol=1e-5)
    assert A.T.T is A


def test_a_dense_matrix_and_a_scale_are_differentiable():
    by_matrix, by_scale = jax.jit(jax.grad(lambda m, s: (s * jp.MatrixOperator(m))(X).sum(), (0, 1)))(M, 2.0)
    np.testing.assert_allclose(by_matrix, np.tile(2 * X, (6, 1)), rtol=1e-6)
    np.testing.assert_allclose(by_scale, (M @ X).sum(), rtol=1e-5)


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda A: jp.MatrixOperator(X), ValueError, "Reshape it"),
        (lambda A: jp.MatrixOperator(M * np.nan), ValueError, "NaN"),
        (lambda A: jp.MatrixOperator(scipy.sparse.csr_array(M * 1j)), ValueError, "complex"),
        (lambda A: jp.MatrixOperator(M, (2, 3)), ValueError, "6 entries, but the matrix has 4"),
        (lambda A: jp.MatrixOperator(M, (-2, -2)), ValueError, "`in_shape` must be at least 1"),
        (lambda A: jp.MatrixOperator(M, out_shape=6), ValueError, "tuple"),
        (lambda A: A(np.ones(5)), ValueError, r"shape \(5,\), but shape \(4,\)"),
        (lambda A: A(np.ones((3, 4))), ValueError, "vmap"),
        (lambda A: A(X * 1j), ValueError, "Complex"),
        (lambda A: A @ X, TypeError, r"write `A\(x\)`"),
        (lambda A: A @ A, ValueError, "check their order"),
        (lambda A: A * jnp.ones(6), ValueError, "`factors`"),
        (lambda A: A * A, ValueError, "`@`"),
    ],
)
def test_misuse_is_explained(call, error, cause):
    with pytest.raises(error, match=cause):
        call(jp.MatrixOperator(M))
