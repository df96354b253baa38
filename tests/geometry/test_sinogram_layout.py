import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxpet as jp
from jaxpet.geometry.field_of_view import FieldOfView

Sinogram = jp.SinogramGeometry


def cylinder(rings=4, **options):
    return jp.Scanner.cylinder(
        radius_mm=100.0, crystals_per_ring=24, rings=rings, ring_spacing_mm=5.0, **options
    )


POLYGON = jp.Scanner.polygon(
    radius_mm=50.0, blocks=4, crystals_per_block=3, crystal_pitch_mm=10.0, ring_z_mm=[-4.0, 0.0, 9.0]
)


def test_a_grid_places_its_voxels_about_its_centre():
    grid = jp.ImageGrid((2, 3), (4.0, 1.0), (10.0, -1.0))
    assert [axis.tolist() for axis in grid.axes_mm()] == [[8, 12], [-2, -1, 0]]
    assert (grid.size_mm, grid.origin_mm) == ((8, 3), (8, -2))
    assert {grid} == {jp.ImageGrid(np.array([2, 3]), [4, 1], np.array([10, -1]))}


def test_picoseconds_become_half_the_path_of_light():
    tof = jp.TOF.from_picoseconds(29, 169.26, 385.0)
    np.testing.assert_allclose([tof.bin_mm, tof.fwhm_mm, tof.sigma_mm], [25.37, 57.71, 24.51], atol=0.005)


def test_parallel_lines_obey_their_equation():
    start, end = jp.ParallelBeam(6, 4, 2.0, view_offset_deg=10.0).subset(1, 2).endpoints()
    angle = np.radians([[40], [100], [160]])
    for y, x in (np.moveaxis(start, -1, 0), np.moveaxis(end, -1, 0)):
        np.testing.assert_allclose(x * np.cos(angle) + y * np.sin(angle), [[-3, -1, 1, 3]] * 3)
    assert (start[0, :, 0] > end[0, :, 0]).all()


def test_crystal_0_lies_at_minus_y_and_numbers_grow_towards_plus_x():
    np.testing.assert_allclose(
        cylinder().crystals_mm()[0, [0, 6]], [[-7.5, -100, 0], [-7.5, 0, 100]], atol=1e-9
    )
    np.testing.assert_allclose(cylinder(view_offset_deg=15.0).ring_yx_mm[0], cylinder().ring_yx_mm[1])
    np.testing.assert_allclose(POLYGON.ring_yx_mm[:4], [[-50, -10], [-50, 0], [-50, 10], [-10, 50]])


def test_presets_have_their_clinical_shapes():
    assert Sinogram(jp.scanners.mmr(), 344, span=11, max_ring_difference=60).shape == (837, 252, 344)
    assert Sinogram(jp.scanners.mmr(), 344, max_ring_difference=60).planes == 4084
    assert Sinogram(jp.scanners.discovery_mi(), 415, tof=jp.TOF(29, 25.37, 57.7)).shape == (
        29,
        1296,
        272,
        415,
    )


