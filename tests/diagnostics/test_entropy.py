import runpy
from pathlib import Path

import numpy as np
import pytest
import scipy.special
from quick_compilation import unoptimised  # noqa: F401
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


def test_entropy_need_not_fall_at_every_em_step():
    model = jp.EmissionModel(jp.MatrixOperator(np.array([[1, 0, 0.75], [0, 0.75, 0.25], [0, 0.25, 0]])))
    path = em_path(model, np.array([1, 5, 7]), 7)
    np.testing.assert_allclose(np.asarray(path.from_measure)[[4, 7]], [0.7541, 0.7528], atol=1e-4)
