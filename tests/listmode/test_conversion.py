"""Events to bins and back, against the geometry's own description of its bins."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxpet as jp
from jaxpet import listmode

TOF = jp.TOF(4, 30.0, 40.0)
CYLINDER = jp.Scanner.cylinder(
    radius_mm=80, crystals_per_ring=24, rings=6, ring_spacing_mm=5, view_offset_deg=11
)
POLYGON = jp.Scanner.polygon(
    radius_mm=80, blocks=6, crystals_per_block=4, crystal_pitch_mm=17, ring_z_mm=[-9, -5, 2, 6, 14]
)
CLOCKWISE = jp.Scanner.from_crystals(POLYGON.crystals_mm()[:, ::-1])
CROOKED = jp.Scanner.from_crystals(POLYGON.crystals_mm() + np.random.default_rng(0).normal(size=(5, 24, 3)))
OF_PAIRS = {
    "plain": jp.SinogramGeometry(CYLINDER, 15, tof=TOF),
    "span and mash": jp.SinogramGeometry(CYLINDER, 16, span=3, mash=2, max_ring_difference=4, tof=TOF),
    "even span": jp.SinogramGeometry(CYLINDER, 23, span=2, mash=3),
    "subset": jp.SinogramGeometry(CYLINDER, 15, tof=TOF).subset(1, 5),
    "polygon": jp.SinogramGeometry(POLYGON, 17, span=5, mash=2, tof=TOF),
    "clockwise": jp.SinogramGeometry(CLOCKWISE, 17, span=3),
    "crooked": jp.SinogramGeometry(CROOKED, 17, tof=TOF),
    "one ring": jp.SinogramGeometry(jp.Scanner.cylinder(radius_mm=80, crystals_per_ring=24, ring_z_mm=[3])),
}
OTHERS = {
    "arc": jp.SinogramGeometry(CYLINDER, 31, arc_bin_mm=4.0, tof=TOF),
    "resampled": jp.SinogramGeometry(CYLINDER, 15, views=17),
    "parallel": jp.ParallelBeam(7, 10, 3.0, TOF, view_offset_deg=200),
    "parallel subset": jp.ParallelBeam(8, 9, 3.0).subset(1, 3),
}


def bins_by_search(geometry):
    """The flat bin of every `(start, end, tof_bin)`, from the pairs that each bin is said to hold."""
    scanner, planes = geometry.scanner, geometry.plane_of_rings()
    times, rings, crystals = (
        geometry.shape[0] if geometry.tof else 1,
        scanner.rings,
        scanner.crystals_per_ring,
    )
    table = np.full((rings, crystals, rings, crystals, times), -1)
    flat = np.arange(np.prod(geometry.shape)).reshape(times, *geometry.shape[-3:])
    starts, ends = geometry.crystal_pairs()
    for first, second in np.argwhere(planes >= 0):
        bins = np.moveaxis(flat[:, planes[first, second], :, None], 0, -1)
        table[first, starts, second, ends] = bins
        table[second, ends, first, starts] = bins[..., ::-1]
    return table.reshape(rings * crystals, rings * crystals, times)


@pytest.mark.parametrize("geometry", OF_PAIRS.values(), ids=OF_PAIRS)
def test_every_crystal_pair_finds_its_bin(geometry):
    expected = bins_by_search(geometry)
    start, end, time = np.indices(expected.shape, np.uint8).reshape(3, -1)
    time = time if geometry.tof else None
    np.testing.assert_array_equal(listmode.bins_of_crystals(geometry, start, end, time), expected.ravel())
    events = geometry.scanner.lines(start, end, geometry.tof, time)
    np.testing.assert_array_equal(listmode.bins_of_events(events, geometry), expected.ravel())


@pytest.mark.parametrize("geometry", (OF_PAIRS | OTHERS).values(), ids=OF_PAIRS | OTHERS)
def test_a_sinogram_survives_the_round_trip_whichever_end_is_first(geometry):
    counts = np.random.default_rng(1).poisson(1.5, geometry.shape)
    events = listmode.events_from_sinogram(counts, geometry, jax.random.key(0))
    assert len(events) == counts.sum()
    assert (np.diff(listmode.bins_of_events(events, geometry)) < 0).mean() > 0.4
    swapped = jp.Lines(events.end, events.start, events.tof, events.tof and TOF.bins - 1 - events.tof_bin)
    np.testing.assert_array_equal(listmode.histogram(events.padded(), geometry), counts)
    np.testing.assert_array_equal(listmode.histogram([swapped[:50], swapped[50:]], geometry), counts)


@given(st.floats(0, 179), st.floats(-14, 14), st.floats(-50, 50), st.floats(-59, 59))
def test_a_2d_event_lands_in_the_bin_of_its_annihilation_point(degrees, offset, shift, position):
    geometry, angle = jp.ParallelBeam(360, 301, 0.1, jp.TOF(1201, 0.1, 10.0)), np.radians(degrees)
    along, across = np.array([-np.cos(angle), np.sin(angle)]), np.array([np.sin(angle), np.cos(angle)])
    start, end = (offset * across + (shift + side) * along for side in (-100, 100))
    events = jp.Lines([start], [end], tof_mm=[position - shift], tof_fwhm_mm=10.0)
    found = np.unravel_index(listmode.bins_of_events(events, geometry)[0], geometry.shape)
    np.testing.assert_allclose(found, [600 + 10 * position, 2 * degrees, 150 + 10 * offset], atol=0.501)


def test_tof_bins_are_merged_or_dropped():
    fine = OF_PAIRS["plain"]
    counts = np.random.default_rng(2).poisson(1, fine.shape)
    events = listmode.events_from_sinogram(counts, fine)
    merged = listmode.histogram(events, fine.with_tof(jp.TOF(2, 60.0, 40.0)))
    np.testing.assert_array_equal(merged, counts[::2] + counts[1::2])
    np.testing.assert_array_equal(
        listmode.histogram(events, fine.with_tof(jp.TOF(2, 30.0, 40.0))), counts[1:3]
    )
    np.testing.assert_array_equal(listmode.histogram(events, fine.with_tof(None)), counts.sum(axis=0))


def test_the_last_of_more_than_two_billion_bins():
    geometry = jp.SinogramGeometry(jp.scanners.discovery_mi(), 415, tof=jp.TOF(29, 25.37, 57.7))
    start, end = (crystals[-1, 0, -1:] for crystals in geometry.crystal_pairs())
    assert listmode.bins_of_crystals(geometry, 35 * 544 + start, end, [28]) == 29 * 1296 * 272 * 415 - 1


def test_no_counts_give_no_events_and_back():
    geometry = OF_PAIRS["plain"]
    events = listmode.events_from_sinogram(np.zeros(geometry.shape), geometry, jax.random.key(0))
    assert len(events) == 0
    assert not listmode.histogram(events, geometry).any()


def test_bad_input_is_refused():
    geometry = OF_PAIRS["plain"]
    events = CYLINDER.lines([0] * 300, [12] * 300, TOF, [1] * 300)
    for call, message in [
        (lambda: listmode.histogram(events, geometry, np.uint8), "wider type"),
        (lambda: listmode.histogram(events.without_tof(), geometry), r"with_tof\(None\)"),
        (lambda: listmode.histogram(events, geometry.with_tof(jp.TOF(8, 15, 40))), "cannot be split"),
        (lambda: listmode.histogram(events, OTHERS["parallel"]), "events are 3D"),
        (lambda: listmode.histogram(jp.Lines.stack([events]), geometry), "one list of events"),
        (lambda: listmode.histogram(CYLINDER.lines([0], [12], TOF), geometry), "its `tof_bin`"),
        (lambda: listmode.events_from_sinogram(np.full(geometry.shape, 0.5), geometry), "fractions"),
        (lambda: listmode.events_from_sinogram(-np.ones(geometry.shape), geometry), "negative"),
        (lambda: listmode.bins_of_crystals(geometry, [144], [0], [0]), "from 0 to 143"),
        (lambda: listmode.bins_of_crystals(geometry, [1, 2], [0], [0]), "for each event"),
        (lambda: listmode.bins_of_crystals(geometry, [1], [0]), "Give `tof_bin`"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_a_histogram_takes_the_prompts_unless_there_are_none():
    geometry = jp.SinogramGeometry(CYLINDER, 9)
    events = jp.Events([1, 2, 3], [13, 14, 15], [False, True, False])
    prompts = listmode.histogram(jp.Events([2], [14]), geometry)
    assert prompts.sum() == 1
    for whole in (events, [events[:1], events[1:2], events[2:]]):
        np.testing.assert_array_equal(listmode.histogram(whole, geometry), prompts)
    assert listmode.histogram(events.delayed, geometry).sum() == 2
