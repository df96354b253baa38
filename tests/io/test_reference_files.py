"""Files from STIR and from scanners, against what STIR reads in them."""

import hashlib
import json

import nibabel
import numpy as np
import pytest

import jaxpet as jp
from jaxpet.listmode import bins_of_crystals


def expectations(folder):
    return {
        folder / name: entry for name, entry in json.loads((folder / "expected.json").read_text()).items()
    }


def assert_same_grid(grid, stir):
    assert list(grid.shape) == stir["shape_zyx"]
    np.testing.assert_allclose(grid.voxel_mm, stir["voxel_size_zyx_mm"], rtol=1e-6)
    first = (grid.center_mm[0], *grid.origin_mm[1:])
    np.testing.assert_allclose(first, stir["first_voxel_zyx_mm"], atol=1e-3)


def assert_same_geometry(geometry, stir):
    scanner = geometry.scanner
    assert (scanner.rings, scanner.crystals_per_ring) == (stir["rings"], stir["detectors_per_ring"])
    assert scanner.radius_mm == pytest.approx(stir["inner_radius_mm"] + stir["depth_of_interaction_mm"])
    np.testing.assert_allclose(np.diff(scanner.ring_z_mm), stir["ring_spacing_mm"], rtol=1e-6)
    assert [list(segment[:2]) for segment in geometry.segments] == stir["ring_differences"]
    assert [segment.planes for segment in geometry.segments] == stir["axial_positions"]
    assert (geometry.views, np.prod(geometry.shape)) == (stir["views"], stir["total_bins"])
    assert -(geometry.radial_bins // 2) == stir["tangential_range"][0]
    assert (geometry.arc_bin_mm is None) == stir["stir_class"].endswith("NoArcCorr")
    if stir["tof_bins"] > 1:
        assert geometry.tof.bin_mm == pytest.approx(stir["tof_bin_width_mm"], rel=1e-5)

    start, end = (points[0] for points in geometry.transaxial_endpoints())
    dy, dx = start[0] - end[0]
    assert np.degrees(np.arctan2(-dx, dy)) == pytest.approx(stir["phi_view0_deg"], abs=1e-3)
    if geometry.radial_bins > 21:
        offset = np.linalg.norm((start + end)[geometry.radial_bins // 2 + 10]) / 2
        assert offset == pytest.approx(stir["s_at_tangential_10_mm"], rel=1e-5)
    first_direct = sum(segment.planes for segment in geometry.segments if segment.max_difference < 0)
    middle = np.mean(geometry.axial_endpoints(), axis=0)[first_direct]
    assert middle == pytest.approx(stir["m_first_axial_segment0_mm"], abs=1e-3)


def test_every_encoding_decodes_to_one_two_three(reference_data):
    files = expectations(reference_data / "stir/g_encodings")
    assert len(files) == 8
    for path, stir in files.items():
        contents = jp.io.read(path)
        assert contents.values.dtype.isnative
        np.testing.assert_array_equal(contents.values.ravel(), np.arange(contents.values.size) + 1, str(path))
        if path.suffix == ".hv":
            assert_same_grid(contents.grid, stir)
        else:
            assert_same_geometry(contents.geometry, stir)


def test_real_headers_give_stirs_geometry_or_are_refused_by_name(reference_data):
    files = expectations(reference_data / "stir/headers")
    assert len(files) == 21
    for path, entry in files.items():
        stir = entry.get("stir", {})
        if entry["modality"] == "SPECT":
            with pytest.raises(ValueError, match="SPECT data are not supported"):
                jp.io.read_layout(path)
        elif not entry["stir_reads"]:
            assert jp.io.read_geometry(path).shape == (8, 32, 35)
        elif entry["kind"] == "image":
            assert_same_grid(jp.io.read_grid(path), stir)
        elif stir["stir_class"].startswith("ProjDataInfoCylindrical"):
            assert_same_geometry(jp.io.read_geometry(path), stir)
        else:
            with pytest.raises(ValueError, match=r"(Generic|BlocksOnCylindrical) scanners .* not supported"):
                jp.io.read_geometry(path)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("headers/stir_samples_NEMA.s.hdr", "compressed Siemens"),
        ("e_mmr_listmode/PET_ACQ_small.l.hdr.STIR", "This is list mode"),
    ],
)
def test_siemens_values_that_we_cannot_read_are_refused_by_name(reference_data, name, cause):
    with pytest.raises(ValueError, match=cause):
        jp.io.read_sinogram(reference_data / "stir" / name)


def test_a_header_that_only_names_the_mmr_gives_the_preset(reference_data):
    geometry = jp.io.read_geometry(reference_data / "stir/headers/stir_samples_mMR_sinogram.s.hdr")
    assert geometry == jp.SinogramGeometry(jp.scanners.mmr(), 344, max_ring_difference=60)


@pytest.mark.parametrize("position", ["HFS", "FFS", "HFP", "unknown"])
def test_nifti_agrees_with_stirs(reference_data, tmp_path, position):
    folder = reference_data / "stir/h_nifti_dicom"
    affine = np.array(expectations(folder)[folder / f"grid_{position}.nii"]["affine_ras"])
    image = jp.io.read_image(folder / f"grid_{position}.hv")
    assert (image.position or "unknown") == position

    theirs = jp.io.read_image(folder / f"grid_{position}.nii", position=image.position, origin="stir")
    assert theirs.grid == image.grid
    np.testing.assert_array_equal(theirs.values, image.values)

    jp.io.write_image(tmp_path / "a.nii", image.values, image.grid, position=image.position, origin="stir")
    np.testing.assert_array_equal(nibabel.load(tmp_path / "a.nii").affine, affine)


def test_a_dicom_series_agrees_with_stirs(reference_data):
    folder = reference_data / "stir/h_nifti_dicom"
    path = folder / "DRO_1_0/pet_dro_1_0_slice_000.dcm"
    stir, slices = expectations(folder)[path].values()
    image = jp.io.read_image(path)
    assert (image.position, image.unit, list(image.grid.shape)) == ("HFS", "Bq/mL", stir["shape_zyx"])
    assert list(image.grid.voxel_mm) == stir["voxel_size_zyx_mm"]
    assert list(image.grid.origin_mm) == stir["first_voxel_zyx_mm"]
    assert image.values.max() == stir["max"]
    assert list(np.unravel_index(image.values.argmax(), image.grid.shape)) == stir["argmax_zyx"]
    assert image.values.sum(axis=(1, 2), dtype=float)[::-1].tolist() == slices["per_slice_sum"]


@pytest.fixture(scope="module")
def mmr(reference_data):
    folder = reference_data / "stir/e_mmr_listmode"
    with pytest.warns(UserWarning, match="has 254,816 words, but the header says 331,257,106"):
        scan = jp.io.read_listmode(folder / "PET_ACQ_small.l.hdr.STIR")
    return scan, json.loads((folder / "expected.json").read_text())


def fingerprint(values):
    return hashlib.sha256(np.ascontiguousarray(values, "<i2")).hexdigest()


def test_the_mmrs_events_are_stirs(mmr):
    scan, stir = mmr
    events, geometry = scan.events(), scan.geometry()
    (ring2, detector2), (ring1, detector1) = (
        np.divmod(c, 504) for c in (events.start_crystal, events.end_crystal)
    )
    _, view, radial = np.unravel_index(
        bins_of_crystals(geometry, events.start_crystal, events.end_crystal), geometry.shape
    )
    bins = [ring2 - ring1, np.minimum(ring1, ring2), view, radial - 172]
    table = np.transpose([events.is_prompt, detector1, ring1, detector2, ring2, *bins])
    assert fingerprint(table) == stir["all_events_sha256"]["value"]
    lines = scan.lines(events[:20])
    ends = [event["end_points_zyx_mm_unordered"] for event in stir["first_20_events"]]
    np.testing.assert_allclose(np.stack([lines.start, lines.end], axis=1), ends, atol=2e-3)


def test_the_mmrs_histograms_are_stirs(mmr):
    scan, stir = mmr
    mashed = scan.geometry(span=11, mash=6)
    whole = scan.histogram(mashed)
    ours = {
        "span11_prompts": scan.histogram(scan.geometry(span=11)).values,
        "span11_mash6_delayeds": whole.delayed,
        "span11_mash6_prompts_minus_delayeds": whole.values - whole.delayed,
        "span11_mash6_prompts_125_to_375ms": scan.histogram(mashed, (0.125, 0.375)).values,
    }
    for name, expected in stir["histograms"].items():
        assert fingerprint(ours[name]) == expected["sha256_int16_le"], name


def test_the_mmrs_factors_are_its_crystal_pairs(mmr, reference_data):
    folder = reference_data / "stir/d_mmr_measured"
    prompts, pairs = (jp.io.read_sinogram(folder / f"{name}.hs") for name in ("prompts", "crystal_pairs"))
    np.testing.assert_array_equal(mmr[0].histogram(prompts.geometry).values, prompts.values)
    np.testing.assert_array_equal(mmr[0].factors(prompts.geometry), pairs.values)
