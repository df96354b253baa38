"""What every operator must do. To test a new one, add it to `OPERATORS`."""

import functools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse

import jaxpet as jp
from jaxpet.projectors import detector_ring
from jaxpet.projectors.pairs import PairProjector

FLAT, VOLUME = jp.ImageGrid((4, 5), (2.0, 3.0)), jp.ImageGrid((2, 3, 4), (5.0, 7.0, 6.0), (1.0, 0.0, -2.0))
SCANNER = jp.Scanner.cylinder(radius_mm=25.0, crystals_per_ring=8, rings=2, ring_spacing_mm=6.0)
MATRIX = np.random.default_rng(0).normal(size=(24, 20)) * (np.random.default_rng(1).random((24, 20)) < 0.6)
ENDS = np.random.default_rng(2).uniform(-12, 12, (2, 9, 3))


class Smear(jp.LinearOperator):
    """A user's own operator: an asymmetric blur, with no adjoint of its own."""

    @property
    def in_shape(self):
        return FLAT.shape

    @property
    def out_shape(self):
        return FLAT.shape

    def apply(self, x):
        return x + 0.5 * jnp.pad(x, ((0, 0), (1, 0)))[:, :-1]


def matrix(convert=np.asarray):
    return jp.MatrixOperator(convert(MATRIX), FLAT.shape, (8, 3))


# Each is built in the precision under test. Its input needs an even number of voxels.
OPERATORS = {
    "dense": matrix,
    "sparse": lambda: matrix(scipy.sparse.coo_matrix),
    "sparse views": lambda: matrix(scipy.sparse.csr_array).take_views(jnp.array([6, 1])),
    "blur": lambda: jp.GaussianBlur(VOLUME, (4.0, 0.0, 40.0)),
    "scaled transpose": lambda: -(2.5 * (matrix() @ Smear()).T) / 3,
    "parallel beam after an asymmetric blur": lambda: (
        jp.projector(jp.ParallelBeam(3, 7, 2.5), FLAT) @ Smear()
    ),
    "tof sinogram": lambda: jp.projector(jp.SinogramGeometry(SCANNER, 3, tof=jp.TOF(2, 30.0, 40.0)), VOLUME),
    "lines": lambda: jp.projector(jp.Lines(*ENDS), VOLUME),
}
# These have tests of their own for the contract's mathematics.
OTHERS = {
    "motion": lambda: jp.RigidMotion(FLAT, (0.5, 1.0), 3.0),
    "crystal pairs": lambda: PairProjector.of(jp.SinogramGeometry(SCANNER, 3), VOLUME),
    "detector ring": lambda: detector_ring(FLAT, 6, 20.0),
    "events": lambda: jp.projector(jp.Lines(*ENDS, tof_mm=ENDS[0, :, 0], tof_fwhm_mm=9.0), VOLUME),
    "steep sinogram": lambda: jp.projector(
        jp.SinogramGeometry(
            jp.Scanner.cylinder(radius_mm=25.0, crystals_per_ring=8, rings=2, ring_spacing_mm=60.0), 3
        ),
        VOLUME,
    ),
}


# Compiling dominates, so one unoptimised program holds every transformation.
@functools.partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})
def transformed(A, images, directions, weights):
    def loss(x):
        y = A(x)
        return jnp.sum(weights * y**2) / 2, y

    def step(_, x):
        def along(direction):
            return jax.jvp(jax.grad(loss, has_aux=True), (x,), (direction,))

        return None, jax.vmap(jax.vmap(along, out_axes=(None, 0)), out_axes=(None, 0))(directions)

    return jax.lax.scan(step, None, images)[1], A.T(weights)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", OPERATORS)
