"""Files that the first release wrote still open, and give what they gave then."""

import shutil

import jax
import numpy as np
import pytest

import jaxpet as jp
from jaxpet.cli import main

SLICE = jp.ImageGrid((14, 16), 9.0)


@pytest.fixture
def stored(reference_data):
    return reference_data / "stored-8fffd44"


def assert_as_stored(values, stored, name):
    with np.load(stored / "expected.npz") as expected:
        np.testing.assert_allclose(values, expected[name], atol=1e-4 * expected[name].max())


def test_images_and_sinograms(stored):
    for name in ("image.hv", "image.nii.gz"):
        image = jp.io.read_image(stored / name)
        assert_as_stored(image.values, stored, "image")
        assert image.grid == jp.ImageGrid((5, 14, 16), (8, 10, 9), (2, -3, 4)) and image.position == "FFP"
    for name, grid, values in (("polygon", image.grid, image.values), ("parallel", SLICE, image.values[0])):
        sinogram = jp.io.read_sinogram(stored / f"{name}.hs")
        assert_as_stored(sinogram.values, stored, name)
        assert_as_stored(jp.projector(sinogram.geometry, grid)(values), stored, f"{name}_projection")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "kind"), [("unrolled", "UnrolledEM"), ("primal_dual", "LearnedPrimalDual")])
def test_weights_keep_their_own_start(stored, name, kind):
    network = jp.nn.load(stored / f"{name}.npz", getattr(jp.nn, kind)(2, iterations=2, key=jax.random.key(1)))
    sinogram = jp.io.read_sinogram(stored / "parallel.hs")
    model = jp.EmissionModel(jp.projector(sinogram.geometry, SLICE), background=1.0)
    assert_as_stored(network(model, sinogram.values).image, stored, name)


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["osem", "map"])
def test_checkpoints_resume_and_say_what_was_not_checked(stored, algorithm, tmp_path, capsys):
    copy, output = (
        shutil.copyfile(stored / f"{algorithm}.checkpoint", tmp_path / "copy"),
        tmp_path / "image.hv",
    )
    options = f"--background 1 --algorithm {algorithm} --iterations 4 --checkpoint-every 1".split()
    files = [stored / "polygon.hs", "--like", stored / "image.hv", "--checkpoint", copy, "-o", output]
    with pytest.raises(SystemExit) as end:
        main(["reconstruct", *map(str, files), *options])
    said = "".join(capsys.readouterr())
    assert end.value.code == 0 and "after pass 2" in said and "not checked" in said, said
    assert_as_stored(jp.io.read_image(output).values, stored, algorithm)
