import tempfile
import tracemalloc
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxpet as jp

SCANNER = jp.Scanner.cylinder(radius_mm=105.0, crystals_per_ring=16, rings=4, ring_spacing_mm=10.0)
GEOMETRY = jp.SinogramGeometry(SCANNER, 6, span=3, tof=jp.TOF.from_picoseconds(3, 500, 400))
GRID = jp.ImageGrid((3, 4, 5), (2.0, 3.0, 4.0), (5.0, -2.5, 19.0))

lengths = st.floats(0.5, 50)
dtypes = st.sampled_from(["u1", "i2", ">u2", "i4", "i8", "f4", ">f4", "f8"])
positions = st.sampled_from([None, "HFS", "FFP", "HFDR", "FFDL"])
tofs = st.none() | st.builds(jp.TOF, st.integers(1, 4), lengths, lengths)


def ramp(shape, dtype="f4"):
    return np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype)


@st.composite
def geometries(draw):
    kind = draw(st.sampled_from(["parallel", "cylinder", "arc", "resampled", "polygon"]))
    tof, offset = draw(tofs), draw(st.floats(-180, 180).map(lambda angle: round(angle, 9)))
    if kind == "parallel":
        return jp.ParallelBeam(draw(st.integers(1, 5)), draw(st.integers(1, 5)), draw(lengths), tof, offset)
    rings = draw(
        st.fixed_dictionaries({"rings": st.integers(1, 5), "ring_spacing_mm": lengths})
        | st.just({"ring_z_mm": [-7.0, 0.1, 3.0]})
    )
    name = draw(st.sampled_from(["", "Siemens mMR", "Zoë's a:=b;c"]))
    common = {"radius_mm": draw(st.floats(200, 500)), "view_offset_deg": offset, "name": name, **rings}
    if kind == "polygon":
        scanner = jp.Scanner.polygon(blocks=4, crystals_per_block=3, crystal_pitch_mm=draw(lengths), **common)
    else:
        scanner = jp.Scanner.cylinder(crystals_per_ring=12, **common)
    layout = {"views": 5} if kind == "resampled" else {"mash": draw(st.integers(1, 3))}
    arc_bin_mm = draw(lengths) if kind == "arc" else None
    bins, span = draw(st.integers(1, 7)), draw(st.integers(1, 4))
    return jp.SinogramGeometry(scanner, bins, span, tof=tof, arc_bin_mm=arc_bin_mm, **layout)


@pytest.fixture
def sinogram(tmp_path):
    jp.io.write_sinogram(tmp_path / "scan.hs", ramp(GEOMETRY.shape), GEOMETRY)
    return tmp_path / "scan.hs"


@pytest.fixture
def image(tmp_path):
    jp.io.write_image(tmp_path / "image.hv", ramp(GRID.shape), GRID)
    return tmp_path / "image.hv"


@settings(max_examples=80)
@given(geometries(), dtypes, positions)
def test_any_sinogram_reads_back_exactly(geometry, dtype, position):
    values = ramp(geometry.shape, dtype)
    with tempfile.TemporaryDirectory() as folder:
        jp.io.write_sinogram(f"{folder}/a.hs", values, geometry, position=position)
        read = jp.io.read_sinogram(f"{folder}/a.hs")
    assert (read.geometry, read.position, read.values.dtype.name) == (geometry, position, values.dtype.name)
    np.testing.assert_array_equal(read.values, values)


@given(
    st.lists(st.tuples(st.integers(1, 4), lengths, st.floats(-99, 99, width=16)), min_size=2, max_size=3),
    dtypes,
    positions,
)
def test_any_image_reads_back_exactly(axes, dtype, position):
    grid = jp.ImageGrid(*zip(*axes, strict=True))
    values = ramp(grid.shape, dtype)
    with tempfile.TemporaryDirectory() as folder:
        jp.io.write_image(f"{folder}/a.hv", values, grid, position=position)
        read = jp.io.read_image(f"{folder}/a.hv")
    assert (read.grid, read.position) == (grid, position)
    np.testing.assert_array_equal(read.values, values)


@pytest.mark.parametrize("dtype", [bool, jnp.bfloat16, jnp.float16])
def test_types_that_files_lack_are_widened(tmp_path, dtype):
    jp.io.write_image(tmp_path / "a.hv", jnp.ones(GRID.shape, dtype), GRID)
    np.testing.assert_array_equal(jp.io.read_image(tmp_path / "a.hv").values, 1)


