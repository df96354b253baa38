import itertools

import numpy as np
import petsird
import pytest
from petsird.helpers import get_detection_efficiency
from sample_files import INSERT, RING, detection_bins_xyz, event_block, petsird_header, write_petsird

import jaxpet as jp


def random_events(rng, count, kinds, sizes, tof_bins):
    bins = np.transpose([rng.integers(0, size, count) for size in sizes])
    bins = np.sort(bins)[:, ::-1] if kinds[0] == kinds[1] else bins
    return np.column_stack([np.tile(kinds, (count, 1)), bins, rng.integers(0, tof_bins, count)])


@pytest.fixture(scope="module")
def ring(tmp_path_factory):
    rng, header = np.random.default_rng(0), petsird_header(RING)
    rows = random_events(rng, 400, (0, 0), (288, 288), 9)
    blocks = [
        event_block(0, 10, rows[:100]),
        event_block(10, 20, []),
        event_block(20, 30, rows[100:300], rows[300:]),
    ]
    return write_petsird(tmp_path_factory.mktemp("ring") / "scan", header, blocks), header, rows


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    rng, header = np.random.default_rng(0), petsird_header(RING, INSERT)
    kinds = [((0, 0), (288, 288), 9), ((1, 0), (20, 288), 1), ((1, 1), (20, 20), 5)]
    rows = np.concatenate([random_events(rng, 30, *kind) for kind in kinds])
    return (
        write_petsird(tmp_path_factory.mktemp("mixed") / "scan", header, [event_block(0, 5, rows)]),
        header,
        rows,
    )


@pytest.mark.parametrize("name", ["ring", "mixed"])
def test_lines_and_efficiencies_are_those_of_the_packages_helpers(request, name):
    path, header, rows = request.getfixturevalue(name)
    scan = jp.io.read(path)
    events = scan.events()
    events = events[np.argsort(~events.is_prompt, kind="stable")]
    lines, energies = scan.lines(events), (2, 1)
    xyz = [detection_bins_xyz(header, kind) for kind in range(rows[:, 0].max() + 1)]
    for ours, kinds, bins in ((lines.start, rows[:, 0], rows[:, 2]), (lines.end, rows[:, 1], rows[:, 3])):
        theirs = np.array([xyz[kind][bin] for kind, bin in zip(kinds, bins, strict=True)])
        np.testing.assert_allclose(ours, theirs[:, ::-1] * [-1, 1, 1], atol=1e-3)

    def efficiency(first, second, a, b, _):
        windows = (
            range(bin - bin % energies[k], bin - bin % energies[k] + energies[k])
            for k, bin in ((first, a), (second, b))
        )
        pairs = (sorted(pair)[::-1] if first == second else pair for pair in itertools.product(*windows))
        return sum(get_detection_efficiency(header.scanner, (first, second), i, j, False) for i, j in pairs)

    expected = [efficiency(*row) for row in rows.tolist()]
    np.testing.assert_allclose(scan.efficiency(events.start_crystal, events.end_crystal), expected, rtol=1e-5)
    np.testing.assert_allclose(scan.efficiency(events.end_crystal, events.start_crystal), expected, rtol=1e-5)
    assert (scan.position, scan.has_rings) == ("FFS", name == "ring")


def test_kinds_of_module_keep_their_own_time_of_flight(mixed):
    path, _, rows = mixed
    scan = jp.io.read_listmode(path)
    lines, tof_bin = scan.lines(), rows[:, 4]
    expected = np.concatenate([(tof_bin[:30] - 4) * 560 / 9, np.zeros(30), (tof_bin[60:] - 2) * 440 / 5])
    np.testing.assert_allclose(lines.tof_mm, expected, atol=1e-3)
    assert lines.tof_fwhm_mm[0] == pytest.approx(np.hypot(50, 0.6798 * 560 / 9), rel=1e-3)
    assert lines.tof_fwhm_mm[30] > 1e4
    with pytest.raises(ValueError, match="do not form identical rings"):
        scan.geometry()


def test_rings_give_histograms_with_merged_time_of_flight_bins(ring):
    scan = jp.io.read_listmode(ring[0])
    assert (scan.scanner.rings, scan.scanner.crystals_per_ring, scan.tof.bins) == (3, 48, 9)
    geometry = scan.geometry(span=3, mash=2, tof=jp.TOF(3, 3 * scan.tof.bin_mm, 50))
    frame, events = scan.histogram(geometry, (0.015, 1)), scan.events((0.015, 1))
    assert (len(events), frame.acquisition.duration_s) == (300, 0.015)
    for counts, chosen in ((frame.values, events.is_prompt), (frame.delayed, ~events.is_prompt)):
        assert counts.sum() > 50
        np.testing.assert_array_equal(counts, jp.listmode.histogram(scan.lines(events[chosen]), geometry))


def test_the_factors_of_all_bins_add_up_to_all_pairs(ring):
    scan = jp.io.read_listmode(ring[0])
    total = scan.efficiency(*np.triu_indices(144, 1)).sum()
    assert scan.factors(scan.geometry(radial_bins=47, span=3, mash=2)).sum() == pytest.approx(total, rel=1e-5)


def test_what_cannot_be_read_is_named(ring, tmp_path):
    path, (source, header, rows) = tmp_path / "scan", ring
    whole = source.read_bytes()
    for size in (7, 500, len(whole) // 2, len(whole) - 300, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"scan: .*truncated"):
            jp.io.read_listmode(path).events()
    path.write_bytes(whole.replace(b"tofIdx", b"tofIdy"))
    with pytest.raises(ValueError, match=r"scan: .*version of PETSIRD"):
        jp.io.read_listmode(path)
    shift = petsird.RigidTransformation(matrix=np.eye(3, 4, dtype="f4") + np.eye(3, 4, 3, dtype="f4"))
    for block, cause in [
        (
            petsird.TimeBlock.BedMovementTimeBlock(petsird.BedMovementTimeBlock(transform=shift)),
            "bed or gantry",
        ),
        (event_block(0, 1, [[0, 0, 288, 0, 0]]), "damaged"),
        (event_block(0, 1, [[0, 0, 100, 0, 9]]), "time-of-flight bin 9"),
    ]:
        with pytest.raises(ValueError, match=f"scan: .*{cause}"):
            jp.io.read_listmode(write_petsird(path, header, [event_block(0, 1, rows[:1]), block])).events()
