import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from quick_compilation import unoptimised  # noqa: F401

import jaxpet as jp
from jaxpet.uncertainty import ReplicateWarning, bootstrap, replicate_study

KEY = jax.random.key(0)
SEPARATE = jp.EmissionModel(jp.MatrixOperator(np.eye(3, dtype=np.float32)))
TRUTH, REGIONS = np.float32([0, 4, 1e7]), {"first two": np.array([True, True, False])}


def scaled(model, counts, by):
    return by * counts


def image_of(iterate):
    return iterate.image


@given(st.integers(0, 1000), st.floats(0.5, 2))
def test_a_linear_estimator_has_its_exact_bias_and_spread(seed, by):
    study = replicate_study(
        jax.random.key(seed), SEPARATE, TRUTH, scaled, 2000, regions=REGIONS, by=jnp.float32(by)
    )
    np.testing.assert_allclose(study.std, by * np.sqrt(TRUTH), rtol=0.08)
    assert (np.abs(study.bias - (by - 1) * TRUTH) <= 5 * study.standard_error).all()
    region, means = study.regions["first two"], np.asarray(study.region_means["first two"], float)
    assert region.truth == 2 and region.std == pytest.approx(by, rel=0.08)
    assert region.rmse == pytest.approx(np.sqrt(np.mean((means - 2) ** 2)), rel=1e-4)


@pytest.mark.slow
def test_any_batch_size_gives_the_statistics_of_a_plain_loop_and_traces_once(capsys):
    model = jp.EmissionModel(jp.MatrixOperator(np.random.default_rng(0).random((5, 3), np.float32)))
    truth, traces = np.float32([3, 10, 30]), []

    def estimator(model, counts):
        traces.append(1)
        return jp.mlem(model, counts, 4, record=image_of)

    scans = [model.sample(jax.random.fold_in(KEY, index), truth) for index in range(7)]
    images = np.stack([jp.mlem(model, counts, 4, record=image_of).history for counts in scans])
    for size in (1, 4, 4):
        study = replicate_study(
            KEY, model, truth, estimator, 7, regions=REGIONS, batch_size=size, progress=True
        )
        np.testing.assert_allclose(study.history.bias, images.mean(axis=0) - truth, rtol=1e-4)
        np.testing.assert_allclose(study.history.std, images.std(axis=0, ddof=1), rtol=1e-4)
        np.testing.assert_allclose(
            study.history.region_means["first two"], images[..., :2].mean(-1), rtol=1e-5
        )
        np.testing.assert_allclose(study.std, study.history.std[-1], rtol=1e-6)
        assert "7/7" in capsys.readouterr().err
    assert len(traces) == 2


def test_memory_does_not_grow_with_the_replicates():
    model = jp.EmissionModel(jp.MatrixOperator(np.ones((3, 5000), np.float32)))

    def spread(key):
        return replicate_study(
            key, model, np.ones(5000), jp.EmissionModel.backproject, 10_000, batch_size=4
        ).std

    assert jax.jit(spread).lower(KEY).compile().memory_analysis().temp_size_in_bytes < 50 * 4 * 5000


def test_replicates_without_an_image_are_reported_and_left_out():
    def fails_above(model, counts, limit):
        return jnp.where(counts[1] > limit, jnp.nan, counts)

    with pytest.warns(ReplicateWarning, match="with NOT_FINITE"):
        study = replicate_study(KEY, SEPARATE, TRUTH, fails_above, 50, regions=REGIONS, limit=jnp.int32(4))
    good = np.asarray(study.status) == jp.Status.OK
    assert 2 < study.replicates == good.sum() < 50
    assert study.mean[1] == pytest.approx(2 * np.asarray(study.region_means["first two"])[good].mean())
    with pytest.raises(ValueError, match="Too few are left"):
        replicate_study(KEY, SEPARATE, TRUTH, fails_above, 50, regions=REGIONS, limit=jnp.int32(-1))


def test_a_study_can_be_differentiated_by_the_estimators_parameters():
    def total_std(by):
        return replicate_study(KEY, SEPARATE, TRUTH, scaled, 5, by=by).std.sum()

    value, slope = jax.jit(jax.value_and_grad(total_std))(2.0)
    assert slope == pytest.approx(float(value) / 2, rel=1e-3)


@pytest.mark.parametrize("listed", [False, True])
def test_the_bootstrap_finds_the_poisson_spread_of_bins_and_of_events(listed):
    model, counts = SEPARATE, np.array([0, 9, 25])
    if listed:
        # The last event is padding.
        rows = jp.MatrixOperator(np.eye(3, dtype=np.float32).repeat([0, 9, 26], axis=0))
        model, counts = jp.ListModeModel(rows, np.ones(3, np.float32)), np.uint8(np.arange(35) < 34)
    study = bootstrap(KEY, model, counts, jp.mlem, 2000, iterations=1)
    np.testing.assert_allclose(study.mean, [0, 9, 25], rtol=0.03)
    np.testing.assert_allclose(study.std, [0, 3, 5], rtol=0.06)
    with pytest.raises(ValueError, match="no truth"):
        _ = study.bias


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: replicate_study(KEY, SEPARATE, -TRUTH), "`truth` is negative"),
        (lambda: replicate_study(KEY, SEPARATE, TRUTH, replicates=1), "at least 2"),
        (lambda: replicate_study(KEY, SEPARATE, TRUTH, batch_size=0), "at least 1"),
        (lambda: replicate_study(KEY, SEPARATE, TRUTH, 100), "Pass a function"),
        (lambda: replicate_study(KEY, SEPARATE, TRUTH, regions={"none": TRUTH < 0}), "selects no voxel"),
        (lambda: replicate_study(KEY, SEPARATE, TRUTH, lambda model, counts: counts.sum()), "ends in shape"),
        (lambda: bootstrap(KEY, SEPARATE, -TRUTH), "raw prompts"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
