"""A uniform rod, from exact chords, comes out as 1 or is refused with the cause."""

import json
from pathlib import Path

import numpy as np
import pytest
from quick_compilation import unoptimised  # noqa: F401

import jaxpet as jp
from jaxpet import physics

SCANNER = jp.Scanner.cylinder(radius_mm=150.0, crystals_per_ring=72, rings=4, ring_spacing_mm=8.0)
FINE, GEOMETRY = jp.SinogramGeometry(SCANNER, 35), jp.SinogramGeometry(SCANNER, 35, span=3, mash=2)
GRID = jp.ImageGrid((7, 27, 27), (4.0, 7.0, 7.0))
pytestmark = pytest.mark.usefixtures("no_picture")


def chords(geometry, radius_mm=60):
    start, end = geometry.endpoints()
    dz, dy, dx = np.moveaxis(end - start, -1, 0)
    offset = (dx * start[..., 1] - dy * start[..., 2]) / np.hypot(dy, dx)
    return 2 * np.sqrt(np.maximum(radius_mm**2 - offset**2, 0)) * np.hypot(1, dz / np.hypot(dy, dx))


def rod(grid, radius_mm=60):
    """The share of each voxel that the rod fills."""
    fine = jp.ImageGrid((1, 600, 600), (1e7, 0.5, 0.5))
    _, y, x = np.ix_(*fine.axes_mm())
    return np.asarray(jp.io.resample(np.hypot(y, x) < radius_mm, fine, grid))


def write(name, values, geometry=GEOMETRY, **times):
    values = np.broadcast_to(values, geometry.shape).astype(np.float32)
    jp.io.write_sinogram(name, values, geometry, acquisition=jp.io.Acquisition(**times), overwrite=True)


@pytest.fixture
def pairs(jaxpet):
    jp.io.write_image("mu.hv", 0.096 * rod(GRID), GRID)
    return np.asarray(physics.pairs_per_bin(GEOMETRY))


@pytest.fixture
def uniform(jaxpet):
    """Reconstruct, check every slice, and return what was printed."""

    def run(options="", grid="--like mu.hv", tolerance=0.03):
        printed = jaxpet("reconstruct", "p.hs", *options.split(), *grid.split(), "-o", "a.hv", "--overwrite")
        image = jp.io.read_image("a.hv")
        np.testing.assert_allclose(
            image.values[:, rod(image.grid, 45)[0] > 0.99].mean(axis=1), 1, atol=tolerance
        )
        return printed

    return run


def test_factors_that_may_hold_the_crystal_pairs_are_refused_until_that_is_settled(jaxpet, pairs, uniform):
    survival = np.exp(-0.0096 * chords(GEOMETRY))
    write("p.hs", pairs * survival * chords(GEOMETRY))
    write("survival.hs", survival)
    write("inverse.hs", 1 / (pairs * survival))
    write("norm.hs", 1, FINE)
    for option in ("--factors survival.hs", "--divide-by inverse.hs"):
        message = jaxpet("reconstruct", "p.hs", *option.split(), status=1)
        assert all(name in message for name in ("--norm", "--crystal-pairs", "--no-crystal-pairs"))
    assert "not corrected for randoms, scatter" in uniform("--factors survival.hs --crystal-pairs")
    uniform("--divide-by inverse.hs --no-crystal-pairs")
    uniform("--factors survival.hs --norm norm.hs")


def test_maps_add_up_and_none_hides_that_another_is_cut(jaxpet, pairs, uniform):
    write("p.hs", pairs * np.exp(-0.0096 * chords(GEOMETRY)) * chords(GEOMETRY))
    left = jp.ImageGrid((9, 40, 20), (5.0, 4.0, 4.0), (0, 0, -43.5))
    jp.io.write_image("left.nii", 0.0096 * rod(left), left)
    jp.io.write_image("right.hv", 0.096 * rod(GRID) * (GRID.axes_mm()[2] > -3.5), GRID)
    printed = uniform("--attenuation left.nii --attenuation right.hv --attenuation-unit 1/mm")
    assert "not corrected for normalisation, randoms, scatter" in printed

    short = GRID.padded([(-2, 0), (0, 0), (0, 0)])
    jp.io.write_image("short.hv", 0.096 * rod(short), short)
    jp.io.write_image("bed.hv", 0.096 * np.pad(np.ones((7, 1, 27)), [(0, 0), (26, 0), (0, 0)]), GRID)
    message = jaxpet("reconstruct", "p.hs", "--attenuation", "short.hv", "--attenuation", "bed.hv", status=1)
    assert "short.hv: The attenuation map ends at z" in message


@pytest.mark.parametrize("shape", [(3, 27, 27), (7, 9, 9)])
def test_a_grid_that_cuts_the_rod_is_enlarged_and_the_part_asked_for_is_written(pairs, uniform, shape):
    write("p.hs", pairs * chords(GEOMETRY) + 5)
    assert "enlarged" in uniform(
        "--background 5", f"--shape {str(shape)[1:-1].replace(' ', '')} --voxel-mm 4,7,7"
    )
    assert jp.io.read_grid("a.hv") == jp.ImageGrid(shape, GRID.voxel_mm)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", ["--voxel-mm 2,7,7", "--voxel-mm 4,7,7 --resolution-mm 8", "--voxel-mm 7"]
)
def test_thin_thick_and_blurred_slices_are_uniform(pairs, uniform, options):
    write("p.hs", pairs * chords(GEOMETRY))
    uniform(options, grid="")


