import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import Bounds, minimize
from scipy.special import kl_div

import jaxpet as jp
from jaxpet.solvers import BSREM, SVRG, DivergenceWarning, Optimiser

GRID, BINS, PASSES, TIGHT = jp.ImageGrid((1, 8), 2.0), 50, 100, 1e-4
TRUTH = np.array([[4.0, 9, 7, 0, 0, 0, 5, 3]])
MATRIX = np.random.default_rng(0).random((BINS, 8)) ** 6 * 20
PRIOR = jp.priors.RelativeDifference(GRID, beta=0.5, epsilon=0.01)


def model_of(matrix=MATRIX, background=2.0):
    return jp.EmissionModel(jp.MatrixOperator(matrix, GRID.shape), background=background)


def counts_of(seed=0, level=1.0, background=2.0):
    mean = level * (MATRIX @ TRUTH[0] + background / 4)
    return np.random.default_rng(seed).poisson(mean).astype(np.float32)


def misfit(x, counts, beta=0.5, background=2.0):
    a, b = x[1:], x[:-1]
    penalty = ((a - b) ** 2 / (a + b + 2 * abs(a - b) + 0.01)).sum()
    return kl_div(counts.astype(float), MATRIX @ x + background).sum() + beta * penalty


def optimum(*arguments):
    options = {"ftol": 0, "gtol": 1e-9}
    start, bounds = TRUTH[0] + 1, Bounds(1e-12, np.inf)
    return minimize(misfit, start, arguments, "L-BFGS-B", "3-point", bounds=bounds, options=options).x[None]


MODEL, COUNTS = model_of(), counts_of()
OPTIMUM = optimum(COUNTS)


@given(
    seed=st.integers(0, 99),
    level=st.sampled_from([1.0, 0.02, 1e3]),
    background=st.sampled_from([2.0, 0.0]),
    beta=st.sampled_from([0.5, 0.0, 50.0]),
)
def test_default_finds_the_maximum(seed, level, background, beta):
    counts = counts_of(seed, level, background)
    prior = jp.priors.RelativeDifference(GRID, beta=beta, epsilon=0.01)
    result = jp.map_estimate(model_of(background=level * background), counts, prior)
    expected = optimum(counts, beta, level * background)
    assert result.status == jp.Status.OK
    np.testing.assert_allclose(result.image, expected, atol=2e-3 * expected.max())


def test_exact_zeros_history_and_resume():
    whole = jp.map_estimate(MODEL, COUNTS, PRIOR, PASSES)
    np.testing.assert_array_equal(whole.image == 0, OPTIMUM < 1e-9)
    assert (whole.image == 0).any()
    np.testing.assert_allclose(whole.history[-1], -misfit(OPTIMUM[0], COUNTS), rtol=1e-4)
    result = jp.map_estimate(MODEL, COUNTS, PRIOR, 1)
    for _ in range(9):
        result = jp.map_estimate(MODEL, COUNTS, PRIOR, 1, init=result)
    assert result.iterations == 10
    np.testing.assert_allclose(result.history, whole.history[:10], rtol=1e-4)


def test_resume_on_other_counts_starts_afresh():
    earlier, counts = jp.map_estimate(MODEL, COUNTS, PRIOR, 1), counts_of(1, 3.0)
    for _ in range(PASSES):
        earlier = jp.map_estimate(
            MODEL, counts, PRIOR, 1, init=eqx.tree_at(lambda r: r.history, earlier, jnp.zeros(1))
        )
    np.testing.assert_allclose(earlier.image, optimum(counts), atol=3e-3)


@pytest.mark.parametrize("unit", [1e-10, 1e10])
def test_no_absolute_scale(unit):
    prior = jp.priors.RelativeDifference(GRID, beta=0.5 * unit, epsilon=0.01 / unit)
    image = jp.map_estimate(model_of(MATRIX * unit), COUNTS, prior, PASSES, tolerance=TIGHT).image
    np.testing.assert_allclose(image * unit, OPTIMUM, atol=1e-3)