def test_contract(name, dtype):
    with jax.enable_x64(dtype == np.float64):
        A, rng = OPERATORS[name](), np.random.default_rng(3)
        voxels = math.prod(A.in_shape)
        images, weights = rng.normal(size=(2, *A.in_shape)), rng.normal(size=A.out_shape)
        basis = np.eye(voxels).reshape(2, -1, *A.in_shape)
        results = transformed(A, *(values.astype(dtype) for values in (images, basis, weights)))
        assert {leaf.dtype for leaf in jax.tree.leaves(results)} == {np.dtype(dtype)}

        single = jax.ShapeDtypeStruct(A.in_shape, np.float32)
        assert jax.eval_shape(A, single).dtype == np.float32
        assert jax.eval_shape(A, jax.ShapeDtypeStruct(A.in_shape, np.int16)).dtype == np.float32
        lineax = A.as_lineax(dtype)
        assert (lineax.out_structure().shape, lineax.T.out_structure().shape) == (A.out_shape, A.in_shape)

    ((gradient, y), (hessian, columns)), back = jax.tree.map(lambda leaf: np.asarray(leaf, float), results)
    assert (y.shape[1:], back.shape) == (A.out_shape, A.in_shape)
    # Forward mode runs only the forward kernel, so this matrix knows nothing of the adjoint.
    dense, x, w = columns[0].reshape(voxels, -1).T, images.reshape(2, -1), weights.ravel()
    assert np.linalg.matrix_rank(dense) > 3
    curvature = dense.T @ (w[:, None] * dense)
    for actual, expected in [
        (y, x @ dense.T),
        (back, dense.T @ w),
        (gradient, x @ curvature),
        (hessian, np.array([curvature, curvature])),
    ]:
        error = np.linalg.norm(actual.ravel() - expected.ravel()) / np.linalg.norm(expected)
        # Projectors round their lines to 1e-10 of a voxel.
        assert error < (1e-5 if dtype == np.float32 else 1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", [name for name in OPERATORS | OTHERS if name != "dense"])
def test_fixed_tables_are_not_weights(name, dtype):
    with jax.enable_x64(dtype == np.float64):
        A = (OPERATORS | OTHERS)[name]()
        subset = jax.eval_shape(lambda A: A.take_views(jnp.arange(1)), A)
    # The dense matrix inside is the caller's own array.
    own = [MATRIX.shape] if name == "scaled transpose" else []
    assert [leaf.shape for leaf in jax.tree.leaves(A) if eqx.is_inexact_array(leaf)] == own
    assert [leaf.shape for leaf in jax.tree.leaves(subset) if leaf.dtype.kind == "f"] == own


def test_adamw_trains_a_width_and_leaves_the_operators_alone():
    A = 2 * matrix(scipy.sparse.csr_array) @ jp.GaussianBlur(FLAT, 3.0)
    x, optimiser = np.random.default_rng(0).random(FLAT.shape), optax.adamw(0.1, weight_decay=1e-3)
    y = A(jp.GaussianBlur(FLAT, 4.0)(x))

    def step(_, carry):
        net, state = carry
        gradient = eqx.filter_grad(lambda net: ((net[0](jp.GaussianBlur(FLAT, net[1])(x)) - y) ** 2).sum())(
            net
        )
        updates, state = optimiser.update(gradient, state, eqx.filter(net, eqx.is_inexact_array))
        return eqx.apply_updates(net, updates), state

    net = (A, jnp.float32(3))
    (trained, width), _ = jax.lax.fori_loop(
        0, 200, step, (net, optimiser.init(eqx.filter(net, eqx.is_inexact_array)))
    )
    assert trained == A
    assert width == pytest.approx(4, abs=0.01)


def test_tables_made_in_float64_work_outside_it():
    with jax.enable_x64(True):
        A = 0.1 * matrix(scipy.sparse.csr_array)
    np.testing.assert_allclose(A(np.ones(FLAT.shape)).ravel(), 0.1 * MATRIX.sum(axis=1), atol=1e-6)


def test_lineax_solves_regularised_least_squares():
    import lineax as lx

    A, y = matrix(scipy.sparse.csr_array), np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
    identity = lx.IdentityLinearOperator(jax.ShapeDtypeStruct(A.in_shape, np.float32))
    normal = lx.TaggedLinearOperator((A.T @ A).as_lineax() + identity, lx.positive_semidefinite_tag)
    x = lx.linear_solve(normal, A.as_lineax().T.mv(y), lx.CG(rtol=1e-5, atol=1e-5)).value
    expected = np.linalg.solve(MATRIX.T @ MATRIX + np.eye(20), MATRIX.T @ y.ravel())
    np.testing.assert_allclose(x.ravel(), expected, atol=1e-4)
