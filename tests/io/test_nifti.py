import itertools
import tempfile

import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxpet as jp

GRID = jp.ImageGrid((3, 4, 5), (2.0, 3.0, 4.0), (5.0, -2.5, 19.0))
VALUES = np.arange(60, dtype=np.float32).reshape(GRID.shape)


def hundredths(low, high):
    return st.integers(100 * low, 100 * high).map(lambda n: n / 100)


@given(
    st.lists(st.tuples(st.integers(1, 5), hundredths(1, 9), hundredths(-99, 99)), min_size=2, max_size=3),
    st.sampled_from([None, "HFS", "HFP", "FFS", "FFP", "HFDR", "FFDL"]),
    st.sampled_from(["a.nii", "A.NII.GZ"]),
    st.sampled_from(["u1", "i8", "f4", "f8"]),
    st.sampled_from(["scanner", "stir"]),
)
def test_any_image_reads_back_in_the_same_place(axes, position, name, dtype, origin):
    grid = jp.ImageGrid(*zip(*axes, strict=True))
    values = np.arange(np.prod(grid.shape), dtype=dtype).reshape(grid.shape)
    with tempfile.TemporaryDirectory() as folder:
        jp.io.write_image(f"{folder}/{name}", values, grid, position=position, origin=origin)
        read = jp.io.read_image(f"{folder}/{name}")
    assert (read.grid, read.position, read.values.dtype) == (grid, position, values.dtype)
    np.testing.assert_array_equal(read.values, values)


@pytest.mark.parametrize("grid", [GRID, jp.ImageGrid((31, 31, 61), 1.0)])
@pytest.mark.parametrize(
    ("position", "ras"),
    [
        (None, (-23, -2, -7)),
        ("HFP", (23, 2, -7)),
        ("FFS", (23, -2, 7)),
        ("FFP", (-23, 2, 7)),
        ("HFDR", (2, -23, -7)),
        ("FFDL", (-2, -23, 7)),
    ],
)
def test_a_point_has_the_same_patient_coordinates_on_any_grid(tmp_path, grid, position, ras):
    z, y, x = np.ix_(*grid.axes_mm())
    jp.io.write_image(tmp_path / "a.nii", (z == 7) & (y == 2) & (x == 23), grid, position=position)
    file = nibabel.load(tmp_path / "a.nii")
    voxel = np.argwhere(file.get_fdata())
    for affine in (file.get_qform(), file.get_sform()):
        np.testing.assert_allclose(nibabel.affines.apply_affine(affine, voxel), [ras], atol=1e-5)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_the_order_and_direction_of_stored_axes_do_not_matter(tmp_path, order):
    jp.io.write_image(tmp_path / "a.nii", VALUES, GRID)
    turned = nibabel.load(tmp_path / "a.nii").as_reoriented(np.array([order, [-1, 1, -1]]).T)
    nibabel.save(turned, tmp_path / "b.nii")
    read = jp.io.read_image(tmp_path / "b.nii")
    assert read.grid == GRID
    np.testing.assert_array_equal(read.values, VALUES)


def test_scaled_integers_in_metres_with_a_fourth_axis(tmp_path):
    file = nibabel.Nifti1Image(VALUES.T[..., None], np.diag([-0.004, -0.003, -0.002, 1]), dtype=np.int16)
    file.header.set_xyzt_units("meter")
    nibabel.save(file, tmp_path / "a.nii")
    read = jp.io.read_image(tmp_path / "a.nii")
    assert read.grid.voxel_mm == pytest.approx(GRID.voxel_mm)
    assert read.values.dtype == np.float32
    np.testing.assert_allclose(read.values, VALUES, atol=1e-3)


@pytest.mark.parametrize(
    ("values", "affine", "cause"),
    [
        (VALUES, nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.1)), "Oblique"),
        (VALUES, None, "no orientation"),
        (VALUES.reshape(3, 2, 5, 2), np.eye(4), "series"),
        (VALUES.astype(np.complex64), np.eye(4), "complex64"),
    ],
)
def test_unsupported_images_are_refused_by_name(tmp_path, values, affine, cause):
    nibabel.save(nibabel.Nifti1Image(values, affine), tmp_path / "a.nii")
    with pytest.raises(ValueError, match=rf"a\.nii: .*{cause}"):
        jp.io.read_image(tmp_path / "a.nii")


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
@pytest.mark.parametrize("share", [0, 0.2, 0.9])
def test_a_truncated_file_is_named(tmp_path, name, share):
    path = tmp_path / name
    jp.io.write_image(path, VALUES, GRID)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(ValueError, match=rf"{name}: .*truncated"):
        jp.io.read_image(path)


def test_an_absurd_size_is_refused_before_any_allocation(tmp_path):
    header = nibabel.Nifti1Image(VALUES, np.eye(4)).header
    header.set_data_shape((30000, 30000, 30000))
    header.set_data_offset(352)
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(100))
    with pytest.raises(ValueError, match="cannot hold"):
        jp.io.read_image(tmp_path / "a.nii")


def test_the_origin_of_another_programs_file_can_be_given(tmp_path):
    affine = nibabel.affines.from_matvec(np.diag([-4.0, -3, -2]), [-11, 7, -5])
    nibabel.save(nibabel.Nifti1Image(VALUES.T, affine), tmp_path / "a.nii")
    for origin, center in [
        (None, (7, -2.5, 19)),
        ("stir", GRID.center_mm),
        ("middle", (0, 0, 0)),
        ((7, 0, 9), (0, -2.5, 10)),
    ]:
        assert jp.io.read_grid(tmp_path / "a.nii", origin=origin).center_mm == center
    with pytest.raises(ValueError, match="`origin` is 'center'"):
        jp.io.read_image(tmp_path / "a.nii", origin="center")
