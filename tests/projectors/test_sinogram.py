"""The sinogram projector against an independent Joseph projector, and against geometry."""

import functools
import math
import re

import jax
import jax.numpy as jnp
import joseph
import numpy as np
import pytest

import jaxpet as jp

Grid, Sinogram = jp.ImageGrid, jp.SinogramGeometry


def cylinder(radius_mm=90.0, crystals=28, rings=5, spacing_mm=9.0, **options):
    return jp.Scanner.cylinder(
        radius_mm=radius_mm, crystals_per_ring=crystals, rings=rings, ring_spacing_mm=spacing_mm, **options
    )


POLYGON = jp.Scanner.polygon(
    radius_mm=85.0,
    blocks=7,
    crystals_per_block=4,
    crystal_pitch_mm=17.0,
    ring_z_mm=[-21.0, -15.5, -4.0, 2.0, 19.0],
    view_offset_deg=5.0,
)
WARPED = jp.Scanner.from_crystals(
    cylinder(rings=3).crystals_mm() + np.random.default_rng(0).uniform(-2, 2, (3, 28, 3))
)
VOLUME = Grid((11, 17, 20), (4.1, 5.3, 4.6), (1.5, -4.0, 6.0))

# Every case costs two compilations, so each one varies several things.
CASES = {
    "2d": (jp.ParallelBeam(12, 49, 2.0), Grid((32, 32), 2.0)),
    "2d odd shifted anisotropic": (
        jp.ParallelBeam(13, 60, 1.3, view_offset_deg=11.0),
        Grid((33, 21), (1.7, 2.9), (5.0, -8.0)),
    ),
    "2d small detector, subset": (jp.ParallelBeam(17, 9, 3.1).subset(2, 3), Grid((33, 33), 2.0)),
    "2d tof even narrow": (jp.ParallelBeam(7, 25, 3.0, jp.TOF(6, 24.0, 5.0)), Grid((20, 23), 2.5, (3, -2))),
    "cylinder": (Sinogram(cylinder(), 13), Grid((9, 20, 20), 4.5)),
    "one ring": (Sinogram(cylinder(rings=1), 15), Grid((1, 19, 19), 5.0)),
    "span, mash, limit, offset": (
        Sinogram(cylinder(rings=8, spacing_mm=5.5, view_offset_deg=-7.0), 14, 3, 2, 5),
        VOLUME,
    ),
    "even span, arc, subset": (Sinogram(cylinder(), 21, span=2, arc_bin_mm=4.3).subset(1, 3), VOLUME),
    "polygon, uneven rings": (Sinogram(POLYGON, 15), VOLUME),
    "ring inside the image": (Sinogram(cylinder(radius_mm=33.0, rings=3), 19), VOLUME),
    "long scanner": (
        Sinogram(cylinder(radius_mm=50.0, crystals=16, rings=7, spacing_mm=31.0), 9),
        Grid((41, 13, 13), (5.0, 4.5, 4.5)),
    ),
    "rings that differ, subset": (Sinogram(WARPED, 13).subset(1, 2), VOLUME),
    "tof odd": (Sinogram(cylinder(rings=3, spacing_mm=19.0), 13, tof=jp.TOF(13, 21.0, 27.0)), VOLUME),
    "tof even wide, polygon": (Sinogram(POLYGON, 13, 3, 2, tof=jp.TOF(40, 9.0, 55.0)), VOLUME),
    "tof long scanner": (
        Sinogram(cylinder(50.0, 12, 4, 53.0), 7, tof=jp.TOF(9, 40.0, 30.0)),
        Grid((33, 11, 11), 5.0),
    ),
}
POINTS = 8


def endpoints(geometry):
    return geometry.endpoints(500.0) if isinstance(geometry, jp.ParallelBeam) else geometry.endpoints()


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def point(grid, index):
    image = np.zeros(grid.shape, np.float32)
    image[tuple(index)] = 1
    return image


@functools.cache
def projected(name):
    """The operator, white noise followed by single voxels, and the projections of those."""
    (geometry, grid), rng = CASES[name], np.random.default_rng(0)
    A = jp.projector(geometry, grid)
    # A voxel that lines only graze has no meaningful relative error.
    seen = np.asarray(A.T(np.ones(A.out_shape, np.float32)))
    voxels = rng.permutation(np.argwhere(seen >= 0.5 * np.median(seen[seen > 0])))[:POINTS]
    images = np.array([rng.random(grid.shape, np.float32), *(point(grid, voxel) for voxel in voxels)])
    return A, images, np.array([A(image) for image in images], float)


@pytest.mark.parametrize("name", CASES)
def test_projections_match_joseph_and_the_adjoint_is_exact(name):
    (geometry, grid), (A, images, actual) = CASES[name], projected(name)
    assert (A.in_shape, A.out_shape) == (grid.shape, geometry.shape)
    expected = joseph.closest(actual, *endpoints(geometry), grid, images, geometry.tof)
    noise, *points = map(relative_error, actual, expected)
    assert noise < 1e-3
    assert max(points) < 2e-2
    assert actual.min() >= 0

    # Uneven weights, so that a misplaced bin cannot average out.
    y = np.random.default_rng(1).random(A.out_shape, np.float32) ** 8
    back = np.asarray(A.T(y), float)
    np.testing.assert_allclose([np.vdot(x, back) for x in images], [np.vdot(p, y) for p in actual], rtol=1e-5)


