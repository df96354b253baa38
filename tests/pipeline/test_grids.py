import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxpet as jp
from jaxpet.physics.response import axial_sampling_mm
from jaxpet.pipeline import default_grid

MMR = jp.SinogramGeometry(jp.scanners.mmr(), 344, span=11, max_ring_difference=60)


def test_a_clinical_scanner_gets_its_usual_voxels():
    grid = default_grid(MMR)
    assert (grid.shape[0], grid.voxel_mm) == (127, (2.03125, 2.09, 2.09))


@given(
    st.integers(1, 6),
    st.integers(1, 4),
    st.sampled_from([1, 2, 8]),
    st.integers(5, 40),
    st.sampled_from([None, [1.0] * 3, [7.0] * 3]),
)
def test_the_grid_covers_the_field_of_view(rings, span, mash, bins, voxel_mm):
    scanner = jp.Scanner.cylinder(radius_mm=200, crystals_per_ring=64, rings=rings, ring_spacing_mm=5)
    geometry = jp.SinogramGeometry(scanner, bins, span, mash)
    grid = default_grid(geometry, voxel_mm=voxel_mm)
    assert 0 <= grid.size_mm[-1] / 2 - geometry.fov_radius_mm < grid.voxel_mm[-1]
    assert 0 <= np.ptp(grid.axes_mm()[0]) - np.ptp(axial_sampling_mm(geometry)[:2]) + 1e-6 < grid.voxel_mm[0]


def test_a_shape_or_a_voxel_size_alone_keeps_the_field_of_view():
    geometry = jp.ParallelBeam(60, 50, 2.0)
    assert default_grid(geometry, shape=[20, 40]).size_mm == pytest.approx((100, 100))
    assert default_grid(geometry, voxel_mm=[4.0, 4.0]).shape == (25, 25)


def test_the_grid_follows_rings_that_are_not_centred():
    scanner = jp.Scanner.cylinder(radius_mm=200, crystals_per_ring=64, ring_z_mm=[0, 10, 20])
    assert default_grid(jp.SinogramGeometry(scanner)).axes_mm()[0].tolist() == [0, 5, 10, 15, 20]
