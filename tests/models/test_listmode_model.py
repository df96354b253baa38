"""The list-mode model on a small matrix, whose rows are repeated once for each count."""

import jax
import numpy as np
import pytest

import jaxpet as jp

RNG = np.random.default_rng(0)
MATRIX, FACTORS, BACKGROUND = RNG.random((12, 5)), RNG.uniform(0.5, 1, 12), RNG.uniform(0, 2, 12)
IMAGE = RNG.uniform(1, 3, 5)
COUNTS = RNG.poisson(FACTORS * (MATRIX @ IMAGE) + BACKGROUND)
BINS = RNG.permutation(np.arange(12).repeat(COUNTS))
SENSITIVITY, ONES = FACTORS @ MATRIX, np.ones(len(BINS), np.uint8)


def make(sensitivity=SENSITIVITY):
    operator = jp.MatrixOperator(MATRIX[BINS])
    return jp.ListModeModel(
        operator, sensitivity, FACTORS[BINS], BACKGROUND[BINS], total_background=BACKGROUND.sum()
    )


def poisson(image):
    mean = FACTORS * (MATRIX @ image) + BACKGROUND
    return COUNTS @ np.log(mean) - mean.sum(), (FACTORS * (COUNTS / mean - 1)) @ MATRIX


def test_the_likelihood_and_its_gradient_are_those_of_the_bins():
    value, gradient = jax.jit(jax.value_and_grad(lambda x: make().log_likelihood(ONES, x)))(IMAGE)
    np.testing.assert_allclose(value, poisson(IMAGE)[0], rtol=1e-5)
    np.testing.assert_allclose(gradient, poisson(IMAGE)[1], atol=1e-5)


def test_osem_takes_every_event_once_with_a_share_of_the_sensitivity():
    subsets, image = 5, IMAGE
    assert len(BINS) % subsets
    for q in range(subsets):
        rows = FACTORS[BINS[q::subsets], None] * MATRIX[BINS[q::subsets]]
        image = image * ((1 / (rows @ image + BACKGROUND[BINS[q::subsets]])) @ rows) / (SENSITIVITY / subsets)
    np.testing.assert_allclose(jp.osem(make(), ONES, subsets, 1, IMAGE).image, image, rtol=1e-5)


def test_the_duality_gap_stops_em_near_the_maximum():
    best = np.ones(5)
    for _ in range(20000):
        best *= 1 + poisson(best)[1] / SENSITIVITY
    result = jp.mlem(make(), ONES, 5000, stop=jp.stopping.DualityGap(0.01))
    assert result.status == jp.Status.OK
    assert 0 <= 2 * (poisson(best)[0] - poisson(np.asarray(result.image, float))[0]) <= 0.01


def test_the_convergence_theory_holds():
    assert jp.diagnostics.check_convergence(make(), ONES, iterations=20).holds


def test_what_needs_binned_counts_says_so():
    with pytest.raises(TypeError, match="Bin list-mode events"):
        jp.maxent(make(), ONES)
    with pytest.raises(TypeError, match="needs binned counts"):
        jp.mlem(make(), ONES, stop=jp.stopping.DevianceTarget(1.0))


def test_the_default_field_of_view_leaves_out_grazed_voxels():
    assert make(np.array([1, 1e-3, 1e-6, 0, 1])).field_of_view().tolist() == [True, True, False, False, True]


def test_bad_terms_are_refused_or_flagged():
    with pytest.raises(ValueError, match="`sensitivity` has shape"):
        make(np.ones(4))
    with pytest.raises(ValueError, match="`sensitivity` is negative"):
        make(-SENSITIVITY)
    with pytest.raises(ValueError, match="`factors` has shape"):
        jp.ListModeModel(make().operator, SENSITIVITY, FACTORS)
    with pytest.raises(ValueError, match="not one value for each event"):
        jp.ListModeModel(jp.GaussianBlur(jp.ImageGrid((2, 2), 1.0), 1.0), np.ones((2, 2)))
    assert not jax.jit(lambda sensitivity: make(sensitivity).is_valid())(-SENSITIVITY)
