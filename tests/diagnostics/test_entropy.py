import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.special
from scipy.stats import entropy

import jaxpet as jp
from jaxpet.diagnostics import comparisons, em_path, maxent_frontier

TABLE = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "gelman_table.py"))
MODEL, TRUTH = TABLE["ring_model"](6, 4), TABLE["true_image"](2, 4)
MATRIX = np.asarray(MODEL.operator.matrix, float)
COUNTS = np.random.default_rng(0).poisson(MATRIX @ TRUTH.ravel())


def by_scipy(image):
    mean = MATRIX @ image
    deviance = 2 * scipy.special.kl_div(COUNTS, mean).sum()
    return (
        entropy(image, np.ones(16)),
        deviance,
        entropy(image, TRUTH.ravel()),
        entropy(mean, MATRIX @ TRUTH.ravel()),
    )


@pytest.fixture(scope="module")
def path():
    return em_path(MODEL, COUNTS, 12, TRUTH)


def test_the_four_comparisons():
    image = np.arange(16.0)
    np.testing.assert_allclose(
        comparisons(MODEL, COUNTS, image.reshape(4, 4), TRUTH), by_scipy(image), rtol=1e-5
    )
    with pytest.raises(ValueError, match="`truth` is negative"):
        comparisons(MODEL, COUNTS, TRUTH, -TRUTH)


def test_the_path_follows_em_from_the_measure(path):
    image = np.full(16, COUNTS.sum() / 16)
    for entry in np.transpose(path):
        np.testing.assert_allclose(entry, by_scipy(image), rtol=1e-4, atol=1e-7)
        image *= MATRIX.T @ (COUNTS / (MATRIX @ image))


def test_em_has_no_more_entropy_than_the_frontier(path):
    frontier = maxent_frontier(MODEL, COUNTS, path.deviance[1:], TRUTH)
    assert (frontier.status == jp.Status.OK).all()
    np.testing.assert_allclose(frontier.comparisons.deviance, path.deviance[1:], rtol=2e-3)
    assert (frontier.comparisons.from_measure <= path.from_measure[1:] * 1.001).all()


def test_the_rows_of_table_1_with_six_bins_on_the_coarse_grid():
    for number in (1, 2):
        keys = jax.random.split(jax.random.key(number), 500)
        values, converged = TABLE["simulate"](MODEL, np.float32(TABLE["true_image"](number, 4)), keys)
        assert converged.all()
        printed = TABLE["PRINTED"][number, 6, 4].split()
        assert max(map(TABLE["distance"], np.reshape(values, (-1, 8)).T, printed)) < 3