@given(rings=st.integers(1, 14), span=st.integers(1, 12), share=st.floats(0, 1))
def test_each_ring_pair_lies_in_one_plane_at_its_own_height(rings, span, share):
    limit = round(share * (rings - 1))
    geometry = Sinogram(cylinder(rings), span=span, max_ring_difference=limit)
    plane, (first, second) = geometry.plane_of_rings(), np.indices((rings, rings))
    held = np.abs(first - second) <= limit
    np.testing.assert_array_equal(plane >= 0, held)
    assert set(plane[held]) == set(range(geometry.planes))
    (start, end), z = (
        np.array(geometry.axial_endpoints())[:, plane[held]],
        np.array(geometry.scanner.ring_z_mm),
    )
    np.testing.assert_allclose(start + end, (z[first] + z[second])[held], atol=1e-9)
    assert np.abs(start - end - (z[first] - z[second])[held]).max() <= 5.0 * (span // 2) + 1e-9


@pytest.mark.parametrize("mash", [1, 2, 3])
def test_a_full_sinogram_holds_each_pair_of_crystals_once(mash):
    pairs = np.sort(np.reshape(Sinogram(cylinder(), 23, mash=mash).crystal_pairs(), (2, -1)), axis=0)
    assert sorted(map(tuple, pairs.T)) == [(a, b) for a in range(24) for b in range(a + 1, 24)]


@pytest.mark.parametrize("warp_mm", [0.0, 1.0])
def test_lines_join_their_crystals(warp_mm):
    table = POLYGON.crystals_mm() + warp_mm * np.random.default_rng(0).uniform(-1, 1, (3, 12, 3))
    geometry = Sinogram(jp.Scanner.from_crystals(table), 7).subset(1, 2)
    (start, end), (first, second) = geometry.endpoints(), np.array(geometry.crystal_pairs())[:, :, 0]
    for (start_ring, end_ring), plane in np.ndenumerate(geometry.plane_of_rings()):
        np.testing.assert_allclose(start[plane], table[start_ring, first], atol=1e-4)
        np.testing.assert_allclose(end[plane], table[end_ring, second], atol=1e-4)


def test_a_cylinders_lines_join_crystals_in_even_bins_and_are_half_a_crystal_off_in_odd_ones():
    geometry = Sinogram(cylinder(view_offset_deg=4.0), 9)
    crystals = np.array(geometry.scanner.ring_yx_mm)[np.array(geometry.crystal_pairs())[:, :, 0]]
    apart = np.linalg.norm(np.array(geometry.transaxial_endpoints()) - crystals, axis=-1)
    np.testing.assert_allclose(apart[..., ::2], 0, atol=1e-9)
    np.testing.assert_allclose(apart[..., 1::2], 200 * np.sin(np.pi / 48))


def test_mashing_takes_the_mean_direction_and_arc_correction_spaces_lines_evenly():
    def directions(geometry):
        start, end = geometry.transaxial_endpoints()
        return np.unwrap(np.arctan2(*(start - end)[:, 0].T))

    fine, mashed = directions(Sinogram(cylinder())), directions(Sinogram(cylinder(), mash=3))
    np.testing.assert_allclose(mashed, fine.reshape(-1, 3).mean(axis=1))
    start, end = Sinogram(cylinder(), 6, arc_bin_mm=7.0).transaxial_endpoints()
    np.testing.assert_allclose(start[0, :, 1], [-21, -14, -7, 0, 7, 14], atol=1e-9)
    np.testing.assert_allclose(np.linalg.norm([start, end], axis=-1), 100)


def test_subsets_keep_every_nth_view_and_nest():
    geometry = Sinogram(cylinder(), 5)
    part = geometry.subset(1, 2).subset(2, 4)
    np.testing.assert_array_equal(part.endpoints(), np.array(geometry.endpoints())[:, :, 1::2][:, :, 2::4])
    assert part != geometry and part.all_views() == geometry


def test_the_field_of_view_is_the_cylinder_that_all_views_cover():
    grid = jp.ImageGrid((7, 9, 9), (5.0, 10.0, 10.0))
    z, y, x = np.ix_(*grid.axes_mm())
    mask = FieldOfView.of(Sinogram(cylinder(rings=3), 7, arc_bin_mm=10.0)).mask(grid)
    np.testing.assert_array_equal(mask, (np.abs(z) <= 5) & (np.hypot(y, x) < 35))


BAD = {
    r"\(y, x\) or \(z, y, x\)": lambda: jp.ImageGrid(64, 2.0),
    "`shape` must be a Python integer": lambda: jp.ImageGrid((64.0, 64), 2.0),
    "`voxel_mm` must be positive": lambda: jp.ImageGrid((4, 4), (1, 0)),
    "one number or 2": lambda: jp.ImageGrid((4, 4), (1, 1, 1)),
    "`center_mm` must be finite": lambda: jp.ImageGrid((4, 4), 1, np.nan),
    "`fwhm_mm` must be one number": lambda: jp.TOF(3, 1.0, None),
    "`views` must be at least 1": lambda: jp.ParallelBeam(0, 4, 1.0),
    "only 3 views": lambda: jp.ParallelBeam(3, 4, 1.0).subset(0, 4),
    "between 0 and 1": lambda: jp.ParallelBeam(3, 4, 1.0).subset(2, 2),
    "`ring_z_mm` alone": lambda: cylinder(ring_z_mm=[0, 1, 2, 3]),
    "increasing": lambda: jp.Scanner.cylinder(radius_mm=9, crystals_per_ring=8, ring_z_mm=[1, 0]),
    "Blocks overlap": lambda: jp.Scanner.polygon(
        radius_mm=9, blocks=4, crystals_per_block=9, crystal_pitch_mm=4, ring_z_mm=[0]
    ),
    "order of z": lambda: jp.Scanner.from_crystals(POLYGON.crystals_mm()[::-1]),
    "once round": lambda: Sinogram(jp.Scanner.from_crystals(POLYGON.crystals_mm().reshape(-1, 3))),
    "does not divide": lambda: Sinogram(cylinder(), mash=5),
    "Use at most 23": lambda: Sinogram(cylinder(), 24),
    "Use at most 3": lambda: Sinogram(cylinder(), max_ring_difference=4),
    "cylindrical": lambda: Sinogram(POLYGON, arc_bin_mm=2.0),
    "overlaps another": lambda: Sinogram(cylinder(), segments=[(-1, 1, 7), (1, 2, 5)]),
    "crystal pairs": lambda: Sinogram(cylinder(), arc_bin_mm=2.0).crystal_pairs(),
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_geometry_is_explained(cause):
    with pytest.raises(ValueError, match=cause):
        BAD[cause]()


def test_arguments_of_the_wrong_kind_are_explained():
    with pytest.raises(TypeError, match="call a preset"):
        Sinogram(jp.scanners.mmr)
    with pytest.raises(TypeError, match="from_picoseconds"):
        jp.ParallelBeam(3, 4, 1.0, tof=385)
    with pytest.raises(TypeError, match="from_picoseconds"):
        jp.Lines(np.zeros((2, 3)), np.ones((2, 3)), np.zeros(2, int))
