import math

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import jaxpet as jp
from jaxpet.phantoms import brain, nema, rods, shepp_logan
from jaxpet.phantoms.phantom import Tissue, render
from jaxpet.phantoms.shapes import ellipsoid

PHANTOMS = [shepp_logan, brain, nema, rods]
PLANE = jp.ImageGrid((241, 311), 1.0)


def total(values, grid):
    return np.sum(np.asarray(values), dtype=float) * math.prod(grid.voxel_mm)


def centroid(values, grid):
    return np.array(grid.origin_mm) + np.array(ndimage.center_of_mass(np.asarray(values))) * grid.voxel_mm


def triples(low, high):
    return st.tuples(*[st.floats(low, high)] * 3)


@given(center=triples(-8, 8), radii=triples(5, 12), voxel=triples(1.5, 4), turn=st.floats(-90, 90))
def test_an_ellipsoid_keeps_its_volume_and_place_on_any_grid(center, radii, voxel, turn):
    grid = jp.ImageGrid((32, 33, 34), voxel, center_mm=(1, -2, 3))
    ball = render(grid, {"ball": Tissue(1)}, [(ellipsoid(center, radii, turn), {"ball": 0})])
    assert total(ball.activity, grid) == pytest.approx(4 / 3 * math.pi * math.prod(radii), rel=0.02)
    np.testing.assert_allclose(centroid(ball.activity, grid), center, atol=0.1)


@pytest.mark.parametrize("make", PHANTOMS)
@pytest.mark.parametrize("grid", [jp.ImageGrid((40, 41), (6, 8)), jp.ImageGrid((5, 24, 25), 12.0)])
def test_a_phantom_is_a_pytree_of_physical_maps_and_disjoint_regions(make, grid):
    phantom = make(grid)
    assert phantom.grid == grid
    assert all(isinstance(leaf, jax.Array) and leaf.shape == grid.shape for leaf in jax.tree.leaves(phantom))
    activity, mu, masks = jax.device_get((phantom.activity, phantom.mu, list(phantom.regions.values())))
    assert activity.dtype == mu.dtype == np.float32
    assert activity.min() == 0
    assert 0.009 < mu.max() < 0.016
    assert (mu[activity > 0] > 0).all()
    assert all(mask.dtype == bool and mask.any() for mask in masks)
    assert np.sum(masks, axis=0).max() == 1


@pytest.mark.parametrize("make", PHANTOMS)
def test_a_2d_phantom_is_the_plane_z_0_and_coarse_voxels_are_means_of_fine_ones(make):
    coarse = np.asarray(make(jp.ImageGrid((40, 40), 8.0)).activity)
    fine = np.asarray(make(jp.ImageGrid((1, 160, 160), (0.01, 2, 2))).activity)
    assert np.linalg.norm(fine.reshape(40, 4, 40, 4).mean(axis=(1, 3)) - coarse) < 0.03 * np.linalg.norm(
        coarse
    )


def test_shepp_logan_is_the_sum_of_the_published_ellipses():
    table = [
        (1, 0.69, 0.92, 0, 0, 0),
        (-0.8, 0.6624, 0.874, 0, -0.0184, 0),
        (-0.2, 0.11, 0.31, 0.22, 0, -18),
        (-0.2, 0.16, 0.41, -0.22, 0, 18),
        (0.1, 0.21, 0.25, 0, 0.35, 0),
        (0.1, 0.046, 0.046, 0, 0.1, 0),
        (0.1, 0.046, 0.046, 0, -0.1, 0),
        (0.1, 0.046, 0.023, -0.08, -0.605, 0),
        (0.1, 0.023, 0.023, 0, -0.605, 0),
        (0.1, 0.023, 0.046, 0.06, -0.605, 0),
    ]
    grid = jp.ImageGrid((300, 300), 0.5)
    y, x = np.ix_(*grid.axes_mm())
    expected = 0
    for value, a, b, x0, y0, degrees in table:
        point = ((x - 1j * y) / 75 - complex(x0, y0)) * np.exp(-1j * np.radians(degrees))
        expected = expected + value * (np.hypot(point.real / a, point.imag / b) < 1)
    off_edges = ndimage.morphological_gradient(expected, 3) < 1e-9
    activity = shepp_logan(grid).activity
    np.testing.assert_allclose(np.asarray(activity)[off_edges], expected[off_edges], atol=1e-6)
    integral = 75**2 * math.pi * sum(value * a * b for value, a, b, *_ in table)
    assert total(activity, grid) == pytest.approx(integral, rel=1e-3)


