import contextlib

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxpet as jp
from jaxpet._lengths import bucket_size
from jaxpet.models.padding import padded

GRID = jp.ImageGrid((6, 7), 3.0)
RNG = np.random.default_rng(0)
IMAGE = RNG.uniform(1, 2, GRID.shape).astype(np.float32)
EVENTS = jp.Lines(*RNG.uniform(-9, 9, (2, 60, 2)), tof_mm=RNG.uniform(-3, 3, 60), tof_fwhm_mm=8.0)
FACTORS = RNG.uniform(1, 2, 60)


def model_of(length):
    A = 2 * jp.projector(EVENTS[:length], GRID) @ jp.GaussianBlur(GRID, 2.0)
    return jp.ListModeModel(A, IMAGE, FACTORS[:length], background=0.1)


@contextlib.contextmanager
def compilations():
    seen = []

    def listen(event, *_, **details):
        if event.endswith("backend_compile_duration"):
            seen.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 2**31))
def test_buckets_are_tight_and_stable(length):
    size = bucket_size(length)
    assert length <= size < length + max(1024, length / 8)
    assert bucket_size(size) == size


def test_a_thousandfold_range_has_few_buckets():
    assert len({bucket_size(int(length)) for length in np.geomspace(2**13 + 1, 2**23, 5000)}) == 80


def test_padding_keeps_the_likelihood_and_every_subset():
    @jax.jit
    def of_subsets(model, counts):
        def one(index):
            subset, own = model.subset(index, 4), model.subset_of(counts, index, 4)
            return jax.value_and_grad(lambda image: subset.log_likelihood(own, image))(IMAGE)

        return jax.lax.map(one, np.arange(4))

    model, counts = model_of(50), RNG.integers(1, 4, 50)
    longer, more = padded(model, counts)
    assert longer.views == len(more) == 1024
    assert padded(longer, more)[0] is longer
    for actual, expected in zip(of_subsets(longer, more), of_subsets(model, counts), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


def test_other_models_and_wrong_counts_pass_through():
    binned, model, counts = jp.EmissionModel(jp.MatrixOperator(np.eye(2))), model_of(50), np.ones(50)
    assert padded(binned, counts)[0] is binned
    assert padded(model, counts[:49])[0] is model
    assert jax.eval_shape(lambda counts: padded(model, counts)[1], counts).shape == (50,)


def test_a_new_length_compiles_nothing():
    def use(length):
        model = model_of(length)
        A, counts = model.operator, EVENTS[:length].counts
        return A(IMAGE), A.T(FACTORS[:length]), padded(model, counts)

    whole, *_ = use(60)
    with compilations() as seen:
        forward, back, _ = use(41)
    assert seen == []
    np.testing.assert_allclose(forward, np.asarray(whole)[:41], rtol=1e-6)
    assert np.vdot(back, IMAGE) == pytest.approx(np.vdot(forward, FACTORS[:41]), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("run", [jp.mlem, jp.diagnostics.check_convergence])
def test_a_run_on_a_new_length_compiles_nothing_and_keeps_its_image(run):
    run(model_of(60), EVENTS.counts, 3)
    with compilations() as seen:
        model, counts = model_of(43), EVENTS[:43].counts
        image = run(model, counts, 3).image
    assert seen == []
    unpadded = jax.jit(lambda model, counts: jp.mlem(model, counts, 3).image)(model, counts)
    np.testing.assert_allclose(image, unpadded, rtol=1e-5, atol=1e-6)