def test_list_mode_from_an_empty_start():
    events = np.repeat(np.arange(BINS), COUNTS.astype(int))
    operator = jp.MatrixOperator(MATRIX[events], GRID.shape)
    model = jp.ListModeModel(operator, MATRIX.sum(axis=0)[None], background=2.0)
    result = jp.map_estimate(model, np.ones(len(events)), PRIOR, PASSES, init=np.zeros(GRID.shape))
    np.testing.assert_allclose(result.image, OPTIMUM, atol=1e-3)


@pytest.mark.slow
def test_sparse_counts_without_background_never_flare_up():
    grid = jp.ImageGrid((48, 48), 5.0)
    lines, phantom = jp.projector(jp.ParallelBeam(72, 52, 5.0), grid), jp.phantoms.brain(grid)
    model = jp.EmissionModel(lines, jp.attenuation_factors(lines, phantom.mu))
    model = model.with_total_counts(1e4, phantom.activity)
    counts = model.sample(jax.random.key(0), phantom.activity)
    prior = jp.priors.RelativeDifference(grid, 0.01 * model.sensitivity().mean(), epsilon=0.01)
    result = jp.map_estimate(model, counts, prior, 100, method=SVRG(24), record=lambda it: it.image)
    errors = np.linalg.norm(result.history - result.image[None], axis=(1, 2)) / np.linalg.norm(result.image)
    assert errors[6:].max() < 0.2


def test_too_long_a_step_is_taken_back():
    result = jp.map_estimate(MODEL, COUNTS, PRIOR, 2 * PASSES, method=SVRG(step=20.0), tolerance=TIGHT)
    assert result.status == jp.Status.OK
    np.testing.assert_allclose(result.image, OPTIMUM, atol=1e-3)


ADAM = optax.adam(optax.cosine_decay_schedule(0.05, 300))


@pytest.mark.parametrize(
    ("method", "passes", "tolerance"),
    [(BSREM(), 1000, 0.01), (ADAM, 300, 0.01), (optax.lbfgs(), 60, 0.01)],
)
def test_other_methods(method, passes, tolerance):
    np.testing.assert_allclose(
        jp.map_estimate(MODEL, COUNTS, PRIOR, passes, method=method, tolerance=0).image,
        OPTIMUM,
        atol=tolerance,
    )


def test_deep_image_prior_keeps_to_what_the_network_can_make():
    flat = eqx.nn.Conv2d(1, 1, 1, key=jax.random.key(0))
    method = Optimiser(ADAM, flat, np.ones((1, *GRID.shape)))
    result = jp.map_estimate(model_of(background=0.0), COUNTS, None, 300, method=method)
    np.testing.assert_allclose(result.image, COUNTS.sum() / MATRIX.sum(), rtol=1e-3)


@pytest.mark.parametrize(
    ("prior", "method", "passes"),
    [
        (PRIOR, BSREM(step=300.0, decay=0.0), 1000),
        (PRIOR, optax.sgd(50.0), 9),
        (lambda x: -(x**3).sum(), None, 9),
    ],
)
def test_divergence_is_reported(prior, method, passes):
    with pytest.warns(DivergenceWarning):
        result = jp.map_estimate(MODEL, COUNTS, prior, passes, method=method)
    assert result.status == jp.Status.DIVERGED
    assert not result.image.any()


def reconstruct(passes, counts, mu, background, fwhm_mm, beta, gamma, epsilon, kappa):
    matrix = jp.MatrixOperator(MATRIX, GRID.shape)
    model = jp.EmissionModel(matrix @ jp.GaussianBlur(GRID, fwhm_mm), jnp.exp(-matrix(mu)), background)
    prior = jp.priors.RelativeDifference(GRID, beta, gamma, epsilon, kappa)
    return jp.map_estimate(model, counts, prior, passes, tolerance=1e-11).image


