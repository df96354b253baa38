from decimal import Decimal

import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import kl_div

import jaxpet as jp
from jaxpet.models import sample_poisson
from jaxpet.models.likelihood import kl_terms

compiled_terms = jax.jit(kl_terms)
value_and_gradient = jax.jit(jax.value_and_grad(jp.log_likelihood, 1))


@given(st.floats(-30, 30), st.floats(-30, 30))
@example(30, -30)
@example(-30, 30)
@example(-37, 2)
@example(8, 8.0001)
@example(3, 3.088)
def test_kl_terms_keep_their_digits_for_close_and_for_distant_arguments(log_a, log_b):
    a, b = np.float32(10.0**log_a), np.float32(10.0**log_b)
    exact_a, exact_b = Decimal(float(a)), Decimal(float(b))
    expected = exact_a * (exact_a / exact_b).ln() + (exact_b - exact_a)
    np.testing.assert_allclose(compiled_terms(a, b), float(expected), rtol=2e-5, atol=1e-37)


def test_kl_terms_span_the_range_of_float64(float64):
    terms = compiled_terms(np.array([1e200, 1e-200]), np.array([1e-200, 1e200]))
    np.testing.assert_allclose(terms, [1e200 * (400 * np.log(10) - 1), 1e200], rtol=1e-14)


def test_the_log_likelihood_is_scipys_less_that_of_a_perfect_fit():
    counts, mean = np.array([0, 1, 7, 300]), np.array([0.3, 2.0, 7.1, 250.0])
    value, gradient = value_and_gradient(counts, mean)
    expected = (stats.poisson.logpmf(counts, mean) - stats.poisson.logpmf(counts, counts)).sum()
    np.testing.assert_allclose(value, expected, rtol=1e-5)
    np.testing.assert_allclose(gradient, counts / mean - 1, rtol=1e-4)


def test_value_and_gradient_agree_where_a_guard_is_active():
    counts = np.array([3, 0, 0])
    value, gradient = value_and_gradient(counts, np.array([1e-30, 0, 0]))
    assert np.isfinite(value) and value == value_and_gradient(counts, np.array([2e-30, 0, 0]))[0]
    np.testing.assert_array_equal(gradient, [0, -1, -1])


def both_models():
    """Bin 2 has counts and is dead, and bin 3 has none."""
    matrix, counts = np.array([[2.0, 0], [1, 3], [0, 0], [1, 1]]), np.array([4, 9, 5, 0])
    binned = jp.EmissionModel(jp.MatrixOperator(matrix))
    return (binned, counts), (jp.ListModeModel(jp.MatrixOperator(matrix[:3]), matrix.sum(axis=0)), counts[:3])


@pytest.mark.parametrize(("model", "counts"), both_models(), ids=["bins", "events"])
def test_no_impossible_image_scores_well(model, counts):
    def score(*image, floor=None):
        return float(model.log_likelihood(counts, np.array(image), floor=floor))

    # The dead bin is left out.
    expected = [stats.poisson.logpmf([4, 9, 0], mean).sum() for mean in ([4, 8, 4], [2, 4, 2])]
    np.testing.assert_allclose(score(2.0, 2.0) - score(1.0, 1.0), expected[0] - expected[1], rtol=1e-5)
    assert score(0.0, 0.0) == score(0.0, 2.0) == score(-2.0, -2.0) == -np.inf
    assert np.isnan([score(np.nan, 2.0), score(2.0, np.nan, floor=0.1)]).all()
    assert score(2.0, 2.0, floor=0.1) == pytest.approx(score(2.0, 2.0), rel=1e-6)
    along = [score(value, value, floor=0.1) for value in (-1e3, -1.0, 0.0, 0.01, 1.0)]
    assert np.isfinite(along).all() and (np.diff(along) > 0).all()


