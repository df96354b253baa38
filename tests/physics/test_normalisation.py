import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxpet as jp
from jaxpet.physics import (
    efficiencies_from_scan,
    has_crystal_pairs,
    pairs_per_bin,
)

SCANNER = jp.Scanner.cylinder(radius_mm=100, crystals_per_ring=24, rings=5, ring_spacing_mm=5)
PLAIN = jp.SinogramGeometry(SCANNER, radial_bins=15)
MERGED = jp.SinogramGeometry(SCANNER, radial_bins=14, span=3, mash=2, max_ring_difference=3)


def uneven(seed):
    values = np.random.default_rng(seed).uniform(0.6, 1.4, (5, 24))
    return (values / values.mean()).astype(np.float32)


def pair_by_pair(geometry, values):
    sums, (start, end), plane = np.zeros(geometry.shape), geometry.crystal_pairs(), geometry.plane_of_rings()
    for a, b in itertools.product(range(5), repeat=2):
        if plane[a, b] >= 0:
            sums[plane[a, b]] += (values[a, start] * values[b, end]).sum(axis=1)
    return sums


@pytest.mark.parametrize("geometry", [PLAIN, MERGED])
@given(seed=st.integers(0, 999))
def test_pairs_add_their_products(geometry, seed):
    np.testing.assert_allclose(
        pairs_per_bin(geometry, uneven(seed)), pair_by_pair(geometry, uneven(seed)), 1e-5
    )


def test_all_pairs_are_counted_once():
    geometry = jp.SinogramGeometry(SCANNER, radial_bins=23, span=4, mash=3)
    assert pairs_per_bin(geometry).sum() == 5 * 5 * (24 * 23 // 2)


def test_mmr_pairs_and_gaps_match_stir(reference_data):
    expected = jp.io.read_sinogram(reference_data / "stir/d_mmr_measured/crystal_pairs.hs")
    np.testing.assert_array_equal(pairs_per_bin(expected.geometry), expected.values)


def test_efficiencies_come_back_from_a_scan_with_a_dead_crystal():
    truth = uneven(0)
    truth[2, 7] = 0
    source = np.broadcast_to(np.maximum(40 - (np.arange(15.0) - 7) ** 2, 0), PLAIN.shape)
    found = efficiencies_from_scan(7 * source * pair_by_pair(PLAIN, truth), PLAIN, source)
    np.testing.assert_allclose(found, truth / truth.mean(), atol=3e-3)
    with pytest.raises(ValueError, match="is 0 wherever"):
        efficiencies_from_scan(np.zeros(PLAIN.shape), PLAIN, source)


def test_bad_input_is_named():
    arc_corrected, flat = jp.SinogramGeometry(SCANNER, 15, arc_bin_mm=4), jp.ParallelBeam(4, 5, 1)
    assert [has_crystal_pairs(each) for each in (MERGED, arc_corrected, flat)] == [True, False, False]
    with pytest.raises(ValueError, match="arc-corrected"):
        pairs_per_bin(arc_corrected)
    with pytest.raises(TypeError, match="ParallelBeam has no rings"):
        pairs_per_bin(flat)
    with pytest.raises(ValueError, match="`efficiencies` has shape"):
        pairs_per_bin(PLAIN, np.ones((24, 5)))
