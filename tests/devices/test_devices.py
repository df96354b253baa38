"""Sharding, in processes of their own: JAX fixes its devices as it starts."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from devices.problems import assert_same, events, sinogram
from quick_compilation import unoptimised  # noqa: F401

import jaxpet as jp

HERE = Path(__file__).parent


def start(*arguments):
    environment = os.environ | {"PYTHONPATH": str(HERE.parent), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def succeed(*processes):
    try:
        for process in processes:
            output, _ = process.communicate(timeout=900)
            assert process.returncode == 0, output
    finally:
        for process in processes:
            process.kill()


@pytest.mark.slow
def test_four_devices():
    succeed(start("-m", "pytest", "-q", "-p", "no:cacheprovider", HERE / "four_devices.py"))


@pytest.mark.slow
def test_two_processes_that_each_load_their_share(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    succeed(*(start(HERE / "one_of_two_processes.py", number, port, tmp_path) for number in (0, 1)))
    expected = {"sinogram": jp.osem(*sinogram(dense=True), 3, 2), "events": jp.mlem(*events(), 3)}
    for number in (0, 1):
        with np.load(tmp_path / f"{number}.npz") as images:
            for name, result in expected.items():
                assert_same(images[name], result.image)