def test_lengths_are_written_in_stirs_units(sinogram, image):
    text = sinogram.read_text() + image.read_text()
    for line in [
        "Inner ring diameter (cm) := 21.0",
        "Distance between rings (cm) := 1",
        "Size of unmashed TOF time bins (ps) := 500",
        "first pixel offset (mm) [1] := 11.0",
        "first pixel offset (mm) [3] := 5.0",
    ]:
        assert line in text.splitlines()


def test_a_block_scanner_is_not_described_as_a_cylinder(tmp_path):
    geometry = jp.SinogramGeometry(jp.scanners.discovery_mi(), 3, mash=16, max_ring_difference=0)
    jp.io.write_sinogram(tmp_path / "a.hs", ramp(geometry.shape), geometry)
    assert jp.io.read_geometry(tmp_path / "a.hs") == geometry
    for key in ("diameter", "Number of rings", "originating system"):
        assert key not in (tmp_path / "a.hs").read_text()


def test_a_scanner_whose_rings_differ_keeps_every_crystal(tmp_path, edit_header):
    crystals = SCANNER.crystals_mm() + np.random.default_rng(0).normal(size=(4, 16, 3))
    geometry, path = jp.SinogramGeometry(jp.Scanner.from_crystals(crystals), 5), tmp_path / "a.hs"
    jp.io.write_sinogram(path, ramp(geometry.shape), geometry)
    assert jp.io.read_geometry(path) == geometry
    np.testing.assert_allclose(jp.io.read_geometry(path).scanner.crystals_mm(), crystals, atol=1e-12)
    with pytest.raises(ValueError, match="z, y and x for each crystal"):
        jp.io.read_geometry(edit_header(path, {"jaxpet crystal offsets (mm)": "{1, 2, 3}"}))


def test_a_table_too_long_to_read_back_is_not_written(tmp_path):
    crystals = jp.scanners.mmr().crystals_mm() + np.random.default_rng(0).normal(size=(64, 504, 3))
    geometry = jp.SinogramGeometry(jp.Scanner.from_crystals(crystals), 1, max_ring_difference=0)
    with pytest.raises(ValueError, match="too many crystals"):
        jp.io.write_sinogram(tmp_path / "a.hs", ramp(geometry.shape), geometry)
    assert not list(tmp_path.iterdir())


def test_views_first_shuffled_scaled_big_endian_with_an_offset(sinogram, edit_header):
    values = ramp(GEOMETRY.shape)
    below, direct, above = np.split(4 * values, [3, 10], axis=1)
    blocks = [part[tof].swapaxes(0, 1).ravel() for tof in (1, 2, 0) for part in (direct, above, below)]
    sinogram.with_suffix(".s").write_bytes(bytes(7) + np.concatenate(blocks).astype(">i2").tobytes())
    changes = {
        "imagedata byte order": None,
        "number format": "signed integer",
        "number of bytes per pixel": 2,
        "image scaling factor[1]": 0.25,
        "data offset in bytes[1]": 7,
        "matrix axis label [3]": "view",
        "matrix size [3]": 8,
        "matrix axis label [2]": "axial coordinate",
        "matrix size [2]": "{7, 3, \\\n 3}",
        "minimum ring difference per segment": "{-1, 2, -3}",
        "maximum ring difference per segment": "{1, 3, -2}",
        "TOF bin order": "{0, 1, -1}",
    }
    read = jp.io.read_sinogram(edit_header(sinogram, changes))
    assert read.geometry == GEOMETRY
    np.testing.assert_array_equal(read.values, values)


def test_siemens_segments_start_in_the_middle_and_delayed_events_follow(tmp_path):
    (tmp_path / "a.s.hdr").write_text(
        "!INTERFILE:=\n!originating system:=2008\n%SMS-MI version number:=3.4\n!name of data file:=a.s\n"
        "%compression:=off\nimage data byte order:=LITTLEENDIAN\n%patient orientation:=FFS\n"
        "number format:=signed integer\n!number of bytes per pixel:=2\nmatrix axis label [2]:=projection\n"
        "matrix size [1]:=3\nmatrix size [2]:=2\nmatrix size [3]:=190\n%axial compression:=1\n"
        "%maximum ring difference:=1\n%segment table:={64,63,63}\nnumber of scan data types:=2\n"
        "scan data type description [2]:=randoms\n!image duration (sec):=1140\n"
    )
    differences = np.repeat([0, -1, 1, 9], [64, 63, 63, 190])
    np.repeat(differences, 6).astype("<i2").tofile(tmp_path / "a.s")
    read = jp.io.read_sinogram(tmp_path / "a.s.hdr")
    assert (read.geometry.scanner, read.position) == (jp.scanners.mmr(), "FFS")
    np.testing.assert_array_equal(read.values[:, 1, 2], np.repeat([-1, 0, 1], [63, 64, 63]))
    np.testing.assert_array_equal(read.delayed, np.full((190, 2, 3), 9))
    assert read.acquisition == jp.io.Acquisition(duration_s=1140)


