import dataclasses
import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxpet as jp
from jaxpet.geometry import Events
from jaxpet.physics.randoms import tof_shares
from jaxpet.pipeline import given as terms
from jaxpet.pipeline.matching import summed_into
from jaxpet.pipeline.profiles import profiles_of_counts, profiles_of_events, profiles_of_term
from jaxpet.pipeline.saving import write_term

SCANNER = jp.Scanner.cylinder(radius_mm=100.0, crystals_per_ring=24, rings=5, ring_spacing_mm=5.0)
TOF = jp.TOF(9, 10.0, 40.0)
FINE, COARSE = jp.SinogramGeometry(SCANNER, 9), jp.SinogramGeometry(SCANNER, 7, span=3, mash=2)
RNG = np.random.default_rng(0)
EVENTS = Events(*RNG.integers(120, size=(2, 5000)), tof_bin=RNG.integers(9, size=5000), tof=TOF)


def histogram(geometry):
    return jp.listmode.histogram(EVENTS if geometry.tof else EVENTS.without_tof(), geometry)


@settings(max_examples=40)
@given(
    st.sampled_from([(1, 1), (1, 2), (1, 3), (3, 3), (3, 9)]),
    st.sampled_from([(1, 1), (1, 3), (2, 4)]),
    st.integers(1, 12),
    st.sampled_from([1, 4]),
    st.sampled_from([None, TOF, jp.TOF(3, 30.0, 40.0), jp.TOF(5, 10.0, 40.0)]),
)
def test_a_fine_histogram_sums_to_the_coarse_one(spans, mashings, radial_bins, most, tof):
    fine = jp.SinogramGeometry(SCANNER, 12, spans[0], mashings[0], tof=TOF)
    coarse = jp.SinogramGeometry(SCANNER, radial_bins, spans[1], mashings[1], most, tof)
    np.testing.assert_array_equal(summed_into(histogram(fine), fine, coarse), histogram(coarse))


@pytest.mark.parametrize(
    "layout",
    [{"radial_bins": 5}, {"mash": 3}, {"span": 5}, {"max_ring_difference": 3}, {"arc_bin_mm": 5.0}],
)
def test_bins_that_do_not_fill_those_of_the_prompts_are_refused(layout):
    other = jp.SinogramGeometry(SCANNER, **{"radial_bins": 9} | layout)
    with pytest.raises(ValueError, match="not in the geometry of the prompts"):
        summed_into(np.ones(other.shape), other, COARSE)


def test_finer_factors_add_up_only_if_they_hold_the_crystal_pairs(tmp_path):
    efficiencies, path = RNG.uniform(0.5, 1.5, (5, 24)), tmp_path / "inverse.hs"
    jp.io.write_sinogram(path, 1 / np.asarray(jp.physics.pairs_per_bin(FINE, efficiencies)), FINE)
    expected = 3 * np.asarray(jp.physics.pairs_per_bin(COARSE, efficiencies))
    np.testing.assert_allclose(terms.product([3], [path], COARSE, holds_pairs=True), expected, rtol=1e-5)
    means = terms.product([3], [path], COARSE, holds_pairs=False)
    np.testing.assert_allclose(means * np.asarray(jp.physics.pairs_per_bin(COARSE)), expected, rtol=1e-5)


@pytest.mark.parametrize("most_loaded", [0, 100])
def test_a_divisor_of_zero_is_a_dead_bin_in_memory_and_on_disk(tmp_path, monkeypatch, most_loaded):
    monkeypatch.setattr(terms, "MOST_EXPANDED", most_loaded)
    geometry = jp.ParallelBeam(1, 3, 1.0, jp.TOF(1, 10.0, 10.0))
    jp.io.write_sinogram(tmp_path / "norm.hs", np.array([[[0, 2, 4]]]), geometry)
    np.testing.assert_array_equal(
        terms.product([], [tmp_path / "norm.hs"], geometry, False), [[[0, 0.5, 0.25]]]
    )


def test_events_their_histogram_and_a_term_have_the_same_profiles(monkeypatch):
    monkeypatch.setattr("jaxpet._mapped._SLAB_BYTES", 1000)
    counts = histogram(geometry := COARSE.with_tof(TOF))
    expected = [counts.sum(axis=axes) for axes in ((1, 2, 3), (0, 2, 3), (0, 1, 2))]
    found = profiles_of_events(EVENTS, geometry), profiles_of_counts("", counts, geometry)
    for profiles in (*found, profiles_of_term(counts, geometry)):
        np.testing.assert_array_equal(np.concatenate(profiles), np.concatenate(expected))


@pytest.mark.parametrize("tof_bins", [1, 9])
def test_a_term_is_written_in_parts(tmp_path, monkeypatch, tof_bins):
    monkeypatch.setattr("jaxpet.physics.terms._BINS_IN_A_BLOCK", 5 * tof_bins * FINE.planes * 9)
    values = RNG.random((tof_bins, *FINE.shape), np.float32)
    write_term(tmp_path / "a.hs", values, FINE.with_tof(TOF), None, jp.io.Acquisition(), False)
    expected = values if tof_bins > 1 else 9 * values[0]
    np.testing.assert_array_equal(jp.io.read_sinogram(tmp_path / "a.hs").values, expected)


@pytest.mark.parametrize("window_mm", [None, 150.0])
@pytest.mark.parametrize("own", [None, TOF, jp.TOF(13, 10.0, 40.0), jp.TOF(2, 25.0, 40.0)])
def test_a_file_of_delayed_events_gives_the_same_randoms_in_any_tof_bins(tmp_path, window_mm, own):
    scanner = dataclasses.replace(SCANNER, coincidence_window_ns=window_mm and window_mm / 149.896)
    geometry = jp.SinogramGeometry(scanner, 9, tof=TOF)
    # One event for each mm of each line.
    values = np.full(geometry.with_tof(own).shape, own.bin_mm if own else window_mm or 90.0, np.float32)
    jp.io.write_sinogram(tmp_path / "d.hs", values, geometry.with_tof(own))
    scan = types.SimpleNamespace(geometry=geometry, acquisition=jp.io.Acquisition())
    counts, share = terms.delayed(tmp_path / "d.hs", scan)
    np.testing.assert_allclose(counts / share * tof_shares(geometry), 10, rtol=1e-4)
