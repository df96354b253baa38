"""`OK` from `map_estimate` means converged, by the PETRIC criteria against SciPy's L-BFGS-B in float64."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import Bounds, minimize
from scipy.special import kl_div

import jaxpet as jp
from jaxpet.solvers import ConvergenceWarning

GRID = jp.ImageGrid((32, 32), 10.0)
PRIORS = {
    "quadratic": lambda beta: jp.priors.Quadratic(GRID, beta),
    "huber": lambda beta: jp.priors.Huber(GRID, beta, delta=0.5),
    "total variation": lambda beta: jp.priors.TotalVariation(GRID, beta / 2, epsilon=0.05),
    "relative difference": lambda beta: jp.priors.RelativeDifference(GRID, beta, epsilon=0.01),
}


@pytest.fixture(scope="module")
def scan():
    phantom, lines = jp.phantoms.nema(GRID), jp.projector(jp.ParallelBeam(48, 35, 10.0), GRID)
    model = jp.EmissionModel(lines @ jp.GaussianBlur(GRID, 11.0), jp.attenuation_factors(lines, phantom.mu))
    model = model.with_total_counts(4e5, phantom.activity, 0.2)
    voxels = np.eye(32 * 32, dtype=np.float32).reshape(-1, *GRID.shape)
    matrix = np.asarray(jax.vmap(model.project)(voxels), float).reshape(len(voxels), -1).T
    return phantom, model, np.asarray(model.sample(jax.random.key(5), phantom.activity)), matrix


def maximum(model, counts, matrix, prior):
    background, counts = float(model.background), counts.ravel().astype(float)
    penalty = eqx.filter_jit(lambda prior, x: (prior(x), prior.gradient(x)))
    unit = matrix.sum(axis=0) ** -0.5

    def loss(scaled):
        image, mean = scaled * unit, np.einsum("ij,j", matrix, scaled * unit) + background
        value, gradient = penalty(prior, jnp.asarray(image.reshape(GRID.shape)))
        gradient = np.einsum("i,ij", 1 - counts / mean, matrix) + np.ravel(gradient)
        return kl_div(counts, mean).sum() + float(value), gradient * unit

    with jax.enable_x64(True):
        options = {"ftol": 1e-14, "gtol": 0}
        found = minimize(loss, 0.5 / unit, (), "L-BFGS-B", True, bounds=Bounds(0, np.inf), options=options)
    return (found.x * unit).reshape(GRID.shape)


@pytest.mark.slow
@pytest.mark.parametrize("kind", PRIORS)
def test_the_default_run_meets_the_petric_criteria(scan, kind):
    phantom, model, counts, matrix = scan
    regions = {name: mask for name, mask in phantom.regions.items() if mask.any()}
    for strength in (1e-3, 1e-2, 1e-1):
        prior = PRIORS[kind](strength * model.sensitivity()[phantom.mu > 0].mean())
        result, expected = jp.map_estimate(model, counts, prior), maximum(model, counts, matrix, prior)
        assert result.status == jp.Status.OK and result.residual < 3e-3
        assert len(result.history) == result.iterations
        assert jp.diagnostics.petric_criteria(
            result.image, expected, phantom.mu > 0, regions["background"], regions
        ).passed
        short = jp.map_estimate(model, counts, prior, 5)
        assert short.status == jp.Status.ITERATION_LIMIT and short.residual > 3e-3


@pytest.mark.slow
def test_a_hot_spot_does_not_loosen_the_tolerance(scan):
    phantom, model, _, matrix = scan
    hot = np.where(phantom.regions["sphere_37mm"], 300, phantom.activity).astype(np.float32)
    counts = np.asarray(model.sample(jax.random.key(6), hot))
    prior = PRIORS["total variation"](3e-3 * model.sensitivity()[phantom.mu > 0].mean())
    result, background = jp.map_estimate(model, counts, prior), phantom.regions["background"]
    expected, regions = maximum(model, counts, matrix, prior), {"lung": phantom.regions["lung"]}
    assert result.status == jp.Status.OK
    assert jp.diagnostics.petric_criteria(result.image, expected, phantom.mu > 0, background, regions).passed


@pytest.mark.slow
def test_a_derivative_is_right_or_nan(scan):
    _, model, counts, _ = scan

    @jax.jit
    def value_and_slope(beta, tolerance):
        # Scaling the factors and beta together scales the image inversely, for a prior of degree 1.
        def total(scale):
            scaled = jp.EmissionModel(model.operator, scale * model.factors, model.background)
            prior = jp.priors.RelativeDifference(GRID, scale * beta, epsilon=0.01 / scale)
            return jp.map_estimate(scaled, counts, prior, tolerance=tolerance).image[16, 8]

        return jax.value_and_grad(total)(1.0)

    beta = 0.01 * model.sensitivity().mean()
    value, slope = map(float, value_and_slope(beta, 3e-3))
    assert slope == pytest.approx(-value, rel=0.01)
    assert np.isnan(value_and_slope(beta, 1e9)[1])
    value, slope = map(float, value_and_slope(0 * beta, 3e-3))
    assert np.isnan(slope) or slope == pytest.approx(-value, rel=0.01)


ROW = jp.ImageGrid((1, 6), 2.0)


def row_model(seen):
    return jp.EmissionModel(jp.MatrixOperator(20 * np.eye(6)[:seen], ROW.shape))


@pytest.mark.parametrize("prior", [jp.priors.Quadratic(ROW, 10.0), lambda x: 5 * (jnp.diff(x) ** 2).sum()])
def test_unseen_voxels_pull_on_nothing(prior):
    image = jp.map_estimate(
        row_model(4), np.full(4, 100), prior, init=np.ones(ROW.shape), tolerance=1e-4
    ).image
    np.testing.assert_allclose(image, [[5, 5, 5, 5, 0, 0]], rtol=1e-3)


def test_a_resume_with_another_model_of_the_same_totals_gives_that_models_image():
    prior, counts, factors = jp.priors.Quadratic(ROW, 0.0), np.full(6, 100), np.arange(1.0, 7)
    first, second = (jp.EmissionModel(row_model(6).operator, values) for values in (factors, factors[::-1]))
    earlier = jp.map_estimate(first, counts, prior)
    result = jp.map_estimate(second, counts, prior, init=earlier, tolerance=1e-4)
    np.testing.assert_allclose(result.image[0], 5 / factors[::-1], rtol=1e-3)
    with pytest.warns(ConvergenceWarning, match="After 1000 passes"):
        assert jp.map_estimate(first, counts, prior, tolerance=0).status == jp.Status.ITERATION_LIMIT
