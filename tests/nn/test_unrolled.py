import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.extend.core import subjaxprs

import jaxpet as jp
from jaxpet.nn.em import merge

SMALL = functools.partial(jp.nn.ConvNet, width=4, depth=2)
KINDS = pytest.mark.parametrize("kind", [jp.nn.UnrolledEM, jp.nn.LearnedPrimalDual])


def biased(ndim, in_channels, out_channels, *, key):
    """A user's network, which is not equivariant by itself."""
    layer = eqx.nn.Conv(ndim, in_channels, out_channels, 1, key=key)
    return eqx.nn.Sequential([layer, eqx.nn.Lambda(jnp.tanh)])


def problem(image_shape=(3, 4), data_shape=(4, 6), seed=0):
    """The first voxel is unseen, the first bin dead, and the second has no counts."""
    rng = np.random.default_rng(seed)
    matrix = rng.random((np.prod(data_shape), np.prod(image_shape))) ** 4
    factors, background = rng.uniform(0.5, 1, (2, len(matrix)))
    matrix[:, 0] = factors[0] = background[0] = 0
    counts = rng.poisson(factors * (matrix @ rng.uniform(0, 20, matrix.shape[1])) + background).astype(float)
    counts[1] = 0
    operator = jp.MatrixOperator(matrix, image_shape, data_shape)
    return operator, *(values.reshape(data_shape) for values in (factors, background, counts))


@pytest.fixture
def trained(randomised):
    return functools.partial(randomised, iterations=2, network=biased, memory=1, start_iterations=0)


@eqx.filter_jit
def loss_and_gradient(arguments, operator):
    def loss(arguments):
        net, factors, background, counts = arguments
        result = net(jp.EmissionModel(operator, factors, background), counts)
        return jnp.sin(result.image / 20).sum(), result

    return eqx.filter_value_and_grad(loss, has_aux=True)(arguments)


def test_untrained_unrolled_em_is_em_after_osem():
    operator, factors, background, counts = problem((2, 3, 2))
    net = jp.nn.UnrolledEM(3, 3, network=SMALL, start_iterations=1, start_subsets=24, key=jax.random.key(0))
    result = net(jp.EmissionModel(operator, factors, background), counts, record=lambda it: it.image)

    matrix = factors.reshape(-1, 1) * np.asarray(operator.matrix, float)[:, 1:]
    image, images = np.full(11, counts.sum() / matrix.sum()), []
    for rows in [*np.arange(24).reshape(4, 6), *[np.arange(24)] * 3]:
        ratio = counts.ravel()[rows] / (matrix[rows] @ image + background.ravel()[rows] + 1e-300)
        image = image * (ratio @ matrix[rows]) / matrix[rows].sum(axis=0)
        images.append([0, *image])
    np.testing.assert_allclose(result.history.reshape(3, -1), images[4:], rtol=1e-4)
    np.testing.assert_array_equal(result.image, result.history[-1])


def test_primal_dual_with_silent_networks_is_close_to_em(trained):
    operator, factors, background, counts = problem((2, 3, 2), (2, 2, 2, 3))
    model, start = jp.EmissionModel(operator, factors, background), np.arange(12.0).reshape(2, 3, 2)
    image = trained(jp.nn.LearnedPrimalDual, 3, iterations=1, size=0)(model, counts, start).image
    np.testing.assert_allclose(image, jax.jit(jp.em_step)(model, counts, start), rtol=0.03)


@given(st.floats(0, 1e3), st.floats(-1e3, 1e3), st.floats(1e-3, 1e3))
def test_merge_minimises_the_penalised_surrogate(em, proposal, strength):
    x = float(jax.jit(merge)(*np.float32([em, proposal, strength])))
    terms = np.array([strength * x**2, x, -strength * proposal * x, -em])
    assert x >= max(0, proposal - 1 / strength) * (1 - 1e-3)
    assert abs(terms.sum()) <= 1e-5 * np.abs(terms).sum() + 1e-10


