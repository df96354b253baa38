"""The default bound of `maxent`, on sinograms at every count level."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from quick_compilation import unoptimised  # noqa: F401

import jaxpet as jp
from jaxpet.physics.terms import Term
from jaxpet.solvers import MaxEntWarning, Regime, Status, maxent
from jaxpet.solvers.maximum_entropy import expected_deviance

GRID = jp.ImageGrid((24, 24), 10.0)
PHANTOM = jp.phantoms.brain(GRID)
BRAIN = np.asarray(PHANTOM.activity)
PROJECTOR = jp.projector(jp.ParallelBeam(24, 25, 10.0), GRID)
POINT = np.zeros_like(BRAIN)
POINT[12, 12] = 1


def scans(truth, total, background=0.0, replicates=1):
    model = jp.EmissionModel(PROJECTOR, jp.attenuation_factors(PROJECTOR, PHANTOM.mu))
    model = model.with_total_counts(total, truth, background)
    mean = np.asarray(model.mean(truth), float)
    return model, np.float32(np.random.default_rng(0).poisson(mean, (replicates, *mean.shape)))


def expected_of(model, truth):
    return float(expected_deviance(model.mean(truth)).sum())


@pytest.mark.parametrize("background", [0.0, 0.3])
@pytest.mark.parametrize(
    ("total", "replicates", "error"),
    [(20, 20, 0.15), (300, 8, 0.1), (1e4, 2, 0.03), (1e7, 1, 0.02), (1e9, 1, 0.02), (1e11, 1, 0.02)],
)
def test_the_bound_is_near_the_deviance_expected_of_the_truth(total, replicates, error, background):
    model, replicates = scans(BRAIN, total, background, replicates)
    results = [maxent(model, counts) for counts in replicates]
    assert np.mean([result.bound for result in results]) == pytest.approx(
        expected_of(model, BRAIN), rel=error
    )
    for result, counts in zip(results, replicates, strict=True):
        assert result.status == Status.OK
        if result.regime == Regime.ACTIVE:
            assert jp.deviance(counts, model.mean(result.image)) == pytest.approx(
                float(result.bound), rel=1e-2
            )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("total", "background"),
    [*((total, 0.0) for total in (1e3, 1e4, 1e6, 1e9)), *((total, 0.3) for total in (1e4, 1e6, 1e9))],
)
def test_the_body_mean_is_that_of_em(total, background):
    model, replicates = scans(BRAIN, total, background, 20 if total < 1e6 else 3)
    ours, theirs = (
        np.mean([np.asarray(solve(model, counts).image)[BRAIN > 0] for counts in replicates])
        for solve in (maxent, jp.mlem)
    )
    assert ours == pytest.approx(theirs, rel=0.05)


@pytest.mark.parametrize("rest", [1, 0])
def test_a_hot_spot_of_1e9_counts_is_reconstructed(rest):
    truth = rest * BRAIN + 1e5 * POINT
    model, (counts,) = scans(truth, 1e9)
    result = maxent(model, counts)
    assert result.status == Status.OK
    assert result.bound == pytest.approx(float(jp.deviance(counts, model.mean(truth))), rel=0.25)
    assert result.image[12, 12] == pytest.approx(truth[12, 12], rel=1e-3)
    assert np.asarray(result.image)[POINT == 0].sum() == pytest.approx(rest * BRAIN.sum(), rel=0.05, abs=0.01)


def test_a_measure_that_cannot_fit_is_infeasible():
    model, (counts,) = scans(BRAIN, 1e5, 0.3)
    measure = np.float32(np.asarray(model.field_of_view()) & (np.arange(24) < 12))
    with pytest.warns(MaxEntWarning, match="widen `measure`"):
        result = maxent(model, counts, measure=measure)
    assert result.status == Status.INFEASIBLE
    assert result.bound == pytest.approx(expected_of(model, BRAIN), rel=0.03)


@pytest.mark.parametrize("total", [1e6, 1e9])
def test_a_model_that_is_not_exact_gets_a_bound_that_it_can_meet(total):
    model, _ = scans(BRAIN, total, 0.3)
    random = np.random.default_rng(1)
    mean = np.asarray(model.mean(BRAIN), float)
    counts = np.float32(random.poisson(mean * random.uniform(0.9, 1.1, mean.shape)))
    result, fit = maxent(model, counts), jp.mlem(model, counts, 100).image
    assert (result.status, result.regime) == (Status.OK, Regime.ACTIVE)
    assert 2 * counts.size < result.bound < jp.deviance(counts, model.mean(BRAIN))
    assert np.linalg.norm(result.image - BRAIN) < 1.1 * np.linalg.norm(fit - BRAIN)


@pytest.mark.slow
def test_factors_and_background_may_be_terms():
    class Stored(Term):
        values: jax.Array
        shape = PROJECTOR.out_shape

        def on_views(self, views):
            return self.values[views]

    model, (counts,) = scans(BRAIN, 1e4, 0.3)
    terms = [Stored(jnp.broadcast_to(part, counts.shape)) for part in (model.factors, model.background)]
    compact = eqx.tree_at(lambda model: [model.factors, model.background], model, terms)
    np.testing.assert_allclose(maxent(compact, counts).image, maxent(model, counts).image, rtol=1e-3)
