"""Checks that need four devices. JAX fixes their number as it starts, so `test_devices.py` runs this file."""

import functools
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from devices.problems import GRID, assert_same, events, sinogram, tof_scan
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxpet as jp

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_disable_most_optimizations", True)
MESH = Mesh(np.array(jax.devices()), ("replicates",))


def collectives(program):
    """The kind and the number of elements of everything that devices exchange."""
    found = re.findall(
        r"= (\(.*?\)|\S+) (all-[a-z-]+?|collective-permute|reduce-scatter)(?:-start)?\(", program.as_text()
    )
    return [
        (kind, int(np.prod([int(n) for n in shape.split(",") if n])))
        for shapes, kind in found
        for shape in re.findall(r"\[([\d,]*)\]", shapes)
    ]


def compiled(function, *arguments):
    return jax.jit(function).lower(*arguments).compile()


def images_exchanged(program):
    return [(kind, size) for kind, size in collectives(program) if size > 1]


@pytest.mark.parametrize("problem", [sinogram, events])
def test_osem_is_unchanged_and_a_subset_needs_one_reduction(problem):
    model, counts = problem()
    sharded, expected = jp.shard(model), jp.osem(model, counts, 3, 2)
    placed = sharded.place(counts)
    program = compiled(lambda *scan: jp.osem(*scan, 3, 2), sharded, placed)
    result = program(sharded, placed)
    assert_same(result.image, expected.image)
    assert_same(result.history, expected.history)
    assert result.image.is_fully_replicated
    # The loop over subsets has one. A sinogram's loop over their sensitivities has another.
    reductions = 2 if problem is sinogram else 1
    assert images_exchanged(program) == [("all-reduce", np.prod(GRID.shape))] * reductions


@pytest.mark.parametrize("problem", [sinogram, events])
def test_each_device_holds_its_share(problem):
    model, counts = problem()
    sharded = jp.shard(model)
    placed, share = sharded.place(counts), model.views // 4 + 1
    axis = model.operator.view_axis
    for array in (placed, sharded.factors, sharded.background):
        assert [part.data.shape[axis] for part in array.addressable_shards] == [share] * 4
    for array in jax.tree.leaves(sharded.operator.shares):
        assert model.views not in array.shape
        assert array.addressable_shards[0].data.shape[0] == 1
    np.testing.assert_array_equal(sharded.collect(placed), counts)
    np.testing.assert_array_equal(jax.jit(type(sharded).place)(sharded, counts), placed)


