import numpy as np
import pytest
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


@pytest.mark.parametrize(
    ("modules", "printed"),
    [([RING], "fitted to 3 delayed events"), ([RING, INSERT], "Randoms are not corrected")],
)
@pytest.mark.slow
def test_a_point_in_a_petsird_file_comes_back_in_its_place(jaxpet, tmp_path, no_picture, modules, printed):
    header = petsird_header(*modules)
    rows = np.concatenate([events_of_a_point(header, (kind, 0), 8) for kind in range(len(modules))])
    write_petsird(tmp_path / "scan.petsird", header, [event_block(0, 500, rows, rows[:3])])
    assert f"{len(rows):,} prompts, 3 delayed" in jaxpet("info", "scan.petsird")
    grid = ["--shape", "5,15,15", "--voxel-mm", 10, "--algorithm", "mlem", "--iterations", 10]
    assert printed in jaxpet("reconstruct", "scan.petsird", *grid)
    image = jp.io.read_image("reconstruction.nii.gz")
    hottest = np.unravel_index(image.values.argmax(), image.grid.shape)
    assert [axis[i] for axis, i in zip(image.grid.axes_mm(), hottest, strict=True)] == [-10, -20, 40]


def test_an_mmr_list_is_histogrammed_with_its_gaps_and_randoms(jaxpet, tmp_path, monkeypatch):
    def stop(self, model, counts, *_):
        seen.update(model=model, counts=counts)
        raise ValueError("stop")

    seen, middle = {}, (32 * 252 + 1) * 344 + 172
    monkeypatch.setattr("jaxpet.cli.methods.Method.solve", stop)
    write_mmr(
        tmp_path, [2**31, 2**30 + middle, 2**31 + 1000, *[2**30 + middle] * 5, middle, middle, 2**31 + 2999]
    )
    assert "6 prompts, 2 delayed" in jaxpet("info", "scan.l.hdr")
    geometry = jp.SinogramGeometry(jp.scanners.mmr(), 1, mash=36, max_ring_difference=0)
    jp.io.write_sinogram("bins.hs", np.zeros(geometry.shape), geometry)
    options = "--template bins.hs --frame-s 1,9 --calibration 10 --half-life none --shape 2 --voxel-mm 200"
    assert "stop" in jaxpet("reconstruct", "scan.l.hdr", *options.split(), status=1)
    assert seen["counts"][32, 0, 0] == seen["counts"].sum() == 5
    # Of a bin's 36 pairs, every ninth joins two gaps. The file covers 2 s of the frame.
    np.testing.assert_allclose(seen["model"].factors, 32 * 2 * 10)
    assert float(seen["model"].background.sum()) == pytest.approx(2, rel=1e-4)

    np.save("crystals.npy", np.full((64, 504), 0.5))
    jaxpet(
        "reconstruct",
        "scan.l.hdr",
        *options.split(),
        "--efficiencies",
        "crystals.npy",
        "--no-randoms",
        status=1,
    )
    np.testing.assert_allclose(seen["model"].factors, 36 / 4 * 2 * 10)
    assert seen["model"].background == 0


def test_info_describes_a_ct(jaxpet, tmp_path):
    write_dicom(tmp_path / "ct", np.zeros((2, 3, 4)), np.zeros(3), np.eye(3)[::-1], Modality="CT", KVP=120)
    printed = jaxpet("info", "ct")
    assert "DICOM image" in printed and "2 x 3 x 4" in printed and "HU, at 120 kVp" in printed
