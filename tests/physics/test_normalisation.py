import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxpet as jp
from jaxpet.physics import (
    efficiencies_from_scan,
    has_crystal_pairs,
    pairs_per_bin,
    randoms_from_delayed,
    randoms_from_singles,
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


@given(seed=st.integers(0, 999))
def test_randoms_keep_their_total_and_lose_most_noise(seed):
    mean = 5 * pair_by_pair(MERGED, uneven(seed))
    delayed = np.random.default_rng(seed).poisson(mean)
    randoms = randoms_from_delayed(delayed, MERGED)
    assert randoms.sum() == pytest.approx(delayed.sum(), rel=1e-5)
    assert np.linalg.norm(randoms - mean) < 0.4 * np.linalg.norm(delayed - mean)


def test_sparse_delayed_events_leave_no_bin_at_zero():
    delayed = np.zeros(MERGED.shape, np.int16)
    assert not randoms_from_delayed(delayed, MERGED).any()
    delayed[3, 2, 5] = 1
    assert randoms_from_delayed(delayed, MERGED).min() > 0


def test_randoms_are_shared_among_tof_bins():
    delayed = np.random.default_rng(0).poisson(2.0, (3, *MERGED.shape))
    expected = randoms_from_delayed(delayed.sum(axis=0), MERGED) / 3
    for given_counts in (delayed, delayed.sum(axis=0)):
        np.testing.assert_allclose(
            randoms_from_delayed(given_counts, MERGED.with_tof(jp.TOF(3, 50, 50))), expected, 1e-5
        )


@pytest.mark.slow
def test_the_gradient_of_the_total_randoms_is_one():
    delayed = jnp.asarray(np.random.default_rng(0).poisson(0.05, MERGED.shape), float)
    gradient = jax.jit(jax.grad(lambda counts: randoms_from_delayed(counts, MERGED, iterations=2).sum()))
    np.testing.assert_allclose(gradient(delayed), 1, atol=1e-3)


def test_randoms_from_decaying_singles_are_the_integral_of_their_rate():
    time = (np.arange(1000) + 0.5) * 0.3
    rate = 2 ** (-time / 100)
    singles = 1e4 * uneven(1)
    expected = 6e-9 * 0.3 * (rate**2).sum() * pair_by_pair(MERGED, singles)
    found = randoms_from_singles(singles * rate.mean(), MERGED, window_ns=6, duration_s=300, half_life_s=100)
    np.testing.assert_allclose(found, expected, 1e-4)


def test_bad_input_is_named():
    arc_corrected, flat = jp.SinogramGeometry(SCANNER, 15, arc_bin_mm=4), jp.ParallelBeam(4, 5, 1)
    assert [has_crystal_pairs(each) for each in (MERGED, arc_corrected, flat)] == [True, False, False]
    with pytest.raises(ValueError, match="arc-corrected"):
        pairs_per_bin(arc_corrected)
    with pytest.raises(TypeError, match="ParallelBeam has no rings"):
        pairs_per_bin(flat)
    with pytest.raises(ValueError, match="`efficiencies` has shape"):
        pairs_per_bin(PLAIN, np.ones((24, 5)))
    with pytest.raises(ValueError, match="`delayed` is negative"):
        randoms_from_delayed(-np.ones(PLAIN.shape), PLAIN)