@pytest.mark.parametrize(("views", "subsets"), [(16, 2), (23, 5), (3, 3)])
def test_subsets_hold_the_same_views_evenly(views, subsets):
    model = jp.shard(jp.EmissionModel(jp.MatrixOperator(np.ones((views, 2)))))
    numbers = model.place(np.arange(1, views + 1, dtype=np.int32))
    take = compiled(lambda model, data, q: model.subset_of(data, q, subsets), model, numbers, 0)
    assert not collectives(take)
    for q in range(subsets):
        part = np.asarray(take(model, numbers, q))
        assert part[part > 0].tolist() == list(range(1 + q, views + 1, subsets))
        assert len(part) == 4 * -(-views // (4 * subsets))


SOLVERS = {
    "mlem": lambda model, counts: jp.mlem(model, counts, 3),
    "map": lambda model, counts: jp.map_estimate(
        model, counts, jp.priors.RelativeDifference(GRID, beta=0.1, epsilon=0.01), 3
    ),
    "maxent": lambda model, counts: jp.maxent(model, counts, 400.0, tolerance=1e-5),
    "fbp": lambda model, counts: jp.fbp(model, counts, jp.ParallelBeam(10, 15, 4.0), GRID),
}


@pytest.mark.parametrize("name", SOLVERS)
def test_other_solvers_are_unchanged(name):
    model, counts = sinogram(dense=True)
    assert_same(SOLVERS[name](jp.shard(model), counts).image, SOLVERS[name](model, counts).image)


def test_mlaa_is_unchanged():
    model, counts, lines = tof_scan()
    one, many = (
        jp.mlaa(m, counts, lines, 1, total_activity=144, subsets=2) for m in (model, jp.shard(model))
    )
    assert_same(many.image, one.image)
    assert_same(many.mu, one.mu)


def test_a_network_that_convolves_sinograms_is_unchanged():
    model, counts = sinogram(dense=True)
    small = functools.partial(jp.nn.ConvNet, width=2)
    net = jp.nn.LearnedPrimalDual(2, 1, network=small, memory=1, start_iterations=0, key=jax.random.key(0))
    net = jax.tree.map(lambda leaf: np.asarray(leaf) + 0.05 if eqx.is_inexact_array(leaf) else leaf, net)
    assert_same(net(jp.shard(model), counts).image, net(model, counts).image)


def test_gradients_pass_through_sharding():
    model, counts = sinogram(dense=True)

    def gradient(spread):
        def loss(model):
            return (jp.osem(spread(model), counts, 2, 1).image ** 2).sum()

        return jax.jit(jax.grad(loss))(model)

    for one, many in zip(*(jax.tree.leaves(gradient(f)) for f in (lambda m: m, jp.shard)), strict=True):
        assert_same(many, one)


def test_replicates_stay_on_their_devices():
    model, counts = sinogram()
    scales = np.arange(1, 9, dtype=np.float32).reshape(-1, *(1,) * counts.ndim)
    batch = jax.device_put(scales * counts[None], NamedSharding(MESH, P("replicates")))
    program = compiled(jax.vmap(lambda counts: jp.osem(model, counts, 3, 2).image), batch)
    images = program(batch)
    assert images.sharding.is_equivalent_to(batch.sharding, 3)
    assert not collectives(program)
    assert_same(images[0], jp.osem(model, counts, 3, 2).image)


def test_replicates_and_views_share_a_mesh():
    model, counts = sinogram(dense=True)
    mesh = jax.make_mesh((2, 2), ("replicates", "views"), axis_types=(AxisType.Auto,) * 2)
    sharded = jp.shard(model, mesh, "views")
    batch = jax.device_put(np.stack([counts, counts // 2] * 2), NamedSharding(mesh, P("replicates", "views")))
    solve = jax.vmap(lambda model, counts: jp.osem(model, counts, 3, 2).image, (None, 0))
    program = compiled(solve, sharded, batch)
    assert max(size for _, size in collectives(program)) == 2 * np.prod(GRID.shape)
    assert {kind for kind, _ in collectives(program)} == {"all-reduce"}
    assert_same(program(sharded, batch)[2], jp.osem(model, counts, 3, 2).image)


def test_a_training_batch_exchanges_only_gradients():
    model, counts = sinogram(dense=True)
    small = functools.partial(jp.nn.ConvNet, width=2)
    net = jp.nn.UnrolledEM(2, 1, network=small, memory=0, start_iterations=0, key=jax.random.key(0))
    batch = jax.device_put(np.stack([counts] * 4), NamedSharding(MESH, P("replicates")))
    gradient = eqx.filter_grad(lambda net, batch: jax.vmap(lambda y: net(model, y).image)(batch).var())
    program = eqx.filter_jit(gradient).lower(net, batch).compile().compiled
    assert {kind for kind, _ in collectives(program)} == {"all-reduce"}


def test_a_projector_has_the_right_gradient_under_shard_map():
    A, weights = sinogram()[0].operator, np.random.default_rng(0).random((4, 10, 15), np.float32)
    total = jax.shard_map(
        lambda x, w: jax.lax.psum((A(x) * w[0]).sum(), "replicates"),
        mesh=MESH,
        in_specs=(P(), P("replicates")),
        out_specs=P(),
    )
    assert_same(jax.jit(jax.grad(total))(jnp.ones(GRID.shape), weights), A.T(weights.sum(axis=0)))


def test_padding_gets_no_background():
    model, image = jp.EmissionModel(sinogram(dense=True)[0].operator), np.ones(GRID.shape)
    sharded, model = (m.with_total_counts(1e4, image, 0.3) for m in (jp.shard(model), model))
    assert_same(sharded.mean(image), sharded.place(model.mean(image)))


def test_mistakes_are_named():
    model, counts = sinogram(dense=True)
    sharded = jp.shard(model)
    for message, call in {
        "sharded already": lambda: jp.shard(sharded),
        "has the axes": lambda: jp.shard(model, MESH, "views"),
        "is for list mode": lambda: jp.shard(model, own_events=True),
        "does not broadcast": lambda: jp.shard(model, factors=np.ones((11, 15))),
        "`background` has negative": lambda: jp.shard(model, background=-1.0),
        r"shape \(10, 15\) is needed": lambda: jp.mlem(sharded, counts[1:]),
        "`counts` has negative": lambda: jp.mlem(sharded, -1.0 * counts),
        "same geometry": lambda: sharded.place(counts[1:]),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
