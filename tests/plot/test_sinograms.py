import numpy as np
import pytest

import jaxpet as jp

SCANNER = jp.Scanner.cylinder(radius_mm=100.0, crystals_per_ring=16, rings=3, ring_spacing_mm=4.0)
TOF = jp.TOF(5, 30.0, 60.0)


def meshes(figure):
    return [axes.collections[0] for axes in figure.axes if axes.get_label() != "<colorbar>"]


def test_parallel_beams_get_mm_and_degrees():
    geometry = jp.ParallelBeam(views=6, bins=5, bin_mm=2.0)
    values = np.arange(30).reshape(6, 5)
    (mesh,) = meshes(jp.plot.sinogram(values, geometry))
    np.testing.assert_array_equal(mesh.get_array(), values)
    np.testing.assert_allclose(mesh.get_coordinates()[0, :, 0], [-5, -3, -1, 1, 3, 5], atol=1e-9)
    np.testing.assert_allclose(mesh.axes.get_ylim(), (165, -15))


def test_a_tof_sinogram_shows_a_plane_its_segment_and_its_tof_bins():
    geometry = jp.SinogramGeometry(SCANNER, radial_bins=7, tof=TOF)
    values = np.random.default_rng(0).integers(0, 256, geometry.shape, np.uint8)
    views, planes, tof = meshes(jp.plot.sinogram(values, geometry, view=2))
    np.testing.assert_array_equal(views.get_array(), values[:, 4].sum(axis=0))
    np.testing.assert_array_equal(planes.get_array(), values[:, 3:6, 2].sum(axis=0))
    np.testing.assert_array_equal(tof.get_array(), values[:, 4, 2])
    np.testing.assert_allclose([planes.axes.get_ylim(), tof.axes.get_ylim()], [(6, -6), (75, -75)])


def test_the_geometry_says_what_a_third_axis_is():
    values = np.ones((5, 6, 7))
    assert meshes(jp.plot.sinogram(values))[1].axes.get_ylabel() == "plane"
    assert "TOF" in meshes(jp.plot.sinogram(values, jp.ParallelBeam(6, 7, 2.0, TOF)))[1].axes.get_ylabel()


def test_bad_sinograms_are_refused():
    with pytest.raises(ValueError, match="shape"):
        jp.plot.sinogram(np.ones((5, 6)), jp.ParallelBeam(6, 5, 2.0))
    with pytest.raises(ValueError, match="a sinogram is"):
        jp.plot.sinogram(np.ones(5))
    with pytest.raises(ValueError, match="`plane` must lie between 0 and 1"):
        jp.plot.sinogram(np.ones((2, 3, 4)), plane=2)