def test_nema_has_the_cross_section_of_the_standard():
    phantom = jax.device_get(nema(PLANE))
    assert phantom.mu[:, 155].nonzero()[0][[0, -1]].tolist() == [120 - 115, 120 + 115]
    assert phantom.mu[120 + 35].nonzero()[0][[0, -1]].tolist() == [155 - 150, 155 + 150]
    assert total(phantom.regions["lung"], PLANE) == pytest.approx(math.pi * 25**2, rel=0.02)
    assert np.median(phantom.mu[phantom.regions["lung"]]) == pytest.approx(0.3 * 0.0096)
    assert np.median(phantom.activity[phantom.regions["sphere_10mm"]]) == 4
    centers = np.array([centroid(phantom.regions[f"sphere_{d}mm"], PLANE) for d in (10, 13, 17, 22, 28, 37)])
    np.testing.assert_allclose(np.linalg.norm(centers, axis=1), 57.2, atol=0.2)
    np.testing.assert_allclose(np.linalg.norm(np.diff(centers, axis=0), axis=1), 57.2, atol=0.3)
    assert centers[2, 0] == pytest.approx(0, abs=0.1)


def test_nema_has_the_volumes_of_the_standard():
    grid = jp.ImageGrid((48, 60, 78), 4.0, center_mm=(20, 0, 0))
    diameters = np.array([10, 13, 17, 22, 28, 37])
    section = math.pi * (147**2 + 77**2) / 2 + 140 * 77 - math.pi * 25**2
    water = 180 * section - (math.pi / 6 * (diameters + 2) ** 3).sum()
    cold = np.asarray(nema(grid, spheres=0).activity)
    assert total(cold, grid) == pytest.approx(water, rel=1e-3)
    weights = diameters[::-1]
    hot = np.asarray(nema(grid, spheres=weights.tolist()).activity) - cold
    assert total(hot, grid) == pytest.approx(math.pi / 6 * weights @ diameters**3, rel=3e-3)
    assert centroid(hot, grid)[0] == pytest.approx(0, abs=0.05)


def test_rods_are_whole_two_diameters_apart_and_inside_the_tank():
    grid = jp.ImageGrid((460, 460), 0.5)
    phantom = jax.device_get(rods(grid))
    for diameter in (4.8, 6.4, 7.9, 9.5, 11.1, 12.7):
        labels, count = ndimage.label(phantom.regions[f"rods_{diameter}mm"])
        numbers = range(1, count + 1)
        areas = ndimage.sum_labels(np.ones(grid.shape), labels, numbers) / 4
        np.testing.assert_allclose(np.sqrt(4 * areas / math.pi), diameter, atol=0.2)
        centers = np.array(ndimage.center_of_mass(labels > 0, labels, numbers)) / 2 + grid.origin_mm
        apart = np.linalg.norm(centers[:, None] - centers, axis=-1)
        np.testing.assert_allclose(np.sort(apart)[:, 1:3], 2 * diameter, atol=0.2)
        assert np.linalg.norm(centers, axis=1).max() + diameter / 2 < 108


def test_the_brain_has_a_folded_cortex_and_its_anatomy_in_place():
    grid = jp.ImageGrid((400, 330), 0.5)
    phantom = jax.device_get(brain(grid))
    regions = phantom.regions
    assert np.median(phantom.activity[regions["grey_matter"]]) == 4
    assert np.median(phantom.activity[regions["white_matter"]]) == 1
    assert np.median(phantom.mu[regions["skull"]]) > 1.4 * np.median(phantom.mu[regions["scalp"]])
    # A smooth ribbon 3.2 mm thick around a brain of 135 by 170 mm would cover 1500 mm2.
    assert total(regions["grey_matter"], grid) > 2 * 1500
    y = {name: centroid(mask, grid)[0] for name, mask in regions.items()}
    assert y["caudate"] < y["putamen"] < y["thalamus"]
    assert centroid(regions["hot_lesion"], grid)[1] > 0
    for name, diameter in {"hot_lesion": 12, "small_lesion": 6, "cold_lesion": 14}.items():
        assert math.sqrt(4 * total(regions[name], grid) / math.pi) == pytest.approx(diameter, abs=0.2)


def test_the_3d_brain_is_upright_of_adult_size_and_scales():
    grid = jp.ImageGrid((24, 28, 24), 4.0)
    phantom = jax.device_get(brain(grid, scale=0.5, lesions=False))
    assert not any("lesion" in name for name in phantom.regions)
    assert centroid(phantom.regions["cerebellum"], grid)[:2].min() > 15
    tissue = sum(mask for name, mask in phantom.regions.items() if name not in ("scalp", "skull", "csf"))
    assert 1.1e6 < 8 * total(tissue, grid) < 1.6e6


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: brain(jp.ImageGrid((8, 8), 1.0, center_mm=500)), "outside"),
        (lambda: brain(PLANE, scale=0), "`scale`"),
        (lambda: shepp_logan(PLANE, width_mm=-1), "`width_mm`"),
        (lambda: nema(PLANE, spheres=(4, 4)), "or six"),
        (lambda: nema(PLANE, spheres=-1), "negative"),
        (lambda: rods(PLANE, diameters_mm=(4, 5)), "six numbers"),
        (lambda: rods(PLANE, radius_mm=10), "does not fit"),
        (lambda: rods(PLANE, background=math.nan), "NaN"),
    ],
)
def test_bad_arguments_are_refused(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


@pytest.mark.parametrize("make", PHANTOMS)
def test_a_shape_is_not_a_grid(make):
    with pytest.raises(TypeError, match="ImageGrid"):
        make((128, 128))
