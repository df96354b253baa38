"""What a scanner holds beyond the places of its crystals, and how files keep it."""

import dataclasses

import numpy as np
import pytest

import jaxpet as jp
from jaxpet.physics import pairs_per_bin

RINGS = {"radius_mm": 100, "rings": 3, "ring_spacing_mm": 5}
PROPERTIES = {
    "gaps": [7],
    "gap_rings": [1],
    "crystals_per_block": (3, 4),
    "min_distance_mm": 80.5,
    "max_ring_difference": 0,
    "coincidence_window_ns": 4,
    "timing_fwhm_ps": 212.3,
    "energy_window_kev": (435, 585.5),
    "energy_resolution": 0.11,
}
MMR = jp.scanners.mmr()


@pytest.mark.parametrize(
    "scanner",
    [
        jp.Scanner.cylinder(crystals_per_ring=16, **RINGS, **PROPERTIES),
        jp.Scanner.polygon(blocks=4, crystal_pitch_mm=20, **RINGS, **PROPERTIES),
        jp.Scanner.cylinder(crystals_per_ring=504, name="Siemens mMR", **RINGS),
        dataclasses.replace(MMR, gaps=[3, 5], max_ring_difference=None),
        MMR,
        jp.scanners.discovery_mi(),
    ],
)
def test_a_scanner_reads_back_whole(scanner, tmp_path):
    geometry = jp.SinogramGeometry(scanner, 3, max_ring_difference=0)
    jp.io.write_sinogram(tmp_path / "a.hs", np.zeros(geometry.shape, np.uint8), geometry)
    assert jp.io.read_geometry(tmp_path / "a.hs") == geometry
    assert scanner != MMR or "jaxpet" not in (tmp_path / "a.hs").read_text()


def test_gaps_belong_to_the_scanner_and_outlast_given_efficiencies():
    geometry = jp.SinogramGeometry(MMR, 9, max_ring_difference=0, mash=2)
    start, end = geometry.crystal_pairs()
    expected = np.broadcast_to(((start % 9 != 0) & (end % 9 != 0)).sum(axis=1), geometry.shape)
    np.testing.assert_array_equal(pairs_per_bin(geometry, np.ones((64, 504))), expected)
    namesake = jp.Scanner.cylinder(crystals_per_ring=504, name="like an mMR", **RINGS)
    assert jp.physics.live_crystals(namesake).all()


def test_files_of_the_first_release_open_whole(reference_data):
    folder = reference_data / "stored-8fffd44"
    expected, image = np.load(folder / "expected.npz"), jp.io.read_image(folder / "image.hv")
    sinogram = jp.io.read_sinogram(folder / "polygon.hs")
    np.testing.assert_array_equal(sinogram.values, expected["polygon"])
    model = jp.pipeline.corrected_model(sinogram.values, sinogram.geometry, image.grid, background=1.0)
    np.testing.assert_allclose(model.mean(image.values), expected["polygon_projection"] + 1, rtol=1e-4)


@pytest.mark.parametrize(
    "wrong",
    [
        {"gaps": [16]},
        {"gap_rings": [0, 1, 2]},
        {"crystals_per_block": 4},
        {"min_distance_mm": 300},
        {"coincidence_window_ns": -1},
        {"energy_window_kev": (600, 400)},
        {"energy_resolution": 11},
    ],
)
def test_a_bad_property_is_named(wrong):
    with pytest.raises(ValueError, match=f"`{next(iter(wrong))}"):
        jp.Scanner.cylinder(crystals_per_ring=16, **RINGS, **wrong)
