import numpy as np
import pytest
from quick_compilation import unoptimised  # noqa: F401
from sample_files import (
    INSERT,
    RING,
    detection_bins_xyz,
    event_block,
    petsird_header,
    write_dicom,
    write_mmr,
    write_petsird,
)

import jaxpet as jp
from jaxpet.pipeline.measurement import chosen_binning

SOURCE_XYZ = np.array([40.0, -20.0, 10.0])


def events_of_a_point(header, kinds, reach_mm):
    """Each pair of detection bins whose line passes near the source, in its time-of-flight bin."""
    start, end = (detection_bins_xyz(header, kind) for kind in kinds)
    a, b = np.indices((len(start), len(end))).reshape(2, -1)
    along, offset = end[b] - start[a], SOURCE_XYZ - (start[a] + end[b]) / 2
    along /= np.linalg.norm(along, axis=1, keepdims=True) + 1e-9
    near = (
        (np.linalg.norm(np.cross(along, offset), axis=1) < reach_mm)
        & along.any(axis=1)
        & ((a > b) | (kinds[0] > kinds[1]))
    )
    edges = header.scanner.tof_bin_edges[kinds[0]][kinds[1]].edges
    tof = np.searchsorted(edges, (along * offset).sum(axis=1)) - 1
    return np.column_stack([np.tile(kinds, (len(a), 1)), a, b, tof])[near]


@pytest.mark.parametrize("modules", [[RING], [RING, INSERT]])
@pytest.mark.slow
def test_a_point_in_a_petsird_file_comes_back_in_its_place(jaxpet, tmp_path, no_picture, modules):
    header = petsird_header(*modules)
    rows = np.concatenate([events_of_a_point(header, (kind, 0), 8) for kind in range(len(modules))])
    write_petsird(tmp_path / "scan.petsird", header, [event_block(0, 500, rows, rows[:3])])
    assert f"{len(rows):,} prompts, 3 delayed" in jaxpet("info", "scan.petsird")
    grid = ["--shape", "5,15,15", "--voxel-mm", 10, "--algorithm", "mlem", "--iterations", 10]
    steps = jaxpet("reconstruct", "scan.petsird", *grid)
    assert "in list mode" in steps and "fitted to 3 delayed events" in steps
    image = jp.io.read_image("reconstruction.nii.gz")
    hottest = np.unravel_index(image.values.argmax(), image.grid.shape)
    assert [axis[i] for axis, i in zip(image.grid.axes_mm(), hottest, strict=True)] == [-10, -20, 40]


@pytest.mark.slow
def test_events_and_their_histogram_give_one_image_with_every_correction(jaxpet, tmp_path):
    header = petsird_header(RING)
    source = jp.io.read_listmode(write_petsird(tmp_path / "empty.petsird", header, []))
    grid = jp.ImageGrid((5, 17, 17), 10.0, (np.mean(source.scanner.ring_z_mm), 0, 0))
    geometry, (_, y, x) = source.geometry(), np.meshgrid(*grid.axes_mm(), indexing="ij")
    stated = source.acquisition
    body, window = (
        np.float32(np.hypot(y, x) < 60),
        jp.physics.EnergyWindow(*stated.energy_window_kev, stated.energy_resolution),
    )
    jp.io.write_image("mu.hv", 0.096 * body, grid)
    survival = np.asarray(jp.attenuation_factors(jp.projector(geometry.with_tof(None), grid), 0.0096 * body))
    scatter = np.asarray(jp.physics.simulate_scatter(body, 0.0096 * body, grid, geometry, window))
    mean = (
        0.1 * source.factors(geometry) * (survival * np.asarray(jp.projector(geometry, grid)(body)) + scatter)
    )

    # The file numbers its detection bins in an order of its own.
    distances = np.linalg.norm(
        source.scanner.crystals_mm().reshape(-1, 1, 3) - detection_bins_xyz(header, 0)[:, ::-1] * (-1, 1, 1),
        axis=-1,
    )
    assert distances.min(axis=1).max() < 0.01
    rings, crystals = np.array(geometry.ring_pairs(), int), np.array(geometry.crystal_pairs())[:, :, 0]
    ends = distances.argmin(axis=1)[
        rings[..., None, None] * source.scanner.crystals_per_ring + crystals[:, None]
    ]

    def rows(mean):
        counts = np.random.default_rng(0).poisson(np.broadcast_to(mean, geometry.shape))
        tof_bin, *line = np.unravel_index(np.repeat(np.arange(counts.size), counts.ravel()), counts.shape)
        start, end = ends[:, *line]
        tof_bin = np.where(start > end, tof_bin, geometry.tof.bins - 1 - tof_bin)
        return np.column_stack(
            [0 * start, 0 * start, np.maximum(start, end), np.minimum(start, end), tof_bin]
        )

    randoms = 0.05 * source.factors(geometry)
    write_petsird(
        tmp_path / "scan.petsird", header, [event_block(0, 2000, rows(mean + randoms), rows(randoms))]
    )
    command = "scan.petsird --attenuation mu.hv --scatter --like mu.hv --calibration 0.05 --half-life none"
    command += " --algorithm mlem --iterations 10"
    assert "counts in" in jaxpet("reconstruct", *command.split(), "-o", "bins.hv")
    assert "events, in list mode" in jaxpet(
        "reconstruct", *command.split(), "--list-mode", "--preview", "a.svg"
    )
    binned, unbinned = (jp.io.read_image(name).values for name in ("bins.hv", "reconstruction.nii.gz"))
    assert unbinned[np.hypot(y, x) < 45].mean() == pytest.approx(1, abs=0.05)
    assert np.linalg.norm(unbinned - binned) < 0.02 * np.linalg.norm(binned)
    assert all(
        label in (tmp_path / "a.svg").read_text()
        for label in ("prompts", "randoms", "scatter", "TOF position")
    )