@pytest.mark.parametrize("name", [name for name in CASES if "tof" in name])
def test_tof_bins_sum_to_the_line_integral(name):
    (geometry, grid), (_, images, actual) = CASES[name], projected(name)
    total = actual[:1].sum(axis=1)
    assert relative_error(total, joseph.closest(total, *endpoints(geometry), grid, images[:1])) < 1e-3


def test_a_source_near_the_end_of_a_line_falls_in_a_high_tof_bin():
    (geometry, grid), (A, *_) = CASES["2d tof even narrow"], projected("2d tof even narrow")
    # View 0 runs from +y to -y.
    low_y, high_y = (np.asarray(A(point(grid, (row, 11))))[:, 0].sum(axis=-1) for row in (0, 19))
    assert (low_y.argmax(), high_y.argmax()) == (geometry.tof.bins // 2, 1)


def test_a_source_at_the_middle_of_the_most_oblique_line_falls_in_the_central_tof_bin():
    (_, grid), (A, *_) = CASES["tof long scanner"], projected("tof long scanner")
    profiles = np.asarray(A(point(grid, (16, 5, 5))))[..., 3][:, [0, -1]]
    assert (profiles.argmax(axis=0) == 4).all()
    np.testing.assert_allclose(profiles, profiles[::-1], atol=1e-2 * profiles.max())


@pytest.mark.parametrize("name", ["2d", "2d odd shifted anisotropic"])
def test_a_blob_projects_to_its_place_with_its_mass(name):
    (geometry, grid), (A, *_) = CASES[name], projected(name)
    y, x = np.ix_(*grid.axes_mm())
    sinogram = np.asarray(A(np.exp(-((y - 7.3) ** 2 + (x + 9.1) ** 2) / (2 * 4.0**2))))
    angle = np.radians(180 * np.arange(geometry.views) / geometry.views + geometry.view_offset_deg)
    offset = (np.arange(geometry.bins) - (geometry.bins - 1) / 2) * geometry.bin_mm
    centroid = sinogram @ offset / sinogram.sum(axis=1)
    np.testing.assert_allclose(centroid, -9.1 * np.cos(angle) + 7.3 * np.sin(angle), atol=0.1)
    np.testing.assert_allclose(sinogram.sum(axis=1) * geometry.bin_mm, 2 * np.pi * 4.0**2, rtol=1e-2)


def test_lines_along_an_axis_give_the_chord_and_lines_that_miss_give_zero():
    (_, grid), (A, *_) = CASES["2d"], projected("2d")
    # Bins 8 and 40 run along the image's faces, half way to the zeros outside.
    chords = np.r_[np.zeros(8), 32, np.full(31, 64), 32, np.zeros(8)]
    np.testing.assert_allclose(np.asarray(A(np.ones(grid.shape)))[[0, 6]], [chords, chords], atol=1e-4)


def test_lines_that_end_inside_an_image_of_ones_give_their_length():
    (geometry, grid), (A, *_) = CASES["ring inside the image"], projected("ring inside the image")
    start, end = geometry.endpoints()
    np.testing.assert_allclose(A(np.ones(grid.shape)), np.linalg.norm(end - start, axis=-1), rtol=1e-4)


@pytest.mark.parametrize("name", ["2d", "long scanner"])
def test_traced_views_in_any_order_are_those_of_the_whole_sinogram(name):
    (A, images, actual), views = projected(name), np.array([5, 0, 3])
    part = jax.jit(lambda A, views, x: A.take_views(views)(x))(A, views, images[0])
    assert relative_error(np.asarray(part), actual[0][..., views, :]) < 1e-6


def test_a_clinical_sinogram_of_over_2_to_the_31_bins_lowers_without_large_constants_or_flat_indices():
    geometry = Sinogram(jp.scanners.discovery_mi(), 415, tof=jp.TOF(29, 25.37, 57.7))
    A = jp.projector(geometry, Grid((18, 54, 54), 11.12))
    assert math.prod(A.out_shape) > 2**31

    def there_and_back(A, x):
        return A.T(A(x))

    traced = jax.jit(there_and_back).trace(A, jax.ShapeDtypeStruct(A.in_shape, jnp.float32))
    text = traced.lower().as_text()
    assert max(len(line) for line in text.splitlines() if "constant" in line) < 20_000
    # Indices are 32 bits wide, so no single axis may be longer than they can count.
    lengths = {int(n) for kind in re.findall(r"tensor<([\dx]+)x[a-z]", text) for n in kind.split("x")}
    assert 415 in lengths and max(lengths) < 2**31


def test_a_geometry_and_a_grid_that_do_not_belong_together_are_refused():
    (beam, flat), (sinogram, volume) = CASES["2d"], CASES["cylinder"]
    with pytest.raises(TypeError, match="then an ImageGrid"):
        jp.projector(flat, beam)
    with pytest.raises(ValueError, match="2D grid"):
        jp.projector(beam, volume)
    with pytest.raises(ValueError, match="3D grid"):
        jp.projector(sinogram, flat)
    with pytest.raises(ValueError, match="No line"):
        jp.projector(sinogram, Grid((3, 4, 4), 1.0, (0, 900, 0)))


def test_the_tof_bins_of_a_grid_of_one_voxel_add_up_to_its_lines():
    geometry, grid = Sinogram(cylinder(), 5, tof=jp.TOF(7, 50.0, 60.0)), Grid((1, 1, 1), 6.0)
    timed, whole = (jp.projector(g, grid)(np.ones(grid.shape)) for g in (geometry, geometry.with_tof(None)))
    assert whole.max() > 5
    np.testing.assert_allclose(timed.sum(axis=0), whole, atol=0.01)
