import sys

import jax
import numpy as np
import pytest
import scipy.signal
import scipy.special
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from quick_compilation import unoptimised  # noqa: F401

import jaxpet as jp
from jaxpet.solvers.maximum_entropy import Problem
from jaxpet.uncertainty import (
    approximate_posterior,
    effective_sample_size,
    misfit_in_cone,
    misfit_of_equal_means,
    misfit_of_identity,
    sample_posterior,
)
from jaxpet.uncertainty.approximate import _Target

KEY = jax.random.key(0)
# Two bins whose ratio can lie between 1/3 and 3, seen by more voxels than bins; and one dead bin.
WEDGE = np.array([[3, 1, 2, 1], [1, 3, 2, 2], [0, 0, 0, 0]], np.float32) / 4
SEPARATE = np.eye(3, 4, dtype=np.float32)
EQUAL = np.ones((3, 4), np.float32)


def model_of(matrix, background=0.0):
    return jp.EmissionModel(jp.MatrixOperator(matrix), background=background)


def assert_mean(posterior, values, expected):
    """Within four of the standard errors that the posterior itself reports."""
    values = np.asarray(values)
    assert posterior.effective_samples > 100
    error = values.std(axis=0) / np.sqrt(posterior.effective_samples)
    assert (np.abs(values.mean(axis=0) - expected) <= 4 * error).all()


@pytest.mark.parametrize("sampler", [sample_posterior, approximate_posterior])
def test_separate_bins_have_gamma_posteriors(sampler):
    counts = np.float32([0, 3, 400])
    posterior = sampler(KEY, model_of(SEPARATE), counts, 2000)
    assert posterior.approximate == (sampler is approximate_posterior)
    assert_mean(posterior, posterior.samples, counts + 1)
    assert_mean(posterior, (posterior.samples - (counts + 1)[None]) ** 2, counts + 1)
    deviance = 2 * (scipy.special.xlogy(counts, counts) - counts * scipy.special.digamma(counts + 1.0) + 1)
    assert_mean(posterior, posterior.deviances, deviance.sum())


@pytest.mark.parametrize("sampler", [sample_posterior, approximate_posterior])
def test_the_total_has_its_exact_law_when_voxels_outnumber_bins(sampler):
    posterior = sampler(KEY, model_of(WEDGE), np.float32([6, 1, 0]), 2000)
    assert_mean(posterior, posterior.samples.sum(axis=1), 7 + 2)


@pytest.mark.slow
def test_the_cone_truncates_the_posterior_and_each_sample_has_an_image():
    model, counts = model_of(WEDGE, 0.5), np.float32([12, 1, 0])
    posterior = sample_posterior(KEY, model, counts, 2000)
    first, second = np.meshgrid(*[np.linspace(0.01, 40, 800)] * 2)
    weights = scipy.stats.poisson.pmf(12, first + 0.5) * scipy.stats.poisson.pmf(1, second + 0.5)
    weights *= (first < 3 * second) & (second < 3 * first)
    assert_mean(
        posterior,
        posterior.samples,
        [0.5 + np.average(m, weights=weights) for m in (first, second, 0 * first)],
    )
    images, central = posterior.images(model), posterior.image_at_mean(model)
    assert (images.status == jp.Status.OK).all() and central.status == jp.Status.OK
    np.testing.assert_allclose(np.asarray(images.image) @ WEDGE.T + 0.5, posterior.samples, rtol=1e-4)
    np.testing.assert_allclose(model.mean(central.image), posterior.mean, rtol=1e-4)


@pytest.mark.parametrize(
    ("sampler", "matrix", "formula", "rank"),
    [
        (sample_posterior, SEPARATE, misfit_of_identity, 3),
        (sample_posterior, EQUAL, misfit_of_equal_means, 1),
        (approximate_posterior, SEPARATE, misfit_of_identity, 3),
    ],
)
def test_samples_agree_with_the_gaussian_examples(sampler, matrix, formula, rank):
    data = np.float32([-2, 0.5, 3])
    posterior = sampler(KEY, model_of(matrix), data, 2000, sigma=2.0)
    assert_mean(posterior, posterior.deviances, formula(data, 2.0))
    in_cone = jax.vmap(lambda mean: misfit_in_cone(data, 2.0, mean, rank))(posterior.samples)
    assert_mean(posterior, in_cone, formula(data, 2.0))


@given(st.floats(-30, 30))
def test_the_misfit_of_one_bin_is_that_of_a_truncated_normal(z):
    mean, variance = scipy.stats.truncnorm.stats(-z, np.inf)
    assert misfit_of_identity([3 * z], 3.0) == pytest.approx(variance + mean**2, rel=1e-4)


def test_the_effective_size_of_autoregressive_chains():
    noise = np.random.default_rng(0).normal(size=20_000)
    chains = [1e4 + scipy.signal.lfilter([1], [1, -rho], noise) for rho in (0, 0.5, 0.9)]
    sizes = effective_sample_size(np.column_stack([*chains, np.ones(len(noise))]))
    np.testing.assert_allclose(sizes / len(noise), [1, 1 / 3, 1 / 19, 1], rtol=0.2)


def test_the_samplers_target_rejects_impossible_images_and_ignores_dead_bins():
    def log_density(counts, position):
        target = _Target.of(Problem.of(model_of(WEDGE), np.float32(counts), 0.0, None, None), None)
        return jax.value_and_grad(target.log_density)(np.full(4, position, np.float32))

    value, gradient = log_density([6, 1, 0], 2.0)
    with_dead_bin = log_density([6, 1, 5], 2.0)
    assert np.isfinite(value) and value == with_dead_bin[0]
    np.testing.assert_array_equal(gradient, with_dead_bin[1])
    # This image underflows to 0, so it cannot have given the counts.
    assert log_density([6, 1, 0], -200.0)[0] == -np.inf
    assert np.isnan(log_density([6, 1, 0], np.nan)[0])


def test_a_missing_blackjax_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "blackjax", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install .jaxpet\[sampling\]"):
        approximate_posterior(KEY, model_of(SEPARATE), np.ones(3), samples=7)


def test_problems_that_are_too_large_or_traced_are_refused():
    large = model_of(np.ones((33, 2)))
    with pytest.raises(ValueError, match=r"at most 32 bins.*approximate_posterior"):
        sample_posterior(KEY, large, np.ones(33))
    with pytest.raises(ValueError, match="fewer samples"):
        approximate_posterior(KEY, large, np.ones(33), 10**8)
    with pytest.raises(ValueError, match="cannot be traced"):
        jax.eval_shape(lambda key: sample_posterior(key, model_of(WEDGE), np.ones(3)), KEY)
    with pytest.raises(ValueError, match="`sigma` must be positive"):
        misfit_of_identity([1.0], 0.0)