def test_a_frames_times_and_energies_read_back(tmp_path):
    acquisition = jp.io.Acquisition(0.125, 0.25, 6586.2, (430, 610), 0.145)
    jp.io.write_sinogram(tmp_path / "a.hs", ramp(GEOMETRY.shape), GEOMETRY, acquisition=acquisition)
    assert jp.io.read_sinogram(tmp_path / "a.hs").acquisition == acquisition


def test_each_plane_of_an_image_may_have_its_own_scale(image, edit_header):
    read = jp.io.read_image(edit_header(image, {"image scaling factor[1]": "{1, 0.5, 2}"}))
    np.testing.assert_array_equal(read.values, ramp(GRID.shape) * np.reshape([1, 0.5, 2], (3, 1, 1)))


def test_without_offsets_voxel_n_over_two_is_on_the_axis(image, edit_header):
    grid = jp.io.read_grid(edit_header(image, {f"first pixel offset (mm) [{n}]": None for n in (1, 2, 3)}))
    assert [axis[n // 2] for axis, n in zip(grid.axes_mm(), grid.shape, strict=True)] == [0, 0, 0]


@pytest.mark.parametrize(
    "retype",
    [
        lambda text: text.upper().replace("SCAN.S", "scan.s"),
        lambda text: text.lower().replace("!", ""),
        lambda text: text.replace(" ", ""),
        lambda text: text.replace(" ", " \t\u00a0"),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: "A title\n" + text.replace("\n", " ; a := note\n\n;note\n") + "\x1a",
    ],
)
def test_a_header_as_people_save_it_reads_the_same(tmp_path, retype):
    path = tmp_path / "mes données" / "scan.hs"
    path.parent.mkdir()
    jp.io.write_sinogram(path, ramp(GEOMETRY.shape), GEOMETRY)
    path.write_bytes(retype(path.read_text()).encode())
    read = jp.io.read_sinogram(path)
    assert read.geometry == GEOMETRY
    np.testing.assert_array_equal(read.values, ramp(GEOMETRY.shape))


def test_large_data_is_mapped_and_the_file_is_safe_from_changes(tmp_path):
    geometry = jp.SinogramGeometry(jp.scanners.mmr(), 344, span=11, max_ring_difference=60)
    jp.io.write_sinogram(tmp_path / "a.hs", np.broadcast_to(np.uint8(1), geometry.shape), geometry)
    tracemalloc.start()
    values = jp.io.read_sinogram(tmp_path / "a.hs").values
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 20
    values[-1] = 7
    assert jp.io.read_sinogram(tmp_path / "a.hs").values[-1].max() == 1


def test_huge_data_is_mapped_read_only_and_can_still_be_scaled(sinogram, image, edit_header, monkeypatch):
    monkeypatch.setattr(jp.io.interfile.binary, "_MAPPED_BYTES", 0)
    monkeypatch.setattr(jp.io.interfile.binary, "_WRITABLE_BYTES", 0)
    for path in (sinogram, image):
        values = jp.io.read(path).values
        assert not values.flags.writeable
        scaled = jp.io.read(edit_header(path, {"image scaling factor": 2})).values
        np.testing.assert_array_equal(scaled, 2 * values)


def test_a_template_gives_a_geometry_but_no_values(sinogram, edit_header):
    sinogram.with_suffix(".s").unlink()
    assert jp.io.read_geometry(sinogram) == GEOMETRY
    with pytest.raises(FileNotFoundError, match=r"data file .*scan\.s is missing"):
        jp.io.read_sinogram(sinogram)
    with pytest.raises(ValueError, match="template with no data"):
        jp.io.read_sinogram(edit_header(sinogram, {"name of data file": "scan.hs"}))


@pytest.mark.parametrize(
    ("size", "cause"), [(0, "truncated"), (7487, "truncated"), (7492, "does not belong")]
)
def test_data_of_the_wrong_size_is_refused(sinogram, size, cause):
    sinogram.with_suffix(".s").write_bytes(bytes(size))
    with pytest.raises(ValueError, match=rf"scan\.hs: .*scan\.s has {size:,} bytes.* 7,488.*{cause}"):
        jp.io.read_sinogram(sinogram)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("matrix size [1]", 10**12, r"matrix size \[1\].* from 1 to 100,000"),
        ("matrix size [2]", 99_999, "is truncated, or the header is wrong"),
        ("matrix size [3]", "{3, 7}", "each of the 3 segments"),
        ("matrix axis label [1]", "view", "tangential coordinate"),
        ("Number of rings", 10**9, "Number of rings"),
        ("Number of rings", 3, "does not fit 3 rings"),
        ("NUMBER OF RINGS", 5, "disagree on `Number of rings`"),
        ("Distance between rings (cm)", "1,5", r"Line \d+: .*'1,5'.* such as 2.5"),
        ("Distance between rings (cm)", "10 mm", "with no unit"),
        ("Inner ring diameter (cm)", "nan", "Inner ring diameter"),
        ("Inner ring diameter (cm)", None, "gives no `Inner ring diameter"),
        ("applied corrections", None, "gives no `applied corrections`"),
        ("TOF mashing factor", 3, "Correct `TOF mashing factor`"),
        ("TOF bin order", "{0, 1, 1}", "each bin from -1 to 1"),
        ("image scaling factor[1]", "{1, 2, 3}", "must be one number"),
        ("number format", "ascii", "one of: float"),
        ("number of bytes per pixel", 3, "4 or 8 for floats"),
        ("number of time frames", 2, "time frames"),
        ("imaging modality", "nucmed", "SPECT"),
        ("Name of crystal map", "map.txt", "crystal map"),
        ("note", "a\nimage scaling factor[1] = 2", "is not `key := value`"),
        ("note", "a" * 2**20, "over 1 MiB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_header_names_the_file_and_the_cause(sinogram, edit_header, key, value, cause):
    with pytest.raises(ValueError, match=rf"scan\.hs: .*{cause}"):
        jp.io.read_sinogram(edit_header(sinogram, {key: value}))


def test_the_wrong_kind_of_file_is_named(sinogram, image):
    for read, path, cause in [
        (jp.io.read_image, sinogram, "This is a sinogram"),
        (jp.io.read_sinogram, image, "This is an image"),
        (jp.io.read_sinogram, sinogram.with_suffix(".s"), "not its data file"),
        (jp.io.read_image, image.parent, "is a folder"),
        (jp.io.read_image, image.with_name("other.hv"), "no such file"),
    ]:
        with pytest.raises((ValueError, OSError), match=cause):
            read(path)


@settings(max_examples=150)
@given(st.booleans(), st.data())
def test_a_damaged_header_reads_or_gets_an_error_with_its_name(is_image, data):
    junk = st.text(max_size=5) | st.sampled_from(["0", "-1", "1e99", "1e-99", "{}", "{1,2}", "2.5", "99999"])
    with tempfile.TemporaryDirectory() as folder:
        path, layout = (Path(folder, "a.hv"), GRID) if is_image else (Path(folder, "a.hs"), GEOMETRY)
        (jp.io.write_image if is_image else jp.io.write_sinogram)(path, ramp(layout.shape), layout)
        lines = path.read_text().splitlines()
        line = data.draw(st.integers(0, len(lines) - 1))
        lines[line] = data.draw(st.sampled_from(["", lines[line].split(":=")[0] + ":="])) + data.draw(junk)
        path.write_text("\n".join(lines), encoding="utf-8")
        try:
            assert jp.io.read(path).values.shape == layout.shape
        except (ValueError, OSError) as error:
            assert str(error).startswith(str(path))


def test_a_header_cut_short_is_refused(image):
    image.write_text(image.read_text().partition("first pixel offset (mm) [3]")[0])
    with pytest.raises(ValueError, match="header is truncated"):
        jp.io.read_image(image)


def test_what_cannot_be_written_is_refused_and_leaves_nothing(tmp_path):
    name = "x\nimage scaling factor[1] := 2"
    named = jp.Scanner.cylinder(radius_mm=99, crystals_per_ring=8, rings=1, ring_spacing_mm=1, name=name)
    for file, geometry, cause in [
        ("a.hs", GEOMETRY.subset(1, 2), "subset of the views"),
        ("a.hs", jp.SinogramGeometry(named), "cannot stand in an Interfile header"),
        ("a ;b.hs", GEOMETRY, "cannot stand in an Interfile header"),
        ("a.nii", GEOMETRY, r"End its name with \.hs"),
    ]:
        with pytest.raises(ValueError, match=cause):
            jp.io.write_sinogram(tmp_path / file, ramp(geometry.shape), geometry)
    with pytest.raises(ValueError, match=r"has shape \(5, 4, 3\)"):
        jp.io.write_image(tmp_path / "a.hv", ramp(GRID.shape).T, GRID)
    with pytest.raises(ValueError, match="complex64"):
        jp.io.write_image(tmp_path / "a.hv", ramp(GRID.shape, "c8"), GRID)
    assert not list(tmp_path.iterdir())
