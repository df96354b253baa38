import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sample_files import write_mmr

import jaxpet as jp
from jaxpet.listmode import bins_of_crystals

PROMPT, TIME, OTHER_TAG, BINS = 2**30, 2**31, 0b101 << 29, 4084 * 252 * 344
LAYOUT = {"span": 21, "mash": 63, "radial_bins": 200, "max_ring_difference": 31}


@pytest.fixture(scope="module")
def listed(tmp_path_factory):
    """A file of several chunks with 1.2 s of random events, and each event's time."""
    rng = np.random.default_rng(0)
    words = rng.integers(0, BINS, 150_000) + PROMPT * (rng.random(150_000) < 0.8)
    tags = np.append(0, np.sort(rng.choice(np.arange(1, len(words)), 1299, replace=False)))
    is_time = np.arange(len(tags)) % 13 != 5
    words[tags] = OTHER_TAG + 77
    words[tags[is_time]] = TIME + np.arange(1200)
    times_ms = np.cumsum(words >> 29 == 4)[words < TIME] - 1
    return jp.io.read_listmode(write_mmr(tmp_path_factory.mktemp("list"), words)), times_ms


def test_an_address_gives_its_two_crystals(tmp_path):
    # Plane 64 is the first of segment -1. View 3 and radial bin +5 join detectors 5 and 252.
    scan = jp.io.read_listmode(
        write_mmr(tmp_path, [TIME, OTHER_TAG, PROMPT + (64 * 252 + 3) * 344 + 177, 172])
    )
    events = scan.events()
    assert (events.start_crystal.tolist(), events.end_crystal.tolist()) == ([252, 252], [504 + 5, 0])
    assert (events.is_prompt.tolist(), scan.position, len(scan.lines())) == ([True, False], "FFS", 1)
    assert scan.efficiency(np.array([1, 9]), np.array([250, 250])).tolist() == [1, 0]


@given(st.lists(st.integers(0, 1199), min_size=3, max_size=3, unique=True).map(sorted), st.integers(1, 400))
def test_frames_hold_the_events_of_their_times(listed, edges_ms, length_ms):
    scan, times_ms = listed
    frames_ms = [edges_ms[:2], (edges_ms[2], edges_ms[2] + length_ms)]
    events, geometry = scan.events(), scan.geometry(**LAYOUT)
    np.testing.assert_array_equal(events.time_s, times_ms / 1000)
    frames = scan.histograms(geometry, np.divide(frames_ms, 1000))
    for (start, end), frame in zip(frames_ms, frames, strict=True):
        inside = events[(start <= times_ms) & (times_ms < end)]
        np.testing.assert_array_equal(scan.events((start / 1000, end / 1000)).time_s, inside.time_s)
        bins = bins_of_crystals(geometry, inside.start_crystal, inside.end_crystal)
        for counts, chosen in ((frame.values, inside.is_prompt), (frame.delayed, ~inside.is_prompt)):
            assert (counts.ravel() == np.bincount(bins[chosen & (bins >= 0)], minlength=counts.size)).all()
        assert frame.acquisition.start_s == start / 1000
        assert frame.acquisition.duration_s == pytest.approx((min(end, 1200) - start) / 1000)
    assert sum(scan.totals((start / 1000, end / 1000))[:2]) == len(inside)


def test_memory_does_not_grow_with_the_file(tmp_path):
    peaks = []
    for events in (200_000, 2_000_000):
        scan = jp.io.read_listmode(write_mmr(tmp_path, np.full(events, PROMPT + 172)))
        tracemalloc.start()
        assert scan.histogram(scan.geometry(**LAYOUT)).values.max() == events
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] + 100_000


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        ([(5, 6)], "is empty, for the events end at 1.2 s"),
        ([(1, 0.5)], "start first"),
        ([(0, 1), (0.5, 1.1)], "no overlap"),
        ([(0, math.nan)], "in seconds"),
        ([0, 1], r"as \(start, end\)"),
    ],
)
def test_bad_frames_are_refused(listed, frames, cause):
    with pytest.raises(ValueError, match=cause):
        list(listed[0].histograms(listed[0].geometry(**LAYOUT), frames))


def test_bins_that_the_events_cannot_fill_are_refused(listed):
    scan = listed[0]
    for geometry, cause in [
        (jp.SinogramGeometry(jp.scanners.discovery_mi()), "not of this scanner"),
        (jp.SinogramGeometry(scan.scanner, 344), "ring differences up to 60"),
        (scan.geometry(arc_bin_mm=1.5), "arc-corrected"),
        (scan.geometry(tof=jp.TOF(3, 50, 60)), "time-of-flight"),
    ]:
        with pytest.raises(ValueError, match=cause):
            scan.histogram(geometry)


def test_a_damaged_or_foreign_list_is_named(tmp_path):
    with pytest.warns(UserWarning, match="time tags run backwards"):
        assert len(jp.io.read_listmode(write_mmr(tmp_path, [TIME + 5, 0, TIME, 0])).events()) == 2
    path = write_mmr(tmp_path, [TIME, PROMPT + BINS, 0])
    with pytest.raises(ValueError, match=r"scan\.l\.hdr: .*beyond the mMR's last"):
        jp.io.read_listmode(path).events()
    (tmp_path / "scan.l").write_bytes(bytes(8))
    with pytest.warns(UserWarning, match="has 2 words, but the header says 3"):
        jp.io.read_listmode(path)
    (tmp_path / "scan.l").write_bytes(bytes(11))
    text = path.read_text()
    for old, new, cause in [
        ("", "", "scan.l is truncated"),
        ("2008", "1104", "only the mMR's"),
        (":=32", ":=64", "bits"),
    ]:
        path.write_text(text.replace(old, new))
        with pytest.raises(ValueError, match=rf"scan\.l\.hdr: .*{cause}"):
            jp.io.read_listmode(path)
