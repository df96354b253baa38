import tempfile
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom.sr.codedict import codes
from sample_files import write_dicom

import jaxpet as jp

VALUES = np.arange(120, dtype=np.float32).reshape(5, 4, 6)
CORNER, AXIAL = np.array([-11.0, 20.0, -300.0]), np.array([[0, 0, 2.5], [0, 3, 0], [4, 0, 0]])


@pytest.fixture
def series(tmp_path):
    return write_dicom(tmp_path / "données PET", VALUES, CORNER, AXIAL, PatientPosition="HFS", Units="BQML")


def rewrite(path, **tags):
    file = pydicom.dcmread(path)
    file.update(tags)
    file.save_as(path)


def test_each_slice_has_its_own_scale_and_the_head_comes_first(series):
    (series / "notes.txt").write_text("not a slice")
    (series / "._slice.dcm").write_text("left by a Mac")
    image = jp.io.read(series)
    np.testing.assert_array_equal(image.values, VALUES[::-1])
    assert (image.grid.voxel_mm, image.grid.origin_mm) == ((2.5, 3, 4), (290, 20, -11))
    assert (image.position, image.unit, jp.io.read_layout(series)) == ("HFS", "Bq/mL", image.grid)


@settings(max_examples=12)
@given(
    st.permutations(range(3)),
    st.tuples(*[st.sampled_from([-1, 1])] * 3),
    st.sampled_from(["HFS", "HFP", "FFS", "FFP", "HFDR", "FFDL", ""]),
)
def test_every_voxel_keeps_its_patient_coordinates_through_every_format(order, signs, position):
    steps = AXIAL[:, order] * signs
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        image = jp.io.read_image(write_dicom(folder / "a", VALUES, CORNER, steps, PatientPosition=position))
        for file in ("a.hv", "a.nii", "b.hv", "b.nii"):
            jp.io.write_image(folder / file, image.values, image.grid, position=image.position)
            image = jp.io.read_image(folder / file)
        last = nibabel.load(folder / "b.nii", mmap=False)
        voxels = np.transpose(np.unravel_index(last.get_fdata().argsort(axis=None), last.shape))
    lps = nibabel.affines.apply_affine(last.affine, voxels) * [-1, -1, 1]
    np.testing.assert_allclose(lps, CORNER + np.argwhere(VALUES >= 0) @ steps, atol=1e-3)


@pytest.mark.parametrize(
    ("first", "side", "position"),
    [
        ("FeetFirst", "Prone", "FFP"),
        ("Headfirst", "RightLateralDecubitus", "HFDR"),
        ("FeetFirst", "Supine", "FFS"),
    ],
)
def test_pet_slices_give_the_position_in_codes(tmp_path, first, side, position):
    def coded(code, **tags):
        item = pydicom.Dataset()
        item.update({"CodeValue": code.value} | tags)
        return [item]

    lying = coded(
        codes.cid19.Recumbent, PatientOrientationModifierCodeSequence=coded(getattr(codes.cid20, side))
    )
    tags = {"PatientGantryRelationshipCodeSequence": coded(getattr(codes.cid21, first))}
    write_dicom(tmp_path, VALUES, CORNER, AXIAL, PatientOrientationCodeSequence=lying, **tags)
    assert jp.io.read_image(tmp_path).position == position


def test_a_ct_gives_attenuation_once_it_is_placed(tmp_path, series):
    hu = np.resize([-1000, 0, 1000], VALUES.shape)
    ct = write_dicom(tmp_path / "ct", hu, CORNER, AXIAL, Modality="CT", KVP=80)
    mu = jp.io.read_attenuation(ct, origin=jp.io.read_grid(series).center_mm)
    np.testing.assert_allclose(mu.values, np.resize([0, 0.0096, 0.01354], hu.shape), rtol=1e-6)
    assert mu.grid.center_mm == (0, 0, 0)
    with pytest.raises(ValueError, match="does not say where the scanner's centre is"):
        jp.io.read_attenuation(ct)
    with pytest.raises(ValueError, match="holds values in Bq/mL"):
        jp.io.read_attenuation(series, origin="middle")


def test_mixed_series_are_listed_and_one_file_chooses(series):
    write_dicom(series, VALUES[:3] + 1, CORNER, AXIAL, series="1.2.4", Modality="CT")
    with pytest.raises(
        ValueError, match=r"PET: .*mixes 2 series: 5 PT files .*; 3 CT files such as 1\.2\.4-0"
    ):
        jp.io.read_image(series)
    np.testing.assert_array_equal(jp.io.read_image(series / "1.2.4-7").values, VALUES[2::-1] + 1)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: (f / "1.2.3-3").unlink(), "missing or uneven: 1.2.3-7 and 1.2.3-10 lie 5 mm apart"),
        (lambda f: rewrite(f / "1.2.3-0", NumberOfSlices=6), "missing: the series has 5 of 6"),
        (lambda f: (f / "copy").write_bytes((f / "1.2.3-3").read_bytes()), "copy lie at the same place"),
        (lambda f: rewrite(f / "1.2.3-3", PixelSpacing=[3, 5]), "1.2.3-3 and 1.2.3-0 differ in PixelSpacing"),
        (lambda f: rewrite(f / "1.2.3-3", ImagePositionPatient=None), "1.2.3-3 has no valid ImagePosition"),
        (lambda f: rewrite(f / "1.2.3-0", NumberOfFrames=9), "Multi-frame"),
        (lambda f: [rewrite(p, Rows=65535, Columns=65535) for p in f.iterdir()], "1.2.3-0 is truncated"),
        (lambda f: write_dicom(f, VALUES, CORNER, AXIAL + np.diag([0.5, 0, 0])), "Oblique"),
        (lambda f: [p.unlink() for p in f.iterdir()], "no DICOM files"),
    ],
)
def test_a_bad_series_names_the_folder_and_the_cause(series, damage, cause):
    damage(series)
    with pytest.raises(ValueError, match=f"données PET: .*{cause}"):
        jp.io.read_image(series)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_slice_cut_anywhere_is_an_error(series):
    path = series / "1.2.3-3"
    whole = path.read_bytes()
    for size in range(0, len(whole), 37):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"PET: (1\.2\.3-3 .*truncated|Slices are missing)"):
            jp.io.read_image(series)
