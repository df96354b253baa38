import json
import shutil

import jax
import matplotlib.image
import nibabel
import numpy as np
import pytest

import jaxpet as jp
from jaxpet import pipeline

SCANNER = jp.Scanner.cylinder(radius_mm=150.0, crystals_per_ring=48, rings=3, ring_spacing_mm=20.0)
GEOMETRY = jp.SinogramGeometry(SCANNER, 21)
GRID = jp.ImageGrid((5, 19, 19), 10.0)


def cylinder(grid):
    _, y, x = np.meshgrid(*grid.axes_mm(), indexing="ij")
    return (np.hypot(y, x) < 65).astype(np.float32)


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    """A feet-first scan of a cylinder of activity 10 with a hot spot, and a map on another grid."""
    folder = tmp_path_factory.mktemp("scan")
    z, y, x = np.ix_(*GRID.axes_mm())
    activity = 10 * cylinder(GRID) + 200 * ((z == 10) & (y == -20) & (x == 30))
    A = jp.projector(GEOMETRY, GRID)
    efficiency = np.random.default_rng(0).uniform(0.5, 1.5, GEOMETRY.shape).astype(np.float32)
    factors = efficiency * jp.attenuation_factors(A, 0.0096 * cylinder(GRID))
    model = jp.EmissionModel(A, factors, 20 * efficiency)
    sinograms = {"prompts": model.sample(jax.random.key(0), activity), "efficiency": efficiency}
    for name, values in (sinograms | {"randoms": model.background, "factors": factors}).items():
        jp.io.write_sinogram(folder / f"{name}.hs", values, GEOMETRY, position="FFS")
    longer = jp.ImageGrid((9, 17, 15), 10.0)
    jp.io.write_image(folder / "mu.hv", 0.096 * cylinder(longer), longer)
    jp.io.write_image(folder / "mu.nii", 0.0096 * cylinder(longer), longer, position="FFS")
    # As STIR saves it: z counts from the first plane, and nothing says so.
    affine = nibabel.affines.from_matvec(np.diag([10, -10, 10]), [-70, 80, 0])
    nibabel.save(nibabel.Nifti1Image(0.096 * cylinder(longer).T, affine), folder / "stir.nii")
    jp.io.write_image(folder / "truth.hv", activity, GRID)
    return folder


@pytest.fixture
def scan(simulated, tmp_path):
    shutil.copytree(simulated, tmp_path, dirs_exist_ok=True)
    return {path.name: path.read_bytes() for path in tmp_path.iterdir()}


def test_a_phantom_comes_back_with_its_activity_and_in_its_place(jaxpet, scan):
    corrections = "--attenuation mu.hv --factors efficiency.hs --background randoms.hs"
    printed = jaxpet("reconstruct", "prompts.hs", *corrections.split())
    assert "reconstruction.nii.gz" in printed and "reconstruction.png" in printed
    assert matplotlib.image.imread("reconstruction.png").std() > 0.1

    image = jp.io.read_image("reconstruction.nii.gz")
    total = image.values.sum() * np.prod(image.grid.voxel_mm)
    assert total == pytest.approx(jp.io.read_image("truth.hv").values.sum() * 1000, rel=0.02)
    file = nibabel.load("reconstruction.nii.gz")
    hottest = np.unravel_index(file.get_fdata().argmax(), file.shape)
    # Feet first and supine, the patient's right is +x, the front -y and the head +z.
    np.testing.assert_allclose(nibabel.affines.apply_affine(file.affine, hottest), (30, 20, 10), atol=5)


def test_one_call_in_python_gives_the_image_of_the_command(jaxpet, scan, no_picture):
    options = (
        "--attenuation mu.hv --norm efficiency.hs --background randoms.hs --like truth.hv --smooth-mm 12"
    )
    jaxpet("reconstruct", "prompts.hs", *options.split())
    image = pipeline.reconstruct(
        "prompts.hs",
        attenuation="mu.hv",
        norm="efficiency.hs",
        background="randoms.hs",
        like="truth.hv",
        smooth_mm=12,
    ).image
    np.testing.assert_array_equal(image.values, jp.io.read_image("reconstruction.nii.gz").values)


@pytest.mark.slow
def test_maximum_entropy_fits_a_sparse_2d_scan_and_only_the_picture_is_smoothed(jaxpet, tmp_path):
    geometry, grid = jp.ParallelBeam(8, 9, 2.0), jp.ImageGrid((9, 9), 2.0)
    model = jp.EmissionModel(jp.projector(geometry, grid), background=0.1)
    counts = model.sample(jax.random.key(0), np.pad(np.ones((3, 3)), 3))
    jp.io.write_sinogram("a.hs", counts, geometry)
    options = "--algorithm MaxEnt --background 0.1 --shape 9 --voxel-mm 2 --preview a.svg"
    assert "maximum entropy" in jaxpet("reconstruct", "a.hs", *options.split())
    image = jp.io.read_image("reconstruction.nii.gz").values
    np.testing.assert_allclose(image, jp.maxent(model, counts).image, atol=1e-3)
    assert image[3:6, 3:6].sum() > image.sum() / 2
    assert "Few counts: smoothed by" in (tmp_path / "a.svg").read_text()


