import jax
import numpy as np
import pytest

import jaxpet as jp
from jaxpet._checks import check_shape

RNG = np.random.default_rng(0)
MATRIX, IMAGE = RNG.random((5, 3, 4)), RNG.random(4)
FACTORS, BACKGROUND = RNG.random(3), RNG.random((5, 1))
A = jp.MatrixOperator(MATRIX.reshape(15, 4), out_shape=(5, 3))
MODEL, TRUES = jp.EmissionModel(A, FACTORS, BACKGROUND), FACTORS * (MATRIX @ IMAGE)


def test_factors_and_background_broadcast():
    np.testing.assert_allclose(MODEL.mean(IMAGE), TRUES + BACKGROUND, rtol=1e-6)
    np.testing.assert_allclose(MODEL.sensitivity(), np.einsum("r,vrx->x", FACTORS, MATRIX), rtol=1e-6)
    np.testing.assert_allclose(MODEL.total_background(), 3 * BACKGROUND.sum(), rtol=1e-6)


def test_a_short_subset_ends_with_a_view_that_expects_nothing():
    expected = np.r_[(TRUES + BACKGROUND)[1::2], np.zeros((1, 3))]
    np.testing.assert_allclose(jax.jit(lambda q: MODEL.subset(q, 2).mean(IMAGE))(1), expected, rtol=1e-6)


def test_scaling_to_a_count_level_acts_like_a_longer_scan():
    mean = TRUES + BACKGROUND
    np.testing.assert_allclose(
        MODEL.with_total_counts(1e6, IMAGE).mean(IMAGE), 1e6 * mean / mean.sum(), rtol=1e-5
    )


@pytest.mark.parametrize("background", [0.0, BACKGROUND])
def test_a_background_fraction_keeps_the_backgrounds_shape_or_is_uniform(background):
    model = jp.EmissionModel(A, FACTORS, background).with_total_counts(1e3, IMAGE, background_fraction=0.3)
    shape = np.broadcast_to(background if np.any(background) else 1, (5, 3))
    np.testing.assert_allclose(
        model.mean(IMAGE), 700 * TRUES / TRUES.sum() + 300 * shape / shape.sum(), rtol=1e-5
    )


def test_samples_scatter_about_the_mean_and_a_bad_traced_image_gives_nan():
    model = MODEL.with_total_counts(1e7, IMAGE)
    keys, images = jax.random.split(jax.random.key(0), 3), np.array([IMAGE, IMAGE, -9 * IMAGE])
    (first, second, bad), mean = (
        np.asarray(jax.vmap(model.sample)(keys, images)),
        np.asarray(model.mean(IMAGE)),
    )
    assert 0.5 < np.std((np.array([first, second]) - mean) / np.sqrt(mean)) < 1.5
    assert (first != second).any() and np.isnan(bad).any()


BAD = {
    "does not broadcast": lambda: jp.EmissionModel(A, factors=np.ones(5)),
    "`background` is negative in 5 of 5": lambda: jp.EmissionModel(A, background=-BACKGROUND),
    "`factors` is NaN": lambda: jp.EmissionModel(A, factors=np.nan),
    "`image` has shape": lambda: MODEL.mean(np.ones(5)),
    "`image` is negative": lambda: MODEL.sample(jax.random.key(0), -IMAGE),
    "gives no counts": lambda: MODEL.with_total_counts(10, 0 * IMAGE),
    "`total` has shape": lambda: MODEL.with_total_counts(IMAGE, 10),
    "`counts` is negative": lambda: jp.deviance(-IMAGE, IMAGE),
    "below 1": lambda: MODEL.with_total_counts(10, IMAGE, background_fraction=30),
    "Give one number": lambda: check_shape("beta", np.ones(3), ()),
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_values_are_explained(cause):
    with pytest.raises(ValueError, match=cause):
        BAD[cause]()


def test_arguments_of_the_wrong_kind_are_explained():
    with pytest.raises(TypeError, match="MatrixOperator"):
        jp.EmissionModel(MATRIX)
    with pytest.raises(TypeError, match="`background` is None"):
        jp.EmissionModel(A, background=None)
    for arguments in ((0, IMAGE), (IMAGE, jax.random.key(0))):
        with pytest.raises(TypeError, match="must be a JAX key"):
            MODEL.sample(*arguments)
    phantom = jp.phantoms.shepp_logan(jp.ImageGrid((2, 2), 100.0))
    for call in (A, MODEL.mean, lambda image: MODEL.sample(jax.random.key(0), image)):
        with pytest.raises(TypeError, match=r"`\.activity`"):
            call(phantom)
