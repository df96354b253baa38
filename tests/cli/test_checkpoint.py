import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from quick_compilation import unoptimised  # noqa: F401

import jaxpet as jp
from jaxpet.io import checkpoint

GEOMETRY, SAVED = jp.ParallelBeam(6, 9, 4.0), Path("reconstruction.checkpoint")
COUNTS = np.random.default_rng(0).poisson(20, GEOMETRY.shape).astype(np.uint8)
COMMAND = ["reconstruct", "prompts.hs", "--background", "1"]
pytestmark = pytest.mark.usefixtures("no_picture", "prompts")


@pytest.fixture
def prompts(jaxpet):
    jp.io.write_sinogram("prompts.hs", COUNTS, GEOMETRY)


@pytest.fixture
def interrupt(jaxpet, monkeypatch):
    """Run a command until its first checkpoint."""
    write = checkpoint.Archive.write

    def write_and_stop(*arguments, **keywords):
        write(*arguments, **keywords)
        raise OSError("interrupted")

    def run(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(checkpoint.Archive, "write", write_and_stop)
            assert "interrupted" in jaxpet(*COMMAND, *arguments, status=1)

    return run


def image(name="reconstruction.nii.gz"):
    return jp.io.read_image(name).values


@pytest.mark.slow
def test_a_killed_process_resumes_to_the_same_image(jaxpet):
    command = [*COMMAND, "--subsets", "2", "--iterations", "100", "--resolution-mm", "3"]
    unoptimise = "import jax; jax.config.update('jax_disable_most_optimizations', True)"
    program = f"{unoptimise}; from jaxpet.cli import main; main()"
    with subprocess.Popen([sys.executable, "-c", program, *command, "--checkpoint-every", "1"]) as process:
        while not SAVED.exists() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert not Path("reconstruction.nii.gz").exists()
    assert "resumed" in jaxpet(*command) and not SAVED.exists()
    assert "resumed" not in jaxpet(*command, "-o", "whole.nii")
    np.testing.assert_array_equal(image(), image("whole.nii"))


@pytest.mark.parametrize("algorithm", ["mlem", "map"])
@pytest.mark.slow
def test_other_algorithms_resume_to_the_same_image(jaxpet, interrupt, algorithm):
    options = ["--algorithm", algorithm, "--iterations", "6"]
    interrupt(*options, "--checkpoint-every", "2")
    assert "after pass 2" in jaxpet(*COMMAND, *options, "--checkpoint-every", "2")
    jaxpet(*COMMAND, *options, "-o", "whole.nii")
    np.testing.assert_allclose(image(), image("whole.nii"), rtol=1e-5)


def test_a_checkpoint_of_another_run_is_refused_and_kept(jaxpet, interrupt, monkeypatch):
    interrupt("--checkpoint-every", "1")
    saved = SAVED.read_bytes()

    def refusal(options=""):
        return jaxpet(*COMMAND, "--overwrite", *options.split(), status=1)

    for options in ("--iterations 7", "--subsets 3", "--algorithm maxent"):
        assert "differs in its method" in refusal(options)
    for options in ("--background 0.001", "--shape 5"):
        assert "differs in its grid, geometry or corrections" in refusal(options)
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "_FORMAT", checkpoint._FORMAT._replace(version=1))
        assert "has format version 2" in refusal()
    jp.io.write_sinogram("prompts.hs", COUNTS[::-1], GEOMETRY, overwrite=True)
    assert "differs in its counts" in refusal()
    assert SAVED.read_bytes() == saved

    inside_image = saved.index(b"run.state.npy") + 200
    flipped = saved[:inside_image] + bytes([saved[inside_image] ^ 1]) + saved[inside_image + 1 :]
    for damaged in (b"", saved[:-30], flipped):
        SAVED.write_bytes(damaged)
        assert "is damaged" in refusal()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--checkpoint prompts.hs", "was not written by"),
        ("--checkpoint reconstruction.json", "is also an output"),
        ("--checkpoint nowhere/saved", "does not exist"),
    ],
)
def test_bad_options_are_named(jaxpet, options, cause):
    assert cause in jaxpet(*COMMAND, *options.split(), status=1)
    assert Path("prompts.hs").exists()