@KINDS
@pytest.mark.parametrize("unit", [1e-10, 1e10])
def test_any_network_is_equivariant_to_units_and_count_level(kind, unit, trained, float64):
    net, (operator, factors, background, counts) = trained(kind, 2), problem()
    (_, plain), _ = loss_and_gradient((net, factors, background, counts), operator)
    (_, scaled), _ = loss_and_gradient((net, factors * unit, 7 * background, 7 * counts), operator)
    np.testing.assert_allclose(scaled.image * unit, 7 * plain.image, rtol=1e-9)
    assert plain.image[0, 0] == 0 and plain.image.ravel()[1:].min() > 0


@KINDS
def test_gradients_match_central_differences(kind, trained, float64):
    operator, *data = problem()
    point, rng = (trained(kind, 2), *data), np.random.default_rng(1)
    gradient = loss_and_gradient(point, operator)[1]
    for index in range(4):
        part = eqx.filter(point[index], eqx.is_array)
        step = jax.tree.map(lambda values: 1e-5 * values * rng.normal(size=values.shape), part)
        ends = [
            eqx.apply_updates(point[index], jax.tree.map(lambda s, sign=sign: sign * s, step))
            for sign in (1, -1)
        ]
        ahead, behind = (
            loss_and_gradient((*point[:index], end, *point[index + 1 :]), operator)[0][0] for end in ends
        )
        slope = sum(map(np.vdot, jax.tree.leaves(gradient[index]), jax.tree.leaves(step)))
        assert slope == pytest.approx(float(ahead - behind) / 2, rel=1e-5)


@KINDS
def test_float32_survives_empty_and_bad_scans(kind, trained):
    net, (operator, factors, background, counts) = trained(kind, 2, network=SMALL, size=0.5), problem()
    for data, status in [
        (counts, jp.Status.OK),
        (0 * counts, jp.Status.OK),
        (counts - 1, jp.Status.INVALID_INPUT),
    ]:
        (_, result), gradient = loss_and_gradient((net, factors, 0 * background, data), operator)
        assert result.status == status
        assert result.image.any() == (data is counts)
        assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


def test_a_batch_with_its_own_attenuation_shares_each_projection(trained):
    grid = jp.ImageGrid((8, 8), 4.0)
    A, net = jp.projector(jp.ParallelBeam(4, 9, 4.0), grid), trained(jp.nn.UnrolledEM, 2, start_iterations=1)

    def reconstruct(mu, counts):
        return net(jp.EmissionModel(A, jp.attenuation_factors(A, mu)), counts).image

    def batch_sizes(jaxpr):
        own = {eqn.invars[0].aval.shape[-1] for eqn in jaxpr.eqns if eqn.primitive.name == "jaxpet_linear"}
        return own.union(*map(batch_sizes, subjaxprs(jaxpr)))

    traced = jax.make_jaxpr(jax.vmap(reconstruct))(np.zeros((5, *grid.shape)), np.ones((5, *A.out_shape)))
    assert batch_sizes(traced.jaxpr) == {5}


def test_new_attenuation_does_not_recompile(trained):
    traces, net = [], trained(jp.nn.UnrolledEM, 2)
    operator, factors, background, counts = problem()

    def record(iterate):
        traces.append(iterate)

    images = [
        net(jp.EmissionModel(operator, factors**n, background), counts, record=record).image for n in (1, 2)
    ]
    assert len(traces) == 1
    assert not np.allclose(*images)


def test_bad_arguments_name_their_cause(trained):
    operator, _, _, counts = problem()
    model = jp.EmissionModel(operator)
    with pytest.raises(ValueError, match="built for 3D images"):
        trained(jp.nn.UnrolledEM, 3)(model, counts)
    with pytest.raises(ValueError, match="`counts` is negative"):
        trained(jp.nn.UnrolledEM, 2)(model, counts - 1)
    with pytest.raises(ValueError, match="`iterations` must be at least 1"):
        trained(jp.nn.UnrolledEM, 2, iterations=0)
    with pytest.raises(ValueError, match="pad its convolutions"):
        trained(jp.nn.UnrolledEM, 2, network=functools.partial(eqx.nn.Conv, kernel_size=3))(model, counts)
    with pytest.raises(ValueError, match="Use `UnrolledEM` for list mode"):
        trained(jp.nn.LearnedPrimalDual, 2)(jp.EmissionModel(problem(data_shape=(24,))[0]), counts.ravel())
