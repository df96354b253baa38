import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxpet as jp
from jaxpet.projectors import detector_ring

SQUARE = jp.ImageGrid((4, 4), 0.5)


@pytest.mark.parametrize(("detectors", "radius", "bins"), [(4, 2**0.5, 6), (8, 4, 12), (8, 2**0.5, 24)])
def test_the_rings_of_the_table_have_full_row_rank_and_unit_columns(detectors, radius, bins):
    matrix = np.asarray(detector_ring(jp.ImageGrid((8, 8), 0.25), detectors, radius).matrix)
    assert matrix.shape == (bins, 64)
    assert np.linalg.matrix_rank(matrix) == bins
    np.testing.assert_allclose(matrix.sum(axis=0), 1, rtol=1e-6)


@given(st.integers(3, 7), st.floats(0, 360), st.integers(0, 1))
def test_entries_match_random_lines(detectors, offset, row):
    grid = jp.ImageGrid((2, 1), (0.6, 0.8), center_mm=(0.1, 0.3))
    random = np.random.default_rng(0)
    y, x = random.uniform(-0.5, 0.5, (2, 40_000)) * [[0.6], [0.8]] + [[0.6 * row - 0.2], [0.3]]
    angle = random.uniform(0, math.pi, len(x))
    dx, dy = np.cos(angle), np.sin(angle)
    middle = -(x * dx + y * dy)
    t = middle + np.sqrt(middle**2 + 1.1**2 - x**2 - y**2) * [[1], [-1]]
    first, second = np.sort(
        (np.degrees(np.arctan2(y + t * dy, x + t * dx)) - offset) % 360 * detectors // 360, 0
    )
    _, hits = np.unique((first * detectors + second)[first != second], return_counts=True)
    shares, column = hits / hits.sum(), np.asarray(detector_ring(grid, detectors, 1.1, offset).matrix)[:, row]
    # Cumulative shares at the larger entries compare both values and order, whichever rare pairs were hit.
    for level in (0.23, 0.51, 0.77):
        assert (
            np.abs(np.cumsum(column) - np.cumsum(shares)[np.searchsorted(np.cumsum(shares), level)]).min()
            < 0.012
        )
    np.testing.assert_allclose(np.sort(column)[-3:], np.sort(np.pad(shares, 3))[-3:], atol=0.012)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((SQUARE, 4, 1.0), "beyond `radius_mm"),
        ((SQUARE, 1, 2.0), "`detectors`"),
        ((SQUARE, 10**5, 2.0), "exceed the limit"),
        ((jp.ImageGrid((2, 2, 2), 1.0), 4, 9.0), "2D"),
    ],
)
def test_bad_rings_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        detector_ring(*arguments)