def test_a_floor_goes_on_as_taylors_parabola():
    counts, floor, mean = np.array([3.0]), 0.5, np.array([-1.0], np.float32)
    value, slope = jax.value_and_grad(lambda mean: jp.log_likelihood(counts, mean, floor=floor))(mean)
    at_floor = stats.poisson.logpmf(3, floor) - stats.poisson.logpmf(3, 3)
    first, second, distance = 3 / floor - 1, -3 / floor**2, -1 - floor
    np.testing.assert_allclose(value, at_floor + first * distance + second * distance**2 / 2, rtol=1e-6)
    np.testing.assert_allclose(slope, first + second * distance, rtol=1e-6)


def test_a_negative_mean_gains_nothing_in_an_empty_bin_and_nan_stays():
    empty = np.zeros(1)
    assert jp.deviance(empty, np.array([-2.0])) == 4 and jp.deviance(empty, np.array([-2.0]), floor=0.5) > 4
    assert np.isnan(jp.deviance(empty, np.array([np.nan])))


def test_the_hessian_is_exact_for_vectors_of_either_sign():
    counts, mean, v = np.array([0, 4, 4, 9]), np.array([2.0, 4.0, 1.0, 0.0]), np.array([1.0, -2.0, 3.0, 1.0])
    product = jax.jit(lambda v: jax.jvp(lambda m: value_and_gradient(counts, m)[1], (mean,), (v,))[1])
    np.testing.assert_allclose([product(v), -product(-v)], [[0, 0.5, -12, 0]] * 2, atol=1e-5)


def test_float32_follows_float64_along_a_line_at_1e8_counts():
    counts = np.random.default_rng(0).poisson(1e5, 1000)
    means = np.float32(1e5 * np.linspace(0.9995, 1.0005, 21)[:, None] * np.ones(1000))
    actual = jax.jit(jax.vmap(jp.deviance, (None, 0)))(counts, means)
    np.testing.assert_allclose(actual, 2 * kl_div(counts, means.astype(float)).sum(axis=1), rtol=1e-6)


MEANS, DRAWS = [0.0, 1e-3, 0.7, 9.99, 10.0, 47.3, 1e4, 1e6, 1e8], 40_001


@pytest.fixture(scope="module")
def draws():
    return np.asarray(sample_poisson(jax.random.key(0), np.tile(MEANS, (DRAWS, 1))), float).T


@pytest.mark.parametrize("index", range(1, len(MEANS)), ids=MEANS[1:])
def test_samples_follow_the_poisson_distribution(draws, index):
    mean, counts = MEANS[index], draws[index]
    assert (counts == np.round(counts)).all()
    assert abs(counts.mean() - mean) < 4 * np.sqrt(mean / DRAWS)
    assert abs(counts.var() / mean - 1) < 4 * np.sqrt((2 + 1 / mean) / DRAWS)
    edges = np.r_[-1, np.unique(stats.poisson.ppf(np.linspace(0.001, 0.998, 30), mean)), np.inf]
    expected = DRAWS * np.diff(stats.poisson.cdf(edges, mean))
    assert stats.chisquare(np.histogram(counts, edges + 0.5)[0], expected).pvalue > 1e-3


def test_samples_are_independent_and_a_mean_of_zero_gives_none(draws):
    assert not draws[0].any()
    assert np.abs(np.corrcoef(draws[1:]) - np.eye(len(MEANS) - 1)).max() < 4 / np.sqrt(DRAWS)
    # A key reused between blocks would show at some lag.
    noise = ((draws[1:] - np.array(MEANS)[1:, None]) / np.sqrt(MEANS)[1:, None])[1:].T.ravel()
    correlation = np.fft.irfft(np.abs(np.fft.rfft(noise)) ** 2) / noise.size
    assert np.abs(correlation[1:]).max() < 6 / np.sqrt(noise.size)


def test_a_negative_mean_is_refused():
    with pytest.raises(ValueError, match="`mean` is negative"):
        sample_poisson(jax.random.key(0), np.array([1.0, -1.0]))
