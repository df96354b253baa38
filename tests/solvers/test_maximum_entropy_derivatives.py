import functools
import itertools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from quick_compilation import unoptimised  # noqa: F401

import jaxpet as jp
from jaxpet.solvers import Regime

GRID = jp.ImageGrid((12, 1), 2.0)
BINS = 8
RANDOM = np.random.default_rng(0)
MATRIX = RANDOM.random((BINS, 12)) ** 4
MATRIX[:, 0] = 0
INCLUDED = np.arange(12).reshape(GRID.shape) != 5


def model_of(inputs):
    operator = jp.MatrixOperator(MATRIX, in_shape=GRID.shape) @ jp.GaussianBlur(GRID, inputs["fwhm"])
    return jp.EmissionModel(operator, inputs["factors"], inputs["background"])


def inputs_for(regime):
    random = np.random.default_rng(1)
    inputs = {
        "factors": random.uniform(0.5, 1, BINS),
        "background": random.uniform(1, 3, BINS),
        "fwhm": np.float64(2.0),
        "bound": np.float64({Regime.SLACK: 1e4, Regime.ACTIVE: 8, Regime.INFEASIBLE: 0.1}.get(regime, 0)),
        "measure": random.uniform(0.5, 1, GRID.shape),
    }
    counts = np.asarray(model_of(inputs).mean(random.gamma(1, 100, GRID.shape) * INCLUDED), float)
    if regime == Regime.INFEASIBLE:
        counts = counts * np.tile([4, 0.25], BINS // 2)
    return inputs | {"counts": counts}


def solve(inputs, tolerance):
    measure = inputs["measure"] * INCLUDED
    result = jp.maxent(model_of(inputs), inputs["counts"], inputs["bound"], measure, tolerance=tolerance)
    multiplier = jnp.where(jnp.isfinite(result.multiplier), result.multiplier, 0)
    return (result.image, multiplier, result.deviance), result.regime


@jax.jit
def both_modes(inputs, direction, weights):
    """The results, their regime, their changes along `direction`, and the gradient of their weighted sum."""
    results, linear, regime = jax.linearize(lambda inputs: solve(inputs, 1e-11), inputs, has_aux=True)
    return results, regime, linear(direction), jax.linear_transpose(linear, inputs)(weights)[0]


@jax.jit
def gradient_and_results(inputs, weights):
    def weighted(inputs):
        results, _ = outcome = solve(inputs, 1e-3)
        return sum(jnp.sum(weight * result) for weight, result in zip(weights, results, strict=True)), outcome

    return jax.grad(weighted, has_aux=True)(inputs)


@pytest.mark.parametrize("regime", Regime)
def test_both_modes_agree_with_central_differences(float64, regime):
    inputs, random = inputs_for(regime), np.random.default_rng(2)
    weights = tuple(random.normal(size=shape) for shape in (GRID.shape, (), ()))
    for name in inputs:
        # An exact fit has no bound to move.
        if regime == Regime.EXACT_FIT and name == "bound":
            continue
        direction = {
            key: value * random.normal(size=value.shape) * (key == name) for key, value in inputs.items()
        }
        _, reached, changes, gradient = both_modes(inputs, direction, weights)
        assert reached == regime
        ahead, behind = (
            both_modes({key: inputs[key] + step * direction[key] for key in inputs}, direction, weights)[0]
            for step in (1e-5, -1e-5)
        )
        for change, first, second in zip(*jax.device_get((changes, ahead, behind)), strict=True):
            error = np.linalg.norm(change - (first - second) / 2e-5)
            # The small weight that stands in for an exact fit biases its derivative by the operator.
            share = 1e-3 if (regime, name) == (Regime.EXACT_FIT, "fwhm") else 1e-4
            assert error <= share * np.linalg.norm(change) + 1e-6 * np.linalg.norm(first) + 1e-9, name
        forward = sum(map(np.vdot, weights, changes))
        assert np.vdot(gradient[name], direction[name]) == pytest.approx(forward, rel=1e-4, abs=1e-6), name


@pytest.mark.parametrize("regime", Regime)
@pytest.mark.slow
def test_float32_gradients_are_finite_with_empty_bins_and_empty_scans(regime):
    inputs = jax.tree.map(np.float32, inputs_for(regime))
    kept = np.float32(np.arange(BINS) > 1)
    weights = (np.ones(GRID.shape, np.float32), np.float32(1), np.float32(1))
    for changes in (
        {},
        {"counts": inputs["counts"] * kept},
        {name: inputs[name] * kept for name in ("counts", "factors", "background")},
        {"counts": 0 * kept, "background": 0 * kept},
        {"counts": np.nan * kept},
    ):
        gradient, (_, reached) = gradient_and_results(inputs | changes, weights)
        # The next test has the maximum-likelihood image, whose derivative float32 may refuse.
        assert reached == Regime.INFEASIBLE or all(np.isfinite(part).all() for part in gradient.values())


@pytest.mark.slow
def test_a_derivative_at_the_default_tolerance_is_right_to_one_percent_or_nan():
    @functools.partial(jax.jit, static_argnums=0)
    def change(tolerance, matrix, counts, bound, direction):
        def solve(counts):
            result = jp.maxent(
                jp.EmissionModel(jp.MatrixOperator(matrix)), counts, bound, tolerance=tolerance
            )
            return result.image, result.regime

        return jax.jvp(solve, (counts,), (direction,), has_aux=True)[1:]

    outcomes = set()
    for seed, (voxels, bound), total in itertools.product(
        range(3), [(64, 24), (64, 0), (8, 0), (20, 0)], [1e2, 1e4, 1e6]
    ):
        random = np.random.default_rng(seed)
        matrix = random.random((24, 64)) * (random.random((24, 64)) < 0.3) * (np.arange(64) < voxels)
        mean = matrix @ random.gamma(0.5, size=64)
        counts = random.poisson(mean * total / mean.sum())
        arguments = matrix, counts, bound, np.sqrt(counts) * random.normal(size=24)
        found, regime = change(1e-3, *map(np.float32, arguments))
        with jax.enable_x64(True):
            exact = np.asarray(change(1e-9, *map(np.float64, arguments))[0])
        is_refused = bool(np.isnan(found).any())
        assert is_refused or np.linalg.norm(np.asarray(found) - exact) <= 0.01 * np.linalg.norm(exact)
        outcomes.add((Regime(int(regime)), is_refused))
    assert (Regime.ACTIVE, True) not in outcomes
    assert {(Regime.ACTIVE, False), (Regime.EXACT_FIT, False), (Regime.INFEASIBLE, False)} <= outcomes


@pytest.mark.slow
def test_a_run_that_did_not_converge_has_no_derivative():
    inputs = jax.tree.map(np.float32, inputs_for(Regime.ACTIVE))

    def total(counts):
        return jp.maxent(model_of(inputs), counts, 8.0, max_pairs=3, progress=False).image.sum()

    with warnings.catch_warnings(action="ignore"):
        assert np.isnan(jax.grad(total)(inputs["counts"])).all()


@pytest.mark.parametrize("scale", [1e-10, 1, 1e10])
@pytest.mark.parametrize("regime", [Regime.SLACK, Regime.ACTIVE])
def test_float32_gradients_scale_the_image_inversely_with_the_factors(regime, scale):
    inputs = jax.tree.map(np.float32, inputs_for(regime))
    inputs["factors"] *= np.float32(scale)
    weights = (np.ones(GRID.shape, np.float32), np.float32(0), np.float32(0))
    gradient, ((image, _, _), _) = jax.device_get(gradient_and_results(inputs, weights))
    assert np.vdot(gradient["factors"], inputs["factors"]) == pytest.approx(-image.sum(), rel=1e-3)
