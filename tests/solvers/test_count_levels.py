"""The defaults keep a region's activity from a handful of counts to a billion."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxpet as jp
from jaxpet.pipeline.methods import solve
from jaxpet.solvers import SparseSubsetsWarning
from jaxpet.solvers.subsets import most_subsets, nested_order

GRID, BEAM = jp.ImageGrid((24, 24), 10.0), jp.ParallelBeam(144, 25, 10.0)
BODY = np.hypot(*np.ix_(*GRID.axes_mm())) < 85
REPLICATES = 20


def scans(total, background):
    model = jp.EmissionModel(jp.projector(BEAM, GRID), background=np.ones(()))
    model = model.with_total_counts(total, BODY, background)
    return model, np.random.default_rng(0).poisson(model.mean(BODY), (REPLICATES, *BEAM.shape))


def body_mean(results):
    return np.mean([np.asarray(result.image)[BODY] for result in results])


@pytest.mark.slow
@pytest.mark.parametrize("background", [0.0, 0.3])
@pytest.mark.parametrize("total", [1e2, 1e3, 1e4, 1e5, 1e9])
def test_the_body_mean_is_that_of_mlem(total, background):
    model, replicates = scans(total, background)
    expected = body_mean(jp.mlem(model, counts) for counts in replicates)
    for algorithm in ("osem", "map"):
        found = body_mean(solve(model, counts, GRID, algorithm) for counts in replicates)
        assert found == pytest.approx(expected, rel=0.05), algorithm


@pytest.mark.slow
def test_the_default_prior_keeps_a_sparse_volumes_mean():
    scanner = jp.Scanner.cylinder(radius_mm=200.0, crystals_per_ring=72, rings=3, ring_spacing_mm=20.0)
    grid, body = jp.ImageGrid((5, 24, 24), 10.0), np.stack([BODY] * 5)
    model = jp.EmissionModel(jp.projector(jp.SinogramGeometry(scanner, 29), grid))
    model = model.with_total_counts(1e3, body, 0.3)
    replicates = np.random.default_rng(2).poisson(model.mean(body), (5, *model.data_shape))
    found, expected = (
        np.mean([np.asarray(solve(model, counts, grid, name).image)[body] for counts in replicates])
        for name in ("map", "mlem")
    )
    assert found == pytest.approx(expected, rel=0.05)


@pytest.mark.slow
def test_traced_counts_choose_the_same_subsets_for_each_replicate():
    model, _ = scans(1e6, 0.0)
    means = np.multiply.outer([1e-4, 4e-3, 1e-2, 1], model.mean(BODY))
    batch = np.random.default_rng(1).poisson(means)
    results = jax.jit(jax.vmap(lambda counts: jp.osem(model, counts)))(batch)
    assert results.iterations.tolist() == [48, 16, 8, 2]
    for counts, image in zip(batch, results.image, strict=True):
        np.testing.assert_allclose(image, jp.osem(model, counts).image, atol=1e-4 * image.max())
    np.testing.assert_allclose(
        results.image[0], jp.mlem(model, batch[0], 48).image, atol=1e-4 * results.image[0].max()
    )


@pytest.mark.slow
def test_sparse_events_and_networks_keep_their_activity():
    scan = jp.listmode.Scan(BEAM, GRID)
    events = scan.simulate(jax.random.key(0), BODY, trues=300)
    model = scan.model(events)
    expected = body_mean([jp.mlem(model, events.counts)])
    network = jp.nn.UnrolledEM(2, 1, key=jax.random.key(0))
    for result in jp.osem(model, events.counts), network(model, events.counts):
        assert body_mean([result]) == pytest.approx(expected, rel=0.05)
    with pytest.warns(SparseSubsetsWarning, match="With 21 subsets"):
        jp.osem(model, events.counts, 21)
    with pytest.raises(ValueError, match="exceeds"):
        jp.osem(model, events.counts, len(events) + 1)


def test_subsets_that_see_unequal_shares_are_merged():
    matrix = np.random.default_rng(0).random((24, 3))
    counts = 1e4 * matrix.sum(axis=1)
    for factors, passes in (np.ones(24), 12), (np.tile([1, 0.01], 12), 48):
        model = jp.EmissionModel(jp.MatrixOperator(matrix), factors)
        assert jp.osem(model, factors * counts).iterations == passes


@given(st.integers(1, 2000))
def test_runs_of_small_subsets_make_up_the_subsets_of_each_divisor(views):
    count = most_subsets(jp.EmissionModel(jp.MatrixOperator(np.ones((views, 1)))))
    assert count == 1 or 6 * count <= views
    order = nested_order(count)
    assert sorted(order) == list(range(count))
    while count > 1:
        count //= 2 if count % 2 == 0 else 3
        assert (np.reshape(order, (count, -1)) % count == np.array(nested_order(count))[:, None]).all()


def test_em_refuses_starts_that_it_cannot_use():
    model, counts = jp.EmissionModel(jp.MatrixOperator(np.eye(2))), np.ones(2)
    with pytest.raises(ValueError, match="`image` is negative"):
        jp.em_step(model, counts, -counts)
    assert np.isnan(jax.jit(jp.em_step)(model, counts, jnp.array([1.0, -1.0]))).all()
    assert jax.jit(lambda init: jp.mlem(model, counts, 1, init).status)(0 * counts) == jp.Status.INVALID_INPUT