@pytest.fixture
def mmr_list(jaxpet, tmp_path):
    middle = (32 * 252 + 1) * 344 + 172
    words = [2**31, 2**30 + middle, 2**31 + 1000, *[2**30 + middle] * 5, middle, middle, 2**31 + 2999]
    return jp.io.read_listmode(write_mmr(tmp_path, words))


def test_a_list_keeps_its_resolution_in_the_cheaper_form(mmr_list):
    def binning(events, **settings):
        mmr_list.size_bytes = 4 * events
        mmr_list.totals = lambda frame_s: (events // 1000 if frame_s else events, 0)
        geometry, _, keeps_events = chosen_binning(mmr_list, jp.pipeline.Settings(**settings))
        return geometry.planes, geometry.views, keeps_events

    assert (
        binning(10**6)
        == binning(10**9, frame_s=(0, 1))
        == binning(10**9, list_mode=True)
        == (4084, 252, True)
    )
    assert binning(10**9) == binning(10**6, algorithm="maxent") == (4084, 252, False)
    assert binning(10**6, span=11) == (837, 252, False)
    coarse = mmr_list.geometry(span=127, mash=36)
    jp.io.write_sinogram("norm.hs", np.ones(coarse.shape, np.uint8), coarse)
    assert binning(10**6, norm="norm.hs") == (127, 7, False)


def test_an_mmr_list_is_histogrammed_with_its_gaps_and_randoms(jaxpet, mmr_list, monkeypatch):
    def stop(model, counts, *_, **__):
        seen.update(model=model, counts=counts)
        raise ValueError("stop")

    seen = {}
    monkeypatch.setattr("jaxpet.pipeline.reconstruction.solve", stop)
    assert "6 prompts, 2 delayed" in jaxpet("info", "scan.l.hdr")
    unnamed = jp.Scanner.cylinder(radius_mm=335.0, crystals_per_ring=504, rings=64, ring_spacing_mm=4.0625)
    geometry = jp.SinogramGeometry(unnamed, 1, mash=36, max_ring_difference=0)
    jp.io.write_sinogram("bins.hs", np.zeros(geometry.shape), geometry)
    options = "--template bins.hs --frame-s 1,9 --calibration 10 --half-life none --shape 2 --voxel-mm 200"
    assert "stop" in jaxpet("reconstruct", "scan.l.hdr", *options.split(), status=1)
    assert seen["counts"][32, 0, 0] == seen["counts"].sum() == 5
    # Of a bin's 36 pairs, every ninth joins two gaps. The file covers 2 s of the frame.
    np.testing.assert_allclose(seen["model"].factors, 32 * 2 * 10)
    assert float(seen["model"].total_background()) == pytest.approx(2, rel=1e-4)

    np.save("crystals.npy", np.full((64, 504), 0.5))
    options += " --efficiencies crystals.npy --no-randoms"
    jaxpet("reconstruct", "scan.l.hdr", *options.split(), status=1)
    np.testing.assert_allclose(seen["model"].factors, 32 / 4 * 2 * 10)
    assert seen["model"].background == 0


def test_info_describes_a_ct(jaxpet, tmp_path):
    write_dicom(tmp_path / "ct", np.zeros((2, 3, 4)), np.zeros(3), np.eye(3)[::-1], Modality="CT", KVP=120)
    printed = jaxpet("info", "ct")
    assert "DICOM image" in printed and "2 x 3 x 4" in printed and "HU, at 120 kVp" in printed


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("--no-list-mode --voxel-mm 8", "--list-mode"),
        ("--algorithm maxent --voxel-mm 8", "`--algorithm osem`"),
    ],
)
def test_a_list_that_cannot_fit_in_memory_is_refused_before_it_is_read(
    jaxpet, mmr_list, monkeypatch, options, advice
):
    monkeypatch.setattr("jaxpet.pipeline.memory.machine_memory", lambda: 1e9)
    monkeypatch.delattr("jaxpet.pipeline.reconstruction.read_measurement")
    monkeypatch.setattr("jaxpet.pipeline.memory._PROGRAM_BYTES", 0)
    message = jaxpet("reconstruct", "scan.l.hdr", *options.split(), status=1)
    assert "the machine has 1 GB" in message and advice in message