def test_the_options_build_the_model_that_the_help_states(jaxpet, scan, tmp_path, no_picture):
    options = (
        "-o out.hv --like truth.hv --attenuation stir.nii --attenuation-unit 1/cm --origin stir "
        "--calibration 0.5 --duration-s 4 --half-life 100 --delay-s 100 --factors efficiency.hs "
        "--factors 3 --divide-by 6 --additive 7 --background randoms.hs --background 2 "
        "--resolution-mm 0,8,9 --smooth-mm 12 --algorithm mlem --iterations 3"
    )
    jaxpet("reconstruct", "prompts.hs", *options.split())
    counts, factors, randoms = (jp.io.read(f"{name}.hs").values for name in ("prompts", "factors", "randoms"))
    factors = factors * 0.5 * np.trapezoid(0.5 ** np.linspace(1, 1.04), dx=4 / 49)
    operator = jp.projector(GEOMETRY, GRID) @ jp.GaussianBlur(GRID, (0, 8, 9))
    model = jp.EmissionModel(operator, factors / 2, 7 * factors / 2 + randoms + 2)
    blur = jp.GaussianBlur(GRID, 12)
    expected = blur(jp.mlem(model, counts, 3).image) / blur(np.ones(GRID.shape))
    image = jp.io.read_image("out.hv")
    assert (image.grid, image.position) == (GRID, "FFS")
    np.testing.assert_allclose(image.values, expected, atol=1e-3 * expected.max())
    record = json.loads((tmp_path / "out.json").read_text())
    assert (record["options"]["factors"], record["grid"]["shape"]) == (["efficiency.hs", "3"], [5, 19, 19])
    assert record["steps"]["unit"].startswith("Bq/mL") and record["steps"]["method"] == "EM-ML, 3 iterations"


@pytest.mark.slow
def test_map_is_smoother_than_osem_whatever_the_scale_of_the_factors(jaxpet, scan, no_picture):
    def middle(options):
        common = "--overwrite -o a.hv --like truth.hv --factors factors.hs --background randoms.hs"
        jaxpet("reconstruct", "prompts.hs", *common.split(), *options.split())
        return jp.io.read_image("a.hv").values[:, 9:13, 5:11]

    osem, smooth = middle(""), middle("--algorithm map --beta 0.02")
    assert smooth.mean() == pytest.approx(10, rel=0.05) and smooth.std() < osem.std() / 2
    np.testing.assert_allclose(1024 * middle("--algorithm map --beta 0.02 --factors 1024"), smooth, rtol=1e-2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("-o mu.hv", "mu.v already exists"),
        ("-o absent/out.nii", "does not exist"),
        ("-o out.dcm", "no image format"),
        ("--preview out.txt", "no picture format"),
        ("--subsets 25", "exceeds the 24 views"),
        ("--algorithm mlem --subsets 2", "--subsets is for osem"),
        ("--algorithm maxent --iterations 2", "--iterations is for"),
        ("--shape 3,4", "Give one positive whole number, or 3 as Z,Y,X"),
        ("--voxel-mm 2,5", "--voxel-mm is '2,5'"),
        ("--voxel-mm nan", "--voxel-mm is 'nan'"),
        ("--voxel-mm 0.01", "exceeds 1,000,000,000 voxels"),
        ("--like mu.hv --shape 5", "not both"),
        ("--smooth-mm -1", "between 0 and"),
        ("--factors 0", "0 in every bin"),
        ("--factors mu.hv", "This is an image"),
        ("--background -1", "`--background -1` is negative"),
        ("--background absent.hs", "absent.hs: there is no such file"),
        ("--attenuation mu.nii", "does not record a map's unit"),
        ("--attenuation mu.hv --attenuation-unit 1/mm", "implausible in 1/mm"),
        ("--attenuation truth.hv", "implausible in 1/cm"),
        ("--attenuation-unit 1/cm", "needs a map"),
        ("--attenuation stir.nii --attenuation-unit 1/cm", "stir if STIR wrote the file"),
        ("--like stir.nii", "stir if STIR wrote the file"),
        ("--like stir.nii --origin 0", "--origin is '0'"),
        ("--attenuation stir.nii --attenuation-unit 1/cm --origin 40,0,200", "attenuation map lacks"),
        ("--like mu.nii --origin stir", "--origin is for DICOM"),
        ("--scatter", "--scatter needs a map"),
        ("--scatter --attenuation mu.hv", "Give it with --energy-window-kev"),
        ("--calibration 2", "Give it with --duration-s"),
        ("--calibration 2 --duration-s 5", "Give it with --half-life"),
        ("--calibration 2 --duration-s 5 --half-life X-1", "one of C-11"),
        ("--delay-s 0", "is for --calibration"),
        ("--frame-s 0,1", "is for list mode"),
        ("--randoms", "has none"),
        ("--list-mode", "is for list mode"),
        ("--norm efficiency.hs --crystal-pairs", "would repeat what --norm holds"),
        ("--save-randoms r.hs", "has none"),
        ("--save-scatter s.hs", "is for --scatter"),
        ("--save-randoms r.nii", "End its name with .hs"),
        ("--shape a", "--shape is 'a'"),
        ("--beta 1", "--beta is for map"),
        ("--efficiencies mu.hv", "not a whole .npy array"),
    ],
)
def test_a_bad_option_stops_the_run_before_it_starts(jaxpet, scan, tmp_path, monkeypatch, options, cause):
    monkeypatch.delattr("jaxpet.pipeline.reconstruction.solve")
    message = jaxpet("reconstruct", "prompts.hs", *options.split(), status=1)
    assert message.startswith("Error: ") and message.count("\n") == 1 and cause in message
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == scan


