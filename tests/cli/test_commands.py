import subprocess
import sys

import matplotlib.image
import numpy as np

import jaxpet as jp


def test_info_describes_an_image(jaxpet):
    grid = jp.ImageGrid((2, 3, 4), (1.5, 2, 2), (0, 0, -7))
    jp.io.write_image("a.nii", np.arange(24).reshape(grid.shape), grid, position="HFP")
    printed = jaxpet("info", "a.nii")
    for fact in ("2 x 3 x 4 (z, y, x)", "1.5 x 2 x 2 mm", "(0, 0, -7)", "HFP", "from 0 to 23, sum 276"):
        assert fact in printed


def test_info_describes_a_sinogram_or_a_template(jaxpet, tmp_path):
    geometry = jp.SinogramGeometry(jp.scanners.mmr(), 5, 11, 63, 5, jp.TOF(3, 25, 60))
    jp.io.write_sinogram("a.hs", np.full(geometry.shape, 200, np.uint8), geometry)
    printed = jaxpet("info", "a.hs")
    for fact in ("3 x 127 x 4 x 5 (tof, plane", "Siemens mMR", "mashing 63", "60 mm FWHM", "sum 1524000"):
        assert fact in printed
    (tmp_path / "a.s").unlink()
    assert "Siemens mMR" in jaxpet("info", "a.hs", "--layout-only")
    assert "a.s is missing" in jaxpet("info", "a.hs", status=1)


def test_the_demo_saves_a_picture_and_replaces_none(jaxpet, tmp_path, quick_maxent):
    (tmp_path / "jaxpet-demo.png").write_bytes(b"old")
    assert "already exists" in jaxpet("demo", "-o", "jaxpet-demo.png", status=1)
    assert str(tmp_path / "jaxpet-demo-2.png") in jaxpet("demo")
    assert len(quick_maxent) == 1
    assert matplotlib.image.imread("jaxpet-demo-2.png").std() > 0.1
    assert (tmp_path / "jaxpet-demo.png").read_bytes() == b"old"


def test_a_process_reports_an_error_in_one_line_and_imports_no_plotting(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "jaxpet", "info", "absent.hs"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 1
    assert run.stderr.endswith("\nError: absent.hs: there is no such file.\n")
    for unwanted in ("Traceback", "matplotlib", "nibabel", "pydicom"):
        assert unwanted not in run.stderr


def test_help_lists_the_options(jaxpet):
    printed = jaxpet("reconstruct", "--help")
    for words in ("--no-crystal-pairs", "--frame-s START,END", "osem|mlem|map|maxent", "randoms + scatter"):
        assert words in printed