def test_counts_without_their_crystal_pairs_are_noticed(pairs, uniform, jaxpet):
    write("p.hs", chords(GEOMETRY))
    assert "Give --no-crystal-pairs" in jaxpet("reconstruct", "p.hs", "--like", "mu.hv")
    assert "Warning" not in uniform("--no-crystal-pairs")


@pytest.mark.parametrize("option", ["--background", "--additive", "--delayed"])
@pytest.mark.parametrize(
    "times",
    [{"duration_s": 50.0}, *({"duration_s": 600.0, "start_s": start} for start in (660.0, 0.0, -1.0))],
)
def test_a_background_of_another_frame_is_refused(jaxpet, option, times):
    write("p.hs", 1, duration_s=600.0, start_s=60.0)
    write("r.hs", 1, **times)
    assert "the prompts are from 60 to 660 s" in jaxpet("reconstruct", "p.hs", option, "r.hs", status=1)
    write("p.hs", 1, start_s=60.0)
    stated = ["--calibration", 1, "--half-life", "none", "--duration-s", 600]
    assert "the prompts are from 60 to 660 s" in jaxpet(
        "reconstruct", "p.hs", option, "r.hs", *stated, status=1
    )


def test_a_map_that_is_given_twice_is_refused(jaxpet, pairs):
    write("p.hs", pairs)
    twice = ["--attenuation", "mu.hv", "--attenuation", Path("mu.hv").resolve()]
    assert "given twice" in jaxpet("reconstruct", "p.hs", *twice, status=1)


def mark_as_corrected(corrections):
    Path("p.hs").write_text(Path("p.hs").read_text().replace("{None}", corrections))


@pytest.mark.parametrize(
    ("corrections", "options"),
    [
        ("{attenuation correction}", "--attenuation mu.hv"),
        ("{normalization, randoms}", "--norm p.hs"),
        ("{normalization, randoms}", "--delayed p.hs"),
        ("{scatter}", "--attenuation mu.hv --scatter"),
        ("{decay}", "--calibration 1 --duration-s 1 --half-life F-18"),
    ],
)
def test_no_correction_is_made_twice(jaxpet, pairs, corrections, options):
    write("p.hs", chords(GEOMETRY))
    mark_as_corrected(corrections)
    assert "header" in jaxpet("reconstruct", "p.hs", *options.split(), status=1)


def test_normalised_data_get_no_crystal_pairs(pairs, uniform):
    write("p.hs", chords(GEOMETRY))
    mark_as_corrected("{normalisation, attenuation correction}")
    assert "not corrected for randoms, scatter" in uniform()


@pytest.mark.slow
def test_randoms_and_scatter_are_estimated_saved_and_taken_back(jaxpet, uniform, monkeypatch):
    geometry, window = GEOMETRY.with_tof(jp.TOF(5, 60.0, 70.0)), physics.EnergyWindow(425, 650)
    pairs, body = np.asarray(physics.pairs_per_bin(GEOMETRY)), rod(GRID)
    jp.io.write_image("mu.hv", 0.096 * body, GRID)
    trues = np.exp(-0.0096 * chords(GEOMETRY)) * np.asarray(jp.projector(geometry, GRID)(body))
    scatter = pairs * np.asarray(physics.simulate_scatter(body, 0.0096 * body, GRID, geometry, window))
    write("p.hs", pairs * (trues + 2) + scatter, geometry)
    write("d.hs", 10 * pairs)
    options = "--delayed d.hs --scatter --energy-window-kev 425,650 --save-randoms r.hs --save-scatter s.hs"
    uniform(f"--attenuation mu.hv {options}")
    first, steps = jp.io.read_image("a.hv").values, json.loads(Path("a.json").read_text())["steps"]
    fraction = scatter.sum() / (scatter + pairs * trues).sum()
    assert float(steps["scatter"].split("%")[0]) == pytest.approx(100 * fraction, rel=0.05)
    np.testing.assert_allclose(jp.io.read_sinogram("r.hs").values, 10 * pairs, rtol=0.01)
    np.testing.assert_allclose(jp.io.read_sinogram("s.hs").values, scatter, atol=0.05 * scatter.max())
    # As a clinical scanner's would, the scatter stays in its file.
    monkeypatch.setattr("jaxpet.pipeline.given.MOST_EXPANDED", 0)
    monkeypatch.setattr("jaxpet.physics.terms.MOST_EXPANDED", 0)
    uniform("--attenuation mu.hv --background r.hs --background s.hs")
    np.testing.assert_allclose(jp.io.read_image("a.hv").values, first, atol=1e-3)


def test_a_run_that_needs_more_memory_than_there_is_names_the_option_that_helps(jaxpet, monkeypatch):
    monkeypatch.setattr("jaxpet.pipeline.memory.machine_memory", lambda: 8e9)
    write("p.hs", 1)
    message = jaxpet("reconstruct", "p.hs", "--voxel-mm", "0.12", status=1)
    assert "8 GB" in message and "--voxel-mm" in message
