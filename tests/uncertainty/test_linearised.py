import jax
import numpy as np
import pytest

import jaxpet as jp
from jaxpet.uncertainty import linearised_std

GRID = jp.ImageGrid((1, 8), 2.0)
TRUTH = np.array([[4.0, 9, 7, 3, 2, 2, 5, 3]])
MATRIX = np.random.default_rng(0).random((48, 8)) ** 6 * 20
MODEL = jp.EmissionModel(jp.MatrixOperator(MATRIX, GRID.shape), background=2.0)
PRIOR = jp.priors.RelativeDifference(GRID, beta=5.0, epsilon=0.01)
REGIONS = {"hot": TRUTH > 6, "voxel": TRUTH == 5}


@pytest.mark.slow
def test_one_scan_predicts_a_thousand():
    counts = np.random.default_rng(1).poisson(MATRIX @ TRUTH[0] + 2, (1000, 48))
    images = np.asarray(jax.vmap(lambda y: jp.map_estimate(MODEL, y, PRIOR, 60).image)(counts))
    predicted = linearised_std(MODEL, counts[0], PRIOR, images[0], REGIONS)
    for name, mask in REGIONS.items():
        np.testing.assert_allclose(predicted[name], images[:, mask].mean(axis=1).std(), rtol=0.1)


def test_events_without_a_prior_have_poisson_noise():
    counts, sensitivity = np.arange(1, 9), np.linspace(1, 3, 8)
    operator = jp.MatrixOperator(np.repeat(np.diag(sensitivity), counts, axis=0), GRID.shape)
    model, image = jp.ListModeModel(operator, sensitivity[None]), (counts / sensitivity)[None]
    found = linearised_std(model, np.ones(counts.sum()), jp.priors.Quadratic(GRID, 0), image, TRUTH > 0)
    np.testing.assert_allclose(found, np.sqrt((counts / sensitivity**2).sum()) / 8, rtol=1e-4)


@pytest.mark.parametrize(("region", "message"), [(TRUTH < 0, "no voxel"), (TRUTH.T > 0, "has shape")])
def test_bad_region(region, message):
    with pytest.raises(ValueError, match=message):
        linearised_std(MODEL, np.ones(48), PRIOR, TRUTH, region)
