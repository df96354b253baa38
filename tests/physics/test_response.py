import jax
import numpy as np
import pytest
from quick_compilation import unoptimised  # noqa: F401

import jaxpet as jp
from jaxpet.physics.response import image_response

SCANNER = jp.Scanner.cylinder(radius_mm=120.0, crystals_per_ring=48, rings=4, ring_spacing_mm=8.0)


def rod_chords(geometry, radius_mm):
    """Exact lengths through an endless rod on the axis."""
    start, end = geometry.endpoints()
    dz, dy, dx = np.moveaxis(end - start, -1, 0)
    across = np.hypot(dy, dx)
    offset = (dx * start[..., 1] - dy * start[..., 2]) / across
    return 2 * np.sqrt(np.maximum(radius_mm**2 - offset**2, 0)) * np.hypot(1, dz / across)


@pytest.mark.slow
def test_a_rod_is_uniform_in_thin_blurred_slices_on_a_grid_longer_than_the_scanner():
    geometry, grid = (
        jp.SinogramGeometry(SCANNER, 23, max_ring_difference=0),
        jp.ImageGrid((15, 21, 21), (3, 7, 7)),
    )
    model = jp.EmissionModel(jp.projector(geometry, grid) @ image_response(geometry, grid, (6, 0, 0)))
    image = jp.mlem(model, rod_chords(geometry, 50), 40).image
    between_the_end_rings = np.abs(grid.axes_mm()[0]) <= 12
    np.testing.assert_allclose(image[between_the_end_rings, 7:14, 7:14].mean(axis=(1, 2)), 1, atol=0.03)


def test_away_from_the_ends_it_is_the_gaussian_and_follows_its_width():
    scanner = jp.Scanner.cylinder(radius_mm=120.0, crystals_per_ring=48, rings=12, ring_spacing_mm=8.0)
    grid, point = jp.ImageGrid((23, 9, 9), 4.0), np.pad(np.ones((1, 1, 1)), [(11, 11), (4, 4), (4, 4)])
    assert image_response(scanner, grid) is None
    for function in (lambda f: f, jax.jacfwd):
        ours = function(lambda mm: image_response(scanner, grid, mm)(point))(6.0)
        np.testing.assert_allclose(
            ours, function(lambda mm: jp.GaussianBlur(grid, mm)(point))(6.0), atol=1e-6
        )