INPUTS = (COUNTS + 1, np.full((1, 8), 1e-3), np.full(BINS, 4.0), 1.5, 0.5, 2.0, 0.5, np.ones((1, 8)))
WEIGHTS = np.arange(1.0, 9)[None]


@pytest.mark.slow
def test_derivatives_match_central_differences(float64):
    inputs = [jnp.asarray(value, jnp.float64) for value in INPUTS]
    run = functools.partial(reconstruct, 601)
    forward = jax.jit(lambda inputs, direction: jax.jvp(run, inputs, direction))
    gradients = jax.jit(jax.grad(lambda inputs: (WEIGHTS * run(*inputs)).sum()))(inputs)
    rng, still = np.random.default_rng(0), [jnp.zeros_like(value) for value in inputs]
    for index, value in enumerate(inputs):
        direction = [*still[:index], value * rng.uniform(0.5, 1, value.shape), *still[index + 1 :]]
        image, tangent = forward(inputs, direction)
        high, low = (
            forward([x + step * d for x, d in zip(inputs, direction, strict=True)], still)[0]
            for step in (1e-4, -1e-4)
        )
        assert (image == 0).any()
        np.testing.assert_allclose(tangent, (high - low) / 2e-4, atol=1e-6 * np.abs(tangent).max())
        np.testing.assert_allclose(
            (gradients[index] * direction[index]).sum(), (WEIGHTS * tangent).sum(), 1e-8
        )


@pytest.mark.slow
def test_batch_with_zeros_and_bad_values_has_finite_gradients():
    matrix = MATRIX * (np.arange(8) < 7) * (np.arange(BINS) > 2)[:, None]

    def total(counts, beta, factors):
        model = jp.EmissionModel(jp.MatrixOperator(matrix, GRID.shape), factors)
        result = jp.map_estimate(model, counts, jp.priors.RelativeDifference(GRID, beta))
        return result.image.sum(), (result.image, result.status)

    counts = np.stack([COUNTS, 0 * COUNTS, np.arange(BINS) == 9, -COUNTS, COUNTS])
    gradients, (images, statuses) = jax.jit(jax.vmap(jax.grad(total, (0, 1, 2), has_aux=True), (0, 0, None)))(
        counts, jnp.array([1.0, 1, 1, 1, -1]), jnp.arange(BINS) % 7 / 6
    )
    assert statuses.tolist() == [jp.Status.OK] * 3 + [jp.Status.INVALID_INPUT] * 2
    assert images.any(axis=(1, 2)).tolist() == [True, False, True, False, False]
    assert not images[..., 7].any()
    assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_gradient_by_a_closure_stores_nothing_for_each_pass():
    target = TRUTH + 1

    def total(weight, passes):
        model = jp.EmissionModel(jp.MatrixOperator(np.eye(8), GRID.shape))
        return jp.map_estimate(model, target[0], lambda x: weight * x.sum(), passes).image.sum()

    # The maximum is counts / (1 + weight).
    _, pullback = jax.vjp(functools.partial(total, passes=1000), 0.25)
    np.testing.assert_allclose(pullback(1.0)[0], -target.sum() / 1.25**2, rtol=1e-4)
    assert max(np.size(leaf) for leaf in jax.tree.leaves(pullback)) < 1000


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"prior": jnp.square}, ValueError, "must return a scalar"),
        ({"prior": lambda x: (x.sum(), x)}, ValueError, "must return a scalar"),
        ({"prior": 0.1}, TypeError, "cannot be called"),
        ({"prior": jp.priors.Quadratic(jp.ImageGrid((2, 4), 1.0))}, ValueError, "same grid"),
        ({"passes": 2.5}, ValueError, "`passes`"),
        ({"method": "newton"}, TypeError, "Optax optimiser"),
        ({"method": SVRG(subsets=51)}, ValueError, "at most 50"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        jp.map_estimate(MODEL, COUNTS, **({"prior": PRIOR} | arguments))
