"""Small scans whose views and events do not divide among four devices."""

import functools

import numpy as np

import jaxpet as jp

GRID = jp.ImageGrid((12, 12), 4.0)


def assert_same(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@functools.cache
def sinogram(dense=False):
    """A dense matrix compiles faster than the projector."""
    rng = np.random.default_rng(0)
    if dense:
        matrix = rng.random((150, 144), np.float32) ** 8
        A, trues = (
            jp.MatrixOperator(matrix, GRID.shape, (10, 15)),
            (matrix @ rng.gamma(1, 4, 144)).reshape(10, 15),
        )
    else:
        A, trues = jp.projector(jp.ParallelBeam(10, 15, 4.0), GRID), 20
    factors = rng.uniform(0.5, 1, (10, 15)).astype(np.float32)
    return jp.EmissionModel(A, factors, 0.5), rng.poisson(factors * trues + 0.5).astype(np.uint8)


def event_arrays():
    """Starts, ends, factors and counts."""
    rng = np.random.default_rng(1)
    angles = rng.uniform(0, 2 * np.pi, 202)[None] + rng.normal([[0], [np.pi]], 0.3, (2, 202))
    start, end = (40 * np.stack([np.sin(angles), np.cos(angles)], axis=-1)).astype(np.float32)
    return start, end, rng.uniform(0.5, 1, 202).astype(np.float32), rng.integers(1, 4, 202, np.uint8)


def event_model(start, end, factors):
    return jp.ListModeModel(jp.projector(jp.Lines(start, end), GRID), np.full(GRID.shape, 50.0), factors, 0.1)


@functools.cache
def events():
    *arrays, counts = event_arrays()
    return event_model(*arrays), counts


def tof_scan():
    rng = np.random.default_rng(2)
    matrix = rng.random((3, 10, 144), np.float32) ** 4

    class ByView(jp.MatrixOperator):
        view_axis = -1

        def take_views(self, views):
            return jp.LinearOperator.take_views(self, views)

    model = jp.EmissionModel(ByView(matrix.reshape(30, 144), GRID.shape, (3, 10)), background=0.5)
    return model, rng.poisson(10, (3, 10)).astype(np.uint8), jp.MatrixOperator(matrix.sum(0), GRID.shape)