@pytest.mark.parametrize(("value", "cause"), [(-1, "negative"), (np.nan, "NaN"), (0, "holds no counts")])
def test_bad_counts_are_named(jaxpet, value, cause):
    jp.io.write_sinogram("prompts.hs", np.full(GEOMETRY.shape, value), GEOMETRY)
    assert cause in jaxpet("reconstruct", "prompts.hs", status=1)


def test_a_truncated_or_missing_data_file_is_named(jaxpet, scan, tmp_path):
    (tmp_path / "prompts.s").write_bytes(scan["prompts.s"][:-4])
    assert "truncated" in jaxpet("reconstruct", "prompts.hs", status=1)
    (tmp_path / "prompts.s").unlink()
    assert "prompts.s is missing" in jaxpet("reconstruct", "prompts.hs", status=1)


def test_factors_of_the_same_shape_but_other_lines_are_refused(jaxpet, scan):
    other = jp.SinogramGeometry(SCANNER, 21, arc_bin_mm=9.0)
    jp.io.write_sinogram("other.hs", np.ones(other.shape), other)
    assert "arc-corrected to 9 mm" in jaxpet("reconstruct", "prompts.hs", "--factors", "other.hs", status=1)


def test_a_map_that_misses_part_of_the_image_is_refused(jaxpet, scan):
    shifted = jp.ImageGrid(GRID.shape, 10.0, (25.0, 0.0, 0.0))
    jp.io.write_image("shifted.hv", 0.096 * cylinder(shifted), shifted)
    assert "ends at z = 0 mm" in jaxpet("reconstruct", "prompts.hs", "--attenuation", "shifted.hv", status=1)


def test_a_failure_at_the_end_leaves_old_output_alone(jaxpet, scan, tmp_path, monkeypatch, no_picture):
    def full_disk(*_):
        raise OSError("No space left on device")

    options = "-o mu.hv --overwrite --factors efficiency.hs --background randoms.hs"
    with monkeypatch.context() as patch:
        patch.setattr("jaxpet.cli.picture.save", full_disk)
        assert "No space" in jaxpet("reconstruct", "prompts.hs", *options.split(), status=1)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == scan
    jaxpet("reconstruct", "prompts.hs", *options.split())
    assert (tmp_path / "mu.v").read_bytes() != scan["mu.v"]


def test_counts_that_nothing_explains_are_reported(jaxpet, scan, no_picture):
    alive = np.ones(GEOMETRY.shape, np.float32)
    alive[4, :3, 10] = 0
    jp.io.write_sinogram("alive.hs", alive, GEOMETRY)
    printed = jaxpet("reconstruct", "prompts.hs", "--factors", "alive.hs", "--additive", 20)
    assert "Warning: 3 bins hold counts that no voxel" in printed
    assert np.isfinite(jp.io.read_image("reconstruction.nii.gz").values).all()


def test_one_command_reconstructs_the_measured_scan_as_stir_does(jaxpet, reference_data, no_picture):
    folder = reference_data / "stir/d_mmr_measured"
    model = ["--norm", folder / "crystal_pairs.hs", "--divide-by", 500, "--additive", 0.06231, "--subsets", 4]
    stir = folder / "osem_4subsets_8.hv"
    jaxpet("reconstruct", folder / "prompts.hs", *model, "--like", stir, "--iterations", 2, "-o", "a.nii")
    # STIR's lengths are in voxels of 8 mm. The limit is wide because the two start from different images.
    ours, theirs = 8 * jp.io.read_image("a.nii").values, jp.io.read_image(stir).values
    assert np.linalg.norm(ours - theirs) / np.linalg.norm(theirs) < 0.05
